"""A run into a checkpoint, and back."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import nn

from lightning_dopt import _plain
from lightning_dopt._changes import Digest, digests
from lightning_dopt._engine.checkpoint import beside
from lightning_dopt._engine.checkpoint import format as _format
from lightning_dopt._engine.checkpoint.pieces import joined
from lightning_dopt._engine.comm import states
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.preflight import entries_of
from lightning_dopt._engine.run import Run
from lightning_dopt._engine.workers.records import Record, Records
from lightning_dopt._plain import on_host


@dataclass
class Saved:
    """This process's part of a run's state."""

    header: dict[str, Any]
    records: Iterable[tuple[int, Record]]
    unsaved: set[str] = field(default_factory=set)
    broken: list[int] = field(default_factory=list)
    digests: dict[str, Digest] = field(default_factory=dict)
    """After ``fit``: of the workers' entries in the module as it was handed back."""

    def following(self, module: nn.Module, transport: Transport) -> "Saved":
        """With what was changed in the module since ``fit``, which a resume gives to every worker."""
        entries = {name: tensor for name, tensor in entries_of(module).items() if name in self.digests}
        own = {name for name, digest in digests(entries).items() if digest != self.digests[name]}
        names = set().union(*transport.from_all(own))  # a change may lie in another process's shard
        changed = {name: tensor for name, tensor in entries.items() if name in names}
        return replace(self, header=self.header | {"edits": self.header["edits"] | on_host(changed)})

    def collect(self, transport: Transport, local: bool) -> dict[str, Any]:
        """Our part of the checkpoint: whole on process 0, or if ``local`` with each process's own workers."""
        records = iter(self.records) if local else states.to_first(transport, iter(self.records))
        workers = None if transport.isolated else dict(records)
        if workers is not None and not local:
            workers = joined(workers, self.header["shards"])
        unsaved = sorted(set().union(*transport.from_all(self.unsaved)))
        if unsaved:
            transport.warn(
                f"The checkpoint leaves out the workers' own values of {', '.join(unsaved)}, which have no form in"
                " tensors and plain values. A run can resume from it only if the strategy's `unsaved_attributes` lists"
                " them."
            )
        return _format.sealed(self.header | {"worker_states": workers, "unsaved": unsaved})


def _structure(run: Run) -> dict[str, Any]:
    module = run.module
    root = run.module.root
    first_names = {id(tensor): name for name, tensor in (module.parameters | module.buffers.named).items()}
    everything = (*root.named_parameters(remove_duplicate=False), *root.named_buffers(remove_duplicate=False))
    return {
        "shapes": {name: list(parameter.shape) for name, parameter in module.parameters.items()},
        "buffer_shapes": {name: list(buffer.shape) for name, buffer in root.named_buffers()},
        "late_buffers": [name for name in module.buffers.named if name in run.late_buffers.joined],
        "trainable_at_start": run.trainable_at_start,
        "trained": module.weights.schema.names,
        "requires_grad": [name for name, parameter in root.named_parameters() if parameter.requires_grad],
        "aliases": {name: first_names[id(t)] for name, t in everything if first_names.get(id(t), name) != name},
    }


def _declared(run: Run) -> list[str]:
    rows = run.rows
    return [*(name for name, store in rows.stores.items() if store.kind != "scratch"), *rows.values]


def _companions(run: Run) -> dict[str, Any]:
    states = {key: companion.state_dict() for key, companion in run.companions.items()}
    samples = {
        key: {name: states[key].pop(name) for name in companion.raw_samples if states[key][name]}
        for key, companion in run.companions.items()
    }
    return states | {beside.KEY: {key: own for key, own in samples.items() if own}}


