"""What the tests of callbacks share."""

import pytest

import lightning_dopt as dopt
from tests.strategies.problem import (
    SHARD,
)

both_layouts = pytest.mark.parametrize("processes", [1, 2])
SIZES = [SHARD] * 3


class Hooks(dopt.ExchangeCallback):
    def __init__(self, before=lambda exchange: None, after=lambda exchange: None):
        self.before, self.after = before, after

    def on_before_exchange(self, trainer, pl_module, exchange):
        self.before(exchange)

    def on_after_exchange(self, trainer, pl_module, exchange):
        self.after(exchange)
