"""The wire format of ``TopK(bits=2)``: two mean magnitudes for each block, and 14 bits for each number that is kept.

A block's numbers come in descending order of magnitude, which tells the mean that each has. So their two bits of value
hold the sign, which may be zero. ``counts`` has the numbers kept of each tensor, of which a whole block has ``each``.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from lightning_dopt._flat import regapped, widened


def formats(rows: int, count: int) -> list[tuple[torch.Size, torch.dtype]]:
    quarter = -(-count // 4)
    return [(torch.Size([rows, 2]), torch.bfloat16), (torch.Size([7, quarter]), torch.uint8)]


def _halves(counts: Sequence[int], each: int, device: torch.device) -> Tensor:
    """For each block and each of its two means, which of its places have that mean."""
    kept = regapped(torch.ones(sum(counts), dtype=torch.bool, device=device), counts, 1, each).view(-1, each)
    larger = 2 * torch.arange(each, device=device) < kept.sum(-1, keepdim=True)
    return torch.stack([larger, kept & ~larger], dim=1)


def _shifts(step: int, count: int, device: torch.device) -> Tensor:
    return torch.arange(0, step * count, step, device=device)[:, None]


def encode(values: Tensor, places: Tensor, counts: Sequence[int]) -> list[Tensor]:
    """Four numbers make 56 bits, which are cut into seven bytes."""
    each = values.shape[-1]
    halves = _halves(counts, each, values.device)
    sums = torch.where(halves, values.abs().to(widened(values.dtype)).unsqueeze(-2), 0).sum(-1)
    means = (sums / halves.sum(-1).clamp(min=1)).bfloat16()
    codes = regapped((places * 4 + (values > 0) + 2 * (values < 0)).flatten(-2), counts, each, 1)
    fours = functional.pad(codes, (0, -sum(counts) % 4)).unflatten(-1, (4, -1))
    words = (fours << _shifts(14, 4, values.device)).sum(-2, keepdim=True)
    return [means, ((words >> _shifts(8, 7, values.device)) & 255).to(torch.uint8)]


def decode(parts: Sequence[Tensor], counts: Sequence[int], each: int) -> tuple[Tensor, Tensor]:
    """The values and their places."""
    means, sevens = parts
    device = means.device
    words = (sevens.long() << _shifts(8, 7, device)).sum(-2, keepdim=True)
    codes = ((words >> _shifts(14, 4, device)) & (2**14 - 1)).flatten(-2)[..., : sum(counts)]
    codes = regapped(codes, counts, 1, each).unflatten(-1, (-1, each))
    sizes = torch.where(_halves(counts, each, device), means.unsqueeze(-1), 0).sum(-2)
    return sizes * ((codes & 1) - (codes >> 1 & 1)), codes >> 2
