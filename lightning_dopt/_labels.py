"""Finding a data set's labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

_KEYS = ("label", "labels", "target", "targets", "y", "class")
_WAY_OUT = "Pass `labels=` with one class for each sample."


def classes_of(dataset: Any, labels: Any = None, way_out: str = _WAY_OUT) -> np.ndarray:
    """Each sample's class."""
    try:
        array = _as_array(_labels_of(dataset) if labels is None else labels)
    except (TypeError, IndexError, ValueError) as error:
        raise ValueError(f"Found no labels in {type(dataset).__name__}: {error}. {way_out}") from error
    if array.ndim == 0 or len(array) != len(dataset):
        raise ValueError(f"There are {array.size} labels for {len(dataset)} samples. {way_out}")
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and array.dtype.kind in "biuf" and ((array != 0).sum(1) == 1).all():
        array = (array != 0).argmax(1)
    if array.ndim != 1 or array.dtype.kind == "O" or (array.dtype.kind == "f" and (array != array.round()).any()):
        raise ValueError(
            f"The labels of {type(dataset).__name__} are not classes: names, integers or one-hot. {way_out}"
        )
    return array


def class_indices(dataset: Any, labels: Any = None) -> np.ndarray:
    """Each sample's class, as its place among the sorted classes."""
    return np.unique(classes_of(dataset, labels), return_inverse=True)[1]


def _as_array(labels: Any) -> np.ndarray:
    if isinstance(labels, Tensor):
        return labels.detach().cpu().double().numpy()
    if isinstance(labels, np.ndarray) and labels.dtype.kind != "O":
        return labels
    return np.array([label.tolist() if isinstance(label, Tensor) else label for label in labels])


def _labels_of(dataset: Any) -> Any:
    if type(dataset).__getitem__ is Subset.__getitem__:
        return _as_array(_labels_of(dataset.dataset))[np.asarray(dataset.indices, dtype=int)]
    if type(dataset) is ConcatDataset:
        return np.concatenate([_as_array(_labels_of(member)) for member in dataset.datasets])
    targets = getattr(dataset, "targets", None)
    # A wrapper may pass on the targets of the larger set that it draws from.
    if targets is not None and len(targets) == len(dataset):
        return targets
    if type(dataset) is TensorDataset and len(dataset.tensors) > 1:
        return dataset.tensors[1]
    return [_label_of(dataset[i]) for i in range(len(dataset))]


def _label_of(sample: Any) -> Any:
    if isinstance(sample, tuple | list) and len(sample) > 1:
        return sample[1]
    for key in _KEYS:
        if isinstance(sample, Mapping) and key in sample:
            return sample[key]
    raise TypeError(f"it has no `targets`, and a sample has no second item and none of the keys {', '.join(_KEYS)}")
