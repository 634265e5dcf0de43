"""The calls that make up one worker's step.

Lightning sends each through several layers of hooks and profiling, which for a small model takes as long as the step
itself, and a simulation pays that for every worker. Where nobody listens to those hooks, ``DirectCalls`` goes straight
to what they would end in.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch import plugins
from lightning.pytorch.loops.optimization.automatic import ClosureResult
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer import call
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_dopt._engine.loop import Adjust
from lightning_dopt._lightning import hooks
from lightning_dopt._lightning.counters import StepCounters
from lightning_dopt._lightning.module_calls import TrainerCalls
from lightning_dopt._lightning.stopping import Signals
from lightning_dopt._patching import patched

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_HOOKS = (
    *_TRANSFER_HOOKS,
    "on_before_zero_grad",
    "optimizer_zero_grad",
    "on_before_backward",
    "backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "optimizer_step",
)
_STRATEGY_METHODS = ("batch_to_device", "training_step", "pre_backward", "backward", "post_backward", "optimizer_step")
_STOCK_PRECISIONS = (plugins.Precision, plugins.DoublePrecision, plugins.HalfPrecision, plugins.MixedPrecision)


@dataclass
class Call:
    """A running hook, by the profiler's name for it."""

    action: str
    at_end: Callable[[], None] | None = None


@contextmanager
def watching_calls(trainer: pl.Trainer) -> Iterator[list[Call]]:
    """Gives the hooks that are running. Whose one is, and when it ends, Lightning tells only its profiler."""
    profiler: Any = trainer.profiler  # type: ignore[attr-defined]
    profile = profiler.profile
    calls: list[Call] = []

    @contextmanager
    def noting(action: str) -> Iterator[Any]:
        calls.append(running := Call(action))
        try:
            with profile(action) as result:
                yield result
        finally:
            calls.pop()
        if running.at_end is not None:
            running.at_end()

    with patched((profiler, "profile", noting)):
        yield calls


