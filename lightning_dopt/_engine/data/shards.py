"""The indices that a ``partition`` argument gives each worker."""

import copy
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from lightning_dopt._labels import class_indices
from lightning_dopt._seeds import Stream, numpy_generator
from lightning_dopt.partitions import Dirichlet, LabelShards, Partition, _Given


def shards_without(withheld: np.ndarray, partition: Any, dataset: Any, workers: int, seed: int) -> list[np.ndarray]:
    """As :func:`shards_of`, with some samples given to nobody."""
    if len(withheld) and (partition == "iid" or isinstance(partition, Partition)) and not isinstance(partition, _Given):
        rest = np.setdiff1d(np.arange(len(dataset)), withheld)
        if isinstance(partition, Dirichlet | LabelShards):
            partition = copy.copy(partition)
            partition.labels = class_indices(dataset, partition.labels)[rest]
        return [rest[shard] for shard in shards_of(partition, Subset(dataset, rest.tolist()), workers, seed)]
    shards = shards_of(partition, dataset, workers, seed)
    return [shard[~np.isin(shard, withheld)] for shard in shards] if len(withheld) else shards


def shards_of(partition: Any, dataset: Any, workers: int, seed: int) -> list[np.ndarray]:
    """Each worker's indices, in the order that it keeps if the loader doesn't shuffle."""
    size = len(dataset)
    if workers > size and (partition == "iid" or isinstance(partition, Dirichlet | LabelShards)):
        raise ValueError(
            f"There are too few samples for `workers={workers}`: worker {size} gets none. Use fewer workers or more"
            " data."
        )
    if partition == "iid":
        order = numpy_generator(seed, Stream.PARTITION).permutation(size)
        return [np.sort(shard) for shard in np.array_split(order, workers)]
    if partition == "replicate":
        return [np.arange(size)] * workers
    if partition == "datasets":
        if not isinstance(dataset, ConcatDataset):
            raise TypeError(f'`partition="datasets"` needs a ConcatDataset, not {type(dataset).__name__}.')
        shards = np.split(np.arange(size), dataset.cumulative_sizes[:-1])
    else:
        lists = partition.split(dataset, workers, seed) if isinstance(partition, Partition) else partition
        shards = [np.asarray(shard, dtype=np.int64) for shard in lists]
    if len(shards) != workers:
        raise ValueError(f"`partition` has {len(shards)} shards for {workers} workers. Pass `workers={len(shards)}`.")
    for k, shard in enumerate(shards):
        if len(outside := shard[(shard < 0) | (shard >= size)]):
            raise ValueError(f"`partition` gives worker {k} index {outside[0]}, but the data set has {size} samples.")
    return shards
