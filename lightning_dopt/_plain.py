"""Arbitrary state as tensors and plain values, which ``torch.load(weights_only=True)`` accepts."""

import argparse
import enum
import pathlib
import pickle
import random
import sys
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lightning_dopt._shards import as_piece, is_sharded, local_of

CPU = torch.device("cpu")
_TAG = "__dopt__"
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float)}
_CONTAINERS = (set, frozenset, Counter, OrderedDict, SimpleNamespace, argparse.Namespace, PackedSequence)
_PATHS = (pathlib.PosixPath, pathlib.WindowsPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)


class NotPlainError(TypeError):
    """The value has no plain form."""


def encode(value: Any, device: torch.device = CPU, copy: bool = True, depth: int = 0) -> Any:
    """``value`` on the host. ``device`` is where its tensors are expected to be."""
    if depth > 32:
        raise NotPlainError("it refers to itself")
    kind = type(value)

    def inner(item: Any) -> Any:
        return encode(item, device, copy, depth + 1)

    if value is None or kind in (bool, int, float, complex, str, bytes, torch.device, torch.dtype, torch.Size):
        return value
    if is_sharded(value):
        if value.ndim and all(
            each.is_shard(0) or size == 1 for each, size in zip(value.placements, value.device_mesh.shape, strict=True)
        ):
            return as_piece(local_of(value).detach().to(CPU, copy=copy), len(value))
        value = value.full_tensor()
    if isinstance(value, Tensor):
        tensor = value.detach().to(CPU, copy=copy)
        tensor = tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)
        return {_TAG: "host", "value": tensor} if value.device == CPU != device else tensor
    if kind in (list, tuple):
        return kind(map(inner, value))
    if kind is dict:
        if not all(isinstance(key, int | float | str | tuple) for key in value):
            raise NotPlainError("its keys are not numbers or strings")
        return {key: inner(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        shape = None if isinstance(value, np.generic) else value.shape
        return {_TAG: "numpy", "value": raw, "dtype": value.dtype.str, "shape": shape}
    if kind is deque:
        return {_TAG: "deque", "maxlen": value.maxlen, "value": inner(list(value))}
    if kind is torch.Generator:
        return {_TAG: "torch generator", "on_host": value.device == CPU, "value": value.get_state()}
    if kind is np.random.Generator:
        return {_TAG: "numpy generator", "value": inner(value.bit_generator.state)}
    if kind in (np.random.RandomState, random.Random):
        return {_TAG: kind.__name__, "value": inner(value.getstate() if kind is random.Random else value.get_state())}
    record = {"class": _name_of(kind)}
    if isinstance(value, enum.Enum):
        return {_TAG: "call", **record, "value": inner(value.value)}
    if isinstance(value, pathlib.PurePath):
        return {_TAG: "call", **record, "value": str(value)}
    if kind in (set, frozenset):
        return {_TAG: "call", **record, "value": inner(list(value))}
    if isinstance(value, tuple):
        return {_TAG: "tuple", **record, "value": inner(tuple(value))}
    if isinstance(value, defaultdict):
        factory = next((name for name, each in _FACTORIES.items() if each is value.default_factory), None)
        if factory is None:
            raise NotPlainError("its default is a function")
        return {_TAG: "defaultdict", "factory": factory, "value": inner(dict(value))}
    if isinstance(value, dict):
        return {_TAG: "dict", **record, "value": inner(dict(value))}
    # Only objects whose whole state is in their attributes: anything else would need its own code run.
    ordinary = kind is SimpleNamespace or (kind.__new__ is object.__new__ and kind.__reduce__ is object.__reduce__)
    if ordinary and not callable(value) and not hasattr(kind, "__setstate__"):
        slots = [slot for cls in kind.__mro__ for slot in getattr(cls, "__slots__", ()) if not slot.startswith("__")]
        fields = {slot: getattr(value, slot) for slot in slots if hasattr(value, slot)}
        return {_TAG: "object", **record, "value": inner(fields | getattr(value, "__dict__", {}))}
    raise NotPlainError(f"{kind.__name__} has no form in tensors and plain values")


def decode(value: Any, device: torch.device = CPU, trusted: bool = False) -> Any:
    """The inverse of :func:`encode`. It imports nothing, and runs no constructor of the user's.

    Unless ``value`` is ``trusted``, it builds only a few standard containers and what torch's safe globals allow.
    """
    if isinstance(value, Tensor):
        return value.to(device, copy=True)
    if type(value) in (list, tuple):
        return type(value)(decode(item, device, trusted) for item in value)
    if not isinstance(value, dict):
        return value
    tag = value.get(_TAG)
    if tag is None:
        return {key: decode(item, device, trusted) for key, item in value.items()}
    if tag == "host":
        return value["value"].clone()
    if tag == "defaultdict":
        return defaultdict(_FACTORIES[value["factory"]], decode(value["value"], device, trusted))
    if tag == "numpy":
        array = np.frombuffer(value["value"].numpy().tobytes(), value["dtype"]).copy()
        return array[0] if value["shape"] is None else array.reshape(value["shape"])
    if tag == "deque":
        return deque(decode(value["value"], device, trusted), value["maxlen"])
    if tag == "torch generator":
        return torch.Generator(CPU if value["on_host"] else device).set_state(value["value"].cpu())
    if tag in ("numpy generator", "RandomState", "Random"):
        return _generator(tag, decode(value["value"]))
    kind = _loaded_class(value["class"]) if trusted else _safe_class(value["class"])
    content = decode(value["value"], device, trusted)
    if tag == "call" and issubclass(kind, enum.Enum | pathlib.PurePath | set | frozenset):
        return kind(content)
    if tag == "tuple":
        return tuple.__new__(kind, content)
    if tag == "dict":
        mapping: Any = dict.__new__(kind)
        for key, item in content.items():
            mapping[key] = item
        return mapping
    instance = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
    for key, item in content.items():
        object.__setattr__(instance, key, item)
    return instance


def _generator(tag: str, state: Any) -> Any:
    generator: Any
    if tag == "Random":
        generator = random.Random()
        generator.setstate(state)
    elif tag == "RandomState":
        generator = np.random.RandomState()
        generator.set_state(state)
    else:
        kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
        generator = np.random.Generator(kinds[state["bit_generator"]]())
        generator.bit_generator.state = state
    return generator


def check_classes(value: Any) -> None:
    """Refuse an encoded ``value`` now if decoding it without trust would."""
    if isinstance(value, dict) and _TAG in value and "class" in value:
        _safe_class(value["class"])
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            check_classes(item)


def has_classes(value: Any) -> bool:
    """Whether an encoded ``value`` holds objects."""
    return any(
        path.endswith(f"/{_TAG}") and leaf in ("call", "tuple", "dict", "object") for path, leaf in leaves(value)
    )


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _is_named(kind: type, name: str) -> bool:
    # A spawned process knows the script as __mp_main__.
    return _name_of(kind).replace("__mp_", "__") == name.replace("__mp_", "__")


def _safe_class(name: str) -> Any:
    allowed = [each[0] if isinstance(each, tuple) else each for each in torch.serialization.get_safe_globals()]
    for kind in (*_CONTAINERS, *_PATHS, *allowed):
        if isinstance(kind, type) and _is_named(kind, name):
            return kind
    raise pickle.UnpicklingError(
        f"The saved state holds an object of class {name.replace(':', '.')}, which safe mode does not build. If you"
        " trust the file, allow the class with `torch.serialization.add_safe_globals`."
    )


def _loaded_class(name: str) -> Any:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type):
        return found
    pending: list[type] = [object]
    seen: set[int] = set()
    while pending:
        kind = pending.pop()
        if _is_named(kind, name):
            return kind
        fresh: list[type] = type.__subclasses__(kind)
        pending += [each for each in fresh if id(each) not in seen]
        seen.update(map(id, fresh))
    raise ValueError(f"The saved state holds an object of class {name}. Import or define that class first.")


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of a plain value, with their paths."""
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, f"{path}/{key}")
    else:
        yield path, value


def checksum(value: Any) -> int:
    """A CRC of the contents of a plain value."""
    total = 0
    for _, leaf in leaves(value):
        if isinstance(leaf, Tensor):
            dense = leaf.detach().to_dense().cpu().contiguous().reshape(-1).clone(memory_format=torch.contiguous_format)
            total = zlib.crc32(dense.view(torch.uint8).numpy().data if dense.numel() else b"", total)
        else:
            total = zlib.crc32(repr(leaf).encode(), total)
    return total


def on_host(tensors: Mapping[str, Tensor], copy: bool = True) -> dict[str, Tensor]:
    """A sharded tensor gives a piece, as in :func:`encode`."""
    # torch.save refuses a complex view beside real views of the same storage.
    return {
        name: encode(t, copy=copy) if is_sharded(t) else t.detach().to("cpu", copy=copy or t.is_complex())
        for name, t in tensors.items()
    }
