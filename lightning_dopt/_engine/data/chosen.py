"""Batches that keep their members, in an order that the rule chooses."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_dopt._engine.data.plans import Plan, Row, ShardPlan
from lightning_dopt._engine.data.sources import IndexedSource


class ChosenPlan(Plan):
    """The batches of one pass of another plan. ``order`` is every worker's choice for this epoch."""

    steps: int

    def __init__(
        self, source: IndexedSource, fraction: float, choose: Callable[[Sequence[int], int, int], np.ndarray]
    ) -> None:
        plan = source.plan
        layout = source.context.layout
        assert source.steps is not None
        self._local = layout.local
        self._device = source.context.transport.device
        self._choose = choose
        self._batches = plan.one_pass()
        self.sizes = plan.sizes
        workers = range(layout.workers)
        self._counts = [plan.batches_of(k) if isinstance(plan, ShardPlan) else source.steps for k in workers]
        self.steps = max(1, round(fraction * source.steps))
        self.order: Tensor | None = None

    def _fits(self, order: Tensor) -> bool:
        if order.shape != (len(self._counts), self.steps) or order.is_floating_point():
            return False
        return bool(((order >= 0) & (order < torch.tensor(self._counts)[:, None])).all())

    def restore(self, order: Tensor | None) -> None:
        if order is not None and self._fits(order.cpu()):
            self.order = order.to(self._device)

    @override
    def rows(self, epoch: int, start: int, done: int) -> Iterator[Row]:
        if start == 0 or self.order is None:
            order = torch.as_tensor(np.asarray(self._choose(self._counts, self.steps, done - start)))
            if not self._fits(order):
                raise ValueError(
                    f"`choose_batches` must give each of the {len(self._counts)} workers {self.steps} whole numbers"
                    " below its count of batches."
                )
            self.order = order.long().to(self._device)
        for choices in self.order[self._local.start : self._local.stop, start:].T.tolist():
            yield [batches[choice] for batches, choice in zip(self._batches, choices, strict=True)]
