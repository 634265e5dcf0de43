"""Stochastic gradient push: gossip on directed graphs."""

from typing import Any

import numpy as np
from typing_extensions import override

from lightning_dopt.arguments import Count, Flag, declared
from lightning_dopt.strategies.graph import GraphStrategy
from lightning_dopt.topologies import TopologyLike


@declared
class PushSumSGD(GraphStrategy):
    """Gossip on any strongly connected directed graph (Assran et al. 2019). A worker sends only along its own edges.

    P's columns sum to one, and worker k has a mass w_k beside its weights z_k. With S the module's own step:
    u_k = Σ_j P_kj w_j z_j + (S_k(z_k) − z_k), w_k ← Σ_j P_kj w_j and z_k ← u_k / w_k. The consensus is Σ w_k z_k / n.

    Args:
        topology: A directed ``Graph`` or a networkx ``DiGraph``, in which a worker gives equal shares to itself and to
            those that it sends to. A matrix whose columns sum to one, or a topology of gossip, is P itself.
        period: The steps between exchanges.
        same_start: With ``False``, each worker draws its trainable weights anew, through ``reset_parameters``.

    Example::

        Trainer(strategy=PushSumSGD(topologies.Graph([(0, 1), (1, 2), (2, 0), (0, 2)], directed=True)))
    """

    period: Count = 1
    same_start: Flag = True

    takes_directed_graphs = True

    def __init__(self, topology: TopologyLike, **common: Any) -> None:
        super().__init__(topology, **common)

    @override
    def start(self) -> None:
        world = self.world
        self._mixing = self.mixing_of_weights(self.period)
        # On a balanced graph every mass stays one, and this is DecentralizedSGD.
        self._before = None if self.topology.is_balanced else world.per_worker("before")
        if self._before is not None:
            self._state = world.shared_values(f"masses of {world.size}", masses=[1.0] * world.size)
            world.weigh_workers(self._state.masses)

    @override
    def before_step(self, step: int) -> None:
        weights = [worker.weights for worker in self.world.workers]
        if self._before is not None:
            for before, z in self.world.each(self._before, weights):
                before.copy_(z)
        if step % self.period == 0 and not self._mixing.in_flight:
            self.world.begin_exchange()
            self._mixing.start(weights, masses=None if self._before is None else self._state.masses)

    @override
    def after_step(self, step: int) -> None:
        world = self.world
        if self._before is not None:
            if self._mixing.in_flight:
                self._state.masses = self._mixing.spread(self._state.masses).tolist()
                world.weigh_workers(self._state.masses)
            for worker, undone in zip(world.workers, self._shares_to_undo(), strict=True):
                worker.weights.lerp_(self._before[worker], undone)
        if self._mixing.in_flight:
            self._mixing.add_to([worker.weights for worker in world.workers])
            world.end_exchange()

    def _shares_to_undo(self) -> list[float]:
        """Of each worker's own step, which counts 1 / w_k times."""
        return (1 - 1 / np.take(self._state.masses, [worker.index for worker in self.world.workers])).tolist()
