"""The records of monitors and loggers, joined into curves."""

import csv
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from lightning_dopt import arguments

_TRAFFIC = ("bytes_sent", "bytes_per_worker", "bytes_down_per_worker", "samples", "exchanges", "simulated_seconds")
TOTALS = ("seconds", *(f"dopt/{name}" for name in _TRAFFIC))
"""What begins at zero, and grows with the steps."""
_COSTS = {
    "steps": "step",
    "samples": "dopt/samples",
    "bytes": "dopt/bytes_per_worker",
    "bytes_down": "dopt/bytes_down_per_worker",
    "simulated_seconds": "dopt/simulated_seconds",
}


class _Point(NamedTuple):
    step: float
    """The steps done. A logger numbers them from 0, so its own number is one less."""
    name: str
    value: Any


def _points(source: Any) -> Iterator[_Point]:
    if isinstance(source, Mapping):
        yield from (_Point(float(source["step"]), name, value) for name, value in source.items())
    elif hasattr(source, "log_dir"):  # a CSVLogger
        yield from _points(os.path.join(source.log_dir, "metrics.csv"))
    elif isinstance(source, str | os.PathLike):
        with open(source, newline="", encoding="utf-8-sig") as file:
            rows = csv.DictReader(file)
            if "step" not in (rows.fieldnames or []):
                raise ValueError(f"{source} is not a CSVLogger's metrics.csv: its first line has no column 'step'.")
            # A resumed run may log a step again.
            latest = {(float(row["step"]), name): value for row in rows for name, value in row.items() if value}
        yield from (_Point(step + 1, name, value) for (step, name), value in latest.items())
    elif isinstance(history := getattr(source, "history", source), Iterable):
        for part in history:
            yield from _points(part)
    else:
        raise TypeError(f"A run is made of monitors, histories, CSVLoggers and paths, not {type(source).__name__}.")


def _series(name: str, points: Sequence[_Point], wanted: str, advice: str, warns: bool) -> np.ndarray:
    values: dict[float, float] = {}
    for point in (each for each in points if each.name == wanted):
        before = values.get(point.step)
        values[point.step] = float(point.value)
        if warns and before is not None and not np.isclose(before, values[point.step], atol=0, equal_nan=True):
            warns = False
            warnings.warn(
                f"The run {name!r} has different values of {wanted!r} for one step, and only the last is drawn. A list"
                f" is one run. For several seeds, nest them: {{{name!r}: [[seed_0], [seed_1]]}}.",
                stacklevel=5,
            )
    if not values:
        raise ValueError(f"The run {name!r} has no record of {wanted!r}.{advice}")
    return np.array(sorted(values.items())).T


def _curve(name: str, points: Sequence[_Point], metric: str, key: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The steps, and ``key`` and ``metric`` at each."""
    steps, values = _series(name, points, metric, arguments.suggestion(metric, {each.name for each in points}), True)
    if key == "step":
        return steps, steps, values
    names = {each.name for each in points}
    if key not in TOTALS:
        key = f"dopt/{key}" if key not in names and f"dopt/{key}" in names else key
        known, places = _series(name, points, key, f" It has {', '.join(sorted(names))}.", True)
        return steps, np.asarray(np.interp(steps, known, places)), values
    monitor = "TrafficMonitor(mbit=...)" if "simulated" in key else "TrafficMonitor"
    known, spent = _series(name, points, key, f" Add its {monitor} to the run's list.", key != "seconds")
    if known[0] > 0:
        known = np.r_[0, known]
        spent = np.r_[0, spent]
    beyond = np.maximum(steps - known[-1], 0) * spent[-1] / max(known[-1], 1)  # at the mean cost of a step
    return steps, np.interp(steps, known, spent) + beyond, values


def _is_list_of_sources(part: Any) -> bool:
    """A history is a list too, but of records."""
    return isinstance(part, list | tuple) and not all(isinstance(item, Mapping) for item in part)


def _seeds_of(run: Any) -> list[list[_Point]]:
    seeds = run if _is_list_of_sources(run) and all(map(_is_list_of_sources, run)) else [run]
    return [list(_points(seed)) for seed in seeds]


def curves_of(name: str, run: Any, metric: str, key: str) -> tuple[np.ndarray, np.ndarray]:
    """The seeds' mean ``key``, and a row of ``metric`` for each seed, over the steps that all of them cover."""
    curves = [_curve(name, seed, metric, key) for seed in _seeds_of(run)]
    steps = np.unique(np.concatenate([own for own, _, _ in curves]))
    steps = steps[(steps >= max(own[0] for own, _, _ in curves)) & (steps <= min(own[-1] for own, _, _ in curves))]
    if not len(steps):
        raise ValueError(f"The seeds of {name!r} have no steps in common.")
    places = np.mean([np.interp(steps, own, x) for own, x, _ in curves], axis=0)
    return places, np.array([np.interp(steps, own, y) for own, _, y in curves])


def _is_to_rise(metric: str, curves: Iterable[np.ndarray]) -> bool:
    if "loss" in metric.lower() or "acc" in metric.lower():
        return "loss" not in metric.lower()
    change = np.nansum([values[-1] - values[0] for values in curves])
    if not change:
        raise ValueError(f'Nothing tells whether {metric!r} is to rise or to fall. Pass `mode="max"` or `"min"`.')
    return bool(change > 0)


def _costs_until(
    name: str, seeds: list[list[_Point]], metric: str, firsts: Sequence[int | None]
) -> dict[str, float | None]:
    """The seeds' means. ``firsts`` has the reading at which each reached the target."""
    costs: dict[str, float | None] = dict.fromkeys(_COSTS)
    recorded = set.intersection(*({point.name for point in seed} for seed in seeds))
    for column, key in _COSTS.items():
        if key in recorded and None not in firsts:
            spent = [_curve(name, seed, metric, key)[1][first] for seed, first in zip(seeds, firsts, strict=True)]
            costs[column] = float(np.mean(spent))
    return costs


def table_of(runs: Mapping[str, Any], metric: str, target: float | None, mode: str | None) -> list[dict[str, Any]]:
    points = {name: _seeds_of(run) for name, run in runs.items()}
    curves = {name: [_curve(name, seed, metric, "step")[2] for seed in seeds] for name, seeds in points.items()}
    rows: list[dict[str, Any]] = []
    for name, seeds in curves.items():
        last = np.array([values[-1] for values in seeds])
        summary = {"mean": float(last.mean()), "min": float(last.min()), "max": float(last.max())}
        rows.append({"run": name, "seeds": len(seeds), **summary})
    if target is None or not rows:
        return rows
    rises = mode == "max" if mode else _is_to_rise(metric, chain.from_iterable(curves.values()))
    # Loggers hold float32, in which 0.9 is a little less than 0.9.
    slack = 1e-7 * abs(target)
    for row, (name, seeds) in zip(rows, curves.items(), strict=True):
        reached = [values >= target - slack if rises else values <= target + slack for values in seeds]
        firsts = [int(each.argmax()) if each.any() else None for each in reached]
        row |= _costs_until(name, points[name], metric, firsts)
    return rows
