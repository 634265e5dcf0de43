"""Every rule under codecs, ChocoSGD and fragments, against plain loops."""

import logging
from functools import partial

import lightning.pytorch as pl
import pytest
import torch

import lightning_dopt as dopt
from tests.algorithms.own_rules import Signs
from tests.algorithms.plain import START, Stepper, mean, mix_statistics, named, outcome_of, replicas_of, sent_statistics
from tests.algorithms.plain_codecs import Feedback, q
from tests.algorithms.problem import PLAIN_SGD, SHARD, STEPS, Regression, assert_same, distance, flat, train
from tests.engine import toys

CODECS = {"int8": "int8", "int4": "int4", "top": dopt.TopK(0.3), "signs": Signs()}
NESTEROV = partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True)
RING = [[1 / 3 * ((j - k) % 4 != 2) for j in range(4)] for k in range(4)]
SHARDS = [SHARD] * 4
layouts = pytest.mark.parametrize(("codec", "processes"), [("int8", 1), ("int4", 3), ("top", 2), ("signs", 3)])
pytestmark = pytest.mark.filterwarnings("ignore:DiLoCo trains badly")
NESTEROV_DILOCO = partial(dopt.DiLoCo, outer_optimizer=partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True))


def ours(kind, codec, processes, **arguments):
    return train(partial(kind, compression=CODECS.get(codec), **arguments), SHARDS, processes)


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


@layouts
def test_choco(codec, processes):
    replicas, public = replicas_of(4), [START] * 4
    for _ in range(STEPS):
        public = [known + q(replica.x - known, codec) for replica, known in zip(replicas, public, strict=True)]
        statistics = sent_statistics(replicas)
        for k, replica in enumerate(replicas):
            replica.step()
            replica.x = replica.x + 0.3 * sum(RING[k][j] * (public[j] - public[k]) for j in range(4))
        mix_statistics(replicas, statistics, RING)
    assert_same(ours(dopt.ChocoSGD, codec, processes, gamma=0.3), outcome_of(replicas))


def mask_of(names):
    return torch.cat([torch.full([t.numel()], float(name in names)).double() for name, t in named(START).items()])


def plain_streaming(replicas, period, fragments, delay, codec=None, warmup_steps=0):
    """Each fragment has an outer optimizer of its own, and the last takes the buffers."""
    for _ in range(warmup_steps):
        gradient = mean(replica.gradient() for replica in replicas)
        for replica in replicas:
            replica.step(gradient)
    masks, feedback, centre, due = [mask_of(names) for names in fragments], Feedback(codec), replicas[0].x, None
    outers = [Stepper(NESTEROV) for _ in masks]
    for step in range(1, STEPS - warmup_steps + 1):
        for replica in replicas:
            replica.step()
        for f, (mask, outer) in enumerate(zip(masks, outers, strict=True), 1):
            if step % period == f * period // len(masks) % period:
                sent, statistics, due = [r.x for r in replicas], sent_statistics(replicas), (step + delay, mask)
                changes, outer.x = [x - centre for x in sent], centre
                outer.descend(-(feedback.mean(changes, mask) if codec else mean(changes) * mask))
                centre = outer.x
        if due and step == due[0]:
            for replica, x in zip(replicas, sent, strict=True):
                replica.x = replica.x + (centre - x) * due[1]
            if due[1] is masks[-1]:
                mix_statistics(replicas, statistics)
            due = None
    return outcome_of(replicas, mean(r.x for r in replicas) + (0 if due is None else (centre - mean(sent)) * due[1]))


NAMES = list(named(START))


@layouts
@pytest.mark.parametrize("delay", [0, 2])
def test_diloco_with_error_feedback(codec, processes, delay):
    expected = plain_streaming(replicas_of(4), 4, [NAMES], delay, codec)
    assert_same(ours(NESTEROV_DILOCO, codec, processes, period=4, delay=delay), expected)


