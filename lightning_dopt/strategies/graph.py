"""What the rules of gossip have in common."""

from typing import Any

from lightning_dopt.arguments import Flag, declared
from lightning_dopt.base import Neighbours, WorkerStrategy
from lightning_dopt.codecs import TopK
from lightning_dopt.topologies import Topology, TopologyLike


def graph_for(strategy: WorkerStrategy, topology: TopologyLike, directed: bool = False) -> Topology:
    """A strategy's ``topology`` argument, checked. A graph of a fixed size gives ``workers`` its default."""
    size = strategy.group_size
    if not isinstance(size, int):
        return Topology.of(topology, None, directed)
    graph = Topology.of(topology, strategy.workers and strategy.workers // size, directed)
    if strategy.workers is None and graph.workers:
        strategy.workers = graph.workers * size
    return graph


@declared
class GraphStrategy(WorkerStrategy):
    """Workers that send their weights along the edges of a graph. ``compression`` applies to what they send.

    Args:
        topology: A name (ring, meshgrid, torus, exponential, star, complete, one_peer, base2, none), a doubly
            stochastic matrix, a list of them to use in turn, or a ``Topology`` such as ``Graph``.
        permute: Relabel the workers at random for each exchange.
        mix_buffers: With ``False``, each worker keeps its own buffers, such as BatchNorm's statistics.
    """

    permute: Flag = False
    mix_buffers: Flag = True

    takes_directed_graphs = False

    def __init__(self, topology: TopologyLike = "ring", **common: Any) -> None:
        super().__init__(**common)
        if isinstance(self.compression, TopK):
            raise ValueError(
                f"{type(self).__name__} sends the weights themselves, and `TopK` would leave most of them unmixed for"
                ' good. `ChocoSGD` sends their changes and is made for it; "int8" and "int4" work here.'
            )
        self.topology = graph_for(self, topology, self.takes_directed_graphs)

    def mixing_of_weights(self, period: int = 1) -> Neighbours:
        """Declare the exchange of the weights."""
        return self.world.neighbours(
            "mixing", self.topology, permute=self.permute, buffers=self.mix_buffers, period=period
        )
