"""Lightning's checkpoint plugins, made safe against kills and damage."""

import os
from collections.abc import Callable
from typing import Any

from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO
from typing_extensions import override

from lightning_dopt._engine.checkpoint import files
from lightning_dopt._engine.checkpoint.files import Disk
from lightning_dopt._engine.checkpoint.format import unreadable


class AtomicCheckpointIO(TorchCheckpointIO):
    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options is None and (name := files.local_name(os.fspath(path))):
            files.write_atomically(checkpoint, name)
        else:
            super().save_checkpoint(checkpoint, path, storage_options)


def made_atomic(plugin: CheckpointIO | None) -> CheckpointIO:
    """A plugin of the user's own does its own writing."""
    if plugin is None or type(plugin) is TorchCheckpointIO:
        return AtomicCheckpointIO()
    if isinstance(plugin, AsyncCheckpointIO):
        plugin._checkpoint_io = made_atomic(plugin._checkpoint_io)
    return plugin


def finish_writing(plugin: CheckpointIO) -> None:
    if isinstance(plugin, AsyncCheckpointIO):
        plugin.teardown()


def disk_of(plugin: CheckpointIO, load: Callable[[str], dict[str, Any]]) -> Disk:
    """On which each write is over before the next begins."""
    if isinstance(plugin, AsyncCheckpointIO):
        assert plugin.checkpoint_io is not None
        plugin = plugin.checkpoint_io

    def verified(path: str) -> dict[str, Any]:
        try:
            files.verify(path)
            return load(path)
        except FileNotFoundError:
            raise
        except Exception as error:
            raise unreadable(path, error) from error

    return Disk(plugin.save_checkpoint, verified, plugin.remove_checkpoint, is_plain=type(plugin) is AtomicCheckpointIO)
