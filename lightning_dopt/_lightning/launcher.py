"""Fork and spawn, returning the run to the parent: Lightning's launcher returns only weights and metrics."""

import os
import pickle
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.exceptions import SIGTERMException
from typing_extensions import override

from lightning_dopt._carried import Carried, carried_by
from lightning_dopt._engine.checkpoint import saving
from lightning_dopt._engine.checkpoint.pieces import joined
from lightning_dopt._engine.comm import states
from lightning_dopt._lightning import hooks
from lightning_dopt._lightning.counters import position_of, set_counters
from lightning_dopt._lightning.parts import parts_of
from lightning_dopt._patching import patched


def _in_child(function: Callable[..., Any], trainer: pl.Trainer, carried: Carried, *args: Any, **kwargs: Any) -> Any:
    launcher = trainer.strategy.launcher
    assert isinstance(launcher, Launcher)
    result = None
    carried_by(trainer.lightning_module).update(carried)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if launcher._start_method == "fork":
        torch.set_num_threads(1)  # OpenMP hangs in a forked child if the parent has used its threads
    try:
        result = function(*args, **kwargs)
    except (Exception, SIGTERMException) as error:
        # Lightning calls on_exception in the parent, which has nothing to save.
        call._interrupt(trainer, error)
        if not isinstance(error, SIGTERMException):
            raise
        trainer._teardown()
        launcher.terminated = True
    checkpointer = parts_of(trainer).checkpointer
    if trainer.state.fn == "fit" and (saved := checkpointer.saved) is not None:
        header = parts_of(trainer).sharding.whole(saved.header, everywhere=True)
        records = dict(states.to_first(checkpointer.transport(), iter(saved.records)))
        optimizers = [trainer.strategy.optimizer_state(each) for each in trainer.optimizers]
        launcher.gathered = header, joined(records, header["shards"]), optimizers
    return result


class Launcher(_MultiProcessingLauncher):
    """``prepare`` is called with the Trainer before the processes start."""

    terminated = False
    gathered: tuple[dict[str, Any], dict[int, Any], list[Any]] | None = None

    def __init__(self, strategy: DDPStrategy, start_method: Any, prepare: Callable[[pl.Trainer], None]) -> None:
        super().__init__(strategy, start_method)
        self._prepare = prepare

    @override
    def launch(self, function: Callable[..., Any], *args: Any, trainer: pl.Trainer | None = None, **kwargs: Any) -> Any:
        if trainer is None:
            return super().launch(function, *args, **kwargs)
        self._prepare(trainer)
        checkpointer = parts_of(trainer).checkpointer
        self._already_fit = self.terminated = False
        checkpointer.may_save = False
        with self._passing_on_sigterm():
            in_child = partial(_in_child, function, trainer, carried_by(trainer.lightning_module))
            result = super().launch(in_child, *args, trainer=trainer, **kwargs)
        if self.terminated:
            raise SIGTERMException
        checkpointer.may_save = True
        return result

    @contextmanager
    def _passing_on_sigterm(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = signal.signal(signal.SIGTERM, lambda signum, _: self.kill(signum))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)

    @override
    def _collect_rank_zero_results(self, trainer: pl.Trainer, results: Any) -> Any:
        module = trainer.lightning_module
        state = parts_of(trainer).sharding.whole(module.state_dict(), everywhere=True)
        with patched((module, "state_dict", lambda: state)):
            return super()._collect_rank_zero_results(trainer, results)

    @override
    def get_extra_results(self, trainer: pl.Trainer) -> dict[str, Any]:
        extra = super().get_extra_results(trainer) | {"terminated": self.terminated}
        if self.gathered is not None:
            header, records, optimizers = self.gathered
            rest: dict[str, Any] = {
                "optimizer_states": optimizers,
                "lr_schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
                "callbacks": {c.state_key: state for c in hooks.callbacks_of(trainer) if (state := c.state_dict())},
            }
            for key in list(rest):
                try:
                    pickle.dumps(rest[key] if key != "optimizer_states" else None)
                except (pickle.PicklingError, AttributeError, TypeError):
                    del rest[key]
            # A file, because the parent reads its pipe only after this process has ended.
            with tempfile.NamedTemporaryFile(suffix=".ckpt", delete=False) as file:
                carried = carried_by(trainer.lightning_module)
                torch.save((header, records, rest, trainer.fit_loop.state_dict(), carried), file)
            extra["run"] = file.name
        return extra

    @override
    def update_main_process_results(self, trainer: pl.Trainer, extra: dict[str, Any]) -> None:
        super().update_main_process_results(trainer, extra)
        self.terminated = extra["terminated"]
        if "run" in extra:
            checkpointer = parts_of(trainer).checkpointer
            header, records, rest, loops, carried = torch.load(extra["run"], "cpu", weights_only=False)
            checkpointer.from_children = rest
            checkpointer.give_to_rule(header)
            carried_by(trainer.lightning_module).update(carried)
            with suppress(OSError):
                os.remove(extra["run"])
            checkpointer.saved = saving.Saved(header, list(records.items()))
            trainer.fit_loop.load_state_dict(loops)
            set_counters(trainer.fit_loop, position_of(trainer.fit_loop, resuming=False))
