"""BatchNorm statistics that fit the consensus."""

from typing import Any

import lightning.pytorch as pl
import torch
from torch import nn
from typing_extensions import override

from lightning_dopt import _arguments, _seeds
from lightning_dopt._lightning import published
from lightning_dopt._lightning.replay import Replayer, rehearsal
from lightning_dopt.callbacks.exchange import require_workers

_LAYERS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class BatchNormRecalibration(pl.Callback):
    """Recomputes BatchNorm's statistics for the consensus before it is validated, saved or handed back.

    The mean of several models has activations that none of them has. Workers keep their own statistics, and layers
    that are in eval mode keep theirs.

    Args:
        batches: The training batches to use, shared out over the processes. Dropout is off for them.
    """

    def __init__(self, batches: int = 50) -> None:
        self.batches = _arguments.count("batches", batches)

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

        handles, replay = [layer.register_forward_hook(add) for layer in layers], Replayer(trainer)
        try:
            with _seeds.preserved(device), rehearsal(trainer) as snapshot:
                for batch, seed in published.training_batches(trainer, self.batches):
                    for each in module.modules():
                        each.training = each in sums or (each is module and module.training)
                    for layer in layers:
                        layer.momentum = 1.0
                    _seeds.seed_globals(seed, device)
                    replay(batch)
                    snapshot.restore()
        finally:
            for handle in handles:
                handle.remove()
        published.total(trainer, table)
        for layer, (mean, variance, count) in sums.items():
            layer.running_mean.copy_(torch.where(count > 0, mean / count, layer.running_mean))
            layer.running_var.copy_(torch.where(count > 0, variance / count, layer.running_var))
