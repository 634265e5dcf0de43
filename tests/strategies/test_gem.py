"""GEM and AGEM against a plain loop that averages every task's gradient."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dopt import AGEM, GEM, AllReduceSGD, EpisodicMemory, GradientProjection, TrafficMonitor
from tests.strategies.plain_tasks import ORIGIN, PER_TASK, STEPS, TASKS, gem_rule, learn, plain_continual, through
from tests.strategies.problem import (
    Regression,
    assert_same,
    everywhere,
)
from tests.support.training import quiet_trainer

pytestmark = pytest.mark.shares_processes


@pytest.mark.parametrize("processes", [1, 2, 3])
@pytest.mark.parametrize("margin", [0, 0.5])
def test_gem_follows_the_equations(margin, processes):
    weights, memory, seen = learn(processes, through(GEM, margin=margin))
    assert_same(weights, plain_continual(seen, gem_rule(memory, margin)), 1e-8)


def test_the_projection_comes_before_clipping():
    weights, memory, seen = learn(1, through(GEM), gradient_clip_val=0.4)
    assert_same(weights, plain_continual(seen, gem_rule(memory, 0.5), clip=0.4), 1e-8)


@pytest.mark.parametrize("processes", [1, 2])
def test_agem_projects_against_a_sample_of_all_memories(processes):
    weights, memory, seen = learn(processes, through(AGEM))

    def rule(g, gradient_on, task, step):
        r = gradient_on(seen[task, step, False])
        return g - (g @ r) / (r @ r) * r if g @ r < 0 else g

    assert_same(weights, plain_continual(seen, rule), 1e-8)
    draws = [[target.item() for _, target in seen[3, step, False]] for step in range(STEPS)]
    assert [len(draw) for draw in draws] == [PER_TASK] * STEPS
    assert len({frozenset(draw) for draw in draws}) > 1
    assert {ORIGIN[target] for draw in draws for target in draw} == {0, 1, 2}
    assert set(sum(draws, [])) <= {target.item() for task in memory for _, target in task}


@pytest.mark.parametrize("kind", [GEM, AGEM])
@pytest.mark.slow
def test_the_layout_changes_neither_memory_nor_weights(kind):
    weights, memory, _ = learn(1, through(kind))
    assert_same(learn(2, through(kind))[:2], (weights, memory), 1e-8)
    for index, task in enumerate(memory):
        targets = {target.item() for _, target in task}
        assert [ORIGIN[target] for target in targets] == [index] * PER_TASK
        assert targets != set(TASKS[index].tensors[1][:PER_TASK, 0].tolist())


def callback_alone(memory):
    return {"callbacks": [GradientProjection(memory)]}


@pytest.mark.parametrize("method", [through(GEM), callback_alone], ids=["strategy", "callback"])
def test_accumulation_gives_one_projection_per_update_and_the_weights_of_one_large_batch(method):
    torch.manual_seed(0)
    weights, _, seen = learn(1, method, batch_size=1, accumulate_grad_batches=4)
    torch.manual_seed(0)
    assert_same(weights, learn(1, method, batch_size=4)[0], 1e-8)
    assert {len(replayed) / task for (task, _, own), replayed in seen.items() if not own} == {PER_TASK}


class Classifier(Regression):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 10))

    def loss(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.slow
def test_five_tasks_on_two_processes_cost_at_most_half_again_the_traffic_of_allreduce():
    from sklearn.datasets import load_digits

    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    tasks = [TensorDataset(images[:800, torch.randperm(64)].float() / 16, labels[:800]) for _ in range(5)]

    def bytes_sent(strategy):
        model, total = Classifier(), 0
        for task in tasks:
            monitor = TrafficMonitor()
            trainer = quiet_trainer(strategy(), 2, max_epochs=1, callbacks=[monitor], log_every_n_steps=1)
            trainer.fit(model, DataLoader(task, batch_size=10))
            total += monitor.history[-1]["dopt/bytes_sent"]
        return total

    def run():
        return bytes_sent(AllReduceSGD), bytes_sent(partial(GEM, memory=EpisodicMemory(per_task=64, batch_size=64)))

    for plain, gem in everywhere(2, run):
        assert plain < gem <= 1.5 * plain
