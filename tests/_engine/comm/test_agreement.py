"""Processes that disagree are refused before the first step, or brought into line."""

import re

import lightning.pytorch as pl
import pytest
from lightning.pytorch.callbacks import LambdaCallback

import lightning_dopt as dopt
from benchmarks.chaos import STRATEGIES, Classifier, run, train
from tests.cluster.runs import PERIODIC, assert_same, outcomes_of

# For each strategy, an argument and its values on two processes.
DIFFERENCES = {
    "allreduce": ("compression", "bfloat16", "float16"),
    "gossip": ("permute", False, True),
    "gossip_groups": ("group_size", 2, 3),
    "local_sgd": ("period", 4, 5),
    "diloco": ("delay", 1, 2),
    "elastic": ("moving_rate", 0.25, 0.75),
    "parle": ("gamma", 0.25, 0.75),
    "fedavg": ("workers_per_round", 3, 4),
    "random_search": ("directions", 2, 3),
    "gem": ("margin", 0.25, 0.75),
    "agem": ("workers", 4, 6),
}


def refusals(processes, strategy, model=lambda rank: Classifier()):
    def no_step(*_):
        pytest.fail("a step began")

    callbacks = [LambdaCallback(on_train_batch_start=no_step)]
    outcomes = outcomes_of(processes, lambda rank: train(strategy(rank), model(rank), callbacks=callbacks))
    assert all(outcome.raised(Exception) for outcome in outcomes), outcomes
    return [outcome.message for outcome in outcomes]


@pytest.mark.parametrize("name", STRATEGIES)
def test_different_arguments_are_refused_on_all_naming_the_difference(name):
    argument, *values = DIFFERENCES[name]
    for message in refusals(2, lambda rank: STRATEGIES[name](**{"workers": 6, argument: values[rank]})):
        assert argument in message
        assert all(str(value) in message for value in values)


def test_different_graphs_of_one_size_are_refused():
    matrices = [[[0.5, 0.5], [0.5, 0.5]], [[0.75, 0.25], [0.25, 0.75]]]
    for message in refusals(2, lambda rank: dopt.DecentralizedSGD(matrices[rank])):
        assert "topology" in message


def test_different_algorithms_are_refused():
    for message in refusals(2, lambda rank: (dopt.LocalSGD, dopt.ElasticAveraging)[rank](period=4)):
        assert "LocalSGD" in message and "ElasticAveraging" in message


@pytest.mark.parametrize("name", ["allreduce", "gossip", "fedavg"])
def test_different_model_shapes_are_refused_on_all_naming_the_tensor(name):
    for message in refusals(2, lambda rank: name, lambda rank: Classifier(width=16 + rank)):
        assert "net.0.weight" in message and "16" in message and "17" in message


@pytest.mark.parametrize("name", ["allreduce", "gossip", "fedavg"])
def test_fewer_workers_than_processes_are_refused_with_both_numbers(name):
    make = dopt.FedAvg if name == "fedavg" else STRATEGIES[name]
    for message in refusals(3, lambda rank: make(workers=2)):
        assert "workers" in message and {"2", "3"} <= set(re.findall(r"\d+", message))


def test_processes_that_the_user_seeds_differently_follow_process_0():
    def fits(rank):
        weights = {}
        for name, make in STRATEGIES.items():
            pl.seed_everything(10 + rank)
            model = Classifier()
            model.net[-1].bias.data += rank
            options = {"permute": True} if name.startswith("gossip") else {}
            weights[name] = train(make(workers=6, **options), model, max_steps=7)
        return weights

    [expected] = run(1, fits)
    for weights in run(3, fits):
        assert_same(weights, expected)


@pytest.mark.parametrize("name", PERIODIC)
def test_a_period_longer_than_the_run_warns(name):
    with pytest.warns(UserWarning, match=r"period.*50"):
        train(STRATEGIES[name](workers=2, period=50), max_steps=3)
