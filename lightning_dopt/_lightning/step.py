"""One Lightning step as a step of every worker. Each worker's is made of Lightning's own calls."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.loops.optimization.automatic import ClosureResult
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor
from torch.optim import Optimizer

from lightning_dopt._flat import Vector
from lightning_dopt._lightning import hooks
from lightning_dopt._lightning.algorithm import Turn
from lightning_dopt._lightning.calls import calls_for
from lightning_dopt._lightning.groups import Groups
from lightning_dopt._seeds import Stream

if TYPE_CHECKING:
    from lightning_dopt._lightning.run import Run


class _EndEpoch(Exception):
    """The module's ``on_train_batch_start`` returned -1."""


class _Counters:
    """Lightning counts optimizer steps. Every worker starts from the same count, and the furthest one stands."""

    def __init__(self, loop: Any, automatic: bool) -> None:
        optimizer = loop.automatic_optimization.optim_progress.optimizer
        groups = [optimizer.step, optimizer.zero_grad] if automatic else [loop.manual_optimization.optim_step_progress]
        self._trackers = [tracker for group in groups for tracker in (group.total, group.current)]
        self._steps = groups[0]

    def _read(self) -> list[dict[str, int]]:
        return [dict(vars(tracker)) for tracker in self._trackers]

    def _write(self, counts: list[dict[str, int]]) -> None:
        for tracker, count in zip(self._trackers, counts, strict=True):
            vars(tracker).update(count)

    @contextmanager
    def step(self, as_one: bool) -> Iterator[None]:
        self._start = self._furthest = self._read()
        try:
            yield
        finally:
            self._write(self._start)
        self._steps.increment_by(1) if as_one else self._write(self._furthest)

    def rewind(self) -> None:
        self._write(self._start)

    def note(self) -> None:
        if self._trackers[0].completed >= self._furthest[0]["completed"]:
            self._furthest = self._read()


