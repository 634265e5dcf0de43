"""What RandomSearch promises beyond the update rule."""

import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics import SumMetric

from lightning_dopt import RandomSearch, TrafficMonitor
from tests.strategies.problem import (
    ADAM,
    MOMENTUM,
    PLAIN_SGD,
    Regression,
    assert_same,
    everywhere,
    fit,
    flat,
    samples,
    shards_of,
)

pytestmark = [pytest.mark.shares_processes, pytest.mark.slow]

in_place_or_not = pytest.mark.parametrize("in_place", [False, True], ids=["copy", "in place"])


class Searched(Regression):
    """Plain SGD at a constant rate, on any net and loss."""

    def __init__(self, net=None, step=None, optimizer=PLAIN_SGD):
        super().__init__(optimizer, batch_norm=False)
        self.net, self.step = net or self.net, step or Regression.loss

    def training_step(self, batch, batch_idx):
        return self.step(self, batch)

    def configure_optimizers(self):
        return self.make_optimizer([p for p in self.parameters() if p.requires_grad])


def search(model, data=None, processes=1, strategy=None, **options):
    strategy = RandomSearch(**{"workers": 2, "seed": 0} | (strategy or {}))
    return fit(strategy, data or samples(12), processes, lambda: model, **{"max_steps": 3} | options)[1]


@pytest.mark.parametrize(("precision", "dtype"), [("16-true", torch.float16), ("bf16-true", torch.bfloat16)])
def test_at_rate_zero_half_precision_weights_never_drift(precision, dtype):
    model = Searched(optimizer=partial(PLAIN_SGD, lr=0)).to(dtype)
    before = flat(model)
    search(model, samples(3000), strategy={"workers": 1, "sigma": 0.01}, precision=precision, max_steps=1000)
    assert torch.equal(flat(model), before)


@pytest.mark.parametrize("normalize", [False, True])
def test_both_signs_see_the_same_dropout_mask(normalize):
    losses = []

    def noise(module, batch):
        losses.append(nn.functional.dropout(torch.arange(50.0), 0.5).sum())
        return losses[-1]

    model = Searched(step=noise)
    before = flat(model)
    search(model, strategy={"directions": 3, "normalize": normalize})
    assert len({loss.item() for loss in losses}) > 1
    assert torch.equal(flat(model), before)


def test_normalize_takes_no_step_when_all_losses_are_equal():
    model = Searched(step=lambda module, batch: torch.tensor(0.1), optimizer=ADAM)
    before = flat(model)
    search(model, strategy={"directions": 3, "normalize": True})
    assert torch.equal(flat(model), before)


def test_an_error_rate_falls():
    def error_rate(module, batch):
        return ((module.net(batch[0])[:, 0] > 0) != batch[1]).double().mean()

    inputs = torch.randn(256, 5).double()
    data = TensorDataset(inputs, inputs.sum(1) > 0)
    model = Searched(nn.Linear(5, 1).double(), error_rate, partial(ADAM, lr=0.05))
    before = error_rate(model, data.tensors)
    search(model, data, strategy={"directions": 4, "sigma": 0.1}, batch_size=128, max_steps=40)
    assert error_rate(model, data.tensors) < 0.15 < before / 2


@in_place_or_not
def test_an_adapter_learns_on_a_frozen_net(in_place):
    backbone, data = nn.Linear(3, 8).double().requires_grad_(False), samples(64)
    frozen = flat(backbone)

    def checked(module, batch):
        assert torch.equal(flat(backbone), frozen)
        return module.loss(batch)

    model = Searched(nn.Sequential(backbone, nn.Tanh(), nn.Linear(8, 1).double()), checked)
    before = model.loss(data.tensors).item()
    search(model, data, strategy={"directions": 2, "in_place": in_place}, batch_size=32, max_steps=150)
    features = nn.functional.pad(backbone(data.tensors[0]).tanh(), (0, 1), value=1)
    best = (features @ torch.linalg.lstsq(features, data.tensors[1]).solution - data.tensors[1]).square().mean()
    assert model.loss(data.tensors) < (before + best) / 2
    assert torch.equal(flat(backbone), frozen)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_direction_with_an_infinite_loss_is_left_out_everywhere(processes):
    def run():
        seen = []

        def overflowing(module, batch):
            seen.append((module.trainer.strategy.current_worker, flat(module), module.loss(batch)))
            return seen[-1][2] * (torch.inf if seen[-1][0] == 1 else 1)

        model = Searched(step=overflowing)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            search(model, processes=processes, max_steps=1)
        return flat(model), seen, [str(warning.message) for warning in caught]

    results = everywhere(processes, run)
    (_, plus, high), (_, minus, low) = results[0][1][:2]
    estimate = (plus - minus) * (high - low) / (2 * 1e-3) ** 2
    for weights, _, _ in results:
        assert_same(weights, flat(Searched()) - 0.05 * estimate)
    assert any("finite" in message for message in results[0][2])


