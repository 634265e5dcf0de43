"""Gradient episodic memory, and its averaged form."""

from typing import Annotated, Any

import lightning.pytorch as pl
from typing_extensions import override

from lightning_dopt.arguments import Count, NotNegative, declared
from lightning_dopt.base import Gradients, Worker
from lightning_dopt.memory import EpisodicMemory
from lightning_dopt.projection import project_gem
from lightning_dopt.strategies.allreduce import AllReduceSGD


@declared
class _Projecting(AllReduceSGD):
    """All-reduce SGD with a projection before each update. Without a ``margin`` there is one constraint.

    Args:
        memory: Pass the same one to every task. By default a new ``EpisodicMemory()``.
        epochs_per_task: Run several tasks in one ``fit``, whose loader changes. By default a task is a ``fit``.
    """

    memory: Annotated[EpisodicMemory, EpisodicMemory.checked] | None = None
    epochs_per_task: Count | None = None

    margin: float | None = None
    needs_automatic_optimization = True

    def __init__(self, **common: Any) -> None:
        super().__init__(**common)
        self.memory = self.memory or EpisodicMemory()

    @override
    def check_setup(self, trainer: pl.Trainer, workers: int) -> None:
        every = trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        if self.epochs_per_task is not None and (not every or self.epochs_per_task % every):
            raise ValueError(
                f"With `epochs_per_task={self.epochs_per_task}` the loader must change with the task. Pass"
                f" `Trainer(reload_dataloaders_every_n_epochs={self.epochs_per_task})`."
            )

    @override
    def start(self) -> None:
        assert self.memory is not None
        each_task = self.margin is not None
        self._replay = self.world.replay(self.memory, each_task=each_task, epochs_per_task=self.epochs_per_task)

    @override
    def adjust_gradients(self, worker: Worker, gradients: Gradients) -> None:
        if rows := self._replay.gradients(gradients.optimizer):
            gradient, past = rows
            if project_gem(gradient, past, self.margin or 0.0, self._replay.total):
                self._replay.replace(gradient)

    @override
    def describe(self) -> list[str]:
        tasks = self.memory.tasks if self.memory else []
        return [f"memory: {len(tasks)} {'task' if len(tasks) == 1 else 'tasks'}, {sum(map(len, tasks)):,} samples"]


@declared
class GEM(_Projecting):
    """Keeps each update from raising the loss on any past task's memory (Lopez-Paz and Ranzato 2017).

    With g the mean gradient and G_t that of past task t: if any G_t·g < 0, the optimizer gets g + Gᵀv, where
    v ≥ ``margin`` minimises its norm.

    Args:
        memory: Pass the same one to every task. By default a new ``EpisodicMemory()``.
        margin: The least weight of a past task in a projected gradient.
        epochs_per_task: Run several tasks in one ``fit``, whose loader changes. By default a task is a ``fit``.

    Example::

        memory = EpisodicMemory(per_task=256)
        for loader in tasks:
            Trainer(strategy=GEM(memory=memory), max_epochs=1).fit(model, loader)
    """

    margin: NotNegative = 0.5


class AGEM(_Projecting):
    """GEM with one constraint, for any number of tasks (Chaudhry et al. 2019).

    With r the gradient on ``per_task`` samples drawn from all memories: if g·r < 0, the optimizer gets
    g − (g·r / r·r) r. ``memory`` and ``epochs_per_task`` are as for :class:`GEM`.
    """
