"""The monitors of consensus, traffic and clients."""

import csv
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_dopt as dopt
from tests.callbacks.support import SIZES, Hooks, both_layouts
from tests.strategies.plain import replicas_of
from tests.strategies.problem import (
    PLAIN_SGD,
    SHARD,
    Regression,
    assert_same,
    fit,
    samples,
    shards_of,
    train,
)
from tests.support.processes import first_of

pytestmark = pytest.mark.shares_processes


def history_of(monitor, strategy, processes=1, sizes=SIZES, **options):
    def run():
        built = strategy(workers=len(sizes), partition=shards_of(sizes))
        defaults = {"max_steps": 6, "log_every_n_steps": 1, "callbacks": [monitor]}
        fit(built, samples(sum(sizes)), processes, **defaults | options)
        return monitor.history

    return first_of(processes, run)


def column(history, name):
    return [row[name] for row in history]


@both_layouts
def test_the_consensus_monitor_measures_the_spread_of_weights_and_losses(processes):
    replicas, distances, spreads = replicas_of(3), [], []
    for _ in range(6):
        for replica in replicas:
            replica.step()
        x = torch.stack([replica.x for replica in replicas])
        distances.append((x - x.mean(0)).square().sum(1).mean().sqrt().item())
        spreads.append(torch.stack([replica.losses[0] for replica in replicas]).std(correction=0).item())
    history = history_of(dopt.ConsensusMonitor(every_n_steps=2), partial(dopt.LocalSGD, period=7), processes)
    assert column(history, "step") == [2, 4, 6]
    assert column(history, "dopt/consensus_distance") == pytest.approx(distances[1::2], rel=1e-6)
    assert column(history, "dopt/loss_spread") == pytest.approx(spreads[1::2], rel=1e-6)


def test_the_consensus_monitor_logs_parles_scoping():
    strategy = partial(dopt.Parle, period=2, gamma=0.1, rho=1.0, rho_max=3.0, scoping=1.0)
    history = history_of(dopt.ConsensusMonitor(every_n_steps=1), strategy)[::2]
    assert column(history, "dopt/gamma") == pytest.approx([0.1, 0.2, 0.4])
    assert column(history, "dopt/rho") == pytest.approx([1, 2, 3])


class Wide(Regression):
    """10,001 weights, so that padding does not count."""

    def __init__(self):
        super().__init__(partial(PLAIN_SGD, lr=1e-5))
        self.net = nn.Sequential(nn.Linear(3, 2000), nn.Linear(2000, 1))


@pytest.mark.parametrize(
    ("strategy", "workers", "processes", "exchanges", "bytes_per_weight"),
    [
        (dopt.DecentralizedSGD, 4, 1, 6, 0),
        (dopt.DecentralizedSGD, 3, 3, 6, 2 * 8),
        (dopt.DecentralizedSGD, 8, 2, 6, 2 * 8),
        (partial(dopt.DecentralizedSGD, "one_peer", compression="bf16", period=2), 3, 3, 3, 2),
        (partial(dopt.LocalSGD, period=3), 5, 2, 2, 8),
        (partial(dopt.AllReduceSGD, compression="fp16"), 3, 3, 6, 2 * 4 / 3),
    ],
    ids=["one process", "ring", "only the ends of a run", "one peer in bf16", "local sgd", "all-reduce in fp16"],
)
def test_the_traffic_monitor_counts_what_crosses_the_network(strategy, workers, processes, exchanges, bytes_per_weight):
    last = history_of(dopt.TrafficMonitor(), strategy, processes, [SHARD] * workers, module=Wide)[-1]
    assert last["dopt/exchanges"] == exchanges
    assert last["dopt/bytes_sent"] == pytest.approx(exchanges * bytes_per_weight * 10_001, rel=0.02)
    assert 0 <= last["dopt/wait_fraction"] <= 1


class TargetAsLoss(Regression):
    def loss(self, batch):
        return batch[1].mean() + 0 * super().loss(batch)


@both_layouts
def test_the_client_monitor_reports_the_whole_cohorts_losses(processes):
    """Client k's loss is k²."""

    def run():
        monitor, data = dopt.ClientMonitor(), TensorDataset(torch.randn(60, 3), (torch.arange(60.0)[:, None] // 2) ** 2)
        strategy = dopt.FedAvg(workers=30, workers_per_round=20, partition=shards_of([2] * 30))
        fit(strategy, data, processes, TargetAsLoss, max_epochs=2, callbacks=[monitor])
        return monitor.cohorts, monitor.history

    cohorts, history = first_of(processes, run)
    losses = [sorted(client**2 for client in cohort) for cohort in cohorts]
    assert column(history, "dopt/cohort_size") == [20, 20]
    assert column(history, "dopt/client_loss_mean") == pytest.approx([sum(cohort) / 20 for cohort in losses])
    assert column(history, "dopt/client_loss_worst_decile") == pytest.approx(
        [sum(cohort[-2:]) / 2 for cohort in losses]
    )


def test_monitors_reach_the_logger_the_metrics_and_the_parent_of_a_fork():
    monitors = [dopt.ConsensusMonitor(every_n_steps=2), dopt.TrafficMonitor()]
    strategy, logger = dopt.DecentralizedSGD(workers=5, start_method="fork"), CSVLogger(".", name="", version="log")
    _, trainer = fit(strategy, samples(60), 2, max_steps=4, log_every_n_steps=2, callbacks=monitors, logger=logger)
    rows = list(csv.DictReader(Path("log/metrics.csv").read_text().splitlines()))
    for monitor, name in zip(monitors, ["dopt/consensus_distance", "dopt/bytes_sent"], strict=True):
        values = column(monitor.history, name)
        assert len(values) == 2
        assert [float(row[name]) for row in rows if row[name]] == pytest.approx(values)
        assert trainer.callback_metrics[name].item() == pytest.approx(values[-1])


@pytest.mark.parametrize(
    "strategy", [dopt.DecentralizedSGD, partial(dopt.DiLoCo, period=3, delay=2)], ids=["gossip", "delay"]
)
def test_watching_does_not_change_training(strategy):
    watchers = [dopt.ConsensusMonitor(every_n_steps=1), dopt.TrafficMonitor(), Hooks()]
    assert_same(train(strategy, SIZES, 2, callbacks=watchers), train(strategy, SIZES, 2), 0)


@pytest.mark.parametrize(
    "callback", [dopt.ConsensusMonitor, dopt.TrafficMonitor, dopt.ClientMonitor, dopt.SearchMonitor, Hooks]
)
def test_a_callback_that_needs_our_strategies_is_refused_under_a_stock_one(callback):
    with pytest.raises((ValueError, TypeError), match=callback.__name__):
        fit("auto", samples(6), max_steps=1, callbacks=[callback()])


def test_testing_an_earlier_checkpoint_does_not_rewind_a_monitor():
    monitor, saver = dopt.ClientMonitor(), ModelCheckpoint(".", "{step}", save_top_k=-1)
    model, trainer = fit(dopt.FedAvg(workers=2), samples(12), max_epochs=3, callbacks=[monitor, saver])
    model.test_step = lambda batch, batch_idx: None
    trainer.test(model, DataLoader(samples(3)), ckpt_path="step=1.ckpt")
    assert column(monitor.history, "step") == [1, 2, 3]
