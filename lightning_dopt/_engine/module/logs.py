"""Lists that steps add to. Whether one collects or is state shows only when a step does something else to it."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any

from lightning_dopt._engine.module.contents import Contents, Entry, OfEntries, OfItems, contents_of
from lightning_dopt._engine.module.overlay import ABSENT
from lightning_dopt._engine.module.reach import holder_of

_MOST_ITEMS = 10_000


def has_only_grown(contents: Contents) -> bool:
    items = contents.target
    can_collect = isinstance(items, list) or (isinstance(items, deque) and items.maxlen is None)
    return can_collect and len(items) > len(contents.value) and all(map(is_, items, contents.value))


class _FirstItem:
    """Of a list that was filled in one turn, such as a moving average of each weight."""

    def __init__(self, item: Any) -> None:
        holder = holder_of(item)
        self._contents = contents_of(item) or (OfEntries(holder) if isinstance(holder, dict) else None)
        self._changes_left = 1 if isinstance(self._contents, OfEntries) else 0  # a hook may complete a record

    def is_state(self, may_wait: bool) -> bool:
        if self._contents is None or not self._contents.has_changed(may_wait):
            return False
        self._contents.take()
        self._changes_left -= 1
        return self._changes_left < 0


class Log:
    """In a worker's turn the list has that worker's items, as under DDP. Between steps it has those of all.

    Changing it over costs time for each item. So a long one stays as it is between steps, with only its ends watched.

    Attributes:
        entry: Its place in a dict, if a step has put it there. Workers that have not don't find it.
        own: The items of each worker that has added any.
        common: Those of the others.
    """

    def __init__(self, path: str, contents: OfItems, entry: Entry | None = None) -> None:
        self.contents = contents
        self.items = contents.target
        self.entry = entry
        self.common: Any = contents.value if entry is None else ABSENT
        self.own: dict[int, list[Any]] = {}
        self._path = path
        self._all = list(contents.value)
        self._first_items: dict[int, _FirstItem] = {}
        self._ends: dict[int, Any] = {}

    def show(self, worker: int | None) -> None:
        if self._ends:
            return
        items = self._all if worker is None else self.own.get(worker, self.common)
        self.contents.put([] if items is ABSENT else items)
        if self.entry is not None:
            self.entry.put(ABSENT if items is ABSENT else self.items)

    @contextmanager
    def without_collected(self) -> Iterator[None]:
        contents = OfItems(self.items)
        shown = contents.value
        contents.put([] if self.common is ABSENT else self.common)
        try:
            yield
        finally:
            contents.put(shown)

    def adopt(self, items: list[Any], worker: int) -> None:
        """A worker that did not find the list has made one."""
        assert self.entry is not None
        self.items[:] = items
        self.entry.put(self.items)
        self.own[worker] = []

    def has_grown(self) -> bool:
        return len(self.items) > (max(self._ends) + 1 if self._ends else len(self.contents.value))

    def is_rewritten(self) -> bool:
        if self._ends:
            return len(self.items) <= max(self._ends) or any(self.items[i] is not x for i, x in self._ends.items())
        return self.contents.has_changed(may_wait=False) and not has_only_grown(self.contents)

    def undo_rewriting(self) -> None:
        if not self._ends and self.is_rewritten():
            self.contents.restore()

    def follow(self, worker: int | None, may_wait: bool) -> bool:
        """After a turn of ``worker``, or after hooks with None. Says whether it still collects."""
        is_rewritten = self.is_rewritten()
        if is_rewritten and worker is not None:
            return False
        if is_rewritten:
            self._start_again()
        elif not self.has_grown():
            return worker not in self._first_items or not self._first_items[worker].is_state(may_wait)
        elif not self._ends:
            self._take_new_items(worker)
        if self._ends or len(self._all) > _MOST_ITEMS:
            self._watch_ends(worker)
        return True

    def _start_again(self) -> None:
        self._all = self.contents.take()
        self.common = list(self._all)
        self.own = {}
        self._first_items = {}
        self._ends = {}

    def _take_new_items(self, worker: int | None) -> None:
        known = len(self.contents.value)
        now = self.contents.take()
        new = now[known:]
        if worker is None:
            self._all = now
            self.common = new if self.common is ABSENT else self.common + new
            self.own = {each: items + new for each, items in self.own.items()}
            return
        if self.own.get(worker):
            self._first_items.pop(worker, None)
        else:
            self._first_items[worker] = _FirstItem(new[0])
        self._all.extend(new)
        self.own[worker] = now

    def _watch_ends(self, worker: int | None) -> None:
        self.show(None)
        self.own = dict.fromkeys(self.own if worker is None else [*self.own, worker], self._all)
        self._first_items = {}
        self._ends = {index: self.items[index] for index in (0, len(self.items) - 1)}

    def refuse_if_shared(self) -> None:
        """Before it becomes each worker's own."""
        if self._ends and len(self.own) > 1:
            raise RuntimeError(
                f"The list `{self._path}` has grown past {_MOST_ITEMS:,} items, so the workers of a process share it."
                " But a step has now changed or removed items. To give each worker its own, use a"
                " `deque(maxlen=...)`, or a list that has its full length from the start."
            )
