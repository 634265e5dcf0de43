"""Per-worker state below a module's attributes: entries of helper objects and dicts, and what is changed in place.

All that the attributes reach is listed once, and listed again when a hook has changed it. After every worker's turn
the list is gone through. What has changed becomes that worker's own, before another worker has met it.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from operator import is_
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric

from lightning_dopt._describing import size_text
from lightning_dopt._engine.module.contents import Contents, OfItems, contents_of
from lightning_dopt._engine.module.overlay import ABSENT, Overlay, rebound
from lightning_dopt._engine.module.reach import ATOMS, holder_of, names_in

SPACE = ":nested"
_COSTLY_BYTES = 2**22
_COSTLY_PLACES = 1000

Place = bool | list[Any]
"""True for an object's contents and False for an entry. For an entry whose key is no text, that key in a list."""


@dataclass(eq=False)
class _Entry:
    """``copy`` is the holder as it was last seen.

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


class _Log:
    """A list that collects. Only its ends are watched, so that a look does not take longer as it grows."""

    def __init__(self, path: str, items: Any, worker: int, known: int) -> None:
        self.path = path
        self.items = items
        self._note(worker, known)

    def _note(self, worker: int | None, known: int) -> None:
        self._worker = worker
        self._length = len(self.items)
        self._ends = {index: self.items[index] for index in (0, *range(known, self._length)) if index < self._length}
        self._versions = self._versions_now()

    def _versions_now(self) -> list[int]:
        return [item._version for item in self._ends.values() if isinstance(item, Tensor) and not item.is_inference()]

    def follow(self, worker: int | None) -> bool:
        """After a turn of ``worker``, or after hooks with None. Says whether it has changed."""
        items = self.items
        is_intact = len(items) >= self._length and all(items[index] is item for index, item in self._ends.items())
        is_written = self._versions != self._versions_now()
        if is_intact and not is_written and len(items) == self._length:
            return False
        is_anothers = None not in (worker, self._worker) and worker != self._worker
        if is_anothers and (is_written if is_intact else self._has_kept_any()):
            raise RuntimeError(
                f"The list `{self.path}` grows in the steps, so the workers of a process share it. But a step has also"
                " changed or removed items that another worker had put there. To give each worker its own, use a"
                " `deque(maxlen=...)`, or assign a new list in the step."
            )
        self._note(worker, self._length if is_intact else max(0, len(items) - 1))
        return True

    def _has_kept_any(self) -> bool:
        """A list that is emptied and filled again carries nothing from one worker to the next."""
        kept = {id(item) for item in self.items}
        return any(id(item) in kept for item in self._ends.values() if not isinstance(item, int | str | None))


def _has_only_grown(contents: Contents) -> bool:
    items = contents.target
    can_collect = isinstance(items, list) or (isinstance(items, deque) and items.maxlen is None)
    return can_collect and len(items) > len(contents.value) and all(map(is_, items, contents.value))


def _shares_storage(tensor: Tensor, other: Tensor) -> bool:
    """Asking a frozen weight for its address would count as a write."""
    return (
        not (tensor.is_sparse or other.is_sparse)
        and type(other.data) is Tensor
        and tensor.untyped_storage() is other.untyped_storage()
    )


def _lies_within(tensor: Tensor, others: Collection[Tensor]) -> bool:
    start = -1 if tensor.is_sparse else tensor.data_ptr()
    return any(0 <= start - other.data_ptr() < other.nbytes for other in others)


class Nested:
    """It keeps its values in one more space of the ``attributes``, so that they are saved and shared as those are.

    Args:
        find: Gives what the attributes reach, but for some objects.

    Attributes:
        dicts: Those that are watched, each with its entries as they were last seen in ``copies``.
        has_more: Whether anything else is watched.
        shares_logs: Whether a list that only grows is all workers'.
        awaited: The saved places that the first hooks of a run may still make. Afterwards it is None.
        is_stale: Whether hooks have brought objects that :meth:`survey` has yet to list.
    """

    def __init__(
        self,
        root: nn.Module,
        attributes: Overlay,
        find: Callable[[Collection[Any]], dict[str, Any]],
        warn: Callable[[str], None],
    ) -> None:
        self._root = root
        self._attributes = attributes
        self._find = find
        self._warn = warn
        self.space: dict[str, Any] = {}
        self.slots: dict[str, _Entry | Contents] = {}
        self.dicts: list[dict[Any, Any]] = []
        self.copies: list[dict[Any, Any]] = []
        self._dict_paths: list[str] = []
        self._contents: dict[str, Contents] = {}
        self._logs: dict[int, _Log] = {}
        self._names: dict[int, str] = {}
        self._aliases: dict[str, str] = {}
        self.metrics: list[Metric] = []
        self.has_more = False
        self.shares_logs = True
        self.is_stale = True
        self.awaited: dict[str, Place] | None = {}
        self._has_warned_of_size = False

    # What there is to watch

    def survey(self, owned: Collection[Tensor], frozen: Mapping[str, Tensor], owners: list[dict[Any, Any]]) -> None:
        """While no worker's own values show. ``owned`` are the tensors that have rows, and need no watching.

        ``frozen`` are the weights of which a worker gets a copy when it writes to one.
        """
        self.is_stale = False
        self._names = names_in(self._root)
        logs = [log.items for log in self._logs.values() if log.items]
        found = self._find(logs)
        self._logs = {key: log for key, log in self._logs.items() if log.items or self._is_among(log, found)}
        self.metrics = [each for each in (*self._root.modules(), *found.values()) if isinstance(each, Metric)]
        holders = {path: holder_of(value) for path, value in found.items() if not isinstance(value, Iterator)}
        known_copies = {id(holder): copy for holder, copy in zip(self.dicts, self.copies, strict=True)}
        dicts = {path: holder for path, holder in holders.items() if isinstance(holder, dict)}
        self._dict_paths = list(dicts)
        self.dicts = list(dicts.values())
        self.copies = [known_copies.get(id(holder)) or dict(dict.items(holder)) for holder in self.dicts]
        self._list_contents(found, owned)
        tensors = {path: each.target for path, each in self._contents.items() if isinstance(each.target, Tensor)}
        self._aliases = {
            p: name for p, each in tensors.items() for name in frozen if _shares_storage(each, frozen[name])
        }
        self._follow_slots(owners)
        self.find_places(self.awaited or {})
        self.has_more = bool(self._contents or self._logs)
        self._warn_of_size()

    @staticmethod
    def _is_among(log: _Log, found: Mapping[str, Any]) -> bool:
        return found.get(log.path) is log.items

    def _list_contents(self, found: Mapping[str, Any], owned: Collection[Tensor]) -> None:
        known = {id(each.target): each for each in self._contents.values()}
        skipped = {*map(id, owned), *self._logs}
        dense = [each for each in owned if each.requires_grad and type(each.data) is Tensor and not each.is_sparse]
        self._contents = {}
        for path, value in found.items():
            if id(value) in skipped or isinstance(value, Iterator):
                continue
            contents = known.get(id(value)) or contents_of(value)
            if contents is not None and not (isinstance(value, Tensor) and _lies_within(value, dense)):
                self._contents[path] = contents

    def _follow_slots(self, owners: list[dict[Any, Any]]) -> None:
        """Let go of what can no longer be reached."""
        copies = {id(holder): copy for holder, copy in zip(self.dicts, self.copies, strict=True)}
        copies |= {id(each.target): each.value for each in self._contents.values()}
        for path, slot in list(self.slots.items()):
            is_removed = path not in self.space and (SPACE, path) not in self._attributes.defaults
            if self.awaited is not None and id(slot.target) not in copies:
                self.awaited[path] = _place_of(self.slots.pop(path))
            elif is_removed or id(slot.target) not in copies:
                del self.slots[path]
                self._attributes.put((SPACE, path), ABSENT)
                for values in (self._attributes.defaults, self._attributes.common, *owners):
                    values.pop((SPACE, path), None)
            elif isinstance(slot, _Entry):
                slot.copy = copies[id(slot.target)]

    def _warn_of_size(self) -> None:
        sizes = {path: each.nbytes for path, each in self._contents.items()}
        sizes |= {path: 64 * len(holder) for path, holder in zip(self._dict_paths, self.dicts, strict=True)}
        if sum(sizes.values()) > _COSTLY_BYTES and not self._has_warned_of_size:
            self._has_warned_of_size = True
            self._warn(
                f"The module's attributes hold about {size_text(sum(sizes.values()))} in arrays and containers, most of"
                f" it in `{max(sizes, key=sizes.__getitem__)}`. Each step looks through that for changes, which costs"
                " time. A frozen parameter, a read-only NumPy array, a tuple and a data set cost none."
            )

    # Looking

    def _rebound_entries(self) -> Iterator[tuple[str, _Entry, Any, Any]]:
        """Each with its path, what it held, and what it holds."""
        if not rebound(self.dicts, self.copies):
            return
        for prefix, holder, copy in zip(self._dict_paths, self.dicts, self.copies, strict=True):
            if not rebound([holder], [copy]):
                continue
            for key in [*copy, *(key for key in holder if key not in copy)]:
                before = copy.get(key, ABSENT)
                if (now := dict.get(holder, key, ABSENT)) is not before:
                    yield f"{prefix}.{self._names.get(id(key), key)}", _Entry(holder, copy, key), before, now
            copy.clear()
            copy.update(dict.items(holder))

    def _changed_contents(self, may_wait: bool) -> list[tuple[str, Contents]]:
        return [(path, each) for path, each in self._contents.items() if each.has_changed(may_wait)]

    def read(self, worker: int | None, may_wait: bool) -> None:
        """Before the attributes are captured for ``worker``, or with None before they are shared."""
        for log in self._logs.values():
            log.follow(worker)
        for path, entry, before, now in self._rebound_entries():
            if worker is not None and before is ABSENT and isinstance(now, list) and self.shares_logs:
                self._add_log(path, now, worker, known=0)
            else:
                self._note(path, entry, before, now, worker)
        for path, contents in self._changed_contents(may_wait):
            self._read_contents(path, contents, worker)

    def _read_contents(self, path: str, contents: Contents, worker: int | None) -> None:
        if worker is not None and path in self._aliases:
            raise RuntimeError(
                f"`{path}` is an alias of the frozen weight `{self._aliases[path]}`, and a step has changed the two."
                " Each worker needs a copy of that weight, which the alias can't follow. Keep the parameter itself."
            )
        before = contents.value
        items = contents.target
        if worker is not None and self.shares_logs and path not in self.slots and _has_only_grown(contents):
            if any(each is items for each in self._find(()).values()):
                del self._contents[path]
                self._add_log(path, items, worker, known=len(before))
            else:  # as after `self.recent.append(x); self.recent = self.recent[-4:]`
                contents.restore()
        elif isinstance(items, list) and len(items) == len(before) and path not in self.slots:
            for index, (old, now) in enumerate(zip(list(before), items, strict=True)):
                if now is not old:
                    before[index] = now
                    self._note(f"{path}.{index}", _Entry(items, before, index), old, now, worker)
        else:
            self._note(path, contents, before, contents.take(), worker)
            self.is_stale |= worker is None and not isinstance(items, Tensor)

    def _add_log(self, path: str, items: Any, worker: int, known: int) -> None:
        self._logs[id(items)] = _Log(path, items, worker, known)
        self.has_more = True

    def _note(self, path: str, slot: _Entry | Contents, before: Any, now: Any, worker: int | None) -> None:
        if worker is None and isinstance(slot, _Entry):
            self.is_stale |= not (isinstance(before, ATOMS) and isinstance(now, ATOMS))
        if worker is not None and path not in self.slots:
            self._add_slot(path, slot, before)
        if path not in self.slots:
            return
        if isinstance(entry := self.slots[path], _Entry):
            if worker is None and entry.collected is not ABSENT:
                self._attributes.put((SPACE, path), before)  # which may have been another worker's
            is_new = before is ABSENT and not isinstance(entry.key, str | Tensor) and self.shares_logs
            collects = worker is not None and (is_new or entry.collected is not ABSENT)
            entry.collected = now if collects else ABSENT
        if now is ABSENT:
            self.space.pop(path, None)
        else:
            self.space[path] = now

    def _add_slot(self, path: str, slot: _Entry | Contents, value: Any) -> None:
        self.slots[path] = slot
        self._attributes.put((SPACE, path), value)
        if (SPACE, path) in self._attributes.defaults:  # the workers' values have come before their place
            self._attributes.defaults[SPACE, path] = value
        if len(self.slots) == _COSTLY_PLACES:
            self._warn(
                f"Steps have changed {_COSTLY_PLACES:,} places below the module's attributes, such as `{path}`. Each"
                " worker has its own value of each, which costs time at every step. To collect values, use a list."
            )

    def peek(self, may_wait: bool) -> tuple[dict[str, Any], bool]:
        """The objects that have changed since :meth:`read`, and whether any list has collected. It notes the latter."""
        changed = {path: each.target for path, each in self._changed_contents(may_wait)}
        grown = {path for path in changed if self.shares_logs and _has_only_grown(self._contents[path])}
        for prefix, holder, copy in zip(self._dict_paths, self.dicts, self.copies, strict=True):
            if not rebound([holder], [copy]):
                continue
            for key in holder.keys() | copy.keys():
                if (now := dict.get(holder, key, ABSENT)) is not copy.get(key, ABSENT):
                    changed[f"{prefix}.{key}"] = now
                    if key not in copy and isinstance(now, list):
                        grown.add(f"{prefix}.{key}")
        followed = [log.follow(None) for log in self._logs.values()]
        return {path: each for path, each in changed.items() if path not in grown}, bool(grown) or any(followed)

    def undo(self, may_wait: bool) -> None:
        """All changes since :meth:`read`, but for what lists have collected."""
        for _, entry, before, now in list(self._rebound_entries()):
            if not (before is ABSENT and isinstance(now, list) and self.shares_logs):
                entry.put(before)
        for path, contents in self._changed_contents(may_wait):
            if path in self.slots or not (self.shares_logs and _has_only_grown(contents)):
                contents.restore()

    def hidden_writes(self) -> list[str]:
        """The tensors on a device that were written to unseen. It waits for the device."""
        return [
            path for path, each in self._contents.items() if each.may_hide_writes() and each.has_changed(may_wait=True)
        ]

    # A worker's values

    def show(self, between_steps: bool) -> None:
        """After the attributes have been shown."""
        for path, slot in self.slots.items():
            otherwise = slot.collected if between_steps and isinstance(slot, _Entry) else ABSENT
            slot.put(self.space.get(path, otherwise))

    def places(self) -> dict[str, Place]:
        """For :meth:`find_places`."""
        return {path: _place_of(slot) for path, slot in self.slots.items()}

    def find_places(self, places: Mapping[str, Place]) -> None:
        """Find the places that another process or an earlier run has learnt of."""
        for path, place in list(places.items()):
            if path in self.slots:
                continue
            if place is True and path in self._contents:
                self._add_slot(path, self._contents[path], self._contents[path].value)
            elif place is not True and (entry := self._entry_at(path, place)) is not None:
                value = entry.copy[entry.key] if isinstance(entry.copy, list) else entry.copy.get(entry.key, ABSENT)
                self._add_slot(path, entry, value)
            elif self.awaited is not None:
                self.awaited[path] = place

    def _entry_at(self, path: str, place: Place) -> _Entry | None:
        holders: dict[str, tuple[Any, Any]]
        holders = {p: (each.target, each.value) for p, each in self._contents.items() if isinstance(each, OfItems)}
        holders |= zip(self._dict_paths, zip(self.dicts, self.copies, strict=True), strict=True)
        prefix = max((each for each in holders if path.startswith(f"{each}.")), key=len, default=None)
        if prefix is None:
            return None
        holder, copy = holders[prefix]
        text = path[len(prefix) + 1 :]
        if isinstance(holder, list):
            return _Entry(holder, copy, int(text)) if text.isdigit() and int(text) < len(holder) else None
        if isinstance(place, list):
            return _Entry(holder, copy, place[0])
        keys: dict[str, Any] = {}
        if not all(isinstance(key, str) for key in holder) or not holder:
            keys = dict(self._root.named_parameters())
        keys |= {str(key): key for key in holder if not isinstance(key, Tensor)}
        return _Entry(holder, copy, keys.get(text, text))


def _place_of(slot: _Entry | Contents) -> Place:
    if isinstance(slot, Contents):
        return True
    parts = slot.key if isinstance(slot.key, tuple) else [slot.key]
    is_plain = all(type(part) in (bool, int, float, str) for part in parts)
    return [slot.key] if is_plain and not isinstance(slot.key, str) else False
