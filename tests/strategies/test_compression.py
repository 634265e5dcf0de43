"""The rules under codecs, against plain loops."""

import logging
from functools import partial

import lightning.pytorch as pl
import pytest
import torch

import lightning_dopt as dopt
from tests.strategies.compressed import (
    CODECS,
    NAMES,
    NESTEROV_DILOCO,
    RING,
    SHARDS,
    layouts,
    ours,
    plain_streaming,
)
from tests.strategies.plain import START, mix_statistics, named, outcome_of, replicas_of, sent_statistics
from tests.strategies.plain_codecs import Feedback, q
from tests.strategies.problem import PLAIN_SGD, STEPS, Regression, assert_same, train
from tests.support import toys

pytestmark = [pytest.mark.shares_processes, pytest.mark.filterwarnings("ignore:DiLoCo trains badly")]


def flat_of(state):
    return torch.cat([state[name].reshape(-1) for name in named(START)])


@layouts
def test_gradients_with_error_feedback(codec, processes):
    [replica], feedback = replicas_of(4, group_size=4), Feedback(codec)
    for _ in range(STEPS):
        replica.step(feedback.mean(replica.gradients()))
    assert_same(ours(dopt.AllReduceSGD, codec, processes), outcome_of([replica]))


@pytest.mark.parametrize(("codec", "processes"), [("int8", 1), ("int4", 3), ("signs", 2)])
@pytest.mark.parametrize(("topology", "matrix"), [("ring", RING), ("complete", [[0.25] * 4] * 4)])
def test_gossip(codec, processes, topology, matrix):
    replicas = replicas_of(4)
    for _ in range(STEPS):
        sent, statistics = [q(replica.x, codec) for replica in replicas], sent_statistics(replicas)
        for k, replica in enumerate(replicas):
            replica.step()
            replica.x = replica.x + sum(matrix[k][j] * (sent[j] - sent[k]) for j in range(4))
        mix_statistics(replicas, statistics, matrix)
    assert_same(ours(dopt.DecentralizedSGD, codec, processes, topology=topology), outcome_of(replicas))


@pytest.mark.parametrize("codec", ["int8", "top"])
def test_the_warm_up_and_gradients_inside_a_group_are_never_compressed(codec):
    expected = plain_streaming(replicas_of(4, group_size=2), 3, [NAMES], 1, codec, warmup_steps=2)
    assert_same(ours(NESTEROV_DILOCO, codec, 3, period=3, delay=1, warmup_steps=2, group_size=2), expected)


@layouts
def test_elastic_workers_subtract_their_exact_pull(codec, processes):
    replicas, centre, feedback = replicas_of(4), START, Feedback(codec)
    for step in range(1, STEPS + 1):
        for replica in replicas:
            replica.step()
        if step % 2 == 0:
            gaps = [replica.x - centre for replica in replicas]
            for replica, gap in zip(replicas, gaps, strict=True):
                replica.x = replica.x - 0.9 / 4 * gap
            centre = centre + 0.9 * feedback.mean(gaps)
            mix_statistics(replicas)
    assert_same(ours(dopt.ElasticAveraging, codec, processes, period=2), outcome_of(replicas, centre))


@layouts
def test_parle_sends_the_change_in_its_running_mean(codec, processes):
    replicas, shared, feedback = replicas_of(4), START, Feedback(codec)
    anchors, running, momenta = [START] * 4, [START] * 4, [0] * 4
    for step in range(1, STEPS + 1):
        for k, replica in enumerate(replicas):
            replica.step(replica.gradient() + 0.01 * (replica.x - anchors[k]))
            running[k] = 0.75 * running[k] + 0.25 * replica.x
        if step % 3 == 0:
            shared = shared + feedback.mean([z - shared for z in running])
            for k, replica in enumerate(replicas):
                d = anchors[k] - running[k] + anchors[k] - shared
                momenta[k] = 0.9 * momenta[k] + d
                replica.x = running[k] = anchors[k] = anchors[k] - 0.1 * (d + 0.9 * momenta[k])
            mix_statistics(replicas)
    assert_same(ours(dopt.Parle, codec, processes, period=3, scoping=0), outcome_of(replicas))


@layouts
def test_clients_keep_no_error(codec, processes):
    replicas, centre = replicas_of(4, optimizer=PLAIN_SGD), START
    for _ in range(3):
        for replica in replicas:
            replica.x = centre
            replica.descend(replica.gradient())
            replica.step()
        centre = centre + Feedback(codec, keeps=False).mean([replica.x - centre for replica in replicas])
    strategy = partial(dopt.FedAvg, local_steps=2, compression=CODECS[codec])
    actual = train(strategy, SHARDS, processes, max_steps=3, module=partial(Regression, PLAIN_SGD))
    assert_same(flat_of(actual.consensus), centre)


