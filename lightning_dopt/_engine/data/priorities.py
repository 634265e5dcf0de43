"""Batches that keep their members, so that each can remember its lowest loss."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_dopt._engine.data.plans import Plan, Row, ShardPlan
from lightning_dopt._engine.data.sources import IndexedSource, Source
from lightning_dopt._seeds import Stream, numpy_generator


class FixedPlan(Plan):
    """One pass of another plan, again and again. With ``fraction``, an epoch draws its batches by their lowest loss.

    ``lowest`` and the order hold every worker's batches, and are the same on all processes.
    """

    steps: int

    def __init__(self, source: Source, fraction: float | None) -> None:
        if not isinstance(source, IndexedSource) or source.steps is None:
            raise ValueError(
                "`prioritize` and `keep_best` need batches that can be loaded again: a DataLoader with a length over a"
                " map-style data set, not an IterableDataset."
            )
        plan, layout = source.plan, source.context.layout
        self._seed, self._local, self._fraction = source.context.seed, layout.local, fraction
        self._batches, self.sizes = plan.one_pass(), plan.sizes
        self._counts = [
            plan.batches_of(k) if isinstance(plan, ShardPlan) else source.steps for k in range(layout.workers)
        ]
        self.steps = source.steps if fraction is None else max(1, round(fraction * source.steps))
        shape, self._device = (layout.workers, max(self._counts)), source.context.transport.device
        self.lowest = torch.full(shape, torch.inf, dtype=torch.float64, device=self._device)
        self._order = torch.zeros((layout.workers, self.steps), dtype=torch.int64, device=self._device)

    def _draw(self, done: int) -> np.ndarray:
        if self._fraction is None:
            return (done + np.arange(self.steps)) % np.array(self._counts)[:, None]
        lowest, order = self.lowest.cpu().numpy(), []
        if lowest.min() < 0:
            raise ValueError(f"`prioritize` needs positive losses, and a batch had {lowest.min():.4g}. Add a constant.")
        highest = lowest[np.isfinite(lowest)].max(initial=0) or 1
        for worker, count in enumerate(self._counts):
            weights = np.clip(lowest[worker, :count], 1e-12 * highest, highest)
            random = numpy_generator(self._seed, Stream.SHARD, worker, done)
            drawn = random.choice(count, min(count, self.steps), replace=False, p=weights / weights.sum())
            order.append(np.resize(drawn, self.steps))
        return np.stack(order)

    @override
    def rows(self, epoch: int, start: int, done: int) -> Iterator[Row]:
        if start == 0:
            self._order = torch.from_numpy(self._draw(done)).to(self._device)
        for choices in self._order[self._local.start : self._local.stop, start:].T.tolist():
            yield [batches[choice] for batches, choice in zip(self._batches, choices, strict=True)]

    def note(self, step: int, losses: Tensor) -> Tensor:
        """Take every worker's loss at ``step`` of the epoch. Returns those batches' lowest losses before it."""
        places = self._order[:, step, None]
        before = self.lowest.gather(1, places)
        self.lowest.scatter_(1, places, torch.fmin(before, losses[:, None]))
        return before[:, 0]

    def state_dict(self) -> dict[str, Any]:
        return {"lowest": self.lowest, "order": self._order}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (state["lowest"].shape, state["order"].shape) == (self.lowest.shape, self._order.shape):
            self.lowest, self._order = state["lowest"], state["order"]
