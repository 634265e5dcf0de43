"""What the engine asks of an algorithm. ``WorkerStrategy`` is this, with arguments and helpers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_dopt._engine.data.sources import Context, Source, source_of
from lightning_dopt._engine.layout import Layout
from lightning_dopt._engine.workers.consensus import mean_over_groups
from lightning_dopt._engine.workers.records import Record, Records
from lightning_dopt._engine.workers.state import Worker
from lightning_dopt._flat import Vector

if TYPE_CHECKING:
    from lightning_dopt._lightning.run import Run


@dataclass(eq=False)
class Turn:
    """One worker's part in a step. ``key`` names its random streams."""

    worker: Worker
    batch: Any
    index: int
    key: tuple[int, ...]
    output: Any = None


class Algorithm:
    workers: int | None
    partition: Any
    seed: int | None
    group_size: int | str = 1
    compression: torch.dtype | None = None
    _current_run: "Run | None" = None

    _one_model: ClassVar[bool] = False
    """All workers share one set of weights, and have no other state shaped like them."""
    _needs_peers: ClassVar[bool] = True
    """With one worker there is nothing to it."""
    _needs_automatic_optimization: ClassVar[bool] = False
    _counts_rounds: ClassVar[bool] = False
    """A step is a round of many batches."""

    @property
    def _run(self) -> "Run":
        if self._current_run is None:
            raise RuntimeError("The workers exist only while `fit` runs.")
        return self._current_run

    def start(self) -> None:
        """Called once the workers exist, before a checkpoint is loaded into them. Ask for state here."""

    def before_step(self, step: int) -> None:
        """Called before the workers take ``step``, which counts from 1. Accumulated batches are one step."""

    def after_step(self, step: int) -> None:
        """Called after all local workers have taken ``step``."""

    def consensus(self) -> Vector | None:
        """The weights that users see, if they are not the workers' mean. They must be the same on all processes."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """Any other state, as tensors and plain values. Process 0's is saved, and all processes load it."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of :meth:`state_dict`."""

    def _check(self, layout: Layout) -> None:
        """Refuse what can't work, once the optimizers exist."""

    def _layout_at(self, layout: Layout, step: int) -> Layout:
        """The workers that are held in memory, and who shares weights, after ``step`` steps."""
        return replace(layout, group_size=layout.workers) if self._one_model else layout

    def _copies(self) -> tuple[float, float]:
        """For the estimate of memory: further copies of the weights for each replica, and for each process."""
        return 1, 2

    def _describe(self) -> list[str]:
        """Lines for the summary at the start."""
        return []

    def _first_exchange(self) -> int:
        """The step before which the workers have not met."""
        return 0

    def _diagnostics(self) -> dict[str, Any]:
        """Values that monitors may log."""
        return {}

    def _source(self, loader: Any, context: Context) -> Source:
        return source_of(loader, self.partition, context)

    def _train(self, turns: list[Turn], boundary: bool) -> list[Turn]:
        """Take a batch, which ends a step if ``boundary``. Returns the turns that are due ``on_train_batch_end``."""
        step = self._run.position.step + 1
        if turns[0].index % self._run.trainer.accumulate_grad_batches == 0:
            with torch.no_grad():
                self.before_step(step)
        self._run.stepper.train_all(turns, boundary)
        if boundary:
            with torch.no_grad():
                self.after_step(step)
        return turns

    def _closure(self, turns: list[Turn], boundary: bool) -> Callable[[], Tensor | None]:
        """What the optimizer calls for the loss and gradients of one replica."""
        return self._run.stepper.closure(turns, boundary)

    def _adjust_gradients(self, optimizer: Optimizer) -> None:
        """Called after averaging and unscaling, before clipping."""

    def _settle(self) -> None:
        """Wait for whatever is in flight. It must not change the run."""

    def _consensus(self) -> tuple[Vector, Vector]:
        population, transport = self._run.population, self._run.transport
        replicas = population.replicas
        weights = self.consensus()
        if weights is not None:
            weights = weights.clone()
            if len(population.layout.leaders) < transport.size:
                transport.broadcast(weights.tensors)
        elif population.layout.groups == 1 and len(self._weight_terms()) == 1:
            weights = replicas[0].weights if self._one_model else replicas[0].weights.clone()
        else:
            weights = mean_over_groups(population, transport, *self._weight_terms())
        return weights, mean_over_groups(population, transport, [replica.buffers for replica in replicas])

    def _weight_terms(self) -> list[list[Vector]]:
        return [[replica.weights for replica in self._run.population.replicas]]

    def _not_finite(self) -> list[int]:
        return self._run.population.not_finite()

    def _written(self) -> set[str]:
        return set(self._run.population.frozen.originals)

    def _began(self, saved: dict[str, Any] | None) -> None:
        """The run is set up. ``saved`` is our part of the checkpoint, even if its workers did not fit."""

    def _epoch_ended(self, complete: bool) -> None:
        """Called before the epoch's last hooks."""

    def _ended(self) -> None:
        """Called before ``on_train_end``, if nothing has failed."""

    def _export(self, records: Records, gradients: bool) -> Iterator[tuple[int, Record]]:
        for worker in self._run.population.workers:
            record, replica = records.of_worker(worker, gradients), worker.replica
            if replica.leads and worker is replica.members[0]:
                record["replica"] = records.of_replica(replica)
            yield worker.index, record

    def _import(self, records: Records, saved: dict[int, Record]) -> None:
        population = self._run.population
        for worker in population.workers:
            records.into_worker(worker, saved[worker.index])
        for replica in population.replicas:
            records.into_replica(replica, saved[replica.index * population.layout.group_size]["replica"])

    def _defaults(self) -> dict[str, Tensor]:
        """The entries of a worker that has none of its own, where they are not the consensus's."""
        return {}
