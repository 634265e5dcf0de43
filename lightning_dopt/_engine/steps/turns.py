"""Whose turn it is: the local workers use the one module one after another."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import product
from operator import is_
from typing import Any

import torch
from torch import Tensor

from lightning_dopt._engine.data.plans import Row
from lightning_dopt._engine.data.tensors import StackedRow
from lightning_dopt._engine.host import Calls
from lightning_dopt._engine.profiling import label
from lightning_dopt._engine.structures import rows_of
from lightning_dopt._engine.workers.population import Population
from lightning_dopt._engine.workers.state import WorkerState
from lightning_dopt._seeds import Seeds, Stream


@dataclass(eq=False)
class Turn:
    """One worker's part in a step. ``key`` names its random streams."""

    worker: WorkerState
    batch: Any
    index: int
    key: tuple[int, ...]
    output: Any = None
    stack: Any = None
    """The batches of all local workers as one, if this one is a row of it."""
    stacked_items: tuple[Any, ...] = ()
    step: Callable[[], Any] | None = None
    """Called in place of the next ``training_step``, whose result it has already."""

    def is_as_stacked(self) -> bool:
        return len(self.batch) == len(self.stacked_items) and all(map(is_, self.batch, self.stacked_items))

    def label(self) -> AbstractContextManager[None]:
        return label(f"step worker {self.worker.index}")


class Turns:
    """It keeps what the local workers' steps on the latest batch have given."""

    def __init__(self, population: Population, calls: Calls, seeds: Seeds) -> None:
        self._population, self._calls, self._seeds = population, calls, seeds
        self.current: Turn | None = None
        """None while no worker's own code runs."""
        self.losses: dict[int, Tensor] = {}
        self.skipped = False
        """Whether a worker's step gave no loss or, under manual optimization, made no backward pass."""
        self.in_step = False
        """Whether some workers may be further than others."""
        self.in_client = False
        """Whether a federated rule is going through this process's clients."""
        self.together: list[Turn] | None = None
        """The turns that the running ``training_step`` stands for, if it is vectorized."""
        self.logged_rows: Any = None
        """While such a step logs a value: that of each turn."""
        self.on_batch: list[Callable[[Any], None]] = []

    def require_all(self, name: str) -> None:
        """Processes take different numbers of turns, so an exchange started in one would hang."""
        if self.in_client or (self.current is not None and not self._population.loose):
            raise RuntimeError(
                f"The exchange {name!r} needs all workers at once, so it can't start in one worker's turn: not in"
                " `adjust_gradients`, and not in the loop over `clients.train()`. `add` to it there, and start it"
                " afterwards."
            )

    def enter(self, turn: Turn, stream: Stream, *keys: int) -> None:
        self._population.switch(turn.worker)
        self._population.let_buffers_grow()
        turn.worker.gradients = {}  # the module has them now, and must be able to free them
        self.current = turn
        self._seeds.seed_globals(stream, *turn.key, *keys)

    def transfer(self, turns: Sequence[Turn], row: Row) -> None:
        """Move their batches to the device. They go as one if the ``row`` that they came in has them so."""
        if isinstance(row, StackedRow) and not self._calls.has_transfer_hook:
            moved = self._calls.to_device(stack := row.whole)
            batches = [turn.batch for turn in turns] if all(map(is_, moved, stack)) else rows_of(moved, len(turns))
            for turn, batch in zip(turns, batches, strict=True):
                turn.batch, turn.stack, turn.stacked_items = batch, moved, tuple(batch)
        else:
            for turn in turns:
                if self._calls.has_transfer_hook:
                    self.enter(turn, Stream.TRANSFER)
                turn.batch = self._calls.to_device(turn.batch)
        for listener, turn in product(self.on_batch, turns):
            if turn.batch is not None:
                listener(turn.batch)

    def sparing(self, turn: Turn, group: Sequence[Turn], weights: Collection[str]) -> AbstractContextManager[None]:
        """For one of the turns on a replica: a context in which its writes to the replica count once for all."""
        self._population.switch(turn.worker)
        return nullcontext() if turn is group[-1] else self._population.sparing_replica(weights)

    def each(
        self, group: Sequence[Turn], weights: Collection[str]
    ) -> Iterator[tuple[Turn, AbstractContextManager[None]]]:
        return ((turn, self.sparing(turn, group, weights)) for turn in group)

    def take_output(self, turn: Turn, output: Any) -> Tensor | None:
        """Note what the step returned, and give the loss to differentiate. None is fine, where DDP hangs."""
        loss, turn.output = self._calls.read_output(output)
        turn.output = self.kept(turn.output)
        if loss is None:
            self.skipped = True
        else:
            raw = output if isinstance(output, Tensor) else output["loss"]
            self.losses[turn.worker.index] = turn.output["loss"] if raw is loss else self.kept(raw.detach())
        return loss

    def kept(self, outputs: Any) -> Any:
        """Under CUDA graphs a step's outputs lie in memory that the next worker's step overwrites."""
        if not self._population.takes_turns:
            return outputs
        if isinstance(outputs, Tensor):
            return outputs.detach().clone()
        if type(outputs) is dict:
            return {key: self.kept(value) for key, value in outputs.items()}
        return type(outputs)(map(self.kept, outputs)) if type(outputs) in (list, tuple) else outputs

    def backward(self, turn: Turn) -> Tensor | None:
        """The active worker's forward and backward pass."""
        with torch.enable_grad():
            step, turn.step = turn.step or partial(self._calls.training_step, turn.batch, turn.index), None
            output = None if turn.batch is None else step()
            loss = self.take_output(turn, output)
            self._calls.zero_grad(turn.index)
            if loss is not None:
                self._calls.backward(loss)
        return turn.output.get("loss")
