"""BatchNormRecalibration."""

import torch
from torch import nn
from torch.utils.data import DataLoader

import lightning_dopt as dopt
from tests.callbacks.support import SIZES, both_layouts
from tests.strategies.problem import (
    BATCH,
    Regression,
    assert_same,
    fit,
    samples,
    shards_of,
    weights_of,
)
from tests.support.processes import first_of
from tests.support.training import quiet_trainer


class Noisy(Regression):
    """Dropout before BatchNorm, so that statistics taken with dropout on are wrong."""

    def __init__(self):
        super().__init__()
        self.net[1] = nn.Sequential(nn.Tanh(), nn.Dropout(0.5))
        self.validated, self.probed = [], []

    def training_step(self, batch, batch_idx):
        if not torch.is_grad_enabled():
            self.probed.append(batch[0])
        self.log("loss", loss := self.loss(batch), on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.validated.append(weights_of(self))


def recalibrated(processes, callbacks, shuffle=False):
    def run():
        model, data = Noisy(), samples(36)
        strategy = dopt.Parle(workers=3, period=3, partition=shards_of(SIZES), seed=0)
        trainer = quiet_trainer(strategy, processes, precision="64-true", max_epochs=2, callbacks=callbacks)
        trainer.fit(model, DataLoader(data, BATCH, shuffle=shuffle), DataLoader(data, 36))
        trainer.save_checkpoint("last.ckpt")
        shown = [*model.validated, torch.load("last.ckpt")["state_dict"], weights_of(model)]
        return shown, model.probed[-12:], dopt.load_workers("last.ckpt"), dict(trainer.callback_metrics)

    return first_of(processes, run)


def test_the_consensus_is_validated_saved_and_returned_with_statistics_of_its_own():
    shown, probed, _, _ = recalibrated(1, [dopt.BatchNormRecalibration(batches=12)])
    assert len(shown) == 4
    assert_same(torch.cat(probed).sort(0).values, samples(36).tensors[0].sort(0).values)
    assert_same(recalibrated(2, [dopt.BatchNormRecalibration(batches=12)])[0], shown)
    for state in shown:
        hidden = nn.functional.linear(torch.cat(probed), state["net.0.weight"], state["net.0.bias"]).tanh()
        assert_same(state["net.2.running_mean"], hidden.mean(0))
        assert_same(state["net.2.running_var"], hidden.view(12, BATCH, 4).var(1).mean(0))


@both_layouts
def test_recalibration_leaves_the_workers_the_data_order_and_the_logs_alone(processes):
    watched = recalibrated(processes, [dopt.BatchNormRecalibration(batches=5)], shuffle=True)
    assert_same(watched[2:], recalibrated(processes, [], shuffle=True)[2:], 0)


def test_recalibration_turns_functional_dropout_off_and_lets_a_step_differentiate():
    class Penalised(Regression):
        def loss(self, batch):
            assert self.training
            inputs = nn.functional.dropout(batch[0], 0.5, self.training).requires_grad_()
            loss = super().loss((inputs, batch[1]))
            return loss + torch.autograd.grad(loss, inputs, create_graph=True)[0].square().sum()

    callbacks = [dopt.BatchNormRecalibration(batches=12)]
    model, _ = fit(dopt.LocalSGD(period=1, workers=2), samples(36), module=Penalised, max_steps=1, callbacks=callbacks)
    assert_same(model.net[2].running_mean, model.net[:2](samples(36).tensors[0]).mean(0).detach())
