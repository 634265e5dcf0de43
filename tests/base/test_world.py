"""What the base class and its tools promise to a rule's author."""

import os
import pickle
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch.profiler import profile

import lightning_dopt as dopt
from lightning_dopt.arguments import Count, declared
from tests.strategies.own_rules import Restless
from tests.support.processes import on_processes
from tests.support.toys import (
    ADAM,
    Net,
    SaveAfterBatches,
    UnfreezeBody,
    assert_same,
    fit,
    float16_with_scaler,
    loader,
    samples,
    state_of,
    trained,
    warnings_about,
)
from tests.support.training import quiet_trainer

pytestmark = pytest.mark.shares_processes


def rule(base=dopt.WorkerStrategy, **members):
    return type("Own", (base,), members)


class Hooks(dopt.ExchangeCallback):
    def __init__(self, before):
        self.before = before

    def on_before_exchange(self, trainer, pl_module, exchange):
        self.before(exchange)


def weights_of(strategy):
    return [worker.weights for worker in strategy.world.workers]


def declare_mean(self):
    self.mean = self.world.mean("mean")


def test_two_exchanges_in_one_step_get_different_noise_that_is_the_same_on_any_layout():
    def twice(self, step):
        for _ in range(2):
            with self.world.exchange():
                self.mean.start(weights_of(self)).wait()

    def draws(devices):
        drawn = []
        hooks = Hooks(lambda exchange: drawn.append(torch.rand(1, generator=exchange.generator(0)).item()))
        fit(
            Net(),
            rule(start=declare_mean, after_step=twice)(workers=2),
            devices=devices,
            max_steps=2,
            callbacks=[hooks],
        )
        return drawn

    assert len(set(draws(1))) == 4
    assert on_processes(2, partial(draws, 2)) == [draws(1)] * 2


def test_a_subclass_of_fedavg_gets_the_hooks_of_a_step_and_names_the_consensus():
    calls = []

    class Own(dopt.FedAvg):
        def before_step(self, step):
            calls.append(("before", step))
            self.world.clients.server.weights.zero_()

        def after_step(self, step):
            calls.append(("after", step))
            self.world.workers[0].weights.mul_(2)

        def consensus(self):
            return self.world.clients.server.weights + 1

    zero = Net()
    torch.nn.utils.vector_to_parameters(torch.zeros(31).double(), zero.parameters())
    one_round = trained(zero, dopt.FedAvg(workers=2), max_steps=1)
    assert_same(trained(Net(), Own(workers=2), max_steps=2), {name: 2 * x + 1 for name, x in one_round.items()}, 1e-12)
    assert calls == [("before", 1), ("after", 1), ("before", 2), ("after", 2)]


@pytest.mark.parametrize(
    ("base", "arguments", "expected"), [(dopt.WorkerStrategy, {"group_size": 2}, 1.5), (dopt.AllReduceSGD, {}, 1)]
)
def test_every_process_gets_the_average_in_groups_and_on_one_set_of_weights(base, arguments, expected):
    def average(self, step):
        vectors = [0 * worker.weights + worker.index + 1 for worker in self.world.workers]
        means.append(self.mean.start(vectors).wait().flatten().unique().tolist())

    def run():
        fit(Net(), rule(base, start=declare_mean, after_step=average)(workers=4, **arguments), devices=4, max_steps=1)
        return means

    means = []
    assert on_processes(4, run) == [[[expected]]] * 4


def test_start_runs_once_with_a_warm_up_and_its_state_follows_the_workers_apart():
    class Own(dopt.LocalSGD):
        def start(self):
            super().start()
            starts.append(self.world.size)
            self.trails = self.world.per_worker("trail", like="zeros")

        def after_step(self, step):
            super().after_step(step)
            for worker in self.world.workers:
                self.trails[worker] += 1 + worker.index
            seen.append([trail.flatten()[0].item() for trail in self.trails])

    starts, seen = [], []
    fit(Net(), Own(workers=3, period=2, warmup_steps=2), max_steps=4)
    assert starts == [1]
    assert seen == [[1], [2], [3, 4, 5], [4, 6, 8]]


def test_overlapped_gossip_sends_what_before_step_has_made():
    def number(self, step):
        for worker in self.world.workers:
            worker.weights = 0 * worker.weights + worker.index

    strategy = rule(dopt.DecentralizedSGD, before_step=number)("complete", workers=3)
    fit(Net(partial(torch.optim.SGD, lr=0)), strategy, max_steps=1, save="end.ckpt")
    assert [state["head.bias"].item() for state in dopt.load_workers("end.ckpt")] == pytest.approx([1, 1, 1])


def test_all_gather_works_after_a_step_of_several_workers():
    def gather(self, step):
        gathered.append(self.all_gather(torch.tensor(self.global_rank)).tolist())

    def run():
        fit(Net(), rule(after_step=gather)(workers=4), devices=2, max_steps=1)
        return gathered

    gathered = []
    assert on_processes(2, run) == [[[0, 1]]] * 2


