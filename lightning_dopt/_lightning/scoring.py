"""Validation runs in mid-fit that callbacks and loggers don't see: of the consensus, and of each worker."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import lightning.pytorch as pl
import numpy as np
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from lightning.pytorch.utilities import CombinedLoader
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.data import DataLoader
from torchmetrics import Metric

from lightning_dopt import _seeds
from lightning_dopt._engine.data.matching import Matcher, Parts, unsplit
from lightning_dopt._engine.module.sandbox import keeping_settings, with_worker_weights
from lightning_dopt._engine.run import Run
from lightning_dopt._lightning import hooks
from lightning_dopt._lightning.logs import as_it_is
from lightning_dopt._patching import Patch, nothing, patched
from lightning_dopt._seeds import Stream


@contextmanager
def _unseen(trainer: pl.Trainer) -> Iterator[None]:
    loop = trainer.fit_loop.epoch_loop.val_loop
    connector = trainer._logger_connector
    stage = trainer.state.stage
    # The progress bar stays, deaf to the hooks: Rich draws from a thread, which looks for it among the callbacks.
    bars = [bar] if (bar := trainer.progress_bar_callback) is not None else []
    hidden: list[Patch] = [
        (trainer, "callbacks", bars),
        *((bar, hook, nothing) for bar in bars for hook in vars(pl.Callback) if hook.startswith("on_validation")),
        (loop, "_has_run", loop._has_run),
        (trainer, "should_stop", trainer.should_stop),
    ]
    hidden += [(connector, name, {}) for name in ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")]
    with patched(*hidden, (connector, "_first_loop_iter", None)), _seeds.preserved(trainer.strategy.root_device):
        trainer.validating = True
        try:
            with hooks.without_loggers(trainer):
                yield
        finally:
            trainer.state.stage = stage


def validate_now(trainer: pl.Trainer, run: Run | None) -> list[dict[str, Any]]:
    """Returns what each loader logged."""
    if not trainer.enable_validation:
        return []
    with _unseen(trainer), nullcontext() if run is None else keeping_settings(run.module):
        return trainer.fit_loop.epoch_loop.val_loop.run()


def _validate_alone(trainer: pl.Trainer, loaders: Any, seed: int) -> dict[str, float]:
    """As if there were no other process, since each has its own workers to score."""
    epoch_loop = trainer.fit_loop.epoch_loop
    strategy = trainer.strategy
    loop = type(epoch_loop.val_loop)(trainer, TrainerFn.FITTING, RunningStage.VALIDATING, False, False)
    loop._data_source.instance = loaders
    metrics = [each for each in trainer.lightning_module.modules() if isinstance(each, Metric)]
    alone = [
        (epoch_loop, "val_loop", loop),
        (trainer._data_connector, "_prepare_dataloader", as_it_is),
        (strategy, "barrier", nothing),
        *((strategy, name, as_it_is) for name in ("reduce", "all_gather", "broadcast", "reduce_boolean_decision")),
        *((metric, "distributed_available_fn", lambda: False) for metric in metrics),
    ]
    with patched(*alone), _unseen(trainer):
        _seeds.seed_globals(seed, strategy.root_device)
        loop.run()
        return {name: float(value) for name, value in trainer.callback_metrics.items()}


def _loaders_of(trainer: pl.Trainer, run: Run) -> Any:
    with _seeds.preserved(run.seeds.device):
        loaders = trainer.fit_loop.epoch_loop.val_loop._data_source.dataloader()
        loaders = loaders.iterables if isinstance(loaders, CombinedLoader) else loaders
        return apply_to_collection(loaders, DataLoader, unsplit)


def _parts_of(loaders: Any, run: Run, partition: Any) -> Parts | None:
    if partition is None:
        return None
    with _seeds.preserved(run.seeds.device):
        flat = CombinedLoader(loaders).flattened
        return Parts(partition, run.rule.partition, flat, run.layout.workers, run.setting.seed)


def workers_with_samples(trainer: pl.Trainer, run: Run, partition: Any) -> list[int]:
    parts = None if partition is None else _parts_of(_loaders_of(trainer, run), run, partition)
    return [worker for worker in range(run.layout.workers) if parts is None or parts.has_samples(worker)]


def validate_workers(trainer: pl.Trainer, run: Run, matched: bool, partition: Any) -> dict[str, list[float]]:
    """For each metric, the value of every worker of all processes."""
    if not trainer.enable_validation:
        return {}
    scores: dict[int, dict[str, float]] = {}
    loaders = _loaders_of(trainer, run)
    parts = _parts_of(loaders, run, partition)
    with _seeds.preserved(run.seeds.device):
        matcher = Matcher(run.feed.sources, CombinedLoader(loaders).flattened, run.seeds) if matched else parts
    with run.view.glance(run_callbacks=False):
        run.view.show_consensus().share()
        seed = run.seeds.of(Stream.PROBE, run.position.batches)
        common = None
        for worker, entries, attributes in run.roster.models():
            if parts is not None and not parts.has_samples(worker):
                scores[worker] = {}
                continue
            is_common = not (matcher or entries or attributes)  # it has nothing of its own
            if is_common and common is not None:
                scores[worker] = common
                continue
            own = apply_to_collection(loaders, DataLoader, matcher.share, worker) if matcher else loaders
            with (
                with_worker_weights(run.module, run.roster.defaults() | entries, attributes),
                keeping_settings(run.module),
            ):
                scores[worker] = _validate_alone(trainer, own, seed)
            common = scores[worker] if is_common else common
    everyones = {worker: own for theirs in run.transport.from_all(scores) for worker, own in theirs.items()}
    rows = [everyones[worker] for worker in range(run.layout.workers)]
    return {name: [row.get(name, np.nan) for row in rows] for name in dict.fromkeys(n for row in rows for n in row)}
