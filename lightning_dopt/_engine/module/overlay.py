"""Per-worker values in ordinary attributes: hidden states, counters, an optimizer's own step count."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from operator import is_
from typing import Any

Key = tuple[str, str]
Values = dict[Key, Any]
ABSENT: Any = object()


def rebound(now: list[dict[str, Any]], before: list[dict[str, Any]]) -> bool:
    """Whether any entry of the dicts is another object than before. It runs for every worker, so in C."""
    if list(map(len, now)) != list(map(len, before)):
        return True
    return not all(map(is_, chain.from_iterable(map(dict.values, now)), chain.from_iterable(map(dict.values, before))))


class Overlay:
    """Watches named dicts. An entry rebound in an owner's turn is its own; one rebound at other times is everyone's."""

    def __init__(self, ignored: Iterable[str]) -> None:
        self._ignored = frozenset(ignored)
        self.spaces: dict[str, dict[str, Any]] = {}
        self._seen: dict[str, dict[str, Any]] = {}
        self.defaults: Values = {}
        """For each entry that some owner has rebound, what the others have."""
        self.common: Values = {}
        """The entries that were rebound for everyone."""

    def watch(self, spaces: dict[str, dict[str, Any]], owners: list[Values]) -> None:
        kept = {name for name, space in spaces.items() if self.spaces.get(name) is space}
        for values in (self.defaults, self.common, *owners):
            for key in [key for key in values if key[0] not in kept]:
                del values[key]
        self.spaces = spaces
        self._seen = {name: dict(space) for name, space in spaces.items()}

    def get(self, key: Key) -> Any:
        return self.spaces[key[0]].get(key[1], ABSENT)

    def put(self, key: Key, value: Any) -> None:
        for space in (self.spaces[key[0]], self._seen[key[0]]):
            if value is ABSENT:
                space.pop(key[1], None)
            else:
                space[key[1]] = value

    def show(self, own: Values) -> None:
        for key, default in self.defaults.items():
            self.put(key, own.get(key, default))

    def _changes(self) -> Iterator[tuple[Key, Any, Any]]:
        if not rebound(list(self.spaces.values()), list(self._seen.values())):
            return
        for name, space in self.spaces.items():
            seen = self._seen[name]
            if len(space) != len(seen) or not all(map(is_, space.values(), seen.values())):
                self._seen[name] = dict(space)
                for entry in (seen.keys() | space.keys()) - self._ignored:
                    before = seen.get(entry, ABSENT)
                    now = space.get(entry, ABSENT)
                    if now is not before:
                        yield (name, entry), before, now

    def capture(self, own: Values) -> None:
        """What was rebound since the last look is ``own``."""
        for key, before, now in self._changes():
            self.defaults.setdefault(key, before)
            own[key] = now

    @contextmanager
    def trying(self, values: Values) -> Iterator[Values]:
        """Show ``values``, and afterwards undo them and all that was rebound. The dict that it gives then has both."""
        before = {key: self.get(key) for key in values}
        result = dict(values)
        for key, value in values.items():
            self.put(key, value)
        try:
            yield result
        finally:
            for key, old, now in list(self._changes()):
                before.setdefault(key, old)
                result[key] = now
            for key, value in before.items():
                self.put(key, value)

    def undoing(self) -> Callable[[], None]:
        """A call that undoes what has been rebound since the last look, also once that has been shared."""
        before = [
            (self.spaces[name], entry, seen.get(entry, ABSENT))
            for name, seen in self._seen.items()
            for entry in (seen.keys() | self.spaces[name].keys()) - self._ignored
            if self.spaces[name].get(entry, ABSENT) is not seen.get(entry, ABSENT)
        ]

        def undo() -> None:
            for space, entry, value in before:
                if value is ABSENT:
                    space.pop(entry, None)
                else:
                    space[entry] = value

        return undo

    def share(self, owners: list[Values], assigned: Iterable[Key] = ()) -> list[Key]:
        """What was rebound since the last look, or ``assigned`` the value that it had, is everyone's. Returns which."""
        keys = [*(key for key, _, _ in self._changes()), *assigned]
        for key in keys:
            self.common[key] = self.get(key)
            if key in self.defaults:
                del self.defaults[key]
                for own in owners:
                    own.pop(key, None)
        return keys

    def adopt(self, values: Values) -> Values:
        """Make saved ``values`` fit to be an owner's."""
        own = {key: value for key, value in values.items() if key[0] in self.spaces}
        for key in own:
            self.defaults.setdefault(key, self.get(key))
        return own
