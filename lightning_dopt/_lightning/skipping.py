"""Moving Lightning's counters up when a site skips steps, to stand where the run does."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info

from lightning_dopt._engine.position import Position
from lightning_dopt._engine.sites.rounds import SiteRounds
from lightning_dopt._lightning import hooks
from lightning_dopt._patching import Patch, patched


class Skipping:
    """A save or a validation whose step was skipped runs once afterwards."""

    def __init__(self, trainer: pl.Trainer, position: Position, rounds: SiteRounds) -> None:
        self._trainer = trainer
        self._position = position
        self._rounds = rounds
        self._loop: Any = trainer.fit_loop.epoch_loop
        self._followed = position.skipped
        self._latest = 0
        """The steps that were skipped in the latest batch."""
        self._waited = 0.0

    def follow(self) -> None:
        """Before the schedulers take the step that was really done."""
        self._latest = count = self._position.skipped - self._followed
        self._followed += count
        self._loop.automatic_optimization.optim_progress.optimizer.step.increment_by(count)
        self._loop._batches_that_stepped += count
        for config in self._trainer.lr_scheduler_configs:
            if count and config.interval == "step" and not config.reduce_on_plateau:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", ".*lr_scheduler.step")
                    for _ in range(count // config.frequency):
                        hooks.call_module(self._trainer, "lr_scheduler_step", config.scheduler, None)

    @contextmanager
    def ending_batch(self) -> Iterator[None]:
        """Around the callbacks' last hook of a batch."""
        self.report()
        step = self._trainer.global_step
        patches: list[Patch] = []
        for callback in hooks.callbacks_of(self._trainer):
            every = callback._every_n_train_steps if isinstance(callback, ModelCheckpoint) else 0
            if every and self._latest and step // every > (step - self._latest - 1) // every:
                patches.append((callback, "_every_n_train_steps", 1))
        with patched(*patches):
            yield

    def validating(self, is_due: Callable[[Any], bool]) -> Callable[[Any], bool]:
        """An interval in batches counts those of the skipped steps too."""
        trainer = self._trainer
        position = self._position

        def is_due_in_the_run(fetcher: Any) -> bool:
            every = trainer.val_check_interval
            if not isinstance(every, int):
                return is_due(fetcher)
            each = trainer.accumulate_grad_batches
            if trainer.check_val_every_n_epoch is None:
                count = position.batches + position.skipped * each
            else:
                count = position.batch + position.skipped_in_epoch * each
            has_passed = count // every > (count - self._latest * each - 1) // every
            with patched((trainer, "val_check_batch", 1 if has_passed else sys.maxsize)):
                return is_due(fetcher)

        return is_due_in_the_run

    def report(self) -> None:
        while self._rounds.reports:
            commit, seconds = self._rounds.reports.pop(0)
            self._waited += seconds
            absent = "".join(f"; {site} {reason}" for site, reason in commit.absent.items())
            rank_zero_info(
                f"Round {commit.round}, step {commit.step}: {', '.join(commit.sites)}{absent}. Waited {seconds:.2f} s."
            )
            values = {
                "dopt/round": commit.round,
                "dopt/members": len(commit.sites),
                "dopt/seconds_waited": self._waited,
            }
            hooks.publish(self._trainer, {name: torch.tensor(float(each)) for name, each in values.items()}, True)
