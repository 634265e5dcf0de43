"""A run into a checkpoint, and back."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import nn

from lightning_dopt import _plain
from lightning_dopt._engine import format as _format
from lightning_dopt._engine.comm import states
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.preflight import entries_of
from lightning_dopt._engine.run import Run
from lightning_dopt._engine.workers.records import Record, Records, on_host


@dataclass
class Saved:
    """This process's part of a run's state."""

    header: dict[str, Any]
    records: Iterable[tuple[int, Record]]
    unsaved: set[str] = field(default_factory=set)
    broken: list[int] = field(default_factory=list)
    checksums: dict[str, int] = field(default_factory=dict)
    """After ``fit``: of the workers' entries in the module as it was handed back."""

    def following(self, module: nn.Module) -> "Saved":
        """With what was changed in the module since ``fit``, which a resume gives to every worker."""
        entries = {name: tensor for name, tensor in entries_of(module).items() if name in self.checksums}
        changed = {name: tensor for name, tensor in entries.items() if _plain.checksum(tensor) != self.checksums[name]}
        return replace(self, header=self.header | {"edits": self.header["edits"] | on_host(changed)})

    def collect(self, transport: Transport, local: bool) -> dict[str, Any]:
        """Our part of the checkpoint: whole on process 0, or if ``local`` with each process's own workers."""
        records = iter(self.records) if local else states.to_first(transport, iter(self.records))
        workers = None if transport.isolated else dict(records)
        if unsaved := set().union(*transport.from_all(self.unsaved)):
            transport.warn(
                f"The checkpoint leaves out the workers' own values of {', '.join(sorted(unsaved))}, which have no"
                " form in tensors and plain values. A resumed run starts them afresh."
            )
        return _format.sealed(self.header | {"worker_states": workers, "exact": self.header["exact"] and not unsaved})


def _structure(run: Run) -> dict[str, Any]:
    population, module = run.population, run.population.module
    first_names = {id(tensor): name for name, tensor in (population.parameters | population.buffers.named).items()}
    everything = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    return {
        "shapes": {name: list(parameter.shape) for name, parameter in population.parameters.items()},
        "buffer_shapes": {name: list(buffer.shape) for name, buffer in module.named_buffers()},
        "trainable_at_start": run.trainable_at_start,
        "trained": population.weights.schema.names,
        "requires_grad": [name for name, parameter in module.named_parameters() if parameter.requires_grad],
        "aliases": {name: first_names[id(t)] for name, t in everything if first_names.get(id(t), name) != name},
    }


def _declared(run: Run) -> list[str]:
    declared = run.population.declared
    return [*(name for name, store in declared.stores.items() if store.kind != "scratch"), *declared.values]


@contextmanager
def capturing(run: Run) -> Iterator[Saved]:
    """The state of ``run``, whose consensus must be showing. In here, workers' records are made as they are sent.

    As in Lightning's own checkpoints, tensors that are on the host already are not copied.
    """
    assert run.view.display is not None
    edits, codec, position = run.view.edits(), Records(run.population, copy=False), run.position
    declared = _declared(run)
    with torch.no_grad(), run.handles.put_away() as in_flight:
        header = {
            "format": _format.FORMAT,
            "algorithm": type(run.rule).__name__,
            "arguments": run.arguments,
            "declared": declared,
            "workers": run.layout.workers,
            "group_size": run.layout.group_size,
            "sharing": run.population.layout.group_size,
            "seed": run.setting.seed,
            "sampler_seed": run.setting.sampler_seed,
            "exact": run.exact and not run.turns.in_step,
            "position": asdict(position),
            "exchanges": run.scopes.count,
            "traffic": run.ledger.state_dict(),
            "in_flight": in_flight,
            "data": run.feed.state_dict(),
            "edits": edits,
            "attributes": codec.of_common(),
            "nested": run.population.nested.places(),
            "defaults": on_host(run.roster.defaults(), copy=False),
            "optimizers": {name: optimizer._state() for name, optimizer in run.optimizers.items()},
            "replay": run.replay and run.replay.state_dict(),
            "extra": _plain.encode(run.rule.state_dict(), run.transport.device),
            **_structure(run),
            **run.roster.header(),
            **codec.of_stores(None),
        }
        gradients = run.calls.keeps_gradients or (position.batch % run.calls.accumulation() != 0 and not position.last)
        weights = not run.view.display.shows_own_weights  # else they are the checkpoint's state_dict
        yield Saved(header, run.roster.records(codec, weights, gradients), codec.unsaved)


def keep(run: Run) -> Saved:
    """What a ``save_checkpoint`` after ``fit`` needs, on the host. The consensus must be showing."""
    assert run.view.display is not None
    run.view.ignore_further_edits()
    entries = run.population.buffers.named | (
        {} if run.view.display.shows_own_weights else run.population.weights.named
    )
    checksums = {name: _plain.checksum(tensor) for name, tensor in entries.items()}
    with capturing(run) as saved:
        return replace(saved, records=list(saved.records), broken=sorted(run.health.suspects()), checksums=checksums)


@torch.no_grad()
def restore(run: Run, saved: dict[str, Any]) -> list[str]:
    """All but the data and the replay, which a run may take up without the workers, or the workers without them.

    Returns what the run had no place for.
    """
    population, codec = run.population, Records(run.population)
    dropped = [f"the state {name!r}" for name in saved.get("declared", ()) if name not in _declared(run)]
    codec.into_common(saved["attributes"], saved.get("nested", {}))
    with run.handles.restoring(saved["in_flight"]) as abandoned:
        dropped += [f"the exchange {name!r}, which was in flight" for name in abandoned]
        codec.into_stores(None, saved)
        dropped += run.roster.restore(
            codec, saved, run.rule.shared_model() if saved["workers"] != run.layout.workers else None
        )
    for name, state in saved["optimizers"].items():
        if state and not (name in run.optimizers and run.optimizers[name]._load(state)):
            dropped.append(f"the state of the optimizer {name!r}")
    run.rule.load_state_dict(_plain.decode(saved["extra"], population.device, trusted=True))
    population.point(population.workers[0])
    run.scopes.count = saved["exchanges"]
    if "traffic" in saved:
        run.ledger.load_state_dict(saved["traffic"])
    return dropped


def restore_edits(run: Run, saved: dict[str, Any]) -> None:
    """Last of all, since it shows the consensus: what hooks had changed in it, which the workers have yet to get."""
    if saved["edits"]:
        run.view.show()
        run.view.edit(saved["edits"])
