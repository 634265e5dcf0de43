"""Steps made of forward passes alone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_dopt._changes import InPlaceWrites, digests
from lightning_dopt._engine.groups import Groups
from lightning_dopt._engine.loop import TrainingLoop, loss_in
from lightning_dopt._engine.module.gradient_hooks import gradient_hooks, pass_through_hooks
from lightning_dopt._engine.module.optimizers import loss_scale
from lightning_dopt._engine.module.sandbox import without_side_effects
from lightning_dopt._engine.turns import Turn, Turns
from lightning_dopt._engine.workers.workers import Workers
from lightning_dopt._seeds import Stream
from lightning_dopt._structures import map_tensors
from lightning_dopt.vector import Vector

Estimate = Callable[[], tuple[Tensor, Vector] | None]


def put_loss(target: Tensor, output: Any) -> None:
    """A skipped batch is NaN, and any loss that is not finite is infinite."""
    loss = loss_in(output)
    if loss is None:
        target.fill_(torch.nan)
    elif not isinstance(loss, Tensor) or loss.numel() != 1:
        raise TypeError(
            f"`training_step` must return one number as a tensor, a dict with a 'loss', or None, not {loss!r}."
        )
    else:
        target.copy_(loss.reshape(())).nan_to_num_(torch.inf, torch.inf, torch.inf)


def with_mean_loss(output: Any, losses: Tensor) -> Any:
    """With the mean of those that are finite, along their last dimension, in place of its own."""
    if (loss := loss_in(output)) is None:
        return output
    mean = losses.nan_to_num(torch.nan, torch.nan, torch.nan).nanmean(-1)
    mean = mean.to(loss.dtype if loss.is_floating_point() else torch.float32)
    return {**output, "loss": mean} if isinstance(output, Mapping) else mean


def _refuse_writes(names: list[str]) -> None:
    if names:
        raise RuntimeError(
            f"The step itself writes to the weight `{names[0]}`, and this rule moves the weights between its passes, so"
            " the write would be lost or repeated. Freeze that weight, or write in `on_train_batch_end`."
        )


class Forward:
    """No graph is built, and autocast is off, since its rounding is as large as the difference between two losses."""

    def __init__(self, workers: Workers, turns: Turns, groups: Groups, loop: TrainingLoop) -> None:
        self._module = workers.module
        self._turns = turns
        self._groups = groups
        self._loop = loop

    def _pass(self, turn: Turn) -> Any:
        self._turns.enter(turn, Stream.STEP)
        batch = map_tensors(turn.batch, Tensor.clone)  # a step may change it, and the next pass needs it as it was
        writes = InPlaceWrites(self._module.weights.named)
        try:
            output = None if turn.batch is None else self._loop.training_step(batch, turn.index)
        except RuntimeError as error:
            if "require grad" not in str(error):
                raise
            raise RuntimeError(
                "This rule runs `training_step` with gradients off, and the step differentiates. Put that part of it"
                " under `with torch.enable_grad():`."
            ) from error
        _refuse_writes(writes.written())
        self._module.weights.reclaim(turn.worker.replica.weights)  # an RNN may have moved its weights
        return output

    def _watched_pass(self, turn: Turn) -> Any:
        weights = self._module.weights.named if self._module.searching else {}
        before = digests(weights)
        output = self._pass(turn)
        _refuse_writes([name for name, digest in digests(weights).items() if digest != before[name]])
        return output

    def losses(self, turn: Turn, group: list[Turn], moves: Iterator[Any], losses: Tensor) -> None:
        """Fill ``losses``, one after each of ``moves``. Only the last pass leaves a trace."""

        def all_but_last(undo: Callable[[], None]) -> None:
            for target in losses[:-1]:
                next(moves)
                put_loss(target, self._pass(turn))
                undo()
            next(moves)

        self._with_one_trace(turn, group, all_but_last, losses, losses[-1])

    def losses_around(
        self,
        turn: Turn,
        group: list[Turn],
        directions: Iterator[Vector],
        distance: float,
        spare: Vector,
        losses: Tensor,
    ) -> None:
        """As :meth:`losses`, at the weights plus and minus ``distance`` times each direction."""
        weights = turn.worker.replica.weights
        spare.copy_(weights)
        try:
            self._losses_from(turn, group, directions, distance, spare, losses)
        finally:
            weights.copy_(spare)

    def losses_of_all(self, turns: list[Turn], directions: Sequence[Vector], distance: float) -> Tensor | None:
        """As :meth:`losses_around` for all turns, with a row for each. None if they have to go one by one."""
        return None

    def _losses_from(
        self,
        turn: Turn,
        group: list[Turn],
        directions: Iterator[Vector],
        distance: float,
        centre: Vector,
        losses: Tensor,
    ) -> None:
        def moves() -> Iterator[None]:
            for direction in directions:
                for sign in (1, -1):
                    turn.worker.replica.weights.copy_(centre).add_(direction, alpha=sign * distance)
                    yield

        self.losses(turn, group, moves(), losses)

    def _with_one_trace(
        self, turn: Turn, group: list[Turn], earlier: Callable[[Callable[[], None]], None], losses: Tensor, last: Tensor
    ) -> None:
        """``earlier`` runs passes, and undoes each. The pass after them counts, with the mean of all ``losses``."""
        with self._turns.counting_writes_once(turn, group, weights=()), turn.label(), self._loop.without_autocast():
            with without_side_effects(self._loop, self._module) as snapshot:
                earlier(snapshot.restore)
            output = self._watched_pass(turn)
            put_loss(last, output)
            self._turns.take_output(turn, with_mean_loss(output, losses))
        self._turns.current = None

    def loss(self, turn: Turn) -> Tensor:
        loss = torch.zeros((), dtype=torch.float64, device=self._module.device)
        self._module.activate(turn.worker)
        with self._loop.without_autocast(), without_side_effects(self._loop, self._module):
            put_loss(loss, self._pass(turn))
        self._turns.current = None
        return loss

    def passes(self, estimate: Estimate, group: list[Turn], boundary: bool) -> Tensor | None:
        """In place of a group's forward and backward passes."""
        module = self._module
        self._loop.zero_grad(group[0].index)
        module.set_gradients({})
        self._turns.current = None
        with torch.no_grad():
            result = estimate()
            self._groups.unite(group[0])
            if result is None:
                return None
            loss, gradient = result
            if (scale := loss_scale(self._loop.scaler_holder, module.device)) is not None:
                gradient.mul_(scale)
        trainable = {weight: name for name, weight in module.weights.named.items() if weight.requires_grad}
        gradients = {weight: gradient.named[name] for weight, name in trainable.items() if name in gradient.named}
        if gradient_hooks(self._loop):
            pass_through_hooks(self._loop, gradients)
        else:
            module.set_gradients(gradients)
        self._groups.sparsify()
        return loss
