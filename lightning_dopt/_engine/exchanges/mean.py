"""The weighted mean of the workers' vectors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from typing_extensions import Self, override

from lightning_dopt._engine.budget import size_text
from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.comm.coded import CodedSum, Senders, describe
from lightning_dopt._engine.comm.sums import Field, Sum, nbytes
from lightning_dopt._engine.exchanges.collective import Collective, Selection, Term
from lightning_dopt._engine.exchanges.handle import floats_of, in_layout
from lightning_dopt._engine.exchanges.ledger import Cost
from lightning_dopt._engine.exchanges.relay import relay_buffers, relay_result
from lightning_dopt._engine.workers.population import Population
from lightning_dopt._engine.workers.server import Unaveraged
from lightning_dopt._engine.workers.stores import stack_behind, stacked
from lightning_dopt._flat import Schema, widened
from lightning_dopt.codecs import Integers
from lightning_dopt.vector import Vector


def fields_of(channel: Channel, weights: Schema, buffers: Schema, one_term: bool = False) -> list[Field]:
    """Buffers are summed in float64, so that entries that are equal on all workers can be told."""
    floats = [Field(size, torch.float64, widened(part)) for part, size in buffers.float_sizes.items()]
    return [Field.of_weights(channel, part, size, one_term) for part, size in weights.sizes.items()] + floats


def cost_of_sum(channel: Channel, weights: Schema, buffers: Schema, hosts: int) -> Cost:
    if channel.codec is None:
        return Cost.of_ring(nbytes(fields_of(channel, weights, buffers)), hosts)
    size = channel.message_bytes(weights)
    if isinstance(channel.codec, Integers):  # an all-to-all, and then an all-gather
        coded = replace(Cost.of_ring(size, hosts), messages=2)
    else:
        coded = Cost.of_gather(size, hosts)
    return coded.beside(Cost.of_ring(nbytes(fields_of(channel, weights.only(()), buffers)), hosts))


class ModelSum:
    """A ``Sum`` of weights and floating-point buffers. Once it has finished, ``weights`` and ``buffers`` hold it."""

    def __init__(self, channel: Channel, weights: Schema, buffers: Schema, one_term: bool = False) -> None:
        self.sum = Sum(channel, fields_of(channel, weights, buffers, one_term))
        totals = dict(zip(weights.sizes, self.sum.totals, strict=False))
        self.weights = Vector.flat(weights.on(channel.device), {part: each.to(part) for part, each in totals.items()})
        self.buffers = Vector.flat(buffers.on(channel.device))

    def add(self, weights: Vector, origin: Vector | None, buffers: Vector, share: float, compress: bool = True) -> None:
        for index, part in enumerate(self.weights.parts):
            self.sum.add(index, weights.parts[part], None if origin is None else origin.parts[part], share, compress)
        for index, term in enumerate(floats_of(buffers), len(self.weights.parts)):
            self.sum.add(index, term, None, share, compress=False)

    def finish(self) -> None:
        self.sum.finish()
        for result, total in zip(
            [*self.weights.parts.values(), *floats_of(self.buffers)], self.sum.totals, strict=True
        ):
            if result is not total:
                result.copy_(total)


def mix_buffers(now: Vector, sent: Vector, mean: Vector, share: float, terms: int) -> None:
    """b ← ``share``·b as it is now + the others' shares of theirs as they were sent.

    A sum of equal numbers is rounded like any other, so an entry within that rounding of the mean is taken to be
    equal everywhere, and stays as it is.
    """
    for current, before, average in zip(floats_of(now), floats_of(sent), floats_of(mean), strict=True):
        rounding = min(terms, 16) * torch.finfo(widened(current.dtype)).eps + terms * torch.finfo(torch.float64).eps
        average = torch.where(torch.isclose(average, before, rtol=rounding, atol=0), before, average)
        torch.where(current == before, average, average + (current - before) * share, out=current)


class Mean(Collective[Vector]):
    """The mean over all workers of a vector, which ``world.mean`` declares.

    With ``buffers``, :meth:`wait` also sets the floating-point buffers of the workers (in a federated rule, of the
    server) to their mean. Under a codec each worker sends Q(v + e), and keeps the error e ← v + e − Q(v + e) for the
    next time. Clients keep none.
    """

    _sum: ModelSum | None = None
    _coded: CodedSum | None = None

    def __init__(
        self, channel: Channel, population: Population, buffers: bool, period: int, selection: Selection, hold: bool
    ) -> None:
        super().__init__(channel, population, buffers, period, selection, hold)
        if channel.codec is not None and selection.server is None:
            self._errors = population.declared.add_vectors(
                f"{channel.name}/error", "change", False, channel.device, names=lambda: selection.names(population)
            )

    def _senders(self) -> Senders:
        layout = self._population.layout
        places = self._server.places if self._server else {k: layout.leader_of(k) for k in range(layout.groups)}
        senders: dict[int, list[int]] = {rank: [] for rank in layout.leaders}
        for worker, rank in places.items():
            senders[rank].append(worker)
        return senders

    @override
    def _begin(self) -> None:
        (weights, buffers), channel, population = self._schemas, self._channel, self._population
        if channel.codec is not None:
            self._coded = self._coded or CodedSum(channel, weights, population.layout.leaders)
            self._coded.begin(self._senders())
        if self._sum is None:
            one_term = self._server is None and len(population.replicas) == 1
            self._sum = ModelSum(channel, weights.only(()) if self._coded else weights, buffers, one_term)
        else:
            self._sum.sum.clear()
        self._sent_buffers: dict[int, Vector] = {}
        self._shares: dict[int, float] = {}
        self._rest = None
        if self._server is not None and self._carries_buffers:
            self._rest = Unaveraged(population, self._selection.names(population))

    @override
    def start(self, vectors: Sequence[Vector] | None = None, origin: Vector | None = None) -> Self:
        """Send what was added, or else ``vector − origin`` for one vector for each of ``world.workers``."""
        population, channel = self._population, self._channel
        is_plain = channel.compression is None and channel.device == population.device and self._server is None
        if vectors is None or not (population.vectorized and is_plain and population.layout.group_size == 1):
            return super().start(vectors, origin)
        self._check_count(vectors)
        stack, (weights, buffers) = stack_behind(vectors), self._schemas
        is_whole = buffers is population.buffers.schema or not buffers.entries
        if stack is None or stack.schema is not weights or not is_whole or self._added:
            return super().start(vectors, origin)
        self._require_idle()
        self._begin()
        self._added = {replica.index for replica in population.replicas}
        self._shares = dict.fromkeys(self._added, share := 1 / population.layout.groups)
        self._kind = "change" if origin is not None else population.declared.kind_of(vectors[0])
        sent = Vector.flat(buffers)
        if buffers.float_sizes:
            rows = stacked(buffers, len(vectors))
            self._sent_buffers = dict(zip(sorted(self._added), rows, strict=True))
            sent = rows[0]._stack.copy_(population.workers[0].buffers._stack)
        assert self._sum is not None
        self._sum.add(stack, None if origin is None else in_layout(origin, weights), sent, share)
        return super().start()

    @override
    def _note(self, term: Term) -> None:
        if self._rest is not None:
            self._rest.add(term.worker, term.buffers, term.share)

    @override
    def _include(self, term: Term) -> None:
        assert self._sum is not None
        self._sum.add(term.vector, term.origin, term.buffers, term.share)
        if self._coded is not None:
            error = None if self._errors is None else self._errors[term.row]
            self._coded.add(term.worker, term.vector, term.origin, term.share, error)
        self._shares[term.worker] = term.share
        if self._server is None and term.buffers.schema.float_sizes:
            self._sent_buffers[term.worker] = term.buffers.clone()

    @override
    def _send(self) -> None:
        self._terms = self._hosts
        if self._server is not None and self._rest is not None:
            self._terms = self._rest.apply(self._transport, self._server.buffers)
        assert self._sum is not None
        self._sum.sum.start(self._population.layout.leaders)
        if self._coded is not None:
            self._coded.start()

    @override
    def _unpack(self) -> None:
        assert self._sum is not None
        self._sum.finish()
        self._mean = self._coded.finish() if self._coded else self._sum.weights
        relay_result(self._population, self._transport, [*self._mean.tensors, *floats_of(self._sum.buffers)])
        self._mean_buffers = Vector.flat(self._schemas[1]).copy_(self._sum.buffers)

    def peek_buffers(self, target: Vector) -> None:
        """As :meth:`peek`, for the mean of the floating-point buffers as they were sent. It goes into ``target``."""
        self.peek()
        flat = in_layout(target, self._schemas[1])
        mix_buffers(flat, flat, self._mean_buffers, 0.0, self._terms)
        target.load(flat.named)

    @override
    def wait(self) -> Vector:
        """Finish the exchange, and return the mean. The next exchange of this name may overwrite it."""
        mean = super().wait()
        if self._period > 1:  # the steps in between can use the memory
            self._sum = None
        del self._mean
        return mean

    @override
    def _result(self) -> Vector:
        return self._mean

    @override
    def _mix_buffers(self) -> None:
        schema = self._schemas[1]
        if not schema.float_sizes or not self._terms:
            return
        owners = [self._server.worker] if self._server else [each.as_worker() for each in self._population.replicas]
        if len(self._sent_buffers) == len(owners) and (sent := stack_behind(list(self._sent_buffers.values()))):
            everyones = self._population.workers[0].buffers._stack
            mix_buffers(everyones, sent, self._mean_buffers, self._shares[owners[0].index], self._terms)
            return
        for owner in owners:
            now = in_layout(owner.buffers, schema)
            sent, share = self._sent_buffers.get(owner.index, now), self._shares.get(owner.index, 0.0)
            mix_buffers(now, sent, self._mean_buffers, share, self._terms)
            if now is not owner.buffers:
                owner.buffers.load(now.named)
        relay_buffers(self._population, self._transport)

    @override
    def _declare_stores(self, facts: dict[str, Any]) -> tuple[Vector, Vector, list[Vector]]:
        [mean], [buffers] = self._store("mean", facts["like"], True), self._store("mean_buffers", "buffers", True)
        return mean, buffers, [] if self._server else self._store("sent_buffers", "buffers", shared=False)

    @override
    def _put_away(self, model_changes: bool) -> dict[str, Any]:
        # A checkpoint may go on in another layout. A change of the model may be noticed by one process alone.
        everyones = [self._shares] if model_changes else self._transport.from_all(self._shares)
        shares = {worker: share for each in everyones for worker, share in each.items()}
        facts = {"like": self._kind_of_result(model_changes), "shares": shares, "terms": self._terms}
        mean, buffers, sent_buffers = self._declare_stores(facts)
        mean.load(self._mean.named)
        buffers.load(self._mean_buffers.named)
        for replica, sent in zip(self._population.replicas, sent_buffers, strict=False):
            if replica.index in self._sent_buffers:
                sent.load(self._sent_buffers[replica.index].named)
        return facts

    @override
    def _take_up(self, facts: dict[str, Any]) -> None:
        self._resumed(facts)
        mean, buffers, sent_buffers = self._declare_stores(facts)
        self._sum = None
        self._mean = Vector.flat(self._schemas[0].on(self._channel.device)).copy_(mean)
        self._mean_buffers = Vector.flat(self._schemas[1]).copy_(buffers)
        self._terms, replicas = facts["terms"], self._population.replicas
        self._shares = dict(facts["shares"])
        self._sent_buffers = {
            replica.index: Vector.flat(self._schemas[1]).copy_(sent)
            for replica, sent in zip(replicas, sent_buffers, strict=False)
        }

    @override
    def _free(self) -> None:
        super()._free()
        self._sum = self._coded = None

    @override
    def _models(self) -> tuple[float, float]:
        share = self._schemas[0].nbytes / max(1, self._population.weights.schema.nbytes)
        return 0 if self._errors is None else 1.25 * share, share

    @override
    def _cost(self) -> Cost:
        return cost_of_sum(self._channel, *self._schemas, self._hosts)

    @override
    def _describe(self) -> list[str]:
        (weights, buffers), layout = self._schemas, self._population.layout
        if self._channel.codec is None:
            what = f"an all-reduce of {size_text(nbytes(fields_of(self._channel, weights, buffers)))}"
        else:
            workers = self._server.worker.index if self._server else layout.groups
            what = describe(self._channel, weights, -(-workers // len(layout.leaders)), len(layout.leaders))
        return [f"bytes per exchange: {what}, {'every round' if self._server else self._every()}"]
