"""One iteration of a stream, and the marks from which another run can take it up."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from lightning_dopt._engine.data.inspecting import fingerprint
from lightning_dopt._engine.data.keepers import Keeper
from lightning_dopt._seeds import seed_globals

_STATES_KEPT = 6


@dataclass(frozen=True)
class Mark:
    """A place in a pass: ``taken`` batches from its start. The loader had ``state`` after ``state_at`` of them.

    A pass that is over has an ``end``: it was exhausted, it gave as many batches as its length, or it was cut short.
    """

    epoch: int
    taken: int
    state: Any = None
    state_at: int = 0
    end: Literal["exhausted", "length", "cut"] | None = None


class Reading:
    """``seed_of`` gives the seed under which the batch with that number is made. ``first`` came before ``items``."""

    def __init__(
        self, items: Iterable[Any], keeper: Keeper | None, epoch: int, seed_of: Callable[[int], int], first: int = 0
    ) -> None:
        self.epoch = epoch
        self.taken = first
        self.is_exhausted = False
        self.first_batch: int | None = None
        """The fingerprint of the pass's first."""
        self._items = items
        self._iterator: Iterator[Any] | None = None
        self._keeper = keeper
        self._seed_of = seed_of
        self._ahead: list[Any] = []
        self._states: deque[tuple[int, Any]] = deque(maxlen=_STATES_KEPT)
        self._last_state: Any = None

    def begins_with(self, state: Any) -> None:
        self._states.append((self.taken, state))

    def _next(self) -> Iterator[Any]:
        """One batch, or none."""
        if self._iterator is None:
            seed_globals(self._seed_of(0))
            self._iterator = iter(self._items)
        if self.taken:
            seed_globals(self._seed_of(self.taken))
        try:
            batch = next(self._iterator)
        except StopIteration:
            self.is_exhausted = True
            return
        if not self.taken:
            self.first_batch = fingerprint(batch)
        self.taken += 1
        yield batch

    def _read(self, count: int, keeps: bool = True) -> None:
        goal = self.taken + count
        if self.is_exhausted or count <= 0:
            return
        while self.taken < goal and not self.is_exhausted:
            batches = list(self._next())
            self._ahead += batches if keeps else []
        if self._keeper is not None:
            self._last_state = self._keeper.state()
            if not self.is_exhausted and self._keeper.is_exact:
                self._states.append((self.taken, self._last_state))

    def peek(self, count: int) -> list[Any]:
        for _ in range(count - len(self._ahead)):
            self._read(1)
        return self._ahead[:count]

    def take(self, count: int) -> list[Any]:
        self._read(count - len(self._ahead))
        batches = self._ahead[:count]
        del self._ahead[:count]
        return batches

    def skip(self, count: int) -> None:
        self._read(count - len(self.take(min(count, len(self._ahead)))), keeps=False)

    def close(self) -> None:
        self._iterator = iter(())
        self._ahead = []

    def mark(self, taken: int) -> Mark:
        """A place that has been read past."""
        state_at, state = next((each for each in reversed(self._states) if each[0] <= taken), (0, None))
        return Mark(self.epoch, taken, state, state_at)

    def ending(self, length: int | None) -> Mark:
        """Where it stands if no more is read.

        A loaded state may hold for one pass or for good. So where the next pass depends on which, the mark has a state
        from before the end, and a resume repeats the end.
        """
        end: Any = "exhausted" if self.is_exhausted else "length" if self.taken == length else "cut"
        earlier = self.mark(self.taken - (not self.is_exhausted))
        if self._keeper is not None and earlier.state is not None and (end == "cut" or self._keeper.has_processes):
            return Mark(self.epoch, self.taken, earlier.state, earlier.state_at, end)
        return Mark(self.epoch, self.taken, self._last_state, self.taken + self.is_exhausted, end)
