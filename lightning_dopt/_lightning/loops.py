"""Lightning's fit loop, driving a run. A Trainer's own loop is given this class."""

from contextlib import closing, nullcontext
from typing import Any

from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.loops import _FitLoop
from lightning.pytorch.loops.fit_loop import RestartStage
from typing_extensions import override

from lightning_dopt._lightning import hooks
from lightning_dopt._lightning.counters import in_epoch
from lightning_dopt._lightning.driver import Driver
from lightning_dopt._lightning.parts import parts_of
from lightning_dopt._lightning.session import not_dealt_yet
from lightning_dopt._patching import patched


class FitLoop(_FitLoop):
    _driver: Driver
    """It exists only while the loop runs."""

    @override
    def run(self) -> None:
        session = parts_of(self.trainer).fit_session
        assert session is not None
        with session.running() as driver:
            if driver is None:
                return
            with patched((self, "_driver", driver)):
                if self.skip:
                    return
                position = driver.run.position
                if position.stage == "closed":
                    # The checkpoint was saved before the plateau schedulers of its epoch.
                    with in_epoch(self.trainer, position.epoch), driver.monitoring():
                        self.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
                    driver.run.next_epoch()
                super().run()

    @override
    def setup_data(self) -> None:
        if self._combined_loader is not None and not self._should_reload_train_dl:
            return
        if (session := parts_of(self.trainer).fit_session) is None:
            raise not_dealt_yet()
        with session.loading_data():
            super().setup_data()

    @property
    @override
    def done(self) -> bool:
        return self._driver.stopper.is_done(super().done) if hasattr(self, "_driver") else super().done

    @override
    def reset(self) -> None:
        super().reset()
        if hasattr(self, "_driver") and self._driver.run.position.stage != "between":
            self._restart_stage = RestartStage.RESTARTED_MID_EPOCH

    @override
    def on_run_start(self) -> None:
        with self._driver.showing("on_train_start"):
            super().on_run_start()
        self._driver.run.finish_start()
        self._driver.data.apply()

    @override
    def on_save_checkpoint(self) -> dict[str, Any]:
        """The run saves its loaders' places itself."""
        with patched((self, "_combined_loader", None)):
            return super().on_save_checkpoint()

    @override
    def on_advance_start(self) -> None:
        position = self._driver.run.position
        trainer = self.trainer
        if position.stage != "between":
            super().on_advance_start()
            for callback in hooks.callbacks_of(trainer):
                if isinstance(callback, GradientAccumulationScheduler):
                    callback.on_train_epoch_start(trainer, trainer.lightning_module)
            if trainer.progress_bar_callback is not None:
                trainer.progress_bar_callback.on_train_epoch_start(trainer, trainer.lightning_module)
            return
        epoch_start = self._driver.data.epoch_start
        with (
            self._driver.showing("on_train_epoch_start"),
            epoch_start.watching() if epoch_start.has_hooks else nullcontext(),
        ):
            super().on_advance_start()
        position.stage = "ready"

    @override
    def advance(self) -> None:
        """An epoch. It has no use for Lightning's epoch loop, which broadcasts a flag before every batch."""
        driver = self._driver
        run = driver.run
        position = run.position
        length = driver.data.length_of_epoch() if driver.data.has_resumed else nullcontext()
        with driver.profile("run_training_epoch"), length:
            if position.batch == 0:
                self.epoch_loop.reset()
            driver.after_batch()
            if not position.last and position.batch >= self.max_batches:  # resumed where an epoch is shorter now
                position.last = self.epoch_loop.batch_progress.is_last_batch = True
                self.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
            with closing(run.training.batches()) as batches:  # type: ignore[type-var]
                while not position.last and not driver.stopper.is_done(self.epoch_loop.done):
                    with driver.profile("[_TrainingEpochLoop].train_dataloader_next"):
                        item = next(batches, None)
                    if item is None:
                        position.last = True
                        break
                    row, is_last = item
                    with driver.around_batch(row, is_last) as (turns, ends_step):
                        run.train(turns, ends_step, is_last)
                    turns = []  # or their batches would stay on the device
                    driver.after_batch()

    @override
    def on_advance_end(self) -> None:
        run = self._driver.run
        is_complete = run.position.last
        for companion in run.companions.values():
            companion.end_epoch()
        if is_complete:
            run.position.stage = "closed"
        else:
            run.view.ignore_further_edits()
        explaining = self._driver.logs.explaining_drops()
        with self._driver.showing("on_train_epoch_end"), self._driver.monitoring(), explaining:
            super().on_advance_end()
        if is_complete:
            run.next_epoch()
        self._driver.stopper.gate()

    @override
    def on_run_end(self) -> None:
        run = self._driver.run
        run.view.ignore_further_edits()
        for companion in run.companions.values():
            companion.end()
        with self._driver.showing("on_train_end", always=True):
            super().on_run_end()
