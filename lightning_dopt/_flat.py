"""Flat storage: many named tensors as views of one tensor per dtype."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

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

    def nbytes(self, wire: torch.dtype | None = None) -> int:
        """The bytes of the floating-point entries, which are those that travel."""
        return sum(size * (wire or part).itemsize for part, size in self.float_sizes.items())


class Vector:
    """One value for each entry of a model, with the in-place arithmetic of a tensor.

    ``parts`` are the flat tensors by dtype, and ``named`` holds the entries as views of them.
    """

    parts: dict[torch.dtype, Tensor]
    views: list[Tensor]

    def __init__(self, schema: Schema) -> None:
        self._allocate(schema)

    def _allocate(self, schema: Schema) -> None:
        self.parts = {part: torch.zeros(size, dtype=part, device=schema.device) for part, size in schema.sizes.items()}
        self._index(
            schema, [entry.shaped(self.parts[entry.part][entry.start : entry.stop]) for entry in schema.entries]
        )

    def _index(self, schema: Schema, views: list[Tensor]) -> None:
        self.schema, self.views = schema, views
        self.named = dict(zip(schema.names, views, strict=True))
        self.pointers = [view.data_ptr() for view in views]

    def _pairs(self, other: "Vector") -> Iterator[tuple[Tensor, Tensor]]:
        if self.parts and other.parts:
            return zip(self.parts.values(), other.parts.values(), strict=True)
        return zip(self.views, other.views, strict=True)

    @property
    def tensors(self) -> list[Tensor]:
        """As few tensors as cover all entries."""
        return list(self.parts.values()) or self.views

    def clone(self) -> "Vector":
        return Vector(self.schema).copy_(self)

    def copy_(self, other: "Vector") -> "Vector":
        for mine, theirs in self._pairs(other):
            mine.copy_(theirs)
        return self

    def add_(self, other: "Vector", alpha: float = 1.0) -> "Vector":
        for mine, theirs in self._pairs(other):
            mine.add_(theirs, alpha=alpha)
        return self

    def sub_(self, other: "Vector", alpha: float = 1.0) -> "Vector":
        return self.add_(other, -alpha)

    def lerp_(self, other: "Vector", weight: float) -> "Vector":
        for mine, theirs in self._pairs(other):
            mine.lerp_(theirs, weight)
        return self

    def mul_(self, factor: float) -> "Vector":
        for tensor in self.tensors:
            tensor.mul_(factor)
        return self

    def round_(self, dtype: torch.dtype | None) -> "Vector":
        """Keep only what a wire format holds."""
        for tensor in self.tensors if dtype is not None else ():
            tensor.copy_(tensor.to(dtype))
        return self

    def zero_(self) -> "Vector":
        for tensor in self.tensors:
            tensor.zero_()
        return self

    def load(self, values: Mapping[str, Tensor]) -> "Vector":
        """Copy in those of ``values`` that are entries of this vector, by name and shape."""
        for name, value in values.items():
            if name in self.named and value.shape == self.named[name].shape:
                self.named[name].copy_(value.detach())
        return self

    def migrate(self, schema: Schema, values: Mapping[str, Tensor]) -> None:
        """Move to ``schema``, with ``values`` by its names and zeros elsewhere."""
        self._allocate(schema)
        self.load(values)


class LooseVector(Vector):
    """A vector over tensors that stay where they are, for models that have no room for a second copy."""

    def __init__(self, schema: Schema, values: Mapping[str, Tensor]) -> None:
        self.parts = {}
        self.migrate(schema, values)

    def migrate(self, schema: Schema, values: Mapping[str, Tensor]) -> None:
        self._index(schema, [values[name].data for name in schema.names])


def chunks(size: int, width: int) -> Iterator[slice]:
    return (slice(start, min(start + width, size)) for start in range(0, size, width))


def chunk_width(device: torch.device) -> int:
    """Elements to work on at a time: what stays in a CPU's cache, or keeps a GPU busy."""
    return 2**17 if device.type == "cpu" else 2**24
