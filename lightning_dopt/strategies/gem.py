"""Gradient episodic memory, and its averaged form."""

from typing_extensions import override

from lightning_dopt.arguments import NotNegative, declared
from lightning_dopt.base import Gradients, Worker
from lightning_dopt.projection import project_gem
from lightning_dopt.strategies.continual import ContinualStrategy


class _Projecting(ContinualStrategy):
    """A projection before each update. Without a ``margin`` there is one constraint."""

    margin: float | None = None

    @override
    def start(self) -> None:
        self._replay = self.declare_replay(each_task=self.margin is not None)

    @override
    def adjust_gradients(self, worker: Worker, gradients: Gradients) -> None:
        if rows := self._replay.gradients(gradients.optimizer):
            gradient, past = rows
            if project_gem(gradient, past, self.margin or 0.0, self._replay.total):
                self._replay.replace(gradient)


@declared
class GEM(_Projecting):
    """Keeps each update from raising the loss on any past task's memory (Lopez-Paz and Ranzato 2017).

    With g the mean gradient and G_t that of past task t: if any G_t·g < 0, the optimizer gets g + Gᵀv, where
    v ≥ ``margin`` minimises its norm.

    Args:
        margin: The least weight of a past task in a projected gradient.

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
