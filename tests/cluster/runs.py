"""What the cluster tests share. The model, the strategies and the forked jobs are the chaos script's."""

import contextlib
import functools
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from benchmarks.chaos import Job, run, train
from benchmarks.hosts import missing_requirement

ROOT = Path(__file__).parents[2]
STEPS = 16
PERIODIC = ["gossip", "local_sgd", "diloco", "elastic", "parle"]

needs_hosts = pytest.mark.skipif(missing_requirement() is not None, reason=str(missing_requirement()))


@functools.cache
def unbroken(name):
    """The weights after `STEPS` steps on one process that nothing disturbs."""
    return run(1, lambda _: train(name, max_steps=STEPS))[0]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9)


def before_step(step, rank, action):
    """A callback that calls `action(trainer)` on one process, once `step` steps are done."""

    def hook(trainer, *_):
        if (trainer.global_step, trainer.global_rank) == (step, rank):
            action(trainer)

    return LambdaCallback(on_train_batch_start=hook)


def send_self(signal):
    return lambda *_: os.kill(os.getpid(), signal)


def outcomes_of(count, function):
    with Job(count, function) as job:
        return job.wait()


def side_by_side(count, function, cases, ranks):
    """A job of `function(case, rank)` for each case, all at once, so that they sit out their timeouts together."""
    with contextlib.ExitStack() as stack:
        jobs = {case: stack.enter_context(Job(count, functools.partial(function, case))) for case in cases}
        return {case: job.wait(ranks(case)) for case, job in jobs.items()}


def run_script(argv):
    """Run a script in this process, which has the imports loaded already."""
    sys.argv = [str(word) for word in argv]
    runpy.run_path(sys.argv[0], run_name="__main__")


def saved(path):
    return torch.load(path, weights_only=True)
