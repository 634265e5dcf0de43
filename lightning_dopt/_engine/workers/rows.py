"""A process's vectors: its workers' weights and buffers, and the state that rules and exchanges declare."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lightning_dopt._engine.comm.layout import Layout
from lightning_dopt._engine.workers.state import PerWorker, ReplicaState, Worker, WorkerState
from lightning_dopt._engine.workers.storage import Storage, filled_rows
from lightning_dopt._engine.workers.stores import Kind, Store, ValueStore
from lightning_dopt._flat import Schema
from lightning_dopt._stacks import move, stacked
from lightning_dopt.vector import Vector


class Rows:
    """It knows the model's entries, and nothing of the module. All workers begin with ``values``.

    Attributes:
        members: This process's workers.
        replicas: Its sets of weights, one for each group that has a member here.
        workers: The replicas as a rule sees them. It stays the same list when the groups change.
        stores: Declared vectors. They are saved with the workers, and follow the model's changes.
        values: Declared plain values. No name is both here and in ``stores``.
        weighing: Each group's share of a mean, if the rule has set them.
    """

    def __init__(
        self, layout: Layout, storage: Storage, weights: Schema, buffers: Schema, values: Mapping[str, Tensor]
    ) -> None:
        self.layout = layout
        self.storage = storage
        self.weights = weights
        self.buffers = buffers
        self.device = weights.device
        self.stores: dict[str, Store] = {}
        self.values: dict[str, ValueStore] = {}
        self.weighing: Sequence[float] | None = None
        self._kinds: WeakKeyDictionary[Vector, Kind] = WeakKeyDictionary()
        self.replicas = self._new_replicas(values)
        rows = filled_rows(buffers, [values] * len(layout.local))
        self.members = [WorkerState(k, self._replica_of(k), row) for k, row in zip(layout.local, rows, strict=True)]
        self.workers: list[Worker] = []
        self._join_groups()

    @property
    def shares(self) -> Sequence[float] | None:
        """None if they are equal, as in a warm-up."""
        return self.weighing if self.layout.groups > 1 else None

    def _new_replicas(self, values: Mapping[str, Tensor]) -> list[ReplicaState]:
        layout = self.layout
        rows = self.storage.new_rows(self.weights, [values] * len(layout.local_groups))
        self._kinds.update(dict.fromkeys(rows, "weights"))
        return [
            ReplicaState(group, row, rows[row], leads=layout.leader_of(group) == layout.rank)
            for row, group in enumerate(layout.local_groups)
        ]

    def _replica_of(self, worker: int) -> ReplicaState:
        return self.replicas[worker // self.layout.group_size - self.replicas[0].index]

    def _join_groups(self) -> None:
        for member in self.members:
            member.replica = self._replica_of(member.index)
            member.replica.members.append(member)
        for replica in self.replicas:
            replica.buffers = replica.members[0].buffers
            leads = replica.leads and not self.layout.shard
            replica.worker = Worker(replica.index, replica.weights, replica.buffers, leads, replica.row)
        self.workers[:] = [replica.worker for replica in self.replicas]

    # Declared state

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
        store = self.stores[name] = Store(kind, shared, PerWorker(), device or self.device, names, per_member)
        store.rows.extend(self._new_rows(store))
        return store.rows

    def add_values(self, name: str, defaults: dict[str, Any], shared: bool) -> PerWorker[SimpleNamespace]:
        """As :meth:`add_vectors`, for plain values."""
        self._require_new(name)
        rows = [SimpleNamespace(**copy.deepcopy(defaults)) for _ in range(1 if shared else len(self.replicas))]
        self.values[name] = ValueStore(defaults, shared, PerWorker(rows))
        return self.values[name].rows

    def _schema_of(self, store: Store) -> Schema:
        return store.schema_within(self.buffers if store.kind == "buffers" else self.weights)

    def _new_rows(self, store: Store) -> list[Vector]:
        replicas = [member.replica for member in self.members] if store.per_member else self.replicas
        rows = stacked(self._schema_of(store), 1 if store.shared else len(replicas))
        self._kinds.update(dict.fromkeys(rows, store.kind))
        if store.follows_model:
            for row, replica in zip(rows, replicas, strict=False):
                row.copy_(replica.buffers if store.kind == "buffers" else replica.weights)
        return rows

    def require_weights(self, vector: Vector, user: str) -> None:
        """Refuse an entry that is no weight, since ``user`` would drop it."""
        if others := sorted(vector.named.keys() - self.weights.names):
            raise ValueError(
                f"{user} was given the entry {others[0]!r}, and carries only those of the trainable weights. Send"
                " other tensors with `world.sum`."
            )

    def kind_of(self, vector: Vector) -> Kind | None:
        """What a worker's weights or a declared state are like. Of any other vector nothing is known."""
        kind = self._kinds.get(vector)
        return None if kind == "scratch" else kind

    def holds(self, vector: Vector) -> bool:
        """Whether it is a worker's weights or a declared state."""
        return vector in self._kinds

    def like_weights_of(self, replica: ReplicaState) -> list[Vector]:
        """The replica's own declared state that starts as its weights."""
        stores = self.stores.values()
        return [store.rows[replica.row] for store in stores if store.kind == "weights" and not store.shared]

    # Changes to the model and the groups

    def _all_stores(self) -> list[Store]:
        weights = Store("weights", False, PerWorker(replica.weights for replica in self.replicas), self.device)
        buffers = Store("buffers", False, PerWorker(member.buffers for member in self.members), self.device)
        return [weights, buffers, *self.stores.values()]

    def edit(self, values: Mapping[str, Tensor]) -> None:
        """Set entries of the model for every worker."""
        for store in self._all_stores():
            for row in store.rows:
                if store.follows_model:
                    row.load(values)
                elif store.kind == "change":
                    row.only(values.keys() & row.named.keys()).zero_()

    def migrate(self, weights: Schema, buffers: Schema, values_of: Callable[[Vector, Kind], dict[str, Tensor]]) -> None:
        """Give every vector the entries of a changed model, with ``values_of`` it."""
        self.weights = weights
        self.buffers = buffers
        stores = self._all_stores()
        for store in stores:
            new_rows = self.storage.new_rows if store is stores[0] else filled_rows
            homes = new_rows(self._schema_of(store), [values_of(row, store.kind) for row in store.rows])
            for row, home in zip(store.rows, homes, strict=True):
                move(row, home)

    def regroup(self, group_size: int) -> None:
        """Split the one group into smaller ones, which go on from its weights and declared state.

        State like the weights or the buffers starts again from them, as it would in a run that began here.
        """
        [old] = self.replicas
        self.layout = replace(self.layout, group_size=group_size)
        self.replicas = self._new_replicas(old.weights.named)
        self._join_groups()
        for store in self.stores.values():
            first, *others = self._new_rows(store)
            if not store.follows_model:
                for row in (first, *others):
                    row.copy_(store.rows[0])
            move(store.rows[0], first)
            store.rows.extend(others)
        for values in self.values.values():
            if not values.shared:
                values.rows.extend(copy.deepcopy(values.rows[0]) for _ in self.replicas[1:])

    def close(self) -> None:
        """Let go of all tensors now. Replicas and their members refer to each other, and would keep them."""
        for replica in self.replicas:
            replica.release()
        self.replicas = []
        self.members = []
        self.workers.clear()
        self.stores = {}
        self.values = {}
