"""Synchronous data-parallel training."""

import math

from lightning_dopt.base import WorkerStrategy


class AllReduceSGD(WorkerStrategy):
    """One set of weights, stepped with the mean of the workers' gradients: DDP with ``workers`` devices.

    ``compression`` applies to the gradients.

    Example::

        Trainer(strategy=AllReduceSGD(workers=8))
    """

    synchronous_steps = math.inf
    needs_peers = False
    can_shard = True
