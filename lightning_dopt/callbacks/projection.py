"""GEM under Lightning's own strategies."""

import os
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch.optim import Optimizer
from typing_extensions import override

from lightning_dopt import arguments
from lightning_dopt.base import Fit, Replay, WorkerStrategy
from lightning_dopt.memory import EpisodicMemory
from lightning_dopt.projection import TOO_MANY_TASKS, project_gem


class GradientProjection(pl.Callback):
    """The rule of ``GEM`` on a single device or under stock DDP. A task is a ``fit``.

    Args:
        memory: Pass the same one to every task.
        margin: The least weight of a past task in a projected gradient.

    Attributes:
        replay: That of the latest ``fit`` in this process, if there was one.
    """

    def __init__(self, memory: EpisodicMemory, margin: float = 0.5) -> None:
        self.memory = EpisodicMemory.checked("memory", memory)
        self.margin = arguments.real("margin", margin, "[0, inf)")
        self.replay: Replay | None = None
        self._fitting = False
        self._log_folder: str | None = None
        self._folders: list[str] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"replay": None}

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._fitting = stage == "fit"
        strategy = trainer.strategy
        if not self._fitting:
            return
        if isinstance(strategy, WorkerStrategy) or not isinstance(strategy, SingleDeviceStrategy | DDPStrategy):
            raise TypeError(
                f"GradientProjection is for a single device or stock DDP, not {type(strategy).__name__}. Use"
                " `strategy=GEM(memory=...)` in its place."
            )
        if not pl_module.automatic_optimization:
            raise ValueError("GradientProjection replays `training_step`, so it can't work with manual optimization.")
        self._log_folder = trainer.log_dir
        self.replay = Fit(trainer).replay(self.memory, each_task=True, advice=TOO_MANY_TASKS)

    @override
    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self.replay is not None:
            self.replay.begin()

    @override
    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Optimizer
    ) -> None:
        if self.replay is not None and (rows := self.replay.gradients(optimizer)):
            gradient, past = rows
            if project_gem(gradient, past, self.margin, self.replay.total):
                self.replay.replace(gradient)

    @override
    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self.replay is not None:
            self.replay.end_epoch()

    @override
    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self.replay is not None:
            self.replay.end()

    @override
    def state_dict(self) -> dict[str, Any]:
        return self.replay.state_dict() if self.replay else Replay.state_after_fit(self.memory)

    @override
    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """A callback is not told the checkpoint's path, so the raw samples go into the log folder."""
        states = checkpoint.get("callbacks", {})
        if self.state_key in states:
            folder = self._log_folder or trainer.default_root_dir
            states[self.state_key] = Replay.with_samples_in(folder, states[self.state_key], trainer.local_rank == 0)

    @override
    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """A log folder may have moved, with the checkpoint in it or in its `checkpoints`."""
        beside = os.path.dirname(trainer.ckpt_path or "")
        self._folders = [beside, os.path.dirname(beside), self._log_folder or trainer.default_root_dir]

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.replay is not None and self._fitting:
            self.replay.load_state_dict(state_dict, folders=self._folders)
