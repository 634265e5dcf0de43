"""Runs as they are operated: signals to a whole job, full memory, and the file systems that checkpoints lie on."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_dopt import LocalSGD, load_workers
from tests.support.processes import on_processes
from tests.support.toys import Net, Scored, assert_same, fit, loader, trained


class Unlucky(Scored):
    """`accident(module)` is called in every training step."""

    def __init__(self, accident):
        super().__init__()
        self.accident = accident

    def training_step(self, batch, batch_idx):
        self.accident(self)
        return self.loss(batch)


def strategy():
    return LocalSGD(workers=2, period=2, timeout=20)


def keeping_last(folder="."):
    return ModelCheckpoint(
        folder, every_n_train_steps=2, save_last=True, save_on_exception=True, enable_version_counter=False
    )


def assert_resumes_exactly(step):
    assert torch.load("last.ckpt")["global_step"] == step
    assert_same(trained(Net(), strategy(), max_steps=10, resume="last.ckpt"), trained(Net(), strategy(), max_steps=10))


def test_sigterm_to_the_whole_group_stops_at_a_step_though_the_loaders_have_processes():
    def terminate(module):
        if (module.global_step, module.worker) == (4, 0):
            send = f"import os, signal; os.killpg({os.getpgrp()}, signal.SIGTERM)"
            subprocess.run([sys.executable, "-c", send], start_new_session=True, check=True)
            time.sleep(0.5)

    def run():
        os.setsid()
        data = loader(num_workers=2), loader(8, num_workers=1, persistent_workers=True)
        with pytest.raises(SIGTERMException):
            fit(Unlucky(terminate), strategy(), *data, max_steps=10, val_check_interval=2, callbacks=[keeping_last()])
        return [each.worker_init_fn for each in data]

    assert on_processes(1, run) == [[None, None]]
    assert_resumes_exactly(5)


def test_a_loaders_process_still_ends_when_its_parent_says_so():
    def end_them(module):
        if module.global_step == 2:
            for child in torch.multiprocessing.active_children():
                child.terminate()
                child.join(20)
                codes.append(child.exitcode)

    def run():
        fit(Unlucky(end_them), strategy(), loader(24, num_workers=1, prefetch_factor=6))
        return codes

    codes = []
    assert on_processes(1, run, check=False) == [[0]]


def run_out(module):
    if (module.global_step, module.worker) == (5, 1):
        raise torch.OutOfMemoryError("out of memory")


def test_running_out_of_memory_in_mid_step_leaves_the_good_checkpoint():
    with pytest.raises(torch.OutOfMemoryError), pytest.warns(UserWarning, match="last.ckpt was kept"):
        fit(Unlucky(run_out), strategy(), max_steps=10, callbacks=[keeping_last()])
    assert_resumes_exactly(4)


def test_a_file_that_is_only_for_failures_is_replaced_and_so_is_one_that_the_user_saves_afterwards():
    fit(Net(), strategy(), max_steps=1, save="on_exception.ckpt").save_checkpoint("mine.ckpt")
    module = Unlucky(run_out)
    with pytest.raises(torch.OutOfMemoryError):
        fit(module, strategy(), max_steps=10, callbacks=[OnExceptionCheckpoint(".")])
    module.trainer.save_checkpoint("mine.ckpt")
    assert [torch.load(name)["global_step"] for name in ("on_exception.ckpt", "mine.ckpt")] == [5, 5]


def test_running_out_of_memory_in_an_exchange_is_not_called_a_lost_peer():
    def full(*args, **kwargs):
        raise torch.OutOfMemoryError("out of memory")

    def fill(module):
        if (module.global_step, module.global_rank) == (3, 0):
            torch.distributed.all_reduce = full

    first, second = on_processes(2, lambda: fit(Unlucky(fill), strategy(), devices=2), check=False)
    assert (first.kind[0], second.kind[0]) == ("OutOfMemoryError", "PeerError")


def test_a_save_after_losing_a_process_keeps_the_last_checkpoint_in_a_remote_folder():
    def die(module):
        if (module.global_step, module.global_rank) == (5, 1):
            os._exit(1)

    def run():
        with pytest.raises(RuntimeError, match="lost contact"):
            fit(Unlucky(die), strategy(), devices=2, callbacks=[keeping_last("memory://run")])
        assert len(load_workers("memory://run/last.ckpt")) == 2
        Path("last.ckpt").write_bytes(fsspec.filesystem("memory").cat("run/last.ckpt"))

    assert on_processes(2, run, check=False) == [None, None]
    assert_resumes_exactly(4)


def test_a_tilde_in_a_checkpoints_path_is_the_home_folder():
    os.environ["HOME"] = os.path.abspath("home")
    fit(Net(), strategy(), max_steps=2, save="~/run.ckpt")
    assert os.listdir("home") == ["run.ckpt"]
    assert fit(Net(), strategy(), max_steps=4, resume="~/run.ckpt").global_step == 4


@pytest.mark.parametrize(
    "plugin", [AsyncCheckpointIO, lambda: AsyncCheckpointIO(TorchCheckpointIO()), TorchCheckpointIO]
)
def test_lightnings_own_plugins_never_write_into_the_last_checkpoint(plugin, monkeypatch):
    monkeypatch.setattr("lightning.fabric.plugins.io.torch_io._atomic_save", None)  # it copies, across file systems
    fit(Net(), strategy(), max_steps=2, callbacks=[keeping_last()], plugins=[plugin()])
    os.link("last.ckpt", "old.ckpt")
    fit(Net(), strategy(), max_steps=4, callbacks=[keeping_last()], plugins=[plugin()])
    assert [torch.load(name)["global_step"] for name in ("old.ckpt", "last.ckpt")] == [2, 4]


class Elsewhere(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint(checkpoint, f"elsewhere/{path}")


def test_a_plugin_on_the_strategy_saves_for_every_trainer_and_a_trainers_only_for_its_own():
    own, borrowing = strategy(), strategy()
    own.checkpoint_io = Elsewhere()
    for name, each, plugins in [
        ("a", own, None),
        ("b", own, None),
        ("c", borrowing, [Elsewhere()]),
        ("d", borrowing, None),
    ]:
        fit(Net(), each, max_steps=2, plugins=plugins, save=name)
    assert (sorted(os.listdir("elsewhere")), sorted(os.listdir())) == (["a", "b", "c"], ["d", "elsewhere"])


class Interrupted(Net):
    """Calls `action` in the middle of writing its checkpoint."""

    def __init__(self, action):
        super().__init__()
        self.action = action

    def on_save_checkpoint(self, checkpoint):
        action = self.action

        class Pause:
            def __reduce__(self):
                return action() or (list, ())

        checkpoint["pause"] = Pause()


def test_the_next_save_clears_away_what_a_killed_one_left():
    killed = Interrupted(lambda: os.kill(os.getpid(), signal.SIGKILL))
    on_processes(1, lambda: fit(killed, strategy(), max_steps=2, save="folder/first.ckpt"), check=False)
    assert len(os.listdir("folder")) == 1
    fit(Net(), strategy(), max_steps=2, save="folder/second.ckpt")
    assert os.listdir("folder") == ["second.ckpt"]


def test_a_save_leaves_another_jobs_running_save_alone():
    def other_job():
        fit(Net(), strategy(), max_steps=2, save="folder/other.ckpt")

    fit(Interrupted(other_job), strategy(), max_steps=2, save="folder/slow.ckpt")
    assert sorted(os.listdir("folder")) == ["other.ckpt", "slow.ckpt"]


def test_one_flipped_bit_in_a_tensor_is_an_error_that_names_the_file():
    fit(Net(), strategy(), max_steps=3, save="run.ckpt")
    content = bytearray(Path("run.ckpt").read_bytes())
    content[content.index(load_workers("run.ckpt")[1]["head.weight"].numpy().tobytes()) + 2] ^= 0x40
    Path("run.ckpt").write_bytes(content)
    for read in (lambda: fit(Net(), strategy(), resume="run.ckpt"), lambda: load_workers("run.ckpt")):
        with pytest.raises(RuntimeError, match=r"run\.ckpt.*damaged"):
            read()


@pytest.mark.parametrize("content", [torch.zeros(3), [1, 2]], ids=["tensor", "list"])
def test_load_workers_names_a_file_that_is_no_checkpoint(content):
    torch.save(content, "other.pt")
    with pytest.raises(ValueError, match=r"other\.pt"):
        load_workers("other.pt")
