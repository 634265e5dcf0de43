"""What follows from who trains when, before a run exists: the workers in memory, their data and their saved state."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from lightning_dopt._describing import call_of
from lightning_dopt._engine.comm.layout import Layout
from lightning_dopt._engine.data.choosing import source_of
from lightning_dopt._engine.data.chosen import ChosenPlan
from lightning_dopt._engine.data.resting import RestingSource, Rests
from lightning_dopt._engine.data.sources import Context, IndexedSource, Source
from lightning_dopt._engine.resting import WithRests
from lightning_dopt._engine.rule import Rule, overrides
from lightning_dopt._engine.training import Lockstep, Parts, Training


class Assignment(NamedTuple):
    """Who goes on from which saved worker. All keys are the workers' new numbers."""

    numbers: dict[int, int]
    """The old number of each worker that has a record."""
    homes: dict[int, int]
    """The process that has each record."""
    wanted: list[int]
    """Those whose records this process needs."""
    fresh: list[int]
    """Those that have none."""


class Schedule:
    """Every worker stays in memory, and takes every step."""

    data_arguments: Collection[str] = ("partition",)
    """The rule's arguments that decide which samples a worker has."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._rests = Rests(rule.resting_workers) if rule.has_rests else None

    @property
    def survives_resizing(self) -> bool:
        """Whether the rule keeps its state when the number of workers changes."""
        return overrides(self._rule, "shared_model")

    def held(self, layout: Layout, step: float = math.inf) -> Layout:
        """The workers that are held in memory, and who shares weights, after ``step`` steps."""
        together = self._rule.synchronous_steps
        return replace(layout, group_size=layout.workers) if step < together or math.isinf(together) else layout

    def takes_turns(self, layout: Layout) -> bool:
        """Whether this process's module stands for more than one worker."""
        return len(layout.local) > 1

    def source(self, loader: Any, context: Context, number: int) -> Source:
        """For the ``number``-th of the loaders that are trained on together, counted from 0."""
        rule = self._rule
        source = source_of(loader, rule.partition, context)
        if self._rests is not None:
            if not isinstance(source, IndexedSource) or source.steps is None:
                raise ValueError(
                    "An IterableDataset or another stream can't go with workers of unequal speeds, which each read on"
                    " from their own place. Use a DataLoader with a length over a map-style data set."
                )
            return RestingSource(source, self._rests)
        if rule.epoch_fraction is None:
            return source
        if number or not isinstance(source, IndexedSource) or source.steps is None:
            raise ValueError(
                f"{call_of(rule)} remembers its batches. That needs one DataLoader with a length over a map-style data"
                " set, not an IterableDataset or a CombinedLoader."
            )
        return IndexedSource(
            loader, context, ChosenPlan(source, rule.epoch_fraction, rule.choose_batches), source.local
        )

    def assign(
        self, homes: dict[int, int], lost: Collection[int], saved: Mapping[str, Any], layout: Layout
    ) -> Assignment:
        """``homes`` has the process of each saved worker that is not ``lost``. ``layout`` has the new groups."""
        size = layout.group_size
        if saved["workers"] == layout.workers:
            numbers = {worker: worker for worker in homes}
        else:
            numbers = _renumbered(homes, saved["sharing"], layout)
        with_leaders = {*layout.local, *(worker - worker % size for worker in layout.local)}
        wanted = [worker for worker in with_leaders if worker in numbers]
        is_new_member = [worker % size >= saved["sharing"] for worker in range(layout.workers)]
        fresh = [k for k in range(layout.workers) if (k - k % size if is_new_member[k] else k) not in numbers]
        return Assignment(numbers, homes, wanted, fresh)

    def training(self, parts: Parts) -> Training:
        return Lockstep(self._rule, parts) if self._rests is None else WithRests(self._rule, parts, self._rests)


def _renumbered(survivors: Collection[int], size: int, layout: Layout) -> dict[int, int]:
    """Each new number's old one. A group of ``size`` keeps its number if that is left, or else takes the first free."""
    groups = sorted(worker // size for worker in survivors if worker % size == 0)
    count = layout.groups
    kept = [group for group in groups if group < count]
    pairs = zip([*kept, *sorted(set(range(count)) - set(kept))], groups, strict=False)
    members = range(min(size, layout.group_size))
    numbers = {new * layout.group_size + m: old * size + m for new, old in pairs for m in members}
    return {new: old for new, old in numbers.items() if old in survivors}
