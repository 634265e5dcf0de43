"""ElasticAveraging against a plain loop."""

import pytest

from lightning_dopt import ElasticAveraging
from tests.strategies.plain_rounds import both, both_layouts
from tests.strategies.problem import (
    assert_same,
)

CASES = {
    "elastic": (ElasticAveraging, {"period": 3}),
    "elastic, every step": (ElasticAveraging, {"period": 1, "moving_rate": 0.3}),
}


@both_layouts
@pytest.mark.parametrize("case", CASES)
def test_elastic_averaging_follows_the_equations(case, processes):
    kind, options = CASES[case]
    assert_same(*both(kind, processes, **options))
