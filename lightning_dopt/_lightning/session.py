"""One call of ``fit``: agreeing on the run, and its life. The Tuner has several runs in one."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.data import _auto_add_worker_init_fn
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.utils.data import DataLoader

from lightning_dopt._describing import arguments_of, call_of, plain_of
from lightning_dopt._engine import preflight
from lightning_dopt._engine.checkpoint import saving
from lightning_dopt._engine.checkpoint.beside import new_stamp
from lightning_dopt._engine.checkpoint.resume import Resume
from lightning_dopt._engine.comm.agreement import Rendezvous
from lightning_dopt._engine.comm.layout import Layout
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.data.shielding import Shielded, shielded
from lightning_dopt._engine.data.sources import Context
from lightning_dopt._engine.modes import Modes, modes_of, with_shards
from lightning_dopt._engine.module.optimizers import copy_state, with_inner
from lightning_dopt._engine.position import Position
from lightning_dopt._engine.rule import Rule
from lightning_dopt._engine.run import Run, Setting
from lightning_dopt._engine.sites import joining
from lightning_dopt._engine.sites.first import from_first
from lightning_dopt._engine.summary import summary, warn_if_never_exchanged
from lightning_dopt._engine.workers.budget import Budget
from lightning_dopt._lightning import hooks, stock_callbacks
from lightning_dopt._lightning.checkpointer import Checkpointer
from lightning_dopt._lightning.counters import position_of, set_counters
from lightning_dopt._lightning.driver import Driver
from lightning_dopt._lightning.loaders import WorkerLoader, give_loaders_back, training_loaders
from lightning_dopt._lightning.loop_state import add_loop_state, restore_loop_state
from lightning_dopt._lightning.pace import pace_of
from lightning_dopt._lightning.ranks import Ranks
from lightning_dopt._lightning.stopping import Signals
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


def not_dealt_yet() -> RuntimeError:
    return RuntimeError(
        "The training data is dealt out once the workers are known. Ask for `estimated_stepping_batches` in"
        " `configure_optimizers` or later."
    )


class Session:
    """``equip`` is called with each run, before the rule starts. ``own_attributes`` are Lightning's on the rule.

    Attributes:
        setting: None until the processes have agreed.
        ranks: None once the fit is over.
        driver: None but while the fit loop runs.
        made_in_start: The rule's attributes that last only as long as the run.
    """

    def __init__(
        self,
        rule: Rule,
        trainer: pl.Trainer,
        checkpointer: Checkpointer,
        equip: Callable[[Run], None],
        own_attributes: Collection[str],
    ) -> None:
        self._rule = rule
        self._trainer = trainer
        self._checkpointer = checkpointer
        self._equip = equip
        self._pace = pace_of(rule, trainer)
        self._own_attributes = own_attributes
        self._processes = trainer.num_devices * trainer.num_nodes
        self.ranks: Ranks | None = Ranks(trainer, self._processes, self._workers, self._worker_in_turn)
        self._until_teardown = ExitStack()
        self._until_teardown.callback(self.ranks.close)
        self._callbacks = hooks.callbacks_of(trainer)
        self._loaders_dealt = 0
        self.setting: Setting | None = None
        self.driver: Driver | None = None
        self.made_in_start: frozenset[str] = frozenset()

    @property
    def run(self) -> Run | None:
        return None if self.driver is None else self.driver.run

    # Setting up

    def _workers(self) -> int:
        return self.setting.layout.workers if self.setting else self._rule.workers or self._processes

    def _worker_in_turn(self) -> int | None:
        run = self.run
        return None if run is None or run.turns.current is None else run.step.current_worker

    def agree(self, transport: Transport, synchronises_batch_norm: bool, shards: int | None) -> Setting:
        """Settle the modes, workers, groups and seeds, the same on all processes. ``shards`` is None without FSDP2."""
        rule = self._rule
        trainer = self._trainer
        resume = self._checkpointer.resume
        self._callbacks = hooks.callbacks_of(trainer)
        saved = resume.of(rule) if resume else {}
        modes = modes_of(rule)
        layout = preflight.layout_for(rule, transport, trainer.num_nodes, {} if shards else saved, shards or 1)
        self._check_trainer(modes, layout, synchronises_batch_norm)
        if not transport.alone():
            settings = {name: getattr(trainer, name) for name in _SHARED_SETTINGS}
            facts = preflight.facts_of(rule, trainer.lightning_module, settings)
            step = resume.global_step if resume else None
            preflight.agree(transport, facts | {"the step of the checkpoint": step})
        global_seed = os.environ.get("PL_GLOBAL_SEED")
        seed = saved.get("seed", int(global_seed or torch.initial_seed())) if rule.seed is None else rule.seed
        sampler_seed = saved.get("sampler_seed", int(global_seed or 0))
        name = (resume and resume.run) or new_stamp()
        seed, sampler_seed, name = transport.from_first((seed, sampler_seed, name))
        rendezvous = Rendezvous(transport)
        modes = with_shards(modes, rendezvous, layout) if shards else modes
        self.setting = Setting(modes, layout, transport, rendezvous, seed, sampler_seed, name)
        if rule.sites is not None:
            is_own = (saved.get("sites") or {}).get("name") == rule.sites.name
            new_key = partial(joining.key_of, rule.sites, transport.timeout.total_seconds())
            self.setting.site_key = saved["site_key"] if is_own else from_first(transport, new_key)
        self._checkpointer.names.run = name
        assert self.ranks is not None
        self.ranks.end_setup()
        self.ranks.watch_sums(transport)
        return self.setting

    def _check_trainer(self, modes: Modes, layout: Layout, synchronises_batch_norm: bool) -> None:
        rule = self._rule
        module = self._trainer.lightning_module
        if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
            raise ValueError(
                f"{type(rule).__name__} hands each worker its own batch, so it can't run"
                " `training_step(dataloader_iter)`. Use `training_step(batch, batch_idx)`."
            )
        self._pace.check()
        if rule.sites is not None:
            self._check_site()
        if rule.epoch_fraction is not None and self._reloads_data:
            raise ValueError(f"{call_of(rule)} remembers its batches, so turn `reload_dataloaders_every_n_epochs` off.")
        preflight.check_module(module, rule, modes, layout, synchronises_batch_norm)
        if not module.automatic_optimization:
            preflight.check_manual_optimization(rule, modes, layout)

    def _check_site(self) -> None:
        trainer = self._trainer
        if getattr(trainer, "fast_dev_run", False):
            raise ValueError("`fast_dev_run` would begin and end the sites' run. Try the module without `sites`.")
        if trainer.max_steps < 1:
            raise ValueError("With `sites`, give every site's Trainer the same `max_steps`, which ends the run.")
        if not trainer.lightning_module.automatic_optimization:
            raise ValueError("With `sites`, `global_step` must count the run's steps. Use automatic optimization.")

    @property
    def _reloads_data(self) -> bool:
        return bool(self._trainer.reload_dataloaders_every_n_epochs)  # type: ignore[attr-defined]

    def claim_memory(self) -> Budget:
        """For the workers' own state. It refuses more than there is."""
        assert self.setting is not None
        trainer = self._trainer
        return preflight.budget_for(
            self._rule,
            self.setting.modes,
            self.setting.layout,
            trainer.lightning_module,
            trainer.optimizers,
            self.setting.transport.device,
            keeps_gradients=trainer.accumulate_grad_batches > 1 or not trainer.lightning_module.automatic_optimization,
            processes_per_host=trainer.num_devices,
        )

    def take_optimizers(self) -> None:
        """Once they have been made: note their state, and refuse those that can't work."""
        assert self.setting is not None
        trainer = self._trainer
        optimizers = trainer.optimizers
        everything = with_inner(optimizers, torch.optim.Optimizer)
        preflight.check_optimizers(everything)
        self.setting.fresh_states = {each: copy_state(each.state) for each in everything}
        self.claim_memory()
        if trainer.lr_scheduler_configs and not trainer.lightning_module.automatic_optimization:
            preflight.check_schedulers_stepped_by_hand(optimizers, self.setting.layout)
        if not self._rule.runs_backward and any(isinstance(each, torch.optim.LBFGS) for each in optimizers):
            raise ValueError("LBFGS needs exact gradients from its closure, and this is an estimate. Use SGD or Adam.")

    def join_hyperparameters(self) -> None:
        """The rule's go with the module's, since TensorBoard takes only one set."""
        assert self.setting is not None
        module = self._trainer.lightning_module
        given = {"strategy": type(self._rule).__name__} | arguments_of(self._rule)
        given["workers"] = self.setting.layout.workers
        ours = {f"dopt/{name}": plain_of(value) for name, value in given.items()}
        joined = {**(module.hparams_initial if module._log_hyperparams else {}), **ours}
        self._until_teardown.enter_context(
            patched((module, "_hparams_initial", joined), (module, "_log_hyperparams", True))
        )

    # Data

    @contextmanager
    def loading_data(self) -> Iterator[None]:
        """Around Lightning's asking for the training loaders, each of which it brings to :meth:`worker_loader`."""
        self._loaders_dealt = 0
        source = self._trainer.fit_loop._data_source
        make = partial(self.ranks.training_loaders, source.dataloader) if self.ranks else source.dataloader
        loading = self.ranks.loading() if self.ranks else nullcontext()
        with self._pace.loading_data(), loading, patched((source, "dataloader", make)):
            yield
        if not self._loaders_dealt:
            return
        assert self.setting is not None
        loaders = training_loaders(self._trainer)
        sources = [loader.source for loader in loaders]
        sizes = [(each.steps, None if each.local or not each.plan else sum(each.plan.sizes)) for each in sources]
        preflight.agree(self.setting.transport, {"the steps and samples of the training data": sizes})
        for loader in loaders:
            loader.ready = True

    def worker_loader(self, loader: Any) -> WorkerLoader:
        trainer = self._trainer
        setting = self.setting
        number = self._loaders_dealt
        if setting is None:
            raise not_dealt_yet()
        context = Context(
            setting.layout,
            setting.transport,
            setting.for_site(derive(setting.seed, number) if number else setting.seed),
            trainer.current_epoch,
            setting.for_site(setting.sampler_seed),
            shuffle=not trainer.overfit_batches,  # type: ignore[attr-defined]
            already_split=not trainer._accelerator_connector.use_distributed_sampler,
        )
        self._loaders_dealt += 1
        # A CombinedLoader that is loaded again still holds what was put in it the last time.
        loader = loader.source.loader if isinstance(loader, WorkerLoader) else loader
        source = setting.modes.schedule.source(loader, context, number)
        self.shield(loader)
        return WorkerLoader(source)

    def shield(self, loader: object) -> None:
        if isinstance(loader, DataLoader) and loader.num_workers and not isinstance(loader.worker_init_fn, Shielded):
            assert self.setting is not None
            _auto_add_worker_init_fn(loader, self.setting.layout.rank)  # Lightning seeds only a loader that has none
            self._until_teardown.enter_context(shielded(loader))

    # A run

    def _starting_point(self, resume: Resume | None, setting: Setting) -> tuple[Position, dict[str, Any] | None]:
        """Set Lightning's counters. Returns the position, and the saved state if the workers can take it."""
        fit_loop = self._trainer.fit_loop
        saved = resume.saved if resume else None
        position = Position(**saved["position"]) if saved else position_of(fit_loop, resume is not None)
        if resume is not None:
            module = self._trainer.lightning_module
            schedule = setting.modes.schedule
            saved = resume.workers_for(self._rule, schedule, module, setting.layout, position, setting.transport)
            if self._reloads_data:
                fit_loop._combined_loader = None  # configure_optimizers may have loaded the first epoch's
        set_counters(fit_loop, position)
        return position, saved

    @contextmanager
    def running(self) -> Iterator[Driver | None]:
        """Around the fit loop. It gives None if there is nothing to train on."""
        trainer = self._trainer
        checkpointer = self._checkpointer
        setting = self.setting
        assert setting is not None
        if self.driver is not None:
            raise RuntimeError(
                "The fit loop can't run inside itself. Use the Tuner before `fit`, or in `on_fit_start`."
            )
        resume = checkpointer.resume
        checkpointer.resume = None
        checkpointer.saved = None
        checkpointer.broken_off = False
        position, saved = self._starting_point(resume, setting)
        trainer.fit_loop.setup_data()
        if trainer.train_dataloader is None or trainer.num_training_batches == 0:
            rank_zero_info("`Trainer.fit` stopped: No training batches.")
            yield None
            return
        is_trial = hooks.callbacks_of(trainer) is not self._callbacks  # the Tuner takes the callbacks away
        driver = Driver(
            self._rule,
            trainer,
            setting,
            self._pace,
            self.claim_memory(),
            position,
            saved,
            is_trial,
            self._own_attributes,
        )
        self.driver = driver
        has_begun = False
        try:
            with driver.running(checkpointer.link):
                self._start(driver, resume, saved)
                del resume, saved
                has_begun = True
                checkpointer.restoring = False
                if not is_trial:
                    rank_zero_info(summary(driver.run))
                    stock_callbacks.warn_of_costs(trainer, driver.run)
                yield driver
            if not is_trial:
                warn_if_never_exchanged(driver.run)
        finally:
            self._release(driver, has_begun)

    def _start(self, driver: Driver, resume: Resume | None, for_workers: dict[str, Any] | None) -> None:
        run = driver.run
        if resume is not None and resume.saved is not None:
            driver.data.load_state_dict(resume.saved["data"])
        before = set(vars(self._rule))
        try:
            self._equip(run)
            run.start()
        finally:
            self.made_in_start = frozenset(vars(self._rule).keys() - before)
        if resume is not None and for_workers is not None:
            dropped = saving.restore(run, for_workers)
            resume.warn_of_losses(run.rule, run.setting.modes.schedule, dropped, run.transport)
            restore_loop_state(self._trainer, run, for_workers)
            saving.restore_edits(run, for_workers)
        saving.begin_companions(run, resume.of_companions(run.companions, run.transport) if resume else {})
        if driver.skipping is not None:
            driver.skipping.follow()

    def _release(self, driver: Driver, has_begun: bool) -> None:
        """Keep only what a later ``save_checkpoint`` needs, on the host."""
        checkpointer = self._checkpointer
        run = driver.run
        try:
            if has_begun and run.view.display is not None:
                checkpointer.saved = add_loop_state(self._trainer, driver.data, saving.keep(run))
        finally:
            for name in self.made_in_start:
                vars(self._rule).pop(name, None)
            self.made_in_start = frozenset()
            self.driver = None
            checkpointer.broken_off = has_begun and not (run.exact and checkpointer.saved is not None)
            run.close()

    def require_all_to_save(self) -> None:
        if self.driver is not None:
            self.driver.batch_callbacks.note_collective()
        if self.setting is not None and (absent := self.setting.rendezvous.absent("`save_checkpoint`")):
            raise RuntimeError(
                f"All processes must call `save_checkpoint`, since each holds some of the workers, and process"
                f" {', '.join(map(str, absent))} did not (step {self.setting.transport.step}). Don't guard it with"
                " `is_global_zero`: only process 0 writes the file."
            )

    def requeue_if_due(self) -> None:
        signals = self._trainer._signal_connector
        if isinstance(signals, Signals) and signals.requeue_is_due:
            signals.requeue()

    def close(self) -> None:
        """The setting stays, for a save after the fit."""
        self.ranks = None
        self._until_teardown.close()
        give_loaders_back(self._trainer)
