"""Each worker's score, against that worker's saved model scored by hand."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanSquaredError

import lightning_dopt as dopt
from tests.support.processes import first_of
from tests.support.toys import ADAM, Net, Scored, assert_same, fit, loader, samples, score, state_of

pytestmark = pytest.mark.shares_processes

STRATEGIES = {
    "gossip": partial(dopt.DecentralizedSGD, workers=5, mix_buffers=False),
    "a delay and groups": partial(dopt.LocalSGD, workers=4, period=3, delay=2, group_size=2),
    "all-reduce": partial(dopt.AllReduceSGD, workers=3),
    "FedPer": partial(dopt.FedAvg, workers=6, workers_per_round=2, personal=["head.*", "body.1.*"]),
}


class Thorough(Scored):
    def __init__(self):
        super().__init__(ADAM, noisy=True)
        self.error, self.validations = MeanSquaredError(), 0

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.error.update(self(batch[0]), batch[1])

    def on_validation_epoch_end(self):
        self.log("error", self.error.compute(), sync_dist=True)
        self.error.reset()
        self.validations += 1


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)
def test_each_worker_is_scored_on_the_whole_set_and_nothing_else_changes(strategy, devices):
    def run(*callbacks):
        module = Thorough()
        options = {"devices": devices, "max_epochs": 2, "callbacks": list(callbacks), "save": "end.ckpt"}
        trainer = fit(module, strategy(), loader(120), loader(10), **options)
        return state_of(module), dict(trainer.callback_metrics), module.validations, callbacks

    state, metrics, validations, _ = first_of(devices, run)
    *same, [monitor] = first_of(devices, lambda: run(dopt.WorkerValidation()))
    assert_same([same[0], {name: same[1][name] for name in metrics}, same[2]], [state, metrics, validations])

    expected = []
    for worker in dopt.load_workers("end.ckpt"):
        (model := Net(noisy=True)).load_state_dict(worker)
        expected.append(score(model, samples(10)))
    assert max(expected) - min(expected) > 1e-4
    assert monitor.scores == {name: pytest.approx(expected, rel=1e-5) for name in ("val_loss", "error")}
    summary = [monitor.history[-1][f"dopt/error_{kind}"] for kind in ("min", "mean", "max")]
    assert summary == pytest.approx([min(expected), sum(expected) / len(expected), max(expected)], rel=1e-5)
    assert len(monitor.history) == 2 and same[1]["dopt/error_max"] == summary[2]


class Collecting(Scored):
    def __init__(self):
        super().__init__()
        self.history = {"losses": []}

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.history["losses"].append(self.loss(batch).item())


def test_what_a_module_collects_in_validation_has_no_entries_of_the_workers():
    plain, watched = Collecting(), Collecting()
    for module, callbacks in ((plain, []), (watched, [dopt.WorkerValidation()])):
        fit(module, dopt.DecentralizedSGD(workers=4), None, loader(8), callbacks=callbacks, max_epochs=2)
    assert watched.history == plain.history and len(plain.history["losses"]) == 4


class Counting(Net):
    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self(batch[0]), batch[1].double())

    def validation_step(self, batch, batch_idx):
        for label in (3, 5, 7):
            self.log(f"class {label}", (batch[1] == label).sum().double(), reduce_fx="sum", sync_dist=True)


def labelled(labels):
    return DataLoader(TensorDataset(samples(len(labels)).tensors[0], torch.tensor(labels)), batch_size=4)


@pytest.mark.parametrize("devices", [1, 2])
def test_a_matched_share_is_the_largest_with_the_shards_label_mix(devices):
    def run():
        monitor = dopt.WorkerValidation(matched=True, every_n_epochs=2)
        strategy = dopt.FedAvg(partition=[[0, 1, 2, 3], [4, 5], [6, 7, 8]])
        training, validation = labelled([3, 3, 3, 5, 7, 7, 1, 5, 7]), labelled([3] * 6 + [5] * 4 + [7] * 9)
        fit(Counting(), strategy, training, validation, devices=devices, callbacks=[monitor], max_epochs=3)
        return monitor

    monitor = first_of(devices, run)
    assert monitor.scores == {"class 3": [6, 0, 0], "class 5": [2, 0, 4], "class 7": [0, 9, 4]}
    assert [row["step"] for row in monitor.history] == [2]


def test_what_it_lacks_is_named():
    with pytest.raises(ValueError, match="needs a `validation_step`"):
        fit(Net(), dopt.DecentralizedSGD(workers=2), callbacks=[dopt.WorkerValidation()])
    with pytest.raises(ValueError, match="not classes.*`matched=True`"):
        fit(Scored(), dopt.DecentralizedSGD(workers=2), None, loader(8), callbacks=[dopt.WorkerValidation(True)])


@pytest.mark.parametrize("devices", [1, 2])
def test_each_client_is_scored_on_the_samples_of_its_own_key(devices):
    keys = ["cy", "al", "cy", "di", "al", "al", "cy", "di", "di", "di"]  # "bo" has none

    def run():
        monitor = dopt.WorkerValidation(partition=dopt.ByKey(keys))
        strategy = dopt.FedAvg(partition=dopt.ByKey(["di", "cy", "bo", "al"] * 12), personal=["head.*"])
        fit(Scored(), strategy, loader(48), loader(10), devices=devices, callbacks=[monitor], save="end.ckpt")
        return monitor

    monitor, expected = first_of(devices, run), []
    for key, worker in zip(["al", "bo", "cy", "di"], dopt.load_workers("end.ckpt"), strict=True):
        (model := Net()).load_state_dict(worker)
        own = [index for index, each in enumerate(keys) if each == key]
        expected.append(score(model, TensorDataset(*samples(10)[own])) if own else float("nan"))
    assert monitor.scores["val_loss"] == pytest.approx(expected, rel=1e-5, nan_ok=True)
    assert monitor.history[-1]["dopt/val_loss_mean"] == pytest.approx((expected[0] + sum(expected[2:])) / 3, rel=1e-5)


@pytest.mark.parametrize(
    ("partition", "message"),
    [(dopt.ByKey(["a", "b", "c"]), "3 keys for 10"), (dopt.ByKey(["z"] * 10), "key 'z'"), ([[0], [1]], "2 shards")],
)
def test_a_partition_that_does_not_fit_is_refused_before_the_first_step(partition, message):
    before = state_of(module := Scored())
    strategy = dopt.FedAvg(partition=dopt.ByKey(["a", "b", "c"] * 16))
    with pytest.raises(ValueError, match=message):
        fit(module, strategy, loader(48), loader(10), callbacks=[dopt.WorkerValidation(partition=partition)])
    assert_same(state_of(module), before)
