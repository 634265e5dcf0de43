"""Data sets that are tensors, from which all the workers' batches are taken with one index."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from lightning_dopt._structures import filled, outline_of, rows_of, tensors_of


class StackedRow(list[Any]):
    """The workers' batches, which are the rows of ``whole``."""

    def __init__(self, whole: Any, count: int) -> None:
        super().__init__(rows_of(whole, count))
        self.whole = whole

    @classmethod
    def of(cls, batches: Sequence[Any], device: torch.device) -> "StackedRow | None":
        """For a copy to ``device`` that does not block. None unless they are alike, and only tensors on the host."""
        first = batches[0] if len(batches) > 1 else None
        items = first.values() if type(first) is dict else first if type(first) in (list, tuple) else [first]
        if not all(type(item) is Tensor and item.is_cpu and not item.requires_grad for item in items or [None]):
            return None
        if len(set(map(outline_of, batches))) > 1:
            return None
        columns = zip(*map(tensors_of, batches), strict=True)
        stacks = [torch.stack(each, out=_room(each[0], (len(each), *each[0].shape), device)) for each in columns]
        return cls(filled(first, stacks), len(batches))


def _room(like: Tensor, shape: Sequence[int], device: torch.device) -> Tensor:
    """Where ``like`` is. On the host it is pinned, if it is to go to another ``device``."""
    return torch.empty(shape, dtype=like.dtype, device=like.device, pin_memory=like.is_cpu and device.type == "cuda")


def _reads_as(dataset: Any, kind: type) -> bool:
    methods = ("__getitem__", "__getitems__")
    return isinstance(dataset, kind) and all(
        getattr(type(dataset), name, None) is getattr(kind, name, None) and name not in vars(dataset)
        for name in methods
    )


class Tensors:
    """It gives what the loader would, as the loader is now."""

    def __init__(self, tensors: Sequence[Tensor], subsets: Sequence[Any], device: torch.device) -> None:
        self._tensors = tensors
        self._device = device
        self._pins = device.type == "cuda"
        self._subsets = [np.asarray(indices) for indices in subsets]

    @classmethod
    def of(cls, loader: DataLoader[Any], device: torch.device) -> "Tensors | None":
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
        return cls(dataset.tensors, subsets, device)

    def batch(self, indices: Any) -> list[Tensor]:
        """``indices`` may have a row for each of several batches."""
        places = np.asarray(indices)
        for subset in self._subsets:
            places = subset[places]
        if places.size and places.min() < 0:
            places = np.where(places < 0, places + len(self._tensors[0]), places)
        index = torch.from_numpy(places.astype(np.int64).ravel())
        batch = [self._rows(each, index) for each in self._tensors]
        return batch if places.ndim == 1 else [rows.unflatten(0, places.shape) for rows in batch]

    def _rows(self, tensor: Tensor, index: Tensor) -> Tensor:
        if self._pins and tensor.is_cpu and not tensor.requires_grad:
            return torch.index_select(
                tensor, 0, index, out=_room(tensor, (len(index), *tensor.shape[1:]), self._device)
            )
        return tensor.index_select(0, index if tensor.is_cpu else index.to(tensor.device, non_blocking=True))

    def row(self, batches: Sequence[Any]) -> list[Any]:
        if len(batches) == 1 or len(set(map(len, batches))) > 1:
            return list(map(self.batch, batches))
        return StackedRow(self.batch(batches), len(batches))
