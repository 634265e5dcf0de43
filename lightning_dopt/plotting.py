"""Pictures of graphs, partitions and runs, and a table. A plot draws on ``ax``, or on new Axes, and returns them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from lightning_dopt import arguments
from lightning_dopt._curves import curves_of, table_of
from lightning_dopt.topologies import Meshgrid, Ring, Star, Topology, Torus

try:
    from matplotlib import colormaps
    from matplotlib.axes import Axes
    from matplotlib.patches import FancyArrowPatch
    from matplotlib.ticker import EngFormatter, MaxNLocator
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "lightning_dopt.plotting needs matplotlib: pip install 'lightning-dopt[plots]'", name="matplotlib"
    ) from error

__all__ = [
    "plot_consensus_speed",
    "plot_graph",
    "plot_mixing_matrix",
    "plot_partition",
    "plot_runs",
    "plot_task_scores",
    "plot_worker_scores",
    "results_table",
]

_TopologyLike = str | Topology | ArrayLike
_AXES = {
    "step": ("step", "step"),
    "seconds": ("seconds", "seconds"),
    "bytes": ("dopt/bytes_sent", "bytes sent"),
    "bytes_per_worker": ("dopt/bytes_per_worker", "bytes per worker"),
    "bytes_down_per_worker": ("dopt/bytes_down_per_worker", "bytes received per worker"),
    "samples": ("dopt/samples", "samples"),
    "exchanges": ("dopt/exchanges", "exchanges"),
    "simulated_seconds": ("dopt/simulated_seconds", "simulated seconds"),
}
_EXACT = 1e-6  # where a curve ends that has reached the consensus


def plot_graph(topology: _TopologyLike, workers: int, *, exchange: int = 0, ax: Axes | None = None) -> Axes:
    """The workers and their edges at one exchange. An edge that runs one way has an arrow, from giver to taker."""
    graph = Topology.of(topology, directed=True)
    matrix = _array(graph.matrix(workers, exchange))
    places = _places(graph, workers)
    ax = _axes(ax)
    diameter = min(18.0, 400 / workers)
    for taker, giver in np.argwhere(matrix > 0):
        mutual = matrix[giver, taker] > 0
        if taker == giver or (mutual and taker > giver):
            continue
        edge = FancyArrowPatch(
            tuple(places[giver]),
            tuple(places[taker]),
            arrowstyle="-" if mutual else "-|>",
            connectionstyle=f"arc3,rad={_bend(graph, places[giver], places[taker])}",
            shrinkA=diameter / 2,
            shrinkB=diameter / 2,
            mutation_scale=9,
            linewidth=0.5 + 2 * matrix[taker, giver],
            color="0.45",
        )
        ax.add_patch(edge)
    ax.scatter(places[:, 0], places[:, 1], s=diameter**2, zorder=2, clip_on=False)
    if workers <= 32:
        for worker, (x, y) in enumerate(places):
            ax.text(x, y, str(worker), ha="center", va="center_baseline", color="white", fontsize=8)
    ax.set(aspect="equal", adjustable="datalim", title=_title(graph, workers, exchange))
    ax.margins(0.12)
    ax.set_axis_off()
    return ax


def plot_mixing_matrix(topology: _TopologyLike, workers: int, *, exchange: int = 0, ax: Axes | None = None) -> Axes:
    """The weights of one exchange. Row k holds what worker k takes from each worker."""
    graph = Topology.of(topology, directed=True)
    matrix = _array(graph.matrix(workers, exchange))
    ax = _axes(ax)
    ax.figure.colorbar(ax.imshow(matrix, cmap="Blues", vmin=0), ax=ax, label="weight")
    ax.set(xlabel="giver", ylabel="taker", title=_title(graph, workers, exchange))
    _whole_ticks(ax.xaxis, ax.yaxis)
    return ax


def plot_consensus_speed(
    topologies: Iterable[_TopologyLike] | Mapping[str, _TopologyLike],
    workers: int,
    *,
    exchanges: int = 30,
    ax: Axes | None = None,
) -> Axes:
    """How much disagreement is left after each exchange, from the worst start and with no training.

    ``topologies`` is a list, or a dict whose keys go in the legend. A curve that reaches the floor is at the mean.
    """
    exchanges = arguments.count("exchanges", exchanges)
    if isinstance(topologies, Mapping):
        graphs = [(name, Topology.of(topology)) for name, topology in topologies.items()]
    else:
        listed = [topologies] if isinstance(topologies, str | Topology) else topologies
        graphs = [(repr(graph), graph) for graph in map(Topology.of, listed)]
    ax = _axes(ax)
    for name, graph in graphs:
        deviation = np.eye(workers) - 1 / workers
        left = [1.0]
        while len(left) <= exchanges and left[-1] > _EXACT:
            deviation = _array(graph.matrix(workers, len(left) - 1)) @ deviation
            left.append(max(float(np.linalg.norm(deviation, 2)), _EXACT))
        ax.semilogy(left, marker=".", label=name)
    ax.set(xlabel="exchanges", ylabel="disagreement left", title=f"{workers} workers", ylim=(_EXACT, 1.5))
    _whole_ticks(ax.xaxis)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return ax


def plot_partition(shards: Sequence[Sequence[int]], labels: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """A bar for each worker, stacked by label. ``shards`` is what a partition's ``split`` returns."""
    values = _array(labels)
    if values.ndim != 1:
        raise ValueError(f"`labels` must have one label for each sample, not the shape {values.shape}.")
    names, codes = np.unique(values, return_inverse=True)
    counts = np.array([np.bincount(codes[_array(shard).astype(int)], minlength=len(names)) for shard in shards])
    few = len(names) <= 20
    ax = _axes(ax)
    palette = colormaps["tab10" if len(names) <= 10 else "tab20"] if few else colormaps["turbo"].resampled(len(names))
    edges = np.arange(len(shards) + 1) - 0.5
    tops = counts.cumsum(axis=1)
    for code, name in enumerate(names):
        top = tops[:, code]
        ax.stairs(top, edges, baseline=top - counts[:, code], fill=True, color=palette(code), lw=0, label=str(name))
    if len(shards) <= 50:
        ax.vlines(edges[1:-1], 0, tops.max(), color=ax.get_facecolor(), linewidth=1)
    ax.set(xlabel="worker", ylabel="samples", xlim=(edges[0], edges[-1]))
    _whole_ticks(ax.xaxis, ax.yaxis)
    if few:
        ax.legend(title="label", loc="upper left", bbox_to_anchor=(1, 1), fontsize="small", frameon=False)
    return ax


