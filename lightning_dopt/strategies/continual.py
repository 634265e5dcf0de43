"""What the rules that learn tasks in sequence have in common."""

from typing import Annotated, Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_warn
from typing_extensions import override

from lightning_dopt.arguments import Count, declared
from lightning_dopt.base import Replay
from lightning_dopt.memory import EpisodicMemory
from lightning_dopt.projection import TOO_MANY_TASKS
from lightning_dopt.strategies.allreduce import AllReduceSGD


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
    can_shard = False

    def __init__(self, **common: Any) -> None:
        super().__init__(**common)
        self._was_given_memory = self.memory is not None
        self.memory = self.memory or EpisodicMemory()

    @override
    def check_setup(self, trainer: pl.Trainer, workers: int) -> None:
        every = trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        if self.epochs_per_task is not None and (not every or self.epochs_per_task % every):
            raise ValueError(
                f"With `epochs_per_task={self.epochs_per_task}` the loader must change with the task. Pass"
                f" `Trainer(reload_dataloaders_every_n_epochs={self.epochs_per_task})`."
            )

    def _require_earlier_tasks(self) -> None:
        assert self.memory is not None and self.lightning_module is not None
        if self.lightning_module.trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        last = self.world.module_values("continual", memory=self.memory)
        if last.memory.tasks and not self.memory.tasks and self.lightning_module.trainer.ckpt_path is None:
            what = f"This module has learnt a task already, but this {type(self).__name__} has a new, empty memory"
            way_out = "Make one `EpisodicMemory`, and pass it as `memory=` for every task"
            if not self._was_given_memory:
                raise ValueError(f"{what}. {way_out}. To forget the earlier tasks, pass a new one.")
            rank_zero_warn(f"{what}, so it forgets that task. {way_out} that is to be remembered.")
        last.memory = self.memory

    def declare_replay(self, each_task: bool) -> Replay:
        """Gradients on the memory: one for ``each_task``, or one for a draw from all."""
        assert self.memory is not None
        self._require_earlier_tasks()
        return self.world.replay(
            self.memory, each_task=each_task, epochs_per_task=self.epochs_per_task, advice=TOO_MANY_TASKS
        )

    @override
    def describe(self) -> list[str]:
        tasks = self.memory.tasks if self.memory else []
        return [f"memory: {len(tasks)} {'task' if len(tasks) == 1 else 'tasks'}, {sum(map(len, tasks)):,} samples"]
