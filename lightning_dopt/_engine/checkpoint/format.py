"""The part of a checkpoint that is ours. docs/checkpoints.md describes it."""

import os
import pickle
import warnings
import zlib
from collections.abc import Mapping
from typing import Any

import fsspec
import torch
from torch import Tensor

from lightning_dopt._engine.checkpoint import files
from lightning_dopt._engine.checkpoint.migration import from_format_1, from_format_2
from lightning_dopt._engine.checkpoint.pieces import joined, with_their_groups
from lightning_dopt._flat import standalone
from lightning_dopt._plain import leaves

KEY = "lightning_dopt"
FORMAT = 3
UNLESS_USED = {"replay": None}
"""Keys that every checkpoint has, and their values in a run without that part."""
WORKERS = ".workers"
"""Ends the name of the folder in which a local checkpoint's workers are."""


def outline(saved: dict[str, Any]) -> int:
    """A CRC of the names and shapes of all tensors, so that damage is found before anything is overwritten."""
    shapes = (f"{path}{tuple(leaf.shape)}" for path, leaf in leaves(saved) if isinstance(leaf, Tensor))
    return zlib.crc32("\n".join(sorted(shapes)).encode())


def sealed(saved: dict[str, Any]) -> dict[str, Any]:
    return saved | {"outline": outline(saved)}


def run_of(checkpoint: Mapping[str, Any]) -> str:
    """The name of the run that saved it. Before format 3, only their rule and their seed tell runs apart."""
    saved = checkpoint.get(KEY)
    if not isinstance(saved, dict):
        return ""
    number = zlib.crc32(f"{saved.get('algorithm')} {saved.get('seed')}".encode())
    return saved.get("run") or "".join(chr(ord("a") + int(digit, 16)) for digit in f"{number:08x}")


def places_of(name: str, local: Mapping[str, Any], path: str) -> list[str]:
    """Where a file of workers may be: under the checkpoint's name, or under that which it was saved with."""
    return [os.path.join(path + WORKERS, name), os.path.join(os.path.dirname(path), local["folder"], name)]


def records_in(content: dict[str, Any], path: str) -> dict[int, dict[str, Any]]:
    """Of one file of workers."""
    if "worker_states" not in content or content.get("outline") != outline(content):
        raise ValueError(f"{path} is damaged: some worker state is missing or has the wrong shape.")
    return content["worker_states"]


def unreadable(path: object, error: BaseException) -> Exception:
    if "Unsupported global" in str(error):
        return pickle.UnpicklingError(
            f"The checkpoint {path} holds objects, such as hyperparameters, that safe mode refuses. If you trust it,"
            f" pass `weights_only=False`. ({error})"
        )
    return RuntimeError(f"The checkpoint {path} can't be read. It may be truncated or damaged. ({error})")


def ours(checkpoint: dict[str, Any], path: object) -> dict[str, Any] | None:
    """Our part of ``checkpoint`` in today's format, if it has one."""
    saved = checkpoint.get(KEY)
    if saved is None:
        return None
    version = saved.get("format") if isinstance(saved, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise ValueError(
            f"The checkpoint {path} has lightning_dopt format {version}, and this version reads up to format {FORMAT}."
            " Upgrade lightning_dopt."
        )
    if version not in range(1, FORMAT + 1) or saved.get("outline") != outline(saved):
        raise ValueError(
            f"The checkpoint {path} is damaged: some worker state is missing or has the wrong shape. To go on from its"
            f" consensus, delete its {KEY!r} key."
        )
    if version == 1:
        saved = from_format_1(saved)
    return saved if "places" in saved["data"] else from_format_2(saved)


def read(path: str, weights_only: bool) -> dict[str, Any]:
    try:
        files.verify(path)
        with fsspec.open(path, "rb", expand=False) as file:
            content = torch.load(file, map_location="cpu", weights_only=weights_only)
    except FileNotFoundError:
        raise
    except Exception as error:
        raise unreadable(path, error) from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} is not a checkpoint: it holds a {type(content).__name__}.")
    return content


def _records_here(local: Mapping[str, Any], path: str, weights_only: bool) -> tuple[dict[int, Any], list[int]]:
    """The workers whose files are beside a local checkpoint, and the numbers of the others."""
    records = dict[int, Any]()
    elsewhere = list[int]()
    for name, workers in local["files"].items():
        if place := next(filter(files.exists, places_of(name, local, path)), None):
            records |= records_in(read(place, weights_only), place)
        else:
            elsewhere += workers
    return records, sorted(elsewhere)


def load_workers(checkpoint_path: str | os.PathLike[str], *, weights_only: bool = True) -> list[dict[str, Tensor]]:
    """Each worker's own weights and buffers, as a ``state_dict`` for the unchanged module.

    A worker that keeps only some personal entries gets the shared model's for the rest. Tensors that workers have in
    common are shared between the dicts. ``weights_only`` is that of ``torch.load``.

    Of a checkpoint saved with ``checkpoints="local"`` it returns the workers whose files are here, in their order. A
    warning gives the numbers of those that are left out.
    """
    checkpoint = read(os.fspath(checkpoint_path), weights_only)
    saved = ours(checkpoint, checkpoint_path)
    if saved is None or saved["worker_states"] is None:
        raise ValueError(
            f"The checkpoint {checkpoint_path} holds no workers: it was saved by another strategy, with"
            " `save_weights_only=True`, or after a process had failed. Its `state_dict` is the one model that it has."
        )
    states = saved["worker_states"]
    absent = list[int]()
    result = []
    if "local" in saved:
        states, absent = _records_here(saved["local"], os.fspath(checkpoint_path), weights_only)
        absent = with_their_groups(absent, shards := saved.get("shards", 1))
        states = joined({worker: state for worker, state in states.items() if worker not in absent}, shards)
    if saved["sharing"] < saved["workers"]:  # a group's weights are with its first worker
        absent = [k for k in range(saved["workers"]) if not {k, k - k % saved["sharing"]}.isdisjoint(absent)]
    if absent:
        warnings.warn(f"{checkpoint_path} has the files of only some workers here. Left out: {absent}.", stacklevel=2)
    states = standalone(states)
    for worker in sorted(set(range(saved["workers"])) - set(absent)):
        replica = states.get(worker - worker % saved["sharing"], {}).get("replica", {})
        own = saved["defaults"] | replica.get("weights", {}) | replica.get("written", {})
        own |= states.get(worker, {}).get("buffers", {}) | saved["edits"]
        aliases = saved["aliases"]
        result.append(
            {name: own.get(aliases.get(name, name), value) for name, value in checkpoint["state_dict"].items()}
        )
    return result
