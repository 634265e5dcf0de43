"""Every worker's vector, on every process."""

from typing import Any

import torch
from typing_extensions import override

from lightning_dopt._engine.budget import size_text
from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.comm.swaps import Swap
from lightning_dopt._engine.comm.wire import Packets, Piece, decoded
from lightning_dopt._engine.exchanges.collective import Collective, Selection, Term
from lightning_dopt._engine.exchanges.ledger import Cost
from lightning_dopt._engine.exchanges.mean import Mean
from lightning_dopt._engine.exchanges.relay import relay_result
from lightning_dopt._engine.workers.population import Population
from lightning_dopt._engine.workers.state import Worker
from lightning_dopt._flat import Schema
from lightning_dopt.vector import Vector


class BufferMean(Mean):
    """The buffers that go along with a gather, and no weights."""

    @property
    @override
    def _schemas(self) -> tuple[Schema, Schema]:
        weights, buffers = super()._schemas
        if weights.entries:
            self._known_schemas = weights, buffers = weights.only(()), buffers
        return weights, buffers

    @override
    def _models(self) -> tuple[float, float]:
        return 0, 0

    @override
    def _describe(self) -> list[str]:
        return []


class Gather(Collective[dict[int, Vector]]):
    """The vectors of all workers by their numbers, in ascending order, which ``world.gather`` declares.

    With ``buffers``, :meth:`wait` also sets the floating-point buffers to their mean, as a ``Mean`` does.
    """

    def __init__(
        self,
        channel: Channel,
        population: Population,
        buffers: BufferMean | None,
        period: int,
        selection: Selection,
        hold: bool,
    ) -> None:
        super().__init__(channel, population, False, period, selection, hold)
        self._buffers, self._pieces = buffers, list[Piece]()

    @override
    def add(self, worker: Worker, vector: Vector, origin: Vector | None = None, share: float | None = None) -> None:
        super().add(worker, vector, origin, share)
        if self._buffers is not None:
            self._buffers.add(worker, worker.weights, share=share)

    def _packets(self, count: int) -> Packets:
        self._pieces = self._pieces or self._channel.pieces(self._schemas[0])
        return Packets(self._pieces, count, self._channel.device)

    @override
    def _free(self) -> None:
        super()._free()
        self._pieces = []

    @override
    def _begin(self) -> None:
        self._own: dict[int, Packets] = {}
        self._vectors: dict[int, Vector] = {}

    @override
    def _include(self, term: Term) -> None:
        self._own[term.worker] = packet = self._packets(1)
        with self._channel.encoding(term.worker):
            for piece, fields in zip(self._pieces, packet.fields[0], strict=True):
                values = piece.of(term.vector)
                piece.encode(values if term.origin is None else values - piece.of(term.origin), fields)

    @override
    def _send(self) -> None:
        transport, leaders = self._transport, self._population.layout.leaders
        own = sorted(self._own)
        senders = transport.from_all(own)  # a rule may leave any worker out
        self._order = [worker for workers in senders for worker in workers]
        self._all = self._packets(len(self._order))
        starts = [sum(map(len, senders[:rank])) for rank in range(len(senders))]
        messages = {rank: self._all.message(starts[rank], len(each)) for rank, each in enumerate(senders) if each}
        mine = messages.pop(transport.rank, None)
        if mine is not None:
            torch.cat([self._own.pop(worker).bytes.view(-1) for worker in own], out=mine)
        if not transport.alone(leaders) and self._all.bytes.numel():
            peers = [] if mine is None else [rank for rank in leaders if rank != transport.rank]
            self._channel.start_swap(Swap(dict.fromkeys(peers, mine), messages))  # type: ignore[arg-type]
        if self._buffers is not None:
            self._buffers.start()

    @override
    def _unpack(self) -> None:
        self._channel.wait()
        relay_result(self._population, self._transport, [self._all.bytes])
        schema = self._schemas[0]
        self._vectors = {
            worker: decoded(self._pieces, row, schema)
            for worker, row in sorted(zip(self._order, self._all.fields, strict=True), key=lambda pair: pair[0])
        }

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
    def _put_away(self, model_changes: bool) -> dict[str, Any]:
        facts = {"like": self._kind_of_result(model_changes), "workers": list(self._vectors)}
        for worker, store in self._declare_stores(facts).items():
            store.load(self._vectors[worker].named)
        return facts

    @override
    def _take_up(self, facts: dict[str, Any]) -> None:
        self._resumed(facts)
        stores = self._declare_stores(facts)
        self._vectors = {worker: Vector.flat(self._schemas[0]).copy_(store) for worker, store in stores.items()}

    @override
    def _models(self) -> tuple[float, float]:
        """A cohort's size is not known beforehand."""
        return 1, 0 if self._server else self._population.layout.groups

    @override
    def _cost(self) -> Cost:
        size = self._channel.message_bytes(self._schemas[0]) * max(0, self._hosts - 1)
        return Cost(size * len(self._order), size, 1)

    @override
    def _describe(self) -> list[str]:
        size = size_text(self._channel.message_bytes(self._schemas[0]))
        when = "every round" if self._server else self._every()
        return [f"bytes per exchange: {size} from each worker to every other process, {when}"]
