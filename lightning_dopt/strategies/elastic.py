"""Elastic averaging."""

from typing import Any

from typing_extensions import override

from lightning_dopt import arguments
from lightning_dopt._flat import Vector
from lightning_dopt.strategies.base import Compression, WorkerStrategy


class ElasticAveraging(WorkerStrategy):
    """Workers tied to a centre c, which is the consensus (EASGD, Zhang et al. 2015).

    Every ``period`` steps: e_k = (``moving_rate`` / n)(x_k − c), x_k ← x_k − e_k, and c ← c + Σ e_k.

    Args:
        period: The steps between exchanges.
        moving_rate: How far the centre moves towards the workers' mean, in (0, 1].
        compression: ``"bf16"`` or ``"fp16"``, for x_k − c on the wire.
        group_size: This many consecutive workers share weights and average gradients; or ``"node"``.

    Example::

        Trainer(strategy=ElasticAveraging(period=10, workers=4))
    """

    def __init__(
        self,
        *,
        period: int = 10,
        moving_rate: float = 0.9,
        compression: Compression = None,
        group_size: int | str = 1,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self._set_links(compression, group_size)
        self.period = arguments.count("period", period)
        self.moving_rate = arguments.real("moving_rate", moving_rate, "(0, 1]")

    @override
    def start(self) -> None:
        self._centre = self.shared_state("centre")

    @override
    def after_step(self, step: int) -> None:
        if step % self.period:
            return
        with self.exchange():
            mean_gap = self.average([replica.weights for replica in self.replicas], origin=self._centre)
            for replica in self.replicas:
                gap = self._scratch().copy_(replica.weights).sub_(self._centre).round_(self.compression)
                replica.weights.sub_(gap, alpha=self.moving_rate / self._groups)
            self._centre.add_(mean_gap, alpha=self.moving_rate)

    @override
    def consensus(self) -> Vector:
        return self._centre

    @override
    def _first_exchange(self) -> int:
        return self.period

    @override
    def _copies(self) -> tuple[float, float]:
        return 0, 6

    @override
    def _describe(self) -> list[str]:
        return self._describe_average(self.period)
