"""Tasks, the episodic memory, and what replay must leave alone."""

from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset
from torchmetrics import SumMetric

from lightning_dopt import AGEM, GEM, AllReduceSGD, EpisodicMemory, GradientProjection
from tests.strategies.problem import BATCH, PLAIN_SGD, Regression, assert_same, flat, samples, weights_of
from tests.support.processes import first_of
from tests.support.training import quiet_trainer

pytestmark = [pytest.mark.shares_processes, pytest.mark.slow]

TASKS = [samples(18, seed) for seed in range(3)]


class Steady(Regression):
    """No optimizer state and no schedule, so that where one `fit` ends makes no difference."""

    def __init__(self, batch_norm=False):
        super().__init__(PLAIN_SGD, batch_norm)
        self.lr = 0.2

    def configure_optimizers(self):
        return PLAIN_SGD(self.parameters(), lr=self.lr)


def trainer_for(memory, devices=1, kind=GEM, strategy=None, **options):
    strategy = kind(**{"memory": memory, "workers": 3, "seed": 0} | (strategy or {}))
    return quiet_trainer(strategy, devices, **{"precision": "64-true", "max_epochs": 1} | options)


def learn(model, memory, tasks, **options):
    for task in tasks:
        trainer = trainer_for(memory, **options)
        trainer.fit(model, DataLoader(task, batch_size=BATCH))
    return trainer


def unbroken():
    model, memory = Steady(), EpisodicMemory(per_task=5)
    learn(model, memory, TASKS)
    return flat(model), memory.tasks


def test_the_memory_comes_back_from_forked_processes():
    model, memory = Steady(), EpisodicMemory(per_task=5)
    learn(model, memory, TASKS, devices=2, strategy={"start_method": "fork"})
    assert_same((flat(model), memory.tasks), unbroken(), 1e-8)


def test_the_memory_reaches_spawned_processes_and_comes_back():
    model, memory = Steady(), EpisodicMemory(per_task=5)
    learn(model, memory, TASKS[:2])
    learn(model, memory, TASKS[2:], devices=2, strategy={"start_method": "spawn"})
    assert_same((flat(model), memory.tasks), unbroken(), 1e-8)


def resumed(checkpoint, processes):
    def run():
        model, memory = Steady(), EpisodicMemory(per_task=5)
        trainer_for(memory, processes).fit(model, DataLoader(TASKS[2], batch_size=BATCH), ckpt_path=checkpoint)
        return flat(model), memory.tasks

    return first_of(processes, run)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_resume_in_the_third_task_brings_the_memory_back(processes):
    model, memory = Steady(), EpisodicMemory(per_task=5)
    learn(model, memory, TASKS[:2])
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    learn(model, memory, TASKS[2:], callbacks=[saver], enable_checkpointing=True)
    torch.load("step=1.ckpt", weights_only=True)
    assert_same(resumed("step=1.ckpt", processes), unbroken(), 1e-8)


def test_resuming_a_finished_task_with_other_data_starts_the_next():
    learn(Steady(), EpisodicMemory(per_task=5), TASKS[:2]).save_checkpoint("two.ckpt")
    memory = EpisodicMemory(per_task=5)
    trainer_for(memory, max_epochs=2).fit(Steady(), DataLoader(TASKS[2], batch_size=BATCH), ckpt_path="two.ckpt")
    assert len(memory) == 3
    assert_same(memory.tasks[:2], unbroken()[1][:2])


def test_a_second_task_on_a_spent_trainer_is_refused():
    model, memory = Steady(), EpisodicMemory()
    trainer = learn(model, memory, TASKS[:1])
    with pytest.raises(RuntimeError, match="new Trainer"):
        trainer.fit(model, DataLoader(TASKS[1], batch_size=BATCH))
    assert len(memory) == 1


class Interruption(pl.Callback):
    def on_train_batch_end(self, *_):
        raise ZeroDivisionError


def test_neither_an_interrupted_fit_nor_the_tuners_is_a_task():
    memory = EpisodicMemory()
    with pytest.raises(ZeroDivisionError):
        learn(Steady(), memory, TASKS[:1], callbacks=[Interruption()])
    Tuner(trainer_for(memory)).lr_find(
        Steady(), DataLoader(TASKS[0], batch_size=BATCH), num_training=3, update_attr=False
    )
    assert len(memory) == 0


