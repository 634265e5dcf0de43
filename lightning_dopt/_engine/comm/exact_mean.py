"""The mean that is looked at, which is the same to the last bit on every layout.

Sums of narrower numbers in float64 are exact for all practical purposes, so that their order does not matter. Float64
numbers are summed as two such halves. Each leading process sums a share, so that only what lands there is that wide.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lightning_dopt._changes import digests
from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.comm.group import relay_result
from lightning_dopt._engine.comm.layout import Layout
from lightning_dopt._engine.comm.swaps import Swap, as_bytes
from lightning_dopt._engine.comm.transport import Ranks, Transport
from lightning_dopt._flat import chunk_width, chunks
from lightning_dopt.vector import Vector

Term = tuple[Tensor, Tensor | None]
"""A flat tensor, and another to subtract from it."""


def _values(term: Term, chunk: slice) -> Tensor:
    vector, origin = term
    return vector[chunk] if origin is None else vector[chunk] - origin[chunk].to(vector.device)


def _wide_sum(terms: Iterable[Tensor], like: Tensor) -> Tensor:
    """With a column for each half."""
    total = like.new_zeros((len(like), 2 if like.dtype == torch.float64 else 1), dtype=torch.float64)
    largest = torch.finfo(torch.float32).max
    for term in terms:
        if like.dtype == torch.float64:
            high = term.clamp(-largest, largest).float().double()
            total[:, 0].add_(high)
            total[:, 1].add_(term - high)
        else:
            total[:, 0].add_(term)
    return total


def _finish(total: Tensor, count: float, out: Tensor) -> None:
    total.div_(count)
    out.copy_(total[:, 0] if total.shape[1] == 1 else total[:, 0].add_(total[:, 1]))


def _mean_across(
    channel: Channel, ranks: Ranks, terms: Iterable[Tensor], count: float, out: Tensor, as_they_are: bool
) -> None:
    """If each process has one term, those can travel ``as_they_are``, in the bytes of an all-reduce."""
    rank = channel.transport.rank
    own = next(iter(terms)) if as_they_are else _wide_sum(terms, out)
    sends = dict(zip(ranks, own.tensor_split(len(ranks)), strict=True))
    mine = sends.pop(rank)
    theirs = {peer: torch.empty_like(mine) for peer in sends}
    channel.swap(Swap(as_bytes(sends), as_bytes(theirs)))
    if as_they_are:
        total = _wide_sum([mine, *theirs.values()], mine)
    else:
        total = mine
        for other in theirs.values():
            total.add_(other)
    shares = dict(zip(ranks, out.tensor_split(len(ranks)), strict=True))
    _finish(total, count, mine := shares.pop(rank))
    channel.swap(Swap(as_bytes(dict.fromkeys(shares, mine)), as_bytes(shares)))


def _equal_everywhere(transport: Transport, layout: Layout, terms: Sequence[Term]) -> bool:
    """Then there is nothing to send, as just after a round."""
    seen: set[tuple[object, ...]] = set()
    for term in terms:
        if len(seen) < 2:
            tensors = {index: tensor for index, tensor in enumerate(term) if tensor is not None}
            seen.add(tuple(digests(tensors).values()))
    everyones = transport.from_all(seen)
    return all(len(set().union(*everyones[shard :: layout.shards])) == 1 for shard in range(layout.shards))


def mean_over_groups(
    transport: Transport,
    layout: Layout,
    vectors: Sequence[Vector],
    origins: Sequence[Vector] = (),
    shares: Sequence[float] | None = None,
) -> Vector:
    """The mean over all groups of ``vector − origin``, given flat ones for every local group.

    What can't be averaged is the first vector's, of process 0.
    """
    channel = Channel("consensus", transport)
    mean = Vector.flat(vectors[0].schema.on(transport.device))
    # Cut off from the others, a process makes do with what it holds.
    leads = [layout.leader_of(group) == layout.rank for group in layout.local_groups]
    counted = [row for row in range(len(vectors)) if leads[row] or transport.isolated]
    count: float = len(counted) if transport.isolated else layout.groups
    own_shares = [] if shares is None else [shares[layout.local_groups[row]] for row in counted]
    if shares is not None:
        count = sum(own_shares if transport.isolated else shares)
    as_they_are = shares is None and count == len(layout.leaders)
    for part, out in mean.parts.items():
        terms = [(each.parts[part], origins[row].parts[part] if origins else None) for row, each in enumerate(vectors)]
        equal = not transport.alone() and _equal_everywhere(transport, layout, terms)
        if not part.is_floating_point:
            out.copy_(terms[0][0])
            if not equal:
                transport.broadcast([out])
            continue
        width = min(max(len(out) // 8, 2**14), 2**22) if out.is_cpu else chunk_width(out.device, len(out), copies=4)
        for chunk in chunks(len(out), width):
            values = (_values(terms[row], chunk).to(out.device) for row in counted)
            if shares is not None:
                values = (each.double() * share for each, share in zip(values, own_shares, strict=True))
            if equal:
                out[chunk] = _values(terms[0], chunk)
            elif not transport.alone(layout.leaders):
                _mean_across(channel, layout.leaders, values, count, out[chunk], as_they_are)
            elif counted:
                _finish(_wide_sum(values, out[chunk]), count, out[chunk])
        relay_result(transport, layout, [] if equal else [out])
    return mean
