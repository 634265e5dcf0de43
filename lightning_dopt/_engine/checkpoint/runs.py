"""Telling a run's local checkpoints from those that other runs have left on its hosts.

Where another run's file has the name that a checkpoint is to get, this run's goes beside it, with the run's name added.
"""

import copy
import os
import pickle
import zipfile
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

import fsspec
from torch import Tensor, nn

from lightning_dopt._changes import Digest, digests
from lightning_dopt._engine.checkpoint import format as _format
from lightning_dopt._engine.checkpoint.files import Disk
from lightning_dopt._engine.checkpoint.local import together
from lightning_dopt._engine.comm import states
from lightning_dopt._engine.comm.transport import Transport


def without_run(path: str, run: str) -> str:
    stem, ending = os.path.splitext(path)
    return stem.removesuffix(f"-{run}") + ending


def with_run(path: str, run: str) -> str:
    stem, ending = os.path.splitext(without_run(path, run))
    return f"{stem}-{run}{ending}"


class _Plain(pickle.Unpickler):
    """It builds only dicts, lists, texts and numbers, and runs none of the file's code."""

    def find_class(self, module: str, name: str) -> Any:
        return _Anything

    def persistent_load(self, key: Any) -> None:
        return None


class _Anything:
    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    __setstate__ = __setitem__ = __call__ = append = extend = __init__


def _without_objects(path: str) -> dict[str, Any]:
    """A checkpoint's plain values. That takes no time for its tensors, and no trust in its hyperparameters."""
    try:
        with fsspec.open(path, "rb", expand=False) as file, zipfile.ZipFile(file) as archive:
            [name] = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            return dict(_Plain(archive.open(name)).load())
    except (zipfile.BadZipFile, pickle.UnpicklingError, ValueError, TypeError, EOFError) as error:
        raise _format.unreadable(path, error) from error


class Names:
    """``ignored`` are the runs whose files a resume has passed over."""

    def __init__(self) -> None:
        self.run = ""
        self.ignored: set[str] = set()
        self._owners: dict[tuple[str, str], str] = {}
        """For this run and a path: the run whose file is there, or this one if there is none."""

    def _owner_of(self, path: str, disk: Disk) -> str:
        if (self.run, path) not in self._owners:
            owner = self.run
            with suppress(FileNotFoundError, RuntimeError):  # a damaged file is nobody's
                owner = _format.run_of(_without_objects(path) if disk.is_plain else disk.load(path))
            self._owners[self.run, path] = owner
        return self._owners[self.run, path]

    def own(self, path: str, disk: Disk) -> str:
        """Where this run's checkpoint of that name is on this host."""
        return path if self._owner_of(path, disk) == self.run else with_run(path, self.run)

    def for_saving(self, path: str, host: int, transport: Transport, disk: Disk) -> str:
        """For all processes at once. A file that most hosts have is one that the user has asked to write over."""
        with together(transport):
            owner = self._owner_of(path, disk)
        hosts = set(transport.from_all((host, path, owner)))
        is_common = 2 * sum(theirs == owner for *_, theirs in hosts) > len(hosts)
        if is_common and owner not in self.ignored:
            self._owners[self.run, path] = self.run
        return self.own(path, disk)

    def forget(self, path: str) -> None:
        self._owners.pop((self.run, path), None)


class _Report(NamedTuple):
    run: str
    step: int
    time: float
    host: int
    path: str
    rank: int


class Found(NamedTuple):
    checkpoint: dict[str, Any]
    path: str
    """On a host that has it."""
    ignored: set[str]


def _load_into(loaded: dict[str, Any], paths: list[str], transport: Transport, disk: Disk) -> None:
    with together(transport):
        for path in paths:
            with suppress(FileNotFoundError):
                loaded[path] = loaded.get(path) or disk.load(path)


def _reports(loaded: dict[str, Any], host: int, transport: Transport) -> list[_Report]:
    own = []
    for path, checkpoint in loaded.items():
        time = checkpoint.get(_format.KEY, {}).get("local", {}).get("time", 0)
        own.append(
            _Report(_format.run_of(checkpoint), checkpoint.get("global_step", 0), time, host, path, transport.rank)
        )
    return [report for theirs in transport.from_all(own) for report in theirs]


def _this_run(reports: list[_Report]) -> str:
    """The one that most hosts hold, and on a tie the one that was saved last."""
    hosts = Counter(run for run, *_ in {(each.run, each.host, os.path.dirname(each.path)) for each in reports})
    return max(reports, key=lambda each: (hosts[each.run], each.time, each.step)).run


def newest(path: str | None, host: int, module: nn.Module, transport: Transport, disk: Disk) -> Found | None:
    """This run's furthest checkpoint that any process has. The others get it over the link."""
    loaded: dict[str, Any] = {}
    _load_into(loaded, [path] if path else [], transport, disk)
    reports = _reports(loaded, host, transport)
    if not reports:
        if missing := next(filter(None, transport.from_all(path)), None):
            raise FileNotFoundError(f"No process has the checkpoint {path or missing}.")
        return None
    if len(runs := {report.run for report in reports}) > 1:
        _load_into(loaded, [with_run(path, run) for run in runs] if path else [], transport, disk)
        reports = _reports(loaded, host, transport)
    run = _this_run(reports)
    if ignored := sorted({f"{each.path} on host {each.host}" for each in reports if each.run != run}):
        transport.warn(f"These checkpoints are of another run, so they are ignored and kept: {', '.join(ignored)}.")
    best = max((each for each in reports if each.run == run), key=lambda each: (each.step, each.time))
    having = {each.rank: each.path for each in reports if each[:3] == best[:3]}
    checkpoint = loaded[having[transport.rank]] if transport.rank in having else None
    loaded.clear()
    for rank in (rank for rank in transport.world if rank not in having):
        if transport.rank == best.rank:
            _send(checkpoint, rank, transport)
        elif transport.rank == rank:
            checkpoint = _receive(module, best.rank, transport)
    assert checkpoint is not None
    return Found(checkpoint, best.path, runs - {run})


def _digests_of(entries: dict[str, Any]) -> dict[str, Digest]:
    plain = {name: each for name, each in entries.items() if type(each) is Tensor}
    return digests({name: each for name, each in plain.items() if not (each.is_meta or each.is_sparse)})


def _send(checkpoint: Any, rank: int, transport: Transport) -> None:
    """Without the entries that the other's module has already, such as pretrained weights that are frozen."""
    entries = checkpoint.get("state_dict", {})
    states.send(transport, _digests_of(entries), rank)
    known = states.receive(transport, rank)
    left_out = copy.copy(entries)  # which keeps the layers' versions
    left_out.update(dict.fromkeys(known))
    states.send(transport, checkpoint | {"state_dict": left_out}, rank)


def _receive(module: nn.Module, source: int, transport: Transport) -> dict[str, Any]:
    wanted = states.receive(transport, source)
    tensors = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    known = {}
    for name, tensor in tensors:
        if name in wanted and not nn.parameter.is_lazy(tensor):
            own = tensor.detach().to(wanted[name][1])
            if _digests_of({name: own}).get(name) == wanted[name]:
                known[name] = own.cpu()
    states.send(transport, list(known), source)
    checkpoint = states.receive(transport, source)
    checkpoint["state_dict"].update(known)
    return checkpoint
