"""Mixing matrices as users type them: checked, and rebalanced where their sums are only near one."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from torch import Tensor

TO_GRAPH = " For an adjacency matrix or an edge list, pass `topologies.Graph(...)`, which works out the weights."


def sized(matrix: np.ndarray, workers: int, name: str) -> sparse.csr_array:
    if len(matrix) != workers:
        raise ValueError(
            f"{name} is {len(matrix)} x {len(matrix)}, but it must be {workers} x {workers}: one row for each worker"
            " (for each group, with `group_size`)."
        )
    return sparse.csr_array(matrix)


def is_balanced(matrix: sparse.csr_array) -> bool:
    return bool(abs(matrix.sum(axis=1) - 1).max() < 2e-9)


def stochastic(matrix: Any, name: str, directed: bool) -> np.ndarray:
    array = _weights_in(matrix, name)
    return _by_columns(array, name) if directed else _balanced(array, name)


def _by_columns(array: np.ndarray, name: str) -> np.ndarray:
    sums = array.sum(0)
    for k in np.flatnonzero(abs(sums - 1) > 0.01 + 1e-7).tolist():
        hint = " Its rows sum to one, so transpose it." if (abs(array.sum(1) - 1) < 0.01).all() else ""
        hint = hint or " For an adjacency matrix or an edge list, pass `topologies.Graph(..., directed=True)`."
        raise ValueError(
            f"{name} has the shares that worker {k} gives in its column, which sums to {sums[k]:.4g}.{hint}"
        )
    for k in np.flatnonzero(array.sum(1) == 0).tolist():
        raise ValueError(f"{name} leaves worker {k} with nothing. Give it a share of its own.")
    return array / sums


def _weights_in(matrix: Any, name: str) -> np.ndarray:
    rows = matrix.tolist() if isinstance(matrix, Tensor | np.ndarray) else matrix
    try:
        for k, row in enumerate(rows):
            if len(row) != len(rows):
                raise IndexError(
                    f"{name} is not square: it has {len(rows)} rows, and row {k} has {len(row)} entries.{TO_GRAPH}"
                )
        array = np.array([row.tolist() if isinstance(row, Tensor) else row for row in rows], dtype=np.float64)
    except IndexError as error:
        raise ValueError(str(error)) from None
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be rows of numbers, not {matrix!r}.") from None
    if array.ndim != 2:
        raise ValueError(f"{name} must be rows of numbers, not {matrix!r}.")
    if places := np.argwhere(~(array >= 0) | np.isinf(array)).tolist():
        k, j = places[0]
        raise ValueError(f"{name} has {array[k, j]} in row {k}, column {j}. Weights must be finite and not negative.")
    return array


def _balanced(array: np.ndarray, name: str) -> np.ndarray:
    """As a doubly stochastic matrix."""
    for line, sums in (("row", array.sum(1)), ("column", array.sum(0))):
        for k in np.flatnonzero(abs(sums - 1) > 0.01 + 1e-7).tolist():
            hint = TO_GRAPH if np.isin(array, (0, 1)).all() else ""
            if line == "column" or (abs(array.sum(0) - 1) < 0.01).all():
                hint = " Rows and columns must both sum to one. `topologies.Graph(matrix > 0)` finds such weights."
                hint += " `PushSumSGD` needs only the columns to."
            raise ValueError(f"{name} is not doubly stochastic: {line} {k} sums to {sums[k]:.4g}, not to 1.{hint}")
    for _ in range(10_000):  # Sinkhorn's iteration
        if max(abs(array.sum(0) - 1).max(), abs(array.sum(1) - 1).max()) < 1e-14 * math.sqrt(len(array)):
            return array
        array /= array.sum(0, keepdims=True)
        array /= array.sum(1, keepdims=True)
    errors = abs(array.sum(0) - 1)
    if errors.max() > 1e-9:
        raise ValueError(f"{name} can't be rebalanced to be doubly stochastic. Check column {errors.argmax()}.")
    return array


def require_connected(matrices: Sequence[sparse.csr_array]) -> None:
    count, labels = connected_components(sum(matrices[1:], matrices[0]), connection="strong")
    if count > 1:
        parts = sorted(np.flatnonzero(labels == label).tolist() for label in range(count))
        raise ValueError(
            f"The graph is disconnected, or not strongly connected: its {count} parts {', '.join(map(str, parts[:8]))}"
            f"{', ...' if count > 8 else ''} would never reach a consensus. Add edges between them."
        )
