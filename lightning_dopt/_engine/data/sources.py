"""One training loader, turned into a batch for every local worker at every step."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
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

from lightning_dopt._engine.comm.layout import Layout
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.data import plans
from lightning_dopt._engine.data.fetching import Fetcher, Ticket
from lightning_dopt._engine.data.plans import Batching, Plan, Rest, Row, length_of
from lightning_dopt._engine.data.tensors import Tensors
from lightning_dopt._engine.position import Position
from lightning_dopt._seeds import Stream, derive, numpy_generator, seed_globals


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


@dataclass(frozen=True)
class Resumption:
    """Where a run goes on, and the layout that it had."""

    epoch: int
    step: int
    """Those of that epoch that are done, or 0 if it has no more."""
    workers: int
    processes: int
    allows_repeats: bool
    may_be_restored: bool
    """Whether the user's own code may have put the data back to its place."""

    def accept_repeat(self, cause: str) -> None:
        if not self.allows_repeats:
            raise RuntimeError(
                f"{cause} Resume with the layout and the loader of the saved run. Or pass `allow_repeats=True` to the"
                " strategy, to accept that some samples are seen twice and others not at all."
            )


class Source(ABC):
    steps: int | None
    plan: Plan | None = None
    local = False
    """Whether each process has data of its own."""
    may_end_early = False

    def __init__(self, loader: Any, context: Context) -> None:
        self.loader = loader
        self.context = context

    @abstractmethod
    def rows(self, epoch: int, start: int, stop: int | None, done: int) -> Iterator[Row]:
        """The batches of steps ``start`` to ``stop`` of ``epoch``, ``done`` steps into the fit."""

    @abstractmethod
    def probe(self, batches: int, seed: int) -> Iterator[Any]:
        """This process's share of some training batches, at no cost to the order of training."""

    def follow_loader(self) -> int | None:
        """Before an epoch: take over what hooks have changed in the loader. Returns its steps, if they changed."""
        return None

    @abstractmethod
    def steps_in(self, epoch: int) -> int | None:
        """They differ from ``steps`` in an epoch that was begun on another layout."""

    @abstractmethod
    def place(self, position: Position, restarts: bool) -> dict[str, Any]:
        """This process's, in tensors and plain values."""

    @abstractmethod
    def go_to(self, places: list[Any], at: Resumption) -> None:
        """For all processes at once. ``places`` has each saved process's if the source was ``local``, or else one."""

    def close(self) -> None:  # noqa: B027 - most sources hold nothing
        pass

    def _agree_on_steps(self, steps: int | None) -> int | None:
        everyones = self.context.transport.from_all(steps)
        return None if None in everyones else max(everyones)


