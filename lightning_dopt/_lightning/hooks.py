"""Calling hooks, and knowing which are worth calling."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import lightning.pytorch as pl
from lightning.pytorch import callbacks
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.trainer import call

Hook = TypeVar("Hook", bound=Callable[..., Any])

# Their own hooks do nothing, or never touch the weights but by saving a checkpoint.
_BLIND = (
    pl.LightningModule,
    pl.LightningDataModule,
    pl.Callback,
    callbacks.DeviceStatsMonitor,
    callbacks.EarlyStopping,
    callbacks.GradientAccumulationScheduler,
    callbacks.LearningRateMonitor,
    callbacks.ModelCheckpoint,
    callbacks.RichProgressBar,
    callbacks.ThroughputMonitor,
    callbacks.Timer,
    callbacks.TQDMProgressBar,
)


def ignores_weights(hook: Hook) -> Hook:
    """Marks a callback's hook that neither reads nor writes the module's tensors.

    An epoch hook without the mark is shown the consensus, which costs a collective over the whole model.
    """
    hook.ignores_weights = True  # type: ignore[attr-defined]
    return hook


def overrides(owner: Any, hook: str) -> bool:
    """Whether it has ``hook`` in a form that is not one of Lightning's harmless ones."""
    method = getattr(owner, hook, None)
    function = getattr(method, "__func__", method)
    return bool(method) and not any(function is getattr(kind, hook, None) for kind in _BLIND)


def is_lightnings(owner: Any, hook: str) -> bool:
    function = getattr(getattr(owner, hook), "__func__", None)
    return any(function is getattr(getattr(callbacks, name), hook, False) for name in callbacks.__all__)


def defines(owner: Any, *hooks: str) -> bool:
    """Whether a module, data module or callback has any of ``hooks`` in a form that could look at weights."""
    own = (getattr(owner, hook) for hook in hooks if overrides(owner, hook))
    return any(getattr(method, "ignores_weights", None) is not True for method in own)


def callbacks_of(trainer: pl.Trainer) -> list[Any]:
    return trainer.callbacks  # type: ignore[attr-defined]


def call_callbacks(trainer: pl.Trainer, hook: str, *args: Any) -> None:
    call._call_callback_hooks(trainer, hook, *args)


def call_module(trainer: pl.Trainer, hook: str, *args: Any) -> Any:
    return call._call_lightning_module_hook(trainer, hook, *args)


def call_strategy(trainer: pl.Trainer, hook: str, *args: Any, **kwargs: Any) -> Any:
    return call._call_strategy_hook(trainer, hook, *args, **kwargs)


def call_our_hook(trainer: pl.Trainer, hook: str, *args: Any) -> None:
    """One that Lightning does not know, in the callbacks that have it."""
    for callback in callbacks_of(trainer):
        if hasattr(callback, hook):
            getattr(callback, hook)(trainer, trainer.lightning_module, *args)


@contextmanager
def without_loggers(trainer: pl.Trainer) -> Iterator[None]:
    """What a logger is handed in here goes nowhere."""
    loggers = trainer.loggers
    trainer.loggers = [DummyLogger() for _ in loggers]
    try:
        yield
    finally:
        trainer.loggers = loggers


def is_log_step(trainer: pl.Trainer) -> bool:
    return trainer._logger_connector.should_update_logs


def publish(trainer: pl.Trainer, metrics: dict[str, Any], to_loggers: bool, step: int | None = None) -> None:
    """Log from any hook, including those where ``self.log`` is not allowed."""
    connector = trainer._logger_connector
    connector._callback_metrics.update(metrics)
    if to_loggers:
        connector._logged_metrics.update(metrics)
        epoch: dict[str, Any] = {"epoch": trainer.current_epoch}
        connector.log_metrics(metrics | epoch, step)


def latest_metrics(trainer: pl.Trainer) -> dict[str, Any]:
    """``callback_metrics`` without computing any, which could start a collective."""
    return trainer._logger_connector._callback_metrics
