"""`world_size` and `global_rank` give a module what it gets under DDP with `workers` devices."""

import runpy
import sys
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, Subset, random_split

from lightning_dopt import AllReduceSGD
from tests._engine.module.support import (
    BATCH,
    SAMPLES,
    Net,
    all_reduce,
    assert_refused,
    assert_same,
    fit,
    run,
    samples,
    stock_ddp,
    trainer,
)

pytestmark = pytest.mark.shares_processes


class ScaledRate(Net):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05 * self.trainer.world_size)


class Estimating(Net):
    def configure_optimizers(self):
        steps = self.trainer.world_size * self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), lr=self.trainer.world_size / steps)


class WarmUp(Net):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda s: min(1, (s + 1) * self.trainer.world_size / 12))
        return [optimizer], [{"scheduler": warm_up, "interval": "step"}]


class RateByEpoch(Net):
    def on_train_epoch_start(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.1 / self.trainer.world_size ** (self.current_epoch + 1)


class ByRank(Net):
    def features(self, x):
        return super().features(x + self.global_rank / self.trainer.world_size)


class DividedBatch(Net):
    def train_dataloader(self):
        return DataLoader(samples(), batch_size=8 // self.trainer.world_size)


class DividedInSetup(Net):
    def setup(self, stage):
        self.batch_size = 8 // self.trainer.world_size

    def train_dataloader(self):
        return DataLoader(samples(), batch_size=self.batch_size)


@pytest.mark.parametrize("build", [ScaledRate, Estimating, WarmUp, RateByEpoch, ByRank, DividedBatch, DividedInSetup])
def test_a_module_gets_the_result_of_ddp(build):
    options = {"data": lambda: None} if build in (DividedBatch, DividedInSetup) else {}
    assert_same(fit(build, all_reduce, **options), fit(build, stock_ddp, 2, **options))


class Noting(Net):
    def training_step(self, batch, batch_idx):
        with open("seen", "a") as file:
            print(*batch.tolist(), file=file)
        return self.head.bias.sum()


def by_sampler(trainer, batch_size):
    sampler = DistributedSampler(range(SAMPLES), trainer.world_size, trainer.global_rank)
    return DataLoader(range(SAMPLES), batch_size, sampler=sampler)


def by_slice(trainer, batch_size):
    return DataLoader(Subset(range(SAMPLES), range(trainer.global_rank, SAMPLES, trainer.world_size)), batch_size)


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("divides", [False, True])
@pytest.mark.parametrize("split", [by_sampler, by_slice])
def test_a_loader_that_splits_its_data_covers_every_sample_once(split, divides, processes):
    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return split(self.trainer, 8 // self.trainer.world_size if divides else 2)

    def train():
        each = trainer(AllReduceSGD(workers=4), processes, max_epochs=1, use_distributed_sampler=False)
        each.fit(Noting(), datamodule=Data())

    assert run(train, processes).error is None
    with open("seen") as file:
        batches = [line.split() for line in file]
    assert {len(batch) for batch in batches} == {2}
    assert sorted(int(number) for batch in batches for number in batch) == list(range(SAMPLES))


def test_a_loader_that_is_split_once_and_kept_covers_every_sample():
    class Keeping(Noting):
        loader = None

        def train_dataloader(self):
            self.loader = self.loader or by_slice(self.trainer, BATCH)
            return self.loader

    assert run(lambda: trainer(all_reduce(), max_epochs=1).fit(Keeping())).error is None
    with open("seen") as file:
        assert sorted(map(int, file.read().split())) == list(range(SAMPLES))


def test_a_size_that_divides_a_sum_over_the_processes_counts_those():
    class Averaging(Net):
        def on_train_epoch_end(self):
            torch.distributed.all_reduce(total := torch.ones(2))
            self.head.bias.data.copy_(total / self.trainer.world_size)

    assert fit(Averaging, partial(AllReduceSGD, workers=4), 2).result["head.bias"].tolist() == [1, 1]


def test_data_that_is_split_in_an_epoch_hook_is_refused():
    class Splitting(Net):
        def on_train_start(self):
            self.own = range(self.global_rank, SAMPLES, self.trainer.world_size)

    assert "also uses `global_rank`" in fit(Splitting, all_reduce).error


def test_data_that_is_split_in_setup_is_refused():
    class Data(pl.LightningDataModule):
        def setup(self, stage):
            self.loader = by_slice(self.trainer, BATCH)

        def train_dataloader(self):
            return self.loader

    assert "Split it in `train_dataloader`" in run(lambda: trainer(all_reduce()).fit(Noting(), Data())).error


def test_validation_runs_once_in_a_process_and_counts_those():
    class Counting(Net):
        def on_validation_epoch_end(self):
            self.head.bias.data.fill_(self.trainer.world_size)

    assert fit(Counting, partial(AllReduceSGD, workers=4), 2, validate=True).result["head.bias"].tolist() == [2, 2]


def test_a_size_beside_a_gather_in_an_epoch_hook_is_refused():
    class Averaging(Net):
        def on_train_epoch_end(self):
            self.mean = 1 / self.trainer.world_size * self.all_gather(torch.ones(())).sum()

    assert "`on_train_epoch_end` reads `trainer.world_size`" in fit(Averaging, all_reduce).error
    assert fit(Averaging, all_reduce, 2).error is None


@pytest.mark.parametrize(
    ("hook", "use"),
    [
        ("setup", lambda self: setattr(self, "own", torch.Generator().manual_seed(self.global_rank))),
        ("on_train_start", lambda self: self.own.manual_seed(7 + self.global_rank)),
        ("on_train_epoch_start", lambda self: setattr(self, "own", self.global_rank / 2)),
    ],
)
def test_state_that_a_hook_for_all_workers_makes_from_the_rank_is_refused(hook, use):
    def build():
        module = type("ByRank", (Net,), {hook: lambda self, *_, **__: use(self)})()
        module.own = torch.Generator()
        return module

    assert_refused(fit(build, all_reduce), "uses `global_rank` and sets the module's `own`")
    assert fit(build, all_reduce, 2).error is None


def test_a_rank_may_guard_what_one_process_does():
    class Guarding(Net):
        def on_train_epoch_end(self):
            if self.global_rank == 0:
                self.best = float(self.current_epoch)

    assert_same(fit(Guarding, all_reduce), fit(Net, all_reduce))


def mean_over_processes(module, value):
    if torch.distributed.is_initialized():
        torch.distributed.all_reduce(value)
    return value / module.trainer.world_size


@pytest.mark.parametrize("processes", [1, 2])
def test_a_sum_that_one_process_skips_is_divided_by_one(processes):
    class Averaging(Net):
        def on_train_epoch_end(self):
            self.head.bias.data.copy_(mean_over_processes(self, torch.ones(2)))

    assert fit(Averaging, partial(AllReduceSGD, workers=4), processes).result["head.bias"].tolist() == [1, 1]


@pytest.mark.parametrize("call", ["helpers.summed", "summed"])
def test_so_is_a_sum_by_a_helper_from_another_file(call, tmp_path, monkeypatch):
    (tmp_path / "helpers.py").write_text(HELPERS)
    (tmp_path / "model.py").write_text(MODEL.format(call=call))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "helpers", raising=False)
    averaging = runpy.run_path("model.py")["Averaging"]
    assert fit(averaging, partial(AllReduceSGD, workers=4)).result["head.bias"].tolist() == [1, 1]


HELPERS = """
import torch.distributed as dist

def summed(value):
    if dist.is_initialized():
        dist.all_reduce(value)
    return value
"""
MODEL = """
import helpers, torch
from helpers import summed
from tests._engine.module.support import Net

class Averaging(Net):
    def on_train_epoch_end(self):
        self.head.bias.data.copy_({call}(torch.ones(2)) / self.trainer.world_size)
"""


def test_a_random_split_in_a_data_hook_is_that_of_ddp():
    class Splitting(Net):
        def train_dataloader(self):
            return DataLoader(random_split(samples(), [24, 8])[0], BATCH)

    assert_same(fit(Splitting, all_reduce, data=lambda: None), fit(Splitting, stock_ddp, 2, data=lambda: None))
