"""A module's dealings with the processes, its data and its files, and what it is told when it fails."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from safetensors.torch import load_file, save_model
from torch import nn
from torch.utils.data import DataLoader, Subset

from lightning_dopt import (
    AGEM,
    GEM,
    AllReduceSGD,
    BatchNormRecalibration,
    DecentralizedSGD,
    LocalSGD,
    RandomSearch,
)
from tests._engine.module.support import (
    BATCH,
    HALVES,
    SAMPLES,
    Net,
    all_reduce,
    assert_any_layout,
    assert_refused,
    assert_same,
    assert_warned_once,
    fit,
    loader,
    ring,
    ring_of_four,
    run,
    samples,
    stock_ddp,
    trainer,
    two_tasks,
)

pytestmark = pytest.mark.shares_processes


def test_negatives_gathered_when_world_size_exceeds_one_are_refused_or_are_those_of_ddp():
    class Contrastive(Net):
        def training_step(self, batch, batch_idx):
            queries, keys = self.head(self.features(batch[0])), batch[1]
            if self.trainer.world_size > 1:
                keys = self.all_gather(keys).flatten(0, 1)
            return F.cross_entropy(queries @ keys.T, torch.arange(BATCH) + BATCH * self.global_rank)

    assert_refused(fit(Contrastive, all_reduce), "all_gather.*one worker per process")
    assert_same(fit(Contrastive, all_reduce, 2), fit(Contrastive, stock_ddp, 2))


def test_a_process_may_skip_its_first_batch_while_another_logs_with_sync_dist():
    class Skipping(Net):
        def training_step(self, batch, batch_idx):
            if self.global_step == 0 and self.trainer.strategy.current_worker == 1:
                return None
            loss = super().training_step(batch, batch_idx)
            self.log("loss", loss, sync_dist=True)
            return loss

    assert_any_layout(Skipping, ring)


def test_safetensors_can_save_the_module_in_a_hook(tmp_path):
    class Exporting(Net):
        def on_train_epoch_end(self):
            save_model(self, str(tmp_path / "model.safetensors"))

    final = fit(Exporting, ring).result
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(final))


def test_a_collate_function_changed_between_epochs_is_used_as_under_ddp():
    def coarse(items):
        x, y = torch.utils.data.default_collate(items)
        return x, y.round()

    class Staged(Net):
        def on_train_epoch_end(self):
            self.trainer.train_dataloader.collate_fn = coarse

    assert_same(fit(Staged, all_reduce), fit(Staged, stock_ddp, 2))


def test_samples_added_to_the_data_set_between_epochs_are_trained_on():
    class Curriculum(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("new_samples", torch.tensor(0))

        def training_step(self, batch, batch_idx):
            self.new_samples += torch.isin(batch[0][:, 0], samples()[16:][0][:, 0]).sum()
            return super().training_step(batch, batch_idx)

        def on_train_epoch_end(self):
            self.trainer.train_dataloader.dataset.indices = list(range(SAMPLES))

    def first_half():
        return DataLoader(Subset(samples(), HALVES[0]), batch_size=BATCH, shuffle=True)

    assert fit(Curriculum, lambda: "auto", data=first_half, max_epochs=4).result["new_samples"] > 0
    outcome = fit(Curriculum, all_reduce, data=first_half, max_epochs=4)
    assert_warned_once(outcome, "reload_dataloaders_every_n_epochs")
    assert outcome.result["new_samples"].item() > 0


def test_the_error_names_the_worker_where_a_nan_began():
    class Unlucky(Net):
        def training_step(self, batch, batch_idx):
            spoilt = self.global_step == 1 and self.trainer.strategy.current_worker == 2
            return super().training_step(batch, batch_idx) * (torch.nan if spoilt else 1)

    error = fit(Unlucky, ring_of_four, max_epochs=4).error
    assert re.search(r"\bworker 2\b", error or ""), error


def test_nan_statistics_of_one_worker_never_replace_the_good_checkpoint(tmp_path):
    class Guarded(Net):
        """It skips a batch with no finite loss, so its weights stay sound. BatchNorm has counted the batch by then."""

        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

        def training_step(self, batch, batch_idx):
            spoilt = self.global_step == 5 and self.trainer.strategy.current_worker == 1
            loss = super().training_step((batch[0] * (torch.inf if spoilt else 1), batch[1]), batch_idx)
            return loss if loss.isfinite() else None

    fit(Guarded, ring, callbacks=[ModelCheckpoint(tmp_path)], enable_checkpointing=True)
    (path,) = tmp_path.glob("*.ckpt")
    assert [name for name, value in torch.load(path)["state_dict"].items() if not value.isfinite().all()] == []


class Carrying(Net):
    """Its step hands a state on to the next, as truncated backpropagation through time does."""

    def __init__(self):
        super().__init__()
        self.carry, self.norm = torch.zeros(4), nn.BatchNorm1d(4, affine=False)

    def features(self, x):
        hidden = super().features(x + self.carry)
        self.carry = hidden.detach().mean(0)
        return self.norm(hidden)


@pytest.mark.parametrize("kind", [GEM, AGEM])
def test_replay_trains_alike_on_any_layout_when_the_step_keeps_state(kind):
    assert_same(two_tasks(Carrying, kind), two_tasks(Carrying, kind, 2))


def test_recalibration_is_alike_on_any_layout_when_the_step_keeps_state():
    assert_any_layout(Carrying, ring, callbacks=[BatchNormRecalibration(batches=4)])


def test_random_search_trains_a_step_that_differentiates_its_input_or_says_what_to_do():
    class Forces(Net):
        def __init__(self, enables_grad):
            super().__init__()
            self.enables_grad = enables_grad

        def training_step(self, batch, batch_idx):
            with torch.set_grad_enabled(self.enables_grad or torch.is_grad_enabled()):
                positions = batch[0].clone().requires_grad_()
                energy = self.head(self.features(positions)).sum()
                (forces,) = torch.autograd.grad(energy, positions, create_graph=True)
                return F.mse_loss(forces[:, :2], batch[1])

    search = partial(RandomSearch, workers=2)
    assert "with torch.enable_grad()" in fit(partial(Forces, False), search).error
    assert not torch.equal(fit(partial(Forces, True), search).result["head.weight"], run(Net).result.head.weight)


def test_a_callbacks_world_size_counts_the_processes():
    class Starting(Net):
        def on_train_end(self):
            assert self.trainer.world_size == 4

    reader = LambdaCallback(on_train_end=lambda trainer, module: module.head.bias.data.fill_(trainer.world_size))
    assert fit(Starting, ring_of_four, callbacks=[reader]).result["head.bias"].tolist() == [1, 1]


@pytest.mark.parametrize("options", [{}, {"log_every_n_steps": 4}], ids=["at a validation", "at a logging step"])
@pytest.mark.parametrize(
    "strategy", [partial(DecentralizedSGD, overlap=False), partial(LocalSGD, period=2), AllReduceSGD]
)
def test_a_nan_is_traced_to_another_process(strategy, options):
    class Unlucky(Net):
        def training_step(self, batch, batch_idx):
            spoilt = self.global_step == 0 and self.trainer.strategy.current_worker == 3
            return super().training_step(batch, batch_idx) * (torch.nan if spoilt else 1)

    error = fit(Unlucky, partial(strategy, workers=4), 2, max_epochs=4, **options).error
    assert re.search(r"of worker 3 are not finite", error or ""), error


def test_safetensors_can_save_a_worker_in_a_batch_hook():
    class Exporting(Net):
        def on_train_batch_end(self, *_):
            save_model(self, f"{self.trainer.strategy.current_worker}.safetensors")

    final = fit(Exporting, ring).result
    first, second = (load_file(f"{worker}.safetensors") for worker in range(2))
    torch.testing.assert_close({name: (first[name] + second[name]) / 2 for name in first}, dict(final))


@pytest.mark.parametrize(("reduction", "expected"), [("sum", 4 * 1 + 3 * 2), ("mean", (4 * 1 + 3 * 2) / 7)])
def test_a_process_that_skips_a_step_does_not_count_the_others_values_again(reduction, expected):
    class Skipping(Net):
        def training_step(self, batch, batch_idx):
            if (self.global_rank, batch_idx) == (1, 2):
                return None
            self.log("value", 1.0 + self.global_rank, on_epoch=True, sync_dist=True, reduce_fx=reduction)
            return super().training_step(batch, batch_idx)

    def logged():
        (each := trainer(ring(), 2, max_epochs=1)).fit(Skipping(), loader())
        return each.callback_metrics["value_epoch"].item()

    assert run(logged, 2).result == pytest.approx(expected)


def test_a_process_may_skip_its_first_batch_under_manual_optimization_too():
    class Skipping(Net):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            if (self.current_epoch, batch_idx, self.trainer.strategy.current_worker) != (0, 0, 1):
                self.log("loss", loss := super().training_step(batch, batch_idx), sync_dist=True)
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()

    assert_any_layout(Skipping, ring)
