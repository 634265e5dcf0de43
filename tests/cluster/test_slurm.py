"""SLURM as its tasks see it: the environment, the signal before the time limit, and scontrol."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.utilities.exceptions import SIGTERMException

from benchmarks.chaos import Job, run, train, wait_until
from tests.cluster.runs import (
    ROOT,
    STEPS,
    assert_same,
    before_step,
    outcomes_of,
    run_script,
    saved,
    send_self,
    unbroken,
)

JOB = "4217"


def fake(command):
    """Put `command` on the path. Returns the file where it writes down its arguments, a line for each call."""
    script = Path("bin", command).absolute()
    script.parent.mkdir(exist_ok=True)
    script.write_text(f'#!/bin/sh\necho "$@" >> {script}.calls\n')
    script.chmod(0o755)
    os.environ["PATH"] = f"{script.parent}:{os.environ['PATH']}"
    return Path(f"{script}.calls")


def become_task(rank, nodes, per_node):
    """The environment that srun gives a task. The port stays the test's own."""
    for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR"):
        del os.environ[name]
    task = {"JOB_ID": JOB, "JOB_NAME": "dopt", "NODELIST": "localhost", "NNODES": nodes, "NTASKS": nodes * per_node}
    task |= {"NTASKS_PER_NODE": per_node, "PROCID": rank, "NODEID": rank // per_node, "LOCALID": rank % per_node}
    os.environ.update({f"SLURM_{name}": str(value) for name, value in task.items()})


@pytest.mark.parametrize(("name", "victim"), [("gossip", 0), ("local_sgd", 1), ("fedavg", 0), ("gem", 1)])
def test_the_requeue_signal_saves_at_one_step_requeues_once_and_the_next_start_goes_on_exactly(name, victim):
    scontrol = fake("scontrol")

    def task(rank, nodes, *callbacks):
        become_task(rank, nodes, 1)
        return train(name, num_nodes=nodes, max_steps=STEPS, callbacks=list(callbacks))

    for outcome in outcomes_of(2, lambda rank: task(rank, 2, before_step(5, victim, send_self(signal.SIGUSR1)))):
        assert outcome.raised(SIGTERMException), outcome
    assert scontrol.read_text() == f"requeue {JOB}\n"
    assert 5 <= saved("hpc_ckpt_1.ckpt")["global_step"] < STEPS

    def never(_):
        pytest.fail("it started over")

    assert_same(run(1, lambda rank: task(rank, 1, before_step(0, 0, never)))[0], unbroken(name))


@pytest.mark.parametrize("plugins", [[], [AsyncCheckpointIO()]], ids=["plain", "asynchronous"])
def test_every_checkpoint_is_written_before_the_job_is_requeued(plugins):
    fake("scontrol")
    Path("bin/scontrol").write_text("#!/bin/sh\nls *.ckpt > at_requeue\n")
    saving = ModelCheckpoint(".", "step", save_last=True, save_on_exception=True, every_n_train_steps=1000)

    def task(rank):
        become_task(rank, 2, 1)
        callbacks = [saving, before_step(5, 1, send_self(signal.SIGUSR1))]
        train("local_sgd", num_nodes=2, max_steps=STEPS, callbacks=callbacks, plugins=plugins)

    assert all(outcome.raised(SIGTERMException) for outcome in outcomes_of(2, task))
    assert Path("at_requeue").read_text().split() == ["hpc_ckpt_1.ckpt", "last.ckpt", "step.ckpt"]


@pytest.mark.parametrize(
    ("nodes", "per_node", "trainer"),
    [(1, 3, {"devices": 2}), (3, 1, {"num_nodes": 2}), (1, 3, {"devices": 1}), (1, 1, {"devices": 3})],
)
def test_a_task_count_that_differs_from_the_trainers_is_refused_with_both_numbers(nodes, per_node, trainer):
    def task(rank):
        become_task(rank, nodes, per_node)
        train("gossip", timeout=10, **trainer)

    for outcome in outcomes_of(nodes * per_node, task):
        assert outcome.raised(Exception), outcome
        assert {str(nodes * per_node), *map(str, trainer.values())} <= set(re.findall(r"\d+", outcome.message)), outcome


def test_the_sbatch_script_survives_its_time_limit():
    script = ROOT / "examples/cluster/train.sbatch"
    options = dict(re.findall(r"^#SBATCH --([\w-]+)=(.*)", script.read_text(), re.MULTILINE))
    nodes, per_node = int(options["nodes"]), int(options["ntasks-per-node"])
    srun, scontrol = fake("srun"), fake("scontrol")
    allocation = {"SLURM_JOB_ID": JOB, "SLURM_NTASKS": str(nodes * per_node)}
    subprocess.run(["bash", script, "--steps", "100"], env=os.environ | allocation, check=True)
    program, *arguments = srun.read_text().partition("python ")[2].split()

    def task(rank):
        become_task(rank, nodes, per_node)
        run_script([ROOT / program, *arguments])

    folder = Path("runs", JOB)
    with Job(nodes * per_node, task) as job:
        assert wait_until((folder / "last.ckpt").exists, 60), job.wait()
        for process in job.processes:
            os.kill(process.pid, signal.Signals["SIG" + options["signal"].partition("@")[0]])
        assert all(outcome.raised(SIGTERMException) for outcome in job.wait()), job.wait()
    assert scontrol.read_text() == f"requeue {JOB}\n"
    assert saved(folder / "last.ckpt")["global_step"] == saved(folder / "hpc_ckpt_1.ckpt")["global_step"] < 100

    run(nodes * per_node, task)
    run(1, lambda _: run_script([ROOT / program, *arguments, "--group-size", per_node, "--checkpoints", "alone"]))
    torch.testing.assert_close(saved(folder / "final.ckpt")["state_dict"], saved("alone/final.ckpt")["state_dict"])