class IndexedSource(Source):
    """A loader over a map-style data set. One pool of loader processes serves all local workers."""

    plan: Plan

    def __init__(self, loader: DataLoader[Any], context: Context, plan: Plan, local: bool = False) -> None:
        super().__init__(loader, context)
        self.plan = plan
        self.local = local
        self._samples = length_of(loader.dataset)
        self._sampler, self._batching = sampling_of(loader)
        self._steps_now: int | None = None
        self.steps = self._agree_on_steps(plan.steps) if local else plan.steps
        self.may_end_early = self.steps is None
        if plan.draws is not None and not local:
            plan.draws.agree(context.transport)
        self.fetcher = Fetcher(loader, (self.steps or 0) * len(context.layout.local))

    @override
    def rows(self, epoch: int, start: int, stop: int | None, done: int) -> Iterator[Row]:
        workers = self.context.layout.local
        if self.local and self.plan.steps is not None and self.plan.steps < (self.steps or 0) and stop is not None:
            stop = self.plan.steps if self.plan.steps < stop <= (self.steps or 0) else stop  # others have more
        indices = islice(self.plan.rows(epoch, start, done), None if stop is None else max(0, stop - start))
        if tensors := Tensors.of(self.loader, self.context.transport.device):
            return (self._row_from(tensors, row, step) for step, row in enumerate(indices, done))
        tickets = (
            Ticket(derive(self.context.seed, Stream.FETCH, step, worker), batch)
            for step, row in enumerate(indices, done)
            for worker, batch in zip(workers, row, strict=True)
        )
        return plans.dealt(self.fetcher.fetch(tickets), len(workers), range(len(workers)), 0)

    def _row_from(self, tensors: Tensors, row: Row, step: int) -> Row:
        # As after a loader's fetch, so that what callbacks draw next is the same after a resume.
        seed_globals(derive(self.context.seed, Stream.FETCH, step, self.context.layout.local[-1]))
        return tensors.row(row)

    @override
    def steps_in(self, epoch: int) -> int | None:
        rest = self.plan.rest
        return self.plan.steps_for_rest() if rest is not None and rest.epoch == epoch else self.steps

    @override
    def place(self, position: Position, restarts: bool) -> dict[str, Any]:
        rest = self.plan.rest
        is_current = rest is not None and rest.epoch == position.epoch
        return {
            "plan": type(self.plan).__name__,
            "stride": self.plan.stride,
            "rest": vars(rest) if is_current else None,
        }

    @override
    def go_to(self, places: list[Any], at: Resumption) -> None:
        plan = self.plan
        layout = self.context.layout
        place = places[0]
        if not at.step or plan.stride is None:
            return
        if self.local:
            self._require_same_split(at)
            return
        if place.get("plan") == "DealtPlan" != type(plan).__name__:
            at.accept_repeat(
                "The saved run was in mid-epoch, and its loader's batches were put together in another way."
            )
        if place.get("plan", type(plan).__name__) != type(plan).__name__:
            return
        stride = place.get("stride") or plan.stride // layout.workers * at.workers
        rest = Rest(**place["rest"]) if place.get("rest") else Rest(at.epoch, 0, 0)
        if stride != plan.stride:
            rest = Rest(at.epoch, at.step, rest.taken + (at.step - rest.step) * stride)
        plan.rest = rest if rest.step else None

    def _require_same_split(self, at: Resumption) -> None:
        """Ranks of a ``DistributedSampler`` that are equally far have used the start of its order, however many."""
        layout = self.context.layout
        if at.processes == layout.processes and at.workers == layout.workers:
            return
        samplers = self._sampler, getattr(self._sampler, "sampler", None)
        is_by_sampler = any(isinstance(each, DistributedSampler) for each in samplers)
        is_even = not (at.workers % at.processes or layout.workers % layout.processes)
        if not (is_by_sampler and (is_even or at.workers != layout.workers)):
            at.accept_repeat(
                f"The training data is split among the processes, and the saved run was in mid-epoch with {at.workers}"
                f" workers on {at.processes} processes, where this has {layout.workers} on {layout.processes}."
            )

    @override
    def follow_loader(self) -> int | None:
        name = "`Trainer(reload_dataloaders_every_n_epochs=1)`"
        sampler, batching = sampling_of(self.loader)
        if sampler is not self._sampler:
            raise RuntimeError(f"The training loader's sampler has been replaced. Return a new loader, with {name}.")
        before = self._samples
        self._samples = length_of(self.loader.dataset)
        what = f"The training set has changed from {before} to {self._samples} samples"
        if before != self._samples and isinstance(self.plan, plans.ShardPlan):
            raise RuntimeError(f"{what}, and the workers' shards are those of the old one. Pass {name}.")
        if before != self._samples:
            self.context.transport.warn(
                f"{what}. As under DDP, an epoch keeps its length. To change that, pass {name}."
            )
        if batching is None or batching == self._batching or self.steps is None:
            return self._steps_now
        self._batching = batching
        self.plan.rebatch(batching)
        self._steps_now = self._agree_on_steps(self.plan.steps) if self.local else self.plan.steps
        return self._steps_now

    def training_indices(self) -> Any:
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
        layout = self.context.layout
        indices = self.training_indices()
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


def is_indexed(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def sampling_of(loader: DataLoader[Any]) -> tuple[Any, Batching | None]:
    """The loader's sampler and batching, or its custom batch sampler."""
    batches: Any = loader.batch_sampler
    if batches is None:
        return loader.sampler, Batching(1, False)
    if type(batches) is BatchSampler or (isinstance(batches, BatchSampler) and _is_torchdatas(batches)):
        return batches.sampler, Batching(batches.batch_size, batches.drop_last)
    return batches, None


def is_plain(sampler: Any) -> bool:
    return is_shuffling(sampler) or isinstance(sampler, SequentialSampler)


def is_shuffling(sampler: Any) -> bool:
    return isinstance(sampler, RandomSampler) or (_is_torchdatas(sampler) and type(sampler).__name__ == "RandomSampler")


def _is_torchdatas(sampler: Any) -> bool:
    """A ``StatefulDataLoader`` has its own forms of torch's samplers."""
    return type(sampler).__module__.startswith("torchdata.")


def shard_plan(loader: Any, shards: Any, context: Context, reorder: bool = False) -> plans.ShardPlan:
    """A plan for fixed shards. ``shards`` makes them, given the data set."""
    if not is_indexed(loader):
        raise ValueError(
            "An IterableDataset or other stream has no indices, so `partition` can't cut it into shards. Use a"
            " DataLoader over a map-style data set, or `partition=None` where the strategy allows it."
        )
    sampler, batching = sampling_of(loader)
    if batching is None or not is_plain(sampler):
        raise ValueError(
            f"`partition` and the loader's {type(sampler).__name__} would both choose the samples. Use a DataLoader"
            " with no sampler, or `partition=None` where the strategy allows it."
        )
    shuffle = is_shuffling(sampler)
    return plans.ShardPlan(shards(loader.dataset), context.layout.local, batching, context.seed, shuffle, reorder)
