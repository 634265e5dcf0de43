"""What a checkpoint holds, and what resuming it in another setting does."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_dopt import AllReduceSGD, DecentralizedSGD, ExchangeCallback, LocalSGD, load_workers
from tests._engine.plain import mean_of, plain_local_sgd
from tests.support.toys import (
    ADAM,
    Net,
    SaveAfterBatches,
    Scored,
    assert_same,
    distance,
    fit,
    loader,
    samples,
    shards,
    state_of,
    trained,
    warnings_about,
)

pytestmark = pytest.mark.shares_processes


def read(path):
    return torch.load(path, weights_only=True)


def noisy_run(strategy, module=None, **options):
    """Five steps an epoch with five workers."""
    module = module or Net(ADAM, noisy=True).float()
    return trained(module, strategy, loader(100, shuffle=True), **{"max_steps": 10} | options)


@pytest.mark.parametrize("arguments", [{}, {"overlap": False, "compression": "bf16"}], ids=["overlap", "bf16"])
def test_gossip_in_float32_is_bit_identical_on_1_2_and_3_processes_and_across_a_resume(arguments):
    def run(**options):
        consensus = noisy_run(DecentralizedSGD(workers=5, **arguments), save="end.ckpt", **options)
        return [consensus, *load_workers("end.ckpt")]

    unbroken = run(devices=2, callbacks=[SaveAfterBatches(7)])
    assert distance(unbroken[1], unbroken[2]) > 0
    for devices in (1, 3):
        assert_same(run(devices=devices), unbroken)
        assert_same(run(devices=devices, resume="7.ckpt"), unbroken)


def test_a_run_stopped_at_step_6_with_period_4_exchanges_next_at_8():
    steps = []

    class Watch(ExchangeCallback):
        def on_after_exchange(self, trainer, pl_module, exchange):
            steps.append(exchange.step)

    def run(**options):
        return noisy_run(DecentralizedSGD(workers=5, period=4), **options)

    run(devices=2, max_steps=6, save="6.ckpt")
    assert_same(run(resume="6.ckpt", max_steps=13, callbacks=[Watch()]), run(max_steps=13))
    assert steps == [8, 12]


def test_workers_none_takes_the_saved_count_and_seed():
    unbroken = noisy_run(DecentralizedSGD(workers=5, seed=11), callbacks=[SaveAfterBatches(3)])
    assert_same(noisy_run(DecentralizedSGD(), devices=2, resume="3.ckpt"), unbroken)


def test_a_checkpoint_saved_after_fit_holds_the_consensus_and_every_worker():
    class Argumentless(Net):
        def __init__(self):
            super().__init__(ADAM)

    fit(Argumentless(), LocalSGD(period=2, workers=3, partition=shards(3, 20)), loader(60), save="end.ckpt")
    expected = plain_local_sgd(Argumentless, batches=5)

    assert_same(load_workers("end.ckpt"), expected, 1e-9)
    assert_same(load_workers(Path("end.ckpt")), expected, 1e-9)
    assert_same(state_of(Argumentless.load_from_checkpoint("end.ckpt")), mean_of(expected), 1e-9)


def test_it_is_a_stock_checkpoint_with_one_more_key():
    fit(Net(ADAM), "auto", save="stock.ckpt")
    fit(Net(ADAM), DecentralizedSGD(workers=3), save="ours.ckpt")
    assert read("ours.ckpt").keys() == read("stock.ckpt").keys() | {"lightning_dopt"}
    assert read("ours.ckpt")["lightning_dopt"]["format"] == 3


def test_saving_weights_only_saves_the_consensus_alone():
    module = Net()
    module.register_parameter("ballast", torch.nn.Parameter(torch.zeros(25_000)))
    fit(module, DecentralizedSGD(workers=8)).save_checkpoint("weights.ckpt", weights_only=True)

    assert_same(read("weights.ckpt")["state_dict"], state_of(module))
    assert os.path.getsize("weights.ckpt") < 1.2 * module.ballast.nbytes
    with pytest.raises(ValueError, match="weights.ckpt"):
        load_workers("weights.ckpt")


SCORE_WITH_TORCH_ALONE = """
import sys, torch
sys.modules["lightning_dopt"] = sys.modules["lightning"] = None
state = torch.load("end.ckpt", weights_only=True)["state_dict"]
inputs, targets = torch.load("data.pt")
outputs = (inputs @ state["body.0.weight"].T).tanh() @ state["head.weight"][0] + state["head.bias"]
print((outputs - targets).square().mean().item())
"""


def test_torch_alone_loads_it_in_safe_mode_and_gets_the_logged_score():
    trainer = fit(Scored(ADAM), LocalSGD(period=5, delay=3, workers=4), validation=loader(10), save="end.ckpt")
    torch.save(samples(10).tensors, "data.pt")
    printed = subprocess.run([sys.executable, "-c", SCORE_WITH_TORCH_ALONE], capture_output=True, check=True).stdout
    assert float(printed) == pytest.approx(trainer.callback_metrics["val_loss"].item(), rel=1e-6)


class Starting(Net):
    """Remembers the weights with which each worker takes its first step."""

    def __init__(self):
        super().__init__(ADAM, noisy=True)
        self.starts = {}

    def training_step(self, batch, batch_idx):
        self.starts.setdefault(getattr(self.trainer.strategy, "current_worker", 0), state_of(self))
        return self.loss(batch)


@pytest.mark.parametrize(
    ("saved_with", "resumed_with", "workers", "warnings"),
    [
        (lambda: DecentralizedSGD(workers=4), lambda: DecentralizedSGD(workers=3), 3, 1),
        (lambda: DecentralizedSGD(workers=4), lambda: LocalSGD(period=2, workers=4), 4, 1),
        (lambda: LocalSGD(period=5, delay=3, workers=4), lambda: AllReduceSGD(workers=4), 4, 1),
        (lambda: "auto", lambda: DecentralizedSGD(workers=4), 4, 1),
        (lambda: DecentralizedSGD(workers=4), lambda: "auto", 1, 0),
    ],
    ids=["other_count", "other_algorithm", "to_shared_weights", "from_stock", "to_stock"],
)
def test_in_another_setting_every_worker_starts_from_the_saved_model(saved_with, resumed_with, workers, warnings):
    saved = trained(Starting(), saved_with(), save="end.ckpt")
    module = Starting()
    with warnings_about("saved model") as found:
        trainer = fit(module, resumed_with(), resume="end.ckpt", max_epochs=2)

    assert_same(module.starts, dict.fromkeys(range(workers), saved))
    assert len(found) == warnings
    assert trainer.global_step == read("end.ckpt")["global_step"] + 24 // workers


def test_a_newer_format_is_refused_with_both_versions():
    fit(Net(), DecentralizedSGD(workers=3), save="end.ckpt")
    checkpoint = read("end.ckpt")
    checkpoint["lightning_dopt"]["format"] = 37
    torch.save(checkpoint, "end.ckpt")

    with pytest.raises((ValueError, RuntimeError), match=r"\b37\b.*\b3\b"):
        fit(Net(), DecentralizedSGD(workers=3), resume="end.ckpt", max_epochs=2)
    with pytest.raises((ValueError, RuntimeError), match=r"\b37\b.*\b3\b"):
        load_workers("end.ckpt")


def truncate(path):
    path.write_bytes(path.read_bytes()[:3000])


def misshape(path):
    """Cuts the workers' copies of the first layer down to one row, which would broadcast without an error."""

    def cut(value):
        if isinstance(value, dict):
            return {key: cut(item) for key, item in value.items()}
        if isinstance(value, list):
            return [cut(item) for item in value]
        return value[:1] if isinstance(value, torch.Tensor) and value.shape == (6, 4) else value

    checkpoint = read(path)
    torch.save(checkpoint | {"lightning_dopt": cut(checkpoint["lightning_dopt"])}, path)


