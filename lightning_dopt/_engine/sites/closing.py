"""When a round may close, from what one site has seen of its folder. All times are that site's own."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from lightning_dopt.sites import NAME

_FILE = re.compile(rf"({NAME})\.(\d{{1,9}})\.(post|notice|expected)(?:-(\d{{1,12}}))?")
_MARGIN = 3
"""A transfer may take this many times what its site has foreseen."""


class Entry(NamedTuple):
    """A file in a round's folder. A notice announces a post. "expected" asks to be waited for, and opens no round."""

    site: str
    life: int
    kind: str
    milliseconds: int | None = None
    """Those that the site needs for its upload, or for the downloads that come before its next step."""

    @property
    def file(self) -> str:
        return f"{self.site}.{self.life}.{self.kind}" + ("" if self.milliseconds is None else f"-{self.milliseconds}")

    @classmethod
    def of(cls, file: str) -> "Entry | None":
        found = _FILE.fullmatch(file)
        return found and cls(found[1], int(found[2]), found[3], int(found[4]) if found[4] else None)


class OpenRound:
    """``members`` are those of the round before.

    Attributes:
        opened: When this site first saw a notice.
        posts: The size of each site's newest post.
    """

    def __init__(self, members: Collection[str], grace: float) -> None:
        self._members = members
        self._grace = grace
        self._seen: dict[Entry, float] = {}
        self._patient_since = 0.0
        self.opened: float | None = None
        self.posts: dict[Entry, int] = {}

    def note(self, listing: Mapping[str, int], now: float) -> None:
        newest: dict[str, tuple[Entry, int]] = {}
        for entry, size in sorted((entry, size) for file, size in listing.items() if (entry := Entry.of(file))):
            self._seen.setdefault(entry, now)
            if entry.kind != "expected" and self.opened is None:
                self.opened = now
            if entry.kind == "post":
                newest[entry.site] = entry, size
        self.posts = dict(newest.values())

    def start_waiting_again(self, now: float) -> None:
        """After the store has failed, which may have held up the others too."""
        self._patient_since = now

    @property
    def missing(self) -> list[str]:
        """Those that are expected, and have not posted."""
        expected = {*self._members, *(entry.site for entry in self._seen)}
        return sorted(expected - {entry.site for entry in self.posts})

    def has_announced(self, site: str) -> bool:
        return any(entry.site == site and entry.kind == "notice" for entry in self._seen)

    def deadline(self) -> float:
        """From when on nobody is waited for: each has had its grace, and as long again."""
        assert self.opened is not None
        missing = self.missing
        if not missing:
            return 0.0
        ends = [max(self.opened, self._patient_since) + 2 * self._grace]
        for entry, seen in self._seen.items():
            if entry.site in missing:
                graces = 1 if entry.kind == "notice" else 2
                needed = _MARGIN * (entry.milliseconds or 0) / 1000
                ends.append(max(seen, self._patient_since) + needed + graces * self._grace)
        return max(ends)
