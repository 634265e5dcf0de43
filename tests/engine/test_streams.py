"""Loaders that keep their own place, and endless ones."""

from functools import partial
from itertools import count

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import lightning_dopt as dopt
from tests.cluster.calls import recording
from tests.engine.toys import Net, SaveAfterBatches, assert_same, fit, samples, trained, warnings_about
from tests.support.processes import on_processes

INPUTS, TARGETS = samples(4).tensors
READ = []


def item(number):
    READ.append(number)
    return INPUTS, TARGETS, torch.tensor(number), torch.rand(())


class Tape(IterableDataset):
    """Batches numbered 0, 1, 2, ..., eight to an epoch. Each epoch goes on where the last one ended."""

    place = 0

    def __iter__(self):
        for number in range(self.place, self.place // 8 * 8 + 8):
            self.place = number + 1
            yield item(number)

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class SizedTape(Tape):
    def __len__(self):
        return 8


class Loop(IterableDataset):
    """Batches 0 to 8 in every epoch. A loaded state holds for the next iteration only."""

    state, start = None, 0

    def __iter__(self):
        self.state, self.start = {"place": self.start}, 0
        while self.state["place"] < 9:
            self.state["place"] += 1
            yield item(self.state["place"] - 1)

    def state_dict(self):
        return self.state  # not a copy

    def load_state_dict(self, state):
        self.start = state["place"]


class Noting(Net):
    def __init__(self):
        super().__init__(noisy=True)
        self.seen = []

    def training_step(self, batch, batch_idx):
        if torch.is_grad_enabled():
            batches = batch.values() if isinstance(batch, dict) else [batch]
            self.seen.append([(int(each[2]), float(each[3])) for each in batches])
        return self.loss((INPUTS, TARGETS))


def seen(new_loader, **options):
    READ.clear()
    fit(module := Noting(), dopt.LocalSGD(workers=2, period=2), new_loader(), **{"max_steps": 10} | options)
    return module.seen


LOADERS = {
    "sized": SizedTape,
    "unsized": Tape,
    "restarting": Loop,
    "in a DataLoader": lambda: DataLoader(Tape(), batch_size=None),
    "torchdata": lambda: StatefulDataLoader(Tape(), batch_size=None),
    "torchdata, sized": lambda: StatefulDataLoader(SizedTape(), batch_size=None),
    "torchdata, restarting": lambda: StatefulDataLoader(Loop(), batch_size=None),
}


@pytest.mark.parametrize("new_loader", LOADERS.values(), ids=LOADERS)
def test_a_stream_resumes_from_its_state_at_any_step_without_reading_anything_twice(new_loader):
    at_epoch_end = ModelCheckpoint(".", "epoch{epoch}", save_top_k=-1, auto_insert_metric_name=False)
    unbroken = seen(new_loader, callbacks=[SaveAfterBatches(1, 3, 4, 6), at_epoch_end])
    numbers = [step[0][0] for step in unbroken]
    assert numbers in (list(range(20)), [*range(8), *range(8), *range(4)])
    for name, step in {"1": 1, "3": 3, "4": 4, "epoch0": 4, "6": 6}.items():
        assert seen(new_loader, resume=f"{name}.ckpt") == unbroken[2 * step :], name
        assert READ[0] == numbers[2 * step] or (READ[:2], step) == ([8, 0], 4)


def test_a_loaders_processes_resume_too():
    def numbers(**options):
        steps = seen(lambda: StatefulDataLoader(Loop(), batch_size=None, num_workers=1), max_steps=6, **options)
        return [step[0][0] for step in steps]

    unbroken = numbers(callbacks=[SaveAfterBatches(2)])
    assert numbers(resume="2.ckpt") == unbroken[4:]


def test_a_save_after_fit_has_the_state_from_before_the_look_ahead():
    seen(Tape, max_steps=2, save="end.ckpt")
    assert [step[0][0] for step in seen(Tape, resume="end.ckpt")] == list(range(4, 20))


@pytest.mark.parametrize("mode", ["min_size", "max_size_cycle"])
def test_streams_that_are_combined_resume_exactly(mode):
    def combined():
        return CombinedLoader({"a": Tape(), "b": Loop()}, mode)

    unbroken = seen(combined, callbacks=[SaveAfterBatches(2, 6)])
    assert [seen(combined, resume=f"{step}.ckpt") for step in (2, 6)] == [unbroken[4:], unbroken[12:]]


@pytest.mark.parametrize("name", ["unsized", "torchdata"])
def test_reading_the_stream_for_another_purpose_does_not_move_it(name):
    callbacks = [dopt.BatchNormRecalibration(2), SaveAfterBatches(1, 3)]
    assert seen(LOADERS[name], callbacks=callbacks) == (unbroken := seen(LOADERS[name]))
    assert seen(LOADERS[name], resume="3.ckpt") == unbroken[6:]


class Endless(Tape):
    """Process r gives 1000 r, 1000 r + 1, ..."""

    def __iter__(self):
        for self.place in count(self.place + 1):  # noqa: B020
            yield item(
                1000 * (torch.distributed.get_rank() if torch.distributed.is_initialized() else 0) + self.place - 1
            )


def test_each_process_takes_up_its_own_state_and_on_another_count_a_warning_says_where_they_restart():
    numbers = partial(seen, Endless, devices=2, max_steps=6)
    unbroken = on_processes(2, lambda: numbers(callbacks=[SaveAfterBatches(3)]))
    assert on_processes(2, lambda: numbers(resume="3.ckpt")) == [each[3:] for each in unbroken]
    with pytest.warns(UserWarning, match="2 processes, not 1.*from its beginning"):
        assert [step[0][0] for step in numbers(devices=1, resume="3.ckpt")] == list(range(6))


def test_a_loader_that_cannot_take_the_saved_state_is_warned_of():
    seen(Tape, callbacks=[SaveAfterBatches(1)])
    with pytest.warns(UserWarning, match="no `load_state_dict`"):
        seen(lambda: (item(number) for number in range(8)), max_steps=4, resume="1.ckpt")


def test_a_map_style_loader_with_a_state_keeps_its_plan():
    def run(**options):
        return trained(Net(), dopt.LocalSGD(workers=2, period=2), StatefulDataLoader(samples(48), 4, True), **options)

    assert_same(run(max_epochs=2, callbacks=[SaveAfterBatches(8)]), run(max_epochs=2, resume="8.ckpt"))


@pytest.mark.parametrize(("limit", "quiet"), [(20, True), (1.0, False)])
def test_an_endless_stream_needs_no_collective_between_exchanges_if_its_epoch_outlasts_the_run(limit, quiet):
    def run():
        launches = []

        class Counting(Noting):
            def on_train_batch_start(self, batch, batch_idx):
                launches.append(len(record.launches))

        with recording() as record, warnings_about("agreement") as found:
            fit(Counting(), dopt.LocalSGD(period=50), Endless(), devices=2, max_steps=20, limit_train_batches=limit)
        return launches[-1] == launches[0], not found

    assert on_processes(2, run)[0] == (quiet, quiet)
