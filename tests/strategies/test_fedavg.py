"""FedAvg against a plain loop."""

from functools import partial

import numpy as np
import pytest
import torch

from tests.strategies.plain import Stepper, quantised
from tests.strategies.plain_clients import (
    CLIENTS,
    HEAD,
    NORM,
    ROUNDS,
    SPARE,
    WEIGHTS,
    Client,
    as_state,
    federate,
    matching,
)
from tests.strategies.problem import (
    ADAM,
    MOMENTUM,
    assert_same,
    distance,
)

pytestmark = pytest.mark.shares_processes


def plain_fedavg(cohorts, **options):
    """The consensus, and the personal model of each client that has trained."""
    clients, server, trained = [Client(shard) for shard in CLIENTS], Client(SPARE), set()
    outer = Stepper(options.get("server_optimizer", partial(torch.optim.SGD, lr=1)))
    personal = matching(options.get("personal", []))
    returned = matching(options.get("aggregate", ["*"])) & ~personal

    def mean_over(members, term):
        shares = {k: 1 if options.get("weighting") == "uniform" else clients[k].size for k in members}
        return sum(share * term(clients[k]) for k, share in shares.items()) / sum(shares.values())

    c = server.model
    for index, cohort in enumerate(cohorts):
        if not cohort:
            continue
        if "server_data" in options:
            server.train(c, server.steps_per_pass, index)
            c = server.model
        for k in cohort:
            client = clients[k]
            if options.get("reset_optimizer", True):
                client.optimizer.state.clear()
            steps = options.get("local_steps") or options.get("local_epochs", 1) * client.steps_per_pass
            start = torch.where(personal, client.model, c) if k in trained else c
            client.train(start, steps, index, options.get("proximal_mu", 0))
            trained.add(k)
        outer.x = c[:WEIGHTS]
        outer.descend(mean_over(cohort, lambda client: quantised(outer.x - client.x, options.get("compression"))))
        c = torch.where(returned, torch.cat([outer.x, mean_over(cohort, lambda client: client.model)[WEIGHTS:]]), c)
    consensus = torch.where(personal, mean_over(trained, lambda client: client.model), c)
    return as_state(consensus), {k: as_state(torch.where(personal, clients[k].model, c)) for k in trained}


CASES = {
    "defaults": {},
    "uniform weighting": {"weighting": "uniform"},
    "two local epochs": {"local_epochs": 2},
    "local steps": {"local_steps": 3},
    "sampled clients": {"workers_per_round": 2},
    "fedprox": {"proximal_mu": 0.7},
    "fedavgm": {"server_optimizer": partial(torch.optim.SGD, lr=0.8, momentum=0.9)},
    "fedadam": {"server_optimizer": ADAM},
    "optimizer state kept": {"reset_optimizer": False, "workers_per_round": 2},
    "server data": {"server_data": SPARE},
    "head only": {"aggregate": HEAD},
    "head only, server data and adam": {"aggregate": HEAD, "server_data": SPARE, "server_optimizer": ADAM},
    "fedper": {"personal": HEAD},
    "fedbn, sampled and uniform": {"personal": NORM, "workers_per_round": 2, "weighting": "uniform"},
    "aggregate and personal": {"aggregate": ["net.0.*"], "personal": HEAD},
    "sampled, proximal steps": {"workers_per_round": 1, "local_steps": 3, "proximal_mu": 0.3, "server_data": SPARE},
}


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("case", CASES)
def test_each_option_follows_the_equations(case, processes):
    options = CASES[case]
    cohorts, consensus, clients = federate(processes, **options)
    assert [len(set(cohort)) for cohort in cohorts] == [options.get("workers_per_round", 3)] * ROUNDS
    expected, personal = plain_fedavg(cohorts, **options)
    assert_same(consensus, expected)
    if "personal" in options:
        assert_same({k: clients[k] for k in personal}, personal)


@pytest.mark.parametrize("processes", [1, 2])
def test_compression_rounds_each_clients_change(processes):
    cohorts, consensus, _ = federate(processes, compression="fp16")
    assert_same(consensus, plain_fedavg(cohorts, compression="fp16")[0], 1e-9 if processes == 1 else 3e-3)
    assert distance(consensus, plain_fedavg(cohorts)[0]) > 1e-6


@pytest.mark.parametrize("processes", [1, 3])
def test_personal_layers_are_as_a_client_left_them_after_it_sits_out(processes):
    cohorts, consensus, clients = federate(processes, rounds=10, workers_per_round=1, personal=HEAD, local_steps=2)
    turns = [[index for index, cohort in enumerate(cohorts) if k in cohort] for k in range(3)]
    assert any(later - earlier > 2 for rounds in turns for earlier, later in zip(rounds, rounds[1:], strict=False))
    expected, personal = plain_fedavg(cohorts, personal=HEAD, local_steps=2)
    assert_same((consensus, {k: clients[k] for k in personal}), (expected, personal))


def test_the_seed_alone_decides_cohorts_and_weights():
    run = partial(federate, rounds=6, workers_per_round=2, local_steps=1)
    alone = run(1, seed=5)
    assert_same(run(3, seed=5), alone)
    assert len({frozenset(cohort) for cohort in alone[0]}) > 1
    assert run(1, seed=6)[0] != alone[0]


@pytest.mark.parametrize("processes", [1, 2])
def test_a_function_chooses_the_cohort_and_an_empty_round_leaves_the_server_alone(processes):
    def choose(round, random):
        return [np.array([2, 0]), [], {int(random.integers(3))}, torch.tensor([1])][round]

    cohorts, consensus, _ = federate(processes, rounds=4, cohort=choose, server_optimizer=MOMENTUM)
    assert (cohorts[:2], len(cohorts[2]), cohorts[3]) == ([[0, 2], []], 1, [1])
    assert_same(consensus, plain_fedavg(cohorts, server_optimizer=MOMENTUM)[0])


@pytest.mark.parametrize("returned", [[0, 0], [3], [-1], [0.5], 1, None, [True]], ids=str)
def test_a_cohort_must_be_distinct_clients(returned):
    with pytest.raises(ValueError, match="`cohort` returns must be distinct whole numbers from 0 to 2"):
        federate(1, cohort=lambda *_: returned)


def test_clients_drop_out_by_chance_and_the_mean_is_over_the_rest():
    cohorts, consensus, _ = federate(2, rounds=30, dropout=0.7, local_steps=1)
    assert [] in cohorts and 15 < sum(map(len, cohorts)) < 40  # 27 are expected, with a deviation of 4.3
    assert_same(consensus, plain_fedavg(cohorts, local_steps=1)[0])
    assert federate(1, rounds=30, dropout=0.7, local_steps=1)[0] == cohorts
