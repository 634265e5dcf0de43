"""All that can be reached from a module, with a path to each thing."""

import functools
import logging
import types
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric

_LARGEST = 4096  # a longer container is data, such as a vocabulary
_DEEPEST = 6
# Metrics add up over a process's workers, and optimizers are swapped whole.
_CLOSED = (Metric, Optimizer, LRScheduler, Dataset, DataLoader, type, types.ModuleType, logging.Logger)
_MODULE_INTERNALS = {name for name in vars(nn.Module()) if "hook" not in name}
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def holder_of(value: Any) -> dict[Any, Any] | list[Any] | None:
    """The dict or list whose entries are rebound when ``value`` is changed."""
    if isinstance(value, dict | list):
        return value if len(value) <= _LARGEST else None
    closed = isinstance(value, (*_CLOSED, types.FunctionType, types.MethodType))
    fields = None if closed else getattr(value, "__dict__", None)
    return fields if isinstance(fields, dict) and len(fields) <= _LARGEST else None


def hooks_on(tensor: Tensor) -> list[Any]:
    return [hook for name in _TENSOR_HOOKS for hook in (getattr(tensor, name, None) or {}).values()]


def _is_filled(cell: types.CellType) -> bool:
    try:
        return cell.cell_contents is not None
    except ValueError:
        return False


def _children(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, types.MethodType):
        yield "__self__", value.__self__
    elif isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        yield from ((name, cell.cell_contents) for name, cell in cells if _is_filled(cell))
    elif isinstance(value, functools.partial):
        yield from enumerate((value.func, *value.args, *value.keywords.values()))
    elif isinstance(value, list | tuple | deque):
        if len(value) <= _LARGEST:
            yield from enumerate(value)
    elif isinstance(holder := holder_of(value), dict):
        yield from list(holder.items())
    if isinstance(value, Tensor):
        yield from ((f"hook{number}", hook) for number, hook in enumerate(hooks_on(value)))


def reach(module: nn.Module, ignored: Collection[str], closed: Collection[Any]) -> Iterator[tuple[str, Any]]:
    """Parameters, and what the module's attributes lead to. It skips ``ignored`` attributes and ``closed`` objects."""
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    seen = {id(each) for each in (*module.modules(), *closed)}
    queue: deque[tuple[str, Any, int]] = deque((name, p, 0) for name, p in module.named_parameters())
    for prefix, owner in module.named_modules():
        if isinstance(owner, Metric):
            continue
        own = ((k, v) for k, v in vars(owner).items() if k not in ignored and k not in _MODULE_INTERNALS)
        queue.extend((f"{prefix}.{key}".lstrip("."), value, 0) for key, value in own)
    while queue:
        path, value, depth = queue.popleft()
        if value is None or isinstance(value, int | float | str | bytes) or id(value) in seen:
            continue
        seen.add(id(value))
        yield path, value
        if depth == _DEEPEST:
            continue
        for key, child in _children(value):
            if not (isinstance(key, str) and key in ignored):
                queue.append(
                    (f"{path}.{names.get(id(key), key)}", child, 0 if isinstance(child, nn.Module) else depth + 1)
                )
