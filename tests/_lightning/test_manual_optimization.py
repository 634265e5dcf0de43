"""Modules that step their own optimizers."""

import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from lightning_dopt import AllReduceSGD, DecentralizedSGD, ExchangeCallback, LocalSGD
from tests._engine.plain import mean_of, plain_local_sgd
from tests.support.toys import ADAM, MOMENTUM, Manual, Net, SaveAfterBatches, assert_same, loader, shards, trained


class GAN(Manual):
    def __init__(self):
        super().__init__()
        self.critic = nn.Linear(1, 1, dtype=torch.float64)

    def configure_optimizers(self):
        return ADAM([*self.body.parameters(), *self.head.parameters()]), MOMENTUM(self.critic.parameters())

    def play(self, optimizers, batch, backward):
        fake, real = self(batch[0])[:, None], batch[1][:, None]
        losses = (
            lambda: nn.functional.softplus(-self.critic(fake)).mean(),
            lambda: nn.functional.softplus(self.critic(fake.detach()) - self.critic(real)).mean(),
        )
        for optimizer, loss in zip(optimizers, losses, strict=True):
            optimizer.zero_grad()
            backward(loss())
            optimizer.step()

    def training_step(self, batch, batch_idx):
        self.play(self.optimizers(), batch, self.manual_backward)


def test_a_gan_exchanges_both_networks_every_second_batch():
    exchanged = []

    class Watch(ExchangeCallback):
        def on_before_exchange(self, trainer, pl_module, exchange):
            exchanged.append(set(exchange[0]))

    def run(**options):
        return trained(GAN(), LocalSGD(period=2, workers=3, partition=shards(3, 32)), loader(96), **options)

    def local_step(module, optimizers, batch, step, worker):
        module.play(optimizers, batch, torch.Tensor.backward)

    expected = mean_of(plain_local_sgd(GAN, batches=8, local_step=local_step))
    assert_same(run(callbacks=[Watch(), SaveAfterBatches(3)]), expected, 1e-9)
    assert exchanged == [set(expected)] * 4
    assert_same(run(devices=2, resume="3.ckpt"), expected, 1e-9)


def test_allreduce_with_a_worker_per_process_trains_a_gan_as_ddp_does():
    expected = trained(GAN(), DDPStrategy(find_unused_parameters=True), devices=2)
    assert_same(trained(GAN(), AllReduceSGD(), devices=2), expected, 1e-9)


def test_groups_with_a_worker_per_process_step_manually_as_they_do_automatically():
    def strategy():
        return DecentralizedSGD([[0.75, 0.25], [0.25, 0.75]], workers=4, group_size=2)

    assert_same(trained(Manual(), strategy(), devices=4), trained(Net(), strategy()), 1e-9)


def test_a_scheduler_that_the_module_steps_advances_once_per_batch():
    rates = []

    class Scheduling(Manual):
        def training_step(self, batch, batch_idx):
            rates.append(self.optimizers().param_groups[0]["lr"])
            super().training_step(batch, batch_idx)
            self.lr_schedulers().step()

    trained(Scheduling(decay=0.5), DecentralizedSGD(workers=2), loader(24))
    assert rates == [0.05, 0.05, 0.025, 0.025, 0.0125, 0.0125]
