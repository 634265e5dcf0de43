"""A site's part in the run: it posts when a round is due, takes those it has missed, and follows the run's step."""

import time
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_dopt import _plain
from lightning_dopt._engine.comm.link import Term, Total
from lightning_dopt._engine.data.feed import Feed
from lightning_dopt._engine.exchanges.ledger import Cost, Ledger
from lightning_dopt._engine.exchanges.mean import Mean
from lightning_dopt._engine.loop import TrainingLoop
from lightning_dopt._engine.position import Position
from lightning_dopt._engine.rule import Rule
from lightning_dopt._engine.sites import joining, snapshots
from lightning_dopt._engine.sites.courier import ClosedRound, Courier, News
from lightning_dopt._engine.sites.first import FirstProcess, from_first
from lightning_dopt._engine.sites.guards import guard
from lightning_dopt._engine.sites.link import Fragment, RoundSum, SiteLink
from lightning_dopt._engine.sites.packing import pack
from lightning_dopt._engine.sites.record import Commit, Plan
from lightning_dopt._engine.sites.shared import FROZEN, SharedState
from lightning_dopt._engine.sites.snapshots import Snapshot, Snapshots
from lightning_dopt._engine.sites.store import Store
from lightning_dopt._engine.sites.work import Work
from lightning_dopt._engine.turns import Turns
from lightning_dopt._engine.workers.outer import OuterOptimizer
from lightning_dopt._engine.workers.workers import Workers
from lightning_dopt._structures import tensors_of
from lightning_dopt.sites import Sites, without_secrets
from lightning_dopt.vector import Vector

KEY = "sites"
_MOST_MISSED = 2
"""Work that has missed more rounds than this is too old to be posted."""


@dataclass(frozen=True)
class SiteParts:
    rule: Rule
    arguments: Mapping[str, str]
    workers: Workers
    optimizers: Mapping[str, OuterOptimizer]
    turns: Turns
    feed: Feed
    loop: TrainingLoop
    position: Position
    ledger: Ledger
    link: SiteLink


