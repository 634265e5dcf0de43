"""QuasiGlobalSGD against a plain loop."""

import itertools
from functools import partial

import pytest

from lightning_dopt import QuasiGlobalSGD
from tests.strategies import graphs
from tests.strategies.plain import START, mix_statistics, outcome_of, replicas_of
from tests.strategies.problem import ADAM, MOMENTUM, PLAIN_SGD, STEPS, assert_same
from tests.strategies.skewed import layouts, mixed, run
from tests.support.toys import Net, fit, trained

pytestmark = pytest.mark.shares_processes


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
