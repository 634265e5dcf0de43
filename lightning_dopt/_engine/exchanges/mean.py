"""The weighted mean of the workers' vectors, as an all-reduce."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dopt._engine.budget import size_text
from lightning_dopt._engine.comm.channel import Channel, Field, Sum, nbytes
from lightning_dopt._engine.exchanges.collective import Collective, Term
from lightning_dopt._engine.exchanges.handle import floats_of, in_layout
from lightning_dopt._engine.exchanges.relay import relay_buffers, relay_result
from lightning_dopt._engine.workers.server import Unaveraged
from lightning_dopt._flat import Schema, widened
from lightning_dopt.vector import Vector


def fields_of(channel: Channel, weights: Schema, buffers: Schema) -> list[Field]:
    """Buffers are summed in float64, so that entries that are equal on all workers can be told."""
    floats = [Field(size, torch.float64, widened(part)) for part, size in buffers.float_sizes.items()]
    return channel.weight_fields(weights) + floats


class ModelSum:
    """A ``Sum`` of weights and floating-point buffers. Once it has finished, ``weights`` and ``buffers`` hold it."""

    def __init__(self, channel: Channel, weights: Schema, buffers: Schema) -> None:
        self.sum = Sum(channel, fields_of(channel, weights, buffers))
        totals = dict(zip(weights.sizes, self.sum.totals, strict=False))
        self.weights = Vector.flat(weights, {part: total.to(part) for part, total in totals.items()})
        self.buffers = Vector.flat(buffers)

    def add(self, weights: Vector, origin: Vector | None, buffers: Vector, share: float, compress: bool = True) -> None:
        for index, (part, term) in enumerate(weights.parts.items()):
            self.sum.add(index, term, None if origin is None else origin.parts[part], share, compress)
        for index, term in enumerate(floats_of(buffers), len(weights.parts)):
            self.sum.add(index, term, None, share, compress=False)

    def finish(self) -> list[Tensor]:
        self.sum.finish()
        results = [*self.weights.parts.values(), *floats_of(self.buffers)]
        for result, total in zip(results, self.sum.totals, strict=True):
            if result is not total:
                result.copy_(total)
        return results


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
    server) to their mean.
    """

    _sum: ModelSum | None = None

    @property
    def _total(self) -> ModelSum:
        if self._sum is None:
            self._sum = ModelSum(self._channel, *self._schemas)
        return self._sum

    @override
    def _begin(self) -> None:
        self._total.sum.clear()
        self._sent_buffers: dict[int, Vector] = {}
        self._shares: dict[int, float] = {}
        self._rest = None
        if self._server is not None and self._carries_buffers:
            self._rest = Unaveraged(self._population, self._selection.names(self._population))

    @override
    def _note(self, term: Term) -> None:
        if self._rest is not None:
            self._rest.add(term.worker, term.buffers, term.share)

    @override
    def _include(self, term: Term) -> None:
        self._total.add(term.vector, term.origin, term.buffers, term.share)
        self._shares[term.worker] = term.share
        if self._server is None and term.buffers.schema.float_sizes:
            self._sent_buffers[term.worker] = term.buffers.clone()

    @override
    def _send(self) -> None:
        self._terms = self._population.layout.groups if self._server is None else len(self._server.cohort)
        if self._server is not None and self._rest is not None:
            self._terms = self._rest.apply(self._transport, self._server.buffers)
        self._total.sum.start(self._population.layout.leaders)

    @override
    def _unpack(self) -> None:
        relay_result(self._population, self._transport, self._total.finish())

    @override
    def _result(self) -> Vector:
        return self._total.weights

    @override
    def _mix_buffers(self) -> None:
        schema = self._schemas[1]
        if not schema.float_sizes or not self._terms:
            return
        owners = [self._server.worker] if self._server else [each.as_worker() for each in self._population.replicas]
        for owner in owners:
            now = in_layout(owner.buffers, schema)
            sent, share = self._sent_buffers.get(owner.index, now), self._shares.get(owner.index, 0.0)
            mix_buffers(now, sent, self._total.buffers, share, self._terms)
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
        mean.load(self._total.weights.named)
        buffers.load(self._total.buffers.named)
        for replica, sent in zip(self._population.replicas, sent_buffers, strict=False):
            if replica.index in self._sent_buffers:
                sent.load(self._sent_buffers[replica.index].named)
        return facts

    @override
    def _take_up(self, facts: dict[str, Any]) -> None:
        self._resumed(facts)
        mean, buffers, sent_buffers = self._declare_stores(facts)
        self._total.weights.load(mean.named)
        self._total.buffers.load(buffers.named)
        self._terms, replicas = facts["terms"], self._population.replicas
        self._shares = dict(facts["shares"])
        self._sent_buffers = {
            replica.index: Vector.flat(self._schemas[1]).copy_(sent)
            for replica, sent in zip(replicas, sent_buffers, strict=False)
        }

    @override
    def _free(self) -> None:
        super()._free()
        self._sum = None

    @override
    def _models(self) -> tuple[float, float]:
        return 0, 2

    @override
    def _describe(self) -> list[str]:
        size = size_text(nbytes(fields_of(self._channel, *self._schemas)))
        return [f"bytes per exchange: an all-reduce of {size}, {'every round' if self._server else self._every()}"]
