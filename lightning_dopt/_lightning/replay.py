"""Passes beyond those of training, which must leave no trace. They work under any strategy."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor

from lightning_dopt import _seeds
from lightning_dopt._engine.workers.optimizers import settings_of
from lightning_dopt._engine.workers.sandbox import Snapshot
from lightning_dopt._lightning import hooks
from lightning_dopt._patching import nothing, patched


@contextmanager
def rehearsal(trainer: pl.Trainer) -> Iterator[Snapshot]:
    """Nothing is logged in here, and the module's buffers, attributes and metrics are put back afterwards."""
    module = trainer.lightning_module
    muted: list[tuple[Any, str, Any]] = [(module, "log", nothing)]
    settings = {}
    if not module.automatic_optimization:
        muted += [(module, "manual_backward", nothing), (trainer.strategy, "optimizer_step", nothing)]
        settings = settings_of(*hooks.optimizers_and_schedulers(trainer))
    with patched(*muted):
        snapshot = Snapshot(module, settings.values())
        try:
            yield snapshot
        finally:
            snapshot.restore()


def loss_in(output: Any) -> Tensor | None:
    return output.get("loss") if isinstance(output, Mapping) else output


class Replayer:
    """The module's own ``training_step``, on a batch that is still on the host."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        self._takes_index = is_param_in_hook_signature(trainer.lightning_module.training_step, "batch_idx", min_args=2)

    def __call__(self, batch: Any) -> Tensor | None:
        trainer = self._trainer
        arguments = [hooks.to_device(trainer, batch), *[max(0, trainer.fit_loop.batch_idx)] * self._takes_index]
        # Not through the strategy, whose DDP wrapper would expect a backward pass.
        with trainer.precision_plugin.train_step_context():
            return loss_in(trainer.lightning_module.training_step(*arguments))


def validate_now(trainer: pl.Trainer) -> list[dict[str, Any]]:
    """A whole validation run in mid-fit, unseen by callbacks and loggers. Returns what each loader logged."""
    if not trainer.enable_validation:
        return []
    loop, connector, stage = trainer.fit_loop.epoch_loop.val_loop, trainer._logger_connector, trainer.state.stage
    # The progress bar stays, deaf to the hooks: Rich draws from a thread, which looks for it among the callbacks.
    bars = [bar] if (bar := trainer.progress_bar_callback) is not None else []
    hidden: list[tuple[Any, str, Any]] = [
        (trainer, "callbacks", bars),
        *((bar, hook, nothing) for bar in bars for hook in vars(pl.Callback) if hook.startswith("on_validation")),
        (trainer, "_loggers", [DummyLogger() for _ in trainer.loggers]),
        (loop, "_has_run", loop._has_run),
    ]
    hidden += [(connector, name, {}) for name in ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")]
    with patched(*hidden, (connector, "_first_loop_iter", None)), _seeds.preserved(trainer.strategy.root_device):
        trainer.validating = True
        try:
            return loop.run()
        finally:
            trainer.state.stage = stage


def training_loaders(trainer: pl.Trainer) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened
