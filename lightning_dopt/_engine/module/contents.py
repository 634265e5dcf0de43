"""Objects that are changed in place as a whole: tensors, arrays, random generators, sets and queues.

Each stays the one object that the module knows, so its views and aliases hold. A worker's value is copied into it.
"""

import array
import random
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_dopt._changes import same
from lightning_dopt._engine.module.overlay import ABSENT, rebound
from lightning_dopt._engine.module.reach import slots_of

GENERATORS = (torch.Generator, np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random)


@dataclass(eq=False)
class Entry:
    """One place in a dict or a list. ``copy`` is that holder as it was last seen.

    A dict may collect under new numbers. Between steps such an entry has the ``collected`` value, whoever gave it.
    """

    target: Any
    copy: Any
    key: Any
    collected: Any = ABSENT

    def put(self, value: Any) -> None:
        for holder in (self.target, self.copy):
            if isinstance(holder, list):
                holder[self.key : self.key + 1] = [] if value is ABSENT else [value]
            elif value is ABSENT:
                holder.pop(self.key, None)
            else:
                holder[self.key] = value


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


class GradientOf:
    """Stands for the gradient of a tensor that is no parameter, such as a learnt temperature."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class _OfGradient(Contents):
    @override
    def _read(self) -> Tensor | None:
        gradient = self._mark()
        return None if gradient is None else gradient.detach().clone()

    def _mark(self) -> Tensor | None:
        self._gradient = self.target.tensor.grad
        self._version = getattr(self._gradient, "_version", None)
        return self._gradient

    @override
    def has_changed(self, may_wait: bool) -> bool:
        gradient = self.target.tensor.grad
        return gradient is not self._gradient or getattr(gradient, "_version", None) != self._version

    @override
    def restore(self) -> None:
        tensor = self.target.tensor
        tensor.grad = None if self.value is None else self.value.to(tensor.device, copy=True)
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


class _OfSeedSequence(Contents):
    @override
    def _read(self) -> int:
        return self.target.n_children_spawned

    @override
    def restore(self) -> None:
        self.target.__init__(**self.target.state | {"n_children_spawned": self.value})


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


class OfEntries(Contents):
    """A dict as a whole."""

    @override
    def _read(self) -> dict[Any, Any]:
        return dict(self.target)

    @override
    def has_changed(self, may_wait: bool) -> bool:
        return rebound([self.target], [self.value])

    @override
    def restore(self) -> None:
        self.target.clear()
        self.target.update(self.value)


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
    if isinstance(value, GradientOf):
        return _OfGradient(value)
    if isinstance(value, np.random.SeedSequence):
        return _OfSeedSequence(value)
    if isinstance(value, torch.Generator):
        return _OfTorchGenerator(value)
    if isinstance(value, random.Random):
        return None if isinstance(value, random.SystemRandom) else _OfPythonGenerator(value)
    if isinstance(value, GENERATORS):
        return _OfNumpyGenerator(value)
    if isinstance(value, list | deque | set | bytearray | array.array):
        return OfItems(value)
    return _OfSlots(value) if slots_of(value) else None


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.device == second.device and same(first.to_dense(), second.to_dense())
    if isinstance(first, np.ndarray):
        return isinstance(second, np.ndarray) and first.tobytes() == second.tobytes()
    if isinstance(first, list) and isinstance(second, list | deque):
        return len(first) == len(second) and all(map(_equal, first, second))
    return first is second or (isinstance(first, int | float | str) and type(first) is type(second) and first == second)


def _is_reset(now: Any, before: Any) -> bool:
    if isinstance(now, list) and isinstance(before, list):
        kept = set(map(id, before))
        return len(set(map(id, now))) == 1 < len(now) or not any(id(item) in kept for item in now)
    if not isinstance(now, Tensor | np.ndarray):
        return True
    flat = (now.to_dense() if isinstance(now, Tensor) else now).reshape(-1)
    return bool((flat == (flat[0] if len(flat) > 1 else 0)).all())


def refuse_partial_change(name: str, before: Any, now: Any, default: Any, others: Sequence[Any]) -> None:
    """A hook has changed one worker's value in place, and the result is to replace the ``others``.

    That is right if they were equal to it, or if the result owes nothing to what was there.
    """
    if _is_reset(now, before) or _equal(now, default) or _equal(now, before):
        return
    if not others or not all(_equal(before, other) for other in others):
        raise RuntimeError(
            f"A hook or a validation step changed `{name}` in place, of which each worker has its own, and saw only"
            " one of those. A reset or a new value that is assigned reaches all. Make other changes in the module's"
            " `on_train_batch_start`, which runs for each, and leave it alone unless `self.training`."
        )
