"""GEM, AGEM and GradientProjection against a plain loop that averages every task's gradient."""

from collections import defaultdict
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

from lightning_dopt import AGEM, GEM, AllReduceSGD, EpisodicMemory, ExperienceReplay, GradientProjection, TrafficMonitor
from tests.algorithms.problem import (
    BATCH,
    DECAY,
    MOMENTUM,
    Regression,
    assert_same,
    everywhere,
    flat,
    samples,
    shards_of,
)
from tests.algorithms.solver import projected
from tests.support.training import quiet_trainer

WORKERS, STEPS, PER_TASK = 3, 4, 7
SHARDS = shards_of([STEPS * BATCH] * WORKERS)
TASKS = [samples(WORKERS * STEPS * BATCH, seed) for seed in range(4)]
ORIGIN = {target.item(): index for index, task in enumerate(TASKS) for target in task.tensors[1]}


class Learner(Regression):
    """Notes the samples of each update, by the task being learnt and by whether they belong to it."""

    def __init__(self):
        super().__init__(batch_norm=False)
        self.task, self.seen = 0, defaultdict(list)

    def training_step(self, batch, batch_idx):
        for sample in zip(*batch, strict=True):
            self.seen[self.task, self.global_step, ORIGIN[sample[1].item()] == self.task].append(sample)
        return self.loss(batch)


def learn(processes, method, batch_size=BATCH, **options):
    """The final weights, the memory, and the samples that all processes saw. `method` gives the Trainer's arguments."""

    def run():
        model, memory = Learner(), EpisodicMemory(per_task=PER_TASK)
        for model.task, task in enumerate(TASKS):
            trainer = quiet_trainer(devices=processes, precision="64-true", max_epochs=1, **method(memory), **options)
            trainer.fit(model, DataLoader(task, batch_size=batch_size))
        return flat(model), memory.tasks, model.seen

    results, seen = everywhere(processes, run), defaultdict(list)
    for weights, _, own in results:
        assert_same(weights, results[0][0], 1e-12)
        for key, value in own.items():
            seen[key] += value
    return results[0][0], results[0][1], seen


def through(kind, **options):
    return lambda memory: {"strategy": kind(memory=memory, workers=WORKERS, partition=SHARDS, seed=0, **options)}


def plain_continual(seen, rule, clip=torch.inf):
    """`rule(g, gradient_on, task, step)` gives the gradient to use."""
    model, changed = Regression(batch_norm=False), []

    def gradient_on(batch):
        return nn.utils.parameters_to_vector(
            torch.autograd.grad(model.loss(default_collate(batch)), model.parameters())
        )

    for task in range(len(TASKS)):
        theta = nn.Parameter(flat(model))
        optimizer = MOMENTUM([theta])
        for step in sorted(step for index, step, own in seen if index == task and own):
            g = gradient_on(seen[task, step, True])
            theta.grad = rule(g, gradient_on, task, step) if task else g
            changed.append(theta.grad is not g)
            nn.utils.clip_grad_norm_([theta], clip)
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= DECAY
            nn.utils.vector_to_parameters(theta.detach().clone(), model.parameters())
    assert sum(changed) >= 2, "the tasks hardly conflict, so the comparison would prove little"
    return flat(model)


def gem_rule(memory, margin):
    return lambda g, gradient_on, task, step: projected(g, torch.stack([gradient_on(m) for m in memory[:task]]), margin)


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
def test_the_layout_changes_neither_memory_nor_weights(kind):
    weights, memory, _ = learn(1, through(kind))
    assert_same(learn(2, through(kind))[:2], (weights, memory), 1e-8)
    for index, task in enumerate(memory):
        targets = {target.item() for _, target in task}
        assert [ORIGIN[target] for target in targets] == [index] * PER_TASK
        assert targets != set(TASKS[index].tensors[1][:PER_TASK, 0].tolist())


@pytest.mark.parametrize(("strategy", "processes", "margin"), [("auto", 1, 0), ("ddp", 2, 0), ("ddp", 2, 0.5)])
def test_the_callback_gives_gem_under_a_stock_strategy(strategy, processes, margin):
    weights, memory, seen = learn(
        processes, lambda memory: {"strategy": strategy, "callbacks": [GradientProjection(memory, margin=margin)]}
    )
    assert_same(weights, plain_continual(seen, gem_rule(memory, margin)), 1e-8)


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


@pytest.mark.parametrize("processes", [1, 2, 3])
def test_experience_replay_adds_the_gradient_on_a_sample_of_all_memories(processes):
    weights, _, seen = learn(processes, through(ExperienceReplay, weight=0.7))
    assert {len(seen[task, 0, False]) for task in (1, 2, 3)} == {PER_TASK}
    assert_same(weights, plain_continual(seen, lambda g, on, task, step: g + 0.7 * on(seen[task, step, False])))


def learn_within_a_total(task, memory, model, **options):
    trainer = quiet_trainer(
        ExperienceReplay(memory=memory, seed=0), precision="64-true", max_epochs=options.get("epochs", 1)
    )
    trainer.fit(model, DataLoader(TASKS[task], batch_size=12), ckpt_path=options.get("resume"))
    trainer.save_checkpoint("task.ckpt")
    return [[target.item() for _, target in kept] for kept in memory.tasks]


def test_a_total_is_shared_evenly_among_the_tasks_so_far():
    memory, model = EpisodicMemory(total=25), Regression(batch_norm=False)
    kept = [learn_within_a_total(task, memory, model) for task in range(4)]
    assert [list(map(len, each)) for each in kept] == [[25], [12] * 2, [8] * 3, [6] * 4]
    assert [{ORIGIN[target] for target in task} for task in kept[3]] == [{0}, {1}, {2}, {3}]
    assert set(kept[3][0]) < set(kept[1][0]) and kept[3][0] != kept[0][0][:6]


def test_a_task_that_is_taken_up_again_gives_the_earlier_ones_their_samples_back():
    def run(*parts):
        memory, model = EpisodicMemory(total=20), Regression(batch_norm=False)
        learn_within_a_total(0, memory, model)
        for options in parts:
            kept = learn_within_a_total(
                1, EpisodicMemory(total=20) if "resume" in options else memory, model, **options
            )
        return kept, flat(model)

    assert_same(run({}, {"epochs": 2, "resume": "task.ckpt"}), run({"epochs": 2}))
