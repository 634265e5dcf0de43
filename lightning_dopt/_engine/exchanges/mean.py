"""The weighted mean of the workers' vectors."""

from collections.abc import Sequence
from typing import Any

import torch
from typing_extensions import override

from lightning_dopt._describing import size_text
from lightning_dopt._engine.comm.coded import describe
from lightning_dopt._engine.comm.group import relay_result
from lightning_dopt._engine.comm.link import ModelSum, Term
from lightning_dopt._engine.comm.sums import fields_of, nbytes
from lightning_dopt._engine.exchanges.collective import Collective
from lightning_dopt._engine.exchanges.handle import Declaration
from lightning_dopt._engine.exchanges.ledger import Cost, cost_of_sum
from lightning_dopt._engine.exchanges.mixing import correct_buffers
from lightning_dopt._engine.exchanges.participants import Participants
from lightning_dopt._flat import widened
from lightning_dopt._stacks import floats_of, in_layout, stacked, together
from lightning_dopt.vector import Vector


def mix_with_mean(now: Vector, sent: Vector, mean: Vector, share: float, terms: int) -> None:
    """``correct_buffers`` for buffers that were summed, in which this worker's had that ``share``.

    A sum of equal numbers is rounded like any other, so an entry within that rounding of the mean is taken to be
    equal everywhere, and stays as it is.
    """
    for current, before, average in zip(floats_of(now), floats_of(sent), floats_of(mean), strict=True):
        rounding = min(terms, 16) * torch.finfo(widened(current.dtype)).eps + terms * torch.finfo(torch.float64).eps
        average = torch.where(torch.isclose(average, before, rtol=rounding, atol=0), before, average)
        if sent is now:
            current.copy_(average)
        else:
            correct_buffers(current, before, average, share)


