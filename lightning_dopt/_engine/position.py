"""Where a run stands.

Lightning's counters can't tell a save before validation from one after it, and count an epoch cut short by
``max_steps`` as complete. An exact resume needs both, so the run keeps its own position and sets the counters from it.
"""

from dataclasses import dataclass
from typing import Literal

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
    is_idle: bool = False
    """Whether nobody has trained in the latest step, so that it says nothing of the run's progress."""
    skipped: int = 0
    """The steps among ``step`` that a site has not taken itself, because the run had gone on without it."""
    skipped_in_epoch: int = 0

    def skip(self, steps: int) -> None:
        self.step += steps
        self.skipped += steps
        self.skipped_in_epoch += steps
