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
    edges: np.ndarray
    """Of the whole graph: a row of takers, and one of givers."""
    degree: int
    """The most edges that leave one group, or that reach one."""
    patterns: list[Pattern] | None = None
    """``takes`` as tensors, once they have been needed."""

    @classmethod
    def of(cls, matrix: sparse.csr_array, layout: Layout) -> "Routes":
        edges = matrix.tocoo()
        takers, givers = edges.row, edges.col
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
        return cls(takes, outgoing, incoming, np.array([takers[used], givers[used]]), int(degree))


class Router:
    """The routes of a topology's exchanges. Those that are known to repeat are kept."""

    def __init__(self, topology: Topology, permute: bool, seeds: Seeds) -> None:
        self.topology = topology
        self.permute = permute
        self._seeds = seeds
        self._cycles: dict[int, int | None] = {}
        self._matrices: dict[tuple[int, int | None], sparse.csr_array] = {}
        self._known: dict[tuple[Layout, int | None], tuple[list[float] | None, Routes]] = {}

    def _place_in_cycle(self, groups: int, exchange: int) -> int | None:
        if groups not in self._cycles:
            self._cycles[groups] = self.topology._known_cycle(groups)
        cycle = self._cycles[groups]
        return None if cycle is None else exchange % cycle

    def shares(self, groups: int, exchange: int) -> sparse.csr_array:
        """The topology's matrix, under that exchange's labels."""
        place = self._place_in_cycle(groups, exchange)
        if place is None or (groups, place) not in self._matrices:
            self._matrices[groups, place] = self.topology._sparse(groups, exchange)
        matrix = self._matrices[groups, place]
        if not self.permute:
            return matrix
        edges = matrix.tocoo()
        labels = np.random.default_rng(self._seeds.of(Stream.PERMUTATION, exchange)).permutation(groups)
        return sparse.csr_array((edges.data, (labels[edges.row], labels[edges.col])), shape=matrix.shape)

    def routes(self, layout: Layout, exchange: int, masses: list[float] | None = None) -> Routes:
        """With ``masses``, each share is weighed by its giver's, and those that a group takes sum to one."""
        place = None if self.permute else self._place_in_cycle(layout.groups, exchange)
        known = self._known.get((layout, place))
        if place is not None and known is not None and known[0] == masses:
            return known[1]
        matrix = self.shares(layout.groups, exchange)
        if masses is not None:
            weighed = matrix.multiply(np.array(masses))
            matrix = weighed.multiply(1 / weighed.sum(axis=1)[:, None])
        routes = Routes.of(matrix, layout)
        self._known[layout, place] = masses, routes
        return routes
