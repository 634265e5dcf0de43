"""Data sets that are tensors, from which all the workers' batches are taken with one index."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from lightning_dopt._structures import rows_of


class StackedRow(list[Any]):
    """The workers' batches, which are the rows of ``whole``."""

    def __init__(self, whole: Any, count: int) -> None:
        super().__init__(rows_of(whole, count))
        self.whole = whole


def _reads_as(dataset: Any, kind: type) -> bool:
    methods = ("__getitem__", "__getitems__")
    return isinstance(dataset, kind) and all(
        getattr(type(dataset), name, None) is getattr(kind, name, None) and name not in vars(dataset)
        for name in methods
    )


class Tensors:
    """It gives what the loader would, as the loader is now."""

    def __init__(self, tensors: Sequence[Tensor], subsets: Sequence[Any], pins: bool) -> None:
        self._tensors = tensors
        self._pins = pins
        self._subsets = [np.asarray(indices) for indices in subsets]

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> "Tensors | None":
        """None unless the loader only indexes tensors and stacks the samples, in this process."""
        is_stock = type(loader) is DataLoader and loader.collate_fn is default_collate and not loader.num_workers
        dataset: Any = loader.dataset
        subsets = []
        while _reads_as(dataset, Subset):
            subsets.append(dataset.indices.cpu() if isinstance(dataset.indices, Tensor) else dataset.indices)
            dataset = dataset.dataset
        if not (is_stock and loader.batch_sampler is not None and _reads_as(dataset, TensorDataset)):
            return None
        if not all(type(each) is Tensor and each.layout == torch.strided for each in dataset.tensors):
            return None
        return cls(dataset.tensors, subsets, loader.pin_memory and torch.accelerator.is_available())

    def batch(self, indices: Any) -> list[Tensor]:
        """``indices`` may have a row for each of several batches."""
        places = np.asarray(indices)
        for subset in self._subsets:
            places = subset[places]
        index = torch.from_numpy(np.where(places < 0, places + len(self._tensors[0]), places).astype(np.int64).ravel())
        batch = [
            each.index_select(0, index.to(each.device)).view(*places.shape, *each.shape[1:]) for each in self._tensors
        ]
        return [each.pin_memory() for each in batch] if self._pins else batch

    def row(self, batches: Sequence[Any]) -> list[Any]:
        if len(batches) == 1 or len(set(map(len, batches))) > 1:
            return list(map(self.batch, batches))
        return StackedRow(self.batch(batches), len(batches))
