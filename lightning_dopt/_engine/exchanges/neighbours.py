"""Vectors that travel along the edges of a graph. Nothing is sent between workers of one process."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self, override

from lightning_dopt._engine.budget import size_text
from lightning_dopt._engine.comm.channel import Channel, Field, Packets, nbytes
from lightning_dopt._engine.exchanges.handle import Handle, floats_of, in_layout
from lightning_dopt._engine.exchanges.mean import ModelSum, fields_of, mix_buffers
from lightning_dopt._engine.exchanges.relay import relay_buffers, relay_vectors
from lightning_dopt._engine.exchanges.routes import Router, Routes
from lightning_dopt._engine.position import Position
from lightning_dopt._engine.workers.population import Population
from lightning_dopt._flat import Schema, chunk_width, chunks, widened
from lightning_dopt.vector import Vector

_LARGEST_FOR_GAP = 512  # it takes a dense decomposition

Models = dict[int, tuple[Vector, Vector]]
"""A vector and the buffers for each group that this process leads, in order."""


class Neighbours(Handle):
    """An exchange over a graph with the mixing matrix W, which ``world.neighbours`` declares.

    Each worker sends a vector v_k, and gets Σ_j W_kj (v_j − v_k), where every v is as it was sent and compressed. With
    ``buffers``, each worker's floating-point buffers end as a convex combination of its own and its neighbours'.
    """

    def __init__(
        self, channel: Channel, population: Population, buffers: bool, period: int, router: Router, position: Position
    ) -> None:
        super().__init__(channel, population, buffers, period)
        self._router, self._position, self._number = router, position, 0
        self._free()

    def start(self, vectors: Sequence[Vector], number: int | None = None) -> Self:
        """Send one vector for each of ``world.workers``. The vectors may be changed afterwards.

        A graph that changes with time advances once in each period, unless ``number`` picks its exchange.
        """
        self._require_all_workers(self._channel.name)
        self._require_idle()
        self._check_count(vectors)
        self._number = self._position.step // self._period if number is None else number
        with self._channel.starting():
            self._send(self._led(vectors, [replica.buffers for replica in self._population.replicas]))
        self.in_flight = True
        return self

    def add_to(self, vectors: Sequence[Vector], alpha: float = 1.0) -> None:
        """Finish the exchange: add ``alpha`` times its Σ_j W_kj (v_j − v_k) to one vector for each worker."""
        self._require_in_flight()
        self._check_count(vectors)
        population = self._population
        with self._channel.waiting():
            self._receive()
            flat = [in_layout(vector, population.weights.schema) for vector in vectors]
            self._mix(self._led(flat, [replica.buffers for replica in population.replicas]), alpha)
            relay_vectors(population, self._transport, flat)
            if self._carries_buffers:
                relay_buffers(population, self._transport)
            for vector, mixed in zip(vectors, flat, strict=True):
                if mixed is not vector:
                    vector.copy_(mixed)
        self.in_flight = False

    def _led(self, vectors: Sequence[Vector], buffers: Sequence[Vector]) -> Models:
        weights = self._population.weights.schema
        return {
            replica.index: (in_layout(vector, weights), own if self._carries_buffers else self._no_buffers)
            for replica, vector, own in zip(self._population.replicas, vectors, buffers, strict=True)
            if replica.leads
        }

    @override
    def _receive(self) -> None:
        self._channel.wait()

    @override
    def _declare_stores(self, facts: dict[str, Any]) -> tuple[list[Vector], list[Vector]]:
        """Weights that change are then the same in all that was sent, so nothing is added to them."""
        return self._store("sent", "weights", shared=False), self._store("sent_buffers", "buffers", shared=False)

    @override
    def _put_away(self, model_changes: bool) -> dict[str, Any]:
        for group, (vector, buffers) in self._led(*self._declare_stores({})).items():
            for target, sent in zip([*vector.parts.values(), *floats_of(buffers)], self._sent(group), strict=True):
                target.copy_(sent)
        return {"number": self._number}

    @override
    def _take_up(self, facts: dict[str, Any]) -> None:
        """It is sent again, since the workers may now be on other processes."""
        self._number = self._position.step // self._period if facts["number"] is None else facts["number"]
        self._send(self._led(*self._declare_stores(facts)))

    @override
    def _free(self) -> None:
        buffers = self._population.buffers.schema
        self._no_buffers = Vector.flat(buffers.only(()))
        self._schemas = self._population.weights.schema, buffers if self._carries_buffers else self._no_buffers.schema

    @override
    def _describe(self) -> list[str]:
        topology, groups = self._router.topology, self._population.layout.groups
        graph = f"graph: {topology!r}{', permuted' if self._router.permute else ''}"
        if groups <= _LARGEST_FOR_GAP:
            graph += f", spectral gap {topology.spectral_gap(groups):.4f}"
        return [graph, f"bytes per exchange: {self._describe_traffic()}, {self._every()}"]

    @abstractmethod
    def _send(self, models: Models) -> None: ...

    @abstractmethod
    def _sent(self, group: int) -> list[Tensor]:
        """The flat weights and floating-point buffers that a group led here has sent."""

    @abstractmethod
    def _mix(self, models: Models, alpha: float) -> None: ...

    @abstractmethod
    def _describe_traffic(self) -> str: ...


class PointToPoint(Neighbours):
    """The order of the terms and the width of the chunks are fixed, so the result is the same on every layout."""

    @override
    def _free(self) -> None:
        super()._free()
        weights, buffers = self._schemas
        self._fields = self._channel.weight_fields(weights)
        self._fields += [Field(size, part, part) for part, size in buffers.float_sizes.items()]
        self._pools: dict[str, Packets] = {}
        self._packets: dict[int, list[Tensor]] = {}
        self._mixer = _Mixer(weights, buffers)

    def _pool(self, name: str, count: int) -> Packets:
        if name not in self._pools or len(self._pools[name].bytes) < count:
            self._pools[name] = Packets(self._channel, self._fields, count)
        return self._pools[name]

    @override
    def _send(self, models: Models) -> None:
        self._routes = routes = self._router.routes(self._population.layout, self._number)
        outbox = self._pool("outbox", len(models))
        self._packets = dict(zip(models, outbox.fields, strict=False))
        for row, (weights, buffers) in enumerate(models.values()) if routes.takes or routes.sends else ():
            outbox.pack(row, [*weights.parts.values(), *floats_of(buffers)])
        inbox, used, receives = self._pool("inbox", sum(map(len, routes.receives.values()))), 0, {}
        for peer, groups in routes.receives.items():
            self._packets.update(zip(groups, inbox.fields[used:], strict=False))
            receives[peer], used = inbox.message(used, len(groups)), used + len(groups)
        if self._fields:
            self._channel.start_swap(self._messages(outbox, next(iter(models), 0), routes), receives)

    def _messages(self, outbox: Packets, first: int, routes: Routes) -> dict[int, Tensor]:
        """One for each peer. Rows that are not next to each other in the outbox are copied together."""
        scattered = {peer: groups for peer, groups in routes.sends.items() if groups[-1] - groups[0] >= len(groups)}
        copies, used, messages = self._pool("copies", sum(map(len, scattered.values()))), 0, {}
        for peer, groups in routes.sends.items():
            if peer in scattered:
                for row, group in enumerate(groups, used):
                    copies.bytes[row].copy_(outbox.bytes[group - first])
                messages[peer], used = copies.message(used, len(groups)), used + len(groups)
            else:
                messages[peer] = outbox.message(groups[0] - first, len(groups))
        return messages

    @override
    def _sent(self, group: int) -> list[Tensor]:
        return self._packets[group]

    @override
    def _mix(self, models: Models, alpha: float) -> None:
        for group, takes in self._routes.takes.items():
            weights, buffers = models[group]
            for index, target in enumerate(weights.parts.values()):
                others = [(self._packets[giver][index], weight) for giver, weight in takes]
                self._mixer.add_differences(target, self._packets[group][index], others, alpha)
            for index, target in enumerate(floats_of(buffers), len(weights.parts)):
                self._mixer.combine(target, [(self._packets[giver][index], weight) for giver, weight in takes])

    @override
    def _models(self) -> tuple[float, float]:
        return 1, 0 if self._transport.alone() else 2

    @override
    def _describe_traffic(self) -> str:
        routes = self._router.routes(self._population.layout, self._position.step // self._period)
        size, messages = nbytes(self._fields), sum(map(len, routes.sends.values()))
        return f"{size_text(size)} to each neighbour, {size_text(size * messages)} over the network"


class _Mixer:
    """Weighted sums over neighbours' flat tensors, with no allocation."""

    def __init__(self, weights: Schema, buffers: Schema) -> None:
        device = weights.device
        self._width = chunk_width(device)
        self._scratch = {
            part: torch.empty(2, min(size, self._width), dtype=widened(part), device=device).unbind()
            for part, size in weights.sizes.items()
        }
        self._buffer_scratch = {
            part: [torch.empty(size, dtype=dtype, device=device) for dtype in (part, torch.bool, torch.bool)]
            for part, size in buffers.float_sizes.items()
        }

    def add_differences(self, whole: Tensor, sent: Tensor, others: list[tuple[Tensor, float]], alpha: float) -> None:
        """Through the neighbours' running mean, which takes one pass for each and leaves equal entries as they are."""
        short = len(whole) <= self._width
        for chunk in chunks(len(whole), self._width):
            target, own, *theirs = (t if short else t[chunk] for t in (whole, sent, *(other for other, _ in others)))
            mean, spare = (t if short else t[: len(target)] for t in self._scratch[whole.dtype])
            as_sent = own.dtype == mean.dtype
            running, total = theirs[0] if as_sent else mean.copy_(theirs[0]), others[0][1]
            for other, (_, weight) in zip(theirs[1:], others[1:], strict=True):
                total += weight
                running = torch.lerp(running, other if as_sent else spare.copy_(other), weight / total, out=mean)
            target.add_(torch.sub(running, own if as_sent else spare.copy_(own), out=mean), alpha=alpha * total)

    def combine(self, buffers: Tensor, others: list[tuple[Tensor, float]]) -> None:
        """A convex combination, so that variances stay positive. Entries equal all round stay as they are."""
        mixed, same, equal = self._buffer_scratch[buffers.dtype]
        own = 1 - sum(weight for _, weight in others)
        torch.mul(buffers, own, out=mixed) if own > 1e-12 else mixed.zero_()
        same.fill_(True)
        for other, weight in others:
            mixed.add_(other, alpha=weight)
            same.logical_and_(torch.eq(other, buffers, out=equal))
        torch.where(same, buffers, mixed, out=buffers)


