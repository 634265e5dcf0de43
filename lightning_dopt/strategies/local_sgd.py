"""Local SGD, and DiLoCo, which is local SGD with an outer optimizer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from typing_extensions import override

from lightning_dopt.arguments import Count, CountOrZero, OptimizerFactory, declared
from lightning_dopt.base import WorkerStrategy
from lightning_dopt.vector import Vector


@declared
class LocalSGD(WorkerStrategy):
    """Workers train apart, and every ``period`` steps all take their mean c (Stich 2019).

    ``compression`` applies to x_k − c.

    Args:
        period: The steps between exchanges.
        warmup_steps: Steps of ``AllReduceSGD`` to take first. Periods count from their end.
        delay: The exchange runs behind this many further steps, and then x_k ← x_k + (c − x_k as it was sent).

    Example::

        Trainer(strategy=LocalSGD(period=8, delay=4, compression="bf16"), devices=4)
    """

    period: Count = 8
    warmup_steps: CountOrZero = 0
    delay: CountOrZero = 0

    outer_optimizer: Callable[..., Optimizer] | None = None

    def __init__(self, **common: Any) -> None:
        super().__init__(**common)
        if self.delay >= self.period:
            raise ValueError(
                f"`delay={self.delay}` must be below `period={self.period}`: one exchange ends before the next."
            )
        self.synchronous_steps = self.warmup_steps

    @override
    def start(self) -> None:
        self._global = self.world.shared("global")
        self._outer = self.world.optimizer("outer", self.outer_optimizer, self._global)
        self._change = self.world.mean("change", period=self.period)
        self._sent = self.world.per_worker("sent") if self.delay else None
        self._round = self.world.shared_values("round", due=None, stepped=False)

    @override
    def after_step(self, step: int) -> None:
        if self._is_delayed() and step >= self._round.due:
            self._finish_round()
        if step > self.warmup_steps and (step - self.warmup_steps) % self.period == 0:
            self._start_round(due=step + self.delay)
            if not self.delay:
                self._finish_round()

    def _is_delayed(self) -> bool:
        return self.delay > 0 and self._round.due is not None

    def _start_round(self, due: int) -> None:
        self.world.begin_exchange()
        self._change.start([worker.weights for worker in self.world.workers], origin=self._global)
        self._round.due, self._round.stepped = due, False
        if self._sent is not None:
            for worker in self.world.workers:
                self._sent[worker].copy_(worker.weights)

    def _step_global(self) -> None:
        """Once a round: at its end, or earlier if somebody looks at the consensus."""
        if not self._round.stepped:
            self._outer.step(self._change.peek())
            self._round.stepped = True

    def _finish_round(self) -> None:
        self._step_global()
        self._change.wait()
        for worker in self.world.workers:
            if self._sent is None:
                worker.weights.copy_(self._global)
            else:
                worker.weights.sub_(self._sent[worker].sub_(self._global))
        self._round.due = None
        self.world.end_exchange()

    @override
    def consensus(self) -> Vector | None:
        """The workers' mean, with any correction that is on its way."""
        if self._sent is None or not self._is_delayed():
            return None
        self._step_global()
        return self.world.exact_mean([worker.weights for worker in self.world.workers], self._sent).add_(self._global)


@declared
class DiLoCo(LocalSGD):
    """Local SGD whose outer optimizer steps the global model c with the gradient c − mean(x) (Douillard et al. 2023).

    The other arguments are those of :class:`LocalSGD`.

    Args:
        outer_optimizer: A callable from parameters to an optimizer. The default is SGD at rate 0.7 with Nesterov
            momentum 0.9.

    Example::

        Trainer(strategy=DiLoCo(period=100, delay=5), devices=4)
    """

    period: Count = 100
    outer_optimizer: OptimizerFactory | None = None

    def __init__(self, **local_sgd: Any) -> None:
        super().__init__(**local_sgd)
        self.outer_optimizer = self.outer_optimizer or partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True)
