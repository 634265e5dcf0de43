"""What an ``ExchangeCallback`` is shown."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_dopt._seeds import derive

Tensors = Mapping[int, Mapping[str, Tensor]]


class Exchange(dict[int, dict[str, Tensor]]):
    """Each local worker's tensors by name. Change them in place or assign to them. A group is its first worker.

    Attributes:
        step: The step that the exchange belongs to, counted from 1.
        kind: ``"weights"``, ``"gradients"`` or ``"losses"``.
    """

    def __init__(self, tensors: Tensors, step: int, kind: str, seed: int, device: torch.device) -> None:
        super().__init__((worker, dict(named)) for worker, named in tensors.items())
        self.step, self.kind = step, kind
        self._seed, self._device = seed, device

    def generator(self, worker: int) -> torch.Generator:
        """A random stream for this worker and this call, the same on every layout."""
        return torch.Generator(self._device).manual_seed(derive(self._seed, worker))
