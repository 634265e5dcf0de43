"""Weighted sums over the workers of all processes."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_dopt._changes import difference
from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.comm.coded import CodedSum
from lightning_dopt._engine.comm.link import Term, Total
from lightning_dopt._engine.comm.transport import Ranks
from lightning_dopt._flat import Schema, chunk_width, chunks, on_device, widened
from lightning_dopt._stacks import floats_of, in_runs, together
from lightning_dopt.vector import Vector


class Field(NamedTuple):
    """A flat tensor in a message: its length, the dtype that it is added up in, and the one that it travels in."""

    size: int
    summed_as: torch.dtype
    sent_as: torch.dtype

    @classmethod
    def of_weights(cls, channel: Channel, part: torch.dtype, size: int, one_term: bool = False) -> "Field":
        """A process that has only one term has nothing to add up, and so needs no wider total."""
        return cls(size, part if one_term else widened(part), channel.cast or part)


def fields_of(channel: Channel, weights: Schema, buffers: Schema, one_term: bool = False) -> list[Field]:
    """Buffers are summed in float64, so that entries that are equal on all workers can be told."""
    floats = [Field(size, torch.float64, widened(part)) for part, size in buffers.float_sizes.items()]
    return [Field.of_weights(channel, part, size, one_term) for part, size in weights.sizes.items()] + floats


def nbytes(fields: Sequence[Field]) -> int:
    """On the wire."""
    return sum(field.size * field.sent_as.itemsize for field in fields)


class Sum:
    """Running ``totals`` of this process's terms, which travel as one all-reduce for each dtype on the wire.

    The messages share the totals' memory wherever they can.
    """

    def __init__(self, channel: Channel, fields: Sequence[Field]) -> None:
        self._channel = channel
        self._device = channel.device
        self._size = sum(field.size for field in fields)
        self._width = chunk_width(self._device, self._size, copies=2)
        self._scratch: dict[tuple[str, torch.dtype], Tensor] = {}
        self._messages: list[Tensor] = []
        places: dict[int, tuple[Tensor, Tensor]] = {}
        for dtype in dict.fromkeys(field.sent_as for field in fields):
            together = {index: field for index, field in enumerate(fields) if field.sent_as == dtype}
            places |= zip(together, self._lay_out_message(list(together.values())), strict=True)
        self.totals = [places[index][0] for index in range(len(fields))]
        self._converted = [(total, place) for total, place in places.values() if total is not place]
        self._is_clear = True
        self._sent = False

    def _lay_out_message(self, fields: list[Field]) -> list[tuple[Tensor, Tensor]]:
        """Each field's total, and its place in the message."""
        size, summed_as, sent_as = fields[0]
        if len(fields) == 1 and summed_as.itemsize >= sent_as.itemsize:
            total = torch.zeros(size, dtype=summed_as, device=self._device)
            self._messages.append(total if summed_as == sent_as else total.view(sent_as)[:size])
            return [(total, self._messages[-1])]
        sizes = [field.size for field in fields]
        self._messages.append(torch.zeros(sum(sizes), dtype=sent_as, device=self._device))
        return [
            (place if field.summed_as == sent_as else torch.zeros_like(place, dtype=field.summed_as), place)
            for field, place in zip(fields, self._messages[-1].split(sizes), strict=True)
        ]

    def clear(self) -> None:
        if not self._is_clear:
            for total in self.totals:
                total.zero_()
        self._is_clear = True

    def add(self, index: int, terms: Tensor, origin: Tensor | None, shares: Sequence[float], compress: bool) -> None:
        """Add its share of each term less ``origin`` to a total. ``terms`` is one worker's, or has a row for each."""
        self._is_clear = False
        total = self.totals[index]
        cast = self._channel.cast if compress else None
        wide = widened(total.dtype)
        rows = torch.atleast_2d(terms)
        factors = None if len(set(shares)) == 1 else on_device(shares, wide, self._device)[:, None]
        is_native = (rows.dtype, rows.device) == (wide, total.device)
        needs_copy = origin is not None or cast is not None or factors is not None or not is_native
        if len(rows) == 1 and not needs_copy and total.dtype == wide:
            total.add_(rows[0], alpha=shares[0])
            return
        width = chunk_width(self._device, len(rows) * self._size, copies=wide.itemsize // 2, rows=len(rows))
        for start in range(0, len(total), width):
            chunk = slice(start, start + width)
            piece = rows[:, chunk]
            if origin is not None and is_native:
                piece = torch.sub(piece, origin[chunk].to(self._device), out=self._room("copy", wide, piece.shape))
            elif origin is not None:
                piece = self._through(wide, piece).sub_(origin[chunk].to(self._device))
            elif needs_copy:
                piece = self._through(wide, piece)
            if cast is not None:
                piece.copy_(self._through(cast, piece))
            if factors is not None:
                piece.mul_(factors)
            summed = piece[0] if len(rows) == 1 else torch.sum(piece, 0, out=self._room("sum", wide, piece.shape[1:]))
            total[chunk].add_(summed, alpha=shares[0] if factors is None else 1)

    def _room(self, name: str, dtype: torch.dtype, shape: torch.Size) -> Tensor:
        if (name, dtype) not in self._scratch or len(self._scratch[name, dtype]) < shape.numel():
            self._scratch[name, dtype] = torch.empty(shape.numel(), dtype=dtype, device=self._device)
        return self._scratch[name, dtype][: shape.numel()].view(shape)

    def _through(self, dtype: torch.dtype, chunk: Tensor) -> Tensor:
        return self._room("copy", dtype, chunk.shape).copy_(chunk)

    def start(self, ranks: Ranks) -> None:
        self._is_clear = False
        self._sent = not self._channel.transport.alone(ranks)
        if self._sent:
            # A message in its total's memory fills up from the front, behind the reading.
            for total, place in self._converted:
                for chunk in chunks(len(total), self._width):
                    place[chunk] = self._through(place.dtype, total[chunk])
            self._channel.start_sum(self._messages, ranks)

    def finish(self) -> None:
        """Wait, and leave the sums over the processes in ``totals``."""
        if not self._sent:
            return
        self._channel.wait()
        for total, place in self._converted:
            for chunk in reversed(list(chunks(len(total), self._width))):
                total[chunk] = self._through(place.dtype, place[chunk])
        self._sent = False


class ProcessSum:
    """A ``ModelSum`` as an all-reduce, and under a codec a ``CodedSum`` for the weights.

    A process that fails ends the run, so every term counts, and its error can be updated as it is sent.
    """

    def __init__(self, channel: Channel, ranks: Ranks, weights: Schema, buffers: Schema, one_term: bool) -> None:
        self._ranks = ranks
        self._coded = None
        if channel.codec is not None:
            self._coded = CodedSum(channel, weights, ranks)
            weights = weights.only(())
        self._sum = Sum(channel, fields_of(channel, weights, buffers, one_term))
        parts = {part: total.to(part) for part, total in zip(weights.sizes, self._sum.totals, strict=False)}
        self._weights = Vector.flat(weights.on(channel.device), parts)
        self._buffers = Vector.flat(buffers.on(channel.device))

    def begin(self, places: Mapping[int, int]) -> None:
        self._sum.clear()
        if self._coded is not None:
            senders: dict[int, list[int]] = {rank: [] for rank in self._ranks}
            for worker, rank in places.items():
                senders[rank].append(worker)
            self._coded.begin(senders)

    def add(
        self,
        terms: Sequence[Term],
        errors: Sequence[Vector] | None = None,
        compressed: bool = False,
        decay: float = 1.0,
    ) -> None:
        if errors is not None and decay != 1:
            for [error] in together([errors[term.row] for term in terms]):
                error.mul_(decay)
        for origin, run in groupby(terms, key=attrgetter("origin")):
            self._add_alike(list(run), origin, errors, compressed)

    def _add_alike(
        self, terms: Sequence[Term], origin: Vector | None, errors: Sequence[Vector] | None, compressed: bool
    ) -> None:
        """Terms with one origin, whose rows can be added at once."""
        shares = [term.share for term in terms]
        vectors = [term.vector for term in terms]

        def of(rows: int | slice) -> list[float]:
            return [shares[rows]] if isinstance(rows, int) else shares[rows]

        if self._coded is not None:
            own_errors = None if errors is None else [errors[term.row] for term in terms]
            self._coded.add([term.worker for term in terms], vectors, origin, shares, own_errors)
        else:
            for rows, [vector] in in_runs(len(terms), vectors):
                for index, part in enumerate(self._weights.parts):
                    subtrahend = None if origin is None else origin.parts[part]
                    self._sum.add(index, vector.parts[part], subtrahend, of(rows), compress=not compressed)
        if self._buffers.schema.float_sizes:
            for rows, [buffers] in in_runs(len(terms), [term.buffers for term in terms]):
                for index, floats in enumerate(floats_of(buffers), len(self._weights.parts)):
                    self._sum.add(index, floats, None, of(rows), compress=False)

    def start(self) -> None:
        self._sum.start(self._ranks)
        if self._coded is not None:
            self._coded.start()

    def finish(self) -> Total:
        self._sum.finish()
        results = [*self._weights.parts.values(), *floats_of(self._buffers)]
        for result, total in zip(results, self._sum.totals, strict=True):
            if result is not total:
                result.copy_(total)
        weights = self._weights if self._coded is None else self._coded.finish()
        return Total(weights, self._buffers, counted=1.0)


def weighted_change(base: Tensor, shares: Iterable[tuple[Tensor, float]]) -> Tensor:
    """Σ share · (value − ``base``), for single tensors that lie in no worker's row."""
    change = torch.zeros_like(base, memory_format=torch.contiguous_format)
    for value, share in shares:
        change.add_(difference(value, base), alpha=share)
    return change
