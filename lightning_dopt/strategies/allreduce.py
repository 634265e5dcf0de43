"""Synchronous data-parallel training."""

from typing import Any

from typing_extensions import override

from lightning_dopt._lightning.preflight import size_text
from lightning_dopt.strategies.base import Compression, WorkerStrategy


class AllReduceSGD(WorkerStrategy):
    """One set of weights, stepped with the mean of the workers' gradients: DDP with ``workers`` devices.

    Args:
        compression: ``"bf16"`` or ``"fp16"``, for the gradients on the wire.

    Example::

        Trainer(strategy=AllReduceSGD(workers=8))
    """

    _one_model = True
    _needs_peers = False

    def __init__(self, *, compression: Compression = None, **common: Any) -> None:
        super().__init__(**common)
        self._set_links(compression)

    @override
    def _describe(self) -> list[str]:
        return [gradient_traffic(self)]


def gradient_traffic(strategy: WorkerStrategy) -> str:
    nbytes = strategy._run.population.weights.schema.nbytes(strategy.compression)
    return f"bytes per exchange: an all-reduce of {size_text(nbytes)}, at every step"
