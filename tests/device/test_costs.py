"""What a step, a save and a validation may cost on a device. docs/gpus.md has the same figures."""

from functools import partial

import pytest
import torch

import lightning_dopt as dopt
from tests.device.support import costs_of, stock
from tests.support.toys import fit
from tests.support.wide import Wide, rows

pytestmark = pytest.mark.shares_processes

SLACK = 0.1
one_peer = partial(dopt.DecentralizedSGD, "one_peer")
diloco = partial(dopt.DiLoCo, period=3)

# The strategy, its processes, the models that it may hold above stock Lightning's three, and its syncs in a step.
COSTS = {
    "stock": (stock, 1, 0, 0),
    "one worker": (dopt.AllReduceSGD, 1, 0, 0),
    "one worker of gossip": (dopt.DecentralizedSGD, 1, 0, 0),
    "all-reduce": (dopt.AllReduceSGD, 2, 1, 0),
    "all-reduce in int8": (partial(dopt.AllReduceSGD, compression="int8"), 2, 3, 0),
    "one_peer": (one_peer, 2, 2, 0),
    "one_peer in int8": (partial(one_peer, compression="int8"), 2, 1, 0),
    "ring": (dopt.DecentralizedSGD, 3, 3, 0),
    "complete": (partial(dopt.DecentralizedSGD, "complete"), 2, 2, 0),
    "two workers of a ring": (partial(dopt.DecentralizedSGD, workers=2), 1, 2 + 2 + 1.1, 0),
    "two workers as one step": (partial(dopt.DecentralizedSGD, workers=2, vectorize=True), 1, 9, 0),
    "choco": (dopt.ChocoSGD, 2, 2.5, 0),
    "local SGD": (partial(dopt.LocalSGD, period=3), 2, 2, 0),
    "DiLoCo": (diloco, 2, 3, 0),
    "DiLoCo in bf16": (partial(diloco, compression="bf16"), 2, 3, 0),
    "DiLoCo with a delay": (partial(diloco, delay=2), 2, 4, 0),
    "DiLoCo in int4": (partial(diloco, compression="int4"), 2, 4.3, 0),
    "DiLoCo in fragments": (partial(diloco, period=4, fragments=4), 2, 2.3, 0),
    "elastic": (partial(dopt.ElasticAveraging, period=3), 2, 3, 0),
    "Parle": (partial(dopt.Parle, period=3), 2, 5, 0),
    "random search": (partial(dopt.RandomSearch, directions=4), 2, 3, 0),
    "FedAvg, a round of one client": (dopt.FedAvg, 1, 2, 2),
    "FedAvg, a round on two processes": (dopt.FedAvg, 2, 2, 7),
}


@pytest.mark.parametrize(("strategy", "devices", "models", "syncs"), COSTS.values(), ids=COSTS)
def test_memory_and_syncs(strategy, devices, models, syncs):
    costs = costs_of(strategy, devices)
    assert 3 <= costs.training <= 3 + models + SLACK
    assert sum(costs.syncs.values()) == 4 * syncs, costs.syncs
    assert max(costs.save, costs.validation) <= 1 + SLACK  # the one is the consensus


@pytest.mark.parametrize(
    "arguments", [{}, {"period": 4, "delay": 1, "fragments": 2, "compression": "int4", "evaluate": "global"}]
)
def test_offloading_leaves_stock_lightnings_memory(arguments):
    costs = costs_of(partial(diloco, offload=True, **arguments), 2)
    assert costs.training <= 3 + SLACK
    assert max(costs.save, costs.validation) <= 1 + SLACK


@pytest.mark.parametrize(("kind", "most"), [(dopt.AGEM, 2), (dopt.GEM, 3)])
def test_a_projection_waits_for_the_device_a_few_times_in_a_step(kind, most):
    def strategy():
        memory = dopt.EpisodicMemory(per_task=2)
        memory.tasks = [[(row,) for row in torch.randn(2, Wide().net[0].in_features)]]
        return kind(memory=memory)

    assert 4 <= sum(costs_of(strategy).syncs.values()) <= 4 * most


@pytest.mark.parametrize(
    "strategy", [dopt.AllReduceSGD, partial(dopt.DiLoCo, period=2, outer_optimizer=torch.optim.Adam)]
)
def test_adam_needs_no_sync_after_a_resume_from_a_cpu(strategy):

    adam = partial(Wide, torch.optim.Adam)
    fit(adam(), strategy(workers=2), rows(200), max_steps=3, save="cpu.ckpt")
    assert costs_of(partial(strategy, workers=2), module=adam, first=3, resume="cpu.ckpt").syncs == {}
