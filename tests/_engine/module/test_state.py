"""State that a step changes belongs to its worker, wherever the module keeps it."""

import copy
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.ao import quantization
from torchmetrics import MeanMetric

from lightning_dopt import (
    GEM,
    AllReduceSGD,
    FedAvg,
    LocalSGD,
    RandomSearch,
)
from tests._engine.module.support import (
    BATCH,
    SAMPLES,
    Net,
    all_reduce,
    assert_any_layout,
    assert_refused,
    assert_same,
    assert_warned_once,
    fit,
    local_sgd,
    plain_local_sgd,
    ring,
    ring_of_four,
    stock_ddp,
    two_tasks,
)

pytestmark = pytest.mark.shares_processes


def test_the_references_agree_on_a_module_that_does_nothing_unusual():
    assert_same(fit(Net, all_reduce), fit(Net, stock_ddp, 2))
    assert_same(fit(Net, local_sgd), plain_local_sgd(Net))
    assert_same(two_tasks(Net, GEM), two_tasks(Net, GEM, 2))
    assert_any_layout(Net, ring_of_four, validate=True)


def test_a_parameter_made_anew_in_forward_is_the_workers_own():
    class Remade(Net):
        def __init__(self):
            super().__init__()
            self.codebook = nn.Parameter(torch.zeros(4))

        def features(self, x):
            hidden = super().features(x)
            self.codebook = nn.Parameter(self.codebook.detach().lerp(hidden.detach().mean(0), 0.5))
            return hidden - self.codebook

    assert_any_layout(Remade, ring)


def test_a_buffer_that_starts_as_none_is_averaged_like_any_other():
    class Centred(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", None)

        def features(self, x):
            self.centre = x.mean(0) if self.centre is None else self.centre.lerp(x.mean(0), 0.2)
            return super().features(x - self.centre)

    assert_same(fit(Centred, local_sgd), plain_local_sgd(Centred))


def test_a_teacher_updated_in_the_step_moves_once_a_step_as_under_ddp():
    class Taught(Net):
        def __init__(self):
            super().__init__()
            self.teacher = copy.deepcopy(self.body)

        def training_step(self, batch, batch_idx):
            with torch.no_grad():
                for slow, fast in zip(self.teacher.parameters(), self.body.parameters(), strict=True):
                    slow.lerp_(fast, 0.2)
                target = self.teacher(batch[0])
            return super().training_step(batch, batch_idx) + F.mse_loss(self.body(batch[0]), target)

    assert_same(fit(Taught, all_reduce), fit(Taught, stock_ddp, 2))
    assert_refused(fit(Taught, partial(RandomSearch, workers=2)), r"teacher\.weight.*Freeze")


@pytest.mark.parametrize("holder", [tuple, list, dict])
def test_optimizers_that_the_module_keeps_in_a_container_have_a_state_for_each_worker(holder):
    class Keeper(Net):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def configure_optimizers(self):
            made = [torch.optim.Adam(part.parameters(), lr=0.05) for part in (self.body, self.head)]
            self.solvers = dict(enumerate(made)) if holder is dict else holder(made)
            return made[0]

        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()
            self.solvers[1].step()

    assert_any_layout(Keeper, ring)


def test_optimizers_stepped_by_gradient_hooks_have_a_state_for_each_worker():
    class Fused(Net):
        def on_fit_start(self):
            self.solvers = {p: torch.optim.Adam([p], lr=0.05) for p in self.parameters()}
            for parameter in self.solvers:
                parameter.register_post_accumulate_grad_hook(self.step_one)

        def step_one(self, parameter):
            self.solvers[parameter].step()
            parameter.grad = None

    assert_any_layout(Fused, ring)


def test_an_attribute_set_on_a_parameter_is_the_workers_own():
    class Smoothed(Net):
        def on_before_optimizer_step(self, optimizer):
            for parameter in self.parameters():
                parameter.smooth_grad = 0.9 * getattr(parameter, "smooth_grad", 0) + parameter.grad
                parameter.grad.copy_(parameter.smooth_grad)

    assert_any_layout(Smoothed, ring)


def test_tensors_in_a_plain_object_are_the_workers_own():
    class Average:
        def __init__(self, parameters):
            self.values = [parameter.detach().clone() for parameter in parameters]

    class Shadowed(Net):
        def __init__(self):
            super().__init__()
            self.shadow = Average(self.parameters())

        def on_train_batch_end(self, *_):
            for value, parameter in zip(self.shadow.values, self.parameters(), strict=True):
                value.lerp_(parameter.detach(), 0.1)

        def on_train_end(self):
            self.load_state_dict(dict(zip(self.state_dict(), self.shadow.values, strict=True)))

    assert_any_layout(Shadowed, ring)


def test_a_tensor_attribute_changed_with_plus_equals_is_the_workers_own():
    class Warming(Net):
        def __init__(self):
            super().__init__()
            self.batches_seen = torch.zeros(())

        def training_step(self, batch, batch_idx):
            self.batches_seen += 1
            return super().training_step(batch, batch_idx) * (self.batches_seen / 10).clamp(max=1)

    assert_same(fit(Warming, all_reduce), fit(Warming, stock_ddp, 2))


def test_running_statistics_kept_in_frozen_parameters_are_the_workers_own_and_named():
    class Tracking(Net):
        def __init__(self):
            super().__init__()
            self.input_mean = nn.Parameter(torch.zeros(4), requires_grad=False)

        def features(self, x):
            self.input_mean.data.lerp_(x.mean(0), 0.2)
            return super().features(x - self.input_mean)

    assert_warned_once(fit(Tracking, local_sgd), "input_mean.*buffer")
    assert_any_layout(Tracking, local_sgd)


class Helper:
    def __init__(self):
        self.mean, self.count = torch.zeros(4), 0


class Hoarding(Net):
    """It keeps a running mean in each kind of place below its attributes, and resets one between epochs."""

    def __init__(self):
        super().__init__()
        self.helper, self.cache, self.layers = Helper(), {}, [None, torch.zeros(4)]
        self.total, self.meter, self.lazy = {"deep": [torch.zeros(4)]}, SimpleNamespace(sum=torch.zeros(4)), None

    def on_train_epoch_start(self):
        self.total["deep"][0].zero_()
        self.meter.sum = torch.zeros(4)

    def features(self, x):
        mean = x.mean(0)
        self.helper.mean, self.helper.count = self.helper.mean + mean, self.helper.count + 1
        self.cache["mean"] = self.cache.get("mean", 0) / 2 + mean
        self.layers[0] = mean if self.layers[0] is None else self.layers[0].lerp(mean, 0.3)
        self.total["deep"][0].add_(mean)
        shift = self.helper.mean / self.helper.count + self.cache["mean"] + self.layers[0] + self.total["deep"][0]
        self.meter.sum += mean
        self.cache.setdefault("made late", {"sum": torch.zeros(4)})["sum"].add_(mean)
        self.lazy = mean.clone() if self.lazy is None else self.lazy.lerp_(mean, 0.3)
        shift = shift + self.meter.sum + self.cache["made late"]["sum"] + self.lazy
        return super().features(x + shift / 10)


def test_state_below_attributes_is_as_under_ddp():
    assert_same(fit(Hoarding, all_reduce), fit(Hoarding, stock_ddp, 2))


@pytest.mark.parametrize("strategy", [ring, partial(FedAvg, workers=3), partial(RandomSearch, workers=2)])
def test_state_below_attributes_is_alike_on_any_layout_and_after_a_resume(strategy):
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    unbroken = fit(Hoarding, strategy, callbacks=[saver], max_epochs=3)
    assert_same(fit(Hoarding, strategy, 2, max_epochs=3), unbroken)
    assert_same(fit(Hoarding, strategy, 2, max_epochs=3, resume="step=2.ckpt"), unbroken)


def test_an_entry_that_workers_overwrite_in_turn_is_their_own():
    class Indexed(Net):
        def __init__(self):
            super().__init__()
            self.by_layer = {}

        def features(self, x):
            self.by_layer[0] = self.by_layer.get(0, 0) / 2 + x.mean(0)
            return super().features(x + self.by_layer[0])

    assert_any_layout(Indexed, ring)


def test_an_ordinary_module_with_metrics_and_collected_outputs_is_not_warned_of():
    class Ordinary(Net):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.1))
            self.metric, self.outputs, self.scale = MeanMetric(), defaultdict(list), torch.ones(2)
            self.save_hyperparameters({"names": ["a", "b"]})

        def training_step(self, batch, batch_idx):
            self.metric(loss := super().training_step(batch, batch_idx) * self.scale.mean())
            self.outputs["loss"].append(loss.detach())
            self.log("loss", self.metric)
            return loss

        def on_train_start(self):
            self.handles = {"trainer": self.trainer, "optimizer": self.optimizers()}

        def on_train_epoch_end(self):
            assert len(self.outputs["loss"]) == self.metric.weight == SAMPLES / BATCH
            self.outputs["loss"].clear()

    assert not fit(Ordinary, ring_of_four, validate=True).warnings_with("worker")


