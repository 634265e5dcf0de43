"""A rule's own attributes that change while it runs. They are saved, or a resume is refused by their names."""

import io
import types
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_dopt import _plain, arguments
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.module.reach import ATOMS
from lightning_dopt._engine.module.worker_module import WorkerModule
from lightning_dopt._engine.rule import Rule, overrides
from lightning_dopt._engine.workers.rows import Rows
from lightning_dopt.vector import Vector

_LIBRARIES = ("lightning_dopt", "lightning", "pytorch_lightning", "logging")
_VECTOR = "__vector__"
_STATE = "__state_dict__"
_FIELDS = "__fields__"
_KEPT = "__kept__"
"""It stands for what the engine saves, or what belongs to the module."""


class Undeclared:
    """Made when the rule has started. ``unwatched`` are the training loop's own attributes on the rule."""

    def __init__(self, rule: Rule, rows: Rows, module: WorkerModule, unwatched: Collection[str]) -> None:
        self._rule = rule
        self._rows = rows
        self._module = module
        self._looks = 0
        listed = (name for kind in type(rule).__mro__ for name in vars(kind).get("unsaved_attributes", ()))
        self._unwatched = {*unwatched, *rule.unsaved_attributes, *listed}
        self._arguments = arguments.parameters_of(type(rule))
        self._first = {name: mark for name, (mark, _) in self._look().items()}

    def _is_kept(self, value: Any, storages: set[int]) -> bool:
        if isinstance(value, Tensor):
            return not value.is_sparse and value.untyped_storage().data_ptr() in storages
        if isinstance(value, nn.Module):
            return any(value is layer for layer in self._module.root.modules())
        if isinstance(value, Optimizer):
            return any(value is known for known in self._module.optimizers.all)
        if any(value is own for each in self._rows.values.values() for own in each.rows):
            return True
        packages = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
        return not isinstance(value, Vector) and not packages.isdisjoint(_LIBRARIES)

    def _plain_form(self, value: Any, storages: set[int], depth: int = 0) -> Any:
        def inner(item: Any) -> Any:
            return self._plain_form(item, storages, depth + 1)

        if depth > 32:
            raise _plain.NotPlainError("it refers to itself")
        if isinstance(value, ATOMS):
            return value
        if self._is_kept(value, storages):
            return _KEPT
        if isinstance(value, Vector):
            named = inner(value.named)
            return _KEPT if any(isinstance(each, str) for each in named.values()) else {_VECTOR: named}
        if isinstance(value, Optimizer | LRScheduler | nn.Module):
            return {_STATE: dict(value.state_dict())}
        if type(value) is dict:
            return {key: inner(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(inner, value))
        if isinstance(value, types.FunctionType | types.MethodType | partial | type | io.IOBase):
            return _KEPT
        if callable(value) and hasattr(value, "__dict__"):
            return {_FIELDS: inner(vars(value))}
        return value

    def _look(self) -> dict[str, tuple[int, list[Any]]]:
        """For each attribute a number that changes with it, and its plain form in a list if it has one."""
        rows = self._rows
        vectors = [each for store in rows.stores.values() for each in store.rows]
        vectors += [each for member in rows.members for each in (member.buffers, member.replica.weights)]
        storages = {t.untyped_storage().data_ptr() for each in vectors for t in (*each.tensors, *each.separate)}
        found = {}
        self._looks += 1
        for name, value in vars(self._rule).items():
            if name in self._unwatched or (name in self._arguments and not isinstance(value, ATOMS)):
                continue
            try:
                encoded = _plain.encode(self._plain_form(value, storages - {0}), rows.device)
                found[name] = _plain.checksum(encoded), [encoded]
            except _plain.NotPlainError:
                # Nothing shows how far an iterator has come, so it counts as changed.
                found[name] = id(value) + (self._looks if isinstance(value, Iterator) else 0), []
        return found

    def state_dict(self, transport: Transport) -> dict[str, Any]:
        """All processes must call it."""
        changed = {name: each for name, each in self._look().items() if each[0] != self._first.get(name)}
        if overrides(self._rule, "state_dict"):  # which is there for what is not plain
            changed = {name: each for name, each in changed.items() if each[1] and not _plain.has_classes(each[1])}
        marks = transport.from_all({name: mark for name, (mark, _) in changed.items()})
        names = sorted({name for theirs in marks for name in theirs})
        differing = [name for name in names if len({theirs.get(name) for theirs in marks}) > 1]
        own = {name: changed[name][1] for name in differing if name in changed}
        return {
            "common": {name: changed[name][1] for name in names if name not in differing},
            "by_process": transport.from_all(own) if differing else [{}] * transport.size,
            "workers": self._rows.layout.workers,
            "given": {name: self._first.get(name) for name in names if name in self._arguments},
        }

    def load_state_dict(self, state: Mapping[str, Any], transport: Transport) -> None:
        by_process = state["by_process"]
        values = dict(state["common"])
        if (len(by_process), state["workers"]) == (transport.size, self._rows.layout.workers):
            values |= by_process[transport.rank]
            unusable = [name for theirs in (values, *by_process) for name, saved in theirs.items() if not saved]
        else:
            unusable = [name for theirs in by_process for name in theirs]
            # A list with an item for each of a process's workers fits only that layout.
            count = state["workers"] // len(by_process)
            lists = {name: saved[0] for name, saved in values.items() if saved and isinstance(saved[0], list)}
            unusable += [name for name, saved in values.items() if not saved or len(lists.get(name, ())) == count]
        if unusable := sorted(set(unusable) - self._unwatched):
            if overrides(self._rule, "state_dict"):
                values = {name: saved for name, saved in values.items() if name not in unusable}
            else:
                raise ValueError(
                    f"{type(self._rule).__name__} has changed its attribute `{unusable[0]}`, and the checkpoint can't"
                    " give that back here: it has no plain form, or belongs to another layout. Declare it with"
                    " `world.shared_values` or `world.per_worker_values`. If it may start afresh, list it in"
                    " `unsaved_attributes`."
                )
        for name, saved in values.items():
            is_given_anew = name in state["given"] and state["given"][name] != self._first.get(name)
            if name not in self._unwatched and not is_given_anew:
                value = _plain.decode(saved[0], self._rows.device, trusted=True)
                setattr(self._rule, name, _rebuilt(value, getattr(self._rule, name, None)))


def _rebuilt(value: Any, now: Any) -> Any:
    """``value`` with its vectors and objects. Tensors go into those of ``now``, which others may hold."""
    if isinstance(value, str) and value == _KEPT:
        return now
    if isinstance(value, Tensor) and isinstance(now, Tensor) and (now.shape, now.dtype) == (value.shape, value.dtype):
        now.data.copy_(value)
        return now
    if type(value) is dict and _VECTOR in value:
        fits = isinstance(now, Vector) and now.named.keys() == value[_VECTOR].keys()
        return now.load(value[_VECTOR]) if fits else Vector(value[_VECTOR]).clone()
    if type(value) is dict and (_STATE in value or _FIELDS in value):
        if now is None:
            raise ValueError("The rule has made an optimizer, a module or a helper after its `start`. Make it there.")
        if _STATE in value:
            now.load_state_dict(value[_STATE])
        else:
            vars(now).update(_rebuilt(value[_FIELDS], vars(now)))
        return now
    if type(value) is dict:
        return {key: _rebuilt(item, now.get(key) if isinstance(now, dict) else None) for key, item in value.items()}
    if type(value) in (list, tuple):
        olds = now if isinstance(now, list | tuple) and len(now) == len(value) else [None] * len(value)
        return type(value)(map(_rebuilt, value, olds))
    return value


def give_to_parent(rule: Rule, state: Mapping[str, Any]) -> None:
    """After a run in other processes: the numbers and texts that the rule has there, and outlast a run."""
    for name, saved in (state["common"] | state["by_process"][0]).items():
        if hasattr(rule, name) and saved and isinstance(saved[0], ATOMS) and saved[0] != _KEPT:
            setattr(rule, name, saved[0])
