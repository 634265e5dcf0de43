"""Each worker's own score."""

from typing import Any

import lightning.pytorch as pl
import numpy as np
from typing_extensions import override

from lightning_dopt import arguments
from lightning_dopt.base import Fit, Monitor, ignores_weights


class WorkerValidation(Monitor):
    """Runs the module's own validation with each worker's weights, or each client's personal model.

    For each metric ``m`` that the module logs, it logs ``dopt/m_mean``, ``dopt/m_min`` and ``dopt/m_max``. It changes
    neither training nor the ordinary validation, and takes as long as one validation for each worker of a process.

    Args:
        matched: Score each worker on a share of the validation set that has the label mix of its training shard. By
            default each is scored on the whole set.
        every_n_epochs: The epochs between readings. In a federated rule an epoch is a round.

    Attributes:
        scores: For each metric, a list with the latest value of each worker.
    """

    saved = ("history", "scores")

    def __init__(self, matched: bool = False, every_n_epochs: int = 1) -> None:
        super().__init__()
        self.matched = arguments.flag("matched", matched)
        self.every_n_epochs = arguments.count("every_n_epochs", every_n_epochs)
        self.scores: dict[str, list[float]] = {}

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        Fit(trainer).require_workers(self)
        if stage == "fit" and trainer.global_step == 0:
            self.load_state_dict({"history": [], "scores": {}})

    @override
    @ignores_weights
    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if not trainer.enable_validation:
            raise ValueError("WorkerValidation needs a `validation_step` and a validation loader.")

    @override
    @ignores_weights
    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        fit = Fit(trainer)
        if (trainer.current_epoch + 1) % self.every_n_epochs or fit.step == self.latest("step"):
            return
        self.scores = fit.validate_workers(self.matched)
        summaries: dict[str, Any] = {"mean": np.mean, "min": np.min, "max": np.max}
        self.record(trainer, {f"{m}_{kind}": f(row) for m, row in self.scores.items() for kind, f in summaries.items()})
