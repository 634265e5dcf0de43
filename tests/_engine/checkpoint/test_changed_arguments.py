"""A resume with other arguments names what it drops. Lightning's tools see a strategy as what it is."""

from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ThroughputMonitor
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.tuner import Tuner

import lightning_dopt as dopt
from tests.support.toys import ADAM, MOMENTUM, Net, assert_same, fit, loader, shards, trained, warnings_about
from tests.support.training import quiet_trainer

fedavg, diloco = partial(dopt.FedAvg, workers=2, local_steps=2), partial(dopt.DiLoCo, workers=2, period=4)


@pytest.mark.parametrize(
    ("strategy", "argument", "before", "after", "dropped"),
    [
        (fedavg, "personal", ["head.*"], ["head.weight"], "head.bias"),
        (fedavg, "partition", "iid", shards(2, 48), "place in its data"),
        (fedavg, "reset_optimizer", False, True, "optimizer state"),
        (fedavg, "server_optimizer", MOMENTUM, None, "optimizer 'outer'"),
        (diloco, "delay", 2, 0, "in flight"),
        (diloco, "compression", "int8", "bf16", "error"),
        (diloco, "fragments", 2, 1, "outer 1/2"),
        (diloco, "outer_optimizer", MOMENTUM, ADAM, "optimizer 'outer'"),
        (partial(dopt.AllReduceSGD, workers=2), "compression", dopt.TopK(0.5), None, "error"),
        (dopt.RandomSearch, "keep_best", True, False, "best"),
    ],
)
def test_one_warning_names_the_argument_and_what_was_dropped(strategy, argument, before, after, dropped):
    fit(Net(MOMENTUM), strategy(**{argument: before}), max_steps=5, save="run.ckpt")
    with warnings_about("dropped") as found:
        assert fit(Net(MOMENTUM), strategy(**{argument: after}), max_steps=13, resume="run.ckpt").global_step == 13
    [warning] = found
    assert f"`{argument}=" in warning and dropped in warning


@pytest.mark.parametrize("change", [{"period": 3}, {"timeout": 9}, {"offload": True}, {"compression": "int4"}])
def test_a_change_that_costs_nothing_is_not_warned_of(change):
    fit(Net(), diloco(compression="int8"), max_steps=5, save="run.ckpt")
    with warnings_about("run.ckpt") as found:
        fit(Net(), diloco(**{"compression": "int8"} | change), max_steps=9, resume="run.ckpt")
    assert not found


def test_an_entry_that_is_no_longer_personal_comes_from_the_server():
    fit(Net(), fedavg(personal=["head.bias"]), max_steps=2, save="run.ckpt")
    starts = []

    class Noting(Net):
        def on_train_batch_start(self, batch, batch_idx):
            starts.append(self.head.bias.item())

    with pytest.warns(UserWarning, match="personal"):
        fit(Noting(), fedavg(), max_steps=3, resume="run.ckpt")
    assert starts[0] == starts[2]


def test_a_new_outer_rate_holds_and_the_momentum_stays():
    def centre(rate, steps, **options):
        return trained(Net(), diloco(outer_optimizer=partial(MOMENTUM, lr=rate)), max_steps=steps, **options)

    start = centre(0.4, 4, save="run.ckpt")
    same, halved = centre(0.4, 8, resume="run.ckpt"), centre(0.2, 8, resume="run.ckpt")
    assert_same(halved, {name: (start[name] + same[name]) / 2 for name in start}, 1e-12)


@pytest.mark.parametrize(
    ("make", "argument"),
    [
        (lambda: dopt.FedAvg(workers=10**9), "workers"),
        (lambda: dopt.FedAvg(workers=10**7), "workers"),
        (lambda: dopt.DecentralizedSGD(workers=10**9), "workers"),
        (lambda: dopt.RandomSearch(directions=10**9), "directions"),
        (lambda: dopt.RandomSearch(workers=10**4, directions=10**5), "directions"),
    ],
)
def test_a_size_that_no_machine_holds_is_refused_by_name(make, argument):
    with pytest.raises(ValueError, match=argument):
        fit(Net(), make())


@pytest.mark.parametrize("mode", ["power", "binsearch"])
def test_the_tuner_finds_the_batch_size_that_fits_on_one_device(mode, tmp_path):
    class Sized(Net):
        batch_size = 1

        def train_dataloader(self):
            return loader(960, self.batch_size)

        def training_step(self, batch, batch_idx):
            if len(batch[0]) > 11:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return self.loss(batch)

    module, trainer = Sized(), quiet_trainer(diloco(), max_steps=6)
    found = Tuner(trainer).scale_batch_size(module, mode=mode)
    assert found == Tuner(quiet_trainer(max_steps=6)).scale_batch_size(Sized(), mode=mode)
    assert not list(tmp_path.iterdir())
    trainer.fit(module)
    assert_same(dict(module.state_dict()), trained(Net(), diloco(), loader(960, found), max_steps=6))


@pytest.mark.parametrize(("strategy", "devices", "expected"), [(diloco, 1, False), (diloco, 2, True), (str, 1, False)])
def test_only_several_processes_count_as_distributed(strategy, devices, expected):
    """Optuna's pruning callback asks this, and then wants a database."""
    assert quiet_trainer(strategy() or "auto", devices)._accelerator_connector.is_distributed == expected
    assert quiet_trainer(pl.strategies.DDPStrategy(), 1)._accelerator_connector.is_distributed


@pytest.mark.parametrize(("strategy", "batches"), [(partial(diloco, workers=4), 4), (partial(fedavg, workers=3), 6)])
def test_the_throughput_monitor_counts_all_workers(strategy, batches):
    logged = {}

    class Remembering(DummyLogger):
        def log_metrics(self, metrics, step=None):
            logged.update(metrics)

    module, monitor = (
        Net(),
        ThroughputMonitor(lambda batch: len(batch[0]), lambda batch: batch[0].numel(), window_size=2),
    )
    module.flops_per_batch = 1000
    fit(module, strategy(), max_steps=5, callbacks=[monitor], logger=Remembering(), log_every_n_steps=1)
    assert (logged["train/samples"], logged["train/lengths"]) == (5 * batches * 4, 5 * batches * 16)
    assert logged["train/device/flops_per_sec"] == pytest.approx(logged["train/device/samples_per_sec"] * 250)
