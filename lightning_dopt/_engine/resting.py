"""Training in which the rule has some workers sit a step out."""

from collections.abc import Iterator

import numpy as np
from typing_extensions import override

from lightning_dopt._engine.data.plans import Row
from lightning_dopt._engine.data.resting import Rests
from lightning_dopt._engine.rule import Rule
from lightning_dopt._engine.step import Passes
from lightning_dopt._engine.training import Lockstep, Parts
from lightning_dopt._engine.turns import Turn
from lightning_dopt._structures import samples_in


class WithRests(Lockstep):
    """A worker that rests has no batch, no hook and no step of its optimizer."""

    def __init__(self, rule: Rule, parts: Parts, rests: Rests) -> None:
        super().__init__(rule, parts)
        self._rests = rests
        self._layout = parts.layout
        self._transport = parts.rendezvous.transport
        self._may_have_gaps = parts.feed.has_rests = True
        self._busy = np.ones(parts.layout.workers, dtype=bool)
        self._frozen: list[str] = []
        self.train_all = self._train_busy

    @override
    def batches(self) -> Iterator[tuple[Row, bool]]:
        if self._feed.loaders().repeats:
            raise ValueError("`overfit_batches` repeats an epoch, and workers of unequal speeds each have their own.")
        self._rests.begin_epoch(self._position, self._loop.accumulation(), self._layout)
        return super().batches()

    @override
    def begin_batch(self, row: Row) -> list[Turn]:
        self._ledger.busy = self._busy = self._rests.busy(self._position.batch)
        is_apart = self._transport.size > 1 and not self._busy.all()
        if is_apart and self._feed.fills_rows and self._layout.group_size == 1:
            raise RuntimeError(
                "The training step waits for the other processes, as `self.all_gather` does, so no worker can sit it"
                " out. Take that call out of the step, or give all workers the same speed."
            )
        parameters = self._workers.module.parameters
        self._frozen = [name for name, weight in parameters.items() if not weight.requires_grad] if is_apart else []
        return super().begin_batch(row)

    @override
    def _samples_in(self, turns: list[Turn]) -> float:
        plan = self._feed.sources[0].plan
        assert plan is not None and self._rests.taken is not None
        workers = np.flatnonzero(self._busy)
        known = plan.samples_in(workers, self._rests.taken[workers], 1)
        return known or (len(workers) * samples_in(self._latest.batch) if self._latest else 0)

    def _of_busy(self, turns: list[Turn]) -> list[Turn]:
        return [turn for turn in turns if self._busy[turn.worker.index]]

    def _train_busy(self, turns: list[Turn], boundary: bool, passes: Passes | None) -> None:
        if boundary and not self._busy[turns[0].worker.index]:
            self._step.charge_groups()
        if busy := self._of_busy(turns):
            self._step.train(busy, boundary, passes)

    def _share_unfreezing(self) -> None:
        """A process whose workers all rest has run none of the hooks that may unfreeze a weight."""
        if self._frozen:
            parameters = self._workers.module.parameters
            for theirs in self._transport.from_all([name for name in self._frozen if parameters[name].requires_grad]):
                for name in theirs:
                    parameters[name].requires_grad_(True)

    @override
    def after_update(self) -> None:
        self._share_unfreezing()
        super().after_update()

    @override
    def end_batch(self, turns: list[Turn]) -> None:
        if self.has_end_hook:
            with self._workers.stepping():
                self._step.end_batch(self._of_busy(turns))
                self._share_unfreezing()
                self._workers.follow_unfreezing()
        assert self._rests.taken is not None
        self._rests.taken = self._rests.taken + self._busy
