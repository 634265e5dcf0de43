"""AllReduceSGD against stock DDP and a plain loop."""

from functools import partial

import pytest

from lightning_dopt import AllReduceSGD, LocalSGD
from tests.strategies.plain import mean, outcome_of, quantised, replicas_of
from tests.strategies.problem import (
    ADAM,
    PLAIN_SGD,
    SHARD,
    STEPS,
    Regression,
    assert_same,
    distance,
    fit,
    samples,
    train,
    weights_of,
)
from tests.support.processes import first_of

pytestmark = pytest.mark.shares_processes


def plain_allreduce(compression=None, clip=None):
    (shared,) = replicas_of(5, group_size=5)
    for _ in range(STEPS):
        shared.step(mean(quantised(gradient, compression) for gradient in shared.gradients()), clip)
    return outcome_of([shared])


def epochs_of(strategy, processes, **options):
    """The weights and step count after two epochs of 41 samples, which DDP pads to 14 for each of 3 devices."""

    def run():
        model, trainer = fit(strategy(), samples(41), processes, max_epochs=2, **options)
        return weights_of(model), trainer.global_step

    return first_of(processes, run)


@pytest.mark.parametrize(
    "options",
    [{}, {"module": partial(Regression, ADAM), "accumulate_grad_batches": 2, "gradient_clip_val": 0.3}],
    ids=["momentum", "adam, accumulation and clipping"],
)
def test_three_workers_equal_stock_ddp_on_three_processes(options):
    expected = epochs_of(lambda: "ddp", 3, **options)
    for processes in (1, 2, 3):
        assert_same(epochs_of(partial(AllReduceSGD, workers=3), processes, **options), expected)


def test_local_sgd_at_period_one_equals_stock_ddp():
    module = partial(Regression, PLAIN_SGD, batch_norm=False)
    expected = epochs_of(lambda: "ddp", 3, module=module)
    for processes in (1, 2):
        assert_same(epochs_of(partial(LocalSGD, period=1, workers=3), processes, module=module), expected)


@pytest.mark.parametrize("processes", [1, 2])
def test_gradients_are_averaged_before_clipping_and_each_worker_keeps_its_buffers(processes):
    assert_same(train(AllReduceSGD, [SHARD] * 5, processes, gradient_clip_val=0.3), plain_allreduce(clip=0.3))


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize(("compression", "tolerance"), [("bf16", 1e-2), ("fp16", 1e-3)])
def test_compression_rounds_the_gradients(compression, tolerance, processes):
    actual = train(partial(AllReduceSGD, compression=compression), [SHARD] * 5, processes)
    assert_same(actual, plain_allreduce(compression), 1e-9 if processes == 1 else tolerance)
    assert distance(actual.consensus, plain_allreduce().consensus) > 1e-6
