"""The calls that make up one worker's step.

Lightning sends each through several layers of hooks and profiling, which for a small model takes as long as the step
itself, and a simulation pays that for every worker. Where nobody listens to those hooks, ``DirectCalls`` goes straight
to what they would end in.
"""

from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch import plugins
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_dopt._lightning import hooks

_HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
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


class Calls:
    """Through Lightning."""

    counts_steps = True

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        self._loop: Any = trainer.fit_loop.epoch_loop.automatic_optimization

    def to_device(self, batch: Any) -> Any:
        return hooks.to_device(self._trainer, batch)

    def training_step(self, *arguments: Any) -> Any:
        return hooks.call_strategy(self._trainer, "training_step", *arguments)

    def zero_grad(self, index: int) -> None:
        """If batch ``index`` starts a step."""
        if (zero := self._loop._make_zero_grad_fn(index, self._trainer.optimizers[0])) is not None:
            zero()

    def backward(self, loss: Tensor) -> None:
        if (backward := self._loop._make_backward_fn(self._trainer.optimizers[0])) is not None:
            backward(loss)

    def optimizer_step(self, index: int, closure: Callable[[], Tensor | None]) -> None:
        self._loop._optimizer_step(index, closure)


class DirectCalls(Calls):
    counts_steps = False

    def __init__(self, trainer: pl.Trainer, adjust_gradients: Callable[[Optimizer], None]) -> None:
        super().__init__(trainer)
        self._module, self._plugin = trainer.lightning_module, trainer.precision_plugin
        self._device, self._adjust_gradients = trainer.strategy.root_device, adjust_gradients

    @override
    def to_device(self, batch: Any) -> Any:
        if type(batch) not in (list, tuple) or any(type(item) is not Tensor for item in batch):
            return super().to_device(batch)
        batch = self._plugin.convert_input(batch)
        return type(batch)([item.to(self._device, non_blocking=self._device.type == "cuda") for item in batch])

    @override
    def training_step(self, *arguments: Any) -> Any:
        attributes = vars(self._module)
        previous, attributes["_current_fx_name"] = attributes["_current_fx_name"], "training_step"
        with self._plugin.train_step_context():
            output = self._module.training_step(*arguments)
        attributes["_current_fx_name"] = previous
        return output

    @override
    def zero_grad(self, index: int) -> None:
        if index % self._trainer.accumulate_grad_batches == 0:
            self._trainer.optimizers[0].zero_grad()

    @override
    def backward(self, loss: Tensor) -> None:
        if not self._loop._skip_backward:
            loss.backward()

    @override
    def optimizer_step(self, index: int, closure: Callable[[], Tensor | None]) -> None:
        optimizer = self._trainer.optimizers[0]

        def gradients() -> Tensor | None:
            loss = closure()
            if self._trainer.gradient_clip_val:
                self._plugin._after_closure(self._module, optimizer)  # which adjusts them first
            else:
                self._adjust_gradients(optimizer)
            return loss

        optimizer.step(closure=gradients)  # type: ignore[arg-type]


def calls_for(trainer: pl.Trainer, adjust_gradients: Callable[[Optimizer], None]) -> Calls:
    module, strategy, plugin = trainer.lightning_module, trainer.strategy, trainer.precision_plugin
    listeners = (module, getattr(trainer, "datamodule", None), *hooks.callbacks_of(trainer))
    direct = (
        module.automatic_optimization
        and type(getattr(trainer, "profiler", None)) is PassThroughProfiler
        and type(plugin) in _STOCK_PRECISIONS
        and getattr(plugin, "scaler", None) is None
        and all(getattr(type(strategy), name) is getattr(DDPStrategy, name) for name in _STRATEGY_METHODS)
        and not any(hooks.defines(listener, *_HOOKS) for listener in listeners)
    )
    return DirectCalls(trainer, adjust_gradients) if direct else Calls(trainer)
