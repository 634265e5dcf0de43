"""The shared model and the outer optimizer's state after some round, from which any site can go on."""

import re
from typing import Any, NamedTuple

from torch import Tensor

from lightning_dopt import _plain
from lightning_dopt._changes import difference
from lightning_dopt._engine.sites.packing import Damaged, checksum_of, unpack
from lightning_dopt._engine.sites.store import Store

ROUNDS_APART = 16
"""For each fragment."""
_FILE = re.compile(r"(\d{8})\.[0-9a-f]{16}")


class Snapshot(NamedTuple):
    round: int
    state: dict[str, Any]


def name_of(number: int, content: bytes) -> str:
    """Sites that have the same state give it the same name."""
    return f"{number:08d}.{checksum_of(content)[:16]}"


class Snapshots:
    """``first`` is the name of round 0's. Sites that arrive together each offer one, and only that counts."""

    def __init__(self, store: Store, first: str, most_bytes: int) -> None:
        self._store = store
        self._first = first
        self._most_bytes = most_bytes
        self.latest_bytes = 0
        """The size of the one that was read last."""

    def names(self) -> dict[int, str]:
        """By their rounds, the newest first."""
        files = (name for name in self._store.list("snapshots") if _FILE.fullmatch(name))
        return {int(name[:8]): name for name in sorted(files, reverse=True) if int(name[:8]) or name == self._first}

    def read(self, name: str) -> Snapshot:
        content = self._store.read(f"snapshots/{name}", self._most_bytes)
        if content is None or len(content) > self._most_bytes:
            raise Damaged("is gone" if content is None else "is too large for this model")
        self.latest_bytes = len(content)
        state = unpack(content)
        is_whole = isinstance(state, dict) and state.keys() == {"state", "buffers", "optimizers"}
        if name != name_of(int(name[:8]), content) or not is_whole or _plain.has_classes(state):
            raise Damaged("is not a snapshot")
        return Snapshot(int(name[:8]), state)

    def newest(self, at_least: int) -> Snapshot:
        """That can be read. While one is being read, newer ones may take the place of all."""
        problems = {}
        while untried := [name for number, name in self.names().items() if number >= at_least and name not in problems]:
            try:
                return self.read(untried[0])
            except Damaged as problem:
                problems[untried[0]] = f"snapshots/{untried[0]} {problem}"
        raise Damaged(", and ".join(problems.values()) or "there is none")

    def write(self, number: int, content: bytes) -> None:
        """Two are kept, with all posts since the older."""
        store = self._store
        store.write(f"snapshots/{name_of(number, content)}", content)
        oldest = f"{min(list(self.names())[:2], default=0):08d}"
        for name in store.list("snapshots"):
            if name < oldest:
                store.remove(f"snapshots/{name}")
        store.remove_partial_files("snapshots", oldest)
        for name in store.list("rounds"):
            if name <= oldest:
                store.remove(f"rounds/{name}")


def corrected(now: Any, then: Any, agreed: Any) -> Any:
    """A site's state ``now``, moved by what its own state was short of the ``agreed`` one, some rounds ago."""
    if isinstance(now, dict) and isinstance(then, dict) and isinstance(agreed, dict):
        return {key: corrected(item, then.get(key), agreed.get(key)) for key, item in now.items()}
    are_alike = all(isinstance(each, Tensor) and each.shape == now.shape for each in (now, then, agreed))
    return now + difference(agreed, then) if are_alike and (now.is_floating_point() or now.is_complex()) else now
