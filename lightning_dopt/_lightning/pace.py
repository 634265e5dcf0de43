"""What a step is to the Trainer: one batch of every worker, or a federated round."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from typing_extensions import override

from lightning_dopt._engine.federated.rule import FederatedRule
from lightning_dopt._engine.rule import Rule
from lightning_dopt._engine.run import Run
from lightning_dopt._lightning import hooks
from lightning_dopt._patching import Patch, patched


class Pace:
    """A step is one batch of every worker."""

    logs_everywhere = False
    """Whether all processes log the values of all workers."""
    counts_one_update = False
    """Whether ``global_step`` grows by one, however often the workers' optimizers have stepped."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer

    def check(self) -> None:
        """Refuse the Trainer's settings that have no meaning."""

    def loading_data(self) -> AbstractContextManager[None]:
        return nullcontext()

    def patches(self, run: Run) -> list[Patch]:
        """A schedule-free optimizer's ``train`` and ``eval`` move the weights by its state, so each worker's differ."""

        def for_every_worker(method: Callable[..., Any]) -> Callable[..., None]:
            return lambda optimizer, *args: run.view.for_every_replica(partial(method, optimizer, *args))

        return [
            (kind, name, for_every_worker(getattr(kind, name)))
            for kind in {type(each) for each in run.module.optimizers.all}
            for name in ("train", "eval")
            if callable(getattr(kind, name, None))
        ]


class _RoundPace(Pace):
    """A step is a round, which is an epoch too. Every round is logged."""

    logs_everywhere = True
    counts_one_update = True

    @override
    def check(self) -> None:
        limit = self._trainer.limit_train_batches
        if isinstance(limit, float) and 0 < limit < 1:
            raise ValueError(
                f"An epoch of {type(self._trainer.strategy).__name__} is a round, so `limit_train_batches` can't be a"
                " fraction. Give the most batches that a client takes."
            )

    @override
    def loading_data(self) -> AbstractContextManager[None]:
        """Lightning has no reason to warn of an epoch shorter than the logging interval."""
        return patched((self._trainer, "log_every_n_steps", 1))

    @override
    def patches(self, run: Run) -> list[Patch]:
        trainer = self._trainer
        changes: list[Patch] = [(trainer, "log_every_n_steps", min(1, getattr(trainer, "log_every_n_steps", 1)))]
        for callback in hooks.callbacks_of(trainer):
            if type(callback) in (TQDMProgressBar, RichProgressBar):
                changes += _counting_rounds(trainer, callback)
        return changes


def _counting_rounds(trainer: pl.Trainer, bar: TQDMProgressBar | RichProgressBar) -> list[Patch]:
    """One bar over all rounds, where Lightning would draw a bar of one step for each."""
    limits = [limit for limit in (trainer.max_epochs, trainer.max_steps) if limit is not None and limit >= 0]
    start_epoch = bar.on_train_epoch_start
    end_batch = bar.on_train_batch_end
    has_begun = False

    def on_train_epoch_start(*args: Any) -> None:
        nonlocal has_begun
        if has_begun:
            return
        has_begun = True
        with patched(
            (trainer.fit_loop, "max_batches", min(limits, default=float("inf"))),
            (trainer.fit_loop, "max_epochs", None),
            (bar, "_get_train_description", lambda _: "Round"),
        ):
            start_epoch(*args)
        if isinstance(bar, TQDMProgressBar):
            bar.train_progress_bar.set_description("Round")

    def on_train_batch_end(trainer: pl.Trainer, module: Any, outputs: Any, batch: Any, _: int) -> None:
        end_batch(trainer, module, outputs, batch, trainer.current_epoch)

    return [(bar, "on_train_epoch_start", on_train_epoch_start), (bar, "on_train_batch_end", on_train_batch_end)]


def pace_of(rule: Rule, trainer: pl.Trainer) -> Pace:
    return _RoundPace(trainer) if isinstance(rule, FederatedRule) and rule.is_federated else Pace(trainer)
