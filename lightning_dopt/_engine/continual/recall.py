"""Drawing a task's samples for the episodic memory, and making batches of them again."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, cycle, islice
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from lightning_dopt import _plain
from lightning_dopt._engine.data.plans import seeded
from lightning_dopt._engine.data.sources import IndexedSource, Source, plain_index
from lightning_dopt._engine.data.streams import StreamSource
from lightning_dopt._seeds import derive, numpy_generator, preserved, seed_globals
from lightning_dopt._structures import map_tensors
from lightning_dopt.memory import EpisodicMemory

_ACTIVATION_BYTES = 64 * 10**6
"""What a replayed batch may need for its backward pass, unless the loader's own batch needs more."""

Part = tuple[int, np.ndarray]
"""A task's number, and places in its memory."""


def _own_copy(sample: Any) -> Any:
    """A sample is often a view of the whole data set, which a deep copy would take along."""
    try:
        return _plain.decode(_plain.encode(sample, copy=False), trusted=True)
    except _plain.NotPlainError:
        return copy.deepcopy(sample)


def _reservoir(samples: Iterable[Any], count: int, seed: int) -> list[Any]:
    random = numpy_generator(seed)
    kept = []
    for seen, sample in enumerate(samples):
        if seen < count:
            kept.append(_own_copy(sample))
        elif (place := random.integers(seen + 1)) < count:
            kept[place] = _own_copy(sample)
    return kept


def _indexed(source: IndexedSource, count: int, seed: int) -> Iterator[Any]:
    indices = source.training_indices()
    dataset = source.loader.dataset
    for place in sorted(numpy_generator(seed).choice(len(indices), min(count, len(indices)), replace=False).tolist()):
        seed_globals(derive(seed, place))
        yield _own_copy(dataset[plain_index(indices[place])])


def _collation_of(source: Source) -> Callable[[list[Any]], Any] | None:
    """How the source makes a batch of samples. None if its items are batches already."""
    loader = source.loader
    if not isinstance(loader, DataLoader) or loader.batch_sampler is None:
        return None
    if isinstance(source, IndexedSource) and (fetch := getattr(loader.dataset, "__getitems__", None)):
        with preserved():
            fetched = fetch([plain_index(source.training_indices()[0])])
        if not isinstance(fetched, list) or len(fetched) != 1:  # the data set stacks its samples itself
            return lambda samples: loader.collate_fn(default_collate(samples))
    return loader.collate_fn


def draw_task(source: Source, count: int, seed: int, batches: int) -> list[Any]:
    """``count`` random samples, the same on every process. Of a stream, which may be endless, ``batches`` are read."""
    transport = source.context.transport
    if isinstance(source, StreamSource):
        source.compare_twins()
    if source.local:
        count = len(range(transport.rank, count, transport.size))
        seed = derive(seed, transport.rank)
    with preserved(transport.device):
        if isinstance(source, IndexedSource):
            samples = list(_indexed(source, count, seed))
        else:
            assert isinstance(source, StreamSource)
            stream: Any
            loader = source.aside()
            stream, width = (loader.dataset, loader.batch_size or 1) if isinstance(loader, DataLoader) else (loader, 1)
            samples = _reservoir(islice(seeded(stream, seed), batches * width), count, seed)
    return [sample for part in transport.from_all(samples) for sample in part] if source.local else samples


