"""One run: the engine's parts put together, and the calls that a training loop makes on them."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_dopt._engine.batch import Batch
from lightning_dopt._engine.checkpoint.undeclared import Undeclared
from lightning_dopt._engine.comm.agreement import Rendezvous
from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.comm.group import connect_groups
from lightning_dopt._engine.comm.layout import Layout
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.data.feed import Feed, Loaders
from lightning_dopt._engine.data.plans import Row
from lightning_dopt._engine.exchanges.ledger import Ledger
from lightning_dopt._engine.exchanges.registry import Exchanges
from lightning_dopt._engine.exchanges.scope import Listener, Scopes
from lightning_dopt._engine.gradients import Adjustment
from lightning_dopt._engine.loop import TrainingLoop
from lightning_dopt._engine.modes import Modes
from lightning_dopt._engine.module.optimizers import Optimizers
from lightning_dopt._engine.position import Position
from lightning_dopt._engine.preflight import arguments_of
from lightning_dopt._engine.rule import Rule, overrides
from lightning_dopt._engine.sites.link import SiteLink
from lightning_dopt._engine.sites.rounds import KEY as SITES
from lightning_dopt._engine.sites.rounds import SiteParts, SiteRounds
from lightning_dopt._engine.step import EndEpoch
from lightning_dopt._engine.training import Parts
from lightning_dopt._engine.turns import Turn, Turns
from lightning_dopt._engine.view import View
from lightning_dopt._engine.workers import first
from lightning_dopt._engine.workers.budget import Budget
from lightning_dopt._engine.workers.late_buffers import LateBuffers
from lightning_dopt._engine.workers.outer import OuterOptimizer
from lightning_dopt._engine.workers.redrawing import redraw
from lightning_dopt._engine.workers.workers import Workers
from lightning_dopt._seeds import Seeds, derive


@dataclass
class Setting:
    """What the processes agreed on before the optimizers and loaders were made."""

    modes: Modes
    layout: Layout
    transport: Transport
    rendezvous: Rendezvous
    seed: int
    sampler_seed: int
    name: str
    """It stays the same through resumes, and tells this run's checkpoints from those of others."""
    site_key: int | None = None
    """It makes a site's random streams and order of data its own."""
    fresh_states: Mapping[Optimizer, dict] = field(default_factory=dict)
    """The optimizers' state before any step or checkpoint."""

    def for_site(self, seed: int) -> int:
        return seed if self.site_key is None else derive(seed, self.site_key)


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
    unwatched_on_rule: Collection[str] = ()
    """Its own attributes on the rule, which no checkpoint is to hold."""


class Companion(Protocol):
    """A part that a rule declares, and that belongs to no worker. A resume gives it its state whatever they get."""

    nbytes: int
    raw_samples: Collection[str]
    """The keys of its state that are to lie beside a checkpoint."""

    def begin(self) -> None: ...

    def end_epoch(self) -> None: ...

    def end(self) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], trusted: bool) -> None: ...


