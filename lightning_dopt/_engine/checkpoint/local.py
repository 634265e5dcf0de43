"""Checkpoints whose workers stay on their hosts, with or without a shared folder.

``run.ckpt`` holds all but the workers, and is written once in each folder. Each process's workers are in a file of
their own in ``run.ckpt.workers``, under a name that no other save has. Those are written first, then ``run.ckpt`` is
replaced, and then the old ones go. So at any moment, any ``run.ckpt`` that exists has all of its workers' files.
"""

import os
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning_dopt._engine.checkpoint import beside, files
from lightning_dopt._engine.checkpoint import format as _format
from lightning_dopt._engine.checkpoint.files import Disk
from lightning_dopt._engine.comm import states
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.workers.records import Record


@contextmanager
def together(transport: Transport) -> Iterator[None]:
    """No process goes on before all have come through, and an error in one is an error in all."""
    try:
        yield
    except Exception as error:
        transport.from_all(f"Process {transport.rank}: {error}")
        raise
    if failure := next(filter(None, transport.from_all(None)), None):
        raise RuntimeError(failure)


def save(checkpoint: dict[str, Any], path: str, transport: Transport, disk: Disk) -> tuple[str, bool]:
    """``checkpoint`` has this process's workers. Returns their file, and whether this process wrote ``path``."""
    saved = checkpoint[_format.KEY]
    folder = path + _format.WORKERS
    stamp = transport.from_first((time.time(), beside.new_stamp()))
    everyones = saved["worker_states"]
    contents = {f"{stamp[1]}-{rank}.pt": each for rank, each in enumerate(transport.from_all(sorted(everyones)))}
    names = list(contents)
    own = os.path.join(folder, names[transport.rank])
    local = {"time": stamp[0], "folder": os.path.basename(folder), "files": contents}
    with ExitStack() as stack:
        with together(transport):
            if disk.is_plain:
                stack.enter_context(files.unfinished(folder))
            disk.save(_format.sealed({"worker_states": everyones}), own)
        leads = not any(files.exists(os.path.join(folder, name)) for name in names[: transport.rank])
        with together(transport):
            if leads:
                ours = _format.sealed(saved | {"worker_states": {}, "local": local})
                beside.save(checkpoint | {_format.KEY: ours}, path, stamp[1], disk)
    if leads:
        files.empty_folder(folder, keeping=names)
    return own, leads


def remove_workers(path: str) -> None:
    files.empty_folder(path + _format.WORKERS)
    beside.remove(path)


def clear_abandoned(path: str) -> None:
    """In its folder: the workers of checkpoints that a killed job did not come to write, or was removing."""
    for folder in files.abandoned_folders(path, _format.WORKERS):
        if not files.exists(checkpoint := folder.removesuffix(_format.WORKERS)):
            remove_workers(checkpoint)


class WorkerFiles:
    """The workers' files of one checkpoint, wherever they are. ``paths`` are the checkpoint's possible places here."""

    def __init__(self, local: Mapping[str, Any], paths: Sequence[str], transport: Transport, disk: Disk) -> None:
        self._contents: dict[str, list[int]] = local["files"]
        self._transport = transport
        self._disk = disk
        self._here = dict[str, str]()
        with together(transport):
            for name in self._contents:
                places = (place for path in paths for place in _format.places_of(name, local, path))
                if found := next(filter(disk.has, dict.fromkeys(places)), None):
                    self._here[name] = found
        everyones = transport.from_all(set(self._here))
        self._holders = {name: [r for r, theirs in enumerate(everyones) if name in theirs] for name in self._contents}
        self.homes: dict[int, int] = {}
        """For each worker that is not lost, a process that has its file."""
        for number, (name, holders) in enumerate(self._holders.items()):
            if holders:
                self.homes |= dict.fromkeys(self._contents[name], holders[number % len(holders)])
        self.lost = sorted(k for workers in self._contents.values() for k in workers if k not in self.homes)

    def take(self, wanted: Collection[int]) -> dict[int, Record]:
        """The records that this process wants. All processes must call it, and send each other what they lack."""
        transport = self._transport
        records = dict[int, Record]()
        everyones = transport.from_all(set(wanted))
        for name, holders in self._holders.items():
            asked = [sorted(theirs.intersection(self._contents[name])) for theirs in everyones]
            lacking = [rank for rank, workers in enumerate(asked) if workers and rank not in holders]
            sends = bool(lacking) and holders[0] == transport.rank
            content = {}
            with together(transport):
                if name in self._here and (sends or asked[transport.rank]):
                    content = _format.records_in(self._disk.load(self._here[name]), self._here[name])
            if sends:
                for rank in lacking:
                    states.send(transport, {worker: content[worker] for worker in asked[rank]}, rank)
            if transport.rank in lacking:
                content = states.receive(transport, holders[0])
            records |= {worker: content[worker] for worker in asked[transport.rank]}
        return records
