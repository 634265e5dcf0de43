"""A checkpoint does not care who was sharded, when it is saved or when it is loaded."""

from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor

import lightning_dopt as dopt
from lightning_dopt._plain import leaves
from tests._engine.sharded.support import (
    Awkward,
    Blocks,
    Case,
    Trusting,
    assert_same_as,
    results_of_calls,
    whole_state,
)
from tests.support.processes import on_processes
from tests.support.toys import SaveAfterBatches, assert_same, fit, loader, state_of
from tests.support.training import quiet_trainer

diloco = partial(dopt.DiLoCo, period=4, group_size=2)
accumulating = partial(dict, accumulate_grad_batches=2, max_steps=4)
# Each with the batch after which it saves: in flight, in the warm-up, and in the middle of a step.
CASES = {
    "delay": (Case(partial(diloco, delay=1, fragments=2, compression="int4"), Awkward), 4),
    "local": (Case(partial(diloco, delay=2, compression="int8", checkpoints="local"), Awkward), 5),
    "warm-up": (Case(partial(diloco, warmup_steps=2, period=2, checkpoints="local")), 1),
    "outer": (Case(partial(diloco, period=2, outer_optimizer=Trusting)), 3),
    "mid-step": (Case(partial(dopt.DecentralizedSGD, group_size=2), Awkward, accumulating), 3),
    "all-reduce": (Case(partial(dopt.AllReduceSGD, checkpoints="local"), Awkward, accumulating), 3),
}


class SaveAs(SaveAfterBatches):
    def __init__(self, path, count):
        super().__init__()
        self.path, self.count = path, count

    def on_train_batch_end(self, trainer, *_):
        self.seen += 1
        if self.seen == self.count:
            trainer.save_checkpoint(self.path)


@pytest.mark.parametrize("names", [list(CASES)[:3], list(CASES)[3:]], ids=" ".join)
def test_a_run_resumes_exactly_with_or_without_shards(names):
    expected, calls = {}, {}
    for name in names:
        case, batch = CASES[name]
        expected[name] = case.run(4, 1, False, callbacks=[SaveAs(f"whole/{name}.ckpt", batch)])
        calls[name, "saving"] = partial(case.run, 4, 4, True, callbacks=[SaveAs(f"sharded/{name}.ckpt", batch)])
        for folder in ("whole", "sharded"):
            calls[name, folder] = partial(case.run, 4, 4, True, resume=f"{folder}/{name}.ckpt")
    for (name, what), weights in results_of_calls(4, calls)[3].items():
        assert_same_as(f"{name}, {what}", weights, expected[name])
    for name in names:
        assert_same_as(name, CASES[name][0].run(4, 1, False, resume=f"sharded/{name}.ckpt"), expected[name])
        saved = [torch.load(f"{folder}/{name}.ckpt", weights_only=True) for folder in ("sharded", "whole")]
        assert {type(each) for each in saved[0]["state_dict"].values()} == {Tensor}
        assert_same(saved[0]["state_dict"], saved[1]["state_dict"], 1e-9)
        assert_same(*(dopt.load_workers(f"{folder}/{name}.ckpt") for folder in ("sharded", "whole")), 1e-9)


@pytest.mark.parametrize("checkpoints", ["gathered", "local"])
@pytest.mark.filterwarnings("ignore:The run does not go on")
def test_groups_go_on_with_another_number_of_shards(checkpoints):
    """All members of a group have the same data, so their number makes no difference."""

    def run(kind, processes, **options):
        strategy = kind(partition="replicate", shard=True, checkpoints=checkpoints, seed=0)
        module = Blocks()
        fit(module, strategy, loader(4), devices=processes, **options)
        return whole_state(module)

    def diloco_of(size):
        return partial(dopt.DiLoCo, period=2, delay=1, group_size=size)

    def first():
        for name, kind in (("diloco", diloco_of(2)), ("all-reduce", dopt.AllReduceSGD)):
            run(kind, 4, max_steps=4, save=f"{name}.ckpt")
            yield run(kind, 4, max_steps=7)

    def second():
        for name, kind in (("diloco", diloco_of(1)), ("all-reduce", dopt.AllReduceSGD)):
            yield run(partial(kind, workers=2), 2, max_steps=7, resume=f"{name}.ckpt")

    unbroken = on_processes(4, lambda: list(first()))[0]
    assert_same(on_processes(2, lambda: list(second()))[0], unbroken, 1e-9)


def test_each_process_writes_only_its_own_shards():
    def run():
        saving = ModelCheckpoint("saved", every_n_train_steps=4)
        fit(Blocks(), diloco(shard=True, checkpoints="local"), devices=4, max_steps=4, callbacks=[saving])

    on_processes(4, run)
    model = sum(weight.numel() for weight in Blocks().parameters())
    files = sorted(Path("saved").glob("*.workers/*.pt"))
    assert len(files) == 4
    for file in files:
        numbers = sum(leaf.numel() for _, leaf in leaves(torch.load(file)) if isinstance(leaf, Tensor))
        assert numbers / model == pytest.approx(3 / 2, rel=0.05)  # weights and Adam's two moments


def test_a_forked_run_gives_its_parent_the_whole_model_and_a_checkpoint():
    module, unsharded = Awkward(), Awkward()
    strategy = partial(dopt.DiLoCo, period=2, group_size=2, workers=2, seed=0)
    fit(module, strategy(shard=True, start_method="fork"), devices=2, max_steps=3, save="parent.ckpt")
    fit(unsharded, strategy(), max_steps=3)
    assert_same(state_of(module), state_of(unsharded), 1e-9)
    fit(module, strategy(), max_steps=5, resume="parent.ckpt")
    fit(unsharded := Awkward(), strategy(), max_steps=5)
    assert_same(state_of(module), state_of(unsharded), 1e-9)


def test_a_sharded_module_goes_on_to_a_validation_and_a_second_fit():
    def run(devices):
        module = Blocks()
        strategy = partial(dopt.AllReduceSGD, workers=2, shard=devices > 1, seed=0)
        fit(module, strategy(), devices=devices, max_steps=2, save="first.ckpt")
        fit(module, strategy(), devices=devices, max_steps=2)
        trainer = quiet_trainer(strategy(), devices)
        scores = [trainer.validate(module, loader(16), path, verbose=False)[0] for path in (None, "first.ckpt")]
        return torch.tensor([each["val_loss"] for each in scores])

    scores = run(1)
    assert scores[0] != scores[1]
    assert_same(on_processes(2, partial(run, 2))[0], scores, 1e-6)