class Stepper:
    def __init__(self, run: "Run") -> None:
        self._run, self._trainer = run, run.trainer
        self._loop: Any = run.trainer.fit_loop.epoch_loop
        module = run.trainer.lightning_module
        self.automatic = module.automatic_optimization
        self._takes_index = is_param_in_hook_signature(module.training_step, "batch_idx", min_args=2)
        self._has_hook = {hook: hooks.defines(module, hook) for hook in ("on_train_batch_start", "on_train_batch_end")}
        transfers = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
        self._transfers = any(
            hooks.defines(owner, *transfers) for owner in (module, getattr(run.trainer, "datamodule", None))
        )
        self.keeps_gradients = not self.automatic or hooks.defines(module, "on_train_batch_end", "optimizer_zero_grad")
        self._counters = _Counters(self._loop, self.automatic)
        self.groups, self.calls = Groups(run), calls_for(run.trainer, self._adjust_gradients)
        self.losses: dict[int, Tensor] = {}
        self.in_step = False

    def _adjust_gradients(self, optimizer: Optimizer) -> None:
        with torch.no_grad():
            self._run.algorithm._adjust_gradients(optimizer)

    def patches(self) -> list[tuple[Any, str, Any]]:
        plugin: Any = self._trainer.precision_plugin
        after_closure = plugin._after_closure

        def adjusted(module: Any, optimizer: Optimizer) -> None:
            self._adjust_gradients(optimizer)
            after_closure(module, optimizer)

        manual = [] if self.automatic else [(plugin, "backward", partial(self.groups.manual_backward, plugin.backward))]
        return [(plugin, "_after_closure", adjusted), *manual]

    def step(self, row: list[Any], last: bool) -> None:
        """What Lightning's epoch loop does with one batch, in the same order."""
        run, trainer, loop = self._run, self._trainer, self._loop
        population, position, connector = run.population, run.position, trainer._logger_connector
        index, progress = position.batch, loop.batch_progress
        progress.is_last_batch = last
        turns = [
            Turn(w, batch, index, (position.batches, w.index)) for w, batch in zip(population.workers, row, strict=True)
        ]
        rounds = run.algorithm._counts_rounds
        with population.stepping() if self._transfers and not rounds else nullcontext():
            for turn in () if rounds else turns:  # a round moves its batches as their clients come up
                self.transfer(turn)
        first = turns[0]
        progress.increment_ready()
        connector.on_batch_start(first.batch)
        with run.watching_callbacks():
            hooks.call_callbacks(trainer, "on_train_batch_start", first.batch, index)
        progress.increment_started()

        boundary = not loop._should_accumulate()
        self.in_step, self.losses, self._begun = True, {}, False
        try:
            with (
                hooks.profiled(trainer, "run_training_batch"),
                self._counters.step(as_one=rounds or (boundary and not self.calls.counts_steps)),
                self._turns(rounds),
            ):
                due = run.algorithm._train(turns, boundary)
        except _EndEpoch:
            run.algorithm._settle()
            self.in_step, position.last, progress.is_last_batch = False, True, True
            self._step_schedulers()
            return
        progress.increment_processed()
        self._step_schedulers()
        if due and self._has_hook["on_train_batch_end"]:
            with self._turns():
                for _, group in groupby(due, key=lambda turn: turn.worker.replica):
                    self.end_batch(list(group))
        position.batch, position.batches, position.step = index + 1, position.batches + 1, position.step + boundary
        position.stage, position.last, self.in_step = "stepped", loop._num_ready_batches_reached(), False

        if boundary and connector.should_update_logs:
            run.view.check_finite()
        with run.watching_callbacks():
            hooks.call_callbacks(trainer, "on_train_batch_end", first.output, first.batch, index)
        connector.on_batch_end()
        progress.increment_completed()
        connector.update_train_step_metrics()

    def _step_schedulers(self) -> None:
        self._loop.update_lr_schedulers("step", update_plateau_schedulers=False)
        if self._loop._num_ready_batches_reached():
            self._loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    @contextmanager
    def _turns(self, everywhere: bool = False) -> Iterator[None]:
        with self._run.logs.recording(everywhere), self._run.population.stepping():
            yield
        self._run.logs.turn = None

    def enter(self, turn: Turn, stream: Stream, *keys: int) -> None:
        self._run.population.switch(turn.worker)
        self._run.logs.turn = turn
        self._run.reseed(stream, *turn.key, *keys)

    def transfer(self, turn: Turn) -> None:
        if self._transfers:
            self.enter(turn, Stream.TRANSFER)
        turn.batch = self.calls.to_device(turn.batch)

    def each(self, turns: list[Turn], weights: bool) -> Iterator[tuple[Turn, AbstractContextManager[None]]]:
        """The turns of one replica, each with a context in which its writes to the replica count once."""
        for turn in turns:
            self._run.population.switch(turn.worker)
            yield turn, nullcontext() if turn is turns[-1] else self._run.population.sparing_replica(weights)

    def _start_batch(self, turns: list[Turn]) -> None:
        for turn, sparing in self.each(turns, weights=True) if self._has_hook["on_train_batch_start"] else ():
            with sparing:
                self.enter(turn, Stream.STEP, 0)
                answer = hooks.call_module(self._trainer, "on_train_batch_start", turn.batch, turn.index)
            if answer == -1 and (self._begun or self._run.algorithm._counts_rounds):
                raise RuntimeError(
                    "`on_train_batch_start` returned -1 for only some workers. An epoch ends for all or for none: to"
                    " skip one worker's batch, return None from `training_step`."
                )
            if answer == -1:
                raise _EndEpoch
            self._begun = True

    def end_batch(self, turns: list[Turn]) -> None:
        for turn, sparing in self.each(turns, weights=True) if self._has_hook["on_train_batch_end"] else ():
            with sparing:
                self.enter(turn, Stream.BATCH_END)
                hooks.call_module(self._trainer, "on_train_batch_end", turn.output, turn.batch, turn.index)

    def train_all(self, turns: list[Turn], boundary: bool) -> None:
        population = self._run.population
        for replica, group in groupby(turns, key=lambda turn: turn.worker.replica):
            self.train(list(group), boundary)
            # The first worker's gradients are left for callbacks to see.
            if boundary and not self.keeps_gradients and replica is not population.replicas[0]:
                population.set_gradients({})
        population.collect()

    def train(self, turns: list[Turn], boundary: bool) -> None:
        """One batch of each local member of a replica, and its optimizer's step if ``boundary``."""
        if self.calls.counts_steps:
            self._counters.rewind()
        self._start_batch(turns)
        first = turns[0]
        self.enter(first, Stream.STEP)
        if self.automatic:
            closure = self._run.algorithm._closure(turns, boundary)
            if boundary:
                with self.groups.acting_as_one(first.worker.replica):
                    self.calls.optimizer_step(first.index, closure)
            else:
                closure()
        elif first.batch is not None:
            first.output = self._loop.manual_optimization.run(dict(enumerate(self.arguments(first))))
            if "loss" in first.output:
                self.losses[first.worker.index] = first.output["loss"]
        if self.calls.counts_steps:
            self._counters.note()

    def arguments(self, turn: Turn) -> tuple[Any, ...]:
        return (turn.batch, turn.index) if self._takes_index else (turn.batch,)

    def closure(self, turns: list[Turn], boundary: bool) -> Callable[[], Tensor | None]:
        if self.groups.reduces():
            return partial(self.groups.closure, turns, boundary)
        return partial(self.backward, turns[0])

    def take_output(self, turn: Turn, output: Any) -> Tensor | None:
        """Note what ``training_step`` returned, and give the loss to differentiate. None is fine, where DDP hangs."""
        accumulated = self._trainer.accumulate_grad_batches
        if accumulated == 1 and isinstance(output, Tensor):  # dividing by one would lengthen the graph
            turn.output = {"loss": output.detach()}
            self.losses[turn.worker.index] = turn.output["loss"]
            return output
        result = ClosureResult.from_training_step_output(output, accumulated)
        turn.output = {} if result.loss is None else result.asdict()
        if result.loss is None:
            self._run.logs.skipped = True
        else:
            self.losses[turn.worker.index] = (output if isinstance(output, Tensor) else output["loss"]).detach()
        return result.closure_loss

    def backward(self, turn: Turn) -> Tensor | None:
        """The active worker's forward and backward pass."""
        with torch.enable_grad():
            loss = self.take_output(
                turn, None if turn.batch is None else self.calls.training_step(*self.arguments(turn))
            )
            self.calls.zero_grad(turn.index)
            if loss is not None:
                self.calls.backward(loss)
        return turn.output.get("loss")

    def loss_scale(self, optimizer: Optimizer | None = None) -> Tensor | None:
        """The factor in the gradients under ``16-mixed``: before unscaling, or after it for ``optimizer``."""
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        if scaler is None or not (optimizer is None or hooks.unscales_itself(optimizer)):
            return None
        return scaler.scale(torch.ones((), device=self._run.device))

    def pull(self, optimizer: Optimizer, anchor: Vector, strength: float) -> None:
        """Add ``strength``·(x − ``anchor``) to the gradients that ``optimizer`` has."""
        stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        scale = self.loss_scale(optimizer)
        for name, parameter in self._run.population.weights.named.items():
            if parameter.grad is not None and id(parameter) in stepped:
                term = parameter - anchor.named[name]
                if parameter.grad.is_sparse:
                    term = term.sparse_mask(parameter.grad.coalesce())
                parameter.grad.add_(term if scale is None else term * scale, alpha=strength)
