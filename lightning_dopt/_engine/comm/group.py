"""The inside of a group that spans several processes.

Only a group's first process uses the link, so that a group sends one model over it. The others get the result from it.
"""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from lightning_dopt._engine.comm.layout import Layout
from lightning_dopt._engine.comm.transport import Transport


def connect_groups(transport: Transport, layout: Layout) -> None:
    """All processes must call it."""
    by_shards = replace(layout.unsharded, group_size=layout.shards)
    for each in (layout.unsharded, *([by_shards, *layout.for_each_shard()] if layout.shards > 1 else [])):
        for group in range(each.groups):
            transport.connect(each.holders_of(group))


def relay(transport: Transport, layout: Layout, group: int, tensors: Sequence[Tensor]) -> None:
    """Give every process of a local group the ``tensors`` of its first."""
    holders = layout.holders_of(group)
    transport.broadcast(tensors, holders[0], holders)


def relay_result(transport: Transport, layout: Layout, tensors: Sequence[Tensor]) -> None:
    """Give every process the ``tensors`` that the leading processes all have."""
    for group in layout.local_groups:
        if not set(layout.holders_of(group)) <= set(layout.leaders):
            relay(transport, layout, group, tensors)
