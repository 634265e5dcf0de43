"""Who trains on what in a step. In ``Lockstep`` every worker takes one batch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

from torch.optim import Optimizer

from lightning_dopt._engine.comm.agreement import Rendezvous
from lightning_dopt._engine.comm.layout import Layout
from lightning_dopt._engine.data.feed import Feed
from lightning_dopt._engine.data.plans import RankPlan, Row, ShardPlan
from lightning_dopt._engine.exchanges.clocks import Clock, HostClocks, Hosts
from lightning_dopt._engine.exchanges.ledger import Cost, Ledger
from lightning_dopt._engine.exchanges.participants import Participants
from lightning_dopt._engine.exchanges.scope import Scopes, Tensors
from lightning_dopt._engine.loop import TrainingLoop
from lightning_dopt._engine.position import Position
from lightning_dopt._engine.rule import Rule
from lightning_dopt._engine.step import Passes, Step
from lightning_dopt._engine.turns import Turn, Turns
from lightning_dopt._engine.workers.health import Health
from lightning_dopt._engine.workers.late_buffers import warn_of_frozen_statistics
from lightning_dopt._engine.workers.roster import Residents, Roster
from lightning_dopt._engine.workers.workers import Workers
from lightning_dopt._structures import samples_in


@dataclass(frozen=True)
class Parts:
    """What a ``Training`` is made from. ``layout`` has all workers, also those that are not in memory."""

    workers: Workers
    turns: Turns
    step: Step
    loop: TrainingLoop
    feed: Feed
    scopes: Scopes
    ledger: Ledger
    position: Position
    layout: Layout
    rendezvous: Rendezvous
    fresh_states: Mapping[Optimizer, dict]


class Training(Protocol):
    roster: Roster
    health: Health
    train_all: Callable[[list[Turn], bool, Passes | None], None]
    """What a rule's ``batch.train()`` does."""
    has_end_hook: bool
    """Whether :meth:`end_batch` runs any of the module's code."""
    holds_consensus: bool
    """Whether between steps the module holds the consensus, and no worker."""

    @property
    def size(self) -> int:
        """The sets of weights in all processes."""

    def batches(self) -> Iterator[tuple[Row, bool]]:
        """The rest of the epoch's batches, each with whether it is the last."""

    def begin_batch(self, row: Row) -> list[Turn]:
        """Callbacks are shown the first turn's batch and output."""

    def running(self, turns: list[Turn]) -> AbstractContextManager[None]:
        """Around the rule's hooks."""

    def after_update(self) -> None:
        """Between the rule's ``local_update`` and its ``after_step``."""

    def end_batch(self, turns: list[Turn]) -> None: ...

    def require_all(self, name: str) -> None:
        """Refuse an exchange that starts in one worker's turn: processes take different numbers, so it would hang."""

    def before_sending(self, name: str) -> None: ...

    def charge_sum(self, size: int) -> None:
        """For a sum of that many bytes within a step."""

    def clock(self, hosts: Hosts, seconds: float) -> Clock | None:
        """One that stands at ``seconds``, or None if the ledger's counts are enough for these hosts."""

    def participants(self, names: Callable[[], set[str]], buffers: bool, shown: bool) -> Participants:
        """For a mean or a gather of these entries. Callbacks see the terms of one that is ``shown``."""

    def weights_before_exchange(self) -> Tensors:
        """What callbacks are shown. They may change it."""

    def weights_after_exchange(self) -> Tensors: ...

    def close(self) -> None: ...


def started_in_a_turn(name: str) -> RuntimeError:
    return RuntimeError(
        f"The exchange {name!r} needs all workers at once, so it can't start in one worker's turn: not in"
        " `adjust_gradients`, and not in a loop that trains them one by one. `add` to it there, and start it"
        " afterwards."
    )


