"""What federated studies need beyond the update rule."""

import gc
from collections import defaultdict
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics import AUROC

from lightning_dopt import DiLoCo, FedAvg
from tests.strategies.problem import Regression, fit, samples, shards_of
from tests.support import toys
from tests.support.processes import first_of, on_processes


class NormalisedInputs(Regression):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.BatchNorm1d(1, momentum=1.0), nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("weighting", "processes", "expected"), [("samples", 1, 7.5), ("samples", 2, 7.5), ("uniform", 1, 5)]
)
def test_running_means_are_weighted_like_the_clients(weighting, processes, expected):
    inputs = torch.tensor([-1.0, 1.0] * 2 + [9.0, 11.0] * 6)[:, None]

    def run():
        strategy = FedAvg(workers=2, partition=shards_of([4, 12]), weighting=weighting)
        model, _ = fit(strategy, TensorDataset(inputs, inputs), processes, NormalisedInputs, batch_size=4, max_epochs=1)
        return model.net[0].running_mean.item()

    assert first_of(processes, run) == pytest.approx(expected)


@pytest.mark.parametrize(
    "strategy",
    [
        partial(FedAvg, server_optimizer=partial(torch.optim.Adam, lr=0.3)),
        partial(FedAvg, server_optimizer=partial(torch.optim.SGD, lr=1, momentum=0.9, nesterov=True)),
        partial(DiLoCo, period=4),
    ],
    ids=["adam", "nesterov", "diloco"],
)
def test_an_outer_optimizer_leaves_variances_positive(strategy):
    """The variances fall from 1 to nearly 0, so any momentum on them would overshoot."""
    inputs, targets = samples(36).tensors
    model, _ = fit(strategy(workers=3), TensorDataset(inputs / 100, targets), max_epochs=10)
    assert 0 < model.net[2].running_var.min() < 0.1
    assert model.eval().net(inputs / 100).isfinite().all()


class Diary(Regression):
    """Notes, by worker, each step's round, `batch_idx` and samples. A sample's first input is its index."""

    def __init__(self):
        super().__init__(batch_norm=False)
        self.entries = defaultdict(list)

    def training_step(self, batch, batch_idx):
        self.entries[self.trainer.strategy.current_worker].append(
            (self.global_step, batch_idx, batch[0][:, 0].tolist())
        )
        return self.loss(batch) * 0


def diary_of(strategy, size, **options):
    data = TensorDataset(torch.arange(size).double()[:, None].expand(size, 3), torch.zeros(size, 1))
    return fit(strategy, data, module=Diary, **options)[0].entries


def test_a_client_goes_on_where_it_stopped():
    entries = diary_of(FedAvg(workers=2, partition=shards_of([10, 10]), local_steps=3), 20, batch_size=1, max_steps=4)
    assert [batch for _, _, (batch,) in entries[0]] == [*range(10), 0, 1]
    assert [step for step, _, _ in entries[0]] == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]


def test_batch_idx_counts_the_clients_batches():
    entries = diary_of(FedAvg(workers=2, partition=shards_of([5, 11])), 16, max_epochs=2)
    assert [[index for _, index, _ in entries[k]] for k in (0, 1)] == [[0, 1] * 2, [0, 1, 2, 3] * 2]


@pytest.mark.parametrize(("server_data", "size"), [(0.25, 10), ([0, 7, 39], 3)])
def test_server_data_is_withheld_from_the_clients(server_data, size):
    entries = diary_of(FedAvg(workers=3, server_data=server_data), 40, max_epochs=1)
    seen = {worker: [sample for _, _, batch in steps for sample in batch] for worker, steps in entries.items()}
    assert sorted(sum(seen.values(), [])) == list(range(40))
    assert len(seen[3]) == size
    assert isinstance(server_data, float) or sorted(seen[3]) == server_data


def test_every_client_is_drawn_about_equally_often():
    entries = diary_of(FedAvg(workers=6, workers_per_round=2), 6, max_epochs=90)
    assert all(15 <= len(entries[client]) <= 45 for client in range(6))  # 30 ± 4.5


