"""LocalSGD, DiLoCo, ElasticAveraging and Parle as plain loops."""

from functools import partial

import pytest
import torch

from lightning_dopt import DiLoCo, ElasticAveraging, LocalSGD, Parle
from tests.strategies.plain import (
    START,
    Stepper,
    mean,
    mix_statistics,
    outcome_of,
    quantised,
    replicas_of,
    sent_statistics,
)
from tests.strategies.problem import (
    BATCH,
    MOMENTUM,
    SHARD,
    Regression,
    train,
)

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
