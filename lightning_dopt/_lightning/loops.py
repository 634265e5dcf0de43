"""Lightning's fit and epoch loops, driving a run. A Trainer's own loops are given these classes."""

from contextlib import closing
from typing import Any

from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from lightning.pytorch.loops.fit_loop import RestartStage
from lightning.pytorch.trainer.connectors.data_connector import _DataConnector
from lightning.pytorch.trainer.states import RunningStage
from typing_extensions import override

from lightning_dopt._lightning import hooks
from lightning_dopt._lightning.run import Run
from lightning_dopt._patching import patched


def _run_of(loop: Any) -> Run:
    return loop.trainer.strategy._run


class FitLoop(_FitLoop):
    @override
    def run(self) -> None:
        strategy: Any = self.trainer.strategy
        with strategy._running() as run:
            if run is None or self.skip:
                return
            position = run.position
            if position.stage == "closed":
                # The checkpoint was saved before the plateau schedulers of its epoch.
                with patched((self.epoch_progress.current, "completed", position.epoch)):
                    self.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
                position.next_epoch()
            super().run()

    @override
    def setup_data(self) -> None:
        strategy: Any = self.trainer.strategy
        previous, strategy._loaders = self._combined_loader, 0
        # Every round is logged, so Lightning has no reason to warn of an epoch shorter than the logging interval.
        with patched(*[(self.trainer, "log_every_n_steps", 1)] * strategy._counts_rounds):
            super().setup_data()
        if self._combined_loader is not previous and self._combined_loader is not None:
            loaders = self._combined_loader.flattened
            strategy._check_loaders([loader.source for loader in loaders])
            for loader in loaders:
                loader.ready = True

    @property
    @override
    def done(self) -> bool:
        run = self.trainer.strategy._current_run  # type: ignore[attr-defined]
        return super().done if run is None else run.stopper.is_done(super().done)

    @override
    def reset(self) -> None:
        super().reset()
        if _run_of(self).position.stage != "between":
            self._restart_stage = RestartStage.RESTARTED_MID_EPOCH

    @override
    def on_run_start(self) -> None:
        with _run_of(self).view.hooks("on_train_start"):
            super().on_run_start()

    @override
    def on_advance_start(self) -> None:
        run, trainer = _run_of(self), self.trainer
        if run.position.stage != "between":
            super().on_advance_start()
            for callback in hooks.callbacks_of(trainer):
                if isinstance(callback, GradientAccumulationScheduler):
                    callback.on_train_epoch_start(trainer, trainer.lightning_module)
            if trainer.progress_bar_callback is not None:
                trainer.progress_bar_callback.on_train_epoch_start(trainer, trainer.lightning_module)
            return
        with run.view.hooks("on_train_epoch_start"):
            super().on_advance_start()
        run.position.stage = "ready"

    @override
    def on_advance_end(self) -> None:
        run = _run_of(self)
        position = run.position
        complete = position.last
        run.algorithm._epoch_ended(complete)
        if complete:
            position.stage = "closed"
        else:
            run.view.seal()
        with run.view.hooks("on_train_epoch_end"):
            super().on_advance_end()
        if complete:
            position.next_epoch()
        run.stopper.gate()

    @override
    def on_run_end(self) -> None:
        run = _run_of(self)
        run.view.seal()
        run.algorithm._ended()
        with run.view.hooks("on_train_end", always=True):
            super().on_run_end()


class EpochLoop(_TrainingEpochLoop):
    """It has no use for the parent's ``advance``, which broadcasts a flag before every batch."""

    _validates = False

    @override
    def run(self, data_fetcher: Any) -> None:
        run = _run_of(self)
        position = run.position
        if position.batch == 0:
            self.reset()
        self._finish_step(data_fetcher)
        with closing(run.feed.epoch(position)) as rows:  # type: ignore[type-var]
            while not position.last and not run.stopper.is_done(self.done):
                with hooks.profiled(self.trainer, "[_TrainingEpochLoop].train_dataloader_next"):
                    item = next(rows, None)
                if item is None:
                    position.last = True
                    break
                run.step(*item)
                self._finish_step(data_fetcher)

    def _finish_step(self, data_fetcher: Any) -> None:
        """Validation and plateau schedulers. A checkpoint may have been saved before or between them."""
        run = _run_of(self)
        position = run.position
        if position.stage == "ready":
            return
        self._validates = False
        if position.stage == "stepped":
            run.stopper.gate()
            self._validates = super()._should_check_val_fx(data_fetcher)
            if getattr(self.trainer, "_val_check_time_interval", None) is not None:
                self._validates = run.transport.from_first(self._validates)
            position.stage = "validated"
        if self._validates:
            with run.view.hooks("on_validation_start", always=True):
                self.on_advance_end(data_fetcher)
        else:
            self.on_advance_end(data_fetcher)
        position.stage = "ready"
        run.stopper.gate()

    @override
    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        return self._validates


class DataConnector(_DataConnector):
    @override
    def _prepare_dataloader(self, dataloader: object, shuffle: bool, mode: RunningStage) -> object:
        if mode == RunningStage.TRAINING:
            return self.trainer.strategy._worker_loader(dataloader)  # type: ignore[attr-defined]
        try:
            return super()._prepare_dataloader(dataloader, shuffle, mode)
        except TypeError:
            if getattr(dataloader, "batch_size", 0) is not None:
                raise
            return dataloader  # a custom batch sampler can't be split, so every process evaluates all of it

    @override
    def _requires_distributed_sampler(self, dataloader: Any) -> bool:
        return self.trainer.world_size > 1 and super()._requires_distributed_sampler(dataloader)
