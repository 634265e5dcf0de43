"""Samples kept from past tasks."""

import copy
import warnings
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from lightning_dopt import _arguments, _plain
from lightning_dopt._data.plans import seeded
from lightning_dopt._data.sources import IndexedSource, Source, plain_index
from lightning_dopt._seeds import derive, numpy_generator, preserved, seed_globals
from lightning_dopt._travel import Traveller


class EpisodicMemory(Traveller):
    """A few raw samples of each past task, for ``GEM``, ``AGEM`` and ``GradientProjection``. Pass one to every task.

    Args:
        per_task: The samples to keep of a task.
        batch_size: The most samples to replay at once. By default, the training loader's batch size.

    Attributes:
        tasks: The samples of each finished task. ``len(memory)`` counts the tasks.
    """

    def __init__(self, per_task: int = 256, batch_size: int | None = None) -> None:
        self.per_task = _arguments.count("per_task", per_task)
        self.batch_size = _arguments.optional_count("batch_size", batch_size)
        self.tasks: list[list[Any]] = []

    def __len__(self) -> int:
        return len(self.tasks)

    def __bool__(self) -> bool:
        return True

    def _pack(self) -> Any:
        return self.tasks

    def _unpack(self, state: Any) -> None:
        self.tasks = state

    def _saved(self) -> list[Any] | None:
        try:
            _plain.encode(self.tasks, copy=False)
        except _plain.NotPlainError as error:
            warnings.warn(
                f"The checkpoint leaves out the episodic memory: {error}. To resume, pass the same EpisodicMemory, or"
                " have the data set return tensors, arrays and plain values.",
                stacklevel=2,
            )
            return None
        return self.tasks


def checked_memory(memory: Any) -> EpisodicMemory:
    if not isinstance(memory, EpisodicMemory):
        raise TypeError(f"`memory` must be an EpisodicMemory, such as `EpisodicMemory(per_task=256)`, not {memory!r}.")
    return memory


def own_copy(sample: Any) -> Any:
    """A sample is often a view of the whole data set, which a deep copy would take along."""
    try:
        return _plain.decode(_plain.encode(sample, copy=False))
    except _plain.NotPlainError:
        return copy.deepcopy(sample)


def _reservoir(samples: Iterable[Any], count: int, seed: int) -> list[Any]:
    random, kept = numpy_generator(seed), []
    for seen, sample in enumerate(samples):
        if seen < count:
            kept.append(own_copy(sample))
        elif (place := random.integers(seen + 1)) < count:
            kept[place] = own_copy(sample)
    return kept


def _indexed(source: IndexedSource, count: int, seed: int) -> Iterator[Any]:
    indices, dataset = source.population(), source.loader.dataset
    for place in sorted(numpy_generator(seed).choice(len(indices), min(count, len(indices)), replace=False).tolist()):
        seed_globals(derive(seed, place))
        index = plain_index(indices[place])
        batched = source.loader.batch_sampler is not None and getattr(dataset, "__getitems__", None)
        samples = dataset.__getitems__([index]) if batched else None
        yield own_copy(samples[0] if isinstance(samples, list) else dataset[index])


def draw_task(source: Source, count: int, seed: int, batches: int) -> list[Any]:
    """``count`` random samples, the same list on every process. Of a stream, which may be endless, ``batches`` are read."""
    transport, loader = source.context.transport, source.loader
    if source.local:
        count, seed = len(range(transport.rank, count, transport.size)), derive(seed, transport.rank)
    with preserved(transport.device):
        if isinstance(source, IndexedSource):
            samples = list(_indexed(source, count, seed))
        else:
            stream, width = (loader.dataset, loader.batch_size or 1) if isinstance(loader, DataLoader) else (loader, 1)
            samples = _reservoir(islice(seeded(stream, seed), batches * width), count, seed)
    return [sample for part in transport.from_all(samples) for sample in part] if source.local else samples
