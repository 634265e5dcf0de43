"""A Trainer as the engine's ``ModuleCalls``, for passes beyond those of training. They work under any strategy."""

from contextlib import AbstractContextManager
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_dopt._engine.loop import Progress, loss_in
from lightning_dopt._lightning import hooks
from lightning_dopt._parent import ReturnsToParent, UpdateForParent
from lightning_dopt._patching import Patch, nothing, patched


def progress_of(trainer: pl.Trainer, is_trial: bool = False) -> Progress:
    return Progress(
        epoch=trainer.current_epoch,
        batch=trainer.fit_loop.batch_idx,
        last_batch=trainer.is_last_batch,
        updates=trainer.global_step,
        max_epochs=-1 if trainer.max_epochs is None else trainer.max_epochs,
        max_updates=trainer.max_steps,
        resumed=trainer.ckpt_path is not None,
        trial=is_trial,
    )


def return_to_parent(trainer: pl.Trainer, instance: ReturnsToParent) -> None:
    """Of all that a launcher returns, only ``trainer.state`` comes whole, so the update goes with that."""
    launcher = trainer.strategy.launcher
    if isinstance(launcher, _MultiProcessingLauncher) and trainer.local_rank == 0:
        update = UpdateForParent(instance, forked=launcher._start_method == "fork")
        vars(trainer.state).setdefault("updates_for_parent", []).append(update)


class TrainerCalls:
    def __init__(self, trainer: pl.Trainer, is_trial: bool = False) -> None:
        self._is_trial = is_trial
        self._trainer = trainer
        self._module = trainer.lightning_module
        self.module: nn.Module = trainer.lightning_module
        self.automatic = self._module.automatic_optimization
        self.scaler_holder = trainer.precision_plugin
        self._takes_index = is_param_in_hook_signature(self._module.training_step, "batch_idx", min_args=2)

    def _arguments(self, batch: Any, index: int) -> tuple[Any, ...]:
        return (batch, index) if self._takes_index else (batch,)

    def progress(self) -> Progress:
        return progress_of(self._trainer, self._is_trial)

    def optimizers_and_schedulers(self) -> tuple[list[Optimizer], list[Any]]:
        """The Trainer's, and those that a module under manual optimization keeps to itself."""
        held = [] if self.automatic else list(vars(self._module).values())
        optimizers = [each for each in held if isinstance(each, Optimizer) and not isinstance(each, LightningOptimizer)]
        schedulers = [config.scheduler for config in self._trainer.lr_scheduler_configs]
        schedulers += [each for each in held if isinstance(each, LRScheduler)]
        return list(dict.fromkeys([*self._trainer.optimizers, *optimizers])), list(dict.fromkeys(schedulers))

    def to_device(self, batch: Any) -> Any:
        """What Lightning does to a batch between the loader and the step."""
        batch = self._trainer.precision_plugin.convert_input(batch)
        batch = self._module._on_before_batch_transfer(batch, dataloader_idx=0)
        return hooks.call_strategy(self._trainer, "batch_to_device", batch, dataloader_idx=0)

    def loss(self, batch: Any) -> Tensor | None:
        arguments = self._arguments(self.to_device(batch), max(0, self._trainer.fit_loop.batch_idx))
        # Not through the strategy, whose DDP wrapper would expect a backward pass.
        with self._trainer.precision_plugin.train_step_context():
            return loss_in(self._module.training_step(*arguments))

    def has_hook(self, name: str) -> bool:
        return any(hooks.defines(owner, name) for owner in (self._module, *hooks.callbacks_of(self._trainer)))

    def call_after_backward(self) -> None:
        hooks.call_callbacks(self._trainer, "on_after_backward")
        hooks.call_module(self._trainer, "on_after_backward")

    def muted(self) -> AbstractContextManager[None]:
        patches: list[Patch] = [(self._module, "log", nothing)]
        if not self.automatic:
            patches += [(self._module, "manual_backward", nothing), (self._trainer.strategy, "optimizer_step", nothing)]
        return patched(*patches)

    def refusing_collectives(self, reason: str) -> AbstractContextManager[None]:
        def refuse(*_: Any, **__: Any) -> None:
            raise RuntimeError(
                f"{reason}, so a `training_step` with a collective (`all_gather`, `reduce`) would hang. Leave it out,"
                " or run all workers in one process."
            )

        return patched((self._trainer.strategy, "all_gather", refuse), (self._trainer.strategy, "reduce", refuse))

    def return_to_parent(self, instance: ReturnsToParent) -> None:
        return_to_parent(self._trainer, instance)
