"""PrivateFedAvg: the rule against a plain loop, the noise by its statistics, and ε against Opacus."""

import sys
from functools import partial

import pytest
import torch
from opacus.accountants import RDPAccountant
from torch import nn

import lightning_dopt as dopt
from lightning_dopt import privacy
from tests.support.processes import first_of, on_processes
from tests.support.toys import (
    SGD,
    Net,
    SaveAfterBatches,
    assert_same,
    distance,
    fit,
    samples,
    shards,
    state_of,
    trained,
    warnings_about,
)

private = partial(dopt.PrivateFedAvg, workers=6, clip=0.4, noise_multiplier=1.0, sampling_rate=0.3)


def flat(module):
    return nn.utils.parameters_to_vector(module.parameters()).detach()


@pytest.mark.parametrize("devices", [1, 2, 3])
def test_without_noise_it_follows_the_equations(devices):
    def run():
        monitor, strategy = dopt.ClientMonitor(), private(noise_multiplier=0, partition=shards(6, 8), noise_seed=1)
        fit(module := Net(), strategy, callbacks=[monitor], devices=devices, max_epochs=12)
        return flat(module), monitor.cohorts

    actual, cohorts = first_of(devices, run)
    c, lengths = flat(Net()), []
    for cohort in cohorts:
        total = 0
        for k in cohort:
            nn.utils.vector_to_parameters(c.clone(), (client := Net()).parameters())
            for start in (8 * k, 8 * k + 4):
                client.zero_grad()
                client.loss(samples(96)[start : start + 4]).backward()
                SGD(client.parameters()).step()
            lengths.append(float((flat(client) - c).norm()))
            total += (flat(client) - c) * min(1, 0.4 / lengths[-1])
        c = c + total / (0.3 * 6)
    assert min(lengths) < 0.4 < max(lengths) and [] in cohorts and 12 < sum(map(len, cohorts)) < 32
    assert_same(actual, c, 1e-9)


class Idle(Net):
    def __init__(self):
        super().__init__(partial(SGD, lr=0))
        self.room = nn.Parameter(torch.zeros(20_000, dtype=torch.float64))


def test_noise_is_added_once_in_every_round_even_if_nobody_joins():
    strategy = partial(private, sampling_rate=1e-6, noise_multiplier=2, workers=5, noise_seed=0)
    noise = trained(Idle(), strategy(), max_epochs=4, devices=2)["room"] / (2 * 0.4 / (1e-6 * 5))
    assert (noise.mean().item(), noise.std().item()) == pytest.approx((0, 4**0.5), abs=0.05)


def test_without_its_own_seed_no_two_runs_are_alike_but_all_processes_are():
    def run():
        fit(module := Net(), private(), devices=2, max_epochs=2, save="end.ckpt")
        return state_of(module)

    (first, second), (again, _) = on_processes(2, run), on_processes(2, run)
    assert_same(first, second)
    assert distance(first, again) > 0.01


def test_epsilon_is_the_published_one():
    assert privacy.epsilon([[1.0, 0.01, 1000]], 1e-5) == pytest.approx(2.10, abs=0.005)


@pytest.mark.filterwarnings("ignore:Optimal order")
def test_epsilon_survives_a_resume_with_other_arguments():
    fit(Net(), private(), max_epochs=4, callbacks=[SaveAfterBatches(3)])
    strategy, accountant = private(noise_multiplier=2.0), RDPAccountant()
    trainer = fit(Net(), strategy, max_epochs=5, resume="3.ckpt")
    accountant.history = [(1.0, 0.3, 3), (2.0, 0.3, 2)]
    assert trainer.callback_metrics["dopt/epsilon"] == strategy.epsilon == pytest.approx(accountant.get_epsilon(1e-5))


def test_without_opacus_it_trains_and_says_so_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "opacus", None)
    with warnings_about("Opacus") as found:
        trainer = fit(Net(), private(), max_epochs=3)
    assert len(found) == 1 and trainer.global_step == 3 and "dopt/epsilon" not in trainer.callback_metrics


@pytest.mark.parametrize(
    "arguments",
    [
        {"aggregator": dopt.Median()},
        {"cohort": print},
        {"workers_per_round": 2},
        {"weighting": "samples"},
        {"personal": "head.*"},
        {"compression": "int8"},
        {"clip": 0},
        {"sampling_rate": 1.5},
        {"delta": 1},
    ],
    ids=str,
)
def test_what_would_void_the_bound_is_refused(arguments):
    with pytest.raises(ValueError, match=f"`{next(iter(arguments))}"):
        private(**arguments)


class Tracking(Net):
    def __init__(self, start):
        super().__init__()
        self.register_buffer("level", start)

    def training_step(self, batch, batch_idx):
        self.level = batch[1].mean()
        return self.loss(batch)


@pytest.mark.parametrize("module", [Net(noisy=True), Tracking(torch.zeros(()).double()), Tracking(None)])
def test_a_buffer_that_training_changes_is_refused(module):
    before = flat(module)
    with pytest.raises(ValueError, match="changes the buffer.*GroupNorm"):
        fit(module, private(sampling_rate=1))
    assert_same(flat(module), before)
