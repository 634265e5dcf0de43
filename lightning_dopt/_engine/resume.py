"""Deciding how a run goes on from a checkpoint."""

import os
import pickle
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dopt import _plain
from lightning_dopt._engine import format as _format
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.layout import Layout
from lightning_dopt._engine.position import Position
from lightning_dopt._engine.rule import Rule, layout_at


@dataclass
class Resume:
    path: str
    global_step: int
    saved: dict[str, Any] | None
    doubles: dict[str, Tensor]

    @classmethod
    def read(cls, checkpoint: dict[str, Any], path: Any, module: nn.Module, trusted: bool) -> "Resume":
        saved = _format.ours(checkpoint, path)
        try:
            _plain.check_classes(None if trusted else saved)
        except pickle.UnpicklingError as error:
            raise pickle.UnpicklingError(f"{path}: {error} Or pass `weights_only=False` to `fit`.") from None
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

    def of(self, rule: Rule) -> dict[str, Any]:
        """What was saved, if this rule saved it."""
        return self.saved if self.saved and self.saved["algorithm"] == type(rule).__name__ else {}

    def _obstacle(self, rule: Rule, module: nn.Module, layout: Layout, step: int) -> str | None:
        saved = self.saved
        if saved is None:
            return "it holds no workers"
        if not self.of(rule):
            return f"it was saved by {saved['algorithm']}, not {type(rule).__name__}"
        if saved["workers"] != layout.workers:
            return f"it has {saved['workers']} workers, not {layout.workers}"
        if saved["group_size"] != layout.group_size or saved["sharing"] < layout_at(rule, layout, step).group_size:
            return "its workers were grouped differently"
        if saved["worker_states"] is None:
            return "it is inexact, since it was saved by one process after a failure"
        if saved["shapes"].keys() != dict(module.named_parameters()).keys():
            return "its parameters have other names"
        return None

    def workers_for(
        self, rule: Rule, module: nn.Module, layout: Layout, position: Position, transport: Transport
    ) -> dict[str, Any] | None:
        """The saved state, if the workers can take it. If not, ``position`` becomes that of a fit which begins here."""
        if obstacle := self._obstacle(rule, module, layout, position.step):
            position.first = position.batches
            # The Tuner saves before the workers exist.
            if self.global_step and not os.path.basename(self.path).startswith((".lr_find", ".scale_batch_size")):
                transport.warn(f"Every worker starts from the saved model, the consensus in {self.path}: {obstacle}.")
            return None
        if self.saved and not self.saved["exact"]:
            transport.warn(
                f"The checkpoint {self.path} is inexact: it was saved in mid-step or without some state, so this run"
                " will differ from an unbroken one."
            )
        return self.saved
