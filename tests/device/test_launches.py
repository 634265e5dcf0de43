"""The kernels that the library launches itself in a step, and the host's waits. docs/gpus.md has the same figures."""

from collections import Counter
from functools import partial
from itertools import pairwise

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_dopt as dopt
from tests.device.support import fit_there, on_standin
from tests.support import standin

pytestmark = pytest.mark.shares_processes

SMALL, LARGE = [64, 64, 10], [512] * 17


class Net(pl.LightningModule):
    def __init__(self, widths):
        super().__init__()
        layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
        self.net = nn.Sequential(*layers[:-1])

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


class SixthStep(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        meter = standin.meter
        if trainer.global_step == 5:
            meter.reset()
            meter.kernels, self.before = Counter(), meter.live
        if trainer.global_step == 6:
            self.costs = meter.kernels, meter.syncs.copy(), meter.peak - self.before
            meter.kernels = None


def sixth_step(strategy, widths=SMALL):
    """Its kernels, its waits, and the most bytes that it adds. Every worker has two batches in an epoch."""

    def run():
        made, step = strategy(), SixthStep()
        count = made.workers * (8 if isinstance(made, dopt.FedAvg) else 32)
        data = DataLoader(TensorDataset(torch.randn(count, widths[0]), torch.randint(10, (count,))), 4)
        fit_there(Net(widths), made, data, max_steps=6, callbacks=[step])
        return step.costs

    return on_standin(1, run)[0]


ring = partial(dopt.DecentralizedSGD, "ring")
VECTORIZED = {
    "ring": (ring, 45),
    "ring in int8": (partial(ring, compression="int8"), 70),
    "CHOCO": (dopt.ChocoSGD, 100),
    "all-reduce": (dopt.AllReduceSGD, 45),
    "a DiLoCo round": (partial(dopt.DiLoCo, period=2), 55),
    "a Parle round": (partial(dopt.Parle, period=2), 80),
}


@pytest.mark.parametrize(("strategy", "most"), VECTORIZED.values(), ids=VECTORIZED)
def test_a_batched_step_launches_no_more_for_100_workers_than_for_16(strategy, most):
    few, waits, _ = sixth_step(partial(strategy, workers=16, vectorize=True))
    many, _, _ = sixth_step(partial(strategy, workers=100, vectorize=True))
    assert 0 < many.total() <= few.total() <= most, (few, many)
    assert not waits


OTHERS = {
    "ring in turn": (partial(ring, workers=16), 60, 0),
    "a round of 50 clients": (partial(dopt.FedAvg, workers=50, vectorize=True), 120, 2),
    "random search": (partial(dopt.RandomSearch, workers=8, directions=8, vectorize=True), 400, 0),
}


@pytest.mark.parametrize(("strategy", "most", "most_waits"), OTHERS.values(), ids=OTHERS)
def test_other_steps_of_a_small_model(strategy, most, most_waits):
    kernels, waits, _ = sixth_step(strategy)
    assert 0 < kernels.total() <= most, kernels
    assert waits.total() <= most_waits, waits


one_peer = partial(dopt.DecentralizedSGD, "one_peer", workers=2)
diloco = partial(dopt.DiLoCo, period=2, workers=2)
MEDIUM = {
    "gossip": (one_peer, 30),
    "gossip in int8": (partial(one_peer, compression="int8"), 80),
    "a DiLoCo round": (diloco, 120),
    "a DiLoCo round in int4": (partial(diloco, compression="int4"), 200),
}


@pytest.mark.parametrize(("strategy", "most"), MEDIUM.values(), ids=MEDIUM)
def test_a_model_of_17_mb_takes_few_chunks_and_at_most_64_mb_of_scratch(strategy, most):
    kernels, waits, added = sixth_step(strategy, LARGE)
    assert 0 < kernels.total() <= most, kernels
    assert not waits
    assert added <= 64e6 + 17e6  # and a worker's gradients
