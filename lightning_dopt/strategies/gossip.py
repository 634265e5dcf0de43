"""Gossip SGD."""

from collections.abc import Iterator
from typing import Any

import torch
from typing_extensions import override

from lightning_dopt import arguments, topologies
from lightning_dopt._engine.comm.gossip import CompleteMixer, Mixer, Models, Routes
from lightning_dopt._engine.layout import Layout
from lightning_dopt._engine.workers.records import Record, Records, on_host
from lightning_dopt._flat import Vector
from lightning_dopt._lightning.algorithm import Turn
from lightning_dopt._lightning.preflight import size_text
from lightning_dopt._seeds import Stream, numpy_generator
from lightning_dopt.strategies.base import Compression, WorkerStrategy, every
from lightning_dopt.topologies import Topology

_LARGEST_FOR_GAP = 512  # it takes a dense decomposition


class DecentralizedSGD(WorkerStrategy):
    """Each worker steps on its own, and mixes its weights with its neighbours' (D-PSGD, Lian et al. 2017).

    With S the module's own step and W the mixing matrix: x_k ← S_k(x_k) + Σ_j W_kj (x_j − x_k).

    Args:
        topology: A name (ring, meshgrid, torus, exponential, star, complete, one_peer, base2), a doubly stochastic
            matrix, a list of them to use in turn, or a ``Topology``.
        permute: Relabel the workers at random for each exchange.
        period: The steps between exchanges.
        overlap: Send the weights from before the step, so that they travel while it computes. ``False`` steps first,
            then mixes: it stands a higher rate, but waits for the wire.
        compression: ``"bf16"`` or ``"fp16"``, for the weights on the wire.
        group_size: This many consecutive workers share weights and average gradients; or ``"node"``.

    Example::

        Trainer(strategy=DecentralizedSGD(topology="ring", workers=16))
    """

    def __init__(
        self,
        topology: str | list[list[float]] | list[list[list[float]]] | Topology = "ring",
        *,
        permute: bool = False,
        period: int = 1,
        overlap: bool = True,
        compression: Compression = None,
        group_size: int | str = 1,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self._set_links(compression, group_size)
        self.topology = topologies._resolve(topology)
        self.permute = arguments.flag("permute", permute)
        self.period = arguments.count("period", period)
        self.overlap = arguments.flag("overlap", overlap)
        if self.workers is not None and isinstance(self.group_size, int) and type(self.topology) is topologies.Matrices:
            self.topology._check(self.workers // self.group_size)

    @override
    def _check(self, layout: Layout) -> None:
        self.topology._check(layout.groups)

    @override
    def start(self) -> None:
        self._is_complete = type(self.topology) is topologies.Complete
        self._last_mean = self.shared_state("last_mean") if self._is_complete and self.compression else None
        self._known_routes: dict[int, Routes] = {}
        self._under_way: tuple[Mixer | CompleteMixer, Routes] | None = None
        self._run.population.before_restructuring.append(self._abandon)

    @override
    def _train(self, turns: list[Turn], boundary: bool) -> list[Turn]:
        step = self._run.position.step + 1
        if self.overlap and step % self.period == 0 and self._under_way is None:
            with torch.no_grad():
                self._run.exchanges.before_weights()
                self._send(self._models())
        return super()._train(turns, boundary)

    @override
    def after_step(self, step: int) -> None:
        if self._under_way is None and step % self.period == 0:
            self._run.exchanges.before_weights()
            self._send(self._models())
        if self._under_way is not None:
            (mixer, routes), self._under_way = self._under_way, None
            mixer.finish(self._models(), routes)
            self._run.exchanges.after_weights()

    def _models(self) -> Models:
        return {replica.index: (replica.weights, replica.buffers) for replica in self.replicas if replica.leads}

    def _send(self, models: Models) -> None:
        mixer, routes = self._run.population.cached("mixer", self._new_mixer), self._routes()
        mixer.start(models, routes)
        self._under_way = mixer, routes

    def _new_mixer(self) -> Mixer | CompleteMixer:
        run, population = self._run, self._run.population
        arguments = run.transport, population.weights.schema, population.buffers.schema, self.compression
        return CompleteMixer(*arguments, population.layout, self._last_mean) if self._is_complete else Mixer(*arguments)

    def _routes(self) -> Routes:
        if self._is_complete:
            return Routes({}, {}, {})
        layout, exchange = self._run.population.layout, self._run.position.step // self.period
        cycle = self.topology._known_cycle(layout.groups)
        if self.permute or cycle is None:
            random = numpy_generator(self._run.seed, Stream.PERMUTATION, exchange)
            labels = random.permutation(layout.groups) if self.permute else None
            return Routes.of(self.topology._sparse(layout.groups, exchange), layout, labels)
        if exchange % cycle not in self._known_routes:
            self._known_routes[exchange % cycle] = Routes.of(self.topology._sparse(layout.groups, exchange), layout)
        return self._known_routes[exchange % cycle]

    @override
    def _settle(self) -> None:
        if self._under_way is not None:
            self._under_way[0].wait()

    def _abandon(self) -> None:
        """The model was changed in mid-accumulation, so what was sent is stale. The next batch sends again."""
        self._under_way = None

    @override
    def _export(self, records: Records, gradients: bool) -> Iterator[tuple[int, Record]]:
        for worker, record in super()._export(records, gradients):
            if self._under_way is not None and "replica" in record:
                weights, buffers = self._under_way[0].sent(worker // self._run.layout.group_size)
                record["sent"] = on_host(weights.named | buffers.named)
            yield worker, record

    @override
    def _import(self, records: Records, saved: dict[int, Record]) -> None:
        super()._import(records, saved)
        if "sent" in saved[0]:
            sent = {group: saved[group * self._run.layout.group_size]["sent"] for group in self._models()}

            def as_sent(group: int, vector: Vector) -> Vector:
                return Vector(vector.schema).load(sent[group])

            self._send({g: (as_sent(g, weights), as_sent(g, b)) for g, (weights, b) in self._models().items()})

    @override
    def _first_exchange(self) -> int:
        return self.period

    @override
    def _describe(self) -> list[str]:
        graph, n = f"graph: {self.topology!r}{', permuted' * self.permute}", self._groups
        if n <= _LARGEST_FOR_GAP:
            graph += f", spectral gap {self.topology.spectral_gap(n):.4f}"
        if self._is_complete:
            return [graph, *self._describe_average(self.period)]
        sent = sum(map(len, self._routes().sends.values())) * self._model_bytes()
        traffic = f"{size_text(self._model_bytes())} to each neighbour, {size_text(sent)} over the network"
        return [graph, f"bytes per exchange: {traffic}, {every(self.period)}"]
