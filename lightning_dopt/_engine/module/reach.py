"""All that can be reached from a module, with a path to each thing."""

import functools
import io
import types
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import Metric

# Metrics add up over a process's workers, and optimizers are swapped whole.
_CLOSED = (Metric, Optimizer, LRScheduler, type, types.ModuleType, types.FunctionType, types.MethodType, io.IOBase)
_SURROUNDINGS = (
    *("asyncio", "concurrent", "enum", "logging", "multiprocessing", "pathlib", "queue", "threading", "unittest"),
    *("torch._dynamo", "torch.cuda", "torch.distributed", "torch.fx", "torch.jit", "torch.profiler", "torch.utils"),
    *("lightning", "lightning_dopt", "lightning_fabric", "pytorch_lightning"),
    *("datasets", "litdata", "torchdata"),
    *("matplotlib", "mlflow", "rich", "tensorboard", "tensorboardX", "tqdm", "wandb"),
)
"""Packages whose objects are no state of a module's: threads, compilers, the training loop, data and loggers."""
_MODULE_INTERNALS = {name for name in vars(nn.Module()) if "hook" not in name}
_HOOKS = {name for name in vars(nn.Module()) if "hook" in name}
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
ATOMS = (types.NoneType, int, float, complex, str, bytes)


def _is_closed(value: Any) -> bool:
    kind: Any = type(value)
    return _is_closed_class(kind)


@functools.lru_cache(maxsize=4096)
def _is_closed_class(kind: Any) -> bool:
    if issubclass(kind, _CLOSED):
        return True
    packages = tuple(f"{package}." for package in _SURROUNDINGS)
    homes = [f"{base.__module__}." for base in kind.__mro__ if not base.__name__.endswith("Mixin")]
    return not issubclass(kind, nn.Module) and any(home.startswith(packages) for home in homes)


def holder_of(value: Any) -> dict[Any, Any] | list[Any] | None:
    """The dict or list whose entries are rebound when ``value`` is changed."""
    if isinstance(value, dict | list):
        return value
    fields = None if _is_closed(value) else getattr(value, "__dict__", None)
    return fields if isinstance(fields, dict) else None


def is_iterator(value: Any) -> bool:
    return isinstance(value, Iterator) and not isinstance(value, io.IOBase | nn.Module)


def places_of_iterators(holders: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """In some dicts and lists: the path, the holder and the key of each."""
    for path, holder in holders.items():
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            if not isinstance(value, ATOMS) and is_iterator(value):
                yield f"{path}.{key}".lstrip("."), holder, key


def slots_of(value: Any) -> dict[str, Any]:
    """The attributes that a class with ``__slots__`` keeps in place of a dict."""
    if not hasattr(type(value), "__slots__") or isinstance(value, Tensor) or _is_closed(value):
        return {}
    members = (each for kind in type(value).__mro__ if "__slots__" in vars(kind) for each in vars(kind).values())
    names = [member.__name__ for member in members if isinstance(member, types.MemberDescriptorType)]
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def hooks_on(tensor: Tensor) -> list[Any]:
    return [hook for name in _TENSOR_HOOKS for hook in (getattr(tensor, name, None) or {}).values()]


def _is_filled(cell: types.CellType) -> bool:
    try:
        return cell.cell_contents is not None
    except ValueError:
        return False


def _children(value: Any, closures: bool) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        yield "__self__", value.__self__
    elif isinstance(value, types.FunctionType) and closures:
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        yield from ((name, cell.cell_contents) for name, cell in cells if _is_filled(cell))
    elif isinstance(value, functools.partial) and isinstance(value.func, type) and not closures:
        return  # a factory's arguments
    elif isinstance(value, functools.partial):
        yield from enumerate((value.func, *value.args, *value.keywords.values()))
    elif isinstance(value, list | tuple | deque):
        yield from enumerate(value)
    elif isinstance(value, np.ndarray) and value.dtype == object:
        yield from enumerate(value.flat)
    elif not isinstance(value, Iterator):
        if isinstance(holder := holder_of(value), dict):
            yield from list(holder.items())
        yield from slots_of(value).items()
    if isinstance(value, dict | list | deque) and (fields := getattr(value, "__dict__", None)):
        yield "__dict__", fields
    if isinstance(value, Tensor):
        yield from ((f"hook{number}", hook) for number, hook in enumerate(hooks_on(value)))


def names_in(module: nn.Module) -> dict[int, str]:
    """By its ``id``, the name of each parameter and layer. It stands in a path where that is a dict's key."""
    return {id(each): name for name, each in (*module.named_modules(), *module.named_parameters())}


def reach(
    module: nn.Module,
    ignored: Collection[str],
    closed: Collection[Any],
    closures: bool = True,
) -> Iterator[tuple[str, Any]]:
    """Parameters, and what the module's attributes lead to. It skips ``ignored`` attributes and ``closed`` objects."""
    names = names_in(module)
    seen = {id(each) for each in (*module.modules(), *closed)}
    queue: deque[tuple[str, Any]] = deque(module.named_parameters())
    for prefix, owner in module.named_modules():
        if isinstance(owner, Metric):
            continue
        for key, value in vars(owner).items():
            path = f"{prefix}.{key}".lstrip(".")
            if key in _HOOKS and isinstance(value, dict):
                queue.extend((f"{path}.{number}", hook) for number, hook in enumerate(value.values()))
            elif key not in ignored and key not in _MODULE_INTERNALS:
                queue.append((path, value))
    while queue:
        path, value = queue.popleft()
        if isinstance(value, ATOMS) or id(value) in seen:
            continue
        seen.add(id(value))
        yield path, value
        for key, child in _children(value, closures):
            if not isinstance(child, ATOMS) and not (isinstance(key, str) and key in ignored):
                queue.append((f"{path}.{names.get(id(key), key)}", child))
