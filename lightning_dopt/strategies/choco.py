"""Gossip with compressed differences."""

import zlib
from typing import Annotated, Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_warn
from typing_extensions import override

from lightning_dopt.arguments import declared, within
from lightning_dopt.base import Batch, WorkerStrategy
from lightning_dopt.codecs import Compression, TopK
from lightning_dopt.strategies.graph import graph_for
from lightning_dopt.topologies import TopologyLike


@declared
class ChocoSGD(WorkerStrategy):
    """Gossip that stands any compression, since only changes travel (Koloskova et al. 2019).

    Each worker has a public copy x̂, which its neighbours know. With x from before the step, x̂_k ← x̂_k + Q(x_k − x̂_k),
    and then x_k ← S_k(x_k) + γ Σ_j W_kj (x̂_j − x̂_k). Only the Q travels, behind the step.

    Args:
        topology: As for ``DecentralizedSGD``, but the graph must not change with time.
        compression: The Q of the rule.
        gamma: The γ of the rule, in (0, 1]. The less that ``compression`` keeps, the smaller it must be.

    Example::

        Trainer(strategy=ChocoSGD(topology="ring", compression=TopK(1 / 32), gamma=0.2, workers=16))
    """

    compression: Compression = "TopK(1/32)"
    gamma: Annotated[float, within("(0, 1]")] = 0.2

    def __init__(self, topology: TopologyLike = "ring", **common: Any) -> None:
        super().__init__(**common)
        self.topology = graph_for(self, topology)
        if self.workers and isinstance(self.group_size, int):
            self._check_graph(self.workers // self.group_size)

    def _check_graph(self, nodes: int) -> None:
        if self.topology.cycle(nodes) > 1:
            raise ValueError(
                f"ChocoSGD needs a fixed graph, since neighbours keep track of each other, and"
                f' `topology={self.topology!r}` changes with time. Use "ring", "torus" or "exponential", or'
                ' `DecentralizedSGD` with "int4".'
            )

    @override
    def check_setup(self, trainer: pl.Trainer, workers: int) -> None:
        if isinstance(self.compression, TopK) and self.compression.fraction <= 0.1 and self.gamma >= 0.4:
            rank_zero_warn(
                f"ChocoSGD may diverge with `gamma={self.gamma}` under {self.compression!r}. On Fashion-MNIST,"
                " TopK(1/32) reaches 85% at `gamma=0.2`, and less than half of that at 0.5."
            )

    @override
    def start(self) -> None:
        world = self.world
        self._check_graph(world.size)
        self._public = world.per_worker("public")
        self._pulls = world.per_worker("pull", like="change")  # Σ_j W_kj (x̂_j − x̂_k), kept up to date
        self._mixing = world.neighbours("mixing", self.topology, copies=self._public)
        self._graph = zlib.crc32(self.topology.matrix(world.size).double().numpy().round(9).tobytes())
        self._pulled_over = world.shared_values("graph", crc=self._graph)

    @override
    def after_resume(self) -> None:
        if self.world.fresh_workers:
            self._pulled_over.crc = None

    @override
    def local_update(self, batch: Batch) -> None:
        if not self._mixing.in_flight:
            if self._pulled_over.crc != self._graph:
                self._start_afresh()
            self.world.begin_exchange()
            self._mixing.start([worker.weights for worker in self.world.workers])
        batch.train()

    def _start_afresh(self) -> None:
        """On another graph, or without one worker's copy, the pulls would stay wrong. Equal copies pull nobody."""
        if self._pulled_over.crc is not None:
            rank_zero_warn(
                "The `topology` has changed, so ChocoSGD's public copies start again from the workers' mean."
            )
        mean = self.world.exact_mean([worker.weights for worker in self.world.workers])
        for public, pull in zip(self._public, self._pulls, strict=True):
            public.copy_(mean)
            pull.zero_()
        self._pulled_over.crc = self._graph

    @override
    def after_step(self, step: int) -> None:
        self._mixing.add_to(self._pulls)
        for weights, pull in self.world.each([worker.weights for worker in self.world.workers], self._pulls):
            weights.add_(pull, alpha=self.gamma)
        self.world.end_exchange()
