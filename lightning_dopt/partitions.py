"""Fixed shards of a data set."""

import heapq
import numbers
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from torch import Tensor
from typing_extensions import override

from lightning_dopt import arguments
from lightning_dopt._labels import class_indices
from lightning_dopt._seeds import Stream, numpy_generator


class Partition(ABC):
    """A way to split a data set. Subclass it and write :meth:`split`."""

    @abstractmethod
    def split(self, dataset: Any, workers: int, seed: int = 0) -> list[list[int]]:
        """The indices of each worker's samples. A strategy with the same seed trains on exactly these."""


class _ByLabel(Partition):
    def __init__(self, labels: Any) -> None:
        self.labels = labels

    @abstractmethod
    def _split(self, classes: np.ndarray, workers: int, random: np.random.Generator) -> list[list[int]]: ...

    @override
    def split(self, dataset: Any, workers: int, seed: int = 0) -> list[list[int]]:
        random = numpy_generator(arguments.count("seed", seed, 0), Stream.PARTITION)
        shards = self._split(class_indices(dataset, self.labels), arguments.count("workers", workers), random)
        return [sorted(shard) for shard in shards]


class Dirichlet(_ByLabel):
    """Label skew: each class is split over the workers in proportions drawn from Dir(α) (Hsu et al. 2019).

    Args:
        alpha: Small values give each worker few classes; large ones approach an even split.
        min_size: Smaller shards are topped up from the largest.
        labels: One class per sample. By default the data set's ``targets``, else each sample's second item.
    """

    def __init__(self, alpha: float, min_size: int = 1, labels: Any = None) -> None:
        super().__init__(labels)
        self.alpha = arguments.real("alpha", alpha)
        self.min_size = arguments.count("min_size", min_size)

    @override
    def _split(self, classes: np.ndarray, workers: int, random: np.random.Generator) -> list[list[int]]:
        if len(classes) < workers * self.min_size:
            raise ValueError(
                f"{len(classes)} samples are too few to give {workers} workers `min_size={self.min_size}` each."
                " Use fewer workers or a smaller `min_size`."
            )
        shards: list[list[int]] = [[] for _ in range(workers)]
        for members in np.split(np.argsort(classes, kind="stable"), np.cumsum(np.bincount(classes))[:-1]):
            shares = random.dirichlet(np.full(workers, self.alpha))
            cuts = np.rint(np.cumsum(shares)[:-1] * len(members)).astype(int)
            for shard, piece in zip(shards, np.split(random.permutation(members), cuts), strict=True):
                shard += piece.tolist()
        largest = [(-len(shard), k) for k, shard in enumerate(shards) if len(shard) > self.min_size]
        heapq.heapify(largest)
        for shard in shards:
            while len(shard) < self.min_size:
                donor = shards[largest[0][1]]
                shard.append(donor.pop(random.integers(len(donor))))
                heapq.heapreplace(largest, (-len(donor), largest[0][1]))
        return shards


class LabelShards(_ByLabel):
    """Label skew: the set is sorted by label and cut into pieces, which are dealt at random (McMahan et al. 2017).

    Args:
        per_worker: The pieces that each worker gets.
        labels: One class per sample. By default the data set's ``targets``, else each sample's second item.
    """

    def __init__(self, per_worker: int = 2, labels: Any = None) -> None:
        super().__init__(labels)
        self.per_worker = arguments.count("per_worker", per_worker)

    @override
    def _split(self, classes: np.ndarray, workers: int, random: np.random.Generator) -> list[list[int]]:
        if len(classes) < workers * self.per_worker:
            raise ValueError(
                f"{len(classes)} samples are too few to give {workers} workers `per_worker={self.per_worker}` pieces"
                " each. Use fewer workers or a smaller `per_worker`."
            )
        pieces = np.array_split(np.argsort(classes, kind="stable"), workers * self.per_worker)
        hands = random.permutation(len(pieces)).reshape(workers, -1)
        return [np.concatenate([pieces[i] for i in hand]).tolist() for hand in hands]


def _checked(name: str, partition: Any) -> str | Partition | list[list[int]] | None:
    """A ``partition`` argument in its canonical form."""
    if partition is None or isinstance(partition, Partition):
        return partition
    if isinstance(partition, str):
        return arguments.choice(name, partition, ["iid", "replicate", "datasets"])
    if not isinstance(partition, Sequence | np.ndarray | Tensor) or len(partition) == 0:
        raise TypeError(f"`{name}` must be None, a name, a Partition or a list of index lists, not {partition!r}.")
    return [_index_list(f"`{name}`: worker {k}'s shard", shard) for k, shard in enumerate(partition)]


def _index_list(name: str, indices: Any) -> list[int]:
    array = np.asarray(indices.cpu() if isinstance(indices, Tensor) else indices)
    if array.ndim == 1 and len(array) == 0:
        raise ValueError(f"{name} is empty.")
    if array.ndim != 1 or array.dtype.kind not in "iu" or array.min() < 0:
        raise ValueError(f"{name} must be a list of indices, whole and not negative, not {str(indices)[:60]}.")
    return array.tolist()


def _checked_share(name: str, share: Any) -> float | list[int]:
    if isinstance(share, numbers.Real | str):
        return arguments.real(name, share, "(0, 1)")
    return _index_list(f"`{name}`", share)


PartitionLike = Annotated[str | list[list[int]] | Partition | None, _checked]
"""The type of a ``partition`` argument."""

Share = Annotated[float | list[int], _checked_share]
"""The type of an argument that names a part of the training set, as a fraction or by its indices."""
