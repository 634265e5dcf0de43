"""SCAFFOLD: federated averaging with control variates."""

import zlib
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_dopt.base import Batch, Gradients, Worker
from lightning_dopt.strategies.fedavg import FedAvg


class Scaffold(FedAvg):
    """FedAvg in which clients correct their gradients for their drift (Karimireddy et al. 2020). It suits skewed data.

    The server keeps v and each client v_k, which are zero at first. A client's gradient is g + v − v_k. After its
    steps v_k becomes the mean of its own g, and v stays the mean of all v_k under the models' ``weighting``.
    That doubles the traffic. Entries that don't come back to the server are not corrected.

    Example::

        Trainer(strategy=Scaffold(workers=100, workers_per_round=10, partition=Dirichlet(0.1)), max_epochs=50)
    """

    needs_automatic_optimization = True
    unsaved_attributes = ("_counts", "_shares")

    def __init__(self, **fedavg: Any) -> None:
        super().__init__(**fedavg)
        if self.aggregator is not None:
            raise ValueError(
                "Scaffold takes no `aggregator`: its control must be the plain mean of the clients', so one faulty"
                " client would still steer all the others. Use FedAvg with the aggregator."
            )

    @override
    def check_setup(self, trainer: pl.Trainer, workers: int) -> None:
        super().check_setup(trainer, workers)
        if any(isinstance(each, torch.optim.LBFGS) for each in trainer.optimizers):
            raise ValueError("Scaffold shifts the gradient, and LBFGS needs it to fit the loss. Use SGD or Adam.")

    @override
    def start(self) -> None:
        super().start()
        world = self.world
        self._control = world.shared("control", like="zeros")
        self._own = world.per_worker("own_control", like="zeros")
        self._sums = world.per_worker("sum", like="scratch")
        self._counts = dict[int, Tensor]()
        # Compression would let v drift from the mean of all v_k for good.
        self._correction = world.mean("control", only=self.aggregate, buffers=False, compression=None)
        self._weighed = world.shared_values("weighed", crc=None)

    @override
    def after_resume(self) -> None:
        if self.world.fresh_workers:
            self._weighed.crc = None

    @override
    def local_update(self, batch: Batch) -> None:
        self._weigh_controls()
        super().local_update(batch)

    def _weigh_controls(self) -> None:
        """Sum v anew if the clients, their shards or the entries that travel are not those that it was summed for."""
        sizes = self.world.clients.sizes
        weights = sizes if self.weighting == "samples" else np.ones_like(sizes)
        self._shares = weights / weights.sum()
        crc = zlib.crc32(self._shares.tobytes() + " ".join(self._correction.names).encode())
        if crc != self._weighed.crc and self.world.step > 1:
            total = self.world.clients.total("own_control", self._shares.item)
            self._control.zero_().only(self._correction.names).copy_(total)
        self._weighed.crc = crc

    @override
    def adjust_gradients(self, worker: Worker, gradients: Gradients) -> None:
        if worker.index != self.world.clients.server.index:
            raw = gradients.clone()
            length = raw.norm()
            counts = length.isfinite() & (length > 0)  # not a batch that was skipped, or has overflowed
            self._sums[worker].add_(raw.zero_unless_(counts))
            self._counts[worker.index] = self._counts.get(worker.index, 0) + counts.long()
            own = self._own[worker]
            gradients.extend_to(self._control, origin=own).add_(self._control, origin=own)
        super().adjust_gradients(worker, gradients)

    @override
    def collect(self, client: Worker, share: float) -> None:
        super().collect(client, share)
        count = self._counts.pop(client.index, torch.zeros((), device=self.root_device))
        own = self._own[client]
        total = self._sums[client]
        names = self._correction.names
        change = (total.only(names) / count.clamp(min=1)).sub_(own)
        change.zero_unless_((count > 0) & client.weights.norm().isfinite())  # else the client forgets this round
        self._correction.add(client, change, share=self._shares.item(client.index))
        own.only(names).add_(change)
        total.zero_()

    @override
    def update_server(self) -> None:
        if self.world.clients.cohort:
            with self.world.exchange():
                self.change.start()
                self._correction.start()
                self.outer.step(self.change.wait())
                self._control.only(self._correction.names).add_(self._correction.wait())
