"""Lightning's checkpoints, with the consensus as their model and the workers under one more key."""

from contextlib import ExitStack
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.utilities.migration import pl_legacy_patch
from torch import Tensor
from typing_extensions import override

from lightning_dopt import _plain
from lightning_dopt._engine import format as _format
from lightning_dopt._engine import saving
from lightning_dopt._engine.resume import Resume
from lightning_dopt._engine.run import Run
from lightning_dopt._engine.workers.records import on_host
from lightning_dopt._lightning import hooks
from lightning_dopt._lightning.loaders import restore_data
from lightning_dopt._patching import patched


def add_loop_state(trainer: pl.Trainer, saved: saving.Saved) -> saving.Saved:
    """What a resume needs of Lightning's, and Lightning does not save."""
    header = saved.header
    header["metrics"] = on_host({k: v for k, v in hooks.latest_metrics(trainer).items() if isinstance(v, Tensor)})
    header["data"]["loaded_in"] = max(0, trainer.fit_loop._last_train_dl_reload_epoch)
    if trainer.validating:  # Lightning puts the modes back only after on_validation_end
        modes = trainer.fit_loop.epoch_loop.val_loop._module_mode.mode
        header["attributes"] |= {(name, "training"): [mode] for name, mode in modes.items()}
    return saved


def restore(trainer: pl.Trainer, run: Run, saved: dict[str, Any], resume: Resume) -> None:
    resume.warn_of_losses(run.rule, saving.restore(run, saved), run.transport)
    restore_data(trainer, run.feed, saved["data"], run.position, run.transport)
    hooks.publish(trainer, _plain.decode(saved["metrics"], run.transport.device), to_loggers=False)
    saving.restore_edits(run, saved)


class CheckpointConnector(_CheckpointConnector):
    @override
    def resume_start(self, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        strategy: Any = self.trainer.strategy
        if strategy.checkpoints != "local" or strategy._transport.alone():
            super().resume_start(checkpoint_path, *args, **kwargs)
            return
        with pl_legacy_patch():
            checkpoint, path = strategy._newest_anywhere(checkpoint_path, *args, **kwargs)
        with patched((strategy, "load_checkpoint", lambda *_, **__: checkpoint)):
            super().resume_start(path, *args, **kwargs)

    @override
    def dump_checkpoint(self, weights_only: bool | None = None) -> dict[str, Any]:
        strategy: Any = self.trainer.strategy
        setting, session = strategy._setting, strategy._session
        if setting is not None and (absent := setting.rendezvous.absent("`save_checkpoint`")):
            raise RuntimeError(
                f"All processes must call `save_checkpoint`, since each holds some of the workers, and process"
                f" {', '.join(map(str, absent))} did not (step {setting.transport.step}). Don't guard it with"
                " `is_global_zero`: only process 0 writes the file."
            )
        with ExitStack() as stack:
            if session is not None:
                stack.enter_context(session.run.view.glance())
            checkpoint = super().dump_checkpoint(bool(weights_only))
            if weights_only or (session is None and strategy._saved is None):
                return checkpoint
            if session is None:
                saved = strategy._saved.following(self.trainer.lightning_module)
            else:
                saved = add_loop_state(self.trainer, stack.enter_context(saving.capturing(session.run)))
            ours = saved.collect(strategy._transport, local=strategy.checkpoints == "local")
            return checkpoint | strategy._from_children | {_format.KEY: ours}
