"""Neighbours on any graph, with a message to each peer."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from torch import Tensor
from typing_extensions import override

from lightning_dopt._describing import size_text
from lightning_dopt._engine.comm.swaps import Swap
from lightning_dopt._engine.comm.wire import Packets, Piece, Plain, bytes_of, pieces_of, rows_at_once
from lightning_dopt._engine.exchanges.handle import Declaration
from lightning_dopt._engine.exchanges.ledger import Cost
from lightning_dopt._engine.exchanges.mixing import Mixer, Pick, patterns_of
from lightning_dopt._engine.exchanges.neighbours import BeforeUpdate, Models, Neighbours
from lightning_dopt._engine.exchanges.routes import Router, Routes
from lightning_dopt._engine.position import Position
from lightning_dopt._flat import Schema, is_free_scratch
from lightning_dopt._stacks import in_runs, stack_behind
from lightning_dopt.vector import Vector

_LONG_ROW_BYTES = 2**17
"""A long row is mixed alone, which copies nothing. On a CPU it then stays in the cache, as a stack of them does not."""
_MANY_ROWS = 32
"""On a device, more rows than this take fewer launches as a stack, even if that is too large to be mixed at once."""

_Inputs = tuple[Pick, Pick, list[Pick], Sequence[float]]
"""What is to be mixed, its own message, its neighbours' messages, and their weights."""


class _Messages:
    """Room for messages of one wire format: ``weights`` and then ``buffers``. It is kept from exchange to exchange."""

    def __init__(self, weights: list[Piece], buffers: Schema) -> None:
        self.weights = weights
        self.buffers: list[Piece] = [Plain(part, size, part) for part, size in buffers.float_sizes.items()]
        self.nbytes = bytes_of([*self.weights, *self.buffers])
        self.are_plain = all(isinstance(piece, Plain) for piece in weights)
        self.rows_at_once = rows_at_once(weights, buffers.device)
        self._device = buffers.device
        self._pools: dict[str, Packets] = {}

    def pool(self, name: str, count: int) -> Packets:
        if name not in self._pools or len(self._pools[name].bytes) < count:
            self._pools.pop(name, None)
            self._pools[name] = Packets([*self.weights, *self.buffers], count, self._device)
        return self._pools[name]

    def swap(self, table: Packets, rows: Mapping[int, int], routes: Routes) -> Swap:
        """One message to and from each peer. Rows that are not next to each other are copied together."""
        scattered = {peer: groups for peer, groups in routes.sends.items() if groups[-1] - groups[0] >= len(groups)}
        copies = self.pool("copies", sum(map(len, scattered.values())))
        used = 0
        sends: dict[int, Tensor] = {}
        for peer, groups in routes.sends.items():
            if peer in scattered:
                for row, group in enumerate(groups, used):
                    copies.bytes[row].copy_(table.bytes[rows[group]])
                sends[peer] = copies.message(used, len(groups))
                used += len(groups)
            else:
                sends[peer] = table.message(rows[groups[0]], len(groups))
        receives = {peer: table.message(rows[groups[0]], len(groups)) for peer, groups in routes.receives.items()}
        return Swap(sends, receives)


