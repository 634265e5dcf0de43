"""Graphs and partitions as researchers have them, and the small faults that they meet."""

import json

import networkx
import numpy as np
import pytest
import torch
from scipy import sparse
from torch.utils.data import ConcatDataset, DataLoader, Subset, random_split

import lightning_dopt as dopt
from lightning_dopt.topologies import Graph
from tests.engine.toys import Net, assert_same, distance, fit, loader, samples, shards, trained, warnings_about

# A triangle 0, 1, 2, with 3 hanging on 2.
EDGES = [(0, 1), (1, 2), (2, 0), (2, 3)]
ADJACENCY = [[0, 1, 1, 0], [1, 0, 1, 0], [1, 1, 0, 1], [0, 0, 1, 0]]
METROPOLIS = torch.tensor([[5, 4, 3, 0], [4, 5, 3, 0], [3, 3, 3, 3], [0, 0, 3, 9]], dtype=torch.float64) / 12
FORMS = {
    "edges": EDGES,
    "edges backwards, twice and with a loop": [*EDGES[::-1], (1, 0), (3, 3)],
    "an array of edges": np.array(EDGES),
    "edges counted from 1": [(a + 1, b + 1) for a, b in EDGES],
    "named edges": [("z", "y"), ("y", "x"), ("x", "z"), ("x", "w")],
    "a matrix": ADJACENCY,
    "booleans with a diagonal": np.array(ADJACENCY, dtype=bool) | np.eye(4, dtype=bool),
    "a tensor": torch.tensor(ADJACENCY).float(),
    "a sparse matrix": sparse.csr_array(np.array(ADJACENCY)),
    "networkx": networkx.Graph(EDGES[::-1]),
    "networkx with tuples": networkx.relabel_nodes(networkx.Graph(EDGES), lambda node: (-node, "a")),
    "both directions": networkx.Graph(EDGES).to_directed(),
    "a multigraph": networkx.MultiGraph(EDGES * 2),
}


@pytest.mark.parametrize("graph", FORMS.values(), ids=FORMS)
def test_a_graph_in_any_form_gets_metropolis_weights(graph):
    assert_same(Graph(graph).matrix(4), METROPOLIS, 1e-15)


def test_a_graph_trains_as_its_matrix_does():
    expected = trained(Net(), dopt.DecentralizedSGD(METROPOLIS, workers=4))
    assert_same(trained(Net(), dopt.DecentralizedSGD(Graph(EDGES), workers=4), devices=2), expected, 1e-12)
    assert_same(trained(Net(), dopt.DecentralizedSGD(networkx.Graph(EDGES), workers=4)), expected, 1e-12)


def test_two_by_two_is_a_matrix_if_it_can_be_one():
    assert (Graph([(0, 1), (1, 0)]).workers, Graph([(0, 1), (1, 2)]).workers) == (2, 3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Graph(np.array([[0, 1], [1, 2]])), "2 x 2 array counts as a matrix"),
        (lambda: Graph(METROPOLIS), "only 0 and 1"),
        (lambda: Graph(np.triu(ADJACENCY)), "from 0 to 1 and none back"),
        (lambda: Graph(networkx.DiGraph(EDGES)), "none back"),
        (lambda: Graph(np.array(EDGES).T), "transpose"),
        (lambda: Graph(EDGES, workers=5), r"disconnected.*\[4\]"),
        (lambda: Graph(EDGES, workers=3), "4 nodes"),
        (lambda: Graph([]), "list of pairs"),
        (lambda: Graph("ring"), "list of pairs"),
        (lambda: dopt.DecentralizedSGD(Graph(EDGES), workers=8), "Pass `workers=4`"),
        (lambda: dopt.DecentralizedSGD(ADJACENCY), "topologies.Graph"),
        (lambda: dopt.DecentralizedSGD(EDGES), "topologies.Graph"),
        (lambda: dopt.DecentralizedSGD(np.array(ADJACENCY) / np.sum(ADJACENCY, 1)[:, None]), "topologies.Graph"),
        (lambda: dopt.DecentralizedSGD(None), '"none"'),
        (lambda: dopt.FedAvg(partition=[samples(4), samples(5)]), "ConcatDataset"),
        (lambda: dopt.FedAvg(partition=[loader(), loader()]), "ConcatDataset"),
        (lambda: dopt.FedAvg(partition=np.array([0, 1, 1])), "ByKey"),
        (lambda: dopt.FedAvg(partition=[np.array([True, False])]), "list of indices"),
        (lambda: dopt.ByKey(["a", None]), "sample 1 has None"),
        (lambda: dopt.ByKey([1.0, np.nan]), "sample 1 has nan"),
        (lambda: dopt.ByKey([1, "1"]), "mixes numbers and strings"),
        (lambda: fit(Net(), dopt.FedAvg(partition=dopt.ByKey([0, 1]))), "2 keys for 96 samples"),
        (lambda: fit(Net(), dopt.FedAvg(partition=random_split(samples(8), [4, 4]))), "the set that was split"),
    ],
)
def test_what_is_wrong_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_without_mixing_each_worker_trains_as_if_alone():
    fit(Net(noisy=False), dopt.DecentralizedSGD("none", partition=shards(3, 8)), save="end.ckpt", devices=1)
    for worker, shard in zip(dopt.load_workers("end.ckpt"), shards(3, 8), strict=True):
        assert_same(dict(worker), trained(Net(), "auto", DataLoader(Subset(samples(96), shard), 4)), 1e-12)


