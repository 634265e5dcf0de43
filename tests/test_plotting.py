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

from lightning_dopt import DecentralizedSGD, TrafficMonitor, plotting
from tests.support.toys import Scored, fit, loader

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
        logger.log_metrics({"loss": 1.0}, step=row["step"] - 2)
        logger.log_metrics({"acc": row["acc"]}, step=row["step"] - 1)  # as Lightning numbers them
    logger.save()
    (line,) = plotting.plot_runs({"run": [logger, SimpleNamespace(history=TRAFFIC)]}, "acc", by=by, ax=ax).lines
    assert line.get_xdata() == pytest.approx(places)
    assert line.get_ydata() == pytest.approx([0.5, 0.7, 0.9])


@pytest.mark.parametrize(
    ("name", "arguments", "options", "message"),
    [
        ("plot_runs", ({"a": ACCURACY}, "accu"), {}, "'a' has no record of 'accu'. Did you mean 'acc'"),
        ("plot_runs", ({"a": ACCURACY}, "acc"), {"by": "bytes"}, "Add its TrafficMonitor"),
        ("plot_runs", ({"a": ACCURACY}, "acc"), {"by": "epoch"}, "no record of 'epoch'. It has acc"),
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


def seed(*values):
    return [{"step": step, "acc": value} for step, value in zip((10, 20), values, strict=True)]


def test_a_list_of_lists_is_a_mean_with_a_band():
    ax = plotting.plot_runs(
        {"run": [[seed(1, 2), TRAFFIC], [seed(2, 2), TRAFFIC], [seed(6, 5), TRAFFIC]]}, "acc", by="bytes"
    )
    assert ax.lines[0].get_xydata().tolist() == [[100, 3], [300, 3]]
    assert set(map(tuple, ax.collections[0].get_paths()[0].vertices)) == {(100, 1), (100, 6), (300, 2), (300, 5)}


def test_seeds_in_a_flat_list_are_warned_of():
    with pytest.warns(UserWarning, match=r"nest them: {'run': \[\["):
        plotting.plot_runs({"run": [seed(1, 2), seed(2, 2)]}, "acc")


@pytest.mark.filterwarnings("error:The run")
@pytest.mark.parametrize("sources", ["logger", "both"])
def test_a_loggers_step_meets_the_monitors_reading_of_the_same_step(sources):
    logger, traffic = CSVLogger("."), TrafficMonitor(mbit=1e9, step_seconds=2)
    options = {
        "max_steps": 6,
        "log_every_n_steps": 4,
        "val_check_interval": 3,
        "logger": logger,
        "callbacks": [traffic],
    }
    fit(Scored(), DecentralizedSGD(workers=2), None, loader(4), **options)
    runs = {"run": logger if sources == "logger" else [logger, traffic]}
    assert plotting.plot_runs(runs, "val_loss", by="simulated_seconds").lines[0].get_xdata() == pytest.approx([6, 12])
    assert plotting.plot_runs(runs, "dopt/exchanges").lines[0].get_xydata().tolist() == [[4, 4], [6, 6]]
    assert [row["step"] for row in traffic.history] == [4, 6]


def test_the_workers_scores_are_a_band_and_a_mark_for_each():
    history = [{"step": 4, "dopt/acc_mean": 2, "dopt/acc_min": 1, "dopt/acc_max": 3}]
    ax = plotting.plot_worker_scores(SimpleNamespace(history=history, scores={"acc": [3, 1, 2]}), "acc")
    assert ax.lines[0].get_xydata().tolist() == [[4, 2]]
    assert ax.collections[1].get_offsets().tolist() == [[4, 3], [4, 1], [4, 2]]


def seed_with(scores, metric="val_acc"):
    costs = ("samples", 64), ("bytes_per_worker", 1000), ("simulated_seconds", 0.5)
    traffic = [{"step": step, **{f"dopt/{name}": each * step for name, each in costs}} for step in (15, 30)]
    return [[{"step": 10 * (i + 1), metric: score, "rate": 3 - i} for i, score in enumerate(scores)], traffic]


def test_runs_are_drawn_by_any_recorded_name():
    runs = {"a": seed_with([0.1, 0.2, 0.3])}
    for by, places in (("samples", [640, 1280, 1920]), ("dopt/samples", [640, 1280, 1920]), ("rate", [3, 2, 1])):
        assert plotting.plot_runs(runs, "val_acc", by=by).lines[0].get_xdata().tolist() == places
    with pytest.raises(ValueError, match="no record of 'rates'. It has .* rate,"):
        plotting.plot_runs(runs, "val_acc", by="rates")


def test_the_table_has_the_last_values_and_the_costs_up_to_a_target():
    runs = {
        "fast": [seed_with([0.8, 0.7, 0.9]), seed_with([0.5, 0.8, 0.7])],
        "slow": [seed_with([0.1, 0.2, 0.9]), seed_with([0.1, 0.2, 0.3])],
    }
    fast, slow = plotting.results_table(runs, "val_acc", target=0.8)
    last = {"run": "fast", "seeds": 2, "mean": 0.8, "min": 0.7, "max": 0.9}
    assert fast == last | {"steps": 15, "samples": 960, "bytes": 15000, "bytes_down": None, "simulated_seconds": 7.5}
    assert [slow[name] for name in ("mean", "steps", "samples", "simulated_seconds")] == [0.6, None, None, None]
    assert plotting.results_table(runs, "val_acc")[0] == last


@pytest.mark.parametrize(("metric", "mode", "steps"), [("loss", None, 20), ("error", None, 20), ("error", "max", 10)])
def test_a_metric_that_falls_reaches_its_target_from_above(metric, mode, steps):
    [row] = plotting.results_table({"a": seed_with([3, 2, 1], metric)}, metric, 2.5, mode=mode)
    assert row["steps"] == steps
