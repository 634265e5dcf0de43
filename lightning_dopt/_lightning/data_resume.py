"""The run's place in its training data, into a checkpoint and back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning.pytorch as pl

from lightning_dopt._engine.data.sources import Resumption
from lightning_dopt._engine.run import Run
from lightning_dopt._lightning import hooks
from lightning_dopt._lightning.counters import in_epoch
from lightning_dopt._lightning.epoch_start import EpochStart
from lightning_dopt._lightning.loaders import loaders_of
from lightning_dopt._patching import Patch, patched


class DataResume:
    def __init__(self, trainer: pl.Trainer, run: Run) -> None:
        self._trainer = trainer
        self._run = run
        self.epoch_start = EpochStart(trainer, run)
        self._saved: dict[str, Any] | None = None
        self.has_resumed = False

    def state_dict(self) -> dict[str, Any]:
        if self._saved is not None:
            return self._saved
        return self._run.feed.state_dict(self._run.position) | {
            "workers": self._run.layout.workers,
            "loaded_in": max(0, self._trainer.fit_loop._last_train_dl_reload_epoch),
            "epoch_start": self.epoch_start.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """It takes effect in :meth:`apply`."""
        self._saved = state
        self.has_resumed = True

    def apply(self) -> None:
        """After `on_train_start`, which in the saved run came before all that it did to the data."""
        if (state := self._saved) is None:
            return
        trainer = self._trainer
        fit_loop = trainer.fit_loop
        run = self._run
        position = run.position
        self.epoch_start.load_state_dict(state["epoch_start"])
        every = trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        keeps_loaders = not every or position.epoch - state["loaded_in"] < every
        loaded_in = state["loaded_in"] if keeps_loaders else position.epoch
        if every and (self.epoch_start.repeat(range(loaded_in)) or loaded_in != position.epoch):
            fit_loop._combined_loader = None
            with in_epoch(trainer, loaded_in):
                fit_loop.setup_data()
        self.epoch_start.repeat(range(loaded_in if every else 0, position.epoch + 1))
        self._saved = None
        if not keeps_loaders:
            return
        fit_loop._last_train_dl_reload_epoch = loaded_in
        datamodule = getattr(trainer, "datamodule", None)
        at = Resumption(
            epoch=position.epoch,
            step=0 if position.last else position.batch,
            workers=state["workers"],
            processes=state["processes"] or run.transport.size,
            allows_repeats=run.rule.allow_repeats,
            may_be_restored=hooks.defines(datamodule, "load_state_dict"),
        )
        run.feed.load_state_dict(state, at)

    @contextmanager
    def length_of_epoch(self) -> Iterator[None]:
        """Around an epoch. One that was begun on another layout has another number of steps."""
        trainer = self._trainer
        loaders = loaders_of(trainer)
        limits = loaders.limits_in(self._run.position.epoch)
        patches: list[Patch] = []
        if limits != loaders.limits:
            steps = loaders.steps_of(limits)
            counts = [float("inf") if each is None else each for each in (steps, *limits)]
            patches += [(trainer.fit_loop, "max_batches", counts[0])]
            patches += [(trainer.fit_loop._combined_loader, "_limits", counts[1:])]
            if isinstance(share := trainer.val_check_interval, float):
                every = counts[0] if steps is None else max(1, int(steps * share))
                patches += [(trainer, "val_check_batch", every)]
        with patched(*patches):
            yield
