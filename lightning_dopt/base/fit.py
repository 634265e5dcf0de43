"""The tools that a callback is written with."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any

import lightning.pytorch as pl
import torch

from lightning_dopt._engine.comm.layout import Layout
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.continual.replay import KEY as REPLAY
from lightning_dopt._engine.continual.replay import Replay
from lightning_dopt._engine.data.choosing import source_of
from lightning_dopt._engine.data.sources import Context, Source
from lightning_dopt._engine.run import Run
from lightning_dopt._lightning import hooks
from lightning_dopt._lightning.loaders import training_loaders
from lightning_dopt._lightning.module_calls import TrainerCalls, progress_of
from lightning_dopt._lightning.scoring import validate_now, validate_workers, workers_with_samples
from lightning_dopt.base.strategy import WorkerStrategy
from lightning_dopt.base.world import World
from lightning_dopt.memory import EpisodicMemory
from lightning_dopt.partitions import checked


class Fit:
    """What a callback can ask of a running ``fit``: make ``Fit(trainer)`` in any hook. Any strategy will do."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer

    @property
    def _run(self) -> Run | None:
        strategy = self._trainer.strategy
        if not isinstance(strategy, WorkerStrategy):
            return None
        if strategy.fit_session is None or strategy.fit_session.run is None:
            raise RuntimeError("The workers exist only while `fit` runs.")
        return strategy.fit_session.run

    def require_workers(self, callback: pl.Callback) -> None:
        """Refuse to fit with ``callback`` under a strategy that is not one of this library's."""
        strategy = self._trainer.strategy
        if self._trainer.state.fn == "fit" and not isinstance(strategy, WorkerStrategy):
            raise TypeError(
                f"{type(callback).__name__} needs one of lightning_dopt's strategies, and the Trainer has"
                f" {type(strategy).__name__}. `AllReduceSGD` trains as DDP does. For a `pytorch_lightning` Trainer,"
                " import both from `lightning_dopt.pytorch_lightning`."
            )

    @property
    def world(self) -> World:
        """The strategy's tools."""
        strategy = self._trainer.strategy
        if not isinstance(strategy, WorkerStrategy):
            raise TypeError(f"{type(strategy).__name__} has no workers.")
        return strategy.world

    @property
    def step(self) -> int:
        """The steps done, as periods count them."""
        return self._trainer.global_step if self._run is None else self._run.position.step

    @property
    def is_log_step(self) -> bool:
        """Whether Lightning writes to the loggers at this step."""
        return hooks.is_log_step(self._trainer)

    def log(self, metrics: Mapping[str, float]) -> None:
        """Send numbers to the loggers and to ``callback_metrics``, also from hooks that ``self.log`` refuses."""
        tensors = {name: torch.tensor(value, dtype=torch.float64) for name, value in metrics.items()}
        step = None if self._run is None else max(0, self.world.step - 1)  # loggers number the steps from 0
        hooks.publish(self._trainer, tensors, to_loggers=True, step=step)

    def consensus(self) -> AbstractContextManager[None]:
        """The module holds the consensus in here. All processes must enter."""
        return nullcontext() if self._run is None else self._run.view.glance()

    def validate(self) -> list[dict[str, Any]]:
        """Validate the consensus now, unseen by callbacks and loggers. Returns what was logged for each loader."""
        with self.consensus():
            return validate_now(self._trainer, self._run)

    def validate_workers(self, matched: bool = False, partition: Any = None) -> dict[str, list[float]]:
        """As :meth:`validate`, with each worker's own model. Returns each metric's values. All processes must call it.

        With ``matched``, a worker gets a share of the validation set that has the label mix of its training shard.
        With a ``partition`` it gets its own part, and NaN if that is empty.
        """
        return validate_workers(self._trainer, self._run_with_workers(), matched, checked("partition", partition))

    def workers_with_samples(self, partition: Any) -> list[int]:
        """Those to whom ``partition`` gives any of the validation set. It refuses one that does not fit."""
        return workers_with_samples(self._trainer, self._run_with_workers(), checked("partition", partition))

    def _run_with_workers(self) -> Run:
        if self._run is None:
            raise TypeError(f"{type(self._trainer.strategy).__name__} has no workers.")
        return self._run

    def ends_task(self, epochs_per_task: int | None = None) -> bool:
        """At the end of an epoch: whether it completes a task of that many epochs, or no other epoch follows."""
        progress = progress_of(self._trainer)
        return progress.completes(epochs_per_task) or progress.is_spent(further_epochs=1)

    @property
    def strategy_replay(self) -> Replay | None:
        """The one that the strategy has declared, if any."""
        replay = None if self._run is None else self._run.companions.get(REPLAY)
        return replay if isinstance(replay, Replay) else None

    def replay(self, memory: EpisodicMemory, *, each_task: bool, advice: str = "") -> Replay:
        """As ``world.replay``, on a single device or under stock DDP. Make it in the callback's ``setup``."""
        trainer = self._trainer
        rank = trainer.global_rank
        size = trainer.world_size
        device = trainer.strategy.root_device
        transport = Transport(rank, size, device, timedelta(minutes=30))
        seed = transport.from_first(int(os.environ.get("PL_GLOBAL_SEED") or torch.initial_seed()))
        context = Context(Layout(size, size, rank), transport, seed, 0, 0, shuffle=False, already_split=False)
        known: list[Source] = []

        def sources() -> list[Source]:
            loaders = training_loaders(trainer)
            if list(map(id, loaders)) != [id(source.loader) for source in known]:
                known[:] = [source_of(loader, None, context) for loader in loaders]
            return known

        return Replay(TrainerCalls(trainer), transport, seed, sources, memory, each_task, None, advice)
