"""Gaussian directions that are named by a seed, so that every process can draw them again."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_dopt._flat import Vector

_BYTES_WORTH_KEEPING = 2**24  # a small model's directions take as long to draw again as its forward pass


class Directions:
    """Perturbs the weights from an exact copy, whose storage then holds the estimate."""

    def __init__(self, weights: Vector, local: int) -> None:
        self._weights, self._generator = weights, torch.Generator(weights.schema.device)
        self._copy = Vector(weights.schema)
        kept = local if local * weights.schema.nbytes() <= _BYTES_WORTH_KEEPING else 0
        self._free = [Vector(weights.schema) for _ in range(kept + 1)]
        self._drawn: dict[int, Vector] = {}

    def _noise(self, seed: int, keep: bool) -> Vector:
        if seed in self._drawn:
            return self._drawn[seed]
        noise = self._free[-1]
        if keep and len(self._free) > 1:
            self._drawn[seed] = self._free.pop()
        self._generator.manual_seed(seed)
        for entry in noise.schema.entries:
            noise.parts[entry.part][entry.start : entry.stop].normal_(generator=self._generator)
        return noise

    @contextmanager
    def searching(self, others_before: Sequence[int], others_after: Sequence[int], sigma: float) -> Iterator[None]:
        """Around a process's passes. The weights come back exactly, whatever happens."""
        self._free += self._drawn.values()
        self._drawn = {}
        self._copy.copy_(self._weights)
        try:
            yield
        finally:
            self.rest()

    def rest(self) -> None:
        self._weights.copy_(self._copy)

    def both_signs(self, seed: int, sigma: float) -> Iterator[None]:
        """Pauses at θ + σδ, then at θ − σδ."""
        noise = self._noise(seed, keep=True)
        for scale in (sigma, -sigma):
            for weight, origin, delta in zip(self._weights.views, self._copy.views, noise.views, strict=True):
                torch.add(origin, delta, alpha=scale, out=weight)
            yield

    def estimate(self, seeds: Sequence[int], coefficients: Tensor) -> Vector:
        """Σ coefficient·δ. The next search overwrites it."""
        total = self._copy.zero_()
        for seed, coefficient in zip(seeds, coefficients, strict=True):
            for part, noise in zip(total.tensors, self._noise(seed, keep=False).tensors, strict=True):
                part.addcmul_(noise, coefficient)
        return total


class InPlaceDirections:
    """The same directions, one tensor at a time. Undoing them is rounded."""

    def __init__(self, weights: Vector) -> None:
        schema = weights.schema
        self._weights, self._generator = weights, torch.Generator(schema.device)
        largest = {part: max(e.stop - e.start for e in schema.entries if e.part == part) for part in schema.sizes}
        self._scratch = {part: torch.empty(size, dtype=part, device=schema.device) for part, size in largest.items()}
        self._moved: tuple[int, float] | None = None

    def _tensors(self, seed: int) -> Iterator[tuple[str, Tensor, Tensor]]:
        self._generator.manual_seed(seed)
        for entry, weight in zip(self._weights.schema.entries, self._weights.views, strict=True):
            noise = self._scratch[entry.part][: entry.stop - entry.start].normal_(generator=self._generator)
            yield entry.name, weight, entry.shaped(noise)

    def _move(self, seed: int, *scales: float) -> None:
        for _, weight, noise in self._tensors(seed):
            for scale in scales:
                weight.add_(noise, alpha=scale)

    @contextmanager
    def searching(self, others_before: Sequence[int], others_after: Sequence[int], sigma: float) -> Iterator[None]:
        """Other processes' directions are made and undone here too, so that all processes round alike."""
        for seed in others_before:
            self._move(seed, sigma, -2 * sigma, sigma)
        try:
            yield
        finally:
            self.rest()
        for seed in others_after:
            self._move(seed, sigma, -2 * sigma, sigma)

    def rest(self) -> None:
        if self._moved is not None:
            (seed, scale), self._moved = self._moved, None
            self._move(seed, -scale)

    def both_signs(self, seed: int, sigma: float) -> Iterator[None]:
        self.rest()
        for change, scale in ((sigma, sigma), (-2 * sigma, -sigma)):
            self._move(seed, change)
            self._moved = seed, scale
            yield

    def descend(self, seeds: Sequence[int], coefficients: Tensor, groups: Mapping[str, dict[str, Any]]) -> None:
        """A step of plain SGD, with each weight's group of settings, along Σ coefficient·δ."""
        for name, group in groups.items():
            if group["weight_decay"]:
                self._weights.named[name].mul_(1 - group["lr"] * group["weight_decay"])
        for seed, coefficient in zip(seeds, coefficients, strict=True):
            for name, weight, noise in self._tensors(seed):
                if name in groups:
                    weight.addcmul_(
                        noise, coefficient * groups[name]["lr"], value=1 if groups[name]["maximize"] else -1
                    )


def coefficients_of(losses: Tensor, sigma: float, top: int | None, normalize: bool) -> Tensor:
    """Each direction's weight in the estimate, from its two ``losses``. Zero where one of them is not finite."""
    kept = losses.isfinite().all(1)
    if top is not None:
        ranks = torch.where(kept, losses.amin(1), torch.inf).argsort(stable=True).argsort()
        kept &= ranks < top
    count = kept.sum(dtype=losses.dtype).clamp(min=1)
    scale: Tensor | float = 2 * sigma
    if normalize:
        # Measured from the lowest, so that equal losses have a deviation of exactly zero.
        gaps = torch.where(kept[:, None], losses - torch.where(kept[:, None], losses, torch.inf).min(), 0)
        deviations = torch.where(kept[:, None], gaps - gaps.sum() / (2 * count), 0)
        scale = (deviations.square().sum() / (2 * count)).sqrt()
        kept &= scale > 0
    return torch.where(kept, (losses[:, 0] - losses[:, 1]) / (scale * count), 0)