@pytest.mark.parametrize("codec", ["top", "int4"])
def test_an_overflowed_step_leaves_the_errors_as_they_were_and_they_are_free_of_the_loss_scale(codec):
    class Overflowing(Regression):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (
                torch.inf if (self.global_step, self.trainer.strategy.current_worker) == (3, 2) else 1
            )

        def configure_optimizers(self):
            return self.make_optimizer(self.parameters())

    [replica], feedback = replicas_of(4, group_size=4), Feedback(codec)
    for step in range(STEPS):
        gradients = replica.gradients()
        if step != 3:
            replica.descend(feedback.mean(gradients))
    options = {"module": Overflowing, "precision": None, "plugins": [toys.float16_with_scaler()]}
    actual = train(partial(dopt.AllReduceSGD, compression=CODECS[codec]), SHARDS, 2, **options)
    assert_same(flat_of(actual.consensus), replica.x)


def test_the_error_of_a_weight_that_nobody_used_is_still_owed():
    class Alternating(pl.LightningModule):
        """The gradient of `a` is (4, 3) at the first step, missing at the second and zero at the third."""

        def __init__(self):
            super().__init__()
            self.a, self.b = torch.nn.Parameter(torch.zeros(2)), torch.nn.Parameter(torch.zeros(2))

        def training_step(self, batch, batch_idx):
            return self.b.sum() if batch_idx == 1 else self.a @ torch.tensor([4.0, 3.0]) * (batch_idx == 0)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    state = toys.trained(Alternating(), dopt.AllReduceSGD(workers=2, compression=dopt.TopK(0.5)), max_steps=3)
    assert state["a"].tolist() == [-4, -3]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: dopt.DecentralizedSGD(compression=dopt.TopK(0.1)), "ChocoSGD"),
        (lambda: dopt.ChocoSGD("one_peer", workers=4), "fixed graph"),
        (lambda: dopt.ChocoSGD([[[1, 0], [0, 1]], [[0.5, 0.5], [0.5, 0.5]]], workers=2), "fixed graph"),
        (lambda: dopt.RandomSearch(compression="int8"), "no `compression`"),
        (lambda: dopt.LocalSGD(period=8, fragments=3), "divide"),
        (lambda: dopt.LocalSGD(period=8, fragments=2, delay=4), "`delay=4` must be below"),
        (lambda: dopt.LocalSGD(workers=2, period=8, fragments=4), "3 trainable tensors"),
        (lambda: dopt.LocalSGD(workers=2, fragments=[["body.*"], ["head.weight"]]), "head.bias is in no fragment"),
        (lambda: dopt.LocalSGD(workers=2, fragments=[["*"], ["head.*"]]), "fragments 1 and 2"),
        (lambda: dopt.LocalSGD(workers=2, fragments=[["*"], ["haed.bias"]]), "Did you mean 'head.bias'"),
        (lambda: dopt.LocalSGD(fragments=[["*"], []]), "fragments"),
    ],
)
def test_what_cannot_work_is_refused(make, words):
    with pytest.raises((ValueError, TypeError), match=words):
        toys.fit(toys.Net(), make())


@pytest.mark.parametrize(
    ("strategy", "warns"),
    [
        (partial(NESTEROV_DILOCO, period=2, compression=dopt.TopK(1 / 32)), True),
        (partial(dopt.DiLoCo, period=2, compression=dopt.TopK(1 / 32)), False),
        (partial(dopt.DiLoCo, period=2, compression=dopt.TopK(1 / 32), outer_optimizer=PLAIN_SGD), False),
        (partial(dopt.ChocoSGD, gamma=0.5), True),
        (dopt.ChocoSGD, False),
    ],
)
def test_the_two_pairs_that_train_badly_are_warned_of(strategy, warns):
    with toys.warnings_about("TopK") as found:
        toys.fit(toys.Net(), strategy(workers=2), max_steps=2)
    assert len(found) == warns


@pytest.mark.parametrize(("fraction", "says"), [(0.9, True), (0.01, False)])
def test_the_summary_says_when_a_gather_passes_a_plain_all_reduce(fraction, says, caplog):
    def run():
        module = toys.Net()
        module.body = torch.nn.Sequential(torch.nn.Linear(4, 999), torch.nn.Linear(999, 6)).double()
        with caplog.at_level(logging.INFO):
            toys.fit(
                module, dopt.LocalSGD(workers=8, period=1, compression=dopt.TopK(fraction)), devices=2, max_steps=1
            )
        return "more than" in caplog.text

    assert toys.first_of(2, run) == says
