"""An RNN's dropout between its layers, drawn from torch's generator.

cuDNN would draw it from a state of its own, which all workers of a process share and no checkpoint holds.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dopt._patching import Patch

_KERNELS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def _layer_by_layer(kernel: Callable[..., Any], values: Tensor, *arguments: Any) -> Any:
    """A packed sequence has its batch sizes before the hidden state, and any other has ``batch_first`` at the end."""
    is_packed = not isinstance(arguments[2], bool)
    before = arguments[:is_packed]
    hidden, weights, bias, layers, dropout, training, bidirectional, *after = arguments[is_packed:]
    if layers == 1 or not (dropout and training):
        return kernel(values, *arguments)
    each = len(weights) // layers
    states = []
    for layer in range(layers):
        own = hidden.chunk(layers)[layer] if isinstance(hidden, Tensor) else [h.chunk(layers)[layer] for h in hidden]
        values = nn.functional.dropout(values, dropout) if layer else values
        own_weights = weights[layer * each : (layer + 1) * each]
        values, *state = kernel(values, *before, own, own_weights, bias, 1, 0.0, training, bidirectional, *after)
        states.append(state)
    return values, *map(torch.cat, zip(*states, strict=True))


def patches(module: nn.Module, device: torch.device) -> list[Patch]:
    has_dropout = any(isinstance(m, nn.RNNBase) and m.dropout and m.num_layers > 1 for m in module.modules())
    if device.type == "cpu" or not has_dropout:
        return []
    return [(torch._VF, name, partial(_layer_by_layer, getattr(torch._VF, name))) for name in _KERNELS]
