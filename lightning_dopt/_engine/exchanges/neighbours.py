"""Vectors that travel along the edges of a graph. Nothing is sent between workers of one process."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from typing_extensions import Self, override

from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.exchanges.handle import Handle, in_layout
from lightning_dopt._engine.exchanges.relay import relay_buffers, relay_vectors
from lightning_dopt._engine.exchanges.routes import Router
from lightning_dopt._engine.position import Position
from lightning_dopt._engine.workers.population import Population
from lightning_dopt._engine.workers.state import ReplicaState
from lightning_dopt.vector import Vector

_LARGEST_FOR_GAP = 512  # it takes a dense decomposition

Models = dict[int, tuple[Vector, Vector]]
"""A vector and the buffers for each group that this process leads, in order."""


class Neighbours(Handle):
    """An exchange over a graph with the mixing matrix W, which ``world.neighbours`` declares.

    Each worker sends a vector v_k, and gets Σ_j W_kj (v_j − v_k), where every v is as it was sent and compressed. With
    ``buffers``, each worker's floating-point buffers end as a convex combination of its own and its neighbours'. With
    ``copies``, v_k is the given vector less the worker's copy, and sending adds the compressed v_k to that copy.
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
        self._took_off()
        return self

    def add_to(self, vectors: Sequence[Vector], alpha: float = 1.0) -> None:
        """Finish the exchange: add ``alpha`` times its Σ_j W_kj (v_j − v_k) to one vector for each worker."""
        self._require_in_flight()
        self._check_count(vectors)
        self._add(dict(zip(self._population.replicas, vectors, strict=True)), alpha)
        self._finish()

    @contextmanager
    def adding_to(self, vectors: Sequence[Vector], alpha: float = 1.0) -> Iterator[None]:
        """As :meth:`add_to`, around ``batch.train()``.

        Each worker's vector gets its term after that worker's backward pass, and before ``adjust_gradients``.
        """
        self._require_in_flight()
        self._check_count(vectors)
        due = dict(zip(self._population.replicas, vectors, strict=True))

        def add(replica: ReplicaState) -> None:
            if replica in due:
                self._add({replica: due.pop(replica)}, alpha)

        self._before_update.append(add)
        try:
            yield
        finally:
            self._before_update.remove(add)
        self._add(due, alpha)
        self._finish()

    def _add(self, vectors: Mapping[ReplicaState, Vector], alpha: float) -> None:
        with self._channel.waiting():
            self._receive()
            flat = {replica: in_layout(vector, self._schemas[0]) for replica, vector in vectors.items()}
            self._mix({replica.index: vector for replica, vector in flat.items() if replica.leads}, alpha)
            relay_vectors(self._population, self._transport, flat)
            for vector, mixed in zip(vectors.values(), flat.values(), strict=True):
                if mixed is not vector:
                    vector.copy_(mixed)

    def _finish(self) -> None:
        population = self._population
        mixes = self._carries_buffers and bool(population.buffers.schema.float_sizes)
        self._end({replica.index: replica.buffers for replica in population.replicas if replica.leads and mixes})
        if mixes:
            relay_buffers(population, self._transport)
        self._landed()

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
            self._copy_sent(group, vector, buffers)
        return {"number": self._number}

    @override
    def _take_up(self, facts: dict[str, Any]) -> None:
        """It is sent again, since the workers may now be on other processes."""
        self._number = self._position.step // self._period if facts["number"] is None else facts["number"]
        self._send(self._led(*self._declare_stores(facts)), again=True)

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
    def _send(self, models: Models, again: bool = False) -> None:
        """With ``again``, the vectors have been through the compression already."""

    @abstractmethod
    def _copy_sent(self, group: int, weights: Vector, buffers: Vector) -> None:
        """Fill in what a group led here has sent."""

    @abstractmethod
    def _mix(self, vectors: Mapping[int, Vector], alpha: float) -> None:
        """Add their terms to the vectors of some groups that are led here."""

    @abstractmethod
    def _end(self, buffers: Mapping[int, Vector]) -> None:
        """Mix these groups' buffers, and forget the exchange."""

    @abstractmethod
    def _describe_traffic(self) -> str: ...
