"""The arithmetic of mixing."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_dopt._flat import chunk_width, widened


class Pick(NamedTuple):
    """One worker's flat tensor, or some ``rows`` of a stack of them. None is all that ``source`` has."""

    source: Tensor
    rows: Tensor | None = None


class Pattern(NamedTuple):
    """Workers that give their neighbours the same ``weights``. All tensors hold numbers of rows."""

    takers: Tensor | None
    """None is all of the process's workers."""
    givers: list[Tensor]
    weights: Sequence[float]


def patterns_of(
    takes: Mapping[int, tuple[list[int], list[float]]], rows: Mapping[int, int], count: int, device: torch.device
) -> list[Pattern]:
    """``rows`` gives each group's row among all that was sent, where the process's own ``count`` come first."""
    tables: dict[tuple[float, ...], list[list[int]]] = {}
    for taker, (givers, weights) in takes.items():
        tables.setdefault(tuple(weights), []).append([rows[group] for group in (taker, *givers)])
    patterns = []
    for shared_weights, table in tables.items():
        takers, *columns = torch.tensor(table).T.contiguous().to(device, non_blocking=True)
        patterns.append(Pattern(None if len(table) == count else takers, columns, shared_weights))
    return patterns


def correct_buffers(now: Tensor, sent: Tensor, mixed: Tensor, own_weight: float) -> None:
    """b ← b + (``mixed`` − b as it was ``sent``), as for weights. So no step's update of a statistic is mixed away.

    Where that would take a positive entry to zero or below, as it could a variance, b as it is now takes the place of
    what was sent in the mix, with its ``own_weight``.
    """
    moved = now - sent
    corrected = mixed + moved
    loses_sign = (corrected <= 0) & (torch.minimum(torch.minimum(now, sent), mixed) > 0)
    corrected = torch.where(loses_sign, torch.add(mixed, moved, alpha=own_weight), corrected)
    corrected = torch.where(now == sent, mixed, corrected)
    # What was sent as a placeholder, such as -inf or NaN, has no difference to correct.
    torch.where((mixed == sent) | (~sent.isfinite() & now.isfinite()), now, corrected, out=now)


class Mixer:
    """Mixes one worker or many at once, to the same bits. It works in chunks, and allocates only once.

    ``size`` is the number of all the values that it mixes in an exchange.
    """

    def __init__(self, device: torch.device, size: int) -> None:
        self._device = device
        self._size = size
        self._scratch: dict[tuple[str, torch.dtype], Tensor] = {}
        self._views: dict[tuple[str, torch.dtype, tuple[int, ...]], Tensor] = {}

    def add_differences(
        self, target: Pick, sent: Pick, others: Sequence[Pick], weights: Sequence[float], alpha: float
    ) -> None:
        """Add ``alpha`` · Σ weight · (other − ``sent``).

        It goes through the others' running mean, which takes one pass for each and leaves equal entries as they are.
        """
        wide = widened(target.source.dtype)
        for now, columns in self._chunks(target):
            room = self._room("mean", wide, now.shape)
            mean = self._take(others[0], columns, "mean", wide)
            total = weights[0]
            for other, weight in zip(others[1:], weights[1:], strict=True):
                total += weight
                mean = torch.lerp(mean, self._take(other, columns, "other", wide), weight / total, out=room)
            torch.sub(mean, self._take(sent, columns, "other", wide), out=room)
            now.add_(room, alpha=alpha * total)

    def mix_buffers(self, target: Pick, sent: Pick, others: Sequence[Pick], weights: Sequence[float]) -> None:
        """See :func:`correct_buffers`. The mix of entries that were sent equal all round is exactly their value."""
        own_weight = 1 - sum(weights)
        for now, columns in self._chunks(target):
            before = self._take(sent, columns, "sent", now.dtype)
            mixed = self._room("mean", now.dtype, now.shape)
            all_equal = self._room("all equal", torch.bool, now.shape).fill_(True)
            equal = self._room("equal", torch.bool, now.shape)
            if own_weight > 1e-12:
                torch.mul(before, own_weight, out=mixed)
            else:
                mixed.zero_()
            for other, weight in zip(others, weights, strict=True):
                theirs = self._take(other, columns, "other", now.dtype)
                mixed.add_(theirs, alpha=weight)
                all_equal.logical_and_(torch.eq(theirs, before, out=equal))
            correct_buffers(now, before, torch.where(all_equal, before, mixed, out=mixed), own_weight)

    def _chunks(self, target: Pick) -> Iterator[tuple[Tensor, slice | None]]:
        """Runs of the target's columns to change in place, each with its place. None is all columns."""
        source, rows = target
        length = source.shape[-1]
        height = math.prod(source.shape[:-1]) if rows is None else rows.shape[0]
        width = chunk_width(self._device, self._size, copies=max(2, source.element_size() // 2), rows=height)
        for start in range(0, length, width):
            columns = None if length <= width else slice(start, start + width)
            now = self._take(target, columns, "target", source.dtype)
            yield now, columns
            if rows is not None:
                (source if columns is None else source[:, columns]).index_copy_(0, rows, now)

    def _take(self, pick: Pick, columns: slice | None, name: str, dtype: torch.dtype) -> Tensor:
        """A view if that will do, and otherwise a copy in the scratch of this ``name``."""
        values, rows = pick
        if columns is not None:
            values = values[..., columns]
        if rows is not None:
            room = self._room(name, values.dtype, (rows.shape[0], values.shape[1]))
            values = torch.index_select(values, 0, rows, out=room)
        return values if values.dtype == dtype else self._room(name, dtype, values.shape).copy_(values)

    def _room(self, name: str, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        view = self._views.get((name, dtype, shape))
        if view is None:
            size = math.prod(shape)
            if (name, dtype) not in self._scratch or len(self._scratch[name, dtype]) < size:
                self._views = {}
                self._scratch[name, dtype] = torch.empty(size, dtype=dtype, device=self._device)
            view = self._views[name, dtype, shape] = self._scratch[name, dtype][:size].view(shape)
        return view
