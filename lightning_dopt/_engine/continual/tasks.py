"""A sequence of tasks: when one ends, and its samples join the episodic memory."""

import warnings
from collections.abc import Callable
from typing import Any

from lightning_dopt import _plain
from lightning_dopt._engine.continual.recall import draw_task
from lightning_dopt._engine.data.sources import Source
from lightning_dopt._engine.loop import Progress
from lightning_dopt._seeds import Stream, derive, numpy_generator
from lightning_dopt.memory import EpisodicMemory


def saved_memory(tasks: list[list[Any]] | None) -> Any:
    try:
        return _plain.encode(tasks, copy=False)
    except _plain.NotPlainError as error:
        warnings.warn(
            f"The checkpoint leaves out the episodic memory: {error}. To resume, pass the same EpisodicMemory, or"
            " have the data set return tensors, arrays and plain values.",
            stacklevel=2,
        )
        return None


class Tasks:
    """One fit's additions to a memory.

    A task that ends with the fit is remembered *provisionally*: a run resumed from there may go on with that task.
    """

    def __init__(self, memory: EpisodicMemory, seed: int, sources: Callable[[], list[Source]]) -> None:
        self._memory = memory
        self._seed = seed
        self._sources = sources
        self._trained = self._provisional = False
        self._batches = 0
        self._uncut: list[list[Any]] | None = None
        """The earlier tasks as they were before a provisional one took its share of a ``total``."""
        self.continued = False
        """Whether a task that had ended was continued."""

    def note_update(self, progress: Progress) -> None:
        if self._provisional:
            self._continue_if_same_data()
        self._trained = True
        self._batches = max(self._batches, progress.batch + 1)

    def _draw(self, task: int) -> list[Any]:
        source = self._sources()[0]
        batches = (source.steps or self._batches) * len(source.context.layout.local)
        return draw_task(source, self._share(task + 1), derive(self._seed, Stream.MEMORY, task), batches)

    def _share(self, tasks: int) -> int:
        total = self._memory.total
        if total is not None and total < tasks:
            raise ValueError(f"`EpisodicMemory(total={total})` has no sample to spare for task {tasks}. Raise `total`.")
        return self._memory.per_task if total is None else total // tasks

    def _cut(self, tasks: list[list[Any]]) -> list[list[Any]]:
        """A random part of each, which leaves room for one more task."""
        share = self._share(len(tasks) + 1)
        random = numpy_generator(self._seed, Stream.MEMORY, len(tasks), 1)
        return [[task[i] for i in sorted(random.permutation(len(task))[:share])] for task in tasks]

    def remember(self, provisional: bool) -> None:
        if self._trained:
            samples = self._draw(len(self._memory))
            if not samples:
                raise ValueError("The task is empty when its data is read again, so there is nothing to remember.")
            earlier = self._memory.tasks
            cuts = self._memory.total is not None
            self._memory.tasks = [*(self._cut(earlier) if cuts else earlier), samples]
            self._uncut = earlier if cuts and provisional else None
            self._trained = False
            self._provisional = provisional

    def _continue_if_same_data(self) -> None:
        """With the same data this is the task that was remembered last, else the next."""
        self._provisional = False
        tasks = self._memory.tasks
        try:
            checksums = {_plain.checksum(_plain.encode(task)) for task in (tasks[-1], self._draw(len(tasks) - 1))}
        except _plain.NotPlainError:
            return
        self.continued = len(checksums) == 1
        self._memory.tasks = (self._uncut or tasks[:-1]) if self.continued else tasks
        self._uncut = None

    def state_dict(self) -> dict[str, Any]:
        flags = {"trained": self._trained, "provisional": self._provisional, "batches": self._batches}
        return {"memory": saved_memory(self._memory.tasks), "uncut": saved_memory(self._uncut), **flags}

    def load_state_dict(self, state: dict[str, Any], trusted: bool) -> None:
        saved = _plain.decode(state["memory"], trusted=trusted)
        own = self._memory.tasks
        if saved is None and not own:
            raise ValueError(
                "The checkpoint lacks its episodic memory, whose samples had no plain form, so the run would forget its"
                " earlier tasks. Pass the EpisodicMemory that it was trained with."
            )
        if saved is not None and len(own) == len(saved) + 1 and state["trained"]:
            # Saved within a task that this memory has seen end. The data will tell whether it goes on.
            state = state | {"trained": False, "provisional": True, "uncut": state["memory"]}
        elif saved is not None:
            self._memory.tasks = saved
        self._uncut = _plain.decode(state.get("uncut"), trusted=trusted)
        self._trained = state["trained"]
        self._batches = state["batches"]
        self._provisional = state["provisional"] and bool(self._memory.tasks)
