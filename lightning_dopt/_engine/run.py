"""One run: the engine's parts put together, and the calls that a training loop makes on them."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_dopt._engine.budget import Budget
from lightning_dopt._engine.comm.agreement import Rendezvous
from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.data.feed import Feed, Loaders
from lightning_dopt._engine.data.plans import Row
from lightning_dopt._engine.data.rounds import Round, RoundSource
from lightning_dopt._engine.exchanges.handle import Handles
from lightning_dopt._engine.exchanges.ledger import Cost, Ledger
from lightning_dopt._engine.exchanges.scope import Listener, Scopes
from lightning_dopt._engine.health import Health
from lightning_dopt._engine.host import Calls
from lightning_dopt._engine.layout import Layout
from lightning_dopt._engine.position import Position
from lightning_dopt._engine.preflight import arguments_of
from lightning_dopt._engine.replay import Replay
from lightning_dopt._engine.rule import Rule, at_once, has_one_model, layout_at
from lightning_dopt._engine.steps.batch import Batch
from lightning_dopt._engine.steps.federation import Federation
from lightning_dopt._engine.steps.forward import Forward
from lightning_dopt._engine.steps.gradients import Gradients, Named
from lightning_dopt._engine.steps.groups import Groups
from lightning_dopt._engine.steps.turns import Turn, Turns
from lightning_dopt._engine.steps.updates import EndEpoch, Updates
from lightning_dopt._engine.vectorized.bunches import Adjust, Bunches
from lightning_dopt._engine.view import Shown, View
from lightning_dopt._engine.workers import carryover
from lightning_dopt._engine.workers.late_buffers import LateBuffers, warn_of_frozen_statistics
from lightning_dopt._engine.workers.optimizers import Optimizers, loss_scale
from lightning_dopt._engine.workers.outer import OuterOptimizer
from lightning_dopt._engine.workers.population import Population
from lightning_dopt._engine.workers.redrawing import redraw
from lightning_dopt._engine.workers.roster import Residents, Roster
from lightning_dopt._engine.workers.state import WorkerState
from lightning_dopt._seeds import Seeds
from lightning_dopt.vector import Vector


@dataclass
class Setting:
    """What the processes agreed on before the optimizers and loaders were made."""

    layout: Layout
    transport: Transport
    rendezvous: Rendezvous
    seed: int
    sampler_seed: int
    fresh_states: Mapping[Optimizer, dict] = field(default_factory=dict)
    """The optimizers' state before any step or checkpoint."""


@dataclass(frozen=True)
class Surroundings:
    """What a run gets from its loop, beside the calls of a step."""

    loaders: Callable[[], Loaders]
    budget: Budget
    on_exchange: Listener | None = None
    on_consensus: Callable[[], None] | None = None
    unwatched: Collection[str] = ()
    """The loop's own attributes on the module, which are no worker's."""
    outsiders: Sequence[Any] = ()
    """The loop's own objects, which hold no worker's state even if the module refers to them."""


def _shape_like(module: nn.Module, saved: dict[str, Any]) -> None:
    """Repeat what the saved run did to the module's structure, which a ``state_dict`` doesn't hold."""
    for name, parameter in module.named_parameters():
        if parameter.requires_grad == (name in saved["trainable_at_start"]):  # else the user has changed their mind
            parameter.requires_grad_(name in saved["requires_grad"])
    for name, buffer in module.named_buffers():
        if saved["buffer_shapes"].get(name, list(buffer.shape)) != list(buffer.shape):  # a cache that has grown
            buffer.data = buffer.new_zeros(saved["buffer_shapes"][name])


