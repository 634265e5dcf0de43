"""The arithmetic of mixing with neighbours, for one worker at a time or for all at once."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_dopt._flat import Schema, chunk_width, chunks, widened


class Mixer:
    """Weighted sums over neighbours' flat tensors, which allocate only once."""

    def __init__(self, weights: Schema, buffers: Schema, workers: int) -> None:
        device = self._device = weights.device
        self._width = chunk_width(device, workers * sum(weights.sizes.values()), copies=2)
        self._sizes = weights.sizes
        self._scratch: dict[torch.dtype, tuple[Tensor, ...]] = {}
        self._buffer_scratch = {
            part: [torch.empty(size, dtype=dtype, device=device) for dtype in (part, torch.bool, torch.bool)]
            for part, size in buffers.float_sizes.items()
        }

    def add_differences(self, whole: Tensor, sent: Tensor, others: list[tuple[Tensor, float]], alpha: float) -> None:
        """Through the neighbours' running mean, which takes one pass for each and leaves equal entries as they are."""
        if whole.dtype not in self._scratch:
            size = min(self._sizes[whole.dtype], self._width)
            self._scratch[whole.dtype] = torch.empty(2, size, dtype=widened(whole.dtype), device=self._device).unbind()
        short = len(whole) <= self._width
        for chunk in chunks(len(whole), self._width):
            target, own, *theirs = (t if short else t[chunk] for t in (whole, sent, *(other for other, _ in others)))
            mean, spare = (t if len(t) == len(target) else t[: len(target)] for t in self._scratch[whole.dtype])
            as_sent = own.dtype == mean.dtype
            running, total = theirs[0] if as_sent else mean.copy_(theirs[0]), others[0][1]
            for other, (_, weight) in zip(theirs[1:], others[1:], strict=True):
                total += weight
                running = torch.lerp(running, other if as_sent else spare.copy_(other), weight / total, out=mean)
            target.add_(torch.sub(running, own if as_sent else spare.copy_(own), out=mean), alpha=alpha * total)

    def combine(self, buffers: Tensor, others: list[tuple[Tensor, float]]) -> None:
        """A convex combination, so that variances stay positive. Entries equal all round stay as they are."""
        mixed, same, equal = self._buffer_scratch[buffers.dtype]
        own = 1 - sum(weight for _, weight in others)
        torch.mul(buffers, own, out=mixed) if own > 1e-12 else mixed.zero_()
        same.fill_(True)
        for other, weight in others:
            mixed.add_(other, alpha=weight)
            same.logical_and_(torch.eq(other, buffers, out=equal))
        torch.where(same, buffers, mixed, out=buffers)


class Pattern(NamedTuple):
    """Workers that give their neighbours the same ``weights``. All tensors hold rows."""

    takers: Tensor | None
    """None is all of the process's workers."""
    givers: list[Tensor]
    weights: tuple[float, ...]


def patterns_of(
    takes: Mapping[int, Sequence[tuple[int, float]]], rows: Mapping[int, int], count: int, device: torch.device
) -> list[Pattern]:
    """``rows`` gives each group's row among all that was sent, where the process's own ``count`` come first."""
    tables: dict[tuple[float, ...], list[list[int]]] = {}
    for taker, pairs in takes.items():
        givers, weights = zip(*pairs, strict=True)
        tables.setdefault(weights, []).append([rows[group] for group in (taker, *givers)])
    patterns = []
    for weights, table in tables.items():
        takers, *columns = torch.tensor(table).T.contiguous().to(device, non_blocking=True)
        patterns.append(Pattern(None if len(table) == count else takers, columns, weights))
    return patterns


def mix_rows(
    target: Tensor, sent: Sequence[Tensor], patterns: Sequence[Pattern], alpha: float | None, width: int
) -> None:
    """As :class:`Mixer` does for weights, or for buffers if ``alpha`` is None. ``sent`` are blocks of rows."""
    for chunk in chunks(target.shape[1], width):
        own, table = (
            target[:, chunk],
            torch.cat([each[:, chunk] for each in sent]) if len(sent) > 1 else sent[0][:, chunk],
        )
        table = table.to(widened(target.dtype))
        for takers, givers, weights in patterns:
            before = table[: len(own)] if takers is None else table.index_select(0, takers)
            now = own if takers is None else own.index_select(0, takers)
            if alpha is None:
                _combine(now, [table.index_select(0, rows) for rows in givers], weights)
            else:
                mean, total = table.index_select(0, givers[0]), weights[0]
                for rows, weight in zip(givers[1:], weights[1:], strict=True):
                    total += weight
                    mean.lerp_(table.index_select(0, rows), weight / total)
                now.add_(mean.sub_(before), alpha=alpha * total)
            if takers is not None:
                own.index_copy_(0, takers, now)


def _combine(buffers: Tensor, others: Sequence[Tensor], weights: Sequence[float]) -> None:
    own, same = 1 - sum(weights), torch.ones_like(buffers, dtype=torch.bool)
    mixed = buffers * own if own > 1e-12 else torch.zeros_like(buffers)
    for other, weight in zip(others, weights, strict=True):
        mixed.add_(other, alpha=weight)
        same &= other == buffers
    buffers.copy_(torch.where(same, buffers, mixed))
