"""Giving values to a module that was built on the meta device. They are the same however it is sharded."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from lightning_dopt._engine.sharded.units import top_of
from lightning_dopt._shards import assign, is_sharded, local_of


def has_meta(module: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers()))


def _own(layer: nn.Module) -> dict[str, Tensor]:
    return dict(layer.named_parameters(recurse=False)) | dict(layer.named_buffers(recurse=False))


def _initialisers(module: nn.Module) -> dict[nn.Module, Callable[[], None] | None]:
    """A Hugging Face model says how all its layers start."""
    found = {}
    for layer in module.modules():
        found[layer] = getattr(layer, "reset_parameters", None) or getattr(layer, "_reset_parameters", None)
    for model in module.modules():
        if hasattr(model, "config") and callable(initialise := getattr(model, "_init_weights", None)):
            found |= {layer: partial(initialise, layer) for layer in model.modules()}
    return found


def _initialise_whole(layer: nn.Module, initialise: Callable[[], None], device: torch.device) -> None:
    """On shards it would see the wrong sizes, and on a CPU it would draw the same numbers for each."""
    shards = {key: weight for key, weight in layer._parameters.items() if is_sharded(weight)}
    for key, shard in shards.items():
        whole = torch.zeros(shard.shape, dtype=shard.dtype, device=device)
        layer._parameters[key] = nn.Parameter(whole, shard.requires_grad)
    initialise()
    for key, shard in shards.items():
        assign(shard, layer._parameters[key])
        layer._parameters[key] = shard  # type: ignore[assignment]


@torch.no_grad()
def materialize(module: nn.Module, device: torch.device) -> dict[str, nn.Module]:
    """Returns the layers that nothing has set, and that are zero now."""
    empty = {name: layer for name, layer in module.named_modules() if any(t.is_meta for t in _own(layer).values())}
    slots = [(layer, key, weight) for layer in empty.values() for key, weight in layer._parameters.items()]
    top_of(module)._apply(lambda tensor: torch.empty_like(tensor, device=device).zero_() if tensor.is_meta else tensor)
    tied: dict[int, nn.Parameter | None] = {}
    for layer, key, before in slots:
        if before is not None:
            layer._parameters[key] = tied.setdefault(id(before), layer._parameters[key])
    initialisers = _initialisers(module)
    for layer in empty.values():
        if (initialise := initialisers[layer]) is not None:
            _initialise_whole(layer, initialise, device)
    return {name: layer for name, layer in empty.items() if initialisers[layer] is None}


def is_set(layer: nn.Module) -> bool:
    """As far as this process's shards show."""
    return any(bool(local_of(tensor).any()) for tensor in _own(layer).values())
