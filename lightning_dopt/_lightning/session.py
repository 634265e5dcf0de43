"""One run of the fit loop: the engine's ``Run``, and what Lightning's loop does around each of its batches."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_dopt import _seeds
from lightning_dopt._engine.budget import Budget
from lightning_dopt._engine.comm.transport import is_network_error
from lightning_dopt._engine.position import Position
from lightning_dopt._engine.rule import Rule
from lightning_dopt._engine.run import Run, Setting, Surroundings
from lightning_dopt._engine.steps.updates import EndEpoch
from lightning_dopt._engine.workers.state_edits import fingerprint
from lightning_dopt._lightning import hooks, stock_callbacks
from lightning_dopt._lightning.calls import calls_for
from lightning_dopt._lightning.loaders import loaders_of
from lightning_dopt._lightning.logs import Logs
from lightning_dopt._lightning.stopping import Stopper
from lightning_dopt._patching import patched
from lightning_dopt._seeds import Stream

# Lightning's own bookkeeping on the module.
_UNWATCHED = {"log", *(name for name in vars(pl.LightningModule()).keys() - vars(nn.Module()) if name.startswith("_"))}
_EPOCH_HOOKS = ("on_train_start", "on_train_epoch_start", "on_train_epoch_end")


class Session:
    def __init__(
        self,
        rule: Rule,
        trainer: pl.Trainer,
        setting: Setting,
        budget: Budget,
        position: Position,
        saved: dict[str, Any] | None,
    ) -> None:
        self._trainer, callbacks = trainer, hooks.callbacks_of(trainer)
        self._loop: Any = trainer.fit_loop.epoch_loop
        self._calls = calls_for(trainer, lambda optimizer: self.run.adjust_gradients(optimizer))
        listening = any(hooks.defines(each, "on_before_exchange", "on_after_exchange") for each in callbacks)
        finishing = any(hasattr(each, "on_consensus") for each in callbacks)
        surroundings = Surroundings(
            loaders=partial(loaders_of, trainer),
            budget=budget,
            on_exchange=partial(hooks.call_our_hook, trainer) if listening else None,
            on_consensus=partial(hooks.call_our_hook, trainer, "on_consensus") if finishing else None,
            unwatched=_UNWATCHED,
            outsiders=[trainer, trainer.strategy, trainer.precision_plugin, *trainer.loggers, *callbacks],
        )
        self.run: Run = Run(rule, self._calls, surroundings, setting, position, saved)
        self._logs = Logs(trainer, setting.rendezvous, self.run.turns)
        self._suspects = [c for c in callbacks if hooks.defines(c, "on_train_batch_start", "on_train_batch_end")]
        # A callback may be on one process only, and showing the consensus is a collective.
        names = [n for n in _EPOCH_HOOKS if any(hooks.defines(o, n) for o in (trainer.lightning_module, *callbacks))]
        self._watched = {name for theirs in setting.transport.from_all(names) for name in theirs}

    def _patches(self) -> list[tuple[Any, str, Any]]:
        plugin: Any = self._trainer.precision_plugin
        after_closure, run = plugin._after_closure, self.run

        def adjusted(module: Any, optimizer: Optimizer) -> None:
            run.adjust_gradients(optimizer)
            after_closure(module, optimizer)

        patches = [(plugin, "_after_closure", adjusted), *stock_callbacks.patches(self._trainer, run)]
        if not self._calls.automatic:
            patches.append((plugin, "backward", partial(run.groups.manual_backward, plugin.backward)))
        kinds = {type(each) for each in run.population.optimizers.all if run.federation is None}
        modes = [(kind, name) for kind in kinds for name in ("train", "eval") if callable(getattr(kind, name, None))]
        return patches + [(kind, name, self._for_every_worker(getattr(kind, name))) for kind, name in modes]

    def _for_every_worker(self, method: Callable[..., Any]) -> Callable[..., None]:
        """A schedule-free optimizer's ``train`` and ``eval`` move the weights by its state, so each worker's differ."""
        return lambda optimizer, *args: self.run.view.for_every_replica(partial(method, optimizer, *args))

    @contextmanager
    def running(self) -> Iterator[None]:
        """However it ends, the module is left with the consensus, and no request or thread is left."""
        run = self.run
        with ExitStack() as stack:
            stack.enter_context(_seeds.preserved(run.transport.device))
            stack.enter_context(patched(*self._patches()))
            self.stopper = Stopper(self._trainer, run.setting.rendezvous)
            stack.callback(self.stopper.close)
            stack.callback(run.feed.close)
            try:
                try:
                    yield
                except SIGTERMException:
                    run.view.show()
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
            run.view.show()
        run.seeds.seed_globals(Stream.HOOKS, run.position.batches, len(hook))
        with run.view.display.noting_assignments() if run.view.display else nullcontext():
            yield

    def step(self, row: list[Any], last: bool) -> None:
        """What Lightning's epoch loop does with one batch, in the same order."""
        run, trainer, loop = self.run, self._trainer, self._loop
        connector, progress, rounds = trainer._logger_connector, loop.batch_progress, run.federation is not None
        if run.view.display is not None and not self._calls.automatic:
            self._agree_on_plateaus()
        progress.is_last_batch = last
        turns = run.begin_batch(row)
        first = turns[0]
        progress.increment_ready()
        connector.on_batch_start(first.batch)
        self._call_watching("on_train_batch_start", first.batch, first.index)
        progress.increment_started()

        boundary = last or (first.index + 1) % trainer.accumulate_grad_batches == 0
        counting = self._calls.counters.step(as_one=rounds or (boundary and not self._calls.counts_steps))
        try:
            with hooks.profiled(trainer, "run_training_batch"), counting, self._logs.recording(everywhere=rounds):
                run.train(turns, boundary, last)
        except EndEpoch:
            progress.is_last_batch = True
            self._step_schedulers()
            return
        progress.increment_processed()
        self._step_schedulers()
        with self._logs.recording() if self._calls.has_end_hook and not rounds else nullcontext():
            run.end_batch(turns, boundary, last)

        if boundary and connector.should_update_logs:
            run.health.check()
        self._call_watching("on_train_batch_end", first.output, first.batch, first.index)
        connector.on_batch_end()
        progress.increment_completed()
        connector.update_train_step_metrics()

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

    def _call_watching(self, hook: str, *arguments: Any) -> None:
        """A callback's batch hooks see one worker, so a write of theirs would depend on the layout."""
        run, weights = self.run, self.run.population.weights
        watching = bool(self._suspects) and run.layout.groups > 1 and not run.population.loose
        versions = _versions(weights.tensors, run.population.watching > 0) if watching else None
        hooks.call_callbacks(self._trainer, hook, *arguments)
        undisturbed = weights is run.population.weights and run.view.display is None
        if watching and undisturbed and versions != _versions(weights.tensors, run.population.watching > 0):
            names, self._suspects = ", ".join(type(callback).__name__ for callback in self._suspects), []
            rank_zero_warn(
                f"A callback ({names}) wrote to the weights in a batch hook. That reaches only the first worker of"
                " each process. Write in the module's `on_train_batch_end`, which runs for every worker."
            )


def _versions(tensors: list[Tensor], with_values: bool) -> list[tuple[int, int, str]]:
    return [(each._version, each.data_ptr(), repr(float(fingerprint(each))) if with_values else "") for each in tensors]
