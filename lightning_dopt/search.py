"""The arithmetic of random search."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_dopt.vector import Vector


def coefficients_of(losses: Tensor, top: int | None, scale: Tensor | float | None) -> Tensor:
    """Each direction's weight in the estimate, from a row with its two losses. Zero where one of them is not finite.

    Only the ``top`` directions with the lowest losses count. A ``scale`` of None is the deviation of their losses.
    """
    kept = losses.isfinite().all(1)
    if top is not None:
        kept &= torch.where(kept, losses.amin(1), torch.inf).argsort(stable=True).argsort() < top
    count = kept.sum(dtype=losses.dtype).clamp(min=1)
    if scale is None:
        # Measured from the lowest, so that equal losses have a deviation of exactly zero.
        gaps = torch.where(kept[:, None], losses - torch.where(kept[:, None], losses, torch.inf).min(), 0)
        deviations = torch.where(kept[:, None], gaps - gaps.sum() / (2 * count), 0)
        scale = (deviations.square().sum() / (2 * count)).sqrt()
        kept &= scale > 0
    return torch.where(kept, (losses[:, 0] - losses[:, 1]) / (scale * count), 0)


def descend(
    weights: Vector, groups: Mapping[str, Any], generators: Iterable[torch.Generator], coefficients: Tensor
) -> None:
    """A step of plain SGD with these ``groups`` of settings along Σ coefficient·δ, one tensor at a time."""
    for name, group in groups.items():
        weights.named[name].mul_(1 - group["lr"] * group["weight_decay"])
    for generator, coefficient in zip(generators, coefficients, strict=True):
        for name, delta in weights.noise(generator):
            if group := groups.get(name, {}):
                weights.named[name].addcmul_(delta, coefficient * group["lr"], value=1 if group["maximize"] else -1)


def sum_of_known(a: Tensor, b: Tensor) -> Tensor:
    """The sum of losses, where NaN stands for a batch that was skipped."""
    return torch.where(a.isnan(), b, torch.where(b.isnan(), a, a + b))


def drawn_by_loss(
    lowest: np.ndarray, counts: Sequence[int], steps: int, generators: Sequence[np.random.Generator]
) -> np.ndarray:
    """For each worker, ``steps`` of its ``counts[worker]`` batches, drawn in proportion to their ``lowest`` losses."""
    if lowest.min() < 0:
        raise ValueError(f"`prioritize` needs positive losses, and a batch had {lowest.min():.4g}. Add a constant.")
    highest = lowest[np.isfinite(lowest)].max(initial=0) or 1
    order = []
    for losses, count, random in zip(lowest, counts, generators, strict=True):
        chances = np.clip(losses[:count], 1e-12 * highest, highest)
        order.append(random.choice(count, min(count, steps), replace=False, p=chances / chances.sum()))
    return np.stack([np.resize(drawn, steps) for drawn in order])


def marks_of(noise: Iterable[tuple[str, Tensor]]) -> Tensor:
    """A few whole numbers for each entry of a direction, which differ if a device draws other random numbers."""
    return torch.stack([torch.stack([each.abs().argmax(), (each.real > 0).sum()]) for _, each in noise if each.numel()])
