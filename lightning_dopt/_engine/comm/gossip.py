"""Mixing with neighbours: one message per peer process, and none between workers of one process."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from lightning_dopt._engine.comm.average import Average, land_buffers
from lightning_dopt._engine.comm.transport import Pending, Transport
from lightning_dopt._engine.layout import Layout
from lightning_dopt._flat import Schema, Vector, aligned, chunk_width, chunks, widened

Models = Mapping[int, tuple[Vector, Vector]]
"""Weights and buffers of the groups that this process leads, in order."""


@dataclass
class Routes:
    """One mixing matrix, as this process sees it."""

    takes: dict[int, list[tuple[int, float]]]
    """For each group led here, the others that it takes from with their weights, in ascending order."""
    sends: dict[int, list[int]]
    """For each peer process, the groups that go to it."""
    receives: dict[int, list[int]]

    @classmethod
    def of(cls, matrix: sparse.csr_array, layout: Layout, labels: np.ndarray | None = None) -> "Routes":
        edges = matrix.tocoo()
        takers, givers = (edges.row, edges.col) if labels is None else (labels[edges.row], labels[edges.col])
        takes: dict[int, list[tuple[int, float]]] = {}
        sends: dict[int, set[int]] = {}
        receives: dict[int, set[int]] = {}
        for taker, giver, weight in sorted(zip(takers.tolist(), givers.tolist(), edges.data.tolist(), strict=True)):
            if taker == giver or weight == 0:
                continue
            target, source = layout.leader_of(taker), layout.leader_of(giver)
            if target == layout.rank:
                takes.setdefault(taker, []).append((giver, weight))
                if source != target:
                    receives.setdefault(source, set()).add(giver)
            elif source == layout.rank:
                sends.setdefault(target, set()).add(giver)
        return cls(takes, *({peer: sorted(groups) for peer, groups in side.items()} for side in (sends, receives)))


class _Packets:
    """Rows of bytes, each one model: its weights in the wire format, then its floating-point buffers."""

    def __init__(self, count: int, fields: list[tuple[torch.dtype, int]], device: torch.device) -> None:
        sizes = [aligned(size * dtype.itemsize) for dtype, size in fields]
        self.bytes = torch.zeros(count, sum(sizes), dtype=torch.uint8, device=device)
        self.fields = [
            [raw.view(dtype)[:size] for raw, (dtype, size) in zip(row.split(sizes), fields, strict=True)]
            for row in (self.bytes if fields else ())
        ]


class Mixer:
    """x_k += Σ_j W_kj (Q(x_j) − Q(x_k)), with every x as it was at ``start``.

    The order of the terms and the width of the chunks are fixed, so the result is the same on every layout.
    """

    def __init__(self, transport: Transport, weights: Schema, buffers: Schema, wire: torch.dtype | None) -> None:
        self._transport, self._device, self._schemas = transport, weights.device, (weights, buffers)
        self._weight_parts, self._buffer_parts = list(weights.sizes), list(buffers.float_sizes)
        self._fields = [(wire or part, size) for part, size in weights.sizes.items()]
        self._fields += buffers.float_sizes.items()
        self._pools: dict[str, _Packets] = {}
        self._width = chunk_width(self._device)
        self._scratch = {
            part: torch.empty(2, min(size, self._width), dtype=widened(part), device=self._device).unbind()
            for part, size in weights.sizes.items()
        }
        self._buffer_scratch = {
            part: [torch.empty(size, dtype=dtype, device=self._device) for dtype in (part, torch.bool, torch.bool)]
            for part, size in buffers.float_sizes.items()
        }
        self._packets: dict[int, list[Tensor]] = {}
        self._pending = Pending()

    def _pool(self, name: str, count: int) -> _Packets:
        if name not in self._pools or len(self._pools[name].bytes) < count:
            self._pools[name] = _Packets(count, self._fields, self._device)
        return self._pools[name]

    def start(self, models: Models, routes: Routes) -> None:
        if not self._fields:
            return
        outbox = self._pool("outbox", len(models))
        self._packets = dict(zip(models, outbox.fields, strict=True))
        for group, (weights, buffers) in models.items() if routes.takes or routes.sends else ():
            sources = [*weights.parts.values(), *(buffers.parts[part] for part in self._buffer_parts)]
            for field, source in zip(self._packets[group], sources, strict=True):
                field.copy_(source)

        first, sends, receives = next(iter(models), 0), {}, {}
        scattered = {peer: groups for peer, groups in routes.sends.items() if groups[-1] - groups[0] >= len(groups)}
        parcels, used = self._pool("parcels", sum(map(len, scattered.values()))).bytes, 0
        for peer, groups in routes.sends.items():
            if peer in scattered:
                for row, group in enumerate(groups, used):
                    parcels[row].copy_(outbox.bytes[group - first])
                sends[peer], used = parcels[used : used + len(groups)].view(-1), used + len(groups)
            else:
                sends[peer] = outbox.bytes[groups[0] - first : groups[-1] - first + 1].view(-1)
        inbox, used = self._pool("inbox", sum(map(len, routes.receives.values()))), 0
        for peer, groups in routes.receives.items():
            self._packets.update(zip(groups, inbox.fields[used : used + len(groups)], strict=True))
            receives[peer], used = inbox.bytes[used : used + len(groups)].view(-1), used + len(groups)
        self._pending = self._transport.start_swap(sends, receives)

    def wait(self) -> None:
        self._transport.finish(self._pending)

    def sent(self, group: int) -> tuple[Vector, Vector]:
        """The weights and floating-point buffers that a group led here has sent."""
        weights, buffers = map(Vector, self._schemas)
        targets = [*weights.parts.values(), *(buffers.parts[part] for part in self._buffer_parts)]
        for target, field in zip(targets, self._packets.get(group, ()), strict=True):
            target.copy_(field)
        return weights, buffers

    def finish(self, models: Models, routes: Routes) -> None:
        self.wait()
        for group, takes in routes.takes.items():
            weights, buffers = models[group]
            for index, part in enumerate(self._weight_parts):
                others = [(self._packets[giver][index], weight) for giver, weight in takes]
                self._mix_weights(weights.parts[part], self._packets[group][index], others)
            for index, part in enumerate(self._buffer_parts, len(self._weight_parts)):
                self._mix_buffers(buffers.parts[part], [(self._packets[giver][index], w) for giver, w in takes])

    def _mix_weights(self, weights: Tensor, sent: Tensor, others: list[tuple[Tensor, float]]) -> None:
        """Through the neighbours' running mean, which takes one pass for each and leaves equal entries as they are."""
        whole = len(weights) <= self._width
        for chunk in chunks(len(weights), self._width):
            target, own, *theirs = (t if whole else t[chunk] for t in (weights, sent, *(other for other, _ in others)))
            mean, spare = (t if whole else t[: len(target)] for t in self._scratch[weights.dtype])
            as_sent = own.dtype == mean.dtype
            running, total = theirs[0] if as_sent else mean.copy_(theirs[0]), others[0][1]
            for other, (_, weight) in zip(theirs[1:], others[1:], strict=True):
                total += weight
                running = torch.lerp(running, other if as_sent else spare.copy_(other), weight / total, out=mean)
            target.add_(torch.sub(running, own if as_sent else spare.copy_(own), out=mean), alpha=total)

    def _mix_buffers(self, buffers: Tensor, others: list[tuple[Tensor, float]]) -> None:
        """A convex combination, so that variances stay positive. Entries equal all round stay as they are."""
        mixed, same, equal = self._buffer_scratch[buffers.dtype]
        own = 1 - sum(weight for _, weight in others)
        torch.mul(buffers, own, out=mixed) if own > 1e-12 else mixed.zero_()
        same.fill_(True)
        for other, weight in others:
            mixed.add_(other, alpha=weight)
            same.logical_and_(torch.eq(other, buffers, out=equal))
        torch.where(same, buffers, mixed, out=buffers)


