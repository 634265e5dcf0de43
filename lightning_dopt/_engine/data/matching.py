"""One worker's validation loaders: the whole set, its own part, or a share with its training shard's label mix."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, DistributedSampler

from lightning_dopt._engine.data.plans import ShardPlan
from lightning_dopt._engine.data.shards import shards_of
from lightning_dopt._engine.data.sources import IndexedSource, Source, is_indexed, is_plain
from lightning_dopt._labels import classes_of
from lightning_dopt._seeds import Seeds, Stream
from lightning_dopt.partitions import ByKey


def _over(loader: DataLoader[Any], indices: Sequence[int]) -> DataLoader[Any]:
    kept = {name: getattr(loader, name) for name in ("num_workers", "collate_fn", "pin_memory", "worker_init_fn")}
    return DataLoader(loader.dataset, loader.batch_size, sampler=indices, **kept)


def unsplit(loader: DataLoader[Any]) -> DataLoader[Any]:
    """All of a loader's samples, also if it has been split over the processes."""
    is_split = isinstance(loader.sampler, DistributedSampler)
    return _over(loader, range(len(loader.dataset))) if is_split else loader  # type: ignore[arg-type]


class Matcher:
    def __init__(self, training: Sequence[Source], loaders: Sequence[Any], seeds: Seeds) -> None:
        source = training[0]
        has_indices = all(is_indexed(loader) and loader.batch_size for loader in loaders)
        if len(training) > 1 or not isinstance(source, IndexedSource) or not has_indices:
            raise ValueError(
                "`matched=True` compares labels, so it needs one training DataLoader, and validation loaders with a"
                " `batch_size`, all over map-style data sets."
            )
        self._source = source
        self._seeds = seeds
        way_out = "`matched=True` needs a class for each sample, so give the data set `targets`."
        self._classes = classes_of(source.loader.dataset, None, way_out)
        self._pools = {}
        for loader in loaders:
            pool = np.arange(len(loader.dataset)) if is_plain(loader.sampler) else np.unique(list(loader.sampler))
            self._pools[loader] = pool, classes_of(loader.dataset, None, way_out)[pool]

    def share(self, loader: DataLoader[Any], worker: int) -> DataLoader[Any]:
        """The largest part of ``loader`` with the worker's mix. Classes that it lacks are left out of the mix."""
        plan = self._source.plan
        (pool, classes) = self._pools[loader]
        shard = plan.shards[worker] if isinstance(plan, ShardPlan) else self._source.training_indices()
        there = Counter(classes.tolist())
        wanted = {name: count for name, count in Counter(self._classes[shard].tolist()).items() if name in there}
        if not wanted:
            raise ValueError(f"With `matched=True`, the validation set has none of the classes of worker {worker}.")
        scale = min(there[name] / count for name, count in wanted.items())
        order = np.random.default_rng(self._seeds.of(Stream.PARTITION, 2)).permutation(len(pool))
        chosen = [order[classes[order] == name][: max(1, round(scale * count))] for name, count in wanted.items()]
        return _over(loader, pool[np.sort(np.concatenate(chosen))].tolist())


class Parts:
    """Each worker's own part of every validation loader. ``training`` is the partition that it trains under."""

    def __init__(self, partition: Any, training: Any, loaders: Sequence[Any], workers: int, seed: int) -> None:
        if not all(is_indexed(loader) and loader.batch_size and _takes_all(loader) for loader in loaders):
            raise ValueError(
                "`partition` splits the validation set by its indices. That needs DataLoaders with a `batch_size` and"
                " no sampler, over map-style data sets."
            )
        self._shards: dict[DataLoader[Any], Sequence[Any]] = {}
        for loader in loaders:
            if isinstance(partition, ByKey) and isinstance(training, ByKey):
                self._shards[loader] = partition._split_like(training, loader.dataset)
            else:
                self._shards[loader] = shards_of(partition, loader.dataset, workers, seed)

    def has_samples(self, worker: int) -> bool:
        return any(len(shards[worker]) for shards in self._shards.values())

    def share(self, loader: DataLoader[Any], worker: int) -> DataLoader[Any]:
        return _over(loader, list(map(int, self._shards[loader][worker])))


def _takes_all(loader: DataLoader[Any]) -> bool:
    return is_plain(loader.sampler) or isinstance(loader.sampler, range)
