"""Workers whose forward and backward passes run as one.

Where nothing listens between the passes and an elementwise optimizer, that steps them as one too. Otherwise each
worker takes its ordinary turn, with all hooks, in which a stand-in for its loss hands over its part of the result.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_dopt._engine.gradients import Adjustment
from lightning_dopt._engine.groups import Groups, Rows
from lightning_dopt._engine.loop import TrainingLoop, loss_in
from lightning_dopt._engine.module.reach import hooks_on
from lightning_dopt._engine.step import Passes, Step, by_replica
from lightning_dopt._engine.turns import Turn, Turns
from lightning_dopt._engine.vectorized.optimizer import StackOptimizer, Stacks, is_elementwise
from lightning_dopt._engine.vectorized.passes import BatchedPasses, Result
from lightning_dopt._engine.vectorized.refusals import refusal
from lightning_dopt._engine.workers.state import WorkerState, as_one
from lightning_dopt._engine.workers.workers import Workers
from lightning_dopt._profiling import label
from lightning_dopt._structures import rows_of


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


def _keep(workers: list[WorkerState], gradients: Mapping[Tensor, Tensor]) -> None:
    """Give each its row. Autograd may have given two weights one gradient, or an expanded one."""
    for weight, rows in gradients.items():
        for worker, row in zip(workers, rows.clone().unbind(), strict=True):
            worker.gradients[weight] = row


class BatchedStep(Step):
    """At most ``limit`` workers run as one."""

    def __init__(
        self, workers: Workers, turns: Turns, groups: Groups, adjustment: Adjustment, loop: TrainingLoop, limit: int
    ) -> None:
        super().__init__(workers, turns, groups, adjustment, loop)
        self._rows = workers.rows
        self._limit = limit
        self._earlier: dict[WorkerState, dict[Tensor, Tensor]] = {}
        self._passes = BatchedPasses(workers, turns, loop)
        self._optimizer = StackOptimizer(workers.rows)
        turns.stacks_batches = self._module.device.type != "cpu"

    @property
    @override
    def current_worker(self) -> int:
        if self._turns.are_batched:
            raise refusal(
                "the step reads `current_worker`", "Read it in a batch hook, and put what it gives in a tensor"
            )
        return super().current_worker

    @override
    def train(self, turns: list[Turn], boundary: bool, passes: Passes | None = None, starts: bool = True) -> None:
        if passes is not None:
            super().train(turns, boundary, passes, starts)
            return
        with torch.enable_grad(), self._explaining():
            if starts and self._loop.has_start_hook:
                for group in by_replica(turns):
                    self._start_batch(group)
            self._module.capture()
            if self._module.unfrozen_names():  # such a weight may have no rows yet, and only an ordinary turn trains it
                waiting = turns
            elif self._groups.takes_rows and self._loop.is_unwatched() and not self._has_gradient_hooks():
                waiting = turns
                passes = self._passes_of_group
                accumulates = turns[0].index % self._loop.accumulation()
                self._earlier = {turn.worker: turn.worker.gradients for turn in turns if accumulates}
                for turn in turns:
                    turn.worker.gradients = {}
            else:
                waiting = self._train_alike(turns, boundary)
        super().train(waiting, boundary, passes, starts=False)

    def _has_gradient_hooks(self) -> bool:
        return any(map(hooks_on, self._module.weights.tensors))

    def _passes_of_group(self, group: list[Turn], boundary: bool) -> Tensor | None:
        """For workers who share their weights."""
        self._module.set_gradients({})
        parts = (self._gradients_of(alike) for alike in self._passes.alike(group, self._limit))
        if boundary:
            return self._groups.mean_of_rows(group, parts)
        members = {turn.worker.index: turn.worker for turn in group}
        for workers, gradients, _ in parts:
            _keep([members[index] for index in workers], gradients)
        self._module.set_gradients(self._module.active.gradients)
        return None

    def _gradients_of(self, turns: list[Turn]) -> Rows:
        """With those that have accumulated in this step."""
        gradients: dict[Tensor, Tensor] = {}
        losses = None
        if turns[0].batch is None:
            self._turns.take_outputs(turns, None)
        else:
            with label("dopt::step workers"):
                result = self._passes.run(turns)
            self._turns.take_outputs(turns, result.output)
            gradients = {weight: rows for weight, (_, rows) in result.stacks.items()}
            losses = loss_in(result.output)
        earlier = [self._earlier.pop(turn.worker, {}) for turn in turns]
        for weight in {weight for each in earlier for weight in each}:
            rows = torch.stack([each[weight] if weight in each else torch.zeros_like(weight) for each in earlier])
            gradients[weight] = rows.add_(gradients[weight]) if weight in gradients else rows
        return [turn.worker.index for turn in turns], gradients, losses

    def _train_alike(self, turns: list[Turn], boundary: bool) -> list[Turn]:
        """Returns those that have yet to take their own turns."""
        waiting = []
        for alike in self._passes.alike(turns, self._limit):
            with label("dopt::step workers"):
                if not self._train_as_one(alike, boundary):
                    waiting += alike
        return waiting

    def _prepare_turns(self, turns: list[Turn], result: Callable[[], Result]) -> None:
        """Have the workers' own turns take their parts of the common ``result``."""

        outputs = cache(lambda: rows_of(result().output, len(turns)))

        def step(row: int) -> Any:
            _, stacks, factors = result()
            self._turns.current = turns[row]
            output = outputs()[row]
            if not stacks:
                return output
            gradients = [rows[row] for _, rows in stacks.values()]
            factor = factors[row] if isinstance(factors, Tensor) else factors
            loss = _KnownGradients.apply(loss_in(output), (gradients, factor), *stacks)  # type: ignore[no-untyped-call]
            return {**output, "loss": loss} if isinstance(output, Mapping) else loss

        for row, turn in enumerate(turns):
            turn.step = None if turn.batch is None else partial(step, row)

    def _may_step_as_one(self, turns: list[Turn]) -> bool:
        optimizers = self._module.optimizers
        if self._passes.share_weights or turns[0].batch is None or not self._loop.is_unwatched():
            return False
        if len(optimizers.all) != 1 or optimizers.settings.defaults:
            return False
        return is_elementwise(optimizers.all[0]) and not self._has_gradient_hooks()

    def _train_as_one(self, turns: list[Turn], boundary: bool) -> bool:
        """The whole update at once. If that can't be done, it prepares the workers' turns and returns False."""
        module = self._module
        if not self._may_step_as_one(turns):
            self._prepare_turns(turns, cache(partial(self._passes.run, turns)))
            return False
        if module.attributes.defaults:
            module.activate(turns[0].worker)
        result = self._passes.run(turns)
        [optimizer] = module.optimizers.all
        replicas = [turn.worker.replica for turn in turns]
        stacks = dict(result.stacks)
        earlier = [turn.worker.gradients for turn in turns] if turns[0].index % self._loop.accumulation() else []
        state = self._optimizer.gather(optimizer, replicas, stacks) if boundary else {}
        lacks_gradients = any(weight.requires_grad and weight not in stacks for weight in module.weights.tensors)
        may_gain_gradients = lacks_gradients and self._adjust() is not None
        if state is None or may_gain_gradients or not all(each.keys() == stacks.keys() for each in earlier):
            self._prepare_turns(turns, lambda: result)
            return False
        self._turns.take_outputs(turns, result.output)
        with torch.no_grad():
            if earlier:
                for weight, (rows, gradient) in stacks.items():
                    stacks[weight] = rows, torch.stack([each[weight] for each in earlier]).add_(gradient)
            if boundary:
                self._let_rule_adjust(turns, optimizer, stacks)
                self._optimizer.step(optimizer, replicas, stacks, state)
            keeping = [turn.worker for turn in turns]
            if boundary and not self._loop.keeps_gradients:  # the first worker's are left for callbacks to see
                keeping = keeping[:1] if keeping[0] is self._rows.members[0] else []
            for turn in turns:
                turn.worker.gradients = {}
            _keep(keeping, {weight: rows[: len(keeping)] for weight, (_, rows) in stacks.items() if keeping})
        module.set_gradients(module.active.gradients)
        return True

    def _let_rule_adjust(self, turns: list[Turn], optimizer: Optimizer, stacks: Stacks) -> None:
        if self._adjust() is None:
            return

        @cache
        def own_copies() -> dict[str, Tensor]:
            """Autograd may give two weights one gradient, or an expanded one."""
            stacks.update({weight: (rows, gradient.clone()) for weight, (rows, gradient) in stacks.items()})
            return {name: stacks[p][1] for name, p in self._module.weights.named.items() if p in stacks}

        def named(row: int) -> dict[str, Tensor]:
            return {name: rows[row] for name, rows in own_copies().items()}

        replicas = [turn.worker.replica for turn in turns]
        if self._adjustment.takes_stacks and (worker := as_one([each.worker for each in replicas])):
            self._adjustment.of(replicas, worker, optimizer, own_copies)
            return
        for row, (turn, replica) in enumerate(zip(turns, replicas, strict=True)):
            self._turns.current = turn
            self._adjustment.of([replica], replica.worker, optimizer, partial(named, row))

    @override
    def stack_of_state(self, weight: Tensor, key: str, states: Sequence[dict[str, Any]]) -> Tensor | None:
        return self._optimizer.stack_of(weight, key, states)

    @override
    def close(self) -> None:
        self._optimizer.close()
