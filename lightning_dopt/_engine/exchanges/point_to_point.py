"""Neighbours on any graph, with a message to each peer."""

from collections.abc import Sequence

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dopt._engine.budget import size_text
from lightning_dopt._engine.comm.swaps import Swap
from lightning_dopt._engine.comm.wire import Packets, Piece, Plain, bytes_of, pieces_of
from lightning_dopt._engine.exchanges.neighbours import Models, Neighbours
from lightning_dopt._engine.exchanges.routes import Routes
from lightning_dopt._flat import Schema, chunk_width, chunks, widened
from lightning_dopt.vector import Vector


class _Boxes:
    """The messages of one wire format: ``weights`` and then ``buffers``. They are kept from exchange to exchange."""

    def __init__(self, weights: list[Piece], buffers: Schema) -> None:
        self.weights, self._device = weights, buffers.device
        self.buffers = [Plain(part, size, part) for part, size in buffers.float_sizes.items()]
        self.nbytes = bytes_of([*self.weights, *self.buffers])
        self._pools: dict[str, Packets] = {}

    def pool(self, name: str, count: int) -> Packets:
        if name not in self._pools or len(self._pools[name].bytes) < count:
            self._pools.pop(name, None)
            self._pools[name] = Packets([*self.weights, *self.buffers], count, self._device)
        return self._pools[name]

    def messages(self, outbox: Packets, first: int, routes: Routes) -> dict[int, Tensor]:
        """One for each peer. Rows that are not next to each other in the outbox are copied together."""
        scattered = {peer: groups for peer, groups in routes.sends.items() if groups[-1] - groups[0] >= len(groups)}
        copies, used, messages = self.pool("copies", sum(map(len, scattered.values()))), 0, {}
        for peer, groups in routes.sends.items():
            if peer in scattered:
                for row, group in enumerate(groups, used):
                    copies.bytes[row].copy_(outbox.bytes[group - first])
                messages[peer], used = copies.message(used, len(groups)), used + len(groups)
            else:
                messages[peer] = outbox.message(groups[0] - first, len(groups))
        return messages


class PointToPoint(Neighbours):
    """The order of the terms is fixed, so the result is the same on every layout."""

    _copies: Sequence[Vector] | None = None

    @override
    def _free(self) -> None:
        super()._free()
        weights, buffers = self._schemas
        self._boxes = self._usual = _Boxes(self._channel.pieces(weights), buffers)
        self._packets: dict[int, list[list[Tensor]]] = {}
        self._mixer = _Mixer(weights, buffers, len(self._population.replicas))

    @override
    def _send(self, models: Models, again: bool = False) -> None:
        self._routes = routes = self._router.routes(self._population.layout, self._number)
        # A codec need not give the same result for what it has decoded, so this once that travels in full.
        in_full = again and self._channel.codec is not None
        self._boxes = boxes = _Boxes(pieces_of(self._schemas[0], None), self._schemas[1]) if in_full else self._usual
        self._packets = {}
        if self._population.layout.groups == 1:
            return
        outbox = boxes.pool("outbox", len(models))
        self._packets = dict(zip(models, outbox.fields, strict=False))
        first = self._population.replicas[0].index
        for group, (weights, buffers) in models.items():
            self._pack(group, weights, buffers, None if again or not self._copies else self._copies[group - first])
        inbox, used, receives = boxes.pool("inbox", sum(map(len, routes.receives.values()))), 0, {}
        for peer, groups in routes.receives.items():
            self._packets.update(zip(groups, inbox.fields[used:], strict=False))
            receives[peer], used = inbox.message(used, len(groups)), used + len(groups)
        if boxes.nbytes:
            self._channel.start_swap(Swap(boxes.messages(outbox, next(iter(models), 0), routes), receives))

    def _pack(self, group: int, weights: Vector, buffers: Vector, copy: Vector | None) -> None:
        fields = iter(self._packets[group])
        with self._channel.encoding(group):
            for piece, own in zip(self._boxes.weights, fields, strict=False):
                piece.encode(piece.of(weights) if copy is None else piece.of(weights) - piece.of(copy), own)
                if copy is not None:
                    piece.of(copy).add_(piece.decode(own))
        for piece, own in zip(self._boxes.buffers, fields, strict=True):
            piece.encode(piece.of(buffers), own)

    @override
    def _copy_sent(self, group: int, weights: Vector, buffers: Vector) -> None:
        targets = [(p, weights) for p in self._boxes.weights] + [(p, buffers) for p in self._boxes.buffers]
        for (piece, vector), fields in zip(targets, self._packets.get(group, ()), strict=False):
            piece.of(vector).copy_(piece.decode(fields))

    @override
    def _mix(self, models: Models, alpha: float) -> None:
        boxes, takers = self._boxes, self._routes.takes
        for index, piece in enumerate([*boxes.weights, *boxes.buffers] if takers else ()):
            sent = {group: piece.decode(fields[index]) for group, fields in self._packets.items()}
            for group, takes in takers.items():
                (weights, buffers), others = models[group], [(sent[giver], weight) for giver, weight in takes]
                if index < len(boxes.weights):
                    self._mixer.add_differences(piece.of(weights), sent[group], others, alpha)
                else:
                    self._mixer.combine(piece.of(buffers), others)
            del sent
        self._boxes, self._packets = self._usual, {}

    @override
    def _models(self) -> tuple[float, float]:
        size = self._usual.nbytes / max(1, self._schemas[0].nbytes)
        return size, 0 if self._transport.alone() else 2 * size

    @override
    def _describe_traffic(self) -> str:
        routes = self._router.routes(self._population.layout, self._position.step // self._period)
        size, messages = self._usual.nbytes, sum(map(len, routes.sends.values()))
        return f"{size_text(size)} to each neighbour, {size_text(size * messages)} over the network"


class _Mixer:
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