DATA, SHARDS = samples(24), [[2, 5, 8, 9, 20], [0, 1, 3, 4, 6, 7], [*range(10, 20), 21, 22, 23]]
OWNERS = [next(k for k, shard in enumerate(SHARDS) if index in shard) for index in range(24)]
PARTITIONS = {
    "a dict out of order": dict(reversed(list(enumerate(SHARDS)))),
    "a dict from JSON": json.loads(json.dumps(dict(reversed(list(enumerate(SHARDS)))))),
    "a dict of names": dict(zip("zyx", map(set, SHARDS), strict=True)),
    "arrays": [np.concatenate([[], shard]) for shard in SHARDS],
    "tensors": [torch.tensor(shard) for shard in SHARDS],
    "Subsets": [Subset(DATA, shard) for shard in SHARDS],
    "keys": dopt.ByKey([f"user {owner}" for owner in OWNERS]),
    "a tensor of keys": dopt.ByKey(torch.tensor(OWNERS) * 10),
}


@pytest.mark.parametrize("server_data", [None, [9, 10]])
@pytest.mark.parametrize("partition", PARTITIONS.values(), ids=PARTITIONS)
def test_a_partition_in_any_form_trains_on_the_same_shards(partition, server_data):
    def run(partition):
        strategy = dopt.FedAvg(partition=partition, workers_per_round=2, server_data=server_data)
        return trained(Net(), strategy, DataLoader(DATA, 4), max_epochs=3)

    assert_same(run(partition), run(SHARDS))
    assert distance(run(SHARDS[::-1]), run(SHARDS)) > 1e-3


def test_subsets_go_with_the_set_that_was_split_or_with_their_concatenation():
    train, _ = random_split(samples(30), [24, 6], torch.Generator().manual_seed(0))
    parts = [Subset(train, shard) for shard in SHARDS]
    expected = trained(Net(), dopt.FedAvg(partition=SHARDS), DataLoader(train, 4))
    for dataset in (train, train.dataset, ConcatDataset(parts)):
        assert_same(trained(Net(), dopt.FedAvg(partition=parts), DataLoader(dataset, 4)), expected)


def test_a_batch_of_one_sample_under_batch_norm_names_the_ways_out():
    with pytest.raises(ValueError, match="Worker 1 has a batch of one sample.*drop_last.*min_size"):
        fit(Net(noisy=True), dopt.FedAvg(partition=[[0, 1], [2, 3, 4, 5, 6]]))


def test_a_nan_on_the_server_is_called_the_servers():
    class Spoiling(dopt.ExchangeCallback):
        def on_after_exchange(self, trainer, pl_module, exchange):
            exchange[3]["head.bias"].fill_(torch.nan)

    with pytest.raises(RuntimeError, match="of the server are not finite"):
        fit(Net(), dopt.FedAvg(workers=3), callbacks=[Spoiling()])


def test_an_overflow_on_the_wire_points_to_bf16():
    module = Net()
    module.body[0].weight.data[0, 0] = 1e5
    with pytest.raises(RuntimeError, match='compression="fp16".*65,504.*bf16'):
        fit(module, dopt.DecentralizedSGD(workers=2, compression="fp16"))


def test_a_new_memory_for_a_module_that_has_learnt_a_task_is_warned_of():
    module, memory = Net(), dopt.EpisodicMemory(8)
    with warnings_about("empty memory") as found:
        for strategy in (dopt.GEM(memory=memory), dopt.GEM(memory=memory), dopt.GEM(memory=dopt.EpisodicMemory())):
            fit(module, strategy, max_steps=1)
        fit(Net(), dopt.GEM(), max_steps=1)
    assert len(found) == 1


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (dopt.LocalSGD, {"timeout": 1e30}),
        (dopt.RandomSearch, {"sigma": 1e300}),
        (dopt.LocalSGD, {"fragments": 10**9, "period": 10**9, "workers": 2}),
        (dopt.LocalSGD, {"cluster_environment": "slurm"}),
        (dopt.DiLoCo, {"outer_optimizer": torch.optim.LBFGS}),
        (dopt.FedAvg, {"server_optimizer": torch.optim.LBFGS}),
    ],
)
def test_an_impossible_value_is_refused_by_its_name(kind, arguments):
    with pytest.raises((ValueError, TypeError), match=f"`{next(iter(arguments))}"):
        fit(Net(), kind(**arguments))


def test_words_are_flags_and_a_graph_sets_the_workers():
    strategy = dopt.DecentralizedSGD([[0.5, 0.5], [0.5, 0.5]], vectorize="true", overlap="False", group_size=2)
    assert (strategy.vectorize, strategy.overlap, strategy.workers) == (True, False, 4)
    assert dopt.ChocoSGD(dopt.topologies.Graph([(0, 1), (1, 2), (2, 3)])).workers == 4
