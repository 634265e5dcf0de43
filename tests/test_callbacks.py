"""ExchangeCallback, the monitors and BatchNormRecalibration."""

import csv
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_dopt as dopt
from tests.algorithms.plain import START, mean, mix_statistics, named, outcome_of, replicas_of
from tests.algorithms.problem import (
    BATCH,
    PLAIN_SGD,
    SHARD,
    STEPS,
    Regression,
    assert_same,
    everywhere,
    fit,
    samples,
    shards_of,
    train,
    weights_of,
)
from tests.support.processes import first_of
from tests.support.training import quiet_trainer

both_layouts = pytest.mark.parametrize("processes", [1, 2])
SIZES = [SHARD] * 3


class Hooks(dopt.ExchangeCallback):
    def __init__(self, before=lambda exchange: None, after=lambda exchange: None):
        self.before, self.after = before, after

    def on_before_exchange(self, trainer, pl_module, exchange):
        self.before(exchange)

    def on_after_exchange(self, trainer, pl_module, exchange):
        self.after(exchange)


def every(kind, steps=(1, 2, 3, 4), workers=(0, 1, 2, 3)):
    return [(step, kind, list(workers)) for step in steps]


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        (dopt.AllReduceSGD, every("gradients")),
        (dopt.GEM, every("gradients")),
        (partial(dopt.DecentralizedSGD, period=2), every("weights", [2, 4])),
        (partial(dopt.DecentralizedSGD, "complete", overlap=False), every("weights")),
        (partial(dopt.LocalSGD, period=3), every("weights", [3])),
        (partial(dopt.DiLoCo, period=2), every("weights", [2, 4])),
        (partial(dopt.ElasticAveraging, period=2), every("weights", [2, 4])),
        (partial(dopt.Parle, period=2), every("weights", [2, 4])),
        (dopt.RandomSearch, every("losses")),
    ],
)
def test_both_hooks_run_around_every_exchange(strategy, expected):
    before, after = [], []

    def note(into, exchange):
        into.append((exchange.step, exchange.kind, list(exchange)))
        assert exchange.kind == "losses" or all(set(named(START)) <= set(tensors) for tensors in exchange.values())

    train(strategy, [SHARD] * 4, max_steps=4, callbacks=[Hooks(partial(note, before), partial(note, after))])
    assert before == expected
    assert after == [(step, kind, [0] if kind == "gradients" else workers) for step, kind, workers in expected]


def clip(exchange):
    for tensors in exchange.values():
        for name in named(START):
            tensors[name].clamp_(-0.3, 0.3)


@both_layouts
@pytest.mark.parametrize("hook", ["before", "after"])
@pytest.mark.parametrize(
    "strategy",
    [partial(dopt.LocalSGD, period=1), partial(dopt.DecentralizedSGD, "ring", overlap=False)],
    ids=["local", "ring"],
)
def test_edits_to_weights_take_effect(strategy, hook, processes):
    replicas = replicas_of(3)
    for _ in range(STEPS):
        for replica in replicas:
            replica.step()
        sent = [replica.x.clamp(-0.3, 0.3) if hook == "before" else replica.x for replica in replicas]
        for replica in replicas:
            replica.x = mean(sent) if hook == "before" else mean(sent).clamp(-0.3, 0.3)
        mix_statistics(replicas)
    assert_same(train(strategy, SIZES, processes, callbacks=[Hooks(**{hook: clip})]), outcome_of(replicas))


@both_layouts
@pytest.mark.parametrize("hook", ["before", "after"])
def test_edits_to_gradients_take_effect(hook, processes):
    (shared,) = replicas_of(3, group_size=3)
    for _ in range(STEPS):
        gradients = shared.gradients()
        shared.step(
            mean(g.clamp(-0.3, 0.3) for g in gradients) if hook == "before" else mean(gradients).clamp(-0.3, 0.3)
        )
    assert_same(train(dopt.AllReduceSGD, SIZES, processes, callbacks=[Hooks(**{hook: clip})]), outcome_of([shared]))


def test_edits_to_clients_models_reach_the_server():
    def number(exchange):
        for client, tensors in exchange.items():
            tensors["net.3.bias"].fill_(client)

    outcome = train(dopt.FedAvg, [3, 6, 21], max_steps=1, callbacks=[Hooks(number)])
    assert outcome.consensus["net.3.bias"].item() == pytest.approx((6 * 1 + 21 * 2) / 30)


