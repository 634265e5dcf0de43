"""The summary, the monitors and the warnings state true figures, and memory follows the cohort."""

import logging
import re

import pytest
import torch
from torch import nn

import lightning_dopt as dopt
from tests.support.processes import on_processes
from tests.support.toys import Net, Scored, fit, loader, warnings_about


class Heavy(Net):
    """It has 800 kB of weights, to three digits."""

    def __init__(self):
        super().__init__()
        self.room = nn.Parameter(torch.zeros(100_000, dtype=torch.float64))


def stated_memory(caplog, *arguments, **options):
    with caplog.at_level(logging.INFO, "lightning.pytorch"):
        fit(*arguments, max_steps=1, **options)
    number, unit = re.findall(r"memory for worker state: about ([\d.]+) (k|M|G)B", caplog.text)[-1]
    return float(number) * 1000 ** " kMG".index(unit)


@pytest.mark.parametrize(
    "strategy",
    [
        lambda clients, **common: dopt.PrivateFedAvg(clip=1, noise_multiplier=1, sampling_rate=10 / clients, **common),
        lambda clients, **common: dopt.FedAvg(cohort=lambda round, _: list(range(10)), **common),
    ],
    ids=["by chance", "by a function"],
)
def test_vectorized_clients_need_memory_for_a_cohort_however_it_is_chosen(strategy, caplog):
    few, many = (stated_memory(caplog, Heavy(), strategy(n, workers=n, vectorize=True), loader(n)) for n in (40, 1000))
    assert many == few < 40 * 800_000


def test_gems_summary_counts_a_gradient_for_each_past_task(caplog):
    module, memory = Heavy(), dopt.EpisodicMemory(per_task=4)
    stated = [stated_memory(caplog, module, dopt.GEM(memory=memory)) for _ in range(4)]
    assert stated[3] - stated[1] == pytest.approx(2 * 800_000, rel=0.02)


def test_experience_replay_reports_no_projections():
    module, memory, monitor = Scored(), dopt.EpisodicMemory(per_task=4), dopt.ContinualMonitor("val_loss", mode="min")
    for _ in range(2):
        fit(module, dopt.ExperienceReplay(memory=memory), validation=loader(8), callbacks=[monitor], max_steps=2)
    assert monitor.summary["dopt/projection_rate"] == 0


@pytest.mark.parametrize("sync_dist", [False, True])
def test_a_federated_log_covers_all_processes_and_is_not_told_to_use_sync_dist(sync_dist):
    class Logging(Net):
        def training_step(self, batch, batch_idx):
            self.log("client", float(self.worker), on_step=False, on_epoch=True, sync_dist=sync_dist)
            return self.loss(batch)

    def run():
        with warnings_about("sync_dist") as found:
            return fit(Logging(), dopt.Scaffold(workers=4), devices=2).callback_metrics["client"].item(), found

    assert on_processes(2, run) == [(1.5, [])] * 2


@pytest.mark.parametrize(("steps", "said"), [(8, "trained apart"), (12, "some of the weights were never exchanged")])
def test_a_run_within_its_first_period_is_told_what_was_exchanged(steps, said):
    with pytest.warns(UserWarning, match=said):
        fit(Net(), dopt.DiLoCo(period=20, fragments=2, workers=2), max_steps=steps)