class Recall:
    """The memory in batches like those of ``source``. With ``pairs`` none has one sample, which BatchNorm refuses."""

    def __init__(self, memory: EpisodicMemory, source: Source, pairs: bool) -> None:
        self.source = source
        self._memory = memory
        self._pairs = pairs
        self._collate = _collation_of(source)
        self._usual = 1
        if self._collate is not None:
            self._usual = source.batch_size() if isinstance(source, IndexedSource) else source.loader.batch_size
        self._tasks: list[list[Any]] = []
        self._wholes: list[Any] = []
        """For each task, all its samples as one batch from which others can be cut, or else None."""
        self._width = self._usual

    def follow_memory(self, activations_of: Callable[[Any], int]) -> None:
        """``activations_of`` gives the bytes that a backward pass needs of the module's step on a batch."""
        tasks = self._memory.tasks
        is_known = list(map(len, tasks)) == list(map(len, self._tasks))
        if is_known and all(map(is_, chain.from_iterable(tasks), chain.from_iterable(self._tasks))):
            return
        self._tasks = [list(task) for task in tasks]
        self._wholes = [_as_one_batch(task) if self._collate is default_collate else None for task in tasks]
        if self._collate is not None:
            self._width = self._memory.batch_size or self._widest(activations_of)

    def _widest(self, activations_of: Callable[[Any], int]) -> int:
        """It goes by the largest samples, to whose size a batch may be padded, and by nothing of the layout."""
        if max(map(len, self._tasks)) <= self._usual:
            return self._usual
        task = max(self._tasks, key=lambda task: max(map(_size_of, task), default=0))
        samples = list(islice(cycle(sorted(task, key=_size_of, reverse=True)), self._usual))
        once = activations_of(self._collated(samples))
        if once >= _ACTIVATION_BYTES:
            return self._usual
        try:
            twice = activations_of(self._collated(samples * 2))
        except (RuntimeError, IndexError):  # the module has no room for more than the loader's batch
            return self._usual
        each = max((twice - once) / self._usual, _size_of(samples[0]), 1)
        return max(self._usual, int(_ACTIVATION_BYTES / each))

    def _drawn(self, seed: int) -> list[Part]:
        """``per_task`` samples of all memories, task by task."""
        sizes = [len(task) for task in self._tasks]
        ends = np.cumsum(sizes)
        drawn = np.sort(numpy_generator(seed).choice(ends[-1], min(self._memory.per_task, ends[-1]), replace=False))
        parts = np.split(drawn, np.searchsorted(drawn, ends[:-1]))
        return [(task, places - (ends[task] - sizes[task])) for task, places in enumerate(parts)]

    def batches(self, seed: int | None) -> Iterator[tuple[int, Part, float]]:
        """(row, samples, their share of the row). A row is a task, or with ``seed`` one draw from all tasks.

        Batches don't depend on the layout, and hold one task each, since a module may choose its head by the batch.
        """
        each_task = [[(number, np.arange(len(task)))] for number, task in enumerate(self._tasks)]
        for row, parts in enumerate(each_task if seed is None else [self._drawn(seed)]):
            total = sum(len(places) for _, places in parts)
            for task, places in parts:
                count = math.ceil(len(places) / self._width)
                for index in range(count):
                    own = places[index * len(places) // count : (index + 1) * len(places) // count]
                    yield row, (task, own), len(own) / total

    def collate(self, part: Part) -> Any:
        """A batch of the step's own, which it may change."""
        task, places = part
        if self._wholes[task] is None or (self._pairs and len(places) == 1):
            return self._collated([self._tasks[task][place] for place in places])
        index = torch.from_numpy(places)
        return map_tensors(self._wholes[task], lambda rows: rows.index_select(0, index))

    def _collated(self, samples: list[Any]) -> Any:
        if self._collate is not None:
            samples = samples * 2 if self._pairs and len(samples) == 1 else samples
            # A collator may take items out of a sample.
            return self._collate([copy.copy(s) if isinstance(s, Mapping | list) else s for s in samples])
        batch = _own_copy(samples[0])
        loader = self.source.loader
        return loader.collate_fn(batch) if isinstance(loader, DataLoader) else batch


def _size_of(sample: Any) -> int:
    leaves = (leaf for _, leaf in _plain.leaves(sample))
    return sum(len(leaf) if isinstance(leaf, str | bytes) else getattr(leaf, "nbytes", 8) for leaf in leaves)


def _as_one_batch(samples: list[Any]) -> Any:
    try:
        batch = default_collate(samples)
    except (RuntimeError, IndexError):  # they differ in size, or there are none
        return None
    is_plain = all(type(leaf) is Tensor and leaf.is_cpu and not leaf.is_sparse for _, leaf in _plain.leaves(batch))
    return batch if is_plain else None
