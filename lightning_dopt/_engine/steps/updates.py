"""The local update: the module's batch hooks, its passes and its optimizer, for one replica after another."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from lightning_dopt._engine.host import Calls
from lightning_dopt._engine.profiling import label
from lightning_dopt._engine.steps.groups import Groups
from lightning_dopt._engine.steps.turns import Turn, Turns
from lightning_dopt._engine.vectorized.bunches import Bunches
from lightning_dopt._engine.workers.population import Population
from lightning_dopt._seeds import Stream

Passes = Callable[[list[Turn], bool], Tensor | None]
"""Gives one replica its gradients, from its members' turns and whether they end a step. Returns the loss."""


class EndEpoch(Exception):
    """The module has asked to end the epoch before this batch."""


def _by_replica(turns: list[Turn]) -> list[list[Turn]]:
    return [list(group) for _, group in groupby(turns, key=lambda turn: turn.worker.replica)]


class Updates:
    def __init__(
        self, population: Population, turns: Turns, groups: Groups, calls: Calls, bunches: Bunches | None
    ) -> None:
        self._population, self._turns, self._groups, self._calls = population, turns, groups, calls
        self._bunches = bunches
        self.follows_unfreezing = True
        """Not in a federated round, where some processes may have no client to notice it with."""
        self.may_end_epoch = True
        """Only before any worker has begun the batch."""

    def train_all(self, turns: list[Turn], boundary: bool, passes: Passes | None = None) -> None:
        self.train_each(turns, boundary, passes)
        self._population.collect()
        self._turns.current = None

    def train_each(self, turns: list[Turn], boundary: bool, passes: Passes | None = None) -> None:
        with torch.enable_grad(), self._explaining():
            if self._bunches is None or passes is not None:
                self._train_in_turn(turns, boundary, passes, starts=True)
                return
            if self._calls.has_start_hook:
                self._start_batches(_by_replica(turns))
            self._population.collect()
            waiting = []
            for bunch in self._bunches.of(turns):
                with label("step workers"):
                    waiting += [] if self._bunches.train(bunch, boundary) else bunch
            self._train_in_turn(waiting, boundary, None, starts=False)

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

    def _train_in_turn(self, turns: list[Turn], boundary: bool, passes: Passes | None, starts: bool) -> None:
        for group in _by_replica(turns):
            self._train(group, boundary, passes, starts)
            # The first worker's gradients are left for callbacks to see.
            if boundary and not self._calls.keeps_gradients and group[0].worker.replica.row:
                self._population.set_gradients({})

    def _start_batches(self, groups: list[list[Turn]]) -> None:
        for group in groups:
            self._start_batch(group)
            if self.follows_unfreezing:
                self._population.follow_unfreezing()

    def _train(self, group: list[Turn], boundary: bool, passes: Passes | None, starts: bool) -> None:
        """One batch of each local member of a replica, and its optimizer's step if ``boundary``."""
        calls, first, replica = self._calls, group[0], group[0].worker.replica
        alone = not calls.automatic or not (passes or self._groups.reduces())
        with first.label() if alone else label(f"step group {replica.index}"):
            calls.begin_update()
            if starts and calls.has_start_hook:
                self._start_batches([group])
            self._turns.enter(first, Stream.STEP)
            closure = partial(passes or self._groups.backward, group, boundary)
            if not calls.automatic:
                self._step_by_hand(first)
            elif not boundary:
                closure()
            elif alone:
                calls.optimizer_step(first.index, closure)
            else:
                with self._groups.acting_as_one(replica):
                    calls.optimizer_step(first.index, closure)
            calls.end_update()

    def _step_by_hand(self, turn: Turn) -> None:
        backwards = self._groups.manual_backwards
        if turn.batch is not None:
            turn.output = self._turns.kept(self._calls.manual_step(turn.batch, turn.index))
            if "loss" in turn.output:
                self._turns.losses[turn.worker.index] = turn.output["loss"]
        self._turns.skipped |= self._groups.manual_backwards == backwards

    def _start_batch(self, group: list[Turn]) -> None:
        for turn, sparing in self._turns.each(group, self._population.weights.named):
            with sparing:
                self._turns.enter(turn, Stream.STEP, 0)
                goes_on = self._calls.start_batch(turn.batch, turn.index)
            if not goes_on and self.may_end_epoch:
                raise EndEpoch
            if not goes_on:
                raise RuntimeError(
                    "`on_train_batch_start` returned -1 for only some workers. An epoch ends for all or for none: to"
                    " skip one worker's batch, return None from `training_step`."
                )
            self.may_end_epoch = False

    def end_batch(self, turns: list[Turn]) -> None:
        for group in _by_replica(turns) if self._calls.has_end_hook else ():
            for turn, sparing in self._turns.each(group, self._population.weights.named):
                with sparing:
                    self._turns.enter(turn, Stream.BATCH_END)
                    self._calls.end_batch(turn.output, turn.batch, turn.index)
        self._turns.current = None
