"""Every rule reaches its own optimum. Worker k minimises a_k (w − t_k)² / 2, so the whole's is Σ a_k t_k / Σ a_k."""

from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_dopt as dopt
from lightning_dopt._engine.exchanges.mixing import correct_buffers
from tests.support.processes import first_of
from tests.support.toys import assert_same, fit

pytestmark = [pytest.mark.shares_processes, pytest.mark.slow]

CURVATURES, TARGETS = [1.0, 2.0, 1.5, 0.5], [0.0, 1.0, 2.0, 9.0]
OPTIMUM = (0 + 2 + 3 + 4.5) / 5


class Quadratic(pl.LightningModule):
    def __init__(self, momentum=0.0, lr=0.1):
        super().__init__()
        self.w, self.momentum, self.lr = nn.Parameter(torch.zeros(1, dtype=torch.float64)), momentum, lr

    def training_step(self, batch, batch_idx):
        curvature, target = batch
        return (curvature * (self.w - target).square()).mean() / 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=self.momentum)


def solve(strategy, steps=200, curvatures=CURVATURES, shards=((0,), (1,), (2,), (3,)), module=Quadratic, **options):
    data = TensorDataset(torch.tensor(curvatures).double(), torch.tensor(TARGETS).double())
    fit(model := module(), strategy(partition=list(map(list, shards))), DataLoader(data, 4), max_steps=steps, **options)
    return model.w.item()


EXACT = {
    "AllReduceSGD": dopt.AllReduceSGD,
    "GEM": dopt.GEM,
    "AGEM": dopt.AGEM,
    "ExperienceReplay": dopt.ExperienceReplay,
    "LocalSGD at every step": partial(dopt.LocalSGD, period=1),
    "GradientTracking": dopt.GradientTracking,
    "FedAvg with one step": dopt.FedAvg,
    "Scaffold": partial(dopt.Scaffold, local_steps=5),
    "Scaffold with half of the clients": partial(dopt.Scaffold, local_steps=5, workers_per_round=2),
    "PrivateFedAvg": partial(dopt.PrivateFedAvg, clip=10, noise_multiplier=0, sampling_rate=1),
}
WITH_DRIFT = {
    "DecentralizedSGD": dopt.DecentralizedSGD,
    "ChocoSGD": partial(dopt.ChocoSGD, compression="int8"),
    "QuasiGlobalSGD": dopt.QuasiGlobalSGD,
    "LocalSGD": partial(dopt.LocalSGD, period=4, delay=2),
    "DiLoCo": partial(dopt.DiLoCo, period=4),
    "ElasticAveraging": partial(dopt.ElasticAveraging, period=1),
    "Parle": partial(dopt.Parle, period=2, outer_lr=0.5, scoping=0),
    "FedAvg": partial(dopt.FedAvg, local_steps=5),
}


@pytest.mark.parametrize("strategy", EXACT.values(), ids=EXACT)
def test_a_rule_without_drift_reaches_the_optimum_of_the_whole(strategy):
    assert solve(strategy) == pytest.approx(OPTIMUM, abs=1e-6)


@pytest.mark.parametrize("strategy", WITH_DRIFT.values(), ids=WITH_DRIFT)
def test_a_rule_with_drift_reaches_it_where_the_workers_have_one_curvature(strategy):
    module = partial(Quadratic, momentum=0.5)
    assert solve(strategy, 400, [1.0] * 4, module=module) == pytest.approx(3, abs=1e-3)


def test_the_search_reaches_an_optimum_that_all_workers_share():
    assert solve(dopt.RandomSearch, shards=[(0, 1, 2, 3)] * 2) == pytest.approx(OPTIMUM, abs=1e-6)


@pytest.mark.parametrize(("weighting", "optimum"), [("samples", OPTIMUM), ("uniform", (5 / 3 + 4.5) / (4.5 / 3 + 0.5))])
def test_scaffold_weighs_its_controls_as_it_does_its_models(weighting, optimum):
    strategy = partial(dopt.Scaffold, local_steps=3, weighting=weighting)
    assert solve(strategy, shards=[(0, 1, 2), (3,)]) == pytest.approx(optimum, abs=1e-6)