class _WarningOnce:
    """Of something that only this process may have met."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def __call__(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            warnings.warn(message, stacklevel=3)


def _shape_like(module: nn.Module, saved: dict[str, Any]) -> None:
    """Repeat what the saved run did to the module's structure, which a ``state_dict`` doesn't hold."""
    for name, parameter in module.named_parameters():
        was_trainable = name in saved["trainable_at_start"]
        if parameter.requires_grad == was_trainable:  # else the user has changed their mind
            parameter.requires_grad_(name in saved["requires_grad"])
    for name, buffer in module.named_buffers():
        if saved["buffer_shapes"].get(name, list(buffer.shape)) != list(buffer.shape):  # a cache that has grown
            buffer.data = buffer.new_zeros(saved["buffer_shapes"][name])


@torch.no_grad()
def _new_workers(
    loop: TrainingLoop, around: Surroundings, setting: Setting, step: int, saved: dict[str, Any] | None
) -> Workers:
    modes = setting.modes
    layout = modes.schedule.held(setting.layout, step)
    if saved:
        _shape_like(loop.module, saved)
        layout = replace(layout, group_size=saved["sharing"])
    module = modes.module(
        loop.module,
        Optimizers(loop.optimizers_and_schedulers, loop.scaler_holder),
        setting.transport.device,
        find_ties=modes.storage.ties,
        trained=saved["trained"] if saved else (),
        unwatched=around.unwatched,
        outsiders=around.outsiders,
        takes_turns=modes.schedule.takes_turns(setting.layout),
        warn=_WarningOnce(),
    )
    return Workers(module, layout, modes.storage)


class Run:
    """A loop calls :meth:`start`, and for each of ``training.batches()``: ``begin_batch``, ``train`` and ``end_batch``.

    ``saved`` is the checkpoint whose workers will be restored.
    """

    def __init__(
        self,
        rule: Rule,
        loop: TrainingLoop,
        around: Surroundings,
        setting: Setting,
        position: Position,
        saved: dict[str, Any] | None = None,
    ) -> None:
        modes = setting.modes
        self.rule = rule
        self.loop = loop
        self.setting = setting
        self.position = position
        self.budget = around.budget
        self.layout = setting.layout
        self.transport = transport = setting.transport
        transport.step = position.step
        self.seeds = Seeds(setting.for_site(setting.seed), transport.device)
        self.saved_values: dict[str, Any] = saved["values"] if saved else {}
        self.fresh_workers: list[int] = saved["fresh"] if saved else []
        self.arguments = arguments_of(rule)
        self.trainable_at_start = [name for name, weight in loop.module.named_parameters() if weight.requires_grad]
        self.optimizers: dict[str, OuterOptimizer] = {}
        self.companions: dict[str, Companion] = {}
        """By the key that a checkpoint has them under."""
        self.exact = True
        self._unwatched_on_rule = around.unwatched_on_rule

        self.workers = workers = _new_workers(loop, around, setting, position.step, saved)
        self.module = workers.module
        self.rows = workers.rows
        self.feed = Feed(around.loaders, transport, rule.allow_repeats)
        self.turns = Turns(self.module, loop, self.seeds)

        self.link = modes.link(transport, setting.seed)
        self.ledger = Ledger(transport)
        self.exchanges = Exchanges(self.rows, around.budget)
        workers.around_changes.append(self.exchanges.following_a_change)
        self.scopes = Scopes(self.rows, transport, position, self.seeds, around.on_exchange)

        channel = Channel("gradients", transport, modes.gradient_compression, setting.seed)
        if channel.codec is not None:
            around.budget.claim(shared=1.25 * len(self.rows.members) * self.rows.weights.nbytes)
        self.groups = modes.groups(workers, self.turns, loop, self.scopes, self.ledger, channel)
        self.adjustment = Adjustment(self.module, loop, rule if overrides(rule, "adjust_gradients") else None)
        self.step = modes.step(workers, self.turns, self.groups, self.adjustment, loop)
        self._forward = modes.forward(workers, self.turns, self.groups, loop)

        self.training = modes.schedule.training(
            Parts(
                workers=workers,
                turns=self.turns,
                step=self.step,
                loop=loop,
                feed=self.feed,
                scopes=self.scopes,
                ledger=self.ledger,
                position=position,
                layout=self.layout,
                rendezvous=setting.rendezvous,
                fresh_states=setting.fresh_states,
            )
        )
        self.roster = self.training.roster
        self.health = self.training.health
        self.groups.refuse_if = self.health.refuse_if
        self.late_buffers = LateBuffers(workers, setting.rendezvous, self.roster, are_averaged=self.training.size > 1)
        self.late_buffers.joined.update(saved.get("late_buffers", ()) if saved else ())
        self.view = View(
            rule, workers, self.roster, self.turns, self.exchanges, self.health, transport, around.on_consensus
        )
        self.sites = None
        if isinstance(self.link, SiteLink):
            parts = SiteParts(
                rule=rule,
                arguments=self.arguments,
                workers=workers,
                optimizers=self.optimizers,
                turns=self.turns,
                feed=self.feed,
                loop=loop,
                position=position,
                ledger=self.ledger,
                link=self.link,
            )
            self.companions[SITES] = self.sites = SiteRounds(rule.sites, parts)

    def _connect(self) -> None:
        self.link.connect(self.rows.layout)
        connect_groups(self.transport, self.rows.layout)

    def start(self) -> None:
        self._connect()
        self.transport.measure_round_trip()
        first.start_from_first(self.workers, self.transport)
        with torch.no_grad():
            self.rule.start()
        self.undeclared = Undeclared(self.rule, self.rows, self.module, self._unwatched_on_rule)
        self._has_before_step = overrides(self.rule, "before_step")
        self._has_after_step = overrides(self.rule, "after_step")
        redraws = not self.rule.same_start and self.position.step == 0 and not self.loop.progress().resumed
        if redraws and self.rows.weights.cuts:
            raise ValueError("`same_start=False` draws each worker's whole weights anew, so it can't go with shards.")
        if redraws and (missed := redraw(self.module.root, self.rows, self.seeds)):
            raise ValueError(
                f"With `same_start=False`, no `reset_parameters` reaches {', '.join(missed[:12])}"
                f"{', ...' if len(missed) > 12 else ''}, so all workers would start with the same values there. Give"
                " their module a `reset_parameters` method that sets them."
            )

    def finish_start(self) -> None:
        """After the hooks that open a run, which may have made helpers that the workers have saved state for."""
        if (self.module.nested.awaited or self.module.nested.slots) and self.view.display is not None:
            self.view.display.share()
        self.module.nested.awaited = None

    def begin_batch(self, row: Row) -> list[Turn]:
        """Give the module back to the workers, and move their batches to the device."""
        if self.view.latest is not None:
            self.view.hide()
            self.view.forget()
        self.transport.step = self.position.step + 1
        if self.rows.layout.group_size > self.layout.group_size:
            self._end_warm_up_if_due()
        return self.training.begin_batch(row)

    def _end_warm_up_if_due(self) -> None:
        size = self.setting.modes.schedule.held(self.layout, self.position.step).group_size
        if size < self.rows.layout.group_size:
            self.workers.share()
            with torch.no_grad():
                self.workers.regroup(size)
            self._connect()

    def train(self, turns: list[Turn], ends_step: bool, ends_epoch: bool) -> None:
        """The rule's hooks for one batch. It raises ``EndEpoch`` if the module asks to end the epoch instead."""
        rule = self.rule
        batch = Batch(
            step=self.position.step + 1,
            index=self.position.batch,
            ends_step=ends_step,
            ends_epoch=ends_epoch,
            accumulation=self.loop.accumulation(),
            _turns=turns,
            _train_all=self.training.train_all,
            _end_turns=self.turns.end,
            _forward=self._forward,
            _numbers=self.feed.chosen,
            _ledger=self.ledger,
        )
        self.turns.begin()
        try:
            with self.ledger.timing(), self.workers.stepping(), self.training.running(turns), torch.no_grad():
                if self._has_before_step and batch.index % batch.accumulation == 0:
                    rule.before_step(batch.step)
                rule.local_update(batch)
                self.training.after_update()
                if self.late_buffers.batches_left or self.module.own_buffers():
                    self.late_buffers.settle()
                if self._has_after_step and ends_step:
                    (self.sites or rule).after_step(batch.step)
        except EndEpoch:
            self.exchanges.receive()
            self.turns.in_step = False
            self.position.last = True
            raise
        finally:
            self.turns.current = None

    def end_batch(self, turns: list[Turn], ends_step: bool, ends_epoch: bool) -> None:
        """The module's hook for every worker, which follows the schedulers, and then the count."""
        self.training.end_batch(turns)
        self.module.searching = max(0, self.module.searching - 1)
        position = self.position
        position.batch += 1
        position.batches += 1
        position.step += ends_step
        position.stage = "stepped"
        position.last = ends_epoch
        self.turns.in_step = False

    def next_epoch(self) -> None:
        position = self.position
        position.epoch += 1
        position.batch = position.skipped_in_epoch = 0
        position.stage = "between"
        position.last = False

    def drop_spent_gradients(self) -> None:
        """As Lightning does before it validates. The consensus can then take their memory."""
        ends_step = self.position.last or self.position.batch % self.loop.accumulation() == 0
        if ends_step and not self.loop.keeps_gradients:
            self.module.set_gradients({})
            for member in self.rows.members:
                member.gradients = {}

    def salvage(self) -> None:
        """After an error: show what consensus there is, without the other processes."""
        self.setting.rendezvous.leave()
        if self.sites is not None:
            self.sites.close()
        self.transport.isolate()
        self.exact = self.transport.size == 1 and not self.turns.in_step
        with suppress(Exception):  # the first error is the one to report
            self.view.show_consensus(run_callbacks=False, allow_nan=True)

    def close(self) -> None:
        """Free the workers' memory, and leave the module with tensors of its own."""
        if self.sites is not None:
            self.sites.close()
            self.sites = None
        self.transport.disconnect()
        first.note_own_attributes(self.module)
        self.optimizers.clear()
        self.companions.clear()
        self.exchanges.close()
        self.groups.close()
        self.step.close()
        self.training.close()
        self.workers.close()
        self.view.close()
