"""Elastic averaging."""

from typing import Annotated

import torch
from typing_extensions import override

from lightning_dopt.arguments import Count, Flag, declared, within
from lightning_dopt.base import WorkerStrategy
from lightning_dopt.vector import Vector


@declared
class ElasticAveraging(WorkerStrategy):
    """Workers tied to a centre c, which is the consensus (EASGD, Zhang et al. 2015).

    Every ``period`` steps: e_k = (``moving_rate`` / n)(x_k − c), x_k ← x_k − e_k, and c ← c + Σ e_k. ``compression``
    applies to x_k − c.

    Args:
        period: The steps between exchanges.
        moving_rate: How far the centre moves towards the workers' mean, in (0, 1].
        same_start: With ``False``, each worker draws its trainable weights anew, through ``reset_parameters``.
            The centre starts from the module's own.

    Example::

        Trainer(strategy=ElasticAveraging(period=10, workers=4))
    """

    period: Count = 10
    moving_rate: Annotated[float, within("(0, 1]")] = 0.9
    same_start: Flag = True

    @override
    def start(self) -> None:
        self._centre = self.world.shared("centre")
        self._gap = self.world.shared("gap", like="scratch")
        self._mean = self.world.mean("pull", period=self.period)

    @override
    def after_step(self, step: int) -> None:
        if step % self.period:
            return
        with self.world.exchange():
            weights = [worker.weights for worker in self.world.workers]
            mean_gap = self._mean.start(weights, origin=self._centre).wait()
            self._pull(weights, self.moving_rate / self.world.size)
            self._centre.add_(mean_gap, alpha=self.moving_rate)

    def _pull(self, weights: list[Vector], rate: float) -> None:
        if not isinstance(self.compression, torch.dtype):
            for [x] in self.world.each(weights):
                x.lerp_(self._centre, rate)
            return
        for x in weights:
            gap = self._mean.compress_(self._gap.copy_(x).sub_(self._centre))  # so that the two pulls cancel
            x.sub_(gap, alpha=rate)

    @override
    def consensus(self) -> Vector:
        return self._centre

    @override
    def shared_model(self) -> Vector:
        return self._centre
