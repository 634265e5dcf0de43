"""Experience replay."""

from typing_extensions import override

from lightning_dopt.arguments import NotNegative, declared
from lightning_dopt.base import Gradients, Worker
from lightning_dopt.strategies.continual import ContinualStrategy


@declared
class ExperienceReplay(ContinualStrategy):
    """Trains on remembered samples beside the new ones (Chaudhry et al. 2019). It is the usual baseline.

    With r the gradient on ``per_task`` samples drawn from all memories, the optimizer gets g + ``weight`` · r.

    Args:
        weight: The weight of the remembered samples' loss.

    Example::

        memory = EpisodicMemory(total=1000)
        for loader in tasks:
            Trainer(strategy=ExperienceReplay(memory=memory), max_epochs=1).fit(model, loader)
    """

    weight: NotNegative = 1.0

    @override
    def start(self) -> None:
        self._replay = self.declare_replay(each_task=False)

    @override
    def adjust_gradients(self, worker: Worker, gradients: Gradients) -> None:
        if rows := self._replay.gradients(gradients.optimizer):
            gradient, [past] = rows
            if self._replay.total is not None:
                self._replay.total(past)
            self._replay.replace(gradient.add_(past, alpha=self.weight), is_projection=False)
