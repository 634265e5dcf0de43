"""Checkpoint files: writing them so that a kill spoils nothing, and reading them so that damage is found."""

import glob
import os
import sys
import uuid
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem

_UNFINISHED = "unfinished"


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


def sync_folder(folder: str) -> None:
    """Until then a power cut can undo a rename, and yet keep the removal of an older file that follows it."""
    with suppress(OSError):  # not every system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def make_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        make_folder(parent := os.path.dirname(folder))
        os.makedirs(folder, exist_ok=True)
        sync_folder(parent)


def write_atomically(content: dict[str, Any], path: str) -> None:
    """Lightning's own write goes through another file system, where a kill in mid-copy spoils the old file."""
    folder = os.path.dirname(path)
    make_folder(folder)
    partial = os.path.join(folder, f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "wb") as file:
            with suppress(OSError):  # not every file system has locks
                _lock(file)
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
        sync_folder(folder)
    finally:
        with suppress(FileNotFoundError):
            os.remove(partial)


def link_atomically(target: str, name: str) -> None:
    folder = os.path.dirname(name)
    partial = os.path.join(folder, f".{uuid.uuid4().hex}.partial")
    os.symlink(os.path.relpath(target, folder), partial)
    os.replace(partial, name)
    sync_folder(folder)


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
        if _is_abandoned(partial):
            with suppress(OSError):
                os.remove(partial)


def _is_abandoned(path: str) -> bool:
    try:
        with open(path, "r+b") as file:
            _lock(file)
    except OSError as error:
        return not isinstance(error, BlockingIOError | FileNotFoundError | NotADirectoryError)
    return True


@contextmanager
def unfinished(folder: str) -> Iterator[None]:
    """Mark a folder that will be of no use if its checkpoint does not come to be. Emptying it removes the mark."""
    if (name := local_name(folder)) is None:
        yield
        return
    make_folder(name)
    with open(os.path.join(name, _UNFINISHED), "ab") as mark:
        with suppress(OSError):  # another process of this host may have the lock
            _lock(mark)
        yield


def mark_unfinished(folder: str) -> None:
    """If it exists."""
    if (name := local_name(folder)) is not None:
        with suppress(OSError):
            Path(name, _UNFINISHED).touch()


def abandoned_folders(beside: str, ending: str) -> list[str]:
    """Those whose names end so, which a killed job has left ``unfinished`` or empty."""
    if (name := local_name(beside)) is None:
        return []
    folders = Path(name).parent.glob(f"*{ending}")
    return [str(each) for each in folders if _is_abandoned(str(each / _UNFINISHED)) or _is_empty(each)]


def _is_empty(folder: Path) -> bool:
    with suppress(OSError):
        return not os.listdir(folder)
    return False


def empty_folder(path: str, keeping: Collection[str] = ()) -> None:
    """And remove it, unless something is kept. Other processes may be doing the same."""
    system, name = fsspec.url_to_fs(path)
    with suppress(OSError):
        for entry in sorted(system.ls(name, detail=False, refresh=True), key=lambda each: each.endswith(_UNFINISHED)):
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
