"""Deciding how a run goes on from a checkpoint."""

import os
import pickle
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dopt import _plain
from lightning_dopt._engine.checkpoint import beside
from lightning_dopt._engine.checkpoint import format as _format
from lightning_dopt._engine.checkpoint.files import Disk
from lightning_dopt._engine.checkpoint.local import WorkerFiles
from lightning_dopt._engine.checkpoint.pieces import joined, with_their_groups
from lightning_dopt._engine.comm.layout import Layout
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.position import Position
from lightning_dopt._engine.preflight import arguments_of
from lightning_dopt._engine.rule import Rule
from lightning_dopt._engine.schedule import Schedule
from lightning_dopt._shards import is_sharded


def _listed(workers: Sequence[int]) -> str:
    more = f" and {len(workers) - 8:,} more" if len(workers) > 8 else ""
    return f"worker{'s' if len(workers) > 1 else ''} {', '.join(map(str, workers[:8]))}{more}"


def _sharing_now(saved: Mapping[str, Any], layout: Layout) -> int:
    """The workers on one set of weights, if the saved ones go on in this layout."""
    return layout.workers if saved["sharing"] > saved["group_size"] else layout.group_size


def _keeps_groups(saved: Mapping[str, Any], layout: Layout) -> bool:
    """Whether every set of weights goes on with another number of members."""
    were_one_in_shards = saved["sharing"] > saved["group_size"] and saved.get("shards", 1) > 1
    are_as_many = saved["workers"] // saved["group_size"] == layout.groups
    return saved["workers"] != layout.workers and (are_as_many or were_one_in_shards)


def _register(module: nn.Module, buffers: Collection[str], state: Mapping[str, Tensor]) -> None:
    """Those that steps have made, so that the module can load them."""
    layers = dict(module.named_modules())
    for name in state.keys() & buffers:
        prefix, _, key = name.rpartition(".")
        if prefix in layers and (key in layers[prefix]._buffers or not hasattr(layers[prefix], key)):
            layers[prefix].register_buffer(key, state[name].clone())


