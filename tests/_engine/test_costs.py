"""Memory, allocations and messages, as torch's profiler sees them. Run with `-s` to print the memory figures."""

import itertools
import logging
import time
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import resnet18

from lightning_dopt import AllReduceSGD, DecentralizedSGD, TrafficMonitor
from tests.support.processes import first_of, on_processes
from tests.support.toys import SGD, Net, Scored, fit, loader


def profiler():
    return profile(activities=[ProfilerActivity.CPU], profile_memory=True)


def events_of(finished):
    """(name, bytes allocated or freed), in order."""
    events = sorted(finished.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return [(event.name(), event.nbytes()) for event in events]


def peak_in_models(make_module, *arguments, **options):
    """The most bytes in tensors from the making of the module to the end of `fit`, over the bytes of its weights."""
    with profiler() as finished:
        module = make_module()
        fit(module, *arguments, **options)
    peak = max(itertools.accumulate(size for _, size in events_of(finished)))
    ratio = peak / sum(parameter.nbytes for parameter in module.parameters())
    print(f"peak: {ratio:.2f} models")
    return ratio


def wide(kind=Net, width=1024):
    module = kind(partial(SGD, lr=1e-4))
    module.body = nn.Sequential(nn.Linear(4, width), nn.Linear(width, width), nn.Linear(width, 6))
    return module.float()


@pytest.mark.parametrize(("accumulation", "gradients"), [(1, 1), (2, 16)])
def test_16_workers_need_twice_their_weights_plus_four_models(accumulation, gradients):
    options = {"max_epochs": 2, "accumulate_grad_batches": accumulation}
    peak = peak_in_models(lambda: wide(Scored), DecentralizedSGD(workers=16), loader(128), loader(4), **options)
    assert 16 < peak <= 2 * 16 + 4 + gradients


def test_workers_on_one_set_of_weights_do_not_each_cost_a_model():
    assert peak_in_models(wide, AllReduceSGD(workers=16), loader(128)) < 6


class Probe(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = resnet18(num_classes=10).requires_grad_(False)
        self.net.fc.requires_grad_(True)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return SGD(self.net.fc.parameters())


def test_a_frozen_resnet_is_stored_once_for_16_workers():
    data = DataLoader(TensorDataset(torch.randn(32, 3, 8, 8), torch.arange(32) % 10), batch_size=2)
    with torch.backends.mkldnn.flags(enabled=False):  # its convolutions make a passing copy of their weights
        assert 1 < peak_in_models(Probe, DecentralizedSGD(workers=16), data) < 1.3


def test_frozen_weights_are_never_sent():
    def run():
        module = wide(width=256)
        module.body.requires_grad_(False)
        trainer = fit(module, DecentralizedSGD(workers=16), loader(128), devices=2, callbacks=[TrafficMonitor()])
        return trainer.callback_metrics["dopt/bytes_sent"].item()

    assert 0 < first_of(2, run) < 256 * 256 * 4 / 50


class Marked(Net):
    def training_step(self, batch, batch_idx):
        with record_function("worker"):
            return self.loss(batch)


class SteadySteps(pl.Callback):
    """Profiles the third and the fourth step."""

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if batch_idx == 2:
            self.profiler = profiler().__enter__()
        elif batch_idx == 4:
            self.profiler.__exit__(None, None, None)


def steady_events(module, strategy, devices):
    steady = SteadySteps()
    fit(module, strategy, loader(6 * 4 * 5), devices=devices, callbacks=[steady])
    return events_of(steady.profiler)


@pytest.mark.parametrize(("devices", "peers"), [(1, 0), (2, 1), (3, 2)])
def test_a_step_posts_one_message_per_peer_before_it_computes_and_nothing_else(devices, peers):
    def run():
        events = steady_events(Marked(noisy=True), DecentralizedSGD("exponential", workers=6), devices)
        return [name for name, _ in events if name == "worker" or name.startswith("c10d::")]

    for calls in on_processes(devices, run):
        assert calls == (["c10d::recv_"] * peers + ["c10d::send"] * peers + ["worker"] * (6 // devices)) * 2


@pytest.mark.filterwarnings("ignore:.*period")
def test_the_exchange_allocates_nothing_per_step():
    variants = [{"period": 1000}, {}, {"compression": "bf16"}, {"overlap": False}, {"topology": "complete"}]

    def allocated(arguments):
        events = steady_events(wide(width=128), DecentralizedSGD(workers=6, **arguments), 2)
        return sum(size for _, size in events if size > 64)  # torch wraps Python scalars in tensors

    for without_exchange, *others in on_processes(2, lambda: [allocated(arguments) for arguments in variants]):
        assert without_exchange > 0
        assert others == [without_exchange] * len(others)


def test_a_process_computes_while_its_peer_has_not_yet_sent():
    class Announcing(Net):
        def training_step(self, batch, batch_idx):
            Path(f"computed-{self.global_rank}-{batch_idx}").touch()
            return self.loss(batch)

    class Lagging(pl.Callback):
        def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
            deadline = time.monotonic() + 30
            while (trainer.global_rank, batch_idx) == (1, 1) and not Path("computed-0-2").exists():
                assert time.monotonic() < deadline, "process 0 waits for the exchange before its step"
                time.sleep(0.01)

    def run():
        return fit(Announcing(), DecentralizedSGD(), loader(32), devices=2, callbacks=[Lagging()]).global_step

    assert on_processes(2, run) == [4, 4]


def test_fit_starts_with_one_summary(caplog):
    with caplog.at_level(logging.INFO):
        fit(wide(width=500), DecentralizedSGD("ring", workers=16), loader(128))
    (summary,) = [message for message in caplog.messages if "spectral gap" in message]
    print(summary)
