"""Random search: training without a backward pass."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from typing_extensions import override

from lightning_dopt import arguments
from lightning_dopt._engine.data.priorities import FixedPlan
from lightning_dopt._engine.data.sources import Context, IndexedSource, Source
from lightning_dopt._engine.layout import Layout
from lightning_dopt._engine.workers.directions import Directions, InPlaceDirections, coefficients_of
from lightning_dopt._lightning import hooks, passes
from lightning_dopt._lightning.algorithm import Turn
from lightning_dopt._lightning.preflight import size_text
from lightning_dopt._seeds import Stream, derive
from lightning_dopt.strategies.base import WorkerStrategy


def _sum_of_known(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(a.isnan(), b, torch.where(b.isnan(), a, a + b))


class RandomSearch(WorkerStrategy):
    """Estimates the gradient from losses at θ ± σδ, for Gaussian directions δ (ARS, Mania et al. 2018; MeZO).

    The module's optimizer gets ĝ = mean over all workers' directions of δ·(L₊ − L₋) / 2σ. Only losses travel.

    Args:
        directions: The directions that each worker tries on its batch.
        sigma: The size of a perturbation.
        normalize: Divide by the deviation of the kept losses in place of 2σ.
        top: Keep only this many directions, those with the lowest losses.
        in_place: Keep no copy of the weights and no gradient. For plain SGD only.
        prioritize: An epoch draws this fraction of the batches, in proportion to their lowest loss so far.
        keep_best: Each epoch ends at the last weights that beat those lowest losses.

    Example::

        Trainer(strategy=RandomSearch(workers=8, sigma=1e-3))
    """

    _one_model = _needs_automatic_optimization = True
    _needs_peers = False

    def __init__(
        self,
        *,
        directions: int = 1,
        sigma: float = 1e-3,
        normalize: bool = False,
        top: int | None = None,
        in_place: bool = False,
        prioritize: float | None = None,
        keep_best: bool = False,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self.directions = arguments.count("directions", directions)
        self.sigma = arguments.real("sigma", sigma)
        self.normalize = arguments.flag("normalize", normalize)
        self.top = arguments.optional_count("top", top)
        self.in_place = arguments.flag("in_place", in_place)
        self.prioritize = None if prioritize is None else arguments.real("prioritize", prioritize, "(0, 1]")
        self.keep_best = arguments.flag("keep_best", keep_best)
        if self.in_place and self.keep_best:
            raise ValueError("`keep_best` needs a copy of the weights, and `in_place` keeps none. Choose one.")
        self._check_top(self.workers)

    def _check_top(self, workers: int | None) -> None:
        if workers is not None and (self.top or 0) > workers * self.directions:
            raise ValueError(f"`top={self.top}` is above the {workers * self.directions} `directions` of all workers.")

    @override
    def _check(self, layout: Layout) -> None:
        self._check_top(layout.workers)
        trainer, module = self._trainer, self._trainer.lightning_module
        for optimizer in trainer.optimizers:
            if isinstance(optimizer, torch.optim.LBFGS):
                raise ValueError(
                    "LBFGS needs exact gradients from its closure, and this is an estimate. Use SGD or Adam."
                )
            momentum = any(group.get("momentum") for group in optimizer.param_groups)
            if self.in_place and (type(optimizer) is not torch.optim.SGD or momentum):
                raise ValueError(
                    f"`in_place` keeps no gradient and no optimizer state, so it can't run {type(optimizer).__name__}"
                    f"{' with momentum' * momentum}. Use plain SGD, or `in_place=False`."
                )
        if self.in_place and (trainer.gradient_clip_val or hooks.defines(module, "configure_gradient_clipping")):
            raise ValueError("`in_place` keeps no gradient to clip. Turn clipping off, or pass `in_place=False`.")
        if (self.prioritize or self.keep_best) and trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
            raise ValueError(
                "`prioritize` and `keep_best` remember batches, so turn `reload_dataloaders_every_n_epochs` off."
            )
        eps = max((torch.finfo(p.dtype).eps for p in module.parameters() if p.requires_grad), default=0)
        if self.in_place and eps > 1e-4:
            rank_zero_warn(
                "In half precision `in_place` can't undo a perturbation exactly, so the weights drift (in 1,000 steps"
                " by about 1.5% in fp16 and 12% in bf16). Pass `in_place=False` if a copy of the weights fits."
            )
        if self.sigma < eps:
            rank_zero_warn(
                f"`sigma={self.sigma}` drowns in the rounding of the weights and the loss. Try `sigma=0.01`."
            )

    @override
    def _source(self, loader: Any, context: Context) -> Source:
        source = super()._source(loader, context)
        if self.prioritize is None and not self.keep_best:
            return source
        if self._loaders > 1:
            raise ValueError("`prioritize` and `keep_best` rank the batches of one loader, not of a CombinedLoader.")
        return IndexedSource(loader, context, FixedPlan(source, self.prioritize), source.local)

    @override
    def start(self) -> None:
        self._best = self.shared_state("best") if self.keep_best else None
        self._losses: Tensor | None = None
        """The sum over this step's batches so far. They share their directions, and so act as one large batch."""
        self._counts = {"forward_passes": 0, "scored": 0, "kept": 0}
        self._norm = torch.zeros(())
        self._overflowed: Tensor | None = torch.zeros((), dtype=torch.bool, device=self._run.device)

    @property
    def _table(self) -> FixedPlan | None:
        plan = self._run.feed.sources[0].plan
        return plan if isinstance(plan, FixedPlan) else None

    def _searcher(self) -> Directions | InPlaceDirections:
        weights, local = self.replicas[0].weights, self.directions * len(self._run.layout.local)
        return self._run.population.cached(
            "directions", lambda: InPlaceDirections(weights) if self.in_place else Directions(weights, local)
        )

    def _seeds(self, workers: range) -> list[int]:
        seed, step = self._run.seed, self._run.position.step
        return [derive(seed, Stream.DIRECTION, step, k, i) for k in workers for i in range(self.directions)]

    @override
    def _train(self, turns: list[Turn], boundary: bool) -> list[Turn]:
        weights = self.replicas[0].weights
        if self._best is not None and turns[0].index == 0:
            self._best.copy_(weights)  # hooks may have changed them between the epochs
        super()._train(turns, boundary)
        if self._best is not None and boundary:
            if self._beats_the_table(turns):
                self._best.copy_(weights)
            if self._trainer.is_last_batch:
                weights.copy_(self._best)
        return turns

    @override
    def _closure(self, turns: list[Turn], boundary: bool) -> Callable[[], Tensor | None]:
        return partial(self._search, turns, boundary)

    def _search(self, turns: list[Turn], boundary: bool) -> Tensor | None:
        run = self._run
        run.stepper.calls.zero_grad(turns[0].index)
        run.population.set_gradients({})
        with passes.forward_only(run):
            losses, scored = self._try_directions(turns)
            if self.prioritize is not None and not self.keep_best and (table := self._table):
                table.note(turns[0].index, losses.mean((1, 2)))
            # Only a process whose workers all skipped has to ask the device whether the others did too.
            if scored or not losses.isnan().all():
                self._losses = losses if self._losses is None else _sum_of_known(self._losses, losses)
            run.stepper.groups.unite(turns[0])
            if not boundary or self._losses is None:
                return None
            losses, self._losses = self._losses / self._trainer.accumulate_grad_batches, None
            coefficients = coefficients_of(losses.view(-1, 2), self.sigma, self.top, self.normalize)
            if self.normalize and not coefficients.any():
                return None
            self._hand_over_estimate(coefficients)
            return None if self.in_place else losses.nanmean()

    def _try_directions(self, turns: list[Turn]) -> tuple[Tensor, bool]:
        """Every worker's losses by direction and sign, and whether any local step gave a loss."""
        run, searcher = self._run, self._searcher()
        workers, local = run.layout.workers, run.layout.local
        losses = torch.zeros(workers, self.directions, 2, dtype=torch.float64, device=run.device)
        others = [self._seeds(r) if self.in_place else [] for r in (range(local.start), range(local.stop, workers))]
        scored = False
        with searcher.searching(others[0], others[1], self.sigma):
            for turn, sparing in run.stepper.each(turns, weights=False):
                k = turn.worker.index
                points = chain.from_iterable(searcher.both_signs(s, self.sigma) for s in self._seeds(range(k, k + 1)))
                with sparing:
                    scored |= passes.score(run, turn, points, losses[k].view(-1))
        run.exchanges.before("losses", lambda: {k: {"losses": losses[k]} for k in local})
        run.transport.sum(losses)
        run.exchanges.after("losses", lambda: {k: {"losses": losses[k]} for k in range(workers)})
        self._counts["forward_passes"] += losses.numel()
        if self._overflowed is not None:
            self._overflowed |= losses.isinf().any()
        return losses, scored

    def _hand_over_estimate(self, coefficients: Tensor) -> None:
        run, searcher, population = self._run, self._searcher(), self._run.population
        seeds = self._seeds(range(run.layout.workers))
        if isinstance(searcher, InPlaceDirections):
            groups = {n: g for n, g in population.param_groups().items() if population.weights.named[n].requires_grad}
            searcher.descend(seeds, coefficients, groups)
            # There is no estimate to measure, but in many dimensions the directions are orthogonal and of length √d.
            self._norm = coefficients.norm() * sum(tensor.numel() for tensor in population.weights.tensors) ** 0.5
            return
        estimate = searcher.estimate(seeds, coefficients)
        self._norm = torch.nn.utils.get_total_norm(estimate.tensors)
        if (scale := run.stepper.loss_scale()) is not None:
            torch._foreach_mul_(estimate.tensors, scale)
        gradients = zip(population.weights.tensors, estimate.views, strict=True)
        population.set_gradients({weight: gradient for weight, gradient in gradients if weight.requires_grad})
        run.stepper.groups.sparsify()

    def _beats_the_table(self, turns: list[Turn]) -> bool:
        run, table = self._run, self._table
        assert table is not None
        losses = torch.zeros(run.layout.workers, dtype=torch.float64, device=run.device)
        with passes.forward_only(run):
            for turn in turns:
                passes.score_again(run, turn, losses[turn.worker.index])
        run.transport.sum(losses)
        scored, lowest = ~losses.isnan(), table.note(turns[0].index, losses)
        kept = bool(losses[scored].sum() < lowest[scored].sum())
        for name, count in (("forward_passes", len(losses)), ("scored", 1), ("kept", kept)):
            self._counts[name] += count
        return kept

    @override
    def _not_finite(self) -> list[int]:
        if self._overflowed is not None and self._overflowed:  # asked here, where the device is waited for anyway
            self._overflowed = None
            rank_zero_warn("A direction gave a loss that is not finite, and was left out. A smaller `sigma` may help.")
        return super()._not_finite()

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"losses": self._losses, "counts": self._counts, "table": self._table and self._table.state_dict()}

    @override
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._counts = state["counts"]
        if state["losses"] is not None and state["losses"].shape[1] == self.directions:
            self._losses = state["losses"]
        if state["table"] and self._table:
            self._table.load_state_dict(state["table"])

    @override
    def _diagnostics(self) -> dict[str, Any]:
        kept = self._counts["kept"] / self._counts["scored"] if self._counts["scored"] else 1.0
        return {"forward_passes": self._counts["forward_passes"], "estimate_norm": self._norm, "kept_fraction": kept}

    @override
    def _copies(self) -> tuple[float, float]:
        return 0, 0 if self.in_place else 2 + self.keep_best

    @override
    def _describe(self) -> list[str]:
        directions = self._run.layout.workers * self.directions
        precision = ", without autocast, whose rounding would drown them" * passes.autocasts(self._run)
        return [
            f"a step: {directions:,} direction{'s' * (directions > 1)}, {2 * directions:,} forward passes{precision}",
            f"bytes per exchange: an all-reduce of {size_text(16 * directions)}, at every step",
        ]
