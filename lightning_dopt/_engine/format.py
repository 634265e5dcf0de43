"""The part of a checkpoint that is ours. docs/checkpoints.md describes it."""

import os
import pickle
import zlib
from typing import Any

import fsspec
import torch
from torch import Tensor

from lightning_dopt._engine import files
from lightning_dopt._engine.migration import from_format_1
from lightning_dopt._plain import leaves

KEY = "lightning_dopt"
FORMAT = 2


def outline(saved: dict[str, Any]) -> int:
    """A CRC of the names and shapes of all tensors, so that damage is found before anything is overwritten."""
    shapes = (f"{path}{tuple(leaf.shape)}" for path, leaf in leaves(saved) if isinstance(leaf, Tensor))
    return zlib.crc32("\n".join(sorted(shapes)).encode())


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
    if version not in (1, FORMAT) or saved.get("outline") != outline(saved):
        raise ValueError(
            f"The checkpoint {path} is damaged: some worker state is missing or has the wrong shape. To go on from its"
            f" consensus, delete its {KEY!r} key."
        )
    return from_format_1(saved) if version == 1 else saved


def _read(path: str, weights_only: bool) -> dict[str, Any]:
    with fsspec.open(path, "rb", expand=False) as file:
        try:
            files.verify(path)
            content = torch.load(file, map_location="cpu", weights_only=weights_only)
        except Exception as error:
            raise unreadable(path, error) from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} is not a checkpoint: it holds a {type(content).__name__}.")
    return content


def load_workers(checkpoint_path: str | os.PathLike[str], *, weights_only: bool = True) -> list[dict[str, Tensor]]:
    """Each worker's own weights and buffers, as a ``state_dict`` for the unchanged module.

    Under FedAvg that is the server's model with the client's personal entries. Tensors that workers have in common
    are shared between the dicts. ``weights_only`` is that of ``torch.load``.
    """
    checkpoint = _read(os.fspath(checkpoint_path), weights_only)
    saved = ours(checkpoint, checkpoint_path)
    if saved is None or saved["worker_states"] is None:
        raise ValueError(
            f"The checkpoint {checkpoint_path} holds no workers: it was saved by another strategy, with"
            " `save_weights_only=True`, or after a process had failed. Its `state_dict` is the one model that it has."
        )
    states, result = saved["worker_states"], []
    for worker in range(saved["workers"]):
        replica = states.get(worker - worker % saved["sharing"], {}).get("replica", {})
        own = saved["defaults"] | replica.get("weights", {}) | replica.get("written", {})
        own |= states.get(worker, {}).get("buffers", {}) | saved["edits"]
        aliases = saved["aliases"]
        result.append(
            {name: own.get(aliases.get(name, name), value) for name, value in checkpoint["state_dict"].items()}
        )
    return result