def plot_task_scores(scores: ArrayLike, *, limits: tuple[float, float] | None = None, ax: Axes | None = None) -> Axes:
    """``ContinualMonitor.scores``: row i holds every task's score after task i. ``limits`` fixes the colour scale."""
    matrix = _array(scores).astype(float)
    if matrix.ndim != 2 or matrix.size == 0:
        raise ValueError(f"`scores` must have a row for each finished task, not the shape {matrix.shape}.")
    rows, columns = matrix.shape
    low, high = limits or (None, None)
    ax = _axes(ax)
    image = ax.imshow(matrix, cmap="viridis", vmin=low, vmax=high, extent=(0.5, columns + 0.5, rows + 0.5, 0.5))
    if max(rows, columns) <= 10:
        for (row, column), score in np.ndenumerate(matrix):
            colour = "white" if np.asarray(image.norm(score)) < 0.55 else "black"
            ax.text(column + 1, row + 1, f"{score:.2f}", ha="center", va="center", color=colour, fontsize=8)
    else:
        ax.figure.colorbar(image, ax=ax, label="score")
    ax.set(xlabel="score on task", ylabel="after task")
    _whole_ticks(ax.xaxis, ax.yaxis)
    return ax


def plot_runs(runs: Mapping[str, Any], metric: str, *, by: str = "step", ax: Axes | None = None) -> Axes:
    """One curve of ``metric`` for each run.

    A run is a monitor, its ``history``, a ``CSVLogger``, the path of a metrics.csv, or a list of any of these. They
    are joined on the step: a logger's accuracy can be drawn by the seconds or bytes that a ``TrafficMonitor`` recorded.
    A list of such lists is several seeds, which are drawn as their mean, with a band from the least to the greatest.

    ``by`` is ``"step"``, ``"seconds"``, ``"bytes"``, ``"bytes_per_worker"``, ``"samples"``, ``"simulated_seconds"``, or
    any other name that was logged or recorded.
    """
    key, label = _AXES.get(str(by).strip().lower().replace("-", "_").replace(" ", "_"), (by, by))
    curves = {name: curves_of(name, run, metric, key) for name, run in runs.items()}
    ax = _axes(ax)
    for name, (x, seeds) in curves.items():
        _band(ax, x, seeds.mean(0), (seeds.min(0), seeds.max(0)) if len(seeds) > 1 else None, name)
    ax.set(xlabel=label, ylabel=metric)
    if key == "step":
        _whole_ticks(ax.xaxis)
    elif "bytes" in key:
        ax.locator_params(axis="x", nbins=5)
        ax.xaxis.set_major_formatter(EngFormatter(unit="B"))
    ax.legend()
    return ax


