"""Looking at a user's loader from outside: what it is made of, a copy to read, and whether two batches are equal."""

import copy
import functools
import io
import pickle
import types
import uuid
import zlib
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_dopt import _plain
from lightning_dopt._engine.module.contents import GENERATORS, contents_of

_SMALL = 64
_DEPTH = 6
_MOST_PARTS = 2000
_ATOMS = (types.NoneType, int, float, str, bytes, range, np.generic)
_CLOSED = (type, types.ModuleType, io.IOBase, nn.Module, Iterator, Tensor, np.ndarray)


def comes_from(value: Any, package: str) -> bool:
    """Whether its class or a base class is that package's, which need not be installed."""
    return any(kind.__module__.partition(".")[0] == package for kind in type(value).__mro__)


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    """Of a large container, only some."""
    if isinstance(value, types.MethodType):
        return [("self", value.__self__)]
    if isinstance(value, types.FunctionType):
        cells = (cell for cell in value.__closure__ or () if cell != types.CellType())
        return enumerate(cell.cell_contents for cell in cells)
    if isinstance(value, functools.partial):
        return enumerate((value.func, *value.args, *value.keywords.values()))
    if isinstance(value, list | tuple):
        return ((index, value[index]) for index in range(0, len(value), len(value) // _SMALL + 1))
    if isinstance(value, dict):
        return islice(value.items(), _SMALL)
    return [] if isinstance(value, _CLOSED) else list(getattr(value, "__dict__", {}).items())


def parts_of(root: Any, outsiders: Collection[Any] = ()) -> Iterator[tuple[str, Any]]:
    """What its attributes lead to, nearest first, with their paths. It takes a bounded time."""
    seen = set(map(id, outsiders))
    queue = deque([("", root, 0)])
    for _ in range(_MOST_PARTS):
        if not queue:
            return
        path, value, depth = queue.popleft()
        if isinstance(value, _ATOMS):
            yield path, value
        elif id(value) not in seen:
            seen.add(id(value))
            yield path, value
            if depth < _DEPTH:
                queue.extend((f"{path}.{key}", child, depth + 1) for key, child in _children(value))


def _sketch(value: Any) -> Any:
    if isinstance(value, _ATOMS):
        return value
    if isinstance(value, Tensor | np.ndarray):
        samples = value[:: len(value) // _SMALL + 1] if value.ndim else value
        return tuple(value.shape), fingerprint(samples)
    if isinstance(value, GENERATORS) and (contents := contents_of(value)):
        return contents.value
    if comes_from(value, "multiprocessing") or comes_from(value, "ctypes"):
        return getattr(value, "value", None)
    size = len(value) if isinstance(value, list | tuple | dict | set | deque) else None
    return getattr(value, "__qualname__", type(value).__qualname__), size


def outline(root: Any, outsiders: Collection[Any]) -> dict[str, int]:
    """A number for each of its parts, which follows the part's value and is the same in another run."""
    return {path: zlib.crc32(repr(_sketch(value)).encode()) for path, value in parts_of(root, outsiders)}


def twin(value: Any, depth: int = 0) -> Any:
    """A copy whose iteration leaves the original where it is. It shares all that is large."""
    if isinstance(value, GENERATORS):
        return copy.deepcopy(value) if contents_of(value) else value
    if depth < _DEPTH and type(value) in (list, dict) and len(value) <= _SMALL:
        copied = [(key, twin(child, depth + 1)) for key, child in _children(value)]
        return dict(copied) if isinstance(value, dict) else [child for _, child in copied]
    is_stream = isinstance(value, Iterable) and not isinstance(value, (*_CLOSED, Mapping))
    if depth >= _DEPTH or not is_stream or not hasattr(value, "__dict__"):
        return value
    result = copy.copy(value)
    vars(result).update({name: twin(child, depth + 1) for name, child in vars(value).items()})
    if isinstance(result, DataLoader):
        vars(result).update(without_iterator(result))
    return result


def without_iterator(loader: DataLoader[Any]) -> dict[str, Any]:
    """The attributes with which a loader has no processes and no pass under way."""
    idle = {"_iterator": None, "_initial_iter_for_state_dict": False, "next_iter_state": None}  # two are torchdata's
    return {name: value for name, value in idle.items() if name in vars(loader)}


class _ByValue(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return tuple, ((tuple(value.shape), _plain.checksum(value)),)
        if isinstance(value, type | types.FunctionType) and "<" in value.__qualname__:  # pickle can't name it
            return str, (value.__qualname__,)
        return NotImplemented


def fingerprint(batches: Any) -> int:
    """Equal for equal contents, in any process. What can't be pickled equals nothing."""
    pickler = _ByValue(file := io.BytesIO())
    pickler.fast = True  # or it would tell equal objects from identical ones
    try:
        pickler.dump(batches)
    except (pickle.PicklingError, TypeError, ValueError, AttributeError, RuntimeError):
        return uuid.uuid4().int
    return zlib.crc32(file.getbuffer())
