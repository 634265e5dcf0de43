"""Telling whether tensors have changed, or are equal elsewhere.

A digest needs no copy. Where one is kept anyway, :func:`same` compares with it.
"""

import math
from collections.abc import Iterator, Mapping
from functools import cache
from operator import attrgetter
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_dopt._flat import chunk_width
from lightning_dopt._shards import local_of

Digest = tuple[torch.Size, torch.dtype, int]
Name = TypeVar("Name")

_ROW = 1024
_WORDS = {1: torch.int8, 2: torch.int16}


@cache
def _factors() -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).integers(-(2**63), 2**63, _ROW))


def _runs(tensor: Tensor, width: int) -> Iterator[Tensor]:
    """The bits in row-major order, as whole numbers. Only the last run may end within a row."""
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    tensor = tensor.view(-1) if tensor.is_contiguous() else tensor
    inner = math.prod(tensor.shape[1:])
    step = _ROW // math.gcd(inner, _ROW)
    for block in tensor.split(step * max(1, width // (step * inner))):
        flat = block.reshape(-1)
        flat = flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
        yield flat.view(_WORDS.get(flat.element_size(), torch.int32))


def _hash(tensor: Tensor, factors: Tensor, width: int) -> Tensor:
    """Each row times random factors, modulo 2⁶⁴, and then the same on the rows' results."""
    # Made beforehand: small results between the large products would keep the heap from reusing their memory.
    rows = factors.new_empty(math.ceil(tensor.nbytes / min(tensor.dtype.to_real().itemsize, 4) / _ROW))
    done = 0
    for run in _runs(tensor, width):
        whole, rest = divmod(len(run), _ROW)
        if whole:
            torch.sum(run[: whole * _ROW].view(-1, _ROW) * factors, 1, out=rows[done : done + whole])
        if rest:
            torch.sum(run[-rest:] * factors[:rest], 0, keepdim=True, out=rows[-1:])
        done += whole
    return rows if len(rows) == 1 else _hash(rows, factors, width)


def digests(tensors: Mapping[Name, Tensor]) -> dict[Name, Digest]:
    """For each tensor, a value that any change of its bits changes. It waits for each device once."""
    tensors = {name: local_of(tensor) for name, tensor in tensors.items()}
    hashes: dict[Name, int] = {}
    for device in {tensor.device for tensor in tensors.values() if tensor.numel()}:
        here = {name: tensor.detach() for name, tensor in tensors.items() if tensor.numel() and tensor.device == device}
        factors = _factors().to(device)
        width = chunk_width(device, sum(t.nbytes for t in here.values()) // 4, copies=4)
        hashes |= zip(here, torch.cat([_hash(t, factors, width) for t in here.values()]).tolist(), strict=True)
    return {name: (tensor.shape, tensor.dtype, hashes.get(name, 0)) for name, tensor in tensors.items()}


def same(a: Tensor, b: Tensor) -> bool:
    """NaN counts as equal to itself."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def is_within_rounding(value: Tensor, base: Tensor) -> bool:
    """Whether it could be ``base`` with something of a like size added, and taken away again."""
    largest = base.abs().max().clamp(min=1 if torch.finfo(base.dtype).eps < 1e-6 else 0)
    return bool((value - base).abs().max() <= 4 * torch.finfo(base.dtype).eps * largest)


def difference(value: Tensor, base: Tensor) -> Tensor:
    """It is zero wherever nothing has changed, also in the infinities of a mask and the NaN of a placeholder."""
    unchanged = (value == base) | (value.isnan() & base.isnan())
    return torch.where(unchanged, 0, value - base)


class Watch(Generic[Name]):
    """Tells which tensors are written to from now on, even with the values that they had.

    Only ``by_value`` does it see a write through ``.data``, and for that it waits for the device.
    """

    def __init__(self, tensors: Mapping[Name, Tensor], by_value: bool = True) -> None:
        self._tensors = dict(tensors)
        self._by_value = by_value
        self._marks = self._read()

    def _read(self) -> dict[Name, object]:
        dense = {name: tensor for name, tensor in self._tensors.items() if tensor.layout == torch.strided}
        values = digests(dense) if self._by_value else {}
        return {
            name: (tensor._version, name in dense and tensor.data_ptr(), values.get(name))
            for name, tensor in self._tensors.items()
        }

    def written(self) -> list[Name]:
        return [name for name, mark in self._read().items() if mark != self._marks[name]]


_VERSION = attrgetter("_version")


class InPlaceWrites:
    """As a ``Watch`` that is quick enough for every step. It leaves out a tensor that was only moved to other memory.

    Only ``by_sum`` does it see a write through ``.data``, and for that it waits for the device.
    """

    def __init__(self, tensors: Mapping[str, Tensor], by_sum: bool = False) -> None:
        self._tensors = tensors
        self._versions = list(map(_VERSION, tensors.values()))
        self._pointers = list(map(Tensor.data_ptr, tensors.values()))
        self._sums = self._sums_now() if by_sum else {}

    def _sums_now(self) -> dict[str, str]:
        """As text, in which a NaN equals itself."""
        return {name: str(tensor.data.sum().item()) for name, tensor in self._tensors.items()}

    def written(self) -> list[str]:
        names = [name for name, now in self._sums_now().items() if now != self._sums[name]] if self._sums else []
        if list(map(_VERSION, self._tensors.values())) != self._versions:
            marks = zip(self._tensors.items(), self._versions, self._pointers, strict=True)
            names += [
                name for (name, t), version, pointer in marks if t._version != version and t.data_ptr() == pointer
            ]
        return names
