"""Neither the processes, nor a break, nor looking at the model changes the result."""

import copy
from functools import cache

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lightning_dopt import load_workers
from tests.conformance.cases import WORKERS, every_case, every_rule
from tests.support.processes import on_processes
from tests.support.toys import (
    ADAM,
    Net,
    SaveAfterBatches,
    Scored,
    assert_same,
    distance,
    fit,
    loader,
    samples,
    score,
    state_of,
    trained,
)

pytestmark = pytest.mark.shares_processes


def train(case, module=None, **options):
    """With dropout, BatchNorm, Adam, shuffling and a scheduler. An epoch is 7 batches and 4 updates."""
    module = module or Net(ADAM, noisy=True, decay=0.9)
    options = {"max_epochs": 4 if case.in_rounds else 2, "accumulate_grad_batches": 2} | options
    fit(module, case(), loader(WORKERS * 4 * 7, shuffle=True), **options)
    return state_of(module)


@cache
def unbroken(case):
    return train(case)


@every_case
def test_neither_the_layout_nor_a_resume_on_other_process_counts_changes_the_result(case):
    expected = train(case, save="one.ckpt")
    assert distance(expected, state_of(Net(noisy=True))) > 0.01

    # Batch 3 is in mid-accumulation and mid-round, 6 starts an exchange and 7 ends the epoch. At 8 the exchange is
    # still in flight, in mid-accumulation. At 11 a second one has started.
    breaks = (1, 3) if case.in_rounds else (3, 6, 7, 8, 11)
    at_epoch_end = ModelCheckpoint(".", "{epoch}", save_top_k=-1, auto_insert_metric_name=False)
    saving = {"callbacks": [SaveAfterBatches(*breaks), at_epoch_end], "save": "three.ckpt"}
    on_three = on_processes(3, lambda: train(case, devices=3, **saving))
    assert_same(on_three, [expected] * 3, case.tolerance)
    assert len(workers := load_workers("one.ckpt")) == WORKERS
    assert_same(load_workers("three.ckpt"), workers, case.tolerance)

    first, *later = breaks
    resumed = {count: train(case, resume=f"{count}.ckpt") for count in (0, *later)}
    resumed["on two"] = on_processes(2, lambda: train(case, devices=2, resume=f"{breaks[-2]}.ckpt"))[0]
    resumed[first] = train(case, resume=f"{first}.ckpt", callbacks=[SaveAfterBatches(2)])
    assert_same(resumed, dict.fromkeys(resumed, on_three[0]), case.tolerance)
    assert_same(train(case, resume="2.ckpt"), resumed[first])  # a resumed run can be broken again


@every_case
def test_validating_logging_and_saving_leave_training_unchanged(case):
    looking = {
        "validation": loader(8),
        "num_sanity_val_steps": 1,
        "val_check_interval": 1.0 if case.in_rounds else 3,
        "logger": CSVLogger("."),
        "log_every_n_steps": 1,
        "callbacks": [SaveAfterBatches(1, 3, 6, 8)],
    }
    assert_same(train(case, Scored(ADAM, noisy=True, decay=0.9), **looking), unbroken(case))


@every_rule
def test_validation_the_checkpoint_and_the_module_hold_one_model(case):
    module, reloaded = Scored(ADAM, noisy=True), Net(noisy=True)
    trainer = fit(module, case(), loader(WORKERS * 4 * 5), loader(10), save="end.ckpt")

    reloaded.load_state_dict(torch.load("end.ckpt", weights_only=True)["state_dict"])
    assert_same(state_of(reloaded), state_of(module))
    assert trainer.callback_metrics["val_loss"].item() == pytest.approx(score(reloaded, samples(10)), rel=1e-6)


@every_rule
def test_a_strategy_can_be_copied_and_given_to_a_second_trainer(case):
    strategy = case()
    before = copy.deepcopy(strategy)
    first = trained(Net(noisy=True), strategy)
    after = copy.deepcopy(strategy)
    second = trained(Net(noisy=True), strategy)

    assert_same(trained(Net(noisy=True), before), first)
    assert_same(trained(Net(noisy=True), after), second)
    assert (distance(first, second) > 0) == case.remembers  # to GEM, the second fit is a further task


@every_case
def test_a_model_longer_than_one_chunk_of_the_arithmetic_trains_alike(case, monkeypatch):
    whole = unbroken(case)
    for module in ("_engine.exchanges.mixing", "_engine.comm.sums", "vector", "projection"):
        monkeypatch.setattr(f"lightning_dopt.{module}.chunk_width", lambda *_, **__: 24)
    assert sum(parameter.numel() for parameter in Net().parameters()) > 24
    assert_same(train(case), whole, 1e-12)
