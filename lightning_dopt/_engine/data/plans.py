"""Which indices each worker gets at each step. A plan is a function of the position, so there is little to save."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, cycle, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler
from typing_extensions import override

from lightning_dopt._engine.comm.layout import Layout
from lightning_dopt._seeds import Stream, derive, numpy_generator, preserved, seed_globals

Row = list[Any]
"""One step: something for each local worker."""


def length_of(items: Any) -> int | None:
    try:
        return len(items)
    except (TypeError, NotImplementedError):
        return None


@dataclass(frozen=True)
class Batching:
    size: int
    drop_last: bool

    def batches_in(self, samples: float) -> int:
        return (math.floor if self.drop_last else math.ceil)(samples / self.size)

    def check(self, sizes: Iterable[int]) -> None:
        for worker, size in enumerate(sizes):
            if size == 0:
                raise ValueError(
                    f"There are too few samples: worker {worker} gets none. Use fewer workers or more data."
                )
            if self.batches_in(size) == 0:
                raise ValueError(
                    f"With `drop_last=True`, worker {worker} gets no batch: it has {size} samples, and the batch size"
                    f" is {self.size}. Use `drop_last=False`, a smaller batch or fewer workers."
                )


class Draws:
    """A user's sampler, whose epochs come out the same on every process and after a resume.

    The global random streams are seeded for it. State of its own (a generator, a counter) is brought up to date by
    drawing the earlier epochs again.
    """

    def __init__(self, sampler: Any, seed: int, first_epoch: int, copies: int = 1) -> None:
        self.sampler = sampler
        self._seed = seed
        self._copies = copies
        self._first = self._next = first_epoch
        self._drawn: list[list[Any]] = []
        self._chain = [each for each in (sampler, getattr(sampler, "sampler", None)) if each is not None]
        found = (value for each in self._chain for value in getattr(each, "__dict__", {}).values())
        self._generators = [value for value in found if isinstance(value, torch.Generator)]
        self._origins = [generator.get_state() for generator in self._generators]

    def state_dict(self) -> dict[str, Any]:
        return {"first_epoch": self._first, "generators": self._origins}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._first = self._next = state["first_epoch"]
        if len(state["generators"]) == len(self._generators):
            self._origins = state["generators"]
            for generator, origin in zip(self._generators, self._origins, strict=True):
                generator.set_state(origin)

    def _set_epoch(self, epoch: int) -> None:
        for each in self._chain:
            if callable(getattr(each, "set_epoch", None)):
                each.set_epoch(epoch)

    def epoch(self, epoch: int) -> list[list[Any]]:
        """``copies`` draws of a sized sampler."""
        stock = (DistributedSampler, RandomSampler, SequentialSampler, torch.utils.data.BatchSampler)
        if epoch < self._next - 1:
            self.load_state_dict(self.state_dict() | {"first_epoch": min(epoch, self._first)})
        if not self._generators and all(type(each) in stock for each in self._chain):
            self._next = max(self._next, epoch)
        with preserved():
            while self._next <= epoch:
                self._set_epoch(self._next)
                self._drawn = []
                for copy in range(self._copies):
                    seed_globals(derive(self._seed, Stream.SAMPLER, self._next, copy))
                    # A batch sampler may hand out the same list again and again.
                    self._drawn.append([list(item) if isinstance(item, list) else item for item in self.sampler])
                self._next += 1
        return self._drawn

    def stream(self, epoch: int) -> Iterator[Any]:
        """One draw of an unsized sampler, which may be endless."""
        self._set_epoch(epoch)
        return seeded(self.sampler, derive(self._seed, Stream.SAMPLER, epoch))


def seeded(items: Iterable[Any], seed: int, first: int = 0) -> Iterator[Any]:
    """``items``, each made under a seed of its own. ``first`` is the number of those that came before them."""
    seed_globals(seed)
    iterator = iter(items)
    if first:
        seed_globals(derive(seed, first - 1))
    for position in count(first):
        try:
            yield next(iterator)
        except StopIteration:
            return
        seed_globals(derive(seed, position))


class Plan(ABC):
    steps: int | None
    sizes: Sequence[int] = ()
    """The samples per worker, where they are known."""
    draws: Draws | None = None

    @abstractmethod
    def rows(self, epoch: int, start: int, done: int) -> Iterator[Row]:
        """The steps of ``epoch`` from ``start`` on, ``done`` steps into the fit. It may go on past the epoch's end."""

    def rebatch(self, batching: Batching) -> None:
        """Go on with another batch size, and the steps that it gives."""
        raise RuntimeError("The loader's batch size has changed, and this rule needs its batches to stay as they are.")

    def one_pass(self) -> list[list[Any]]:
        """For each local worker, batches that cover its data."""
        return [list(batches) for batches in zip(*islice(self.rows(0, 0, 0), self.steps), strict=True)]


