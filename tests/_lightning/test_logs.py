"""`self.log` in the step, and decisions that rest on logged values."""

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torchmetrics import MeanMetric

from lightning_dopt import AllReduceSGD, DecentralizedSGD
from tests.support.processes import first_of, on_processes
from tests.support.toys import SGD, Net, assert_same, fit, loader, shards, state_of, warnings_about


class Rows(pl.loggers.Logger):
    name, version = "rows", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append(metrics)

    def column(self, name):
        return [row[name] for row in self.rows if name in row]


class Logging(Net):
    """Worker k logs 1 + 3k on the first step, and 10 more on the second."""

    def __init__(self, sync_dist):
        super().__init__()
        self.sync_dist, self.metric = sync_dist, MeanMetric()

    def training_step(self, batch, batch_idx):
        value = 1.0 + 3 * self.worker + 10 * batch_idx
        for reduction in ("mean", "sum", "min", "max"):
            self.log(reduction, value, reduce_fx=reduction, sync_dist=self.sync_dist)
        self.log("weighted", value, on_epoch=True, batch_size=1 + self.worker, sync_dist=self.sync_dist)
        self.metric(value)
        self.log("metric", self.metric, on_epoch=True)
        return self.loss(batch)


@pytest.mark.parametrize(
    ("devices", "sync_dist", "values"),
    [(1, False, [1, 4, 7]), (2, True, [1, 4, 7]), (2, False, [1, 4])],
    ids=["one_process", "over_all_workers", "over_the_workers_of_process_0"],
)
def test_a_step_logs_one_value_over_the_workers(devices, sync_dist, values):
    def run():
        logger = Rows()
        options = {"devices": devices, "logger": logger, "log_every_n_steps": 1}
        with warnings_about("sync_dist=True") as found:
            fit(Logging(sync_dist), DecentralizedSGD(workers=3), loader(24), **options)
        return logger, [message for message in found if "every" in message]

    logger, found = first_of(devices, run)
    count = len(values)
    mean = sum(values) / count
    weighted = sum(size * value for size, value in enumerate(values, 1)) / sum(range(1, count + 1))
    expected = {
        "mean": [mean, mean + 10],
        "sum": [sum(values), sum(values) + 10 * count],
        "min": [1, 11],
        "max": [values[-1], values[-1] + 10],
        "weighted_step": [mean, mean + 10],  # as under DDP, batch sizes weigh in the epoch only
        "weighted_epoch": [weighted + 5],
        "metric_epoch": [9],  # torchmetrics always reduces over the processes
    }
    assert {name: logger.column(name) for name in expected} == {k: pytest.approx(v) for k, v in expected.items()}
    assert len(logger.column("metric_step")) == 2
    assert len(found) == sync_dist


def test_a_metric_object_logs_its_step_value_over_the_workers():
    logger = Rows()
    fit(Logging(False), DecentralizedSGD(workers=3), loader(24), logger=logger, log_every_n_steps=1)
    assert logger.column("metric_step") == pytest.approx([4, 14])


def test_callbacks_run_once_a_step_with_the_consensus_and_module_hooks_once_a_worker():
    seen = []

    class Hooked(Net):
        def on_train_batch_start(self, batch, batch_idx):
            seen.append((self.worker, batch[1].tolist()))

        def on_train_batch_end(self, outputs, batch, batch_idx):
            seen.append((self.worker, self.head.bias.item()))

    callback = pl.callbacks.LambdaCallback(
        on_train_batch_start=lambda _, module, batch, index: seen.append(("callback", batch[1].tolist())),
        on_train_batch_end=lambda _, module, *rest: seen.append(("callback", module.head.bias.item())),
    )
    data = loader(8)
    fit(Hooked(), DecentralizedSGD(workers=2, partition=shards(2, 4)), data, callbacks=[callback])

    assert [who for who, _ in seen] == ["callback", 0, 1, 0, 1, "callback"]
    first, second = (targets.tolist() for _, targets in data)
    assert [what for _, what in seen[:3]] == [first, first, second]
    assert seen[3][1] != seen[4][1]
    assert seen[5][1] == pytest.approx((seen[3][1] + seen[4][1]) / 2)


class Disagreeing(Net):
    """The score improves on one process, and worsens on the other."""

    def __init__(self, improving):
        super().__init__()
        self.improving = improving

    def validation_step(self, batch, batch_idx):
        self.log("score", self.current_epoch * (-1.0 if self.global_rank == self.improving else 1.0), batch_size=1)

    def configure_optimizers(self):
        optimizer = SGD(self.parameters())
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return [optimizer], [{"scheduler": plateau, "monitor": "score"}]


@pytest.mark.parametrize("strategy", [AllReduceSGD, DecentralizedSGD])
@pytest.mark.parametrize(("improving", "expected"), [(0, (4, 0.05, "epoch=3")), (1, (3, 0.0125, "epoch=0"))])
def test_checkpoints_early_stopping_and_plateaus_follow_process_0(strategy, improving, expected):
    def run():
        module, best = Disagreeing(improving), ModelCheckpoint(".", "{epoch}", monitor="score")
        options = {"callbacks": [best, EarlyStopping("score", patience=2)], "enable_checkpointing": True}
        trainer = fit(module, strategy(workers=3), loader(24), loader(4), devices=2, max_epochs=4, **options)
        rate = trainer.optimizers[0].param_groups[0]["lr"]
        return (trainer.current_epoch, rate, best.best_model_path[-12:-5]), state_of(module)

    (first, weights), (second, other_weights) = on_processes(2, run)
    assert first == second == expected
    assert_same(weights, other_weights)
