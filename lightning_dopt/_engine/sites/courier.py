"""A site's traffic with the store, in threads of its first process. Training only looks at what has arrived."""

import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

from lightning_dopt._engine.sites import joining, snapshots
from lightning_dopt._engine.sites.closing import Entry, OpenRound
from lightning_dopt._engine.sites.packing import Damaged, checksum_of, pack
from lightning_dopt._engine.sites.posts import Post, Shape, most_bytes, refuse_size
from lightning_dopt._engine.sites.record import Commit, Plan, commit_file, round_folder
from lightning_dopt._engine.sites.snapshots import Snapshot, Snapshots
from lightning_dopt._engine.sites.store import Closed, Store, StoreError
from lightning_dopt.sites import Sites

_STAGGER = 0.3
"""The seconds that a site leaves to each one before it to write a commit, since losing that race is slow."""
_AHEAD = 2
"""The most rounds that wait in memory for training to take them."""
_SECONDS_BETWEEN_NOTICES = 60


class News(IntEnum):
    """Of the round that training is to take next."""

    NONE = 0
    UNKNOWN = 1
    OVERDUE = 2
    CLOSED = 3
    LOST = 4
    """Its posts are gone, and ``snapshot`` is the way on."""
    DRIFTED = 5
    FAILED = 6


class ClosedRound(NamedTuple):
    """``own`` is the checksum of what this process has posted."""

    commit: Commit
    posts: list[Post]
    own: str | None


