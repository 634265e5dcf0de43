"""Neighbours on any graph, with a message to each peer."""

from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor
from typing_extensions import override

from lightning_dopt._engine.budget import size_text
from lightning_dopt._engine.comm.swaps import Swap
from lightning_dopt._engine.comm.wire import Packets, Piece, Plain, bytes_of, pieces_of
from lightning_dopt._engine.exchanges.ledger import Cost
from lightning_dopt._engine.exchanges.mixing import Mixer, mix_rows, patterns_of
from lightning_dopt._engine.exchanges.neighbours import Models, Neighbours
from lightning_dopt._engine.exchanges.routes import Routes
from lightning_dopt._engine.workers.stores import stack_behind
from lightning_dopt._flat import Schema, chunk_width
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
        self._mixer = Mixer(weights, buffers, len(self._population.replicas))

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
        if stack := None if again else self._stack_of([weights for weights, _ in models.values()]):
            wholes = [stack.parts[piece.part] for piece in boxes.weights]
            wholes += [self._population.workers[0].buffers._stack.parts[piece.part] for piece in boxes.buffers]
            for whole, [column] in zip(wholes, outbox.columns, strict=True):
                column.copy_(whole)
        for group, (weights, buffers) in () if stack else models.items():
            self._pack(group, weights, buffers, None if again or not self._copies else self._copies[group - first])
        inbox, used, receives = boxes.pool("inbox", sum(map(len, routes.receives.values()))), 0, {}
        for peer, groups in routes.receives.items():
            self._packets.update(zip(groups, inbox.fields[used:], strict=False))
            receives[peer], used = inbox.message(used, len(groups)), used + len(groups)
        if boxes.nbytes:
            self._channel.start_swap(Swap(boxes.messages(outbox, next(iter(models), 0), routes), receives))

    def _stack_of(self, vectors: Sequence[Vector]) -> Vector | None:
        """All workers' rows, where working on them at once pays."""
        population = self._population
        # On a CPU a long row stays in the cache, and a stack of them does not.
        pays = population.vectorized and (population.device.type != "cpu" or self._boxes.nbytes < 2**17)
        is_plain = population.layout.group_size == 1 and self._channel.codec is None and self._copies is None
        return stack_behind(vectors) if pays and is_plain and len(vectors) > 1 else None

    def _mix_stack(self, stack: Vector, pieces: Iterable[tuple[int, Piece]], alpha: float | None) -> None:
        routes, boxes, count = self._routes, self._boxes, len(self._population.replicas)
        if routes.patterns is None:
            rows = {group: row for row, group in enumerate(self._packets)}
            routes.patterns = patterns_of(routes.takes, rows, count, self._population.device)
        received = len(self._packets) - count
        for index, piece in pieces:
            whole, sent = stack.parts[piece.part], [boxes.pool("outbox", count).columns[index][0]]
            sent += [boxes.pool("inbox", received).columns[index][0][:received]] if received else []
            width = max(256, chunk_width(whole.device, whole.numel(), copies=1) // count)
            mix_rows(whole, sent, routes.patterns, alpha, width)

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

    def _mix_pieces(
        self, vectors: Mapping[int, Vector], pieces: Iterable[tuple[int, Piece]], alpha: float | None
    ) -> None:
        """Weights, or without ``alpha`` buffers."""
        takers = {group: self._routes.takes[group] for group in vectors if group in self._routes.takes}
        if takers and (stack := self._stack_of(list(vectors.values()))):
            self._mix_stack(stack, pieces, alpha)
            return
        givers = {*takers, *(giver for takes in takers.values() for giver, _ in takes)}
        for index, piece in pieces:
            sent = {group: piece.decode(self._packets[group][index]) for group in givers}
            for group, takes in takers.items():
                others = [(sent[giver], weight) for giver, weight in takes]
                if alpha is None:
                    self._mixer.combine(piece.of(vectors[group]), others)
                else:
                    self._mixer.add_differences(piece.of(vectors[group]), sent[group], others, alpha)
            del sent

    @override
    def _mix(self, vectors: Mapping[int, Vector], alpha: float) -> None:
        self._mix_pieces(vectors, enumerate(self._boxes.weights), alpha)

    @override
    def _end(self, buffers: Mapping[int, Vector]) -> None:
        self._mix_pieces(buffers, enumerate(self._boxes.buffers, len(self._boxes.weights)), None)
        self._boxes, self._packets = self._usual, {}

    @override
    def _models(self) -> tuple[float, float]:
        size = self._usual.nbytes / max(1, self._schemas[0].nbytes)
        return size, 0 if self._transport.alone() else 2 * size

    @override
    def _cost(self) -> Cost:
        return Cost(self._routes.edges * self._usual.nbytes, self._routes.degree * self._usual.nbytes, 1)

    @override
    def _describe_traffic(self) -> str:
        routes = self._router.routes(self._population.layout, self._position.step // self._period)
        size, messages = self._usual.nbytes, sum(map(len, routes.sends.values()))
        return f"{size_text(size)} to each neighbour, {size_text(size * messages)} over the network"
