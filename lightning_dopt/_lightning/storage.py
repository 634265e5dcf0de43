"""Where a strategy's checkpoints go, and when one must not be written."""

import os
from typing import Any

from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_warn
from typing_extensions import override

from lightning_dopt._engine import files, saving
from lightning_dopt._engine import format as _format
from lightning_dopt._engine.resume import Resume
from lightning_dopt._flat import standalone
from lightning_dopt._lightning import hooks
from lightning_dopt._lightning.processes import Processes


class AtomicCheckpointIO(TorchCheckpointIO):
    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options is None and (name := files.local_name(os.fspath(path))):
            files.write_atomically(checkpoint, name)
        else:
            super().save_checkpoint(checkpoint, path, storage_options)


def _made_atomic(plugin: CheckpointIO | None) -> CheckpointIO:
    """A plugin of the user's own does its own writing."""
    if plugin is None or type(plugin) is TorchCheckpointIO:
        return AtomicCheckpointIO()
    if isinstance(plugin, AsyncCheckpointIO):
        plugin._checkpoint_io = _made_atomic(plugin._checkpoint_io)
    return plugin


class Storage(Processes):
    _resume: Resume | None = None
    _saved: saving.Saved | None = None
    _may_save = True
    _restoring = False
    _broken_off = False
    """Whether the callbacks' ``on_exception`` is running after a failure in mid-step."""
    _folders: frozenset[str] = frozenset()
    """Those that this fit has saved in."""

    @property
    @override
    def checkpoint_io(self) -> CheckpointIO:
        return _made_atomic(self._checkpoint_io)

    @checkpoint_io.setter
    def checkpoint_io(self, plugin: CheckpointIO) -> None:
        self._checkpoint_io = plugin

    def _finish_writing(self) -> None:
        if isinstance(self.checkpoint_io, AsyncCheckpointIO):
            self.checkpoint_io.teardown()

    @override
    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self._restoring = self._trainer.state.fn == "fit"
        try:
            files.verify(os.fspath(checkpoint_path))
            checkpoint = super().load_checkpoint(checkpoint_path, *args, **kwargs)
        except FileNotFoundError:
            raise
        except Exception as error:
            raise _format.unreadable(checkpoint_path, error) from error
        if self._trainer.state.fn == "fit":
            trusted = kwargs.get("weights_only", args[0] if args else None) is False
            self._resume = Resume.read(checkpoint, checkpoint_path, self._trainer.lightning_module, trusted)
        return checkpoint

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        state = super().lightning_module_state_dict()
        state.update(standalone(dict(state)))
        return state

    def _objection(self, path: str) -> str | None:
        if self._saved is not None and self._saved.broken:
            return f"was not written: the weights of workers {self._saved.broken} are not finite."
        if self._restoring and self._trainer.interrupted:
            return "was not written: the run failed before it had taken up its checkpoint."
        if self._transport.isolated and files.exists(path):
            return "was kept as it is: after a failure, process 0 has only its own workers to save."
        for_failures = [c.ckpt_path for c in hooks.callbacks_of(self._trainer) if isinstance(c, OnExceptionCheckpoint)]
        if self._broken_off and path not in for_failures and files.exists(path):
            return "was kept as it is: the run failed in mid-step, so this save would be inexact."
        return None

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if not self.is_global_zero or not self._may_save:
            return
        path = os.fspath(filepath)
        if objection := self._objection(path):
            rank_zero_warn(f"{path} {objection}")
            return
        if os.path.dirname(path) not in self._folders:
            self._folders |= {os.path.dirname(path)}
            files.clear_partial_files(path)
        super().save_checkpoint(checkpoint, filepath, storage_options)

    @override
    def remove_checkpoint(self, filepath: Any) -> None:
        failed = self._transport.isolated or self._restoring or self._broken_off or (self._saved and self._saved.broken)
        if self._may_save and not failed:
            super().remove_checkpoint(filepath)