class AllToAll(Neighbours):
    """The complete graph, as one all-reduce.

    A sum in the wire format is rounded again, which would blur the workers' mean at every step. So with compression
    the terms are differences from the last mean, whose rounding is as small as they are.
    """

    def __init__(
        self, channel: Channel, population: Population, buffers: bool, period: int, router: Router, position: Position
    ) -> None:
        super().__init__(channel, population, buffers, period, router, position)
        self._last_mean = None
        if channel.wire is not None:
            [self._last_mean] = population.declare(f"{channel.name}/last_mean", "weights" if buffers else "zeros", True)

    @override
    def _free(self) -> None:
        super()._free()
        self._sum: ModelSum | None = None
        self._copies: Models = {}

    @override
    def _send(self, models: Models) -> None:
        layout = self._population.layout
        self._sum = self._sum or ModelSum(self._channel, *self._schemas)
        self._sum.sum.clear()
        for group, (weights, buffers) in models.items():
            if group not in self._copies:
                self._copies[group] = Vector.flat(weights.schema), Vector.flat(buffers.schema)
            sent, sent_buffers = self._copies[group]
            self.compress_(sent.copy_(weights))
            self._sum.add(sent, self._last_mean, sent_buffers.copy_(buffers), 1 / layout.groups, compress=False)
        self._sum.sum.start(layout.leaders)

    @override
    def _sent(self, group: int) -> list[Tensor]:
        weights, buffers = self._copies[group]
        return [*weights.parts.values(), *floats_of(buffers)]

    @override
    def _mix(self, models: Models, alpha: float) -> None:
        assert self._sum is not None
        self._sum.finish()
        groups = self._population.layout.groups
        mean = self._sum.weights if self._last_mean is None else self._last_mean.add_(self._sum.weights)
        for group, (weights, buffers) in models.items():
            sent, sent_buffers = self._copies[group]
            weights.sub_(sent.sub_(mean), alpha=alpha)
            mix_buffers(buffers, sent_buffers, self._sum.buffers, 1 / groups, groups)

    @override
    def _models(self) -> tuple[float, float]:
        return 1, 3

    @override
    def _describe_traffic(self) -> str:
        return f"an all-reduce of {size_text(nbytes(fields_of(self._channel, *self._schemas)))}"
