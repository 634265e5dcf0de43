"""GEM and A-GEM with their defaults, in the paper's setting, beside loops that take a task's memory as one batch."""

import argparse
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks import contenders, report
from benchmarks.jobs import Clock, Job, take_turns
from benchmarks.report import Row
from benchmarks.workloads import Batch, Samples, Workload
from lightning_dopt import AGEM, GEM, EpisodicMemory

TASKS, PER_TASK, MARGIN = 4, 256, 0.5


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 10))


WORKLOAD = Workload(network, Samples.random([784], 60_000), batch_size=10, rate=0.1, momentum=0.0, as_tensors=True)


def past_tasks(device: torch.device | str = "cpu") -> list[Batch]:
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(TASKS, PER_TASK, 784, generator=generator)
    labels = torch.randint(10, (TASKS, PER_TASK), generator=generator)
    return list(zip(inputs.to(device), labels.to(device), strict=True))


def gradient_of(model: nn.Module, batch: Batch) -> Tensor:
    gradients = torch.autograd.grad(cross_entropy(model(batch[0]), batch[1]), list(model.parameters()))
    return torch.cat([gradient.flatten() for gradient in gradients])


def update(model: nn.Module, optimizer: torch.optim.Optimizer, gradient: Tensor) -> None:
    weights = list(model.parameters())
    for weight, part in zip(weights, gradient.split([weight.numel() for weight in weights]), strict=True):
        weight.grad = part.view_as(weight)
    optimizer.step()


def no_memory(clock: Clock) -> None:
    model = WORKLOAD.model().to(clock.device)
    optimizer = WORKLOAD.optimizer(model.parameters())
    for batch in WORKLOAD.batches(clock.device):
        contenders.step(model, optimizer, batch)
        clock.tick(model)


def bare_gem(clock: Clock) -> None:
    model, tasks = WORKLOAD.model().to(clock.device), past_tasks(clock.device)
    optimizer = WORKLOAD.optimizer(model.parameters())
    for batch in WORKLOAD.batches(clock.device):
        past = torch.stack([gradient_of(model, task) for task in tasks])
        gradient = gradient_of(model, batch)
        if (dots := past @ gradient).min() < 0:
            gram = (past @ past.T).double().cpu().numpy()
            root = np.linalg.cholesky(gram)
            excess, _ = nnls(root.T, -np.linalg.solve(root, dots.cpu().numpy() + MARGIN * gram.sum(1)))
            gradient += torch.from_numpy(excess + MARGIN).to(past) @ past
        update(model, optimizer, gradient)
        clock.tick(model)


def bare_agem(clock: Clock, by_task: bool = True) -> None:
    """``by_task``, as the strategy does it, a module can choose its head by the batch."""
    model = WORKLOAD.model().to(clock.device)
    optimizer = WORKLOAD.optimizer(model.parameters())
    inputs, labels = map(torch.cat, zip(*past_tasks(clock.device), strict=True))
    for batch in WORKLOAD.batches(clock.device):
        drawn = torch.randperm(len(labels))[:PER_TASK]
        parts = [drawn[drawn // PER_TASK == task] for task in range(TASKS)] if by_task else [drawn]
        past = sum(gradient_of(model, (inputs[part], labels[part])) * (len(part) / PER_TASK) for part in parts)
        gradient = gradient_of(model, batch)
        if (dot := past @ gradient) < 0:
            gradient -= dot / (past @ past) * past
        update(model, optimizer, gradient)
        clock.tick(model)


def ours(clock: Clock, kind: type) -> None:
    memory = EpisodicMemory(per_task=PER_TASK)
    memory.tasks = [list(zip(*task, strict=True)) for task in past_tasks()]
    contenders.lightning(WORKLOAD, clock, kind, memory=memory)


def measure(options: argparse.Namespace) -> Iterator[Row]:
    cases = {"gem": (bare_gem, GEM), "agem": (bare_agem, AGEM)}
    for bare, kind in (cases[case] for case in options.cases):
        loops = {"Bare loop": bare, kind.__name__: partial(ours, kind=kind)}
        if kind is AGEM:
            loops["Bare loop, all tasks in one batch"] = partial(bare, by_task=False)
        jobs = {name: Job(loop, options.accelerator, options.steps or 40, warmup=8) for name, loop in loops.items()}
        yield from take_turns(f"{kind.__name__}, {TASKS} past tasks", jobs, options.repeats, options.cpu_time)


def main(argv: Sequence[str] | None = None) -> list[Row]:
    parser = report.command_line(__doc__, repeats=15, cases=["gem", "agem"])
    return report.run("continual", parser.parse_args(argv), measure, report.compare)


if __name__ == "__main__":
    main()
