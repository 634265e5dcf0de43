"""Four tasks in sequence, for the library and for a plain loop."""

from collections import defaultdict

import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

from lightning_dopt import EpisodicMemory
from tests.strategies.problem import (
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
from tests.strategies.solver import projected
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
