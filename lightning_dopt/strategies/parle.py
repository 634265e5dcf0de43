"""Parle: coupled replicas of Entropy-SGD."""

import math
from typing import Any

from torch.optim import Optimizer
from typing_extensions import override

from lightning_dopt import arguments
from lightning_dopt._flat import Vector
from lightning_dopt.strategies.base import Compression, PartitionLike, WorkerStrategy


class Parle(WorkerStrategy):
    """Each worker explores around an anchor, and the anchors attract each other (Chaudhari et al. 2017).

    A worker has live weights y, an anchor a, a running mean z and a momentum m. A round is::

        period times:  add γ(y − a) to the gradient, and let the module's optimizer step y
                       z ← averaging·z + (1 − averaging)·y
        then:          d = (a − z) + ρ(a − mean over workers of z)
                       m ← outer_momentum·m + d;   a ← a − outer_lr·(d + outer_momentum·m);   y = z = a

    Args:
        period: The steps of a round.
        gamma: The first round's γ.
        rho: The first round's ρ. With one worker, ``rho=0`` gives Entropy-SGD without its noise.
        gamma_max: The cap on γ.
        rho_max: The cap on ρ.
        scoping: γ and ρ grow by this fraction each round. ``None`` is 0.5 / (steps per epoch).
        averaging: The memory of the running mean.
        outer_lr: The anchors' rate. ``None`` follows the module's current rate.
        outer_momentum: The anchors' Nesterov momentum.
        compression: ``"bf16"`` or ``"fp16"``, for the change in z on the wire.
        group_size: This many consecutive workers share weights and average gradients; or ``"node"``.
        partition: By default every worker has all the data.

    Example::

        Trainer(strategy=Parle(workers=3), callbacks=[BatchNormRecalibration()])
    """

    _needs_peers = False

    def __init__(
        self,
        *,
        period: int = 25,
        gamma: float = 0.01,
        rho: float = 1.0,
        gamma_max: float = 1.0,
        rho_max: float = 10.0,
        scoping: float | None = None,
        averaging: float = 0.75,
        outer_lr: float | None = 0.1,
        outer_momentum: float = 0.9,
        compression: Compression = None,
        group_size: int | str = 1,
        partition: PartitionLike = "replicate",
        **common: Any,
    ) -> None:
        super().__init__(partition=partition, **common)
        self._set_links(compression, group_size)
        self.period = arguments.count("period", period)
        self.gamma = arguments.real("gamma", gamma, "[0, inf)")
        self.rho = arguments.real("rho", rho, "[0, inf)")
        self.gamma_max = arguments.real("gamma_max", gamma_max, "[0, inf)")
        self.rho_max = arguments.real("rho_max", rho_max, "[0, inf)")
        self.scoping = None if scoping is None else arguments.real("scoping", scoping, "[0, inf)")
        self.averaging = arguments.real("averaging", averaging, "[0, 1)")
        self.outer_lr = None if outer_lr is None else arguments.real("outer_lr", outer_lr)
        self.outer_momentum = arguments.real("outer_momentum", outer_momentum, "[0, 1)")

    @override
    def start(self) -> None:
        self._anchors, self._means = self.replica_state("anchor"), self.replica_state("running_mean")
        self._momenta, self._mean_z = self.replica_state("momentum", like="momentum"), self.shared_state("mean")
        steps = self._trainer.num_training_batches / self._trainer.accumulate_grad_batches
        if self.scoping is None and math.isinf(steps):
            raise ValueError("`scoping=None` needs the steps per epoch, and the loader has no length. Pass `scoping=`.")
        self._growth = 0.5 / math.ceil(steps) if self.scoping is None else self.scoping

    def _scoped(self, step: int) -> tuple[float, float]:
        """γ and ρ in the round of ``step``."""
        scope = math.exp(min((step - 1) // self.period * math.log1p(self._growth), 500))
        return min(self.gamma * scope, self.gamma_max), min(self.rho * scope, self.rho_max)

    @override
    def _adjust_gradients(self, optimizer: Optimizer) -> None:
        run = self._run
        anchor = self._anchors[run.population.active.replica.index - self.replicas[0].index]
        run.stepper.pull(optimizer, anchor, self._scoped(run.position.step + 1)[0])

    @override
    def after_step(self, step: int) -> None:
        live = [replica.weights for replica in self.replicas]
        for y, z in zip(live, self._means, strict=True):
            z.lerp_(y, 1 - self.averaging)
        if step % self.period:
            return
        _, rho = self._scoped(step)
        for y, z in zip(live, self._means, strict=True):
            y.copy_(z)  # so that callbacks see, and edit, what travels
        with self.exchange():
            self._mean_z.add_(self.average(live, origin=self._mean_z))
            for y, a, m in zip(live, self._anchors, self._momenta, strict=True):
                d = self._scratch().copy_(a).sub_(self._mean_z).mul_(rho).sub_(y.sub_(a))
                m.mul_(self.outer_momentum).add_(d)
                self._descend(y.copy_(a), d.add_(m, alpha=self.outer_momentum))
        for y, a, z in zip(live, self._anchors, self._means, strict=True):
            a.copy_(y)
            z.copy_(y)

    def _descend(self, weights: Vector, direction: Vector) -> None:
        if self.outer_lr is not None:
            weights.sub_(direction, alpha=self.outer_lr)
            return
        for name, group in self._run.population.param_groups().items():
            weights.named[name].sub_(direction.named[name] * group["lr"])

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"scoping": self._growth}

    @override
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._growth = state["scoping"] if self.scoping is None else self.scoping

    @override
    def _diagnostics(self) -> dict[str, Any]:
        return dict(zip(("gamma", "rho"), self._scoped(self._run.position.step), strict=True))

    @override
    def _first_exchange(self) -> int:
        return self.period

    @override
    def _copies(self) -> tuple[float, float]:
        return 3, 6

    @override
    def _describe(self) -> list[str]:
        return self._describe_average(self.period)
