"""Loaders that keep their own place, and endless ones."""

from functools import partial
from itertools import count

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import lightning_dopt as dopt
from tests.cluster.calls import recording
from tests.conformance.cases import CASES
from tests.support.processes import on_processes
from tests.support.toys import (
    MOMENTUM,
    Net,
    SaveAfterBatches,
    Stream,
    assert_same,
    fit,
    samples,
    trained,
    warnings_about,
)

pytestmark = pytest.mark.shares_processes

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
    assert numbers in (list(range(20)), [*range(9), *range(9)])
    epoch = numbers.index(0, 1) if numbers.count(0) > 1 else 8
    for name, done in {"1": 2, "3": 6, "4": 8, "epoch0": epoch, "6": epoch + 2 * (6 - (epoch + 1) // 2)}.items():
        assert seen(new_loader, resume=f"{name}.ckpt") == unbroken[done:], name
        assert READ[0] == numbers[done]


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


def test_each_process_takes_up_its_own_state_and_on_another_count_it_is_refused():
    numbers = partial(seen, Endless, devices=2, max_steps=6)
    unbroken = on_processes(2, lambda: numbers(callbacks=[SaveAfterBatches(3)]))
    assert on_processes(2, lambda: numbers(resume="3.ckpt")) == [each[3:] for each in unbroken]
    with pytest.raises(RuntimeError, match="were 2 and there are now 1.*allow_repeats"):
        numbers(devices=1, resume="3.ckpt")


def test_a_loader_that_cannot_take_the_saved_state_is_refused():
    seen(Tape, callbacks=[SaveAfterBatches(1)])
    with pytest.raises(RuntimeError, match="no `load_state_dict`"):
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


def test_an_endless_stream_that_nobody_has_split_needs_no_collective_between_exchanges():
    def run():
        launches = []

        class Counting(Noting):
            def on_train_batch_start(self, batch, batch_idx):
                launches.append(len(record.launches))

        with recording() as record:
            stream = (item(number) for number in count())
            fit(module := Counting(), dopt.LocalSGD(period=50), stream, devices=2, max_steps=9, limit_train_batches=9)
        return launches[-1] - launches[0], [step[0][0] for step in module.seen]

    assert on_processes(2, run) == [(0, list(range(0, 18, 2))), (0, list(range(1, 18, 2)))]


def own_batches(counts):
    rank = torch.distributed.get_rank()
    return [item(100 * rank + number) for number in range(counts[rank])]


class Own(IterableDataset):
    def __init__(self, counts):
        self.counts = counts

    def __iter__(self):
        return iter(own_batches(self.counts))


def test_a_split_stream_that_was_promised_to_be_endless_is_refused_when_it_ends_unless_it_may_repeat():
    def run(allow_repeats):
        strategy = dopt.LocalSGD(period=2, allow_repeats=allow_repeats, timeout=10)
        fit(module := Noting(), strategy, Own([3, 9]), devices=2, max_steps=5, limit_train_batches=5)
        return [step[0][0] for step in module.seen]

    assert "has ended" in on_processes(2, partial(run, False), check=False)[0].message
    assert on_processes(2, partial(run, True)) == [[0, 1, 2, 0, 1], [100, 101, 102, 103, 104]]


COLLECTIVES = {
    "none": None,
    "all_reduce": lambda dist: dist.all_reduce(torch.ones(1)),
    "all_to_all": lambda dist: dist.all_to_all_single(torch.ones(2), torch.ones(2)),
    "reduce_scatter": lambda dist: dist.reduce_scatter(torch.ones(1), [torch.ones(1), torch.ones(1)]),
    "under its newest name": lambda dist: getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(
        torch.ones(2), torch.ones(1)
    ),
}


@pytest.mark.parametrize("gathers", COLLECTIVES.values(), ids=COLLECTIVES)
def test_a_process_that_runs_out_sits_steps_out_unless_the_others_steps_wait_for_it(gathers):
    class Gathering(Noting):
        def training_step(self, batch, batch_idx):
            if gathers:
                gathers(torch.distributed)
            return super().training_step(batch, batch_idx)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            assert outputs["loss"].isfinite() and len(batch) == 4

    def run():
        reader = LambdaCallback(on_train_batch_end=lambda *args: args[2]["loss"] + args[3][2])
        fit(module := Gathering(), dopt.AllReduceSGD(timeout=10), Own([2, 4]), devices=2, callbacks=[reader])
        return [step[0][0] for step in module.seen]

    assert on_processes(2, run) == [[0, 1, 1, 1] if gathers else [0, 1], [100, 101, 102, 103]]


@pytest.mark.parametrize("name", CASES)
def test_every_rule_that_takes_a_stream_trains_on_its_tail_alike_on_any_layout(name):
    def run(devices):
        return trained(Net(MOMENTUM), CASES[name](), DataLoader(Stream(4 * 9), 4), devices=devices, max_epochs=2)

    try:
        alone = run(1)
    except ValueError as error:
        assert "IterableDataset" in str(error)
    else:
        assert_same(run(2), alone, 1e-3 if CASES[name]().compression else 1e-9)


def test_a_data_module_that_restores_the_streams_place_itself_is_refused():
    class Data(pl.LightningDataModule):
        start = 0

        def train_dataloader(self):
            return (item(number) for number in range(self.start, 20))

        def state_dict(self):
            return {"start": 2 * self.trainer.global_step * self.restores}

        def load_state_dict(self, state):
            self.start = state["start"]

    Data.restores = False
    unbroken = seen(Data, callbacks=[SaveAfterBatches(3)])
    assert seen(Data, resume="3.ckpt") == unbroken[6:]
    Data.restores = True
    seen(Data, callbacks=[SaveAfterBatches(3)])
    with pytest.raises(RuntimeError, match="begins with another batch"):
        seen(Data, resume="3.ckpt")


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    "strategy", [dopt.AllReduceSGD, partial(dopt.LocalSGD, period=2, partition="iid"), dopt.FedAvg, dopt.Parle]
)
def test_a_stateful_loader_gives_the_run_of_an_ordinary_one_and_keeps_its_methods(strategy, shuffle):
    class Saving(Net):
        def on_train_epoch_end(self):
            if hasattr(self.trainer.train_dataloader, "state_dict"):
                self.saved = self.trainer.train_dataloader.state_dict()

    def run(module, kind):
        return trained(module, strategy(workers=3), kind(samples(48), 4, shuffle), max_epochs=2)

    assert_same(run(module := Saving(), StatefulDataLoader), run(Net(), DataLoader))
    assert "_num_yielded" in module.saved
