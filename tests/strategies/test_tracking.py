"""GradientTracking against a plain loop, and what it shares with the other rules for skewed data."""

import itertools

import pytest
import torch

from lightning_dopt import GradientTracking, Scaffold
from tests.strategies import graphs
from tests.strategies.plain import START, mix_statistics, outcome_of, replicas_of, sent_statistics
from tests.strategies.problem import ADAM, PLAIN_SGD, STEPS, assert_same
from tests.strategies.skewed import layouts, mixed, run
from tests.support.toys import Net, fit, float16_with_scaler, score, trained

pytestmark = pytest.mark.shares_processes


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
