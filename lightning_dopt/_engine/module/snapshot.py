"""Undoing a forward pass."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric

from lightning_dopt._engine.module.overlay import rebound
from lightning_dopt._patching import nothing
from lightning_dopt._plain import leaves


class Snapshot:
    """A module's buffers, attributes and metrics as they are now, and the entries of some further ``spaces``.

    ``own`` are values of attributes whose tensors a pass may change in place. ``undo_more`` ends each restore.
    """

    def __init__(
        self,
        module: nn.Module,
        spaces: Iterable[dict[str, Any]] = (),
        own: Sequence[Any] = (),
        undo_more: Callable[[], None] = nothing,
    ) -> None:
        self._undo_more = undo_more
        modules = list(module.modules())
        self._spaces: list[Any] = [
            *spaces,
            *(space for each in modules for space in (vars(each), each._buffers, each._parameters)),
        ]
        self._spaces = [space for space in self._spaces if isinstance(space, dict)]  # TorchScript has wrappers
        self._entries = [dict(space) for space in self._spaces]
        states = [getattr(each, name) for each in modules if isinstance(each, Metric) for name in each.metric_state]
        tensors = [
            tensor
            for tensor in (*module.buffers(), *states, *(leaf for _, leaf in leaves(own)))
            if isinstance(tensor, Tensor)
        ]
        # An expanded tensor can't be written to, by the pass or by us.
        self._data = [(tensor, tensor.data) for tensor in tensors if not tensor.is_sparse and all(tensor.stride())]
        self._tensors = [data for _, data in self._data]
        self._values = [tensor.clone() for tensor in self._tensors]
        self._lists = [(state, list(state)) for state in states if isinstance(state, list)]

    def restore(self) -> None:
        if rebound(self._spaces, self._entries):
            for space, entries in zip(self._spaces, self._entries, strict=True):
                space.update(entries)
                for key in space.keys() - entries.keys():
                    del space[key]
        for tensor, data in self._data:  # the pass may have resized one
            tensor.data = data
        for tensor, value in zip(self._tensors, self._values, strict=True):
            tensor.copy_(value)
        for state, items in self._lists:
            state[:] = items
        self._undo_more()
