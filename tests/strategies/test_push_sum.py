"""PushSumSGD against a plain loop."""

from functools import partial

import networkx
import pytest
import torch

from lightning_dopt import DecentralizedSGD, PushSumSGD, load_workers
from lightning_dopt.topologies import Graph
from tests.strategies.plain import mix_statistics, outcome_of, replicas_of, sent_statistics, state_dict
from tests.strategies.problem import SHARD, STEPS, Regression, assert_same, fit, samples, train

pytestmark = pytest.mark.shares_processes

EDGES = [(0, 1), (1, 2), (2, 3), (3, 0), (0, 2), (0, 3)]
ADJACENCY = torch.zeros(4, 4, dtype=torch.float64).index_put(tuple(torch.tensor(EDGES).T), torch.ones(()).double())
SHARES = ((ADJACENCY + torch.eye(4)) / (ADJACENCY.sum(1, keepdim=True) + 1)).T


def plain_push_sum(matrices, period=1, group_size=1):
    replicas, w = replicas_of(4 * group_size, group_size), torch.ones(4, dtype=torch.float64)
    for step in range(1, STEPS + 1):
        p = matrices[(step // period - 1) % len(matrices)] if step % period == 0 else torch.eye(4).double()
        z, statistics = torch.stack([replica.x for replica in replicas]), sent_statistics(replicas)
        for replica in replicas:
            replica.step()
        u = p @ (w[:, None] * z) + torch.stack([replica.x for replica in replicas]) - z
        if step % period == 0:
            mix_statistics(replicas, statistics, p * w / (p @ w)[:, None])
        w = p @ w
        for replica, row in zip(replicas, u / w[:, None], strict=True):
            replica.x = row
    outcome = outcome_of(replicas)
    statistics = sum(mass * each for mass, each in zip(w, sent_statistics(replicas), strict=True)) / 4
    outcome.consensus = state_dict(u.mean(0), statistics, STEPS)
    return outcome


@pytest.mark.parametrize(
    ("topology", "processes", "options"),
    [
        (Graph(EDGES, directed=True), 1, {}),
        (Graph(ADJACENCY, directed=True), 3, {"period": 2}),
        (networkx.DiGraph(EDGES), 2, {"group_size": 2}),
        (SHARES.tolist(), 1, {}),
    ],
    ids=["edges", "adjacency", "networkx", "shares"],
)
def test_it_follows_its_equations(topology, processes, options):
    actual = train(partial(PushSumSGD, topology, **options), [SHARD] * 4 * options.get("group_size", 1), processes)
    assert_same(actual, plain_push_sum([SHARES], **options))


def test_its_graph_may_change_with_time():
    matrices = [SHARES, SHARES.flip(0, 1)]
    assert_same(train(partial(PushSumSGD, matrices), [SHARD] * 4), plain_push_sum(matrices))


def test_on_a_balanced_graph_it_is_gossip():
    assert_same(*(train(partial(kind, "one_peer"), [SHARD] * 4) for kind in (PushSumSGD, DecentralizedSGD)), 0)


@pytest.mark.parametrize("permute", [False, True])
def test_at_rate_zero_the_consensus_stays_and_every_worker_tends_to_it(permute):
    def run(steps):
        strategy = PushSumSGD(Graph(EDGES, directed=True), same_start=False, permute=permute, seed=0)
        module = partial(Regression, partial(torch.optim.SGD, lr=0), batch_norm=False)
        model, trainer = fit(strategy, samples(48), module=module, max_steps=steps)
        trainer.save_checkpoint("end.ckpt")
        return model.state_dict(), load_workers("end.ckpt")

    (first, early), (last, late) = run(1), run(80)
    assert (early[0]["net.0.weight"] - first["net.0.weight"]).abs().max() > 0.01
    assert_same([last, *late], [first] * 5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (partial(Graph, [(0, 1), (1, 2)], directed=True), "not strongly connected"),
        (partial(PushSumSGD, SHARES.T), "transpose it"),
        (partial(PushSumSGD, ADJACENCY), "directed=True"),
        (partial(PushSumSGD, SHARES, workers=5), "must be 5 x 5"),
        (partial(DecentralizedSGD, Graph(EDGES, directed=True)), "Use `PushSumSGD`"),
    ],
)
def test_a_graph_that_cannot_work_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
