"""LocalSGD and DiLoCo against plain loops."""

import os
from functools import partial

import pytest
import torch.distributed as dist
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

from lightning_dopt import DiLoCo, LocalSGD
from tests.strategies.plain import (
    START,
    Replica,
    named,
)
from tests.strategies.plain_rounds import (
    NESTEROV,
    STEPS,
    both,
    both_layouts,
)
from tests.strategies.problem import (
    ADAM,
    SHARD,
    assert_same,
    samples,
    shards_of,
    train,
)
from tests.support.processes import on_processes

pytestmark = pytest.mark.shares_processes

CASES = {
    "local sgd, ending in mid-round": (LocalSGD, {"period": 3}),
    "local sgd, ending on an exchange": (LocalSGD, {"period": 3, "steps": 9, "optimizer": ADAM}),
    "local sgd, warm-up": (LocalSGD, {"period": 3, "warmup_steps": 4}),
    "local sgd, delay": (LocalSGD, {"period": 3, "delay": 1}),
    "local sgd, warm-up and the longest delay": (LocalSGD, {"period": 3, "delay": 2, "warmup_steps": 2, "steps": 10}),
    "diloco": (DiLoCo, {"period": 3}),
    "diloco, adam inside and outside": (DiLoCo, {"period": 2, "outer_optimizer": ADAM, "optimizer": ADAM}),
    "diloco, outer weight decay": (DiLoCo, {"period": 3, "outer_optimizer": partial(NESTEROV, weight_decay=0.1)}),
    "diloco, warm-up and delay": (DiLoCo, {"period": 3, "delay": 2, "warmup_steps": 1, "steps": 12}),
}


@both_layouts
@pytest.mark.parametrize("case", CASES)
def test_local_sgd_and_diloco_follow_the_equations(case, processes):
    kind, options = CASES[case]
    assert_same(*both(kind, processes, **options))


@both_layouts
def test_the_consensus_includes_a_pending_correction(processes):
    actual, expected = both(DiLoCo, processes, period=4, delay=3, steps=9)
    assert_same(
        {name: actual.consensus[name] for name in named(START)}, {n: expected.consensus[n] for n in named(START)}
    )


def test_local_sgd_agrees_with_torchs_periodic_model_averager():
    def run():
        dist.init_process_group("gloo", rank=int(os.environ["LOCAL_RANK"]), world_size=3)
        replica = Replica(samples(3 * SHARD), [shards_of([SHARD] * 3)[dist.get_rank()]])
        averager = PeriodicModelAverager(period=4, warmup_steps=3)  # it averages after steps 4, 8, ...
        for _ in range(STEPS):
            replica.step()
            averager.average_parameters(replica.optimizer.param_groups)
        dist.barrier()
        return named(replica.x)

    actual = train(partial(LocalSGD, period=4), [SHARD] * 3, 2, max_steps=STEPS)
    assert_same([{name: worker[name] for name in named(START)} for worker in actual.workers], on_processes(3, run))
