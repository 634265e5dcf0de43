"""Gossip SGD."""

from typing import Any

from typing_extensions import override

from lightning_dopt.arguments import Count, Flag, declared
from lightning_dopt.base import Batch
from lightning_dopt.strategies.graph import GraphStrategy
from lightning_dopt.topologies import TopologyLike


@declared
class DecentralizedSGD(GraphStrategy):
    """Each worker steps on its own, and mixes its weights with its neighbours' (D-PSGD, Lian et al. 2017).

    With S the module's own step and W the mixing matrix: x_k ← S_k(x_k) + Σ_j W_kj (x_j − x_k). ``compression``
    applies to the weights.

    Args:
        period: The steps between exchanges.
        overlap: Send the weights from before the step, so that they travel while it computes. ``False`` steps first,
            then mixes: it stands a higher rate, but waits for the wire.
        mix_before_update: Add the neighbours' term after the backward pass and before the optimizer's step. That
            matters where the update reads the weights, as with LAMB or weight decay.
        same_start: With ``False``, each worker draws its trainable weights anew, through ``reset_parameters``.

    Example::

        Trainer(strategy=DecentralizedSGD(topology="ring", workers=16))
    """

    period: Count = 1
    overlap: Flag = True
    mix_before_update: Flag = False
    same_start: Flag = True

    can_shard = True

    def __init__(self, topology: TopologyLike = "ring", **common: Any) -> None:
        super().__init__(topology, **common)
        if self.mix_before_update and not self.overlap:
            raise ValueError(
                "`mix_before_update=True` mixes before the update, and `overlap=False` after it. Choose one."
            )

    @override
    def start(self) -> None:
        self._mixing = self.mixing_of_weights(self.period)

    @override
    def local_update(self, batch: Batch) -> None:
        if self.overlap:
            self._send_if_due(batch.step)
        if self.mix_before_update and batch.ends_step and self._mixing.in_flight:
            with self._mixing.adding_to([worker.weights for worker in self.world.workers]):
                batch.train()
            self.world.end_exchange()
        else:
            batch.train()

    @override
    def after_step(self, step: int) -> None:
        if not self.overlap:
            self._send_if_due(step)
        if self._mixing.in_flight:
            self._mixing.add_to([worker.weights for worker in self.world.workers])
            self.world.end_exchange()

    def _send_if_due(self, step: int) -> None:
        if step % self.period == 0 and not self._mixing.in_flight:
            self.world.begin_exchange()
            self._mixing.start([worker.weights for worker in self.world.workers])
