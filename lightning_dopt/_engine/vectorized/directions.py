"""The forward passes along several directions, as one."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dopt._engine.forward import Forward, put_loss
from lightning_dopt._engine.groups import Groups
from lightning_dopt._engine.loop import TrainingLoop, loss_in
from lightning_dopt._engine.turns import Turn, Turns
from lightning_dopt._engine.vectorized import refusals
from lightning_dopt._engine.vectorized.passes import BatchedPasses
from lightning_dopt._engine.vectorized.pure import Inputs
from lightning_dopt._engine.workers.workers import Workers
from lightning_dopt._seeds import Stream
from lightning_dopt._stacks import in_layout
from lightning_dopt._structures import map_tensors
from lightning_dopt.vector import Vector


class BatchedForward(Forward):
    """About ``limit`` passes run as one, and at least the two of a direction."""

    def __init__(self, workers: Workers, turns: Turns, groups: Groups, loop: TrainingLoop, limit: int) -> None:
        super().__init__(workers, turns, groups, loop)
        self._passes = BatchedPasses(workers, turns, loop)
        self._at_once = max(2, limit // 2 * 2)

    @override
    def _losses_from(
        self,
        turn: Turn,
        group: list[Turn],
        directions: Iterator[Vector],
        distance: float,
        centre: Vector,
        losses: Tensor,
    ) -> None:
        if turn.batch is None:
            super()._losses_from(turn, group, directions, distance, centre, losses)
            return

        def all_at_once(undo: Callable[[], None]) -> None:
            for targets in losses.split(self._at_once):
                points = _points_around(centre, directions, len(targets) // 2, distance)
                self._mapped_pass(turn, points, targets)
                undo()
            last = {part: rows[-1] for part, rows in points.parts.items()}
            turn.worker.replica.weights.copy_(Vector.flat(centre.schema, last))

        # The last pass is run again, for its trace alone.
        self._with_one_trace(turn, group, all_at_once, losses, losses[-1].clone())

    def _mapped_pass(self, turn: Turn, weights: Vector, losses: Tensor) -> None:
        """One pass with a row of ``weights`` for each of ``losses``. It logs nothing and changes no buffer."""
        module = self._module
        count = len(losses)
        self._turns.enter(turn, Stream.STEP)
        state = {name: buffer.expand(count, *buffer.shape) for name, buffer in module.buffers.named.items()}
        batch = map_tensors(turn.batch, Tensor.clone)
        inputs = Inputs(count, weights.named, state, {}, batch, turn.index, shares_batch=True)
        with refusals.explaining(module.root), refusals.checking_the_step(module, turn.index):
            loss = loss_in(self._passes.pure.forward(inputs).output)
        if isinstance(loss, Tensor) and loss.numel() == count:
            losses.copy_(loss.reshape(count)).nan_to_num_(torch.inf, torch.inf, torch.inf)
        else:
            put_loss(losses, loss)


def _points_around(centre: Vector, directions: Iterator[Vector], count: int, distance: float) -> Vector:
    """Two rows for each of the next ``count`` directions: ``distance`` along it, and then against it."""
    parts = {part: own.new_empty(count, 2, len(own)) for part, own in centre.parts.items()}
    for row, direction in zip(range(count), directions, strict=False):
        for part, rows in parts.items():
            rows[row, 0] = in_layout(direction, centre.schema).parts[part]
    for part, rows in parts.items():
        torch.sub(centre.parts[part], rows[:, 0], alpha=distance, out=rows[:, 1])
        torch.add(centre.parts[part], rows[:, 0], alpha=distance, out=rows[:, 0])
    return Vector.flat(centre.schema, {part: rows.flatten(0, 1) for part, rows in parts.items()})
