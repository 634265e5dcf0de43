"""The raw samples of an episodic memory lie beside a checkpoint, and never in it."""

import os
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import lightning_dopt as dopt
from tests.support.leaks import holds_samples
from tests.support.processes import on_processes
from tests.support.toys import Net, assert_same, fit, loader, samples, trained

# The episodic memory


def two_tasks(module, checkpoints="gathered", **options):
    memory = dopt.EpisodicMemory(per_task=8)
    fit(module, dopt.GEM(memory=memory, workers=2), loader())
    opposed = DataLoader(samples(96, seed=1, sign=-1), 4)
    return trained(module, dopt.GEM(memory=memory, workers=2, checkpoints=checkpoints), opposed, **options)


@pytest.mark.parametrize("checkpoints", ["gathered", "local"])
def test_the_memory_lies_beside_each_checkpoint_and_goes_with_it(checkpoints):
    saver = ModelCheckpoint("c", "{step}", every_n_train_steps=5, save_last=True)
    unbroken = two_tasks(Net(), checkpoints, callbacks=[saver])
    beside = sorted(Path("c").glob("*.samples"))
    assert [path.name.partition(".ckpt")[0] for path in beside] == ["last", "step=10"]
    assert holds_samples(torch.load(beside[1])) and not holds_samples(torch.load("c/step=10.ckpt"))

    for path in list(Path("c").glob("step=10*")):
        shutil.move(path, path.name.replace("step=10", "renamed"))
    opposed, strategy = DataLoader(samples(96, seed=1, sign=-1), 4), partial(dopt.GEM, checkpoints=checkpoints)
    assert_same(trained(Net(), strategy(), opposed, resume="renamed.ckpt"), unbroken)
    next(Path().glob("*.samples")).unlink()
    with pytest.raises(FileNotFoundError, match=beside[1].name):
        fit(Net(), strategy(), opposed, resume="renamed.ckpt")


@pytest.mark.parametrize("ending", [".samples", ".ckpt"])
def test_a_kill_in_a_save_leaves_a_checkpoint_with_its_memory(ending):
    def killed():
        replace, calls = os.replace, []

        def dying(source, target):
            calls.extend([target] * target.endswith(ending))
            return os._exit(9) if len(calls) == 2 else replace(source, target)

        os.replace = dying
        two_tasks(Net(), callbacks=[ModelCheckpoint("c", "run", every_n_train_steps=5, enable_version_counter=False)])

    on_processes(1, killed, check=False)
    assert torch.load("c/run.ckpt")["global_step"] == 5
    saver = ModelCheckpoint("c", "run", every_n_train_steps=5, enable_version_counter=False)
    opposed = DataLoader(samples(96, seed=1, sign=-1), 4)
    assert_same(trained(Net(), dopt.GEM(), opposed, resume="c/run.ckpt", callbacks=[saver]), two_tasks(Net()))
    assert len(os.listdir("c")) == 2


def test_the_callback_keeps_its_memory_in_the_log_folder():
    memory = dopt.EpisodicMemory(per_task=8)
    fit(Net(), "auto", callbacks=[dopt.GradientProjection(memory)], default_root_dir="logs", save="a.ckpt")
    [path] = Path("logs").glob("*.samples")
    assert holds_samples(torch.load(path)) and not holds_samples(torch.load("a.ckpt"))
    resumed, path = dopt.EpisodicMemory(per_task=8), path.rename(path.name)
    fit(Net(), "auto", callbacks=[dopt.GradientProjection(resumed)], resume="a.ckpt")
    assert_same(resumed.tasks, memory.tasks)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=path.name):
        fit(Net(), "auto", callbacks=[dopt.GradientProjection(dopt.EpisodicMemory())], resume="a.ckpt")


def test_a_save_of_the_weights_alone_takes_the_older_samples_away():
    trainer = fit(Net(), dopt.GEM(), save="a.ckpt")
    assert len(os.listdir()) == 2
    trainer.save_checkpoint("a.ckpt", weights_only=True)
    assert os.listdir() == ["a.ckpt"]


def test_a_fresh_strategy_for_the_second_task_is_refused_unless_it_is_given_a_memory():
    fit(module := Net(), dopt.GEM(), fast_dev_run=True)
    fit(module, dopt.GEM(), max_steps=2)
    with pytest.raises(ValueError, match="learnt a task already.*`memory=`"):
        fit(module, dopt.GEM(), max_steps=2)
    with pytest.warns(UserWarning, match="forgets that task"):
        fit(module, dopt.GEM(memory=dopt.EpisodicMemory()), max_steps=2)


def test_slurm_resumes_from_the_last_checkpoint_if_a_kill_has_left_only_the_next_ones_samples():
    trainer = fit(Net(), dopt.GEM(), default_root_dir=".", save="hpc_ckpt_1.ckpt")
    [beside] = Path().glob("*.samples")
    shutil.copy(beside, beside.name.replace("_1.", "_2."))
    resumed = fit(Net(), dopt.GEM(), default_root_dir=".", resume="hpc", max_epochs=2)
    assert Path(resumed.ckpt_path).name == "hpc_ckpt_1.ckpt" and resumed.global_step == 2 * trainer.global_step
