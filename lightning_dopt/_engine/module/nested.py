"""Per-worker state below a module's attributes: tensors changed in place, and entries of helper objects.

Looking for it is slow, so it is done only in a run's first steps and after the model changes. What a worker's step is
then seen to change becomes that worker's own, before another worker has met it.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_dopt._changes import same
from lightning_dopt._engine.module.overlay import ABSENT, Overlay, Values
from lightning_dopt._engine.module.reach import holder_of

SPACE = ":nested"
_BYTES_TO_COPY = 2**28


@dataclass(eq=False)
class _Entry:
    holder: Any
    key: Any

    def get(self) -> Any:
        if isinstance(self.holder, list):
            return self.holder[self.key] if self.key < len(self.holder) else ABSENT
        return self.holder.get(self.key, ABSENT)

    def put(self, value: Any) -> None:
        if value is self.get():
            return
        if isinstance(self.holder, list):
            self.holder[self.key : self.key + 1] = [] if value is ABSENT else [value]
        elif value is ABSENT:
            del self.holder[self.key]
        else:
            self.holder[self.key] = value


class _Data:
    """A tensor that stays the same object, and is pointed at each worker's memory."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._value = tensor.data
        self.version = tensor._version

    def get(self) -> Tensor:
        if (self.tensor.data_ptr(), self.tensor.shape) != (self._value.data_ptr(), self._value.shape):
            self._value = self.tensor.data
        return self._value

    def put(self, value: Tensor) -> None:
        self.tensor.data = self._value = value


def _has_tensor(value: Any, depth: int = 3) -> bool:
    if depth and isinstance(value, dict | list | tuple):
        return any(_has_tensor(item, depth - 1) for item in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor)


def _is_plain_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and type(value.data) is Tensor and not (value.is_sparse or value.is_meta)


class _Look:
    """The tensors and holders that are nobody's own, as they are now."""

    def __init__(self, found: Mapping[str, Any], owned: set[int]) -> None:
        self.tensors: dict[str, tuple[Tensor, int, Tensor | None]] = {}
        self.holders = {path: (h, h.copy()) for path, value in found.items() if (h := holder_of(value)) is not None}
        room = _BYTES_TO_COPY
        for path, value in found.items():
            if _is_plain_tensor(value) and id(value) not in owned and not value.is_inference():
                fits = value.nbytes <= room
                if fits:
                    room -= value.nbytes
                self.tensors[path] = value, value._version, value.detach().clone() if fits else None


