"""SIGTERM, and the chaos script."""

import multiprocessing
import os
import signal
import time
from datetime import timedelta

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

import lightning_dopt as dopt
from benchmarks.chaos import STRATEGIES, Classifier, play, train, wait_until
from benchmarks.chaos import run as run_on
from lightning_dopt._engine.comm import agreement
from tests.cluster.runs import STEPS, assert_same, before_step, outcomes_of, saved, send_self, unbroken
from tests.support.processes import on_processes
from tests.support.toys import Net, fit


def stop_and_save(processes, strategy, *callbacks, model=None, steps=STEPS):
    """Returns the step at which all processes stopped and saved."""
    reached = multiprocessing.RawArray("i", processes)

    def note(trainer, *_):
        reached[trainer.global_rank] = trainer.global_step

    saving = ModelCheckpoint("saved", save_last=True, save_on_exception=True, every_n_train_steps=1000)
    callbacks = [*callbacks, saving, LambdaCallback(on_train_batch_end=note)]
    for outcome in outcomes_of(processes, lambda _: train(strategy, model, max_steps=steps, callbacks=callbacks)):
        assert outcome.raised(SIGTERMException), outcome
    step = saved("saved/last.ckpt")["global_step"]
    assert reached[:] == [step] * processes
    return step


@pytest.mark.parametrize(("name", "victim"), [(name, index % 3) for index, name in enumerate(STRATEGIES)])
def test_sigterm_to_any_one_process_stops_all_at_one_step_and_the_checkpoint_resumes_exactly(name, victim):
    step = stop_and_save(3, name, before_step(5, victim, send_self(signal.SIGTERM)))
    assert 5 <= step < STEPS
    assert_same(train(name, resume="saved/last.ckpt", max_steps=STEPS), unbroken(name))


def test_a_process_that_lags_behind_catches_up_before_it_stops():
    """Process 1 gets the signal after step 2, when process 0 has done 7. No exchange is near."""
    ahead = multiprocessing.RawValue("b", False)

    def lag(_):
        assert wait_until(lambda: ahead.value, 30)
        signal.raise_signal(signal.SIGTERM)

    def strategy():
        return dopt.LocalSGD(period=500, workers=4, seed=0)

    callbacks = before_step(7, 0, lambda _: setattr(ahead, "value", True)), before_step(2, 1, lag)
    step = stop_and_save(2, strategy(), *callbacks, steps=1000)
    assert 7 <= step < 500
    assert_same(train(strategy(), resume="saved/last.ckpt", max_steps=step + 3), train(strategy(), max_steps=step + 3))


def test_sigterm_inside_a_step_takes_effect_at_its_end():
    class Signalled(Classifier):
        def on_before_backward(self, loss):
            if (self.global_step, self.trainer.strategy.current_worker) == (5, 4):
                signal.raise_signal(signal.SIGTERM)

    assert stop_and_save(2, "gossip", model=Signalled()) >= 6
    assert_same(train("gossip", resume="saved/last.ckpt", max_steps=STEPS), unbroken("gossip"))


@pytest.mark.parametrize(
    ("name", "sent", "seed"),
    [("gossip", signal.SIGKILL, 1), ("local_sgd", signal.SIGTERM, 2), ("fedavg", signal.SIGINT, 3)],
)
def test_a_signal_at_a_random_moment_costs_only_a_restart(name, sent, seed):
    _, distance = play(name, sent, seed)
    assert distance < 1e-9


def test_the_listener_for_a_stop_outlives_the_stores_longest_wait(monkeypatch):
    monkeypatch.setattr(agreement, "_FOREVER", timedelta(seconds=0.05))
    callbacks = before_step(2, 0, lambda _: time.sleep(0.3)), before_step(5, 1, send_self(signal.SIGTERM))
    assert 5 <= stop_and_save(2, "local_sgd", *callbacks) < STEPS


def test_the_keys_in_the_store_do_not_grow_with_the_saves():
    def run(_):
        counts = []

        def count(trainer, *_):
            trainer.save_checkpoint("now.ckpt")
            trainer.strategy.barrier()
            counts.append(torch.distributed.distributed_c10d._get_default_store().num_keys())
            trainer.strategy.barrier()

        train("gossip", max_steps=8, callbacks=[LambdaCallback(on_train_batch_end=count)])
        return counts

    counts = run_on(2, run)[0]
    assert counts[-1] == counts[2]


@pytest.mark.parametrize(
    ("restarts", "victims", "status"), [("5", [1], 75), ("5", [0, 1], None), ("0", [1], None)], ids=str
)
def test_the_status_asks_torchrun_for_a_restart_only_if_some_hosts_stay(restarts, victims, status):
    def run():
        rank = os.environ["LOCAL_RANK"]
        os.environ.update(TORCHELASTIC_MAX_RESTARTS=restarts, NODE_RANK=rank, LOCAL_RANK="0")
        callbacks = [before_step(3, victim, send_self(signal.SIGTERM)) for victim in victims]
        with pytest.raises(SIGTERMException) as stopped:
            fit(Net(), dopt.AllReduceSGD(), num_nodes=2, callbacks=callbacks)
        return stopped.value.code

    assert on_processes(2, run) == [status, status]
