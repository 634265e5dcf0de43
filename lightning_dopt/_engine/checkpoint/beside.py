"""Raw samples, which lie in a file beside a checkpoint so that sharing the checkpoint does not share them.

The file has a name that no other save has. It is written first, then the checkpoint is replaced, and then older ones
go. So at any moment, a checkpoint that exists has its file.
"""

import glob
import os
import secrets
import string
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import fsspec

from lightning_dopt._engine.checkpoint import format as _format
from lightning_dopt._engine.checkpoint.files import Disk
from lightning_dopt._engine.comm.transport import Transport

KEY = "beside"
_ENDING = ".samples"


def has_any(checkpoint: dict[str, Any]) -> bool:
    return bool(checkpoint.get(_format.KEY, {}).get(KEY))


def new_stamp() -> str:
    """Without digits, which Lightning would take for part of the number in the name of SLURM's checkpoint."""
    return "".join(secrets.choice(string.ascii_lowercase) for _ in range(12))


def save(checkpoint: dict[str, Any], path: str, stamp: str, disk: Disk) -> None:
    """The file, and then the checkpoint with the file's name in place of its contents."""
    name = None
    if has_any(checkpoint):
        saved = checkpoint[_format.KEY]
        disk.save(_format.sealed({KEY: saved[KEY]}), path_of(path, stamp))
        name = os.path.basename(path_of(path, stamp))
        checkpoint = checkpoint | {_format.KEY: _format.sealed(saved | {KEY: name})}
    disk.save(checkpoint, path)
    remove(path, keeping=name)


def path_of(path: str, stamp: str) -> str:
    return f"{path}.{stamp}{_ENDING}"


def remove(path: str, keeping: str | None = None) -> None:
    """Other processes may be doing the same."""
    system, name = fsspec.url_to_fs(path)
    with suppress(OSError):
        for found in system.glob(f"{glob.escape(name)}.{'[a-z]' * 12}{_ENDING}"):
            if os.path.basename(found) != keeping:
                system.rm(found)


def load(name: str, places: Sequence[str], transport: Transport, disk: Disk) -> dict[str, Any]:
    """For all processes at once. ``places`` are the checkpoint's, and a process without the file gets it sent."""
    stamp = name.removesuffix(_ENDING).rpartition(".")[2]
    paths = []
    for place in (each for given in places for each in (given, os.path.realpath(given))):
        paths += [path_of(place, stamp), os.path.join(os.path.dirname(place), name)]  # renamed with it, or not
    own = next(filter(disk.has, dict.fromkeys(paths)), None)
    having = transport.from_all(own is not None)
    if not any(having):
        raise FileNotFoundError(
            f"The checkpoint {places[0]} keeps its remembered samples in the file {name} beside it, which is missing."
            " Copy the two together. To take only the model, use `load_from_checkpoint`."
        )
    content = None if own is None else disk.load(own)
    if not all(having):
        source = having.index(True)
        content = transport.from_all(content if transport.rank == source else None)[source]
    assert content is not None
    if content.get("outline") != _format.outline(content):
        raise ValueError(f"{name} is damaged: some samples are missing or have the wrong shape.")
    return content[KEY]
