"""What the engine asks of the training loop that it runs in. The adapter to Lightning provides it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_dopt._parent import ReturnsToParent

Adjust = Callable[[Optimizer], None]
"""Lets the rule change the gradients that an optimizer is about to use."""


@dataclass(frozen=True)
class Progress:
    """The loop's own counters and limits. A negative limit is none."""

    epoch: int
    batch: int
    last_batch: bool
    updates: int
    max_epochs: int
    max_updates: int
    resumed: bool
    trial: bool
    """Whether this is a tuner's run, whose results are thrown away."""

    def is_spent(self, further_epochs: int = 0) -> bool:
        return 0 <= self.max_epochs <= self.epoch + further_epochs or 0 <= self.max_updates <= self.updates

    def completes(self, epochs: int | None) -> bool:
        """At the end of an epoch: whether it completes a run of that many."""
        return epochs is not None and self.last_batch and (self.epoch + 1) % epochs == 0


def loss_in(output: Any) -> Any:
    """In what a training step has returned."""
    return output.get("loss") if isinstance(output, Mapping) else output


class ModuleCalls(Protocol):
    """A module in training. That is enough for further passes, with or without workers."""

    module: nn.Module
    automatic: bool
    """False if the module's step runs the backward pass and the optimizers itself."""
    scaler_holder: Any
    """Its ``scaler``, if it has one, is the gradient scaler in use."""

    def progress(self) -> Progress: ...

    def optimizers_and_schedulers(self) -> tuple[list[Optimizer], list[Any]]: ...

    def loss(self, batch: Any) -> Tensor | None:
        """The module's training step alone, on a batch as the loader gives it."""

    def has_hook(self, name: str) -> bool:
        """Whether the module or a callback has a hook of that name."""

    def call_after_backward(self) -> None:
        """The hooks that follow a backward pass."""

    def muted(self) -> AbstractContextManager[None]:
        """In here the module's step logs nothing and steps no optimizer."""

    def refusing_collectives(self, reason: str) -> AbstractContextManager[None]: ...

    def return_to_parent(self, instance: ReturnsToParent) -> None:
        """If this process was forked or spawned, update the parent's ``instance`` when it ends."""


class TrainingLoop(ModuleCalls, Protocol):
    """The calls that make up one worker's step. The flags say which of the user's hooks exist."""

    has_transfer_hook: bool
    has_start_hook: bool
    has_end_hook: bool
    keeps_gradients: bool
    """Whether the module may look at a worker's gradients after its step."""
    autocasts: bool

    def accumulation(self) -> int:
        """The batches of a step."""

    def is_unwatched(self) -> bool:
        """Whether a plain backward pass and a plain step of the optimizer are all that follows ``training_step``."""

    def is_signalled(self) -> bool:
        """Whether a signal has asked this process to stop."""

    def to_device(self, batch: Any) -> Any: ...

    def start_batch(self, batch: Any, index: int) -> bool:
        """False asks to end the epoch."""

    def end_batch(self, outputs: Any, batch: Any, index: int) -> None: ...

    def training_step(self, batch: Any, index: int) -> Any: ...

    def log_for_step(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """The module's ``log``, as if its ``training_step`` had called it."""

    def read_output(self, output: Any) -> tuple[Tensor | None, dict[str, Any]]:
        """The loss to differentiate, and the outputs for hooks."""

    def zero_grad(self, index: int) -> None:
        """If batch ``index`` starts a step."""

    def backward(self, loss: Tensor) -> None: ...

    def optimizer_step(self, index: int, closure: Callable[[], Tensor | None], adjust: Adjust | None) -> None:
        """``adjust`` is due after the closure and unscaling, and before clipping."""

    def manual_step(self, batch: Any, index: int) -> dict[str, Any]: ...

    def begin_update(self) -> None:
        """With :meth:`end_update`, around each replica's batch, so that the loop counts them all as one."""

    def end_update(self) -> None: ...

    def delaying_after_backward(self) -> AbstractContextManager[None]:
        """In here the hooks that follow a backward pass are left to :meth:`after_backward`."""

    def after_backward(self, loss: Tensor) -> None: ...

    def without_autocast(self) -> AbstractContextManager[None]: ...

    def without_loggers(self) -> AbstractContextManager[None]:
        """What the module hands a logger in here goes nowhere."""

    def set_last_batch(self, last: bool) -> None:
        """Tell the module whether this is its worker's last batch, where workers take several in a step."""
