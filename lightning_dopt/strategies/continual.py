"""What the rules that learn tasks in sequence have in common."""

from typing import Annotated, Any
from weakref import WeakKeyDictionary

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_warn
from typing_extensions import override

from lightning_dopt.arguments import Count, declared
from lightning_dopt.base import Replay
from lightning_dopt.memory import EpisodicMemory
from lightning_dopt.projection import TOO_MANY_TASKS
from lightning_dopt.strategies.allreduce import AllReduceSGD

_LAST_MEMORY: WeakKeyDictionary[pl.LightningModule, EpisodicMemory] = WeakKeyDictionary()


@declared
class ContinualStrategy(AllReduceSGD):
    """All-reduce SGD with a memory of past tasks.

    Args:
        memory: Pass the same one to every task. By default a new ``EpisodicMemory()``.
        epochs_per_task: Run several tasks in one ``fit``, whose loader changes. The Trainer then needs
            ``reload_dataloaders_every_n_epochs``. By default a task is a ``fit``.
    """

    memory: Annotated[EpisodicMemory, EpisodicMemory.checked] | None = None
    epochs_per_task: Count | None = None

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
        assert self.memory is not None
        earlier = _LAST_MEMORY.get(trainer.lightning_module)
        _LAST_MEMORY[trainer.lightning_module] = self.memory
        if earlier is not None and earlier.tasks and not self.memory.tasks and trainer.ckpt_path is None:
            rank_zero_warn(
                f"This module has learnt a task already, but this {type(self).__name__} has a new, empty memory, so it"
                " trains as plain SGD does. Make one `EpisodicMemory`, and pass it as `memory=` for every task."
            )

    def declare_replay(self, each_task: bool) -> Replay:
        """Gradients on the memory: one for ``each_task``, or one for a draw from all."""
        assert self.memory is not None
        return self.world.replay(
            self.memory, each_task=each_task, epochs_per_task=self.epochs_per_task, advice=TOO_MANY_TASKS
        )

    @override
    def describe(self) -> list[str]:
        tasks = self.memory.tasks if self.memory else []
        return [f"memory: {len(tasks)} {'task' if len(tasks) == 1 else 'tasks'}, {sum(map(len, tasks)):,} samples"]
