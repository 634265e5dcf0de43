"""Scores of a sequence of tasks."""

import lightning.pytorch as pl
import torch
from torch import Tensor
from typing_extensions import override

from lightning_dopt import arguments
from lightning_dopt.base import Fit, Monitor, Replay, ignores_weights
from lightning_dopt.callbacks.projection import GradientProjection


class ContinualMonitor(Monitor):
    """Scores every task before the first and after each, from one validation loader per task. Any strategy will do.

    Pass the same monitor to every task's Trainer. It logs its :attr:`summary` as each task ends.

    Args:
        metric: The name that ``validation_step`` logs the score under.
        mode: ``"max"`` if a higher score is better, else ``"min"``.
        epochs_per_task: For several tasks in one ``fit``. By default the strategy's, else a task is a ``fit``.
    """

    saved = ("history", "_rows", "_counts", "_scored_at")

    def __init__(self, metric: str, mode: str = "max", epochs_per_task: int | None = None) -> None:
        super().__init__()
        if not isinstance(metric, str):
            raise TypeError(f"`metric` must be the name of a logged value, not {metric!r}.")
        self.metric = metric
        self.mode = arguments.choice("mode", mode, ["max", "min"])
        self.epochs_per_task = None if epochs_per_task is None else arguments.count("epochs_per_task", epochs_per_task)
        self._rows: list[list[float]] = []
        """The untrained scores, then those after each task."""
        self._counts = [0, 0]
        """Updates that had past tasks to respect, and those of them that were projected."""
        self._scored_at = 0

    @property
    def scores(self) -> Tensor:
        """R[i, j], the score on task j after task i. It is NaN where task j had no loader yet."""
        return self._table()[1:]

    def _table(self) -> Tensor:
        width = max(map(len, self._rows), default=0)
        rows = [row + [torch.nan] * (width - len(row)) for row in self._rows]
        return torch.tensor(rows, dtype=torch.float64).reshape(len(rows), width)

    @property
    def summary(self) -> dict[str, float]:
        """``dopt/acc``, ``dopt/bwt``, ``dopt/fwt``, ``dopt/forgetting`` and ``dopt/projection_rate``, where defined."""
        return {f"dopt/{name}": value for name, value in self._summary().items()}

    def _summary(self) -> dict[str, float]:
        table = self._table()
        tasks = min(len(table) - 1, table.shape[1])
        if tasks < 1:
            return {}
        untrained = table[0, :tasks]
        scores = table[1:, :tasks]
        last = table[-1, :tasks]
        values = {"acc": last.mean()}
        if tasks > 1:
            sign = 1 if self.mode == "max" else -1
            values["bwt"] = (last - scores.diagonal())[:-1].mean()
            values["fwt"] = (scores.diagonal(1) - untrained[1:]).mean()
            values["forgetting"] = ((sign * scores[:-1]).nan_to_num(-torch.inf).amax(0) - sign * last)[:-1].mean()
        summary = {name: float(value) for name, value in values.items() if not value.isnan()}
        return summary | {"projection_rate": self._counts[1] / max(1, self._counts[0])}

    def _score(self, trainer: pl.Trainer) -> list[float]:
        logged = Fit(trainer).validate()
        if not logged:
            raise ValueError("ContinualMonitor needs a `validation_step`, and one validation loader for each task.")
        row = []
        for index, values in enumerate(logged):
            name = next((n for n in (f"{self.metric}/dataloader_idx_{index}", self.metric) if n in values), None)
            if name is None:
                names = {name.split("/dataloader_idx_")[0] for name in values}
                raise ValueError(
                    f"ContinualMonitor found no {self.metric!r} for validation loader {index}, which logged"
                    f" {', '.join(sorted(names)) or 'nothing'}.{arguments.suggestion(self.metric, names)}"
                )
            row.append(float(values[name]))
        # Each process has scored a part of the same size, unless the module has synchronised them already.
        return trainer.strategy.reduce(
            torch.tensor(row, dtype=torch.float64, device=trainer.strategy.root_device)
        ).tolist()

    @staticmethod
    def _replay_of(trainer: pl.Trainer) -> Replay | None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        replays = (each.replay for each in callbacks if isinstance(each, GradientProjection))
        return next(replays, None) or Fit(trainer).strategy_replay

    @override
    @ignores_weights
    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if trainer.ckpt_path is None:
            self._scored_at = trainer.global_step
        if not self._rows:
            self._rows = [self._score(trainer)]

    @override
    @ignores_weights
    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        epochs = self.epochs_per_task or getattr(trainer.strategy, "epochs_per_task", None)
        if Fit(trainer).ends_task(epochs):
            self._end_task(trainer)

    @override
    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._end_task(trainer)
        super().on_train_end(trainer, pl_module)

    def _end_task(self, trainer: pl.Trainer) -> None:
        if trainer.global_step == self._scored_at:
            return
        self._scored_at = trainer.global_step
        continued, *counts = replay.report() if (replay := self._replay_of(trainer)) else (False, 0, 0)
        self._counts = [old + new for old, new in zip(self._counts, counts, strict=True)]
        self._rows = [*(self._rows[:-1] if continued and len(self._rows) > 1 else self._rows), self._score(trainer)]
        self.record(trainer, self._summary())
