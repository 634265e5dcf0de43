"""Federated rounds: a cohort's clients, one after another, through the module's own step."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat

from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.data.plans import Row
from lightning_dopt._engine.data.rounds import Round, RoundSource, spread
from lightning_dopt._engine.exchanges.ledger import Ledger
from lightning_dopt._engine.host import Calls
from lightning_dopt._engine.steps.turns import Turn, Turns
from lightning_dopt._engine.steps.updates import Updates
from lightning_dopt._engine.workers.clients import ClientStore, trimmed
from lightning_dopt._engine.workers.overlay import Key, Values
from lightning_dopt._engine.workers.population import Population
from lightning_dopt._engine.workers.records import Record, Records
from lightning_dopt._engine.workers.server import Server, Unaveraged
from lightning_dopt._engine.workers.state import Worker, WorkerState
from lightning_dopt._engine.workers.stores import are_finite
from lightning_dopt.vector import Vector


@dataclass
class _Report:
    """What all processes learn of a client that has trained."""

    loss: Tensor
    finite: Tensor
    scale: float | None
    remembers: bool = False

    def on_host(self) -> "_Report":
        return _Report(self.loss.cpu(), self.finite.cpu(), self.scale, self.remembers)


class Federation:
    """The roster of a federated rule. The workers of its population are seats, which the clients take in turn."""

    source: RoundSource

    def __init__(
        self,
        population: Population,
        transport: Transport,
        turns: Turns,
        updates: Updates,
        calls: Calls,
        ledger: Ledger,
        clients: int,
        fresh_states: Mapping[Optimizer, dict],
    ) -> None:
        self._population, self._transport, self._turns = population, transport, turns
        self._updates, self._calls, self._ledger, self._count = updates, calls, ledger, clients
        self.server = Server(population, clients)
        self._store = ClientStore(population, self.server, fresh_states)
        self.keeps_optimizers = False
        self.weight_of: Callable[[int], float] = lambda client: 1
        self.losses: dict[int, Tensor] = {}
        self._batches_taken: dict[int, int] = {}
        self._homes: dict[int, int] = {}
        """A client that remembers something stays in its process, so that nothing personal travels."""
        self._diverged: list[int] = []
        self._due: list[str] = []
        """Those of "server" and "clients" that have yet to train in this round."""
        self._seated: dict[WorkerState, Worker] = {}

    def plan(self, number: int, cohort: Mapping[int, int], limit: int | None) -> Round:
        """The round for a rule's ``cohort``, in which no client takes more than ``limit`` batches."""
        if not isinstance(cohort, Mapping) or not all(0 <= k < self._count and n >= 1 for k, n in cohort.items()):
            raise ValueError(
                f"`choose_cohort` must return a dict from clients, numbered from 0 to {self._count - 1}, to their"
                f" numbers of batches, which are at least 1. It returned {str(cohort)[:80]}."
            )
        steps = {int(client): min(int(cohort[client]), limit or int(cohort[client])) for client in sorted(cohort)}
        self.server.places = dict(sorted(spread(steps, self._homes, self._transport.size).items()))
        return Round(steps, self.server.places, self._batches_taken, number, len(self._population.workers))

    @contextmanager
    def round(self, shown: Turn) -> Iterator[None]:
        """Around the rule's hooks. Callbacks are ``shown`` the round's first batch and its output."""
        self._shown, self._due = shown, ["server", "clients"] if self.source.server_steps else ["clients"]
        self._updates.may_end_epoch = self._updates.follows_unfreezing = False
        self._store.catch_up()
        try:
            yield
            self._require_next(None)
            self._forgive()
        finally:
            self._seated, self._turns.in_client = {}, False
            self._store.load_server()

    def _forgive(self) -> None:
        """An aggregator or a callback may have kept what was not finite from the server."""
        if self._diverged and are_finite([self.server.weights], self._population.device)[0]:
            self._transport.warn(
                f"The weights of client {', '.join(map(str, self._diverged))} were not finite after its steps. The"
                " server's are, so the run goes on, and the client forgets that round."
            )
            self._diverged = []

    def _require_next(self, who: str | None) -> None:
        if self._due[:1] != ([who] if who else []) or self._seated:
            raise RuntimeError(
                "In each round, a federated rule's `local_update` must call `world.clients.train_server()` once if it"
                " has `server_data`, and then go through all of `world.clients.train()` once."
            )
        self._due = self._due[1:]

    def worker_in(self, seat: WorkerState) -> Worker:
        return self._seated.get(seat, self.server.worker)

    def active(self) -> Worker:
        return self.worker_in(self._population.active)

    def _train(self, steps: dict[int, int]) -> dict[int, _Report]:
        """Clients side by side, the longest job first. Their reports come in ascending order of the clients."""
        population, self._seated = self._population, {}
        for seat, client in zip(population.workers, steps, strict=False):
            self._store.load(client, seat)
            self._seated[seat] = Worker(client, seat.replica.weights, seat.buffers, row=seat.replica.row)
        losses: dict[int, list[Tensor]] = {client: [] for client in steps}
        for index in range(max(steps.values())):
            keys = {
                seat: (self.source.round.number, seat.index, index)
                for seat in self._seated
                if index < steps[seat.index]
            }
            row = next(self.source.batches)
            turns = [Turn(seat, batch, index, key) for (seat, key), batch in zip(keys.items(), row, strict=True)]
            for last, run in groupby(turns, key=lambda turn: turn.index + 1 == steps[turn.worker.index]):
                alike = list(run)
                self._train_batch(alike, row if len(alike) == len(row) else [], last)
            for client in losses.keys() & self._turns.losses.keys():
                losses[client].append(self._turns.losses.pop(client).reshape(()))
        population.collect()
        finite, reports = are_finite([seat.replica.weights for seat in self._seated], population.device), {}
        for seat, is_finite in zip(self._seated, finite, strict=True):
            own, scaler = losses[seat.index], seat.replica.scaler
            loss = torch.stack(own).double().mean() if own else torch.tensor(torch.nan, dtype=torch.float64)
            reports[seat.index] = _Report(loss, is_finite, None if scaler is None else scaler.get_scale())
        return dict(sorted(reports.items()))

    def _train_batch(self, turns: list[Turn], row: Row, last: bool) -> None:
        self._calls.set_last_batch(last)
        with torch.enable_grad():
            self._turns.transfer(turns, row)
            self._updates.train_each(turns, boundary=last or (turns[0].index + 1) % self._calls.accumulation() == 0)
            self._updates.end_batch(turns)
        if self._shown.output is None:
            first = min(turns, key=lambda turn: turn.worker.index)
            self._shown.batch, self._shown.output = first.batch, first.output

    def _count_compute(self, batches: Mapping[int, int], places: Mapping[int, int]) -> None:
        own = sum(count for client, count in batches.items() if places[client] == self._transport.rank)
        every = self._calls.accumulation()
        self._ledger.compute(max(batches.values(), default=0) / every, own / every)

    def train_server(self) -> None:
        """On process 0, which then hands the result to the others."""
        self._require_next("server")
        server, rest = self.server, Unaveraged(self._population, self._population.parameters)
        self._count_compute({self._count: self.source.server_steps}, {self._count: 0})
        if self._transport.rank == 0:
            self._train({self._count: self.source.server_steps})
            self._store.save(set(), keeps_optimizer=True)
            server.weights.copy_(self.active().weights)
            server.buffers.copy_(self.active().buffers)
            rest.add(self._count, server.buffers, 1)
            self._seated = {}
        self._transport.broadcast([*server.weights.tensors, *server.buffers.tensors])
        rest.apply(self._transport, server.buffers)

    def train_clients(self) -> Iterator[Worker]:
        self._require_next("clients")
        plan, personal, reports = self.source.round, self.server.personal_names(), {}
        self._count_compute(plan.steps, plan.places)
        for client, report in (
            pair for each in plan.sittings(self._transport.rank) for pair in self._train(each).items()
        ):
            reports[client] = report
            self._population.switch(next(seat for seat in self._seated if seat.index == client))
            self._turns.in_client = True
            yield self.active()
            self._turns.in_client = False
            reports[client].remembers = self._store.save(personal, self.keeps_optimizers, report.finite)
            settings = self._population.active.replica.settings
            if not self.keeps_optimizers and any(space.startswith("scheduler") for space, _ in settings):
                self._transport.warn(
                    "A scheduler that `training_step` steps starts afresh with each client. Step it in"
                    " `on_train_epoch_end`, which runs once a round."
                )
        self._seated = {}
        frozen = self._population.frozen.parameters
        news = {k: report.on_host() for k, report in reports.items()}, [n for n in frozen if frozen[n].requires_grad]
        everyones = self._transport.from_all(news)
        for name in (name for _, unfrozen in everyones for name in unfrozen):  # a process may have had no client
            frozen[name].requires_grad_(True)
        self._note(plan, dict(sorted(pair for theirs, _ in everyones for pair in theirs.items())))
        self._fill_in_for_idle_processes()

    def _note(self, plan: Round, reports: dict[int, _Report]) -> None:
        self.losses = {client: report.loss for client, report in reports.items()}
        self._diverged = self._diverged or [client for client, report in reports.items() if not report.finite]
        self._store.first_scale = min((r.scale for r in reports.values() if r.scale), default=self._store.first_scale)
        for client, steps in plan.steps.items():
            self._batches_taken[client] = self._batches_taken.get(client, 0) + steps
            if reports[client].remembers:
                self._homes[client] = plan.places[client]

    def _fill_in_for_idle_processes(self) -> None:
        """A process may have had no client, and still takes part in callbacks and in syncing metrics."""
        device = self._population.device
        if self._shown.output is None:
            self._shown.output = {"loss": next(iter(self.losses.values())).to(device)} if self.losses else {}
        if self._transport.size == 1:
            return
        # torchmetrics sends an empty list as a float32 vector, which doesn't match the other processes' tensors.
        metrics = [each for each in self._population.module.modules() if isinstance(each, Metric)]
        states = [getattr(m, name) for m in metrics for name, how in m._reductions.items() if how is dim_zero_cat]
        if lists := [state for state in states if isinstance(state, list)]:
            own = [torch.atleast_1d(state[0])[:0].cpu().clone() if state else None for state in lists]
            for state, *empties in zip(lists, *self._transport.from_all(own), strict=True):
                if not state:
                    state += [empty.to(device) for empty in empties if empty is not None][:1]

    def workers(self) -> list[Worker]:
        return [self.server.worker]

    @contextmanager
    def activating(self, worker: Worker) -> Iterator[None]:
        seats, before = {each: seat for seat, each in self._seated.items()}, self._population.active
        if worker not in (seats or [self.server.worker]):
            raise ValueError(f"Only {self.active()!r} is in memory now: a client in its turn, or else the server.")
        self._population.switch(seats[worker]) if seats else self._store.load_server()
        try:
            yield
        finally:
            self._population.switch(before)

    def consensus(self, weights: Vector | None) -> tuple[Vector, Vector]:
        weights, buffers = weights or self.server.weights.clone(), self.server.buffers.clone()
        if personal := self.server.personal_names():
            entries = {name: tensor for name, tensor in (weights.named | buffers.named).items() if name in personal}
            self._store.mean_into(entries, self._transport, self._count, self.weight_of)
        return weights, buffers

    def diverged(self) -> list[int]:
        return self._diverged

    def contributors(self) -> dict[int, float]:
        return {client: self.weight_of(client) for client in self.server.cohort}

    def own_values(self, key: Key) -> dict[int, Tensor]:
        boxes = {client: record["attributes"].get(key, []) for client, record in self._store.records.items()}
        return {client: box[0] for client, box in boxes.items() if box and isinstance(box[0], Tensor)}

    def forget(self, key: Key) -> None:
        for attributes in (
            *(seat.attributes for seat in self._population.workers),
            *(r["attributes"] for r in self._store.records.values()),
        ):
            attributes.pop(key, None)

    def records(self, codec: Records, weights: bool, gradients: bool) -> Iterator[tuple[int, Record]]:
        self._store.catch_up()
        return iter(self._store.records.items())

    def models(self) -> Iterator[tuple[int, dict[str, Tensor], Values]]:
        self._store.catch_up()
        for client in range(self._count):
            if self._homes.get(client, client % self._transport.size) == self._transport.rank:
                yield client, *self._store.own_model(client)

    def header(self) -> dict[str, Any]:
        kept = {"personal": sorted(self.server.personal_names()), "optimizers": self.keeps_optimizers}
        return {"clients": {"batches_taken": dict(self._batches_taken), "scale": self._store.first_scale, **kept}}

    def restore(self, codec: Records, saved: Record, start: Vector | None) -> list[str]:
        clients, personal = saved["clients"], self.server.personal_names()
        self._batches_taken = {k: n for k, n in clients["batches_taken"].items() if k < self._count}
        self._store.first_scale, self._homes = clients["scale"], dict(saved["homes"])
        for client, record in sorted(saved["worker_states"].items()):
            is_server = client == self._count
            self._store.adopt(client, record if is_server else trimmed(record, personal, self.keeps_optimizers))
        self._store.load_server()
        dropped = [f"the clients' own {name}" for name in clients.get("personal", ()) if name not in personal]
        if clients.get("optimizers") and not self.keeps_optimizers:
            dropped.append("the clients' optimizer state")
        return dropped

    def defaults(self) -> dict[str, Tensor]:
        personal, entries = self.server.personal_names(), self.server.weights.named | self.server.buffers.named
        return {name: value for name, value in entries.items() if name in personal}