@in_place_or_not
@pytest.mark.parametrize("failing_pass", [1, 2])
def test_an_exception_in_a_pass_leaves_the_weights_unperturbed(failing_pass, in_place):
    passes = []

    def failing(module, batch):
        passes.append(batch)
        if len(passes) == failing_pass:
            raise ZeroDivisionError
        return module.loss(batch)

    model = Searched(step=failing)
    before = flat(model)
    with pytest.raises(ZeroDivisionError):
        search(model, strategy={"in_place": in_place})
    assert_same(flat(model), before, 1e-15 if in_place else 0)


class Counting(Regression):
    def __init__(self):
        super().__init__()
        self.samples, self.calls, self.losses, self.reported = SumMetric(), 0, [], []

    def training_step(self, batch, batch_idx):
        self.calls += 1
        self.samples.update(len(batch[0]))
        self.log("batches", 1.0, on_step=False, on_epoch=True, reduce_fx="sum", batch_size=1)
        self.losses.append((self.calls, self.loss(batch)))
        return self.losses[-1][1]

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.reported.append(outputs["loss"])


def test_logs_metrics_attributes_and_statistics_count_each_batch_once():
    model = Counting()
    trainer = search(model, strategy={"workers": 1, "directions": 3}, max_steps=-1, max_epochs=1)
    assert trainer.callback_metrics["batches"] == model.net[2].num_batches_tracked == 4
    assert model.samples.compute() == 12
    assert [calls for calls, _ in model.losses] == [step for step in (1, 2, 3, 4) for _ in range(6)]
    assert_same(torch.stack(model.reported), torch.stack([loss for _, loss in model.losses]).view(4, 6).mean(1))


def test_under_autocast_the_estimate_is_accurate_or_there_is_a_warning():
    def step_under(precision):
        model = Searched().float()
        data = TensorDataset(*(tensor.float() for tensor in samples(12).tensors))
        search(model, data, strategy={"directions": 4}, precision=precision, max_steps=1)
        return flat(model) - flat(Searched().float())

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mixed = step_under("bf16-mixed")
    exact = step_under("32-true")
    assert (mixed - exact).norm() < 0.02 * exact.norm() or any("sigma" in str(w.message) for w in caught)


def test_in_place_is_refused_in_half_precision():
    with pytest.raises(ValueError, match="in_place"):
        search(Searched(), strategy={"in_place": True, "sigma": 0.01}, precision="bf16-true")


def test_bytes_sent_do_not_grow_with_the_model():
    def bytes_per_step(width):
        monitor, net = TrafficMonitor(), nn.Sequential(nn.Linear(3, width), nn.Linear(width, 1))
        search(Searched(net, optimizer=partial(PLAIN_SGD, lr=0)), processes=2, callbacks=[monitor], log_every_n_steps=1)
        return monitor.history[-1]["dopt/bytes_sent"] - monitor.history[-2]["dopt/bytes_sent"]

    for small, large in everywhere(2, lambda: (bytes_per_step(2), bytes_per_step(5000))):
        assert 0 < small == large < 200


def test_manual_optimization_is_refused():
    model = Searched()
    model.automatic_optimization = False
    with pytest.raises(Exception, match="(?i)manual optimization|automatic_optimization"):
        search(model)


@pytest.mark.parametrize(
    ("optimizer", "options", "cause"),
    [(ADAM, {}, "Adam"), (MOMENTUM, {}, "momentum"), (PLAIN_SGD, {"gradient_clip_val": 1.0}, "clip")],
)
def test_in_place_is_refused_with_optimizer_state_or_clipping(optimizer, options, cause):
    with pytest.raises(ValueError, match=f"(?s)in_place.*{cause}|{cause}.*in_place"):
        search(Searched(optimizer=optimizer), strategy={"in_place": True}, **options)


def test_top_may_reach_the_number_of_directions_of_all_workers_but_not_exceed_it():
    everything, default = Searched(), Searched()
    search(everything, strategy={"directions": 2, "top": 4, "partition": shards_of([6, 6])})
    search(default, strategy={"directions": 2, "partition": shards_of([6, 6])})
    assert_same(flat(everything), flat(default))
    with pytest.raises(ValueError, match=r"(?s)top.*4"):
        search(Searched(), strategy={"directions": 2, "top": 5})


def test_prioritize_says_that_it_needs_positive_losses():
    with pytest.raises((ValueError, RuntimeError), match="positive"):
        search(Searched(step=lambda module, batch: module.loss(batch) - 100), strategy={"prioritize": 0.5})


def test_a_step_that_changes_its_batch_gets_it_afresh_for_each_pass():
    changing, copying = Searched(step=lambda m, b: m.loss((b[0].div_(2), b.pop()))), Searched()
    inputs, targets = samples(12).tensors
    search(changing)
    search(copying, TensorDataset(inputs / 2, targets))
    assert_same(flat(changing), flat(copying))
