"""The tensors inside batches, outputs and attributes."""

import copy
from collections.abc import Callable, Hashable, Iterable, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dopt._plain import leaves


def _is_record(value: Any) -> bool:
    return hasattr(value, "__dict__") and not (callable(value) or isinstance(value, nn.Module))


def map_tensors(value: Any, function: Callable[[Tensor], Any]) -> Any:
    """A copy of the containers, with ``function`` of each tensor. Of other objects only the attributes count."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(item, function) for item in value])
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [map_tensors(item, function) for item in value])
    if isinstance(value, MutableMapping):
        value = copy.copy(value)
        value.update({key: map_tensors(item, function) for key, item in value.items()})
    elif _is_record(value) and any(isinstance(item, Tensor) for item in vars(value).values()):
        value = copy.copy(value)
        vars(value).update({name: function(item) for name, item in vars(value).items() if isinstance(item, Tensor)})
    return value


def tensors_of(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(value, lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
    return found


def samples_in(batch: Any) -> int:
    """The length of its first tensor. A batch without any has as many as it has items."""
    if type(batch) in (list, tuple) and batch and isinstance(batch[0], Tensor) and batch[0].ndim:
        return len(batch[0])
    lengths = (len(tensor) for tensor in tensors_of(batch) if tensor.ndim)
    return next(lengths, None) or sum(1 for _ in leaves(batch))


def filled(value: Any, tensors: Iterable[Tensor]) -> Any:
    """``value`` with these in place of its own tensors."""
    remaining = iter(tensors)
    return map_tensors(value, lambda _: next(remaining))


def outline_of(value: Any) -> Hashable:
    """It is equal for values that differ only in the numbers of their tensors."""
    if isinstance(value, Tensor):
        return (value.shape, value.dtype, value.device) if value.layout == torch.strided else id(value)
    if type(value) is list or isinstance(value, tuple):
        return type(value), *map(outline_of, value)
    if isinstance(value, MutableMapping):
        return type(value), *((key, outline_of(item)) for key, item in value.items())
    if value is None or isinstance(value, int | float | str | bytes):
        return type(value).__name__, value
    if _is_record(value) and any(isinstance(item, Tensor) for item in vars(value).values()):
        plain = Tensor | int | float | str | None
        return type(value), *((k, outline_of(v) if isinstance(v, plain) else id(v)) for k, v in vars(value).items())
    return id(value)


def stack_of(values: Sequence[Any]) -> Any:
    """Values of one outline as one, whose tensors have a row for each."""
    if type(values[0]) is list and all(type(item) is Tensor for item in values[0]):
        return list(map(torch.stack, zip(*values, strict=True)))
    return filled(values[0], map(torch.stack, zip(*map(tensors_of, values), strict=True)))


def rows_of(value: Any, count: int) -> list[Any]:
    """The inverse of :func:`stack_of`."""
    if isinstance(value, Tensor):
        return list(value.unbind())
    columns = [tensor.unbind() for tensor in tensors_of(value)]
    if type(value) is list and len(columns) == len(value) > 0 and all(type(item) is Tensor for item in value):
        return list(map(list, zip(*columns, strict=True)))
    if type(value) is dict and len(columns) == len(value) > 0 and all(type(item) is Tensor for item in value.values()):
        return [dict(zip(value, items, strict=True)) for items in zip(*columns, strict=True)]
    return [filled(value, (column[row] for column in columns)) for row in range(count)]
