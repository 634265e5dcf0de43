"""The projections of GEM and A-GEM, on rows that may be spread over processes."""

from collections.abc import Callable

import numpy as np
import torch
from scipy.linalg import LinAlgError, cholesky, solve_triangular
from scipy.optimize import nnls
from torch import Tensor

from lightning_dopt._flat import chunk_width, chunks

Total = Callable[[Tensor], None]
"""Sums a tensor over the processes, in place."""


def products(rows: list[Tensor], others: list[Tensor]) -> Tensor:
    """All inner products, in float64: one float32 product is off by 1e-3 at 11M columns."""
    device = rows[0].device
    width = min(len(rows[0]), max(1024, chunk_width(device) // len(rows)))
    left = torch.empty(len(rows), width, dtype=torch.float64, device=device)
    right = torch.empty(len(others), width, dtype=torch.float64, device=device)
    result = left.new_zeros(len(rows), len(others))
    for part in chunks(len(rows[0]), width):
        size = part.stop - part.start
        for block, vectors in ((left, rows), (right, others)):
            for target, vector in zip(block, vectors, strict=True):
                target[:size].copy_(vector[part])
        result.addmm_(left[:, :size], right[:, :size].T)
    return result


def solve(gram: np.ndarray, linear: np.ndarray) -> np.ndarray:
    """The u ≥ 0 that minimises ½ uᵀ·gram·u + linear·u. Zero, equal and opposite rows are welcome."""
    solution = np.zeros(len(linear))
    live = np.diag(gram) > 0
    norms = np.sqrt(np.diag(gram)[live])
    cosines, slopes = gram[np.ix_(live, live)] / np.outer(norms, norms), linear[live] / norms
    scale = abs(slopes).max(initial=0)
    if scale == 0:
        return solution
    # On rows of unit length, the ridge is relative to each row's norm.
    for ridge in (1e-12, 1e-9, 1e-6, 1e-3):
        try:
            factor = cholesky(cosines + ridge * np.eye(len(norms)))
            target = -solve_triangular(factor, slopes / scale, trans="T")
            solution[live] = nnls(factor, target, maxiter=100 * len(norms))[0] * scale / norms
            break
        except (LinAlgError, RuntimeError):
            continue
    return solution


def project_gem(gradient: Tensor, rows: Tensor, margin: float, total: Total | None = None) -> bool:
    """If any G_t·g < 0, replace g by g + Gᵀv, where v ≥ ``margin`` minimises its norm. Says whether it did.

    With ``total``, G is the sum of the processes' ``rows``. Inner products are linear in each part, so
    they cost a few scalars; a whole row is fetched only while its condition fails at the solution so
    far, which is exact. ``rows`` is overwritten. Rows that are not finite are left out.
    """
    tasks = list(rows)

    def slopes_at(point: Tensor, among: list[int]) -> np.ndarray:
        slopes = products([tasks[t] for t in among], [point])[:, 0]
        if total is not None:
            total(slopes)
        return slopes.cpu().numpy()

    slopes = slopes_at(gradient, list(range(len(tasks))))
    finite = np.isfinite(slopes)
    rest, slopes = np.flatnonzero(finite).tolist(), slopes[finite]
    if not (slopes < 0).any():
        return False

    if total is not None and len(rest) == 1:  # the sum of the rows is the row
        total(tasks[rest[0]])
        total = None
    if margin:
        summed = torch.zeros_like(gradient)
        for t in rest:
            summed.add_(tasks[t])
        if total is not None:
            total(summed)
        gradient.add_(summed, alpha=margin)
        slopes = slopes_at(gradient, rest)

    fetched: list[Tensor] = []
    start = gradient.clone() if (slopes < 0).any() else gradient
    while (slopes < 0).any():
        failing = [rest[slopes.argmin()]] if total is not None else [rest[i] for i in np.flatnonzero(slopes < 0)]
        for t in failing:
            if total is not None:
                total(tasks[t])
            fetched.append(tasks[t])
            rest.remove(t)
        table = products(fetched, [*fetched, start]).cpu().numpy()
        gradient.copy_(start)
        for row, weight in zip(fetched, solve(table[:, :-1], table[:, -1]), strict=True):
            if 0 < weight < torch.finfo(gradient.dtype).max:
                gradient.add_(row, alpha=weight)
        slopes = slopes_at(gradient, rest) if rest else np.empty(0)
    return True


def project_agem(gradient: Tensor, reference: Tensor, total: Total | None = None) -> bool:
    """If g·r < 0, replace g by g − (g·r / r·r) r, which is GEM's projection for one row at margin zero."""
    return project_gem(gradient, reference[None], 0.0, total)
