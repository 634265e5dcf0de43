"""What users type: the spellings that are understood, and the values that are refused."""

import inspect
import math
import os
from datetime import timedelta
from functools import partial

import numpy as np
import pytest
import torch
import yaml
from torch import nn

import lightning_dopt as dopt
from tests.strategies.problem import Regression, fit, flat, samples

ROUNDS = [dopt.LocalSGD, dopt.DiLoCo, dopt.ElasticAveraging, dopt.Parle]
GROUPED = [dopt.DecentralizedSGD, *ROUNDS]
STRATEGIES = [dopt.AllReduceSGD, *GROUPED, dopt.FedAvg, dopt.RandomSearch, dopt.GEM, dopt.AGEM]
REFUSED = (ValueError, TypeError)
each_strategy = pytest.mark.parametrize("kind", STRATEGIES)


def weights_after(kind, **options):
    return flat(fit(kind(**{"workers": 4, "seed": 0} | options), samples(24), max_steps=2)[0])


@pytest.mark.parametrize(
    ("kind", "argument", "usual", "others", "different"),
    [
        (dopt.DecentralizedSGD, "topology", "ring", ["Ring", "RING"], "star"),
        (dopt.DecentralizedSGD, "topology", "one_peer", ["one-peer", "OnePeer"], "ring"),
        (dopt.DecentralizedSGD, "compression", "bf16", ["BF16", "bfloat16", torch.bfloat16], "fp16"),
        (dopt.AllReduceSGD, "compression", "fp16", ["float16", torch.float16], None),
        (dopt.RandomSearch, "sigma", 0.001, [yaml.safe_load("1e-3"), np.float64(0.001)], 0.1),
        (dopt.LocalSGD, "period", 1, [1.0, np.int64(1)], 2),
        (dopt.AllReduceSGD, "partition", "iid", ["IID"], "replicate"),
    ],
)
def test_other_spellings_train_the_same(kind, argument, usual, others, different):
    expected = weights_after(kind, **{argument: usual})
    for spelling in others:
        assert torch.equal(weights_after(kind, **{argument: spelling}), expected), spelling
    assert not torch.equal(weights_after(kind, **{argument: different}), expected)


@pytest.mark.parametrize(
    ("kind", "options", "word"),
    [
        (dopt.DecentralizedSGD, {"topology": "rnig"}, "ring"),
        (dopt.DecentralizedSGD, {"compression": "bf61"}, "bf16"),
        (dopt.DecentralizedSGD, {"group_size": "nodes"}, "node"),
        (dopt.DecentralizedSGD, {"topolgy": "ring"}, "topology"),
        (dopt.LocalSGD, {"warmup": 3}, "warmup_steps"),
        (dopt.FedAvg, {"weighting": "sample"}, "samples"),
        *[(kind, {"num_workers": 16}, "workers") for kind in STRATEGIES],
    ],
)
def test_a_misspelling_is_refused_with_the_right_word(kind, options, word):
    with pytest.raises(REFUSED, match=f"(?i)did you mean ['`]{word}"):
        kind(**options)


