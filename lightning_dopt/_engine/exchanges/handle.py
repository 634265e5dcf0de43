"""What all named exchanges have in common: they start, may stay in flight, and finish."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import Tensor

from lightning_dopt._engine.budget import Budget
from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.comm.wire import Packets, Piece
from lightning_dopt._engine.exchanges.ledger import Cost, Ledger
from lightning_dopt._engine.workers.population import Population
from lightning_dopt._engine.workers.state import PerWorker, ReplicaState
from lightning_dopt._engine.workers.stores import Kind
from lightning_dopt._flat import Schema
from lightning_dopt._plain import CPU
from lightning_dopt.vector import Vector


class Handle(ABC):
    """A named exchange. A rule declares it once and uses it again and again. All processes must make the same calls.

    Attributes:
        in_flight: Whether it has been started and not finished. It may stay so over steps and checkpoints.
    """

    _require_all_workers: Callable[[str], None]
    _ledger: Ledger
    _before_update: list[Callable[[ReplicaState], None]]
    _may_last = True
    _errors: PerWorker[Vector] | None = None
    _known_pieces: tuple[Schema | None, Sequence[Piece]] = None, ()

    def __init__(self, channel: Channel, population: Population, buffers: bool, period: int) -> None:
        self._channel, self._population, self._transport = channel, population, channel.transport
        self._carries_buffers, self._period = buffers, period
        self._stores: list[str] = []
        self._from_checkpoint = False
        self.in_flight = False

    def compress_(self, vector: Vector) -> Vector:
        """Keep of ``vector`` only what would arrive through this exchange's compression.

        Under error feedback all of it arrives in the end, so then it stays as it is.
        """
        channel = self._channel
        if channel.compression is None or self._errors is not None:
            return vector
        flat = in_layout(vector, vector.schema)
        if flat.schema is not self._known_pieces[0]:
            self._known_pieces = flat.schema, channel.pieces(flat.schema)
        for piece in self._known_pieces[1]:
            [[fields]] = Packets([piece], 1, channel.device).fields
            with channel.encoding(piece.start):
                piece.encode(piece.of(flat).to(channel.device), fields)
            piece.of(flat).copy_(piece.decode(fields))
        return vector if flat is vector else vector.copy_(flat)

    def _require_idle(self) -> None:
        if self.in_flight and not self._from_checkpoint:
            raise RuntimeError(
                f"The exchange {self._channel.name!r} is still in flight. Finish it first, or declare a second one."
            )
        if self.in_flight:
            self._receive()
            self.in_flight = False
            warnings.warn(
                f"The exchange {self._channel.name!r} was in flight in the checkpoint, and was dropped: with the new"
                " arguments the rule does not wait for it.",
                stacklevel=3,
            )
        self._from_checkpoint = False

    def _require_in_flight(self) -> None:
        if not self.in_flight:
            raise RuntimeError(f"The exchange {self._channel.name!r} is not in flight. Call its `start` first.")

    def _check_count(self, vectors: Sequence[Vector]) -> None:
        if isinstance(vectors, Vector) or len(vectors) != len(self._population.replicas):
            raise ValueError(
                f"The exchange {self._channel.name!r} needs a list with one vector for each of this process's"
                f" {len(self._population.replicas)} `world.workers`."
            )

    def _took_off(self) -> None:
        layout, size = self._population.layout, self._population.weights.schema.nbytes
        self._ledger.start(self._channel.name, self._cost().relayed(size, layout.groups, layout.group_size))
        self.in_flight = True

    def _landed(self) -> None:
        self._ledger.finish(self._channel.name)
        self.in_flight = False

    def _every(self) -> str:
        return "at every step" if self._period == 1 else f"every {self._period} steps"

    def _store(self, what: str, kind: Kind, shared: bool) -> list[Vector]:
        """State that exists only while the exchange is put away: on the host, so that a save takes no device memory."""
        name = f"{self._channel.name}/{what}"
        if name not in self._stores:
            self._stores.append(name)
            self._population.declared.add_vectors(name, kind, shared, CPU)
        return self._population.declared.stores[name].rows

    def _drop_stores(self) -> None:
        while self._stores:
            del self._population.declared.stores[self._stores.pop()]

    @abstractmethod
    def _receive(self) -> None:
        """Wait for what is on the network. It must not change the run."""

    @abstractmethod
    def _put_away(self, model_changes: bool) -> dict[str, Any]:
        """Copy what is in flight into stores, which are saved and follow the model. Returns what else is needed."""

    @abstractmethod
    def _declare_stores(self, facts: dict[str, Any]) -> Any:
        """The stores that :meth:`_put_away` fills."""

    @abstractmethod
    def _take_up(self, facts: dict[str, Any]) -> None:
        """Go on from the stores."""

    @abstractmethod
    def _free(self) -> None:
        """Forget all storage that depends on the model's structure or the groups."""

    @abstractmethod
    def _models(self) -> tuple[float, float]:
        """The copies of the model that it holds for each worker, and for the process."""

    @abstractmethod
    def _cost(self) -> Cost:
        """Of what has just been started, if every worker were a host."""

    @abstractmethod
    def _describe(self) -> list[str]:
        """Lines for the summary at the start."""