class Nested:
    """It keeps its values in one more space of the ``attributes``, so that they are saved and shared as those are."""

    def __init__(self, attributes: Overlay, find: Callable[[], dict[str, Any]], warn: Callable[[str], None]) -> None:
        self._attributes = attributes
        self._find = find
        self._warn = warn
        self.space: dict[str, Any] = {}
        self.slots: dict[str, _Entry | _Data] = {}
        self.last_look: _Look | None = None
        self._parameters: Mapping[str, Tensor] = {}
        self._added_by: dict[str, int] = {}

    def show(self, own: Values) -> None:
        """After the attributes have been shown."""
        for path, slot in self.slots.items():
            if isinstance(slot, _Data) and (SPACE, path) not in own:
                default: Any = self._attributes.defaults.setdefault((SPACE, path), self.space[path])
                own[SPACE, path] = default.clone()
                self._attributes.put((SPACE, path), own[SPACE, path])
            slot.put(self.space.get(path, ABSENT))

    def read(self, in_step: bool) -> None:
        """Before the attributes are captured or shared. A write outside a step counts as a new value."""
        for path, slot in self.slots.items():
            value: Any = slot.get()
            if isinstance(slot, _Data):
                value = value if in_step or slot.version == slot.tensor._version else slot.get().clone()
                slot.version = slot.tensor._version
            if value is ABSENT:
                self.space.pop(path, None)
            else:
                self.space[path] = value

    def snapshot(self) -> Callable[[], None]:
        """Returns a call that undoes the changes from now on."""
        slots = [(slot, slot.get()) for slot in self.slots.values()]
        tensors = [slot.tensor for slot, _ in slots if isinstance(slot, _Data)]
        holders = []
        if (look := self.last_look) is not None:
            tensors += [tensor for tensor, _, copy in look.tensors.values() if copy is not None]
            holders = [(holder, holder.copy()) for holder, _ in look.holders.values()]
        values = [tensor.detach().clone() for tensor in tensors]

        def restore() -> None:
            for slot, value in slots:
                slot.put(value)
            for tensor, value in zip(tensors, values, strict=True):
                if tensor.shape == value.shape and all(tensor.stride()):
                    tensor.data.copy_(value)
            for holder, entries in holders:
                for key, before in _changes(holder, entries):
                    if _is_state(holder, entries, key, before, is_parameter=False):
                        _Entry(holder, key).put(before)

        return restore

    def look(self, parameters: Mapping[str, Tensor], owned: Iterable[Any]) -> None:
        """Note how things are before a worker's turn."""
        self._parameters = parameters
        mine = [slot.tensor for slot in self.slots.values() if isinstance(slot, _Data)]
        self.last_look = _Look(self._find(), set(map(id, (*owned, *mine))))

    def compare(self, worker: int, own: Values) -> None:
        """Give the active worker what has changed since :meth:`look`."""
        look = self.last_look
        assert look is not None
        self.last_look = None
        for path, (tensor, version, copy) in look.tensors.items():
            if copy is None and tensor._version != version:
                self._warn_of(path, "is too large to be copied for each worker")
            elif copy is not None and not same(tensor.detach(), copy):
                self._adopt(path, _Data(tensor), copy, own)
        names = {id(parameter): name for name, parameter in self._parameters.items()}
        for prefix, (holder, entries) in look.holders.items():
            for key, before in _changes(holder, entries):
                path = f"{prefix}.{names.get(id(key), key)}"
                if path in self.slots:
                    continue
                if path not in self._added_by and _is_state(holder, entries, key, before, prefix in self._parameters):
                    self._adopt(path, _Entry(holder, key), before, own)
                elif _has_tensor(_Entry(holder, key).get()) and self._added_by.setdefault(path, worker) != worker:
                    self._warn_of(path, "is replaced by one worker's step after another's")

    def _warn_of(self, path: str, why: str) -> None:
        self._warn(
            f"`{path}` {why}, so the workers of a process share it, and the result may depend on the number of"
            " processes. To give each worker its own, make it a buffer, or assign it to an attribute of the module."
        )

    def _adopt(self, path: str, slot: _Entry | _Data, default: Any, own: Values) -> None:
        self.slots[path] = slot
        self._attributes.defaults[SPACE, path] = default
        own[SPACE, path] = slot.get()
        self._attributes.put((SPACE, path), slot.get())

    def forget_lost(self, owners: list[Values]) -> bool:
        """After changes outside a step: let go of what can no longer be reached. Says whether there was any."""
        found = self._find() if self.slots else {}
        known = len(self.slots)
        alive = {id(each) for value in found.values() for each in (value, holder_of(value))}
        for path, slot in list(self.slots.items()):
            if id(slot.tensor if isinstance(slot, _Data) else slot.holder) not in alive:
                del self.slots[path]
                self._attributes.put((SPACE, path), ABSENT)
                for values in (self._attributes.defaults, self._attributes.common, *owners):
                    values.pop((SPACE, path), None)
        return len(self.slots) < known

    def places(self) -> dict[str, bool]:
        """For :meth:`find_places`: each path, and whether it is of a tensor that is changed in place."""
        return {path: isinstance(slot, _Data) for path, slot in self.slots.items()}

    def find_places(self, places: Mapping[str, bool], parameters: Mapping[str, Tensor]) -> None:
        """Find the places that another process or an earlier run has learnt of."""
        missing = {path: in_place for path, in_place in places.items() if path not in self.slots}
        found = self._find() if missing else {}
        for path, in_place in missing.items():
            prefix = max((each for each in found if path.startswith(f"{each}.")), key=len, default="")
            holder = holder_of(found.get(prefix))
            key = path[len(prefix) + 1 :]
            if in_place and _is_plain_tensor(found.get(path)):
                self.slots[path] = _Data(found[path])
            elif not in_place and isinstance(holder, list):
                self.slots[path] = _Entry(holder, int(key))
            elif not in_place and holder is not None:
                known = {str(each): each for each in holder if not isinstance(each, Tensor)}
                self.slots[path] = _Entry(holder, known.get(key, parameters.get(key, key)))
            if path in self.slots:
                self._attributes.put((SPACE, path), self.slots[path].get())


def _changes(holder: Any, entries: Any) -> list[tuple[Any, Any]]:
    """The keys that have been rebound, with what they held. A list that grows or shrinks is a log, and has none."""
    if isinstance(holder, list):
        if len(holder) != len(entries):
            return []
        return [(index, before) for index, before in enumerate(entries) if holder[index] is not before]
    keys = [*entries, *(key for key in holder if key not in entries)]
    return [(key, entries.get(key, ABSENT)) for key in keys if holder.get(key, ABSENT) is not entries.get(key, ABSENT)]


def _is_state(holder: Any, entries: Any, key: Any, before: Any, is_parameter: bool) -> bool:
    """An entry is a worker's state if its container holds tensors.

    New lists and new numeric keys are logs, which workers share.
    """
    if before is ABSENT and (not isinstance(key, str | Tensor) or isinstance(holder[key], list)):
        return False
    return is_parameter or _has_tensor(holder) or _has_tensor(entries)