class Courier:
    """Attributes:
    snapshot: What training is to go on from.
    drift: This site's state at the latest snapshot, and the snapshot's, if they differ.
    """

    def __init__(self, sites: Sites, patience: float) -> None:
        self.store = Store(sites.url, sites.storage_options, patience)
        self.snapshot: Snapshot | None = None
        self.drift: tuple[dict[str, Any], dict[str, Any]] | None = None
        self._sites = sites
        self._patience = patience
        self._changed = threading.Condition()
        self._wake = threading.Event()
        self._threads: list[threading.Thread] = []
        self._error: BaseException | None = None
        self._closed: dict[int, ClosedRound] = {}
        self._open: tuple[int, OpenRound] | None = None
        self._own: dict[int, bytes] = {}
        self._posted = (0, 0.0)
        """The latest round that training has posted for, and when."""
        self._seconds_per_byte = 0.0
        self._state_then: Snapshot | None = None
        self._told_at = 0.0

    # Threads

    def _in_background(self, call: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            try:
                with suppress(Closed):
                    call()
            except BaseException as error:
                self._error = self._error or error
            self._tell_training()

        self._threads = [thread for thread in self._threads if thread.is_alive()]
        self._threads.append(threading.Thread(target=run, name="lightning_dopt-sites", daemon=True))
        self._threads[-1].start()
        return self._threads[-1]

    def _tell_training(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def close(self) -> None:
        self.store.closed.set()
        self._wake.set()
        deadline = time.monotonic() + 2  # a call on a dead link may hang for longer
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    # What training calls

    def begin(self, life: int, plan: Plan, shapes: list[Shape], files: Snapshots, after: int | None) -> None:
        """Follow the run from the round ``after`` that, or else from its newest snapshot."""
        self._life = life
        self._plan = plan
        self._shapes = shapes
        self._snapshots = files
        self._in_background(partial(self._follow, after))

    def news(self, number: int, may_correct: bool = False) -> News:
        if self._error is not None:
            raise self._error
        if number in self._closed:
            return News.CLOSED
        if self.snapshot is not None:
            return News.LOST
        if self.drift is not None and may_correct:
            return News.DRIFTED
        if (current := self._open) is None or current[0] != number:
            return News.UNKNOWN
        opened = current[1].opened
        return News.OVERDUE if opened is not None and time.monotonic() - opened >= self._sites.grace else News.NONE

    def wait(self, number: int, until: tuple[News, ...], since: float, is_signalled: bool) -> News:
        """For a second at most. It raises if training has waited too long, and says for whom.

        A signal ends only a wait that is overdue. After any other, the site can stop cleanly at the end of its step.
        """
        with self._changed:
            self._changed.wait_for(lambda: self.news(number) in until, 1)
        if (news := self.news(number)) in until:
            return news
        waited = time.monotonic() - since
        if waited > self._patience:
            raise StoreError(f"{self._describe_wait(number)} It has waited for {waited:.0f} s, which is the `timeout`.")
        if waited > min(3 * self._sites.grace + 1, self._patience / 2):
            if is_signalled:
                raise StoreError(f"{self._describe_wait(number)} A signal has ended the wait after {waited:.0f} s.")
            if time.monotonic() - self._told_at > _SECONDS_BETWEEN_NOTICES:
                self._told_at = time.monotonic()
                warnings.warn(self._describe_wait(number), stacklevel=2)
        return news

    def _describe_wait(self, number: int) -> str:
        who = f"The site {self._sites.name!r} waits for"
        current = self._open
        if self.store.trouble or current is None or current[0] != number or not current[1].posts:
            return f"{who} the store {self.store.url}, in round {number}. ({self.store.trouble or 'It is slow.'})"
        posted = sorted(entry.site for entry in current[1].posts)
        return (
            f"{who} {', '.join(current[1].missing) or 'more sites'} in round {number} of {self.store.url}. The `quorum`"
            f" is {self._sites.quorum}, and only {', '.join(posted)} {'has' if len(posted) == 1 else 'have'} posted."
        )

    def take(self, number: int) -> ClosedRound:
        self._wake.set()
        return self._closed.pop(number)

    def take_snapshot(self) -> Snapshot:
        snapshot, self.snapshot = self.snapshot, None
        assert snapshot is not None
        self._wake.set()
        return snapshot

    def post(self, number: int, value: dict[str, Any]) -> None:
        self._posted = number, time.monotonic()
        self._in_background(partial(self._upload, number, value))

    def keep(self, state: Snapshot, writes: bool) -> None:
        """This site's state where a snapshot is due. It ``writes`` that, or else compares it with the one written."""
        self.drift = None
        self._state_then = None if writes else state
        if writes:
            self._in_background(lambda: self._snapshots.write(state.round, pack(state.state)))

    def note_transfer(self, size: int, seconds: float) -> None:
        self._seconds_per_byte = seconds / size

    # In the background

    def _shapes_of(self, number: int) -> list[Shape]:
        return [self._shapes[fragment] for fragment in self._plan.fragments_of(number)]

    def _announce(self, number: int, kind: str, size: int = 0) -> None:
        entry = Entry(self._sites.name, self._life, kind, round(1000 * size * self._seconds_per_byte))
        self.store.write(f"{round_folder(number)}/{entry.file}")

    def _require_name(self) -> None:
        if max(joining.lives_of(self.store, self._sites.name), default=0) > self._life:
            raise RuntimeError(
                f"A newer process has taken the name {self._sites.name!r} in {self.store.url}, so this one ends. Each"
                " site needs a name of its own."
            )

    def _upload(self, number: int, value: dict[str, Any]) -> None:
        self._require_name()
        self._announce(number, "notice", most_bytes(self._shapes_of(number)))
        self._own[number] = content = pack(value)
        began, failures = time.monotonic(), self.store.failures
        self.store.write(f"{round_folder(number)}/{Entry(self._sites.name, self._life, 'post').file}", content)
        if self.store.failures == failures:
            self.note_transfer(len(content), time.monotonic() - began)
        self._wake.set()
        try:
            Post.of(content, self._life, number, self._shapes_of(number))
        except Damaged as problem:
            raise RuntimeError(
                f"The post of {self._sites.name!r} for round {number} {problem}, so the other sites leave it out. Start"
                " this site again, with a lower learning rate or gradient clipping if it recurs."
            ) from None

    def _pause(self, seconds: float) -> None:
        self._wake.wait(seconds)
        self._wake.clear()
        if self.store.closed.is_set():
            raise Closed

    def _follow(self, after: int | None) -> None:
        number = self._go_to_snapshot(0, "No site can start") if after is None else after
        while number < self._plan.last:
            before = Commit.read(self.store, number) if number else None
            with suppress(Damaged):
                while number < self._plan.last:
                    before = self._follow_round(number + 1, before)
                    number += 1
                return
            number = self._go_to_snapshot(number + 1, self._unreadable)

    def _go_to_snapshot(self, at_least: int, cause: str) -> int:
        began = time.monotonic()
        try:
            snapshot = self._snapshots.newest(at_least)
        except Damaged as problem:
            raise StoreError(f"{cause}, and no snapshot in {self.store.url} leads further: {problem}.") from None
        if not self._seconds_per_byte:
            self.note_transfer(self._snapshots.latest_bytes, time.monotonic() - began)
        self._state_then = self.drift = None
        self.snapshot = snapshot
        self._tell_training()
        while self.snapshot is not None:
            self._pause(1)
        self._closed.clear()
        return snapshot.round

    def _follow_round(self, number: int, before: Commit | None) -> Commit:
        """Until it has closed. It raises ``Damaged`` if a post that the commit lists can't be read."""
        while len(self._closed) >= _AHEAD:
            self._pause(1)
        name = self._sites.name
        seen = OpenRound(before.sites if before else (), self._sites.grace)
        is_expected = before is not None and name in before.sites
        posts: dict[Entry, Post | str] = {}
        failures = self.store.failures
        closable_since = None
        while (commit := Commit.read(self.store, number)) is None:
            if not is_expected and (not self._closed or self._posted[0] == number - 1):  # else training is held up
                self._announce(number, "expected")
                is_expected = True
            asked = time.monotonic()
            seen.note(self.store.list(round_folder(number)), time.monotonic())
            if failures != self.store.failures:
                failures = self.store.failures
                seen.start_waiting_again(time.monotonic())
            self._open = number, seen
            self._tell_training()
            self._read_posts(number, {entry: size for entry, size in seen.posts.items() if entry not in posts}, posts)
            sound = {entry.site: post for entry in seen.posts if isinstance(post := posts[entry], Post)}
            if len(sound) >= self._sites.quorum and asked >= seen.deadline():
                closable_since = closable_since or asked
                if asked - closable_since >= _STAGGER * sum(other < name for other in sound):
                    self.store.create(commit_file(number), self._commit(number, seen, posts).to_bytes())
                    continue
            self._compare_with_snapshot()
            idle = min(self._sites.grace / 4, 2)
            is_waited_for = self._posted[0] == number
            self._pause(min(0.002 + (time.monotonic() - self._posted[1]) / 10, idle / 2) if is_waited_for else idle)
        self._deliver(commit, posts)
        return commit

    def _read_posts(self, number: int, sizes: dict[Entry, int], posts: dict[Entry, Post | str]) -> None:
        """Each becomes a post, or the reason why it is none."""
        shapes = self._shapes_of(number)
        own = Entry(self._sites.name, self._life, "post")
        size = sum(min(size, most_bytes(shapes)) for entry, size in sizes.items() if entry != own)
        if size * self._seconds_per_byte > self._sites.grace / 2 and number < self._plan.last:
            self._announce(number + 1, "expected", size)
        for entry, size in sizes.items():
            try:
                refuse_size(size, shapes)
                content = self._own.get(number) if entry == own else None
                content = content or self.store.read(f"{round_folder(number)}/{entry.file}", most_bytes(shapes))
                posts[entry] = Post.of(content, entry.life, number, shapes)
            except Damaged as problem:
                posts[entry] = str(problem)

    def _commit(self, number: int, seen: OpenRound, posts: dict[Entry, Post | str]) -> Commit:
        found = {entry.site: posts[entry] for entry in seen.posts}
        absent = {site: "was late" if seen.has_announced(site) else "was missing" for site in seen.missing}
        absent |= {site: f"sent a post that {post}" for site, post in found.items() if isinstance(post, str)}
        members = {site: post.member for site, post in found.items() if isinstance(post, Post)}
        fragment, *others = self._plan.fragments_of(number)
        step = self._plan.step_of(number)
        return Commit(number, None if others else fragment, step, members, absent, number == self._plan.last)

    def _deliver(self, commit: Commit, posts: dict[Entry, Post | str]) -> None:
        number = commit.round
        listed = {Entry(site, member.life, "post"): member for site, member in commit.sites.items()}
        unread = {entry: member.bytes for entry, member in listed.items() if not isinstance(posts.get(entry), Post)}
        self._read_posts(number, unread, posts)
        sound = []
        for entry, member in listed.items():
            if not isinstance(post := posts[entry], Post) or post.member != member:
                problem = post if isinstance(post, str) else "is not the one that was committed"
                self._unreadable = f"The post {round_folder(number)}/{entry.file} {problem}"
                raise Damaged(self._unreadable)
            sound.append(post)
        own = self._own.get(number)
        self._own = {later: content for later, content in list(self._own.items()) if later > number}
        self._closed[number] = ClosedRound(commit, sound, own and checksum_of(own) or None)
        self._tell_training()

    def _compare_with_snapshot(self) -> None:
        """Unlike devices round differently, and nothing else would bring their models together again."""
        then = self._state_then
        if then is None or (name := self._snapshots.names().get(then.round)) is None:
            return
        self._state_then = None

        def compare() -> None:
            with suppress(Damaged):
                if name != snapshots.name_of(then.round, pack(then.state)):
                    self.drift = then.state, self._snapshots.read(name).state

        self._in_background(compare)
