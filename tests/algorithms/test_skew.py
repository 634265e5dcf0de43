"""QuasiGlobalSGD, GradientTracking and Scaffold against plain loops."""

import itertools
from functools import partial

import pytest
import torch

from lightning_dopt import GradientTracking, Median, QuasiGlobalSGD, Scaffold
from tests.algorithms import graphs
from tests.algorithms.plain import START, mean, mix_statistics, outcome_of, replicas_of, sent_statistics
from tests.algorithms.problem import ADAM, MOMENTUM, PLAIN_SGD, SHARD, STEPS, Regression, assert_same, train
from tests.algorithms.test_fedavg import CLIENTS, HEAD, WEIGHTS, Client, as_state, federate, matching
from tests.engine.toys import Net, fit, float16_with_scaler, score, trained

LAYOUTS = [("ring", 1, 1, 1), ("one_peer", 2, 1, 2), ("complete", 3, 1, 1), ("star", 3, 2, 1)]
layouts = pytest.mark.parametrize(("name", "processes", "group_size", "accumulate"), LAYOUTS)


def mixed(matrix, vectors):
    return [sum(weight * vector for weight, vector in zip(row, vectors, strict=True)) for row in matrix]


def run(kind, name, processes, group_size, accumulate, optimizer):
    strategy, module = partial(kind, name, group_size=group_size), partial(Regression, optimizer)
    return train(strategy, [SHARD] * 4 * group_size, processes, module=module, accumulate_grad_batches=accumulate)


@layouts
@pytest.mark.parametrize("nesterov", [False, True])
def test_quasi_global_momentum_follows_the_equations(name, processes, group_size, accumulate, nesterov):
    replicas, momenta = replicas_of(4 * group_size, group_size, PLAIN_SGD), [0 * START] * 4
    for matrix in itertools.islice(itertools.cycle(graphs.WRITTEN_OUT[name](4)), STEPS):
        before, rate = [replica.x for replica in replicas], replicas[0].rate
        for replica, momentum in zip(replicas, momenta, strict=True):
            gradient = replica.gradient(accumulate)
            buffer = 0.9 * momentum + gradient
            replica.step(gradient + 0.9 * buffer if nesterov else buffer)
        for k, x in enumerate(mixed(matrix, [replica.x for replica in replicas])):
            replicas[k].x, momenta[k] = x, 0.9 * momenta[k] + 0.1 * (before[k] - x) / rate
        mix_statistics(replicas, None, matrix)
    optimizer = partial(MOMENTUM, nesterov=nesterov)
    assert_same(run(QuasiGlobalSGD, name, processes, group_size, accumulate, optimizer), outcome_of(replicas))


def test_a_rate_of_zero_leaves_the_momentum_alone():
    module = Net(MOMENTUM, decay=0.0)
    assert all(value.isfinite().all() for value in trained(module, QuasiGlobalSGD(workers=4)).values())


@pytest.mark.parametrize(("optimizer", "named"), [(ADAM, "Adam"), (PLAIN_SGD, "momentum=0")])
def test_quasi_global_momentum_needs_sgd_with_momentum(optimizer, named):
    with pytest.raises(ValueError, match=named):
        fit(Net(optimizer), QuasiGlobalSGD(workers=2))


@layouts
@pytest.mark.parametrize("optimizer", [PLAIN_SGD, ADAM], ids=["SGD", "Adam"])
def test_gradient_tracking_follows_the_equations(name, processes, group_size, accumulate, optimizer):
    replicas, trackers, previous = replicas_of(4 * group_size, group_size, optimizer), [0 * START] * 4, [0 * START] * 4
    for matrix in itertools.islice(itertools.cycle(graphs.WRITTEN_OUT[name](4)), STEPS):
        sent, statistics = [replica.x for replica in replicas], sent_statistics(replicas)
        gradients = [replica.gradient(accumulate) for replica in replicas]
        trackers = [y + new - old for y, new, old in zip(mixed(matrix, trackers), gradients, previous, strict=True)]
        for replica, y, own, x in zip(replicas, trackers, sent, mixed(matrix, sent), strict=True):
            replica.step(y)
            replica.x += x - own
        mix_statistics(replicas, statistics, matrix)
        previous = gradients
    assert_same(run(GradientTracking, name, processes, group_size, accumulate, optimizer), outcome_of(replicas))


@pytest.mark.parametrize("kind", [GradientTracking, Scaffold])
def test_a_gradient_that_has_overflowed_is_not_remembered(kind):
    module = Net().float()
    fit(module, kind(workers=2), plugins=[float16_with_scaler(2.0**20)], max_epochs=4)
    assert score(module.double()) < score(Net()) / 2


def plain_scaffold(cohorts, local_steps, proximal_mu=0, personal=()):
    clients, own = [Client(shard) for shard in CLIENTS], [0 * START] * 3
    c, v, stays, trained = clients[0].model, 0 * START, matching(personal), set()
    for index, cohort in enumerate(cohorts):
        moves = []
        for k in cohort:
            client, raw = clients[k], []
            start = torch.where(stays, client.model, c) if k in trained else c
            client.optimizer.state.clear()
            client.train(start, 0, index)
            for _ in range(local_steps):
                raw.append(client.gradient())
                client.descend(raw[-1] + v - own[k] + proximal_mu * (client.x - c[:WEIGHTS]))
            new = mean(raw) * ~stays[:WEIGHTS]
            moves.append((new - own[k]) * client.size / sum(each.size for each in clients))
            own[k] = new
            trained.add(k)
        v = v + sum(moves)
        c = torch.where(stays, c, weighted([clients[k] for k in cohort]))
    return as_state(torch.where(stays, weighted([clients[k] for k in trained]), c))


def weighted(clients):
    return sum(client.size * client.model for client in clients) / sum(client.size for client in clients)


@pytest.mark.parametrize("processes", [1, 2, 3])
@pytest.mark.parametrize("options", [{}, {"proximal_mu": 0.3}, {"personal": HEAD}], ids=str)
def test_scaffold_follows_the_equations(options, processes):
    cohorts, consensus, _ = federate(processes, 5, kind=Scaffold, workers_per_round=2, local_steps=3, **options)
    assert_same(consensus, plain_scaffold(cohorts, 3, **options))


class Branching(Net):
    """Only some batches use the second head. With `zeros`, the others give it a gradient of zero."""

    def __init__(self, zeros):
        super().__init__()
        self.extra, self.zeros = torch.nn.Parameter(torch.ones((), dtype=torch.float64)), zeros

    def training_step(self, batch, batch_idx):
        if self.worker == 0:
            return self.loss(batch) + self.extra.square()
        return self.loss(batch) + 0 * self.extra if self.zeros else self.loss(batch)


@pytest.mark.parametrize("kind", [GradientTracking, Scaffold])
def test_a_weight_without_a_gradient_is_still_corrected(kind):
    missing, zero = (trained(Branching(zeros), kind(workers=3), max_epochs=3) for zeros in (False, True))
    assert_same(missing, zero)


def test_scaffold_refuses_an_aggregator_which_could_not_cover_its_controls():
    with pytest.raises(ValueError, match="takes no `aggregator`"):
        Scaffold(workers=3, aggregator=Median())
