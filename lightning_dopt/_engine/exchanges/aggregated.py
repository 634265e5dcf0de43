"""A mean whose place an aggregator takes."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.exchanges.collective import Selection, Term
from lightning_dopt._engine.exchanges.gather import Gather
from lightning_dopt._engine.workers.population import Population
from lightning_dopt._engine.workers.server import Unaveraged
from lightning_dopt._flat import widened
from lightning_dopt._plain import CPU
from lightning_dopt.aggregators import Aggregator
from lightning_dopt.vector import Vector


class Aggregated(Gather):
    """Every process gets every client's vector, and combines them in the same way. Buffers are combined apart."""

    _may_last = False

    def __init__(
        self, channel: Channel, population: Population, buffers: bool, selection: Selection, hold: bool, how: Aggregator
    ) -> None:
        super().__init__(channel, population, None, 1, selection, hold)
        self._carries_buffers, self._aggregator = buffers, how

    @override
    def _begin(self) -> None:
        super()._begin()
        self._reports: dict[int, tuple[float, Tensor]] = {}
        self._rest = Unaveraged(self._population, self._selection.names(self._population))

    @override
    def _note(self, term: Term) -> None:
        self._rest.add(term.worker, term.buffers, term.share)

    def _floats(self, buffers: Vector) -> Vector:
        return buffers.only(entry.name for entry in self._schemas[1].entries if entry.part.is_floating_point)

    @override
    def _include(self, term: Term) -> None:
        super()._include(term)
        self._reports[term.worker] = term.share, self._floats(term.buffers).flatten().to(CPU)

    @override
    def _send(self) -> None:
        assert self._server is not None
        if self._carries_buffers:
            self._rest.apply(self._transport, self._server.buffers)
        self._reports = dict(sorted(pair for each in self._transport.from_all(self._reports) for pair in each.items()))
        super()._send()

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
        assert self._server is not None
        floats = self._floats(self._server.buffers)
        if self._reports and floats.named:
            before = floats.flatten()
            theirs = torch.stack([row for _, row in self._reports.values()]).to(before.device)
            # Masks hold infinities, and placeholders NaN.
            same = (theirs == before) | (theirs.isnan() & before.isnan())
            floats.copy_(floats.unflatten(before + self._combined(torch.where(same, 0, theirs - before))))

    @override
    def _put_away(self, model_changes: bool) -> dict[str, Any]:
        return {}
