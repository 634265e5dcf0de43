"""Deciding how a run goes on from a checkpoint."""

import os
from dataclasses import dataclass
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from lightning_dopt._engine import format as _format
from lightning_dopt._engine.layout import Layout
from lightning_dopt._lightning.algorithm import Algorithm
from lightning_dopt._lightning.position import Position


@dataclass
class Resume:
    path: str
    global_step: int
    saved: dict[str, Any] | None
    doubles: dict[str, Tensor]

    @classmethod
    def read(cls, checkpoint: dict[str, Any], path: Any, module: nn.Module) -> "Resume":
        saved = _format.ours(checkpoint, path)
        for name, parameter in module.named_parameters() if saved else ():
            shape = (saved or {})["shapes"].get(name)
            if shape is not None and not nn.parameter.is_lazy(parameter) and shape != list(parameter.shape):
                raise ValueError(
                    f"The checkpoint {path} is of another model: the shape of {name} is {tuple(shape)} there, and"
                    f" {tuple(parameter.shape)} here."
                )
        entries = checkpoint.get("state_dict", {}).items()
        doubles = {name: value for name, value in entries if getattr(value, "dtype", None) == torch.float64}
        return cls(str(path), checkpoint.get("global_step", 0), saved, doubles)

    def undo_rounding(self, module: nn.Module) -> None:
        """Under ``64-true`` Lightning loads the weights while the module is still in float32, and converts it then."""
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            exact = self.doubles.pop(name, None)
            if exact is not None and tensor.dtype == exact.dtype and torch.equal(tensor.cpu(), exact.float().double()):
                tensor.data.copy_(exact)

    def of(self, algorithm: Algorithm) -> dict[str, Any]:
        """What was saved, if this algorithm saved it."""
        return self.saved if self.saved and self.saved["algorithm"] == type(algorithm).__name__ else {}

    def _obstacle(self, algorithm: Algorithm, module: nn.Module, layout: Layout, step: int) -> str | None:
        saved = self.saved
        if saved is None:
            return "it holds no workers"
        if not self.of(algorithm):
            return f"it was saved by {saved['algorithm']}, not {type(algorithm).__name__}"
        if saved["workers"] != layout.workers:
            return f"it has {saved['workers']} workers, not {layout.workers}"
        if saved["group_size"] != layout.group_size or saved["sharing"] < algorithm._layout_at(layout, step).group_size:
            return "its workers were grouped differently"
        if saved["worker_states"] is None:
            return "it is inexact, since it was saved by one process after a failure"
        if saved["shapes"].keys() != dict(module.named_parameters()).keys():
            return "its parameters have other names"
        return None

    @staticmethod
    def begin(
        resume: "Resume | None", algorithm: Algorithm, trainer: pl.Trainer, layout: Layout
    ) -> tuple[Position, dict[str, Any] | None]:
        """Set Lightning's counters. Returns the position, and the saved state if the workers can take it."""
        fit_loop, saved = trainer.fit_loop, resume.saved if resume else None
        position = Position(**saved["position"]) if saved else Position.of_counters(fit_loop, resume is not None)
        obstacle = resume._obstacle(algorithm, trainer.lightning_module, layout, position.step) if resume else None
        if resume and obstacle:
            saved, position.first = None, position.batches
            # The Tuner saves before the workers exist.
            if resume.global_step and not os.path.basename(resume.path).startswith((".lr_find", ".scale_batch_size")):
                rank_zero_warn(f"Every worker starts from the saved model, the consensus in {resume.path}: {obstacle}.")
        elif resume and saved and not saved["exact"]:
            rank_zero_warn(
                f"The checkpoint {resume.path} is inexact: it was saved in mid-step or without some state, so this run"
                " will differ from an unbroken one."
            )
        position.set_counters(fit_loop)
        if resume and trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
            fit_loop._combined_loader = None  # configure_optimizers may have loaded the first epoch's
        return position, saved
