"""Gradient episodic memory, and its averaged form."""

from typing import Any

from torch.optim import Optimizer
from typing_extensions import override

from lightning_dopt import _plain, arguments
from lightning_dopt._engine.layout import Layout
from lightning_dopt._lightning import hooks
from lightning_dopt._lightning.continual import Continual, check_reloading
from lightning_dopt.memory import EpisodicMemory, checked_memory
from lightning_dopt.strategies.allreduce import gradient_traffic
from lightning_dopt.strategies.base import WorkerStrategy


class _Projecting(WorkerStrategy):
    """All-reduce SGD with a projection before each update."""

    _one_model = _needs_automatic_optimization = True
    _needs_peers = False
    margin: float | None = None

    def __init__(
        self, *, memory: EpisodicMemory | None = None, epochs_per_task: int | None = None, **common: Any
    ) -> None:
        super().__init__(**common)
        self.memory = EpisodicMemory() if memory is None else checked_memory(memory)
        self.epochs_per_task = arguments.optional_count("epochs_per_task", epochs_per_task)

    @override
    def _check(self, layout: Layout) -> None:
        check_reloading(self._trainer, self.epochs_per_task)

    @override
    def start(self) -> None:
        run = self._run
        self._continual = Continual(
            run.trainer,
            run.transport,
            self.memory,
            run.seed,
            self.margin,
            self.epochs_per_task,
            lambda: run.feed.sources,
        )

    @override
    def _began(self, saved: dict[str, Any] | None) -> None:
        # The memory belongs to no worker, so it is taken even from a checkpoint whose workers don't fit.
        if saved is not None and "memory" in saved["extra"] and not hooks.is_tuning(self._trainer):
            self._continual.load_state_dict(_plain.decode(saved["extra"]))
        if self._trainer.ckpt_path is None:
            self._continual.warn_if_spent()
        self._continual.begin()

    @override
    def _adjust_gradients(self, optimizer: Optimizer) -> None:
        self._continual.project(still_scaled=self._run.stepper.loss_scale(optimizer) is not None)

    @override
    def _epoch_ended(self, complete: bool) -> None:
        self._continual.epoch_ended()

    @override
    def _ended(self) -> None:
        self._continual.ended()

    @override
    def state_dict(self) -> dict[str, Any]:
        return self._continual.state_dict()

    @override
    def _diagnostics(self) -> dict[str, Any]:
        return {"continual": self._continual}

    @override
    def _describe(self) -> list[str]:
        tasks, samples = len(self.memory), sum(map(len, self.memory.tasks))
        return [f"memory: {tasks} task{'s' * (tasks != 1)}, {samples:,} samples", gradient_traffic(self)]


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

    def __init__(
        self,
        *,
        memory: EpisodicMemory | None = None,
        margin: float = 0.5,
        epochs_per_task: int | None = None,
        **common: Any,
    ) -> None:
        super().__init__(memory=memory, epochs_per_task=epochs_per_task, **common)
        self.margin = arguments.real("margin", margin, "[0, inf)")


class AGEM(_Projecting):
    """GEM with one constraint, for any number of tasks (Chaudhry et al. 2019).

    With r the gradient on ``per_task`` samples drawn from all memories: if g·r < 0, the optimizer gets
    g − (g·r / r·r) r. ``memory`` and ``epochs_per_task`` are as for :class:`GEM`.
    """
