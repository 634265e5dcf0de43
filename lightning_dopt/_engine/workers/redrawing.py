"""Starting each worker from weights of its own."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lightning_dopt import _seeds
from lightning_dopt._engine.workers.population import Population
from lightning_dopt._engine.workers.sandbox import Snapshot
from lightning_dopt._seeds import Seeds, Stream


def _resets(module: nn.Module) -> dict[nn.Module, Callable[[], None]]:
    """Inner layers come first, as when they were made. Attention and transformers hide theirs behind an underscore."""
    layers: list[nn.Module] = []
    module.apply(layers.append)
    trained = [layer for layer in layers if any(weight.requires_grad for weight in layer.parameters())]
    found = {layer: getattr(layer, "reset_parameters", getattr(layer, "_reset_parameters", None)) for layer in trained}
    return {layer: reset for layer, reset in found.items() if callable(reset)}


def _drawn(population: Population, resets: dict[nn.Module, Callable[[], None]]) -> dict[str, Tensor]:
    """The trainable weights after the resets, with NaN where none has reached. The module stays as it was."""
    module = population.module
    snapshot = Snapshot(module, (), None)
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
def redraw(population: Population, seeds: Seeds) -> list[str]:
    """Every worker's state that is like the weights starts from its new ones. Returns the weights that stay alike."""
    resets, missed = _resets(population.module), set[str]()
    following = [
        store.rows for store in population.declared.stores.values() if store.kind == "weights" and not store.shared
    ]
    for replica in population.replicas:
        with _seeds.preserved(population.device):
            seeds.seed_globals(Stream.START, replica.index)
            drawn = _drawn(population, resets)
        for name, weight in replica.weights.named.items():
            new = drawn.get(name, torch.full_like(weight, torch.nan))
            missed |= {name} if new.isnan().any() else set()
            torch.where(new.isnan(), weight, new.to(weight), out=weight)
        for rows in following:
            rows[replica.row].copy_(replica.weights)
    return sorted(missed)
