"""Workers whose forward and backward passes run as one.

Where nothing listens between the passes and an elementwise optimizer, that steps them as one too. Otherwise each
worker takes its ordinary turn, with all hooks, in which a stand-in for its loss hands over its part of the result.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_dopt._engine.host import Calls, loss_in
from lightning_dopt._engine.steps.turns import Turn, Turns
from lightning_dopt._engine.structures import map_tensors, outline_of, rows_of, stack_of
from lightning_dopt._engine.vectorized import refusals
from lightning_dopt._engine.vectorized.mapped import Inputs, MappedStep
from lightning_dopt._engine.vectorized.optimizer import StackOptimizer, Stacks, is_elementwise
from lightning_dopt._engine.workers.nested import SPACE
from lightning_dopt._engine.workers.overlay import Values
from lightning_dopt._engine.workers.population import Population
from lightning_dopt._engine.workers.reach import hooks_on
from lightning_dopt._engine.workers.state import WorkerState
from lightning_dopt._seeds import Seeds, Stream

Adjust = Callable[[WorkerState, Optimizer, Callable[[], dict[str, Tensor]] | None], None]
"""Lets the rule change a worker's gradients, which the call gives by name."""


@dataclass
class _Result:
    outputs: list[Any]
    stacks: Stacks
    factors: Tensor | float
    """What each worker's loss was multiplied by."""


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, known: tuple[list[Tensor], Tensor | float], *weights: Tensor) -> Tensor:
        ctx.known = known
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> Any:  # type: ignore[override]
        gradients, factor = ctx.known
        ratio = (incoming / factor).reshape(())
        return None, None, *(gradient * ratio for gradient in gradients)


