"""Checkpoint files: writing them so that a kill spoils nothing, and reading them so that damage is found."""

import glob
import os
import sys
import uuid
import zipfile
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem


def exists(path: str) -> bool:
    system, name = fsspec.url_to_fs(path)
    return system.exists(name)


@dataclass(frozen=True)
class Disk:
    """This host's storage. ``load`` raises ``FileNotFoundError`` for what is not there."""

    save: Callable[[dict[str, Any], str], None]
    load: Callable[[str], dict[str, Any]]
    remove: Callable[[str], None]
    is_plain: bool
    """Whether a path is simply a file's. A plugin of the user's may keep it anywhere."""

    def has(self, path: str) -> bool:
        with suppress(FileNotFoundError):
            return exists(path) or (not self.is_plain and self.load(path) is not None)
        return False


def local_name(path: str) -> str | None:
    """The absolute path, with ``~`` expanded, if it is on this machine's own file system."""
    system, name = fsspec.url_to_fs(path)
    return name if isinstance(system, LocalFileSystem) else None


def _lock(file: IO[bytes]) -> None:
    """Raises ``BlockingIOError`` if a living process has the lock."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def write_atomically(content: dict[str, Any], path: str) -> None:
    """Lightning's own write goes through another file system, where a kill in mid-copy spoils the old file."""
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    partial = os.path.join(folder, f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "wb") as file:
            with suppress(OSError):  # not every file system has locks
                _lock(file)
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        with suppress(FileNotFoundError):
            os.remove(partial)


def write(content: dict[str, Any], path: str) -> None:
    """On this machine, or in an object store, where a file appears only once it is whole."""
    if name := local_name(path):
        write_atomically(content, name)
    else:
        with fsspec.open(path, "wb", expand=False) as file:
            torch.save(content, file)


def clear_partial_files(beside: str) -> None:
    """Remove what killed saves have left in a checkpoint's folder. Another job's running save holds a lock."""
    if (name := local_name(beside)) is None:
        return
    for partial in glob.glob(os.path.join(glob.escape(os.path.dirname(name)), f".{'[0-9a-f]' * 32}.partial")):
        with suppress(OSError), open(partial, "r+b") as file:
            try:
                _lock(file)
            except OSError as error:
                if isinstance(error, BlockingIOError):
                    continue
            os.remove(partial)


def empty_folder(path: str, keeping: Collection[str] = ()) -> None:
    """And remove it, unless something is kept. Other processes may be doing the same."""
    system, name = fsspec.url_to_fs(path)
    with suppress(OSError):
        for entry in system.ls(name, detail=False, refresh=True):
            with suppress(OSError):
                if os.path.basename(entry) not in keeping:
                    system.rm(entry)
        if not keeping:
            system.rmdir(name)


def verify(path: str) -> None:
    """``torch.load`` ignores the CRCs in its zip format, so a flipped bit would be loaded as another number."""
    if path.startswith("http") or not exists(path):
        return
    system, name = fsspec.url_to_fs(path)
    if not system.isfile(name):
        return
    with system.open(name, "rb") as file:
        if not zipfile.is_zipfile(file):
            return
        with zipfile.ZipFile(file) as archive:
            # They are all zero if the writer has turned them off.
            if any(entry.CRC for entry in archive.infolist()) and (damaged := archive.testzip()):
                raise ValueError(f"its record {damaged} does not match its CRC")
