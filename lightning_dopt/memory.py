"""Samples kept from past tasks."""

from typing import Any

from lightning_dopt import arguments
from lightning_dopt._describing import Described
from lightning_dopt._parent import ReturnsToParent


class EpisodicMemory(Described, ReturnsToParent):
    """A few raw samples of each past task, for the rules that learn tasks in sequence. Pass one to every task.

    Args:
        per_task: The samples to keep of a task. ``AGEM`` and ``ExperienceReplay`` replay this many in a step.
        batch_size: The most samples to replay at once. By default as many as need 64 MB of activations, and at least
            the training loader's batch.
        total: Keep this many samples in all instead, shared evenly among the tasks so far.

    Attributes:
        tasks: The samples of each finished task. ``len(memory)`` counts the tasks.
    """

    total: int | None = None

    def __init__(self, per_task: int = 256, batch_size: int | None = None, *, total: int | None = None) -> None:
        self.per_task = arguments.count("per_task", per_task)
        self.batch_size = None if batch_size is None else arguments.count("batch_size", batch_size)
        self.total = None if total is None else arguments.count("total", total)
        self.tasks: list[list[Any]] = []

    def __len__(self) -> int:
        return len(self.tasks)

    def __bool__(self) -> bool:
        return True

    def _state_for_parent(self) -> Any:
        return self.tasks

    def _load_from_child(self, state: Any) -> None:
        self.tasks = state

    @staticmethod
    def checked(name: str, value: Any) -> "EpisodicMemory":
        """The check for an argument that takes a memory."""
        if not isinstance(value, EpisodicMemory):
            raise TypeError(
                f"`{name}` must be an EpisodicMemory, such as `EpisodicMemory(per_task=256)`, not {value!r}."
            )
        return value