@pytest.mark.parametrize("codec", ["int8", "top"])
def test_the_warm_up_and_gradients_inside_a_group_are_never_compressed(codec):
    expected = plain_streaming(replicas_of(4, group_size=2), 3, [NAMES], 1, codec, warmup_steps=2)
    assert_same(ours(NESTEROV_DILOCO, codec, 3, period=3, delay=1, warmup_steps=2, group_size=2), expected)


# The tensors have 12, 4, 4, 4, 4 and 1 numbers.
@pytest.mark.parametrize(
    ("fragments", "names", "period", "delay", "codec", "processes"),
    [
        (2, [NAMES[:2], NAMES[2:]], 4, 0, None, 1),
        (2, [NAMES[:2], NAMES[2:]], 4, 1, "int4", 2),
        (3, [NAMES[:1], NAMES[1:3], NAMES[3:]], 9, 2, "signs", 3),
        ([["*.bias"], "*.weight"], [NAMES[1::2], NAMES[::2]], 6, 2, None, 2),
    ],
)
@pytest.mark.parametrize("offload", [False, True])
def test_fragments(fragments, names, period, delay, codec, processes, offload):
    actual = ours(dopt.DiLoCo, codec, processes, period=period, delay=delay, fragments=fragments, offload=offload)
    assert_same(actual, plain_streaming(replicas_of(4), period, names, delay, codec))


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


@pytest.mark.parametrize("fragments", [2, [["body.*", "head.bias"], ["head.weight"]], ["head.weight", "head.bias"]])
def test_a_weight_that_is_unfrozen_joins_a_fragment_and_stays_in_it_through_a_resume(fragments):
    def run(**options):
        strategy = dopt.DiLoCo(workers=2, period=4, delay=1, fragments=fragments, compression="int8")
        callbacks = [toys.UnfreezeBody(), toys.SaveAfterBatches(10)]
        return toys.trained(toys.Net(), strategy, toys.loader(48), max_epochs=3, callbacks=callbacks, **options)

    unbroken = run(save="end.ckpt")
    assert_same(run(resume="10.ckpt", devices=2), unbroken)
    saved = torch.load("end.ckpt")["lightning_dopt"]["state"]["global"]
    assert (saved["body.0.weight"] - toys.Net().body[0].weight).abs().max() > 0.01


def test_callbacks_see_only_the_fragment_that_travels():
    seen = []

    class Noting(dopt.ExchangeCallback):
        def on_before_exchange(self, trainer, pl_module, exchange):
            seen.append((exchange.step, list(exchange[0])))

    strategy = dopt.LocalSGD(workers=2, period=4, fragments=["body.*", "head.*"])
    toys.fit(toys.Net(), strategy, max_steps=4, callbacks=[Noting()])
    assert seen == [(2, ["body.0.weight"]), (4, ["head.weight", "head.bias"])]


def test_choco_on_another_graph_starts_its_copies_again():
    def run(topology, **options):
        module = toys.Net(partial(torch.optim.SGD, lr=0.05 if topology == "ring" else 0))
        strategy = dopt.ChocoSGD(topology, workers=4, compression=None, gamma=0.9)
        halt = pl.callbacks.LambdaCallback(on_train_start=lambda t, _: t.optimizers[0].param_groups[0].update(lr=0))
        toys.fit(module, strategy, callbacks=[halt] * (topology != "ring"), save=f"{topology}.ckpt", **options)
        return flat(module)

    before = run("ring", max_steps=6)
    with pytest.warns(UserWarning, match="topology"):
        after = run("star", max_steps=100, resume="ring.ckpt")
    first, *_, last = dopt.load_workers("star.ckpt")
    assert distance(first, last) < 1e-9
    assert_same(after, before)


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


def test_under_top_k_the_default_diloco_has_no_outer_momentum():
    assert_same(ours(dopt.DiLoCo, "top", 1, period=4), ours(dopt.LocalSGD, "top", 1, period=4))
