"""Mixing graphs: their matrices, their spectral gaps, and the matrices that users type."""

import math
from functools import reduce

import numpy as np
import pytest
import torch

from lightning_dopt import DecentralizedSGD
from lightning_dopt.topologies import Base2, Matrices, OnePeer, Ring, Topology
from tests.strategies import graphs
from tests.strategies.problem import assert_same, fit, samples

SIZES = range(1, 18)
HALVES = [[0.5, 0.5], [0.5, 0.5]]
LEFT_PAIR, RIGHT_PAIR = [[0.5, 0.5, 0], [0.5, 0.5, 0], [0, 0, 1]], [[1, 0, 0], [0, 0.5, 0.5], [0, 0.5, 0.5]]


def resolved(topology):
    return DecentralizedSGD(topology).topology


def one_cycle(topology, n):
    return [topology.matrix(n, exchange) for exchange in range(topology.cycle(n))]


def assert_doubly_stochastic(matrix):
    assert matrix.min() >= 0
    for axis in (0, 1):
        assert_same(matrix.sum(axis), torch.ones(len(matrix), dtype=torch.float64), 1e-12)


def assert_exact_mean(matrices):
    product = reduce(lambda so_far, matrix: matrix @ so_far, matrices)
    assert_same(product, torch.full_like(product, 1 / len(product)), 1e-12)


@pytest.mark.parametrize("name", graphs.NAMES)
def test_rows_and_columns_sum_to_one_and_the_graph_mixes(name):
    topology = resolved(name)
    for n in SIZES:
        for matrix in one_cycle(topology, n):
            assert_doubly_stochastic(matrix)
        assert 0 < topology.spectral_gap(n) <= 1


@pytest.mark.parametrize("name", graphs.WRITTEN_OUT)
def test_a_named_graph_is_its_definition(name):
    for n in SIZES:
        expected = graphs.WRITTEN_OUT[name](n)
        assert resolved(name).cycle(n) == len(expected)
        assert_same([resolved(name).matrix(n, t) for t in range(2 * len(expected))], expected * 2, 1e-12)


@pytest.mark.parametrize(
    ("name", "gap"),
    [("ring", 0.0507), ("meshgrid", 0.1314), ("torus", 0.4), ("exponential", 0.4), ("star", 0.0625), ("complete", 1)],
)
def test_spectral_gaps_of_sixteen_workers(name, gap):
    assert resolved(name).spectral_gap(16) == pytest.approx(gap, abs=5e-5)


def test_the_gap_of_a_cycle_is_per_exchange():
    """The product of the two pairings has singular values 1, ½ and 0."""
    assert resolved([LEFT_PAIR, RIGHT_PAIR]).spectral_gap(3) == pytest.approx(1 - math.sqrt(0.5))


@pytest.mark.parametrize("n", [2, 4, 8, 16, 32])
def test_one_peer_reaches_the_exact_mean_for_powers_of_two(n):
    assert_exact_mean([OnePeer().matrix(n, t) for t in range(int(math.log2(n)))])
    assert OnePeer().spectral_gap(n) == 1


def test_base2_reaches_the_exact_mean_for_any_number_with_one_partner_at_a_time():
    for n in [*range(1, 34), 63, 100]:
        matrices = one_cycle(Base2(), n)
        assert len(matrices) <= 2 * math.floor(math.log2(n)) + 1
        assert_exact_mean(matrices)
        for matrix in matrices:
            assert torch.equal(matrix, matrix.T)
            assert (matrix.fill_diagonal_(0) > 0).sum(1).max() <= 1


def test_base2_of_five_is_its_definition():
    assert_same(one_cycle(Base2(), 5), graphs.base2_of_five(), 1e-12)


@pytest.mark.parametrize(
    "form", [list, tuple, np.array, torch.tensor, lambda rows: [torch.tensor(row) for row in rows]]
)
def test_matrices_and_lists_of_them_come_in_any_form(form):
    assert resolved(form(HALVES)).matrix(2).tolist() == HALVES
    assert [m.tolist() for m in one_cycle(resolved(form([LEFT_PAIR, RIGHT_PAIR])), 3)] == [LEFT_PAIR, RIGHT_PAIR]


