"""Every worker's vector, on every process."""

from collections.abc import Sequence
from itertools import accumulate
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dopt._describing import size_text
from lightning_dopt._engine.comm.link import Term
from lightning_dopt._engine.comm.swaps import Swap
from lightning_dopt._engine.comm.wire import Packets, Piece, decoded
from lightning_dopt._engine.exchanges.collective import Collective
from lightning_dopt._engine.exchanges.handle import Declaration
from lightning_dopt._engine.exchanges.ledger import Cost
from lightning_dopt._engine.exchanges.mean import Mean
from lightning_dopt._engine.exchanges.participants import Participants
from lightning_dopt._engine.workers.state import Worker
from lightning_dopt._flat import Schema
from lightning_dopt.vector import Vector


class BufferMean(Mean):
    """The buffers that go along with a gather, and no weights."""

    @override
    def _select(self, names: set[str]) -> tuple[Schema, Schema]:
        weights, buffers = super()._select(names)
        return weights.only(()), buffers

    @override
    def _describe(self) -> list[str]:
        return []


class Gather(Collective[dict[int, Vector]]):
    """The vectors of all workers by their numbers, in ascending order, which ``world.gather`` declares.

    With ``buffers``, :meth:`wait` also sets the floating-point buffers to their mean, as a ``Mean`` does.
    """

    def __init__(self, declaration: Declaration, participants: Participants, buffers: BufferMean | None = None) -> None:
        super().__init__(declaration, participants)
        self._buffers = buffers
        self._own: dict[int, Packets] = {}
        self._vectors: dict[int, Vector] = {}

    @property
    def _pieces(self) -> list[Piece]:
        return self._channel.pieces(self._wire.schema)

    def _unpacked(self, fields: list[list[Tensor]]) -> Vector:
        flat = decoded(self._pieces, fields, self._wire.schema)
        return flat if flat.schema is self._schemas[0] else self._wire.into(flat, Vector.flat(self._schemas[0]))

    @override
    def _add(
        self,
        workers: Sequence[Worker],
        vectors: Sequence[Vector],
        origin: Vector | None,
        shares: Sequence[float] | None,
    ) -> None:
        super()._add(workers, vectors, origin, shares)
        if self._buffers is not None:
            self._buffers.add_all(workers, [worker.weights for worker in workers], shares=shares)

    @override
    def _begin(self) -> None:
        self._own = {}
        self._vectors = {}
        self._wire = self._arrangement(self._schemas[0])

    @override
    def _include(self, terms: Sequence[Term]) -> None:
        for term in terms:
            self._own[term.worker] = packet = Packets(self._pieces, 1, self._channel.device)
            vector = self._wire.of(term.vector)
            origin = None if term.origin is None else self._wire.of(term.origin)
            with self._channel.encoding([term.worker]):
                for piece, fields in zip(self._pieces, packet.fields[0], strict=True):
                    values = piece.of(vector)
                    piece.encode(values if origin is None else values - piece.of(origin), fields)

    @override
    def _send(self, terms: int) -> None:
        transport = self._transport
        leaders = self._rows.layout.leaders
        own = sorted(self._own)
        everyones = transport.from_all(own)  # a rule may leave any worker out
        senders: list[list[int]] = [workers if rank in leaders else [] for rank, workers in enumerate(everyones)]
        self._order = [worker for workers in senders for worker in workers]
        self._all = Packets(self._pieces, len(self._order), self._channel.device)
        starts = [0, *accumulate(map(len, senders))]
        messages = {rank: self._all.message(starts[rank], len(each)) for rank, each in enumerate(senders) if each}
        sends = {}
        if (mine := messages.pop(transport.rank, None)) is not None:
            torch.cat([self._own.pop(worker).bytes.view(-1) for worker in own], out=mine)
            sends = {rank: mine for rank in leaders if rank != transport.rank}
        if not transport.alone(leaders) and self._all.bytes.numel():
            self._channel.start_swap(Swap(sends, messages))
        if self._buffers is not None:
            self._buffers.start()

    @override
    def _unpack(self) -> None:
        self._channel.wait()
        self._relay_result([self._all.bytes])
        rows = sorted(zip(self._order, self._all.fields, strict=True), key=itemgetter(0))
        self._vectors = {worker: self._unpacked(row) for worker, row in rows}

    @override
    def _result(self) -> dict[int, Vector]:
        return dict(self._vectors)

    @override
    def _mix_buffers(self) -> None:
        if self._buffers is not None:
            self._buffers.wait()

    @override
    def _declare_stores(self, facts: dict[str, Any]) -> dict[int, Vector]:
        return {worker: self._store(str(worker), facts["like"], shared=True)[0] for worker in facts["workers"]}

    @override
    def _save_in_flight(self, model_changes: bool) -> dict[str, Any]:
        facts = {"like": self._kind_of_result(model_changes), "workers": list(self._vectors)}
        for worker, store in self._declare_stores(facts).items():
            store.load(self._vectors[worker].named)
        return facts

    @override
    def _restore_in_flight(self, facts: dict[str, Any]) -> None:
        super()._restore_in_flight(facts)
        stores = self._declare_stores(facts)
        self._vectors = {worker: Vector.flat(self._schemas[0]).copy_(store) for worker, store in stores.items()}

    @override
    def _models(self) -> tuple[float, float]:
        """Where workers come and go, their number is not known beforehand."""
        return 1, self._participants.most if self._participants.keep_rows else 0

    @override
    def _cost(self) -> Cost:
        size = self._channel.message_bytes(self._schemas[0].whole) * max(0, len(self._participants.places) - 1)
        return Cost(size * len(self._order), size, 1)

    @override
    def _describe(self) -> list[str]:
        size = size_text(self._channel.message_bytes(self._schemas[0]))
        when = self._participants.describe_period(self._period)
        return [f"bytes per exchange: {size} from each worker to every other process, {when}"]
