"""A rule of the user's loses nothing in silence."""

from functools import partial

import pytest
import torch

import lightning_dopt as dopt
from tests.engine.toys import Net, SaveAfterBatches, assert_same, fit, trained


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
