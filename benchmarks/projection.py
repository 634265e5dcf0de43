"""GEM's projection, beside converting the gradients to float64 NumPy and solving there."""

import argparse
import time
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import nnls
from torch import Tensor

from benchmarks import report
from benchmarks.report import Row
from lightning_dopt.projection import project_gem


def with_numpy(gradient: Tensor, rows: Tensor, margin: float) -> None:
    if not (rows @ gradient < 0).any():
        return
    g, tasks = gradient.cpu().double().numpy(), rows.cpu().double().numpy()
    gram = tasks @ tasks.T
    factor, least = cholesky(gram), np.full(len(tasks), margin)
    excess, _ = nnls(factor, -solve_triangular(factor, tasks @ g + gram @ least, trans="T"))
    gradient.copy_(torch.from_numpy(g + (least + excess) @ tasks))


def measure(options: argparse.Namespace) -> Iterator[Row]:
    device = torch.device("cuda" if options.accelerator == "gpu" else "cpu")
    torch.manual_seed(0)
    rows = torch.randn(options.tasks, options.weights, device=device)
    # It conflicts with every other task, and agrees with the rest.
    leaning = torch.tensor([0.1 if task % 2 else -0.1 for task in range(options.tasks)], device=device)
    gradient = torch.randn(options.weights, device=device) + leaning @ rows
    for margin in (0.5, 0.0):
        solvers = {"float64 NumPy": with_numpy, "project_gem": project_gem}
        times: dict[str, list[float]] = {name: [] for name in solvers}
        results = {}
        for _ in range(options.repeats + 1):
            for name, solver in solvers.items():
                results[name], began = gradient.clone(), time.perf_counter()
                solver(results[name], rows, margin)
                results[name][0].item()  # wait for the device
                times[name].append(1e3 * (time.perf_counter() - began))
        expected = results["float64 NumPy"]
        for name, result in results.items():
            error = ((result - expected).abs().max() / expected.abs().max()).item()
            yield {"case": f"Margin {margin:g}", "method": name, "ms": times[name][1:], "error": error}


def present(rows: list[Row]) -> tuple[str, Figure]:
    cases, lines = report.grouped(rows), []
    figure, axes = report.panels(len(cases), 2, 4.6, 2.0)
    for panel, (case, (theirs, ours)) in zip(axes, cases.items(), strict=True):
        report.bars(panel, {row["method"]: row["ms"] for row in (theirs, ours)}, case, "ms per projection")
        times = [report.spread(values) for values in (theirs["ms"], ours["ms"], report.ratios(theirs, ours))]
        lines.append([case, *times, f"{ours['error']:.0e}"])
    return report.table(["Case", "float64 NumPy, ms", "Ours, ms", "× as fast", "Relative difference"], lines), figure


def main(argv: Sequence[str] | None = None) -> list[Row]:
    parser = report.command_line(__doc__, repeats=5)
    parser.add_argument("--weights", type=report.positive, default=11_000_000, help="length of a gradient")
    parser.add_argument("--tasks", type=report.positive, default=19, help="past tasks")
    return report.run("projection", parser.parse_args(argv), measure, present)


if __name__ == "__main__":
    main()
