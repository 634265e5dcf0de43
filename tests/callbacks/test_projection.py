"""GradientProjection against a plain loop."""

import pytest

from lightning_dopt import GradientProjection
from tests.strategies.plain_tasks import gem_rule, learn, plain_continual
from tests.strategies.problem import (
    assert_same,
)


@pytest.mark.parametrize(("strategy", "processes", "margin"), [("auto", 1, 0), ("ddp", 2, 0), ("ddp", 2, 0.5)])
def test_the_callback_gives_gem_under_a_stock_strategy(strategy, processes, margin):
    weights, memory, seen = learn(
        processes, lambda memory: {"strategy": strategy, "callbacks": [GradientProjection(memory, margin=margin)]}
    )
    assert_same(weights, plain_continual(seen, gem_rule(memory, margin)), 1e-8)
