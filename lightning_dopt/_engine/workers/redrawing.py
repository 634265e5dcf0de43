"""Starting each worker from weights of its own."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lightning_dopt import _seeds
from lightning_dopt._engine.module.snapshot import Snapshot
from lightning_dopt._engine.workers.rows import Rows
from lightning_dopt._seeds import Seeds, Stream


def _resets(module: nn.Module) -> dict[nn.Module, Callable[[], None]]:
    """Inner layers come first, as when they were made. Attention and transformers hide theirs behind an underscore."""
    layers: list[nn.Module] = []
    module.apply(layers.append)
    trained = [layer for layer in layers if any(weight.requires_grad for weight in layer.parameters())]
    found = {layer: getattr(layer, "reset_parameters", getattr(layer, "_reset_parameters", None)) for layer in trained}
    return {layer: reset for layer, reset in found.items() if callable(reset)}


def _drawn(module: nn.Module, resets: dict[nn.Module, Callable[[], None]]) -> dict[str, Tensor]:
    """The trainable weights after the resets, with NaN where none has reached. The module stays as it was."""
    snapshot = Snapshot(module)
    before = {weight: weight.data for layer in resets for weight in layer.parameters()}
    try:
        for weight, data in before.items():
            weight.data = torch.full_like(data, torch.nan) if weight.requires_grad else data.clone()
        for reset in resets.values():
            reset()
        reached = {weight for layer in resets for weight in layer.parameters() if weight.requires_grad}
        return {name: weight.data for name, weight in module.named_parameters() if weight in reached}
    finally:
        snapshot.restore()
        for weight, data in before.items():
            weight.data = data


@torch.no_grad()
def redraw(module: nn.Module, rows: Rows, seeds: Seeds) -> list[str]:
    """Every worker's state that is like the weights starts from its new ones. Returns the weights that stay alike."""
    resets = _resets(module)
    missed = set[str]()
    for replica in rows.replicas:
        with _seeds.preserved(rows.device):
            seeds.seed_globals(Stream.START, replica.index)
            drawn = _drawn(module, resets)
        for name, weight in replica.weights.named.items():
            new = drawn.get(name, torch.full_like(weight, torch.nan))
            if new.isnan().any():
                missed.add(name)
            torch.where(new.isnan(), weight, new.to(weight), out=weight)
        for vector in rows.like_weights_of(replica):
            vector.copy_(replica.weights)
    return sorted(missed)
