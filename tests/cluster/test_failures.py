"""A process fails: the others say so in bounded time, and the last good checkpoint stays good."""

import multiprocessing
import re
import resource
import signal
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger

from benchmarks.chaos import GRACE, STRATEGIES, Classifier, Job, checkpoints, run, train
from tests.cluster.runs import (
    PERIODIC,
    STEPS,
    assert_same,
    before_step,
    outcomes_of,
    saved,
    send_self,
    side_by_side,
    unbroken,
)

TIMEOUT = 8


def fail(_):
    raise KeyError("the module's own error")


def stamped(clock, action):
    def act(trainer):
        clock.value = time.monotonic()
        action(trainer)

    return act


def assert_names_the_loss(outcome, peer=None):
    """The fault comes after step 7, and is noticed at the next exchange or save, which is by step 12."""
    assert outcome.raised(RuntimeError), outcome
    step = re.search(r"step (\d+)", outcome.message)
    assert step and 6 <= int(step[1]) <= 12, outcome.trace
    assert peer is None or re.search(rf"process(es)? \[?{peer}", outcome.message), outcome.trace


@pytest.mark.parametrize(("name", "victim"), [(name, index % 2) for index, name in enumerate(STRATEGIES)])
def test_a_lost_process_ends_the_other_at_once_and_costs_only_a_restart(name, victim):
    """Process 0 is killed, or process 1 raises."""
    fault = fail if victim else send_self(signal.SIGKILL)
    clock = multiprocessing.RawValue("d")
    callbacks = [checkpoints("saved"), before_step(7, victim, stamped(clock, fault))]
    outcomes = outcomes_of(2, lambda _: train(name, max_steps=STEPS, callbacks=callbacks))

    assert_names_the_loss(outcomes[1 - victim], victim)
    assert outcomes[1 - victim].at - clock.value < GRACE
    assert outcomes[victim].error is (KeyError if fault is fail else None)
    assert_same(train(name, resume="saved/last.ckpt", max_steps=STEPS), unbroken(name))


def test_the_loss_reaches_processes_that_are_not_its_neighbours():
    kill = before_step(7, 2, send_self(signal.SIGKILL))
    ring = STRATEGIES["gossip_groups"](workers=5, group_size=1, timeout=600)
    outcomes = outcomes_of(5, lambda _: train(ring, callbacks=[kill]))
    for rank in (0, 1, 3, 4):
        assert outcomes[rank].raised(RuntimeError) and "step" in outcomes[rank].message, outcomes[rank]
    assert any("with process 2" in outcomes[rank].message for rank in (1, 3))


def test_a_stalled_process_ends_the_other_within_the_timeout():
    """Process 0 also serves the store, which stalls with it."""
    victims = dict(zip(STRATEGIES, cycle([1, 0])))
    clocks = {name: multiprocessing.RawValue("d") for name in STRATEGIES}

    def fit(name, rank):
        stall = before_step(7, victims[name], stamped(clocks[name], send_self(signal.SIGSTOP)))
        train(name, timeout=TIMEOUT, callbacks=[checkpoints(name), stall])

    for name, [outcome] in side_by_side(2, fit, STRATEGIES, lambda name: [1 - victims[name]]).items():
        assert_names_the_loss(outcome, victims[name])
        assert outcome.at - clocks[name].value < TIMEOUT + GRACE, name


def test_a_save_on_process_0_alone_fails_in_bounded_time_and_says_that_all_must_call_it():
    clocks = {name: multiprocessing.RawValue("d") for name in ("allreduce", "gossip", "local_sgd", "fedavg")}

    def fit(name, rank):
        save = before_step(5, 0, stamped(clocks[name], lambda trainer: trainer.save_checkpoint(f"{name}.ckpt")))
        train(name, timeout=TIMEOUT, callbacks=[save])

    for name, (first, second) in side_by_side(2, fit, clocks, lambda _: [0, 1]).items():
        assert re.search(r"(all|every) process", first.message, re.IGNORECASE), first.trace
        assert "save_checkpoint" in first.message
        assert second.raised(RuntimeError)
        assert max(first.at, second.at) - clocks[name].value < TIMEOUT + GRACE, name
        assert not Path(f"{name}.ckpt").exists()


