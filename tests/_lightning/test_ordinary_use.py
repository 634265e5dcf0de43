"""Things that people do under stock Lightning, and that must neither crash, hang nor be lost."""

from collections import defaultdict

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.utilities import CombinedLoader

from lightning_dopt import DecentralizedSGD, load_workers
from tests.support.toys import (
    ADAM,
    SGD,
    Manual,
    Net,
    SaveAfterBatches,
    Scored,
    assert_same,
    distance,
    fit,
    loader,
    state_of,
    trained,
)


def gossip(**options):
    return DecentralizedSGD(workers=3, **options)


class Collecting(Scored):
    def on_train_epoch_start(self):
        self.outputs = defaultdict(list)

    def training_step(self, batch, batch_idx):
        self.outputs[batch_idx].append(1)
        return self.loss(batch)


class Caching(Scored):
    """A cache that grows with the longest batch, as rotary embeddings have."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.ones(4, dtype=torch.float64), persistent=False)

    def forward(self, inputs):
        if len(inputs) > len(self.cache):
            self.cache = torch.ones(len(inputs), dtype=torch.float64)
        return super().forward(inputs) * self.cache[: len(inputs)]


class Plateaus(Scored):
    def configure_optimizers(self):
        optimizer = SGD(self.parameters())
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)
        return [optimizer], [{"scheduler": plateau, "monitor": "val_loss", "frequency": 2}]


class OwnScheduler(Manual, Scored):
    def configure_optimizers(self):
        optimizer = SGD(self.parameters())
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return optimizer

    def training_step(self, batch, batch_idx):
        assert self.scheduler.last_epoch == self.global_step
        super().training_step(batch, batch_idx)
        self.scheduler.step()


@pytest.mark.parametrize(
    ("module", "options"),
    [
        (lambda: Scored(noisy=True), lambda: {"val_check_interval": 0.5}),
        (Collecting, lambda: {"val_check_interval": 0.5}),
        (Caching, lambda: {"val_check_interval": 0.5}),
        (OwnScheduler, lambda: {"val_check_interval": 0.5}),
        (Scored, lambda: {"val_check_interval": 0.5, "callbacks": [GradientAccumulationScheduler({0: 2})]}),
        (Plateaus, lambda: {"max_epochs": 5}),
    ],
    ids=["modes", "defaultdict", "growing cache", "own scheduler", "accumulation schedule", "plateau frequency"],
)
def test_the_default_checkpoints_resume_exactly(module, options):
    def run(resume=None):
        settings = {"max_epochs": 2} | options()
        settings["callbacks"] = [*settings.get("callbacks", ()), ModelCheckpoint(".", "{step}", save_top_k=-1)]
        return trained(module(), gossip(), loader(48), loader(8, 8), resume=resume, **settings), settings["callbacks"][
            -1
        ]

    unbroken, saver = run()
    for step in (2, 4) if "val_check_interval" in options() else (4, 8):
        assert_same(run(f"step={step}.ckpt")[0], unbroken)


def test_gossip_resumes_exactly_with_a_model_on_its_way_in_mid_accumulation():
    for topology in ("ring", "complete"):

        def run(topology=topology, **options):
            strategy = DecentralizedSGD(topology, workers=4, compression="bf16")
            return trained(Net(ADAM, noisy=True), strategy, accumulate_grad_batches=3, **options)

        unbroken = run(callbacks=[SaveAfterBatches(4)])
        assert "mixing" in torch.load("4.ckpt")["lightning_dopt"]["in_flight"]
        assert_same(run(resume="4.ckpt"), unbroken)


def test_weights_that_the_user_unfreezes_for_a_resume_are_trained():
    class Whole(Net):
        def configure_optimizers(self):
            return SGD(self.parameters())

    frozen = Whole()
    frozen.body.requires_grad_(False)
    before = trained(frozen, gossip(), save="end.ckpt")
    after = trained(Whole(), gossip(), resume="end.ckpt", max_epochs=2)
    assert (after["body.0.weight"] - before["body.0.weight"]).abs().max() > 0.01


def test_a_change_between_fit_and_save_reaches_every_worker():
    module = Net()
    trainer = fit(module, DecentralizedSGD(workers=4))
    module.head.bias.data.fill_(100)
    trainer.save_checkpoint("end.ckpt")
    workers = load_workers("end.ckpt")
    assert [state["head.bias"].item() for state in workers] == [100] * 4
    assert distance(workers[0], workers[1]) > 0


@pytest.mark.parametrize("hook", ["on_before_zero_grad", "on_after_backward", "on_before_optimizer_step"])
def test_a_listening_hook_is_called_for_every_worker_and_changes_nothing(hook):
    """Without a listener the step takes a shorter way."""
    calls = []

    def run(*callbacks):
        averaging = StochasticWeightAveraging(0.01, swa_epoch_start=2)
        options = {"max_epochs": 3, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
        return trained(Net(ADAM, noisy=True), gossip(), loader(48), callbacks=[averaging, *callbacks], **options)

    assert_same(run(pl.callbacks.LambdaCallback(**{hook: lambda *_: calls.append(1)})), run())
    assert len(calls) >= 3 * 3 * 2


def test_overfit_batches_repeats_the_same_batches_of_fixed_shards():
    seen = set()

    class Noting(Net):
        def training_step(self, batch, batch_idx):
            seen.update(batch[1].tolist())
            return self.loss(batch)

    fit(Noting(), gossip(partition="iid"), loader(shuffle=True), overfit_batches=1, max_epochs=4)
    assert len(seen) == 3 * 4


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_torchscript_part_trains_as_the_plain_one_does():
    scripted = Net(noisy=True)
    scripted.head = torch.jit.script(scripted.head)
    assert_same(trained(scripted, gossip()), trained(Net(noisy=True), gossip()), 1e-12)


def test_a_buffer_resized_in_a_step_is_refused_by_name():
    class Resizing(Net):
        def training_step(self, batch, batch_idx):
            self.body[1].running_mean.resize_(7)

    with pytest.raises(RuntimeError, match="running_mean.*before `fit`"):
        fit(Resizing(noisy=True), gossip())


def test_a_callback_on_one_process_only_does_not_hang_the_run():
    def callbacks():
        first = torch.distributed.get_rank() == 0
        return [pl.callbacks.LambdaCallback(on_train_epoch_end=lambda *_: None)] if first else []

    module = Net()
    module.setup = lambda stage: module.trainer.callbacks.extend(callbacks())
    assert_same(trained(module, gossip(timeout=20), devices=2, max_epochs=2), trained(Net(), gossip(), max_epochs=2))


def test_a_combined_loader_is_the_users_again_after_fit():
    class Combining(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch["a"])

    combined, module = CombinedLoader({"a": loader(), "b": loader()}), Combining()
    before = state_of(module)
    assert fit(module, gossip(), combined).global_step == 8
    assert fit(module, "auto", combined).global_step == 24
    assert distance(state_of(module), before) > 0
