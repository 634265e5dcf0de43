"""One training loader, turned into a batch for every local worker at every step."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)
from typing_extensions import override

from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.data import plans
from lightning_dopt._engine.data.fetching import Fetcher, Ticket
from lightning_dopt._engine.data.plans import Batching, Draws, Plan, Row, length_of
from lightning_dopt._engine.data.shards import shards_of
from lightning_dopt._engine.layout import Layout
from lightning_dopt._seeds import Stream, derive, numpy_generator


@dataclass(frozen=True)
class Context:
    layout: Layout
    transport: Transport
    seed: int
    epoch: int
    sampler_seed: int
    """The seed and ``shuffle`` of the sampler that Lightning would inject under DDP."""
    shuffle: bool
    already_split: bool


class Source(ABC):
    steps: int | None
    plan: Plan | None = None
    local = False
    """Whether each process has data of its own."""
    may_end_early = False

    def __init__(self, loader: Any, context: Context) -> None:
        self.loader, self.context = loader, context

    @abstractmethod
    def rows(self, epoch: int, start: int, stop: int | None, done: int) -> Iterator[Row]:
        """The batches of steps ``start`` to ``stop`` of ``epoch``, ``done`` steps into the fit."""

    @abstractmethod
    def probe(self, batches: int, seed: int) -> Iterator[Any]:
        """This process's share of some training batches, at no cost to the order of training."""

    def close(self) -> None:  # noqa: B027 - most sources hold nothing
        pass

    def _agree_on_steps(self, steps: int | None) -> int | None:
        everyones = self.context.transport.from_all(steps)
        if None in everyones:
            return None
        if len(set(everyones)) > 1 and self.context.layout.rank == 0:
            warnings.warn(
                f"The processes have data for {everyones} steps. Each epoch ends for all after {min(everyones)}.",
                stacklevel=2,
            )
        return min(everyones)


