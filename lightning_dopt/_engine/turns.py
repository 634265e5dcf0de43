"""Whose turn it is: the local workers use the one module one after another."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import product
from operator import is_
from typing import Any

import torch
from torch import Tensor

from lightning_dopt._engine.data.plans import Row
from lightning_dopt._engine.data.tensors import StackedRow
from lightning_dopt._engine.loop import TrainingLoop
from lightning_dopt._engine.module.worker_module import WorkerModule
from lightning_dopt._engine.workers.state import WorkerState
from lightning_dopt._profiling import label
from lightning_dopt._seeds import Seeds, Stream
from lightning_dopt._structures import rows_of, tensors_of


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
    """Called in place of the next ``training_step``."""

    stand_in: "Turn | None" = None
    """For a worker that has no batch: the latest turn in this process that had one."""

    @property
    def shown(self) -> "Turn":
        """The turn whose batch and output a hook gets."""
        return self.stand_in or self

    def is_as_stacked(self) -> bool:
        items = tensors_of(self.batch)
        return len(items) == len(self.stacked_items) and all(map(is_, items, self.stacked_items))

    def label(self) -> AbstractContextManager[None]:
        return label(f"dopt::step worker {self.worker.index}")


class Turns:
    """It keeps what the local workers' steps on the latest batch have given."""

    def __init__(self, module: WorkerModule, loop: TrainingLoop, seeds: Seeds) -> None:
        self._module = module
        self._loop = loop
        self.seeds = seeds
        self.current: Turn | None = None
        """None while no worker's own code runs."""
        self.losses: dict[int, Tensor] = {}
        self.skipped = False
        """Whether a worker's step gave no loss or, under manual optimization, made no backward pass."""
        self.in_step = False
        """Whether some workers may be further than others."""
        self.may_end_epoch = False
        """Only before any worker has begun the batch."""
        self.are_batched = False
        """Whether the step that is running stands for several workers."""
        self.drops_logs = False
        """Whether what the workers log is private."""
        self.dropped: set[str] = set()
        """The names of what else has been dropped for that reason."""
        self.logged_rows: tuple[list[Turn], Tensor | None] | None = None
        """While one call logs for several turns: those, and a row for each unless all have the value that it gives."""
        self.stacks_batches = False
        """Whether batches that came apart are put together on the host, to go to the device as one."""
        self.on_batch: list[Callable[[Any], None]] = []

    def begin(self) -> None:
        """Before any worker's turn with a batch."""
        self.losses = {}
        self.skipped = False
        self.in_step = True
        self.may_end_epoch = True

    def end(self) -> None:
        """After the last worker's turn."""
        self._module.capture()
        self.current = None

    def enter(self, turn: Turn, stream: Stream, *keys: int) -> None:
        self._module.activate(turn.worker)
        self._module.let_buffers_grow()
        turn.worker.gradients = {}  # the module has them now, and must be able to free them
        self.current = turn
        self.seeds.seed_globals(stream, *turn.key, *keys)

    def transfer(self, turns: Sequence[Turn], row: Row) -> None:
        """Move their batches to the device. They go as one if the ``row`` that they came in has them so."""
        if self.stacks_batches and not isinstance(row, StackedRow) and not self._loop.has_transfer_hook:
            row = StackedRow.of(row, self._module.device) or row
        if isinstance(row, StackedRow) and not self._loop.has_transfer_hook:
            moved = self._loop.to_device(row.whole)
            has_stayed = all(map(is_, tensors_of(moved), tensors_of(row.whole))) and turns[0].batch is row[0]
            batches = [turn.batch for turn in turns] if has_stayed else rows_of(moved, len(turns))
            for turn, batch in zip(turns, batches, strict=True):
                turn.batch = batch
                turn.stack = moved
            turns[0].stacked_items = tuple(tensors_of(turns[0].batch))
        else:
            for turn in (turn for turn in turns if turn.batch is not None):
                if self._loop.has_transfer_hook:
                    self.enter(turn, Stream.TRANSFER)
                turn.batch = self._loop.to_device(turn.batch)
        for listener, turn in product(self.on_batch, turns):
            if turn.batch is not None:
                listener(turn.batch)

    def counting_writes_once(
        self, turn: Turn, group: Sequence[Turn], weights: Collection[str]
    ) -> AbstractContextManager[None]:
        """Around one of the turns on a replica. Only the last one's writes to the replica and to ``weights`` stay."""
        self._module.activate(turn.worker)
        return nullcontext() if turn is group[-1] else self._module.undoing_writes(weights)

    def take_output(self, turn: Turn, output: Any) -> Tensor | None:
        """Note what the step returned, and give the loss to differentiate. None is fine, where DDP hangs."""
        loss, outputs = self._loop.read_output(output)
        turn.output = self.kept(outputs)
        if loss is None:
            self.skipped = True
        else:
            raw = output if isinstance(output, Tensor) else output["loss"]
            self.losses[turn.worker.index] = turn.output["loss"] if raw is loss else self.kept(raw.detach())
        return loss

    def take_outputs(self, turns: Sequence[Turn], output: Any) -> None:
        """As :meth:`take_output` for steps that ran as one, whose ``output`` has a row for each."""
        loss, outputs = self._loop.read_output(output)
        for turn, own in zip(turns, rows_of(outputs, len(turns)), strict=True):
            turn.output = own
        if loss is None:
            self.skipped = True
            return
        raw = output if isinstance(output, Tensor) else output["loss"]
        losses = [turn.output["loss"] for turn in turns] if raw is loss else raw.detach().unbind()
        self.losses.update(zip([turn.worker.index for turn in turns], losses, strict=True))

    def kept(self, outputs: Any) -> Any:
        """Under CUDA graphs a step's outputs lie in memory that the next worker's step overwrites."""
        if not self._module.takes_turns:
            return outputs
        if isinstance(outputs, Tensor):
            return outputs.detach().clone()
        if type(outputs) is dict:
            return {key: self.kept(value) for key, value in outputs.items()}
        return type(outputs)(map(self.kept, outputs)) if type(outputs) in (list, tuple) else outputs

    def passes(self, turn: Turn, around_backward: AbstractContextManager[None] | None = None) -> Tensor | None:
        """The active worker's forward and backward pass."""
        with torch.enable_grad():
            if turn.batch is None:
                output = None
            elif turn.step is None:
                output = self._loop.training_step(turn.batch, turn.index)
            else:
                output = turn.step()
                turn.step = None
            loss = self.take_output(turn, output)
            self._loop.zero_grad(turn.index)
            with around_backward or nullcontext():
                if loss is not None:
                    self._loop.backward(loss)
        return turn.output.get("loss")
