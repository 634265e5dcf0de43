"""Calling hooks, and knowing which are worth calling."""

from contextlib import AbstractContextManager
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.trainer import call
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

# Callbacks that never touch the weights but by saving a checkpoint.
_BLIND = tuple(
    f"lightning.pytorch.callbacks.{name}"
    for name in (
        "callback",
        "device_stats_monitor",
        "early_stopping",
        "gradient_accumulation_scheduler",
        "lr_monitor",
        "model_checkpoint",
        "progress",
        "throughput_monitor",
        "timer",
    )
)


def defines(owner: Any, *hooks: str) -> bool:
    """Whether a module, data module or callback has any of ``hooks`` in a form that could look at weights."""
    inert = ("lightning.pytorch.core.", "lightning_dopt.", *_BLIND)
    methods = [getattr(owner, hook, None) for hook in hooks]
    return any(method and not (getattr(method, "__module__", None) or "").startswith(inert) for method in methods)


def anyone_defines(trainer: pl.Trainer, hook: str) -> bool:
    return any(defines(owner, hook) for owner in (trainer.lightning_module, *callbacks_of(trainer)))


def callbacks_of(trainer: pl.Trainer) -> list[Any]:
    return trainer.callbacks  # type: ignore[attr-defined]


def optimizers_and_schedulers(trainer: pl.Trainer) -> tuple[list[Optimizer], list[Any]]:
    """The Trainer's, and those that a module under manual optimization keeps to itself."""
    module = trainer.lightning_module
    held = [] if module.automatic_optimization else list(vars(module).values())
    optimizers = [each for each in held if isinstance(each, Optimizer) and not isinstance(each, LightningOptimizer)]
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    schedulers += [each for each in held if isinstance(each, LRScheduler)]
    return list(dict.fromkeys([*trainer.optimizers, *optimizers])), list(dict.fromkeys(schedulers))


def call_callbacks(trainer: pl.Trainer, hook: str, *args: Any) -> None:
    call._call_callback_hooks(trainer, hook, *args)


def call_module(trainer: pl.Trainer, hook: str, *args: Any) -> Any:
    return call._call_lightning_module_hook(trainer, hook, *args)


def call_strategy(trainer: pl.Trainer, hook: str, *args: Any, **kwargs: Any) -> Any:
    return call._call_strategy_hook(trainer, hook, *args, **kwargs)


def profiled(trainer: pl.Trainer, name: str) -> AbstractContextManager[Any]:
    return trainer.profiler.profile(name)  # type: ignore[attr-defined]


def to_device(trainer: pl.Trainer, batch: Any) -> Any:
    """What Lightning does to a batch between the loader and the step."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
    return call_strategy(trainer, "batch_to_device", batch, dataloader_idx=0)


def is_tuning(trainer: pl.Trainer) -> bool:
    """Whether this run is one of the Tuner's trials, which it marks by taking the callbacks away."""
    return callbacks_of(trainer) is not getattr(trainer.strategy, "_callbacks", callbacks_of(trainer))


def unscales_itself(optimizer: Any) -> bool:
    """A fused optimizer is handed gradients that still hold the loss scale."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def is_log_step(trainer: pl.Trainer) -> bool:
    return trainer._logger_connector.should_update_logs


def publish(trainer: pl.Trainer, metrics: dict[str, Any], to_loggers: bool) -> None:
    """Log from any hook, including those where ``self.log`` is not allowed."""
    connector = trainer._logger_connector
    connector._callback_metrics.update(metrics)
    if to_loggers:
        connector._logged_metrics.update(metrics)
        connector.log_metrics(metrics)


def latest_metrics(trainer: pl.Trainer) -> dict[str, Any]:
    """``callback_metrics`` without computing any, which could start a collective."""
    return trainer._logger_connector._callback_metrics
