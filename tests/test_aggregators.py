"""Aggregators by hand, and in FedAvg against a plain loop."""

import statistics
from functools import partial

import pytest
import torch

import lightning_dopt as dopt
from tests.strategies.plain_clients import WEIGHTS, Client, as_state, floats
from tests.strategies.problem import BATCH, assert_same, everywhere, fit, samples, shards_of, weights_of
from tests.support import toys

pytestmark = pytest.mark.shares_processes

UPDATES = torch.tensor([[0.0, 9], [1, 2], [2, 1], [4, 0], [100, 3], [3, 1e30]])


@pytest.mark.parametrize(
    ("aggregator", "expected"),
    [(dopt.Median(), [2.5, 2.5]), (dopt.TrimmedMean(0.2), [2.5, 3.75]), (dopt.Krum(2), [2.0, 1])],
    ids=repr,
)
def test_each_is_right_by_hand_and_leaves_out_what_is_not_finite(aggregator, expected):
    assert aggregator(UPDATES, torch.rand(6)).tolist() == expected
    broken = torch.tensor([[torch.nan, 0], [0, torch.inf]])
    with pytest.warns(UserWarning, match="not finite"):
        assert aggregator(torch.cat([broken, UPDATES]), torch.ones(8)).tolist() == expected
        assert aggregator(broken, torch.ones(2)).tolist() == [0, 0]


def by_coordinate(function):
    return lambda updates, _: torch.tensor([function(sorted(row)) for row in updates.T.tolist()], dtype=torch.float64)


def krum(updates, _):
    return min(updates, key=lambda own: sum(sorted(float((own - other).square().sum()) for other in updates)[1:3]))


class Weighted(dopt.Aggregator):
    def __call__(self, updates, weights):
        return weights @ updates


SIZES = [6, 9, 6, 12, 9]
RULES = {
    "median": (dopt.Median(), by_coordinate(statistics.median)),
    "trimmed": (dopt.TrimmedMean(0.25), by_coordinate(lambda values: statistics.fmean(values[1:-1]))),
    "krum": (dopt.Krum(1), krum),
    "the user's own": (Weighted(), lambda updates, sizes: sum(map(torch.mul, updates, sizes)) / sum(sizes)),
}


@pytest.mark.parametrize("processes", [1, 3])
@pytest.mark.parametrize(("aggregator", "plain"), RULES.values(), ids=RULES)
def test_it_takes_the_place_of_the_mean_for_weights_and_buffers_apart(aggregator, plain, processes):
    clients = [Client(shard) for shard in shards_of(SIZES)]
    c = clients[0].model
    for index in range(3):
        for client in clients:
            client.optimizer.state.clear()
            client.train(c, client.size // BATCH, index)
        updates = torch.stack([client.model - c for client in clients])
        c = c + torch.cat([plain(updates[:, :WEIGHTS], SIZES), plain(updates[:, WEIGHTS:], SIZES)])

    def run():
        strategy = dopt.FedAvg(partition=shards_of(SIZES), aggregator=aggregator)
        return floats(weights_of(fit(strategy, samples(46), processes, max_epochs=3)[0]))

    assert_same(everywhere(processes, run), [as_state(c)] * processes)


class Faulty(toys.Net):
    """Client 1's weights and statistics become NaN. A mask holds an infinity."""

    def __init__(self):
        super().__init__(noisy=True)
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))

    def training_step(self, batch, batch_idx):
        return self.loss((batch[0] * (torch.nan if self.worker == 1 else 1), batch[1]))


class Repairing(dopt.ExchangeCallback):
    def on_before_exchange(self, trainer, pl_module, exchange):
        for tensors in exchange.values():
            for name, tensor in tensors.items():
                tensors[name] = tensor.where(
                    tensor.isfinite(), trainer.strategy.world.clients.server.weights.named[name]
                )


@pytest.mark.filterwarnings("ignore:.*not finite")
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize(
    ("arguments", "callbacks"),
    [
        ({"aggregator": dopt.Median()}, []),
        ({"aggregator": dopt.Median(), "personal": "head.b*"}, []),
        ({}, [Repairing()]),
    ],
)
def test_a_nan_that_was_kept_from_the_server_does_not_stop_the_run(arguments, callbacks, devices):
    strategy = dopt.FedAvg(workers=4, **arguments)
    state = toys.trained(Faulty(), strategy, callbacks=callbacks, devices=devices, max_epochs=4, save="end.ckpt")
    (module := Faulty()).load_state_dict(state)
    assert toys.score(module) < toys.score(Faulty()) / 2
    assert state["mask"].tolist() == [0, -torch.inf]


def test_without_that_the_client_is_named():
    with pytest.raises(RuntimeError, match="worker 1 are not finite"):
        toys.fit(Faulty(), dopt.FedAvg(workers=4))


class Wrong(dopt.Aggregator):
    def __call__(self, updates, weights):
        return updates


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (partial(dopt.TrimmedMean, 0.5), "`fraction`"),
        (partial(dopt.Krum, -1), "`faulty`"),
        (partial(dopt.FedAvg, aggregator=dopt.Median), "instance"),
        (partial(dopt.FedAvg, workers=9, workers_per_round=4, aggregator=dopt.Krum(2)), "at least 5 clients"),
        (lambda: toys.fit(toys.Net(), dopt.FedAvg(workers=2, aggregator=Wrong())), r"Wrong\(\) must return"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