def in_clients_turn(self, batch):
    for _ in self.world.clients.train():
        self.world.sum("count", torch.ones(1))


def start_twice(self, step):
    self.mean.start(weights_of(self)).start(weights_of(self))


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (rule(start=lambda self: self.world.per_worker("copies", like="weight")), "like.*Did you mean 'weights'"),
        (rule(start=lambda self: [self.world.shared("a"), self.world.shared_values("a")]), "'a' already"),
        (rule(start=lambda self: [self.world.mean("a"), self.world.gather("a")]), "'a' already"),
        (rule(start=lambda self: self.world.clients), "choose_cohort"),
        (rule(start=declare_mean, after_step=start_twice), "'mean' is still in flight"),
        (rule(start=declare_mean, after_step=lambda self, step: self.mean.wait()), "'mean' is not in flight"),
        (
            rule(start=declare_mean, after_step=lambda self, _: self.mean.start(weights_of(self)[:1])),
            "one vector for each",
        ),
        (
            rule(start=declare_mean, adjust_gradients=lambda self, *_: self.mean.start(weights_of(self))),
            "one worker's turn",
        ),
        (rule(dopt.FedAvg, local_update=in_clients_turn), "one worker's turn"),
        (rule(dopt.FedAvg, local_update=lambda self, batch: None), "clients.train"),
        (rule(choose_cohort=lambda self, round: {0: 1}), "clients.train"),
        (rule(dopt.FedAvg, choose_cohort=lambda self, round: {2: 1}), "from 0 to 1"),
        (rule(dopt.FedAvg, choose_cohort=lambda self, round: [0, 1]), "dict"),
        (rule(epoch_fraction=1.0, choose_batches=lambda self, *_: [[0]]), "choose_batches"),
    ],
)
def test_a_misused_tool_says_what_is_wrong(kind, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        fit(Net(), kind(workers=2), max_steps=1)


@pytest.mark.parametrize("strategy", [dopt.AllReduceSGD, dopt.DecentralizedSGD, dopt.FedAvg])
@pytest.mark.parametrize(
    ("edit", "message"),
    [(lambda e: e[1].pop("head.bias"), "'head.bias' of worker 1"), (lambda e: e.pop(1), "worker 1")],
)
def test_deleting_from_an_exchange_is_refused_by_name(strategy, edit, message):
    with pytest.raises(ValueError, match=f"on_before_exchange.*removed {message}"):
        fit(Net(), strategy(workers=2), max_steps=1, callbacks=[Hooks(edit)])


@dataclass
class Tally:
    count: int = 0


class Tallying(Net):
    tally = Tally()

    def training_step(self, batch, batch_idx):
        self.tally = Tally(self.tally.count + 1)
        return self.loss(batch) * self.tally.count


def test_a_checkpoint_builds_only_classes_that_safe_mode_allows():
    strategy = partial(dopt.DecentralizedSGD, workers=2)
    unbroken = trained(Tallying(), strategy(), max_steps=4, callbacks=[SaveAfterBatches(2)])
    with pytest.raises(pickle.UnpicklingError, match=r"2\.ckpt.*Tally.*add_safe_globals"):
        fit(Tallying(), strategy(), max_steps=4, resume="2.ckpt")
    with torch.serialization.safe_globals([Tally]):
        assert_same(trained(Tallying(), strategy(), max_steps=4, resume="2.ckpt"), unbroken)


@pytest.mark.lightning_2_6
def test_a_trusted_checkpoint_builds_any_class():
    strategy = partial(dopt.DecentralizedSGD, workers=2)
    unbroken = trained(Tallying(), strategy(), max_steps=4, callbacks=[SaveAfterBatches(2)])
    quiet_trainer(strategy(), max_steps=4).fit(module := Tallying(), loader(), ckpt_path="2.ckpt", weights_only=False)
    assert_same(state_of(module), unbroken)


def test_declared_arguments_are_checked_inherited_and_compared_between_processes():
    @declared
    class Own(dopt.LocalSGD):
        period: Count = 3
        depth: Count | None = None

    assert (Own().period, Own(depth="2").depth, Own(delay=1).delay) == (3, 2, 1)
    with pytest.raises(ValueError, match="depth"):
        Own(depth=0)
    with pytest.raises(TypeError, match="Did you mean 'depth'"):
        Own(dept=1)
    failures = on_processes(2, lambda: fit(Net(), Own(depth=1 + int(os.environ["LOCAL_RANK"])), devices=2), check=False)
    assert ["`depth`" in failure.message for failure in failures] == [True, True]


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (dopt.AllReduceSGD, {"group_size": 2}),
        (dopt.FedAvg, {"group_size": 2}),
        (dopt.RandomSearch, {"compression": "bf16"}),
    ],
)
def test_a_common_argument_with_no_meaning_for_a_rule_is_refused(kind, arguments):
    with pytest.raises(TypeError, match=next(iter(arguments))):
        kind(**arguments)


