"""Gossip with quasi-global momentum."""

import lightning.pytorch as pl
import torch
from typing_extensions import override

from lightning_dopt.base import Batch
from lightning_dopt.strategies.graph import GraphStrategy


class QuasiGlobalSGD(GraphStrategy):
    """Gossip whose momentum follows where the weights went, neighbours included (Lin et al. 2021).

    The module's optimizer must be SGD with momentum β, at a rate η. Each worker keeps m̂, which is zero at first. Its
    momentum buffer is set to m̂, it steps, all workers mix, and m̂ ← βm̂ + (1 − β)(x before − x after) / η. The mixing
    follows the step, so nothing hides it.

    Example::

        Trainer(strategy=QuasiGlobalSGD(topology="ring", workers=16, partition=Dirichlet(0.1)))
    """

    needs_automatic_optimization = True

    @override
    def check_setup(self, trainer: pl.Trainer, workers: int) -> None:
        optimizers = trainer.optimizers
        if not optimizers or not isinstance(optimizers[0], torch.optim.SGD):
            found = type(optimizers[0]).__name__ if optimizers else "none"
        elif not any(group["momentum"] for group in optimizers[0].param_groups):
            found = "SGD with `momentum=0`"
        else:
            return
        raise ValueError(
            f"QuasiGlobalSGD replaces the momentum of `torch.optim.SGD`, and the module's optimizer is {found}. Use SGD"
            " with momentum, or `GradientTracking`, which takes other optimizers too."
        )

    @override
    def start(self) -> None:
        self._mixing = self.mixing_of_weights()
        self._momenta = self.world.per_worker("momentum", like="zeros")
        self._before = self.world.per_worker("before")

    @override
    def local_update(self, batch: Batch) -> None:
        if batch.ends_step:
            self._set_momentum_buffers()
        batch.train()

    def _set_momentum_buffers(self) -> None:
        for worker in self.world.workers:
            self._before[worker].copy_(worker.weights)
            for name, state in self.world.optimizer_state(worker).items():
                if state.get("momentum_buffer") is None:
                    state["momentum_buffer"] = torch.empty_like(worker.weights.named[name])
                state["momentum_buffer"].copy_(self._momenta[worker].named[name])

    @override
    def after_step(self, step: int) -> None:
        weights = [worker.weights for worker in self.world.workers]
        with self.world.exchange():
            self._mixing.start(weights).add_to(weights)
        groups = {name: group for name, group in self.world.param_groups().items() if group["lr"]}
        for x, before, momentum in self.world.each(weights, self._before, self._momenta):
            moved = before.sub_(x)
            for name, group in groups.items():
                beta = group["momentum"]
                momentum.named[name].mul_(beta).add_(moved.named[name], alpha=(1 - beta) / float(group["lr"]))
