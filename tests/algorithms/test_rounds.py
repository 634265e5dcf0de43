"""LocalSGD, DiLoCo, ElasticAveraging and Parle against plain loops."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

from lightning_dopt import DiLoCo, ElasticAveraging, LocalSGD, Parle
from tests.algorithms.plain import (
    START,
    Replica,
    Stepper,
    mean,
    mix_statistics,
    named,
    outcome_of,
    quantised,
    replicas_of,
    sent_statistics,
)
from tests.algorithms.problem import (
    ADAM,
    BATCH,
    MOMENTUM,
    SHARD,
    Regression,
    assert_same,
    distance,
    samples,
    shards_of,
    train,
)
from tests.support.processes import on_processes

both_layouts = pytest.mark.parametrize("processes", [1, 2])
STEPS = 11
NESTEROV = partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True)


def plain_diloco(replicas, steps, period, outer_optimizer=NESTEROV, warmup_steps=0, delay=0, compression=None):
    centre, due = Stepper(outer_optimizer), None
    for _ in range(warmup_steps):
        gradient = mean(replica.gradient() for replica in replicas)
        for replica in replicas:
            replica.step(gradient)
    centre.x = replicas[0].x
    for step in range(1, steps - warmup_steps + 1):
        for replica in replicas:
            replica.step()
        if step % period == 0:
            sent, statistics, due = [r.x for r in replicas], sent_statistics(replicas), step + delay
            centre.descend(-mean(quantised(x - centre.x, compression) for x in sent))
        if step == due:
            for replica, x in zip(replicas, sent, strict=True):
                replica.x = replica.x + (centre.x - x)
            mix_statistics(replicas, statistics)
            due = None
    pending = 0 if due is None else centre.x - mean(sent)
    return outcome_of(replicas, mean(r.x for r in replicas) + pending)


plain_local_sgd = partial(plain_diloco, outer_optimizer=partial(torch.optim.SGD, lr=1))


def plain_elastic(replicas, steps, period, moving_rate=0.9, compression=None):
    centre = START
    for step in range(1, steps + 1):
        for replica in replicas:
            replica.step()
        if step % period == 0:
            forces = [moving_rate / len(replicas) * quantised(r.x - centre, compression) for r in replicas]
            for replica, force in zip(replicas, forces, strict=True):
                replica.x = replica.x - force
            centre = centre + sum(forces)
            mix_statistics(replicas)
    return outcome_of(replicas, centre)


PARLE = {
    "gamma": 0.01,
    "rho": 1.0,
    "gamma_max": 1.0,
    "rho_max": 10.0,
    "scoping": 0.5 / (SHARD / BATCH),
    "averaging": 0.75,
    "outer_lr": 0.1,
    "outer_momentum": 0.9,
}


def plain_parle(replicas, steps, period, compression=None, clip=None, **options):
    o, shared = PARLE | options, START
    a = START.repeat(len(replicas), 1)
    z, m = a.clone(), torch.zeros_like(a)
    for step in range(steps):
        scope = (1 + o["scoping"]) ** (step // period)
        gamma, rho = min(o["gamma"] * scope, o["gamma_max"]), min(o["rho"] * scope, o["rho_max"])
        rate = o["outer_lr"] or replicas[0].rate
        for k, replica in enumerate(replicas):
            replica.step(replica.gradient() + gamma * (replica.x - a[k]), clip)
            z[k] = o["averaging"] * z[k] + (1 - o["averaging"]) * replica.x
        if (step + 1) % period == 0:
            shared = shared + quantised(z - shared, compression).mean(0)
            d = (a - z) + rho * (a - shared)
            m = o["outer_momentum"] * m + d
            a = a - rate * (d + o["outer_momentum"] * m)
            z = a.clone()
            for k, replica in enumerate(replicas):
                replica.x = a[k]
            mix_statistics(replicas)
    return outcome_of(replicas)


PLAIN = {LocalSGD: plain_local_sgd, DiLoCo: plain_diloco, ElasticAveraging: plain_elastic, Parle: plain_parle}


def both(kind, processes, workers=3, steps=STEPS, group_size=1, optimizer=MOMENTUM, **options):
    """The library's outcome and the plain loop's."""
    strategy, module = partial(kind, group_size=group_size, **options), partial(Regression, optimizer)
    actual = train(strategy, [SHARD] * workers, processes, max_steps=steps, module=module)
    return actual, PLAIN[kind](replicas_of(workers, group_size, optimizer), steps, **options)


CASES = {
    "local sgd, ending in mid-round": (LocalSGD, {"period": 3}),
    "local sgd, ending on an exchange": (LocalSGD, {"period": 3, "steps": 9, "optimizer": ADAM}),
    "local sgd, warm-up": (LocalSGD, {"period": 3, "warmup_steps": 4}),
    "local sgd, delay": (LocalSGD, {"period": 3, "delay": 1}),
    "local sgd, warm-up and the longest delay": (LocalSGD, {"period": 3, "delay": 2, "warmup_steps": 2, "steps": 10}),
    "diloco": (DiLoCo, {"period": 3}),
    "diloco, adam inside and outside": (DiLoCo, {"period": 2, "outer_optimizer": ADAM, "optimizer": ADAM}),
    "diloco, outer weight decay": (DiLoCo, {"period": 3, "outer_optimizer": partial(NESTEROV, weight_decay=0.1)}),
    "diloco, warm-up and delay": (DiLoCo, {"period": 3, "delay": 2, "warmup_steps": 1, "steps": 12}),
    "elastic": (ElasticAveraging, {"period": 3}),
    "elastic, every step": (ElasticAveraging, {"period": 1, "moving_rate": 0.3}),
    "parle": (Parle, {"period": 3}),
    "parle, reaching both caps": (
        Parle,
        {"period": 2, "gamma": 0.3, "gamma_max": 0.8, "rho": 0.5, "rho_max": 2.0, "scoping": 0.5},
    ),
    "parle, other constants": (
        Parle,
        {"period": 3, "scoping": 0, "averaging": 0.4, "outer_lr": 0.3, "outer_momentum": 0.5, "optimizer": ADAM},
    ),
    "parle, following the module's rate": (Parle, {"period": 3, "outer_lr": None}),
}


@both_layouts
@pytest.mark.parametrize("case", CASES)
def test_the_rule_follows_the_equations(case, processes):
    kind, options = CASES[case]
    assert_same(*both(kind, processes, **options))


def test_parle_with_one_worker_and_no_coupling_is_entropy_sgd():
    assert_same(*both(Parle, 1, workers=1, period=3, rho=0, gamma=0.5))


@both_layouts
def test_parle_adds_its_pull_before_clipping(processes):
    actual = train(partial(Parle, period=4, gamma=1.0), [SHARD] * 3, processes, max_steps=STEPS, gradient_clip_val=0.3)
    assert_same(actual, plain_parle(replicas_of(3), STEPS, period=4, gamma=1.0, clip=0.3))


@both_layouts
def test_the_consensus_includes_a_pending_correction(processes):
    actual, expected = both(DiLoCo, processes, period=4, delay=3, steps=9)
    assert_same(
        {name: actual.consensus[name] for name in named(START)}, {n: expected.consensus[n] for n in named(START)}
    )


@pytest.mark.parametrize(("group_size", "processes"), [(2, 1), (2, 2), (3, 4)])
@pytest.mark.parametrize(
    ("kind", "options"),
    [(LocalSGD, {"warmup_steps": 1}), (DiLoCo, {"delay": 1}), (ElasticAveraging, {}), (Parle, {"gamma": 0.5})],
    ids=["local sgd", "diloco", "elastic", "parle"],
)
def test_the_rule_runs_between_groups(kind, options, group_size, processes):
    assert_same(*both(kind, processes, workers=3 * group_size, group_size=group_size, period=3, **options))


@both_layouts
@pytest.mark.parametrize("kind", PLAIN)
def test_compression_rounds_the_difference_from_the_shared_model(kind, processes):
    """At this rate weights move by about 1e-4, so rounding them (by 2e-3) would be far outside the tolerance."""
    slow = partial(torch.optim.SGD, lr=1e-4)
    actual, expected = both(kind, processes, period=3, compression="bf16", optimizer=slow)
    assert_same(actual, expected, 1e-9 if processes == 1 else 2e-5)
    exact = PLAIN[kind](replicas_of(3, optimizer=slow), STEPS, period=3)
    assert distance(actual.consensus, exact.consensus) > 1e-8


def test_local_sgd_agrees_with_torchs_periodic_model_averager():
    def run():
        dist.init_process_group("gloo", rank=int(os.environ["LOCAL_RANK"]), world_size=3)
        replica = Replica(samples(3 * SHARD), [shards_of([SHARD] * 3)[dist.get_rank()]])
        averager = PeriodicModelAverager(period=4, warmup_steps=3)  # it averages after steps 4, 8, ...
        for _ in range(STEPS):
            replica.step()
            averager.average_parameters(replica.optimizer.param_groups)
        dist.barrier()
        return named(replica.x)

    actual = train(partial(LocalSGD, period=4), [SHARD] * 3, 2, max_steps=STEPS)
    assert_same([{name: worker[name] for name in named(START)} for worker in actual.workers], on_processes(3, run))


@pytest.mark.parametrize("kind", PLAIN)
def test_a_run_that_ends_before_its_first_exchange_warns(kind):
    with pytest.warns(UserWarning, match="period"):
        train(partial(kind, period=50), [SHARD] * 2, max_steps=3)
