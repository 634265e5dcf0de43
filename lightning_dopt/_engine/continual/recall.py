"""Drawing a task's samples for the episodic memory, and making batches of them again."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, default_collate

from lightning_dopt import _plain
from lightning_dopt._engine.data.plans import seeded
from lightning_dopt._engine.data.sources import IndexedSource, Source, plain_index
from lightning_dopt._engine.data.streams import StreamSource
from lightning_dopt._seeds import derive, numpy_generator, preserved, seed_globals
from lightning_dopt.memory import EpisodicMemory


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
        self._width = 1
        if self._collate is not None:
            usual = source.batch_size() if isinstance(source, IndexedSource) else source.loader.batch_size
            self._width = memory.batch_size or usual

    def _drawn(self, seed: int) -> list[list[Any]]:
        """``per_task`` samples of all memories, task by task."""
        tasks = self._memory.tasks
        ends = np.cumsum([len(task) for task in tasks])
        drawn = np.sort(numpy_generator(seed).choice(ends[-1], min(self._memory.per_task, ends[-1]), replace=False))
        parts = np.split(drawn, np.searchsorted(drawn, ends[:-1]))
        return [[task[i] for i in part - end] for task, part, end in zip(tasks, parts, ends, strict=True)]

    def batches(self, seed: int | None) -> Iterator[tuple[int, list[Any], float]]:
        """(row, samples, their share of the row). A row is a task, or with ``seed`` one draw from all tasks.

        Batches don't depend on the layout, and hold one task each, since a module may choose its head by the batch.
        """
        rows = [[task] for task in self._memory.tasks] if seed is None else [self._drawn(seed)]
        for row, parts in enumerate(rows):
            total = sum(map(len, parts))
            for part in parts:
                count = math.ceil(len(part) / self._width)
                for index in range(count):
                    samples = part[index * len(part) // count : (index + 1) * len(part) // count]
                    yield row, samples, len(samples) / total

    def collate(self, samples: list[Any]) -> Any:
        if self._collate is not None:
            samples = samples * 2 if self._pairs and len(samples) == 1 else samples
            # A collator may take items out of a sample.
            return self._collate([copy.copy(s) if isinstance(s, Mapping | list) else s for s in samples])
        batch = _own_copy(samples[0])
        loader = self.source.loader  # the step may change it
        return loader.collate_fn(batch) if isinstance(loader, DataLoader) else batch
