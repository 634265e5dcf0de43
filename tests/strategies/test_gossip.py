"""DecentralizedSGD against a plain loop."""

import itertools
from functools import partial

import pytest
import torch

from lightning_dopt import DecentralizedSGD, ExchangeCallback
from lightning_dopt.topologies import Ring, Topology
from tests.strategies import graphs
from tests.strategies.plain import mix_statistics, outcome_of, quantised, replicas_of, sent_statistics
from tests.strategies.problem import ADAM, MOMENTUM, SHARD, STEPS, Regression, assert_same, distance, train

pytestmark = pytest.mark.shares_processes

both_orders = pytest.mark.parametrize("overlap", [True, False], ids=["overlap", "step first"])
both_layouts = pytest.mark.parametrize("processes", [1, 2])


def plain_gossip(matrices, overlap=True, period=1, compression=None, group_size=1, optimizer=MOMENTUM, accumulate=1):
    replicas, turns = replicas_of(len(matrices[0]) * group_size, group_size, optimizer), itertools.cycle(matrices)
    for step in range(1, STEPS + 1):
        sent, statistics = [r.x for r in replicas], sent_statistics(replicas)
        for replica in replicas:
            replica.step(replica.gradient(accumulate))
        if not overlap:
            sent, statistics = [r.x for r in replicas], sent_statistics(replicas)
        if step % period == 0:
            matrix, wire = next(turns), [quantised(x, compression) for x in sent]
            for k, replica in enumerate(replicas):
                replica.x = replica.x + sum(weight * (x - wire[k]) for weight, x in zip(matrix[k], wire, strict=True))
            mix_statistics(replicas, statistics, matrix)
    return outcome_of(replicas)


def check(topology, matrices, processes, **options):
    workers = len(matrices[0]) * options.get("group_size", 1)
    actual = train(partial(DecentralizedSGD, topology, **options), [SHARD] * workers, processes)
    assert_same(actual, plain_gossip(matrices, **options))


@both_layouts
@both_orders
@pytest.mark.parametrize("name", graphs.NAMES)
def test_each_named_graph_follows_the_equations(name, overlap, processes):
    workers = 9 if name in ("meshgrid", "torus") else 5
    matrices = graphs.base2_of_five() if name == "base2" else graphs.WRITTEN_OUT[name](workers)
    check(name, matrices, processes, overlap=overlap)


@both_orders
@pytest.mark.parametrize(("name", "workers"), [("ring", 2), ("torus", 4)])
def test_weights_add_up_where_neighbours_coincide(name, workers, overlap):
    check(name, graphs.WRITTEN_OUT[name](workers), 2, overlap=overlap)


@pytest.mark.parametrize("processes", [1, 3])
@both_orders
def test_a_period_runs_on_across_epochs_and_advances_the_graph_once_per_exchange(overlap, processes):
    check("one_peer", graphs.one_peer(5), processes, overlap=overlap, period=3)


@both_layouts
@pytest.mark.parametrize(("compression", "overlap"), [("bf16", True), ("fp16", False)])
def test_compression_rounds_both_ends_of_a_difference_and_spares_buffers(compression, overlap, processes):
    check("exponential", graphs.exponential(5), processes, overlap=overlap, compression=compression)


@both_layouts
def test_the_compressed_complete_graph_is_right_to_the_rounding_of_the_wire(processes):
    actual = train(partial(DecentralizedSGD, "complete", compression="fp16"), [SHARD] * 5, processes)
    assert_same(actual, plain_gossip(graphs.complete(5), compression="fp16"), 1e-9 if processes == 1 else 1e-2)


LOPSIDED = [[0.5, 0.4, 0.1], [0.2, 0.3, 0.5], [0.3, 0.3, 0.4]]
SWAP_FIRST, MEET_LAST = [[0, 1, 0], [1, 0, 0], [0, 0, 1]], [[1, 0, 0], [0, 0.75, 0.25], [0, 0.25, 0.75]]


@both_layouts
def test_row_k_of_a_matrix_is_what_worker_k_takes(processes):
    check(LOPSIDED, [LOPSIDED], processes)


@both_layouts
@both_orders
def test_a_list_of_matrices_is_used_in_turn(overlap, processes):
    check([SWAP_FIRST, MEET_LAST], [SWAP_FIRST, MEET_LAST], processes, overlap=overlap, period=2)


class Fading(Topology):
    """A directed ring that never repeats."""

    def matrix(self, workers, exchange=0):
        stay = torch.eye(workers, dtype=torch.float64)
        return stay + (stay.roll(1, dims=1) - stay) / (exchange + 2)


class LazyRing(Ring):
    def matrix(self, workers, exchange=0):
        return (super().matrix(workers, exchange) + torch.eye(workers)) / 2


@both_layouts
def test_a_topology_subclass_is_asked_at_every_exchange(processes):
    check(Fading(), [Fading().matrix(3, t) for t in range(STEPS)], processes)


def test_a_subclass_of_a_named_graph_overrides_it():
    check(LazyRing(), [(graphs.ring(5)[0] + torch.eye(5)) / 2], 1)


