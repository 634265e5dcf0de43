"""Keeping Lightning's own callbacks right when processes log different values and hold different weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, ProgressBar, Timer, TQDMProgressBar
from lightning.pytorch.trainer.connectors.logger_connector import _LoggerConnector
from lightning.pytorch.utilities import rank_zero_warn

from lightning_dopt._lightning import hooks

if TYPE_CHECKING:
    from lightning_dopt._lightning.run import Run

Patch = tuple[Any, str, Any]


@contextmanager
def _as_class(instance: Any, kind: type) -> Iterator[None]:
    original, instance.__class__ = instance.__class__, kind
    try:
        yield
    finally:
        instance.__class__ = original


class _PinnedMetrics(_LoggerConnector):
    pinned: dict[str, Any]

    @property
    def callback_metrics(self) -> dict[str, Any]:
        return self.pinned


def _by_first_process(run: "Run", method: Callable[..., Any]) -> Callable[..., Any]:
    """``method``, seeing process 0's metrics. Other values would mean other decisions, and so a hang."""

    def agreed(*args: Any) -> Any:
        connector: Any = run.trainer._logger_connector
        own = hooks.latest_metrics(run.trainer) if run.transport.isolated else connector.callback_metrics
        metrics = run.transport.from_first({k: v.detach().cpu() if torch.is_tensor(v) else v for k, v in own.items()})
        connector.pinned = {k: v.to(run.device) if torch.is_tensor(v) else v for k, v in metrics.items()}
        with _as_class(connector, _PinnedMetrics):
            return method(*args)

    return agreed


def _averaging_the_consensus(run: "Run", callback: Any) -> Callable[..., None]:
    hook, warned = callback.on_train_batch_end, run.population.layout.groups == 1

    def on_train_batch_end(trainer: pl.Trainer, *args: Any) -> None:
        nonlocal warned
        if trainer.global_step <= callback._latest_update_step or not callback.should_update(trainer.global_step - 1):
            hook(trainer, *args)
            return
        if not warned:
            warned = True
            _warn(
                f"{type(callback).__name__} needs the consensus, a collective over the whole model,",
                "Update it by epoch.",
            )
        with run.view.glance(finished=False):
            hook(trainer, *args)

    return on_train_batch_end


def _warn(what: str, way_out: str) -> None:
    rank_zero_warn(f"{what} at every step. That costs time, and ties all processes together. {way_out}")


def patches(run: "Run") -> list[Patch]:
    trainer, changes = run.trainer, []
    agreed: list[tuple[Any, str]] = [(trainer.fit_loop.epoch_loop, "_get_monitor_value")]
    for callback in hooks.callbacks_of(trainer):
        if isinstance(callback, getattr(pl.callbacks, "WeightAveraging", ())):
            changes.append((callback, "on_train_batch_end", _averaging_the_consensus(run, callback)))
        elif isinstance(callback, ModelCheckpoint):
            agreed.append((callback, "_monitor_candidates"))
        elif isinstance(callback, EarlyStopping):
            agreed.append((callback, "_run_early_stopping_check"))
    if run.transport.size > 1:
        changes += [(owner, name, _by_first_process(run, getattr(owner, name))) for owner, name in agreed]
    return changes


def warn_of_costs(run: "Run") -> None:
    if run.transport.size == 1:
        return
    for callback in hooks.callbacks_of(run.trainer):
        if isinstance(callback, Timer) and callback._duration is not None and callback._interval == "step":
            _warn("`max_time` needs agreement", 'Use `max_steps`, or `Timer(interval="epoch")`.')
        elif isinstance(callback, ModelCheckpoint) and callback._train_time_interval is not None:
            _warn("Saving by `train_time_interval` needs agreement", "Use `every_n_train_steps`.")
    if getattr(run.trainer, "_val_check_time_interval", None) is not None:
        _warn("Validating by time needs agreement", "Give `val_check_interval` in batches.")
    if run.feed.needs_agreement:
        _warn("A training loader with no length (unsized) needs agreement on its end", "Give it a `__len__`.")


@contextmanager
def counting_rounds(trainer: pl.Trainer) -> Iterator[None]:
    """One bar over all rounds, where Lightning would draw a bar of one step for each."""
    bar = trainer.progress_bar_callback
    if not isinstance(bar, ProgressBar) or not type(bar).__module__.startswith("lightning."):
        yield
        return
    limits = [limit for limit in (trainer.max_epochs, trainer.max_steps) if limit is not None and limit >= 0]
    stock: Any = type(bar)
    begun = False

    def on_train_epoch_start(self: Any, *args: Any) -> None:
        nonlocal begun
        if not begun:
            begun = True
            stock.on_train_epoch_start(self, *args)
            if isinstance(self, TQDMProgressBar):
                self.train_progress_bar.set_description("Round")

    def on_train_batch_end(self: Any, trainer: pl.Trainer, module: Any, outputs: Any, batch: Any, _: int) -> None:
        stock.on_train_batch_end(self, trainer, module, outputs, batch, trainer.current_epoch)

    members = {
        "__module__": stock.__module__,
        "__qualname__": stock.__qualname__,
        "total_train_batches": min(limits, default=float("inf")),
        "on_train_epoch_start": on_train_epoch_start,
        "on_train_batch_end": on_train_batch_end,
        "_get_train_description": lambda self, epoch: "Round",
    }
    with _as_class(bar, type(stock.__name__, (stock,), members)):
        yield
