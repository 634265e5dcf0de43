"""A resume gives the unbroken run's batches, and on other hosts every sample once."""

import multiprocessing
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, Dataset

from lightning_dopt import DecentralizedSGD, DiLoCo
from tests._engine.data.support import (
    INDEXED,
    LITDATA,
    LOADERS,
    SPLIT,
    UNSPLIT,
    Noting,
    Numbers,
    by_sampler,
    own_part,
    train,
    write_litdata,
)

pytestmark = pytest.mark.shares_processes

diloco = partial(DiLoCo, period=2, workers=2)


def loader_of(name, size):
    if name in LITDATA:
        write_litdata(size)
    return partial(LOADERS[name], size)


def assert_resumes(make_loader, steps, processes=1, strategy=diloco, callbacks=list, **options):
    """From each of those steps, where the run is either in its epoch or, with None, after its first."""
    names = {"save_top_k": -1, "auto_insert_metric_name": False}
    savers = [ModelCheckpoint(".", "{step}", every_n_train_steps=1, **names), ModelCheckpoint(".", "e{epoch}", **names)]
    unbroken = train(make_loader, strategy, processes, callbacks=[*callbacks(), *savers], **options)
    order = sorted({(epoch, step) for epoch, step, *_ in unbroken.batches})
    for step in steps:
        path, first = ("e0.ckpt", (1, 0)) if step is None else (f"{step}.ckpt", order[step])
        resumed = train(make_loader, strategy, processes, resume=path, callbacks=callbacks(), **options)
        assert resumed.batches == [each for each in unbroken.batches if tuple(each[:2]) >= first], step
        assert torch.equal(resumed.weight, unbroken.weight)
    return unbroken


@pytest.mark.parametrize("name", UNSPLIT | LITDATA)
def test_a_stream_resumes_in_an_epoch_before_its_tail_and_at_its_end(name):
    unbroken = assert_resumes(loader_of(name, 20), [2, 4, 5, None, 7])
    assert [unbroken.samples(epoch) for epoch in range(3)] == [list(range(20))] * 3


@pytest.mark.parametrize("name", UNSPLIT | LITDATA)
def test_a_stream_resumes_after_a_limit_has_cut_its_epoch(name):
    assert_resumes(loader_of(name, 40), [2, 3, None], limit_train_batches=3)


@pytest.mark.parametrize("name", [*SPLIT, "litdata", "torchdata"])
def test_processes_with_unequal_numbers_of_batches_train_on_all_and_resume(name):
    unbroken = assert_resumes(loader_of(name, 20), [2, 4], 2, partial(diloco, workers=3), max_epochs=2)
    assert unbroken.samples(0) == unbroken.samples(1) == list(range(20))


def test_a_generator_that_a_limit_spreads_over_epochs_goes_on_where_it_was():
    unbroken = assert_resumes(lambda: iter(torch.arange(100).split(2)), [3, None, 4], limit_train_batches=3)
    assert unbroken.samples(2) == list(range(24, 36))


@pytest.mark.parametrize("name", UNSPLIT)
def test_a_stream_that_nobody_has_split_gives_the_same_run_on_any_layout(name):
    runs = [train(loader_of(name, 20), partial(diloco, workers=3), count, max_epochs=2) for count in (1, 2)]
    assert runs[0].batches == runs[1].batches and runs[0].samples(1) == list(range(20))
    torch.testing.assert_close(runs[0].weight, runs[1].weight, rtol=0, atol=1e-9)


def over_layouts(make_loader, layouts, rule=diloco, **options):
    """Each layout is its processes, its workers, and the step at which it stops."""
    seen = train(make_loader, partial(rule, workers=layouts[0][1]), layouts[0][0], max_steps=layouts[0][2], **options)
    for processes, workers, steps in layouts[1:]:
        strategy = partial(rule, workers=workers)
        seen += train(make_loader, strategy, processes, "stop.ckpt", max_steps=steps, max_epochs=2, **options)
    return seen


@pytest.mark.parametrize("name", INDEXED | UNSPLIT | LITDATA)
def test_every_sample_is_seen_once_on_three_then_two_then_three_hosts(name):
    seen = over_layouts(loader_of(name, 48), [(3, 3, 1), (2, 2, 4), (3, 3, -1)])
    assert seen.samples(0) == seen.samples(1) == list(range(48))


def test_the_data_goes_on_where_the_workers_cannot():
    seen = over_layouts(loader_of("map-style", 48), [(1, 3, 2), (1, 2, -1)], DecentralizedSGD)
    assert seen.samples(0) == list(range(48))


