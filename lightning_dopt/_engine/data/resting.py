"""The data of workers that sit some steps out. Each reads on from its own place, so nothing is skipped."""

from collections.abc import Callable, Collection, Iterator
from itertools import count, islice, tee
from typing import Any

import numpy as np
from typing_extensions import override

from lightning_dopt._engine.comm.layout import Layout
from lightning_dopt._engine.data.fetching import Ticket
from lightning_dopt._engine.data.plans import Row, ShardPlan
from lightning_dopt._engine.data.sources import IndexedSource, Resumption
from lightning_dopt._engine.position import Position
from lightning_dopt._seeds import Stream, derive


class Rests:
    """Who takes which batch of the epoch. ``resting`` gives the groups that sit a step out.

    Attributes:
        taken: The batches of each worker so far.
    """

    def __init__(self, resting: Callable[[int], Collection[int]]) -> None:
        self._resting = resting
        self.taken: np.ndarray | None = None

    def begin_epoch(self, position: Position, accumulation: int, layout: Layout) -> None:
        self._layout = layout
        self._accumulation = accumulation
        self._steps_before = position.step - position.batch // accumulation
        if self.taken is None or len(self.taken) != layout.workers:
            self.taken = np.full(layout.workers, position.batches - position.first)

    def busy(self, index: int) -> np.ndarray:
        """For each worker of all processes, whether it has a batch at that place in the epoch."""
        busy = np.ones(self._layout.groups, dtype=bool)
        busy[list(self._resting(self._steps_before + index // self._accumulation + 1))] = False
        return np.repeat(busy, self._layout.group_size)


class RestingSource(IndexedSource):
    """A worker goes through the batches that ``source`` has for it, epoch after epoch, at its own pace."""

    def __init__(self, source: IndexedSource, rests: Rests) -> None:
        super().__init__(source.loader, source.context, source.plan, source.local)
        self._rests = rests

    def _batches_of(self, worker: int, first: int) -> Iterator[Any]:
        plan = self.plan
        if isinstance(plan, ShardPlan):
            yield from plan.batches(worker, first)
            return
        assert plan.steps is not None
        column = worker - self.context.layout.local.start
        first_epoch, start = divmod(first, plan.steps)
        for epoch in count(first_epoch):
            yield from (row[column] for row in islice(plan.rows(epoch, start, 0), plan.steps - start))
            start = 0

    def _tickets(self, start: int, stop: int | None, done: int) -> Iterator[dict[int, Ticket]]:
        assert self._rests.taken is not None and stop is not None
        batches = {k: self._batches_of(k, int(self._rests.taken[k])) for k in self.context.layout.local}
        for step, index in enumerate(range(start, stop), done):
            busy = self._rests.busy(index)
            seed = self.context.seed
            yield {k: Ticket(derive(seed, Stream.FETCH, step, k), next(own)) for k, own in batches.items() if busy[k]}

    @override
    def rows(self, epoch: int, start: int, stop: int | None, done: int) -> Iterator[Row]:
        ahead, behind = tee(self._tickets(start, stop, done))
        batches = self.fetcher.fetch(ticket for row in ahead for ticket in row.values())
        return ([next(batches) if k in row else None for k in self.context.layout.local] for row in behind)

    @override
    def place(self, position: Position, restarts: bool) -> dict[str, Any]:
        taken = self._rests.taken
        return {"plan": type(self).__name__, "taken": None if taken is None else taken.tolist()}

    @override
    def go_to(self, places: list[Any], at: Resumption) -> None:
        if self.local and at.step:
            self._require_same_split(at)
        taken = places[0].get("taken")
        self._rests.taken = None if taken is None else np.array(taken)
