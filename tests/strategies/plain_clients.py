"""Clients of 5, 24 and 11 samples, for the plain loops of federated rules."""

import math
from fnmatch import fnmatch

import torch

from lightning_dopt import ClientMonitor, FedAvg, load_workers
from tests.strategies.plain import SHAPES, START, Replica, state_dict
from tests.strategies.problem import (
    BATCH,
    DECAY,
    MOMENTUM,
    assert_same,
    everywhere,
    fit,
    samples,
    shards_of,
    weights_of,
)

*CLIENTS, SPARE = shards_of([5, 24, 11, 6])
DATA, ROUNDS = samples(46), 3
OWNERS = [name for name, shape in SHAPES.items() for _ in range(shape.numel())]
OWNERS += ["net.2.running_mean"] * 4 + ["net.2.running_var"] * 4
HEAD, NORM, WEIGHTS = ["net.3.*"], ["net.2.*"], len(START)


def matching(patterns):
    return torch.tensor([any(fnmatch(name, pattern) for pattern in patterns) for name in OWNERS])


def floats(state):
    return {name: value for name, value in state.items() if value.is_floating_point()}


def as_state(model):
    return floats(state_dict(model[:WEIGHTS], model[WEIGHTS:].view(2, 4), 0))


class Client(Replica):
    """A model is its weights and then its statistics, in one vector."""

    def __init__(self, shard):
        super().__init__(DATA, [shard])
        self.size, self.steps_per_pass = len(shard), math.ceil(len(shard) / BATCH)

    @property
    def model(self):
        return torch.cat([self.x, self.statistics[0].flatten()])

    def train(self, model, steps, round_index, mu=0):
        self.x, self.statistics = model[:WEIGHTS], [model[WEIGHTS:].view(2, 4).clone()]
        self.optimizer.param_groups[0]["lr"] = MOMENTUM.keywords["lr"] * DECAY**round_index
        for _ in range(steps):
            self.descend(self.gradient() + mu * (self.x - model[:WEIGHTS]))


def federate(processes, rounds=ROUNDS, seed=0, kind=FedAvg, **options):
    """The cohorts, the consensus and the clients' models."""

    def run():
        monitor, strategy = ClientMonitor(), kind(workers=3, partition=CLIENTS, seed=seed, **options)
        model, trainer = fit(strategy, DATA, processes, max_epochs=rounds, callbacks=[monitor])
        assert trainer.global_step == trainer.current_epoch == rounds
        trainer.save_checkpoint("federated.ckpt")
        cohorts = [list(cohort) for cohort in monitor.cohorts]
        return cohorts, floats(weights_of(model)), [floats(state) for state in load_workers("federated.ckpt")]

    first, *others = everywhere(processes, run)
    for other in others:
        assert_same(other, first, 1e-12)
    return first
