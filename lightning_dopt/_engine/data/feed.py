"""The batches of one or several training loaders, as the workers get them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, repeat
from operator import is_
from typing import Any

import torch
from torch import Tensor

from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.data.chosen import ChosenPlan
from lightning_dopt._engine.data.plans import Row
from lightning_dopt._engine.data.sources import Resumption, Source
from lightning_dopt._engine.data.streams import StreamSource, too_few_batches
from lightning_dopt._engine.position import Position


@dataclass(frozen=True)
class Loaders:
    """The training data as it is now. A limit or a number of steps that is None is unknown, or endless."""

    sources: list[Source]
    steps: int | None
    limits: Sequence[int | None]
    """The most batches to take from each source."""
    combine: Callable[[Sequence[Any]], Any]
    """Puts one batch from each source into the structure that the user gave the loaders in."""
    mode: str = "max_size_cycle"
    repeats: bool = False
    """Whether every epoch has the same batches."""
    batch_limit: int | None = None
    """The most batches that the user allows a worker in an epoch, if that is given as a count."""
    outlasts_run: bool = False
    """Whether the user has set the steps of an epoch to at least those of the whole run."""

    @property
    def cycles(self) -> bool:
        """Whether a source that ends starts again, to keep up with the others."""
        return self.mode == "max_size_cycle" and len(self.sources) > 1

    def limits_in(self, epoch: int) -> list[int | None]:
        """In an epoch that was begun on another layout, a source has more or fewer steps than in others."""
        limits = []
        for source, limit in zip(self.sources, self.limits, strict=True):
            steps = source.steps_in(epoch)
            if steps == source.steps:
                limits.append(limit)
            else:
                user_limit = self.batch_limit if limit == source.steps else limit
                limits.append(min((each for each in (steps, user_limit) if each is not None), default=None))
        return limits

    def steps_of(self, limits: Sequence[int | None]) -> int | None:
        known = [limit for limit in limits if limit is not None]
        if self.mode == "min_size":
            return min(known, default=None)
        return max(known) if len(known) == len(limits) else None


class Feed:
    """A worker for whom a row has no batch gets None there, and sits the step out.

    Attributes:
        fills_rows: Whether such a worker gets a batch a second time, because the others' steps would wait for it.
        has_rests: Whether the rule has workers sit steps out.
    """

    def __init__(self, loaders: Callable[[], Loaders], transport: Transport, allows_repeats: bool) -> None:
        self.loaders = loaders
        self._transport = transport
        self._allows_repeats = allows_repeats
        self._has_warned = False
        self.fills_rows = False
        self.has_rests = False

    @property
    def sources(self) -> list[Source]:
        return self.loaders().sources

    @property
    def may_leave_gaps(self) -> bool:
        return any(source.may_end_early or source.local for source in self.sources)

    def epoch(self, position: Position) -> Iterator[tuple[Row, bool]]:
        """The rest of the epoch's rows, each with whether it is the last."""
        loaders = self.loaders()
        counts = [source.follow_loader() for source in loaders.sources]
        if len(counts) == 1 and counts[0] is not None and loaders.steps is not None:
            loaders = replace(loaders, steps=min(loaders.steps, counts[0]))  # as in Lightning, it never grows
        steps = loaders.steps
        if position.last or (steps is not None and position.batch >= steps):
            return
        done = position.batch if loaders.repeats else position.batches - position.first
        rows = self._rows(loaders, position.epoch, position.batch, done)
        if not self.may_leave_gaps:
            yield from ((row, step + 1 == steps) for step, row in enumerate(rows, position.batch))
            return
        row = self._next(rows, loaders, position)
        if position.batches == position.first and not position.batch:
            self._require_all_workers(row, loaders)
        latest = None
        while row is not None:
            following = None if position.batch + 1 == steps else self._next(rows, loaders, position)
            latest = _first_in(row, latest)
            yield self._filled(row, latest) if self.fills_rows else row, following is None
            row = following

    @staticmethod
    def _require_all_workers(row: Row | None, loaders: Loaders) -> None:
        workers = loaders.sources[0].context.layout.local
        for worker, batch in zip(workers, row or repeat(None), strict=False):
            if batch is None:
                raise too_few_batches(worker)

    def _filled(self, row: Row, latest: Any) -> Row:
        if latest is None:
            raise RuntimeError(
                "This process's training loader has run out, and the other processes' steps wait for it. Resume from"
                " a checkpoint at the end of an epoch, or give all processes equally many batches."
            )
        return [latest if batch is None else batch for batch in row]

    def _next(self, rows: Iterator[Row], loaders: Loaders, position: Position) -> Row | None:
        """None if the epoch is over for all processes."""
        row = next(rows, None)
        transport = self._transport
        if transport.size == 1:
            return row
        is_split = any(source.local for source in loaders.sources)
        nobody = [None] * len(loaders.sources[0].context.layout.local)
        unsized = [source for source in loaders.sources if source.steps_in(position.epoch) is None]
        streams = [source for source in unsized if isinstance(source, StreamSource)]
        if loaders.outlasts_run or not (streams or any(source.local for source in unsized)):
            return (row or nobody) if is_split else row
        own = sum(source.taken for source in streams)
        having, taken = self._sums(row is not None, own)
        if not is_split and (taken != own * transport.size or 0 < having < transport.size):
            raise RuntimeError(
                "The processes' training streams began with the same batches, so they were taken for one and split"
                " among the workers. But they end at different places. If each has its own, give that a `__len__`."
            )
        return (row or nobody) if having else None

    def _sums(self, *counts: int) -> list[int]:
        if not self._has_warned:
            self._has_warned = True
            self._transport.warn(
                "A training loader with no length (unsized) needs agreement on its end at every step. That costs time,"
                " and ties all processes together. Give it a `__len__`, or if it is endless, set `limit_train_batches`"
                " to all the batches of `max_steps`."
            )
        sums = torch.tensor(counts, dtype=torch.int64, device=self._transport.device)
        self._transport.sum(sums)
        return sums.tolist()

    def _passes(self, source: Source, loaders: Loaders, epoch: int, start: int, done: int) -> Iterator[Row | None]:
        """Its rows from ``start`` on. None follows the first pass, and then come the further ones if it has any."""
        limit = loaders.limits[loaders.sources.index(source)]
        stop = loaders.steps if loaders.cycles or limit is None else min(limit, loaders.steps or limit)
        reads_again = source.may_end_early and loaders.cycles
        step = 0 if reads_again else start
        for row in source.rows(epoch, step, stop, done):
            step += 1
            if step > start:
                yield row
        is_endless = loaders.outlasts_run and source.steps is None and source.local and self._transport.size > 1
        if is_endless and not loaders.cycles and step < (stop or 0):
            if not self._allows_repeats:
                raise RuntimeError(
                    "The training stream has ended, and with `limit_train_batches` as long as the run, the other"
                    " processes can't learn of that. Leave that limit out, or pass `allow_repeats=True` to the strategy"
                    " to have the stream start again."
                )
        else:
            yield None
        if isinstance(source, StreamSource) and (loaders.cycles or (is_endless and step < (stop or 0))):
            yield from islice(source.again(epoch), max(0, start - step), None)

    def _rows(self, loaders: Loaders, epoch: int, start: int, done: int) -> Iterator[Row]:
        sources = loaders.sources
        ended: set[Source] = set()
        nobody = [None] * len(sources[0].context.layout.local)

        def extended(source: Source) -> Iterator[Row]:
            for row in self._passes(source, loaders, epoch, start, done):
                if row is not None:
                    yield row
                    continue
                ended.add(source)
                if loaders.mode == "min_size" or len(ended) == len(sources):
                    return
            yield from repeat(nobody)

        latest = [None] * len(sources)
        together = zip(*map(extended, sources), strict=False)
        for parts in islice(together, None if loaders.steps is None else loaders.steps - start):
            if len(sources) == 1:
                row = [batch if batch is None else loaders.combine([batch]) for batch in parts[0]]
                yield parts[0] if all(map(is_, row, parts[0])) else row  # the source's row may have them as one stack
                continue
            latest = list(map(_first_in, parts, latest))
            yield [_combined(batches, latest, loaders) for batches in zip(*parts, strict=True)]

    def probe(self, batches: int, seed: int) -> Iterator[Any]:
        loaders = self.loaders()
        return map(loaders.combine, zip(*(source.probe(batches, seed) for source in loaders.sources), strict=False))

    def _chosen_plan(self) -> ChosenPlan | None:
        plan = self.sources[0].plan
        return plan if isinstance(plan, ChosenPlan) else None

    def chosen(self, index: int) -> Tensor:
        """Every worker's batch number at ``index`` of this epoch."""
        if (plan := self._chosen_plan()) is None or plan.order is None:
            raise RuntimeError("Batches have numbers only in a rule that sets `epoch_fraction`.")
        return plan.order[:, index]

    def state_dict(self, position: Position) -> dict[str, Any]:
        loaders = self.loaders()
        draws = [source.plan.draws if source.plan else None for source in loaders.sources]
        plan = self._chosen_plan()
        places = [source.place(position, loaders.cycles) for source in loaders.sources]
        is_apart = any(source.local for source in loaders.sources)
        everyones = self._transport.from_all(places) if is_apart else [places]
        return {
            "samplers": [each.state_dict() if each else None for each in draws],
            "order": None if plan is None or plan.order is None else plan.order.cpu(),
            "processes": self._transport.size,
            "places": [list(own) for own in zip(*everyones, strict=True)],
        }

    def load_state_dict(self, state: dict[str, Any], at: Resumption) -> None:
        for source, saved in zip(self.sources, state["samplers"], strict=False):
            if saved and source.plan and source.plan.draws:
                source.plan.draws.load_state_dict(saved)
        if plan := self._chosen_plan():
            plan.restore(state["order"])
        for source, places in zip(self.sources, state["places"], strict=False):
            source.go_to(places, at)

    def close(self) -> None:
        for source in self.sources:
            source.close()


def _first_in(row: Row, otherwise: Any) -> Any:
    return next((batch for batch in row if batch is not None), otherwise)


def _combined(batches: Sequence[Any], latest: Sequence[Any], loaders: Loaders) -> Any:
    """One worker's batches from several loaders. Only ``max_size`` gives the module a None among them."""
    if all(batch is None for batch in batches):
        return None
    if loaders.cycles:
        batches = [other if batch is None else batch for batch, other in zip(batches, latest, strict=True)]
    is_whole = all(batch is not None for batch in batches)
    return loaders.combine(batches) if is_whole or loaders.mode == "max_size" else None
