"""BatchNorm statistics that fit the consensus."""

from typing import Any

import lightning.pytorch as pl
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from lightning_dopt import _seeds, arguments
from lightning_dopt._lightning import published
from lightning_dopt._lightning.replay import Replayer, rehearsal
from lightning_dopt.callbacks.exchange import require_workers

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
        require_workers(self, trainer, stage)

    @torch.no_grad()
    def _on_consensus(self, trainer: pl.Trainer) -> None:
        module, device = trainer.lightning_module, trainer.strategy.root_device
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
            self._replay(trainer, layers)
        except RuntimeError as error:
            if "require grad" not in str(error):
                raise
            table.zero_()
            with torch.enable_grad():  # the step differentiates by itself, as for a gradient penalty
                self._replay(trainer, layers)
        finally:
            for handle in handles:
                handle.remove()
        published.total(trainer, table)
        for layer, (mean, variance, count) in sums.items():
            layer.running_mean.copy_(torch.where(count > 0, mean / count, layer.running_mean))
            layer.running_var.copy_(torch.where(count > 0, variance / count, layer.running_var))

    def _replay(self, trainer: pl.Trainer, layers: list[Any]) -> None:
        device, replay = trainer.strategy.root_device, Replayer(trainer)
        # Containers stay in training mode, since what they return may depend on it.
        modules = trainer.lightning_module.modules()
        leaves = [m for m in modules if isinstance(m, nn.MultiheadAttention) or next(m.children(), None) is None]
        with _seeds.preserved(device), rehearsal(trainer) as snapshot:
            for batch, seed in published.training_batches(trainer, self.batches):
                for leaf in leaves:
                    leaf.training = False
                for layer in layers:
                    layer.training, layer.momentum = True, 1.0
                _seeds.seed_globals(seed, device)
                with _WithoutDropout():
                    replay(batch)
                snapshot.restore()
