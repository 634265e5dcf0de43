"""What a rule's ``local_update`` is given."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_dopt._engine.exchanges.clocks import HostClocks
from lightning_dopt._engine.exchanges.ledger import Ledger
from lightning_dopt._engine.forward import Estimate, Forward
from lightning_dopt._engine.step import Passes
from lightning_dopt._engine.turns import Turn
from lightning_dopt.vector import Vector


@dataclass(eq=False)
class Batch:
    """The next batch of every worker in this process.

    Attributes:
        step: The step that it belongs to, counted from 1.
        index: Its place in the epoch, which the module gets as ``batch_idx``.
        ends_step: False while gradients are only accumulated.
        ends_epoch: Whether it is the epoch's last.
        accumulation: The batches of a whole step.
    """

    step: int
    index: int
    ends_step: bool
    ends_epoch: bool
    accumulation: int
    _turns: list[Turn]
    _train_all: Callable[[list[Turn], bool, Passes | None], None]
    _end_turns: Callable[[], None]
    _forward: Forward
    _numbers: Callable[[int], Tensor]
    _ledger: Ledger

    @property
    def workers(self) -> range:
        """The numbers of the workers that have a batch here, with every member of a group."""
        return range(self._turns[0].worker.index, self._turns[-1].worker.index + 1)

    @property
    def numbers(self) -> Tensor:
        """With ``choose_batches``: which of its batches each worker, in any process, has now."""
        return self._numbers(self.index)

    def train(self, estimate: Estimate | None = None) -> None:
        """Run the module's step for every worker: its hooks, both passes and, if the step ends, its optimizer.

        ``estimate`` is called in place of the passes, once for each set of weights. It returns a loss and the vector
        that the optimizer gets as the gradient, or None to leave the weights alone.
        """
        self._ledger.compute(1 / self.accumulation, len(self._turns) / self.accumulation)
        self._ledger.tell(HostClocks.compute, 1 / self.accumulation, self._ledger.busy)
        passes = None if estimate is None else partial(self._forward.passes, estimate)
        self._train_all(self._turns, self.ends_step, passes)
        self._end_turns()

    def losses(self, worker: int, moves: Generator[Any, None, None], count: int) -> Tensor:
        """The losses on a worker's batch at the ``count`` places where ``moves``, which changes the weights, yields.

        Every pass starts from the same random stream and module state, and all count as one in logs and buffers. A
        skipped batch gives NaN, and a loss that is not finite gives infinity. ``moves`` is closed afterwards.
        """
        turn, group, losses = self._passes_of(worker, count)
        with closing(moves), torch.no_grad():
            self._forward.losses(turn, group, moves, losses)
        return losses

    def losses_around(
        self, worker: int, directions: Iterable[Vector], count: int, distance: float, spare: Vector
    ) -> Tensor:
        """As :meth:`losses`, with a row for each of ``count`` directions δ: the losses at θ ± ``distance`` · δ.

        θ comes back exactly, from a copy in ``spare``, which is a declared state. The passes may run as one.
        """
        turn, group, losses = self._passes_of(worker, 2 * count)
        with torch.no_grad():
            self._forward.losses_around(turn, group, iter(directions), distance, spare, losses)
        return losses.view(count, 2)

    def all_losses_around(self, directions: Sequence[Vector], distance: float, spare: Vector) -> Tensor:
        """As :meth:`losses_around` for all ``workers``, who get equally many of the ``directions`` in their order.

        With the vectors of ``world.scratch``, the passes of all may run as one.
        """
        count = len(directions) // len(self._turns)
        with torch.no_grad():
            losses = self._forward.losses_of_all(self._turns, directions, distance)
        if losses is not None:
            return losses.view(-1, count, 2)
        shares = (directions[start : start + count] for start in range(0, len(directions), count))
        pairs = zip(self.workers, shares, strict=True)
        return torch.stack([self.losses_around(worker, own, count, distance, spare) for worker, own in pairs])

    def _passes_of(self, worker: int, count: int) -> tuple[Turn, list[Turn], Tensor]:
        turn = self._turn_of(worker)
        group = [each for each in self._turns if each.worker.replica is turn.worker.replica]
        return turn, group, torch.empty(count, dtype=torch.float64, device=turn.worker.buffers.schema.device)

    def loss(self, worker: int) -> Tensor:
        """As :meth:`losses`, at the weights as they are, and with no trace at all."""
        with torch.no_grad():
            return self._forward.loss(self._turn_of(worker))

    def _turn_of(self, worker: int) -> Turn:
        if worker not in self.workers:
            raise ValueError(f"Worker {worker} has no batch in this process, which runs {self.workers}.")
        return self._turns[worker - self.workers.start]
