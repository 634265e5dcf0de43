"""Local SGD, and DiLoCo, which is local SGD with an outer optimizer."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_dopt.arguments import Count, CountOrZero, Flag, OptimizerFactory, Speeds, declared, one_of
from lightning_dopt.base import WorkerStrategy
from lightning_dopt.codecs import TopK
from lightning_dopt.fragments import Fragments, count_of, require_enough, split
from lightning_dopt.sites import SitesLike
from lightning_dopt.vector import Vector


@declared
class LocalSGD(WorkerStrategy):
    """Workers train apart, and every ``period`` steps all take their mean c (Stich 2019).

    ``compression`` applies to x_k − c.

    Args:
        period: The steps between exchanges.
        warmup_steps: Steps of ``AllReduceSGD`` to take first. Periods count from their end.
        delay: The exchange runs behind this many further steps, and then x_k ← x_k + (c − x_k as it was sent). It
            must be below ``period``.
        fragments: Exchange the model in this many parts, evenly spread over the period (Douillard et al. 2025). A list
            with glob patterns for each part chooses them.
        evaluate: What validation and checkpoints show during ``fit``: the workers' ``"mean"``, or the ``"global"``
            model c, which costs no traffic.
        offload: Keep c and all else that the rule holds in host memory, and send it from there over gloo.
        speeds: A relative speed for each worker or group. A slower one takes fewer of a round's steps, and weighs
            that much less in the mean.
        sites: Makes this job one site of a run, whose workers are one group. ``evaluate`` is then ``"global"``.

    Example::

        Trainer(strategy=LocalSGD(period=8, delay=4, compression="int4"), devices=4)
    """

    period: Count = 8
    warmup_steps: CountOrZero = 0
    delay: CountOrZero = 0
    fragments: Fragments = 1
    evaluate: Annotated[str, one_of("mean", "global")] = "mean"
    offload: Flag = False
    speeds: Speeds | None = None
    sites: SitesLike | None = None

    outer_optimizer: Callable[..., Optimizer] | None = None
    error_decay = 1.0
    can_shard = True
    placement_arguments = (*WorkerStrategy.placement_arguments, "offload")

    def __init__(self, **common: Any) -> None:
        super().__init__(**common)
        count = count_of(self.fragments)
        if self.period % count:
            raise ValueError(f"The {count} `fragments` take turns, so their number must divide `period={self.period}`.")
        if self.delay >= self.period // count:
            limit = f"`period={self.period}`" + (f" over the {count} `fragments`" if count > 1 else "")
            raise ValueError(f"`delay={self.delay}` must be below {limit}: one exchange ends before the next.")
        self.synchronous_steps = self.warmup_steps
        if self.sites and self.warmup_steps:
            raise ValueError("`warmup_steps` averages gradients at every step, which `sites` can't. Leave one out.")
        self.evaluate = "global" if self.sites else self.evaluate
        if self.speeds:
            self._take_speeds(self.speeds, count)

    def _take_speeds(self, speeds: list[float], fragments: int) -> None:
        if self.sites or fragments > 1:
            raise ValueError(f"`speeds` can't go with `{'sites' if self.sites else 'fragments'}`. Leave one out.")
        if isinstance(self.group_size, int):
            self.workers = self.workers or len(speeds) * self.group_size
            if (groups := self.workers // self.group_size) != len(speeds):
                raise ValueError(f"`speeds` has {len(speeds)} entries for {groups} workers, or groups of them.")
        fastest = max(speeds)
        self._steps = [max(1, math.floor(self.period * speed / fastest + 1e-9)) for speed in speeds]
        self.has_rests = True

    @override
    def resting_workers(self, step: int) -> list[int]:
        done = (step - self.warmup_steps - 1) % self.period if step > self.warmup_steps else 0
        return [worker for worker, steps in enumerate(self._steps) if steps <= done]

    @override
    def start(self) -> None:
        world = self.world
        host = self.offload
        if self.speeds:
            world.weigh_workers(self._steps)
        count = count_of(self.fragments)
        if isinstance(self.fragments, int) and count > 1:
            require_enough(count, world.workers[0].weights.sizes)
        self._global = world.shared("global", on_host=host)
        self._sent = world.per_worker("sent", on_host=host) if self.delay else None
        self._buffers = world.shared("buffers", like="buffers") if self.evaluate == "global" else None
        self._round = world.shared_values("round", due=None, stepped=False)
        self._plan = None if self.fragments == 1 else world.shared_values(f"fragments {self.fragments}", names=[])
        self._only = [partial(self._entries, f) if self._plan else None for f in range(count)]
        suffixes = [f" {f + 1}/{count}" if count > 1 else "" for f in range(count)]
        self._outers = [world.optimizer(f"outer{suffix}", self.outer_optimizer, self._global) for suffix in suffixes]
        mean = partial(world.mean, period=self.period, on_host=host, delayed=self.delay > 0, decay=self.error_decay)
        self._changes = [mean(f"change{suffixes[f]}", only=self._only[f], buffers=f == count - 1) for f in range(count)]
        world.rounds(self._changes, self._settle, self._take_round)

    def _entries(self, fragment: int) -> list[str]:
        """The names of its weights. The buffers go with the last."""
        assert self._plan is not None and self.lightning_module is not None
        worker = self.world.workers[0]
        self._plan.names = split(self.fragments, worker.weights.sizes, self.lightning_module, self._plan.names)
        return self._plan.names[fragment] + (list(worker.buffers.named) if fragment == len(self._only) - 1 else [])

    def _part(self, vector: Vector, fragment: int) -> Vector:
        return vector.only(self._plan.names[fragment]) if self._plan else vector

    def _delayed(self) -> int | None:
        """The fragment whose exchange is running behind the steps."""
        return next((f for f, change in enumerate(self._changes) if change.in_flight), None)

    @override
    def after_step(self, step: int) -> None:
        turns, since = divmod(step - self.warmup_steps, self.period // len(self._changes))
        starts = turns > 0 and since == 0
        if starts or step >= (self._round.due or 0):
            self._settle()
        if starts:
            self._start_round((turns - 1) % len(self._changes), due=step + self.delay)
            if not self.delay:
                self._settle()

    def _settle(self) -> None:
        if (fragment := self._delayed()) is not None:
            self._finish_round(fragment)

    def _take_round(self, fragment: int) -> None:
        self._start_round(fragment, due=0)
        self._finish_round(fragment)

    def _start_round(self, fragment: int, due: int) -> None:
        self.world.begin_exchange(only=self._only[fragment])
        weights = [worker.weights for worker in self.world.workers]
        self._changes[fragment].start(weights, origin=self._global)
        self._round.due = due
        self._round.stepped = False
        if self._sent is None:
            return
        for x, sent in self.world.each(weights, self._sent):
            # The other fragments have no correction on its way, as if they had sent c.
            self._part(sent.copy_(self._global) if self._plan else sent, fragment).copy_(x)

    def _step_global(self, fragment: int) -> None:
        """Once a round: at its end, or earlier if somebody looks at the model."""
        if not self._round.stepped:
            self._outers[fragment].step(self._changes[fragment].peek())
            self._round.stepped = True
        if self._buffers is not None:
            self._changes[fragment].peek_buffers(self._buffers)

    def _finish_round(self, fragment: int) -> None:
        self._step_global(fragment)
        self._changes[fragment].wait()
        weights = [worker.weights for worker in self.world.workers]
        for x, sent in self.world.each(weights, self._sent or weights):
            if self._sent is None:
                self._part(x, fragment).copy_(self._global)
            else:
                self._part(x, fragment).sub_(self._part(sent, fragment).sub_(self._global))
        self._changes[fragment].add_uncounted_to(weights)
        self._round.due = None
        self.world.end_exchange(only=self._only[fragment])

    @override
    def consensus(self) -> Vector | None:
        """The workers' mean, with any correction that is on its way."""
        if self.sites and (shown := self.preview()):
            return shown[0]
        if self._sent is None or (fragment := self._delayed()) is None:
            return None
        self._step_global(fragment)
        return self.world.exact_mean([worker.weights for worker in self.world.workers], self._sent).add_(self._global)

    @override
    def shared_model(self) -> Vector:
        return self._global

    @override
    def preview(self) -> tuple[Vector, Vector | None] | None:
        since = self.world.step - self.warmup_steps
        if self.evaluate == "mean" or since <= 0:
            return None
        if (fragment := self._delayed()) is not None:
            self._step_global(fragment)
        # A warm-up leaves every worker with buffers of its own.
        return self._global, None if self.warmup_steps and since < self.period else self._buffers


