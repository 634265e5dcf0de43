"""Keeping Lightning's own callbacks right when processes log different values and hold different weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    ModelCheckpoint,
    ThroughputMonitor,
    Timer,
)
from lightning.pytorch.utilities import rank_zero_warn

from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.run import Run
from lightning_dopt._lightning import hooks
from lightning_dopt._patching import Patch, nothing, patched


def _by_first_process(trainer: pl.Trainer, transport: Transport, method: Callable[..., Any]) -> Callable[..., Any]:
    """``method``, seeing process 0's metrics. Other values would mean other decisions, and so a hang."""

    def agreed(*args: Any) -> Any:
        own = hooks.latest_metrics(trainer) if transport.isolated else trainer.callback_metrics
        metrics = transport.from_first({k: v.detach().cpu() if torch.is_tensor(v) else v for k, v in own.items()})
        metrics = {k: v.to(transport.device) if torch.is_tensor(v) else v for k, v in metrics.items()}
        pins: list[Patch] = [(trainer._logger_connector, "_callback_metrics", metrics)]
        if trainer._results is not None:  # or reading them would put this process's own back in
            pins.append((trainer._results, "metrics", lambda _: {"callback": {}}))
        with patched(*pins):
            return method(*args)

    return agreed


def _averaging_the_consensus(run: Run, callback: Any) -> Callable[..., None]:
    hook = callback.on_train_batch_end
    warned = run.rows.layout.groups == 1

    def on_train_batch_end(trainer: pl.Trainer, *args: Any) -> None:
        nonlocal warned
        if trainer.global_step <= callback._latest_update_step or not callback.should_update(trainer.global_step - 1):
            hook(trainer, *args)
            return
        if not warned:
            warned = True
            what = f"{type(callback).__name__} needs the consensus, a collective over the whole model,"
            _warn(what, "Update it by epoch.")
        with run.view.glance(run_callbacks=False):
            hook(trainer, *args)

    return on_train_batch_end


def _counting_all_workers(run: Run, monitor: Any) -> list[Patch]:
    """Lightning shows it the first worker's batch. It then counts what the process does, as it does under DDP."""
    hook = monitor.on_train_batch_end
    seen = list[tuple[int, int]]()

    def note(batch: Any) -> None:
        seen.append((monitor.batch_size_fn(batch), monitor.length_fn(batch) if monitor.length_fn else 0))

    def on_train_batch_end(trainer: pl.Trainer, *args: Any) -> None:
        throughput = monitor._throughputs[trainer.state.stage]
        update = throughput.update
        (samples, lengths) = map(sum, zip((0, 0), *seen, strict=True))

        def update_all(flops: int | None, **counts: Any) -> None:
            update(flops=flops and flops * len(seen), **counts)

        sums = [
            (monitor, "batch_size_fn", lambda _: samples),
            (monitor, "length_fn", monitor.length_fn and (lambda _: lengths)),
        ]
        with patched(*sums, (throughput, "update", update_all)):
            hook(trainer, *args)
        seen.clear()

    run.turns.on_batch.append(note)
    return [(monitor, "on_train_batch_end", on_train_batch_end)]


def _warn(what: str, way_out: str) -> None:
    rank_zero_warn(f"{what} at every step. That costs time, and ties all processes together. {way_out}")


def patches(trainer: pl.Trainer, run: Run, link_checkpoint: Callable[..., None]) -> list[Patch]:
    changes: list[Patch] = []
    agreed: list[tuple[Any, str]] = [(trainer.fit_loop.epoch_loop, "_get_monitor_value")]
    for callback in hooks.callbacks_of(trainer):
        if isinstance(callback, getattr(pl.callbacks, "WeightAveraging", ())):
            changes.append((callback, "on_train_batch_end", _averaging_the_consensus(run, callback)))
        elif isinstance(callback, ModelCheckpoint):
            agreed.append((callback, "_monitor_candidates"))
            changes.append((callback, "_link_checkpoint", partial(link_checkpoint, callback._link_checkpoint)))
        elif isinstance(callback, ThroughputMonitor):
            changes += _counting_all_workers(run, callback)
        elif isinstance(callback, EarlyStopping):
            agreed.append((callback, "_run_early_stopping_check"))
    if run.transport.size > 1:
        changes += [(o, name, _by_first_process(trainer, run.transport, getattr(o, name))) for o, name in agreed]
    return changes


def not_monitoring(trainer: pl.Trainer) -> list[Patch]:
    """For a step in which nobody has trained. It has logged nothing, and must not use up anybody's patience."""
    loop = trainer.fit_loop.epoch_loop
    update = loop.update_lr_schedulers

    def update_schedulers(interval: str, update_plateau_schedulers: bool) -> None:
        if not update_plateau_schedulers:
            update(interval, update_plateau_schedulers)

    changes: list[Patch] = [(loop, "update_lr_schedulers", update_schedulers)]
    if hooks.defines(trainer.lightning_module, "on_train_epoch_end"):  # which would find nothing to sum up
        changes.append((type(trainer.lightning_module), "on_train_epoch_end", nothing))
    for callback in hooks.callbacks_of(trainer):
        if isinstance(callback, EarlyStopping):
            changes.append((callback, "_run_early_stopping_check", nothing))
        elif isinstance(callback, ModelCheckpoint) and callback.monitor is not None:
            changes.append((callback, "_save_topk_checkpoint", nothing))
    return changes


def warn_of_costs(trainer: pl.Trainer, run: Run) -> None:
    if run.transport.size == 1:
        return
    for callback in hooks.callbacks_of(trainer):
        if isinstance(callback, Timer) and callback.time_remaining() is not None and callback._interval == "step":
            _warn("`max_time` needs agreement", 'Use `max_steps`, or `Timer(interval="epoch")`.')
        elif isinstance(callback, ModelCheckpoint) and callback._train_time_interval is not None:
            _warn("Saving by `train_time_interval` needs agreement", "Use `every_n_train_steps`.")
    if getattr(trainer, "_val_check_time_interval", None) is not None:
        _warn("Validating by time needs agreement", "Give `val_check_interval` in batches.")
