"""The engine as a Lightning strategy: setting up, and the life of a run."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.imports import _IS_INTERACTIVE
from lightning.fabric.utilities.optimizer import _optimizers_to_device
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from typing_extensions import override

from lightning_dopt._engine import format as _format
from lightning_dopt._engine.comm.agreement import Meeting
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.data.sources import Context, Source
from lightning_dopt._engine.layout import Layout
from lightning_dopt._engine.workers.optimizers import copy_state, with_inner
from lightning_dopt._lightning import hooks, loops, preflight, saving, stock_callbacks
from lightning_dopt._lightning.checkpoints import CheckpointConnector
from lightning_dopt._lightning.feed import WorkerLoader, give_loaders_back
from lightning_dopt._lightning.processes import Processes
from lightning_dopt._lightning.resume import Resume
from lightning_dopt._lightning.run import Run, Setting
from lightning_dopt._lightning.stopping import Signals
from lightning_dopt._lightning.summary import summary
from lightning_dopt._seeds import derive


class Engine(Processes):
    """Unlike DDP, it wraps no model."""

    _resume: Resume | None = None
    _saved: saving.Saved | None = None
    _may_save = True
    _restoring = False
    _loaders = 0

    def __init__(
        self, start_method: Any, timeout: timedelta, process_group_backend: str | None, cluster_environment: Any
    ) -> None:
        super().__init__(
            start_method=start_method or ("fork" if _IS_INTERACTIVE else "popen"),
            timeout=timeout,
            process_group_backend=process_group_backend,
            cluster_environment=cluster_environment,
        )
        self._given = process_group_backend, cluster_environment
        self._parcel: dict[str, Any] = {}

    @property  # type: ignore[override]
    def _accelerator(self) -> Any:
        # A new Trainer reads this first, and would take the devices and precision that an earlier one left here for
        # the user's choice. There is no hook for it.
        if sys._getframe(1).f_code.co_name == "_check_config_and_set_final_flags":
            self._own_accelerator = self._precision_plugin = self._checkpoint_io = self._parallel_devices = None
            self._process_group_backend, self.cluster_environment = self._given
            self._setting = self._saved = self._lightning_module = self._model = None
            self._reset_optimizers_and_schedulers()
        return self._own_accelerator

    @_accelerator.setter
    def _accelerator(self, accelerator: Any) -> None:
        self._own_accelerator = accelerator

    @override
    def __getstate__(self) -> dict[str, Any]:
        transient = {"_current_run", "_setting", "_saved", "_resume", "_callbacks", "_fresh_states"}
        transient |= self._current_run.transient if self._current_run else set()
        return {name: value for name, value in super().__getstate__().items() if name not in transient} | {
            "_parcel": {}
        }

    def _install(self, trainer: pl.Trainer) -> None:
        trainer.fit_loop.__class__ = loops.FitLoop
        trainer.fit_loop.epoch_loop.__class__ = loops.EpochLoop
        trainer._data_connector.__class__ = loops.DataConnector
        trainer._checkpoint_connector.__class__ = CheckpointConnector
        trainer._signal_connector.__class__ = Signals

    @override
    def setup_environment(self) -> None:
        self._install(self._trainer)
        self._may_save, self._resume, self._restoring = True, None, False
        if self._trainer.state.fn == "fit":
            self._check_processes()
            self._setting, self._saved, self._parcel = None, None, {}
        super().setup_environment()

    @override
    def setup(self, trainer: pl.Trainer) -> None:
        module = trainer.lightning_module
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        self.precision_plugin.convert_module(module)
        self.model_to_device()
        transport = self._transport
        if trainer.state.fn != "fit":
            preflight.copy_from_first(module, transport)
            self.setup_precision_plugin()
            return
        self._callbacks = hooks.callbacks_of(trainer)
        layout = self._agree(trainer, transport)
        if self._resume is not None:
            self._resume.undo_rounding(module)
        if self._layer_sync:
            self.model = self._layer_sync.apply(module)
        preflight.copy_from_first(module, transport)
        self._reset_optimizers_and_schedulers()
        preflight.memory_for_workers(trainer, self, layout)  # configure_optimizers may deal out the data
        self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        _optimizers_to_device(self.optimizers, self.root_device)
        self._fresh_states = {
            each: copy_state(each.state) for each in with_inner(self.optimizers, torch.optim.Optimizer)
        }
        assert self._setting is not None
        self._setting.memory = preflight.memory_for_workers(trainer, self, layout)
        preflight.check_optimizers(trainer, layout)
        self._check(layout)

    def _agree(self, trainer: pl.Trainer, transport: Transport) -> Layout:
        """Settle the workers, groups and seeds, the same on all processes."""
        saved = self._resume.of(self) if self._resume else {}
        workers = self.workers or max(saved.get("workers", 0), transport.size)
        if self.workers is None and workers == 1 and self._needs_peers:
            rank_zero_warn(
                f"{type(self).__name__} has one worker, as there is one device, so there is nothing to exchange. Pass"
                " `workers=`, for example `workers=8`, to run several on this device."
            )
        group_size = self.group_size
        if isinstance(group_size, str):
            resumed = saved.get("workers") == workers
            if not resumed and workers % self.num_nodes:
                raise ValueError(
                    f'`group_size="node"` needs `workers={workers}` to be a multiple of the {self.num_nodes} nodes.'
                )
            group_size = saved["group_size"] if resumed else workers // self.num_nodes
        if workers % int(group_size):
            raise ValueError(f"`group_size={group_size}` does not divide the {workers} workers. Pass `workers=`.")
        layout = Layout(workers, transport.size, transport.rank, int(group_size))
        preflight.check_module(trainer, self, layout)
        if not transport.alone():
            step = self._resume.global_step if self._resume else None
            preflight.agree(transport, preflight.facts_of(trainer, self) | {"the step of the checkpoint": step})
        global_seed = os.environ.get("PL_GLOBAL_SEED")
        seed = saved.get("seed", int(global_seed or torch.initial_seed())) if self.seed is None else self.seed
        seeds = transport.from_first((seed, saved.get("sampler_seed", int(global_seed or 0))))
        self._setting = Setting(layout, transport, Meeting(transport), *seeds)
        return layout

    def _worker_loader(self, loader: Any) -> WorkerLoader:
        trainer, setting = self._trainer, self._setting
        if setting is None:
            raise RuntimeError(
                "The training data is dealt out once the workers are known. Ask for `estimated_stepping_batches` in"
                " `configure_optimizers` or later."
            )
        context = Context(
            setting.layout,
            setting.transport,
            derive(setting.seed, self._loaders) if self._loaders else setting.seed,
            trainer.current_epoch,
            setting.sampler_seed,
            shuffle=not trainer.overfit_batches,  # type: ignore[attr-defined]
            already_split=not trainer._accelerator_connector.use_distributed_sampler,
        )
        self._loaders += 1
        # A CombinedLoader that is loaded again still holds what was put in it the last time.
        return WorkerLoader(self._source(loader.source.loader if isinstance(loader, WorkerLoader) else loader, context))

    def _check_loaders(self, sources: list[Source]) -> None:
        sizes = [
            (source.steps, None if source.local or not source.plan else sum(source.plan.sizes)) for source in sources
        ]
        preflight.agree(self._transport, {"the steps and samples of the training data": sizes})

    @contextmanager
    def _running(self) -> Iterator[Run | None]:
        trainer, setting, resume = self._trainer, self._setting, self._resume
        assert setting is not None
        if self._current_run is not None:
            raise RuntimeError(
                "The fit loop can't run inside itself. Use the Tuner before `fit`, or in `on_fit_start`."
            )
        self._resume, self._saved = None, None
        position, saved = Resume.begin(resume, self, trainer, setting.layout)
        trainer.fit_loop.setup_data()
        if trainer.train_dataloader is None or trainer.num_training_batches == 0:
            rank_zero_info("`Trainer.fit` stopped: No training batches.")
            yield None
            return
        run = self._current_run = Run(self, trainer, setting, position, saved)
        try:
            with run.session():
                run.start_algorithm()
                if saved is not None:
                    saving.restore(run, saved)
                self._began(resume.saved if resume else None)
                del resume, saved
                run.begun, self._restoring = True, False
                if not hooks.is_tuning(trainer):
                    rank_zero_info(summary(run))
                    stock_callbacks.warn_of_costs(run)
                yield run
            first = self._first_exchange()
            if 0 < position.step < first and not hooks.is_tuning(trainer):
                rank_zero_warn(
                    f"The run ended at step {position.step}, before its `period` brought the first exchange at step"
                    f" {first}: the workers trained apart. Use a shorter period, or train for longer."
                )
        finally:
            self._release(run)

    def _release(self, run: Run) -> None:
        """Keep only what a later ``save_checkpoint`` needs, on the host."""
        try:
            if run.view.display is not None and run.begun:
                run.view.seal()
                self._saved = saving.keep(run)
        finally:
            for name in run.transient:
                delattr(self, name)
            self._current_run = None
            run.transport.disconnect()
            if run.view.display is not None:
                run.view.display.hand_over()
            vars(run).clear()  # its parts refer to each other, and hold the workers' memory

    @override
    def teardown(self) -> None:
        if self._setting is not None:
            give_loaders_back(self._trainer)
        super().teardown()

    @override
    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self._restoring = self._trainer.state.fn == "fit"
        try:
            checkpoint = super().load_checkpoint(checkpoint_path, *args, **kwargs)
        except FileNotFoundError:
            raise
        except Exception as error:
            raise _format.unreadable(checkpoint_path, error) from error
        if self._trainer.state.fn == "fit":
            self._resume = Resume.read(checkpoint, checkpoint_path, self._trainer.lightning_module)
        return checkpoint

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        return saving.standalone(super().lightning_module_state_dict())

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if not self.is_global_zero or not self._may_save:
            return
        path = os.fspath(filepath)
        if self._saved is not None and self._saved.broken:
            rank_zero_warn(f"{path} was not written: the weights of workers {self._saved.broken} are not finite.")
        elif self._restoring and self._trainer.interrupted:
            rank_zero_warn(f"{path} was not written: the run failed before it had taken up its checkpoint.")
        elif self._transport.isolated and os.path.exists(path):
            rank_zero_warn(f"{path} was kept as it is: after a failure, process 0 has only its own workers to save.")
        elif type(self.checkpoint_io) is TorchCheckpointIO and storage_options is None and "://" not in path:
            saving.write_atomically(checkpoint, path)
        else:
            super().save_checkpoint(checkpoint, filepath, storage_options)

    @override
    def remove_checkpoint(self, filepath: Any) -> None:
        failed = self._transport.isolated or self._restoring or (self._saved and self._saved.broken)
        if self._may_save and not failed:
            super().remove_checkpoint(filepath)