@pytest.mark.parametrize("third", [0.333, 0.33, 0.336])
def test_a_matrix_typed_with_rounded_thirds_is_rebalanced(third):
    (ring,) = graphs.ring(5)
    assert_same(resolved(((ring > 0).double() * third).tolist()).matrix(5), ring, 1e-12)


def test_rebalancing_keeps_the_edges_and_stays_near_what_was_typed():
    typed = torch.tensor([[0.67, 0.333, 0], [0.33, 0.33, 0.334], [0, 0.333, 0.667]], dtype=torch.float64)
    matrix = resolved(typed).matrix(3)
    assert_doubly_stochastic(matrix)
    assert torch.equal(matrix > 0, typed > 0)
    assert_same(matrix, typed, 0.01)


def test_the_users_array_is_neither_changed_nor_kept():
    typed = np.full((3, 3), 0.333)
    topology = resolved(typed)
    assert (typed == 0.333).all()
    typed[:] = 0
    topology.matrix(3).zero_()
    assert_same(topology.matrix(3), graphs.complete(3)[0], 1e-12)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ([[0.5, 0.5], [0.5, 0.4]], "row 1 sums to 0.9"),
        ([[0.6, 0.4], [0.6, 0.4]], "column 0 sums to 1.2"),
        ([[0.5, 0.5, 0], [0.6, 0.5, -0.1], [-0.1, 0, 1.1]], "-0.1 in row 1"),
        ([[0.5, 0.5], [math.nan, 0.5]], "nan in row 1"),
        ([[0.5, 0.5], [1.0]], "row 1 has 1"),
        ([[0.5, 0.5, 0], [0.5, 0.5, 0]], "not square"),
        ([["a", "b"], ["c", "d"]], "numbers"),
        ([0.5, 0.5], "numbers"),
        ([], "empty"),
        (LEFT_PAIR, r"parts \[0, 1\], \[2\]"),
        ([LEFT_PAIR, LEFT_PAIR], r"parts \[0, 1\], \[2\]"),
        ([HALVES, LEFT_PAIR], "matrix 1 is 3 x 3"),
        ([HALVES, [[0.5, 0.5], [0.5, 0.4]]], "matrix 1 .* row 1"),
    ],
)
def test_a_bad_matrix_is_refused_naming_the_place(matrix, message):
    with pytest.raises(ValueError, match=message):
        DecentralizedSGD(matrix)


class Fixed(Topology):
    def __init__(self, *matrices):
        self.matrices = matrices

    def matrix(self, workers, exchange=0):
        return torch.tensor(self.matrices[exchange % len(self.matrices)])


@pytest.mark.parametrize(
    ("topology", "message"),
    [
        (HALVES, "2 x 2.*3 x 3"),
        (Matrices([HALVES]), "2 x 2.*3 x 3"),
        (Fixed(HALVES), "2 x 2.*3 x 3"),
        (Fixed(LEFT_PAIR), "disconnected"),
        (Fixed(LEFT_PAIR, [[1, 0, 0], [0, 0.5, 0.4], [0, 0.5, 0.5]]), "exchange 1 .* row 1"),
    ],
)
def test_a_graph_that_does_not_suit_the_workers_is_refused_before_the_first_step(topology, message):
    with pytest.raises(ValueError, match=message):
        fit(DecentralizedSGD(topology, workers=3, period=100), samples(9), max_steps=1)


def test_a_subclass_needs_only_matrix_to_have_a_cycle_and_a_gap():
    topology = Fixed(LEFT_PAIR, RIGHT_PAIR)
    assert topology.cycle(3) == 2
    assert topology.spectral_gap(3) == pytest.approx(1 - math.sqrt(0.5))


@pytest.mark.parametrize(("workers", "exchange"), [(0, 0), (2.5, 0), (3, -1)])
def test_a_matrix_for_an_impossible_count_is_refused(workers, exchange):
    with pytest.raises(ValueError, match="whole number"):
        Ring().matrix(workers, exchange)
