"""The parts of the plain loops that the strategies are compared with. Nothing here uses the library."""

import itertools

import torch
from torch.nn import functional

from tests.strategies.problem import BATCH, DECAY, MOMENTUM, SHARD, Outcome, flat, network, samples, shards_of

START = flat(network())
SHAPES = {f"net.{name}": weight.shape for name, weight in network().named_parameters()}
ROUNDING = {"bf16": torch.bfloat16, "fp16": torch.float16, None: torch.float64}


def named(x):
    pieces = x.split([shape.numel() for shape in SHAPES.values()])
    return {name: piece.view(shape) for (name, shape), piece in zip(SHAPES.items(), pieces, strict=True)}


def state_dict(x, statistics, batches):
    buffers = {
        "running_mean": statistics[0],
        "running_var": statistics[1],
        "num_batches_tracked": torch.tensor(batches),
    }
    return named(x) | {f"net.2.{name}": value for name, value in buffers.items()}


def loss(x, statistics, batch):
    """The loss of `Regression` at the flat weights x. It updates BatchNorm's (mean, variance) in place."""
    first, first_bias, scale, shift, last, last_bias = named(x).values()
    hidden = functional.linear(batch[0], first, first_bias).tanh()
    mean, variance = statistics.clone().unbind()
    hidden = functional.batch_norm(hidden, mean.data, variance.data, scale, shift, training=True)
    statistics.copy_(torch.stack([mean, variance]))
    return functional.mse_loss(functional.linear(hidden, last, last_bias), batch[1])


def quantised(x, compression):
    return x.to(ROUNDING[compression]).double()


def mean(tensors):
    return torch.stack(list(tensors)).mean(0)


class Stepper:
    """A flat vector `x` and the optimizer that steps it."""

    def __init__(self, optimizer):
        self._x = torch.nn.Parameter(START.clone())
        self.optimizer = optimizer([self._x])

    @property
    def x(self):
        return self._x.detach().clone()

    @x.setter
    def x(self, value):
        self._x.data.copy_(value)

    def descend(self, gradient, clip=None):
        self._x.grad = gradient.clone()
        if clip:
            torch.nn.utils.clip_grad_norm_([self._x], clip)
        self.optimizer.step()


class Replica(Stepper):
    """One set of weights. Each shard is a worker with batches and statistics of its own."""

    def __init__(self, data, shards, optimizer=MOMENTUM):
        super().__init__(optimizer)
        self.batches = [itertools.cycle([data[s[i : i + BATCH]] for i in range(0, len(s), BATCH)]) for s in shards]
        self.statistics = [torch.tensor([[0.0] * 4, [1.0] * 4], dtype=torch.float64) for _ in shards]
        self.seen, self.losses = 0, []

    @property
    def rate(self):
        return self.optimizer.param_groups[0]["lr"]

    def gradients(self):
        """Each worker's gradient on its next batch."""
        self.seen += 1
        self.losses = [loss(self._x, s, next(b)) for s, b in zip(self.statistics, self.batches, strict=True)]
        return [torch.autograd.grad(value, self._x)[0] for value in self.losses]

    def gradient(self, accumulate=1):
        return mean(mean(self.gradients()) for _ in range(accumulate))

    def step(self, gradient=None, clip=None):
        self.descend(self.gradient() if gradient is None else gradient, clip)
        self.optimizer.param_groups[0]["lr"] *= DECAY


def replicas_of(workers, group_size=1, optimizer=MOMENTUM):
    data, shards = samples(workers * SHARD), shards_of([SHARD] * workers)
    return [Replica(data, shards[k : k + group_size], optimizer) for k in range(0, workers, group_size)]


def sent_statistics(replicas):
    return [replica.statistics[0].clone() for replica in replicas]


def mix_statistics(replicas, sent=None, matrix=None):
    """b_k ← b_k + Σ_j W_kj·b_j as sent − b_k as sent, with W = 1/n by default. What is positive stays so."""
    n = len(replicas)
    sent, matrix = sent or sent_statistics(replicas), [[1 / n] * n] * n if matrix is None else matrix
    for k, replica in enumerate(replicas):
        now, mix = replica.statistics[0], sum(matrix[k][j] * sent[j] for j in range(n))
        convex = matrix[k][k] * now + sum(matrix[k][j] * sent[j] for j in range(n) if j != k)
        corrected = now + mix - sent[k]
        mixed = torch.where((corrected <= 0) & (now > 0) & (mix > 0) & (sent[k] > 0), convex, corrected)
        replica.statistics = [mixed.clone() for _ in replica.statistics]


def outcome_of(replicas, consensus=None):
    x = mean(replica.x for replica in replicas) if consensus is None else consensus
    workers = [state_dict(r.x, statistics, r.seen) for r in replicas for statistics in r.statistics]
    return Outcome(state_dict(x, mean(sent_statistics(replicas)), replicas[0].seen), workers)
