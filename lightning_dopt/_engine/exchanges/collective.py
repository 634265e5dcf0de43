"""Exchanges in which every process ends with the same result: a mean or a gather."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor
from typing_extensions import Self, override

from lightning_dopt._engine.comm.group import relay_result
from lightning_dopt._engine.comm.link import Term
from lightning_dopt._engine.exchanges.handle import Declaration, Handle
from lightning_dopt._engine.exchanges.participants import Participants
from lightning_dopt._engine.workers.state import Worker
from lightning_dopt._engine.workers.stores import Kind
from lightning_dopt._flat import Schema
from lightning_dopt._stacks import in_layout, is_row
from lightning_dopt.vector import Vector

Result = TypeVar("Result")


class Collective(Handle, Generic[Result]):
    """Workers' vectors go in through :meth:`start` or :meth:`add`, and :meth:`wait` gives the result."""

    def __init__(self, declaration: Declaration, participants: Participants) -> None:
        super().__init__(declaration)
        self._participants = participants
        self._known_schemas: tuple[Schema, Schema] | None = None
        self._added: set[int] = set()
        self._kind: Kind | None = None
        """What the result is like, where that can be told from what was sent."""
        self._arrived = False

    def _select(self, names: set[str]) -> tuple[Schema, Schema]:
        weights = self._rows.weights.only(names).on(self._channel.device)
        return weights, self._rows.buffers.only(names if self._carries_buffers else ())

    @property
    def _schemas(self) -> tuple[Schema, Schema]:
        """Of the weights and the buffers that travel."""
        if self._known_schemas is None:
            self._known_schemas = self._select(self._participants.names())
        return self._known_schemas

    @property
    def names(self) -> list[str]:
        """Those of the weights that travel."""
        return self._schemas[0].names

    def add(self, worker: Worker, vector: Vector, origin: Vector | None = None, share: float | None = None) -> None:
        """Put in one worker's ``vector − origin``. The vector may be changed or reused afterwards.

        ``share`` is its weight in a mean. The shares of all workers should sum to one, and are equal unless
        ``world.weigh_workers`` has set them.
        """
        self._require_idle()
        self._add([worker], [vector], origin, None if share is None else [share])

    def add_all(
        self,
        workers: Sequence[Worker],
        vectors: Sequence[Vector],
        origin: Vector | None = None,
        shares: Sequence[float] | None = None,
    ) -> None:
        """As :meth:`add` for several workers, in as few kernels as for one."""
        self._require_idle()
        if workers:
            self._add(workers, vectors, origin, shares)

    def _add(
        self,
        workers: Sequence[Worker],
        vectors: Sequence[Vector],
        origin: Vector | None,
        shares: Sequence[float] | None,
    ) -> None:
        self._check_entries(vectors)
        self._begin_once()
        numbers = self._participants.numbers(workers)
        for worker, number in zip(workers, numbers, strict=True):
            if number in self._added:
                raise ValueError(f"Worker {worker.index} is in the exchange {self._channel.name!r} already.")
            self._added.add(number)
        self._kind = "change" if origin is not None else self._rows.kind_of(vectors[-1])
        weights, buffers = self._schemas
        shares = self._participants.shares(workers) if shares is None else list(map(float, shares))
        with self._channel.starting():
            origin = None if origin is None else in_layout(origin, weights)
            terms = []
            for worker, number, vector, share in zip(workers, numbers, vectors, shares, strict=True):
                if self._participants.sends(worker):
                    flat = in_layout(vector, weights)
                    terms.append(Term(number, worker._row, flat, origin, in_layout(worker.buffers, buffers), share))
                    if flat is not vector and not is_row(flat):  # a copy, and those of all must not exist at once
                        self._include(self._participants.admit(terms))
                        terms = []
            self._include(self._participants.admit(terms))

    def _begin_once(self) -> None:
        if not self._added:
            self._participants.begin()
            self._begin()

    def start(self, vectors: Sequence[Vector] | None = None, origin: Vector | None = None) -> Self:
        """Send what was added, or else ``vector − origin`` for one vector for each of ``world.workers``."""
        self._before_sending(self._channel.name)
        self._require_idle()
        if vectors is not None:
            workers = self._participants.all_local()
            self._check_count(vectors)
            self._add(workers, vectors, origin, None)
        with self._channel.starting():
            self._begin_once()
            for term in self._participants.release():
                self._include([term])
            self._send(self._participants.end())
        self._added = set()
        self._arrived = False
        self._mark_started()
        return self

    @override
    def _charge(self) -> None:
        if not self._participants.pay_for(self._channel, *self._schemas):
            super()._charge()

    def peek(self) -> Result:
        """Wait for the result and return it, but leave the exchange in flight and the buffers as they are."""
        self._require_in_flight()
        self._receive()
        return self._result()

    def wait(self) -> Result:
        """Finish the exchange, and return its result. The next exchange of this name may overwrite it."""
        result = self.peek()
        self._mix_buffers()
        self._mark_finished()
        return result

    @override
    def _receive(self) -> None:
        if not self._arrived:
            with self._channel.waiting():
                self._unpack()
            self._arrived = True

    def _relay_result(self, tensors: Sequence[Tensor]) -> None:
        if self._rows.layout.group_size > 1:
            relay_result(self._transport, self._rows.layout, tensors)

    def _kind_of_result(self, model_changes: bool) -> Kind:
        kind = self._participants.agree_on_kind(self._kind)
        if kind is None and model_changes:
            raise RuntimeError(
                f"The model changed while the exchange {self._channel.name!r} was in flight, and nothing says what its"
                " result is for the changed weights. Pass `origin=`, or send the workers' weights or declared state."
            )
        return kind or "unknown"

    @override
    def _free(self) -> None:
        self._known_schemas = None

    @override
    def _restore_in_flight(self, facts: dict[str, Any]) -> None:
        self._kind = None if facts["like"] == "unknown" else facts["like"]
        self._arrived = True

    @abstractmethod
    def _begin(self) -> None:
        """Forget the last exchange."""

    @abstractmethod
    def _include(self, terms: Sequence[Term]) -> None: ...

    @abstractmethod
    def _send(self, terms: int) -> None:
        """``terms`` counts those of all processes."""

    @abstractmethod
    def _unpack(self) -> None: ...

    @abstractmethod
    def _result(self) -> Result: ...

    @abstractmethod
    def _mix_buffers(self) -> None: ...