class SiteRounds:
    """It is a companion of the run, and stands between the run and the rule's ``after_step``.

    Attributes:
        reports: For each round that has been taken since the loop last looked, its commit and the seconds waited.
    """

    nbytes = 0
    raw_samples: Collection[str] = ()

    def __init__(self, sites: Sites, parts: SiteParts) -> None:
        self._sites = sites
        self._parts = parts
        self._rule = parts.rule
        self._rows = parts.workers.rows
        self._position = parts.position
        self._transport = parts.link.transport
        self._shared = SharedState(parts.rule, parts.workers, parts.optimizers, self._transport)
        self._first = FirstProcess(self._transport, parts.loop.is_signalled)
        self._means: Sequence[Mean] = ()
        self._saved: dict[str, Any] = {}
        self._next = 1
        """The first round that this site has not begun."""
        self._posts = True
        """False while it takes a round that has closed without it."""
        self._closed: ClosedRound | None = None
        self._is_behind = False
        """Whether it has left out a round, so that only a snapshot can bring it back."""
        self._is_closed = False
        self._kept_at = 0
        self._taken_fragments = 0
        """Those of the latest round that are finished, while others are not."""
        self._members = [sites.name]
        self._whole_numbers: dict[str, Tensor] = {}
        self.reports: list[tuple[Commit, float]] = []

    def declare(self, means: Sequence[Mean], settle: Callable[[], None], take: Callable[[int], None]) -> None:
        self._means = means
        self._settle = settle
        self._take = take
        self._fragments = [Fragment(mean._channel, *mean._schemas, mean._errors) for mean in means]
        self._missed = [0] * len(means)
        self._work = Work(len(means), self._transport)
        for number, mean in enumerate(means):
            self._parts.link.sums[mean._channel.name] = RoundSum(
                partial(self._prepare, number), partial(self._start, number), partial(self._finish, number)
            )

    def describe(self) -> list[str]:
        return [f"site {self._sites.name!r} of {without_secrets(self._sites.url)}, from round {self._next}"]

    # Arriving

    @torch.no_grad()
    def begin(self) -> None:
        parts = self._parts
        if not self._means or self._rule.shared_model() is None:
            raise ValueError(f"{type(self._rule).__name__} has no rounds, so it can't take `sites`.")
        if parts.loop.progress().trial:
            raise ValueError("The Tuner's trials would become rounds of the run. Tune without `sites`.")
        self._transport.connect_hosts()
        max_steps = parts.loop.progress().max_updates
        facts = self._shared.facts(parts.arguments) | {"`max_steps`": str(max_steps)}
        state = self._shared.read()
        self._run, self._plan, goes_on = from_first(self._transport, partial(self._join, facts, state, max_steps))
        del state
        if goes_on:
            self._next = self._saved["next"]
            self._missed = self._saved["missed"]
            self._work.sums = self._saved["work"]
        else:
            self._settle()
            self._first.wait(0, News.LOST)
            self._go_to_snapshot()
        self._kept_at = self._next - 1
        any_news = set(News) - {News.UNKNOWN}
        while self._next <= self._plan.last and self._catch_up(self._first.wait(self._next, *any_news)):
            pass
        if not goes_on:
            self._shared.start_from_it(self._whole_numbers)
            self._missed = [0] * len(self._means)
        self.reports = []
        self._require_place()
        if self._position.step >= max_steps:
            self._end_run()
            if not self._saved and self._first.courier is not None:
                warnings.warn(
                    f"The run in {without_secrets(self._sites.url)} has ended, so this site takes its model and trains"
                    " no step. A new run needs a new folder or URL.",
                    stacklevel=2,
                )
        parts.turns.on_batch.append(self._note_batch)
        guard(parts.workers)

    def _join(self, facts: dict[str, str], state: dict[str, Any], max_steps: int) -> tuple[str, Plan, bool]:
        """Returns the run's id and plan, and whether this site's checkpoint is as far as the run."""
        saved = self._saved if self._saved.get("name") == self._sites.name else {}
        courier = self._first.connect(self._sites)
        unchecked = {saved["run"]: FROZEN} if saved else {}  # its steps may have written to them
        run = joining.found_or_match(courier.store, facts, self._position.step, partial(pack, state), unchecked)
        count = len(self._means)
        plan = Plan(self._means[0]._period // count, count, run["first_step"], max_steps)
        goes_on = saved.get("run") == run["id"] and not saved["is_behind"]
        goes_on = goes_on and Commit.read(courier.store, saved["next"]) is None
        shapes = [fragment.shape(self._rows.replicas[0].buffers) for fragment in self._fragments]
        files = Snapshots(courier.store, run["snapshot"], self._shared.most_bytes)
        life = joining.take_name(courier.store, self._sites.name)
        courier.begin(life, plan, shapes, files, saved["next"] - 1 if goes_on else None)
        return run["id"], plan, goes_on

    def _require_place(self) -> None:
        step = self._position.step
        is_last_step = step == self._plan.max_steps
        if self._next <= self._plan.last and step >= self._plan.step_of(self._next) and not is_last_step:
            raise ValueError(
                f"The checkpoint is at step {step}, and the run in {without_secrets(self._sites.url)} is only at step"
                f" {self._plan.step_of(self._next - 1)}. Start this site without it, or give it the URL of its own run."
            )

    def _note_batch(self, batch: Any) -> None:
        self._work.note_batch(batch)
        if self._position.batches or self._work.has_begun:
            return
        self._work.has_begun = True
        if self._parts.feed.may_leave_gaps:
            checksum = _plain.checksum(tensors_of(batch) or batch)
            from_first(self._transport, lambda: joining.claim_first_batch(self._store, self._sites.name, checksum))

    @property
    def _store(self) -> Store:
        assert self._first.courier is not None
        return self._first.courier.store

    # After each step

    def after_step(self, step: int) -> None:
        self._work.note_step(self._parts.turns.losses)
        plan = self._plan
        news = News.NONE
        while self._next <= plan.last:
            is_idle = not any(mean.in_flight for mean in self._means)
            news = self._first.ask(partial(Courier.news, number=self._next, may_correct=is_idle))
            if not is_idle and (news == News.OVERDUE or self._step >= plan.step_of(self._next)):
                self._settle_round()
            elif not self._catch_up(news):
                break
        if news == News.OVERDUE:
            self._move_to(plan.step_of(self._next))
        if (step := self._step) > plan.step_of(self._next - 1):
            self._rule.after_step(step)
            self._keep_snapshot_if_due()
        if step >= plan.max_steps:
            self._end_run()

    @property
    def _step(self) -> int:
        return self._position.step + self._parts.turns.in_step

    def _move_to(self, step: int) -> None:
        self._position.skip(max(0, step - self._step))

    def _settle_round(self) -> None:
        self._settle()
        self._keep_snapshot_if_due()

    def _catch_up(self, news: News) -> bool:
        """Says whether there was anything to do."""
        if news == News.CLOSED:
            self._settle_round()
            self._posts = False
            self._take_round()
            self._posts = True
        elif news == News.LOST:
            self._settle()
            self._go_to_snapshot()
        elif news == News.DRIFTED:
            now = self._shared.read()
            if self._first.courier is not None and self._first.courier.drift is not None:
                now = snapshots.corrected(now, *self._first.courier.drift)
                self._first.courier.drift = None
            self._shared.write(now)
        return news in (News.CLOSED, News.LOST, News.DRIFTED)

    def _take_round(self) -> None:
        """From its start to its end."""
        number = self._next
        fragments = self._plan.fragments_of(number)
        self._move_to(self._plan.step_of(number))
        [replica] = self._rows.replicas
        for fragment in fragments:
            term = Term(0, 0, replica.weights, self._rule.shared_model(), replica.buffers, 1.0)
            if replica.leads:
                self._prepare(fragment, term)
        for fragment in fragments:
            self._take(fragment)
        self._keep_snapshot_if_due()

    def _end_run(self) -> None:
        self._settle_round()
        while self._next <= self._plan.last or self._is_behind:
            if not self._is_behind:
                self._take_round()
            if self._is_behind:
                self._go_to_snapshot()
        self._shared.start_from_it(self._whole_numbers)

    # Snapshots

    def _go_to_snapshot(self) -> None:
        snapshot = self._first.courier.take_snapshot() if self._first.courier else None
        number = self._transport.from_first(snapshot and snapshot.round)
        self._whole_numbers = self._shared.write(snapshot.state if snapshot else None)["buffers"]
        self._shared.start_from_it(self._whole_numbers)
        self._next = number + 1
        self._kept_at = number
        self._is_behind = False
        self._missed = [0] * len(self._means)
        self._work.drop(range(len(self._means)))
        self._move_to(self._plan.step_of(number))

    def _keep_snapshot_if_due(self) -> None:
        number = self._next - 1
        turn, rest = divmod(number, snapshots.ROUNDS_APART * self._plan.fragments)
        if rest or not self._kept_at < number < self._plan.last or self._is_behind:
            return
        if any(mean.in_flight for mean in self._means):
            return
        self._kept_at = number
        state = self._shared.read() | {"buffers": self._whole_numbers}
        if self._first.courier is not None:
            writer = self._members[turn % len(self._members)]
            self._first.courier.keep(Snapshot(number, state), writes=writer == self._sites.name)

    # What the rule's means call

    def _prepare(self, fragment: int, term: Term) -> None:
        if not self._fragments[fragment].is_prepared:
            self._fragments[fragment].prepare(term.vector, term.origin, term.buffers, self._posts)

    def _start(self, fragment: int) -> None:
        """A round that takes several fragments is begun by its first."""
        if self._taken_fragments:
            return
        number = self._next
        fragments = self._plan.fragments_of(number)
        if self._posts and (fragment != fragments[0] or self._step != self._plan.step_of(number)):
            raise RuntimeError(
                f"With `sites`, round {number} is due at step {self._plan.step_of(number)} and no other."
            )
        self._next += 1
        if not self._posts:
            return
        work = self._work.for_post(fragments)
        # Somebody must post for the last round, even if all who had trained since the one before are gone.
        if self._first.courier is not None and (work["samples"] or number == self._plan.last):
            contents = [self._fragments[each].content for each in fragments]
            self._first.courier.post(number, {"round": number, **work, "fragments": contents})
            size = sum(tensor.nbytes for tensor in tensors_of(contents))
            self._transport.bytes_sent += size
            self._parts.ledger.spend(Cost(size))

    def _finish(self, fragment: int) -> Total:
        number = self._next - 1
        fragments = self._plan.fragments_of(number)
        if not self._taken_fragments:
            self._receive(number)
        self._taken_fragments = (self._taken_fragments + 1) % len(fragments)
        if self._is_behind:
            self._fragments[fragment].settle(has_counted=False, keeps_work=False)
            return Total(Vector({}), self._fragments[fragment].part_of(self._rows.replicas[0].buffers), 1.0)
        posts = self._closed.posts if self._closed else []
        samples = sum(post.member.samples for post in posts)
        shares = [post.member.samples / samples if samples else 1 / len(posts) for post in posts]
        contents = [post.fragments[fragments.index(fragment)] for post in posts]
        mean, buffers = self._fragments[fragment].combine(contents, shares)
        if buffers.named:
            whole_numbers = {name: each for name, each in buffers.named.items() if not each.is_floating_point()}
            self._whole_numbers = self._transport.from_first(_plain.on_host(whole_numbers))
        self._closed = self._closed if self._taken_fragments else None
        return Total(mean, buffers, 1.0, self._settle_work(fragment))

    def _receive(self, number: int) -> None:
        began = time.monotonic()
        if self._is_behind or self._is_closed or self._first.wait(number, News.CLOSED, News.LOST) == News.LOST:
            self._is_behind = True
            return
        self._closed = self._first.courier.take(number) if self._first.courier else None
        commit, self._own = self._transport.from_first(self._closed and (self._closed.commit, self._closed.own))
        self._commit = commit
        self._members = list(commit.sites)
        self.reports.append((commit, time.monotonic() - began))
        for site, reason in commit.absent.items():
            if reason.startswith("sent") and self._first.courier is not None:
                warnings.warn(f"Round {number} leaves out the site {site!r}, which {reason}.", stacklevel=2)

    def _settle_work(self, fragment: int) -> Vector | None:
        member = self._commit.sites.get(self._sites.name)
        has_counted = member is not None and member.checksum == self._own
        self._missed[fragment] = 0 if has_counted else self._missed[fragment] + 1
        # If an earlier process of this name is the member, its post may hold the same work.
        keeps_work = member is None and self._missed[fragment] <= _MOST_MISSED
        if has_counted:
            self._work.has_counted(fragment)
        elif not keeps_work:
            self._missed[fragment] = 0
            self._work.drop([fragment])
        return self._fragments[fragment].settle(has_counted, keeps_work)

    # As a companion

    def end_epoch(self) -> None:
        pass

    def end(self) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        if not self._transport.isolated:
            self._work.collect()
        return {
            "name": self._sites.name,
            "run": self._run,
            "next": self._next,
            "is_behind": self._is_behind or self._transport.isolated,
            "missed": list(self._missed),
            "work": self._work.sums.clone(),
        }

    def load_state_dict(self, state: dict[str, Any], trusted: bool) -> None:
        self._saved = state

    def close(self) -> None:
        """From here on, nothing waits for the store."""
        self._is_closed = True
        if self._first.courier is not None:
            self._first.courier.close()
