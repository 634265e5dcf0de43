"""Lightning's progress counters, kept as they would be under DDP."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import lightning.pytorch as pl

from lightning_dopt._engine.position import Position
from lightning_dopt._patching import patched


def position_of(fit_loop: Any, resuming: bool) -> Position:
    """The best that can be read from Lightning's own counters."""
    epochs = fit_loop.epoch_progress.current
    progress = fit_loop.epoch_loop.batch_progress
    batches = progress.total.processed
    step = fit_loop.epoch_loop._batches_that_stepped
    position = Position(epochs.processed, 0, batches, batches, step)
    if resuming and epochs.started > epochs.processed:
        position.batch = progress.current.processed
        position.last = progress.is_last_batch
        position.stage = "stepped" if progress.total.processed > progress.total.completed else "ready"
        position.step += position.stage == "stepped"
    return position


def set_counters(fit_loop: Any, position: Position) -> None:
    epoch_loop = fit_loop.epoch_loop
    begun = position.stage != "between"
    closed = position.stage == "closed"
    for epochs in (fit_loop.epoch_progress.total, fit_loop.epoch_progress.current):
        epochs.ready = epochs.started = position.epoch + begun
        epochs.processed = epochs.completed = position.epoch + closed
    progress = epoch_loop.batch_progress
    for batches, count in ((progress.total, position.batches), (progress.current, position.batch)):
        batches.ready = batches.started = batches.processed = batches.completed = count
    progress.is_last_batch = position.last
    automatic = epoch_loop.automatic_optimization
    manual = epoch_loop.manual_optimization
    for loop in (fit_loop, epoch_loop, epoch_loop.val_loop, automatic, manual):
        loop.on_iteration_done()  # which ends Lightning's own way of resuming


def in_epoch(trainer: pl.Trainer, epoch: int) -> AbstractContextManager[None]:
    """That is the ``current_epoch`` in here."""
    epochs = trainer.fit_loop.epoch_progress.current
    return patched((epochs, "processed", epoch), (epochs, "completed", epoch))


class StepCounters:
    """Lightning counts optimizer steps. Every worker starts from the same count, and the furthest one stands."""

    def __init__(self, loop: Any, automatic: bool) -> None:
        optimizer = loop.automatic_optimization.optim_progress.optimizer
        groups = [optimizer.step, optimizer.zero_grad] if automatic else [loop.manual_optimization.optim_step_progress]
        self._trackers = [tracker for group in groups for tracker in (group.total, group.current)]
        self._steps = groups[0]
        self._latest = 1

    def _read(self) -> list[dict[str, int]]:
        return [dict(vars(tracker)) for tracker in self._trackers]

    def _write(self, counts: list[dict[str, int]]) -> None:
        for tracker, count in zip(self._trackers, counts, strict=True):
            vars(tracker).update(count)

    @contextmanager
    def step(self, ends_step: bool, as_one: bool) -> Iterator[None]:
        """A process whose workers all sit the step out counts as many updates as in the step before."""
        self._start = self._furthest = self._read()
        self._has_updated = False
        try:
            yield
        finally:
            self._write(self._start)
        if as_one:
            self._steps.increment_by(1)
        elif self._has_updated:
            self._write(self._furthest)
            self._latest = self._furthest[0]["completed"] - self._start[0]["completed"] or self._latest
        elif ends_step:
            self._steps.increment_by(self._latest)

    def rewind(self) -> None:
        self._write(self._start)

    def note(self) -> None:
        self._has_updated = True
        if self._trackers[0].completed >= self._furthest[0]["completed"]:
            self._furthest = self._read()
