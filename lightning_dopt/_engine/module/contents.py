"""Objects that are changed in place as a whole: tensors, arrays, random generators, sets and queues.

Each stays the one object that the module knows, so its views and aliases hold. A worker's value is copied into it.
"""

import array
import random
from abc import ABC, abstractmethod
from collections import deque
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_dopt._changes import same
from lightning_dopt._engine.module.overlay import ABSENT
from lightning_dopt._engine.module.reach import slots_of

GENERATORS = (torch.Generator, np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random)


class Contents(ABC):
    """``value`` is a copy of what ``target`` held when it was last read or written. Nobody changes that copy."""

    nbytes = 0
    """What each look has to go through."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self.value = self._read()

    def has_changed(self, may_wait: bool) -> bool:
        return self._read() != self.value

    def may_hide_writes(self) -> bool:
        """Whether :meth:`has_changed` can miss one unless it ``may_wait``."""
        return False

    def take(self) -> Any:
        self.value = self._read()
        return self.value

    def put(self, value: Any) -> None:
        if value is not self.value and value is not ABSENT:
            self.value = value
            self.restore()

    @abstractmethod
    def restore(self) -> None:
        """Give ``target`` its ``value``."""

    @abstractmethod
    def _read(self) -> Any: ...


class _OfTensor(Contents):
    """On a device only the version counter is asked, until a write through ``.data`` is found to have gone round it."""

    _goes_round_counter = False

    @override
    def _read(self) -> Tensor:
        self.nbytes = self.target.nbytes if self.target.is_cpu else 0
        self._mark()
        return self.target.detach().clone()

    def _mark(self) -> None:
        self._version = self.target._version
        self._home = self.target.data

    def _has_moved(self) -> bool:
        return (self.target.data_ptr(), self.target.shape) != (self._home.data_ptr(), self._home.shape)

    @override
    def may_hide_writes(self) -> bool:
        return not (self.target.is_cpu or self._goes_round_counter)

    @override
    def has_changed(self, may_wait: bool) -> bool:
        if self.target._version != self._version or self._has_moved():
            return True
        if (self.may_hide_writes() and not may_wait) or same(self.target.data, self.value):
            return False
        self._goes_round_counter = True
        return True

    @override
    def take(self) -> Any:
        if self._has_moved():  # to memory that may be somebody else's
            self.target.data = self.target.data.clone()
        return super().take()

    @override
    def restore(self) -> None:
        home = self._home
        fits = (home.shape, home.dtype) == (self.value.shape, self.value.dtype)
        self.target.data = home.copy_(self.value) if fits else self.value.to(home.device, copy=True)
        self._mark()


class _OfSparseTensor(Contents):
    @override
    def _read(self) -> Tensor:
        self._version = self.target._version
        return self.target.detach().clone()

    @override
    def has_changed(self, may_wait: bool) -> bool:
        return self.target._version != self._version

    @override
    def restore(self) -> None:
        with torch.no_grad():
            self.target.copy_(self.value)
        self._version = self.target._version


class _OfArray(Contents):
    @override
    def _read(self) -> np.ndarray:
        self.nbytes = self.target.nbytes
        return np.array(self.target)

    @override
    def has_changed(self, may_wait: bool) -> bool:
        return np.asarray(self.target).tobytes() != self.value.tobytes()

    @override
    def restore(self) -> None:
        if self.target.shape != self.value.shape:
            self.target.resize(self.value.shape, refcheck=False)
        np.copyto(np.asarray(self.target), self.value)


class _OfTorchGenerator(Contents):
    @override
    def _read(self) -> list[Any]:
        return [self.target.get_state().numpy().tobytes().hex()]

    @override
    def restore(self) -> None:
        self.target.set_state(torch.frombuffer(bytearray.fromhex(self.value[0]), dtype=torch.uint8))


def _as_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _as_lists(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


class _OfNumpyGenerator(Contents):
    @override
    def _read(self) -> Any:
        if isinstance(self.target, np.random.RandomState):
            return _as_lists(self.target.get_state(legacy=False))
        return _as_lists(getattr(self.target, "bit_generator", self.target).state)

    @override
    def restore(self) -> None:
        if isinstance(self.target, np.random.RandomState):
            self.target.set_state(self.value)
        else:
            getattr(self.target, "bit_generator", self.target).state = self.value


class _OfPythonGenerator(Contents):
    @override
    def _read(self) -> Any:
        return self.target.getstate()

    @override
    def restore(self) -> None:
        self.target.setstate(self.value)


class OfItems(Contents):
    """A list, a deque, a set, or an array of Python's."""

    @override
    def _read(self) -> list[Any]:
        self.nbytes = 64 * len(self.target)
        return list(self.target)

    @override
    def has_changed(self, may_wait: bool) -> bool:
        if isinstance(self.target, list | deque):
            return len(self.target) != len(self.value) or not all(map(is_, self.target, self.value))
        return self.target != set(self.value) if isinstance(self.target, set) else list(self.target) != self.value

    @override
    def restore(self) -> None:
        if isinstance(self.target, set):
            self.target.clear()
            self.target.update(self.value)
        elif isinstance(self.target, deque):
            self.target.clear()
            self.target.extend(self.value)
        else:
            del self.target[:]
            self.target.extend(self.value)


class _OfSlots(Contents):
    @override
    def _read(self) -> dict[str, Any]:
        return slots_of(self.target)

    @override
    def has_changed(self, may_wait: bool) -> bool:
        now = self._read()
        return now.keys() != self.value.keys() or any(now[name] is not self.value[name] for name in now)

    @override
    def restore(self) -> None:
        for name in self._read().keys() - self.value.keys():
            object.__delattr__(self.target, name)
        for name, value in self.value.items():
            object.__setattr__(self.target, name, value)


def _is_writable(tensor: Tensor) -> bool:
    is_plain = type(tensor.data) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    if not is_plain or tensor.is_meta or tensor.is_inference() or tensor.is_quantized:
        return False
    is_expanded = any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return not is_expanded


def contents_of(value: Any) -> Contents | None:
    """None if there is nothing that could be changed in this way."""
    if isinstance(value, Tensor) and value.is_sparse and not value.is_inference():
        return _OfSparseTensor(value)
    if isinstance(value, Tensor):
        return _OfTensor(value) if _is_writable(value) else None
    if isinstance(value, np.ndarray):  # a mapped one is a file
        return _OfArray(value) if value.flags.writeable and not isinstance(value, np.memmap) else None
    if isinstance(value, torch.Generator):
        return _OfTorchGenerator(value)
    if isinstance(value, random.Random):
        return None if isinstance(value, random.SystemRandom) else _OfPythonGenerator(value)
    if isinstance(value, GENERATORS):
        return _OfNumpyGenerator(value)
    if isinstance(value, list | deque | set | bytearray | array.array):
        return OfItems(value)
    return _OfSlots(value) if slots_of(value) else None