@pytest.mark.parametrize("kind", [dopt.GradientTracking, dopt.Scaffold])
def test_a_lost_file_of_workers_does_not_move_the_optimum(kind):
    strategy = partial(kind, checkpoints="local")
    first_of(2, partial(solve, strategy, 15, devices=2, save="run.ckpt"))
    next(Path().rglob("*-1.pt")).unlink()
    with pytest.warns(UserWarning, match="No process has the file"):
        assert solve(strategy, 300, resume="run.ckpt") == pytest.approx(OPTIMUM, abs=1e-6)


@pytest.mark.parametrize(
    ("shards", "optimum"), [([(0,), (1,), (2,)], 5 / 4.5), ([(0,), (1,), (2,), (3,), (3,)], 14 / 5.5)]
)
def test_scaffold_follows_clients_that_leave_and_join(shards, optimum):
    solve(dopt.Scaffold, 15, save="run.ckpt")
    with pytest.warns(UserWarning, match="split anew"):
        assert solve(dopt.Scaffold, shards=shards, resume="run.ckpt") == pytest.approx(optimum, abs=1e-6)


class Normed(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(1).double()

    def training_step(self, batch, batch_idx):
        return self.norm(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize(
    "strategy",
    [dopt.DecentralizedSGD, partial(dopt.DecentralizedSGD, "complete"), partial(dopt.LocalSGD, period=3, delay=2)],
)
def test_statistics_keep_their_pace_behind_a_step(strategy):
    """Worker k's batches have the mean k and the variance 2, so the workers' mean moves as one BatchNorm does."""
    inputs = torch.tensor([[k + each] for k in range(8) for each in (-1.0, 1.0)]).double()
    shards = [[2 * k, 2 * k + 1] for k in range(8)]
    fit(module := Normed(), strategy(partition=shards), DataLoader(TensorDataset(inputs), 2), max_steps=11)
    assert module.norm.running_mean.item() == pytest.approx(3.5 * (1 - 0.9**11))
    assert module.norm.running_var.item() == pytest.approx(2 - 0.9**11)


def test_a_correction_keeps_a_variance_positive_and_a_placeholder_as_it_is():
    inf = torch.inf
    now, sent, mixed = torch.tensor([[3, 1, -1, -inf, 2], [2, 5, 5, -inf, -inf], [4, 3, 3, -inf, -inf]])
    correct_buffers(now, sent, mixed, own_weight=0.25)
    assert now.tolist() == [5, 3 + 0.25 * (1 - 5), -3, -inf, 2]


def plain_quasi_global(rate_of, steps=6, beta=0.5):
    x, m = torch.zeros(2, 4, dtype=torch.float64)
    for step in range(steps):
        rates = torch.tensor([rate_of(step, k) for k in range(4)], dtype=torch.float64)
        stepped = x - rates * (beta * m + torch.tensor(CURVATURES) * (x - torch.tensor(TARGETS)))
        mixed = (stepped + stepped.roll(1) + stepped.roll(-1)) / 3
        x, m = mixed, beta * m + (1 - beta) * (x - mixed) / rates
    return x.mean().item()


@pytest.mark.parametrize("vectorize", [False, True])
@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_before_optimizer_step", "optimizer_step"])
def test_quasi_global_momentum_uses_the_rate_of_the_step_whichever_hook_sets_it(hook, vectorize):
    def rate_of(step, worker):
        return 0.1 if step == 0 else 0.02 * (step + worker)

    def set_rate(self, *arguments):
        if hook == "optimizer_step":
            pl.LightningModule.optimizer_step(self, *arguments)
        step = self.trainer.strategy.world.step - (hook != "optimizer_step")
        self.trainer.optimizers[0].param_groups[0]["lr"] = rate_of(step, self.global_rank)

    module = partial(type("Warming", (Quadratic,), {hook: set_rate}), momentum=0.5)
    actual = solve(partial(dopt.QuasiGlobalSGD, vectorize=vectorize), 6, module=module)
    assert_same(actual, plain_quasi_global(rate_of), 1e-9)
