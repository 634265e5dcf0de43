"""GEM under Lightning's own strategies."""

import os
from datetime import timedelta
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch.optim import Optimizer
from typing_extensions import override

from lightning_dopt import _plain, arguments
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.data.sources import Context, Source, source_of
from lightning_dopt._engine.layout import Layout
from lightning_dopt._lightning import hooks, published
from lightning_dopt._lightning.continual import Continual
from lightning_dopt._lightning.replay import training_loaders
from lightning_dopt.memory import EpisodicMemory, checked_memory


class GradientProjection(pl.Callback):
    """The rule of ``GEM`` on a single device or under stock DDP. A task is a ``fit``.

    Args:
        memory: Pass the same one to every task.
        margin: The least weight of a past task in a projected gradient.
    """

    def __init__(self, memory: EpisodicMemory, margin: float = 0.5) -> None:
        self.memory = checked_memory(memory)
        self.margin = arguments.real("margin", margin, "[0, inf)")
        self._continual: Continual | None = None
        self._sources: list[Source] = []
        self._loaders: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_continual": None, "_sources": [], "_loaders": []}

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        strategy = trainer.strategy
        if published.is_ours(trainer) or not isinstance(strategy, SingleDeviceStrategy | DDPStrategy):
            raise TypeError(
                f"GradientProjection is for a single device or stock DDP, not {type(strategy).__name__}. Use"
                " `strategy=GEM(memory=...)` in its place."
            )
        if not pl_module.automatic_optimization:
            raise ValueError("GradientProjection replays `training_step`, so it can't work with manual optimization.")
        transport = Transport(trainer.global_rank, trainer.world_size, strategy.root_device, timedelta(minutes=30))
        seed = transport.from_first(int(os.environ.get("PL_GLOBAL_SEED") or torch.initial_seed()))
        context = Context(Layout(transport.size, transport.size, transport.rank), transport, seed, 0, 0, False, False)

        def sources() -> list[Source]:
            loaders = training_loaders(trainer)
            if list(map(id, loaders)) != list(map(id, self._loaders)):
                self._loaders, self._sources = loaders, [source_of(loader, None, context) for loader in loaders]
            return self._sources

        self._continual = Continual(trainer, transport, self.memory, seed, self.margin, None, sources)
        self._continual.warn_if_spent()

    @override
    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._continual is not None:
            self._continual.begin()

    @override
    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Optimizer
    ) -> None:
        if self._continual is not None:
            self._continual.project(still_scaled=hooks.unscales_itself(optimizer))

    @override
    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._continual is not None:
            self._continual.epoch_ended()

    @override
    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._continual is not None:
            self._continual.ended()

    @override
    def state_dict(self) -> dict[str, Any]:
        # There is none if the fit ran in other processes.
        state = self._continual.state_dict() if self._continual else Continual.state_after_fit(self.memory)
        return _plain.encode(state, copy=False)

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._continual is not None and self._continual.is_fitting():
            self._continual.load_state_dict(_plain.decode(state_dict))
