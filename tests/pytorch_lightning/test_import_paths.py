"""The library under `pytorch_lightning`, beside `lightning.pytorch`."""

import importlib
import os
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning as old
import torch

import lightning_dopt
import lightning_dopt.pytorch_lightning as dopt
from tests.cluster.agents import Forked
from tests.cluster.runs import run_script
from tests.conformance.cases import RULES, WORKERS
from tests.support.processes import first_of
from tests.support.toys import ADAM, Net, assert_same, loader, state_of, trained

QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
OURS = {name: case for name, case in RULES.items() if case.strategy in vars(lightning_dopt).values()}


class OldNet(old.LightningModule):
    forward, loss, training_step = Net.forward, Net.loss, Net.training_step
    configure_optimizers = Net.configure_optimizers

    def __init__(self):
        super().__init__()
        twin = Net(ADAM, noisy=True)
        self.body, self.head, self.make_optimizer, self.decay = twin.body, twin.head, ADAM, None


def old_strategy(case):
    memory = {"memory": case().memory} if case.remembers else {}
    return getattr(dopt, case.strategy.__name__)(**{"workers": WORKERS} | memory | case.arguments)


def old_fit(strategy, steps, devices=1, resume=None, save=None, **options):
    old.seed_everything(0, verbose=False)
    trainer = old.Trainer(strategy=strategy, devices=devices, max_steps=steps, **QUIET, **options)
    trainer.fit(module := OldNet(), loader(), ckpt_path=resume)
    if save:
        trainer.save_checkpoint(save)
    return state_of(module)


def test_every_public_name_is_there_and_of_that_package():
    assert dopt.__all__ == lightning_dopt.__all__
    for name in dopt.__all__:
        ours, theirs = getattr(lightning_dopt, name), getattr(dopt, name)
        if isinstance(ours, type) and issubclass(ours, pl.strategies.Strategy | pl.Callback):
            assert issubclass(theirs, old.strategies.Strategy | old.Callback), name
        else:
            assert theirs is ours, name
    assert type(old.strategies.StrategyRegistry.get("dopt_ring")) is dopt.DecentralizedSGD


@pytest.mark.parametrize("case", OURS.values(), ids=OURS)
def test_both_paths_train_alike_and_resume_each_others_checkpoints(case):
    expected = trained(Net(ADAM, noisy=True), case(), max_steps=5)
    assert_same(old_fit(old_strategy(case), 5), expected)
    if not case.remembers:  # to GEM, a fit that has ended is a task
        trained(Net(ADAM, noisy=True), case(), max_steps=3, save="new.ckpt")
        old_fit(old_strategy(case), 3, save="old.ckpt")
        assert_same(old_fit(old_strategy(case), 5, resume="new.ckpt"), expected)
        assert_same(trained(Net(ADAM, noisy=True), case(), max_steps=5, resume="old.ckpt"), expected)


def test_callbacks_work_on_two_processes():
    def run():
        old_fit(dopt.DecentralizedSGD(workers=3), 4, devices=2, callbacks=[monitor := dopt.TrafficMonitor()])
        return monitor.history[-1]["dopt/exchanges"]

    assert first_of(2, run) == 4


@pytest.mark.parametrize(("trainer", "strategy"), [(old.Trainer, lightning_dopt.LocalSGD), (pl.Trainer, dopt.LocalSGD)])
def test_mixing_the_paths_up_names_both_imports(trainer, strategy):
    assert "Import" not in repr(strategy())
    with pytest.raises(
        ValueError, match="`lightning_dopt` for a `lightning.pytorch`.*lightning_dopt.pytorch_lightning"
    ):
        trainer(strategy=strategy(), accelerator="cpu")


SCRIPT = """
import torch
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.demos.boring_classes import BoringModel

if __name__ == "__main__":
    trainer = LightningCLI(BoringModel, save_config_callback=None, run=False).trainer
    trainer.fit(BoringModel())
    trainer.save_checkpoint("end.ckpt")
    torch.save(trainer.callbacks[0].history, "history.pt")
"""


def test_that_packages_command_line_spawns_a_run():
    Path("main.py").write_text(SCRIPT)
    strategy = ["=lightning_dopt.pytorch_lightning.LocalSGD", ".workers=3", ".period=2", ".start_method=spawn"]
    flags = [f"strategy{each}" for each in strategy] + ["callbacks+=lightning_dopt.pytorch_lightning.TrafficMonitor"]
    flags += ["devices=2", "max_steps=4", "accelerator=cpu", "logger=false", "enable_checkpointing=false"]
    command = [Path("main.py").absolute(), *(f"--trainer.{flag}" for flag in flags)]
    assert Forked(lambda: run_script(command), dict(os.environ)).wait(110) == 0
    assert len(dopt.load_workers("end.ckpt")) == 3
    assert torch.load("history.pt")[-1]["dopt/exchanges"] == 2


def test_a_pytorch_lightning_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr(old, "__version__", "2.4.0")
    monkeypatch.delitem(sys.modules, dopt.__name__)
    with pytest.raises(ImportError, match="needs pytorch_lightning 2.5.3 or later, and 2.4.0 is installed"):
        importlib.import_module(dopt.__name__)
