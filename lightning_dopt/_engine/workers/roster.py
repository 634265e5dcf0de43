"""Where a run's workers are kept between their steps."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

from torch import Tensor
from torch.optim import Optimizer

from lightning_dopt._engine.comm.exact_mean import mean_over_groups
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.module.optimizers import copy_state
from lightning_dopt._engine.module.overlay import Key, Values
from lightning_dopt._engine.module.worker_module import WorkerModule
from lightning_dopt._engine.workers.records import Record, Records
from lightning_dopt._engine.workers.rows import Rows
from lightning_dopt._engine.workers.state import ReplicaState, Worker
from lightning_dopt._stacks import in_layout
from lightning_dopt.vector import Vector


class Roster(Protocol):
    workers: list[Worker]
    """Those whose weights this process holds between steps."""

    def activating(self, worker: Worker) -> AbstractContextManager[None]:
        """The module is ``worker``'s in here."""

    def mean(self, vectors: list[Vector], origins: list[Vector]) -> Vector:
        """Of ``vector − origin`` over all processes' ``workers``, to the same bits on any layout."""

    def consensus(self, weights: Vector | None) -> tuple[Vector, Vector]:
        """The weights and buffers that users see. ``weights`` are the rule's choice, in storage of their own."""

    def contributors(self) -> dict[int, float]:
        """The workers of all processes that took the latest step, with their weights in a mean."""

    def own_values(self, key: Key) -> dict[int, Tensor]:
        """On the host: the tensors that this process's workers have under an attribute."""

    def forget(self, key: Key) -> None:
        """Take an attribute from all workers."""

    def records(self, codec: Records, weights: bool, gradients: bool) -> Iterator[tuple[int, Record]]:
        """This process's workers, for a checkpoint."""

    def models(self) -> Iterator[tuple[int, dict[str, Tensor], Values]]:
        """This process's share of all workers, each with the entries and the attributes that are its own."""

    def header(self) -> Record:
        """What a checkpoint holds of all workers together."""

    def restore(self, codec: Records, saved: Record, start: Vector | None) -> list[str]:
        """A worker with no record begins at ``start``, or else at the consensus. Returns what was dropped."""

    def defaults(self) -> dict[str, Tensor]:
        """The entries of a worker that has none of its own, where they are not the consensus's."""


class Residents:
    """Workers that stay in their rows."""

    def __init__(
        self, rows: Rows, module: WorkerModule, transport: Transport, fresh_states: Mapping[Optimizer, dict]
    ) -> None:
        self._rows = rows
        self._module = module
        self._transport = transport
        self._fresh_states = fresh_states
        self.workers = rows.workers

    @contextmanager
    def activating(self, worker: Worker) -> Iterator[None]:
        before = self._module.active
        self._module.activate(self._rows.replicas[worker._row].members[0])
        try:
            yield
        finally:
            self._module.activate(before)

    def mean(self, vectors: list[Vector], origins: list[Vector]) -> Vector:
        flat = [in_layout(vector, self._rows.weights) for vector in vectors]
        return mean_over_groups(self._transport, self._rows.layout, flat, origins, self._rows.shares)

    def consensus(self, weights: Vector | None) -> tuple[Vector, Vector]:
        rows = self._rows
        if weights is None and rows.layout.groups == 1:
            weights = rows.storage.to_show(rows.replicas[0].weights)
        elif weights is None:
            weights = self.mean([replica.weights for replica in rows.replicas], [])
        buffers = [replica.buffers for replica in rows.replicas]
        return weights, mean_over_groups(self._transport, rows.layout.unsharded, buffers, shares=rows.shares)

    def contributors(self) -> dict[int, float]:
        layout = self._rows.layout
        shares = self._rows.shares
        return {k: 1 if shares is None else shares[k // layout.group_size] for k in range(layout.workers)}

    def own_values(self, key: Key) -> dict[int, Tensor]:
        values = {member.index: member.attributes.get(key) for member in self._rows.members}
        return {index: value.detach().cpu() for index, value in values.items() if isinstance(value, Tensor)}

    def forget(self, key: Key) -> None:
        for member in self._rows.members:
            member.attributes.pop(key, None)

    def records(self, codec: Records, weights: bool, gradients: bool) -> Iterator[tuple[int, Record]]:
        for member in self._rows.members:
            record = codec.of_worker(member, gradients)
            if member.replica.leads and member is member.replica.members[0]:
                record["replica"] = codec.of_replica(member.replica, weights)
            yield member.index, record

    def models(self) -> Iterator[tuple[int, dict[str, Tensor], Values]]:
        for member in self._rows.members:
            frozen = self._module.frozen.originals | member.replica.written
            yield member.index, frozen | member.replica.weights.named | member.buffers.named, member.attributes

    def header(self) -> Record:
        return {}

    def restore(self, codec: Records, saved: Record, start: Vector | None) -> list[str]:
        rows = self._rows
        records = saved["worker_states"]
        for member in rows.members:
            if member.index in records:
                codec.into_worker(member, records[member.index])
        for replica in rows.replicas:
            if (first := replica.index * rows.layout.group_size) in records:
                codec.into_replica(replica, records[first]["replica"])
            elif rows.layout.groups > 1:  # else Lightning has loaded the one optimizer state that there is
                self._start_afresh(replica, start)
        return []

    def _start_afresh(self, replica: ReplicaState, start: Vector | None) -> None:
        replica.states = {each: copy_state(self._fresh_states.get(each, {})) for each in replica.states}
        if start is not None:
            for vector in (replica.weights, *self._rows.like_weights_of(replica)):
                vector.load(start.named)

    def defaults(self) -> dict[str, Tensor]:
        return {}
