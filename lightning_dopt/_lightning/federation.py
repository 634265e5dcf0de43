"""Running a round's clients, one after another, through the module's own step."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_dopt._lightning.algorithm import Turn
from lightning_dopt._lightning.run import Run
from lightning_dopt._workers.population import all_finite


@dataclass
class Report:
    """What all processes learn of a client that has trained."""

    loss: Tensor
    finite: Tensor
    remembers: bool = False

    def on_host(self) -> "Report":
        return Report(self.loss.cpu(), self.finite.cpu(), self.remembers)


def train_seated(run: Run, batches: Iterator[Any], steps: int, shown: Turn) -> Report:
    """``steps`` batches of the client in the seat. Callbacks are ``shown`` the round's first batch and its output."""
    stepper, worker, trainer = run.stepper, run.population.active, run.trainer
    losses = []
    for index in range(steps):
        turn = Turn(worker, next(batches), index, (run.position.batches, worker.index, index))
        trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = last = index + 1 == steps
        stepper.transfer(turn)
        stepper.train([turn], boundary=last or (index + 1) % trainer.accumulate_grad_batches == 0)
        stepper.end_batch([turn])
        if worker.index in stepper.losses:
            losses.append(stepper.losses.pop(worker.index).reshape(()))
        if shown.output is None:
            shown.batch, shown.output = turn.batch, turn.output
    run.population.collect()
    loss = torch.stack(losses).double().mean() if losses else torch.tensor(torch.nan, dtype=torch.float64)
    return Report(loss, all_finite(worker.replica.weights))
