"""Bytes and time as a cluster would see them, against hand calculations and against real processes."""

from functools import partial

import pytest

import lightning_dopt as dopt
from tests.conformance.cases import WORKERS, every_case
from tests.support.processes import first_of, on_processes
from tests.support.toys import Net, SaveAfterBatches, fit, loader
from tests.support.wide import MODEL_BYTES, Wide, rows

pytestmark = pytest.mark.shares_processes

STEPS, STEP, LATENCY, MBIT = 8, 0.3, 0.01, 20
MODEL = MODEL_BYTES * 8 / (MBIT * 1e6)
"""Its seconds on the link."""
RING = 6 * LATENCY + 1.5 * MODEL


def plain():
    module = Wide()
    del module.net[-1]  # BatchNorm
    return module


def totals(strategy, module=plain, data=None, devices=1, callbacks=(), mbit=MBIT, step=STEP, **options):
    monitor = dopt.TrafficMonitor(mbit=mbit, latency=LATENCY, step_seconds=step)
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
    "FedAvg": (
        partial(dopt.FedAvg, workers_per_round=2, local_steps=3),
        8 / 2,
        8 * (2 * STEP + 2 * LATENCY + 2 * MODEL),
    ),
    "FedAvg by the median, in bf16": (
        partial(dopt.FedAvg, local_steps=1, aggregator=dopt.Median(), compression="bf16"),
        8 / 2,
        8 * (2 * LATENCY + 1.5 * MODEL),
    ),
    "Scaffold": (partial(dopt.Scaffold, workers_per_round=1, local_steps=1), 8 * 2 / 4, 8 * (2 * LATENCY + 4 * MODEL)),
}


@pytest.mark.parametrize(("strategy", "models", "waited"), BY_HAND.values(), ids=BY_HAND)
def test_one_process_counts_what_four_hosts_would_send_and_wait(strategy, models, waited):
    last = totals(strategy(workers=4))
    assert last["dopt/bytes_per_worker"] == pytest.approx(models * MODEL_BYTES, rel=0.005)
    assert last["dopt/simulated_seconds"] == pytest.approx(STEPS * STEP + waited, rel=1e-6)
    assert last["dopt/bytes_sent"] == 0
    each = totals(strategy(workers=4), mbit=[MBIT] * 4, step=[STEP] * 4)
    assert each["dopt/simulated_seconds"] == pytest.approx(STEPS * STEP + waited, rel=1e-6)


SLOW_LINK, SLOW_STEP = {"mbit": [MBIT / 2, MBIT, MBIT, MBIT]}, {"step": [10 * STEP, STEP, STEP, STEP]}
TRIP = 2 * LATENCY + 2 * MODEL
UNEQUAL = {
    "all-reduce": (dopt.AllReduceSGD, SLOW_LINK, 8 * (STEP / 3 + 6 * LATENCY + 3 * MODEL)),
    "the slow host hides its own messages": (gossip, SLOW_STEP, 8 * 10 * STEP),
    "a slow hub": (partial(gossip, "star"), SLOW_LINK, 8 * (LATENCY + 6 * MODEL)),
    "a slow leaf": (partial(gossip, "star"), {"mbit": [MBIT, MBIT / 2, MBIT, MBIT]}, 8 * (LATENCY + 3 * MODEL)),
    "no mixing": (partial(gossip, "none"), SLOW_LINK, 8 * STEP),
    "rounds": (partial(dopt.LocalSGD, period=4), SLOW_STEP, 2 * (40 * STEP + RING)),
    "a slow host takes fewer steps": (
        partial(dopt.LocalSGD, period=4, speeds=[1, 10, 10, 10]),
        SLOW_STEP,
        2 * (10 * STEP + RING),
    ),
    "a slow client outside the cohort": (
        partial(dopt.FedAvg, local_steps=2, cohort=lambda number, _: [0, 1] if number == 3 else [1, 2]),
        SLOW_STEP | SLOW_LINK,
        7 * (2 * STEP + TRIP) + 20 * STEP + TRIP + 2 * MODEL,
    ),
    # Three clients arrive together in each round. The first is still on its way at the end.
    "nobody waits for it": (
        partial(dopt.FedBuff, concurrency=4, buffer=3, local_steps=1, speeds=[0.1, 2, 2, 2]),
        {},
        8 * (STEP / 2 + TRIP),
    ),
    # It arrives with the fourth of the others' arrivals, and is the last of the fourth round's.
    "until it is among the arrivals": (
        partial(dopt.FedBuff, concurrency=4, buffer=3, local_steps=1, speeds=[1, 4, 4, 4]),
        {"step": [1000, STEP, STEP, STEP], "max_steps": 4},
        1000 + TRIP,
    ),
}


