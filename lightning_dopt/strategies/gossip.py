"""Gossip SGD."""

from typing import Any

from typing_extensions import override

from lightning_dopt.arguments import Count, Flag, declared
from lightning_dopt.base import Batch, WorkerStrategy
from lightning_dopt.codecs import TopK
from lightning_dopt.topologies import Topology, TopologyLike


@declared
class DecentralizedSGD(WorkerStrategy):
    """Each worker steps on its own, and mixes its weights with its neighbours' (D-PSGD, Lian et al. 2017).

    With S the module's own step and W the mixing matrix: x_k ← S_k(x_k) + Σ_j W_kj (x_j − x_k). ``compression``
    applies to the weights.

    Args:
        topology: A name (ring, meshgrid, torus, exponential, star, complete, one_peer, base2), a doubly stochastic
            matrix, a list of them to use in turn, or a ``Topology``.
        permute: Relabel the workers at random for each exchange.
        period: The steps between exchanges.
        overlap: Send the weights from before the step, so that they travel while it computes. ``False`` steps first,
            then mixes: it stands a higher rate, but waits for the wire.

    Example::

        Trainer(strategy=DecentralizedSGD(topology="ring", workers=16))
    """

    permute: Flag = False
    period: Count = 1
    overlap: Flag = True

    def __init__(self, topology: TopologyLike = "ring", **common: Any) -> None:
        super().__init__(**common)
        if isinstance(self.compression, TopK):
            raise ValueError(
                "DecentralizedSGD sends the weights themselves, and `TopK` would leave most of them unmixed for good."
                ' `ChocoSGD` sends their changes and is made for it; "int8" and "int4" work here.'
            )
        nodes = self.workers // self.group_size if self.workers and isinstance(self.group_size, int) else None
        self.topology = Topology.of(topology, nodes)

    @override
    def start(self) -> None:
        self._mixing = self.world.neighbours("mixing", self.topology, permute=self.permute, period=self.period)

    @override
    def local_update(self, batch: Batch) -> None:
        if self.overlap:
            self._send_if_due(batch.step)
        batch.train()

    @override
    def after_step(self, step: int) -> None:
        self._send_if_due(step)
        if self._mixing.in_flight:
            self._mixing.add_to([worker.weights for worker in self.world.workers])
            self.world.end_exchange()

    def _send_if_due(self, step: int) -> None:
        if step % self.period == 0 and not self._mixing.in_flight:
            self.world.begin_exchange()
            self._mixing.start([worker.weights for worker in self.world.workers])
