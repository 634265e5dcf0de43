"""What all named exchanges have in common: they start, may stay in flight, and finish."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.comm.group import relay
from lightning_dopt._engine.comm.link import Link
from lightning_dopt._engine.comm.wire import Arrangement, Packets
from lightning_dopt._engine.exchanges.ledger import Cost, Ledger
from lightning_dopt._engine.workers.rows import Rows
from lightning_dopt._engine.workers.state import PerWorker
from lightning_dopt._engine.workers.stores import Kind
from lightning_dopt._flat import Schema
from lightning_dopt._plain import CPU
from lightning_dopt._stacks import floats_of
from lightning_dopt.vector import Vector


@dataclass(frozen=True)
class Declaration:
    """What any exchange is made from."""

    rows: Rows
    link: Link
    channel: Channel
    ledger: Ledger
    before_sending: Callable[[str], None]
    """Called with the exchange's name. It may refuse."""
    carries_buffers: bool = True
    period: int = 1
    may_stay_in_flight: bool = True


class Handle(ABC):
    """A named exchange. A rule declares it once and uses it again and again. All processes must make the same calls.

    Attributes:
        in_flight: Whether it has been started and not finished. It may stay so over steps and checkpoints.
    """

    def __init__(self, declaration: Declaration) -> None:
        self._rows = declaration.rows
        self._link = declaration.link
        self._channel = declaration.channel
        self._transport = declaration.channel.transport
        self._ledger = declaration.ledger
        self._before_sending = declaration.before_sending
        self._carries_buffers = declaration.carries_buffers
        self._period = declaration.period
        self._may_stay_in_flight = declaration.may_stay_in_flight
        self._errors: PerWorker[Vector] | None = None
        self._stores: list[str] = []
        self._from_checkpoint = False
        self._has_started = False
        self.in_flight = False

    def compress_(self, vector: Vector) -> Vector:
        """Keep of ``vector`` only what would arrive through this exchange's compression.

        Under error feedback all of it arrives in the end, so then it stays as it is.
        """
        channel = self._channel
        if channel.compression is None or self._errors is not None:
            return vector
        arrangement = self._arrangement(vector.schema)
        flat = arrangement.of(vector)
        for piece in channel.pieces(flat.schema):
            [[fields]] = Packets([piece], 1, channel.device).fields
            with channel.encoding([piece.start]):
                piece.encode(piece.of(flat).to(channel.device), fields)
            piece.of(flat).copy_(piece.decode(fields))
        return arrangement.into(flat, vector)

    def _arrangement(self, schema: Schema) -> Arrangement:
        return self._link.arrangement(self._channel, self._rows.layout, schema)

    def _buffers_to_send(self, buffers: Schema) -> Schema:
        """A group's buffers are its first worker's, and go with the first shard."""
        return buffers if self._carries_buffers and not self._rows.layout.shard else buffers.only(())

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
        if isinstance(vectors, Vector) or len(vectors) != len(self._rows.replicas):
            raise ValueError(
                f"The exchange {self._channel.name!r} needs a list with one vector for each of this process's"
                f" {len(self._rows.replicas)} `world.workers`."
            )

    def _check_entries(self, vectors: Sequence[Vector]) -> None:
        for vector in vectors:
            if isinstance(vector, Vector) and not (vector.parts and vector.schema is self._rows.weights):
                self._rows.require_weights(vector, f"The exchange {self._channel.name!r}")

    def _close(self) -> None:
        """Let go of all tensors, since a rule may go on holding the handle."""
        self._free()
        self._errors = None

    def _mark_started(self) -> None:
        self._charge()
        self._has_started = True
        self.in_flight = True

    def _charge(self) -> None:
        rows = self._rows
        self._ledger.start(self._channel.name, self._cost(), rows.layout, rows.weights.whole.nbytes, self._edges())

    def _edges(self) -> np.ndarray | None:
        """A row of takers and one of givers, or None for an exchange among all workers."""
        return None

    def _mark_finished(self) -> None:
        self._ledger.finish(self._channel.name)
        self.in_flight = False

    def _relay_buffers(self) -> None:
        """Give every member of a group the floating-point buffers of its first."""
        layout = self._rows.layout.unsharded
        if layout.group_size == 1:
            return
        for replica in self._rows.replicas:
            floats = floats_of(replica.buffers)
            relay(self._transport, layout, replica.index, floats)
            for member in replica.members[1:]:
                for own, first in zip(floats_of(member.buffers), floats, strict=True):
                    own.copy_(first)

    def _store(self, what: str, kind: Kind, shared: bool) -> list[Vector]:
        """State that exists only while what is in flight is saved. It is on the host, to take no device memory."""
        name = f"{self._channel.name}/{what}"
        if name not in self._stores:
            self._stores.append(name)
            self._rows.add_vectors(name, kind, shared, CPU)
        return self._rows.stores[name].rows

    def _drop_stores(self) -> None:
        while self._stores:
            del self._rows.stores[self._stores.pop()]

    @abstractmethod
    def _receive(self) -> None:
        """Wait for what is on the network. It must not change the run."""

    @abstractmethod
    def _save_in_flight(self, model_changes: bool) -> dict[str, Any]:
        """Copy what is in flight into stores, which are saved and follow the model. Returns what else is needed."""

    @abstractmethod
    def _declare_stores(self, facts: dict[str, Any]) -> Any:
        """The stores that :meth:`_save_in_flight` fills."""

    @abstractmethod
    def _restore_in_flight(self, facts: dict[str, Any]) -> None:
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