class RankPlan(Plan):
    """The batches that each rank gets from Lightning under DDP."""

    def __init__(
        self, items: Any, layout: Layout, batching: Batching, seed: int, shuffle: bool, draws: Draws | None
    ) -> None:
        size = len(items)
        each = math.ceil(size / layout.workers)
        batching.check(each if worker < size else 0 for worker in range(layout.workers))
        self.steps = batching.batches_in(each)
        self.sizes = [each]
        self.draws = draws
        self._items = items
        self._shuffle = shuffle
        self._seed = seed
        self._layout = layout
        self._width = batching.size

    @override
    def rebatch(self, batching: Batching) -> None:
        batching.check(self.sizes)
        self.steps = batching.batches_in(self.sizes[0])
        self._width = batching.size

    @override
    def rows(self, epoch: int, start: int, done: int) -> Iterator[Row]:
        assert self.steps is not None
        # As under DDP, an epoch draws from the items as they are now, and keeps its length.
        order: Any = DistributedSampler(self._items, 1, 0, self._shuffle, self._seed)
        order.set_epoch(epoch)
        table = np.resize(list(order), (self.sizes[0], self._layout.workers))[:, self._layout.local].T
        drawn = self.draws.epoch(epoch)[0] if self.draws else None
        for step in count(start):
            first = step % self.steps * self._width
            row = table[:, first : first + self._width].tolist()
            yield row if drawn is None else [[drawn[i % len(drawn)] for i in batch] for batch in row]


class ShardPlan(Plan):
    """Each worker passes through a fixed shard again and again, whatever the epochs do."""

    def __init__(
        self, shards: list[np.ndarray], workers: range, batching: Batching, seed: int, shuffle: bool, reorder: bool
    ) -> None:
        self.shards = shards
        self.sizes = [len(shard) for shard in shards]
        self.rebatch(batching)
        self._workers = workers
        self._seed = seed
        self._shuffle = shuffle
        self._reorder = reorder

    @override
    def rebatch(self, batching: Batching) -> None:
        batching.check(self.sizes)
        self.steps = batching.batches_in(sum(self.sizes) / len(self.shards))
        self._batching = batching

    def batches_of(self, worker: int) -> int:
        return self._batching.batches_in(self.sizes[worker])

    def batches(self, worker: int, position: int) -> Iterator[list[int]]:
        """The worker's batches from ``position`` on, without end."""
        first_pass, skipped = divmod(position, self.batches_of(worker))
        for number in count(first_pass):
            order = self.shards[worker]
            if self._shuffle or self._reorder:
                order = numpy_generator(self._seed, Stream.SHARD, worker, number * self._shuffle).permutation(order)
            for batch in range(skipped, self.batches_of(worker)):
                yield order[batch * self._batching.size : (batch + 1) * self._batching.size].tolist()
            skipped = 0

    @override
    def rows(self, epoch: int, start: int, done: int) -> Iterator[Row]:
        return map(list, zip(*(self.batches(worker, done) for worker in self._workers), strict=True))

    @override
    def one_pass(self) -> list[list[Any]]:
        return [list(islice(self.batches(worker, 0), self.batches_of(worker))) for worker in self._workers]


class DealtPlan(Plan):
    """A sampler's batches, dealt in turn to ``workers``, of which the ``local`` ones are here.

    The last round is filled up from the first batches, as DDP fills up its ranks.
    """

    def __init__(self, draws: Draws, workers: int, local: range) -> None:
        self.draws = draws
        self._workers = workers
        self._local = local
        batches = length_of(draws.sampler)
        self.steps = None if batches is None else math.ceil(batches / workers)
        if batches is not None and batches < workers:
            raise ValueError(f"The loader has {batches} batches, so worker {batches} gets none. Use fewer workers.")

    @override
    def rebatch(self, batching: Batching) -> None:
        assert self.draws is not None
        self.steps = math.ceil(len(self.draws.sampler) / self._workers)

    @override
    def rows(self, epoch: int, start: int, done: int) -> Iterator[Row]:
        assert self.draws is not None
        if self.steps is None:
            return dealt(self.draws.stream(epoch), self._workers, self._local, start)
        batches = self.draws.epoch(epoch)[0]
        return dealt(cycle(islice(cycle(batches), self.steps * self._workers)), self._workers, self._local, start)


def dealt(batches: Iterator[Any], workers: int, local: range, start: int) -> Iterator[Row]:
    """Whole rounds of ``batches``, from round ``start`` on."""
    batches = islice(batches, start * workers, None)
    while len(row := list(islice(batches, workers))) == workers:
        yield row[local.start : local.stop]


class RedrawnPlan(Plan):
    """Each worker goes through all the batches of a draw of its own."""

    def __init__(self, draws: Draws, workers: range) -> None:
        self.draws = draws
        self._workers = workers
        self.steps = len(draws.sampler)

    @override
    def rebatch(self, batching: Batching) -> None:
        assert self.draws is not None
        self.steps = len(self.draws.sampler)

    @override
    def rows(self, epoch: int, start: int, done: int) -> Iterator[Row]:
        assert self.draws is not None
        drawn = self.draws.epoch(epoch)
        return ([drawn[k][step % len(drawn[k])] for k in self._workers] for step in count(start))
