"""What a strategy shows to callbacks. They read nothing else of it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor

from lightning_dopt._engine.workers.consensus import mean_over_groups
from lightning_dopt._flat import widened
from lightning_dopt._lightning.algorithm import Algorithm
from lightning_dopt._lightning.run import Run
from lightning_dopt._seeds import Stream, derive


def is_ours(trainer: pl.Trainer) -> bool:
    return isinstance(trainer.strategy, Algorithm)


def _run(trainer: pl.Trainer) -> Run:
    assert isinstance(trainer.strategy, Algorithm)
    return trainer.strategy._run


def step(trainer: pl.Trainer) -> int:
    """The steps done, as periods count them."""
    return _run(trainer).position.step if is_ours(trainer) else trainer.global_step


def diagnostics(trainer: pl.Trainer) -> dict[str, Any]:
    return _run(trainer).algorithm._diagnostics() if is_ours(trainer) else {}


def consensus(trainer: pl.Trainer) -> AbstractContextManager[None]:
    """The module holds the consensus in here. All processes must enter."""
    return _run(trainer).view.glance() if is_ours(trainer) else nullcontext()


@dataclass(frozen=True)
class Traffic:
    bytes_sent: float
    seconds_waited: float
    exchanges: int


def traffic(trainer: pl.Trainer) -> Traffic:
    run = _run(trainer)
    return Traffic(run.transport.bytes_sent, run.transport.seconds_waited, run.exchanges.count)


@torch.no_grad()
def spreads(trainer: pl.Trainer) -> tuple[Tensor, Tensor]:
    """The root mean square distance of the weights from their mean, and the deviation of the workers' last losses."""
    run = _run(trainer)
    population, transport = run.population, run.transport
    # The squared distances, then for each worker whether it has a loss, and that loss.
    table = torch.zeros(1 + 2 * run.layout.workers, dtype=torch.float64, device=run.device)
    present, losses = table[1:].view(2, -1)
    if population.layout.groups > 1:
        mean = mean_over_groups(population, transport, [replica.weights for replica in population.replicas])
        for replica in population.replicas:
            for own, centre in zip(replica.weights.tensors, mean.tensors, strict=True) if replica.leads else ():
                table[0] += (own.to(widened(own.dtype)) - centre).square_().sum()
    for worker, loss in run.stepper.losses.items():
        present[worker], losses[worker] = 1, loss.reshape(())
    transport.sum(table)
    variance = (present * (losses - losses.sum() / present.sum()).square()).sum() / present.sum()
    return (table[0] / population.layout.groups).sqrt(), variance.sqrt()


def training_batches(trainer: pl.Trainer, count: int) -> Iterator[tuple[Any, int]]:
    """This process's share of ``count`` training batches, each with a seed. They are the same at every call."""
    run = _run(trainer)
    seed, layout = derive(run.seed, Stream.PROBE), run.layout
    seeds = (derive(seed, number) for number in range(layout.rank, count, layout.processes))
    return zip(run.feed.probe(count, seed), seeds, strict=False)


def total(trainer: pl.Trainer, tensor: Tensor) -> None:
    """Sum ``tensor`` over the processes, in place."""
    _run(trainer).transport.sum(tensor)