def test_a_workers_gradient_on_any_batch_is_autograds_and_leaves_no_trace():
    batch, found = samples(5, seed=3).tensors, []

    def probe(self, step):
        for worker in self.world.workers:
            twin = module()
            twin.load_state_dict(worker.weights.named | worker.buffers.named)
            with torch.enable_grad():
                (loss := twin.loss(batch)).backward()
            assert_same(
                self.world.gradient(batch, worker).named, {n: p.grad for n, p in twin.named_parameters()}, 1e-12
            )
            found.append((self.world.loss(batch, worker).item(), loss.item()))

    def module():
        net = Net(ADAM, noisy=True)
        net.body[2].p = 0.0
        return net

    probed = trained(module(), rule(dopt.WorkerStrategy, after_step=probe)(workers=3), max_steps=3)
    assert_same(probed, trained(module(), dopt.WorkerStrategy(workers=3), max_steps=3))
    assert len({ours for ours, _ in found}) == 9
    assert [ours for ours, _ in found] == pytest.approx([theirs for _, theirs in found])


@pytest.mark.parametrize("fused", [False, True])
def test_gradients_are_read_and_written_without_the_loss_scale(fused):
    def replace(self, worker, gradients):
        seen.append(gradients.clone().named["head.bias"].item())
        gradients.copy_(0 * worker.weights + 2)

    seen, module = [], Net(partial(torch.optim.SGD, lr=0.25, fused=fused)).float()
    module.training_step, before = lambda batch, batch_idx: 3 * module.head.bias.sum(), state_of(module)
    fit(module, rule(adjust_gradients=replace)(workers=2), max_steps=1, plugins=[float16_with_scaler(64.0)])
    assert seen == [3, 3]
    assert_same(state_of(module), before | {"head.bias": before["head.bias"] - 0.5})


def test_exchanges_in_flight_follow_an_unfreezing_on_any_layout_and_across_a_resume():
    def run(*callbacks, **options):
        callbacks = [UnfreezeBody(), *callbacks]
        return trained(Net(ADAM), Restless(workers=4), loader(80), max_epochs=3, callbacks=callbacks, **options)

    unbroken = run(SaveAfterBatches(7))
    assert (unbroken["body.0.weight"] - Net().body[0].weight).abs().max() > 0.01
    assert_same(run(devices=2), unbroken, 1e-9)
    assert_same(run(resume="7.ckpt", devices=3), unbroken, 1e-9)


def test_an_exchange_that_new_arguments_leave_in_flight_is_dropped_with_a_warning():
    fit(Net(), dopt.LocalSGD(workers=2, period=4, delay=2), max_steps=5, save="run.ckpt")
    with warnings_about("in flight") as found:
        fit(Net(), dopt.LocalSGD(period=4), max_steps=8, resume="run.ckpt", save="end.ckpt")
    assert len(found) == 1
    assert_same(*dopt.load_workers("end.ckpt"))


def test_one_set_of_weights_with_a_consensus_of_its_own_resumes_exactly():
    class Averaged(dopt.AllReduceSGD):
        def start(self):
            self.trail = self.world.shared("trail")

        def after_step(self, step):
            self.trail.lerp_(self.world.workers[0].weights, 0.1)

        def consensus(self):
            return self.trail

    unbroken = trained(Net(ADAM), Averaged(workers=2), callbacks=[SaveAfterBatches(5)])
    assert_same(trained(Net(ADAM), Averaged(), resume="5.ckpt"), unbroken)


def test_declared_state_counts_in_the_estimate_of_memory(monkeypatch):
    monkeypatch.setattr("lightning_dopt._engine.preflight.free_memory", lambda device: 100_000)
    greedy = rule(start=lambda self: [self.world.per_worker(f"copy {number}") for number in range(100)])
    assert fit(Net(), dopt.WorkerStrategy(workers=8), max_steps=1).global_step == 1
    with pytest.raises(MemoryError, match="8 workers"):
        fit(Net(), greedy(workers=8), max_steps=1)


@pytest.mark.parametrize(
    ("strategy", "exchange"),
    [
        (dopt.AllReduceSGD, "gradients"),
        (dopt.DecentralizedSGD, "mixing"),
        (partial(dopt.LocalSGD, period=1), "change"),
        (partial(dopt.FedAvg, local_steps=1), "change"),
        (dopt.RandomSearch, "losses"),
        (partial(Restless, period=1), "everyone"),
    ],
)
@pytest.mark.slow
def test_the_profiler_shows_each_workers_step_and_each_exchange_by_name(strategy, exchange):
    def labels():
        with profile() as finished:
            fit(Net(), strategy(workers=4), devices=2, max_steps=2)
        return [event.name for event in finished.events() if event.name.startswith("dopt::")]

    first, second = on_processes(2, labels)
    assert {f"dopt::start {exchange}", f"dopt::wait {exchange}"} <= set(first) & set(second)
    assert [(first + second).count(f"dopt::step worker {worker}") for worker in range(4)] == [2] * 4
