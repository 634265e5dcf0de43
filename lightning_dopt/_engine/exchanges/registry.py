"""A run's named exchanges. One in flight survives a checkpoint and a change of the model in the same way."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from lightning_dopt._engine.exchanges.handle import Handle
from lightning_dopt._engine.workers.budget import Budget
from lightning_dopt._engine.workers.rows import Rows

H = TypeVar("H", bound=Handle)


class Exchanges:
    """It is the only user of a handle's private calls, which are hidden from rules."""

    def __init__(self, rows: Rows, budget: Budget) -> None:
        self._rows = rows
        self._budget = budget
        self._named: dict[str, Handle] = {}

    def add(self, handle: H) -> H:
        name = handle._channel.name
        if name in self._named:
            raise ValueError(f"The rule has an exchange named {name!r} already.")
        if handle._channel.device == self._rows.device:
            each, shared = handle._models()
            self._budget.claim(each * self._rows.weights.nbytes, shared * self._rows.weights.nbytes)
        self._named[name] = handle
        return handle

    def _in_flight(self) -> dict[str, Handle]:
        return {name: handle for name, handle in self._named.items() if handle.in_flight}

    def receive(self) -> None:
        """Leave nothing on the network."""
        for handle in self._in_flight().values():
            handle._receive()

    @property
    def have_started(self) -> bool:
        return any(handle._has_started for handle in self._named.values())

    def shortest_period(self) -> int:
        return min((handle._period for handle in self._named.values()), default=0)

    def describe(self) -> list[str]:
        prefix = "{}: " if len(self._named) > 1 else ""
        return [prefix.format(name) + line for name, handle in self._named.items() for line in handle._describe()]

    @contextmanager
    def saving(self, model_changes: bool = False) -> Iterator[dict[str, Any]]:
        """In here, what is in flight is among the declared state. It gives the rest, as plain values."""
        self.receive()
        try:
            yield {name: handle._save_in_flight(model_changes) for name, handle in self._in_flight().items()}
        finally:
            for handle in self._named.values():
                handle._drop_stores()

    @contextmanager
    def restoring(self, in_flight: dict[str, Any]) -> Iterator[list[str]]:
        """Around the loading of declared state. ``in_flight`` is what :meth:`saving` gave. It gives those dropped."""
        lasting = {name: handle for name, handle in self._named.items() if handle._may_stay_in_flight}
        known = {lasting[name]: facts for name, facts in in_flight.items() if name in lasting}
        for handle, facts in known.items():
            handle._declare_stores(facts)
        yield [name for name in in_flight if name not in lasting]
        for handle, facts in known.items():
            handle._restore_in_flight(facts)
            handle._drop_stores()
            handle.in_flight = True
            handle._from_checkpoint = True

    @contextmanager
    def following_a_change(self) -> Iterator[None]:
        """Around an edit to the model, a change of its structure or a change of the groups."""
        rows = self._rows
        before = rows.weights, rows.buffers, rows.layout
        with self.saving(model_changes=True) as in_flight:
            yield
            if before != (rows.weights, rows.buffers, rows.layout):
                for handle in self._named.values():
                    handle._free()
            for name, facts in in_flight.items():
                self._named[name]._restore_in_flight(facts)

    def close(self) -> None:
        for handle in self._named.values():
            handle._close()
        self._named = {}
