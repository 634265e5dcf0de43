"""A small module, and the references that its variants are held to: stock Lightning, stock DDP and a plain loop."""

import copy
import re
import traceback
from dataclasses import dataclass
from functools import partial

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dopt import (
    AllReduceSGD,
    DecentralizedSGD,
    EpisodicMemory,
    LocalSGD,
)
from tests.support.processes import on_processes
from tests.support.toys import warnings_about
from tests.support.training import quiet_trainer

SAMPLES, BATCH, EPOCHS = 32, 4, 2
HALVES = [list(range(16)), list(range(16, 32))]


@dataclass
class Outcome:
    """What process 0 returned, warned of and raised."""

    value: object
    warned: list[str]
    error: str | None

    @property
    def result(self):
        assert self.error is None, self.error
        return self.value

    def warnings_with(self, pattern):
        assert self.error is None, self.error
        return [text for text in self.warned if re.search(pattern, text)]


def run(function, processes=1):
    def child():
        torch.set_default_dtype(torch.float64)
        pl.seed_everything(0, verbose=False)
        with warnings_about("") as warned:
            try:
                value, error = function(), None
            except Exception:
                value, error = None, traceback.format_exc()
        return Outcome(value, warned, error)

    return on_processes(processes, child, timeout=30)[0]


def trainer(strategy="auto", processes=1, **options):
    return quiet_trainer(strategy, processes, **{"max_epochs": EPOCHS, "precision": "64-true"} | options)


def samples(sign=1):
    x = torch.randn(SAMPLES, 4, generator=torch.Generator().manual_seed(1))
    x[16:] += 1  # so that the two halves differ
    return TensorDataset(x, sign * (x[:, :2] - x[:, 2:]))


def loader(sign=1):
    return DataLoader(samples(sign), batch_size=BATCH)


def fit(build, strategy, processes=1, data=loader, validate=False, resume=None, **options):
    """The final `state_dict` of `build()` trained under `strategy()`."""

    def train():
        module = build()
        each = trainer(strategy(), processes, **options)
        each.fit(module, data(), loader() if validate else None, ckpt_path=resume)
        return copy.deepcopy(module.state_dict())

    return run(train, processes)


def two_tasks(build, kind, processes=1):
    def train():
        module, memory = build(), EpisodicMemory(per_task=16)
        for sign in (1, -1):
            trainer(kind(memory=memory, workers=2), processes).fit(module, loader(sign))
        return copy.deepcopy(module.state_dict())

    return run(train, processes)


def plain_local_sgd(build, period=1, epochs=EPOCHS):
    """Two copies of the module on `HALVES`, whose floating-point entries are averaged every `period` steps."""

    def train():
        modules, data = [build(), build()], samples()
        optimizers = [module.configure_optimizers() for module in modules]
        for step in range(epochs * 4):
            for module, optimizer, half in zip(modules, optimizers, HALVES, strict=True):
                batch = data[half[step % 4 * BATCH :][:BATCH]]
                optimizer.zero_grad()
                module.training_step(batch, step % 4).backward()
                optimizer.step()
            if (step + 1) % period == 0:
                first, second = (module.state_dict() for module in modules)
                mean = {name: (a + second[name]) / 2 if a.is_floating_point() else a for name, a in first.items()}
                for module in modules:
                    module.load_state_dict(mean)
        return copy.deepcopy(modules[0].state_dict())

    return run(train)


def assert_same(actual, expected, prefix=""):
    chosen = [{name: t for name, t in each.result.items() if name.startswith(prefix)} for each in (actual, expected)]
    assert chosen[1]
    torch.testing.assert_close(*chosen, rtol=0, atol=1e-9)


def assert_any_layout(build, strategy, **options):
    """With a worker in each process nothing is swapped, so that run is the reference."""
    assert_same(fit(build, strategy, 1, **options), fit(build, strategy, 2, **options))


def assert_warned_once(outcome, pattern):
    assert len(outcome.warnings_with(pattern)) == 1, outcome.warned


def assert_refused(outcome, pattern):
    assert re.search(pattern, (outcome.error or "").strip().rpartition("\n")[2]), outcome.error


def stock_ddp():
    return DDPStrategy(find_unused_parameters=True)


ring = partial(DecentralizedSGD, "ring", workers=2)
ring_of_four = partial(DecentralizedSGD, "ring", workers=4)
all_reduce = partial(AllReduceSGD, workers=2)
local_sgd = partial(LocalSGD, period=1, partition=HALVES)


class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 2)

    def features(self, x):
        return self.body(x).tanh()

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.head(self.features(batch[0])), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.mse_loss(self.head(self.body(batch[0]).tanh()), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD([*self.body.parameters(), *self.head.parameters()], lr=0.1)
