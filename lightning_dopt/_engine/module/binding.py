"""Pointing a module's tensors at flat storage. It takes microseconds, where copying would take milliseconds."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dopt._engine.module.ties import Tie
from lightning_dopt._flat import Schema
from lightning_dopt.vector import Vector

Slot = tuple[dict[str, Any], str]


class Binding:
    """Some of a module's tensors, and their places in a vector. ``ties`` are further tensors in the same memory."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        device: torch.device,
        slots: Mapping[str, Slot] | None = None,
        ties: Mapping[str, Tie] | None = None,
    ) -> None:
        self.named = dict(tensors)
        self.ties = dict(ties or {})
        self.tensors = list(tensors.values())
        self.schema = Schema(tensors, device)
        self.replaced: dict[int, Tensor] = {}
        """By the id of each tensor that the module has put another in place of, the value that it had."""
        self._shapes = [tensor.shape for tensor in self.tensors]
        self._slots = {name: (*slots[name], tensor) for name, tensor in tensors.items()} if slots else {}

    def point(self, vector: Vector, copies: bool = False) -> None:
        """With ``copies`` the module may resize them, and :meth:`reclaim` brings the values home."""
        for tensor, view in zip(self.tensors, vector.separate, strict=True):
            tensor.data = view.clone() if copies else view
        self.tie()

    def release(self) -> None:
        """Give the tensors memory of their own."""
        for tensor in self.tensors:
            tensor.data = tensor.data.clone()
        self.tie()

    def tie(self) -> None:
        for tie in self.ties.values():
            tie.tensor.data = tie.view_of(self.named[tie.to].data)

    def tied_entries(self, vector: Vector) -> dict[str, Tensor]:
        return {name: tie.view_of(vector.named[tie.to]) for name, tie in self.ties.items()}

    def reclaim(self, vector: Vector) -> None:
        """Bring home what the module rebound: ``p.data = p.data.clamp(...)``, ``self.buffer = ...``.

        A buffer that is replaced by one of another shape, or grows from a placeholder, is left in the module. There
        it becomes an attribute of its worker.
        """
        rebound = []
        for holder, key, tensor in self._slots.values():
            value = holder[key] if key in holder else None  # noqa: SIM401 - TorchScript's holder has no `get`
            if value is not tensor and value is not None and (value.shape, value.dtype) == (tensor.shape, tensor.dtype):
                rebound.append((tensor, value))
                holder[key] = tensor
                self.replaced[id(tensor)] = tensor.detach().clone()
        old = {id(tensor): self.replaced[id(tensor)] for tensor, _ in rebound}
        for tensor, value in rebound:
            tensor.data.copy_(old.get(id(value), value).detach())
        resized = bool(self._slots) and list(map(Tensor.size, self.tensors)) != self._shapes
        if not resized and list(map(Tensor.data_ptr, self.tensors)) == vector.pointers:
            return
        for (name, tensor), view in zip(self.named.items(), vector.separate, strict=True):
            if tensor.data_ptr() == view.data_ptr() and tensor.shape == view.shape:
                continue
            if (tensor.shape, tensor.dtype, tensor.device) == (view.shape, view.dtype, view.device):
                view.copy_(tensor.data)
            elif name in self._slots and view.numel() <= 1 and tensor.device == view.device:
                holder, key, _ = self._slots[name]
                holder[key] = tensor.data
            else:
                raise RuntimeError(
                    f"The shape, dtype or device of {name} changed in mid-step. Make that change in an epoch hook,"
                    " or run one batch through the module before `fit`."
                )
            tensor.data = view
        self.tie()

    def sources_of(self, new: "Binding") -> dict[str, str]:
        """For each entry of ``new`` that goes on from one of this binding, that one's name. Pruning renames."""
        by_identity = {id(tensor): name for name, tensor in self.named.items()}
        before = {entry.name: (entry.shape, entry.dtype) for entry in self.schema.entries}
        sources = {name: by_identity.get(id(tensor), name) for name, tensor in new.named.items()}
        return {
            e.name: sources[e.name] for e in new.schema.entries if before.get(sources[e.name]) == (e.shape, e.dtype)
        }


def scan_buffers(module: nn.Module, instead: Callable[[str, str, Any], Any], device: torch.device) -> Binding:
    """The module's dense buffers. ``instead`` may replace one, given its module's name and its own."""
    tensors: dict[str, Tensor] = {}
    slots: dict[str, Slot] = {}
    seen = set()
    for prefix, owner in module.named_modules():
        for key, value in owner._buffers.items():
            value = instead(prefix, key, value)
            if type(value) is Tensor and value.layout == torch.strided and id(value) not in seen:
                seen.add(id(value))
                name = f"{prefix}.{key}" if prefix else key
                tensors[name] = value
                slots[name] = (owner._buffers, key)
    return Binding(tensors, device, slots)
