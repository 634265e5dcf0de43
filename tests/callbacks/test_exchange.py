"""ExchangeCallback."""

from functools import partial

import pytest
import torch

import lightning_dopt as dopt
from tests.callbacks.support import SIZES, Hooks, both_layouts
from tests.strategies.plain import START, mean, mix_statistics, named, outcome_of, replicas_of
from tests.strategies.problem import (
    SHARD,
    STEPS,
    assert_same,
    everywhere,
    fit,
    samples,
    train,
)

pytestmark = pytest.mark.shares_processes


def every(kind, steps=(1, 2, 3, 4), workers=(0, 1, 2, 3)):
    return [(step, kind, list(workers)) for step in steps]


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        (dopt.AllReduceSGD, every("gradients")),
        (dopt.GEM, every("gradients")),
        (partial(dopt.DecentralizedSGD, period=2), every("weights", [2, 4])),
        (partial(dopt.DecentralizedSGD, "complete", overlap=False), every("weights")),
        (partial(dopt.LocalSGD, period=3), every("weights", [3])),
        (partial(dopt.DiLoCo, period=2), every("weights", [2, 4])),
        (partial(dopt.ElasticAveraging, period=2), every("weights", [2, 4])),
        (partial(dopt.Parle, period=2), every("weights", [2, 4])),
        (dopt.RandomSearch, every("losses")),
    ],
)
def test_both_hooks_run_around_every_exchange(strategy, expected):
    before, after = [], []

    def note(into, exchange):
        into.append((exchange.step, exchange.kind, list(exchange)))
        assert exchange.kind == "losses" or all(set(named(START)) <= set(tensors) for tensors in exchange.values())

    train(strategy, [SHARD] * 4, max_steps=4, callbacks=[Hooks(partial(note, before), partial(note, after))])
    assert before == expected
    assert after == [(step, kind, [0] if kind == "gradients" else workers) for step, kind, workers in expected]


def clip(exchange):
    for tensors in exchange.values():
        for name in named(START):
            tensors[name].clamp_(-0.3, 0.3)


@both_layouts
@pytest.mark.parametrize("hook", ["before", "after"])
@pytest.mark.parametrize(
    "strategy",
    [partial(dopt.LocalSGD, period=1), partial(dopt.DecentralizedSGD, "ring", overlap=False)],
    ids=["local", "ring"],
)
def test_edits_to_weights_take_effect(strategy, hook, processes):
    replicas = replicas_of(3)
    for _ in range(STEPS):
        for replica in replicas:
            replica.step()
        sent = [replica.x.clamp(-0.3, 0.3) if hook == "before" else replica.x for replica in replicas]
        for replica in replicas:
            replica.x = mean(sent) if hook == "before" else mean(sent).clamp(-0.3, 0.3)
        mix_statistics(replicas)
    assert_same(train(strategy, SIZES, processes, callbacks=[Hooks(**{hook: clip})]), outcome_of(replicas))


@both_layouts
@pytest.mark.parametrize("hook", ["before", "after"])
def test_edits_to_gradients_take_effect(hook, processes):
    (shared,) = replicas_of(3, group_size=3)
    for _ in range(STEPS):
        gradients = shared.gradients()
        shared.step(
            mean(g.clamp(-0.3, 0.3) for g in gradients) if hook == "before" else mean(gradients).clamp(-0.3, 0.3)
        )
    assert_same(train(dopt.AllReduceSGD, SIZES, processes, callbacks=[Hooks(**{hook: clip})]), outcome_of([shared]))


def test_edits_to_clients_models_reach_the_server():
    def number(exchange):
        for client, tensors in exchange.items():
            tensors["net.3.bias"].fill_(client)

    outcome = train(dopt.FedAvg, [3, 6, 21], max_steps=1, callbacks=[Hooks(number)])
    assert outcome.consensus["net.3.bias"].item() == pytest.approx((6 * 1 + 21 * 2) / 30)


def test_a_workers_generator_is_its_own_fresh_at_each_exchange_and_the_same_on_any_layout():
    def draws(processes):
        drawn = {}

        def draw(exchange):
            drawn.update({(exchange.step, k): torch.rand(1, generator=exchange.generator(k)).item() for k in exchange})

        fit(dopt.DecentralizedSGD(workers=3, seed=0), samples(36), processes, max_steps=3, callbacks=[Hooks(draw)])
        return drawn

    alone, (first, second) = draws(1), everywhere(2, partial(draws, 2))
    assert first | second == alone
    assert len(set(alone.values())) == 9
