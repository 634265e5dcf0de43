"""Each benchmark in a tiny form: it writes its table and plot, and what it counts is right."""

import functools
import itertools
import multiprocessing
import sys
import time
from pathlib import Path

import pytest
import torch

from benchmarks import (
    contenders,
    continual,
    costs,
    fast_link,
    federated,
    gpu,
    gpu_features,
    projection,
    random_search,
    report,
    sharding,
    simulated_links,
    simulation,
    sites,
    slow_links,
    time_to_accuracy,
    workloads,
)
from benchmarks.hosts import missing_requirement
from benchmarks.jobs import Job, take_turns
from lightning_dopt import GEM, AllReduceSGD

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")
needs_hosts = pytest.mark.skipif(missing_requirement() is not None, reason=str(missing_requirement()))
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
ONCE = ["--repeats", "1", "--steps", "1"]


def rows_of(script, *argv):
    rows = script.main([*argv, "--repeats", "1"])
    name = Path("results", script.__name__.split(".")[1])
    assert name.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert "| --- |" in name.with_suffix(".md").read_text()
    assert not multiprocessing.active_children()
    return rows


@needs_hosts
def test_slow_links_counts_the_bytes_that_each_method_must_send():
    model = 8 * (384 * 384 + 384) * 4
    shares = {"No traffic": 0, "DDP": 1, "DDP, fp16 hook": 1 / 2, "one_peer": 1, "LocalSGD, bf16": 1 / 16}
    setting = ["--hosts", "2", "--mbit", "2000", "--compute-ms", "5", "--no-stragglers"]
    rows = rows_of(slow_links, *setting, "--methods", *shares)
    sent = {row["method"]: row["bytes"][0] / model for row in rows}
    assert sent == pytest.approx(shares, rel=0.25, abs=0.001)


@needs_hosts
def test_the_simulated_bytes_are_those_on_a_real_link(monkeypatch):
    monkeypatch.setattr(simulated_links, "HOSTS", 2)
    [row] = rows_of(
        simulated_links,
        "--mbit",
        "2000",
        "--compute-ms",
        "5",
        "--methods",
        "AllReduceSGD",
        "--round-trip-ms",
        "0",
        "--no-slow-host",
    )
    assert row["simulated"][0] == pytest.approx(row["bytes"][0], rel=0.1)


def test_the_gpu_benchmark_runs_small_on_a_cpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "pfl", None)
    rows = rows_of(gpu, "--accelerator", "cpu", "--small", "--steps", "1")
    assert [len(group) for group in report.grouped(rows).values()] == [5, 5, 5, 4, 3, 2]
    assert all(row["ms"][0] > 0 and row["peak_mb"] > 0 for row in rows)


def test_the_benchmark_of_a_gpus_features_runs_on_a_cpu_too():
    cases = ["--cases", "autocast", "processes"]
    rows = rows_of(gpu_features, "--accelerator", "cpu", "--models", "MLP", "--steps", "1", *cases)
    assert {row["method"] for row in rows} >= {"Plain Trainer", "DDP", *gpu_features.WIRES}


def test_the_bare_gem_loop_and_the_strategy_learn_the_same_weights(monkeypatch):
    monkeypatch.setattr(continual, "PER_TASK", 16)
    ends = []
    for loop in (continual.bare_gem, functools.partial(continual.ours, kind=GEM), continual.no_memory):
        with Job(loop, "cpu", steps=5, warmup=1, weights=True) as job:
            ends.append(torch.from_numpy(job.lap().weights))
    torch.testing.assert_close(ends[0], ends[1])
    assert not torch.allclose(ends[0], ends[2], atol=1e-3)
    assert len(rows_of(continual, "--steps", "1")) == 5


@needs_hosts
def test_costs_counts_one_model_for_a_save_and_a_validation_together():
    case = '`checkpoints="local"`, between exchanges'
    assert costs.main(["--width", "200", "--cases", case])[case][:3] == pytest.approx([1, 1, 1], abs=0.1)


def test_the_floor_is_the_larger_of_compute_and_time_on_the_link():
    row = {"bytes": [5e6], "mbit": 100}
    assert [slow_links.floor_ms(row, compute) for compute in (200, 500)] == [400, 500]


def test_stragglers_are_slow_in_one_step_of_five_and_alike_for_every_method():
    first, again, other = (list(itertools.islice(slow_links.durations(1, True, host), 2000)) for host in (0, 0, 1))
    assert first == again != other
    assert sum(first) / len(first) == pytest.approx(1.2, abs=0.03)


