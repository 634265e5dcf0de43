"""Undoing a forward pass."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_dopt._engine.host import Host
from lightning_dopt._engine.workers.optimizers import settings_of
from lightning_dopt._engine.workers.overlay import rebound


class Snapshot:
    """A module's buffers, attributes and metrics as they are now. Other objects changed in place are not covered."""

    def __init__(self, module: nn.Module, spaces: Iterable[dict[str, Any]] = ()) -> None:
        modules = list(module.modules())
        self._spaces = [*spaces, *(space for each in modules for space in (vars(each), each._buffers))]
        self._spaces = [space for space in self._spaces if isinstance(space, dict)]  # TorchScript has wrappers
        self._entries = [dict(space) for space in self._spaces]
        states = [getattr(each, name) for each in modules if isinstance(each, Metric) for name in each.metric_state]
        tensors = [tensor for tensor in (*module.buffers(), *states) if isinstance(tensor, Tensor)]
        # An expanded tensor can't be written to, by the pass or by us.
        self._tensors = [tensor.data for tensor in tensors if not tensor.is_sparse and all(tensor.stride())]
        self._values = [tensor.clone() for tensor in self._tensors]
        self._lists = [(state, list(state)) for state in states if isinstance(state, list)]

    def restore(self) -> None:
        if rebound(self._spaces, self._entries):
            for space, entries in zip(self._spaces, self._entries, strict=True):
                space.update(entries)
                for key in space.keys() - entries.keys():
                    del space[key]
        if self._tensors:
            torch._foreach_copy_(self._tensors, self._values)
        for state, items in self._lists:
            state[:] = items


@contextmanager
def rehearsal(host: Host) -> Iterator[Snapshot]:
    """Nothing is logged in here, and the module's buffers, attributes and metrics are put back afterwards."""
    settings = {} if host.automatic else settings_of(*host.optimizers_and_schedulers())
    with host.muted():
        snapshot = Snapshot(host.module, settings.values())
        try:
            yield snapshot
        finally:
            snapshot.restore()
