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


def gram(rows: list[Tensor]) -> Tensor:
    """All inner products, in float64: one float32 product is off by 1e-3 at 11M columns."""
    device = rows[0].device
    count = len(rows)
    height = -(-count // 4) * 4  # BLAS multiplies 12 rows faster than 11
    width = min(len(rows[0]), max(1024, 2 * chunk_width(device, count * len(rows[0])) // height))
    block = torch.zeros(height, width, dtype=torch.float64, device=device)
    result = block.new_zeros(height, height)
    for pieces in zip(*(row.split(width) for row in rows), strict=True):
        part = block[:, : len(pieces[0])]
        for row, piece in zip(part, pieces, strict=False):
            row.copy_(piece)
        result.addmm_(part, part.T)
    return result[:count, :count]


def slopes_of(rows: Tensor, point: Tensor) -> Tensor:
    """``rows @ point`` in short runs of columns, which are summed in float64."""
    width = 2**14 if rows.is_cpu else 2**21
    return torch.stack([rows[:, part] @ point[part] for part in chunks(len(point), width)]).sum(0, dtype=torch.float64)


def solve(products: np.ndarray, linear: np.ndarray) -> np.ndarray:
    """The u ≥ 0 that minimises ½ uᵀ·products·u + linear·u. Zero, equal and opposite rows are welcome."""
    solution = np.zeros(len(linear))
    live = np.diag(products) > 0
    norms = np.sqrt(np.diag(products)[live])
    cosines = products[np.ix_(live, live)] / np.outer(norms, norms)
    slopes = linear[live] / norms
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


def _add_rows(target: Tensor, terms: list[tuple[Tensor, float]]) -> None:
    """Chunk by chunk, so that ``target`` stays in a CPU's cache."""
    for part in chunks(len(target), chunk_width(target.device, len(target)) if target.is_cpu else len(target)):
        piece = target[part]
        for row, weight in terms:
            piece.add_(row[part], alpha=weight)


TOO_MANY_TASKS = "A-GEM (`AGEM`) needs one gradient for any number of tasks."
"""The way out when GEM's gradients do not fit in memory."""


def project_gem(gradient: Tensor, rows: Tensor, margin: float, total: Total | None = None) -> bool:
    """If any G_t·g < 0, replace g by g + Gᵀv, where v ≥ ``margin`` minimises its norm. Says whether it did.

    With ``total``, G is the sum of the processes' ``rows``. Inner products are linear in each part, so
    they cost a few scalars; a whole row is fetched only while its condition fails at the solution so
    far, which is exact. ``rows`` is overwritten. Rows that are not finite are left out.

    One row at margin zero is A-GEM: g − (g·r / r·r) r.
    """
    tasks = list(rows)

    def slopes_at(point: Tensor, among: list[int]) -> np.ndarray:
        slopes = slopes_of(rows, point)[among]
        if total is not None:
            total(slopes)
        return slopes.cpu().numpy()

    slopes = slopes_at(gradient, list(range(len(tasks))))
    finite = np.isfinite(slopes)
    rest = np.flatnonzero(finite).tolist()
    slopes = slopes[finite]
    if not (slopes < 0).any():
        return False

    if total is not None and len(rest) == 1:  # the sum of the rows is the row
        total(tasks[rest[0]])
        total = None
    if margin:
        summed = gradient if total is None else torch.zeros_like(gradient)
        _add_rows(summed, [(tasks[t], margin) for t in rest])
        if total is not None:
            total(summed)
            gradient.add_(summed)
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
        table = gram([*fetched, start])[:-1].cpu().numpy()
        gradient.copy_(start)
        terms = zip(fetched, solve(table[:, :-1], table[:, -1]), strict=True)
        _add_rows(gradient, [(row, weight) for row, weight in terms if 0 < weight < torch.finfo(gradient.dtype).max])
        slopes = slopes_at(gradient, rest) if rest else np.empty(0)
    return True
