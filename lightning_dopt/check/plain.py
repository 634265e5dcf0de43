"""A small problem, and each family of rules as a plain loop on the host. Nothing here uses the library."""

from collections.abc import Callable

import torch
from torch import Tensor

STEPS = 8
PERIOD = 4
BATCH = 4
RATE = 0.05
WIDTH = 320


class Problem:
    """Least squares in float64. Each worker has a shard with a batch for each step, and the weights start at zero."""

    def __init__(self, workers: int) -> None:
        generator = torch.Generator().manual_seed(0)
        self.workers = workers
        size = STEPS * BATCH
        self.inputs = torch.randn(workers * size, WIDTH, dtype=torch.float64, generator=generator) / WIDTH**0.5
        self.targets = self.inputs @ torch.randn(WIDTH, dtype=torch.float64, generator=generator)
        self.shards = [list(range(k * size, (k + 1) * size)) for k in range(workers)]

    def zeros(self) -> Tensor:
        return self.inputs.new_zeros(self.workers, WIDTH)

    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        """With a row for each worker."""
        inputs = self.inputs.view(-1, STEPS, BATCH, WIDTH)
        targets = self.targets.view(-1, STEPS, BATCH)
        return inputs[:, step], targets[:, step]

    def gradients(self, x: Tensor, step: int) -> Tensor:
        inputs, targets = self.batch(step)
        return torch.einsum("kb,kbw->kw", torch.einsum("kbw,kw->kb", inputs, x) - targets, inputs) * 2 / BATCH


def int8(rows: Tensor) -> Tensor:
    scales = [(block.abs().amax(-1, keepdim=True) / 127).float().double() for block in rows.split(256, -1)]
    return torch.cat([(b / s).nan_to_num().round() * s for b, s in zip(rows.split(256, -1), scales, strict=True)], -1)


def _ring(x: Tensor) -> Tensor:
    return (x.roll(1, 0) + x.roll(-1, 0) - 2 * x) / 3


def allreduce(problem: Problem) -> Tensor:
    x = problem.zeros()
    for step in range(STEPS):
        x -= RATE * problem.gradients(x, step).mean(0)
    return x[0]


def gossip(problem: Problem) -> Tensor:
    x = problem.zeros()
    for step in range(STEPS):
        x += _ring(x) - RATE * problem.gradients(x, step)
    return x


def choco(problem: Problem) -> Tensor:
    x = problem.zeros()
    public = problem.zeros()
    for step in range(STEPS):
        public += int8(x - public)
        x += _ring(public) / 2 - RATE * problem.gradients(x, step)
    return x


def diloco(problem: Problem) -> Tensor:
    """In int8, with a delay of one step. The last round's correction is still on its way."""
    x = problem.zeros()
    errors = problem.zeros()
    sent = problem.zeros()
    centre = x[0].clone()
    momentum = x[0].clone()
    for step in range(STEPS):
        x -= RATE * problem.gradients(x, step)
        if step % PERIOD == 0:
            x += centre - sent
        if (step + 1) % PERIOD == 0:
            sent = x.clone()
            errors = errors + x - centre
            messages = int8(errors)
            errors = errors - messages
            change = int8(messages.mean(0))
            momentum = 0.9 * momentum + change
            centre += 0.7 * (change + 0.9 * momentum)
    return centre


def elastic(problem: Problem) -> Tensor:
    x = problem.zeros()
    centre = problem.zeros()[0]
    for step in range(STEPS):
        x -= RATE * problem.gradients(x, step)
        if (step + 1) % PERIOD == 0:
            pulls = 0.9 / problem.workers * (x - centre)
            x = x - pulls
            centre = centre + pulls.sum(0)
    return centre


def fedavg(problem: Problem) -> Tensor:
    x = problem.zeros()
    for step in range(STEPS):
        x -= RATE * problem.gradients(x, step)
        if (step + 1) % PERIOD == 0:
            x[:] = x.mean(0)
    return x[0]


def random_search(problem: Problem, direction: Callable[[int, int], Tensor]) -> Tensor:
    """On a quadratic loss, the difference of two losses is exactly the slope along the direction."""
    x = problem.zeros()
    for step in range(STEPS):
        directions = torch.stack([direction(step, worker) for worker in range(problem.workers)])
        x -= RATE * (directions * (directions * problem.gradients(x, step)).sum(1, keepdim=True)).mean(0)
    return x[0]


def agem(problem: Problem, inputs: Tensor, targets: Tensor) -> Tensor:
    x = problem.zeros()
    for step in range(STEPS):
        gradient = problem.gradients(x, step).mean(0)
        past = (inputs @ x[0] - targets) @ inputs
        x -= RATE * (gradient - (gradient @ past).clamp(max=0) / (past @ past) * past)
    return x[0]
