"""Lightning's own features do what they do under a stock Trainer."""

from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, ModelPruning
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, Subset

from lightning_dopt import DiLoCo, FedAvg, LocalSGD, Scaffold, WorkerValidation
from tests._engine.module.support import (
    BATCH,
    HALVES,
    Net,
    all_reduce,
    assert_same,
    fit,
    loader,
    ring_of_four,
    run,
    samples,
    stock_ddp,
    trainer,
)


@pytest.mark.parametrize("strategy", [all_reduce, partial(LocalSGD, period=1, workers=2)])
def test_pruning_with_rewinding_is_as_under_ddp(strategy):
    class Rewound(Net):
        def on_train_batch_start(self, batch, batch_idx):
            if (self.current_epoch, batch_idx) == (1, 0):
                assert torch.equal(self.head.weight_orig, first) == rewinds

    rewinds = pl.__version__ != "2.5.3"  # which rewinds a copy that the next pass replaces
    first = run(Net).result.head.weight
    ours, theirs = (
        fit(Rewound, each, processes, callbacks=[ModelPruning("l1_unstructured", amount=0.2)], max_epochs=2)
        for each, processes in ((strategy, 1), (stock_ddp, 2))
    )
    assert torch.equal(ours.result["head.weight"] == 0, theirs.result["head.weight"] == 0)


@pytest.mark.parametrize("processes", [1, 2])
def test_weights_that_are_merged_for_validation_and_taken_apart_leave_the_workers_apart(processes):
    class Merging(Net):
        def on_validation_start(self):
            self.body.weight.data += self.head.weight.data.T @ self.head.weight.data

        def on_validation_end(self):
            self.body.weight.data -= self.head.weight.data.T @ self.head.weight.data

    assert_same(fit(Merging, ring_of_four, processes, validate=True), fit(Net, ring_of_four))


def test_weights_that_are_taken_apart_only_in_the_next_epoch_leave_the_workers_apart():
    class Merging(Net):
        def on_validation_start(self):
            if self.current_epoch == 0:
                self.body.weight.data += self.head.weight.data.T @ self.head.weight.data

        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.body.weight.data -= self.head.weight.data.T @ self.head.weight.data

    assert_same(fit(Merging, ring_of_four, validate=True), fit(Net, ring_of_four))


@pytest.mark.parametrize("size", [2, 8])
def test_a_batch_size_that_is_changed_in_place_counts_from_the_next_epoch(size):
    class Resizing(Net):
        def on_train_epoch_end(self):
            self.trainer.train_dataloader.batch_sampler.batch_size = size

    assert_same(fit(Resizing, all_reduce), fit(Resizing, stock_ddp, 2))
    if size > BATCH:  # with smaller batches a client still takes a whole pass, where Lightning keeps its steps
        assert_same(fit(Resizing, partial(FedAvg, workers=1)), fit(Resizing, lambda: "auto"))


def test_a_set_that_grows_under_fixed_shards_is_refused():
    class Growing(Net):
        def on_train_epoch_end(self):
            self.trainer.train_dataloader.dataset.indices = range(32)

    outcome = fit(Growing, partial(FedAvg, workers=2), data=lambda: DataLoader(Subset(samples(), HALVES[0]), BATCH))
    assert "reload_dataloaders_every_n_epochs" in outcome.error


class Noting(Net):
    """Worker 1 ends its pass after one batch, and any other after three."""

    def __init__(self, stops):
        super().__init__()
        self.stops, self.seen = stops, []

    def on_train_batch_start(self, batch, batch_idx):
        if self.stops and batch_idx == (1 if self.global_rank == 1 else 3):
            return -1
        self.seen.append((self.global_rank, float(batch[0].sum())))


def seen(strategy, stops, **options):
    trainer(strategy, max_epochs=3, **options).fit(module := Noting(stops), DataLoader(samples(), 2, shuffle=True))
    return module.seen, module.state_dict()


def test_overfit_batches_repeats_each_clients_batch():
    batches, _ = run(partial(seen, FedAvg(workers=2), False, overfit_batches=1)).result
    assert len(batches) == 6 and len(set(batches)) == 2


@pytest.mark.parametrize("kind", [FedAvg, Scaffold])
def test_a_client_ends_its_own_pass_with_minus_one(kind):
    (batches, weights), (_, together) = (
        run(partial(seen, kind(workers=3, vectorize=each), True)).result for each in (False, True)
    )
    assert [worker for worker, _ in batches] == [0, 0, 0, 1, 2, 2, 2] * 3
    torch.testing.assert_close(together, weights, rtol=0, atol=1e-9)


def test_worker_validation_changes_no_rate_and_no_scheduler():
    class Meddling(Net):
        def on_validation_epoch_end(self):
            self.plateau.step(1.0)
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
            return optimizer

    watched = fit(Meddling, ring_of_four, validate=True, max_epochs=4, callbacks=[WorkerValidation()])
    assert_same(watched, fit(Meddling, ring_of_four, validate=True, max_epochs=4))


def test_an_optimizer_that_talks_on_its_own_is_refused_by_name():
    class Zero(Net):
        def configure_optimizers(self):
            return ZeroRedundancyOptimizer(self.parameters(), torch.optim.AdamW, lr=0.01)

    assert "ZeroRedundancyOptimizer talks" in fit(Zero, partial(DiLoCo, period=3), 2).error


@pytest.mark.parametrize("monitor", ["train_loss", "val_loss"])
def test_rounds_without_clients_use_up_nobodys_patience(monitor):
    losses = []

    class Plateau(Net):
        def training_step(self, batch, batch_idx):
            self.log("train_loss", loss := super().training_step(batch, batch_idx), on_step=False, on_epoch=True)
            losses.append(loss.detach())
            return loss

        def on_train_epoch_end(self):
            self.log("spread", torch.stack(losses).std())
            losses.clear()

        def configure_optimizers(self):
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(super().configure_optimizers(), patience=0)
            return {"optimizer": scheduler.optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": monitor}}

    def train():
        strategy = FedAvg(workers=2, cohort=lambda round, _: [0, 1] if round % 3 == 2 else [])
        callbacks = [EarlyStopping(monitor, patience=1), ModelCheckpoint(".", monitor=monitor)]
        (each := trainer(strategy, max_epochs=9, callbacks=callbacks)).fit(Plateau(), loader(), loader())
        return each.global_step, each.optimizers[0].param_groups[0]["lr"]

    assert run(train).result == (9, 0.1)