class IndexedSource(Source):
    """A loader over a map-style data set. One pool of loader processes serves all local workers."""

    plan: Plan

    def __init__(self, loader: DataLoader[Any], context: Context, plan: Plan, local: bool = False) -> None:
        super().__init__(loader, context)
        self.plan, self.local, self._samples = plan, local, length_of(loader.dataset)
        self.steps = self._agree_on_steps(plan.steps) if local else plan.steps
        self.may_end_early = self.steps is None
        self.fetcher = Fetcher(loader, (self.steps or 0) * len(context.layout.local))

    @override
    def rows(self, epoch: int, start: int, stop: int | None, done: int) -> Iterator[Row]:
        self.warn_if_resized()
        workers = self.context.layout.local
        indices = islice(self.plan.rows(epoch, start, done), None if stop is None else max(0, stop - start))
        tickets = (
            Ticket(derive(self.context.seed, Stream.FETCH, step, worker), batch)
            for step, row in enumerate(indices, done)
            for worker, batch in zip(workers, row, strict=True)
        )
        return plans.dealt(self.fetcher.fetch(tickets), len(workers), range(len(workers)), 0)

    def warn_if_resized(self) -> None:
        before, self._samples = self._samples, length_of(self.loader.dataset)
        if before != self._samples:
            self.context.transport.warn(
                f"The training set has changed from {before} to {self._samples} samples, but the length of an epoch"
                " and any shards stay as they were. Pass `Trainer(reload_dataloaders_every_n_epochs=1)`."
            )

    def population(self) -> Any:
        """The indices that training draws from."""
        if isinstance(self.plan, plans.ShardPlan):
            return np.unique(np.concatenate(self.plan.shards))
        if isinstance(self.loader.sampler, WeightedRandomSampler):
            return np.flatnonzero(self.loader.sampler.weights.numpy())
        if self.plan.draws is not None and self.plan.steps is not None:
            drawn = self.plan.draws.epoch(self.context.epoch)[0]
            indices = list(dict.fromkeys(i for item in drawn for i in (item if isinstance(item, list) else [item])))
            return sorted(indices) if all(isinstance(i, int | np.integer) for i in indices) else indices
        return range(len(self.loader.dataset))  # type: ignore[arg-type]

    def batch_size(self) -> int:
        if self.loader.batch_sampler is None:
            return 1
        return getattr(self.loader.batch_sampler, "batch_size", None) or len(next(self.plan.rows(0, 0, 0))[0])

    @override
    def probe(self, batches: int, seed: int) -> Iterator[Any]:
        layout, indices = self.context.layout, self.population()
        width = min(self.batch_size(), len(indices))
        order = numpy_generator(seed).permutation(len(indices))[: len(indices) // width * width].reshape(-1, width)
        chosen = list(enumerate(order[:batches].tolist()))[layout.rank :: layout.processes]
        tickets = [Ticket(derive(seed, n), [plain_index(indices[i]) for i in places]) for n, places in chosen]
        return Fetcher(self.loader, len(tickets), in_process=True).fetch(tickets)

    @override
    def close(self) -> None:
        self.fetcher.close()


def plain_index(index: Any) -> Any:
    return index.item() if isinstance(index, np.generic) else index


class StreamSource(Source):
    """Any other iterable. It is this process's own, and is dealt among its workers."""

    local = may_end_early = True

    def __init__(self, loader: Any, context: Context) -> None:
        super().__init__(loader, context)
        batches, workers = length_of(loader), context.layout.local
        self.steps = self._agree_on_steps(None if batches is None else batches // len(workers))
        if self.steps == 0:
            raise ValueError(
                f"A process has fewer batches than workers, so worker {workers[min(batches or 0, len(workers) - 1)]} or"
                " another gets none. Use fewer workers or more data."
            )

    def _batches(self, *keys: int) -> Iterator[Any]:
        return plans.seeded(self.loader, derive(self.context.seed, Stream.FETCH, self.context.layout.rank, *keys))

    @override
    def rows(self, epoch: int, start: int, stop: int | None, done: int) -> Iterator[Row]:
        workers = len(self.context.layout.local)
        return islice(plans.dealt(self._batches(epoch), workers, range(workers), 0), start, stop)

    def again(self, epoch: int) -> Iterator[Row]:
        """Further passes, for when the epoch outlasts the stream."""
        workers = len(self.context.layout.local)
        for number in count(1):
            rows = plans.dealt(self._batches(epoch, number), workers, range(workers), 0)
            if (first := next(rows, None)) is None:
                raise RuntimeError("A training loader ran out before the epoch's end, and can't be iterated again.")
            yield first
            yield from rows

    @override
    def probe(self, batches: int, seed: int) -> Iterator[Any]:
        if isinstance(self.loader, Iterator):
            raise TypeError("Training batches are needed a second time, so pass a loader, not a one-shot iterator.")
        layout = self.context.layout
        return islice(self._batches(0), len(range(layout.rank, batches, layout.processes)))


def is_indexed(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def _sampling(loader: DataLoader[Any]) -> tuple[Any, Batching | None]:
    """The loader's sampler and batching, or its custom batch sampler."""
    batches: Any = loader.batch_sampler
    if batches is None:
        return loader.sampler, Batching(1, False)
    if type(batches) is BatchSampler:
        return batches.sampler, Batching(batches.batch_size, batches.drop_last)
    return batches, None


def _is_plain(sampler: Any) -> bool:
    return isinstance(sampler, RandomSampler | SequentialSampler)


def shard_plan(loader: Any, shards: Any, context: Context, reorder: bool = False) -> plans.ShardPlan:
    """A plan for fixed shards. ``shards`` makes them, given the data set."""
    if not is_indexed(loader):
        raise ValueError(
            "An IterableDataset or other stream has no indices, so `partition` can't cut it into shards. Use a"
            " DataLoader over a map-style data set, or `partition=None` where the strategy allows it."
        )
    sampler, batching = _sampling(loader)
    if batching is None or not _is_plain(sampler):
        raise ValueError(
            f"`partition` and the loader's {type(sampler).__name__} would both choose the samples. Use a DataLoader"
            " with no sampler, or `partition=None` where the strategy allows it."
        )
    shuffle = isinstance(sampler, RandomSampler)
    return plans.ShardPlan(shards(loader.dataset), context.layout.local, batching, context.seed, shuffle, reorder)


def source_of(loader: Any, partition: Any, context: Context) -> Source:
    layout, seed = context.layout, context.seed
    if partition is None and not is_indexed(loader):
        return StreamSource(loader, context)
    if is_indexed(loader):
        sampler, batching = _sampling(loader)
        batches = loader.batch_sampler or BatchSampler(sampler, 1, False)
        by_rank = any(isinstance(each, DistributedSampler) for each in (sampler, getattr(sampler, "sampler", None)))
        sized = length_of(sampler) is not None
        if partition is None and (by_rank or context.already_split):
            draws = Draws(batches, derive(seed, layout.rank), context.epoch)
            plan = plans.DealtPlan(draws, len(layout.local), range(len(layout.local)))
            return IndexedSource(loader, context, plan, local=True)
        if partition is None and (batching is None or not sized):
            return IndexedSource(
                loader, context, plans.DealtPlan(Draws(batches, seed, context.epoch), layout.workers, layout.local)
            )
        if partition is None and batching is not None:
            custom = None if _is_plain(sampler) else Draws(sampler, seed, context.epoch)
            items = sampler if custom else loader.dataset
            return IndexedSource(
                loader, context, plans.RankPlan(items, layout, batching, context.sampler_seed, context.shuffle, custom)
            )
        if partition == "replicate" and sized and not by_rank and not (batching and _is_plain(sampler)):
            draws = Draws(batches, seed, context.epoch, copies=layout.workers)
            return IndexedSource(loader, context, plans.RedrawnPlan(draws, layout.local))
    fixed = shard_plan(
        loader, lambda dataset: shards_of(partition, dataset, layout.workers, seed), context, partition == "replicate"
    )
    return IndexedSource(loader, context, fixed)
