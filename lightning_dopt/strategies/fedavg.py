"""Federated averaging, with FedProx, FedOpt, personal layers and robust aggregation."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

import lightning.pytorch as pl
import numpy as np
from typing_extensions import override

from lightning_dopt import arguments
from lightning_dopt.aggregators import AggregatorLike
from lightning_dopt.arguments import Count, Flag, NotNegative, OptimizerFactory, Patterns, declared, one_of, within
from lightning_dopt.base import Batch, Gradients, Mean, Worker, WorkerStrategy, for_all_workers
from lightning_dopt.partitions import PartitionLike, Share


@declared
class FedAvg(WorkerStrategy):
    """A cohort of clients trains from the server's model c, which then moves to their mean (McMahan et al. 2017).

    A round is one Lightning step and one epoch. ``workers`` is the number of clients. ``compression`` applies to
    x − c. A subclass can replace one part of the round, with the exchange ``change`` and the optimizer ``outer``.

    Args:
        workers_per_round: The clients drawn for a round, without replacement. ``None`` takes all.
        cohort: Chooses them instead. It gets the round, counted from 0, and a NumPy generator, and returns distinct
            clients' numbers. It must give the same answer on every process.
        dropout: The chance that a drawn client does not report. If none does, c stays as it is.
        local_epochs: A client's passes over its shard in a round; one by default.
        local_steps: Its batches in a round instead, going on where it stopped.
        weighting: ``"samples"`` weighs clients by the size of their shards, ``"uniform"`` equally.
        aggregator: Takes the place of the mean, as ``Median()`` does.
        aggregate: Glob patterns on ``state_dict`` names. Only these entries come back, and a client's other changes
            are dropped.
        personal: Glob patterns of the entries that stay with their client (FedPer, FedBN).
        server_optimizer: A callable from parameters to the optimizer that steps c with the gradient c − mean. SGD
            with momentum gives FedAvgM, and Adam gives FedAdam.
        server_data: A fraction of the training set, or indices, on which the server trains before each round. The
            clients do not get these samples.
        proximal_mu: Adds μ(x − c) to a client's gradient (FedProx).
        reset_optimizer: Whether a client starts each round with fresh optimizer state.
        partition: The clients' shards.

    Example::

        Trainer(strategy=FedAvg(workers=100, workers_per_round=10, partition=Dirichlet(0.3)), max_epochs=50)
    """

    workers_per_round: Count | None = None
    cohort: Annotated[Callable[[int, np.random.Generator], Any], arguments.function] | None = None
    dropout: Annotated[float, within("[0, 1]")] = 0.0
    local_epochs: Count | None = None
    local_steps: Count | None = None
    weighting: Annotated[str, one_of("samples", "uniform")] = "samples"
    aggregator: AggregatorLike | None = None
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
        if self.cohort and self.workers_per_round:
            raise ValueError("Pass `cohort` or `workers_per_round`, not both.")
        if self.aggregate == []:
            raise ValueError("`aggregate` is empty, so nothing would come back to the server. `None` takes everything.")
        self._check_cohort(self.workers)

    def _check_cohort(self, workers: int | None) -> None:
        if workers is not None and (self.workers_per_round or 0) > workers:
            raise ValueError(f"`workers_per_round={self.workers_per_round}` is more than the {workers} `workers`.")
        size = self.workers_per_round or workers
        fewest = self.aggregator.fewest_clients if self.aggregator else 1
        if size is not None and size < fewest:
            raise ValueError(f"{self.aggregator!r} needs at least {fewest} clients in a round, and there are {size}.")

    @override
    def check_setup(self, trainer: pl.Trainer, workers: int) -> None:
        self._check_cohort(workers)
        arguments.matching("aggregate", self.aggregate or [], trainer.lightning_module)
        arguments.matching("personal", self.personal or [], trainer.lightning_module)

    @override
    def start(self) -> None:
        clients = self.world.clients
        clients.keep(personal=self.personal or [], optimizer=not self.reset_optimizer, weight=self._weight_of)
        self.outer = self.world.optimizer("outer", self.server_optimizer, clients.server.weights)
        self.change = self.declare_change()

    def declare_change(self) -> Mean:
        """The exchange that brings the clients' x − c to the server."""
        return self.world.mean("change", only=self.aggregate, aggregator=self.aggregator)

    def _weight_of(self, client: int) -> int:
        return self.world.clients.samples(client) if self.weighting == "samples" else 1

    def draw_cohort(self, round: int) -> list[int]:
        """The clients that are asked to train."""
        size = self.world.size
        random = self.world.numpy_generator("cohort", round)
        if self.cohort is not None:
            return arguments.distinct_below("What `cohort` returns", self.cohort(round, random), size)
        return random.choice(size, self.workers_per_round or size, replace=False).tolist()

    @override
    def usual_cohort(self, workers: int) -> int | None:
        takes_all = self.cohort is None and type(self).draw_cohort is FedAvg.draw_cohort
        return self.workers_per_round or (workers if takes_all else None)

    @override
    def choose_cohort(self, round: int) -> Mapping[int, int] | list[Mapping[int, int]]:
        world = self.world
        passes = self.local_epochs or 1
        drawn = sorted(self.draw_cohort(round))
        if self.dropout:
            chances = world.numpy_generator("dropout", round).random(len(drawn))
            drawn = [client for client, chance in zip(drawn, chances, strict=True) if chance >= self.dropout]
        return {client: self.local_steps or passes * world.clients.batches(client) for client in drawn}

    @override
    def local_update(self, batch: Batch) -> None:
        clients = self.world.clients
        if self.server_data is not None:
            clients.train_server()
        total = sum(map(self._weight_of, clients.cohort))
        if getattr(self.collect, "__func__", None) is FedAvg.collect:
            for group in clients.train_together():
                shares = [self._weight_of(client.index) / total for client in group]
                self.change.add_all(group, [client.weights for client in group], clients.server.weights, shares)
        else:
            for client in clients.train():
                self.collect(client, self._weight_of(client.index) / total)
        self.update_server()

    def collect(self, client: Worker, share: float) -> None:
        """Take in a client that has just trained. ``share`` is its weight in the cohort's mean."""
        self.change.add(client, client.weights, origin=self.world.clients.server.weights, share=share)

    def update_server(self) -> None:
        """End the round."""
        if self.world.clients.cohort:
            with self.world.exchange():
                self.outer.step(self.change.start().wait())

    @property
    @override
    def adjusts_gradients(self) -> bool:  # type: ignore[override]
        is_own = getattr(self.adjust_gradients, "__func__", None) is FedAvg.adjust_gradients
        return bool(self.proximal_mu) or not is_own

    @override
    @for_all_workers
    def adjust_gradients(self, worker: Worker, gradients: Gradients) -> None:
        if self.proximal_mu and worker.index != (server := self.world.clients.server).index:
            gradients.add_(worker.weights, alpha=self.proximal_mu, origin=server.weights)

    @override
    def describe(self) -> list[str]:
        work = f"{self.local_steps} batches" if self.local_steps else f"{self.local_epochs or 1} pass(es)"
        who = "the chosen" if self.cohort else f"{self.workers_per_round or self.world.size:,}"
        return [f"a round: {who} clients, {work} each"]
