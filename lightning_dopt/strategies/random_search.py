"""Random search: training without a backward pass."""

import math
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Annotated, Any

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from typing_extensions import override

from lightning_dopt.arguments import Count, Flag, Size, declared, size, within
from lightning_dopt.base import Batch, WorkerStrategy
from lightning_dopt.search import coefficients_of, descend, drawn_by_loss, marks_of, sum_of_known
from lightning_dopt.vector import Vector

_LEFT_OUT = "A direction gave a loss that is not finite, and was left out. A smaller `sigma` may help."


@declared
class RandomSearch(WorkerStrategy):
    """Estimates the gradient from losses at θ ± σδ, for Gaussian directions δ (ARS, Mania et al. 2018; MeZO).

    The module's optimizer gets ĝ = mean over all workers' directions of δ·(L₊ − L₋) / 2σ. Only losses travel.

    Args:
        directions: The directions that each worker tries on its batch.
        sigma: The size of a perturbation.
        normalize: Divide by the deviation of the kept losses in place of 2σ. If that is zero there is no step, so a
            GPU is waited for at each one.
        top: Keep only this many of all the workers' directions, those with the lowest min(L₊, L₋).
        in_place: Perturb, undo and update one tensor at a time, with no copy of the weights and no gradient. This
            needs plain SGD without clipping.
        prioritize: An epoch draws this fraction of each worker's batches, in proportion to their lowest loss so far.
            Losses must not be negative.
        keep_best: Score the batches again after each update, and end the epoch at the last weights that beat those
            lowest losses.

    Example::

        Trainer(strategy=RandomSearch(workers=8, sigma=1e-3))
    """

    directions: Size = 1
    sigma: Annotated[float, within("(0, 1e30]")] = 1e-3
    normalize: Flag = False
    top: Count | None = None
    in_place: Flag = False
    prioritize: Annotated[float, within("(0, 1]")] | None = None
    keep_best: Flag = False

    synchronous_steps = math.inf
    runs_backward = needs_peers = False
    needs_automatic_optimization = True
    unsaved_attributes = ("_drawn", "_norm")

    def __init__(self, **common: Any) -> None:
        super().__init__(**common)
        if self.in_place and self.keep_best:
            raise ValueError("`keep_best` needs a copy of the weights, and `in_place` keeps none. Choose one.")
        if self.in_place and self.vectorize:
            raise ValueError("`vectorize` needs the weights once for each pass, and `in_place` keeps none. Choose one.")
        self._check_top(self.workers)
        self.epoch_fraction = self.prioritize or (1.0 if self.keep_best else None)

    def _check_top(self, workers: int | None) -> None:
        size("workers × directions", (workers or 1) * self.directions)
        if workers is not None and (self.top or 0) > workers * self.directions:
            raise ValueError(f"`top={self.top}` is above the {workers * self.directions} `directions` of all workers.")

    @override
    def check_setup(self, trainer: pl.Trainer, workers: int) -> None:
        self._check_top(workers)
        [optimizer] = trainer.optimizers
        module = trainer.lightning_module
        eps = max((torch.finfo(p.dtype).eps for p in module.parameters() if p.requires_grad), default=0)
        if self.sigma < eps:
            rank_zero_warn(f"`sigma={self.sigma}` drowns in the rounding of the weights. Try `sigma=0.01`.")
        if not self.in_place:
            return
        if type(optimizer) is not torch.optim.SGD or any(group["momentum"] for group in optimizer.param_groups):
            raise ValueError(f"`in_place` needs plain SGD, not {type(optimizer).__name__} with momentum or state.")
        if trainer.gradient_clip_val or is_overridden("configure_gradient_clipping", module):
            raise ValueError("`in_place` keeps no gradient to clip. Turn clipping off, or pass `in_place=False`.")
        if eps > 1e-4:
            raise ValueError("`in_place` can't undo a perturbation in half precision. Turn it off, or use float32.")

    @override
    def start(self) -> None:
        world = self.world
        self._theta = world.workers[0].weights
        self._require_equal_directions()
        self._best = world.shared("best") if self.keep_best else None
        # `losses` is the sum over the step's batches, which share their directions and so act as one large batch.
        self._search = world.shared_values("search", losses=None, lowest=None, forward_passes=0, scored=0, kept=0)
        self._norm = torch.zeros(())
        self._drawn = list[Vector]()
        if self.in_place and world.gradient_hooks:
            raise ValueError(f"`in_place` keeps no gradient for {world.gradient_hooks[0]} to see or mask. Turn it off.")
        if not self.in_place:
            self._copy = world.shared("copy", like="scratch")
            self._delta = world.shared("delta", like="scratch")

    def _require_equal_directions(self) -> None:
        """Every process draws every direction, and CUDA's generator gives other numbers on another model of card."""
        if self.num_nodes * self.num_processes > 1 and self._theta.named:
            noise = Vector(self._theta.named).noise(self._generator(0, 0))
            everyones = self.all_gather(marks_of(noise)).tolist()
            if others := [rank for rank, theirs in enumerate(everyones) if theirs != everyones[0]]:
                raise RuntimeError(
                    f"RandomSearch needs the same random directions everywhere, and from one seed the device of process"
                    f" {others[0]} draws other numbers than that of process 0. Use GPUs of one model, and one version"
                    " of torch."
                )

    @override
    def local_update(self, batch: Batch) -> None:
        if self._best is not None and batch.index == 0:
            self._best.copy_(self._theta)  # hooks may have changed the weights between the epochs
        batch.train(partial(self._estimate, batch))
        if self._best is not None and batch.ends_step:
            if self._beats_lowest(batch):
                self._best.copy_(self._theta)
            if batch.ends_epoch:
                self._theta.copy_(self._best)

    def _generator(self, worker: int, direction: int) -> torch.Generator:
        return self.world.generator("direction", self.world.step - 1, worker, direction)

    def _directions(self, worker: int) -> Iterator[Vector]:
        return (self._delta.normal_(self._generator(worker, direction)) for direction in range(self.directions))

    def _draw_all(self) -> None:
        """A small model's directions take as long to draw again as its forward pass, so they are kept."""
        count = self.world.members * self.directions
        if not self._drawn or self._drawn[0].schema is not self._copy.schema:
            self._drawn = self.world.scratch(count) if count * self._copy.schema.nbytes <= 2**24 else []
        for number, delta in enumerate(self._drawn):
            delta.normal_(self._generator(*divmod(number, self.directions)))

    def _moves_in_place(self, worker: int) -> Generator[None, None, None]:
        """Pauses at θ ± σδ, with no copy. Each δ is drawn again for every move, and the way back is rounded."""
        for direction in range(self.directions):
            self._shift(worker, direction, offset := self.sigma)
            try:
                yield
                offset = -self.sigma
                self._shift(worker, direction, 2 * offset)
                yield
            finally:
                self._shift(worker, direction, -offset)

    def _shift(self, worker: int, direction: int, distance: float) -> None:
        for name, delta in self._theta.noise(self._generator(worker, direction)):
            self._theta.named[name].add_(delta, alpha=distance)

    def _try_directions(self, batch: Batch) -> Tensor:
        """Every worker's losses, by direction and sign."""
        world = self.world
        losses = torch.zeros(world.members, self.directions, 2, dtype=torch.float64, device=self.root_device)
        first, last = batch.workers.start, batch.workers.stop
        if not self.in_place:
            self._draw_all()
        if own := self._drawn[first * self.directions : last * self.directions]:
            losses[first:last] = batch.all_losses_around(own, self.sigma, self._copy)
        for k in range(0 if own else world.members):
            if k in batch.workers and not self.in_place:
                losses[k] = batch.losses_around(k, self._directions(k), self.directions, self.sigma, self._copy)
            elif k in batch.workers:
                losses[k] = batch.losses(k, self._moves_in_place(k), 2 * self.directions).view(-1, 2)
            elif self.in_place:
                list(self._moves_in_place(k))  # so that all processes round alike
        shown = {k: {"losses": row} for k, row in enumerate(losses)}
        with world.exchange("losses", before={k: shown[k] for k in batch.workers}, after=shown):
            world.sum("losses", losses)
        world.warn_if(losses.isinf().any(), _LEFT_OUT)
        self._search.forward_passes += losses.numel()
        return losses

    def _estimate(self, batch: Batch) -> tuple[Tensor, Vector] | None:
        search = self._search
        losses = self._try_directions(batch)
        if self.prioritize and not self.keep_best:
            self._lower(batch, losses.mean((1, 2)))
        # Only a process whose workers all skipped has to ask the device whether the others did too.
        if self.world.losses or not losses.isnan().all():
            earlier = search.losses is not None and search.losses.shape == losses.shape
            search.losses = sum_of_known(search.losses, losses) if earlier else losses
        if not batch.ends_step or search.losses is None:
            return None
        losses = search.losses / batch.accumulation
        search.losses = None
        coefficients = coefficients_of(losses.view(-1, 2), self.top, None if self.normalize else 2 * self.sigma)
        if self.normalize and not coefficients.any():
            return None
        keys = list(product(range(self.world.members), range(self.directions)))
        if self.in_place:
            generators = (self._generator(*key) for key in keys)
            descend(self._theta, self.world.param_groups(frozen=False), generators, coefficients)
            # There is no estimate to measure, but in many dimensions the directions are orthogonal and of length √d.
            self._norm = coefficients.norm() * sum(self._theta.sizes.values()) ** 0.5
            return None
        estimate = self._copy.zero_()
        if self._drawn:
            estimate.add_all_(self._drawn, coefficients)
        else:
            for key, coefficient in zip(keys, coefficients, strict=True):
                estimate.add_(self._delta.normal_(self._generator(*key)), alpha=coefficient)
        self._norm = estimate.norm()
        return losses.nanmean(), estimate

    @override
    def choose_batches(self, counts: Sequence[int], steps: int, done: int) -> np.ndarray:
        search = self._search
        shape = (len(counts), max(counts))
        if search.lowest is None or search.lowest.shape != shape:
            search.lowest = torch.full(shape, torch.inf, dtype=torch.float64, device=self.root_device)
        if self.prioritize is None:
            return super().choose_batches(counts, steps, done)
        generators = [self.world.numpy_generator("priority", worker, done) for worker in range(len(counts))]
        return drawn_by_loss(search.lowest.cpu().numpy(), counts, steps, generators)

    def _lower(self, batch: Batch, losses: Tensor) -> Tensor:
        """Take every worker's loss on its batch. Returns those batches' lowest losses before it."""
        before = self._search.lowest.gather(1, batch.numbers[:, None])
        self._search.lowest.scatter_(1, batch.numbers[:, None], torch.fmin(before, losses[:, None]))
        return before[:, 0]

    def _beats_lowest(self, batch: Batch) -> bool:
        losses = torch.zeros(self.world.members, dtype=torch.float64, device=self.root_device)
        for worker in batch.workers:
            losses[worker] = batch.loss(worker)
        scored = ~self.world.sum("scores", losses).isnan()
        lowest = self._lower(batch, losses)
        kept = bool(losses[scored].sum() < lowest[scored].sum())
        search = self._search
        search.forward_passes += len(losses)
        search.scored += 1
        search.kept += kept
        return kept

    @override
    def report_metrics(self) -> dict[str, Any]:
        kept = self._search.kept / self._search.scored if self._search.scored else 1.0
        return {"forward_passes": self._search.forward_passes, "estimate_norm": self._norm, "kept_fraction": kept}

    @override
    def describe(self) -> list[str]:
        passes = 2 * self.world.members * self.directions
        return [f"a step: {passes:,} forward passes, and an all-reduce of their {8 * passes:,} bytes of losses"]
