"""ContinualMonitor, against tables of scores."""

from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import lightning_dopt as dopt
from tests.strategies.problem import (
    BATCH,
    Regression,
    assert_same,
    samples,
)
from tests.support.processes import first_of
from tests.support.training import quiet_trainer


class Scored(Regression):
    """Its score on a task is read from a table, by the number of tasks that it has trained on."""

    def __init__(self, table):
        super().__init__(batch_norm=False)
        self.table = table
        self.register_buffer("tasks_seen", torch.tensor(0))

    def training_step(self, batch, batch_idx):
        self.tasks_seen.copy_(batch[2].max())
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("score", self.table[self.tasks_seen][dataloader_idx], batch_size=1)


def task_loader(index):
    return DataLoader(TensorDataset(*samples(12, index).tensors, torch.full((12,), index + 1)), batch_size=BATCH)


def monitored(table, strategy=lambda: "auto", processes=1, **options):
    def run():
        model, monitor = Scored(table), dopt.ContinualMonitor("score", **options)
        loaders = [task_loader(index) for index in range(len(table[0]))]
        for loader in loaders:
            trainer = quiet_trainer(strategy(), processes, precision="64-true", max_epochs=2, callbacks=[monitor])
            trainer.fit(model, loader, loaders)
        return monitor

    return first_of(processes, run)


def test_a_score_that_falls_from_nine_to_six_tenths_is_forgetting_of_three():
    summary = monitored([[0.1, 0.1], [0.9, 0.1], [0.6, 0.8]]).summary
    assert (summary["dopt/forgetting"], summary["dopt/bwt"]) == pytest.approx((0.3, -0.3), abs=1e-6)


TABLE = [[0.1, 0.2, 0.1], [0.7, 0.3, 0.15], [0.9, 0.8, 0.4], [0.5, 0.7, 0.9]]
SUMMARY = {
    "dopt/acc": 0.7,
    "dopt/bwt": -(0.2 + 0.1) / 2,
    "dopt/fwt": (0.1 + 0.3) / 2,
    "dopt/forgetting": (0.4 + 0.1) / 2,
}


def assert_summarises_the_table(monitor):
    assert_same(monitor.scores.double(), torch.tensor(TABLE[1:], dtype=torch.float64), 1e-6)
    assert {name: monitor.summary[name] for name in SUMMARY} == pytest.approx(SUMMARY, abs=1e-6)


@pytest.mark.parametrize(("ours", "processes"), [(False, 1), (True, 1), (True, 2)])
def test_the_continual_monitor_gives_the_score_matrix_and_its_summaries(ours, processes):
    strategy = partial(dopt.GEM, memory=dopt.EpisodicMemory(4), workers=2) if ours else lambda: "auto"
    assert_summarises_the_table(monitored(TABLE, strategy, processes))


def test_the_continual_monitor_follows_tasks_within_one_fit():
    model, monitor = Scored(TABLE), dopt.ContinualMonitor("score")
    model.train_dataloader = lambda: task_loader(model.current_epoch // 2)
    model.val_dataloader = lambda: [task_loader(index) for index in range(3)]
    options = {"max_epochs": 6, "reload_dataloaders_every_n_epochs": 2, "precision": "64-true", "callbacks": [monitor]}
    quiet_trainer(dopt.AGEM(workers=2, epochs_per_task=2), **options).fit(model)
    assert_summarises_the_table(monitor)


def test_scoring_leaves_the_progress_bar_where_its_drawing_thread_finds_it():
    class Bar(pl.callbacks.ProgressBar):
        validations = 0

        def on_validation_start(self, trainer, pl_module):
            self.validations += 1

    class Watching(Scored):
        def validation_step(self, *arguments):
            found.append(self.trainer.progress_bar_callback)
            super().validation_step(*arguments)

    bar, found = Bar(), []
    callbacks = [bar, dopt.ContinualMonitor("score")]
    trainer = quiet_trainer(precision="64-true", max_epochs=1, callbacks=callbacks, enable_progress_bar=True)
    trainer.fit(Watching(TABLE), task_loader(0), task_loader(0))
    assert found == [bar] * 3 * len(task_loader(0))  # before the task, the Trainer's own, and after it
    assert bar.validations == 1


def test_for_a_loss_forgetting_is_the_rise_from_the_lowest():
    summary = monitored([[1 - score for score in row] for row in TABLE], mode="min").summary
    assert summary["dopt/forgetting"] == pytest.approx(SUMMARY["dopt/forgetting"], abs=1e-6)


class Slope(Scored):
    """The gradient is the batch's mean input."""

    def loss(self, batch):
        return batch[0].mean() * self.net[0].weight.sum()


def test_the_projection_rate_is_the_share_of_steps_that_conflict():
    model, monitor, memory = Slope(TABLE), dopt.ContinualMonitor("score"), dopt.EpisodicMemory()
    for slopes in ([1.0] * 4, [1.0, -1.0, 1.0, 1.0]):
        loader = DataLoader(TensorDataset(torch.tensor(slopes), torch.zeros(4), torch.ones(4).long()))
        trainer = quiet_trainer(dopt.GEM(memory=memory), precision="64-true", max_epochs=1, callbacks=[monitor])
        trainer.fit(model, loader, [loader] * 2)
    assert monitor.summary["dopt/projection_rate"] == pytest.approx(1 / 4)