@needs_hosts
@pytest.mark.skipif(not FASHION_MNIST.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_time_to_accuracy_stops_at_the_first_score_on_target():
    [row] = rows_of(time_to_accuracy, "--methods", "LocalSGD, period 16", "--target", "50", "--mbit", "1000")
    assert row["steps"] == [63]
    assert 50 < row["accuracy"][0] < 87


def test_a_run_that_misses_the_target_counts_as_endless():
    runs = [{"reached": True, "seconds": [1, 2]}, {"reached": False, "seconds": [1, 3]}]
    assert time_to_accuracy.at_target(runs, "seconds") == [2, float("inf")]


def test_simulation_sees_the_memory_of_more_workers():
    rows = rows_of(simulation, *ONCE, "--cases", "mlp", "scaling", "--workers", "3", "100")
    memory = {row["method"]: row["growth_mb"] for row in rows}
    assert {"Bare steps", "Research loop", "ring"} < memory.keys()
    assert memory["ring, 100 workers"] - memory["ring, 3 workers"] > 97 * 0.4 / 2  # freed memory may be reused


def test_federated_names_a_missing_baseline_and_goes_on(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "pfl", None)
    monkeypatch.setattr(federated, "CLIENT_SIZE", 32)
    rows = rows_of(federated, *ONCE)
    ours = ["FedAvg", "FedAvg, vectorized", "FedAvg, 100 clients", "FedAvg, 1,000 clients"]
    assert [row["method"] for row in rows] == ["Bare loop", *ours]
    assert "pip install pfl" in capsys.readouterr().err


def test_fast_link_redraws_its_table_from_the_raw_figures(monkeypatch):
    monkeypatch.setattr(fast_link, "MODELS", {"MLP": fast_link.MODELS["MLP"]})
    rows = rows_of(fast_link, *ONCE)
    assert {row["case"] for row in rows} == {"MLP, one worker", "MLP, 2 processes"}
    table = Path("results/fast_link.md")
    written = table.read_text()
    table.unlink()
    fast_link.main(["--redraw"])
    assert table.read_text() == written


@needs_hosts
def test_random_search_sends_a_few_bytes_for_any_model():
    rows = rows_of(random_search, *ONCE, "--layers", "1", "--width", "12")
    cases = report.grouped(rows)
    assert [len(group) for group in cases.values()] == [3, 3, 4, 2]
    assert all(0 < min(row["bytes"]) < 10_000 for row in cases["traffic"])


def test_the_sharding_benchmark_runs_beside_lightnings_strategy():
    rows = rows_of(sharding, "--steps", "1", "--layers", "2", "--width", "8")
    assert [row["method"].split(",")[0] for row in rows] == ["ModelParallelStrategy", *["AllReduceSGD"] * 2, "DiLoCo"]


def test_both_projections_give_the_same_gradient():
    rows = rows_of(projection, "--weights", "5000")
    assert max(row["error"] for row in rows) < 1e-5


def test_the_bare_loop_and_the_trainer_do_the_same_training():
    workload = workloads.Workload(workloads.mlp, workloads.Samples.random([784], 256), rate=0.1)
    ends = []
    for loop in (contenders.ddp, functools.partial(contenders.lightning, strategy=AllReduceSGD), contenders.alone):
        with Job(functools.partial(loop, workload), "cpu", steps=5, warmup=1, size=2, weights=True) as job:
            ends.append(torch.from_numpy(job.lap().weights))
    torch.testing.assert_close(ends[0], ends[1])
    assert not torch.allclose(ends[0], ends[2], atol=1e-3)


def test_a_lap_lasts_until_the_slowest_process_ends():
    def sleeper(clock):
        while True:
            time.sleep(0.05 * clock.rank)
            clock.tick()

    [row] = take_turns("case", {"sleeper": Job(sleeper, "cpu", steps=2, warmup=1, size=2)}, repeats=2)
    assert len(row["ms"]) == 2
    assert max(row["ms"]) >= 25


def test_a_failing_contender_is_reported_and_its_peers_are_ended():
    def faulty(clock):
        time.sleep(60 * (1 - clock.rank))
        raise ValueError("no such layer")

    with pytest.raises(RuntimeError, match="(?s)Process 1 failed.*no such layer"), Job(faulty, "cpu", 1, size=2):
        pass
    assert not multiprocessing.active_children()


def test_a_figure_is_the_median_with_the_least_and_the_greatest():
    assert report.spread([1500, 2.5, 30]) == "30.0 (2.50–1,500)"


def test_asking_for_a_gpu_where_there_is_none_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(SystemExit, match="needs a CUDA device"):
        simulation.main(["--accelerator", "gpu"])


def test_the_sites_benchmark_tells_a_stall_and_lost_steps_from_steady_ones(tmp_path):
    run = sites.Run(tmp_path)
    run.file(1).write_text("0 1\n1 2\n2 3\n3 4\n4 5\n5 6\n")
    run.file(2).write_text("0 1\n1 2\n2 3\n10 2\n11 3\n12 4\n")
    assert run.step_ms(2, 6, [1]) == 1000
    assert run.after_fault(0.5, [1, 2]) == {"stall": 7, "lost": 2}
