"""Who takes from whom in one exchange with neighbours."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from lightning_dopt._engine.comm.layout import Layout
from lightning_dopt._engine.exchanges.mixing import Pattern
from lightning_dopt._seeds import Seeds, Stream
from lightning_dopt.topologies import Topology


@dataclass
class Routes:
    """One mixing matrix, as this process sees it."""

    takes: dict[int, tuple[list[int], list[float]]]
    """For each group led here, the others that it takes from in ascending order, and their weights."""
    sends: dict[int, list[int]]
    """For each peer process, the groups that go to it."""
    receives: dict[int, list[int]]
    edges: int
    degree: int
    """Of the whole graph: the most edges that leave one group, or that reach one."""
    patterns: list[Pattern] | None = None
    """``takes`` as tensors, once they have been needed."""

    @classmethod
    def of(cls, matrix: sparse.csr_array, layout: Layout, labels: np.ndarray | None = None) -> "Routes":
        edges = matrix.tocoo()
        takers, givers = (edges.row, edges.col) if labels is None else (labels[edges.row], labels[edges.col])
        takes: dict[int, tuple[list[int], list[float]]] = {}
        sends: dict[int, set[int]] = {}
        receives: dict[int, set[int]] = {}
        for taker, giver, weight in sorted(zip(takers.tolist(), givers.tolist(), edges.data.tolist(), strict=True)):
            if taker == giver or weight == 0:
                continue
            target = layout.leader_of(taker)
            source = layout.leader_of(giver)
            if target == layout.rank:
                groups, weights = takes.setdefault(taker, ([], []))
                groups.append(giver)
                weights.append(weight)
                if source != target:
                    receives.setdefault(source, set()).add(giver)
            elif source == layout.rank:
                sends.setdefault(target, set()).add(giver)
        outgoing, incoming = ({peer: sorted(groups) for peer, groups in side.items()} for side in (sends, receives))
        used = (takers != givers) & (edges.data != 0)
        degree = max(np.bincount(ends[used], minlength=1).max() for ends in (takers, givers))
        return cls(takes, outgoing, incoming, int(used.sum()), int(degree))


class Router:
    """The routes of a topology's exchanges. Those that are known to repeat are kept."""

    def __init__(self, topology: Topology, permute: bool, seeds: Seeds) -> None:
        self.topology = topology
        self.permute = permute
        self._seeds = seeds
        self._cycles: dict[int, int | None] = {}
        self._known: dict[tuple[Layout, int], Routes] = {}

    def routes(self, layout: Layout, exchange: int) -> Routes:
        if layout.groups not in self._cycles:
            self._cycles[layout.groups] = self.topology._known_cycle(layout.groups)
        cycle = self._cycles[layout.groups]
        if self.permute or cycle is None:
            random = np.random.default_rng(self._seeds.of(Stream.PERMUTATION, exchange))
            labels = random.permutation(layout.groups) if self.permute else None
            return Routes.of(self.topology._sparse(layout.groups, exchange), layout, labels)
        if (layout, exchange % cycle) not in self._known:
            self._known[layout, exchange % cycle] = Routes.of(self.topology._sparse(layout.groups, exchange), layout)
        return self._known[layout, exchange % cycle]