H = TypeVar("H", bound=Handle)


class Handles:
    """A run's named exchanges. One in flight survives a checkpoint and a change of the model in the same way."""

    def __init__(
        self, population: Population, budget: Budget, ledger: Ledger, require_all_workers: Callable[[str], None]
    ) -> None:
        self._population, self._budget, self._ledger = population, budget, ledger
        self._require_all_workers = require_all_workers
        self.named: dict[str, Handle] = {}
        self.before_update: list[Callable[[ReplicaState], None]] = []
        """What is due between a replica's backward pass and its optimizer's step."""
        population.around_changes.append(self._following_a_change)

    def add(self, handle: H) -> H:
        name = handle._channel.name
        if name in self.named:
            raise ValueError(f"The rule has an exchange named {name!r} already.")
        each, shared = (count * self._population.weights.schema.nbytes for count in handle._models())
        if handle._channel.device == self._population.device:
            self._budget.claim(each, shared)
        self.named[name], handle._require_all_workers, handle._ledger = handle, self._require_all_workers, self._ledger
        handle._before_update = self.before_update
        return handle

    def _in_flight(self) -> dict[str, Handle]:
        return {name: handle for name, handle in self.named.items() if handle.in_flight}

    def receive(self) -> None:
        """Leave nothing on the network."""
        for handle in self._in_flight().values():
            handle._receive()

    def shortest_period(self) -> int:
        return min((handle._period for handle in self.named.values()), default=0)

    def describe(self) -> list[str]:
        prefix = "{}: " if len(self.named) > 1 else ""
        return [prefix.format(name) + line for name, handle in self.named.items() for line in handle._describe()]

    @contextmanager
    def put_away(self, model_changes: bool = False) -> Iterator[dict[str, Any]]:
        """In here, what is in flight is among the population's stores. It gives the rest, as plain values."""
        self.receive()
        try:
            yield {name: handle._put_away(model_changes) for name, handle in self._in_flight().items()}
        finally:
            for handle in self.named.values():
                handle._drop_stores()

    @contextmanager
    def restoring(self, in_flight: dict[str, Any]) -> Iterator[list[str]]:
        """Around the loading of the stores. ``in_flight`` is what :meth:`put_away` gave. It gives those dropped."""
        lasting = {name: handle for name, handle in self.named.items() if handle._may_last}
        known = {lasting[name]: facts for name, facts in in_flight.items() if name in lasting}
        for handle, facts in known.items():
            handle._declare_stores(facts)
        yield [name for name in in_flight if name not in lasting]
        for handle, facts in known.items():
            handle._take_up(facts)
            handle._drop_stores()
            handle.in_flight = handle._from_checkpoint = True

    @contextmanager
    def _following_a_change(self) -> Iterator[None]:
        schema, layout = self._population.weights.schema, self._population.layout
        buffers = self._population.buffers.schema
        with self.put_away(model_changes=True) as in_flight:
            yield
            population = self._population
            if (schema, buffers, layout) != (population.weights.schema, population.buffers.schema, population.layout):
                for handle in self.named.values():
                    handle._free()
            for name, facts in in_flight.items():
                self.named[name]._take_up(facts)


def in_layout(vector: Vector, schema: Schema) -> Vector:
    """The entries of ``schema`` as flat storage: ``vector`` itself, a view of it, or else a copy."""
    if isinstance(vector, Vector) and vector.parts:
        if vector.schema is schema or vector.schema.entries == schema.entries:
            return vector
        if (starts := vector.schema.starts_of(schema)) is not None:
            parts = {part: vector.parts[part][start : start + schema.sizes[part]] for part, start in starts.items()}
            return Vector.flat(schema.on(vector.schema.device), parts)
    return Vector.flat(schema).copy_(vector)


def floats_of(buffers: Vector) -> list[Tensor]:
    """The buffers that travel. Integer and bool buffers do not."""
    return [buffers.parts[part] for part in buffers.schema.float_sizes]
