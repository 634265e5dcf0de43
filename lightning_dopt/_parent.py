"""Objects whose state comes back from a forked or spawned process to the process that started it."""

import os
import tempfile
from typing import Any
from weakref import WeakValueDictionary

import torch
from typing_extensions import Self

_BY_ID: WeakValueDictionary[int, "ReturnsToParent"] = WeakValueDictionary()


class ReturnsToParent:
    """It is known by its ``id`` in the parent, which a fork keeps and a pickle takes along."""

    _id_in_parent = 0

    def __new__(cls, *_: Any, **__: Any) -> Self:
        instance = super().__new__(cls)
        _BY_ID[id(instance)] = instance
        return instance

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_id_in_parent": id(self)}

    def _state_for_parent(self) -> Any:
        raise NotImplementedError

    def _load_from_child(self, state: Any) -> None:
        raise NotImplementedError


class UpdateForParent:
    """An object's state as it is now. Unpickling this in the parent updates the parent's object."""

    def __init__(self, instance: ReturnsToParent, forked: bool) -> None:
        # A file, because the parent reads its pipe only after this process has ended.
        with tempfile.NamedTemporaryFile(suffix=".pt", delete=False) as file:
            torch.save(instance._state_for_parent(), file)
        self._arguments = id(instance) if forked else instance._id_in_parent, file.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _update, self._arguments

    def __deepcopy__(self, _: Any) -> Self:
        return self


def _update(id_in_parent: int, path: str) -> None:
    state = torch.load(path, "cpu", weights_only=False)
    os.remove(path)
    if id_in_parent in _BY_ID:
        _BY_ID[id_in_parent]._load_from_child(state)
