"""Gossip with gradient tracking."""

import lightning.pytorch as pl
import torch
from typing_extensions import override

from lightning_dopt.base import Batch, Gradients, Worker, for_all_workers
from lightning_dopt.strategies.graph import GraphStrategy


class GradientTracking(GraphStrategy):
    """Gossip in which each worker follows an estimate of the mean gradient (Nedić et al. 2017). It suits skewed data.

    With g_k the worker's gradient: y_k ← Σ_j W_kj y_j + g_k − (g_k of the step before), and the module's optimizer
    gets y_k. The last step's weights and y travel behind this one, which is twice the traffic of ``DecentralizedSGD``.

    Example::

        Trainer(strategy=GradientTracking(topology="ring", workers=16, partition=Dirichlet(0.1)))
    """

    needs_automatic_optimization = True

    @override
    def check_setup(self, trainer: pl.Trainer, workers: int) -> None:
        if any(isinstance(each, torch.optim.LBFGS | torch.optim.SparseAdam) for each in trainer.optimizers):
            raise ValueError(
                "GradientTracking gives the optimizer one dense estimate in a step, which LBFGS and SparseAdam can't"
                " use. Use SGD or Adam."
            )
        for name, layer in trainer.lightning_module.named_modules():
            if isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag) and layer.sparse:
                raise ValueError(f"GradientTracking's estimate is dense, so give `{name}` the argument `sparse=False`.")

    @override
    def start(self) -> None:
        world = self.world
        self._mixing = self.mixing_of_weights()
        self._tracking = world.neighbours("tracking", self.topology, permute=self.permute, buffers=False)
        self._trackers = world.per_worker("tracker", like="zeros")
        self._previous = world.per_worker("gradient", like="zeros")

    @override
    def local_update(self, batch: Batch) -> None:
        weights = [worker.weights for worker in self.world.workers]
        if not self._mixing.in_flight:
            self.world.begin_exchange()
            self._tracking.start(self._trackers)
            self._mixing.start(weights)
        if not batch.ends_step:
            batch.train()
            return
        with self._tracking.adding_to(self._trackers):
            batch.train()
        self._mixing.add_to(weights)
        self.world.end_exchange()

    @override
    @for_all_workers
    def adjust_gradients(self, worker: Worker, gradients: Gradients) -> None:
        change = gradients.clone().sub_(self._previous[worker])
        # A loss scale skips a step whose gradient has overflowed, and the estimate must not keep that gradient.
        change.zero_unless_(change.norm().isfinite())
        self._previous[worker].add_(change)
        tracker = self._trackers[worker].add_(change)
        gradients.extend_to(tracker).copy_(tracker)

    @override
    def after_resume(self) -> None:
        """The estimates' mean must be that of the last gradients. A lost worker has taken its part of each along."""
        if self.world.fresh_workers:
            missing = self.world.exact_mean(self._previous, self._trackers)
            for tracker in self._trackers:
                tracker.add_(missing)
