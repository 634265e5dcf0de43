"""SCAFFOLD: federated averaging with control variates."""

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from typing_extensions import override

from lightning_dopt.base import Gradients, Worker
from lightning_dopt.strategies.fedavg import FedAvg


class Scaffold(FedAvg):
    """FedAvg in which clients correct their gradients for their drift (Karimireddy et al. 2020). It suits skewed data.

    The server keeps v and each client v_k, which are zero at first. A client's gradient is g + v − v_k. After its
    steps v_k becomes the mean of its own g, and v moves by the sum of those changes over the number of all clients.
    That doubles the traffic. Entries that don't come back to the server are not corrected.

    Example::

        Trainer(strategy=Scaffold(workers=100, workers_per_round=10, partition=Dirichlet(0.1)), max_epochs=50)
    """

    needs_automatic_optimization = True

    @override
    def check_setup(self, trainer: pl.Trainer, workers: int) -> None:
        super().check_setup(trainer, workers)
        if any(isinstance(each, torch.optim.LBFGS) for each in trainer.optimizers):
            raise ValueError("Scaffold shifts the gradient, and LBFGS needs it to fit the loss. Use SGD or Adam.")
        if self.aggregator is not None:
            rank_zero_warn(
                "Under Scaffold, the `aggregator` does not cover the controls, so a client with faulty gradients can"
                " still steer all the others. Use FedAvg against such clients."
            )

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
        count = self._counts.pop(client.index)
        own = self._own[client]
        total = self._sums[client]
        names = self._correction.names
        change = (total.only(names) / count.clamp(min=1)).sub_(own).zero_unless_(count > 0)
        self._correction.add(client, change, share=1 / self.world.size)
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