class CompleteMixer:
    """A mixer for the complete graph, as one all-reduce.

    A sum in the wire format is rounded again, which would blur the workers' mean at every step. So with compression
    the terms are differences from ``last_mean``, whose rounding is as small as they are.
    """

    def __init__(
        self,
        transport: Transport,
        weights: Schema,
        buffers: Schema,
        wire: torch.dtype | None,
        layout: Layout,
        last_mean: Vector | None,
    ) -> None:
        self._average = Average(transport, layout.leaders, weights, buffers, wire)
        self._wire, self._groups, self._last_mean = wire, layout.groups, last_mean
        self._sent: dict[int, tuple[Vector, Vector]] = {}

    def start(self, models: Models, routes: Routes) -> None:
        self._average.clear()
        for group, (weights, buffers) in models.items():
            if group not in self._sent:
                self._sent[group] = Vector(weights.schema), Vector(buffers.schema)
            rounded = self._sent[group][0].copy_(weights).round_(self._wire)
            self._average.add(rounded, self._last_mean, self._sent[group][1].copy_(buffers), 1 / self._groups, True)
        self._average.start()

    def wait(self) -> None:
        self._average.wait()

    def sent(self, group: int) -> tuple[Vector, Vector]:
        return self._sent[group]

    def finish(self, models: Models, routes: Routes) -> None:
        average = self._average
        average.finish()
        mean = average.weights if self._last_mean is None else self._last_mean.add_(average.weights)
        for group, (weights, buffers) in models.items():
            weights.sub_(self._sent[group][0].sub_(mean))
            land_buffers(buffers, self._sent[group][1], average.buffers, self._groups)
