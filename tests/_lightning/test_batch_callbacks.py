"""A callback's batch hooks see and change the run, and not its first worker."""

from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torchmetrics import MeanMetric

from lightning_dopt import DecentralizedSGD, FedAvg, LocalSGD, TrafficMonitor, load_workers
from tests._engine.module.support import Net, assert_same, assert_warned_once, fit, loader, ring_of_four, run, trainer

pytestmark = pytest.mark.shares_processes


def clip_in_place(module, bound=0.2):
    for weight in module.parameters():
        weight.data.clamp_(-bound, bound)


def clip_by_assigning(module):
    for weight in module.parameters():
        weight.data = weight.data.clamp(-0.2, 0.2)


@torch.no_grad()
def move_target(module):
    torch._foreach_lerp_([module.target], [module.body.bias], 0.3)


def load_halved(module):
    module.head.load_state_dict({name: value / 2 for name, value in module.head.state_dict().items()})


class Targeted(Net):
    def __init__(self):
        super().__init__()
        self.target = nn.Parameter(torch.zeros(4), requires_grad=False)

    def features(self, x):
        return super().features(x + self.target)


def calling(hook, write):
    def method(self, trainer, module, *_):
        write(module)

    return type("Writer", (pl.Callback,), {hook: method})()


def in_the_module(hook, write):
    return type("Writing", (Targeted,), {hook: lambda self, *_: write(self)})


@pytest.mark.parametrize("write", [clip_in_place, clip_by_assigning, move_target, load_halved])
@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_batch_end"])
@pytest.mark.parametrize(
    ("strategy", "processes"),
    [(ring_of_four, 1), (ring_of_four, 2), (partial(LocalSGD, period=3, workers=4, group_size=2), 1)],
)
def test_a_write_has_the_result_of_the_same_write_in_the_modules_hook(write, hook, strategy, processes):
    outcome = fit(Targeted, strategy, processes, callbacks=[calling(hook, write)])
    assert_same(outcome, fit(in_the_module(hook, write), strategy))
    assert not outcome.warnings_with("Writer")


def test_a_write_reaches_each_client_before_its_batch_and_is_refused_after_the_round():
    fedavg, hook = partial(FedAvg, workers=3), "on_train_batch_start"
    expected = fit(in_the_module(hook, clip_in_place), fedavg)
    assert_same(fit(Targeted, fedavg, callbacks=[calling(hook, clip_in_place)]), expected)
    assert "Writer writes" in fit(Targeted, fedavg, callbacks=[calling("on_train_batch_end", clip_in_place)]).error


def test_clipping_to_a_bound_that_is_never_reached_leaves_gossip_as_it_was():
    idle = calling("on_train_batch_end", partial(clip_in_place, bound=100))
    assert_same(fit(Net, ring_of_four, callbacks=[idle]), fit(Net, ring_of_four))


def test_a_writers_own_count_moves_once_a_step():
    class Decaying(pl.Callback):
        def __init__(self):
            self.steps, self.state = 0, {"steps": 0}

        def on_train_batch_end(self, trainer, module, *_):
            self.steps += 1
            self.state["steps"] += 1
            module.steps = getattr(module, "steps", 0) + 1
            clip_in_place(module, 3 / (self.steps + self.state["steps"] + module.steps))

    own = in_the_module("on_train_batch_end", lambda module: clip_in_place(module, 1 / module.global_step))
    assert_same(fit(Targeted, ring_of_four, callbacks=[Decaying()]), fit(own, ring_of_four))


def test_a_writer_that_keeps_tensors_of_its_own_is_refused_by_name():
    class Lookahead(pl.Callback):
        slow = None

        def on_train_start(self, trainer, module):
            self.slow = module.head.bias.detach().clone()

        def on_train_batch_end(self, trainer, module, *_):
            module.head.bias.data.copy_(self.slow.lerp_(module.head.bias.data, 0.5))

    assert "Lookahead writes" in fit(Net, ring_of_four, callbacks=[Lookahead()]).error


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_start"])
def test_a_callback_that_uses_a_state_dict_from_an_earlier_hook_is_refused_by_name(hook):
    class Keeping(pl.Callback):
        def on_train_batch_end(self, *_):
            self.kept["head.bias"].clamp_(-0.1, 0.1)

    setattr(Keeping, hook, lambda self, trainer, module: setattr(self, "kept", module.state_dict()))
    assert "Keeping uses" in fit(Net, ring_of_four, callbacks=[Keeping()]).error


