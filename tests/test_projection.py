"""GEM's projection as pure maths: optimality, degenerate rows, and rows spread over processes."""

import os

import numpy as np
import pytest
import torch
import torch.distributed as dist
from scipy.optimize import lsq_linear

from lightning_dopt.projection import gram, project_gem
from tests.strategies.solver import projected
from tests.support.processes import on_processes

margins = pytest.mark.parametrize("margin", [0, 0.5])
ROWS = {
    "independent": lambda rows: rows,
    "low rank": lambda rows: rows[:, :3] @ rows[:1].repeat(3, 1).mul(torch.randn(3, rows.shape[1])),
    "more rows than columns": lambda rows: rows[:, :4],
    "duplicate": lambda rows: rows[torch.arange(len(rows)) // 2],
    "nearly duplicate": lambda rows: rows[torch.arange(len(rows)) // 2] + 1e-7 * torch.randn_like(rows),
    "zero": lambda rows: rows * (torch.arange(len(rows)) % 2 == 0)[:, None],
    "opposite": lambda rows: rows[torch.arange(len(rows)) // 2] * (-1) ** torch.arange(len(rows))[:, None],
    "norms far apart": lambda rows: rows * torch.logspace(-4, 2, len(rows))[:, None],
}


def problems(kind):
    """Gradients that conflict with at least one of 1 to 19 rows."""
    for tasks in (1, 2, 3, 5, 10, 19):
        for _ in range(4):
            rows = ROWS[kind](torch.randn(tasks, 40, dtype=torch.float64)).contiguous()
            gradient = 5 * torch.randn(rows.shape[1], dtype=torch.float64)
            yield (gradient if rows[0] @ gradient < 0 else -gradient), rows


def project(gradient, rows, margin, total=None):
    result = gradient.clone()
    project_gem(result, rows.clone(), margin, total)
    return result


def assert_optimal(result, gradient, rows, margin, tolerance):
    """With z = g + Gᵀv: Gz ≥ 0, and z = g + Gᵀ·margin plus a non-negative mix of the rows on which Gz = 0."""
    start = gradient + margin * rows.sum(0)
    scale, units = start.norm(), torch.nn.functional.normalize(rows, eps=1e-300)
    slopes = units @ result / scale
    assert slopes.min() > -tolerance
    tight = torch.cat([units[slopes < tolerance], torch.zeros_like(units[:1])])
    mix = lsq_linear(tight.T.numpy(), ((result - start) / scale).numpy(), bounds=(0, np.inf), method="bvls", tol=1e-14)
    assert np.linalg.norm(mix.fun) < tolerance


@margins
@pytest.mark.parametrize("kind", ROWS)
def test_the_projection_meets_the_optimality_conditions(kind, margin):
    for gradient, rows in problems(kind):
        assert_optimal(project(gradient, rows, margin), gradient, rows, margin, 1e-6)


@margins
@pytest.mark.parametrize("kind", ROWS)
def test_float32_gradients_are_projected_to_their_own_precision(kind, margin):
    for gradient, rows in problems(kind):
        gradient, rows = gradient.float(), rows.float()
        result = project(gradient, rows, margin).double()
        assert result.isfinite().all()
        start = gradient.double() + margin * rows.double().sum(0)
        assert (torch.nn.functional.normalize(rows.double()) @ result).min() > -1e-3 * start.norm()


@margins
def test_the_projection_agrees_with_an_independent_solver(margin):
    for gradient, rows in problems("independent"):
        torch.testing.assert_close(
            project(gradient, rows, margin), projected(gradient, rows, margin), rtol=0, atol=1e-9
        )


@pytest.mark.parametrize(
    ("gradient_scale", "row_scale"), [(1e-12, 1), (1e12, 1), (1, 1e-12), (1, 1e12), (1e-18, 1e-18)]
)
def test_at_margin_zero_scales_do_not_matter(gradient_scale, row_scale):
    for gradient, rows in problems("independent"):
        result = project((gradient * gradient_scale).float(), (rows * row_scale).float(), 0).double() / gradient_scale
        torch.testing.assert_close(result, projected(gradient, rows, 0), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("rows", "margin", "expected", "changed"),
    [
        ([[0, 1]], 0, [1, 0], True),
        ([[0, 1]], 0.5, [1, 0], True),
        ([[0, 4]], 0.5, [1, 1], True),
        ([[0, 1], [1, 0]], 0.5, [1.5, 0], True),
        ([[0, 1], [0, -1]], 0.5, [1, 0], True),
        ([[1, 0], [1, 1]], 0.5, [1, -1], False),
        ([[0, 0]], 0.5, [1, -1], False),
        ([[0, 1], [torch.nan, 0], [torch.inf, 1]], 0.5, [1, 0], True),
    ],
)
def test_hand_calculations(rows, margin, expected, changed):
    gradient = torch.tensor([1.0, -1.0])
    assert project_gem(gradient, torch.tensor(rows).float(), margin) == changed
    assert gradient.tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("reference", "expected", "changed"),
    [([0, 4], [1, 0], True), ([-2, 2], [0, 0], True), ([2, 1], [1, -1], False), ([0, 0], [1, -1], False)],
)
def test_agem_removes_the_conflicting_component(reference, expected, changed):
    gradient = torch.tensor([1.0, -1.0])
    assert project_gem(gradient, torch.tensor([reference]).float(), 0.0) == changed
    assert gradient.tolist() == pytest.approx(expected, abs=1e-6)


def test_products_of_long_float32_rows_are_summed_in_float64():
    rows = torch.rand(3, 1_000_003)
    torch.testing.assert_close(gram(list(rows)), rows.double() @ rows.double().T, rtol=1e-12, atol=0)


@pytest.mark.slow
def test_rows_spread_over_processes_give_the_projection_of_their_sum():
    cases = [
        (g, rows, torch.randn_like(rows), m)
        for kind in ("independent", "opposite")
        for g, rows in problems(kind)
        for m in (0, 0.5)
    ]

    def run():
        dist.init_process_group("gloo", rank=int(os.environ["LOCAL_RANK"]), world_size=2)
        parts = [rows - part if dist.get_rank() else part for _, rows, part, _ in cases]
        return [project(case[0], part, case[3], dist.all_reduce) for case, part in zip(cases, parts, strict=True)]

    for (gradient, rows, _, margin), first, second in zip(cases, *on_processes(2, run), strict=True):
        assert torch.equal(first, second)
        assert_optimal(first, gradient, rows, margin, 1e-6)


@pytest.mark.parametrize(
    ("gradient", "margin", "most"),
    [
        ([1, 1, 1, 1, 1], 0.5, 0),
        ([-0.1, -0.2, 1, 1, 1], 0.5, 1),
        ([-2, -0.2, 1, 1, 1], 0.5, 2),
        ([-2, 1, 1, 1, 1], 0, 2),
    ],
    ids=["no conflict", "the margin is enough", "one row fails", "no margin"],
)
def test_whole_rows_travel_only_while_their_conditions_fail(gradient, margin, most):
    sizes, rows = [], torch.eye(5, 100)
    result = project(torch.tensor(gradient).float() @ rows, rows, margin, lambda tensor: sizes.append(tensor.numel()))
    assert result.min() > -1e-6
    assert sum(size for size in sizes if size > 5) <= most * 100
