"""Lightning gives all processes the ``dirpath`` of process 0. With local checkpoints, each host keeps its own."""

import os
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._lightning import hooks


def _moved(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {_moved(key, old, new): _moved(item, old, new) for key, item in value.items()}
    return new + value.removeprefix(old) if isinstance(value, str) and value.startswith(old) else value


class Folders:
    def __init__(self) -> None:
        self._own: dict[str, str] = {}
        """For each folder of process 0, this process's."""

    def note(self, trainer: pl.Trainer, transport: Transport) -> None:
        """Before Lightning replaces them. All processes must call it."""
        folders = [each.dirpath for each in hooks.callbacks_of(trainer) if isinstance(each, ModelCheckpoint)]
        own = [self.here(os.path.join(folder, "")) if folder else None for folder in folders]
        pairs = zip(transport.from_first(own), own, strict=False)
        self._own = {first: mine for first, mine in pairs if first and mine}

    def here(self, path: Any) -> str:
        """A path that process 0 has chosen, on this host."""
        path = os.fspath(path)
        first = max((each for each in self._own if path.startswith(each)), key=len, default=None)
        return path if first is None else self._own[first] + path.removeprefix(first)

    def namesakes(self, path: str) -> list[str]:
        """The same file name in each of this host's folders."""
        return [os.path.join(folder, os.path.basename(path)) for folder in self._own.values()]

    def follow_move(
        self, trainer: pl.Trainer, transport: Transport, checkpoint: dict[str, Any], own: str | None
    ) -> None:
        """If another host is process 0 now, ``ModelCheckpoint`` would take its ``dirpath`` for a new one."""
        folders = [first for first, mine in self._own.items() if own and own.startswith(mine)]
        for folder in {each for theirs in transport.from_all(folders) for each in theirs}:
            for callback in hooks.callbacks_of(trainer):
                state = checkpoint.get("callbacks", {}).get(callback.state_key, {})
                if state.get("dirpath") and os.path.join(getattr(callback, "dirpath", None) or "", "") == folder:
                    state.update(_moved(state, state["dirpath"], callback.dirpath))
