"""Lightning's own launchers. Each must end at the weights of one process."""

import os
import subprocess
import sys

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from benchmarks.chaos import STRATEGIES, WORKERS, train
from tests.cluster.runs import ROOT, STEPS, assert_same, saved, unbroken

# The first fit is stopped by a SIGTERM to the child, and the second goes on from its checkpoint.
SCRIPT = f"""
import signal, torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.utilities.exceptions import SIGTERMException
from benchmarks.chaos import checkpoints, train

def stop(trainer, *_):
    if (trainer.global_step, trainer.global_rank) == (5, 1):
        signal.raise_signal(signal.SIGTERM)

options = dict(devices=2, max_steps={STEPS})
try:
    train("local_sgd", callbacks=[checkpoints("saved"), LambdaCallback(on_train_batch_start=stop)], **options)
except SIGTERMException:
    weights = train("local_sgd", resume="saved/last.ckpt", **options)
    torch.save(weights, f"{{torch.distributed.get_rank()}}.pt")
"""


def test_popen_runs_a_script_that_stops_resumes_and_exits_cleanly(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "script.py"], env=environment, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0 and "terminate called" not in done.stderr, done.stderr
    for rank in range(2):
        assert_same(torch.load(f"{rank}.pt"), unbroken("local_sgd"))


@pytest.mark.parametrize("name", ["gossip_groups", "fedavg", "gem"])
def test_the_parent_of_forked_processes_gets_the_consensus_and_the_checkpoints_path(name):
    """Spawning takes far longer, and has its test among the continual scenarios."""
    saving = ModelCheckpoint("saved", every_n_train_steps=STEPS)
    strategy = STRATEGIES[name](workers=WORKERS, seed=0, start_method="fork")
    weights = train(strategy, devices=2, max_steps=STEPS, callbacks=[saving])
    # Lightning copies the weights into the parent's module, which is still in float32.
    torch.testing.assert_close(weights, unbroken(name), rtol=0, atol=1e-6)
    assert saved(saving.best_model_path)["global_step"] == STEPS
