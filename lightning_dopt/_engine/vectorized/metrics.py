"""Metrics add up in place, which can't be mapped. Their calls leave ``vmap``, and are made row by row."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_dopt._structures import filled, rows_of, stack_of, tensors_of


class _Outside(torch.autograd.Function):
    """Calls ``function`` outside ``vmap``, with all rows of the tensors at once. That is what a rule for it gets."""

    @staticmethod
    def forward(function: Callable[..., tuple[Tensor, ...]], *tensors: Tensor) -> Any:
        raise NotImplementedError

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, dimensions: Any, function: Callable[..., tuple[Tensor, ...]], *tensors: Tensor) -> Any:
        pairs = zip(tensors, dimensions[1:], strict=True)
        results = function(*(t.expand(info.batch_size, *t.shape) if d is None else t.movedim(d, 0) for t, d in pairs))
        return results, (0,) * len(results)


class MetricCalls:
    """Those of one mapped step. ``row`` is a mapped tensor, so that even a call without any finds the way out.

    Attributes:
        results: By its id, what each metric's ``forward`` has last returned for all rows.
    """

    def __init__(self, row: Tensor) -> None:
        self._row = row
        self._is_outside = False
        self.results: dict[int, Any] = {}

    def replacements(self, metrics: Sequence[Metric]) -> list[tuple[Any, str, Any]]:
        """Each metric with a method's name and what is to stand in for it."""
        return [
            (metric, name, partial(self._call, metric, getattr(metric, name)))
            for metric in metrics
            for name in ("forward", "update")
        ]

    def _call(self, metric: Metric, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_outside:
            return method(*args, **kwargs)
        stacked = None

        def for_each_row(row: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
            nonlocal stacked
            arguments = rows_of(filled((args, kwargs), tensors), len(row))
            self._is_outside = True
            try:
                stacked = stack_of([method(*own, **named) for own, named in arguments])
            finally:
                self._is_outside = False
            return row, *tensors_of(stacked)

        _, *mapped = _Outside.apply(for_each_row, self._row, *tensors_of((args, kwargs)))  # type: ignore[no-untyped-call]
        if stacked is not None:
            self.results[id(metric)] = stacked
        return filled(stacked, mapped)
