"""Fixed shards of a data set."""

import heapq
import numbers
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Set
from typing import Annotated, Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset
from typing_extensions import override

from lightning_dopt import arguments
from lightning_dopt._describing import Described
from lightning_dopt._labels import class_indices
from lightning_dopt._seeds import Stream, numpy_generator


class Partition(Described, ABC):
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


class _Given(Partition):
    """Shards that follow from the arguments alone. Its length is their number."""

    @abstractmethod
    def __len__(self) -> int: ...


class ByKey(_Given):
    """One worker for each distinct key, such as a user or a hospital. Workers are numbered in the keys' sorted order.

    Args:
        keys: A number or a string for each sample.
    """

    def __init__(self, keys: Any) -> None:
        self.keys = keys
        if isinstance(keys, str) or not hasattr(keys, "__len__") or len(keys) == 0:
            raise TypeError(f"`keys` must have a key for each sample, such as a column of a table, not {keys!r}.")
        shards: dict[Any, list[int]] = {}
        for index, key in enumerate(keys.tolist() if hasattr(keys, "tolist") else keys):
            key = key.tolist() if hasattr(key, "tolist") else key
            if not isinstance(key, str | bytes | tuple | numbers.Real) or key != key:
                raise ValueError(
                    f"`keys` must have a number or a string for each sample, and sample {index} has {key!r}."
                )
            shards.setdefault(key, []).append(index)
        try:
            self._shards = {key: shards[key] for key in sorted(shards)}
        except TypeError:
            raise ValueError("`keys` mixes numbers and strings. Convert them all to one kind.") from None

    @override
    def __len__(self) -> int:
        return len(self._shards)

    @override
    def split(self, dataset: Any, workers: int, seed: int = 0) -> list[list[int]]:
        if len(self.keys) != len(dataset):
            raise ValueError(f"`ByKey` has {len(self.keys)} keys for {len(dataset)} samples.")
        return [list(shard) for shard in self._shards.values()]

    def _split_like(self, training: "ByKey", dataset: Any) -> list[list[int]]:
        """For the workers of another set's keys."""
        self.split(dataset, len(self))
        if strangers := [key for key in self._shards if key not in training._shards]:
            raise ValueError(f"The validation set has the key {strangers[0]!r}, which no worker has in training.")
        return [self._shards.get(key, []) for key in training._shards]


def _levels(subset: Any) -> dict[int, list[int]]:
    """A subset's indices in each data set that it is a part of, by that set's length."""
    levels: dict[int, list[int]] = {}
    indices = np.arange(len(subset))
    while isinstance(subset, Subset):
        indices = np.asarray(subset.indices, dtype=np.int64)[indices]
        subset = subset.dataset
        levels.setdefault(len(subset), (indices % len(subset)).tolist())
    return levels


class _Subsets(_Given):
    """What ``random_split`` returns. It keeps no data, since the loader may have a copy of the set."""

    def __init__(self, subsets: Sequence[Subset[Any]]) -> None:
        self._levels = list(map(_levels, subsets))

    @override
    def __len__(self) -> int:
        return len(self._levels)

    @override
    def split(self, dataset: Any, workers: int, seed: int = 0) -> list[list[int]]:
        if isinstance(dataset, ConcatDataset) and list(map(_levels, dataset.datasets)) == self._levels:
            return [run.tolist() for run in np.split(np.arange(len(dataset)), dataset.cumulative_sizes[:-1])]
        if strangers := [k for k, levels in enumerate(self._levels) if len(dataset) not in levels]:
            k = strangers[0]
            raise ValueError(
                f"`partition` gives worker {k} a Subset of {max(self._levels[k])} samples' data set, but the loader's"
                f" has {len(dataset)}. Give the loader the set that was split."
            )
        return [levels[len(dataset)] for levels in self._levels]

    def __repr__(self) -> str:
        return f"<{len(self)} Subsets>"


def _in_order(shards: Mapping[Any, Any]) -> list[Any]:
    """Keys from 0 to n − 1 are the workers' numbers, also as the strings of a JSON file."""
    by_text = {str(key): shard for key, shard in shards.items()}
    numbered = by_text.keys() == set(map(str, range(len(shards))))
    return [by_text[str(k)] for k in range(len(shards))] if numbered else list(shards.values())


def checked(name: str, partition: Any) -> str | Partition | list[list[int]] | None:
    """A ``partition`` argument in its canonical form."""
    if partition is None or isinstance(partition, Partition):
        return partition
    if isinstance(partition, str):
        return arguments.choice(name, partition, ["iid", "replicate", "datasets"])
    shards = _in_order(partition) if isinstance(partition, Mapping) else partition
    if not isinstance(shards, Sequence | np.ndarray | Tensor) or len(shards) == 0:
        raise TypeError(f"`{name}` must be None, a name, a Partition or a list of index lists, not {partition!r}.")
    if all(isinstance(shard, Subset) for shard in shards) and len({id(shard.dataset) for shard in shards}) == 1:
        return _Subsets(shards)  # type: ignore[arg-type]
    if any(isinstance(shard, Dataset | DataLoader) for shard in shards):
        raise TypeError(
            f"`{name}` holds separate data sets or loaders, but the Trainer has one loader for all workers. Pass"
            ' `DataLoader(ConcatDataset(datasets))` to `fit`, with `partition="datasets", workers=len(datasets)`.'
        )
    if all(np.isscalar(shard) or getattr(shard, "ndim", 1) == 0 for shard in shards):
        raise ValueError(f"`{name}` must be a list of index lists. For a worker's number for each sample, use `ByKey`.")
    return [_index_list(f"`{name}`: worker {k}'s shard", shard) for k, shard in enumerate(shards)]


def _index_list(name: str, indices: Any) -> list[int]:
    listed = sorted(indices) if isinstance(indices, Set) else indices
    array = np.asarray(listed.cpu() if isinstance(listed, Tensor) else listed)
    if array.ndim == 1 and len(array) == 0:
        raise ValueError(f"{name} is empty.")
    # Joining indices to an empty array makes them floats.
    is_whole = array.dtype.kind in "iu" or (array.dtype == np.float64 and (array == np.floor(array)).all())
    if array.ndim != 1 or not is_whole or array.min() < 0 or array.max() >= 2**63:
        raise ValueError(f"{name} must be a list of indices, whole and not negative, not {str(indices)[:60]}.")
    return array.astype(np.int64).tolist()


def _checked_share(name: str, share: Any) -> float | list[int]:
    if isinstance(share, numbers.Real | str):
        return arguments.real(name, share, "(0, 1)")
    return _index_list(f"`{name}`", share)


PartitionLike = Annotated[str | list[list[int]] | Partition | None, checked]
"""The type of a ``partition`` argument."""

Share = Annotated[float | list[int], _checked_share]
"""The type of an argument that names a part of the training set, as a fraction or by its indices."""
