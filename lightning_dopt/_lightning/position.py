"""Where a run stands.

Lightning's counters can't tell a save before validation from one after it, and count an epoch cut short by
``max_steps`` as complete. An exact resume needs both, so the run keeps its own position and sets the counters from it.
"""

from dataclasses import dataclass
from typing import Any, Literal

Stage = Literal["between", "ready", "stepped", "validated", "closed"]
"""In order: before an epoch's first hook; before a batch; after it; after its validation; after the epoch's hooks."""


@dataclass
class Position:
    epoch: int
    batch: int
    """Batches done in this epoch."""
    batches: int
    """Batches done in all."""
    first: int
    """``batches`` when this fit began."""
    step: int
    """Steps done, as periods count them."""
    stage: Stage = "between"
    last: bool = False
    """Whether the epoch has no more batches."""

    def next_epoch(self) -> None:
        self.epoch, self.batch, self.stage, self.last = self.epoch + 1, 0, "between", False

    @classmethod
    def of_counters(cls, fit_loop: Any, resuming: bool) -> "Position":
        """The best that can be read from Lightning's own counters."""
        epochs, progress = fit_loop.epoch_progress.current, fit_loop.epoch_loop.batch_progress
        batches, step = progress.total.processed, fit_loop.epoch_loop._batches_that_stepped
        position = cls(epochs.processed, 0, batches, batches, step)
        if resuming and epochs.started > epochs.processed:
            position.batch, position.last = progress.current.processed, progress.is_last_batch
            position.stage = "stepped" if progress.total.processed > progress.total.completed else "ready"
            position.step += position.stage == "stepped"
        return position

    def set_counters(self, fit_loop: Any) -> None:
        epoch_loop = fit_loop.epoch_loop
        begun, closed = self.stage != "between", self.stage == "closed"
        for epochs in (fit_loop.epoch_progress.total, fit_loop.epoch_progress.current):
            epochs.ready = epochs.started = self.epoch + begun
            epochs.processed = epochs.completed = self.epoch + closed
        progress = epoch_loop.batch_progress
        for batches, count in ((progress.total, self.batches), (progress.current, self.batch)):
            batches.ready = batches.started = batches.processed = batches.completed = count
        progress.is_last_batch = self.last
        automatic, manual = epoch_loop.automatic_optimization, epoch_loop.manual_optimization
        for loop in (fit_loop, epoch_loop, epoch_loop.val_loop, automatic, manual):
            loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False
