"""Which indices each worker gets at each step. A plan is a function of the position, so there is little to save."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, cycle, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler
from typing_extensions import override

from lightning_dopt._engine.comm.layout import Layout
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.module.contents import GENERATORS, contents_of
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

    def size_of(self, position: int, samples: int) -> int:
        """That of a batch in passes over so many ``samples``."""
        return min(self.size, samples - position % self.batches_in(samples) * self.size)

    def samples_before(self, position: Any, sizes: Any) -> Any:
        """Those of the first batches of passes over shards of these sizes. It takes arrays."""
        batches = sizes // self.size if self.drop_last else -(-sizes // self.size)
        passes, rest = divmod(position, batches)
        return passes * np.minimum(sizes, batches * self.size) + rest * self.size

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


@dataclass(frozen=True)
class Rest:
    """What is left of ``epoch``: at its ``step``, the first ``taken`` items of its order had been used."""

    epoch: int
    step: int
    taken: int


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
        generators = [value for value in found if isinstance(value, GENERATORS)]
        self._generators = [value for value in generators if isinstance(value, torch.Generator)]
        self._origins = [generator.get_state() for generator in self._generators]
        others = (contents_of(value) for value in generators if not isinstance(value, torch.Generator))
        self._others = [contents for contents in others if contents is not None]
        """NumPy's and Python's generators, with their first states."""

    def state_dict(self) -> dict[str, Any]:
        return {
            "first_epoch": self._first,
            "generators": self._origins,
            "others": [each.value for each in self._others],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._first = self._next = state["first_epoch"]
        if len(state["generators"]) == len(self._generators):
            self._origins = state["generators"]
            for generator, origin in zip(self._generators, self._origins, strict=True):
                generator.set_state(origin)
        for contents, origin in zip(self._others, state.get("others", ()), strict=False):
            contents.value = origin
            contents.restore()

    def agree(self, transport: Transport) -> None:
        """Take the generators of process 0, which a launch without a common seed leaves different."""
        if self._generators or self._others:
            self.load_state_dict(transport.from_first(self.state_dict()))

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


def seeded(items: Iterable[Any], seed: int) -> Iterator[Any]:
    """``items``, each made under a seed of its own."""
    seed_globals(seed)
    iterator = iter(items)
    for position in count():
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
    stride: int | None = None
    """The items of the epoch's order that a step of all workers uses, if they all go through one order."""
    rest: Rest | None = None
    """Of an epoch that was begun with another stride."""

    def steps_for_rest(self) -> int | None:
        """Those of the epoch of ``rest``."""
        return self.steps

    def _rest_of(self, epoch: int) -> Rest:
        return self.rest if self.rest is not None and self.rest.epoch == epoch else Rest(epoch, 0, 0)

    @abstractmethod
    def rows(self, epoch: int, start: int, done: int) -> Iterator[Row]:
        """The steps of ``epoch`` from ``start`` on, ``done`` steps into the fit. It may go on past the epoch's end."""

    def samples_in(self, workers: Any, first: Any, count: Any) -> int | None:
        """Those of ``count`` batches of each of these workers, of any process, after its ``first``. None is unknown."""
        return None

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
        self.sizes = [each]
        self.draws = draws
        self._items = items
        self._shuffle = shuffle
        self._seed = seed
        self._layout = layout
        self._size = size
        self.rebatch(batching)

    @override
    def rebatch(self, batching: Batching) -> None:
        batching.check(self.sizes)
        self.steps = batching.batches_in(self.sizes[0])
        self.stride = batching.size * self._layout.workers
        self._batching = batching

    @override
    def samples_in(self, workers: Any, first: Any, count: Any) -> int:
        before = partial(self._batching.samples_before, sizes=self.sizes[0])
        return int((before(first + count) - before(first)).sum())

    def _each_after(self, taken: int) -> int:
        return math.ceil(max(0, self._size - taken) / self._layout.workers)

    @override
    def steps_for_rest(self) -> int:
        assert self.rest is not None
        return self.rest.step + self._batching.batches_in(self._each_after(self.rest.taken))

    @override
    def rows(self, epoch: int, start: int, done: int) -> Iterator[Row]:
        assert self.steps is not None
        # As under DDP, an epoch draws from the items as they are now, and keeps its length.
        order: Any = DistributedSampler(self._items, 1, 0, self._shuffle, self._seed)
        order.set_epoch(epoch)
        indices = list(order)
        drawn = self.draws.epoch(epoch)[0] if self.draws else None
        rest = self._rest_of(epoch)
        rows = chain(self._pass(indices, rest.taken), chain.from_iterable(self._pass(indices, 0) for _ in count()))
        for batches in islice(rows, start - rest.step, None):
            row = batches.tolist()
            yield row if drawn is None else [[drawn[i % len(drawn)] for i in batch] for batch in row]

    def _pass(self, indices: list[int], taken: int) -> Iterator[np.ndarray]:
        """The last row is filled up from the first indices."""
        each = self._each_after(taken)
        width = self._batching.size
        table = np.resize(np.roll(indices, -taken), (each, self._layout.workers))[:, self._layout.local].T
        return (table[:, step * width : (step + 1) * width] for step in range(self._batching.batches_in(each)))


class ShardPlan(Plan):
    """Each worker passes through a fixed shard again and again, whatever the epochs do."""

    def __init__(
        self, shards: list[np.ndarray], workers: range, batching: Batching, seed: int, shuffle: bool, reorder: bool
    ) -> None:
        self.shards = shards
        self.sizes = [len(shard) for shard in shards]
        self._size_array = np.array(self.sizes)
        self._equal_sizes = Counter(self.sizes).items()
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

    @override
    def samples_in(self, workers: Any, first: Any, count: Any) -> int:
        before = partial(self._batching.samples_before, sizes=self._size_array[workers])
        return int((before(first + count) - before(first)).sum())

    def samples_at(self, position: int) -> int:
        """Those of that batch of all workers."""
        return sum(n * self._batching.size_of(position, size) for size, n in self._equal_sizes)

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
        self.stride = workers
        batches = length_of(draws.sampler)
        self.steps = None if batches is None else math.ceil(batches / workers)
        if batches is not None and batches < workers:
            raise ValueError(f"The loader has {batches} batches, so worker {batches} gets none. Use fewer workers.")

    @override
    def rebatch(self, batching: Batching) -> None:
        assert self.draws is not None
        self.steps = math.ceil(len(self.draws.sampler) / self._workers)

    @override
    def steps_for_rest(self) -> int | None:
        assert self.draws is not None and self.rest is not None
        if self.steps is None:
            return None
        return self.rest.step + math.ceil(max(0, len(self.draws.sampler) - self.rest.taken) / self._workers)

    @override
    def rows(self, epoch: int, start: int, done: int) -> Iterator[Row]:
        assert self.draws is not None
        rest = self._rest_of(epoch)
        if self.steps is None:
            batches = self.draws.stream(epoch)
        else:
            batches = cycle(islice(cycle(self.draws.epoch(epoch)[0]), self.steps * self._workers))
        return dealt(islice(batches, rest.taken, None), self._workers, self._local, start - rest.step)


def dealt(batches: Iterator[Any], workers: int, local: range, start: int) -> Iterator[Row]:
    """Rounds of ``batches``, from round ``start`` on. The last is filled up from its own first."""
    batches = islice(batches, start * workers, None)
    while row := list(islice(batches, workers)):
        yield list(islice(cycle(row), local.start, local.stop))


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
