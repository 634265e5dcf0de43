"""DiLoCo with codecs and fragments, against a plain loop."""

import pytest
import torch

import lightning_dopt as dopt
from tests.strategies.compressed import NAMES, NESTEROV_DILOCO, layouts, ours, plain_streaming
from tests.strategies.plain import replicas_of
from tests.strategies.problem import assert_same
from tests.support import toys

pytestmark = [pytest.mark.shares_processes, pytest.mark.filterwarnings("ignore:DiLoCo trains badly")]


@layouts
@pytest.mark.parametrize("delay", [0, 2])
def test_diloco_with_error_feedback(codec, processes, delay):
    expected = plain_streaming(replicas_of(4), 4, [NAMES], delay, codec)
    assert_same(ours(NESTEROV_DILOCO, codec, processes, period=4, delay=delay), expected)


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


def test_under_top_k_the_default_diloco_has_no_outer_momentum():
    assert_same(ours(dopt.DiLoCo, "top", 1, period=4), ours(dopt.LocalSGD, "top", 1, period=4))
