"""Graphs as researchers have them."""

import networkx
import numpy as np
import pytest
import torch
from scipy import sparse
from torch.utils.data import DataLoader, Subset, random_split

import lightning_dopt as dopt
from lightning_dopt.topologies import Graph
from tests.support.toys import Net, assert_same, fit, loader, samples, shards, trained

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
