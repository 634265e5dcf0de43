"""What the rules with rounds have in common."""

from functools import partial

import pytest
import torch

from lightning_dopt import DiLoCo, ElasticAveraging, LocalSGD, Parle
from tests.strategies.plain import (
    replicas_of,
)
from tests.strategies.plain_rounds import (
    PLAIN,
    STEPS,
    both,
    both_layouts,
)
from tests.strategies.problem import (
    SHARD,
    assert_same,
    distance,
    train,
)

pytestmark = pytest.mark.shares_processes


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


@pytest.mark.parametrize("kind", PLAIN)
def test_a_run_that_ends_before_its_first_exchange_warns(kind):
    with pytest.warns(UserWarning, match="period"):
        train(partial(kind, period=50), [SHARD] * 2, max_steps=3)