@pytest.mark.parametrize("argument", ["aggregate", "personal"])
def test_a_pattern_that_matches_nothing_is_refused_with_near_names(argument):
    with pytest.raises(ValueError, match=r"(?s)net\.3\.wieght.*net\.3\.weight"):
        fit(FedAvg(workers=2, **{argument: ["net.0.*", "net.3.wieght"]}), samples(12), max_epochs=1)


class Wide(Regression):
    setups = 0

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 2000), nn.Linear(2000, 1))

    def setup(self, stage):
        self.setups += 1

    def loss(self, batch):
        return super().loss(batch) * 1e-4


class TensorCensus(pl.Callback):
    """Bytes in all live tensors, at the end of some rounds."""

    def __init__(self, *rounds):
        self.rounds, self.counts = rounds, []

    def on_train_epoch_end(self, trainer, pl_module):
        if trainer.global_step in self.rounds:
            gc.collect()
            tensors = (t for t in gc.get_objects() if type(t) in (torch.Tensor, nn.Parameter) and not t.is_sparse)
            self.counts.append(sum({(s := t.untyped_storage()).data_ptr(): s.nbytes() for t in tensors}.values()))


def test_memory_is_set_by_the_cohort_not_by_the_population():
    def run(clients, *rounds):
        gc.freeze()  # in a process of its own: count only what this test makes
        census, strategy = TensorCensus(*rounds), FedAvg(workers=clients, workers_per_round=10, local_steps=1)
        model, _ = fit(strategy, samples(1000), module=Wide, max_epochs=max(rounds), callbacks=[census])
        return census.counts, model.setups

    [([few], _)] = on_processes(1, partial(run, 100, 5))
    [([early, late], setups)] = on_processes(1, partial(run, 1000, 5, 50))
    assert late <= 1.02 * early <= 1.1 * few
    assert setups == 1


def test_new_clients_take_over_the_loss_scale_that_earlier_ones_found():
    """A client of two batches would spend them all on lowering a scale that overflows."""
    module = toys.Net().float()
    before = toys.score(module)
    strategy = FedAvg(workers=48, workers_per_round=1)
    toys.fit(module.train(), strategy, toys.loader(384), plugins=[toys.float16_with_scaler(2.0**20)], max_epochs=12)
    assert toys.score(module) < before / 2


def test_a_process_with_no_client_syncs_metrics_that_keep_lists_and_gives_callbacks_a_loss():
    class Ranking(toys.Net):
        def __init__(self):
            super().__init__()
            self.auroc = AUROC("multiclass", num_classes=2)

        def training_step(self, batch, batch_idx):
            self.auroc.update(batch[0][:, :2].softmax(1), (batch[0][:, 1] > batch[0][:, 0]).long())
            self.log("auroc", self.auroc, on_step=False, on_epoch=True)
            return self.loss(batch)

    def run():
        losses = []
        note = pl.callbacks.LambdaCallback(
            on_train_batch_end=lambda _, __, output, *rest: losses.append(output["loss"])
        )
        trainer = toys.fit(Ranking(), FedAvg(workers=4, workers_per_round=1), devices=2, callbacks=[note])
        return trainer.callback_metrics["auroc"].item(), len(losses)

    assert on_processes(2, run) == [(1.0, 1)] * 2


def test_writes_to_frozen_weights_are_averaged_like_any_other():
    class Teacher(toys.Net):
        def __init__(self):
            super().__init__()
            self.target = nn.Parameter(torch.zeros(()), requires_grad=False)

        def on_train_batch_end(self, *_):
            self.target.data += 1

    for devices in (1, 2):  # clients of 1 and 3 batches
        strategy = FedAvg(partition=shards_of([4, 12]))
        assert toys.trained(Teacher(), strategy, devices=devices, max_epochs=2)["target"] == 2 * (1 + 3 * 3) / 4
