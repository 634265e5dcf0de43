"""Steps made of forward passes alone."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_dopt._engine.exchanges.handle import in_layout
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

    def _mapped_pass(self, turn: Turn, weights: Vector, losses: Tensor) -> None:
        """One pass with a row of ``weights`` for each of ``losses``. All rows have the same random numbers."""
        population, count, tensors = self._population, len(losses), dict(weights.named)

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

        def all_but_last(undo: Callable[[], None]) -> None:
            for target in losses[:-1]:
                next(moves)
                _put(target, self._pass(turn))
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

        def moves() -> Iterator[None]:
            for direction in directions:
                for sign in (1, -1):
                    weights.copy_(spare).add_(direction, alpha=sign * distance)
                    yield

        def all_at_once(undo: Callable[[], None]) -> None:
            for targets in losses.split(max(2, self._at_once // 2 * 2)):
                parts = {part: own.new_empty(len(targets) // 2, 2, len(own)) for part, own in spare.parts.items()}
                for row, direction in zip(range(len(targets) // 2), directions, strict=False):
                    for part, rows in parts.items():
                        rows[row, 0] = in_layout(direction, spare.schema).parts[part]
                for part, rows in parts.items():
                    torch.sub(spare.parts[part], rows[:, 0], alpha=distance, out=rows[:, 1])
                    torch.add(spare.parts[part], rows[:, 0], alpha=distance, out=rows[:, 0])
                self._mapped_pass(
                    turn, Vector.flat(spare.schema, {p: r.flatten(0, 1) for p, r in parts.items()}), targets
                )
                undo()
            weights.copy_(Vector.flat(spare.schema, {part: rows[-1, 1] for part, rows in parts.items()}))

        spare.copy_(weights)
        try:
            if self._at_once and turn.batch is not None:  # the last pass is run again, for its trace alone
                self._with_one_trace(turn, group, all_at_once, losses, losses[-1].clone())
            else:
                self.losses(turn, group, moves(), losses)
        finally:
            weights.copy_(spare)

    def _with_one_trace(
        self, turn: Turn, group: list[Turn], earlier: Callable[[Callable[[], None]], None], losses: Tensor, last: Tensor
    ) -> None:
        """``earlier`` runs passes, and undoes each. The pass after them counts, with the mean of all ``losses``."""
        with self._turns.sparing(turn, group, weights=()), turn.label(), self._calls.without_autocast():
            with rehearsal(self._calls, self._population) as snapshot:
                earlier(snapshot.restore)
            _put(last, output := self._pass(turn))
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
