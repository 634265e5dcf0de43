"""One run of the fit loop: the engine's ``Run``, and what Lightning's loop does around each of its batches."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import nn
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_dopt import _seeds
from lightning_dopt._engine.comm.transport import is_network_error
from lightning_dopt._engine.data.plans import Row
from lightning_dopt._engine.module import recurrent
from lightning_dopt._engine.position import Position
from lightning_dopt._engine.rule import Rule
from lightning_dopt._engine.run import Run, Setting, Surroundings
from lightning_dopt._engine.sharded.optimizers import clip_by_norm
from lightning_dopt._engine.step import EndEpoch
from lightning_dopt._engine.turns import Turn
from lightning_dopt._engine.workers.budget import Budget
from lightning_dopt._lightning import hooks, stock_callbacks
from lightning_dopt._lightning.batch_callbacks import BatchCallbacks, aliases_in_callbacks
from lightning_dopt._lightning.calls import calls_for
from lightning_dopt._lightning.collectives import noting_collectives, users_collectives
from lightning_dopt._lightning.data_resume import DataResume
from lightning_dopt._lightning.loaders import loaders_of
from lightning_dopt._lightning.logs import Logs
from lightning_dopt._lightning.pace import Pace
from lightning_dopt._lightning.skipping import Skipping
from lightning_dopt._lightning.stopping import Stopper
from lightning_dopt._patching import Patch, patched
from lightning_dopt._seeds import Stream

# Lightning's own bookkeeping on the module.
_UNWATCHED = {"log", *(name for name in vars(pl.LightningModule()).keys() - vars(nn.Module()) if name.startswith("_"))}
_EPOCH_HOOKS = ("on_train_start", "on_train_epoch_start", "on_train_epoch_end")


class Driver:
    """``is_trial`` says that this is one of the Tuner's runs."""

    def __init__(
        self,
        rule: Rule,
        trainer: pl.Trainer,
        setting: Setting,
        pace: Pace,
        budget: Budget,
        position: Position,
        saved: dict[str, Any] | None,
        is_trial: bool,
        unwatched_on_rule: Collection[str],
    ) -> None:
        callbacks = hooks.callbacks_of(trainer)
        self._trainer = trainer
        self._pace = pace
        self._loop: Any = trainer.fit_loop.epoch_loop
        self._calls = calls_for(trainer, is_trial)
        sees_exchanges = any(hooks.defines(each, "on_before_exchange", "on_after_exchange") for each in callbacks)
        sees_consensus = any(hasattr(each, "on_consensus") for each in callbacks)
        surroundings = Surroundings(
            loaders=partial(loaders_of, trainer),
            budget=budget,
            on_exchange=partial(hooks.call_our_hook, trainer) if sees_exchanges else None,
            on_consensus=partial(hooks.call_our_hook, trainer, "on_consensus") if sees_consensus else None,
            unwatched=_UNWATCHED,
            unwatched_on_rule=unwatched_on_rule,
            outsiders=[trainer, trainer.strategy, trainer.precision_plugin, *trainer.loggers, *callbacks],
        )
        aliases = aliases_in_callbacks(trainer)  # before the weights move into the workers' rows
        self.run = Run(rule, self._calls, surroundings, setting, position, saved)
        self.logs = Logs(trainer, setting.rendezvous, self.run.turns)
        self.data = DataResume(trainer, self.run)
        feed = self.run.feed
        self._looks_for_collectives = setting.transport.size > 1 and (feed.may_leave_gaps or feed.has_rests)
        self.profile = trainer.profiler.profile  # type: ignore[attr-defined]
        self._validates = False
        self._may_be_merged = False
        self._is_validation_due: Callable[[Any], bool] = self._loop._should_check_val_fx
        self.skipping = None if self.run.sites is None else Skipping(trainer, position, self.run.sites)
        if self.skipping is not None:
            self._is_validation_due = self.skipping.validating(self._is_validation_due)
        self.batch_callbacks = BatchCallbacks(trainer, self.run, self._calls, self.logs)
        self.batch_callbacks.aliases.update(aliases)
        # A callback may be on one process only, and showing the consensus is a collective.
        names = [n for n in _EPOCH_HOOKS if any(hooks.defines(o, n) for o in (trainer.lightning_module, *callbacks))]
        self._watched = {name for theirs in setting.transport.from_all(names) for name in theirs}

    def _patches(self, link_checkpoint: Callable[..., None]) -> list[Patch]:
        run = self.run
        plugin = self._trainer.precision_plugin
        after_closure = plugin._after_closure

        def adjusted(module: pl.LightningModule, optimizer: Optimizer) -> None:
            run.adjustment.of_active(optimizer, partial(after_closure, module, optimizer))

        patches: list[Patch] = [
            (plugin, "_after_closure", adjusted),
            (self._loop, "_should_check_val_fx", lambda _: self._validates),
            self.logs.patch(),
            *stock_callbacks.patches(self._trainer, run, link_checkpoint),
            *self._pace.patches(run),
            *recurrent.patches(run.module.root, run.transport.device),
        ]
        if run.layout.shards > 1:
            patches.append(
                (plugin, "clip_grad_by_norm", lambda each, limit: clip_by_norm(plugin.main_params(each), limit))
            )
        if not self._calls.automatic:
            patches.append((plugin, "backward", partial(run.groups.manual_backward, plugin.backward)))
        return patches

    @contextmanager
    def running(self, link_checkpoint: Callable[..., None]) -> Iterator[None]:
        """However it ends, the module is left with the consensus, and no request or thread is left."""
        run = self.run
        with ExitStack() as stack:
            stack.enter_context(_seeds.preserved(run.transport.device))
            stack.enter_context(patched(*self._patches(link_checkpoint)))
            if run.rows.weights.cuts and len(run.rows.weights.cuts) < len(run.rows.weights.entries):
                stack.enter_context(implicit_replication())  # an optimizer's kernels then take both kinds at once
            self.stopper = Stopper(self._trainer, run.setting.rendezvous)
            stack.callback(self.stopper.close)
            stack.callback(run.feed.close)
            self.batch_callbacks.open()
            stack.callback(self.batch_callbacks.close)
            try:
                try:
                    yield
                except SIGTERMException:
                    run.view.show_consensus()
                    raise
                run.view.show_result()
            except BaseException as error:
                if not (isinstance(error, SIGTERMException) and self.stopper.granted):
                    run.salvage()
                if is_network_error(error):
                    raise run.transport.failure(error) from error
                raise

    @contextmanager
    def showing(self, hook: str, always: bool = False) -> Iterator[None]:
        """Around hooks that see the consensus. They draw the same random numbers on every process."""
        run = self.run
        if always:
            run.drop_spent_gradients()
        if hook == "on_train_end":
            run.view.show_result()
        elif always or hook in self._watched:
            run.view.show_consensus()
        run.seeds.seed_globals(Stream.HOOKS, run.position.batches, len(hook))
        with run.view.display.noting_assignments() if run.view.display else nullcontext():
            yield
        if hook == "on_train_epoch_start" and self._may_be_merged:
            self._may_be_merged = False
            run.view.undo_rounding()
        if hook in ("on_train_start", "on_train_epoch_start") and run.view.display is not None:
            self.batch_callbacks.aliases.update(aliases_in_callbacks(self._trainer))

    def monitoring(self) -> AbstractContextManager[None]:
        """Around what judges the latest step."""
        return patched(*stock_callbacks.not_monitoring(self._trainer)) if self.run.position.is_idle else nullcontext()

    @contextmanager
    def around_batch(self, row: Row, is_last: bool) -> Iterator[tuple[list[Turn], bool]]:
        """What Lightning's epoch loop does before and after it trains on a batch, in the same order.

        It gives the workers' turns, and whether they end a step.
        """
        run = self.run
        connector = self._trainer._logger_connector
        progress = self._loop.batch_progress
        if run.view.display is not None and not self._calls.automatic:
            self._agree_on_plateaus()
        progress.is_last_batch = is_last
        turns = run.begin_batch(row)
        first = turns[0].shown
        progress.increment_ready()
        connector.on_batch_start(first.batch)
        self.batch_callbacks.call("on_train_batch_start", turns)
        progress.increment_started()

        ends_step = is_last or (turns[0].index + 1) % self._trainer.accumulate_grad_batches == 0
        try:
            with (
                self.profile("run_training_batch"),
                self._calls.counting(ends_step, self._pace.counts_one_update),
                self.logs.recording(self._pace.logs_everywhere),
                self._noting_collectives() if self._looks_for_collectives else nullcontext(),
            ):
                yield turns, ends_step
        except EndEpoch:
            progress.is_last_batch = True
            self._step_schedulers()
            return
        progress.increment_processed()
        if self.skipping is not None:
            self.skipping.follow()
        self._step_schedulers()
        with self.logs.recording() if run.training.has_end_hook else nullcontext():
            run.end_batch(turns, ends_step, is_last)

        if ends_step and connector.should_update_logs:
            run.health.check()
        with self.monitoring(), self.skipping.ending_batch() if self.skipping else nullcontext():
            self.batch_callbacks.call("on_train_batch_end", turns)
        connector.on_batch_end()
        progress.increment_completed()
        connector.update_train_step_metrics()

    def _noting_collectives(self) -> AbstractContextManager[None]:
        """In the first batch. A step that waits for the other processes can't be sat out by any."""
        run = self.run
        self._looks_for_collectives = False
        run.feed.fills_rows = not self._calls.automatic and run.rows.layout.group_size > 1

        def note() -> None:
            run.feed.fills_rows |= run.turns.current is not None

        return noting_collectives(note, users_collectives(run.groups), run.transport)

    def after_batch(self) -> None:
        """Validation and plateau schedulers. A checkpoint may have been saved before or between them."""
        position = self.run.position
        fetcher: Any = None  # only a step that takes `dataloader_iter` needs one
        if position.stage == "ready":
            return
        self._validates = False
        if position.stage == "stepped":
            self.stopper.gate()
            self._validates = self._is_validation_due(fetcher)
            if getattr(self._trainer, "_val_check_time_interval", None) is not None:
                self._validates = self.run.transport.from_first(self._validates)
            position.stage = "validated"
        with self.showing("on_validation_start", always=True) if self._validates else nullcontext(), self.monitoring():
            self._loop.on_advance_end(fetcher)
            if self._validates:
                self._may_be_merged = self.run.view.undo_rounding()
        position.stage = "ready"
        self.stopper.gate()

    def refuse_in_turn(self, collective: str) -> None:
        turns = self.run.turns
        layout = self.run.layout
        if turns.in_step and turns.current and layout.workers > layout.processes:
            raise RuntimeError(
                f"`{collective}` in a training step needs all workers in that step at once, but workers in one process"
                " take turns. Run one worker per process."
            )

    def _step_schedulers(self) -> None:
        self._loop.update_lr_schedulers("step", update_plateau_schedulers=False)
        if self._trainer.is_last_batch:
            self._loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    def _agree_on_plateaus(self) -> None:
        """Under manual optimization the module steps these itself, each process with its own value."""
        transport = self.run.transport
        for config in self._trainer.lr_scheduler_configs:
            if isinstance(scheduler := config.scheduler, ReduceLROnPlateau) and not transport.alone():
                groups = scheduler.optimizer.param_groups
                state, rates = transport.from_first((scheduler.state_dict(), [float(g["lr"]) for g in groups]))
                scheduler.load_state_dict(state)
                for group, rate in zip(groups, rates, strict=True):
                    group["lr"] = rate
