"""A mean whose place an aggregator takes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dopt._changes import difference
from lightning_dopt._engine.comm.link import Term
from lightning_dopt._engine.exchanges.gather import Gather
from lightning_dopt._engine.exchanges.handle import Declaration
from lightning_dopt._engine.exchanges.participants import Participants
from lightning_dopt._flat import widened
from lightning_dopt._plain import CPU
from lightning_dopt.aggregators import Aggregator
from lightning_dopt.vector import Vector


class Aggregated(Gather):
    """Every process gets every client's vector, and combines them in the same way. Buffers are combined apart."""

    def __init__(self, declaration: Declaration, participants: Participants, aggregator: Aggregator) -> None:
        super().__init__(replace(declaration, period=1, may_stay_in_flight=False), participants)
        self._aggregator = aggregator

    @override
    def _begin(self) -> None:
        super()._begin()
        self._reports: dict[int, tuple[float, Tensor]] = {}

    def _floats(self, buffers: Vector) -> Vector:
        return buffers.only(entry.name for entry in self._schemas[1].entries if entry.part.is_floating_point)

    @override
    def _include(self, terms: Sequence[Term]) -> None:
        super()._include(terms)
        for term in terms:
            self._reports[term.worker] = term.share, self._floats(term.buffers).flatten().to(CPU)

    @override
    def _send(self, terms: int) -> None:
        self._reports = dict(sorted(pair for each in self._transport.from_all(self._reports) for pair in each.items()))
        super()._send(terms)

    def _combined(self, updates: Tensor) -> Tensor:
        updates = updates.to(widened(updates.dtype))
        if not updates.numel():
            return updates.new_zeros(updates.shape[1])
        shares = torch.tensor([share for share, _ in self._reports.values()], dtype=torch.float64).to(updates)
        with self._channel.seeded():
            result = self._aggregator(updates, shares)
        if not isinstance(result, Tensor) or result.shape != updates.shape[1:]:
            found = f"the shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(f"{self._aggregator!r} must return a tensor of shape ({updates.shape[1]},), not {found}.")
        return result

    @override
    def _unpack(self) -> None:
        super()._unpack()
        self._update = Vector.flat(self._schemas[0])
        if rows := [self._vectors.pop(client).flatten() for client in list(self._vectors)]:
            self._update = self._update.unflatten(self._combined(torch.stack(rows)))

    @override
    def _result(self) -> Any:
        return self._update

    @override
    def _mix_buffers(self) -> None:
        [server] = self._participants.receivers()
        floats = self._floats(server.buffers)
        if self._reports and floats.named:
            before = floats.flatten()
            theirs = torch.stack([row for _, row in self._reports.values()]).to(before.device)
            floats.copy_(floats.unflatten(before + self._combined(difference(theirs, before))))

    @override
    def _save_in_flight(self, model_changes: bool) -> dict[str, Any]:
        return {}
