"""Between exchanges the processes have nothing to do with each other."""

import multiprocessing
import threading

import pytest
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger

import lightning_dopt as dopt
from benchmarks.chaos import STRATEGIES, Classifier, run, train, trainer_for, wait_until
from tests.cluster.calls import recording
from tests.cluster.runs import PERIODIC, before_step


@pytest.mark.parametrize("name", PERIODIC)
def test_20_steps_at_period_50_make_no_call_though_they_log_and_cross_epochs(name):
    def fit(rank):
        marks = []
        with recording() as record:

            def mark(*_):
                marks.append(len(record.calls))

            train(
                STRATEGIES[name](workers=6, period=50),
                max_steps=20,
                logger=CSVLogger("logs"),
                log_every_n_steps=1,
                callbacks=[LambdaCallback(on_train_batch_start=mark, on_train_batch_end=mark)],
            )
        return marks, record.calls

    for marks, calls in run(2, fit):
        assert len(marks) == 40 and marks[0] > 0
        assert calls[marks[0] : marks[-1]] == []


@pytest.mark.parametrize(("delay", "meetings"), [(0, [8, 16, 24]), (3, [11, 19, 24])])
def test_the_others_run_up_to_the_next_exchange_while_process_0_stands_still(delay, meetings):
    """Process 0 begins no stretch of steps until the others have reached its last step."""
    reached = multiprocessing.RawArray("i", 3)
    stretches = dict(zip([0, *meetings], meetings, strict=False))

    def hold(trainer, *_):
        reached[trainer.global_rank] = trainer.global_step + 1
        if trainer.is_global_zero and (end := stretches.get(trainer.global_step)):
            assert wait_until(lambda: min(reached[1:]) >= end, 20), f"the others stand at {reached[1:]}, not {end}"
            assert reached[1:] == [end, end]

    callbacks = [LambdaCallback(on_train_batch_start=hold)]
    run(3, lambda _: train(dopt.LocalSGD(period=8, delay=delay, workers=6), max_steps=24, callbacks=callbacks))
    assert reached[:] == [24, 24, 24]


@pytest.mark.parametrize("how", ["max_steps", "should_stop"])
def test_a_stop_in_mid_period_leaves_no_request_or_thread(how):
    """At step 5, the delayed exchange of step 4 is in flight."""
    stop = before_step(4, 1, lambda trainer: setattr(trainer, "should_stop", True))
    options = {"max_steps": 5} if how == "max_steps" else {"max_steps": 200, "callbacks": [stop]}

    def fits(rank):
        steps = {}
        for name in STRATEGIES:
            threads, trainer = set(threading.enumerate()), trainer_for(name, **options)
            with recording() as record:
                trainer.fit(Classifier())
            assert {call.waits for call in record.calls} == {1}, name
            assert set(threading.enumerate()) <= threads, name
            steps[name] = trainer.global_step
        return steps

    first, second = run(2, fits)
    assert first == second
    assert all(5 <= step < 20 for step in first.values()), first
