"""LocalSGD with workers of unequal speeds, against a plain loop."""

from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from lightning_dopt import DiLoCo, LocalSGD
from tests.strategies.plain import Stepper, mix_statistics, outcome_of, replicas_of, sent_statistics, state_dict
from tests.strategies.problem import ADAM, DECAY, MOMENTUM, SHARD, Regression, assert_same, train
from tests.support.processes import first_of
from tests.support.toys import Net, fit, loader, state_of

pytestmark = pytest.mark.shares_processes

PERIOD, STEPS = 4, 11


def plain_speeds(replicas, counts, delay=0, warmup_steps=0, momentum=0.0):
    shares = [count / sum(counts) for count in counts]

    def mean(values):
        return sum(share * value for share, value in zip(shares, values, strict=True))

    for _ in range(warmup_steps):
        gradient = sum(replica.gradient() for replica in replicas) / len(replicas)
        for replica in replicas:
            replica.step(gradient)
    centre, due = Stepper(partial(torch.optim.SGD, lr=1, momentum=momentum)), None
    centre.x = replicas[0].x
    for step in range(1, STEPS - warmup_steps + 1):
        for replica, count in zip(replicas, counts, strict=True):
            if (step - 1) % PERIOD < count:
                replica.step()
            else:
                replica.optimizer.param_groups[0]["lr"] *= DECAY
        if step % PERIOD == 0:
            sent, statistics, due = [r.x for r in replicas], sent_statistics(replicas), step + delay
            centre.descend(centre.x - mean(sent))
        if step == due:
            for replica, x in zip(replicas, sent, strict=True):
                replica.x = replica.x + (centre.x - x)
            mix_statistics(replicas, statistics, [shares] * len(replicas))
            due = None
    outcome = outcome_of(replicas)
    x = mean([r.x for r in replicas]) + (0 if due is None else centre.x - mean(sent))
    outcome.consensus = state_dict(x, mean(sent_statistics(replicas)), replicas[0].seen)
    return outcome


@pytest.mark.parametrize(
    ("processes", "options", "optimizer"),
    [
        (1, {}, MOMENTUM),
        (3, {"delay": 2}, ADAM),
        (2, {"warmup_steps": 2, "delay": 1}, MOMENTUM),
        (4, {"group_size": 2}, MOMENTUM),
    ],
)
def test_slower_workers_take_fewer_steps_and_weigh_less(processes, options, optimizer):
    size = options.get("group_size", 1)
    strategy = partial(LocalSGD, period=PERIOD, speeds=[0.01, 0.3, 0.16], **options)
    actual = train(strategy, [SHARD] * 3 * size, processes, max_steps=STEPS, module=partial(Regression, optimizer))
    timing = {name: value for name, value in options.items() if name != "group_size"}
    assert_same(actual, plain_speeds(replicas_of(3 * size, size, optimizer), [1, 4, 2], **timing))


def test_a_subclass_takes_speeds_with_its_outer_optimizer():
    outer = partial(torch.optim.SGD, lr=1, momentum=0.5)
    actual = train(partial(DiLoCo, period=PERIOD, speeds=[2, 1], outer_optimizer=outer), [SHARD] * 2, max_steps=STEPS)
    assert_same(actual, plain_speeds(replicas_of(2), [4, 2], momentum=0.5))


def test_a_slow_worker_reads_on_through_the_epochs_that_it_would_have_under_ddp():
    class Noting(Net):
        def training_step(self, batch, batch_idx):
            seen[self.trainer.strategy.current_worker] += batch.tolist()
            return self.head.bias.sum()

    seen, data = [[], []], range(14)
    strategy = LocalSGD(period=2, speeds=[1, 2])
    trainer = fit(Noting(), strategy, DataLoader(data, 2, shuffle=True), max_epochs=3, accumulate_grad_batches=2)
    assert trainer.global_step == 6
    for worker, samples in enumerate([12, 21]):
        sampler, order = DistributedSampler(data, 2, worker, seed=0), []
        for epoch in range(3):
            sampler.set_epoch(epoch)
            order += list(sampler)
        assert seen[worker] == order[: samples - (worker == 0)]


def test_a_process_that_rests_learns_of_a_weight_that_a_hook_unfreezes():
    class Thawing(Net):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step == 2:
                self.head.requires_grad_(True)

    def run(devices):
        module = Thawing()
        module.head.requires_grad_(False)
        fit(module, LocalSGD(period=4, speeds=[1, 4], timeout=20), loader(48), devices=devices, max_steps=8)
        return state_of(module)

    assert_same(first_of(2, partial(run, 2)), run(1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"speeds": [1, 0]}, r"`speeds\[1\]` must be in"),
        ({"speeds": 2}, "a list with a number for each worker"),
        ({"speeds": [1, 2], "workers": 3}, "2 entries for 3 workers"),
        ({"speeds": [1, 2], "fragments": 2}, "`fragments`"),
    ],
)
def test_bad_speeds_are_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        LocalSGD(**arguments)
