"""A run into a checkpoint, and back."""

import os
import uuid
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_dopt import _plain
from lightning_dopt._engine import format as _format
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.workers.records import Record, Records, on_host
from lightning_dopt._lightning import hooks
from lightning_dopt._lightning.preflight import entries_of
from lightning_dopt._lightning.run import Run


@dataclass
class Saved:
    """This process's part of a run's state."""

    header: dict[str, Any]
    records: Iterable[tuple[int, Record]]
    unsaved: set[str] = field(default_factory=set)
    broken: list[int] = field(default_factory=list)
    checksums: dict[str, int] = field(default_factory=dict)
    """After ``fit``: of the workers' entries in the module as it was handed back."""

    def following(self, module: torch.nn.Module) -> "Saved":
        """With what was changed in the module since ``fit``, which a resume gives to every worker."""
        entries = {name: tensor for name, tensor in entries_of(module).items() if name in self.checksums}
        changed = {name: tensor for name, tensor in entries.items() if _plain.checksum(tensor) != self.checksums[name]}
        return replace(self, header=self.header | {"edits": self.header["edits"] | on_host(changed)})

    def gather(self, transport: Transport) -> dict[str, Any]:
        """Our part of the checkpoint. It is whole on process 0."""
        states = None if transport.isolated else dict(transport.to_first(iter(self.records)))
        if self.unsaved:
            rank_zero_warn(
                f"The checkpoint leaves out the workers' own values of {', '.join(sorted(self.unsaved))}, which have no"
                " form in tensors and plain values. A resumed run starts them afresh."
            )
        saved = self.header | {"worker_states": states, "exact": self.header["exact"] and not self.unsaved}
        return saved | {"outline": _format.outline(saved)}


def capture(run: Run, copy: bool = True) -> Saved:
    """The state of ``run``. Workers' records are made one at a time, as they are sent."""
    algorithm, population, module = run.algorithm, run.population, run.trainer.lightning_module
    edits = run.view.edits()
    records = Records(population, copy)
    first_names = {
        id(tensor): name for name, tensor in (*population.parameters.items(), *population.buffers.named.items())
    }
    everything = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    metrics = {name: value for name, value in hooks.latest_metrics(run.trainer).items() if isinstance(value, Tensor)}
    attributes = records.of_common()
    if run.trainer.validating:  # Lightning puts the modes back only after on_validation_end
        modes = run.trainer.fit_loop.epoch_loop.val_loop._module_mode.mode
        attributes |= {(name, "training"): [mode] for name, mode in modes.items()}
    header = {
        "format": _format.FORMAT,
        "algorithm": type(algorithm).__name__,
        "workers": run.layout.workers,
        "group_size": run.layout.group_size,
        "sharing": population.layout.group_size,
        "seed": run.seed,
        "sampler_seed": run.setting.sampler_seed,
        "exact": run.exact and not run.stepper.in_step,
        "position": asdict(run.position),
        "exchanges": run.exchanges.count,
        "metrics": on_host(metrics),
        "data": run.feed.state_dict(),
        "shapes": {name: list(parameter.shape) for name, parameter in population.parameters.items()},
        "buffer_shapes": {name: list(buffer.shape) for name, buffer in module.named_buffers()},
        "trainable_at_start": run.trainable_at_start,
        "trained": population.weights.schema.names,
        "requires_grad": [name for name, parameter in module.named_parameters() if parameter.requires_grad],
        "aliases": {name: first_names[id(t)] for name, t in everything if first_names.get(id(t), name) != name},
        "edits": edits,
        "attributes": attributes,
        "defaults": on_host(algorithm._defaults(), copy),
        "extra": _plain.encode(algorithm.state_dict(), run.device),
        **records.of_stores(None),
    }
    every = run.trainer.accumulate_grad_batches
    pending = run.stepper.keeps_gradients or (run.position.batch % every != 0 and not run.position.last)
    return Saved(header, algorithm._export(records, pending), records.unsaved)


def keep(run: Run) -> Saved:
    """What a ``save_checkpoint`` after ``fit`` needs, on the host. The consensus must be showing."""
    population, saved = run.population, capture(run, copy=False)
    entries = population.buffers.named | ({} if run.algorithm._one_model else population.weights.named)
    checksums = {name: _plain.checksum(tensor) for name, tensor in entries.items()}
    return replace(saved, records=list(saved.records), broken=run.algorithm._not_finite(), checksums=checksums)


def restore(run: Run, saved: dict[str, Any]) -> None:
    population, records = run.population, Records(run.population)
    with torch.no_grad():
        records.into_common(saved["attributes"])
        records.into_stores(None, saved)
        run.algorithm._import(records, saved["worker_states"])
        run.algorithm.load_state_dict(_plain.decode(saved["extra"], run.device))
        population.point(population.workers[0])
        run.exchanges.count = saved["exchanges"]
        run.feed.load_state_dict(saved["data"], run.position)
        hooks.publish(run.trainer, _plain.decode(saved["metrics"], run.device), to_loggers=False)
        if saved["edits"]:
            run.view.show()
            for name, tensor in (population.parameters | population.buffers.named).items():
                if name in saved["edits"]:
                    tensor.data.copy_(saved["edits"][name])


def write_atomically(checkpoint: dict[str, Any], path: str) -> None:
    """Lightning's own write goes through another file system, where a kill in mid-copy spoils the old file."""
    folder = os.path.dirname(os.path.abspath(path))
    os.makedirs(folder, exist_ok=True)
    partial = os.path.join(folder, f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "wb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        if os.path.exists(partial):
            os.remove(partial)


def standalone(state: dict[str, Any]) -> dict[str, Any]:
    """``state`` with its views of flat storage copied out, since ``torch.save`` writes a view's whole storage."""
    copies: dict[tuple[int, torch.Size], Tensor] = {}
    for name, value in state.items():
        if type(value) is Tensor and not value.is_sparse and value.untyped_storage().nbytes() > value.nbytes:
            key = value.data_ptr(), value.shape
            state[name] = copies[key] = copies[key] if key in copies else value.clone()
    return state
