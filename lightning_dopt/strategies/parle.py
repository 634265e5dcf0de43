"""Parle: coupled replicas of Entropy-SGD."""

import math
from typing import Annotated

from typing_extensions import override

from lightning_dopt.arguments import Count, Flag, NotNegative, Positive, declared, within
from lightning_dopt.base import Gradients, Worker, WorkerStrategy, for_all_workers
from lightning_dopt.partitions import PartitionLike
from lightning_dopt.vector import Vector


@declared
class Parle(WorkerStrategy):
    """Each worker explores around an anchor, and the anchors attract each other (Chaudhari et al. 2017).

    A worker has live weights y, an anchor a, a running mean z and a momentum m. A round is::

        period times:  add γ(y − a) to the gradient, and let the module's optimizer step y
                       z ← averaging·z + (1 − averaging)·y
        then:          d = (a − z) + ρ(a − mean over workers of z)
                       m ← outer_momentum·m + d;   a ← a − outer_lr·(d + outer_momentum·m);   y = z = a

    ``compression`` applies to the change in z.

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
        same_start: With ``False``, each worker draws its trainable weights anew, through ``reset_parameters``.
        partition: By default every worker has all the data.

    Example::

        Trainer(strategy=Parle(workers=3), callbacks=[BatchNormRecalibration()])
    """

    period: Count = 25
    gamma: NotNegative = 0.01
    rho: NotNegative = 1.0
    gamma_max: NotNegative = 1.0
    rho_max: NotNegative = 10.0
    scoping: NotNegative | None = None
    averaging: Annotated[float, within("[0, 1)")] = 0.75
    outer_lr: Positive | None = 0.1
    outer_momentum: Annotated[float, within("[0, 1)")] = 0.9
    same_start: Flag = True
    partition: PartitionLike = "replicate"

    needs_peers = False

    @override
    def start(self) -> None:
        world = self.world
        steps = self.world.steps_per_epoch
        if self.scoping is None and steps is None:
            raise ValueError("`scoping=None` needs the steps per epoch, and the loader has no length. Pass `scoping=`.")
        self._scoping = world.shared_values(
            "scoping", growth=0.5 / (steps or 1) if self.scoping is None else self.scoping
        )
        self._anchors = world.per_worker("anchor")
        self._running_means = world.per_worker("running_mean")
        self._momenta = world.per_worker("momentum", like="zeros")
        self._mean_z = world.shared("mean")
        self._change = world.mean("change", period=self.period)

    def _gamma_and_rho(self) -> tuple[float, float]:
        growth = self._scoping.growth if self.scoping is None else self.scoping
        scope = math.exp(min((self.world.step - 1) // self.period * math.log1p(growth), 500))
        return min(self.gamma * scope, self.gamma_max), min(self.rho * scope, self.rho_max)

    @override
    @for_all_workers
    def adjust_gradients(self, worker: Worker, gradients: Gradients) -> None:
        gamma, _ = self._gamma_and_rho()
        gradients.add_(worker.weights, alpha=gamma, origin=self._anchors[worker])

    @override
    def after_step(self, step: int) -> None:
        live = [worker.weights for worker in self.world.workers]
        for y, z in self.world.each(live, self._running_means):
            z.lerp_(y, 1 - self.averaging)
        if step % self.period:
            return
        _, rho = self._gamma_and_rho()
        for y, z in self.world.each(live, self._running_means):
            y.copy_(z)  # so that callbacks see, and edit, what travels
        with self.world.exchange():
            self._mean_z.add_(self._change.start(live, origin=self._mean_z).wait())
            for y, a, m, z in self.world.each(live, self._anchors, self._momenta, self._running_means):
                d = z.copy_(a).sub_(self._mean_z).mul_(rho).sub_(y.sub_(a))  # y holds z now, whose storage is free
                m.mul_(self.outer_momentum).add_(d)
                self._descend(y.copy_(a), d.add_(m, alpha=self.outer_momentum))
        for y, a, z in self.world.each(live, self._anchors, self._running_means):
            a.copy_(y)
            z.copy_(y)

    def _descend(self, weights: Vector, direction: Vector) -> None:
        if self.outer_lr is not None:
            weights.sub_(direction, alpha=self.outer_lr)
            return
        for name, group in self.world.param_groups().items():
            weights.named[name].sub_(direction.named[name] * group["lr"])

    @override
    def report_metrics(self) -> dict[str, float]:
        gamma, rho = self._gamma_and_rho()
        return {"gamma": gamma, "rho": rho}
