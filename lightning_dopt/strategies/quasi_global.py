"""Gossip with quasi-global momentum."""

import lightning.pytorch as pl
import torch
from torch.optim import Optimizer
from typing_extensions import override

from lightning_dopt.base import Batch, Gradients, Worker, for_all_workers
from lightning_dopt.strategies.graph import GraphStrategy

_Settings = dict[int, tuple[float, float]]
"""By the ``id`` of each of the optimizer's groups, its rate and its momentum."""


def _settings_of(optimizer: Optimizer) -> _Settings:
    return {id(group): (float(group["lr"]), group["momentum"]) for group in optimizer.param_groups}


class QuasiGlobalSGD(GraphStrategy):
    """Gossip whose momentum follows where the weights went, neighbours included (Lin et al. 2021).

    The module's optimizer must be SGD with momentum β. Each worker keeps m̂, which is zero at first. Its momentum
    buffer is set to m̂, it steps at some rate η, all workers mix, and m̂ ← βm̂ + (1 − β)(x before − x after) / η. The
    mixing follows the step, so nothing hides it.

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
        self._settings = dict[int, _Settings]()

    @override
    def local_update(self, batch: Batch) -> None:
        if batch.ends_step:
            self._set_momentum_buffers()
        batch.train()

    @override
    @for_all_workers
    def adjust_gradients(self, worker: Worker, gradients: Gradients) -> None:
        optimizer = gradients.optimizer
        gradients.after_hooks(lambda: self._settings.update({worker.index: _settings_of(optimizer)}))

    def _set_momentum_buffers(self) -> None:
        for before, x in self.world.each(self._before, [worker.weights for worker in self.world.workers]):
            before.copy_(x)
        self.world.set_optimizer_state("momentum_buffer", self._momenta)

    @override
    def after_step(self, step: int) -> None:
        weights = [worker.weights for worker in self.world.workers]
        with self.world.exchange():
            self._mixing.start(weights).add_to(weights)
        groups = self.world.param_groups()
        settings = [self._settings.pop(each.index, _settings_of(self.optimizers[0])) for each in self.world.workers]
        lists = weights, self._before, self._momenta
        are_alike = all(own == settings[0] for own in settings)
        vectors = self.world.each(*lists) if are_alike else zip(*lists, strict=True)
        for (x, before, momentum), own in zip(vectors, settings, strict=False):
            moved = before.sub_(x)
            for name, group in groups.items():
                rate, beta = own.get(id(group), (0, 0))
                if rate:
                    momentum.named[name].mul_(beta).add_(moved.named[name], alpha=(1 - beta) / rate)