class Curriculum(pl.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(TASKS[self.trainer.current_epoch // 2], batch_size=BATCH)


@pytest.mark.parametrize("kind", [GEM, AGEM])
def test_epochs_per_task_equals_one_fit_per_task(kind):
    fixed = {"partition": [list(range(k, 18, 3)) for k in range(3)]}
    one_fit, several, memory = Steady(), Steady(), EpisodicMemory(per_task=36)
    options = {"max_epochs": 6, "reload_dataloaders_every_n_epochs": 2}
    trainer_for(memory, kind=kind, strategy=fixed | {"epochs_per_task": 2}, **options).fit(one_fit, Curriculum())
    learn(several, EpisodicMemory(per_task=36), TASKS, kind=kind, strategy=fixed, max_epochs=2)
    assert [len(task) for task in memory.tasks] == [18] * 3
    assert_same(flat(one_fit), flat(several), 1e-8)


def test_epochs_per_task_is_refused_unless_the_trainer_reloads_the_loader():
    with pytest.raises(ValueError, match="reload_dataloaders_every_n_epochs"):
        trainer_for(EpisodicMemory(), strategy={"epochs_per_task": 2}, max_epochs=4).fit(Steady(), Curriculum())


class Stream(IterableDataset):
    def __init__(self, task):
        self.task = task

    def __iter__(self):
        return ({"inputs": inputs, "target": target, "name": "sample"} for inputs, target in self.task)


class Keyed(Steady):
    def loss(self, batch):
        return super().loss((batch["inputs"], batch["target"]))


def test_a_stream_of_dict_samples_fills_the_memory_and_is_replayed():
    model, forgetful, memory = Keyed(), Keyed(), EpisodicMemory(per_task=5)
    learn(model, memory, map(Stream, TASKS))
    for task, remembered in zip(TASKS, memory.tasks, strict=True):
        targets = {sample["target"].item() for sample in remembered}
        assert len(targets) == 5
        assert targets <= set(task.tensors[1].flatten().tolist())
        assert targets not in [set(part.flatten().tolist()) for part in (task.tensors[1][:5], task.tensors[1][-5:])]
        learn(forgetful, EpisodicMemory(), [Stream(task)])
    assert not torch.allclose(flat(model), flat(forgetful))


class Sized(Steady):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def training_step(self, batch, batch_idx):
        self.sizes.append(len(batch[0]))
        return self.loss(batch)


@pytest.mark.parametrize(("batch_size", "largest"), [(None, 18), (5, 5)])
def test_replay_runs_in_bounded_batches_with_the_same_result(batch_size, largest):
    model, whole = Sized(), Sized()
    learn(model, EpisodicMemory(batch_size=batch_size), TASKS[:2], strategy={"workers": 1})
    learn(whole, EpisodicMemory(batch_size=18), TASKS[:2], strategy={"workers": 1})
    assert (max(model.sizes), max(whole.sizes)) == (largest, 18)
    assert_same(flat(model), flat(whole))


class Hungry(Sized):
    """Keeps 8 MB of activations for each sample."""

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return loss + 0 * (loss * torch.ones(len(batch[0]), 10**6, dtype=loss.dtype)).sum()


@pytest.mark.parametrize(("batch_size", "largest"), [(2, 6), (9, 9)])
def test_a_replayed_batch_takes_64_mb_of_activations_or_the_loaders_size(batch_size, largest):
    model, memory = Hungry(), EpisodicMemory()
    for task in TASKS[:2]:
        trainer = trainer_for(memory, strategy={"workers": 1}, limit_train_batches=2)
        trainer.fit(model, DataLoader(task, batch_size=batch_size))
    assert model.sizes[-2:] == [largest] * 2  # 18 samples go into equal batches, of at most 8


class Busy(Steady):
    """It logs, counts, normalises and draws, and at rate zero a projection changes nothing."""

    def __init__(self):
        super().__init__(batch_norm=True)
        self.lr, self.samples = 0, SumMetric()
        self.net.insert(2, nn.Dropout(0.5))

    def training_step(self, batch, batch_idx):
        self.samples.update(len(batch[0]))
        self.log("loss", loss := self.loss(batch), on_epoch=True)
        return loss


@pytest.mark.parametrize("method", ["GEM", "AGEM", "callback"])
def test_replay_leaves_logs_metrics_buffers_and_the_random_stream_alone(method):
    def traces(**options):
        model, trainer = Busy(), quiet_trainer(precision="64-true", max_epochs=2, **options)
        torch.manual_seed(0)
        trainer.fit(model, DataLoader(TASKS[1], batch_size=BATCH))
        return weights_of(model), model.samples.compute(), dict(trainer.callback_metrics)

    memory = EpisodicMemory()
    learn(Steady(), memory, TASKS[:1])
    if method == "callback":
        assert_same(traces(callbacks=[GradientProjection(memory)]), traces(), 0)
    else:
        strategy = {"GEM": GEM, "AGEM": AGEM}[method](memory=memory, workers=3, seed=0)
        assert_same(traces(strategy=strategy), traces(strategy=AllReduceSGD(workers=3, seed=0)), 0)


class Heads(Steady):
    """One head per task, chosen by the batch."""

    def __init__(self):
        super().__init__()
        self.net = nn.ModuleList(nn.Linear(3, 1) for _ in TASKS)

    def loss(self, batch):
        return nn.functional.mse_loss(self.net[int(batch[2][0])](batch[0]), batch[1])


@pytest.mark.parametrize("processes", [1, 2])
def test_a_missing_gradient_is_zero_so_separate_heads_never_conflict(processes):
    tasks = [TensorDataset(*task.tensors, torch.full((18,), index)) for index, task in enumerate(TASKS)]
    model, forgetful = Heads(), Heads()
    forgetful.load_state_dict(model.state_dict())
    fixed = {"partition": [list(range(k, 18, 3)) for k in range(3)]}

    def run():
        learn(model, EpisodicMemory(per_task=5), tasks, devices=processes, strategy=fixed)
        return flat(model)

    weights = first_of(processes, run)
    for task in tasks:
        learn(forgetful, EpisodicMemory(), [task], strategy=fixed)
    assert_same(weights, flat(forgetful))


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("kind", [GEM, AGEM])
def test_a_memory_smaller_than_the_number_of_workers_works(kind, processes):
    def weights(devices):
        model = Steady()
        learn(model, EpisodicMemory(per_task=1), TASKS, kind=kind, devices=devices)
        return flat(model)

    alone = weights(1)
    assert alone.isfinite().all()
    assert_same(first_of(processes, partial(weights, processes)), alone, 1e-8)


@pytest.mark.parametrize("size", [0, 2])
def test_a_task_with_fewer_samples_than_workers_is_refused_by_name(size):
    memory = EpisodicMemory()
    with pytest.raises(ValueError, match="(?i)worker|empty"):
        learn(Steady(), memory, [Subset(TASKS[0], range(size))])
    assert len(memory) == 0


def test_manual_optimization_is_refused():
    model = Steady()
    model.automatic_optimization = False
    with pytest.raises(Exception, match="(?i)manual optimization|automatic_optimization"):
        learn(model, EpisodicMemory(), TASKS[:1])


def test_weights_that_no_optimizer_steps_are_left_out_of_the_projection():
    class HeadOnly(Steady):
        def configure_optimizers(self):
            return PLAIN_SGD(self.net[3].parameters(), lr=self.lr)

    unfrozen, frozen = HeadOnly(), HeadOnly()
    frozen.net[0].requires_grad_(False)
    for model in (unfrozen, frozen):
        learn(model, EpisodicMemory(), TASKS)
    assert_same(flat(unfrozen), flat(frozen))


@pytest.mark.parametrize(("task", "tasks"), [(0, 1), (1, 2)], ids=["the same data", "the next task"])
def test_a_checkpoint_from_within_a_finished_task_neither_loses_nor_doubles_it(task, tasks):
    memory = EpisodicMemory(per_task=5)
    learn(Steady(), memory, TASKS[:1], callbacks=[ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)])
    trainer_for(memory, max_epochs=2).fit(Steady(), DataLoader(TASKS[task], BATCH), ckpt_path="step=1.ckpt")
    assert len(memory) == tasks