@both_layouts
def test_periods_count_accumulation_boundaries_and_each_worker_has_its_own_adam(processes):
    strategy = partial(DecentralizedSGD, "ring", period=2)
    actual = train(strategy, [SHARD] * 5, processes, module=partial(Regression, ADAM), accumulate_grad_batches=2)
    assert_same(actual, plain_gossip(graphs.ring(5), period=2, optimizer=ADAM, accumulate=2))


class MatrixReader(ExchangeCallback):
    """Solves X' = W X for each exchange's W."""

    def __init__(self):
        self.matrices = []

    @staticmethod
    def stacked(exchange):
        return torch.stack([exchange[worker]["net.0.weight"].flatten() for worker in sorted(exchange)])

    def on_before_exchange(self, trainer, pl_module, exchange):
        self.before = self.stacked(exchange)

    def on_after_exchange(self, trainer, pl_module, exchange):
        self.matrices.append(self.stacked(exchange) @ torch.linalg.pinv(self.before))


def relabellings(name, seed):
    """For each exchange of a permuted run, the PᵀWP that it used. It fails if there is no such P."""
    reader = MatrixReader()
    train(partial(DecentralizedSGD, name, permute=True, overlap=False, seed=seed), [SHARD] * 5, callbacks=[reader])
    found = []
    for seen, matrix in zip(reader.matrices, itertools.cycle(graphs.WRITTEN_OUT[name](5))):
        candidates = torch.stack([matrix[list(p)][:, list(p)] for p in itertools.permutations(range(5))])
        errors = (candidates - seen).abs().amax((1, 2))
        assert errors.min() < 1e-6
        found.append(candidates[errors.argmin()])
    return found


@pytest.mark.parametrize(("name", "overlap", "processes"), [("ring", True, 1), ("ring", False, 3), ("star", True, 2)])
def test_permute_relabels_the_workers_afresh_at_each_exchange(name, overlap, processes):
    matrices = relabellings(name, seed=3)
    assert len(matrices) == STEPS
    assert len({str(matrix) for matrix in matrices}) >= 3
    actual = train(partial(DecentralizedSGD, name, permute=True, overlap=overlap, seed=3), [SHARD] * 5, processes)
    assert_same(actual, plain_gossip(matrices, overlap))


def test_the_seed_picks_the_permutations():
    assert not torch.equal(torch.stack(relabellings("one_peer", 1)), torch.stack(relabellings("one_peer", 2)))


@pytest.mark.parametrize(("group_size", "processes"), [(2, 1), (2, 2), (3, 2), (3, 4)])
@both_orders
def test_groups_average_gradients_and_gossip_between_themselves(overlap, group_size, processes):
    check("one_peer", graphs.one_peer(3), processes, overlap=overlap, period=2, group_size=group_size)


def test_groups_compress_their_gossip_but_not_their_gradients():
    check(LOPSIDED, [LOPSIDED], 2, group_size=3, compression="bf16")


def test_on_one_machine_a_node_is_all_the_workers():
    actual = train(partial(DecentralizedSGD, group_size="node", period=100), [SHARD] * 3, 2)
    assert_same(actual, plain_gossip(graphs.ring(1), period=100, group_size=3))


def test_the_plain_loop_tells_the_options_apart():
    """Otherwise the comparisons above would prove little."""
    variants = [{}, {"overlap": False}, {"period": 2}, {"compression": "fp16"}]
    for one, other in itertools.combinations([plain_gossip(graphs.ring(5), **o) for o in variants], 2):
        assert distance(one.workers[0], other.workers[0]) > 1e-5


DECAYING = partial(MOMENTUM, weight_decay=0.5)


def plain_mixing_first(matrix, group_size, accumulate, mix_buffers):
    replicas = replicas_of(len(matrix) * group_size, group_size, DECAYING)
    for _ in range(STEPS):
        sent, statistics = [r.x for r in replicas], sent_statistics(replicas)
        for k, replica in enumerate(replicas):
            gradient = replica.gradient(accumulate)
            replica.x = sum(weight * x for weight, x in zip(matrix[k], sent, strict=True))
            replica.step(gradient)
        if mix_buffers:
            mix_statistics(replicas, statistics, matrix)
    return outcome_of(replicas)


@pytest.mark.parametrize(
    ("name", "processes", "options"),
    [
        ("ring", 1, {}),
        ("ring", 1, {"vectorize": True}),
        ("star", 3, {"mix_buffers": False}),
        ("complete", 2, {}),
        ("complete", 2, {"mix_buffers": False, "accumulate": 2}),
        ("ring", 3, {"group_size": 2, "accumulate": 2}),
    ],
)
def test_mixing_before_the_update_and_keeping_buffers_follow_the_equations(name, processes, options):
    options = {"group_size": 1, "accumulate": 1, "mix_buffers": True} | options
    accumulate, [matrix] = options.pop("accumulate"), graphs.WRITTEN_OUT[name](4)
    strategy, module = partial(DecentralizedSGD, name, mix_before_update=True, **options), partial(Regression, DECAYING)
    actual = train(
        strategy, [SHARD] * 4 * options["group_size"], processes, module=module, accumulate_grad_batches=accumulate
    )
    assert_same(actual, plain_mixing_first(matrix, options["group_size"], accumulate, options["mix_buffers"]))
