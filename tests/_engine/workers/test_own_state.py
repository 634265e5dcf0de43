"""What a worker owns: optimizer state, gradient scaler, attributes, random stream, and writes to its weights."""

import random
from functools import partial

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from timm.optim import Lamb
from torch.utils.data import DataLoader, Dataset

from lightning_dopt import DecentralizedSGD, DiLoCo, ExchangeCallback, LocalSGD, load_workers
from tests._engine.plain import mean_of, plain_local_sgd, plain_step
from tests.support.processes import on_processes
from tests.support.toys import (
    ADAM,
    MOMENTUM,
    Net,
    SaveAfterBatches,
    Sparse,
    UnfreezeBody,
    assert_same,
    distance,
    fit,
    float16_with_scaler,
    loader,
    shards,
    state_of,
    trained,
)

pytestmark = pytest.mark.shares_processes


def final_workers(module, batches=5, strategy=None, **options):
    """The run of `plain_local_sgd`. With five batches it ends in mid-round, when the workers differ."""
    strategy = (strategy or partial(LocalSGD, period=2))(workers=3, partition=shards(3, 4 * batches))
    trained(module, strategy, loader(12 * batches), save="end.ckpt", **options)
    return load_workers("end.ckpt")


def sparse_adam():
    module = Sparse(optimizer=partial(torch.optim.SparseAdam, lr=0.02))
    module.head.requires_grad_(False)
    return module


OPTIMIZERS = {
    "fused": lambda: Net(partial(ADAM, fused=True)),
    "foreach": lambda: Net(partial(ADAM, foreach=True)),
    "sparse": sparse_adam,
    "closure": lambda: Net(partial(torch.optim.LBFGS, lr=0.1, max_iter=3)),
    "lamb": lambda: Net(partial(Lamb, lr=0.02)),  # counts its steps in param_groups
}


