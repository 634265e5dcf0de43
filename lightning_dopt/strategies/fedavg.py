"""Federated averaging, with FedProx, FedOpt and personal layers."""

import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_dopt import arguments
from lightning_dopt._engine.data.rounds import Round, RoundSource, spread
from lightning_dopt._engine.data.sources import Context, Source
from lightning_dopt._engine.layout import Layout
from lightning_dopt._engine.workers.aggregation import Aggregator, FrozenChanges
from lightning_dopt._engine.workers.clients import Clients, entries_matching
from lightning_dopt._engine.workers.outer import OuterOptimizer
from lightning_dopt._engine.workers.records import Record, Records
from lightning_dopt._flat import Vector
from lightning_dopt._lightning.algorithm import Turn
from lightning_dopt._lightning.federation import Report, stand_in_for_idle, train_seated
from lightning_dopt._lightning.preflight import size_text
from lightning_dopt._seeds import Stream, numpy_generator
from lightning_dopt.partitions import index_list
from lightning_dopt.strategies.base import Compression, PartitionLike, WorkerStrategy


class FedAvg(WorkerStrategy):
    """A cohort of clients trains from the server's model c, which then moves to their mean (McMahan et al. 2017).

    A round is one Lightning step and one epoch. ``workers`` is the number of clients.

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
        compression: ``"bf16"`` or ``"fp16"``, for x − c on the wire.
        partition: The clients' shards.

    Example::

        Trainer(strategy=FedAvg(workers=100, workers_per_round=10, partition=Dirichlet(0.3)), max_epochs=50)
    """

    _counts_rounds = True

    def __init__(
        self,
        *,
        workers_per_round: int | None = None,
        local_epochs: int | None = None,
        local_steps: int | None = None,
        weighting: str = "samples",
        aggregate: list[str] | None = None,
        personal: list[str] | None = None,
        server_optimizer: Callable[[Iterable], Optimizer] | None = None,
        server_data: float | list[int] | None = None,
        proximal_mu: float = 0.0,
        reset_optimizer: bool = True,
        compression: Compression = None,
        partition: PartitionLike = "iid",
        **common: Any,
    ) -> None:
        super().__init__(partition="iid" if partition is None else partition, **common)
        self._set_links(compression)
        self.workers_per_round = arguments.optional_count("workers_per_round", workers_per_round)
        self.local_epochs = arguments.optional_count("local_epochs", local_epochs)
        self.local_steps = arguments.optional_count("local_steps", local_steps)
        if self.local_epochs and self.local_steps:
            raise ValueError("Pass `local_epochs` or `local_steps`, not both.")
        self.weighting = arguments.choice("weighting", weighting, ["samples", "uniform"])
        self.aggregate = None if aggregate is None else arguments.patterns("aggregate", aggregate)
        if self.aggregate == []:
            raise ValueError("`aggregate` is empty, so nothing would come back to the server. `None` takes everything.")
        self.personal = arguments.patterns("personal", [] if personal is None else personal)
        self.server_optimizer = server_optimizer
        if server_optimizer is not None:
            arguments.optimizer_factory("server_optimizer", server_optimizer)
        self.server_data: float | list[int] | None = None
        if isinstance(server_data, numbers.Real | str):
            self.server_data = arguments.real("server_data", server_data, "(0, 1)")
        elif server_data is not None:
            self.server_data = index_list("`server_data`", server_data)
        self.proximal_mu = arguments.real("proximal_mu", proximal_mu, "[0, inf)")
        self.reset_optimizer = arguments.flag("reset_optimizer", reset_optimizer)
        self._check_cohort(self.workers)

    def _check_cohort(self, workers: int | None) -> None:
        if workers is not None and (self.workers_per_round or 0) > workers:
            raise ValueError(f"`workers_per_round={self.workers_per_round}` is more than the {workers} `workers`.")

    @override
    def _check(self, layout: Layout) -> None:
        self._check_cohort(layout.workers)
        entries_matching(self._trainer.lightning_module, self.aggregate or [], "aggregate")
        entries_matching(self._trainer.lightning_module, self.personal, "personal")
        limit = self._trainer.limit_train_batches
        if isinstance(limit, float) and 0 < limit < 1:
            raise ValueError(
                "An epoch of FedAvg is a round, so `limit_train_batches` can't be a fraction. Use `local_steps`."
            )

    @override
    def _layout_at(self, layout: Layout, step: int) -> Layout:
        """A process holds one client at a time."""
        return Layout(layout.processes, layout.processes, layout.rank)

    @override
    def _source(self, loader: Any, context: Context) -> Source:
        if self._loaders > 1:
            raise ValueError(
                "FedAvg splits one data set among its clients, so it can't take a CombinedLoader or several loaders."
                " Use a ConcatDataset."
            )
        return RoundSource(loader, context, self.partition, self.server_data, self._next_round)

    @override
    def start(self) -> None:
        population = self._run.population
        self._server = self.shared_state("server")
        self._server_buffers = population.store("server_buffers", "buffers", shared=True).vectors[None]
        self._outer = OuterOptimizer(self.server_optimizer, self._server)
        self._clients = Clients(population, self._fresh_states)
        self._batches_taken: dict[int, int] = {}
        self._homes: dict[int, int] = {}
        """A client that remembers something stays in its process, so that nothing personal travels."""
        self._reports: dict[int, Report] = {}
        self._diverged: list[int] = []

    @property
    def _data(self) -> RoundSource:
        source = self._run.feed.sources[0]
        assert isinstance(source, RoundSource)
        return source

    def _share_of(self, client: int) -> int:
        return self._data.plan.sizes[client] if self.weighting == "samples" else 1

    def _names(self) -> tuple[set[str], set[str]]:
        """The entries that are personal, and those that come back."""
        module = self._trainer.lightning_module
        personal = entries_matching(module, self.personal)
        return personal, entries_matching(module, self.aggregate or ["*"]) - personal

    def _aggregator(self) -> Aggregator:
        model = self._server, self._server_buffers
        return self._run.population.cached(
            "aggregator", lambda: Aggregator(self._run.transport, *model, self._names()[1], self.compression)
        )

    def _next_round(self) -> Round:
        run, plan, limit = self._run, self._data.plan, self._trainer.limit_train_batches
        clients, number = run.layout.workers, run.position.batches
        random = numpy_generator(run.seed, Stream.COHORT, number)
        cohort = sorted(random.choice(clients, self.workers_per_round or clients, replace=False).tolist())
        steps = {k: self.local_steps or (self.local_epochs or 1) * plan.batches_of(k) for k in cohort}
        if isinstance(limit, int):
            steps = {k: min(count, limit) for k, count in steps.items()}
        return Round(steps, spread(steps, self._homes, run.layout.processes), self._batches_taken, number)

    @override
    def _train(self, turns: list[Turn], boundary: bool) -> list[Turn]:
        self._clients.catch_up()
        try:
            if self.server_data is not None:
                self._train_server(turns[0])
            self._train_cohort(self._data.round, turns[0])
            stand_in_for_idle(self._run, turns[0], self._reports)
        finally:
            self._clients.rest(self._server, self._server_buffers)
        return []

    def _train_server(self, shown: Turn) -> None:
        run, seat, written = self._run, self._clients.seat, FrozenChanges(self._run.population.frozen)
        if run.transport.rank == 0:
            self._clients.enter(run.layout.workers, self._server, self._server_buffers)
            train_seated(run, self._data.batches, self._data.server_steps, shown)
            self._clients.leave(set(), keeps_optimizer=True)
            self._server.copy_(seat.replica.weights)
            self._server_buffers.copy_(seat.buffers)
            written.add(seat.replica.written, seat.replica.written, 1)
        run.transport.broadcast([*self._server.tensors, *self._server_buffers.tensors])
        written.apply(run.transport, run.transport.from_first(set(written.changes)))

    def _train_cohort(self, plan: Round, shown: Turn) -> None:
        run, seat, aggregator = self._run, self._clients.seat, self._aggregator()
        personal, returned = run.population.cached("names", self._names)
        total = sum(map(self._share_of, plan.steps))
        reports, held, written = {}, {}, FrozenChanges(run.population.frozen)
        aggregator.begin()
        for client in (k for k in plan.steps if plan.places[k] == run.transport.rank):
            self._clients.enter(client, self._server, self._server_buffers)
            reports[client] = train_seated(run, self._data.batches, plan.steps[client], shown)
            reports[client].remembers = self._clients.leave(personal, keeps_optimizer=not self.reset_optimizer)
            if self.reset_optimizer and any(space.startswith("scheduler") for space, _ in seat.replica.settings):
                rank_zero_warn(
                    "A scheduler that `training_step` steps starts afresh with each client. Step it in"
                    " `on_train_epoch_end`, which runs once a round."
                )
            written.add(seat.replica.written, returned, self._share_of(client) / total)
            weights, buffers = aggregator.returned(seat.replica.weights, seat.buffers)
            if run.exchanges.are_read:
                held[client] = weights.clone(), buffers.clone()
            else:
                aggregator.add(client, weights, buffers, self._share_of(client) / total)

        run.exchanges.before("weights", lambda: {client: weights.named for client, (weights, _) in held.items()})
        for client, (weights, buffers) in held.items():
            aggregator.add(client, weights, buffers, self._share_of(client) / total)
        news = run.transport.from_all(
            ({k: r.on_host() for k, r in reports.items()}, aggregator.first, set(written.changes))
        )
        with torch.no_grad():
            self._outer.step(aggregator.finish([first for _, first, _ in news], len(plan.steps)))
        written.apply(run.transport, {name for _, _, names in news for name in names})
        run.exchanges.after("weights", lambda: {run.layout.workers: self._server.named})
        self._note(plan, {client: report for theirs, _, _ in news for client, report in theirs.items()})

    def _note(self, plan: Round, reports: dict[int, Report]) -> None:
        self._reports = dict(sorted(reports.items()))
        self._diverged = self._diverged or [client for client, report in self._reports.items() if not report.finite]
        self._clients.first_scale = min((r.scale for r in reports.values() if r.scale), default=None)
        for client, steps in plan.steps.items():
            self._batches_taken[client] = self._batches_taken.get(client, 0) + steps
            if reports[client].remembers:
                self._homes[client] = plan.places[client]

    @override
    def _adjust_gradients(self, optimizer: Optimizer) -> None:
        if self.proximal_mu and self.current_worker < self._run.layout.workers:
            self._run.stepper.pull(optimizer, self._server, self.proximal_mu)

    @override
    def _consensus(self) -> tuple[Vector, Vector]:
        weights, buffers = self._server.clone(), self._server_buffers.clone()
        if self.personal:
            personal, _ = self._names()
            entries = {name: tensor for name, tensor in (weights.named | buffers.named).items() if name in personal}
            self._clients.mean_into(entries, self._run.transport, self._run.layout.workers, self._share_of)
        return weights, buffers

    @override
    def _not_finite(self) -> list[int]:
        return self._diverged or ([self._run.layout.workers] if super()._not_finite() else [])

    @override
    def _export(self, records: Records, gradients: bool) -> Iterator[tuple[int, Record]]:
        self._clients.catch_up()
        return iter(self._clients.records.items())

    @override
    def _import(self, records: Records, saved: dict[int, Record]) -> None:
        layout = self._run.layout
        for place, (client, record) in enumerate(sorted(saved.items())):
            self._homes[client] = 0 if client == layout.workers else place % layout.processes
            if self._homes[client] == layout.rank:
                self._clients.adopt(client, record)
        self._clients.rest(self._server, self._server_buffers)

    @override
    def _defaults(self) -> dict[str, Tensor]:
        personal, _ = self._names()
        return {
            name: value for name, value in (self._server.named | self._server_buffers.named).items() if name in personal
        }

    @override
    def state_dict(self) -> dict[str, Any]:
        return {
            "batches_taken": self._batches_taken,
            "outer": self._outer.state_dict(),
            "scale": self._clients.first_scale,
        }

    @override
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._batches_taken = state["batches_taken"]
        self._outer.load_state_dict(state["outer"])
        self._clients.first_scale = state["scale"]

    @override
    def _diagnostics(self) -> dict[str, Any]:
        return {"client_losses": {client: float(report.loss) for client, report in self._reports.items()}}

    @override
    def _copies(self) -> tuple[float, float]:
        return 0, 5 if self.server_optimizer is None else 7

    @override
    def _describe(self) -> list[str]:
        weights, buffers = self._aggregator().schemas
        cohort = self.workers_per_round or self._run.layout.workers
        work = f"{self.local_steps} batches" if self.local_steps else f"{self.local_epochs or 1} pass(es)"
        nbytes = size_text(weights.nbytes(self.compression) + buffers.nbytes())
        return [
            f"a round: {cohort:,} clients, {work} each",
            f"bytes per exchange: an all-reduce of {nbytes}, every round",
        ]
