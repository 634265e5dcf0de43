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
from lightning_dopt._engine.data.sources import Source
from lightning_dopt._engine.data.streams import StreamSource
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


class Feed:
    def __init__(self, loaders: Callable[[], Loaders], transport: Transport) -> None:
        self.loaders = loaders
        self._transport = transport

    @property
    def sources(self) -> list[Source]:
        return self.loaders().sources

    @property
    def needs_agreement(self) -> bool:
        unsized = any(source.local and source.steps is None for source in self.sources)
        return self._transport.size > 1 and unsized and not self.loaders().outlasts_run

    def epoch(self, position: Position) -> Iterator[tuple[Row, bool]]:
        """The rest of the epoch's rows, each with whether it is the last."""
        loaders = self.loaders()
        counts = [source.follow_loader() for source in loaders.sources]
        if len(counts) == 1 and counts[0] is not None and loaders.steps is not None:
            loaders = replace(loaders, steps=min(loaders.steps, counts[0]))  # as in Lightning, it never grows
        agreeing = self.needs_agreement
        steps = loaders.steps
        if position.last or (steps is not None and position.batch >= steps):
            return
        done = position.batch if loaders.repeats else position.batches - position.first
        rows = self._rows(loaders, position.epoch, position.batch, done)
        if not any(source.may_end_early for source in loaders.sources):
            yield from ((row, step + 1 == steps) for step, row in enumerate(rows, position.batch))
            return

        def take(taken: int) -> Row | None:
            return self._agreed(next(rows, None), taken) if agreeing else next(rows, None)

        row = take(position.batch)
        if row is None and position.batches == position.first:
            raise ValueError("A process's training loader has fewer batches than it has workers. Use fewer workers.")
        # A stream that starts again to keep up with others is resumed from the start of its epoch.
        cycles = loaders.mode == "max_size_cycle" and len(loaders.sources) > 1
        while row is not None:
            if not cycles:
                for source in loaders.sources:
                    source.mark(ended=False)  # before the look ahead
            following = None if position.batch + 1 == steps else take(position.batch + 1)
            if following is None:
                for source in loaders.sources:
                    source.mark(ended=True)
            yield row, following is None
            row = following

    def _agreed(self, row: Row | None, steps: int) -> Row | None:
        having = torch.tensor([float(row is not None)], device=self._transport.device)
        self._transport.sum(having)
        if 0 < (count := int(having)) < self._transport.size:
            self._transport.warn(
                "The processes' training loaders have different numbers of batches. The epoch ends for all with the"
                f" shortest, after {steps} steps, and the others' remaining batches are dropped."
            )
        return row if count == self._transport.size else None

    def _rows(self, loaders: Loaders, epoch: int, start: int, done: int) -> Iterator[Row]:
        sources = loaders.sources
        mode = loaders.mode
        steps = loaders.steps
        cycles = mode == "max_size_cycle" and len(sources) > 1
        ended: set[Source] = set()
        nobody = [None] * len(sources[0].context.layout.local)

        def extended(source: Source, limit: int | None) -> Iterator[Row]:
            stop = steps if cycles or limit is None else min(limit, steps or limit)
            got = 0
            for row in source.rows(epoch, 0 if source.may_end_early and cycles else start, stop, done):
                got += 1
                if not (source.may_end_early and cycles) or got > start:
                    yield row
            # The processes have agreed on the length, so one whose stream falls short of it can't just stop.
            promised = source.steps is not None or loaders.outlasts_run
            short = self._transport.size > 1 and promised and start + got < (stop or 0)
            if short and not cycles:
                self._transport.warn(
                    "A training loader gave fewer batches than its length or `limit_train_batches`. It starts again"
                    " to fill the epoch."
                )
            elif mode == "min_size":
                return
            else:
                ended.add(source)
            if isinstance(source, StreamSource) and len(ended) < len(sources) and (cycles or short):
                yield from islice(source.again(epoch), max(0, start - got) if cycles else 0, None)
            yield from repeat(nobody)

        together = zip(*map(extended, sources, loaders.limits), strict=False)
        for parts in islice(together, None if steps is None else steps - start):
            if len(ended) == len(sources):
                return
            row = [loaders.combine(batches) for batches in zip(*parts, strict=True)]
            yield parts[0] if all(map(is_, row, parts[0])) else row  # a lone loader's row may have them as one stack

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

    def state_dict(self) -> dict[str, Any]:
        draws = [source.plan.draws if source.plan else None for source in self.sources]
        plan = self._chosen_plan()
        order = None if plan is None or plan.order is None else plan.order.cpu()
        samplers = [each.state_dict() if each else None for each in draws]
        places = [source.place() if isinstance(source, StreamSource) else None for source in self.sources]
        streams = any(isinstance(source, StreamSource) for source in self.sources)
        return {"samplers": samplers, "order": order, "streams": self._transport.from_all(places) if streams else []}

    def _restore_streams(self, everyones: list[list[Any]], row: int) -> None:
        transport = self._transport
        for number, source in enumerate(self.sources):
            places = [theirs[number] if number < len(theirs) else None for theirs in everyones]
            if not isinstance(source, StreamSource) or not any(places):
                continue
            if source.keeper is None:
                transport.warn(
                    "The checkpoint holds the training stream's state, and this loader has no `load_state_dict` to"
                    " take it. The epoch is read again from its start."
                )
            elif len(places) != transport.size:
                source.start_over(row)
                transport.warn(
                    f"A stream's state belongs to a process, and the checkpoint has that of {len(places)} processes,"
                    f" not {transport.size}. So in each process the stream restarts from its beginning."
                )
            elif (place := places[transport.rank]) is not None:
                source.go_to(place)

    def load_state_dict(self, state: dict[str, Any], row: int) -> None:
        """``row`` is the number of this epoch's steps that are done."""
        self._restore_streams(state.get("streams", []), row)
        for source, saved in zip(self.sources, state["samplers"], strict=False):
            if saved and source.plan and source.plan.draws:
                source.plan.draws.load_state_dict(saved)
        if plan := self._chosen_plan():
            plan.restore(state["order"])

    def close(self) -> None:
        for source in self.sources:
            source.close()
