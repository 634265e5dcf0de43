"""Federated rounds: a cohort's clients, one after another, through the module's own step."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain, groupby, islice
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat

from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.data.plans import Row
from lightning_dopt._engine.exchanges.clocks import Clock, Hosts
from lightning_dopt._engine.exchanges.participants import Participants
from lightning_dopt._engine.exchanges.scope import Tensors
from lightning_dopt._engine.federated import isolation
from lightning_dopt._engine.federated.cohort import Cohort, Unaveraged, model_bytes, term_of
from lightning_dopt._engine.federated.costs import Bill, RoundClock
from lightning_dopt._engine.federated.data import Round, RoundSource, spread
from lightning_dopt._engine.federated.health import ServerHealth
from lightning_dopt._engine.federated.roster import ClientRoster
from lightning_dopt._engine.federated.rule import FederatedRule
from lightning_dopt._engine.federated.server import Server
from lightning_dopt._engine.federated.store import ClientStore, Outcome, Report, Start, reports_of
from lightning_dopt._engine.module.sandbox import keeping_metrics
from lightning_dopt._engine.step import Passes
from lightning_dopt._engine.training import Parts, started_in_a_turn
from lightning_dopt._engine.turns import Turn
from lightning_dopt._engine.workers.health import Health
from lightning_dopt._engine.workers.roster import Roster
from lightning_dopt._engine.workers.state import Worker, WorkerState
from lightning_dopt._stacks import are_finite
from lightning_dopt.vector import Vector


def _refuse_one_batch_for_all(turns: list[Turn], boundary: bool, passes: Passes | None) -> None:
    raise RuntimeError(
        "A rule with `choose_cohort` has no batch for all workers. In its `local_update`, go through"
        " `world.clients.train()`."
    )


class Federation:
    """The ``Training`` of a federated rule: an epoch has one step, which is a round."""

    has_end_hook = False
    """The module's hook follows each of a client's batches, within the round."""
    holds_consensus = True

    def __init__(self, rule: FederatedRule, parts: Parts) -> None:
        self._rule = rule
        self._workers = parts.workers
        self._module = parts.workers.module
        self._turns = parts.turns
        self._step = parts.step
        self._loop = parts.loop
        self._feed = parts.feed
        self._scopes = parts.scopes
        self._ledger = parts.ledger
        self._position = parts.position
        self._transport = parts.rendezvous.transport
        self.server = Server(parts.workers, parts.layout.workers)
        self._store = ClientStore(parts.workers, self.server, parts.fresh_states)
        self.roster: Roster = ClientRoster(parts.workers, self.server, self._store, self._transport, parts.ledger)
        self.health: Health = ServerHealth(parts, rule.compression, self.server)
        self.train_all: Callable[[list[Turn], bool, Passes | None], None] = _refuse_one_batch_for_all
        self.losses: dict[int, float] = {}
        self.source = self._current_source()
        self._cohorts: list[Cohort] = []
        self._batches: Iterator[Row] = iter(())
        self._due: list[str] = []
        """Those of "server" and "clients" that have yet to train in this round."""
        self._rule_has_client = False

    @property
    def size(self) -> int:
        return self.server.clients

    def isolate(self) -> None:
        isolation.refuse_overlap(self.source.loader.dataset, self.source.plan.shards)
        self.server.isolates_clients = True
        self._turns.drops_logs = True
        self._module.nested.shares_logs = False

    def total(self, state: str, share: Callable[[int], float]) -> Vector:
        self.require_all(state)
        total = self._store.total(state, share)
        for tensor in total.tensors:
            Channel(state, self._transport).sum(tensor)
        return total

    # A round

    def _current_source(self) -> RoundSource:
        [source] = self._feed.loaders().sources
        assert isinstance(source, RoundSource)
        return source

    def batches(self) -> Iterator[tuple[Row, bool]]:
        """It chooses the cohort. The one row holds the first client's first batch, for callbacks to see."""
        source = self._current_source()
        if source is not self.source and self.server.isolates_clients:
            isolation.refuse_overlap(source.loader.dataset, source.plan.shards)
        self.source = source
        source.follow_loader()
        self._rounds = self._plan(self._position.batches)
        self._round = self._rounds[0]
        self._position.is_idle = not (self.server.places or source.server_steps or self.server.isolates_clients)
        batches = chain.from_iterable(map(source.batches_of, self._rounds))
        first = list(islice(batches, 1))
        self._batches = chain(first, batches)
        yield (first[0][:1] if first else [None]), True

    def _checked(self, cohort: Mapping[int, int]) -> dict[int, int]:
        if not isinstance(cohort, Mapping) or not all(0 <= k < self.size and n >= 1 for k, n in cohort.items()):
            raise ValueError(
                f"`choose_cohort` must return a dict from clients, numbered from 0 to {self.size - 1}, to their"
                f" numbers of batches, which are at least 1. It returned {str(cohort)[:80]}."
            )
        limit = self._feed.loaders().batch_limit
        return {int(client): int(min(cohort[client], limit or cohort[client])) for client in sorted(cohort)}

    def _plan(self, number: int) -> list[Round]:
        """One for each cohort that trains in it. A client that is in several stays in one process."""
        chosen: Any = self._rule.choose_cohort(number)
        cohorts = list(map(self._checked, chosen if isinstance(chosen, list) and chosen else [chosen]))
        loads = sum(map(Counter, cohorts), Counter[int]())
        server = self.server
        places = server.places = dict(sorted(spread(loads, self._store.homes, self._transport.size).items()))
        server.terms = {term_of(server, k, turn): places[k] for turn, cohort in enumerate(cohorts) for k in cohort}
        taken = self._starts(loads, number)
        starts = Counter({client: taken.get(client, 0) for client in loads})
        rounds = []
        for turn, steps in enumerate(cohorts):
            rounds.append(Round(steps, places, dict(starts), number, len(self._workers.rows.members), turn))
            starts.update(steps)
        return rounds

    def _starts(self, steps: Mapping[int, int], number: int) -> Mapping[int, int]:
        if self._feed.loaders().repeats:
            return {}
        if self.server.isolates_clients:  # as if each had been in every round
            return {client: number * count for client, count in steps.items()}
        return self._store.batches_taken

    def begin_batch(self, row: Row) -> list[Turn]:
        """The batches go to the device as their clients come up."""
        first = self._workers.rows.members[0]
        return [Turn(first, row[0], self._position.batch, key=(self._position.batches, first.index))]

    @contextmanager
    def running(self, turns: list[Turn]) -> Iterator[None]:
        [self._shown] = turns
        self._due = ["server", "clients"] if self.source.server_steps else ["clients"]
        self._workers.keeps_structure = True  # a process may have no client to notice a change with
        self._store.catch_up()
        self.server.bill = Bill()
        with isolation.refusing_extra_state(self._module.root) if self.server.isolates_clients else nullcontext():
            try:
                yield
                self._require_next(None)
                self._warn_of_dropped_clients()
                self._pay(self.server.bill)
            finally:
                self._workers.keeps_structure = False
                self._rule_has_client = False
                self._store.load_server()

    def _pay(self, bill: Bill) -> None:
        if not bill.has_model:
            bill.down += model_bytes(self.server)
        self._ledger.spend_on_trips(bill.down, bill.up, len(self.server.terms))
        self._ledger.waits_are_known = bill.order is None
        self._ledger.tell(RoundClock.run_round, bill)

    def after_update(self) -> None:
        """The clients have been checked one by one."""

    def end_batch(self, turns: list[Turn]) -> None:
        """The clients have had their hooks."""

    def _warn_of_dropped_clients(self) -> None:
        """An aggregator or a callback may have kept what was not finite from the server."""
        server = self.server
        if server.diverged and are_finite([server.weights], self._module.device)[0]:
            self._transport.warn(
                f"The weights of client {', '.join(map(str, server.diverged))} were not finite after its steps. The"
                " server's are, so the run goes on, and the client forgets that round."
            )
            server.diverged = []

    def _require_next(self, who: str | None) -> None:
        if next(iter(self._due), None) != who or self._store.loaded:
            raise RuntimeError(
                "In each round, a federated rule's `local_update` must call `world.clients.train_server()` once if it"
                " has `server_data`, and then go through all of `world.clients.train()` once."
            )
        self._due = self._due[1:]

    # Training

    def _train(self, steps: dict[int, int], start: Start | None = None) -> Outcome:
        """Clients side by side, the longest job first."""
        self._store.load(list(steps), start)
        slots = self._store.loaded
        losses: dict[int, list[Tensor]] = {client: [] for client in steps}
        stopped: set[int] = set()
        for index in range(max(steps.values())):
            row = next(self._batches)
            busy = [slot for slot in slots if index < steps[slot.index]]
            turns = [
                Turn(slot, batch, index, key=(*self._round.key, slot.index, index))
                for slot, batch in zip(busy, row, strict=True)
                if slot.index not in stopped
            ]
            for is_last, run in groupby(turns, key=lambda turn: turn.index + 1 == steps[turn.worker.index]):
                alike = list(run)
                stopped |= self._train_batch(alike, row if len(alike) == len(row) else [], is_last)
            for client in losses.keys() & self._turns.losses.keys():
                losses[client].append(self._turns.losses.pop(client))
        self._module.capture()
        return Outcome(slots, losses, self._module.device)

    def _train_isolated(self, steps: dict[int, int], start: Start | None) -> Outcome:
        """What clients leave in their attributes is dropped when they are saved."""
        with keeping_metrics(self._module) as updated, self._loop.without_loggers():
            outcome = self._train(steps, start)
        lists = [key[1] for slot in self._store.loaded for key, own in slot.attributes.items() if type(own) is list]
        self._turns.dropped.update(updated, lists)
        return outcome

    def _train_batch(self, turns: list[Turn], row: Row, is_last: bool) -> set[int]:
        """Returns the clients that have asked to stop instead."""
        self._loop.set_last_batch(is_last)
        boundary = is_last or (turns[0].index + 1) % self._loop.accumulation() == 0
        with torch.enable_grad():
            self._turns.transfer(turns, row)
            going = [turn for turn in turns if self._step.start_alone(turn)] if self._loop.has_start_hook else turns
            self._step.train(going, boundary, starts=False)
            self._step.end_batch(going)
        if going and self._shown.output is None:
            first = min(going, key=lambda turn: turn.worker.index)
            self._shown.batch = first.batch
            self._shown.output = first.output
        return {turn.worker.index for turn in turns if turn not in going}

    def _count_compute(self, batches: Mapping[int, int], places: Mapping[int, int]) -> None:
        own = sum(count for client, count in batches.items() if places[client] == self._transport.rank)
        every = self._loop.accumulation()
        self._ledger.compute(max(batches.values(), default=0) / every, own / every)

    def train_server(self) -> None:
        """On process 0, which then hands the result to the others."""
        self._require_next("server")
        server = self.server
        steps = {server.worker.index: self.source.server_steps}
        unaveraged = Unaveraged(self._module, self._module.parameters)
        self._count_compute(steps, dict.fromkeys(steps, 0))
        server.bill.server_steps = self.source.server_steps / self._loop.accumulation()
        self._ledger.samples += self.source.server_samples
        if self._transport.rank == 0:
            self._train(steps)
            [trained] = self._store.loaded
            self._store.save(trained, set(), keeps_optimizer=True, is_sound=lambda: True)
            server.weights.copy_(trained.replica.weights)
            server.buffers.copy_(trained.buffers)
            unaveraged.add(server.worker.index, server.buffers, trained.replica.written, 1)
            self._store.loaded = []
        self._transport.broadcast([*server.weights.tensors, *server.buffers.tensors])
        unaveraged.apply(self._transport, server.buffers)

    def train_clients(self, start: Start | None) -> Iterator[Worker]:
        for slots in self._trained_slots(start):
            for slot in sorted(slots, key=attrgetter("index")):
                self._module.activate(slot)
                yield slot.replica.worker

    def train_groups(self) -> Iterator[list[Worker]]:
        return map(lambda slots: [slot.replica.worker for slot in slots], self._trained_slots(None))  # noqa: C417

    def _trained_slots(self, start: Start | None) -> Iterator[list[WorkerState]]:
        self._require_next("clients")
        server = self.server
        nested = self._module.nested
        personal = server.personal_names() if server.personal else set()
        train = self._train_isolated if server.isolates_clients else self._train
        outcomes = []
        for steps in self._client_groups():
            outcomes.append(outcome := train(steps, start))
            self._rule_has_client = True
            yield self._store.loaded
            self._rule_has_client = False
            for slot in self._store.loaded:
                is_sound = partial(outcome.is_finite, slot.index)
                has_record = self._store.save(slot, personal, server.keeps_optimizers, is_sound)
                if has_record or (nested.needs_showing and nested.has_items_of(slot.index)):
                    outcome.remembering.add(slot.index)
                self._refuse_own_scheduler(slot)
        self._store.loaded = []
        self._share_reports(reports_of(outcomes))
        self._fill_in_for_idle_processes()

    def _client_groups(self) -> Iterator[dict[int, int]]:
        """Those of this process, through all the round's cohorts."""
        every = self._loop.accumulation()
        for plan in self._rounds:
            self._round = plan
            self.server.turn = plan.turn
            self.server.bill.steps |= {client: count / every for client, count in plan.steps.items()}
            self._count_compute(plan.steps, plan.places)
            if table := [(client, plan.starts[client], count) for client, count in plan.steps.items()]:
                self._ledger.samples += self.source.plan.samples_in(*np.array(table).T)
            yield from plan.client_groups(self._transport.rank)

    def _refuse_own_scheduler(self, slot: WorkerState) -> None:
        settings = slot.replica.settings
        if not self.server.keeps_optimizers and any(space.startswith("scheduler") for space, _ in settings):
            raise RuntimeError(
                "A client's step has stepped a scheduler, which would start afresh with each client in each round. Step"
                " it in `on_train_epoch_end`, which runs once a round, or let the clients keep their optimizers. For a"
                " rate that does start afresh, set it from `batch_idx` in `on_train_batch_start`."
            )

    def _share_reports(self, own: dict[int, Report]) -> None:
        store = self._store
        reports: dict[int, Report] = {}
        module = self._module
        news = own, module.unfrozen_names(), module.own_buffers()
        for theirs, unfrozen, buffers in self._transport.from_all(news):
            reports |= theirs
            module.attributes.adopt(dict.fromkeys(buffers))
            for name in unfrozen:  # a process may have had no client
                self._module.parameters[name].requires_grad_(True)
        reports = dict(sorted(reports.items()))
        self.losses = {client: report.loss for client, report in reports.items()}
        self.server.diverged = self.server.diverged or [k for k, report in reports.items() if not report.finite]
        store.homes |= {client: self._round.places[client] for client, each in reports.items() if each.remembers}
        if self.server.isolates_clients:
            return
        store.first_scale = min((each.scale for each in reports.values() if each.scale), default=store.first_scale)
        for client, steps in chain.from_iterable(each.steps.items() for each in self._rounds):
            store.batches_taken[client] = store.batches_taken.get(client, 0) + steps

    def _fill_in_for_idle_processes(self) -> None:
        """A process may have had no client, and still takes part in callbacks and in syncing metrics."""
        if self._shown.output is None:
            first = next(iter(self.losses.values()), None)
            self._shown.output = {} if first is None else {"loss": torch.full((), first, device=self._module.device)}
        if self._transport.size > 1:
            _give_empty_lists_a_shape(self._module.root, self._transport)

    # Exchanges

    def require_all(self, name: str) -> None:
        if self._rule_has_client or self._turns.current is not None:
            raise started_in_a_turn(name)

    before_sending = require_all

    def charge_sum(self, size: int) -> None:
        self.server.bill.up += size

    def clock(self, hosts: Hosts, seconds: float) -> Clock | None:
        return RoundClock(hosts, self.size, seconds)

    def participants(self, names: Callable[[], set[str]], buffers: bool, shown: bool) -> Participants:
        holds = shown and self._scopes.are_read
        cohort = Cohort(self._workers, self.server, self._transport, names, buffers, holds)
        if holds:
            self._cohorts.append(cohort)
        return cohort

    def weights_before_exchange(self) -> Tensors:
        """The clients' vectors that wait in the first exchange that has any."""
        held = next((cohort.held for cohort in self._cohorts if cohort.held), [])
        return {term.worker: term.vector.named for term in held}

    def weights_after_exchange(self) -> Tensors:
        return {self.server.worker.index: self.server.weights.named}

    def close(self) -> None:
        self._batches = iter(())
        self._cohorts = []
        vars(self).pop("_shown", None)
        self._store.records = {}
        self.server.release()


def _give_empty_lists_a_shape(module: nn.Module, transport: Transport) -> None:
    """torchmetrics sends an empty list as a float32 vector, which doesn't match the other processes' tensors."""
    metrics = [each for each in module.modules() if isinstance(each, Metric)]
    states = [getattr(each, name) for each in metrics for name, how in each._reductions.items() if how is dim_zero_cat]
    if lists := [state for state in states if isinstance(state, list)]:
        own = [torch.atleast_1d(state[0])[:0].cpu().clone() if state else None for state in lists]
        for state, *empties in zip(lists, *transport.from_all(own), strict=True):
            known = [empty for empty in empties if empty is not None]
            if known and not state:
                state.append(known[0].to(transport.device))