@pytest.mark.parametrize("damage", [truncate, misshape])
def test_a_damaged_file_is_named_and_nothing_is_overwritten(damage):
    path = Path("damaged.ckpt")
    fit(Net(), DecentralizedSGD(workers=3), save=path)
    damage(path)
    content = path.read_bytes()

    saver = OnExceptionCheckpoint(".", "damaged")
    with pytest.raises((ValueError, RuntimeError), match="damaged.ckpt"):
        fit(Net(), DecentralizedSGD(workers=3), resume=path, max_epochs=2, callbacks=[saver])
    assert path.read_bytes() == content
    with pytest.raises((ValueError, RuntimeError), match="damaged.ckpt"):
        load_workers(path)


class Interrupted(Net):
    def __init__(self, interrupt):
        super().__init__(ADAM, noisy=True)
        self.interrupt = interrupt
        self.float()

    def training_step(self, batch, batch_idx):
        if (self.global_step, self.worker) == (3, 2):
            self.interrupt()
        return self.loss(batch)


def resumed_after(error, module, *callbacks):
    """The end of the run resumed from the checkpoint saved on `error`, and the warnings that it is inexact."""
    with pytest.raises(error):
        noisy_run(DecentralizedSGD(workers=5), module, callbacks=[OnExceptionCheckpoint(".", "saved"), *callbacks])
    with warnings_about("exact") as found:
        return noisy_run(DecentralizedSGD(workers=5), resume="saved.ckpt"), found


def test_a_save_on_an_exception_in_mid_step_warns_on_resume_that_it_is_inexact():
    result, found = resumed_after(ZeroDivisionError, Interrupted(lambda: 1 / 0))
    assert len(found) == 1
    assert all(value.isfinite().all() for value in result.values())


def test_a_save_on_an_exception_between_steps_resumes_exactly():
    failing = pl.callbacks.LambdaCallback(on_train_batch_end=lambda trainer, *_: 1 / (trainer.global_step - 3))
    result, found = resumed_after(ZeroDivisionError, None, failing)
    assert not found
    assert_same(result, noisy_run(DecentralizedSGD(workers=5)))


def test_a_signal_in_mid_step_is_saved_at_a_step_boundary():
    result, found = resumed_after(SIGTERMException, Interrupted(lambda: signal.raise_signal(signal.SIGTERM)))
    assert not found
    assert_same(result, noisy_run(DecentralizedSGD(workers=5)))