class Bunches:
    """A bunch is a run of at most ``limit`` workers whose batches and attributes have one shape."""

    def __init__(
        self,
        population: Population,
        turns: Turns,
        calls: Calls,
        seeds: Seeds,
        limit: int,
        adjustment: Callable[[], Adjust | None],
    ) -> None:
        self._population, self._turns, self._calls, self._seeds = population, turns, calls, seeds
        self._limit, self._adjustment = limit, adjustment
        self._step, self._optimizer = MappedStep(population, turns, calls), StackOptimizer(population)
        self._leaves: dict[tuple[int, int], dict[str, Tensor]] = {}
        self._leaves_of: Any = None
        refusals.check_module(population, calls.automatic)

    @property
    def _share_weights(self) -> bool:
        return self._population.loose or self._population.layout.group_size > 1

    def _attributes(self, worker: WorkerState) -> Values:
        defaults = self._population.attributes.defaults
        return {key: worker.attributes.get(key, default) for key, default in defaults.items()}

    def _outline(self, turn: Turn) -> Hashable:
        if not (self._population.attributes.defaults or self._share_weights):
            return turn.stack is None and outline_of(turn.batch)
        own = (
            id(value) if key[0] == SPACE else outline_of(value) for key, value in self._attributes(turn.worker).items()
        )
        return turn.stack is None and outline_of(turn.batch), self._share_weights and turn.worker.replica.index, *own

    def of(self, turns: list[Turn]) -> Iterator[list[Turn]]:
        # A hook may have replaced an item of a batch. Callbacks get only the first.
        if turns and turns[0].stack is not None and (self._calls.has_start_hook or not turns[0].is_as_stacked()):
            for turn in turns:
                turn.stack = None
        runs = [list(run) for _, run in groupby(turns, self._outline)]
        if len(runs) == len(self._population.workers) > 3 and self._population.watching and turns[0].index == 0:
            self._population.warn(
                "`vectorize` finds no two workers alike, so it gains nothing. Their batches, and the attributes that"
                " hooks give them, may differ only in the numbers of their tensors: not in shapes, strings or floats."
            )
        for run in runs:
            yield from (run[start : start + self._limit] for start in range(0, len(run), self._limit))

    def _weights(self, bunch: list[Turn]) -> dict[str, Tensor]:
        population, first, count = self._population, bunch[0].worker.replica, len(bunch)
        if self._share_weights:
            leaves = {name: weight.expand(count, *weight.shape) for name, weight in first.weights.named.items()}
        else:
            if self._leaves_of is not first.weights._stack:
                self._leaves_of, self._leaves = first.weights._stack, {}
            if (first.row, count) not in self._leaves:
                whole = self._leaves_of.named.items()
                self._leaves[first.row, count] = {name: rows[first.row : first.row + count] for name, rows in whole}
            leaves = self._leaves[first.row, count]
        return {
            name: leaves[name].detach().requires_grad_(p.requires_grad) for name, p in population.weights.named.items()
        }

    def _forward(self, bunch: list[Turn], weights: Mapping[str, Tensor]) -> Any:
        population, first, count = self._population, bunch[0], len(bunch)
        row = population.workers.index(first.worker)
        homes = {name: rows[row : row + count] for name, rows in first.worker.buffers._stack.named.items()}
        # BatchNorm's rule for vmap updates a copy of statistics that are not contiguous.
        state = {name: rows.clone(memory_format=torch.contiguous_format) for name, rows in homes.items()}
        written = {
            name: [turn.worker.replica.written.get(name, original) for turn in bunch]
            for name, original in population.frozen.originals.items()
        }
        state |= {name: torch.stack(rows) for name, rows in written.items()}
        own = [
            {k: v for k, v in self._attributes(turn.worker).items() if k[0] != SPACE}
            for turn in bunch[: count if population.attributes.defaults else 1]
        ]
        batch = (
            stack_of([turn.batch for turn in bunch])
            if first.stack is None
            else map_tensors(first.stack, lambda each: each[row : row + count])
        )
        self._turns.current, self._turns.together = first, bunch
        shared = {weight: weight._version for weight in weights.values()} if self._share_weights else {}
        try:
            with refusals.drawing_only_from_torch(self._seeds.of(Stream.STEP, *first.key), population):
                inputs = Inputs(count, {**weights, **state}, batch, stack_of(own))
                output, attributes = self._step.run(inputs, first.index, "different")
        finally:
            self._turns.together = None
        if any(weight._version != version for weight, version in shared.items()):
            raise refusals.refusal("the step writes to a weight that the workers share", "Write in a batch hook")
        refusals.check_shared_state(population)
        with torch.no_grad():
            for name, rows in homes.items():
                rows.copy_(state[name])
            for name in (name for name in written if state[name]._version):
                for turn, value in zip(bunch, state[name], strict=True):
                    turn.worker.replica.written.setdefault(name, value.clone()).copy_(value)
        for turn, values in zip(bunch, rows_of(attributes, count), strict=True) if attributes else ():
            turn.worker.attributes |= population.attributes.adopt(map_tensors(values, Tensor.clone))
        if attributes:
            population.show_attributes(population.active.attributes)
        return output

    @torch.enable_grad()
    def _passes(self, bunch: list[Turn]) -> _Result:
        population, weights = self._population, self._weights(bunch)
        population.reclaim()
        output = self._forward(bunch, weights)
        factors: Tensor | float = 1 / self._calls.accumulation()
        if bunch[0].worker.replica.scaler is not None:
            one = torch.ones((), device=population.device)
            factors = torch.stack([turn.worker.replica.scaler.scale(one) for turn in bunch]) * factors
        losses, stacks = loss_in(output), {}
        if isinstance(losses, Tensor) and losses.numel() == len(bunch):
            names = [name for name, leaf in weights.items() if leaf.requires_grad]
            own = [population.weights.named[name] for name in names]
            seed = torch.ones_like(losses).mul_(factors.view(losses.shape) if isinstance(factors, Tensor) else factors)
            with refusals.explaining():
                found = torch.autograd.grad(losses, [*(weights[name] for name in names), *own], seed, allow_unused=True)
            for name in (name for name, stale in zip(names, found[len(names) :], strict=True) if stale is not None):
                raise refusals.by_another_name(name)
            stacks = {p: (weights[name], g) for name, p, g in zip(names, own, found, strict=False) if g is not None}
        return _Result(rows_of(map_tensors(output, Tensor.detach), len(bunch)), stacks, factors)

    def prepare(self, bunch: list[Turn], result: _Result | None = None) -> None:
        """Have the workers' own turns use the common passes, which run when the first needs them."""
        box = [result] if result else []

        def step(row: int) -> Any:
            box.extend([] if box else [self._passes(bunch)])
            self._turns.current, [known] = bunch[row], box
            output, factors = known.outputs[row], known.factors
            if not known.stacks:
                return output
            gradients = (
                [rows[row] for _, rows in known.stacks.values()],
                factors[row] if isinstance(factors, Tensor) else factors,
            )
            loss = _KnownGradients.apply(loss_in(output), gradients, *known.stacks)  # type: ignore[no-untyped-call]
            return {**output, "loss": loss} if isinstance(output, Mapping) else loss

        for row, turn in enumerate(bunch):
            turn.step = None if turn.batch is None else partial(step, row)

    def _steps_as_one(self, bunch: list[Turn]) -> bool:
        population = self._population
        if self._share_weights or bunch[0].batch is None or not self._calls.is_unwatched():
            return False
        is_alone = len(population.optimizers.all) == 1 and not population.optimizers.settings.defaults
        return (
            is_alone
            and is_elementwise(population.optimizers.all[0])
            and not any(map(hooks_on, population.weights.tensors))
        )

    def train(self, bunch: list[Turn], boundary: bool) -> bool:
        """The whole update at once. If that can't be done, it prepares the workers' turns and returns False."""
        population, first = self._population, bunch[0]
        if not self._steps_as_one(bunch):
            self.prepare(bunch)
            return False
        if population.attributes.defaults:
            population.switch(first.worker)
        result, [optimizer] = self._passes(bunch), population.optimizers.all
        replicas, stacks = [turn.worker.replica for turn in bunch], dict(result.stacks)
        earlier = [turn.worker.gradients for turn in bunch] if first.index % self._calls.accumulation() else []
        state = self._optimizer.gather(optimizer, replicas, stacks) if boundary else {}
        trainable = (weight for weight in population.weights.tensors if weight.requires_grad)
        may_gain_gradients = self._adjustment() is not None and not all(weight in stacks for weight in trainable)
        if state is None or may_gain_gradients or not all(each.keys() == stacks.keys() for each in earlier):
            self.prepare(bunch, result)
            return False
        for turn, output in zip(bunch, result.outputs, strict=True):
            self._turns.take_output(turn, output)
        with torch.no_grad():
            for weight, (leaf, gradient) in stacks.items() if earlier else ():
                stacks[weight] = leaf, torch.stack([each[weight] for each in earlier]).add_(gradient)
            if boundary:
                self._let_rule_adjust(bunch, optimizer, stacks)
                self._optimizer.step(optimizer, replicas, stacks, state)
            for row, turn in enumerate(bunch):
                # The first worker's gradients are left for callbacks to see.
                keeps = not boundary or self._calls.keeps_gradients or turn.worker is population.workers[0]
                turn.worker.gradients = {p: rows[row].clone() for p, (_, rows) in stacks.items()} if keeps else {}
        population.set_gradients(population.active.gradients)
        return True

    def _let_rule_adjust(self, bunch: list[Turn], optimizer: Optimizer, stacks: Stacks) -> None:
        population, owned = self._population, False

        def named(row: int) -> dict[str, Tensor]:
            nonlocal owned
            if not owned:  # autograd may give two weights one gradient, or an expanded one
                owned = True
                stacks.update({weight: (leaf, gradient.clone()) for weight, (leaf, gradient) in stacks.items()})
            return {name: stacks[p][1][row] for name, p in population.weights.named.items() if p in stacks}

        if adjust := self._adjustment():
            for row, turn in enumerate(bunch):
                self._turns.current = turn
                adjust(turn.worker, optimizer, partial(named, row))