def results_table(
    runs: Mapping[str, Any], metric: str, target: float | None = None, *, mode: str | None = None
) -> list[dict[str, Any]]:
    """A dict for each of the ``runs``, which are as for :func:`plot_runs`. ``pandas.DataFrame`` takes the list.

    Each has its ``"run"``, its number of ``"seeds"``, and the ``"mean"``, ``"min"`` and ``"max"`` of their last values.
    With a ``target`` it also has the seeds' mean ``"steps"``, ``"samples"``, ``"bytes"`` and ``"bytes_down"`` for each
    worker, and ``"simulated_seconds"``, up to their first readings that reach it. These are None if a seed never does,
    or if no ``TrafficMonitor`` has recorded them.

    ``mode`` is ``"max"`` if the metric is to rise, and ``"min"`` if it is to fall. By default a loss falls, an accuracy
    rises, and any other goes the way that it has gone in these runs.
    """
    target = None if target is None else arguments.real("target", target, "(-inf, inf)")
    return table_of(runs, metric, target, None if mode is None else arguments.choice("mode", mode, ["min", "max"]))


def plot_worker_scores(validation: Any, metric: str, *, ax: Axes | None = None) -> Axes:
    """What a ``WorkerValidation`` has found: the workers' mean and range over the steps, and each one's last score."""
    if metric not in validation.scores:
        raise ValueError(f"The workers have no score {metric!r}.{arguments.suggestion(metric, validation.scores)}")
    rows = [row for row in validation.history if f"dopt/{metric}_mean" in row]
    mean, least, greatest = ([row[f"dopt/{metric}_{kind}"] for row in rows] for kind in ("mean", "min", "max"))
    steps = [row["step"] for row in rows]
    last = validation.scores[metric]
    ax = _axes(ax)
    colour = _band(ax, steps, mean, (least, greatest), "mean, and least to greatest")
    ax.scatter([steps[-1]] * len(last), last, marker="_", s=120, color=colour, label="each worker")
    ax.set(xlabel="step", ylabel=metric)
    _whole_ticks(ax.xaxis)
    ax.legend()
    return ax


def _band(ax: Axes, x: Any, middle: Any, limits: tuple[Any, Any] | None, label: str) -> Any:
    """Returns its colour."""
    [line] = ax.plot(x, middle, marker="." if len(x) < 30 else None, label=label)
    if limits is not None:
        ax.fill_between(x, *limits, color=line.get_color(), alpha=0.2, linewidth=0)
    return line.get_color()


def _places(graph: Topology, workers: int) -> np.ndarray:
    if isinstance(graph, Meshgrid | Torus):
        columns = workers // max(rows for rows in range(1, math.isqrt(workers) + 1) if workers % rows == 0)
        return np.array([(k % columns, -(k // columns)) for k in range(workers)], dtype=float)
    hubs = int(isinstance(graph, Star))
    angles = np.linspace(0, 2 * np.pi, workers - hubs, endpoint=False)
    return np.r_[np.zeros((hubs, 2)), np.c_[np.sin(angles), np.cos(angles)]]


def _bend(graph: Topology, start: np.ndarray, end: np.ndarray) -> float:
    """The curvature that keeps an edge from running behind the workers between its ends."""
    length = float(np.linalg.norm(end - start))
    if isinstance(graph, Meshgrid | Torus):
        return 0.2 if length > 1 else 0.0
    return 0.0 if isinstance(graph, Ring) else float(end[0] * start[1] - end[1] * start[0]) * 0.3 / length  # inwards


def _title(graph: Topology, workers: int, exchange: int) -> str:
    return f"{graph!r}, exchange {exchange}" if graph.cycle(workers) > 1 else repr(graph)


def _array(values: Any) -> np.ndarray:
    return np.asarray(values.tolist() if isinstance(values, torch.Tensor) else values)


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # late, as it chooses a backend

    return pyplot.subplots(layout="constrained")[1]


def _whole_ticks(*axes: Any) -> None:
    for axis in axes:
        axis.set_major_locator(MaxNLocator(nbins="auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
