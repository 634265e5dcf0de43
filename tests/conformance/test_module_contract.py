"""The module keeps its own accumulation, clipping, scheduler, logging, frozen weights and buffers."""

import math
import os
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torchmetrics import SumMetric

from lightning_dopt import load_workers
from tests.conformance.cases import CASES, WORKERS, every_case, every_rule
from tests.support.processes import on_processes
from tests.support.toys import ADAM, MOMENTUM, Net, assert_same, distance, fit, loader, shards, state_of, trained

pytestmark = pytest.mark.shares_processes

ROUNDS = [name for name, case in CASES.items() if case.in_rounds and not case.is_private]


@every_case
def test_two_accumulated_batches_equal_one_of_twice_the_size(case):
    def run(batch_size, **options):
        strategy = case(partition=shards(WORKERS, 32))
        return trained(Net(MOMENTUM), strategy, loader(WORKERS * 32, batch_size), max_epochs=2, **options)

    assert_same(run(4, accumulate_grad_batches=2), run(8), 1e-9)


class NormRecorder(torch.optim.SGD):
    def __init__(self, parameters, norms):
        super().__init__(parameters, lr=0.05)
        self.norms = norms

    def step(self, closure):
        loss = closure()
        self.norms.append(torch.cat([p.grad.flatten() for p in self.param_groups[0]["params"]]).norm().item())
        super().step()
        return loss


@every_case
def test_clipping_is_the_last_thing_done_to_the_gradient(case):
    norms = []
    fit(Net(partial(NormRecorder, norms=norms)), case(), gradient_clip_val=0.01, accumulate_grad_batches=2)
    assert len(norms) >= 3
    assert norms == pytest.approx([0.01] * len(norms), rel=1e-3)


@every_rule
def test_the_scheduler_advances_once_a_step_for_all_workers(case):
    rates = set()

    class Watching(Net):
        def training_step(self, batch, batch_idx):
            rates.add((self.global_step, round(self.optimizers().param_groups[0]["lr"], 12)))
            return self.loss(batch)

    trainer = fit(Watching(decay=0.5), case(), max_steps=4)
    assert rates == {(0, 0.05), (1, 0.025), (2, 0.0125), (3, 0.00625)}
    assert trainer.global_step == 4


class Counting(Net):
    def __init__(self):
        super().__init__()
        self.counted, self.targets = SumMetric(), []

    def training_step(self, batch, batch_idx):
        targets = batch[1]
        each_epoch = {"on_step": False, "on_epoch": True, "sync_dist": True, "batch_size": len(targets)}
        self.log("mean", targets.mean(), **each_epoch)
        self.log("sum", targets.sum(), reduce_fx="sum", **each_epoch)
        self.log("max", targets.max(), reduce_fx="max", **each_epoch)
        self.counted.update(len(targets))
        self.log("count", self.counted, on_step=False, on_epoch=True)
        return self.loss(batch)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.targets.append(batch[1])


@every_rule
def test_logs_count_each_training_batch_once_on_an_uneven_layout(case):
    def run():
        module = Counting()
        trainer = fit(module, case(partition=shards(WORKERS, 14)), loader(WORKERS * 14), devices=3)
        return {
            name: value.item() for name, value in trainer.callback_metrics.items() if "/" not in name
        }, module.targets

    results = on_processes(3, run)
    if case.is_private:
        assert results == [({}, [])] * 3
        return
    targets = torch.cat([batch for _, batches in results for batch in batches])
    count = 14 * case.arguments.get("workers_per_round", case.arguments.get("buffer", WORKERS))
    rested = 8 if case().has_rests else 0  # of their four batches, the slower two take two and three
    assert len(targets) == len(targets.unique()) == count - rested
    expected = {"mean": targets.mean(), "sum": targets.sum(), "max": targets.max(), "count": len(targets)}
    for logged, _ in results:
        assert logged == pytest.approx({name: float(value) for name, value in expected.items()}, rel=1e-5)


class Twice(Net):
    """Applies one square matrix twice: as one layer used twice, or as two layers with tied weights."""

    def __init__(self, tied):
        super().__init__(ADAM)
        self.body.requires_grad_(False)
        self.first = nn.Linear(6, 6, bias=False, dtype=torch.float64)
        if tied:
            self.second = nn.Linear(6, 6, bias=False, dtype=torch.float64)
            self.second.weight = self.first.weight

    def forward(self, inputs):
        second = getattr(self, "second", self.first)
        return self.head(second(self.first(self.body(inputs)).tanh())).squeeze(1)


@every_case
def test_frozen_weights_stay_and_tied_weights_stay_tied(case):
    module = Twice(tied=True)
    initial = state_of(module)
    result = trained(module, case(), save="end.ckpt")

    assert module.second.weight is module.first.weight
    for state in (result, *load_workers("end.ckpt")):
        assert_same(state["body.0.weight"], initial["body.0.weight"])
        assert_same(state["second.weight"], state["first.weight"])
    assert distance({"first.weight": result["first.weight"]}, initial) > 0.001
    del result["second.weight"]
    assert_same(result, trained(Twice(tied=False), case()))


@every_case
def test_buffers_keep_shape_dtype_and_value(case):
    buffers = {
        "count": torch.tensor(2**60 + 1),
        "flags": torch.tensor([True, False, True]),
        "mask": torch.tensor([[0.1, -math.inf], [1 / 3, 0.0]]),
        "nothing": torch.empty(0, 3),
    }
    module = Net(noisy=True)
    for name, value in buffers.items():
        module.register_buffer(name, value.clone())
    module.register_buffer("unsaved", torch.tensor(0.7), persistent=False)
    result = trained(module, case(), max_epochs=2, save="end.ckpt")

    assert_same(module.unsaved, torch.tensor(0.7))
    for state in (result, *load_workers("end.ckpt")):
        assert_same({name: state[name] for name in buffers}, buffers)
        assert state.keys() == module.state_dict().keys()
        assert (state["body.1.running_var"] > 0).all()
    assert (result["body.1.running_mean"].abs().max() > 0) == case.takes_batch_norm


@every_rule
def test_processes_that_were_given_different_seeds_take_those_of_the_first(case):
    def run(devices):
        seeds = dict.fromkeys(case().seed_arguments, 5 + int(os.environ.get("LOCAL_RANK", 0)))
        fit(module := Net(noisy=True), case(**seeds), loader(shuffle=True), devices=devices, max_steps=3)
        return state_of(module)

    expected = run(1)
    for state in on_processes(2, partial(run, 2)):
        assert_same(state, expected, case.tolerance)


@every_rule
def test_state_below_an_attribute_that_first_changes_late_is_alike_on_any_layout(case):
    class Late(Net):
        def __init__(self):
            super().__init__()
            self.helper = SimpleNamespace(baseline=np.zeros(1))

        def training_step(self, batch, batch_idx):
            self.helper.baseline += float(batch[1].mean()) / 50 * (self.global_step > 3)
            return self.loss(batch) * (1 + self.helper.baseline[0])

    assert_same(*(trained(Late(), case(), devices=each, max_steps=6) for each in (1, 2)), case.tolerance)


@pytest.mark.parametrize("name", [name for name in ROUNDS if name != "fedbuff"])  # whose rounds are never empty
def test_a_round_without_clients_changes_nothing(name):
    nobody = CASES[name](workers_per_round=None, cohort=lambda round, _: [])
    assert_same(trained(Net(), nobody, max_epochs=2), state_of(Net()))
