"""Exchanges in which every process ends with the same result: a mean or a gather."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import torch
from typing_extensions import Self, override

from lightning_dopt import arguments
from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.exchanges.handle import Handle, floats_of, in_layout
from lightning_dopt._engine.workers.population import Population
from lightning_dopt._engine.workers.server import Server
from lightning_dopt._engine.workers.state import Worker
from lightning_dopt._engine.workers.stores import Kind, are_finite
from lightning_dopt._flat import Schema
from lightning_dopt.vector import Vector

Result = TypeVar("Result")


@dataclass(frozen=True)
class Term:
    """One worker's part in an exchange."""

    worker: int
    row: int
    vector: Vector
    origin: Vector | None
    buffers: Vector
    share: float


@dataclass(frozen=True)
class Selection:
    """The entries that an exchange covers, less the clients' personal ones."""

    only: Sequence[str] | Callable[[], Collection[str]] | None
    """Glob patterns, or a call that gives the names. None is all."""
    server: Server | None

    def names(self, population: Population) -> set[str]:
        names = {*population.parameters, *population.buffers.named}
        if callable(self.only):
            names = set(self.only())
        elif self.only is not None:
            names = arguments.matching("only", self.only, population.module)
        return names - self.server.personal_names() if self.server else names

    def schemas(self, population: Population, buffers: bool) -> tuple[Schema, Schema]:
        names = self.names(population)
        return population.weights.schema.only(names), population.buffers.schema.only(names if buffers else ())


class Collective(Handle, Generic[Result]):
    """Workers' vectors go in through :meth:`start` or :meth:`add`, and :meth:`wait` gives the result."""

    def __init__(
        self, channel: Channel, population: Population, buffers: bool, period: int, selection: Selection, hold: bool
    ) -> None:
        super().__init__(channel, population, buffers, period)
        self._selection, self._server, self._holds = selection, selection.server, hold
        self._known_schemas: tuple[Schema, Schema] | None = None
        self._held: list[Term] = []
        """With ``hold``, the clients' terms wait here for callbacks to see them."""
        self._added: set[int] = set()
        self._kind: Kind | None = None
        """What the result is like, where that can be told from what was sent."""
        self._arrived = False

    @property
    def _schemas(self) -> tuple[Schema, Schema]:
        """Of the weights and the buffers that travel."""
        if self._known_schemas is None:
            self._known_schemas = self._selection.schemas(self._population, self._carries_buffers)
        return self._known_schemas

    @property
    def names(self) -> list[str]:
        """Those of the weights that travel."""
        return self._schemas[0].names

    @property
    def _hosts(self) -> int:
        """The workers that take part."""
        return self._population.layout.groups if self._server is None else len(self._server.places)

    def add(self, worker: Worker, vector: Vector, origin: Vector | None = None, share: float | None = None) -> None:
        """Put in one worker's ``vector − origin``. The vector may be changed or reused afterwards.

        ``share`` is its weight in a mean. The shares of all workers should sum to one, and are equal by default.
        """
        self._require_idle()
        if worker.index in self._added:
            raise ValueError(f"Worker {worker.index} is in the exchange {self._channel.name!r} already.")
        self._begin_once()
        self._added.add(worker.index)
        self._kind = "change" if origin is not None else self._population.declared.kind_of(vector)
        if self._server is None and self._population.layout.leader_of(worker.index) != self._transport.rank:
            return
        weights, buffers = self._schemas
        weights = weights.on(self._channel.device)
        with self._channel.starting():
            term = Term(
                worker.index,
                worker._row,
                in_layout(vector, weights),
                None if origin is None else in_layout(origin, weights),
                in_layout(worker.buffers, buffers),
                1 / self._hosts if share is None else float(share),
            )
            self._note(term)
            if self._holds:
                self._held.append(replace(term, vector=term.vector.clone(), buffers=self._buffers_to_hold(term)))
            else:
                self._include(term)

    def _buffers_to_hold(self, term: Term) -> Vector:
        """A callback may repair a client whose weights are not finite, but is not shown its buffers."""
        assert self._server is not None
        buffers, sound = term.buffers.clone(), are_finite([term.vector], self._population.device)[0]
        for own, servers in zip(
            floats_of(buffers), floats_of(in_layout(self._server.buffers, buffers.schema)), strict=True
        ):
            torch.where(sound, own, servers, out=own)
        return buffers

    def _begin_once(self) -> None:
        if not self._added:
            self._begin()

    def start(self, vectors: Sequence[Vector] | None = None, origin: Vector | None = None) -> Self:
        """Send what was added, or else ``vector − origin`` for one vector for each of ``world.workers``."""
        self._require_all_workers(self._channel.name)
        self._require_idle()
        if vectors is not None:
            if self._server is not None:
                raise RuntimeError("Clients train one after another, so `add` each to the exchange in its turn.")
            self._check_count(vectors)
            for replica, vector in zip(self._population.replicas, vectors, strict=True):
                self.add(replica.as_worker(), vector, origin)
        with self._channel.starting():
            self._begin_once()
            while self._held:
                self._include(self._held.pop(0))
            self._send()
        self._added, self._arrived = set(), False
        self._took_off()
        return self

    def peek(self) -> Result:
        """Wait for the result and return it, but leave the exchange in flight and the buffers as they are."""
        self._require_in_flight()
        self._receive()
        return self._result()

    def wait(self) -> Result:
        """Finish the exchange, and return its result. The next exchange of this name may overwrite it."""
        result = self.peek()
        self._mix_buffers()
        self._landed()
        return result

    @override
    def _receive(self) -> None:
        if not self._arrived:
            with self._channel.waiting():
                self._unpack()
            self._arrived = True

    def _kind_of_result(self, model_changes: bool) -> Kind:
        """A process that had no client did not see what was sent."""
        kinds = self._transport.from_all(self._kind) if self._server else [self._kind]
        kind = next((kind for kind in kinds if kind is not None), None)
        if kind is None and model_changes:
            raise RuntimeError(
                f"The model changed while the exchange {self._channel.name!r} was in flight, and nothing says what its"
                " result is for the changed weights. Pass `origin=`, or send the workers' weights or declared state."
            )
        return kind or "unknown"

    @override
    def _free(self) -> None:
        self._known_schemas = None

    def _resumed(self, facts: dict[str, Any]) -> None:
        self._kind, self._arrived = None if facts["like"] == "unknown" else facts["like"], True

    def _note(self, term: Term) -> None:
        """Called while the term's worker is still the one that has just trained."""

    @abstractmethod
    def _begin(self) -> None:
        """Forget the last exchange."""

    @abstractmethod
    def _include(self, term: Term) -> None: ...

    @abstractmethod
    def _send(self) -> None: ...

    @abstractmethod
    def _unpack(self) -> None: ...

    @abstractmethod
    def _result(self) -> Result: ...

    @abstractmethod
    def _mix_buffers(self) -> None: ...


def held_by(handles: Sequence[Handle]) -> dict[int, Vector]:
    """The clients' vectors that wait in the first exchange that has any."""
    held = (handle._held for handle in handles if isinstance(handle, Collective) and handle._held)
    return {term.worker: term.vector for term in next(held, ())}