@pytest.mark.parametrize("name", ["map-style", "sized", "litdata"])
@pytest.mark.parametrize(("before", "after"), [(3, 1), (1, 3)])
def test_an_epoch_that_was_begun_on_another_layout_is_validated_at_its_end(name, before, after):
    class Validating(Noting):
        def val_dataloader(self):
            return [0]

        def validation_step(self, *_):
            if self.trainer.is_global_zero:
                with open("validated", "a") as file:
                    print(self.current_epoch, self.trainer.fit_loop.batch_idx, file=file)

    seen = over_layouts(loader_of(name, 36), [(before, before, 3), (after, after, -1)], kind=Validating)
    ends = [max(each[:2] for each in seen.batches if each[0] == epoch) for epoch in (0, 1)]
    with open("validated") as file:
        assert [list(map(int, line.split())) for line in file] == ends
    assert seen.samples(0) == list(range(36))


@pytest.mark.parametrize("name", SPLIT)
def test_a_split_stream_is_refused_on_other_processes_in_mid_epoch_unless_repeats_are_allowed(name):
    make_loader = loader_of(name, 24)
    train(make_loader, diloco, 2, max_steps=2, save="middle.ckpt")
    refused = train(make_loader, diloco, 1, "middle.ckpt", check=False)
    assert "`allow_repeats=True`" in refused.error and not refused.batches
    assert train(make_loader, partial(diloco, allow_repeats=True), 1, "middle.ckpt").samples(0) == list(range(24))


@pytest.mark.parametrize("name", [*SPLIT, "litdata"])
@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2)])
def test_a_split_stream_goes_on_with_other_processes_after_an_epoch(name, before, after):
    make_loader = loader_of(name, 24)
    first = train(make_loader, diloco, before, max_epochs=1)
    second = train(make_loader, diloco, after, "stop.ckpt", max_epochs=2)
    assert first.samples(0) == second.samples(1) == list(range(24))


def test_a_distributed_sampler_goes_on_with_other_processes_and_the_users_own_slices_are_refused():
    seen = over_layouts(partial(by_sampler, 48), [(3, 6, 1), (2, 6, -1)])
    assert seen.samples(0) == list(range(48))
    sliced = partial(train, lambda: DataLoader(own_part(48), 2), diloco, use_distributed_sampler=False)
    sliced(2, max_steps=2)
    assert "`allow_repeats=True`" in sliced(1, "stop.ckpt", check=False).error


class Curriculum(Dataset):
    size, shift, transform = 16, 0, staticmethod(int)

    def __init__(self):
        self.shared = multiprocessing.Value("i", 0)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.transform(index + self.shift + self.shared.value)


def set_shift(data, epoch):
    data.shift = 100 * epoch


def switch_once(data, epoch):
    if epoch == 1:
        data.transform = lambda number: -number


def set_shared(data, epoch):
    data.shared.value = 100 * epoch


def set_length(data, epoch):
    data.size = 16 + 8 * epoch


@pytest.mark.parametrize("reloads", [0, 1])
@pytest.mark.parametrize("change", [set_shift, switch_once, set_shared, set_length])
def test_what_an_epoch_hook_does_to_the_data_is_repeated_and_nothing_else(change, reloads):
    class Teaching(Noting):
        def __init__(self, _):
            super().__init__(lambda: DataLoader(self.data, 2))
            self.data, self.epochs = Curriculum(), 0

        def on_train_epoch_start(self):
            change(self.data, self.current_epoch)
            self.epochs += 1
            self.weight.data += self.epochs
            self.trainer.optimizers[0].param_groups[0]["lr"] /= 2
            for state in self.trainer.optimizers[0].state.values():
                state["momentum_buffer"].zero_()

    unbroken = assert_resumes(None, [6, 8, 9], kind=Teaching, reload_dataloaders_every_n_epochs=reloads)
    assert unbroken.samples(2) != list(range(16))


def test_only_the_callback_that_changes_the_data_is_called_again_and_keeps_its_own_count():
    class Reshuffling(pl.Callback):
        calls = 0

        def on_train_epoch_start(self, trainer, module):
            trainer.train_dataloader.dataset.numbers = torch.randperm(16).tolist()
            self.calls += 1

        def on_train_end(self, trainer, module):
            assert self.calls == (1 if trainer.ckpt_path else 3)

    class Writing(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            with open("epochs", "a") as file:
                print(trainer.current_epoch, file=file)

    assert_resumes(lambda: DataLoader(Numbers([]), 2), [6], callbacks=lambda: [Reshuffling(), Writing()])
    with open("epochs") as file:
        assert file.read().split() == ["0", "1", "2", "2"]
