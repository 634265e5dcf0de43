"""The local update: the module's batch hooks, its passes and its optimizer, for one replica after another."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from lightning_dopt._engine.gradients import Adjustment
from lightning_dopt._engine.groups import Groups
from lightning_dopt._engine.loop import Adjust, TrainingLoop
from lightning_dopt._engine.turns import Turn, Turns
from lightning_dopt._engine.workers.workers import Workers
from lightning_dopt._profiling import label
from lightning_dopt._seeds import Stream

Passes = Callable[[list[Turn], bool], Tensor | None]
"""Gives one replica its gradients, from its members' turns and whether they end a step. Returns the loss."""


class EndEpoch(Exception):
    """The module has asked to end the epoch before this batch."""


def by_replica(turns: list[Turn]) -> list[list[Turn]]:
    return [list(group) for _, group in groupby(turns, key=attrgetter("worker.replica"))]


class Step:
    """The workers take turns."""

    def __init__(
        self, workers: Workers, turns: Turns, groups: Groups, adjustment: Adjustment, loop: TrainingLoop
    ) -> None:
        self._workers = workers
        self._module = workers.module
        self._turns = turns
        self._groups = groups
        self._adjustment = adjustment
        self._loop = loop

    @property
    def current_worker(self) -> int:
        """The worker whose code is running. Between steps, this process's first."""
        turn = self._turns.current
        return (self._module.active if turn is None else turn.worker).index

    def train(self, turns: list[Turn], boundary: bool, passes: Passes | None = None, starts: bool = True) -> None:
        """One batch for each of ``turns``, and the optimizers' steps if it is the ``boundary`` of a step.

        ``passes`` takes the place of the module's own. Without ``starts``, the batch's first hook has been called.
        """
        loop = self._loop
        is_grouped = self._workers.rows.layout.group_size >= self._groups.needed_from
        common = passes or (self._groups.passes if is_grouped else None)
        with torch.enable_grad(), self._explaining():
            for group in by_replica(turns):
                first = group[0]
                replica = first.worker.replica
                is_alone = not loop.automatic or not (passes or (is_grouped and self._groups.reduces()))
                with first.label() if is_alone else label(f"dopt::step group {replica.index}"):
                    loop.begin_update()
                    if starts and loop.has_start_hook:
                        self._start_batch(group)
                    self._turns.enter(first, Stream.STEP)
                    closure = partial(self._turns.passes, first) if common is None else partial(common, group, boundary)
                    if not loop.automatic:
                        self._step_by_hand(first)
                    elif not boundary:
                        closure()
                    else:
                        with nullcontext() if is_alone else self._groups.acting_as_one(replica):
                            loop.optimizer_step(first.index, closure, self._adjust())
                    loop.end_update()
                # The first worker's gradients are left for callbacks to see.
                if boundary and not loop.keeps_gradients and replica.row:
                    self._module.set_gradients({})

    def charge_groups(self) -> None:
        """In a step in which the first of this process's groups, which otherwise does that, has no turn."""
        if self._groups.reduces():
            self._groups.charge()

    def _adjust(self) -> Adjust | None:
        """None if nobody would look at the gradients."""
        adjustment = self._adjustment
        by_rule = adjustment.rule is not None and adjustment.rule.adjusts_gradients
        return adjustment.of_active if by_rule or adjustment.before_update else None

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            if self._turns.current is None or "more than 1 value per channel" not in str(error):
                raise
            raise ValueError(
                f"Worker {self._turns.current.worker.index} has a batch of one sample, which BatchNorm can't take. Give"
                " the DataLoader `drop_last=True`, and every shard a whole batch, as `Dirichlet(min_size=...)` does."
                f" {error}"
            ) from error

    def _step_by_hand(self, turn: Turn) -> None:
        backwards = self._groups.manual_backwards
        if turn.batch is not None:
            turn.output = self._turns.kept(self._loop.manual_step(turn.batch, turn.index))
            if "loss" in turn.output:
                self._turns.losses[turn.worker.index] = turn.output["loss"]
        self._turns.skipped |= self._groups.manual_backwards == backwards

    def _with_hooks(self, group: list[Turn]) -> list[Turn]:
        """Those that have a batch. Weights that other processes share get their hooks in any case."""
        busy = [turn for turn in group if turn.batch is not None]
        return group[:1] if not busy and self._workers.rows.layout.group_size > len(group) else busy

    def _start_batch(self, group: list[Turn]) -> None:
        group = self._with_hooks(group)
        for turn in group:
            with self._turns.counting_writes_once(turn, group, self._module.weights.named):
                self._turns.enter(turn, Stream.STEP, 0)
                goes_on = self._loop.start_batch(turn.shown.batch, turn.index)
            if not goes_on and self._turns.may_end_epoch:
                raise EndEpoch
            if not goes_on:
                raise RuntimeError(
                    "`on_train_batch_start` returned -1 for only some workers. An epoch ends for all or for none: to"
                    " skip one worker's batch, return None from `training_step`."
                )
            self._turns.may_end_epoch = False
        self._workers.follow_unfreezing()

    def start_alone(self, turn: Turn) -> bool:
        """The batch's first hook, for a worker that may stop while the others go on. Says whether it goes on."""
        self._loop.begin_update()
        self._turns.enter(turn, Stream.STEP, 0)
        return self._loop.start_batch(turn.batch, turn.index)

    def end_batch(self, turns: list[Turn]) -> None:
        """The module's last hook of the batch, for each of ``turns``."""
        if self._loop.has_end_hook:
            self.after_batch(turns, self._loop.end_batch)
        self._turns.current = None

    def after_batch(self, turns: list[Turn], hook: Callable[[Any, Any, int], None]) -> None:
        """Call ``hook`` in each of ``turns``, with its output, its batch and that batch's number."""
        for group in map(self._with_hooks, by_replica(turns)):
            for turn in group:
                with self._turns.counting_writes_once(turn, group, self._module.weights.named):
                    self._turns.enter(turn, Stream.BATCH_END)
                    hook(turn.shown.output, turn.shown.batch, turn.index)
        self._turns.current = None

    def stack_of_state(self, weight: Tensor, key: str, states: Sequence[dict[str, Any]]) -> Tensor | None:
        """The tensor whose rows are that entry of all workers' optimizer ``states``, if there is one."""
        return None

    def close(self) -> None:
        """Free what it has kept from step to step."""
