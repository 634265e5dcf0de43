"""Telling what a hook that runs once in a process does with ``global_rank`` and ``world_size``."""

import inspect
import re
from collections import ChainMap
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import lightning.pytorch as pl
import numpy as np
from torch import Tensor

from lightning_dopt._engine.module.contents import GENERATORS, contents_of

_SUMS = ("all_reduce", "all_gather_into_tensor", "all_gather_single", "all_gather_object")


def _noting(name: str) -> Callable[..., Any]:
    def method(rank: "_Rank", *arguments: Any) -> Any:
        rank.is_label = True
        return getattr(int(rank), name)(*arguments)

    return method


class _Rank(int):
    """A process's rank. It ``is_label`` once it has been tested or printed, which is right for a process."""

    is_label = False
    __eq__ = _noting("__eq__")
    __ne__ = _noting("__ne__")
    __gt__ = _noting("__gt__")
    __bool__ = _noting("__bool__")
    __format__ = _noting("__format__")
    __repr__ = _noting("__repr__")
    __hash__ = int.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


class RankUses:
    """From a hook's first look at the rank to its end, when this is called.

    It watches the module's random generators, and with ``numbers`` those and its tensors too.
    """

    def __init__(self, module: pl.LightningModule, numbers: bool) -> None:
        self._module = module
        self._hook = module._current_fx_name
        self._kinds = (*GENERATORS, int, float, Tensor, np.ndarray) if numbers else GENERATORS
        self._ranks: list[_Rank] = []
        self._before = dict(self._state())
        self._generators = {name: contents_of(x) for name, x in self._before.items() if isinstance(x, GENERATORS)}

    def _state(self) -> Iterator[tuple[str, Any]]:
        for prefix, layer in self._module.named_modules():
            for key, value in (*vars(layer).items(), *layer.named_buffers(recurse=False)):
                if isinstance(value, self._kinds) and not isinstance(value, bool):
                    yield f"{prefix}.{key}".lstrip("."), value

    def watched(self, rank: int) -> int:
        self._ranks.append(_Rank(rank))
        return self._ranks[-1]

    def __call__(self) -> None:
        if all(rank.is_label for rank in self._ranks):
            return
        changed = [name for name, value in self._state() if value is not self._before.get(name)]
        changed += [name for name, each in self._generators.items() if each and each.has_changed(may_wait=False)]
        if changed:
            raise RuntimeError(
                f"`{self._hook}` uses `global_rank` and sets the module's `{changed[0]}`. It runs once for all workers"
                " of a process, so they would get the same. Set that in the module's `on_train_batch_start`, where"
                " `global_rank` is the worker. To test for the first process, use `trainer.is_global_zero`."
            )


def _library_of(function: FunctionType) -> str | None:
    """The installed package that has its file, if any has."""
    found = re.search(r"-packages[/\\]([^/\\]+)", function.__code__.co_filename)
    return found and found[1]


def _function_in(value: Any) -> FunctionType | None:
    value = getattr(value, "__func__", getattr(value, "fget", value))
    return value if inspect.isfunction(value) else None


def _names_in(function: FunctionType | None, owner: Any, seen: set[FunctionType]) -> Iterator[str]:
    """Those in its code in the order of their first use, with those of the user's own functions that it names."""
    if function is None or function in seen:
        return
    seen.add(function)
    names = function.__code__.co_names
    modules = [vars(each) for each in map(function.__globals__.get, names) if inspect.ismodule(each)]
    scope = ChainMap(function.__globals__, *modules)
    for name in names:
        yield name
        callee = _function_in(inspect.getattr_static(owner, name, scope.get(name)))
        if callee is not None and _library_of(callee) in (None, _library_of(function)):
            yield from _names_in(callee, owner, seen)


def sums_and_size_in(owner: Any, hook: str) -> list[str]:
    """The collectives that the hook's code names, and ``world_size``, in their order. Empty without the former."""
    names = list(dict.fromkeys(_names_in(_function_in(getattr(owner, hook)), owner, set())))
    uses = [name for name in names if name in (*_SUMS, "world_size")]
    return uses if set(uses) & set(_SUMS) else []
