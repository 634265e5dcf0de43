"""FedBuff against a plain loop on an exact clock."""

from fractions import Fraction
from functools import partial

import pytest
import torch

from lightning_dopt import ClientMonitor, FedAvg, FedBuff
from tests.strategies.own_rules import Signs
from tests.strategies.plain import START, Stepper
from tests.strategies.plain_clients import CLIENTS, DATA, SPARE, WEIGHTS, Client, as_state, floats
from tests.strategies.plain_codecs import q
from tests.strategies.problem import MOMENTUM, SHARD, assert_same, everywhere, fit, train, weights_of

pytestmark = pytest.mark.shares_processes

ROUNDS = 7


def plain_fedbuff(speeds, buffer, staleness_exponent=0.5, proximal_mu=0, compression=None, server_optimizer=None):
    """All clients are always at work, so nothing is drawn."""
    clients, outer = [Client(shard) for shard in CLIENTS], Stepper(server_optimizer or partial(torch.optim.SGD, lr=1))
    c, steps, now, jobs, arrivals = Client(SPARE).model, 0, 0, {}, []
    while True:
        for k in set(range(3)) - set(jobs):
            jobs[k] = now + clients[k].steps_per_pass / Fraction(str(speeds[k])), c, steps
        now = min(due for due, _, _ in jobs.values())
        for k in sorted(k for k in jobs if jobs[k][0] == now):
            _, start, began = jobs.pop(k)
            clients[k].optimizer = MOMENTUM([clients[k]._x])
            clients[k].train(start, clients[k].steps_per_pass, steps, proximal_mu)
            change = clients[k].x - start[:WEIGHTS]
            change = q(change, "signs") if compression else change
            arrivals.append(((1 + steps - began) ** -staleness_exponent, change, clients[k].model[WEIGHTS:]))
            if len(arrivals) == buffer:
                outer.descend(-sum(weight * change for weight, change, _ in arrivals) / buffer)
                statistics = sum(weight * own for weight, _, own in arrivals) / sum(each[0] for each in arrivals)
                c, steps, arrivals = torch.cat([outer.x, statistics]), steps + 1, []
            if steps == ROUNDS:
                return as_state(c)


@pytest.mark.parametrize(
    ("processes", "options"),
    [
        (1, {"speeds": [1, 1, 1], "buffer": 2}),
        (2, {"speeds": [0.3, 1.2, 0.1], "buffer": 1, "staleness_exponent": 1}),  # ties that rounding would hide
        (2, {"speeds": [7, 3, 1], "buffer": 4, "proximal_mu": 0.3}),  # one arrives several times in a round
        (1, {"speeds": [7, 3, 1], "buffer": 5, "server_optimizer": partial(torch.optim.SGD, lr=0.5, momentum=0.5)}),
        (3, {"speeds": [5, 4, 1], "buffer": 3, "compression": "signs"}),
    ],
)
def test_it_follows_its_equations(processes, options):
    def run():
        codec = {"compression": Signs()} if "compression" in options else {}
        strategy = FedBuff(concurrency=3, partition=CLIENTS, **options | codec)
        return floats(weights_of(fit(strategy, DATA, processes, max_steps=ROUNDS)[0]))

    expected = plain_fedbuff(**options)
    assert (expected["net.0.weight"].flatten() - START[:12]).abs().max() > 0.01
    assert_same(everywhere(processes, run), [expected] * processes)


def test_with_equal_clients_and_a_full_buffer_it_is_fedavg():
    expected = train(partial(FedAvg, weighting="uniform"), [SHARD] * 3, max_steps=3)
    assert_same(train(partial(FedBuff, concurrency=3, buffer=3), [SHARD] * 3, max_steps=3), expected)


def test_clients_are_drawn_from_all_who_are_not_at_work():
    monitor = ClientMonitor()
    strategy = FedBuff(workers=6, concurrency=5, buffer=2, local_steps=1, speeds=[1e-3, 1, 1, 1, 1, 1], seed=0)
    fit(strategy, DATA, max_steps=30, callbacks=[monitor], batch_size=4)
    assert {client for cohort in monitor.cohorts for client in cohort} == {1, 2, 3, 4, 5}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"workers": 1}, "`concurrency=2` is more than the 1 `workers`"),
        ({"workers": 3, "speeds": [1, 2]}, "2 entries for 3"),
        ({"speeds": [1, 0]}, r"`speeds\[1\]`"),
        ({"workers_per_round": 2}, "takes no `workers_per_round`"),
        ({"weighting": "samples"}, "takes no `weighting`"),
    ],
)
def test_bad_values_are_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        FedBuff(concurrency=2, buffer=2, **arguments)
