"""Mixing graphs for gossip.

Row k of a mixing matrix holds what worker k takes from each worker; rows and columns sum to one. In a directed graph,
which is for ``PushSumSGD``, only the columns need to.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from typing_extensions import override

from lightning_dopt import _matrices, arguments
from lightning_dopt._graphs import is_networkx, neighbours_in

__all__ = [
    "Base2",
    "Complete",
    "Exponential",
    "Graph",
    "Matrices",
    "Meshgrid",
    "NoMixing",
    "OnePeer",
    "Ring",
    "Star",
    "Topology",
    "Torus",
]

_Edge = tuple[int, int, float]
_LONGEST_GUESSED_CYCLE = 32


class Topology(ABC):
    """A graph, or a sequence of graphs. Subclass it and write :meth:`matrix`.

    Attributes:
        workers: The number of its nodes, if that is fixed.
        is_balanced: Whether its rows sum to one, as its columns do.
    """

    workers: int | None = None
    is_balanced = True

    @abstractmethod
    def matrix(self, workers: int, exchange: int = 0) -> Tensor:
        """The mixing matrix of the given exchange, counted from 0. It must depend on its arguments alone."""

    def cycle(self, workers: int) -> int:
        """The number of exchanges after which the graphs repeat. By default it is found by trial, up to 32."""
        matrices = [self._sparse(workers, t) for t in range(2 * _LONGEST_GUESSED_CYCLE)]
        for length in range(1, _LONGEST_GUESSED_CYCLE):
            if all((a != b).nnz == 0 for a, b in zip(matrices, matrices[length:], strict=False)):
                return length
        return _LONGEST_GUESSED_CYCLE

    def spectral_gap(self, workers: int) -> float:
        """One minus the second singular value, or eigenvalue if it is not balanced, per exchange over one cycle."""
        length = self.cycle(workers)
        deviation = np.eye(workers) - 1 / workers
        for exchange in range(length):
            deviation = self._sparse(workers, exchange) @ deviation
        contraction = float(
            np.linalg.norm(deviation, 2) if self.is_balanced else abs(np.linalg.eigvals(deviation)).max()
        )
        # The root would blow rounding errors up into a visible figure.
        return 1.0 if contraction < 1e-13 else max(0.0, 1 - contraction ** (1 / length))

    @staticmethod
    def of(topology: Any, workers: int | None = None, directed: bool = False) -> "Topology":
        """The graph that a name, a matrix or a list of matrices stands for. Matrices must fit ``workers``.

        Only if it may be ``directed`` need it not be balanced.
        """
        if isinstance(topology, Topology):
            if not (directed or topology.is_balanced):
                raise ValueError(
                    f"{topology!r} is not balanced, so gossip would favour some workers. Use `PushSumSGD`."
                )
            if workers is not None and type(topology) in (Matrices, Graph):
                topology._check(workers)
            return topology
        if isinstance(topology, str):
            classes = {kind.__name__: kind for kind in NAMES.values()}  # LightningCLI passes those on as strings
            return (classes.get(topology) or NAMES[arguments.choice("topology", topology, NAMES)])()
        if is_networkx(topology):
            return Topology.of(Graph(topology, directed=directed and topology.is_directed()), workers, directed)
        if not isinstance(topology, Sequence | Tensor | np.ndarray):
            hint = ' For no mixing, pass "none".' if topology is None else _matrices.TO_GRAPH
            raise TypeError(
                f"`topology` must be a name, a matrix, a list of matrices or a Topology, not {topology!r}.{hint}"
            )
        depth = 0
        first = topology
        while isinstance(first, Sequence) and not isinstance(first, str) and first:
            depth += 1
            first = first[0]
        matrices: Any = topology if depth + getattr(first, "ndim", 0) in (0, 3) else [topology]
        return Topology.of(Matrices(matrices, directed), workers, directed)

    def _sparse(self, workers: int, exchange: int) -> sparse.csr_array:
        name = f"The matrix of {type(self).__name__} for exchange {exchange}"
        return _matrices.sized(
            _matrices.stochastic(self.matrix(workers, exchange), name, not self.is_balanced), workers, name
        )

    def _known_cycle(self, workers: int) -> int | None:
        """The cycle, where it is no guess, so that the matrices can be kept."""
        return None

    def _check(self, workers: int) -> None:
        _matrices.require_connected([self._sparse(workers, t) for t in range(self.cycle(workers))])

    def __repr__(self) -> str:
        return next((name for name, kind in NAMES.items() if kind is type(self)), type(self).__name__)


class _Graph(Topology):
    """A graph given by its edges, so that thousands of workers need no dense matrix."""

    directed = False

    @abstractmethod
    def _edges(self, n: int, exchange: int) -> Iterable[_Edge]:
        """(taker, giver, weight). Weights of coinciding edges add up, and the rest stays on self."""

    def _from_edges(self, workers: int, exchange: int) -> sparse.csr_array:
        workers = arguments.count("workers", workers)
        exchange = arguments.count("exchange", exchange, 0)
        edges = np.array([edge for edge in self._edges(workers, exchange) if edge[0] != edge[1]]).reshape(-1, 3)
        others = sparse.csr_array((edges[:, 2], edges[:, :2].T.astype(int)), shape=(workers, workers))
        return sparse.csr_array(others + sparse.diags_array(1 - others.sum(axis=0 if self.directed else 1)))

    @override
    def matrix(self, workers: int, exchange: int = 0) -> Tensor:
        return torch.from_numpy(self._from_edges(workers, exchange).toarray())

    @override
    def cycle(self, workers: int) -> int:
        return self._cycle(workers) if self._is_stock() else super().cycle(workers)

    @override
    def _sparse(self, workers: int, exchange: int) -> sparse.csr_array:
        return self._from_edges(workers, exchange) if self._is_stock() else super()._sparse(workers, exchange)

    @override
    def _known_cycle(self, workers: int) -> int | None:
        return self._cycle(workers) if self._is_stock() else None

    @override
    def _check(self, workers: int) -> None:
        if not self._is_stock():
            super()._check(workers)

    def _cycle(self, n: int) -> int:
        return 1

    def _is_stock(self) -> bool:
        return type(self).matrix is _Graph.matrix


class Ring(_Graph):
    """A third on self and on each of k ± 1."""

    @override
    def _edges(self, n: int, exchange: int) -> Iterable[_Edge]:
        return ((k, (k + side) % n, 1 / 3) for k in range(n) for side in (-1, 1))


def _grid_neighbours(n: int, wrap: bool) -> list[list[int]]:
    rows = max(r for r in range(1, math.isqrt(n) + 1) if n % r == 0)
    columns = n // rows
    return [
        [
            r % rows * columns + c % columns
            for r, c in ((row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1))
            if wrap or (0 <= r < rows and 0 <= c < columns)
        ]
        for row in range(rows)
        for column in range(columns)
    ]


class Meshgrid(_Graph):
    """The squarest grid, without wrap-around. An edge weighs 1 / (1 + the larger degree)."""

    @override
    def _edges(self, n: int, exchange: int) -> Iterable[_Edge]:
        return _metropolis(_grid_neighbours(n, wrap=False))


def _metropolis(near: Sequence[Sequence[int]]) -> Iterable[_Edge]:
    return ((k, j, 1 / (1 + max(len(near[k]), len(near[j])))) for k in range(len(near)) for j in near[k])


class Graph(_Graph):
    """Any connected graph. An edge weighs 1 / (1 + the larger degree), and the rest is on self.

    Args:
        graph: A networkx graph, an adjacency matrix of 0 and 1, or a list of edges. Labels that are the integers from
            0 to n − 1 are the workers' numbers, and any others are numbered in the graph's order of nodes.
        workers: The number of nodes, if it is to be checked.
        directed: An edge (j, k), or entry [j, k] of a matrix, then means that j sends to k. A worker gives equal shares
            to itself and to those that it sends to.
    """

    def __init__(self, graph: Any, workers: int | None = None, directed: bool = False) -> None:
        self.directed = arguments.flag("directed", directed)
        self._near = neighbours_in(
            graph, None if workers is None else arguments.size("workers", workers), self.directed
        )
        self.workers = len(self._near)
        self.is_balanced = _matrices.is_balanced(self._from_edges(self.workers, 0))
        self._check(self.workers)

    @override
    def _edges(self, n: int, exchange: int) -> Iterable[_Edge]:
        if n != self.workers:
            raise ValueError(
                f"The graph has {self.workers} nodes, but there are {n} workers (or groups, with `group_size`). Pass"
                f" `workers={self.workers}`."
            )
        if self.directed:
            return ((k, j, 1 / (1 + len(takers))) for j, takers in enumerate(self._near) for k in takers)
        return _metropolis(self._near)

    @override
    def _check(self, workers: int) -> None:
        _matrices.require_connected([self._sparse(workers, 0)])

    def __repr__(self) -> str:
        ends = sum(map(len, self._near))
        edges = f"{ends} directed edges" if self.directed else f"{ends // 2} edges"
        return f"{type(self).__name__}({self.workers} nodes, {edges})"


class NoMixing(_Graph):
    """No edges, so every worker trains alone. It is the baseline of a study."""

    @override
    def _edges(self, n: int, exchange: int) -> Iterable[_Edge]:
        return ()


class Torus(_Graph):
    """The squarest grid, with wrap-around: a fifth on self and on each of four neighbours."""

    @override
    def _edges(self, n: int, exchange: int) -> Iterable[_Edge]:
        return ((k, j, 1 / 5) for k, near in enumerate(_grid_neighbours(n, wrap=True)) for j in near)


class Exponential(_Graph):
    """Equal weights on self and on k + 2^i for every 2^i < n."""

    @override
    def _edges(self, n: int, exchange: int) -> Iterable[_Edge]:
        hops = (n - 1).bit_length()
        return ((k, (k + 2**i) % n, 1 / (hops + 1)) for k in range(n) for i in range(hops))


class Star(_Graph):
    """1/n on each edge to worker 0."""

    @override
    def _edges(self, n: int, exchange: int) -> Iterable[_Edge]:
        return (edge for k in range(1, n) for edge in _pair(0, k, 1 / n))


class Complete(_Graph):
    """1/n everywhere. It runs as an all-reduce."""

    @override
    def _edges(self, n: int, exchange: int) -> Iterable[_Edge]:
        return ((k, j, 1 / n) for k in range(n) for j in range(n))


class OnePeer(_Graph):
    """Exchange t takes a half from k + 2^(t mod ⌈log₂ n⌉). One cycle gives the exact mean if n is a power of two."""

    @override
    def _cycle(self, n: int) -> int:
        return max(1, (n - 1).bit_length())

    @override
    def _edges(self, n: int, exchange: int) -> Iterable[_Edge]:
        return ((k, (k + 2 ** (exchange % self._cycle(n))) % n, 1 / 2) for k in range(n))


class Base2(_Graph):
    """One partner per exchange, and the exact mean after one cycle for any n (Takezawa et al. 2023)."""

    @override
    def _cycle(self, n: int) -> int:
        return len(self._schedule(n))

    @override
    def _edges(self, n: int, exchange: int) -> Iterable[_Edge]:
        schedule = self._schedule(n)
        return schedule[exchange % len(schedule)]

    @staticmethod
    @lru_cache(maxsize=4)
    def _schedule(n: int) -> list[list[_Edge]]:
        depth = n.bit_length() - 1
        schedule: list[list[_Edge]] = [[] for _ in range(2 * depth + 1)]

        def average(start: int, bits: int, when: int) -> None:
            for bit in range(bits):
                schedule[when + bit] += [(start + i, start + (i ^ 1 << bit), 1 / 2) for i in range(2**bits)]

        start = 0
        for turn, bits in enumerate(bit for bit in range(depth, -1, -1) if n >> bit & 1):
            size = 2**bits
            average(start, bits, 0)
            if rest := n - start - size:
                for i in range(rest):
                    schedule[depth + turn] += _pair(start + i, start + size + i, size / (size + rest))
                average(start, bits, depth + turn + 1)
            start += size
        return [edges for edges in schedule if edges] or [[]]


def _pair(a: int, b: int, weight: float) -> list[_Edge]:
    return [(a, b, weight), (b, a, weight)]


class Matrices(Topology):
    """Given matrices, used in turn. Sums within 0.01 of one are rebalanced: if ``directed``, the columns' only."""

    def __init__(self, matrices: list[list[list[float]]], directed: bool = False) -> None:
        if len(matrices) == 0:
            raise ValueError("`topology` is an empty list.")
        names = [f"Mixing matrix {i}" for i in range(len(matrices))] if len(matrices) > 1 else ["The mixing matrix"]
        balanced = [_matrices.stochastic(matrix, name, directed) for matrix, name in zip(matrices, names, strict=True)]
        self._matrices = [
            _matrices.sized(matrix, len(balanced[0]), name) for matrix, name in zip(balanced, names, strict=True)
        ]
        self.workers = len(balanced[0])
        self.is_balanced = all(map(_matrices.is_balanced, self._matrices))
        _matrices.require_connected(self._matrices)

    @override
    def matrix(self, workers: int, exchange: int = 0) -> Tensor:
        return _tensor(self._matrices[exchange % len(self._matrices)], workers)

    @override
    def cycle(self, workers: int) -> int:
        return len(self._matrices)

    @override
    def _known_cycle(self, workers: int) -> int | None:
        return len(self._matrices) if type(self) is Matrices else None

    def __repr__(self) -> str:
        rows, columns = self._matrices[0].shape
        return f"{type(self).__name__}({len(self._matrices)} of {rows} x {columns})"


def _tensor(matrix: sparse.csr_array, workers: int) -> Tensor:
    return torch.from_numpy(_matrices.sized(matrix.toarray(), workers, "The mixing matrix").toarray())


NAMES: dict[str, type[Topology]] = {
    "ring": Ring,
    "meshgrid": Meshgrid,
    "torus": Torus,
    "exponential": Exponential,
    "star": Star,
    "complete": Complete,
    "one_peer": OnePeer,
    "base2": Base2,
    "none": NoMixing,
}


TopologyLike = str | list[list[float]] | list[list[list[float]]] | Topology
"""The type of a ``topology`` argument."""
