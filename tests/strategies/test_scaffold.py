"""Scaffold against a plain loop."""

import pytest
import torch

from lightning_dopt import Median, Scaffold
from tests.strategies.plain import START, mean
from tests.strategies.plain_clients import CLIENTS, HEAD, WEIGHTS, Client, as_state, federate, matching
from tests.strategies.problem import assert_same

pytestmark = pytest.mark.shares_processes


def plain_scaffold(cohorts, local_steps, proximal_mu=0, personal=()):
    clients, own = [Client(shard) for shard in CLIENTS], [0 * START] * 3
    c, v, stays, trained = clients[0].model, 0 * START, matching(personal), set()
    for index, cohort in enumerate(cohorts):
        moves = []
        for k in cohort:
            client, raw = clients[k], []
            start = torch.where(stays, client.model, c) if k in trained else c
            client.optimizer.state.clear()
            client.train(start, 0, index)
            for _ in range(local_steps):
                raw.append(client.gradient())
                client.descend(raw[-1] + v - own[k] + proximal_mu * (client.x - c[:WEIGHTS]))
            new = mean(raw) * ~stays[:WEIGHTS]
            moves.append((new - own[k]) * client.size / sum(each.size for each in clients))
            own[k] = new
            trained.add(k)
        v = v + sum(moves)
        c = torch.where(stays, c, weighted([clients[k] for k in cohort]))
    return as_state(torch.where(stays, weighted([clients[k] for k in trained]), c))


def weighted(clients):
    return sum(client.size * client.model for client in clients) / sum(client.size for client in clients)


@pytest.mark.parametrize("processes", [1, 2, 3])
@pytest.mark.parametrize("options", [{}, {"proximal_mu": 0.3}, {"personal": HEAD}], ids=str)
def test_scaffold_follows_the_equations(options, processes):
    cohorts, consensus, _ = federate(processes, 5, kind=Scaffold, workers_per_round=2, local_steps=3, **options)
    assert_same(consensus, plain_scaffold(cohorts, 3, **options))


def test_scaffold_refuses_an_aggregator_which_could_not_cover_its_controls():
    with pytest.raises(ValueError, match="takes no `aggregator`"):
        Scaffold(workers=3, aggregator=Median())
