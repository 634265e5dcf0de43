"""Bringing clients' models back to the server. Only the entries that are aggregated travel."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from lightning_dopt._engine.comm.average import Average, land_buffers
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.workers.frozen import Frozen
from lightning_dopt._engine.workers.records import on_host
from lightning_dopt._flat import Schema, Vector

First = list[tuple[int, dict[str, Tensor]]]
"""A process's lowest client, if it has any, with that client's integer and bool buffers."""


class Aggregator:
    """``begin``, ``add`` each local client, ``finish``. ``weights`` and ``buffers`` are the server's."""

    def __init__(
        self, transport: Transport, weights: Vector, buffers: Vector, names: Collection[str], wire: torch.dtype | None
    ) -> None:
        self._transport, self._weights, self._buffers, self._names = transport, weights, buffers, names
        self._part_of_weights, self._part_of_buffers = self._part(weights), self._part(buffers)
        self._origin = weights if self._part_of_weights is None else self._part_of_weights.clone()
        self.schemas = self._origin.schema, (self._part_of_buffers or buffers).schema
        self._average = Average(transport, transport.world, *self.schemas, wire)

    def _part(self, whole: Vector) -> Vector | None:
        chosen = {name: tensor for name, tensor in whole.named.items() if name in self._names}
        return None if len(chosen) == len(whole.named) else Vector(Schema(chosen, whole.schema.device))

    def returned(self, weights: Vector, buffers: Vector) -> tuple[Vector, Vector]:
        """The aggregated entries of a model. The next call may overwrite them."""
        return (
            weights if self._part_of_weights is None else self._part_of_weights.load(weights.named),
            buffers if self._part_of_buffers is None else self._part_of_buffers.load(buffers.named),
        )

    def begin(self) -> None:
        self._average.clear()
        if self._origin is not self._weights:
            self._origin.load(self._weights.named)
        self.first: First = []

    def add(self, client: int, weights: Vector, buffers: Vector, share: float) -> None:
        """Clients come in ascending order, as :meth:`returned` gives them."""
        self._average.add(weights, self._origin, buffers, share)
        if not self.first:
            whole = {name: b for name, b in buffers.named.items() if not (b.is_floating_point() or b.is_complex())}
            self.first = [(client, on_host(whole))]

    def finish(self, firsts: list[First], clients: int) -> Vector:
        """Set the server's buffers, and return the mean of x − c."""
        self._average.start()
        self._average.finish()
        _, buffers = self.returned(self._weights, self._buffers)
        land_buffers(buffers, buffers, self._average.buffers, clients)
        buffers.load(min((each for first in firsts for each in first), key=lambda each: each[0])[1])
        if buffers is not self._buffers:
            self._buffers.load(buffers.named)
        return self._average.weights


class FrozenChanges:
    """The mean of clients' writes to frozen weights (a BYOL target). Which those are is known only afterwards."""

    def __init__(self, frozen: Frozen) -> None:
        self._frozen = frozen
        self.changes: dict[str, Tensor] = {}

    def add(self, written: Mapping[str, Tensor], names: Collection[str], share: float) -> None:
        for name in written.keys() & names:
            change = (written[name] - self._frozen.originals[name]) * share
            self.changes[name] = self.changes[name] + change if name in self.changes else change

    def apply(self, transport: Transport, names: Collection[str]) -> None:
        for name in sorted(names):
            original = self._frozen.originals.get(name, self._frozen.parameters[name].data)
            change = self.changes.get(name, torch.zeros_like(original)).contiguous()
            transport.sum(change)
            self._frozen.assign(name, original + change)