class Quantised(Net):
    """Its observers get an entry for each channel in the first pass."""

    def __init__(self):
        super().__init__()
        self.quantise = quantization.FakeQuantize(
            quantization.MovingAveragePerChannelMinMaxObserver, dtype=torch.qint8, qscheme=torch.per_channel_symmetric
        )

    def features(self, x):
        return F.linear(x, self.quantise.float()(self.body.weight.float()).double(), self.body.bias).tanh()


def test_buffers_that_change_shape_in_the_first_pass_are_as_under_ddp():
    ours = fit(Quantised, all_reduce)
    assert ours.result["quantise.scale"].shape == (4,)
    assert_same(ours, fit(Quantised, stock_ddp, 2))


@pytest.mark.parametrize(
    "strategy", [ring, partial(LocalSGD, period=2, delay=1, workers=2), partial(FedAvg, workers=3)]
)
def test_buffers_that_change_shape_join_the_exchanges_on_any_layout(strategy):
    one, two = fit(Quantised, strategy), fit(Quantised, strategy, 2)
    assert not one.warnings_with("buffer")
    torch.testing.assert_close(dict(one.result), dict(two.result), rtol=0, atol=1e-6)


def test_the_search_with_no_rate_leaves_the_state_that_one_pass_a_batch_leaves():
    class Still(Hoarding):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

        def on_train_end(self):
            self.head.bias.data.copy_((self.lazy + self.meter.sum + self.cache["made late"]["sum"])[:2])

    assert_same(fit(Still, partial(RandomSearch, workers=2, directions=2)), fit(Still, stock_ddp, 2))


def test_a_buffers_old_value_stays_where_the_step_has_put_it():
    class Shifting(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("current", torch.zeros(4))
            self.register_buffer("previous", torch.zeros(4))
            self.also_previous = torch.zeros(4)

        def features(self, x):
            hidden = super().features(x + self.previous + self.also_previous)
            self.previous = self.also_previous = self.current
            self.current = x.mean(0)
            return hidden

    assert_same(fit(Shifting, partial(AllReduceSGD, partition=[list(range(SAMPLES))])), fit(Shifting, lambda: "auto"))
