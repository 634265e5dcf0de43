"""The base class of monitors."""

import copy
import time
from collections.abc import Mapping
from typing import Any

import lightning.pytorch as pl
from typing_extensions import override

from lightning_dopt._describing import Described
from lightning_dopt._lightning.hooks import ignores_weights
from lightning_dopt._lightning.module_calls import return_to_parent
from lightning_dopt._parent import ReturnsToParent
from lightning_dopt.base.fit import Fit


class Monitor(Described, ReturnsToParent, pl.Callback):
    """A callback with a history, which is logged, saved in checkpoints and returned from forked processes.

    A subclass calls :meth:`record`. Where it overrides a hook of this class, it calls that too.

    Attributes:
        history: A dict for each reading, with ``"step"``, ``"seconds"`` of training and the metrics.
        saved: The attributes that are saved and returned.
    """

    saved: tuple[str, ...] = ("history",)

    def __init__(self) -> None:
        self.history: list[dict[str, float]] = []
        self._began = 0.0
        self._fitting = True

    @property
    def seconds(self) -> float:
        """The time of training so far, with that before a resume."""
        return time.perf_counter() - self._began

    def latest(self, name: str) -> float:
        """A column of the last reading, or 0 before the first."""
        return self.history[-1][name] if self.history else 0

    def record(self, trainer: pl.Trainer, values: Mapping[str, Any], seconds: float | None = None) -> None:
        """Add a reading, and log each value as ``dopt/<name>``."""
        fit = Fit(trainer)
        metrics = {f"dopt/{name}": float(value) for name, value in values.items()}
        self.history.append({"step": fit.step, "seconds": self.seconds if seconds is None else seconds, **metrics})
        fit.log(metrics)

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._fitting = stage == "fit"

    @override
    @ignores_weights
    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._began = time.perf_counter() - self.latest("seconds")

    @override
    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        return_to_parent(trainer, self)

    @override
    def state_dict(self) -> dict[str, Any]:
        return {name.lstrip("_"): copy.copy(getattr(self, name)) for name in self.saved}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._fitting or not self.history:  # `test(ckpt_path="best")` must not rewind it
            self._load_from_child(state_dict)

    @override
    def _state_for_parent(self) -> Any:
        return self.state_dict()

    @override
    def _load_from_child(self, state: Any) -> None:
        for name in self.saved:
            setattr(self, name, copy.copy(state[name.lstrip("_")]))
