"""Federated averaging, with FedProx, FedOpt and personal layers."""

from typing import Annotated, Any

import lightning.pytorch as pl
from typing_extensions import override

from lightning_dopt import arguments
from lightning_dopt.arguments import Count, Flag, NotNegative, OptimizerFactory, Patterns, declared, one_of
from lightning_dopt.base import Batch, Gradients, Worker, WorkerStrategy
from lightning_dopt.partitions import PartitionLike, Share


@declared
class FedAvg(WorkerStrategy):
    """A cohort of clients trains from the server's model c, which then moves to their mean (McMahan et al. 2017).

    A round is one Lightning step and one epoch. ``workers`` is the number of clients. ``compression`` applies to
    x − c.

    Args:
        workers_per_round: The clients drawn for a round. ``None`` takes all.
        local_epochs: A client's passes over its shard in a round; one by default.
        local_steps: Its batches in a round instead, going on where it stopped.
        weighting: ``"samples"`` weighs clients by the size of their shards, ``"uniform"`` equally.
        aggregate: Glob patterns of the only entries that come back. A client's other changes are dropped.
        personal: Glob patterns of the entries that stay with their client (FedPer, FedBN).
        server_optimizer: A callable from parameters to the optimizer that steps c with the gradient c − mean.
        server_data: A fraction of the training set, or indices, on which the server trains before each round.
        proximal_mu: Adds μ(x − c) to a client's gradient (FedProx).
        reset_optimizer: Whether a client starts each round with fresh optimizer state.
        partition: The clients' shards.

    Example::

        Trainer(strategy=FedAvg(workers=100, workers_per_round=10, partition=Dirichlet(0.3)), max_epochs=50)
    """

    workers_per_round: Count | None = None
    local_epochs: Count | None = None
    local_steps: Count | None = None
    weighting: Annotated[str, one_of("samples", "uniform")] = "samples"
    aggregate: Patterns | None = None
    personal: Patterns | None = None
    server_optimizer: OptimizerFactory | None = None
    server_data: Share | None = None
    proximal_mu: NotNegative = 0.0
    reset_optimizer: Flag = True
    partition: PartitionLike = "iid"

    def __init__(self, **common: Any) -> None:
        super().__init__(**common)
        if self.local_epochs and self.local_steps:
            raise ValueError("Pass `local_epochs` or `local_steps`, not both.")
        if self.aggregate == []:
            raise ValueError("`aggregate` is empty, so nothing would come back to the server. `None` takes everything.")
        self._check_cohort(self.workers)

    def _check_cohort(self, workers: int | None) -> None:
        if workers is not None and (self.workers_per_round or 0) > workers:
            raise ValueError(f"`workers_per_round={self.workers_per_round}` is more than the {workers} `workers`.")

    @override
    def check_setup(self, trainer: pl.Trainer, workers: int) -> None:
        self._check_cohort(workers)
        arguments.matching("aggregate", self.aggregate or [], trainer.lightning_module)
        arguments.matching("personal", self.personal or [], trainer.lightning_module)

    @override
    def start(self) -> None:
        clients = self.world.clients
        clients.keep(personal=self.personal or [], optimizer=not self.reset_optimizer, weight=self._weight_of)
        self._outer = self.world.optimizer("outer", self.server_optimizer, clients.server.weights)
        self._change = self.world.mean("change", only=self.aggregate)

    def _weight_of(self, client: int) -> int:
        return self.world.clients.samples(client) if self.weighting == "samples" else 1

    @override
    def choose_cohort(self, round: int) -> dict[int, int]:
        world, passes = self.world, self.local_epochs or 1
        random = world.numpy_generator("cohort", round)
        cohort = random.choice(world.size, self.workers_per_round or world.size, replace=False).tolist()
        return {client: self.local_steps or passes * world.clients.batches(client) for client in cohort}

    @override
    def local_update(self, batch: Batch) -> None:
        clients = self.world.clients
        if self.server_data is not None:
            clients.train_server()
        total = sum(map(self._weight_of, clients.cohort))
        for client in clients.train():
            share = self._weight_of(client.index) / total
            self._change.add(client, client.weights, origin=clients.server.weights, share=share)
        with self.world.exchange():
            self._outer.step(self._change.start().wait())

    @override
    def adjust_gradients(self, worker: Worker, gradients: Gradients) -> None:
        server = self.world.clients.server
        if self.proximal_mu and worker.index != server.index:
            gradients.add_(worker.weights, alpha=self.proximal_mu, origin=server.weights)

    @override
    def describe(self) -> list[str]:
        work = f"{self.local_steps} batches" if self.local_steps else f"{self.local_epochs or 1} pass(es)"
        return [f"a round: {self.workers_per_round or self.world.size:,} clients, {work} each"]
