"""The server of a federated rule, and what comes back to it beside the means."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from lightning_dopt import arguments
from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.workers.population import Population
from lightning_dopt._engine.workers.records import on_host
from lightning_dopt._engine.workers.state import Worker
from lightning_dopt.vector import Vector


class Server:
    """Every process holds the server's model, and knows the round's ``cohort``."""

    def __init__(self, population: Population, clients: int) -> None:
        [self.weights] = population.declared.add_vectors("server", "weights", shared=True)
        [self.buffers] = population.declared.add_vectors("server_buffers", "buffers", shared=True)
        self.worker, self._module = Worker(clients, self.weights, self.buffers), population.module
        self.places: dict[int, int] = {}
        """The process of each client in the round's cohort, in ascending order of the clients."""
        self.personal: Sequence[str] = ()

    @property
    def cohort(self) -> list[int]:
        return list(self.places)

    def personal_names(self) -> set[str]:
        return arguments.matching("personal", self.personal, self._module) if self.personal else set()


class Unaveraged:
    """The entries of ``names`` that no vector holds or no sum can take.

    Integer and bool buffers become the lowest client's. Frozen weights that clients write to, such as a BYOL target,
    move by the mean of those writes. Which weights those are is known only afterwards.
    """

    def __init__(self, population: Population, names: Collection[str]) -> None:
        self._population, self._names = population, names
        self._first: list[tuple[int, dict[str, Tensor]]] = []
        self._changes: dict[str, Tensor] = {}
        self._clients = 0

    def add(self, client: int, buffers: Vector, share: float) -> None:
        """Of the client that has just trained. Clients come in ascending order."""
        self._clients += 1
        if not self._first:
            whole = {name: b for name, b in buffers.named.items() if not (b.is_floating_point() or b.is_complex())}
            self._first = [(client, on_host(whole))]
        written, originals = self._population.active.replica.written, self._population.frozen.originals
        for name in written.keys() & self._names:
            change = (written[name] - originals[name]) * share
            self._changes[name] = self._changes[name] + change if name in self._changes else change

    def apply(self, transport: Transport, buffers: Vector) -> int:
        """Bring the server's ``buffers`` and the frozen weights up to date. Returns the clients of all processes."""
        frozen = self._population.frozen
        firsts, written, counts = zip(
            *transport.from_all((self._first, set(self._changes), self._clients)), strict=True
        )
        if lowest := dict(each for first in firsts for each in first):
            buffers.load(lowest[min(lowest)])
        for name in sorted(set().union(*written)):
            original = frozen.originals.get(name, frozen.parameters[name].data)
            change = self._changes.get(name, torch.zeros_like(original)).contiguous()
            Channel("frozen weights", transport).sum(change)
            frozen.assign(name, original + change)
        return sum(counts)
