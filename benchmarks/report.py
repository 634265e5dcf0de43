"""The command line, tables and plots that the benchmarks share."""

import argparse
import importlib.util
import json
import os
import platform
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Row = dict[str, Any]
OURS, THEIRS, REFERENCE = "#1f6fb4", "#e08a2e", "#8c8c8c"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, got {text}")
    return int(text)


def command_line(description: str | None, repeats: int, cases: Sequence[str] = ()) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--accelerator", choices=["cpu", "gpu"], default="cpu", help="where the models train")
    parser.add_argument("--repeats", type=positive, default=repeats, help="measurements behind each median")
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the table, plot and raw figures")
    parser.add_argument("--redraw", action="store_true", help="measure nothing, and use the raw figures in --out")
    if cases:
        parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases), help="what to measure")
        parser.add_argument("--steps", type=positive, help="steps in a lap, in place of each case's own number")
        parser.add_argument("--cpu-time", action="store_true", help="count CPU time, which a busy machine bends less")
    return parser


def installed(module: str, package: str) -> bool:
    found = importlib.util.find_spec(module) is not None
    if not found:
        print(f"Skipping what needs {package}: `pip install {package}` adds it.", file=sys.stderr)
    return found


def run(
    name: str,
    options: argparse.Namespace,
    measure: Callable[[argparse.Namespace], Iterable[Row]],
    present: Callable[[list[Row]], tuple[str, Figure]],
) -> list[Row]:
    """Write ``name``.json as the rows come, then ``name``.md and ``name``.png."""
    raw = options.out / f"{name}.json"
    if sys.platform != "linux":
        sys.exit("The benchmarks need Linux: they fork, and read /proc.")
    if options.accelerator == "gpu" and not torch.cuda.device_count():
        sys.exit("--accelerator gpu needs a CUDA device, and torch finds none.")
    if options.redraw:
        if not raw.exists():
            sys.exit(f"There is no {raw} to redraw. Run without --redraw first.")
        record = json.loads(raw.read_text())
    else:
        options.out.mkdir(parents=True, exist_ok=True)
        machine = f"{options.accelerator}, {os.cpu_count()} {platform.machine()} cores, torch {torch.__version__}"
        record = {"machine": machine, "rows": []}
        for row in measure(options):
            print(f"{row['case']}: {row['method']}", file=sys.stderr, flush=True)
            record["rows"].append(row)
            raw.write_text(json.dumps(record))
    if not record["rows"]:
        sys.exit("Nothing was measured.")
    text, figure = present(record["rows"])
    raw.with_suffix(".md").write_text(f"{text}\n\nMeasured on: {record['machine']}.\n")
    figure.savefig(raw.with_suffix(".png"), dpi=110)
    print(f"{text}\n\nWrote {raw.with_suffix('.md')} and {raw.with_suffix('.png')}")
    return record["rows"]


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def spread(values: Sequence[float], form: Callable[[float], str] = number) -> str:
    """The median, then the least and the greatest."""
    return f"{form(statistics.median(values))} ({form(min(values))}–{form(max(values))})"


def table(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in [header, ["---"] * len(header), *lines])


def grouped(rows: Iterable[Row], key: str = "case") -> dict[Any, list[Row]]:
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(row[key], []).append(row)
    return groups


def panels(count: int, columns: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    columns = min(count, columns)
    lines = -(-count // columns)
    figure = Figure(figsize=(width * columns, height * lines), layout="constrained")
    axes = [figure.add_subplot(lines, columns, index + 1) for index in range(count)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def is_ours(method: str) -> bool:
    return method.startswith(
        ("project_gem", "one_peer", "ring", "AllReduceSGD", "LocalSGD", "FedAvg", "RandomSearch", "Choco")
        + ("DiLoCo", "GEM", "AGEM")
    )


def bars(axes: Axes, values: dict[str, Sequence[float]], title: str, unit: str) -> None:
    """A bar at each median, with whiskers to the least and the greatest. The first is the reference."""
    for place, (method, repeats) in enumerate(values.items()):
        middle = statistics.median(repeats)
        color = OURS if is_ours(method) else THEIRS if place else REFERENCE
        axes.barh(place, middle, color=color, xerr=[[middle - min(repeats)], [max(repeats) - middle]])
        axes.annotate(number(middle), (max(repeats), place), (4, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(values)), list(values))
    axes.invert_yaxis()
    axes.margins(x=0.2)
    axes.set(title=title, xlabel=unit)


def ratios(row: Row, other: Row) -> list[float]:
    """Lap by lap, for rows that took turns."""
    return [mine / theirs for mine, theirs in zip(row["ms"], other["ms"], strict=True)]


def compare(rows: list[Row], unit: str = "ms per step") -> tuple[str, Figure]:
    """Rows that took turns, each beside the first of its case."""
    cases, lines = grouped(rows), []
    figure, axes = panels(len(cases), 3, 4.6, 2.4)
    for panel, (case, group) in zip(axes, cases.items(), strict=True):
        bars(panel, {row["method"]: row["ms"] for row in group}, case, unit)
        for row in group:
            ratio = "" if row is group[0] else spread(ratios(row, group[0]), "{:.2f}".format)
            memory = number(row["peak_mb"]), number(row["growth_mb"])
            lines.append([case, row["method"], spread(row["ms"]), ratio, *memory])
    return table(["Case", "Method", unit, "× the first", "Peak MB", "Added MB"], lines), figure
