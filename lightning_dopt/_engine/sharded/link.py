"""The link between sharded groups. Each process exchanges its own shard with its counterparts.

A codec must see what it would see of the whole tensor. So before it, the processes of a group hand each other the ends
of the blocks that straddle two shards. For a user's codec, each tensor goes to one process whole.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.comm.layout import Layout
from lightning_dopt._engine.comm.link import ModelSum, Term, Total
from lightning_dopt._engine.comm.process_link import ProcessLink
from lightning_dopt._engine.comm.swaps import Swap
from lightning_dopt._engine.comm.wire import Arrangement, is_ours
from lightning_dopt._flat import Schema, rounded_up
from lightning_dopt.codecs import BlockCodec
from lightning_dopt.vector import Vector

Spans = Mapping[str, Sequence[range]]
"""For each sharded tensor, the numbers that each process of the group has, counted in row-major order."""


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _part(vector: Vector, name: str, held: range, wanted: range) -> Tensor:
    return vector.named[name].view(-1)[wanted.start - held.start : wanted.stop - held.start]


class Recut(Arrangement):
    """Its calls are collectives of the group."""

    def __init__(self, schema: Schema, channel: Channel, layout: Layout) -> None:
        self._transport = channel.transport
        self._layout = layout
        self._shards = {}
        for name, cut in schema.cuts.items():
            width = math.prod(cut.shape[1:])
            rows = map(cut.rows_of, range(layout.shards))
            self._shards[name] = [range(each.start * width, each.stop * width) for each in rows]
        in_blocks = is_ours(channel.codec)
        self._wire = self._in_blocks(cast(BlockCodec, channel.codec).block) if in_blocks else self._whole()
        shapes = {}
        for entry in schema.entries:
            shape = entry.shape
            if entry.name in self._wire:
                size = len(self._wire[entry.name][layout.shard])
                shape = schema.cuts[entry.name].shape if size and not in_blocks else torch.Size([size])
            shapes[entry.name] = torch.empty(shape, dtype=entry.dtype, device="meta")
        super().__init__(Schema(shapes, schema.device))

    def _in_blocks(self, block: int) -> Spans:
        spans = {}
        for name, shards in self._shards.items():
            size = shards[-1].stop
            edges = [min(rounded_up(each.start, block), size) for each in shards] + [size]
            spans[name] = [range(*pair) for pair in pairwise(edges)]
        return spans

    def _whole(self) -> Spans:
        """The largest first, each to the process that has least."""
        loads = [0] * self._layout.shards
        spans = {}
        for name in sorted(self._shards, key=lambda name: -self._shards[name][-1].stop):
            size = self._shards[name][-1].stop
            owner = loads.index(min(loads))
            loads[owner] += size
            spans[name] = [range(size if shard == owner else 0) for shard in range(len(loads))]
        return spans

    @override
    def of(self, vector: Vector) -> Vector:
        flat = Vector.flat(self.schema)
        self._move(vector, self._shards, flat, self._wire)
        return flat

    @override
    def into(self, flat: Vector, vector: Vector) -> Vector:
        self._move(flat, self._wire, vector, self._shards)
        return vector

    def _move(self, source: Vector, held: Spans, target: Vector, wanted: Spans) -> None:
        own = self._layout.shard
        leaving: dict[int, list[Tensor]] = {}
        coming: dict[int, list[Tensor]] = {}
        for name in self.schema.names:
            if name not in held:
                target.named[name].copy_(source.named[name])
                continue
            for shard, rank in enumerate(self._layout.sharers):
                if span := _overlap(held[name][own], wanted[name][shard]):
                    leaving.setdefault(rank, []).append(_part(source, name, held[name][own], span))
                if span := _overlap(held[name][shard], wanted[name][own]):
                    coming.setdefault(rank, []).append(_part(target, name, wanted[name][own], span))
        transport = self._transport
        for place, values in zip(coming.pop(transport.rank, ()), leaving.pop(transport.rank, ()), strict=True):
            place.copy_(values)
        device = self.schema.device
        sends = {rank: torch.cat([p.view(torch.uint8) for p in parts]).to(device) for rank, parts in leaving.items()}
        sizes = {rank: [place.nbytes for place in places] for rank, places in coming.items()}
        receives = {rank: torch.zeros(sum(each), dtype=torch.uint8, device=device) for rank, each in sizes.items()}
        transport.finish(transport.start_swap(Swap(sends, receives)))
        for rank, places in coming.items():
            for place, raw in zip(places, receives[rank].split(sizes[rank]), strict=True):
                place.view(torch.uint8).copy_(raw)


class RecutSum:
    """A ``ModelSum`` of shards, through one that takes them as the codec needs them."""

    def __init__(self, inner: ModelSum, recut: Arrangement, weights: Schema) -> None:
        self._inner = inner
        self._recut = recut
        self._weights = weights

    def begin(self, places: Mapping[int, int]) -> None:
        self._inner.begin(places)

    def add(
        self,
        terms: Sequence[Term],
        errors: Sequence[Vector] | None = None,
        compressed: bool = False,
        decay: float = 1.0,
    ) -> None:
        """The term joins the error first, so that only one vector has to be cut anew."""
        schema = self._recut.schema
        zeros = {p: torch.zeros(1, dtype=p, device=schema.device).expand(size) for p, size in schema.sizes.items()}
        for term in terms:
            owed = Vector.flat(self._weights) if errors is None else errors[term.row]
            if decay != 1:
                owed.mul_(decay)
            for name, tensor in owed.named.items():
                values = term.vector.named[name].to(tensor.device)
                tensor.add_(values if term.origin is None else values - term.origin.named[name].to(tensor.device))
            flat = self._recut.of(owed)
            self._inner.add([term._replace(row=0, vector=Vector.flat(schema, zeros), origin=None)], [flat])
            if errors is not None:
                self._recut.into(flat, owed)

    def start(self) -> None:
        self._inner.start()

    def finish(self) -> Total:
        total = self._inner.finish()
        return total._replace(weights=self._recut.into(total.weights, Vector.flat(self._weights)))


@dataclass(frozen=True)
class ShardLink(ProcessLink):
    @override
    def arrangement(self, channel: Channel, layout: Layout, schema: Schema) -> Arrangement:
        if channel.codec is None or not schema.cuts:
            return super().arrangement(channel, layout, schema)
        return Recut(schema, channel, layout)

    @override
    def model_sum(self, channel: Channel, layout: Layout, weights: Schema, buffers: Schema, one_term: bool) -> ModelSum:
        recut = self.arrangement(channel, layout, weights)
        inner = super().model_sum(channel, layout, recut.schema, buffers, one_term)
        return inner if recut.schema is weights else RecutSum(inner, recut, weights)
