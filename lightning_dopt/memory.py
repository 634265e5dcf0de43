"""Samples kept from past tasks."""

import warnings
from typing import Any

from lightning_dopt import _plain, arguments
from lightning_dopt._travel import Traveller


class EpisodicMemory(Traveller):
    """A few raw samples of each past task, for ``GEM``, ``AGEM`` and ``GradientProjection``. Pass one to every task.

    Args:
        per_task: The samples to keep of a task.
        batch_size: The most samples to replay at once. By default, the training loader's batch size.

    Attributes:
        tasks: The samples of each finished task. ``len(memory)`` counts the tasks.
    """

    def __init__(self, per_task: int = 256, batch_size: int | None = None) -> None:
        self.per_task = arguments.count("per_task", per_task)
        self.batch_size = arguments.optional_count("batch_size", batch_size)
        self.tasks: list[list[Any]] = []

    def __len__(self) -> int:
        return len(self.tasks)

    def __bool__(self) -> bool:
        return True

    def _pack(self) -> Any:
        return self.tasks

    def _unpack(self, state: Any) -> None:
        self.tasks = state

    def _saved(self) -> list[Any] | None:
        try:
            _plain.encode(self.tasks, copy=False)
        except _plain.NotPlainError as error:
            warnings.warn(
                f"The checkpoint leaves out the episodic memory: {error}. To resume, pass the same EpisodicMemory, or"
                " have the data set return tensors, arrays and plain values.",
                stacklevel=2,
            )
            return None
        return self.tasks


def checked_memory(memory: Any) -> EpisodicMemory:
    if not isinstance(memory, EpisodicMemory):
        raise TypeError(f"`memory` must be an EpisodicMemory, such as `EpisodicMemory(per_task=256)`, not {memory!r}.")
    return memory
