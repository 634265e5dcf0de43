"""The state that rules and exchanges declare. It is saved with the workers, and follows the model's changes."""

import copy
from collections.abc import Callable, Collection, Iterable
from types import SimpleNamespace
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch

from lightning_dopt._engine.workers.binding import Binding
from lightning_dopt._engine.workers.state import PerWorker, ReplicaState, WorkerState
from lightning_dopt._engine.workers.stores import Kind, Store, ValueStore, move, stacked
from lightning_dopt._flat import Schema
from lightning_dopt.vector import Vector


class Owners(Protocol):
    """The workers and their model as they are now."""

    device: torch.device
    weights: Binding
    buffers: Binding
    workers: list[WorkerState]
    replicas: list[ReplicaState]


class Declared:
    """Vectors in ``stores`` and plain values in ``values``, under names that are distinct across both."""

    def __init__(self, owners: Owners) -> None:
        self._owners = owners
        self.stores: dict[str, Store] = {}
        self.values: dict[str, ValueStore] = {}
        self._kinds: WeakKeyDictionary[Vector, Kind] = WeakKeyDictionary()

    def _require_new(self, name: str) -> None:
        if name in self.stores or name in self.values:
            raise ValueError(f"The rule has a state named {name!r} already.")

    def add_vectors(
        self,
        name: str,
        kind: Kind,
        shared: bool,
        device: torch.device | None = None,
        *,
        names: Callable[[], Collection[str]] | None = None,
        per_member: bool = False,
    ) -> PerWorker[Vector]:
        """One vector if it is ``shared``, and otherwise one for each replica."""
        self._require_new(name)
        store = self.stores[name] = Store(kind, shared, PerWorker(), device or self._owners.device, names, per_member)
        store.rows.extend(self._new_rows(store))
        return store.rows

    def add_values(self, name: str, defaults: dict[str, Any], shared: bool) -> PerWorker[SimpleNamespace]:
        """As :meth:`add_vectors`, for plain values."""
        self._require_new(name)
        rows = [SimpleNamespace(**copy.deepcopy(defaults)) for _ in range(1 if shared else len(self._owners.replicas))]
        self.values[name] = ValueStore(defaults, shared, PerWorker(rows))
        return self.values[name].rows

    def schema_of(self, store: Store) -> Schema:
        return store.schema_within((self._owners.buffers if store.kind == "buffers" else self._owners.weights).schema)

    def _new_rows(self, store: Store) -> list[Vector]:
        replicas = [worker.replica for worker in self._owners.workers] if store.per_member else self._owners.replicas
        rows = stacked(self.schema_of(store), 1 if store.shared else len(replicas))
        self.note(rows, store.kind)
        if store.kind in ("weights", "buffers"):
            for row, replica in zip(rows, replicas, strict=False):
                row.copy_(replica.buffers if store.kind == "buffers" else replica.weights)
        return rows

    def note(self, vectors: Iterable[Vector], kind: Kind) -> None:
        self._kinds.update(dict.fromkeys(vectors, kind))

    def kind_of(self, vector: Vector) -> Kind | None:
        """What a worker's weights or a declared state are like. Of any other vector nothing is known."""
        kind = self._kinds.get(vector)
        return None if kind == "scratch" else kind

    def holds(self, vector: Vector) -> bool:
        """Whether it is a worker's weights or a declared state."""
        return vector in self._kinds

    def regroup(self) -> None:
        """Give the replicas, which have taken the place of a single one, their rows."""
        for store in self.stores.values():
            first, *others = self._new_rows(store)
            for row in () if store.kind in ("weights", "buffers") else (first, *others):
                row.copy_(store.rows[0])
            move(store.rows[0], first)
            store.rows.extend(others)
        for values in self.values.values():
            if not values.shared:
                values.rows.extend(copy.deepcopy(values.rows[0]) for _ in self._owners.replicas[1:])
