"""The engine as a Lightning strategy: setting up, and the life of a run."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.optimizer import _optimizers_to_device
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from typing_extensions import override

from lightning_dopt._describing import arguments_of, plain_of
from lightning_dopt._engine import preflight, saving
from lightning_dopt._engine.budget import Budget
from lightning_dopt._engine.comm.agreement import Rendezvous
from lightning_dopt._engine.comm.transport import PeerError
from lightning_dopt._engine.data.sources import Context, Source
from lightning_dopt._engine.dealing import source_for
from lightning_dopt._engine.layout import Layout
from lightning_dopt._engine.position import Position
from lightning_dopt._engine.resume import Resume
from lightning_dopt._engine.run import Run, Setting
from lightning_dopt._engine.summary import summary, warn_if_never_exchanged
from lightning_dopt._engine.workers.optimizers import copy_state, with_inner
from lightning_dopt._lightning import checkpoints, hooks, loops, stock_callbacks
from lightning_dopt._lightning.counters import position_of, set_counters
from lightning_dopt._lightning.hook_watch import HookWatch
from lightning_dopt._lightning.loaders import WorkerLoader, give_loaders_back
from lightning_dopt._lightning.session import Session
from lightning_dopt._lightning.stopping import Signals
from lightning_dopt._lightning.storage import Storage
from lightning_dopt._patching import patched
from lightning_dopt._seeds import derive

_SHARED_SETTINGS = (
    "accumulate_grad_batches",
    "check_val_every_n_epoch",
    "limit_train_batches",
    "limit_val_batches",
    "max_epochs",
    "max_steps",
    "precision",
    "val_check_interval",
)


class Adapter(Storage):
    """Unlike DDP, it wraps no model."""

    _made_in_start: frozenset[str] = frozenset()
    _hook_watch: HookWatch | None = None
    _offered = False
    _own_plugin: Any = None
    _trainers_plugin: Any = None
    """The checkpoint plugin that was set on the strategy, and the one that the latest Trainer left it with."""
    _loaders = 0

    def __init__(
        self, start_method: Any, timeout: timedelta, process_group_backend: str | None, cluster_environment: Any
    ) -> None:
        interactive = hasattr(sys, "ps1") or sys.flags.interactive
        self._patience = timeout
        super().__init__(
            start_method=start_method or ("fork" if interactive else "popen"),
            timeout=timeout,
            process_group_backend=process_group_backend,
            cluster_environment=cluster_environment,
        )
        self._given = process_group_backend, cluster_environment
        self._from_children: dict[str, Any] = {}

    def check_setup(self, trainer: pl.Trainer, workers: int) -> None:
        """Called once the optimizers exist, to refuse what can't work. ``workers`` counts those of all processes."""

    @property  # type: ignore[override]
    def accelerator(self) -> Any:
        return self._own_accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        self._own_accelerator = accelerator

    @property  # type: ignore[override]
    def _accelerator(self) -> None:
        """Only a new Trainer reads this, first of all, to learn whether the user chose an accelerator here.

        It would take the devices and precision that an earlier Trainer left for such a choice, and there is no hook.
        """
        if self._own_accelerator is not None:
            self.accelerator = self.precision_plugin = self.parallel_devices = None  # type: ignore[assignment]
            if self._checkpoint_io is self._trainers_plugin:
                self._checkpoint_io = self._own_plugin
            self._process_group_backend, self.cluster_environment = self._given
            self._setting, self._saved, self.optimizers, self.lr_scheduler_configs = None, None, [], []
            self.connect(None)  # type: ignore[arg-type]
        self._own_plugin = self._checkpoint_io

    @_accelerator.setter
    def _accelerator(self, accelerator: Any) -> None:
        self._own_accelerator = accelerator

    @override
    def _configure_launcher(self) -> None:
        """The last thing that a new Trainer does to its strategy."""
        self._trainers_plugin = self._checkpoint_io
        super()._configure_launcher()

    @override
    def __eq__(self, other: object) -> bool:
        """A Trainer first compares its strategy with "auto". If it then refuses it, it prints its ``repr``."""
        self._offered = self._offered or (isinstance(other, str) and other == "auto")
        return self is other

    __hash__ = object.__hash__

    def _import_hint(self) -> str | None:
        if not self._offered or self._own_accelerator is not None:
            return None
        paths = "`lightning_dopt` for a `lightning.pytorch` Trainer, and from `lightning_dopt.pytorch_lightning`"
        return f"{type(self).__name__}(...). Import it from {paths} for a `pytorch_lightning` one"

    @property
    @override
    def world_size(self) -> int:
        size, watch = super().world_size, self._hook_watch
        workers = self._setting.layout.workers if self._setting else self.workers or size
        if watch is not None and workers != size and not watch.warned and (hook := watch.module_hook()):
            watch.warned = True
            rank_zero_warn(
                f"The module's `{hook}` reads `trainer.world_size`, which counts the processes ({size}) and not the"
                f" {workers} workers, so its result depends on the layout. Use `trainer.strategy.workers`. Code that"
                " gathers from other workers needs one worker per process."
            )
        return size

    @override
    def __dir__(self) -> list[str]:
        """A debugger reads all that is listed."""
        return [name for name in super().__dir__() if name != "_accelerator"]

    @override
    def __getstate__(self) -> dict[str, Any]:
        transient = {
            "_session",
            "_setting",
            "_saved",
            "_resume",
            "_callbacks",
            "_hook_watch",
            "_until_teardown",
            "_own_folders",
            "_made_in_start",
            *self._made_in_start,
        }
        state = {name: value for name, value in super().__getstate__().items() if name not in transient}
        return state | {"_from_children": {}}

    def _install(self, trainer: pl.Trainer) -> None:
        trainer.fit_loop.__class__ = loops.FitLoop
        trainer._data_connector.__class__ = loops.DataConnector
        trainer._checkpoint_connector.__class__ = checkpoints.CheckpointConnector
        trainer._signal_connector.__class__ = Signals

    @override
    def setup_environment(self) -> None:
        self._install(self._trainer)
        self._may_save, self._resume, self._restoring, self._broken_off = True, None, False, False
        if self._trainer.state.fn == "fit":
            self._check_processes()
            self._setting, self._saved, self._from_children, self._folders = None, None, {}, frozenset()
            self._hook_watch, self._until_teardown = HookWatch(self._trainer), ExitStack()
            self._until_teardown.callback(self._hook_watch.close)
        super().setup_environment()
        self._note_own_folders()

    @override
    def setup(self, trainer: pl.Trainer) -> None:
        module = trainer.lightning_module
        self.accelerator.setup(trainer)
        self.precision_plugin.convert_module(module)
        self.model_to_device()
        if trainer.state.fn != "fit":
            preflight.copy_from_first(module, self._transport)
            self.setup_precision_plugin()
            return
        self._callbacks = hooks.callbacks_of(trainer)
        setting = self._setting = self._agree(trainer)
        if self._resume is not None:
            self._resume.undo_rounding(module)
        if self._layer_sync:
            self.model = self._layer_sync.apply(module)
        preflight.copy_from_first(module, setting.transport)
        self.optimizers, self.lr_scheduler_configs = [], []
        self._budget(setting.layout)  # configure_optimizers may deal out the data
        self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        _optimizers_to_device(self.optimizers, self.root_device)
        setting.fresh_states = {o: copy_state(o.state) for o in with_inner(self.optimizers, torch.optim.Optimizer)}
        self._budget(setting.layout)
        if trainer.lr_scheduler_configs and not module.automatic_optimization:
            preflight.check_schedulers_stepped_by_hand(self.optimizers, setting.layout)
        if not self.runs_backward and any(isinstance(each, torch.optim.LBFGS) for each in self.optimizers):
            raise ValueError("LBFGS needs exact gradients from its closure, and this is an estimate. Use SGD or Adam.")
        self.check_setup(trainer, setting.layout.workers)
        self._join_hyperparameters(module, setting.layout.workers)

    def _join_hyperparameters(self, module: pl.LightningModule, workers: int) -> None:
        """They go with the module's, since TensorBoard takes only one set."""
        given = {"strategy": type(self).__name__} | arguments_of(self) | {"workers": workers}
        ours = {f"dopt/{name}": plain_of(value) for name, value in given.items()}
        joined = {**(module.hparams_initial if module._log_hyperparams else {}), **ours}
        self._until_teardown.enter_context(
            patched((module, "_hparams_initial", joined), (module, "_log_hyperparams", True))
        )

    def _budget(self, layout: Layout) -> Budget:
        trainer, module = self._trainer, self._trainer.lightning_module
        keeps = trainer.accumulate_grad_batches > 1 or not module.automatic_optimization
        parts = self, layout, module, self.optimizers, self.root_device
        return preflight.budget_for(*parts, keeps_gradients=keeps, processes_per_host=trainer.num_devices)

    def _check_trainer(self, trainer: pl.Trainer, layout: Layout) -> None:
        module, name, limit = trainer.lightning_module, type(self).__name__, trainer.limit_train_batches
        if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
            raise ValueError(
                f"{name} hands each worker its own batch, so it can't run `training_step(dataloader_iter)`. Use"
                " `training_step(batch, batch_idx)`."
            )
        if self.is_federated and isinstance(limit, float) and 0 < limit < 1:
            raise ValueError(
                f"An epoch of {name} is a round, so `limit_train_batches` can't be a fraction. Use `local_steps`, or"
                " give the most batches that a client takes."
            )
        if self.epoch_fraction is not None and trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
            raise ValueError(
                f"With these arguments {name} remembers its batches, as for `prioritize` and `keep_best`, so turn"
                " `reload_dataloaders_every_n_epochs` off."
            )
        preflight.check_module(module, self, layout, synchronises_batch_norm=bool(self._layer_sync))
        if not module.automatic_optimization:
            preflight.check_manual_optimization(self, layout)

    def _agree(self, trainer: pl.Trainer) -> Setting:
        """Settle the workers, groups and seeds, the same on all processes."""
        transport, saved = self._transport, self._resume.of(self) if self._resume else {}
        layout = preflight.layout_for(self, transport, self.num_nodes, saved)
        self._check_trainer(trainer, layout)
        if not transport.alone():
            settings = {name: getattr(trainer, name) for name in _SHARED_SETTINGS}
            facts = preflight.facts_of(self, trainer.lightning_module, settings)
            step = self._resume.global_step if self._resume else None
            preflight.agree(transport, facts | {"the step of the checkpoint": step})
        global_seed = os.environ.get("PL_GLOBAL_SEED")
        seed = saved.get("seed", int(global_seed or torch.initial_seed())) if self.seed is None else self.seed
        seeds = transport.from_first((seed, saved.get("sampler_seed", int(global_seed or 0))))
        return Setting(layout, transport, Rendezvous(transport), *seeds)

    def _worker_loader(self, loader: Any) -> WorkerLoader:
        trainer, setting, number = self._trainer, self._setting, self._loaders
        if setting is None:
            raise RuntimeError(
                "The training data is dealt out once the workers are known. Ask for `estimated_stepping_batches` in"
                " `configure_optimizers` or later."
            )
        context = Context(
            setting.layout,
            setting.transport,
            derive(setting.seed, number) if number else setting.seed,
            trainer.current_epoch,
            setting.sampler_seed,
            shuffle=not trainer.overfit_batches,  # type: ignore[attr-defined]
            already_split=not trainer._accelerator_connector.use_distributed_sampler,
        )
        self._loaders += 1
        # A CombinedLoader that is loaded again still holds what was put in it the last time.
        loader = loader.source.loader if isinstance(loader, WorkerLoader) else loader
        return WorkerLoader(source_for(self, loader, context, number))

    def _check_loaders(self, sources: list[Source]) -> None:
        sizes = [(each.steps, None if each.local or not each.plan else sum(each.plan.sizes)) for each in sources]
        preflight.agree(self._transport, {"the steps and samples of the training data": sizes})

    def _starting_point(self, resume: Resume | None, setting: Setting) -> tuple[Position, dict[str, Any] | None]:
        """Set Lightning's counters. Returns the position, and the saved state if the workers can take it."""
        trainer, saved = self._trainer, resume.saved if resume else None
        position = Position(**saved["position"]) if saved else position_of(trainer.fit_loop, resume is not None)
        if resume is not None:
            saved = resume.workers_for(self, trainer.lightning_module, setting.layout, position, setting.transport)
            if trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
                trainer.fit_loop._combined_loader = None  # configure_optimizers may have loaded the first epoch's
        set_counters(trainer.fit_loop, position)
        return position, saved

    @contextmanager
    def _running(self) -> Iterator[Run | None]:
        trainer, setting, resume = self._trainer, self._setting, self._resume
        assert setting is not None
        if self._session is not None:
            raise RuntimeError(
                "The fit loop can't run inside itself. Use the Tuner before `fit`, or in `on_fit_start`."
            )
        self._resume, self._saved, self._broken_off, begun = None, None, False, False
        position, saved = self._starting_point(resume, setting)
        trainer.fit_loop.setup_data()
        if trainer.train_dataloader is None or trainer.num_training_batches == 0:
            rank_zero_info("`Trainer.fit` stopped: No training batches.")
            yield None
            return
        self._session = Session(self, trainer, setting, self._budget(setting.layout), position, saved)
        run = self._session.run
        try:
            with self._session.running():
                self._start(run, resume, saved)
                del resume, saved
                begun, self._restoring = True, False
                if not hooks.is_tuning(trainer):
                    rank_zero_info(summary(run))
                    stock_callbacks.warn_of_costs(trainer, run)
                yield run
            if not hooks.is_tuning(trainer):
                warn_if_never_exchanged(run)
        finally:
            self._release(run, begun)

    def _start(self, run: Run, resume: Resume | None, for_workers: dict[str, Any] | None) -> None:
        before = set(vars(self))
        try:
            run.start()
        finally:
            self._made_in_start = frozenset(vars(self).keys() - before)
        if resume is not None and for_workers is not None:
            checkpoints.restore(self._trainer, run, for_workers, resume)
        if run.replay is not None:
            saved = resume and resume.saved
            if saved and saved["replay"] is not None:  # the memory belongs to no worker
                run.replay.load_state_dict(saved["replay"], trusted=True)
            run.replay.begin()

    def _release(self, run: Run, begun: bool) -> None:
        """Keep only what a later ``save_checkpoint`` needs, on the host."""
        try:
            if begun and run.view.display is not None:
                self._saved = checkpoints.add_loop_state(self._trainer, saving.keep(run))
        finally:
            for name in self._made_in_start:
                vars(self).pop(name, None)
            self._session, self._made_in_start = None, frozenset()
            self._broken_off = begun and not (run.exact and self._saved is not None)
            run.close()

    @override
    def on_exception(self, exception: BaseException) -> None:
        self._broken_off = False
        if isinstance(exception, PeerError):
            self._transport.isolate()
        if requeue := vars(self).pop("_requeue", None):
            requeue()
        super().on_exception(exception)

    @override
    def teardown(self) -> None:
        self._hook_watch = None
        vars(self).pop("_until_teardown", ExitStack()).close()
        if self._setting is not None:
            give_loaders_back(self._trainer)
        super().teardown()