class PointToPoint(Neighbours):
    """The order of the terms is fixed, so the result is the same on every layout.

    All messages of an exchange are the rows of one table: this process's own, and then those that it receives.
    """

    def __init__(
        self,
        declaration: Declaration,
        router: Router,
        position: Position,
        before_update: BeforeUpdate,
        copies: Sequence[Vector] | None,
    ) -> None:
        super().__init__(declaration, router, position, before_update)
        self._copies = copies

    @override
    def _free(self) -> None:
        super()._free()
        weights, buffers = self._schemas
        self._usual = _Messages(self._channel.pieces(weights), buffers)
        whole, all_buffers = self._whole_schemas
        self._whole_bytes = _Messages(self._channel.pieces(whole), all_buffers).nbytes
        self._mixer = Mixer(weights.device, len(self._rows.replicas) * sum(weights.sizes.values()))
        self._forget_exchange()

    def _forget_exchange(self) -> None:
        self._messages = self._usual
        self._table: Packets | None = None
        self._row_of: dict[int, int] = {}
        self._led_count = 0
        self._has_peers = False

    @override
    def _send(self, models: Models, again: bool = False) -> None:
        self._forget_exchange()
        routes = self._routes = self._router.routes(self._rows.layout, self._number, self._masses)
        if self._rows.layout.groups == 1:
            return
        if again and self._channel.codec is not None:
            # A codec need not give the same result for what it has decoded, so this once that travels in full.
            self._messages = _Messages(pieces_of(self._schemas[0], None), self._schemas[1])
        received = [group for groups in routes.receives.values() for group in groups]
        self._row_of = {group: row for row, group in enumerate([*models, *received])}
        self._led_count = len(models)
        table = self._table = self._messages.pool("table", len(self._row_of))
        self._pack(table, models, None if again else self._copies)
        self._has_peers = bool(self._messages.nbytes and (routes.sends or routes.receives))
        if self._has_peers:
            self._channel.start_swap(self._messages.swap(table, self._row_of, routes))

    def _pack(self, table: Packets, models: Models, copies: Sequence[Vector] | None) -> None:
        messages = self._messages
        groups = list(models)
        lists = [[vector for vector, _ in models.values()]]
        states = [] if copies is None else [copies[group - self._rows.replicas[0].index] for group in groups]
        if copies is not None:
            lists.append(list(map(self._wire.of, states)))
        needs_no_scratch = messages.are_plain and copies is None
        length = max(1, len(groups)) if needs_no_scratch else messages.rows_at_once
        for rows, (vector, *copy) in in_runs(length, *lists):
            with self._channel.encoding([groups[rows if isinstance(rows, int) else rows.start]]):
                for piece, fields in zip(messages.weights, table.at(rows), strict=False):
                    piece.encode(piece.of(vector) - piece.of(copy[0]) if copy else piece.of(vector), fields)
                    if copy:
                        piece.of(copy[0]).add_(piece.decode(fields))
        for flat, state in zip(lists[-1], states, strict=False):
            self._wire.into(flat, state)
        if messages.buffers:
            for rows, [buffers] in in_runs(max(1, len(groups)), [own for _, own in models.values()]):
                for piece, fields in zip(messages.buffers, table.at(rows)[len(messages.weights) :], strict=True):
                    piece.encode(piece.of(buffers), fields)

    def _stack_pays(self, count: int) -> bool:
        row_bytes = sum(schema.nbytes for schema in self._schemas)
        if self._rows.device.type == "cpu":
            return row_bytes < _LONG_ROW_BYTES
        return count > _MANY_ROWS or is_free_scratch(4 * count * row_bytes)

    @override
    def _receive(self) -> None:
        if self._has_peers:
            self._channel.wait()

    @override
    def _copy_sent(self, group: int, weights: Vector, buffers: Vector) -> None:
        if self._table is None:
            return
        targets = [(piece, weights) for piece in self._messages.weights]
        targets += [(piece, buffers) for piece in self._messages.buffers]
        for (piece, vector), fields in zip(targets, self._table.fields[self._row_of[group]], strict=True):
            piece.of(vector).copy_(piece.decode(fields))

    def _inputs(self, vectors: Mapping[int, Vector], index: int, piece: Piece) -> Iterator[_Inputs]:
        """For the ``index``-th piece of the messages: all workers of a pattern at once if that pays, or else each."""
        routes = self._routes
        table = self._table
        if table is None or not routes.takes:
            return
        is_all = 1 < len(vectors) == self._led_count
        stack = stack_behind(list(vectors.values())) if is_all and self._stack_pays(len(vectors)) else None
        if stack is not None and piece.takes_rows:
            if routes.patterns is None:
                routes.patterns = patterns_of(routes.takes, self._row_of, len(vectors), self._rows.device)
            column = piece.decode([each[: len(self._row_of)] for each in table.columns[index]])
            for takers, givers, weights in routes.patterns:
                others = [Pick(column, rows) for rows in givers]
                yield Pick(piece.of(stack), takers), Pick(column[: len(vectors)], takers), others, weights
            return
        takes = {group: routes.takes[group] for group in vectors if group in routes.takes}
        needed = {*takes, *(giver for groups, _ in takes.values() for giver in groups)}
        sent = {group: Pick(piece.decode(table.fields[self._row_of[group]][index])) for group in needed}
        for group, (groups, weights) in takes.items():
            yield Pick(piece.of(vectors[group])), sent[group], [sent[giver] for giver in groups], weights

    @override
    def _mix(self, vectors: Mapping[int, Vector], alpha: float) -> None:
        for index, piece in enumerate(self._messages.weights):
            self._mix_piece(self._inputs(vectors, index, piece), alpha)

    def _mix_piece(self, inputs: Iterator[_Inputs], alpha: float) -> None:
        """What was decoded for a piece is freed when this returns."""
        for target, sent, others, weights in inputs:
            self._mixer.add_differences(target, sent, others, weights, alpha)

    @override
    def _end(self, buffers: Mapping[int, Vector]) -> None:
        for index, piece in enumerate(self._messages.buffers, len(self._messages.weights)):
            for target, sent, others, weights in self._inputs(buffers, index, piece):
                self._mixer.mix_buffers(target, sent, others, weights)
        self._forget_exchange()

    @override
    def _models(self) -> tuple[float, float]:
        size = self._usual.nbytes / max(1, self._schemas[0].nbytes)
        return size, 0 if self._transport.alone() else 2 * size

    @override
    def _cost(self) -> Cost:
        return Cost(self._routes.edges.shape[1] * self._whole_bytes, self._routes.degree * self._whole_bytes, 1)

    @override
    def _edges(self) -> np.ndarray:
        return self._routes.edges

    @override
    def _describe_traffic(self) -> str:
        routes = self._router.routes(self._rows.layout, self._position.step // self._period)
        size = self._usual.nbytes
        messages = sum(map(len, routes.sends.values()))
        return f"{size_text(size)} to each neighbour, {size_text(size * messages)} over the network"
