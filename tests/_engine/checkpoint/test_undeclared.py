"""A rule of the user's loses nothing in silence."""

from functools import partial

import pytest
import torch
from lightning.pytorch.plugins import AsyncCheckpointIO

import lightning_dopt as dopt
from tests.support.toys import Net, SaveAfterBatches, assert_same, fit, trained


class Forgetful(dopt.WorkerStrategy):
    """It declares nothing."""

    def start(self):
        self.pull, self.history, self.random = 0.1, [], torch.Generator().manual_seed(0)
        self.bias = self.world.workers[0].weights.part("head.bias")
        self.offset = self.world.workers[0].weights.clone().zero_()

    def after_step(self, step):
        self.pull *= 0.5
        self.history.append(step)
        self.offset.add_(self.offset.clone().normal_(self.random), alpha=0.01)
        for worker in self.world.workers:
            worker.weights.mul_(1 - self.pull / len(self.history)).add_(self.offset)


class ByRow(dopt.WorkerStrategy):
    def start(self):
        self.trails = [worker.weights.clone() for worker in self.world.workers]

    def after_step(self, step):
        for worker, trail in zip(self.world.workers, self.trails, strict=True):
            worker.weights.lerp_(trail.lerp_(worker.weights, 0.5), 0.1)


def unbroken(kind, devices):
    return trained(Net(), kind(workers=2), devices=devices, callbacks=[SaveAfterBatches(4)])


@pytest.mark.parametrize(
    ("kind", "before", "after"), [(Forgetful, 1, 2), (Forgetful, 2, 1), (ByRow, 1, 1), (ByRow, 2, 2)]
)
def test_attributes_that_change_are_saved(kind, before, after):
    expected = unbroken(kind, before)
    assert_same(trained(Net(), kind(), devices=after, resume="4.ckpt"), expected, 1e-12)


def test_an_attribute_that_belongs_to_another_layout_is_named():
    unbroken(ByRow, 2)
    with pytest.raises(ValueError, match="ByRow has changed its attribute `trails`"):
        fit(Net(), ByRow(), resume="4.ckpt")


def test_an_attribute_without_a_plain_form_is_named_unless_it_may_start_afresh():
    class Counting(dopt.WorkerStrategy):
        def after_step(self, step):
            self.numbers = iter(range(step))

    expected = unbroken(Counting, 1)
    with pytest.raises(ValueError, match="`numbers`.*`unsaved_attributes`"):
        fit(Net(), Counting(), resume="4.ckpt")
    Counting.unsaved_attributes = ["numbers"]
    assert_same(trained(Net(), Counting(), resume="4.ckpt"), expected)


@pytest.mark.parametrize("tool", ["mean", "gather", "neighbours", "exact_mean"])
def test_an_entry_that_is_no_weight_is_refused_by_name(tool):
    class WithMass(dopt.WorkerStrategy):
        def start(self):
            declare = getattr(self.world, tool)
            declare = partial(declare, topology="ring") if tool == "neighbours" else declare
            self.send = declare if tool == "exact_mean" else declare("sent").start

        def after_step(self, step):
            self.send([dopt.Vector({**k.weights.named, "mass": torch.ones(1)}) for k in self.world.workers])

    with pytest.raises(ValueError, match="'mass'"):
        fit(Net(), WithMass(workers=2))


class Decay:
    value = 0.1

    def __call__(self):
        self.value *= 0.5
        return self.value


class WithHelpers(dopt.WorkerStrategy):
    def start(self):
        self.layer = torch.nn.Linear(1, 1)
        torch.nn.init.constant_(self.layer.bias, 0.1)
        self.solver = torch.optim.SGD(self.layer.parameters(), lr=0.1)
        self.schedule, self.decay = torch.optim.lr_scheduler.StepLR(self.solver, 3, 0.5), Decay()
        self.mixed = {"pull": 0.1, "mean": self.world.mean("mean")}

    def after_step(self, step):
        self.device = self.root_device
        self.solver.step()
        self.schedule.step()
        self.layer.bias.mul_(0.5)
        self.mixed["pull"] *= 0.5
        pull = self.schedule.get_last_lr()[0] + self.decay() + self.layer.bias.item() + self.mixed["pull"]
        mean = self.mixed["mean"].start([worker.weights for worker in self.world.workers]).wait()
        for worker in self.world.workers:
            worker.weights.lerp_(mean, 0.5).mul_(1 - pull / 4)


def test_schedulers_modules_and_helpers_of_the_rules_own_are_saved():
    expected = unbroken(WithHelpers, 1)
    assert_same(trained(Net(), WithHelpers(), resume="4.ckpt"), expected)


def test_lightnings_own_attributes_are_not_taken_for_the_rules():
    expected = trained(Net(), dopt.LocalSGD(workers=2), plugins=[AsyncCheckpointIO()], callbacks=[SaveAfterBatches(4)])
    assert torch.load("4.ckpt")["lightning_dopt"]["undeclared"]["common"] == {}
    assert_same(trained(Net(), dopt.LocalSGD(), resume="4.ckpt"), expected)
