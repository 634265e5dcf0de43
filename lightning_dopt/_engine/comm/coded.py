"""A sum over all workers of vectors that a codec has compressed.

Encoded messages can't be added on the way. So they are gathered, decoded and summed in the workers' order, which gives
the same bits on any layout. Under int8 and int4 each process sums only a share of the blocks, and sends that round
quantised once more. That keeps the traffic at an all-reduce's, however many processes there are.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from lightning_dopt._describing import size_text
from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.comm.swaps import Swap
from lightning_dopt._engine.comm.wire import Packets, Piece, Plain, bytes_of, rows_at_once
from lightning_dopt._flat import Schema, chunks, on_device, widened
from lightning_dopt._stacks import in_runs
from lightning_dopt.codecs import Integers
from lightning_dopt.vector import Vector

Senders = Mapping[int, Sequence[int]]
"""The processes that take part, each with the workers that it sends for, in ascending order."""

_WEIGHT = Plain(torch.float64, 1, torch.float64)
"""A worker's weight in the sum, which ends its message."""


def _dealt(pieces: Sequence[Piece], ranks: Sequence[int]) -> dict[int, list[Piece]]:
    """Runs of about the same number of bytes."""
    sizes = [bytes_of([piece]) for piece in pieces]
    shares: dict[int, list[Piece]] = {rank: [] for rank in ranks}
    for piece, size, end in zip(pieces, sizes, accumulate(sizes), strict=True):
        shares[ranks[(2 * end - size) * len(ranks) // (2 * sum(sizes))]].append(piece)
    return shares


def _message(rows: Packets, ranks: Sequence[int]) -> dict[int, Tensor]:
    return dict.fromkeys(ranks, rows.message()) if rows.bytes.numel() else {}


def _encode(piece: Piece, fields: list[Tensor], values: Tensor, origin: Vector | None, error: Vector | None) -> None:
    if origin is not None:
        values = values - piece.of(origin).to(values.device)
    if error is None:
        piece.encode(values, fields)
        return
    owed = piece.of(error).add_(values)
    del values
    piece.encode(owed, fields)
    owed.sub_(piece.decode(fields)).nan_to_num_(0, 0, 0)  # what is not finite would spoil every later message


def _fill(target: Tensor, shares: Sequence[float] | Tensor) -> None:
    if isinstance(shares, Tensor):
        target.copy_(shares)
    elif len(set(shares)) == 1:
        target.fill_(shares[0])
    else:
        target.copy_(on_device(shares, target.dtype, target.device))


class CodedSum:
    """``begin``, ``add`` for each worker, ``start`` and ``finish``. It holds its messages only for that long."""

    def __init__(self, channel: Channel, schema: Schema, ranks: Sequence[int], key: int = 0) -> None:
        """``key`` tells apart the random streams of several sums on one channel."""
        self._channel = channel
        self._schema = schema
        self._rank = channel.transport.rank
        self._key = key
        self._in_shares = isinstance(channel.codec, Integers)
        self._peers = [rank for rank in ranks if rank != self._rank] if self._rank in ranks else []
        self._pieces = channel.pieces(schema, len(ranks) if self._in_shares else 1)
        self._shares = _dealt(self._pieces, ranks) if self._in_shares else {self._rank: self._pieces}
        """The pieces that each process sums. Without shares, every process sums all."""
        self._takes_part = self._rank in ranks
        self._rows_at_once = rows_at_once(self._pieces, channel.device)

    def _packets(self, pieces: Sequence[Piece], count: int) -> Packets:
        return Packets([*pieces, _WEIGHT] if pieces else [], count, self._channel.device)

    def begin(self, senders: Senders) -> None:
        self._senders = senders
        self._rows = {worker: row for row, worker in enumerate(senders.get(self._rank, ()))}
        self._missing = set(self._rows)
        self._own = {rank: self._packets(pieces, len(self._rows)) for rank, pieces in self._shares.items()}
        self._theirs: dict[int, Packets] = {}
        self._sums: dict[int, Packets] = {}

    def _own_fields(self, worker: int) -> Iterator[tuple[Piece, list[Tensor]]]:
        for rank, pieces in self._shares.items():
            yield from zip(pieces, self._own[rank].fields[self._rows[worker]], strict=False)

    def add(
        self,
        workers: Sequence[int],
        vectors: Sequence[Vector],
        origin: Vector | None,
        shares: Sequence[float] | Tensor,
        errors: Sequence[Vector] | None,
    ) -> None:
        """Send Q(v + e) for each v = vector − ``origin``, and keep v + e − Q(v + e) in its error."""
        self._missing.difference_update(workers)
        device = self._channel.device
        places = [self._rows[worker] for worker in workers]
        is_run = places == list(range(places[0], places[0] + len(places)))
        first = places[0] if is_run else 0
        packets = self._own if is_run else {rank: self._packets(p, len(places)) for rank, p in self._shares.items()}
        for rows, (vector, *error) in in_runs(self._rows_at_once, vectors, *([] if errors is None else [errors])):
            own = first + rows if isinstance(rows, int) else slice(first + rows.start, first + rows.stop)
            with self._channel.encoding([workers[rows if isinstance(rows, int) else rows.start], self._key]):
                for rank, pieces in self._shares.items():
                    for piece, fields in zip(pieces, packets[rank].at(own), strict=False):
                        _encode(piece, fields, piece.of(vector).to(device), origin, error[0] if error else None)
        for rank in (rank for rank, pieces in self._shares.items() if pieces):
            _fill(packets[rank].columns[-1][0][first : first + len(places), 0], shares)
            if not is_run:
                self._own[rank].bytes.index_copy_(0, on_device(places, torch.int64, device), packets[rank].bytes)

    def sent_by(self, worker: int) -> Vector:
        """What one of this process's workers has sent, decoded."""
        vector = Vector.flat(self._schema.on(self._channel.device))
        for piece, fields in self._own_fields(worker):
            piece.of(vector).copy_(piece.decode(fields))
        return vector

    def start(self) -> None:
        if not self._takes_part:
            return
        for worker in sorted(self._missing):  # the others expect a message from each
            self.add([worker], [Vector.flat(self._schema.on(self._channel.device))], None, [0.0], None)
        mine = self._shares[self._rank]
        peers = [] if self._channel.transport.isolated else self._peers
        self._theirs = {peer: self._packets(mine, len(self._senders[peer])) for peer in peers}
        receives = {p: rows.message() for p, rows in self._theirs.items() if rows.bytes.numel()}
        if not self._in_shares:
            self._channel.start_swap(Swap(_message(self._own[self._rank], peers), receives))
            return
        self._sums = {rank: Packets(pieces, 1, self._channel.device) for rank, pieces in self._shares.items()}
        sends = {peer: self._own[peer].message() for peer in peers if self._own[peer].bytes.numel()}
        sums = {peer: self._sums[peer].message() for peer in peers if self._shares[peer]}
        self._channel.start_swaps(
            Swap(sends, receives), self._encode_share, Swap(_message(self._sums[self._rank], peers), sums)
        )

    def _totals(self) -> Iterator[tuple[Piece, Tensor]]:
        """The sum over all workers, for each piece of this process's share."""
        runs = list(self._in_order())
        for index, piece in enumerate(self._shares[self._rank]):
            total = torch.zeros(piece.stop - piece.start, dtype=widened(piece.part), device=self._channel.device)
            for fields in runs:
                values = piece.decode(fields[index])
                [shares] = fields[-1]
                if values.ndim == 1:
                    total.addcmul_(values, shares[0])
                elif values.is_cpu:
                    for row, share in zip(values, shares[:, 0], strict=True):
                        total.addcmul_(row, share)
                else:  # a scan adds in the rows' order, wherever a column lies in the piece
                    total.add_((values * shares.to(total.dtype)).cumsum_(0)[-1])
            yield piece, total.to(piece.part)

    def _in_order(self) -> Iterator[list[list[Tensor]]]:
        """All workers' messages for this process's share, one or several at a time."""
        by_rank = self._theirs | {self._rank: self._own[self._rank]}
        workers = [worker for rank in by_rank for worker in self._senders[rank]]
        order = sorted(range(len(workers)), key=workers.__getitem__)
        if not self._shares[self._rank]:
            return
        if self._rows_at_once == 1:
            rows = [row for packets in by_rank.values() for row in packets.fields]
            yield from (rows[place] for place in order)
            return
        table = self._own[self._rank]
        if self._theirs:
            table = self._packets(self._shares[self._rank], len(workers))
            places = on_device(order, torch.int64, self._channel.device)
            torch.index_select(torch.cat([each.bytes for each in by_rank.values()]), 0, places, out=table.bytes)
        yield from map(table.at, chunks(len(workers), self._rows_at_once))

    def _encode_share(self) -> None:
        for (piece, total), fields in zip(self._totals(), self._sums[self._rank].fields[0], strict=True):
            piece.encode(total, fields)

    def finish(self, out: Vector | None = None) -> Vector:
        """Wait, and return the sum. In a process that takes no part it is zero."""
        self._channel.wait()
        if self._in_shares:
            self._own = {}
            self._theirs = {}
        out = out or Vector.flat(self._schema.on(self._channel.device))
        for rank, packets in self._sums.items():
            for piece, fields in zip(self._shares[rank], packets.fields[0], strict=True):
                piece.of(out).copy_(piece.decode(fields))
        if self._takes_part and not self._in_shares:
            for piece, total in self._totals():
                piece.of(out).copy_(total)
        self._own = {}
        self._theirs = {}
        self._sums = {}
        return out


def describe(channel: Channel, schema: Schema, workers: float, processes: int) -> str:
    """The traffic of one sum to which the busiest of ``processes`` contributes that many ``workers``."""
    message = bytes_of(channel.pieces(schema))
    others = processes - 1
    if isinstance(channel.codec, Integers):
        text = "of which each process sums a part"
        sent = message * (workers + 1) * others / processes
    else:
        text = "sent to all the others"
        sent = message * workers * others
    text = f"{size_text(message)} from each worker as {channel.codec!r}, {text}"
    if sent > (plain := 2 * schema.nbytes * others / processes):
        text += f" (a process sends {size_text(sent)}, more than the {size_text(plain)} of a plain all-reduce)"
    return text
