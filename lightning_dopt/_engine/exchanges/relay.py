"""Passing results on within a group.

Only a group's first worker takes part in exchanges, so that a group sends one model over the slow link. The processes
that hold its other workers get the result from it.
"""

from collections.abc import Mapping, Sequence

from torch import Tensor

from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.exchanges.handle import floats_of
from lightning_dopt._engine.workers.population import Population
from lightning_dopt._engine.workers.state import ReplicaState
from lightning_dopt.vector import Vector


def relay_result(population: Population, transport: Transport, tensors: Sequence[Tensor]) -> None:
    """Give every process the ``tensors`` that the leading processes all have."""
    layout = population.layout
    for replica in population.replicas if layout.group_size > 1 else ():
        holders = layout.holders_of(replica.index)
        if not set(holders) <= set(layout.leaders):
            transport.broadcast(tensors, holders[0], holders)


def relay_vectors(population: Population, transport: Transport, vectors: Mapping[ReplicaState, Vector]) -> None:
    """Given vectors of local groups, give every holder of a group its leader's."""
    layout = population.layout
    for replica, vector in vectors.items() if layout.group_size > 1 else ():
        holders = layout.holders_of(replica.index)
        transport.broadcast(vector.tensors, holders[0], holders)


def relay_buffers(population: Population, transport: Transport) -> None:
    """Give every member of a group the floating-point buffers of its first."""
    layout = population.layout
    for replica in population.replicas if layout.group_size > 1 else ():
        holders, floats = layout.holders_of(replica.index), floats_of(replica.buffers)
        transport.broadcast(floats, holders[0], holders)
        for member in replica.members[1:]:
            for own, first in zip(floats_of(member.buffers), floats, strict=True):
                own.copy_(first)
