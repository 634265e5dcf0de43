"""What a Trainer's connectors for checkpoints and for data do under our strategies."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.data_connector import _DataConnector
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.migration import pl_legacy_patch
from typing_extensions import override

from lightning_dopt._engine.checkpoint import files, saving
from lightning_dopt._engine.checkpoint.format import KEY
from lightning_dopt._lightning.loop_state import add_loop_state
from lightning_dopt._lightning.parts import parts_of
from lightning_dopt._lightning.session import not_dealt_yet
from lightning_dopt._patching import patched


class CheckpointConnector(_CheckpointConnector):
    """A checkpoint has the consensus as its model, and the workers under one more key."""

    def _last_whole(self, path: Any) -> Any:
        """For SLURM, Lightning also counts what lies beside a checkpoint, which a kill may have left without one."""
        if "hpc_ckpt_" not in str(path) or path != self._hpc_resume_path:
            return path
        stem, _, last = path.removesuffix(".ckpt").rpartition("_")
        numbers = range(int(last), 0, -1)
        return next(filter(files.exists, (f"{stem}_{number}.ckpt" for number in numbers)), None)

    @override
    def resume_start(self, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        checkpointer = parts_of(self.trainer).checkpointer
        checkpoint_path = self._last_whole(checkpoint_path)
        if not checkpointer.is_spread:
            super().resume_start(checkpoint_path, *args, **kwargs)
            return
        with pl_legacy_patch():
            checkpoint, path = checkpointer.load_newest(checkpoint_path, *args, **kwargs)
        if path is None and checkpointer.wants_last:
            rank_zero_warn('`ckpt_path="last"` is set, and no host has a last checkpoint. The run starts afresh.')
        with patched((self.trainer.strategy, "load_checkpoint", lambda *_, **__: checkpoint)):
            super().resume_start(path, *args, **kwargs)

    @override
    def dump_checkpoint(self, weights_only: bool | None = None) -> dict[str, Any]:
        checkpointer = parts_of(self.trainer).checkpointer
        session = parts_of(self.trainer).fit_session
        driver = None
        if session is not None:
            session.require_all_to_save()
            driver = session.driver
        with ExitStack() as stack:
            if driver is not None:
                stack.enter_context(driver.run.view.glance())
            checkpoint = super().dump_checkpoint(bool(weights_only))
            if weights_only:
                return checkpoint
            if driver is not None:
                saved = add_loop_state(self.trainer, driver.data, stack.enter_context(saving.capturing(driver.run)))
            elif checkpointer.saved is not None:
                saved = checkpointer.saved.following(self.trainer.lightning_module, checkpointer.transport())
            else:
                return checkpoint
            saved = replace(saved, header=parts_of(self.trainer).sharding.whole(saved.header, checkpointer.is_local))
            ours = saved.collect(checkpointer.transport(), checkpointer.is_local)
            return checkpoint | checkpointer.from_children | {KEY: ours}


class DataConnector(_DataConnector):
    @override
    def _prepare_dataloader(self, dataloader: object, shuffle: bool, mode: RunningStage) -> object:
        session = parts_of(self.trainer).fit_session
        if mode == RunningStage.TRAINING:
            if session is None:
                raise not_dealt_yet()
            return session.worker_loader(dataloader)
        try:
            dataloader = super()._prepare_dataloader(dataloader, shuffle, mode)
        except TypeError:  # a custom batch sampler can't be split, so every process evaluates all of it
            if getattr(dataloader, "batch_size", 0) is not None:
                raise
        if session is not None and self.trainer.state.fn == "fit":
            session.shield(dataloader)
        return dataloader