class Run:
    """A loop calls :meth:`start`, and then for each of :meth:`rows`: ``begin_batch``, ``train`` and ``end_batch``.

    ``saved`` is the checkpoint whose workers will be restored.
    """

    def __init__(
        self,
        rule: Rule,
        calls: Calls,
        around: Surroundings,
        setting: Setting,
        position: Position,
        saved: dict[str, Any] | None = None,
    ) -> None:
        self.rule, self.calls, self.setting, self.position, self.budget = rule, calls, setting, position, around.budget
        self.layout, self.transport = setting.layout, setting.transport
        self._warned: set[str] = set()
        self.seeds = Seeds(setting.seed, self.transport.device)
        self.transport.step = position.step
        self.saved_values: dict[str, Any] = saved["values"] if saved else {}
        self.fresh_workers: list[int] = saved["fresh"] if saved else []
        self.arguments = arguments_of(rule)
        self.trainable_at_start = [name for name, weight in calls.module.named_parameters() if weight.requires_grad]
        self.population = population = self._new_population(around, saved)
        self.feed = Feed(around.loaders, self.transport)

        self.turns = Turns(population, calls, self.seeds)
        self.ledger = Ledger(self.transport)
        self.handles = Handles(population, around.budget, self.ledger, self._before_sending)
        self.scopes = Scopes(population, self.transport, position, self.seeds, around.on_exchange)
        gradients = Channel(
            "gradients", self.transport, rule.compression if has_one_model(rule) else None, setting.seed
        )
        if gradients.codec is not None:
            around.budget.claim(shared=1.25 * len(population.workers) * population.weights.schema.nbytes)
        self.groups = Groups(population, self.turns, calls, self.scopes, gradients, self.seeds, self.ledger)
        self._adjusts = getattr(rule.adjust_gradients, "__func__", None) is not Rule.adjust_gradients
        self._updates = Updates(population, self.turns, self.groups, calls, self._new_bunches())
        self._forward = Forward(population, self.turns, self.groups, calls, at_once(rule))

        self.federation = self._new_federation() if rule.is_federated else None
        self.roster: Roster = self.federation or Residents(population, self.transport, setting.fresh_states)
        self.health = Health(population, self.roster, calls, setting.rendezvous, position, rule.compression)
        self._late_buffers = LateBuffers(population, self.transport, self.roster)
        self.view = View(
            population, self.transport, self.turns, self.handles, self.health, self._consensus, around.on_consensus
        )
        self.optimizers: dict[str, OuterOptimizer] = {}
        self.replay: Replay | None = None
        self.exact = True

    @torch.no_grad()
    def _new_population(self, around: Surroundings, saved: dict[str, Any] | None) -> Population:
        calls, layout = self.calls, layout_at(self.rule, self.layout, self.position.step)
        if saved:
            _shape_like(calls.module, saved)
        return Population(
            calls.module,
            Optimizers(calls.optimizers_and_schedulers, calls.scaler_holder),
            replace(layout, group_size=saved["sharing"]) if saved else layout,
            self.transport.device,
            trained=saved["trained"] if saved else (),
            unwatched=around.unwatched,
            outsiders=around.outsiders,
            loose=has_one_model(self.rule),
            takes_turns=self.rule.is_federated or len(layout.local) > 1,
            vectorized=bool(self.rule.vectorize),
            warn=self._warn_once,
        )

    def _new_bunches(self) -> Bunches | None:
        parts = self.population, self.turns, self.calls, self.seeds
        return Bunches(*parts, at_once(self.rule), self._adjustment) if self.rule.vectorize else None

    def _warn_once(self, message: str) -> None:
        """Of something that only this process may have met."""
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=3)

    def _before_sending(self, name: str) -> None:
        self.turns.require_all(name)
        if self.federation is None and self.layout.groups > 1:
            self.health.note_workers(loss_follows=not self.turns.losses and self.calls.automatic)

    def _after_update(self) -> None:
        population = self.population
        if self.federation is None:
            population.follow_unfreezing()
        if self.layout.workers > 1 and self.federation is None and self.rule.runs_backward:
            self.health.note_losses(self.turns.losses)
        if population.watching and population.layout.groups > 1 and self.federation is None:
            warn_of_frozen_statistics(population)
        self._late_buffers.settle()

    def _new_federation(self) -> Federation:
        parts = self.population, self.transport, self.turns, self._updates, self.calls, self.ledger
        federation = Federation(*parts, self.layout.workers, self.setting.fresh_states)
        self._give_source(federation)
        return federation

    def _give_source(self, federation: Federation) -> None:
        [source] = self.feed.sources
        assert isinstance(source, RoundSource)

        def next_round() -> Round:
            number = self.position.batches
            return federation.plan(number, self.rule.choose_cohort(number), self.feed.loaders().client_limit)

        federation.source, source.next_round = source, next_round

    def _connect(self) -> None:
        layout = self.population.layout
        for ranks in dict.fromkeys([layout.leaders, *map(layout.holders_of, range(layout.groups))]):
            self.transport.connect(ranks)

    def start(self) -> None:
        self._connect()
        self.transport.measure_round_trip()
        carryover.start_from_first(self.population, self.transport)
        with torch.no_grad():
            self.rule.start()
        redraws = not self.rule.same_start and self.position.step == 0 and not self.calls.progress().resumed
        if redraws and (missed := redraw(self.population, self.seeds)):
            self.transport.warn(
                f"With `same_start=False`, no `reset_parameters` reaches {', '.join(missed[:12])}"
                f"{', ...' if len(missed) > 12 else ''}, so all workers start with the same values there. Give their"
                " module a `reset_parameters` method."
            )

    def rows(self) -> Iterator[tuple[Row, bool]]:
        """The rest of the epoch's batches for the local workers, each with whether it is the last."""
        if self.federation is not None:
            self._give_source(self.federation)
        return self.feed.epoch(self.position)

    def begin_batch(self, row: Row) -> list[Turn]:
        """Give the module back to the workers, and move their batches to the device."""
        population, position = self.population, self.position
        self.view.hide()
        self.view.forget()
        self.transport.step = position.step + 1
        if (size := layout_at(self.rule, self.layout, position.step).group_size) < population.layout.group_size:
            population.share()
            with torch.no_grad():
                population.regroup(size)
            self._connect()
        pairs = zip(population.workers, row, strict=self.federation is None)
        turns = [Turn(worker, batch, position.batch, (position.batches, worker.index)) for worker, batch in pairs]
        if self.federation is None:  # a round moves its batches as their clients come up
            with population.stepping() if self.calls.has_transfer_hook else nullcontext():
                self.turns.transfer(turns, row)
            self.turns.current = None
        return turns

    def train(self, turns: list[Turn], ends_step: bool, ends_epoch: bool) -> None:
        """The rule's hooks for one batch. It raises ``EndEpoch`` if the module asks to end the epoch instead."""
        rule, step, index, every = self.rule, self.position.step + 1, self.position.batch, self.calls.accumulation()
        updates = self._updates if self.federation is None else None
        parts = turns, updates, self._forward, self.feed.chosen, self.ledger
        batch = Batch(step, index, ends_step, ends_epoch, every, *parts)
        self.turns.in_step, self.turns.losses, self._updates.may_end_epoch = True, {}, True
        self.turns.skipped = False
        in_round = nullcontext() if self.federation is None else self.federation.round(turns[0])
        try:
            with self.ledger.timing(), self.population.stepping(), in_round, torch.no_grad():
                if index % every == 0:
                    rule.before_step(step)
                rule.local_update(batch)
                self._after_update()
                if ends_step:
                    rule.after_step(step)
        except EndEpoch:
            self.handles.receive()
            self.turns.in_step, self.position.last = False, True
            raise
        finally:
            self.turns.current = None

    def sum(self, name: str, tensor: Tensor) -> None:
        """Over the processes, in place and at once. Within a step it is part of the training's traffic."""
        if self.turns.in_step:
            self.ledger.spend(Cost.of_ring(tensor.nbytes, self.layout.workers))
        Channel(name, self.transport).sum(tensor)

    def adjust_gradients(self, optimizer: Optimizer) -> None:
        """Those of the active worker, in the module."""
        if adjust := self._adjustment():
            self.population.reclaim()
            adjust(self.population.active, optimizer, None)

    def _adjustment(self) -> Adjust | None:
        return self._adjust if self._adjusts or self.handles.before_update else None

    @torch.no_grad()
    def _adjust(self, state: WorkerState, optimizer: Optimizer, named: Callable[[], Named] | None) -> None:
        for call in self.handles.before_update:
            call(state.replica)
        worker = state.replica.as_worker() if self.federation is None else self.federation.worker_in(state)
        scale = loss_scale(self.calls.scaler_holder, self.population.device, optimizer)
        self.rule.adjust_gradients(worker, Gradients(self.population.weights, optimizer, scale, named))

    def end_batch(self, turns: list[Turn], ends_step: bool, ends_epoch: bool) -> None:
        """The module's hook for every worker, which follows the schedulers, and then the count."""
        if self.calls.has_end_hook and self.federation is None:
            with self.population.stepping():
                self._updates.end_batch(turns)
                self.population.follow_unfreezing()
        self.population.watching = max(0, self.population.watching - 1)
        position = self.position
        position.batch, position.batches = position.batch + 1, position.batches + 1
        position.step, position.stage, position.last = position.step + ends_step, "stepped", ends_epoch
        self.turns.in_step = False

    def _consensus(self, final: bool) -> Shown:
        population = self.population
        preview = None if final else self.rule.preview()
        weights, buffers = preview or (self.rule.consensus(), None)
        # Hooks may write to it, so it must be nobody's state.
        schema = population.weights.schema
        if weights and not (weights.parts and weights.schema is schema and not population.declared.holds(weights)):
            weights = Vector.flat(schema).copy_(weights)
        weights, mean_buffers = self.roster.consensus(weights)
        if buffers is not None:
            mean_buffers.load({name: own for name, own in buffers.named.items() if own.is_floating_point()})
        return Shown(weights, mean_buffers, preview is not None)

    def drop_spent_gradients(self) -> None:
        """As Lightning does before it validates. The consensus can then take their memory."""
        ends_step = self.position.last or self.position.batch % self.calls.accumulation() == 0
        if ends_step and not self.calls.keeps_gradients:
            self.population.set_gradients({})
            for worker in self.population.workers:
                worker.gradients = {}

    def salvage(self) -> None:
        """After an error: show what consensus there is, without the other processes."""
        self.setting.rendezvous.leave()
        self.transport.isolate()
        self.exact = self.transport.size == 1 and not self.turns.in_step
        with suppress(Exception):  # the first error is the one to report
            self.view.show(finished=False, trusting=True)

    def close(self) -> None:
        """Leave the module with tensors of its own, and free the workers' memory."""
        self.transport.disconnect()
        carryover.note_own_attributes(self.population)
        self.population.frozen.close()
        display, parts = self.view.display, [*self.population.replicas, *self.handles.named.values()]
        for part in (*parts, *self.optimizers.values(), self.population, self.handles, self.groups, self.view, self):
            vars(part).clear()  # they refer to each other
        if display is not None:
            display.hand_over()
