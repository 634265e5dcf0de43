"""Local SGD, and DiLoCo, which is local SGD with an outer optimizer."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from typing_extensions import override

from lightning_dopt import arguments
from lightning_dopt._engine.comm.average import Average, land_buffers
from lightning_dopt._engine.layout import Layout
from lightning_dopt._engine.workers.outer import OuterOptimizer
from lightning_dopt._flat import Vector
from lightning_dopt.strategies.base import Compression, WorkerStrategy


class LocalSGD(WorkerStrategy):
    """Workers train apart, and every ``period`` steps all take their mean c (Stich 2019).

    Args:
        period: The steps between exchanges.
        warmup_steps: Steps of ``AllReduceSGD`` to take first. Periods count from their end.
        delay: The exchange runs behind this many further steps, and then x_k ← x_k + (c − x_k as it was sent).
        compression: ``"bf16"`` or ``"fp16"``, for x_k − c on the wire.
        group_size: This many consecutive workers share weights and average gradients; or ``"node"``.

    Example::

        Trainer(strategy=LocalSGD(period=8, delay=4, compression="bf16"), devices=4)
    """

    outer_optimizer: Callable[..., Optimizer] | None = None

    def __init__(
        self,
        *,
        period: int = 8,
        warmup_steps: int = 0,
        delay: int = 0,
        compression: Compression = None,
        group_size: int | str = 1,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self._set_links(compression, group_size)
        self.period = arguments.count("period", period)
        self.warmup_steps = arguments.count("warmup_steps", warmup_steps, minimum=0)
        self.delay = arguments.count("delay", delay, minimum=0)
        if self.delay >= self.period:
            raise ValueError(f"`delay={delay}` must be below `period={period}`: one exchange ends before the next.")

    @override
    def _layout_at(self, layout: Layout, step: int) -> Layout:
        return replace(layout, group_size=layout.workers) if step < self.warmup_steps else layout

    @override
    def start(self) -> None:
        self._global = self.shared_state("global")
        self._outer = OuterOptimizer(self.outer_optimizer, self._global)
        self._in_flight: Average | None = None
        self._due: int | None = None
        if self.delay:
            store = self._run.population.store
            self._corrections = list(store("correction", "correction", shared=False).vectors.values())
            self._sent_buffers = list(store("sent_buffers", "buffers", shared=False).vectors.values())
            self._mean_buffers = store("mean_buffers", "buffers", shared=True).vectors[None]

    @override
    def after_step(self, step: int) -> None:
        if self._due is not None and step >= self._due:
            self._land()
        if step <= self.warmup_steps or (step - self.warmup_steps) % self.period:
            return
        if self.delay:
            self._send(due=step + self.delay)
            return
        with self.exchange():
            self._outer.step(self.average([replica.weights for replica in self.replicas], origin=self._global))
            for replica in self.replicas:
                replica.weights.copy_(self._global)

    def _send(self, due: int) -> None:
        self._run.exchanges.before_weights()
        self._in_flight, self._due = self._start_average([r.weights for r in self.replicas], self._global), due
        for replica, correction, buffers in zip(self.replicas, self._corrections, self._sent_buffers, strict=True):
            correction.copy_(replica.weights)  # until the mean is in, it holds x_k as it was sent
            buffers.copy_(replica.buffers)

    @override
    def _settle(self) -> None:
        if self._in_flight is not None:
            average, self._in_flight = self._in_flight, None
            average.finish()
            self._outer.step(average.weights)
            self._mean_buffers.copy_(average.buffers)
            for correction in self._corrections:
                correction.mul_(-1).add_(self._global)

    def _land(self) -> None:
        self._settle()
        for replica, correction, buffers in zip(self.replicas, self._corrections, self._sent_buffers, strict=True):
            replica.weights.add_(correction)
            land_buffers(replica.buffers, buffers, self._mean_buffers, self._groups)
        self._due = None
        self._run.exchanges.after_weights()

    @override
    def _weight_terms(self) -> list[list[Vector]]:
        return super()._weight_terms() + ([] if self._due is None else [self._corrections])

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"due": self._due, "outer": self._outer.state_dict()}

    @override
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._due = state["due"] if self.delay else None
        self._outer.load_state_dict(state["outer"])

    @override
    def _first_exchange(self) -> int:
        return 0 if self._run.position.step <= self.warmup_steps else self.warmup_steps + self.period

    @override
    def _copies(self) -> tuple[float, float]:
        return bool(self.delay), 5 if self.outer_optimizer is None else 7

    @override
    def _describe(self) -> list[str]:
        return self._describe_average(self.period)


class DiLoCo(LocalSGD):
    """Local SGD whose outer optimizer steps the global model c with the gradient c − mean(x) (Douillard et al. 2023).

    Args:
        period: The steps between exchanges.
        outer_optimizer: A callable from parameters to an optimizer. The default is SGD at rate 0.7 with Nesterov
            momentum 0.9.

    The other arguments are those of :class:`LocalSGD`.

    Example::

        Trainer(strategy=DiLoCo(period=100, delay=5), devices=4)
    """

    def __init__(
        self, *, period: int = 100, outer_optimizer: Callable[[Iterable], Optimizer] | None = None, **local_sgd: Any
    ) -> None:
        super().__init__(period=period, **local_sgd)
        if outer_optimizer is None:
            self.outer_optimizer = partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True)
        else:
            self.outer_optimizer = arguments.optimizer_factory("outer_optimizer", outer_optimizer)
