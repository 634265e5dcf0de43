"""Bytes and time as a cluster would see them, against hand calculations and against real processes."""

from functools import partial

import pytest

import lightning_dopt as dopt
from tests.conformance.cases import WORKERS, every_case
from tests.device.support import MODEL_BYTES, Wide, rows
from tests.engine.toys import Net, SaveAfterBatches, fit, loader
from tests.support.processes import first_of, on_processes

STEPS, STEP, LATENCY, MBIT = 8, 0.3, 0.01, 20
MODEL = MODEL_BYTES * 8 / (MBIT * 1e6)
"""Its seconds on the link."""
RING = 6 * LATENCY + 1.5 * MODEL


def plain():
    module = Wide()
    del module.net[-1]  # BatchNorm
    return module


def totals(strategy, module=plain, data=None, devices=1, callbacks=(), **options):
    monitor = dopt.TrafficMonitor(mbit=MBIT, latency=LATENCY, step_seconds=STEP)
    options = {"max_steps": STEPS, "callbacks": [monitor, *callbacks]} | options
    fit(module(), strategy, data or rows(200), devices=devices, **options)
    return monitor.history[-1]


gossip = dopt.DecentralizedSGD
# The strategy, and for 8 steps the models that a worker sends and the seconds that it waits.
BY_HAND = {
    "all-reduce": (dopt.AllReduceSGD, 8 * 1.5, 8 * (RING - 2 / 3 * STEP)),
    "ring": (gossip, 8 * 2, 8 * (LATENCY + 2 * MODEL - STEP)),
    "ring without overlap": (partial(gossip, overlap=False), 8 * 2, 8 * (LATENCY + 2 * MODEL)),
    "one_peer in bf16": (partial(gossip, "one_peer", compression="bf16"), 8 / 2, 8 * (LATENCY + MODEL / 2 - STEP)),
    "one_peer in int4": (partial(gossip, "one_peer", compression="int4"), 8 * 0.516 / 4, 0),
    "star": (partial(gossip, "star", period=4), 2 * 6 / 4, 2 * (LATENCY + 3 * MODEL - STEP)),
    "complete": (partial(gossip, "complete"), 8 * 1.5, 8 * (RING - STEP)),
    "none": (partial(gossip, "none"), 0, 0),
    "tracking": (partial(dopt.GradientTracking, "one_peer"), 8 * 2, 8 * (LATENCY + 2 * MODEL - STEP)),
    "rounds": (partial(dopt.LocalSGD, period=4), 2 * 1.5, 2 * RING),
    "delayed rounds": (partial(dopt.LocalSGD, period=3, delay=2), 2 * 1.5, 2 * (RING - 2 * STEP)),
    "FedAvg": (partial(dopt.FedAvg, workers_per_round=2, local_steps=3), 8 / 2, 8 * (2 * STEP + 2 * LATENCY + MODEL)),
}


@pytest.mark.parametrize(("strategy", "models", "waited"), BY_HAND.values(), ids=BY_HAND)
def test_one_process_counts_what_four_hosts_would_send_and_wait(strategy, models, waited):
    last = totals(strategy(workers=4))
    assert last["dopt/bytes_per_worker"] == pytest.approx(models * MODEL_BYTES, rel=0.005)
    assert last["dopt/simulated_seconds"] == pytest.approx(STEPS * STEP + waited, rel=1e-6)
    assert last["dopt/bytes_sent"] == 0


@pytest.mark.parametrize(
    "strategy",
    [
        partial(dopt.AllReduceSGD, compression="int8"),
        partial(dopt.LocalSGD, period=2, compression=dopt.TopK(1 / 8), fragments=2),
        partial(dopt.ChocoSGD, "star"),
        partial(dopt.DecentralizedSGD, group_size=2),
        partial(dopt.Scaffold, local_steps=1),
        partial(dopt.FedAvg, local_steps=1, aggregator=dopt.Median()),
    ],
    ids=["int8", "TopK", "Choco", "groups", "Scaffold", "median"],
)
def test_it_is_what_four_processes_do_send(strategy):
    results = on_processes(4, lambda: totals(strategy(), Wide, devices=4, max_steps=2))
    sent = sum(result["dopt/bytes_sent"] for result in results) / 4
    assert results[0]["dopt/bytes_per_worker"] == pytest.approx(sent, rel=0.05)


@every_case
def test_neither_the_layout_nor_a_break_nor_looking_changes_it(case):
    def run(devices=1, **options):
        last = first_of(devices, lambda: totals(case(), Net, loader(WORKERS * 4 * 3), devices, max_steps=6, **options))
        return last["dopt/bytes_per_worker"], last["dopt/simulated_seconds"]

    expected = run()
    assert min(expected) > 0
    looking = [] if case.in_rounds else [dopt.ConsensusMonitor(1)]
    assert run(2, callbacks=[SaveAfterBatches(4), *looking]) == pytest.approx(expected, rel=1e-9)
    assert run(resume="4.ckpt") == pytest.approx(expected, rel=1e-9)


def test_the_measured_step_is_one_workers(monkeypatch):
    class Slow(Net):
        def training_step(self, batch, batch_idx):
            clock.append(clock[-1] + 2)
            return self.loss(batch)

    clock, monitor = [0], dopt.TrafficMonitor(mbit=1e9)
    monkeypatch.setattr(
        "lightning_dopt._engine.exchanges.ledger.time", type("", (), {"perf_counter": lambda: clock[-1]})
    )
    fit(Slow(), gossip(workers=4), callbacks=[monitor], max_steps=5)
    assert monitor.history[-1]["dopt/simulated_seconds"] == pytest.approx(5 * 2)


@pytest.mark.parametrize("arguments", [{"mbit": 0}, {"mbit": 1, "latency": -1}, {"step_seconds": 1}])
def test_a_link_that_cannot_be_is_refused(arguments):
    with pytest.raises(ValueError, match="`(mbit|latency)"):
        dopt.TrafficMonitor(**arguments)
