"""Writes from hooks reach the workers that the user means."""

from functools import partial

import schedulefree
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, Subset

from lightning_dopt import (
    AllReduceSGD,
    DiLoCo,
    LocalSGD,
)
from tests._engine.module.support import (
    BATCH,
    HALVES,
    Net,
    assert_any_layout,
    assert_refused,
    assert_same,
    fit,
    ring,
    ring_of_four,
    run,
    samples,
    trainer,
)


def test_validation_changes_nothing_under_a_schedule_free_optimizer():
    class Free(Net):
        def configure_optimizers(self):
            optimizer = schedulefree.AdamWScheduleFree(self.parameters(), lr=0.05)
            optimizer.train()
            return optimizer

        def on_validation_start(self):
            self.trainer.optimizers[0].eval()

        def on_validation_end(self):
            self.trainer.optimizers[0].train()

    assert_same(fit(Free, ring_of_four, validate=True), fit(Free, ring_of_four))


def test_moments_zeroed_in_an_epoch_hook_are_zeroed_for_every_worker():
    class Restarting(Net):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.05)

        def on_train_epoch_start(self):
            for state in self.trainer.optimizers[0].state.values():
                state["exp_avg"].zero_()

    assert_any_layout(Restarting, ring)


class Thawing(Net):
    def __init__(self):
        super().__init__()
        self.body.requires_grad_(False)

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 1:
            self.body.requires_grad_(True)


def test_unfreezing_in_a_batch_hook_trains_alike_on_any_layout():
    assert_any_layout(Thawing, partial(LocalSGD, period=2, workers=2))


def test_validation_changes_nothing_after_unfreezing_in_a_batch_hook():
    diloco = partial(DiLoCo, period=3, workers=2)
    assert_same(fit(Thawing, diloco, validate=True, val_check_interval=1), fit(Thawing, diloco))


def test_gossip_resumes_exactly_from_the_step_that_unfroze_a_layer(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    assert fit(Thawing, ring, callbacks=[saver], enable_checkpointing=True).result
    assert_same(fit(Thawing, ring, resume=tmp_path / "step=2.ckpt"), fit(Thawing, ring))


def test_validation_under_a_schedule_free_optimizer_sees_the_mean_of_the_workers_averaged_weights():
    class Free(Net):
        def configure_optimizers(self):
            return schedulefree.AdamWScheduleFree(self.parameters(), lr=0.05)

        def on_train_batch_start(self, *_):
            self.optimizers().train()

        def on_train_end(self):
            self.optimizers().eval()

    def apart():
        states = []
        for half in HALVES:
            trainer().fit(module := Free(), DataLoader(Subset(samples(), half), batch_size=BATCH))
            states.append(module.state_dict())
        return {name: (value + states[1][name]) / 2 for name, value in states[0].items()}

    assert_same(fit(Free, partial(LocalSGD, period=100, partition=HALVES)), run(apart))


def test_another_change_to_the_moments_in_an_epoch_hook_is_refused():
    class Halving(Net):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.05)

        def on_train_epoch_start(self):
            for state in self.trainer.optimizers[0].state.values():
                state["exp_avg"].data.mul_(0.5)

    assert_refused(fit(Halving, ring), "exp_avg.*on_train_batch_start")


def test_unfreezing_in_a_batch_hook_joins_the_mean_gradient_at_once():
    def by_hand():
        module, data = Thawing(), samples()
        optimizer = module.configure_optimizers()
        for step in range(8):
            module.body.requires_grad_(step >= 1)
            optimizer.zero_grad()
            sum(module.training_step(data[half[step % 4 * BATCH :][:BATCH]], 0) / 2 for half in HALVES).backward()
            optimizer.step()
        return module.state_dict()

    assert_same(fit(Thawing, partial(AllReduceSGD, partition=HALVES), 2), run(by_hand))
