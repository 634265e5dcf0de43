"""Where a strategy's checkpoints go, and when one must not be written."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_warn
from typing_extensions import override

from lightning_dopt._engine import files, local, saving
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


def _moved(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {_moved(key, old, new): _moved(item, old, new) for key, item in value.items()}
    return new + value.removeprefix(old) if isinstance(value, str) and value.startswith(old) else value


class Storage(Processes):
    _resume: Resume | None = None
    _saved: saving.Saved | None = None
    _may_save = True
    _restoring = False
    _broken_off = False
    """Whether the callbacks' ``on_exception`` is running after a failure in mid-step."""
    _folders: frozenset[str] = frozenset()
    """Those that this fit has saved in."""
    _own_folders: Mapping[str, str] = {}
    """Lightning gives all processes the ``dirpath`` of process 0. For each such, this process's own."""
    _written: Mapping[str, tuple[str, bool]] = {}
    """For each local checkpoint, this process's file of workers, and whether it wrote the checkpoint itself."""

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

    def _note_own_folders(self) -> None:
        if self.checkpoints == "local" and not self._transport.alone():
            saving_to = [
                each.dirpath for each in hooks.callbacks_of(self._trainer) if isinstance(each, ModelCheckpoint)
            ]
            own = [self._here(os.path.join(folder, "")) if folder else None for folder in saving_to]
            pairs = zip(self._transport.from_first(own), own, strict=False)
            self._own_folders = {first: mine for first, mine in pairs if first and mine}

    def _here(self, path: Any) -> str:
        """A path that process 0 has chosen, on this host."""
        path = os.fspath(path)
        first = max((each for each in self._own_folders if path.startswith(each)), key=len, default=None)
        return path if first is None else self._own_folders[first] + path.removeprefix(first)

    def _disk(self, *args: Any, **kwargs: Any) -> local.Disk:
        """With the arguments of ``load_checkpoint``. Each write must be over before the next begins."""
        plugin: Any = self.checkpoint_io
        plugin = plugin.checkpoint_io if isinstance(plugin, AsyncCheckpointIO) else plugin
        load = super().load_checkpoint

        def verified(path: str) -> dict[str, Any]:
            try:
                files.verify(path)
                return load(path, *args, **kwargs)
            except FileNotFoundError:
                raise
            except Exception as error:
                raise _format.unreadable(path, error) from error

        return local.Disk(
            plugin.save_checkpoint, verified, plugin.remove_checkpoint, type(plugin) is AtomicCheckpointIO
        )

    def _take_up(self, checkpoint: dict[str, Any], places: list[str], *args: Any, **kwargs: Any) -> None:
        if self._trainer.state.fn == "fit":
            trusted = kwargs.get("weights_only", args[0] if args else None) is False
            module, disk = self._trainer.lightning_module, self._disk(*args, **kwargs)
            self._resume = Resume.read(checkpoint, places, module, trusted, disk)

    @override
    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self._restoring = self._trainer.state.fn == "fit"
        checkpoint = self._disk(*args, **kwargs).load(path := self._here(checkpoint_path))
        self._take_up(checkpoint, [path], *args, **kwargs)
        return checkpoint

    def _newest_anywhere(self, path: Any, *args: Any, **kwargs: Any) -> tuple[dict[str, Any] | None, str | None]:
        """For all processes at once. ``path`` is None in one that has found no checkpoint of its own."""
        self._restoring = self._trainer.state.fn == "fit"
        own = self._here(path) if path else None
        if (found := local.newest(own, self._transport, self._disk(*args, **kwargs))) is None:
            self._restoring = False
            return None, None
        checkpoint, there = found
        beside = [os.path.join(folder, os.path.basename(there)) for folder in self._own_folders.values()]
        self._take_up(checkpoint, [own or there, *beside], *args, **kwargs)
        self._follow_moved_folder(checkpoint, own)
        # All processes must agree on which file `ModelCheckpoint` may not remove.
        return checkpoint, self._transport.from_first(own or next(iter(beside), there))

    def _follow_moved_folder(self, checkpoint: dict[str, Any], own: str | None) -> None:
        """If another host is process 0 now, ``ModelCheckpoint`` would take its ``dirpath`` for a new one."""
        folders = [first for first, mine in self._own_folders.items() if own and own.startswith(mine)]
        for folder in {each for theirs in self._transport.from_all(folders) for each in theirs}:
            for callback in hooks.callbacks_of(self._trainer):
                state = checkpoint.get("callbacks", {}).get(callback.state_key, {})
                if state.get("dirpath") and os.path.join(getattr(callback, "dirpath", None) or "", "") == folder:
                    state.update(_moved(state, state["dirpath"], callback.dirpath))

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        state = super().lightning_module_state_dict()
        state.update(standalone(dict(state)))
        return state

    def _objection(self, path: str) -> str | None:
        if self._saved is not None and self._saved.broken:
            return "was not written: some weights are not finite."
        if self._restoring and self._trainer.interrupted:
            return "was not written: the run failed before it had taken up its checkpoint."
        if self._transport.isolated and files.exists(path):
            return "was kept as it is: after a failure, process 0 has only its own workers to save."
        if self._broken_off and self._trainer.interrupted and files.exists(path):
            callbacks = hooks.callbacks_of(self._trainer)
            if not any(isinstance(each, OnExceptionCheckpoint) and each.ckpt_path == path for each in callbacks):
                return "was kept as it is: the run failed in mid-step, so this save would be inexact."
        return None

    def _prepare_folder(self, path: str) -> None:
        if os.path.dirname(path) not in self._folders:
            self._folders |= {os.path.dirname(path)}
            files.clear_partial_files(path)

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if not self._may_save:
            return
        path = self._here(filepath)
        if self.checkpoints == "local" and _format.KEY in checkpoint:
            self._save_locally(checkpoint, path, storage_options)
        elif self.is_global_zero and (objection := self._objection(path)):
            rank_zero_warn(f"{path} {objection}")
        elif self.is_global_zero:
            self._prepare_folder(path)
            super().save_checkpoint(checkpoint, filepath, storage_options)

    def _save_locally(self, checkpoint: dict[str, Any], path: str, storage_options: Any) -> None:
        transport, disk = self._transport, self._disk()
        self._prepare_folder(path)
        lone = "was not written, because the run was interrupted or a process was lost. Earlier ones are unchanged."
        if objection := next(
            filter(None, transport.from_all(lone if transport.isolated else self._objection(path))), None
        ):
            rank_zero_warn(f"{path} {objection}")
            return
        if storage_options is not None:
            disk = replace(disk, save=partial(disk.save, storage_options=storage_options))  # type: ignore[call-arg]
        before = self._written.get(path)
        self._written = {**self._written, path: local.save(checkpoint, path, transport, disk)}
        if before is not None and not disk.is_plain:
            disk.remove(before[0])

    def _link_here(self, target: str, name: str) -> None:
        """Lightning makes the link of ``save_last="link"`` only in the folder of process 0."""
        target, name = self._here(target), self._here(name)
        if not self.is_global_zero and self._written.get(target, ("", False))[1] and target != name:
            with suppress(FileNotFoundError):
                os.remove(name)
            os.symlink(os.path.relpath(target, os.path.dirname(name)), name)

    @override
    def remove_checkpoint(self, filepath: Any) -> None:
        failed = self._transport.isolated or bool(self._saved and self._saved.broken)
        failed = failed or ((self._restoring or self._broken_off) and self._trainer.interrupted)
        if not self._may_save or failed:
            return
        path, disk = self._here(filepath), self._disk()
        if self.checkpoints != "local":
            super().remove_checkpoint(filepath)
        else:
            own = [self._written[path][0]] if path in self._written else []
            self._written = {name: each for name, each in self._written.items() if name != path}
            for each in (path, *own):
                with suppress(FileNotFoundError):  # the folder may be shared
                    disk.remove(each)
        if self.checkpoints == "local" or self.is_global_zero:
            files.empty_folder(path + _format.WORKERS)
