"""Weighted means over workers and processes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_dopt._engine.comm.transport import Pending, Ranks, Transport
from lightning_dopt._flat import Schema, Vector, chunk_width, chunks, widened


class Average:
    """The mean of models: ``add`` the local ones, ``start``, and later ``finish``.

    It takes one collective per dtype on the wire, and allocates only when it is built. Weights are compressed
    worker by worker, in one process too. Buffers are not compressed.
    """

    def __init__(
        self, transport: Transport, ranks: Ranks, weights: Schema, buffers: Schema, wire: torch.dtype | None
    ) -> None:
        self._transport, self._ranks, self._wire = transport, ranks, wire
        self.weights, self.buffers = Vector(weights), Vector(buffers)
        device = weights.device
        self._weight_sums = {
            part: mean if widened(part) == part else torch.zeros_like(mean, dtype=widened(part))
            for part, mean in self.weights.parts.items()
        }
        self._buffer_sums = {
            part: torch.zeros(size, dtype=torch.float64, device=device) for part, size in buffers.float_sizes.items()
        }
        self._width = min(chunk_width(device), max([1, *weights.sizes.values(), *buffers.sizes.values()]))
        dtypes = {*map(widened, weights.sizes), torch.float64, wire or torch.float64}
        self._scratch = {dtype: torch.empty(self._width, dtype=dtype, device=device) for dtype in dtypes}

        segments = [(total, wire or part) for part, total in self._weight_sums.items()]
        segments += [(total, widened(part)) for part, total in self._buffer_sums.items()]
        self._messages: list[Tensor] = []
        self._slots: list[tuple[Tensor, Tensor]] = []
        for dtype in () if transport.alone(ranks) else dict.fromkeys(dtype for _, dtype in segments):
            totals = [total for total, other in segments if other == dtype]
            sizes = [len(total) for total in totals]
            self._messages.append(torch.empty(sum(sizes), dtype=dtype, device=device))
            self._slots += zip(totals, self._messages[-1].split(sizes), strict=True)
        self._pending = Pending()

    def clear(self) -> None:
        for total in (*self._weight_sums.values(), *self._buffer_sums.values()):
            total.zero_()

    def add(self, weights: Vector, origin: Vector | None, buffers: Vector, share: float, exact: bool = False) -> None:
        """Add ``share`` of ``weights − origin`` and of ``buffers``. ``exact`` skips the compression of the term."""
        for part, total in self._weight_sums.items():
            for chunk in chunks(len(total), self._width):
                term = self._scratch[total.dtype][: chunk.stop - chunk.start].copy_(weights.parts[part][chunk])
                if origin is not None:
                    term.sub_(origin.parts[part][chunk])
                if self._wire is not None and not exact:
                    term.copy_(self._scratch[self._wire][: len(term)].copy_(term))
                total[chunk].add_(term, alpha=share)
        for part, total in self._buffer_sums.items():
            for chunk in chunks(len(total), self._width):
                term = self._scratch[torch.float64][: chunk.stop - chunk.start].copy_(buffers.parts[part][chunk])
                total[chunk].add_(term, alpha=share)

    def start(self) -> None:
        for total, slot in self._slots:
            slot.copy_(total)
        self._pending = self._transport.start_sum(self._messages, self._ranks)

    def wait(self) -> None:
        self._transport.finish(self._pending)

    def finish(self) -> None:
        """Wait, and leave the means in ``weights`` and ``buffers``."""
        self.wait()
        for total, slot in self._slots:
            total.copy_(slot)
        for vector, sums in ((self.weights, self._weight_sums), (self.buffers, self._buffer_sums)):
            for part, total in sums.items():
                vector.parts[part].copy_(total)


def land_buffers(now: Vector, sent: Vector, mean: Vector, terms: int) -> None:
    """b ← b/n as it is now + Σ b_j/n over the others as sent.

    A sum of equal numbers is rounded like any other, so an entry within that rounding of the mean is taken to be
    equal everywhere, and stays as it is.
    """
    for part in mean.schema.float_sizes:
        current, before, average = now.parts[part], sent.parts[part], mean.parts[part]
        rounding = min(terms, 16) * torch.finfo(widened(part)).eps + terms * torch.finfo(torch.float64).eps
        average = torch.where(torch.isclose(average, before, rtol=rounding, atol=0), before, average)
        torch.where(current == before, average, average + (current - before) / terms, out=current)


def exact_mean(transport: Transport, terms: Sequence[tuple[Tensor, float]], count: float, out: Tensor) -> None:
    """Σ weight·term / ``count`` over all processes' flat ``terms``, the same to the last bit on every layout.

    With whole weights, sums of narrower numbers in float64 are exact for all practical purposes, so that their order
    does not matter. Float64 numbers are summed as two such halves.
    """
    halves = 2 if out.dtype == torch.float64 else 1
    largest = torch.finfo(torch.float32).max
    for chunk in chunks(len(out), min(max(len(out) // 8, 2**14), 2**22)):
        total = out.new_zeros((halves, chunk.stop - chunk.start), dtype=torch.float64)
        for term, weight in terms:
            if halves == 1:
                total[0].add_(term[chunk], alpha=weight)
            else:
                high = term[chunk].clamp(-largest, largest).float().double()
                total[0].add_(high, alpha=weight)
                total[1].add_(term[chunk] - high, alpha=weight)
        transport.sum(total)
        out[chunk] = total.div_(count).sum(0)