@pytest.mark.parametrize(("strategy", "hosts", "seconds"), UNEQUAL.values(), ids=UNEQUAL)
def test_on_unequal_hosts_a_worker_waits_only_for_those_whom_it_must(strategy, hosts, seconds):
    assert totals(strategy(workers=4), **hosts)["dopt/simulated_seconds"] == pytest.approx(seconds, rel=1e-3)


def test_a_client_downloads_the_whole_model_and_uploads_its_encoded_update():
    last = totals(dopt.FedAvg(workers=10, workers_per_round=3, local_steps=1, compression="int8"))
    assert last["dopt/bytes_down_per_worker"] == pytest.approx(8 * 0.3 * MODEL_BYTES)
    assert last["dopt/bytes_per_worker"] == pytest.approx(8 * 0.3 * MODEL_BYTES * 260 / 1024, rel=0.005)


@pytest.mark.parametrize(
    "strategy",
    [
        partial(gossip, workers=3),
        partial(gossip, partition=[range(9), range(9, 30), range(30, 46)]),
        partial(dopt.LocalSGD, period=4, speeds=[1, 2, 4]),
        partial(
            dopt.FedAvg, partition=[range(9), range(9, 30), range(30, 46)], workers_per_round=2, server_data=[46, 47]
        ),
        partial(dopt.FedBuff, concurrency=2, buffer=3, speeds=[1, 2, 9]),
    ],
)
def test_the_samples_are_those_that_the_steps_got(strategy):
    class Counting(Net):
        def training_step(self, batch, batch_idx):
            seen.append(len(batch[0]))
            return self.loss(batch)

    seen = []
    assert totals(strategy(), Counting, loader(50))["dopt/samples"] == sum(seen)


@pytest.mark.parametrize(
    "strategy",
    [
        partial(dopt.AllReduceSGD, compression="int8"),
        partial(dopt.LocalSGD, period=2, compression=dopt.TopK(1 / 8), fragments=2),
        partial(dopt.ChocoSGD, "star"),
        partial(dopt.DecentralizedSGD, group_size=2),
    ],
    ids=["int8", "TopK", "Choco", "groups"],
)
def test_it_is_what_four_processes_do_send(strategy):
    results = on_processes(4, lambda: totals(strategy(), Wide, devices=4, max_steps=2))
    sent = sum(result["dopt/bytes_sent"] for result in results) / 4
    assert results[0]["dopt/bytes_per_worker"] == pytest.approx(sent, rel=0.05)


@every_case
def test_neither_the_layout_nor_a_break_nor_looking_changes_it(case):
    def run(devices=1, **options):
        options |= {"mbit": [0.01, 0.02, 0.05, 0.1], "step": [0.1, 0.4, 0.2, 0.3]}
        last = first_of(devices, lambda: totals(case(), Net, loader(WORKERS * 4 * 3), devices, max_steps=6, **options))
        return last["dopt/bytes_per_worker"], last["dopt/simulated_seconds"], last["dopt/samples"]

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


@pytest.mark.parametrize("arguments", [{"mbit": 0}, {"mbit": 1, "latency": -1}, {"step_seconds": 1}, {"mbit": [1, 0]}])
def test_a_link_that_cannot_be_is_refused(arguments):
    with pytest.raises(ValueError, match="`(mbit|latency)"):
        dopt.TrafficMonitor(**arguments)


def test_a_list_of_the_wrong_length_is_refused():
    with pytest.raises(ValueError, match="`step_seconds` has 2 entries for 4 workers"):
        totals(gossip(workers=4), step=[1, 2])
