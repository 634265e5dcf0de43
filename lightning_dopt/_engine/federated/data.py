"""The data of federated rounds: who trains, where, and on which batches."""

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, tee, zip_longest
from typing import Any

import numpy as np

from lightning_dopt._engine.data.fetching import Ticket
from lightning_dopt._engine.data.plans import Row, ShardPlan
from lightning_dopt._engine.data.shards import shards_without
from lightning_dopt._engine.data.sources import Context, IndexedSource, shard_plan
from lightning_dopt._engine.data.tensors import Tensors
from lightning_dopt._seeds import Stream, derive, numpy_generator


@dataclass
class Round:
    steps: dict[int, int]
    """The batches that each client of the cohort takes, in ascending order of clients."""
    places: dict[int, int]
    """The process of each."""
    starts: Mapping[int, int]
    """The batches that each client has taken before."""
    number: int
    clients_at_once: int = 1
    """The clients that a process trains side by side."""
    turn: int = 0
    """The cohorts that train before this one in the same round."""

    @property
    def key(self) -> tuple[int, ...]:
        """For its random streams."""
        return (self.number, self.turn) if self.turn else (self.number,)

    def client_groups(self, rank: int) -> list[dict[int, int]]:
        """The clients that train together in that process, with their batches. In each, the longest job is first."""
        size = self.clients_at_once
        own = [client for client in self.steps if self.places[client] == rank]
        runs = (own[start : start + size] for start in range(0, len(own), size))
        return [{client: self.steps[client] for client in sorted(run, key=lambda k: -self.steps[k])} for run in runs]


def spread(loads: Mapping[int, int], homes: Mapping[int, int], processes: int) -> dict[int, int]:
    """A process for each client: its home if it has one, else the least loaded, the longest job first."""
    places = {client: homes[client] for client in loads if client in homes}
    queue = [(sum(loads[c] for c, place in places.items() if place == rank), rank) for rank in range(processes)]
    heapq.heapify(queue)
    for client in sorted(loads.keys() - places.keys(), key=lambda client: (-loads[client], client)):
        load, places[client] = queue[0]
        heapq.heapreplace(queue, (load + loads[client], places[client]))
    return places


def _withheld(server_data: float | list[int] | None, size: int, seed: int) -> np.ndarray:
    if isinstance(server_data, float):
        order = numpy_generator(seed, Stream.PARTITION, 1).permutation(size)
        return np.sort(order[: max(1, round(server_data * size))])
    if max(server_data or [0]) >= max(size, 1):
        raise ValueError(f"`server_data` has index {max(server_data or [0])}, but the data set has {size} samples.")
    return np.array(server_data or [], dtype=np.int64)


class RoundSource(IndexedSource):
    """Each client's shard. To the training loop it is an epoch of one step."""

    plan: ShardPlan

    def __init__(self, loader: Any, context: Context, partition: Any, server_data: float | list[int] | None) -> None:
        def withheld(dataset: Any) -> np.ndarray:
            return _withheld(server_data, len(dataset), context.seed)

        def shards(dataset: Any) -> list[np.ndarray]:
            return shards_without(withheld(dataset), partition, dataset, context.layout.workers, context.seed)

        super().__init__(loader, context, shard_plan(loader, shards, context, reorder=partition == "replicate"))
        self.steps = 1
        self.server_steps = self.server_samples = 0
        self._server_plan = None
        if server_data is not None:
            if loader.drop_last and len(withheld(loader.dataset)) < loader.batch_size:
                raise ValueError(
                    "With `drop_last=True`, `server_data` is too small for one batch. Give it more samples."
                )
            self._server_plan = shard_plan(loader, lambda dataset: [withheld(dataset)], context)
            self.server_steps = self._server_plan.batches_of(0)
            self.server_samples = self._server_plan.samples_in([0], 0, self.server_steps)

    def _indices(self, plan: Round) -> Iterator[tuple[int, dict[int, list[int]]]]:
        """For each batch of each group: its number, and the samples of the clients that take it."""
        layout = self.context.layout
        groups = [
            {k: islice(self.plan.batches(k, plan.starts.get(k, 0)), steps) for k, steps in group.items()}
            for group in plan.client_groups(layout.rank)
        ]
        if self._server_plan is not None and layout.rank == 0 and not plan.turn:
            batches = self._server_plan.batches(0, plan.number * self.server_steps)
            groups.insert(0, {layout.workers: islice(batches, self.server_steps)})
        for jobs in groups:
            for index, row in enumerate(zip_longest(*jobs.values())):
                yield index, {k: batch for k, batch in zip(jobs, row, strict=True) if batch is not None}

    def batches_of(self, plan: Round) -> Iterator[Row]:
        """The server's batches if it trains here, and then a row for each step of each group of clients."""
        if tensors := Tensors.of(self.loader, self.context.transport.device):
            return (tensors.row(list(row.values())) for _, row in self._indices(plan))
        ahead, behind = tee(self._indices(plan))
        batches = self.fetcher.fetch(
            Ticket(derive(self.context.seed, Stream.FETCH, *plan.key, worker, index), batch)
            for index, row in ahead
            for worker, batch in row.items()
        )
        return (list(islice(batches, len(row))) for _, row in behind)
