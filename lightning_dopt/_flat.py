"""The layout of flat storage, in which many named tensors are views of one tensor per dtype."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Vectorised kernels round differently at different alignments, and results must not depend on the layout.
ALIGNMENT = 64


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype to add up in."""
    return torch.promote_types(dtype, torch.float32)


class Entry(NamedTuple):
    """Where one tensor lies: in the flat tensor of dtype ``part``, complex numbers as pairs."""

    name: str
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    part: torch.dtype
    start: int
    stop: int

    def shaped(self, flat: Tensor) -> Tensor:
        return (flat.view(self.dtype) if self.dtype.is_complex else flat).as_strided(self.shape, self.stride)


class Schema:
    """The places of named tensors in flat storage. Strides (channels_last) are kept."""

    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        self.device = device
        self.entries: list[Entry] = []
        self.sizes: dict[torch.dtype, int] = {}
        for name, tensor in tensors.items():
            part = tensor.dtype.to_real() if tensor.is_complex() else tensor.dtype
            start, nbytes = self.sizes.get(part, 0), tensor.numel() * tensor.element_size()
            stride = torch.empty_like(tensor, device="meta").stride()
            stop = start + nbytes // part.itemsize
            self.entries.append(Entry(name, tensor.shape, stride, tensor.dtype, part, start, stop))
            self.sizes[part] = start + aligned(nbytes) // part.itemsize
        self.names = [entry.name for entry in self.entries]
        self.float_sizes = {part: size for part, size in self.sizes.items() if part.is_floating_point}
        self.nbytes = sum(size * part.itemsize for part, size in self.sizes.items())

    def zeros(self, *rows: int) -> dict[torch.dtype, Tensor]:
        return {part: torch.zeros(*rows, size, dtype=part, device=self.device) for part, size in self.sizes.items()}

    def only(self, names: Collection[str]) -> "Schema":
        """The schema of those entries that are in ``names``."""
        chosen = [entry for entry in self.entries if entry.name in names]
        if len(chosen) == len(self.entries):
            return self
        shapes = {e.name: torch.empty_strided(e.shape, e.stride, dtype=e.dtype, device="meta") for e in chosen}
        return Schema(shapes, self.device)


def with_own_storage(view: Tensor) -> Tensor:
    """The memory of a dense ``view``, behind a storage of just its size."""
    start = int(view.storage_offset()) * view.element_size()
    storage = view.untyped_storage()[start : start + view.nbytes]
    return view.new_empty(0).set_(storage, 0, view.shape, view.stride()) if view.numel() else torch.empty_like(view)


def standalone(value: Any, copies: dict[tuple[int, torch.Size], Tensor] | None = None) -> Any:
    """``value`` with its views of flat storage copied out, since ``torch.save`` writes a view's whole storage."""
    copies = {} if copies is None else copies
    if type(value) is Tensor and not value.is_sparse and value.untyped_storage().nbytes() > value.nbytes:
        key = value.data_ptr(), value.shape
        if key not in copies:
            copies[key] = value.clone()
        return copies[key]
    if type(value) is dict:
        return {key: standalone(item, copies) for key, item in value.items()}
    return tuple(standalone(item, copies) for item in value) if type(value) is tuple else value


def chunks(size: int, width: int) -> Iterator[slice]:
    return (slice(start, min(start + width, size)) for start in range(0, size, width))


def chunk_width(device: torch.device) -> int:
    """Elements to work on at a time: what stays in a CPU's cache, or keeps a GPU busy."""
    return 2**17 if device.type == "cpu" else 2**24