@pytest.mark.parametrize("make_module", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_each_worker_has_an_optimizer_of_its_own_also_after_a_resume(make_module):
    expected = plain_local_sgd(make_module, batches=5)
    assert_same(final_workers(make_module(), callbacks=[SaveAfterBatches(3)]), expected, 1e-9)
    assert_same(final_workers(make_module(), resume="3.ckpt"), expected, 1e-9)


@pytest.mark.parametrize(("group_size", "overflowing"), [(1, {1}), (2, {0, 1})])
def test_an_overflow_skips_and_rescales_only_that_worker_or_its_group(group_size, overflowing):
    scales, moved = {}, []

    class Overflowing(Net):
        def training_step(self, batch, batch_idx):
            scales[self.worker] = self.trainer.precision_plugin.scaler.get_scale()
            return self.loss(batch) * (1e30 if (self.worker, batch_idx) == (1, 0) else 1)

    class Watch(ExchangeCallback):
        def on_before_exchange(self, trainer, pl_module, exchange):
            if exchange.kind == "weights":
                moved.append({worker for worker in exchange if distance(exchange[worker], initial) > 0})

    module = Overflowing().float()
    initial, leaders = state_of(module), set(range(0, 4, group_size))
    strategy = DecentralizedSGD("complete", overlap=False, workers=4, group_size=group_size)
    fit(module, strategy, loader(32), plugins=[float16_with_scaler(64.0)], callbacks=[Watch()])

    assert scales == {worker: 32.0 if worker in overflowing else 64.0 for worker in range(4)}
    assert moved == [leaders - overflowing, leaders]
    assert all(parameter.isfinite().all() for parameter in module.parameters())


def test_a_worker_that_returns_none_still_takes_part_in_the_exchange():
    class Skipping(Net):
        def training_step(self, batch, batch_idx):
            return None if (self.worker, batch_idx) == (2, 1) else self.loss(batch)

    def local_step(module, optimizer, batch, step, worker):
        if (worker, step) != (2, 1):
            plain_step(module, optimizer, batch, step, worker)

    expected = plain_local_sgd(partial(Net, MOMENTUM), batches=5, local_step=local_step)
    assert_same(final_workers(Skipping(MOMENTUM), devices=2), expected, 1e-9)


@pytest.mark.parametrize(
    "strategy",
    [
        partial(DiLoCo, period=2, outer_optimizer=partial(torch.optim.SGD, lr=1.0)),
        partial(DecentralizedSGD, "ring", period=2, overlap=False),  # a ring of three gives the mean
    ],
    ids=["outer_optimizer", "gossip"],
)
def test_an_unfrozen_backbone_joins_the_exchange_and_every_optimizer(strategy):
    def local_step(module, optimizer, batch, step, worker):
        module.body.requires_grad_(step >= 5)
        plain_step(module, optimizer, batch, step, worker)

    def run(*callbacks, **options):
        return final_workers(Net(ADAM), 5, strategy, max_epochs=3, callbacks=[UnfreezeBody(), *callbacks], **options)

    expected = plain_local_sgd(partial(Net, ADAM), batches=5, epochs=3, local_step=local_step)
    assert_same(run(SaveAfterBatches(3, 7), devices=2), expected, 1e-9)
    assert_same(run(resume="3.ckpt"), expected, 1e-9)
    assert_same(run(resume="7.ckpt"), expected, 1e-9)


class Writing(Net):
    def on_train_batch_end(self, *_):
        self.head.bias.data.mul_(0.5)
        self.head.weight.data = self.head.weight.data.clamp(-0.2, 0.2)  # new storage


@pytest.mark.parametrize("devices", [1, 2])
def test_weights_written_after_each_batch_are_kept(devices):
    def local_step(module, optimizer, batch, step, worker):
        if step > 0:  # the hook runs after the exchange
            module.on_train_batch_end()
        plain_step(module, optimizer, batch, step, worker)

    expected = plain_local_sgd(Writing, batches=5, local_step=local_step)
    for state in expected:
        state["head.bias"].mul_(0.5)
        state["head.weight"].clamp_(-0.2, 0.2)
    assert_same(final_workers(Writing(), devices=devices), expected, 1e-9)


@pytest.mark.parametrize("devices", [1, 2])
def test_entries_pruned_between_epochs_change_for_every_worker_and_others_stay_their_own(devices):
    def prune(module):
        module.body[0].weight.data[:3] = 0

    pruning = pl.callbacks.LambdaCallback(on_train_epoch_end=lambda _, module: prune(module))
    expected = plain_local_sgd(Net, batches=5)
    pruned = mean_of(expected)["body.0.weight"].index_fill(0, torch.arange(3), 0)
    expected = [state | {"body.0.weight": pruned} for state in expected]
    assert_same(final_workers(Net(), devices=devices, callbacks=[pruning]), expected, 1e-9)


@pytest.mark.lightning_2_6
@pytest.mark.parametrize("devices", [1, 2])
def test_weight_averaging_hands_back_the_mean_of_the_consensus_over_the_steps(devices):
    class Validated(Net):
        def validation_step(self, batch, batch_idx):
            pass

    consensus = []

    def local_step(module, optimizer, batch, step, worker):
        plain_step(module, optimizer, batch, step, worker)
        consensus.append(state_of(module))

    plain_local_sgd(Net, batches=5, epochs=2, local_step=local_step)
    strategy = LocalSGD(period=2, workers=3, partition=shards(3, 20))
    options = {"devices": devices, "max_epochs": 2, "callbacks": [pl.callbacks.WeightAveraging()]}
    assert_same(trained(Validated(), strategy, loader(60), loader(4), **options), mean_of(consensus), 1e-9)


def test_a_rebound_attribute_is_the_workers_own_until_it_is_set_outside_a_step():
    class Stateful(Net):
        def on_train_epoch_start(self):
            self.total = 100 * self.current_epoch

        def training_step(self, batch, batch_idx):
            self.total += self.worker + 1
            self.shared.append(self.total)
            return self.loss(batch)

    module = Stateful()
    module.shared = []
    fit(module, DecentralizedSGD(workers=3), loader(24), max_epochs=2)
    assert module.shared == [1, 2, 3, 2, 4, 6, 101, 102, 103, 102, 104, 106]


def test_a_hidden_state_survives_a_resume_on_other_processes():
    class Recurrent(Net):
        hidden = 0.0

        def training_step(self, batch, batch_idx):
            outputs = self(batch[0]) + self.hidden
            self.hidden = outputs.detach().mean() / 2
            return (outputs - batch[1]).square().mean()

    unbroken = trained(Recurrent(), DecentralizedSGD(workers=4), callbacks=[SaveAfterBatches(3)])
    assert_same(trained(Recurrent(), DecentralizedSGD(workers=4), devices=2, resume="3.ckpt"), unbroken)


def draw():
    return torch.tensor([torch.rand(()).item(), random.random(), np.random.rand()])  # noqa: NPY002


class Augmented(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return draw()


class Drawing(Net):
    def training_step(self, batch, batch_idx):
        self.draws[self.current_epoch, batch_idx, self.worker] = torch.cat([batch[0], draw()])
        return self.head.bias.sum()


@pytest.mark.parametrize("num_workers", [0, 1])
def test_randomness_differs_between_workers_and_repeats_between_runs_and_layouts(num_workers):
    def run(devices=1, **arguments):
        module, data = Drawing(), DataLoader(Augmented(), num_workers=num_workers)
        module.draws = {}
        fit(module, DecentralizedSGD(workers=3, **arguments), data, devices=devices, max_epochs=2)
        return module.draws

    draws = run()
    assert len(torch.cat(list(draws.values())).unique()) == 2 * 2 * 3 * 6
    first, second = on_processes(2, lambda: run(2))
    assert_same(first | second, draws)
    assert not any((value == draws[key]).any() for key, value in run(seed=1).items())
