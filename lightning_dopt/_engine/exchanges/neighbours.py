"""Vectors that travel along the edges of a graph. Nothing is sent between workers of one process."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from typing_extensions import Self, override

from lightning_dopt._engine.comm.group import relay
from lightning_dopt._engine.exchanges.handle import Declaration, Handle
from lightning_dopt._engine.exchanges.participants import describe_period
from lightning_dopt._engine.exchanges.routes import Router
from lightning_dopt._engine.position import Position
from lightning_dopt._engine.workers.state import ReplicaState
from lightning_dopt.vector import Vector

_LARGEST_FOR_GAP = 512  # it takes a dense decomposition

Models = dict[int, tuple[Vector, Vector]]
"""A vector and the buffers for each group that this process leads, in order."""
BeforeUpdate = list[Callable[[Sequence[ReplicaState]], None]]
"""What is due between some replicas' backward passes and their optimizer's step."""


class Neighbours(Handle):
    """An exchange over a graph with the mixing matrix W, which ``world.neighbours`` declares.

    Each worker sends a vector v_k, and gets Σ_j W_kj (v_j − v_k), where every v is as it was sent and compressed. With
    ``buffers``, each worker's floating-point buffers get the same term, unless it would cost them their sign. With
    ``copies``, v_k is the given vector less the worker's copy, and sending adds the compressed v_k to that copy.
    """

    def __init__(
        self, declaration: Declaration, router: Router, position: Position, before_update: BeforeUpdate
    ) -> None:
        super().__init__(declaration)
        self._router = router
        self._position = position
        self._before_update = before_update
        self._number = 0
        self._masses: list[float] | None = None
        self._free()

    def start(
        self, vectors: Sequence[Vector], number: int | None = None, masses: Sequence[float] | None = None
    ) -> Self:
        """Send one vector for each of ``world.workers``. The vectors may be changed afterwards.

        A graph that changes with time advances once in each period, unless ``number`` picks its exchange. One that is
        not balanced needs the ``masses`` w of all workers. With its matrix P, W_kj is then P_kj w_j / Σ_i P_ki w_i.
        """
        if masses is None and not self._router.topology.is_balanced:
            raise ValueError(f"{self._router.topology!r} is not balanced, so its exchange needs the workers' `masses`.")
        self._before_sending(self._channel.name)
        self._require_idle()
        self._check_count(vectors)
        self._check_entries(vectors)
        self._number = self._position.step // self._period if number is None else number
        self._masses = None if masses is None else list(masses)
        with self._channel.starting():
            self._send(self._led(vectors, [replica.buffers for replica in self._rows.replicas]))
        self._mark_started()
        return self

    def spread(self, masses: Sequence[float]) -> np.ndarray:
        """P times ``masses``, for the graph of the latest exchange. Nothing is sent."""
        return self._router.shares(self._rows.layout.groups, self._number) @ np.asarray(masses)

    def add_to(self, vectors: Sequence[Vector], alpha: float = 1.0) -> None:
        """Finish the exchange: add ``alpha`` times its Σ_j W_kj (v_j − v_k) to one vector for each worker."""
        self._require_in_flight()
        self._check_count(vectors)
        self._add(dict(zip(self._rows.replicas, vectors, strict=True)), alpha)
        self._finish()

    @contextmanager
    def adding_to(self, vectors: Sequence[Vector], alpha: float = 1.0) -> Iterator[None]:
        """As :meth:`add_to`, around ``batch.train()``.

        Each worker's vector gets its term after that worker's backward pass, and before ``adjust_gradients``.
        """
        self._require_in_flight()
        self._check_count(vectors)
        due = dict(zip(self._rows.replicas, vectors, strict=True))

        def add(replicas: Sequence[ReplicaState]) -> None:
            if now := {replica: due.pop(replica) for replica in replicas if replica in due}:
                self._add(now, alpha)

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
            flat = {replica: self._wire.of(vector) for replica, vector in vectors.items()}
            self._mix({replica.index: vector for replica, vector in flat.items() if replica.leads}, alpha)
            if self._rows.layout.group_size > 1:
                for replica, vector in flat.items():
                    relay(self._transport, self._rows.layout, replica.index, vector.tensors)
            for vector, mixed in zip(vectors.values(), flat.values(), strict=True):
                self._wire.into(mixed, vector)

    def _finish(self) -> None:
        mixes = bool(self._schemas[1].float_sizes)
        self._end({replica.index: replica.buffers for replica in self._rows.replicas if replica.leads and mixes})
        if self._carries_buffers and self._rows.buffers.float_sizes:
            self._relay_buffers()
        self._mark_finished()

    def _led(self, vectors: Sequence[Vector], buffers: Sequence[Vector]) -> Models:
        return {
            replica.index: (self._wire.of(vector), own if self._schemas[1].entries else self._no_buffers)
            for replica, vector, own in zip(self._rows.replicas, vectors, buffers, strict=True)
            if replica.leads
        }

    @override
    def _declare_stores(self, facts: dict[str, Any]) -> tuple[list[Vector], list[Vector]]:
        """Weights that change are then the same in all that was sent, so nothing is added to them."""
        return self._store("sent", "weights", shared=False), self._store("sent_buffers", "buffers", shared=False)

    @override
    def _save_in_flight(self, model_changes: bool) -> dict[str, Any]:
        stores, buffers = self._declare_stores({})
        for group, (vector, own) in self._led(stores, buffers).items():
            self._copy_sent(group, vector, own)
            self._wire.into(vector, stores[group - self._rows.replicas[0].index])
        return {"number": self._number, "masses": self._masses}

    @override
    def _restore_in_flight(self, facts: dict[str, Any]) -> None:
        """It is sent again, since the workers may now be on other processes."""
        self._number = self._position.step // self._period if facts["number"] is None else facts["number"]
        self._masses = facts.get("masses")
        self._send(self._led(*self._declare_stores(facts)), again=True)

    @override
    def _free(self) -> None:
        buffers = self._rows.buffers
        self._no_buffers = Vector.flat(buffers.only(()))
        self._wire = self._arrangement(self._rows.weights)
        self._schemas = self._wire.schema, self._buffers_to_send(buffers)
        self._whole_schemas = self._rows.weights.whole, buffers if self._carries_buffers else self._no_buffers.schema

    @override
    def _describe(self) -> list[str]:
        topology = self._router.topology
        groups = self._rows.layout.groups
        graph = f"graph: {topology!r}{', permuted' if self._router.permute else ''}"
        if groups <= _LARGEST_FOR_GAP:
            graph += f", spectral gap {topology.spectral_gap(groups):.4f}"
        return [graph, f"bytes per exchange: {self._describe_traffic()}, {describe_period(self._period)}"]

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
