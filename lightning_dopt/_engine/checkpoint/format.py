"""The part of a checkpoint that is ours, in format 3.

``checkpoint["lightning_dopt"]`` is a dict of tensors and plain values:

- ``format``, ``outline``: the number 3, and a CRC of all tensors' names and shapes.
- ``run``: letters that name the run, through all its resumes.
- ``algorithm``, ``workers``, ``group_size``, ``sharing``: the strategy's class name and counts. ``sharing`` is the
  number of workers that share one set of weights at this step.
- ``arguments``, ``declared``: the strategy's arguments as short texts, and the names of its state, with which a resume
  says what it drops.
- ``seed``, ``sampler_seed``: all random streams derive from these and the position, so no generator state is saved.
- ``position``, ``exchanges``, ``exact``: epoch, batch, step, stage, and whether anybody has trained in that step;
  exchanges so far; whether a resume is exact.
- ``data``, ``metrics``: the first state of the user's samplers, each loader's ``places``, any order that the rule
  chose, the calls of ``on_train_epoch_start`` that changed the data, and the latest callback metrics.
- ``shapes``, ``buffer_shapes``, ``aliases``, ``late_buffers``: the shapes of parameters and buffers, tied names, and
  the buffers that steps have registered.
- ``trained``, ``trainable_at_start``, ``requires_grad``: the parameters that workers own, that were trainable when the
  run began, and that are now.
- ``edits``, ``attributes``: tensors and attributes that hooks have set for all workers.
- ``nested``: the paths of the per-worker state that was found below the module's attributes. A worker's record lists
  them too.
- ``state``, ``values``, ``optimizers``, ``replay``: the shared state that the rule declared, by name.
- ``sites``: for a site: its name, the run's id, its next round, and its work since it was last a member.
- ``in_flight``: the exchanges that are in flight. Their vectors are under ``state``, as ``<exchange>/<part>``.
- ``traffic``: the counts and clocks behind the simulated bytes, samples and seconds. A checkpoint without it counts
  from zero.
- ``extra``, ``undeclared``: the rule's own ``state_dict()``, and its attributes that have changed: those that all
  processes have alike, and each process's others.
- ``beside``: the name of the file with the samples of ``replay``, if it has any. That file holds ``beside`` and an
  ``outline``.
- ``unsaved``: the names of the module's attributes that had no plain form.
- ``defaults``: the entries of a worker that has no record. A mode's roster may add keys, which its file describes.
- ``worker_states``: a record for each worker, by its number. ``None`` after the loss of a process.
- ``local``: in a local checkpoint, whose ``worker_states`` is empty: the time, the folder's name, and the workers in
  each of its files. Such a file holds ``worker_states`` and an ``outline``.

A worker's record holds:

- ``buffers``, ``attributes``, ``gradients``, ``state``: its buffers, the attributes that its step has assigned,
  gradients in mid-accumulation, and the error of its compressed gradients.
- ``replica``: for the first worker of a group: ``weights``, ``written`` (frozen weights that it changed),
  ``optimizers``, ``settings``, ``scaler`` and the rule's ``state`` and ``values``.

Where all workers share one model, ``weights`` is empty and ``state_dict`` has them. A value that is not plain, such as
a NumPy array, is a dict with the key ``__dopt__``. Loading one imports nothing: its class must be defined already.
"""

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
