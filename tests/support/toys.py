"""A tiny regression problem in float64, and short ways to train on it."""

import warnings
from contextlib import contextmanager
from functools import partial

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from tests.support.processes import first_of
from tests.support.training import quiet_trainer

SGD = partial(torch.optim.SGD, lr=0.05)
MOMENTUM = partial(SGD, momentum=0.5)
ADAM = partial(torch.optim.Adam, lr=0.02)


def samples(count, seed=0, sign=1):
    inputs = torch.randn(count, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, sign * (inputs[:, 0] - inputs[:, 1] / 2 + 2))


def loader(count=96, batch_size=4, **options):
    return DataLoader(samples(count), batch_size=batch_size, **options)


def shards(workers, size):
    """Index lists: worker k has the k-th run of `size` samples."""
    return [list(range(k * size, (k + 1) * size)) for k in range(workers)]


class Stream(IterableDataset):
    def __init__(self, count, seed=0):
        self.samples = samples(count, seed)

    def __iter__(self):
        return iter(self.samples)


class Net(pl.LightningModule):
    """Two layers that always start from the same weights. `noisy` adds BatchNorm and dropout."""

    def __init__(self, optimizer=SGD, noisy=False, decay=None, interval="step"):
        super().__init__()
        torch.manual_seed(1)
        middle = [nn.BatchNorm1d(6), nn.Dropout(0.2)] if noisy else []
        # No bias: before BatchNorm its gradient is rounding error, which Adam would magnify.
        self.body = nn.Sequential(nn.Linear(4, 6, bias=False), *middle, nn.Tanh())
        self.head = nn.Linear(6, 1)
        self.make_optimizer, self.decay, self.interval = optimizer, decay, interval
        self.double()

    def forward(self, inputs):
        hidden = self.body(inputs.to(self.body[0].weight.dtype))
        return self.head(hidden.to(self.head.weight.dtype)).squeeze(1)

    def loss(self, batch):
        inputs, targets = batch
        return (self(inputs) - targets).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        optimizer = self.make_optimizer([p for p in self.parameters() if p.requires_grad])
        if self.decay is None:
            return optimizer
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, self.decay)
        return [optimizer], [{"scheduler": scheduler, "interval": self.interval}]

    @property
    def worker(self):
        return self.trainer.strategy.current_worker


class Scored(Net):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), batch_size=len(batch[1]), sync_dist=True)


class Manual(Net):
    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class Sparse(Net):
    """Looks its features up in a table with sparse gradients."""

    def __init__(self, **options):
        super().__init__(**options)
        self.body = nn.Embedding(8, 6, sparse=True, dtype=torch.float64)

    def forward(self, inputs):
        return self.head(self.body((inputs[:, 0] + 4).long().clamp(0, 7)) / 2).squeeze(1)


class UnfreezeBody(BaseFinetuning):
    """The body is frozen in the first epoch only."""

    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.body)

    def finetune_function(self, pl_module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(pl_module.body, optimizer, initial_denom_lr=1)


class SaveAfterBatches(pl.Callback):
    """Writes `<n>.ckpt` after the n-th batch of the run."""

    def __init__(self, *counts):
        self.counts, self.seen = counts, 0

    def on_train_batch_end(self, trainer, *_):
        self.seen += 1
        if self.seen in self.counts:
            trainer.save_checkpoint(f"{self.seen}.ckpt")


def float16_with_scaler(scale=64.0):
    """On a CPU the Trainer turns precision="16-mixed" into bf16, which has no scaler."""
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))


def state_of(module):
    return {name: value.clone() for name, value in module.state_dict().items()}


def score(module, data=None):
    with torch.no_grad():
        return module.eval().loss((data or samples(96)).tensors).item()


def fit(module, strategy, data=None, validation=None, *, devices=1, resume=None, save=None, **options):
    """Fit in this process, for one epoch unless told otherwise. Returns the Trainer."""
    pl.seed_everything(0, verbose=False)
    trainer = quiet_trainer(strategy, devices, **({} if "max_steps" in options else {"max_epochs": 1}) | options)
    trainer.fit(module, loader() if data is None else data, validation, ckpt_path=resume)
    if save:
        trainer.save_checkpoint(save)
    return trainer


def trained(module, *arguments, devices=1, **options):
    """The module's state after `fit` on that many processes."""

    def run():
        fit(module, *arguments, devices=devices, **options)
        return state_of(module)

    return first_of(devices, run)


def assert_same(actual, expected, tolerance=0.0):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def distance(first, second):
    return max((first[name] - second[name]).abs().max().item() for name in first)


@contextmanager
def warnings_about(word):
    """Gives a list that, on exit, holds the warnings that mention `word`."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found.extend(str(warning.message) for warning in caught if word in str(warning.message))