@dataclass
class Resume:
    path: str
    global_step: int
    saved: dict[str, Any] | None
    doubles: dict[str, Tensor]
    trusted: bool
    disk: Disk
    places: Sequence[str]
    """Where the checkpoint is on this host, or would be."""
    notes: list[str] = field(default_factory=list)
    """What the run does not get back, for one warning."""
    splits_anew: bool = False
    run: str = ""

    @classmethod
    def read(
        cls, checkpoint: dict[str, Any], places: Sequence[str], module: nn.Module, trusted: bool, disk: Disk
    ) -> "Resume":
        path = places[0]
        saved = _format.ours(checkpoint, path)
        shapes = saved["shapes"] if saved else {}
        for name, parameter in module.named_parameters():
            shape = shapes.get(name)
            if shape is not None and not nn.parameter.is_lazy(parameter) and shape != list(parameter.shape):
                raise ValueError(
                    f"The checkpoint {path} is of another model: the shape of {name} is {tuple(shape)} there, and"
                    f" {tuple(parameter.shape)} here."
                )
        entries = checkpoint.get("state_dict", {}).items()
        doubles = {name: value for name, value in entries if getattr(value, "dtype", None) == torch.float64}
        resume = cls(path, checkpoint.get("global_step", 0), saved, doubles, trusted, disk, places)
        resume.run = _format.run_of(checkpoint)
        resume._check_classes(saved)
        _register(module, saved.get("late_buffers", ()) if saved else (), checkpoint.get("state_dict", {}))
        return resume

    def _check_classes(self, value: Any) -> None:
        try:
            _plain.check_classes(None if self.trusted else value)
        except pickle.UnpicklingError as error:
            raise pickle.UnpicklingError(f"{self.path}: {error} Or pass `weights_only=False` to `fit`.") from None

    def undo_rounding(self, module: nn.Module) -> None:
        """Under ``64-true`` Lightning loads the weights while the module is still in float32, and converts it then."""
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            exact = self.doubles.pop(name, None)
            if (
                exact is not None
                and not (is_sharded(tensor) or tensor.is_meta)
                and tensor.dtype == exact.dtype
                and torch.equal(tensor.cpu(), exact.float().double())
            ):
                tensor.data.copy_(exact)

    def of(self, rule: Rule) -> dict[str, Any]:
        """What was saved, if this rule saved it."""
        return self.saved if self.saved and self.saved["algorithm"] == type(rule).__name__ else {}

    def of_companions(self, keys: Collection[str], transport: Transport) -> dict[str, Any]:
        """The saved state of those that have any, with what lies beside the checkpoint."""
        saved = self.saved or {}
        states = {key: saved[key] for key in keys if saved.get(key) is not None}
        if states and saved.get(beside.KEY):
            samples = beside.load(saved[beside.KEY], self.places, transport, self.disk)
            self._check_classes(samples)
            states = {key: state | samples.get(key, {}) for key, state in states.items()}
        return states

    def _changed_arguments(self, rule: Rule) -> dict[str, str]:
        before = self.of(rule).get("arguments", {})
        now = arguments_of(rule)
        names = [name for name in now if name not in rule.placement_arguments]
        changed = [name for name in names if before.get(name, now[name]) != now[name]]
        return {name: f"`{name}={now[name]}` (it was {before[name]})" for name in changed}

    def _obstacle(self, rule: Rule, schedule: Schedule, module: nn.Module, layout: Layout, step: int) -> str | None:
        saved = self.saved
        if saved is None:
            return "it holds no workers"
        if not self.of(rule):
            return f"it was saved by {saved['algorithm']}, not {type(rule).__name__}"
        apart = saved["sharing"] == saved["group_size"]
        keeps_groups = _keeps_groups(saved, layout)
        if saved["workers"] != layout.workers and not (keeps_groups or (schedule.survives_resizing and apart)):
            return f"it has {saved['workers']} workers, not {layout.workers}"
        is_regrouped = saved["group_size"] != layout.group_size and not keeps_groups
        if is_regrouped or _sharing_now(saved, layout) < schedule.held(layout, step).group_size:
            changed = ", ".join(self._changed_arguments(rule).values())
            return "its workers were grouped differently" + (f", before {changed}" if changed else "")
        if saved["worker_states"] is None:
            return "it is inexact, since it was saved by one process after a failure"
        if saved["shapes"].keys() != dict(module.named_parameters()).keys():
            return "its parameters have other names"
        return None

    def workers_for(
        self,
        rule: Rule,
        schedule: Schedule,
        module: nn.Module,
        layout: Layout,
        position: Position,
        transport: Transport,
    ) -> dict[str, Any] | None:
        """The saved state, with this process's workers under their new numbers, if they can take it.

        Where the data is split anew, ``position`` becomes that of a fit which begins here.
        """
        if obstacle := self._obstacle(rule, schedule, module, layout, position.step):
            position.first = position.batches
            # The Tuner saves before the workers exist.
            if self.global_step and not os.path.basename(self.path).startswith((".lr_find", ".scale_batch_size")):
                transport.warn(f"Every worker starts from the saved model, the consensus in {self.path}: {obstacle}.")
            return None
        assert self.saved is not None
        if unsaved := [name for name in self.saved.get("unsaved", ()) if name not in rule.unsaved_attributes]:
            raise ValueError(
                f"The checkpoint {self.path} lacks the workers' own values of {', '.join(unsaved)}, which had no"
                f" plain form. If they may start afresh, set `strategy.unsaved_attributes = {unsaved}`."
            )
        if not self.saved["exact"]:
            transport.warn(
                f"The checkpoint {self.path} is inexact: it was saved in mid-step or without some state, so this run"
                " will differ from an unbroken one."
            )
        if self.saved["workers"] != layout.workers:
            position.first = position.batches
            self.splits_anew = True
        return self.saved | self._records(self.saved, schedule, layout, transport)

    def _records(
        self, saved: Mapping[str, Any], schedule: Schedule, layout: Layout, transport: Transport
    ) -> dict[str, Any]:
        before = saved["workers"]
        files = WorkerFiles(saved["local"], self.places, transport, self.disk) if "local" in saved else None
        shards = saved.get("shards", 1)
        lost = with_their_groups(files.lost, shards) if files else []
        homes = files.homes if files else {k: n % transport.size for n, k in enumerate(sorted(saved["worker_states"]))}
        homes = {worker: homes[worker] for worker in sorted(homes.keys() - set(lost))}
        sharing = _sharing_now(saved, layout)
        numbers, homes, wanted, fresh = schedule.assign(homes, lost, saved, replace(layout, group_size=sharing))
        if before != layout.workers:
            self._note_new_count(before, layout.workers, numbers, fresh, lost)
        elif lost:
            self.notes.append(f"No process has the file of {_listed(lost)}, which starts from the saved consensus.")
        records = saved["worker_states"]
        if files:
            records = joined(files.take(with_their_groups([numbers[k] for k in wanted], shards)), shards)
        self._check_classes(records if files else None)
        own = {k: records[numbers[k]] for k in wanted}
        return {"worker_states": own, "homes": homes, "fresh": fresh, "sharing": sharing}

    def _note_new_count(
        self, before: int, now: int, numbers: Mapping[int, int], fresh: Sequence[int], lost: Sequence[int]
    ) -> None:
        self.notes.append(f"It has {before} workers, not {now}, so the data is split anew. The shared state is kept.")
        if gone := sorted(set(range(before)) - set(numbers.values())):
            self.notes.append(f"The state of {_listed(gone)} is {'lost' if gone == lost else 'dropped'}.")
        self.notes += [f"Worker {old} is now worker {new}." for new, old in numbers.items() if old != new < now][:8]
        if fresh:
            self.notes.append(f"The shared model is the start for {_listed(fresh)}.")

    def warn_of_losses(self, rule: Rule, schedule: Schedule, dropped: Sequence[str], transport: Transport) -> None:
        """``dropped`` is the saved state that the rule had no place for."""
        changed = self._changed_arguments(rule)
        if changed.keys() & schedule.data_arguments and not self.splits_anew:
            dropped = [*dropped, "each worker's place in its data"]
        if dropped:
            cause = f"With {', '.join(changed.values())}" if changed else "With these arguments"
            self.notes.append(f"{cause}, some saved state no longer applies and is dropped: {'; '.join(dropped)}.")
        if self.notes:
            transport.warn(f"The run does not go on from {self.path} exactly. {' '.join(self.notes)}")
