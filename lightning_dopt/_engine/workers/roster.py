"""Where a run's workers are kept: all in memory, or as the clients of a federation."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

from torch import Tensor
from torch.optim import Optimizer

from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.exchanges.exact_mean import mean_over_groups
from lightning_dopt._engine.workers.optimizers import copy_state
from lightning_dopt._engine.workers.overlay import Key, Values
from lightning_dopt._engine.workers.population import Population
from lightning_dopt._engine.workers.records import Record, Records
from lightning_dopt._engine.workers.state import ReplicaState, Worker
from lightning_dopt.vector import Vector


class Roster(Protocol):
    def workers(self) -> list[Worker]:
        """Those whose weights this process holds between steps."""

    def activating(self, worker: Worker) -> AbstractContextManager[None]:
        """The module is ``worker``'s in here."""

    def consensus(self, weights: Vector | None) -> tuple[Vector, Vector]:
        """The weights and buffers that users see. ``weights`` are the rule's choice, in storage of their own."""

    def diverged(self) -> list[int]:
        """The workers that are not in memory, and are known to have ended with weights that are not finite."""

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
    """Workers that stay in memory."""

    def __init__(self, population: Population, transport: Transport, fresh_states: Mapping[Optimizer, dict]) -> None:
        self._population, self._transport, self._fresh_states = population, transport, fresh_states

    def workers(self) -> list[Worker]:
        return [replica.as_worker() for replica in self._population.replicas]

    @contextmanager
    def activating(self, worker: Worker) -> Iterator[None]:
        population, before = self._population, self._population.active
        population.switch(population.replicas[worker._row].members[0])
        try:
            yield
        finally:
            population.switch(before)

    def consensus(self, weights: Vector | None) -> tuple[Vector, Vector]:
        population, transport, replicas = self._population, self._transport, self._population.replicas
        if weights is None and population.layout.groups == 1:
            weights = replicas[0].weights if population.loose else replicas[0].weights.clone()
        elif weights is None:
            weights = mean_over_groups(population, transport, [replica.weights for replica in replicas])
        return weights, mean_over_groups(population, transport, [replica.buffers for replica in replicas])

    def diverged(self) -> list[int]:
        return []

    def contributors(self) -> dict[int, float]:
        return dict.fromkeys(range(self._population.layout.workers), 1)

    def own_values(self, key: Key) -> dict[int, Tensor]:
        values = {worker.index: worker.attributes.get(key) for worker in self._population.workers}
        return {index: value.detach().cpu() for index, value in values.items() if isinstance(value, Tensor)}

    def forget(self, key: Key) -> None:
        for worker in self._population.workers:
            worker.attributes.pop(key, None)

    def records(self, codec: Records, weights: bool, gradients: bool) -> Iterator[tuple[int, Record]]:
        for worker in self._population.workers:
            record, replica = codec.of_worker(worker, gradients), worker.replica
            if replica.leads and worker is replica.members[0]:
                record["replica"] = codec.of_replica(replica, weights)
            yield worker.index, record

    def models(self) -> Iterator[tuple[int, dict[str, Tensor], Values]]:
        for worker in self._population.workers:
            replica, frozen = worker.replica, self._population.frozen.originals
            yield (
                worker.index,
                frozen | replica.written | replica.weights.named | worker.buffers.named,
                worker.attributes,
            )

    def header(self) -> Record:
        return {}

    def restore(self, codec: Records, saved: Record, start: Vector | None) -> list[str]:
        population, records = self._population, saved["worker_states"]
        for worker in (each for each in population.workers if each.index in records):
            codec.into_worker(worker, records[worker.index])
        for replica in population.replicas:
            if (first := replica.index * population.layout.group_size) in records:
                codec.into_replica(replica, records[first]["replica"])
            elif population.layout.groups > 1:  # else Lightning has loaded the one optimizer state that there is
                self._start_afresh(replica, start)
        return []

    def _start_afresh(self, replica: ReplicaState, start: Vector | None) -> None:
        replica.states = {each: copy_state(self._fresh_states.get(each, {})) for each in replica.states}
        stores = self._population.declared.stores.values()
        following = [store.rows[replica.row] for store in stores if store.kind == "weights" and not store.shared]
        if start is not None:
            for vector in (replica.weights, *following):
                vector.load(start.named)

    def defaults(self) -> dict[str, Tensor]:
        return {}
