"""What a checkpoint, a log and the module hold of the data under PrivateFedAvg."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchmetrics import CatMetric

import lightning_dopt as dopt
from lightning_dopt import privacy
from tests.support.leaks import holds_samples
from tests.support.processes import first_of, on_processes
from tests.support.toys import Net, Scored, assert_same, distance, fit, samples, trained, warnings_about

private = partial(dopt.PrivateFedAvg, workers=6, clip=0.4, noise_multiplier=1.0, sampling_rate=0.5)


class Hoarding(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", None)
        self.last, self.kept, self.by_key, self.inner = None, [], {}, {"first": torch.zeros(4).double()}
        self.metric = CatMetric().set_dtype(torch.float64)

    def training_step(self, batch, batch_idx):
        inputs = batch[0]
        assert len(self.kept) == batch_idx, "a client has met another's list"
        self.rows, self.last = inputs.view(torch.int64).clone(), inputs
        self.kept.append(inputs)
        self.by_key[len(self.by_key)] = inputs
        self.by_key.setdefault("list", []).append(inputs)
        self.inner["first"].copy_(inputs[0])
        self.metric.update(inputs)
        self.log("first", inputs[0, 0])
        return self.loss(batch)

    def get_extra_state(self):
        return self.last, self.kept, self.by_key, self.inner

    def set_extra_state(self, state):
        pass


@pytest.mark.parametrize("devices", [1, 2])
def test_nothing_that_a_clients_step_leaves_reaches_the_module_a_log_or_a_checkpoint(devices):
    def train():
        with warnings_about("dropped") as notices:
            trainer = fit(module := Hoarding(), private(sampling_rate=1), devices=devices, max_epochs=3, save="a.ckpt")
        assert module.rows is None and module.metric.update_count == 0
        assert not holds_samples([module.get_extra_state(), module.metric.value, torch.load("a.ckpt")])
        return notices, list(trainer.callback_metrics)

    [notice], logged = first_of(devices, train)
    assert "CatMetric, by_key.list, first, kept" in notice and logged == ["dopt/epsilon"]


def test_a_checkpoint_is_the_same_whoever_took_part():
    class Still(Net):
        def training_step(self, batch, batch_idx):
            self.steps = getattr(self, "steps", 0) + 1
            return 0 * self.loss(batch)

    saved = []
    for seed in (0, 1):
        fit(Still(), private(noise_multiplier=0, noise_seed=seed), max_epochs=2, save="a.ckpt")
        checkpoint = torch.load("a.ckpt")
        del checkpoint["lightning_dopt"]["run"]  # a random name
        saved.append(repr(checkpoint))
    assert saved[0] == saved[1]


def test_one_client_moves_the_sum_by_twice_the_clip_at_most():
    class Centred(Net):
        def __init__(self):
            super().__init__()
            self.top = np.zeros(1)

        def training_step(self, batch, batch_idx):
            self.top[0] = max(self.top[0], float(batch[0].max()))
            return self.head.bias.sum() * (self.top[0] - 10)

    def bias(outlier):
        strategy = private(sampling_rate=1, noise_multiplier=0, partition=[[k] for k in range(6)])
        data = DataLoader(TensorDataset(torch.tensor([outlier, 0, 0, 0, 0, 0])))
        return trained(Centred(), strategy, data)["head.bias"].item()

    assert 6 * abs(bias(0.0) - bias(20.0)) == pytest.approx(2 * 0.4)


@pytest.mark.parametrize("watcher", [EarlyStopping("loss"), ModelCheckpoint(".", monitor="loss_epoch")])
def test_monitoring_what_clients_log_is_refused_with_the_reason(watcher):
    class Logging(Scored):
        def training_step(self, batch, batch_idx):
            self.log("loss", loss := self.loss(batch), on_epoch=True)
            return loss

    with pytest.raises(ValueError, match=f"{type(watcher).__name__} monitors 'loss.*private"):
        fit(Logging(), private(sampling_rate=1), callbacks=[watcher])


@pytest.mark.parametrize("partition", ["replicate", [[0, 1], [2, 3], [3, 4]]], ids=str)
def test_shards_that_overlap_are_refused(partition):
    with pytest.raises(ValueError, match="overlap"):
        fit(Net(), private(workers=3, partition=partition))


def test_only_the_noise_seed_repeats_the_noise_and_all_processes_take_that_of_the_first():
    assert distance(trained(Net(), private(seed=0)), trained(Net(), private(seed=0))) > 0.01

    def train():
        fit(module := Net(), private(noise_seed=5 + int(os.environ["LOCAL_RANK"])), devices=2)
        return module.state_dict()

    for state in on_processes(2, train):
        assert_same(dict(state), trained(Net(), private(noise_seed=5)), 1e-12)


@pytest.mark.parametrize("devices", [1, 2])
def test_epsilon_goes_on_under_a_new_trainer_and_comes_back_from_forked_processes(devices):
    module = Net()
    for model, rounds, in_all in ((module, 3, 3), (module, 2, 5), (Net(), 1, 1)):
        fit(model, strategy := private(start_method="fork"), devices=devices, max_epochs=rounds)
        assert strategy.epsilon == pytest.approx(privacy.epsilon([[1.0, 0.5, in_all]], 1e-5))


def test_a_new_trainer_draws_new_noise_from_the_same_noise_seed():
    def train(*stages):
        module = Net()
        return [trained(module, private(noise_seed=0), max_epochs=rounds) for rounds in stages][-1]

    assert_same(train(2, 2), train(4), 1e-12)


def test_subsets_that_overlap_are_refused():
    data = samples(12)
    with pytest.raises(ValueError, match="sample 5 to 2"):
        fit(
            Net(),
            private(workers=2, partition="datasets"),
            DataLoader(Subset(data, range(6)) + Subset(data, range(5, 12))),
        )


def test_extra_state_that_shows_what_could_not_be_dropped_is_refused():
    class Banking(Net):
        bank = TensorDataset(torch.zeros(4, 4).double())

        def training_step(self, batch, batch_idx):
            self.bank.tensors[0].copy_(batch[0])
            return self.loss(batch)

        def get_extra_state(self):
            return self.bank.tensors

    with pytest.raises(RuntimeError, match="changed the extra state of `Banking`"):
        fit(Banking(), private(sampling_rate=1))


def test_a_step_reaches_no_logger():
    class Direct(Net):
        def training_step(self, batch, batch_idx):
            self.logger.log_metrics({"raw": batch[0][0, 0]})
            return self.loss(batch)

    fit(Direct(), private(sampling_rate=1), logger=CSVLogger("logs", "", ""))
    assert Path("logs/metrics.csv").read_text().splitlines()[0] == "dopt/epsilon,epoch,step"


def test_an_epoch_hook_that_needs_what_was_dropped_is_told_why():
    class Summing(Hoarding):
        def on_train_epoch_end(self):
            self.log("kept", float(len(self.kept)))
            self.log("mean", torch.stack(self.kept).mean())

    with pytest.raises(RuntimeError, match="has found .*kept empty"):
        fit(Summing(), private(sampling_rate=1))
    with pytest.raises(ValueError, match="EarlyStopping monitors 'kept'"):
        fit(Summing(), private(sampling_rate=1), callbacks=[EarlyStopping("kept")])