class LightningCalls(TrainerCalls):
    """The engine's ``TrainingLoop``, through Lightning."""

    def __init__(self, trainer: pl.Trainer, is_trial: bool) -> None:
        super().__init__(trainer, is_trial)
        module = trainer.lightning_module
        self._plugin = trainer.precision_plugin
        self._loop: Any = trainer.fit_loop.epoch_loop
        self._counters = StepCounters(self._loop, self.automatic)
        owners = module, getattr(trainer, "datamodule", None)
        self.has_transfer_hook = any(hooks.defines(owner, *_TRANSFER_HOOKS) for owner in owners)
        self.has_start_hook = hooks.defines(module, "on_train_batch_start")
        self.before_start: list[Callable[[Any, int], None]] = []
        """Callbacks' hooks that run for each worker."""
        self.has_end_hook = hooks.defines(module, "on_train_batch_end")
        self.keeps_gradients = not self.automatic or self.has_end_hook or hooks.defines(module, "optimizer_zero_grad")
        self.autocasts = isinstance(self._plugin, plugins.MixedPrecision)

    def accumulation(self) -> int:
        return self._trainer.accumulate_grad_batches

    def is_signalled(self) -> bool:
        signals = self._trainer._signal_connector
        return isinstance(signals, Signals) and bool(signals.received)

    def is_unwatched(self) -> bool:
        return False

    def start_batch(self, batch: Any, index: int) -> bool:
        for hook in self.before_start:
            hook(batch, index)
        return hooks.call_module(self._trainer, "on_train_batch_start", batch, index) != -1

    def end_batch(self, outputs: Any, batch: Any, index: int) -> None:
        hooks.call_module(self._trainer, "on_train_batch_end", outputs, batch, index)

    def training_step(self, batch: Any, index: int) -> Any:
        return call._call_strategy_hook(self._trainer, "training_step", *self._arguments(batch, index))

    def log_for_step(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        attributes = vars(self._module)
        previous = attributes["_current_fx_name"]
        attributes["_current_fx_name"] = "training_step"
        try:
            self._module.log(name, value, *args, **kwargs)
        finally:
            attributes["_current_fx_name"] = previous

    def read_output(self, output: Any) -> tuple[Tensor | None, dict[str, Any]]:
        if self.accumulation() == 1 and isinstance(output, Tensor):  # dividing by one would lengthen the graph
            return output, {"loss": output.detach()}
        result = ClosureResult.from_training_step_output(output, self.accumulation())
        return result.closure_loss, {} if result.loss is None else result.asdict()

    def zero_grad(self, index: int) -> None:
        if zero := self._loop.automatic_optimization._make_zero_grad_fn(index, self._trainer.optimizers[0]):
            zero()

    def backward(self, loss: Tensor) -> None:
        if backward := self._loop.automatic_optimization._make_backward_fn(self._trainer.optimizers[0]):
            backward(loss)

    def optimizer_step(self, index: int, closure: Callable[[], Tensor | None], adjust: Adjust | None) -> None:
        """The driver has put ``adjust`` into the precision plugin, where any step of an optimizer meets it."""
        self._loop.automatic_optimization._optimizer_step(index, closure)

    def manual_step(self, batch: Any, index: int) -> dict[str, Any]:
        return self._loop.manual_optimization.run(dict(enumerate(self._arguments(batch, index))))

    def counting(self, ends_step: bool, as_one: bool) -> AbstractContextManager[None]:
        """Around a batch of all workers. With ``as_one``, it is one update however many they make."""
        return self._counters.step(ends_step, as_one)

    def begin_update(self) -> None:
        self._counters.rewind()

    def end_update(self) -> None:
        self._counters.note()

    def delaying_after_backward(self) -> AbstractContextManager[None]:
        return patched((self._plugin, "post_backward", lambda loss, _: loss.detach()))

    def after_backward(self, loss: Tensor) -> None:
        self._plugin.post_backward(loss, self._module)

    def without_autocast(self) -> AbstractContextManager[None]:
        return patched((self._plugin, "forward_context", nullcontext)) if self.autocasts else nullcontext()

    def without_loggers(self) -> AbstractContextManager[None]:
        return hooks.without_loggers(self._trainer)

    def set_last_batch(self, last: bool) -> None:
        self._loop.batch_progress.is_last_batch = last


class DirectCalls(LightningCalls):
    def __init__(self, trainer: pl.Trainer, is_trial: bool) -> None:
        super().__init__(trainer, is_trial)
        self._device = trainer.strategy.root_device

    @override
    @contextmanager
    def counting(self, ends_step: bool, as_one: bool) -> Iterator[None]:
        """These calls go round Lightning's counting, so there is nothing to take back."""
        yield
        if ends_step:
            self._loop.automatic_optimization.optim_progress.optimizer.step.increment_by(1)

    @override
    def begin_update(self) -> None:
        pass

    @override
    def end_update(self) -> None:
        pass

    @override
    def is_unwatched(self) -> bool:
        return not (self._trainer.gradient_clip_val or self._loop.automatic_optimization._skip_backward)

    @override
    def to_device(self, batch: Any) -> Any:
        if type(batch) not in (list, tuple) or any(type(item) is not Tensor for item in batch):
            return super().to_device(batch)
        batch = self._plugin.convert_input(batch)
        return type(batch)(
            [item.to(self._device, non_blocking=self._device.type not in ("cpu", "mps")) for item in batch]
        )

    @override
    def training_step(self, batch: Any, index: int) -> Any:
        attributes = vars(self._module)
        previous = attributes["_current_fx_name"]
        attributes["_current_fx_name"] = "training_step"
        with self._plugin.train_step_context():
            output = self._module.training_step(*self._arguments(batch, index))
        attributes["_current_fx_name"] = previous
        return output

    @override
    def zero_grad(self, index: int) -> None:
        if index % self.accumulation():
            return
        optimizer = self._trainer.optimizers[0]
        if getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad:
            optimizer.zero_grad()
            return
        for group in optimizer.param_groups:  # torch's own takes ten times as long, for its profiler and compiler
            for weight in group["params"]:
                weight.grad = None

    @override
    def backward(self, loss: Tensor) -> None:
        if not self._loop.automatic_optimization._skip_backward:
            loss.backward()

    @override
    def optimizer_step(self, index: int, closure: Callable[[], Tensor | None], adjust: Adjust | None) -> None:
        optimizer = self._trainer.optimizers[0]
        if self._trainer.gradient_clip_val:
            adjust = partial(self._plugin._after_closure, self._module)  # which adjusts them first

        def adjusted() -> Tensor | None:
            loss = closure()
            assert adjust is not None
            adjust(optimizer)
            return loss

        optimizer.step(closure=closure if adjust is None else adjusted)  # type: ignore[arg-type]


def calls_for(trainer: pl.Trainer, is_trial: bool) -> LightningCalls:
    module = trainer.lightning_module
    strategy = trainer.strategy
    plugin = trainer.precision_plugin
    listeners = (module, getattr(trainer, "datamodule", None), *hooks.callbacks_of(trainer))
    direct = (
        module.automatic_optimization
        and type(getattr(trainer, "profiler", None)) is PassThroughProfiler
        and type(plugin) in _STOCK_PRECISIONS
        and getattr(plugin, "scaler", None) is None
        and all(getattr(type(strategy), name) is getattr(DDPStrategy, name) for name in _STRATEGY_METHODS)
        and not any(hooks.defines(listener, *_HOOKS) for listener in listeners)
    )
    return DirectCalls(trainer, is_trial) if direct else LightningCalls(trainer, is_trial)
