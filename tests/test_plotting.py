import importlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from matplotlib import pyplot
from matplotlib.figure import Figure
from matplotlib.patches import ArrowStyle

from lightning_dopt import plotting

ACCURACY = [{"step": 5, "acc": 0.5}, {"step": 20, "acc": 0.7}, {"step": 30, "acc": 0.9}]
TRAFFIC = [{"step": 10, "seconds": 4.0, "dopt/bytes_sent": 100}, {"step": 20, "seconds": 6.0, "dopt/bytes_sent": 300}]


@pytest.fixture(autouse=True)
def no_figures():
    pyplot.close("all")


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("plot_graph", ("torus", 12)),
        ("plot_graph", ("star", 1)),
        ("plot_mixing_matrix", ("base2", 5)),
        ("plot_consensus_speed", ("ring", 4)),
        ("plot_partition", ([[0, 1], [], range(2, 30)], range(30))),
        ("plot_task_scores", (torch.ones(12, 12, dtype=torch.bfloat16),)),
        ("plot_runs", ({"run": ACCURACY}, "acc")),
    ],
)
def test_a_plot_draws_on_the_given_axes_or_on_a_new_figure(ax, name, arguments):
    plot = getattr(plotting, name)
    assert plot(*arguments, ax=ax) is ax
    assert not pyplot.get_fignums()
    fresh = plot(*arguments)
    fresh.figure.canvas.draw()
    pyplot.close(fresh.figure)
    assert fresh.has_data()


@pytest.mark.parametrize(
    ("topology", "lines", "arrows"), [("ring", 16, 0), ("meshgrid", 24, 0), ("torus", 32, 0), ("exponential", 8, 48)]
)
def test_a_mutual_edge_is_one_line_and_a_one_way_edge_an_arrow(ax, topology, lines, arrows):
    heads = [
        isinstance(e.get_arrowstyle(), ArrowStyle.CurveFilledB)
        for e in plotting.plot_graph(topology, 16, ax=ax).patches
    ]
    assert (heads.count(False), heads.count(True)) == (lines, arrows)


def test_the_matrix_of_a_later_exchange_has_takers_in_its_rows(ax):
    shown = plotting.plot_mixing_matrix("one-peer", 8, exchange=1, ax=ax).images[0].get_array()
    assert shown[0].tolist() == [0.5, 0, 0.5, 0, 0, 0, 0, 0]


def test_a_ring_contracts_by_its_second_eigenvalue_and_one_peer_ends_at_the_mean(ax):
    ring, one_peer = plotting.plot_consensus_speed({"a": "ring", "b": "one_peer"}, 16, exchanges=9, ax=ax).lines
    assert ring.get_ydata() == pytest.approx(((1 + 2 * np.cos(np.pi / 8)) / 3) ** np.arange(10))
    assert one_peer.get_xydata()[-1].tolist() == [4, ax.get_ylim()[0]]
    assert [text.get_text() for text in ax.get_legend().texts] == ["a", "b"]


def test_a_partition_stacks_each_workers_count_of_each_label(ax):
    plotting.plot_partition([[0, 1, 2], torch.tensor([3])], ["dog", "cat", "dog", "dog"], ax=ax)
    stacks = {
        bars.get_label(): (bars.get_data().baseline.tolist(), bars.get_data().values.tolist()) for bars in ax.patches
    }
    assert stacks == {"cat": ([0, 0], [1, 0]), "dog": ([1, 0], [3, 1])}


def test_task_scores_stand_at_their_tasks_counted_from_one(ax):
    plotting.plot_task_scores(torch.tensor([[0.9, 0.1], [0.6, 0.8]]), limits=(0, 1), ax=ax)
    written = {text.get_position(): text.get_text() for text in ax.texts}
    assert written == {(1, 1): "0.90", (2, 1): "0.10", (1, 2): "0.60", (2, 2): "0.80"}
    assert ax.images[0].get_clim() == (0, 1)


@pytest.mark.parametrize(("by", "places"), [("step", [5, 20, 30]), ("Seconds", [2, 6, 9]), ("bytes", [50, 300, 450])])
def test_a_loggers_metric_is_placed_by_a_monitors_clock_and_bytes(ax, by, places):
    logger = CSVLogger("logs")
    for row in ACCURACY:
        logger.log_metrics({"loss": 1.0}, step=row["step"] - 1)
        logger.log_metrics({"acc": row["acc"]}, step=row["step"])
    logger.save()
    (line,) = plotting.plot_runs({"run": [logger, SimpleNamespace(history=TRAFFIC)]}, "acc", by=by, ax=ax).lines
    assert line.get_xdata() == pytest.approx(places)
    assert line.get_ydata() == pytest.approx([0.5, 0.7, 0.9])


@pytest.mark.parametrize(
    ("name", "arguments", "options", "message"),
    [
        ("plot_runs", ({"a": ACCURACY}, "accu"), {}, "'a' has no record of 'accu'. Did you mean 'acc'"),
        ("plot_runs", ({"a": ACCURACY}, "acc"), {"by": "bytes"}, "Add its TrafficMonitor"),
        ("plot_runs", ({"a": ACCURACY}, "acc"), {"by": "epoch"}, "step, seconds, bytes"),
        ("plot_runs", ({"a": __file__}, "acc"), {}, "not a CSVLogger's metrics.csv"),
        ("plot_graph", ("rnig", 4), {}, "Did you mean 'ring'"),
        ("plot_partition", ([[0]], torch.eye(3)), {}, "one label for each sample"),
        ("plot_task_scores", (torch.empty(0, 3),), {}, "a row for each finished task"),
    ],
)
def test_what_cannot_be_drawn_is_refused_by_name_and_leaves_no_figure(name, arguments, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(plotting, name)(*arguments, **options)
    assert not pyplot.get_fignums()


def test_a_missing_matplotlib_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "lightning_dopt.plotting")
    with pytest.raises(ImportError, match=r"pip install 'lightning-dopt\[plots\]'"):
        importlib.import_module("lightning_dopt.plotting")
