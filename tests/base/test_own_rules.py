"""Users' rules against plain loops, on several layouts."""

from functools import partial

import pytest
import torch

from lightning_dopt import ClientMonitor, DecentralizedSGD, RuleMonitor, WorkerStrategy
from tests.strategies.own_rules import Choco, Restless, Scaffold
from tests.strategies.plain import (
    SHAPES,
    START,
    mean,
    mix_statistics,
    named,
    outcome_of,
    quantised,
    replicas_of,
    sent_statistics,
)
from tests.strategies.problem import DECAY, MOMENTUM, SHARD, STEPS, assert_same, train
from tests.support import toys

pytestmark = pytest.mark.shares_processes


@pytest.mark.parametrize(("processes", "group_size"), [(1, 1), (3, 1), (3, 2)])
@pytest.mark.parametrize("compression", [None, "bf16"])
def test_choco(processes, group_size, compression):
    replicas, public = replicas_of(4 * group_size, group_size), START.repeat(4, 1)
    ring = (torch.eye(4) + torch.eye(4).roll(1, 0) + torch.eye(4).roll(-1, 0)).double() / 3
    for _ in range(STEPS):
        public += quantised(torch.stack([replica.x for replica in replicas]) - public, compression)
        sent = sent_statistics(replicas)
        for replica, gap in zip(replicas, ring @ public - public, strict=True):
            replica.step()
            replica.x += 0.5 * gap
        mix_statistics(replicas, sent, ring)
    strategy = partial(Choco, compression=compression, group_size=group_size)
    assert_same(train(strategy, [SHARD] * 4 * group_size, processes), outcome_of(replicas))


@pytest.mark.parametrize("processes", [1, 2, 4])
def test_scaffold(processes):
    strategy, monitor = partial(Scaffold, workers_per_round=3, local_steps=3, seed=0), ClientMonitor()
    train(strategy, [SHARD] * 5, max_steps=4, callbacks=[monitor])
    clients = replicas_of(5)
    c, v, own = START, torch.zeros_like(START), [torch.zeros_like(START)] * 5
    for number, cohort in enumerate(monitor.cohorts):
        new = {}
        for k in cohort:
            clients[k].x, clients[k].optimizer = c, MOMENTUM([clients[k]._x], lr=0.05 * DECAY**number)
            gradients = []
            for _ in range(3):
                gradients.append(clients[k].gradient())
                clients[k].descend(gradients[-1] + v - own[k])
            new[k] = mean(gradients)
        c, v = mean(clients[k].x for k in cohort), v + sum(new[k] - own[k] for k in cohort) / 5
        own = [new.get(k, old) for k, old in enumerate(own)]

    consensus = train(strategy, [SHARD] * 5, processes, max_steps=4).consensus
    assert_same({name: consensus[name] for name in SHAPES}, named(c))


@pytest.mark.parametrize(("processes", "group_size"), [(1, 1), (2, 1), (4, 2), (6, 2)])
def test_two_named_exchanges_in_flight_with_plain_state_for_each_worker(processes, group_size):
    replicas, sent, statistics, arrivals = replicas_of(3 * group_size, group_size), None, None, [0, 0, 0]
    for step in range(1, STEPS + 1):
        for replica in replicas:
            replica.step()
        if step % 2 == 0:
            for k, replica in enumerate(replicas if sent else ()):
                arrivals[k] += 1 + k % 2
                replica.x += ((mean(sent) - sent[k]) / 2 + (sent[(k + 1) % 3] - sent[k]) / 4) / arrivals[k]
            if sent:
                mix_statistics(replicas, statistics)
            sent, statistics = [replica.x for replica in replicas], sent_statistics(replicas)
    strategy = partial(Restless, group_size=group_size)
    assert_same(train(strategy, [SHARD] * 3 * group_size, processes), outcome_of(replicas))


def test_a_rules_metrics_are_logged():
    train(Restless, [SHARD] * 2, max_steps=7, log_every_n_steps=2, callbacks=[monitor := RuleMonitor()])
    assert [(row["step"], row["dopt/arrivals"]) for row in monitor.history] == [(2, 0), (4, 1), (6, 2), (7, 2)]


@pytest.mark.parametrize("topology", ["ring", "complete"])
def test_alpha_scales_what_the_neighbours_add(topology):
    class Timid(WorkerStrategy):
        def start(self):
            self.mixing = self.world.neighbours("mixing", topology)

        def after_step(self, step):
            weights = [worker.weights for worker in self.world.workers]
            self.mixing.start(weights)
            self.mixing.add_to(weights, alpha=0.25)

    lazy = 0.75 * torch.eye(3, dtype=torch.float64) + 0.25 / 3  # a ring of three is complete
    expected = toys.trained(toys.Net(), DecentralizedSGD(lazy, overlap=False))
    toys.assert_same(toys.trained(toys.Net(), Timid(workers=3)), expected, 1e-9)
