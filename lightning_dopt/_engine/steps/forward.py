"""Steps made of forward passes alone."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_dopt._engine.host import Calls, loss_in
from lightning_dopt._engine.steps.groups import Groups
from lightning_dopt._engine.steps.masks import gradient_hooks, pass_through_hooks
from lightning_dopt._engine.steps.turns import Turn, Turns
from lightning_dopt._engine.structures import map_tensors
from lightning_dopt._engine.vectorized.mapped import Inputs, MappedStep
from lightning_dopt._engine.workers.frozen import same
from lightning_dopt._engine.workers.optimizers import loss_scale
from lightning_dopt._engine.workers.population import Population
from lightning_dopt._engine.workers.sandbox import rehearsal
from lightning_dopt._engine.workers.state_edits import fingerprint
from lightning_dopt._seeds import Stream
from lightning_dopt.vector import Vector

Estimate = Callable[[], tuple[Tensor, Vector] | None]


def _put(target: Tensor, output: Any) -> None:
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


class Forward:
    """No graph is built, and autocast is off, since its rounding is as large as the difference between two losses."""

    def __init__(self, population: Population, turns: Turns, groups: Groups, calls: Calls, at_once: int) -> None:
        self._population, self._turns, self._groups, self._calls = population, turns, groups, calls
        self._at_once, self._mapped = at_once, MappedStep(population, turns, calls)

    def _pass(self, turn: Turn) -> Any:
        self._turns.enter(turn, Stream.STEP)
        weights = self._population.weights.named if self._population.watching else {}
        before = {name: fingerprint(weight) for name, weight in weights.items()}
        batch = map_tensors(turn.batch, Tensor.clone)  # a step may change it, and the next pass needs it as it was
        try:
            output = None if turn.batch is None else self._calls.training_step(batch, turn.index)
        except RuntimeError as error:
            if "require grad" not in str(error):
                raise
            raise RuntimeError(
                "This rule runs `training_step` with gradients off, and the step differentiates. Put that part of it"
                " under `with torch.enable_grad():`."
            ) from error
        self._population.weights.reclaim(turn.worker.replica.weights)  # an RNN may have moved its weights
        for name in (name for name in before if not same(before[name], fingerprint(weights[name]))):
            self._population.warn(
                f"The step itself writes to the weight `{name}`, and this rule moves the weights between its passes,"
                " so the write may be lost or repeated. Freeze that weight, or write in `on_train_batch_end`."
            )
        return output

    def _moved_pass(self, turn: Turn, moves: Iterator[Any], loss: Tensor) -> None:
        next(moves)
        _put(loss, self._pass(turn))

    def _mapped_pass(self, turn: Turn, moves: Iterator[Any], losses: Tensor) -> None:
        """One pass with a row for each move. All rows have the same random numbers."""
        population, count, weights = self._population, len(losses), turn.worker.replica.weights
        tensors = {name: weight.new_empty(count, *weight.shape) for name, weight in weights.named.items()}
        for rows in zip(*(each.unbind() for each in tensors.values()), strict=True):
            next(moves)
            torch._foreach_copy_(rows, weights.views)

        def repeated(tensor: Tensor) -> Tensor:
            return tensor.expand(count, *tensor.shape).clone(memory_format=torch.contiguous_format)

        self._turns.enter(turn, Stream.STEP)
        tensors |= map_tensors(population.buffers.named, repeated)
        inputs = Inputs(count, tensors, map_tensors(turn.batch, Tensor.clone), {}, shares_batch=True)
        loss = loss_in(self._mapped.run(inputs, turn.index, "same")[0])
        if isinstance(loss, Tensor) and loss.numel() == count:
            losses.copy_(loss.reshape(count)).nan_to_num_(torch.inf, torch.inf, torch.inf)
        else:
            _put(losses, loss)

    def losses(self, turn: Turn, group: list[Turn], moves: Iterator[Any], losses: Tensor) -> None:
        """Fill ``losses``, one after each of ``moves``. Only the last pass leaves a trace."""
        with self._turns.sparing(turn, group, weights=()), turn.label(), self._calls.without_autocast():
            with rehearsal(self._calls, self._population) as snapshot:
                mapped = self._at_once > 0 and turn.batch is not None
                for targets in losses.split(self._at_once) if mapped else losses[:-1]:
                    self._mapped_pass(turn, moves, targets) if mapped else self._moved_pass(turn, moves, targets)
                    snapshot.restore()
                if not mapped:
                    next(moves)
            # Where the others ran as one, this is for its trace alone.
            _put(losses[-1].clone() if mapped else losses[-1], output := self._pass(turn))
            if (loss := loss_in(output)) is not None:
                mean = torch.where(losses.isfinite(), losses, torch.nan).nanmean()
                mean = mean.to(loss.dtype if loss.is_floating_point() else torch.float32)
                output = {**output, "loss": mean} if isinstance(output, Mapping) else mean
            self._turns.take_output(turn, output)
        self._turns.current = None

    def loss(self, turn: Turn) -> Tensor:
        loss = torch.zeros((), dtype=torch.float64, device=self._population.device)
        self._population.switch(turn.worker)
        with self._calls.without_autocast(), rehearsal(self._calls, self._population):
            _put(loss, self._pass(turn))
        self._turns.current = None
        return loss

    def passes(self, estimate: Estimate, group: list[Turn], boundary: bool) -> Tensor | None:
        """In place of a group's forward and backward passes."""
        population = self._population
        self._calls.zero_grad(group[0].index)
        population.set_gradients({})
        self._turns.current = None
        with torch.no_grad():
            result = estimate()
            self._groups.unite(group[0])
            if result is None:
                return None
            loss, gradient = result
            if (scale := loss_scale(self._calls.scaler_holder, population.device)) is not None:
                gradient.mul_(scale)
        trainable = {weight: name for name, weight in population.weights.named.items() if weight.requires_grad}
        gradients = {weight: gradient.named[name] for weight, name in trainable.items() if name in gradient.named}
        if gradient_hooks(self._calls):
            pass_through_hooks(self._calls, gradients)
        else:
            population.set_gradients(gradients)
        self._groups.sparsify()
        return loss
