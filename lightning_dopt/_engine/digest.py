"""Telling whether tensors have changed, or are equal elsewhere, without a copy of them."""

import math
from collections.abc import Iterator, Mapping
from functools import cache
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_dopt._flat import chunk_width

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
    sums = []
    for run in _runs(tensor, width):
        whole = len(run) // _ROW * _ROW
        if whole:
            sums.append((run[:whole].view(-1, _ROW) * factors).sum(1))
        if whole < len(run):
            sums.append((run[whole:] * factors[: len(run) - whole]).sum(0, keepdim=True))
    rows = sums[0] if len(sums) == 1 else torch.cat(sums)
    return rows if len(rows) == 1 else _hash(rows, factors, width)


def digests(tensors: Mapping[Name, Tensor]) -> dict[Name, Digest]:
    """For each tensor, a value that any change of its bits changes. It waits for each device once."""
    hashes: dict[Name, int] = {}
    for device in {tensor.device for tensor in tensors.values() if tensor.numel()}:
        here = {name: tensor.detach() for name, tensor in tensors.items() if tensor.numel() and tensor.device == device}
        factors, width = _factors().to(device), chunk_width(device, sum(t.nbytes for t in here.values()) // 4, copies=4)
        hashes |= zip(here, torch.cat([_hash(t, factors, width) for t in here.values()]).tolist(), strict=True)
    return {name: (tensor.shape, tensor.dtype, hashes.get(name, 0)) for name, tensor in tensors.items()}
