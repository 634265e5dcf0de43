"""The bookkeeping around the pure step: the workers' state goes in as stacks, and what comes out goes back to them."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_dopt._engine.loop import TrainingLoop
from lightning_dopt._engine.module.nested import SPACE
from lightning_dopt._engine.module.overlay import Values
from lightning_dopt._engine.turns import Turn, Turns
from lightning_dopt._engine.vectorized import refusals
from lightning_dopt._engine.vectorized.optimizer import Stacks
from lightning_dopt._engine.vectorized.pure import Inputs, Outputs, PureStep
from lightning_dopt._engine.workers.state import WorkerState
from lightning_dopt._engine.workers.workers import Workers
from lightning_dopt._seeds import Stream
from lightning_dopt._stacks import some_rows, stack_of_row
from lightning_dopt._structures import map_tensors, outline_of, rows_of, stack_of
from lightning_dopt.vector import Vector


class Result(NamedTuple):
    output: Any
    """With a row for each worker."""
    stacks: Stacks
    factors: Tensor | float
    """What each worker's loss was multiplied by."""


def _consecutive(turns: Iterable[Turn]) -> list[list[Turn]]:
    """Runs of turns with no row between theirs."""
    runs: list[list[Turn]] = []
    for turn in turns:
        if not runs or turn.worker.replica.row > runs[-1][-1].worker.replica.row + 1:
            runs.append([])
        runs[-1].append(turn)
    return runs


