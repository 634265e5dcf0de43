"""A small float64 regression problem, and a way to train it with the library."""

from dataclasses import dataclass
from functools import partial

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dopt import load_workers
from tests.support.processes import on_processes
from tests.support.training import quiet_trainer

BATCH, SHARD, STEPS, DECAY = 3, 12, 9, 0.95
MOMENTUM = partial(torch.optim.SGD, lr=0.05, momentum=0.9)
PLAIN_SGD = partial(torch.optim.SGD, lr=0.05)
ADAM = partial(torch.optim.Adam, lr=0.02)


def network(batch_norm=True):
    """Always the same weights. No gradient is identically zero, so Adam has no rounding noise to blow up."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(1)
        layers = [nn.Linear(3, 4), nn.Tanh(), nn.BatchNorm1d(4) if batch_norm else nn.Identity(), nn.Linear(4, 1)]
    return nn.Sequential(*layers).double()


class Regression(pl.LightningModule):
    """The rate decays once a step."""

    def __init__(self, optimizer=MOMENTUM, batch_norm=True):
        super().__init__()
        self.net, self.make_optimizer = network(batch_norm), optimizer

    def loss(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, DECAY)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def samples(count, seed=0):
    """Each seed has a target function of its own."""
    draw = partial(torch.randn, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    slope, inputs = draw(3, 1), draw(count, 3)
    return TensorDataset(inputs, (inputs @ slope).sin() + 0.1 * draw(count, 1))


def shards_of(sizes):
    return [part.tolist() for part in torch.arange(sum(sizes)).split(list(sizes))]


def weights_of(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().clone()


def everywhere(processes, function):
    """Every process's result. One process means this one."""
    return [function()] if processes == 1 else on_processes(processes, function)


@dataclass
class Outcome:
    consensus: dict
    workers: list


def fit(strategy, data, processes=1, module=Regression, batch_size=BATCH, **options):
    """Train on this process, as one of `processes`. Returns the module and the Trainer."""
    model = module()
    trainer = quiet_trainer(strategy, processes, **{"precision": "64-true", "max_epochs": -1} | options)
    trainer.fit(model, DataLoader(data, batch_size=batch_size))
    return model, trainer


def train(strategy, sizes, processes=1, data=None, max_steps=STEPS, **options):
    """Train `strategy(workers=..., partition=...)` on consecutive shards of `sizes`, each read in order."""

    def run():
        built = strategy(workers=len(sizes), partition=shards_of(sizes))
        model, trainer = fit(built, data or samples(sum(sizes)), processes, max_steps=max_steps, **options)
        trainer.save_checkpoint("trained.ckpt")
        return Outcome(weights_of(model), load_workers("trained.ckpt"))

    first, *others = everywhere(processes, run)
    for other in others:
        assert_same(other.consensus, first.consensus, 1e-12)
    return first


def assert_same(actual, expected, tolerance=1e-9):
    if isinstance(expected, Outcome):
        actual, expected = vars(actual), vars(expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def distance(one, other):
    """The largest difference between two state dicts."""
    return max(float((one[name] - other[name]).abs().max()) for name in one)
