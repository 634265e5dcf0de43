"""What all monitors share: a history that is logged, saved, and brought back from forked processes."""

import copy
import time
from collections.abc import Mapping
from typing import Any

import lightning.pytorch as pl
import torch
from typing_extensions import override

from lightning_dopt._lightning import hooks, published
from lightning_dopt._lightning.courier import send_home
from lightning_dopt._travel import Traveller


class Recorder(Traveller, pl.Callback):
    """``history`` has a dict for each reading, with ``"step"``, ``"seconds"`` of training and the metrics."""

    _state: tuple[str, ...] = ("history",)

    def __init__(self) -> None:
        self.history: list[dict[str, float]] = []
        self._began, self._fitting = 0.0, True

    def _last(self, name: str) -> float:
        return self.history[-1][name] if self.history else 0

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._fitting = stage == "fit"

    @override
    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._began = time.perf_counter() - self._last("seconds")

    def _record(self, trainer: pl.Trainer, values: Mapping[str, Any], seconds: float | None = None) -> None:
        metrics = {f"dopt/{name}": float(value) for name, value in values.items()}
        seconds = time.perf_counter() - self._began if seconds is None else seconds
        self.history.append({"step": published.step(trainer), "seconds": seconds, **metrics})
        tensors = {name: torch.tensor(value, dtype=torch.float64) for name, value in metrics.items()}
        hooks.publish(trainer, tensors, to_loggers=True)

    @override
    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        send_home(trainer, self)

    @override
    def state_dict(self) -> dict[str, Any]:
        return {name.lstrip("_"): copy.copy(getattr(self, name)) for name in self._state}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._fitting or not self.history:  # `test(ckpt_path="best")` must not rewind it
            self._unpack(state_dict)

    @override
    def _pack(self) -> Any:
        return self.state_dict()

    @override
    def _unpack(self, state: Any) -> None:
        for name in self._state:
            setattr(self, name, copy.copy(state[name.lstrip("_")]))