NEVER = [math.nan, math.inf, -1, "many"]
COUNT, COUNT_OR_ZERO = [*NEVER, 0, 2.5, True], [*NEVER, 2.5]
POSITIVE, FRACTION = [*NEVER, 0], [*NEVER, 0, 1.5]
NOT_AN_OPTIMIZER = ["sgd", torch.optim.SGD([nn.Parameter(torch.zeros(1))]), list, lambda: None]
BAD_VALUES = [
    *[(kind, "workers", COUNT) for kind in STRATEGIES],
    *[(kind, argument, COUNT) for kind in GROUPED for argument in ("period", "group_size")],
    *[
        (kind, "compression", ["int3", torch.float32, 16, dopt.TopK, "TopK(2)"])
        for kind in (dopt.AllReduceSGD, *GROUPED, dopt.FedAvg)
    ],
    *[(kind, argument, COUNT_OR_ZERO) for kind in ROUNDS[:2] for argument in ("warmup_steps", "delay")],
    (dopt.AllReduceSGD, "seed", [math.nan, 2.5, "many"]),
    (dopt.AllReduceSGD, "timeout", [*POSITIVE, timedelta(0)]),
    (dopt.AllReduceSGD, "start_method", ["thread"]),
    (dopt.DecentralizedSGD, "topology", [None, 3, dopt.topologies.Ring]),
    *[(dopt.DecentralizedSGD, argument, ["no", 2]) for argument in ("permute", "overlap")],
    (dopt.DiLoCo, "outer_optimizer", NOT_AN_OPTIMIZER),
    (dopt.ElasticAveraging, "moving_rate", [*POSITIVE, 2.5]),
    *[(dopt.Parle, argument, NEVER) for argument in ("gamma", "rho", "scoping")],
    *[(dopt.Parle, argument, [math.nan, -1]) for argument in ("gamma_max", "rho_max")],
    *[(dopt.Parle, argument, [*NEVER, 1]) for argument in ("averaging", "outer_momentum")],
    (dopt.Parle, "outer_lr", POSITIVE),
    *[(dopt.FedAvg, argument, COUNT) for argument in ("workers_per_round", "local_epochs", "local_steps")],
    (dopt.FedAvg, "proximal_mu", NEVER),
    (dopt.FedAvg, "server_data", [*FRACTION, 1.0, [-1], [0.5]]),
    (dopt.FedAvg, "server_optimizer", NOT_AN_OPTIMIZER),
    (dopt.FedAvg, "reset_optimizer", ["no"]),
    *[(dopt.FedAvg, argument, [3, [3]]) for argument in ("aggregate", "personal")],
    *[(dopt.RandomSearch, argument, COUNT) for argument in ("directions", "top")],
    (dopt.RandomSearch, "sigma", POSITIVE),
    (dopt.RandomSearch, "prioritize", FRACTION),
    *[(dopt.RandomSearch, argument, ["no"]) for argument in ("normalize", "in_place", "keep_best")],
    (dopt.GEM, "margin", NEVER),
    (partial(dopt.GradientProjection, dopt.EpisodicMemory()), "margin", NEVER),
    *[(kind, "memory", [256]) for kind in (dopt.GEM, dopt.AGEM, dopt.GradientProjection)],
    *[(kind, "epochs_per_task", COUNT) for kind in (dopt.GEM, dopt.AGEM, partial(dopt.ContinualMonitor, "acc"))],
    *[(dopt.EpisodicMemory, argument, COUNT) for argument in ("per_task", "batch_size")],
    (dopt.Dirichlet, "alpha", POSITIVE),
    (partial(dopt.Dirichlet, 1), "min_size", [*NEVER, 2.5]),
    (dopt.LabelShards, "per_worker", COUNT),
    (dopt.ConsensusMonitor, "every_n_steps", COUNT),
    (dopt.BatchNormRecalibration, "batches", COUNT),
    (partial(dopt.ContinualMonitor, "acc"), "mode", ["best"]),
]


@pytest.mark.parametrize(
    ("kind", "argument", "values"),
    BAD_VALUES,
    ids=[f"{getattr(kind, 'func', kind).__name__}.{argument}" for kind, argument, _ in BAD_VALUES],
)
def test_a_meaningless_value_is_refused_in_the_constructor_by_name(kind, argument, values):
    for value in values:
        with pytest.raises(REFUSED, match=argument):
            kind(**{argument: value})


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (dopt.LocalSGD, {"period": 4, "delay": 4}),
        (dopt.DiLoCo, {"period": 4, "delay": 5}),
        (dopt.FedAvg, {"local_epochs": 1, "local_steps": 1}),
        (dopt.FedAvg, {"workers": 3, "workers_per_round": 4}),
        (dopt.RandomSearch, {"in_place": True, "keep_best": True}),
        *[(kind, {"workers": 4, "group_size": 3}) for kind in GROUPED],
    ],
)
def test_arguments_that_contradict_each_other_are_refused_naming_both(kind, options):
    with pytest.raises(ValueError) as error:
        kind(**options)
    assert all(argument in str(error.value) for argument in options)


@each_strategy
def test_arguments_are_keyword_only_but_for_the_topology(kind):
    positional = [p.name for p in inspect.signature(kind).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional == (["topology"] if kind is dopt.DecentralizedSGD else [])


@each_strategy
def test_a_constructor_has_no_side_effects(kind):
    state, environment = torch.get_rng_state(), dict(os.environ)
    kind(workers=4, timeout=timedelta(seconds=5))
    assert torch.equal(torch.get_rng_state(), state)
    assert dict(os.environ) == environment
    assert not os.listdir()
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize("kind", [dopt.DecentralizedSGD, dopt.LocalSGD])
def test_one_worker_by_default_warns_and_suggests_workers(kind):
    with pytest.warns(UserWarning, match="workers="):
        fit(kind(period=1), samples(6), max_steps=1)


class Large(Regression):
    """Eight megabytes of weights."""

    def __init__(self):
        super().__init__(batch_norm=False)
        self.table = nn.Parameter(torch.zeros(10**6, dtype=torch.float64))


def test_more_workers_than_memory_can_hold_are_refused_with_the_estimate():
    with pytest.raises((MemoryError, ValueError, RuntimeError), match=r"(?s)(?=.*workers).*\d ?[GT]i?B"):
        fit(dopt.LocalSGD(workers=10**6, partition="replicate"), samples(6), module=Large, max_steps=1)


def test_task_gradients_that_cannot_fit_are_refused_with_a_pointer_to_agem():
    memory = dopt.EpisodicMemory(per_task=1)
    fit(dopt.GEM(memory=memory), samples(3), module=Large, max_epochs=1)
    memory.tasks *= 10**5
    with pytest.raises((MemoryError, ValueError, RuntimeError), match="A-?GEM"):
        fit(dopt.GEM(memory=memory), samples(3), module=Large, max_epochs=1)