def test_a_workers_generator_is_its_own_fresh_at_each_exchange_and_the_same_on_any_layout():
    def draws(processes):
        drawn = {}

        def draw(exchange):
            drawn.update({(exchange.step, k): torch.rand(1, generator=exchange.generator(k)).item() for k in exchange})

        fit(dopt.DecentralizedSGD(workers=3, seed=0), samples(36), processes, max_steps=3, callbacks=[Hooks(draw)])
        return drawn

    alone, (first, second) = draws(1), everywhere(2, partial(draws, 2))
    assert first | second == alone
    assert len(set(alone.values())) == 9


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


class Noisy(Regression):
    """Dropout before BatchNorm, so that statistics taken with dropout on are wrong."""

    def __init__(self):
        super().__init__()
        self.net[1] = nn.Sequential(nn.Tanh(), nn.Dropout(0.5))
        self.validated, self.probed = [], []

    def training_step(self, batch, batch_idx):
        if not torch.is_grad_enabled():
            self.probed.append(batch[0])
        self.log("loss", loss := self.loss(batch), on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.validated.append(weights_of(self))


def recalibrated(processes, callbacks, shuffle=False):
    def run():
        model, data = Noisy(), samples(36)
        strategy = dopt.Parle(workers=3, period=3, partition=shards_of(SIZES), seed=0)
        trainer = quiet_trainer(strategy, processes, precision="64-true", max_epochs=2, callbacks=callbacks)
        trainer.fit(model, DataLoader(data, BATCH, shuffle=shuffle), DataLoader(data, 36))
        trainer.save_checkpoint("last.ckpt")
        shown = [*model.validated, torch.load("last.ckpt")["state_dict"], weights_of(model)]
        return shown, model.probed[-12:], dopt.load_workers("last.ckpt"), dict(trainer.callback_metrics)

    return first_of(processes, run)


def test_the_consensus_is_validated_saved_and_returned_with_statistics_of_its_own():
    shown, probed, _, _ = recalibrated(1, [dopt.BatchNormRecalibration(batches=12)])
    assert len(shown) == 4
    assert_same(torch.cat(probed).sort(0).values, samples(36).tensors[0].sort(0).values)
    assert_same(recalibrated(2, [dopt.BatchNormRecalibration(batches=12)])[0], shown)
    for state in shown:
        hidden = nn.functional.linear(torch.cat(probed), state["net.0.weight"], state["net.0.bias"]).tanh()
        assert_same(state["net.2.running_mean"], hidden.mean(0))
        assert_same(state["net.2.running_var"], hidden.view(12, BATCH, 4).var(1).mean(0))


@both_layouts
def test_recalibration_leaves_the_workers_the_data_order_and_the_logs_alone(processes):
    watched = recalibrated(processes, [dopt.BatchNormRecalibration(batches=5)], shuffle=True)
    assert_same(watched[2:], recalibrated(processes, [], shuffle=True)[2:], 0)


def test_recalibration_turns_functional_dropout_off_and_lets_a_step_differentiate():
    class Penalised(Regression):
        def loss(self, batch):
            assert self.training
            inputs = nn.functional.dropout(batch[0], 0.5, self.training).requires_grad_()
            loss = super().loss((inputs, batch[1]))
            return loss + torch.autograd.grad(loss, inputs, create_graph=True)[0].square().sum()

    callbacks = [dopt.BatchNormRecalibration(batches=12)]
    model, _ = fit(dopt.LocalSGD(period=1, workers=2), samples(36), module=Penalised, max_steps=1, callbacks=callbacks)
    assert_same(model.net[2].running_mean, model.net[:2](samples(36).tensors[0]).mean(0).detach())


def test_testing_an_earlier_checkpoint_does_not_rewind_a_monitor():
    monitor, saver = dopt.ClientMonitor(), ModelCheckpoint(".", "{step}", save_top_k=-1)
    model, trainer = fit(dopt.FedAvg(workers=2), samples(12), max_epochs=3, callbacks=[monitor, saver])
    model.test_step = lambda batch, batch_idx: None
    trainer.test(model, DataLoader(samples(3)), ckpt_path="step=1.ckpt")
    assert column(monitor.history, "step") == [1, 2, 3]