@declared
class DiLoCo(LocalSGD):
    """Local SGD whose outer optimizer steps the global model c with the gradient c − mean(x) (Douillard et al. 2023).

    The other arguments are those of :class:`LocalSGD`.

    Args:
        outer_optimizer: A callable from parameters to an optimizer. The default is SGD at rate 0.7 with Nesterov
            momentum 0.9. Under ``TopK``, whose error feedback acts as a momentum, it is plain SGD at rate 1.

    Example::

        Trainer(strategy=DiLoCo(period=100, delay=5), devices=4)
    """

    period: Count = 100
    outer_optimizer: OptimizerFactory | None = None

    def __init__(self, **local_sgd: Any) -> None:
        super().__init__(**local_sgd)
        if self.outer_optimizer is None and isinstance(self.compression, TopK):
            self.outer_optimizer = partial(torch.optim.SGD, lr=1.0)
        elif self.outer_optimizer is None:
            self.outer_optimizer = partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True)

    @override
    def check_setup(self, trainer: pl.Trainer, workers: int) -> None:
        assert self.outer_optimizer is not None
        settings = self.outer_optimizer([torch.nn.Parameter(torch.zeros(2, 2))]).defaults
        if isinstance(self.compression, TopK) and (settings.get("momentum") or settings.get("betas")):
            rank_zero_warn(
                "An outer momentum trains badly under `TopK`, whose error feedback acts as a momentum already. Leave"
                ' `outer_optimizer` at its default, or use `compression="int4"`.'
            )
