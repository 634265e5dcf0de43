"""The runs on which the gossip rules for skewed data are tried."""

from functools import partial

import pytest

from tests.strategies.problem import SHARD, Regression, train

LAYOUTS = [("ring", 1, 1, 1), ("one_peer", 2, 1, 2), ("complete", 3, 1, 1), ("star", 3, 2, 1)]
layouts = pytest.mark.parametrize(("name", "processes", "group_size", "accumulate"), LAYOUTS)


def mixed(matrix, vectors):
    return [sum(weight * vector for weight, vector in zip(row, vectors, strict=True)) for row in matrix]


def run(kind, name, processes, group_size, accumulate, optimizer):
    strategy, module = partial(kind, name, group_size=group_size), partial(Regression, optimizer)
    return train(strategy, [SHARD] * 4 * group_size, processes, module=module, accumulate_grad_batches=accumulate)
