"""Parle against a plain loop."""

from functools import partial

import pytest

from lightning_dopt import Parle
from tests.strategies.plain import (
    replicas_of,
)
from tests.strategies.plain_rounds import (
    STEPS,
    both,
    both_layouts,
    plain_parle,
)
from tests.strategies.problem import (
    ADAM,
    SHARD,
    assert_same,
    train,
)

pytestmark = pytest.mark.shares_processes

CASES = {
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
def test_parle_follows_the_equations(case, processes):
    kind, options = CASES[case]
    assert_same(*both(kind, processes, **options))


def test_parle_with_one_worker_and_no_coupling_is_entropy_sgd():
    assert_same(*both(Parle, 1, workers=1, period=3, rho=0, gamma=0.5))


@both_layouts
def test_parle_adds_its_pull_before_clipping(processes):
    actual = train(partial(Parle, period=4, gamma=1.0), [SHARD] * 3, processes, max_steps=STEPS, gradient_clip_val=0.3)
    assert_same(actual, plain_parle(replicas_of(3), STEPS, period=4, gamma=1.0, clip=0.3))
