"""The forward passes along several directions, as one."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dopt._engine.forward import Forward, put_loss, with_mean_loss
from lightning_dopt._engine.groups import Groups
from lightning_dopt._engine.loop import TrainingLoop, loss_in
from lightning_dopt._engine.turns import Turn, Turns
from lightning_dopt._engine.vectorized import refusals
from lightning_dopt._engine.vectorized.passes import BatchedPasses
from lightning_dopt._engine.vectorized.pure import Inputs
from lightning_dopt._engine.workers.workers import Workers
from lightning_dopt._seeds import Stream
from lightning_dopt._stacks import in_layout, stack_behind
from lightning_dopt._structures import map_tensors
from lightning_dopt.vector import Vector


class BatchedForward(Forward):
    """About ``limit`` passes run as one, and at least the two of a direction."""

    def __init__(self, workers: Workers, turns: Turns, groups: Groups, loop: TrainingLoop, limit: int) -> None:
        super().__init__(workers, turns, groups, loop)
        self._passes = BatchedPasses(workers, turns, loop)
        self._at_once = max(2, limit // 2 * 2)
        self._needs_turns = False
        """Whether the step has done what the workers can't do as one, such as drawing random numbers."""

    def _may_run_as_one(self, turns: list[Turn], passes: int) -> bool:
        module = self._module
        has_own_state = module.attributes.defaults or module.frozen.originals or module.nested.metrics
        if self._needs_turns or module.searching or has_own_state or passes > self._at_once:
            return False
        return turns[0].batch is not None and len(next(self._passes.alike(turns, len(turns)))) == len(turns)

    @override
    def losses_of_all(self, turns: list[Turn], directions: Sequence[Vector], distance: float) -> Tensor | None:
        stack = stack_behind(directions)
        if stack is None or not self._may_run_as_one(turns, 2 * len(directions)):
            return None
        self._module.reclaim()
        centre = in_layout(turns[0].worker.replica.weights, stack.schema)
        passes = 2 * len(directions) // len(turns)
        try:
            with self._loop.without_autocast():
                output = self._passes.forward(turns, _points_along(centre, stack, distance), passes)
        except RuntimeError:  # each worker's own passes will do, or will say what is wrong
            self._needs_turns = True
            return None
        finally:
            self._turns.current = None
        loss = loss_in(output)
        losses = torch.empty(len(turns), passes, dtype=torch.float64, device=self._module.device)
        _put_losses(losses, loss)
        last = map_tensors(output, lambda rows: rows[passes - 1 :: passes])
        self._turns.take_outputs(turns, with_mean_loss(last, losses))
        return losses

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
        inputs = Inputs(count, weights.named, state, {}, batch, turn.index, shares_batch=True, randomness="same")
        with refusals.explaining(module.root), refusals.checking_the_step(module, turn.index):
            loss = loss_in(self._passes.pure.forward(inputs).output)
        _put_losses(losses, loss)


def _put_losses(losses: Tensor, loss: Any) -> None:
    if isinstance(loss, Tensor) and loss.numel() == losses.numel():
        losses.copy_(loss.reshape(losses.shape)).nan_to_num_(torch.inf, torch.inf, torch.inf)
    else:
        put_loss(losses, loss)


def _points_along(centre: Vector, directions: Vector, distance: float) -> Vector:
    """Two rows for each row of ``directions``: ``distance`` along it, and then against it."""
    parts = {}
    for part, rows in directions.parts.items():
        points = rows.new_empty(len(rows), 2, rows.shape[1])
        torch.add(centre.parts[part], rows, alpha=distance, out=points[:, 0])
        torch.sub(centre.parts[part], rows, alpha=distance, out=points[:, 1])
        parts[part] = points.flatten(0, 1)
    return Vector.flat(centre.schema, parts)


def _points_around(centre: Vector, directions: Iterator[Vector], count: int, distance: float) -> Vector:
    """For the next ``count`` directions, each of which may overwrite the one before it."""
    parts = {part: own.new_empty(count, len(own)) for part, own in centre.parts.items()}
    for row, direction in zip(range(count), directions, strict=False):
        for part, rows in parts.items():
            rows[row] = in_layout(direction, centre.schema).parts[part]
    return _points_along(centre, Vector.flat(centre.schema, parts), distance)