class Lockstep:
    holds_consensus = False

    def __init__(self, rule: Rule, parts: Parts) -> None:
        self._workers = parts.workers
        self._rows = parts.workers.rows
        self._turns = parts.turns
        self._step = parts.step
        self._loop = parts.loop
        self._feed = parts.feed
        self._position = parts.position
        self._ledger = parts.ledger
        self._count = parts.layout.workers
        self._may_have_gaps = parts.feed.may_leave_gaps
        self._latest: Turn | None = None
        self._has_several_groups = parts.layout.groups > 1
        self._notes_losses = parts.layout.workers > 1 and rule.runs_backward
        self.roster: Roster = Residents(
            self._rows, parts.workers.module, parts.rendezvous.transport, parts.fresh_states
        )
        self.health = Health(parts.workers, parts.loop, parts.rendezvous, parts.position, rule.compression)
        self.train_all: Callable[[list[Turn], bool, Passes | None], None] = parts.step.train
        self.has_end_hook = parts.loop.has_end_hook

    @property
    def size(self) -> int:
        return self._rows.layout.groups

    def batches(self) -> Iterator[tuple[Row, bool]]:
        loaders = self._feed.loaders()
        plan = loaders.sources[0].plan
        self._shards = plan if isinstance(plan, ShardPlan) else None
        self._has_equal_batches = isinstance(plan, RankPlan)
        self._done_before = (
            0 if loaders.repeats else self._position.batches - self._position.first - self._position.batch
        )
        return self._feed.epoch(self._position)

    def begin_batch(self, row: Row) -> list[Turn]:
        position = self._position
        turns = [
            Turn(member, batch, position.batch, key=(position.batches, member.index))
            for member, batch in zip(self._rows.members, row, strict=True)
        ]
        with self._workers.stepping() if self._loop.has_transfer_hook else nullcontext():
            self._turns.transfer(turns, row)
        self._turns.current = None
        if self._may_have_gaps:
            self._latest = next((turn for turn in turns if turn.batch is not None), self._latest)
            for turn in turns:
                turn.stand_in = self._latest if turn.batch is None else None
        self._ledger.samples += self._samples_in(turns)
        return turns

    def _samples_in(self, turns: list[Turn]) -> float:
        """Those of all workers. Where only a process knows its batches, the others' are taken to be as large."""
        if self._shards is not None:
            return self._shards.samples_at(self._done_before + self._position.batch)
        known = turns[:1] if self._has_equal_batches else turns
        return sum(samples_in(turn.batch) for turn in known if turn.batch is not None) * self._count / len(known)

    def running(self, turns: list[Turn]) -> AbstractContextManager[None]:
        return nullcontext()

    def after_update(self) -> None:
        self._workers.follow_unfreezing()
        if self._notes_losses:
            self.health.note_losses(self._turns.losses)
        if self._workers.module.searching and self.size > 1:
            warn_of_frozen_statistics(self._workers.module)

    def end_batch(self, turns: list[Turn]) -> None:
        if self.has_end_hook:
            with self._workers.stepping():
                self._step.end_batch(turns)
                self._workers.follow_unfreezing()

    def require_all(self, name: str) -> None:
        if self._turns.current is not None and self.size > 1:
            raise started_in_a_turn(name)

    def before_sending(self, name: str) -> None:
        self.require_all(name)
        if self._has_several_groups:
            self.health.note_workers(loss_follows=not self._turns.losses and self._loop.automatic)

    def charge_sum(self, size: int) -> None:
        cost = Cost.of_ring(size, self._count)
        self._ledger.spend(cost)
        self._ledger.tell(HostClocks.spend, cost.busiest, cost.messages, 0.0, self._count, True)

    def clock(self, hosts: Hosts, seconds: float) -> Clock | None:
        return None if hosts.are_equal else HostClocks(hosts, self._count, seconds)

    def participants(self, names: Callable[[], set[str]], buffers: bool, shown: bool) -> Participants:
        return Participants(self._rows, names)

    def weights_before_exchange(self) -> Tensors:
        return {replica.members[0].index: replica.weights.named for replica in self._rows.replicas if replica.leads}

    weights_after_exchange = weights_before_exchange

    def close(self) -> None:
        self._latest = None