@contextmanager
def capturing(run: Run) -> Iterator[Saved]:
    """The state of ``run``, whose consensus must be showing. In here, workers' records are made as they are sent.

    As in Lightning's own checkpoints, tensors that are on the host already are not copied.
    """
    assert run.view.display is not None
    edits = run.view.edits()
    codec = Records(run.rows, run.module, copy=False, skipped=run.rule.unsaved_attributes)
    position = run.position
    declared = _declared(run)
    with torch.no_grad(), run.exchanges.saving() as in_flight:
        header = {
            "format": _format.FORMAT,
            "run": run.setting.name,
            "algorithm": type(run.rule).__name__,
            "arguments": run.arguments,
            "declared": declared,
            "workers": run.layout.workers,
            "group_size": run.layout.group_size,
            "sharing": run.rows.layout.group_size,
            "shards": run.layout.shards,
            "seed": run.setting.seed,
            "sampler_seed": run.setting.sampler_seed,
            "site_key": run.setting.site_key,
            "exact": run.exact and not run.turns.in_step,
            "position": asdict(position),
            "exchanges": run.scopes.count,
            "traffic": run.ledger.state_dict(),
            "in_flight": in_flight,
            "edits": edits,
            "attributes": codec.of_common(),
            "nested": run.module.nested.places(),
            "defaults": on_host(run.roster.defaults(), copy=False),
            "optimizers": {name: optimizer._state() for name, optimizer in run.optimizers.items()},
            **_format.UNLESS_USED,
            **_companions(run),
            "undeclared": run.undeclared.state_dict(run.transport),
            "extra": _plain.encode(run.rule.state_dict(), run.transport.device),
            **_structure(run),
            **run.roster.header(),
            **codec.of_stores(None),
        }
        gradients = run.loop.keeps_gradients or (position.batch % run.loop.accumulation() != 0 and not position.last)
        weights = run.view.display.copies_weights  # else they are the checkpoint's state_dict
        yield Saved(header, run.roster.records(codec, weights, gradients), codec.unsaved)


def keep(run: Run) -> Saved:
    """What a ``save_checkpoint`` after ``fit`` needs, on the host. The consensus must be showing."""
    assert run.view.display is not None
    run.view.ignore_further_edits()
    entries = dict(run.module.buffers.named)
    if run.view.display.copies_weights:
        entries |= run.module.weights.named
    handed_back = digests(entries)
    with capturing(run) as saved:
        return replace(saved, records=list(saved.records), broken=sorted(run.health.suspects()), digests=handed_back)


@torch.no_grad()
def restore(run: Run, saved: dict[str, Any]) -> list[str]:
    """All but the data and the companions, which a run may load without the workers, or the workers without them.

    Returns what the run had no place for.
    """
    codec = Records(run.rows, run.module)
    dropped = [f"the state {name!r}" for name in saved.get("declared", ()) if name not in _declared(run)]
    codec.into_common(saved["attributes"], saved.get("nested", {}))
    with run.exchanges.restoring(saved["in_flight"]) as abandoned:
        dropped += [f"the exchange {name!r}, which was in flight" for name in abandoned]
        codec.into_stores(None, saved)
        dropped += run.roster.restore(
            codec, saved, run.rule.shared_model() if saved["workers"] != run.layout.workers else None
        )
    run.groups.take_saved_gradients()
    for name, state in saved["optimizers"].items():
        if state and not (name in run.optimizers and run.optimizers[name]._load(state)):
            dropped.append(f"the state of the optimizer {name!r}")
    if "undeclared" in saved:
        run.undeclared.load_state_dict(saved["undeclared"], run.transport)
    run.rule.load_state_dict(_plain.decode(saved["extra"], run.rows.device, trusted=True))
    run.workers.show_first()
    run.scopes.count = saved["exchanges"]
    if saved.get("traffic"):
        run.ledger.load_state_dict(saved["traffic"])
    run.rule.after_resume()
    return dropped


def restore_edits(run: Run, saved: dict[str, Any]) -> None:
    """Last of all, since it shows the consensus: what hooks had changed in it, which the workers have yet to get."""
    if saved["edits"]:
        run.view.show_consensus()
        run.view.edit(saved["edits"])


def begin_companions(run: Run, saved: dict[str, Any]) -> None:
    for key, companion in run.companions.items():
        if key in saved:
            companion.load_state_dict(saved[key], trusted=True)
        companion.begin()
