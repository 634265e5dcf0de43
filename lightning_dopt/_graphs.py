"""Reading a graph in the forms that people have one in."""

import numbers
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from scipy import sparse
from torch import Tensor

Pairs = list[tuple[Any, Any]]
_FORMS = "`Graph` takes a networkx graph, a square matrix of 0 and 1, or a list of pairs of nodes"


def is_networkx(graph: Any) -> bool:
    return hasattr(graph, "nodes") and hasattr(graph, "is_directed")


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to_dense().tolist()
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _require_mutual(edges: Pairs) -> None:
    known = set(edges)
    if one_way := [edge for edge in edges if edge[::-1] not in known]:
        a, b = one_way[0]
        raise ValueError(
            f"The graph has an edge from {a!r} to {b!r} and none back, but `Graph` needs every edge to run both ways."
            " Make it undirected, or pass `directed=True` and use `PushSumSGD`."
        )


def _of_matrix(matrix: sparse.coo_array, directed: bool) -> tuple[list[Any], Pairs]:
    if len(others := matrix.data[(matrix.data != 0) & (matrix.data != 1)]):
        raise ValueError(
            f"An adjacency matrix holds only 0 and 1, and this one has {others[0]:g}. Pass `matrix != 0`, or pass"
            " mixing weights as the `topology` itself. A 2 x 2 array counts as a matrix, so give two edges as a"
            " list."
        )
    edges = list(zip(*(each.tolist() for each in matrix.nonzero()), strict=True))
    if not directed:
        _require_mutual(edges)
    return list(range(matrix.shape[0])), edges


def _nodes_and_edges(graph: Any, directed: bool) -> tuple[list[Any], Pairs]:
    if is_networkx(graph):
        edges = list(graph.edges())
        if not graph.is_directed():
            edges += [(b, a) for a, b in edges]
        elif not directed:
            _require_mutual(edges)
        return list(graph.nodes), edges
    if sparse.issparse(graph) and graph.shape[0] == graph.shape[1]:
        return _of_matrix(sparse.coo_array(graph), directed)
    given = graph.to_numpy() if hasattr(graph, "to_numpy") else graph
    rows = _plain(given)
    if isinstance(rows, str) or not isinstance(rows, Iterable):
        raise TypeError(f"{_FORMS}, not {str(graph)[:60]!r}.")
    rows = [_plain(row) for row in rows]
    if not rows or not all(isinstance(row, Sequence) and not isinstance(row, str) for row in rows):
        raise ValueError(f"{_FORMS}, not {str(graph)[:60]}.")
    rows = [[_plain(item) for item in row] for row in rows]
    if all(len(row) == len(rows) and all(isinstance(item, numbers.Real) for item in row) for row in rows):
        matrix = np.array(rows, dtype=float)
        if len(rows) != 2 or isinstance(given, Tensor | np.ndarray) or ((matrix >= 0) & (matrix <= 1)).all():
            return _of_matrix(sparse.coo_array(matrix), directed)
    if not all(len(row) == 2 and all(isinstance(item, Hashable) for item in row) for row in rows):
        hint = " If its columns are the edges, transpose it." if len(rows) == 2 else ""
        raise ValueError(f"{_FORMS}. This has {len(rows)} rows, which are neither that long nor pairs.{hint}")
    return list(dict.fromkeys(node for row in rows for node in row)), [(a, b) for a, b in rows]


def neighbours_in(graph: Any, workers: int | None, directed: bool) -> list[list[int]]:
    """Those that each worker sends to. Loops and repeated edges don't count."""
    nodes, edges = _nodes_and_edges(graph, directed)
    count = workers or len(nodes)
    if all(isinstance(node, numbers.Real) and node in range(count) for node in nodes):
        nodes = list(range(count))
    if len(nodes) != count or not nodes:
        raise ValueError(f"The graph has {len(nodes)} nodes, and needs one for each of the {workers or 'its'} workers.")
    places = {node: place for place, node in enumerate(nodes)}
    near: list[set[int]] = [set() for _ in nodes]
    for a, b in (edge for edge in edges if edge[0] != edge[1]):
        near[places[a]].add(places[b])
        if not directed:
            near[places[b]].add(places[a])
    return list(map(sorted, near))
