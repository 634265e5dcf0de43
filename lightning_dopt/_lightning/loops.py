"""Lightning's fit loop, driving a run. A Trainer's own loop is given this class."""

from contextlib import closing, nullcontext
from functools import partial
from typing import Any

from lightning.fabric.utilities.data import _auto_add_worker_init_fn
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.loops import _FitLoop
from lightning.pytorch.loops.fit_loop import RestartStage
from lightning.pytorch.trainer.connectors.data_connector import _DataConnector
from lightning.pytorch.trainer.states import RunningStage
from torch.utils.data import DataLoader
from typing_extensions import override

from lightning_dopt._engine.data.shielding import Shielded, shielded
from lightning_dopt._lightning import hooks
from lightning_dopt._lightning.session import Session
from lightning_dopt._patching import patched


class FitLoop(_FitLoop):
    @property
    def _session(self) -> Session:
        return self.trainer.strategy._session  # type: ignore[attr-defined]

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
        with patched((self.trainer, "log_every_n_steps", 1)) if strategy.is_federated else nullcontext():
            super().setup_data()
        if self._combined_loader is not previous and self._combined_loader is not None:
            loaders = self._combined_loader.flattened
            strategy._check_loaders([loader.source for loader in loaders])
            for loader in loaders:
                loader.ready = True

    @property
    @override
    def done(self) -> bool:
        return super().done if self._session is None else self._session.stopper.is_done(super().done)

    @override
    def reset(self) -> None:
        super().reset()
        if self._session is not None and self._session.run.position.stage != "between":
            self._restart_stage = RestartStage.RESTARTED_MID_EPOCH

    @override
    def on_run_start(self) -> None:
        with self._session.showing("on_train_start"):
            super().on_run_start()

    @override
    def on_advance_start(self) -> None:
        position, trainer = self._session.run.position, self.trainer
        if position.stage != "between":
            super().on_advance_start()
            for callback in hooks.callbacks_of(trainer):
                if isinstance(callback, GradientAccumulationScheduler):
                    callback.on_train_epoch_start(trainer, trainer.lightning_module)
            if trainer.progress_bar_callback is not None:
                trainer.progress_bar_callback.on_train_epoch_start(trainer, trainer.lightning_module)
            return
        with self._session.showing("on_train_epoch_start"):
            super().on_advance_start()
        position.stage = "ready"

    @override
    def advance(self) -> None:
        """An epoch. It has no use for Lightning's epoch loop, which broadcasts a flag before every batch."""
        session, position = self._session, self._session.run.position
        with hooks.profiled(self.trainer, "run_training_epoch"):
            if position.batch == 0:
                self.epoch_loop.reset()
            self._finish_step()
            if not position.last and position.batch >= self.max_batches:  # resumed where an epoch is shorter now
                position.last = self.epoch_loop.batch_progress.is_last_batch = True
                self.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
            with closing(session.run.rows()) as rows:  # type: ignore[type-var]
                while not position.last and not session.stopper.is_done(self.epoch_loop.done):
                    with hooks.profiled(self.trainer, "[_TrainingEpochLoop].train_dataloader_next"):
                        item = next(rows, None)
                    if item is None:
                        position.last = True
                        break
                    session.step(*item)
                    self._finish_step()

    def _finish_step(self) -> None:
        """Validation and plateau schedulers. A checkpoint may have been saved before or between them."""
        session, position, validates = self._session, self._session.run.position, False
        fetcher: Any = None  # only a step that takes `dataloader_iter` needs one
        if position.stage == "ready":
            return
        if position.stage == "stepped":
            session.stopper.gate()
            validates = self.epoch_loop._should_check_val_fx(fetcher)
            if getattr(self.trainer, "_val_check_time_interval", None) is not None:
                validates = session.run.transport.from_first(validates)
            position.stage = "validated"
        showing = session.showing("on_validation_start", always=True) if validates else nullcontext()
        with showing, patched((self.epoch_loop, "_should_check_val_fx", partial(_answer, validates))):
            self.epoch_loop.on_advance_end(fetcher)
        position.stage = "ready"
        session.stopper.gate()

    @override
    def on_advance_end(self) -> None:
        run = self._session.run
        complete = run.position.last
        if run.replay is not None:
            run.replay.end_epoch()
        if complete:
            run.position.stage = "closed"
        else:
            run.view.ignore_further_edits()
        with self._session.showing("on_train_epoch_end"):
            super().on_advance_end()
        if complete:
            run.position.next_epoch()
        self._session.stopper.gate()

    @override
    def on_run_end(self) -> None:
        run = self._session.run
        run.view.ignore_further_edits()
        if run.replay is not None:
            run.replay.end()
        with self._session.showing("on_train_end", always=True):
            super().on_run_end()


def _answer(answer: bool, _: Any) -> bool:
    return answer


class DataConnector(_DataConnector):
    @override
    def _prepare_dataloader(self, dataloader: object, shuffle: bool, mode: RunningStage) -> object:
        strategy: Any = self.trainer.strategy
        if mode == RunningStage.TRAINING:
            prepared = strategy._worker_loader(dataloader)
            self._shield(prepared.source.loader)
            return prepared
        try:
            dataloader = super()._prepare_dataloader(dataloader, shuffle, mode)
        except TypeError:  # a custom batch sampler can't be split, so every process evaluates all of it
            if getattr(dataloader, "batch_size", 0) is not None:
                raise
        if self.trainer.state.fn == "fit":
            self._shield(dataloader)
        return dataloader

    def _shield(self, loader: object) -> None:
        if isinstance(loader, DataLoader) and loader.num_workers and not isinstance(loader.worker_init_fn, Shielded):
            _auto_add_worker_init_fn(loader, self.trainer.global_rank)  # Lightning seeds only a loader that has none
            strategy: Any = self.trainer.strategy
            strategy._until_teardown.enter_context(shielded(loader))