class Mean(Collective[Vector]):
    """The mean over all workers of a vector, which ``world.mean`` declares.

    With ``buffers``, :meth:`wait` also moves the floating-point buffers of ``world.workers`` by mean − sent. Under a
    codec each worker sends Q(v + e), and keeps the error e ← v + e − Q(v + e) for the next time. Workers that exist
    only for a round keep none.
    """

    def __init__(self, declaration: Declaration, participants: Participants) -> None:
        super().__init__(declaration, participants)
        self._free()
        if self._channel.codec is not None and participants.keep_rows:
            self._errors = self._rows.add_vectors(
                f"{self._channel.name}/error", "change", False, self._channel.device, names=participants.names
            )

    @override
    def _free(self) -> None:
        super()._free()
        self._sum: ModelSum | None = None
        self._mean: Vector | None = None
        self._uncounted: Vector | None = None
        self._sent_buffers: list[Vector] = []
        self._known_cost: tuple[int, Cost] | None = None

    @override
    def _begin(self) -> None:
        weights, buffers = self._schemas
        keeps_rows = self._participants.keep_rows
        if self._sum is None:
            one_term = keeps_rows and len(self._rows.replicas) == 1
            self._sum = self._link.model_sum(
                self._channel, self._rows.layout, weights, self._buffers_to_send(buffers), one_term
            )
        self._sum.begin(self._participants.places)
        self._shares: dict[int, float] = {}
        if keeps_rows and buffers.float_sizes and not self._sent_buffers:
            self._sent_buffers = stacked(buffers, len(self._rows.replicas))

    @override
    def _include(self, terms: Sequence[Term]) -> None:
        assert self._sum is not None
        self._sum.add(terms, self._errors, decay=self._channel.decay)
        self._shares |= {term.worker: term.share for term in terms}
        if self._sent_buffers:
            copies = [self._sent_buffers[term.row] for term in terms]
            for copy, buffers in together(copies, [term.buffers for term in terms]):
                copy.copy_(buffers)

    @override
    def _send(self, terms: int) -> None:
        assert self._sum is not None
        self._terms = terms
        self._sum.start()

    @override
    def _unpack(self) -> None:
        assert self._sum is not None
        weights, buffers, counted, self._uncounted = total = self._sum.finish()
        if counted != 1:
            total.to_mean_()
        layout = self._rows.layout
        if layout.shard:
            buffers = Vector.flat(self._schemas[1].on(self._channel.device))
        self._relay_result([*weights.tensors, *(self._uncounted.tensors if self._uncounted else ())])
        if layout.group_size > 1:
            relay_result(self._transport, layout.unsharded, floats_of(buffers))
        self._mean = weights
        self._mean_buffers = buffers
        if self._channel.device != self._rows.device:
            self._mean_buffers = Vector.flat(self._schemas[1]).copy_(buffers)

    def peek_buffers(self, target: Vector) -> None:
        """As :meth:`peek`, for the mean of the floating-point buffers as they were sent. It goes into ``target``."""
        self.peek()
        flat = in_layout(target, self._schemas[1])
        mix_with_mean(flat, flat, self._mean_buffers, 0.0, self._terms)
        target.load(flat.named)

    @override
    def wait(self) -> Vector:
        """Finish the exchange, and return the mean. The next exchange of this name may overwrite it."""
        mean = super().wait()
        self._mean = None
        if self._period > 1:  # the steps in between can use the memory
            self._sum = None
        return mean

    def add_uncounted_to(self, vectors: Sequence[Vector]) -> None:
        """After :meth:`wait`: give each worker back what it has sent, if that is not in the mean.

        That happens only to a site that was late.
        """
        if self._uncounted is not None:
            for vector in vectors:
                vector.only(self._uncounted.named).add_(self._uncounted)
        self._uncounted = None

    @override
    def _result(self) -> Vector:
        assert self._mean is not None
        return self._mean

    @override
    def _mix_buffers(self) -> None:
        schema = self._schemas[1]
        if not schema.float_sizes or not self._terms:
            return
        receivers = self._participants.receivers()
        now = [in_layout(worker.buffers, schema) for worker in receivers]
        shares = [self._shares.get(worker.index, 0.0) for worker in receivers]
        sent = [
            self._sent_buffers[row] if worker.index in self._shares else now[row]
            for row, worker in enumerate(receivers)
        ]
        pairs = together(now, sent) if len(set(shares)) == 1 else zip(now, sent, strict=True)
        for (own, before), share in zip(pairs, shares, strict=False):
            mix_with_mean(own, before, self._mean_buffers, share, self._terms)
        for worker, mixed in zip(receivers, now, strict=True):
            if mixed is not worker.buffers:
                worker.buffers.load(mixed.named)
        self._relay_buffers()

    @override
    def _declare_stores(self, facts: dict[str, Any]) -> tuple[Vector, Vector, list[Vector]]:
        if facts.get("is_uncounted"):
            self._store("uncounted", "change", shared=True)
        [mean] = self._store("mean", facts["like"], shared=True)
        [buffers] = self._store("mean_buffers", "buffers", shared=True)
        sent_buffers = self._store("sent_buffers", "buffers", shared=False) if self._participants.keep_rows else []
        return mean, buffers, sent_buffers

    @override
    def _save_in_flight(self, model_changes: bool) -> dict[str, Any]:
        # A checkpoint may go on in another layout. A change of the model may be noticed by one process alone.
        everyones = [self._shares] if model_changes else self._transport.from_all(self._shares)
        shares = {worker: share for each in everyones for worker, share in each.items()}
        facts = {"like": self._kind_of_result(model_changes), "shares": shares, "terms": self._terms}
        facts["is_uncounted"] = self._uncounted is not None
        mean, buffers, stores = self._declare_stores(facts)
        if self._uncounted is not None:
            self._store("uncounted", "change", shared=True)[0].load(self._uncounted.named)
        mean.load(self._result().named)
        buffers.load(self._mean_buffers.named)
        for replica, store, sent in zip(self._rows.replicas, stores, self._sent_buffers, strict=False):
            if replica.index in self._shares:
                store.load(sent.named)
        return facts

    @override
    def _restore_in_flight(self, facts: dict[str, Any]) -> None:
        super()._restore_in_flight(facts)
        mean, buffers, stores = self._declare_stores(facts)
        self._sum = None
        self._mean = Vector.flat(self._schemas[0]).copy_(mean)
        self._mean_buffers = Vector.flat(self._schemas[1]).copy_(buffers)
        if facts.get("is_uncounted"):
            self._uncounted = Vector.flat(self._schemas[0]).copy_(self._store("uncounted", "change", shared=True)[0])
        self._terms = facts["terms"]
        self._shares = dict(facts["shares"])
        self._sent_buffers = stacked(self._schemas[1], len(stores))
        for sent, store in zip(self._sent_buffers, stores, strict=True):
            sent.copy_(store)

    @override
    def _models(self) -> tuple[float, float]:
        share = self._schemas[0].nbytes / max(1, self._rows.weights.nbytes)
        return 0 if self._errors is None else 1.25 * share, share

    @override
    def _cost(self) -> Cost:
        terms = len(self._participants.places)
        if self._known_cost is None or self._known_cost[0] != terms:
            self._known_cost = terms, cost_of_sum(self._channel, *self._schemas, terms)
        return self._known_cost[1]

    @override
    def _describe(self) -> list[str]:
        weights, buffers = self._schemas
        if self._channel.codec is None:
            what = f"an all-reduce of {size_text(nbytes(fields_of(self._channel, weights, buffers)))}"
        else:
            processes = len(self._rows.layout.leaders)
            what = describe(self._channel, weights, -(-self._participants.most // processes), processes)
        return [f"bytes per exchange: {what}, {self._participants.describe_period(self._period)}"]
