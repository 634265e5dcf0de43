"""Running a round's clients, one after another, through the module's own step."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat

from lightning_dopt._engine.workers.population import all_finite
from lightning_dopt._lightning.algorithm import Turn
from lightning_dopt._lightning.run import Run


@dataclass
class Report:
    """What all processes learn of a client that has trained."""

    loss: Tensor
    finite: Tensor
    remembers: bool = False
    scale: float | None = None

    def on_host(self) -> "Report":
        return Report(self.loss.cpu(), self.finite.cpu(), self.remembers, self.scale)


def stand_in_for_idle(run: Run, shown: Turn, reports: dict[int, Report]) -> None:
    """A process may have had no client, and still takes part in callbacks and in syncing metrics."""
    if shown.output is None:
        shown.output = {"loss": next(iter(reports.values())).loss.to(run.device)}
    if run.transport.size == 1:
        return
    # torchmetrics sends an empty list as a float32 vector, which doesn't match the other processes' tensors.
    metrics = [each for each in run.trainer.lightning_module.modules() if isinstance(each, Metric)]
    states = [getattr(m, name) for m in metrics for name, how in m._reductions.items() if how is dim_zero_cat]
    if lists := [state for state in states if isinstance(state, list)]:
        own = [torch.atleast_1d(state[0])[:0].cpu().clone() if state else None for state in lists]
        for state, *empties in zip(lists, *run.transport.from_all(own), strict=True):
            if not state:
                state += [empty.to(run.device) for empty in empties if empty is not None][:1]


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
    scaler = worker.replica.scaler
    return Report(loss, all_finite(worker.replica.weights), scale=None if scaler is None else scaler.get_scale())