class Reader(pl.Callback):
    def __init__(self, reads=lambda trainer: True, afterwards=lambda trainer: None):
        self.reads, self.afterwards, self.seen = reads, afterwards, []

    def on_train_batch_end(self, trainer, module, *_):
        if self.reads(trainer):
            self.seen.append(module.state_dict()["head.bias"].clone())
        self.afterwards(trainer)


def sync_a_metric(trainer):
    (metric := MeanMetric()).update(1.0)
    metric.compute()


def seen_and_workers(callback, processes):
    """What the callback has seen last, and the workers at that step."""

    def train():
        each = trainer(ring_of_four(timeout=20), processes, callbacks=[callback])
        each.fit(Net(), loader())
        each.save_checkpoint("end.ckpt")
        return callback.seen[-1:], [state["head.bias"] for state in load_workers("end.ckpt")]

    return run(train, processes)


@pytest.mark.parametrize("processes", [1, 2, 3])
def test_a_reader_sees_the_consensus_changes_nothing_and_is_told_of_the_traffic(processes):
    outcome = seen_and_workers(Reader(), processes)
    [seen], workers = outcome.result
    torch.testing.assert_close(seen, sum(workers) / 4, rtol=0, atol=1e-12)
    assert len(outcome.warnings_with("Reader reads the weights")) == (processes > 1)
    assert_same(fit(Net, ring_of_four, processes, callbacks=[Reader()]), fit(Net, ring_of_four))


@pytest.mark.parametrize(
    "afterwards",
    [
        lambda trainer: None,
        lambda trainer: trainer.strategy.barrier(),
        sync_a_metric,
        lambda t: t.save_checkpoint("now.ckpt"),
    ],
    ids=["alone", "before a barrier", "before a metric", "before a save"],
)
def test_a_reader_on_one_process_sees_a_worker_of_its_own(afterwards):
    outcome = seen_and_workers(Reader(lambda trainer: trainer.is_global_zero, afterwards), 2)
    [seen], workers = outcome.result
    assert torch.equal(seen, workers[0])
    assert not outcome.warnings_with("Reader")


def test_a_reader_that_all_processes_have_only_at_some_steps_sees_the_consensus_at_those():
    outcome = seen_and_workers(Reader(lambda trainer: trainer.is_global_zero or trainer.global_step % 2 == 0), 2)
    [seen], workers = outcome.result
    torch.testing.assert_close(seen, sum(workers) / 4, rtol=0, atol=1e-12)
    assert_warned_once(outcome, "Reader reads")


def test_a_callback_that_reads_no_values_costs_no_traffic():
    class Looking(pl.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            self.sizes = [(weight.numel(), weight.shape, weight.grad.norm()) for weight in module.parameters()]

    def sent(*callbacks):
        monitor = TrafficMonitor()
        trainer(DecentralizedSGD(workers=4), 2, callbacks=[*callbacks, monitor]).fit(Net(), loader())
        return monitor.history[-1]["dopt/bytes_sent"]

    assert run(partial(sent, Looking()), 2).result == run(sent, 2).result < run(partial(sent, Reader()), 2).result


def test_a_callback_that_writes_back_what_it_has_read_of_the_consensus_is_refused():
    class Damping(pl.Callback):
        def on_train_batch_start(self, trainer, module, *_):
            self.before = module.head.bias.detach().clone()

        def on_train_batch_end(self, trainer, module, *_):
            module.head.bias.data.lerp_(self.before, 0.5)

    assert "Damping writes" in fit(Net, ring_of_four, callbacks=[Damping()]).error
