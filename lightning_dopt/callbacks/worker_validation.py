"""Each worker's own score."""

import lightning.pytorch as pl
import numpy as np
from typing_extensions import override

from lightning_dopt import arguments, partitions
from lightning_dopt.base import Fit, Monitor, ignores_weights
from lightning_dopt.partitions import PartitionLike


class WorkerValidation(Monitor):
    """Runs the module's own validation with each worker's weights, or each client's personal model.

    For each metric ``m`` that the module logs, it logs ``dopt/m_mean``, ``dopt/m_min`` and ``dopt/m_max``. It changes
    neither training nor the ordinary validation, and takes as long as one validation for each worker of a process.

    Args:
        matched: Score each worker on a share of the validation set that has the label mix of its training shard. By
            default each is scored on the whole set.
        every_n_epochs: The epochs between readings. In a federated rule an epoch is a round.
        partition: Score each worker on its own part of the validation set. Under ``ByKey`` a worker gets the samples of
            its key in training. One that has none scores NaN, and is left out of the mean.

    Attributes:
        scores: For each metric, a list with the latest value of each worker.
    """

    saved = ("history", "scores")

    def __init__(self, matched: bool = False, every_n_epochs: int = 1, *, partition: PartitionLike = None) -> None:
        super().__init__()
        self.matched = arguments.flag("matched", matched)
        self.every_n_epochs = arguments.count("every_n_epochs", every_n_epochs)
        self.partition = partitions.checked("partition", partition)
        if self.matched and self.partition is not None:
            raise ValueError("`matched` and `partition` would both choose a worker's samples. Pass one.")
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
        Fit(trainer).workers_with_samples(self.partition)

    @override
    @ignores_weights
    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        fit = Fit(trainer)
        if (trainer.current_epoch + 1) % self.every_n_epochs or fit.step == self.latest("step"):
            return
        self.scores = fit.validate_workers(self.matched, self.partition)
        scored = fit.workers_with_samples(self.partition)
        values: dict[str, float] = {}
        for metric, row in self.scores.items():
            scores = np.array(row)[scored]
            summary = {"mean": scores.mean(), "min": scores.min(), "max": scores.max()}
            values |= {f"{metric}_{kind}": value for kind, value in summary.items()}
        self.record(trainer, values)
