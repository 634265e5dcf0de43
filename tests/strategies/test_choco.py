"""ChocoSGD against a plain loop."""

from functools import partial

import lightning.pytorch as pl
import pytest
import torch

import lightning_dopt as dopt
from tests.strategies.compressed import RING, layouts, ours
from tests.strategies.plain import START, mix_statistics, outcome_of, replicas_of, sent_statistics
from tests.strategies.plain_codecs import q
from tests.strategies.problem import STEPS, assert_same, distance, flat
from tests.support import toys

pytestmark = [pytest.mark.shares_processes, pytest.mark.filterwarnings("ignore:DiLoCo trains badly")]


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
