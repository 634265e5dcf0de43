"""Where stock Lightning can run the same algorithm, the result is stock Lightning's."""

from functools import partial

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy

from lightning_dopt import AllReduceSGD, DecentralizedSGD, LocalSGD
from tests.support.processes import first_of
from tests.support.toys import ADAM, MOMENTUM, SGD, Net, assert_same, distance, fit, loader, shards, state_of, trained


@pytest.mark.filterwarnings("ignore:.*workers=")
@pytest.mark.parametrize("strategy", [AllReduceSGD, DecentralizedSGD, partial(LocalSGD, period=2)])
def test_one_worker_ends_at_the_weights_of_a_plain_trainer(strategy):
    options = {"data": loader(22), "max_epochs": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
    expected = trained(Net(ADAM, decay=0.9), "auto", **options)
    assert_same(trained(Net(ADAM, decay=0.9), strategy(workers=1, partition=shards(1, 22)), **options), expected, 1e-12)


def test_allreduce_on_any_layout_ends_at_the_weights_and_buffers_of_ddp():
    def run(strategy, devices):
        module = Net(MOMENTUM, noisy=True, decay=0.9).float()
        module.body[2].p = 0.0
        options = {"max_epochs": 3, "accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
        return trained(module, strategy, loader(55, shuffle=True), devices=devices, **options)

    expected = run(DDPStrategy(), 3)
    for devices in (1, 2, 3):
        assert_same(run(AllReduceSGD(workers=3), devices), expected, 1e-5)


class Clock(Net):
    def __init__(self, interval):
        super().__init__(decay=0.5, interval=interval)
        self.ticks = []

    def training_step(self, batch, batch_idx):
        rate = self.optimizers().param_groups[0]["lr"]
        self.ticks.append((self.current_epoch, batch_idx, self.global_step, rate, self.trainer.is_last_batch))
        return self.loss(batch)

    def configure_optimizers(self):
        self.estimate = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


@pytest.mark.parametrize(
    ("interval", "limits"),
    [("step", {"max_steps": 5}), ("epoch", {"max_epochs": 3, "limit_train_batches": 0.7})],
)
def test_counters_and_schedulers_run_as_under_ddp_with_a_device_per_worker(interval, limits):
    def run(strategy, devices):
        module = Clock(interval)
        trainer = fit(module, strategy, loader(55), devices=devices, accumulate_grad_batches=2, **limits)
        return module.ticks, (module.estimate, trainer.global_step, trainer.current_epoch, trainer.num_training_batches)

    ticks, totals = first_of(3, lambda: run(DDPStrategy(), 3))
    assert run(DecentralizedSGD(workers=3), 1) == ([tick for tick in ticks for _ in range(3)], totals)


class Branching(Net):
    """One parameter is used on some batches only, and one never. Weight decay shows a gradient of zero."""

    def __init__(self):
        super().__init__(partial(MOMENTUM, weight_decay=0.1))
        self.sometimes, self.never = (torch.nn.Parameter(torch.ones((), dtype=torch.float64)) for _ in range(2))

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + (self.sometimes.square() if batch[0][0, 0] > 0.5 else 0)


def test_unused_parameters_need_no_flag():
    expected = trained(Branching(), DDPStrategy(find_unused_parameters=True), devices=2)
    assert expected["never"] == 1 > expected["sometimes"]
    for devices in (1, 2):
        assert_same(trained(Branching(), AllReduceSGD(workers=2), devices=devices), expected, 1e-12)


@pytest.mark.parametrize(("compression", "rounding"), [("bf16", 2**-8), ("fp16", 2**-11)])
def test_compressed_gradients_are_rounded_within_a_process_too(compression, rounding):
    def gradient(devices, compression):
        strategy = AllReduceSGD(workers=2, compression=compression)
        after = trained(Net(partial(SGD, lr=1.0)), strategy, devices=devices, max_steps=1)
        return {name: before - after[name] for name, before in state_of(Net()).items()}

    exact = gradient(1, None)
    largest = max(value.abs().max() for value in exact.values())
    for devices in (1, 2):
        assert rounding / 100 < distance(gradient(devices, compression), exact) / largest < 3 * rounding
