"""Per-worker state below a module's attributes: entries of helper objects and dicts, and what is changed in place.

All that the attributes reach is listed once, and listed again when a hook has changed it. After every worker's turn
the list is gone through. What has changed becomes that worker's own, before another worker has met it.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric

from lightning_dopt._describing import size_text
from lightning_dopt._engine.module.contents import Contents, Entry, GradientOf, OfItems, contents_of
from lightning_dopt._engine.module.logs import Log, has_only_grown
from lightning_dopt._engine.module.overlay import ABSENT, Overlay, rebound
from lightning_dopt._engine.module.reach import ATOMS, holder_of, is_iterator, names_in, places_of_iterators

SPACE = ":nested"
_COSTLY_BYTES = 2**22
_COSTLY_PLACES = 1000

Place = bool | list[Any]
"""True for an object's contents and False for an entry. For an entry whose key is no text, that key in a list."""


def _shares_storage(tensor: Tensor, other: Tensor) -> bool:
    """Asking a frozen weight for its address would count as a write."""
    return (
        not (tensor.is_sparse or other.is_sparse)
        and type(other.data) is Tensor
        and tensor.untyped_storage() is other.untyped_storage()
    )


def _takes_gradients(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and value.is_leaf


def _lies_within(tensor: Tensor, others: Collection[Tensor]) -> bool:
    start = -1 if tensor.is_sparse else tensor.data_ptr()
    return any(0 <= start - other.data_ptr() < other.nbytes for other in others)


class Nested:
    """It keeps its values in one more space of the ``attributes``, so that they are saved and shared as those are.

    Args:
        find: Gives what the attributes reach.
        on_shared_change: Called with a path and two values, when a hook has changed per-worker state in place.

    Attributes:
        dicts: Those that are watched, each with its entries as they were last seen in ``copies``.
        has_more: Whether anything else is watched.
        shares_logs: Whether a list that only grows is all workers'.
        awaited: The saved places that the first hooks of a run may still make. Afterwards it is None.
        needs_showing: Whether :meth:`show` has anything to do.
        is_stale: Whether hooks have brought objects that :meth:`survey` has yet to list.
    """

    def __init__(
        self,
        root: nn.Module,
        attributes: Overlay,
        find: Callable[[], dict[str, Any]],
        on_shared_change: Callable[[str, Any, Any], None],
        warn: Callable[[str], None],
    ) -> None:
        self._root = root
        self._attributes = attributes
        self._find = find
        self._on_shared_change = on_shared_change
        self._warn = warn
        self.space: dict[str, Any] = {}
        self.slots: dict[str, Entry | Contents] = {}
        self.dicts: list[dict[Any, Any]] = []
        self.copies: list[dict[Any, Any]] = []
        self._dict_paths: list[str] = []
        self._contents: dict[str, Contents] = {}
        self._logs: dict[str, Log] = {}
        self._former_logs: dict[str, Log] = {}
        """Those that have turned out to be state. A worker takes its items from there in its next turn."""
        self._gradients: dict[int, GradientOf] = {}
        self._helpers: dict[int, type] = {}
        self._names: dict[int, str] = {}
        self._aliases: dict[str, str] = {}
        self.iterators: list[tuple[str, Any, Any]] = []
        self.metrics: list[Metric] = []
        self.has_more = False
        self.needs_showing = False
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
        with ExitStack() as stack:
            for log in self._logs.values():
                stack.enter_context(log.without_collected())
            found = self._find()
        paths = {id(value): path for path, value in found.items()}
        self._logs = {paths[id(log.items)]: log for log in self._logs.values() if id(log.items) in paths}
        self.metrics = [each for each in (*self._root.modules(), *found.values()) if isinstance(each, Metric)]
        holders = {path: holder_of(value) for path, value in found.items() if not isinstance(value, Iterator)}
        known_copies = {id(holder): copy for holder, copy in zip(self.dicts, self.copies, strict=True)}
        dicts = {path: holder for path, holder in holders.items() if isinstance(holder, dict)}
        self._helpers = {id(holder): type(found[path]) for path, holder in dicts.items() if holder is not found[path]}
        self.iterators = []
        if any(map(is_iterator, found.values())):
            layers = {name: vars(layer) for name, layer in self._root.named_modules()}
            self.iterators += places_of_iterators(layers | {path: each for path, each in holders.items() if each})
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

    def _list_contents(self, found: Mapping[str, Any], owned: Collection[Tensor]) -> None:
        known = {id(each.target): each for each in self._contents.values()}
        skipped = {*map(id, owned), *(id(log.items) for log in self._logs.values())}
        dense = [each for each in owned if each.requires_grad and type(each.data) is Tensor and not each.is_sparse]
        self._contents = {}
        for path, value in found.items():
            if id(value) in skipped or isinstance(value, Iterator):
                continue
            contents = known.get(id(value)) or contents_of(value)
            if contents is not None and not (isinstance(value, Tensor) and _lies_within(value, dense)):
                self._contents[path] = contents
        learnt = {path: each.target for path, each in self._contents.items() if _takes_gradients(each.target)}
        self._gradients = {id(each): self._gradients.get(id(each), GradientOf(each)) for each in learnt.values()}
        for path, tensor in learnt.items():
            gradient = self._gradients[id(tensor)]
            self._contents[f"{path}.grad"] = known.get(id(gradient)) or contents_of(gradient)  # type: ignore[assignment]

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
                self._former_logs.pop(path, None)
                self._attributes.put((SPACE, path), ABSENT)
                for values in (self._attributes.defaults, self._attributes.common, *owners):
                    values.pop((SPACE, path), None)
            elif isinstance(slot, Entry):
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

    def _rebound_entries(self) -> Iterator[tuple[str, Entry, Any, Any]]:
        """Each with its path, what it held, and what it holds."""
        if not rebound(self.dicts, self.copies):
            return
        for prefix, holder, copy in zip(self._dict_paths, self.dicts, self.copies, strict=True):
            if not rebound([holder], [copy]):
                continue
            for key in [*copy, *(key for key in holder if key not in copy)]:
                before = copy.get(key, ABSENT)
                if (now := dict.get(holder, key, ABSENT)) is not before:
                    yield f"{prefix}.{self._names.get(id(key), key)}", Entry(holder, copy, key), before, now
            copy.clear()
            copy.update(dict.items(holder))

    def _changed_contents(self, may_wait: bool) -> list[tuple[str, Contents]]:
        return [(path, each) for path, each in self._contents.items() if each.has_changed(may_wait)]

    def read(self, worker: int | None, may_wait: bool) -> None:
        """Before the attributes are captured for ``worker``, or with None before they are shared."""
        for path, entry, before, now in list(self._rebound_entries()):
            if self._takes_new_list(path, entry, before, now, worker):
                continue
            if path in self._logs and self._logs[path].entry is not None:
                self._end_log(path, worker)
            self._note(path, entry, before, now, worker)
        for path, contents in self._changed_contents(may_wait):
            self._read_contents(path, contents, worker)
        for path in [path for path, log in self._logs.items() if not log.follow(worker, may_wait)]:
            self._end_log(path, worker)

    def _read_contents(self, path: str, contents: Contents, worker: int | None) -> None:
        if worker is not None and path in self._aliases:
            raise RuntimeError(
                f"`{path}` is an alias of the frozen weight `{self._aliases[path]}`, and a step has changed the two."
                " Each worker needs a copy of that weight, which the alias can't follow. Keep the parameter itself."
            )
        before = contents.value
        items = contents.target
        if worker is not None and self.shares_logs and path not in self.slots and has_only_grown(contents):
            assert isinstance(contents, OfItems)
            del self._contents[path]
            self._add_log(path, contents, None)
        elif isinstance(items, list) and len(items) == len(before) and path not in self.slots:
            for index, (old, now) in enumerate(zip(list(before), items, strict=True)):
                if now is not old:
                    before[index] = now
                    self._note(f"{path}.{index}", Entry(items, before, index), old, now, worker)
        else:
            now = contents.take()
            if worker is None and (SPACE, path) in self._attributes.defaults:
                self._on_shared_change(path, before, now)
            self._note(path, contents, before, now, worker)
            self.is_stale |= worker is None and not isinstance(items, Tensor)

    def _takes_new_list(self, path: str, entry: Entry, before: Any, now: Any, worker: int | None) -> bool:
        """As after ``self.outputs.setdefault(name, []).append(x)``."""
        is_new_list = before is ABSENT and type(now) is list and path not in self.slots
        if worker is None or not (is_new_list and self.shares_logs):
            return False
        if path not in self._logs:
            self._add_log(path, OfItems([]), entry)
        self._logs[path].adopt(now, worker)
        return True

    def _add_log(self, path: str, contents: OfItems, entry: Entry | None) -> None:
        self._logs[path] = Log(path, contents, entry)
        self.has_more = True
        self.needs_showing = True

    def _end_log(self, path: str, worker: int | None) -> None:
        """A hook has replaced it, or a step has shown that it is state."""
        log = self._logs.pop(path)
        if worker is None:
            return
        log.refuse_if_shared()
        self._former_logs[path] = log
        self._add_slot(path, log.entry or log.contents, log.common)
        if log.entry is None:
            self._contents[path] = log.contents
            self.space[path] = log.contents.take()
            self._warn_of_size()
        else:
            self.space[path] = log.items
            self.is_stale = True
        log.own.pop(worker, None)

    def _note(self, path: str, slot: Entry | Contents, before: Any, now: Any, worker: int | None) -> None:
        if worker is None and isinstance(slot, Entry):
            self.is_stale |= not (isinstance(before, ATOMS) and isinstance(now, ATOMS))
        if worker is not None and path not in self.slots:
            self._add_slot(path, slot, before)
        if path not in self.slots:
            return
        if worker is None:
            self._former_logs.pop(path, None)
        if isinstance(entry := self.slots[path], Entry):
            if worker is None and entry.collected is not ABSENT:
                self._attributes.put((SPACE, path), before)  # which may have been another worker's
            is_new = before is ABSENT and not isinstance(entry.key, str | Tensor) and self.shares_logs
            collects = worker is not None and (is_new or entry.collected is not ABSENT)
            entry.collected = now if collects else ABSENT
        if now is ABSENT:
            self.space.pop(path, None)
        else:
            self.space[path] = now

    def _add_slot(self, path: str, slot: Entry | Contents, value: Any) -> None:
        self.slots[path] = slot
        self.needs_showing = True
        self._attributes.put((SPACE, path), value)
        if (SPACE, path) in self._attributes.defaults:  # the workers' values have come before their place
            self._attributes.defaults[SPACE, path] = value
        if len(self.slots) == _COSTLY_PLACES:
            self._warn(
                f"Steps have changed {_COSTLY_PLACES:,} places below the module's attributes, such as `{path}`. Each"
                " worker has its own value of each, which costs time at every step. To collect values, use a list."
            )

    def peek(self, may_wait: bool) -> tuple[dict[str, Any], bool]:
        """The objects that have changed since :meth:`read`, and whether any list has collected."""
        changed = {path: each.target for path, each in self._changed_contents(may_wait)}
        grown = {path for path in changed if self.shares_logs and has_only_grown(self._contents[path])}
        for prefix, holder, copy in zip(self._dict_paths, self.dicts, self.copies, strict=True):
            if not rebound([holder], [copy]):
                continue
            for key in holder.keys() | copy.keys():
                if (now := dict.get(holder, key, ABSENT)) is not copy.get(key, ABSENT):
                    changed[f"{prefix}.{key}"] = now
                    if key not in copy and isinstance(now, list):
                        grown.add(f"{prefix}.{key}")
        changed |= {path: log.items for path, log in self._logs.items() if log.is_rewritten()}
        has_collected = bool(grown) or any(log.has_grown() for log in self._logs.values())
        return {path: each for path, each in changed.items() if path not in grown}, has_collected

    def undo(self, worker: int | None, may_wait: bool) -> None:
        """All changes since :meth:`read`, but for what lists have collected."""
        for path, entry, before, now in list(self._rebound_entries()):
            if not self._takes_new_list(path, entry, before, now, worker):
                entry.put(before)
        for log in self._logs.values():
            log.undo_rewriting()
            if log.has_grown():
                log.follow(worker, may_wait)
        for path, contents in self._changed_contents(may_wait):
            if path in self.slots or not (self.shares_logs and has_only_grown(contents)):
                contents.restore()

    def hidden_writes(self) -> list[str]:
        """The tensors on a device that were written to unseen. It waits for the device."""
        return [
            path for path, each in self._contents.items() if each.may_hide_writes() and each.has_changed(may_wait=True)
        ]

    # A worker's values

    def show(self, worker: int | None) -> None:
        """After the attributes have been shown: those of ``worker`` in its turn, or with None between steps."""
        for path, log in self._former_logs.items():
            if worker in log.own and self.space.get(path, ABSENT) is log.common:
                self.space[path] = log.own[worker]
        for path, slot in self.slots.items():
            otherwise = slot.collected if worker is None and isinstance(slot, Entry) else ABSENT
            slot.put(self.space.get(path, otherwise))
        for log in self._logs.values():
            log.show(worker)

    def has_items_of(self, worker: int) -> bool:
        """Whether it has put any into a list, which only this process can then show it."""
        return any(worker in log.own for log in (*self._logs.values(), *self._former_logs.values()))

    def own_entries(self) -> Iterator[tuple[str, Entry, type | None]]:
        """Each with its path, and the class of the helper whose attribute it is."""
        for path, slot in self.slots.items():
            if isinstance(slot, Entry):
                yield path, slot, self._helpers.get(id(slot.target))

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

    def _entry_at(self, path: str, place: Place) -> Entry | None:
        holders: dict[str, tuple[Any, Any]]
        holders = {p: (each.target, each.value) for p, each in self._contents.items() if isinstance(each, OfItems)}
        holders |= zip(self._dict_paths, zip(self.dicts, self.copies, strict=True), strict=True)
        prefix = max((each for each in holders if path.startswith(f"{each}.")), key=len, default=None)
        if prefix is None:
            return None
        holder, copy = holders[prefix]
        text = path[len(prefix) + 1 :]
        if isinstance(holder, list):
            return Entry(holder, copy, int(text)) if text.isdigit() and int(text) < len(holder) else None
        if isinstance(place, list):
            return Entry(holder, copy, place[0])
        keys: dict[str, Any] = {}
        if not all(isinstance(key, str) for key in holder) or not holder:
            keys = dict(self._root.named_parameters())
        keys |= {str(key): key for key in holder if not isinstance(key, Tensor)}
        return Entry(holder, copy, keys.get(text, text))


def _place_of(slot: Entry | Contents) -> Place:
    if isinstance(slot, Contents):
        return True
    parts = slot.key if isinstance(slot.key, tuple) else [slot.key]
    is_plain = all(type(part) in (bool, int, float, str) for part in parts)
    return [slot.key] if is_plain and not isinstance(slot.key, str) else False
