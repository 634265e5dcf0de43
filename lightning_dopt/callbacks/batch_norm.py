"""BatchNorm statistics that fit the consensus."""

from typing import Any

import lightning.pytorch as pl
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from lightning_dopt import arguments
from lightning_dopt.base import Fit, World

_LAYERS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class _WithoutDropout(TorchFunctionMode):
    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "dropout" in getattr(func, "__name__", "") and getattr(func, "__module__", "") == "torch.nn.functional":
            kwargs = (kwargs or {}) | {"training": False}
        return func(*args, **kwargs or {})


class BatchNormRecalibration(pl.Callback):
    """Recomputes BatchNorm's statistics for the consensus before it is validated, saved or handed back.

    The mean of several models has activations that none of them has. Workers keep their own statistics, and layers
    that are in eval mode keep theirs.

    Args:
        batches: The training batches to use, shared out over the processes. Dropout is off for them.
    """

    def __init__(self, batches: int = 50) -> None:
        self.batches = arguments.count("batches", batches)

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        Fit(trainer).require_workers(self)

    @torch.no_grad()
    def on_consensus(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        """Called when the module has been given the consensus, before anything else sees it."""
        world = Fit(trainer).world
        device = trainer.strategy.root_device
        layers: list[Any] = [
            m for m in module.modules() if isinstance(m, _LAYERS) and m.training and m.track_running_stats
        ]
        if not layers:
            return
        # For each layer: the sums of its batches' means and variances, and the number of batches.
        widths = [layer.num_features for layer in layers]
        table = torch.zeros(3, sum(widths), dtype=torch.float64, device=device)
        sums = dict(zip(layers, table.split(widths, dim=1), strict=True))

        def add(layer: Any, *_: Any) -> None:
            sums[layer].add_(torch.stack([layer.running_mean, layer.running_var, torch.ones_like(layer.running_var)]))

        handles = [layer.register_forward_hook(add) for layer in layers]
        try:
            self._run_batches(world, module, layers)
        except RuntimeError as error:
            if "require grad" not in str(error):
                raise
            table.zero_()
            with torch.enable_grad():  # the step differentiates by itself, as for a gradient penalty
                self._run_batches(world, module, layers)
        finally:
            for handle in handles:
                handle.remove()
        world.sum("statistics", table)
        for layer, (mean, variance, count) in sums.items():
            layer.running_mean.copy_(torch.where(count > 0, mean / count, layer.running_mean))
            layer.running_var.copy_(torch.where(count > 0, variance / count, layer.running_var))

    def _run_batches(self, world: World, module: nn.Module, layers: list[Any]) -> None:
        # Containers stay in training mode, since what they return may depend on it.
        leaves = [m for m in module.modules() if isinstance(m, nn.MultiheadAttention) or not list(m.children())]
        modes = [leaf.training for leaf in leaves]
        momenta = [layer.momentum for layer in layers]
        try:
            for leaf in leaves:
                leaf.training = False
            for layer in layers:
                layer.training = True
                layer.momentum = 1.0
            for number, batch in world.training_batches(self.batches):
                with _WithoutDropout():
                    world.loss(batch, key=number)
        finally:
            for leaf, mode in zip(leaves, modes, strict=True):
                leaf.training = mode
            for layer, momentum in zip(layers, momenta, strict=True):
                layer.momentum = momentum