def die_in_the_next_write_to(folder):
    """The kernel kills this process once a file that it opens in `folder` has 1,000 bytes."""

    def audit(event, details):
        if event == "open" and "w" in (details[1] or "") and str(folder) in str(details[0]):
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    sys.addaudithook(audit)


def test_a_kill_while_the_file_is_written_leaves_the_last_checkpoint(tmp_path):
    """As on a cluster, temporary files and checkpoints are on different file systems: no rename between them."""
    path = tmp_path / "saved" / "last.ckpt"

    def save(trainer, *_):
        if trainer.global_step == 6 and trainer.is_global_zero:
            die_in_the_next_write_to(path.parent)
        if trainer.global_step in (3, 6):
            trainer.save_checkpoint(path)

    def fit(rank):
        tempfile.tempdir = elsewhere
        train("local_sgd", max_steps=STEPS, callbacks=[LambdaCallback(on_train_batch_end=save)])

    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere, Job(2, fit) as job:
        job.wait()
    assert job.processes[0].exitcode == -signal.SIGXFSZ
    assert list(path.parent.glob("*.ckpt")) == [path]
    assert saved(path)["global_step"] == 3
    assert_same(train("local_sgd", resume=path, max_steps=STEPS), unbroken("local_sgd"))


@pytest.mark.parametrize("victim", [0, 2])
def test_a_kill_while_the_workers_are_gathered_leaves_an_exact_checkpoint(victim):
    def kill(trainer, *_):
        if (trainer.global_step, trainer.global_rank) == (9, victim):
            signal.raise_signal(signal.SIGKILL)

    callbacks = [checkpoints("saved"), LambdaCallback(on_save_checkpoint=kill)]
    outcomes = outcomes_of(3, lambda _: train("local_sgd", max_steps=STEPS, callbacks=callbacks))
    assert_names_the_loss(outcomes[1])
    assert saved("saved/last.ckpt")["global_step"] == 6
    assert_same(
        run(2, lambda _: train("local_sgd", resume="saved/last.ckpt", max_steps=STEPS))[0], unbroken("local_sgd")
    )


class Diverging(Classifier):
    """Worker 4's weights turn NaN in the sixth step."""

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return loss * torch.nan if (self.global_step, self.trainer.strategy.current_worker) == (5, 4) else loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.net(batch[0]).mean())

    def val_dataloader(self):
        return self.train_dataloader()


@pytest.mark.parametrize(
    ("name", "look"), list(zip([*PERIODIC, "allreduce", "fedavg", "gem"], cycle(["log", "validation", "save"])))
)
def test_nan_weights_are_an_error_by_the_next_look_that_names_the_step_and_the_worker(name, look):
    options = {"limit_val_batches": 0, "num_sanity_val_steps": 0, "log_every_n_steps": 1000} | {
        "log": {"logger": CSVLogger("logs"), "log_every_n_steps": 6},
        "validation": {"limit_val_batches": 1, "val_check_interval": 6, "check_val_every_n_epoch": None},
        "save": {"callbacks": [checkpoints("saved", save_on_train_epoch_end=False)]},  # Lightning 2.5 saves there too
    }[look]
    everyone = {"workers_per_round": None} if name == "fedavg" else {}
    outcomes = outcomes_of(2, lambda _: train(STRATEGIES[name](workers=6, **everyone), Diverging(), **options))

    assert all(outcome.raised(RuntimeError) for outcome in outcomes), outcomes
    message = outcomes[1].message
    assert re.search("NaN|finite", message) and re.search(r"step [56]\b", message), outcomes[1].trace
    if name in PERIODIC:
        assert re.search(r"workers? \[?4\b", message), message
    if look == "save":
        last = saved("saved/last.ckpt")
        assert last["global_step"] == 3
        assert all(tensor.isfinite().all() for tensor in last["state_dict"].values())