class BatchedPasses:
    """The forward and backward passes of consecutive workers whose batches and attributes have one shape."""

    def __init__(self, workers: Workers, turns: Turns, loop: TrainingLoop) -> None:
        self._module = workers.module
        self._rows = workers.rows
        self._turns = turns
        self._loop = loop
        self._pure: PureStep | None = None
        refusals.check_module(self._module, loop.automatic)

    @property
    def pure(self) -> PureStep:
        if self._pure is None or self._pure.weights is not self._module.weights:
            refusals.check_module(self._module, self._loop.automatic)
            self._pure = PureStep(self._module, self._loop.training_step)
        return self._pure

    @property
    def share_weights(self) -> bool:
        """Whether the workers have no row each."""
        return self._rows.storage.stays_in_module or self._rows.layout.group_size > 1

    # Who can run together

    def _attributes(self, worker: WorkerState) -> Values:
        return {key: worker.attributes.get(key, default) for key, default in self._module.attributes.defaults.items()}

    def _outline(self, turn: Turn) -> Hashable:
        batch = turn.stack is None and outline_of(turn.batch)
        if not (self._module.attributes.defaults or self.share_weights):
            return batch
        attributes = self._attributes(turn.worker).items()
        own = [id(value) if key[0] == SPACE else outline_of(value) for key, value in attributes]
        return batch, self.share_weights and turn.worker.replica.index, *own

    def alike(self, turns: list[Turn], limit: int) -> Iterator[list[Turn]]:
        """Runs of at most ``limit`` turns that can be one."""
        # A hook may have replaced an item of a batch. Callbacks get only the first.
        if turns and turns[0].stack is not None and (self._loop.has_start_hook or not turns[0].is_as_stacked()):
            for turn in turns:
                turn.stack = None
        runs = [run for _, alike in groupby(turns, self._outline) for run in _consecutive(alike)]
        if len(runs) == len(self._rows.members) > 3 and self._module.searching and turns[0].index == 0:
            self._module.warn(
                "`vectorize` finds no two workers alike, so it gains nothing. Their batches, and the attributes that"
                " hooks give them, may differ only in the numbers of their tensors: not in shapes, strings or floats."
            )
        for run in runs:
            for start in range(0, len(run), limit):
                yield run[start : start + limit]

    # In

    def _rows_from(self, first: Vector, row: int, count: int) -> dict[str, Tensor]:
        """Views of ``count`` rows of the stack that ``first`` lies in."""
        return some_rows(stack_of_row(first), row, count).named

    def _inputs(self, turns: list[Turn]) -> Inputs:
        first = turns[0]
        count = len(turns)
        replica = first.worker.replica
        row = self._rows.members.index(first.worker)
        if self.share_weights:
            # `data` gives each a version counter of its own, which tells the one that a step writes to.
            weights = {name: weight.data.expand(count, *weight.shape) for name, weight in replica.weights.named.items()}
        else:
            weights = self._rows_from(replica.weights, row, count)
        state = dict(self._rows_from(first.worker.buffers, row, count))
        for name, original in self._module.frozen.originals.items():
            state[name] = torch.stack([turn.worker.replica.written.get(name, original) for turn in turns])
        attributes: Values = {}
        if self._module.attributes.defaults:
            own = [{k: v for k, v in self._attributes(turn.worker).items() if k[0] != SPACE} for turn in turns]
            attributes = stack_of(own)
        if first.stack is None:
            batch = stack_of([turn.batch for turn in turns])
        else:
            batch = map_tensors(first.stack, lambda each: each[row : row + count])
        return Inputs(count, weights, state, attributes, batch, first.index)

    def _factors(self, turns: list[Turn]) -> Tensor | float:
        factor = 1 / self._loop.accumulation()
        if turns[0].worker.replica.scaler is None:
            return factor
        one = torch.ones((), device=self._rows.device)
        return torch.stack([turn.worker.replica.scaler.scale(one) for turn in turns]) * factor

    @contextmanager
    def _running(self, turns: list[Turn], unwritten: dict[str, Tensor]) -> Iterator[None]:
        module = self._module
        self._turns.current = turns[0]
        self._turns.are_batched = True
        try:
            with (
                refusals.explaining(module.root),
                refusals.changing_no_shared_state(module, unwritten),
                refusals.drawing_only_from_torch(self._turns.seeds.of(Stream.STEP, *turns[0].key), module),
                refusals.checking_the_step(module, turns[0].index),
            ):
                yield
        finally:
            self._turns.are_batched = False

    def forward(self, turns: list[Turn], weights: Vector, passes: int) -> Any:
        """Several passes for each turn, each with a row of ``weights``. Only a turn's last pass leaves a trace.

        The step may draw no random numbers, which would have to be the same in a turn's passes.
        """
        own = self._inputs(turns)

        def for_each_pass(rows: Tensor) -> Tensor:
            return rows[:, None].expand(-1, passes, *rows.shape[1:]).flatten(0, 1)

        def of_last_pass(value: Any) -> Any:
            return map_tensors(value, lambda rows: rows[passes - 1 :: passes])

        is_alone = len(turns) == 1
        batch = map_tensors(own.batch, lambda rows: rows[0].clone() if is_alone else for_each_pass(rows))
        state = map_tensors(own.state, for_each_pass)
        inputs = Inputs(len(turns) * passes, weights.named, state, {}, batch, own.index, is_alone, randomness="error")
        with self._running(turns, {f"weights ({tensor.dtype})": tensor for tensor in weights.tensors}):
            outputs = self.pure.forward(inputs)
        if outputs.attributes:
            raise refusals.refusal("the step assigns an attribute", "Keep it in a buffer")
        logs = [call._replace(rows=of_last_pass(call.rows)) for call in outputs.logs]
        last = replace(outputs, state=of_last_pass(outputs.state), logs=logs)
        self._take_state(turns, own, last)
        self._log(turns, last)
        return outputs.output

    def run(self, turns: list[Turn]) -> Result:
        module = self._module
        module.reclaim()
        inputs = self._inputs(turns)
        factors = self._factors(turns)
        shared = inputs.weights if self.share_weights else {}
        with self._running(turns, shared):
            outputs = self.pure.forward_and_backward(inputs, factors)
        self._take_state(turns, inputs, outputs)
        self._log(turns, outputs)
        named = module.weights.named
        stacks = {named[name]: (inputs.weights[name].detach(), rows) for name, rows in outputs.gradients.items()}
        return Result(outputs.output, stacks, factors)

    # Out

    @torch.no_grad()
    def _take_state(self, turns: list[Turn], inputs: Inputs, outputs: Outputs) -> None:
        module = self._module
        for name, rows in outputs.state.items():
            if name in module.buffers.named:
                inputs.state[name].copy_(rows)
            elif rows._version:
                for turn, value in zip(turns, rows, strict=True):
                    turn.worker.replica.written.setdefault(name, value.clone()).copy_(value)
        if outputs.attributes:
            for turn, values in zip(turns, rows_of(outputs.attributes, len(turns)), strict=True):
                turn.worker.attributes |= module.attributes.adopt(map_tensors(values, Tensor.clone))
            module.show_attributes(module.active.attributes)

    def _log(self, turns: list[Turn], outputs: Outputs) -> None:
        """The first row's value goes through the loop's own checks, and its logs take all rows from the turns."""
        for name, value, rows, args, kwargs in outputs.logs:
            self._turns.logged_rows = turns, rows
            try:
                self._loop.log_for_step(name, value, *args, **kwargs)
            finally:
                self._turns.logged_rows = None
