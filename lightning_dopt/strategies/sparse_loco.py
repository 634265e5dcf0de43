"""SparseLoCo: local SGD over very slow links."""

from functools import partial
from typing import Annotated, Any

import torch

from lightning_dopt.arguments import Count, Positive, declared, within
from lightning_dopt.codecs import Compression
from lightning_dopt.strategies.local_sgd import LocalSGD


@declared
class SparseLoCo(LocalSGD):
    """Local SGD whose error feedback decays, and takes the place of an outer momentum (Sarfi et al. 2025).

    In a round, e_k ← decay · e_k + (x_k − c). Each worker sends q_k = Q(e_k) and keeps e_k − q_k, and then
    c ← c + outer_lr · mean(q_k). The other arguments are those of :class:`LocalSGD`.

    Args:
        decay: What a worker keeps of its error from one round to the next.
        outer_lr: The rate of the shared model's step.

    Example::

        Trainer(strategy=SparseLoCo(period=30, delay=15), devices=4)
    """

    period: Count = 30
    compression: Compression = "TopK(1/32, bits=2)"
    decay: Annotated[float, within("[0, 1]")] = 0.95
    outer_lr: Positive = 1.0

    def __init__(self, **local_sgd: Any) -> None:
        super().__init__(**local_sgd)
        if isinstance(self.compression, torch.dtype):
            raise ValueError(
                f"`compression={self.compression}` keeps no error for SparseLoCo to decay. Pass a codec, such as"
                " `TopK(1 / 32, bits=2)`, or use LocalSGD."
            )
        self.error_decay = self.decay
        self.outer_optimizer = partial(torch.optim.SGD, lr=self.outer_lr)
