"""What a resume needs of Lightning's loop, and Lightning does not save."""

from typing import Any

import lightning.pytorch as pl
from torch import Tensor

from lightning_dopt import _plain
from lightning_dopt._engine.checkpoint.saving import Saved
from lightning_dopt._engine.run import Run
from lightning_dopt._lightning import hooks
from lightning_dopt._lightning.data_resume import DataResume


def add_loop_state(trainer: pl.Trainer, data: DataResume, saved: Saved) -> Saved:
    header = saved.header
    metrics = {name: value for name, value in hooks.latest_metrics(trainer).items() if isinstance(value, Tensor)}
    header["metrics"] = _plain.on_host(metrics)
    header["data"] = data.state_dict()
    if trainer.validating:  # Lightning puts the modes back only after on_validation_end
        modes = trainer.fit_loop.epoch_loop.val_loop._module_mode.mode
        header["attributes"] |= {(name, "training"): [mode] for name, mode in modes.items()}
    return saved


def restore_loop_state(trainer: pl.Trainer, run: Run, saved: dict[str, Any]) -> None:
    hooks.publish(trainer, _plain.decode(saved["metrics"], run.transport.device), to_loggers=False)
