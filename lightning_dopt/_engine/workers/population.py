"""The workers of one process, behind one module."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_dopt._engine.digest import Digest, digests
from lightning_dopt._engine.layout import Layout
from lightning_dopt._engine.workers.binding import Binding, scan_buffers
from lightning_dopt._engine.workers.declared import Declared
from lightning_dopt._engine.workers.frozen import Frozen
from lightning_dopt._engine.workers.nested import SPACE, Nested
from lightning_dopt._engine.workers.optimizers import Optimizers, copy_state
from lightning_dopt._engine.workers.overlay import Key, Overlay, Values
from lightning_dopt._engine.workers.reach import reach
from lightning_dopt._engine.workers.state import PerWorker, ReplicaState, WorkerState
from lightning_dopt._engine.workers.stores import Kind, Store, migrate, move, stacked
from lightning_dopt._engine.workers.ties import find_ties
from lightning_dopt.vector import Vector

_WATCHED_BATCHES = 3


class Population:
    """One worker is ``active``: the module, its optimizers and its scaler are that worker's.

    With ``loose``, all workers share one set of weights for good, which stay in the module's own tensors.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizers: Optimizers,
        layout: Layout,
        device: torch.device,
        *,
        trained: Collection[str],
        unwatched: Collection[str],
        outsiders: Collection[Any],
        loose: bool,
        takes_turns: bool,
        vectorized: bool,
        warn: Callable[[str], None],
    ) -> None:
        self.module, self.optimizers, self.layout, self.device = module, optimizers, layout, device
        self.attributes, self.frozen, self.loose = Overlay(unwatched), Frozen(device, takes_turns, warn), loose
        self.takes_turns = takes_turns
        """Whether the module stands for more than one worker."""
        self.vectorized = vectorized
        """Whether arithmetic may work on all workers' rows at once, whose rounding can depend on their number."""
        self._unwatched, self._outsiders, self.warn = unwatched, outsiders, warn
        self.nested = Nested(self.attributes, self.reachable, warn)
        self.watching = _WATCHED_BATCHES
        """The batches for which steps are still searched for state. It starts again when the model changes."""
        self._in_step = False
        self.declared = Declared(self)
        self.around_changes: list[Callable[[], AbstractContextManager[None]]] = []
        """Entered around an edit to the model, a change of its structure and a change of the groups."""
        self.on_edit: list[Callable[[Mapping[str, Tensor]], None]] = []
        self.weights = self.buffers = Binding({}, device)
        self.workers: list[WorkerState] = []
        self.replicas: list[ReplicaState] = []

        self.weights, self.buffers = self._scan(trained)
        self._watch_module()
        self.replicas = self._new_replicas()
        for replica in self.replicas:
            replica.weights.load({} if loose else self.weights.named)
            replica.scaler = optimizers.fresh_scaler()
        for index, buffers in zip(layout.local, stacked(self.buffers.schema, len(layout.local)), strict=True):
            self.workers.append(WorkerState(index, self._replica_of(index), buffers.load(self.buffers.named)))
            self.workers[-1].replica.members.append(self.workers[-1])
        optimizers.note(self.reachable().values())
        optimizers.share(self.replicas)
        self.point(self.workers[0])

    def _new_replicas(self) -> list[ReplicaState]:
        local, size = self.layout.local, self.layout.group_size
        groups = range(local[0] // size, local[-1] // size + 1)
        rows = [Vector(self.weights.named)] if self.loose else stacked(self.weights.schema, len(groups))
        self.declared.note(rows, "weights")
        return [ReplicaState(group, row, rows[row], leads=group * size in local) for row, group in enumerate(groups)]

    def _replica_of(self, worker: int) -> ReplicaState:
        return self.replicas[worker // self.layout.group_size - self.replicas[0].index]

    def _scan(self, trained: Collection[str] = ()) -> tuple[Binding, Binding]:
        # A weight that has been trained differs between workers, so it stays theirs if it is frozen again.
        known = {id(tensor) for tensor in self.weights.tensors}
        weights = {
            name: parameter
            for name, parameter in self.module.named_parameters()
            if parameter.requires_grad or id(parameter) in known or name in trained
        }

        def instead(prefix: str, key: str, value: Tensor | None) -> Tensor | None:
            own = (f"{prefix}:buffers", key) in self.attributes.defaults
            return self.buffers.named.get(f"{prefix}.{key}".lstrip(".")) if own else value

        ties = {} if self.loose else find_ties(dict(self.module.named_parameters()), weights)
        weights = {name: weight for name, weight in weights.items() if name not in ties}
        return Binding(weights, self.device, ties=ties), scan_buffers(self.module, instead, self.device)

    def reachable(self) -> dict[str, Any]:
        """What a worker has rebound is its own, whatever is done to it."""
        own = self.active.attributes if self.workers and self._in_step else {}
        closed = [*self._outsiders, *own.values()]
        return dict(reach(self.module, self._unwatched, closed))

    def _look(self) -> None:
        if self.watching and self._in_step:
            own = self.active.attributes.values()
            self.nested.look(self.parameters, (*self.parameters.values(), *self.buffers.tensors, *own))

    def _watch_module(self) -> None:
        self.parameters: dict[str, Tensor] = dict(self.module.named_parameters())
        tied = {name: tie.tensor for name, tie in self.weights.ties.items()}
        self.differentiated = Binding(self.weights.named | tied, self.device) if tied else self.weights
        """All parameters that may have a gradient."""
        self.frozen.watch({name: p for name, p in self.parameters.items() if name not in self.differentiated.named})
        holders = [each._parameters for each in self.module.modules() if isinstance(each._parameters, dict)]
        self._parameter_slots = [(h, key, p) for h in holders for key, p in h.items() if p is not None]
        self._parameter_columns = [list(column) for column in zip(*self._parameter_slots, strict=True)] or [[], [], []]
        spaces = {SPACE: self.nested.space}
        for name, module in self.module.named_modules():
            if not isinstance(module, Metric):  # metrics add up over the process's workers
                spaces[name] = vars(module)
                if isinstance(module._buffers, dict):  # a TorchScript module's is a wrapper
                    spaces[f"{name}:buffers"] = module._buffers
        self.attributes.watch(spaces, [worker.attributes for worker in self.workers])

    def point(self, worker: WorkerState) -> None:
        """Make ``worker`` active, without asking what the module did before."""
        self.active = worker
        self.weights.point(worker.replica.weights)
        self.buffers.point(worker.buffers)
        self.frozen.show(worker.replica.written)
        self.show_attributes(worker.attributes)
        self.optimizers.show(worker.replica)
        self.set_gradients(worker.gradients)
        self._look()

    def show_attributes(self, own: Values) -> None:
        self.attributes.show(own)
        self.nested.show(own)

    def set_gradients(self, gradients: Mapping[Tensor, Tensor | None]) -> None:
        for parameter in self.parameters.values():
            parameter.grad = gradients.get(parameter) if gradients else None

    def collect(self) -> None:
        """What the module did since the last look is the active worker's."""
        worker = self.active
        self.reclaim()
        looked = self.nested.compare(worker.index, worker.attributes)
        self.nested.read(in_step=True)
        self.attributes.capture(worker.attributes)
        for key, value in worker.attributes.items() if self.buffers.replaced else ():
            if id(value) in self.buffers.replaced:  # as after `self.previous = self.buffer; self.buffer = ...`
                worker.attributes[key] = self.buffers.replaced[id(value)]
                self.attributes.put(key, worker.attributes[key])
        self.buffers.replaced.clear()
        if looked:
            self._look()
        self.optimizers.capture(worker.replica)
        worker.gradients = {p: gradient for p in self.parameters.values() if (gradient := p.grad) is not None}

    def _reclaim_parameters(self) -> None:
        """A parameter that the step makes anew gives its value to the old one, which the optimizer still has."""
        holders, keys, parameters = self._parameter_columns
        if all(map(is_, map(dict.get, holders, keys), parameters)):
            return
        stepped = {id(p) for each in self.optimizers.all for group in each.param_groups for p in group["params"]}
        for holder, key, old in self._parameter_slots:
            if (new := holder.get(key)) is old or new is None:
                continue
            if id(new) in stepped or (new.shape, new.dtype) != (old.shape, old.dtype):
                raise RuntimeError(
                    f"A step replaced the parameter `{key}` with one of another shape, or one that it gave to an"
                    " optimizer. Make such a change in an epoch hook, where it reaches every worker."
                )
            old.data.copy_(new.detach())
            holder[key] = old

    def reclaim(self) -> None:
        if self._in_step:
            self._reclaim_parameters()
        self.weights.reclaim(self.active.replica.weights)
        self.buffers.reclaim(self.active.buffers)
        self.frozen.capture(self.active.replica.written)

    def switch(self, worker: WorkerState) -> None:
        if worker is not self.active:
            self.collect()
            self.point(worker)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Within this, what the module does is the active worker's. Outside it, the first worker is active."""
        self.reclaim()
        self.share()
        self.follow_unfreezing()
        self.frozen.arm()
        self._in_step = True
        self._look()
        try:
            yield
        finally:
            try:
                self.collect()
            finally:
                self._in_step = False
                self.nested.compare(self.active.index, self.active.attributes)
                self.frozen.disarm()
            if self.active is not self.workers[0]:
                self.point(self.workers[0])

    def let_buffers_grow(self) -> None:
        """Until the next look at the module, it may resize them in place, as observers do in their first pass."""
        if self.watching:
            self.buffers.reclaim(self.active.buffers)
            self.buffers.point(self.active.buffers, copies=True)

    def follow_unfreezing(self) -> None:
        if any(parameter.requires_grad for parameter in self.frozen.parameters.values()):
            self.restructure_in_step()

    def restructure_in_step(self, own_buffers: Mapping[WorkerState, Mapping[str, Tensor]] | None = None) -> None:
        active = self.active
        if self._in_step:
            self.collect()
        self.frozen.disarm()
        self.restructure({}, own_buffers)
        if self._in_step:
            self.frozen.arm()
        self.point(active)

    def share(self, assigned: Collection[Key] = (), watch: bool = False) -> None:
        """Give every worker the attributes and optimizer settings that were changed outside a step.

        With ``watch``, a new object among them counts as a change of the model.
        """
        owners = [worker.attributes for worker in self.workers]
        self.nested.read(in_step=False)
        changed = self.attributes.share(owners, assigned)
        values = [self.attributes.get(key) for key in changed if key[0] != SPACE]
        has_objects = not all(value is None or isinstance(value, int | float | str) for value in values)
        lost = (watch or has_objects) and self.nested.forget_lost(owners)
        if lost or (watch and has_objects):
            self.watching = _WATCHED_BATCHES
        if changed:
            self.nested.show(self.active.attributes)
        if self.watching:
            self.optimizers.note(self.reachable().values())
        self.optimizers.share(self.replicas)

    @contextmanager
    def sparing_replica(self, weights: Collection[str]) -> Iterator[None]:
        """Undo what this does to the active replica and to those ``weights``, so that every member starts alike."""
        self.collect()
        replica = self.active.replica
        written = {name: value.clone() for name, value in replica.written.items()}
        kept = {name: replica.weights.named[name].clone() for name in weights}
        settings = dict(replica.settings)
        yield
        self.collect()
        replica.written, replica.settings = written, settings
        replica.weights.load(kept)
        self.frozen.show(replica.written)
        self.optimizers.settings.show(replica.settings)

    def param_groups(self) -> dict[str, dict[str, Any]]:
        """For each weight that an optimizer steps, its group of settings."""
        groups = {p: group for each in self.optimizers.all for group in each.param_groups for p in group["params"]}
        return {name: groups[p] for name, p in self.weights.named.items() if p in groups}

    def _all_stores(self) -> Iterator[Store]:
        yield Store("weights", False, PerWorker(replica.weights for replica in self.replicas), self.device)
        yield Store("buffers", False, PerWorker(worker.buffers for worker in self.workers), self.device)
        yield from self.declared.stores.values()

    def edits(self, reference: Mapping[str, Digest]) -> dict[str, Tensor]:
        """The module's entries that differ from ``reference``, or are new. A renamed one is the same entry."""
        edits, known = {}, {}
        for old, new in zip((self.weights, self.buffers), self._scan(), strict=True):
            sources = old.sources_of(new)
            for name, tensor in new.named.items():
                if sources.get(name, name) in reference:
                    known[name] = tensor.data, reference[sources.get(name, name)]
                elif name not in sources:
                    edits[name] = tensor.data
        for name in self.frozen.originals.keys() & reference.keys() - known.keys():
            known[name] = self.frozen.parameters[name].data, reference[name]
        now = digests({name: tensor for name, (tensor, _) in known.items()})
        return edits | {name: tensor for name, (tensor, before) in known.items() if now[name] != before}

    @contextmanager
    def _changing(self, needed: bool = True) -> Iterator[None]:
        with ExitStack() as stack:
            for around in self.around_changes if needed else ():
                stack.enter_context(around())
            yield

    def restructure(
        self, edits: Mapping[str, Tensor], own_buffers: Mapping[WorkerState, Mapping[str, Tensor]] | None = None
    ) -> None:
        """Follow the module's structure as it is now, set ``edits`` for every worker, and point at the first.

        A new buffer starts as the module has it, but in the workers that have their ``own_buffers``.
        """
        weights, buffers = self._scan()
        pairs = ((self.weights, weights), (self.buffers, buffers))
        moved = any(old.schema.entries != new.schema.entries for old, new in pairs)
        with self._changing(moved or bool(edits)):
            if moved:
                self._migrate(weights, buffers, own_buffers or {})
                self.watching = _WATCHED_BATCHES
            else:
                weights.schema, buffers.schema = self.weights.schema, self.buffers.schema
            self.weights, self.buffers = weights, buffers
            self._watch_module()
            for replica in self.replicas:
                replica.written = {name: t for name, t in replica.written.items() if name in self.frozen.originals}
            if edits:
                self._apply(edits)
        self.point(self.workers[0])

    def _migrate(self, weights: Binding, buffers: Binding, own: Mapping[WorkerState, Mapping[str, Tensor]]) -> None:
        sources = {weights: self.weights.sources_of(weights), buffers: self.buffers.sources_of(buffers)}
        owners = {replica.weights for replica in self.replicas}
        # A weight that was unfrozen in mid-step has been stepped already.
        fresh: dict[Vector, Mapping[str, Tensor]] = {replica.weights: replica.written for replica in self.replicas}
        fresh |= {worker.buffers: values for worker, values in own.items()}
        for store in (each for each in self.declared.stores.values() if each.kind == "buffers" and not each.shared):
            fresh |= {row: own.get(r.members[0], {}) for row, r in zip(store.rows, self.replicas, strict=True)}

        def values_of(vector: Vector, kind: Kind, new: Binding) -> dict[str, Tensor]:
            values = dict(new.named) if kind in ("weights", "buffers") else {}
            changed = self.frozen.originals | dict(fresh.get(vector, {}))
            values |= {name: value for name, value in changed.items() if name in values}
            return values | {name: vector.named[old] for name, old in sources[new].items() if old in vector.named}

        self.weights, self.buffers = weights, buffers
        for store in self._all_stores():
            new = buffers if store.kind == "buffers" else weights
            values = [values_of(row, store.kind, new) for row in store.rows]
            if self.loose and store.rows[0] in owners:
                move(store.rows[0], Vector(values[0]))
            else:
                migrate(store.rows, self.declared.schema_of(store), values)

    def _apply(self, edits: Mapping[str, Tensor]) -> None:
        for store in self._all_stores():
            for row in store.rows:
                if store.kind in ("weights", "buffers"):
                    row.load(edits)
                for name in edits.keys() & row.named.keys() if store.kind == "change" else ():
                    row.named[name].zero_()
        for name in edits.keys() & self.frozen.originals.keys():
            self.frozen.originals[name] = edits[name].clone()
            for replica in self.replicas:
                replica.written.pop(name, None)
        for listener in self.on_edit:
            listener(edits)

    def regroup(self, group_size: int) -> None:
        """Split the one group into smaller ones, which go on from its weights, optimizer state and declared state.

        State like the weights or the buffers starts again from them, as it would in a run that began here.
        """
        with self._changing():
            [old], self.layout = self.replicas, replace(self.layout, group_size=group_size)
            self.replicas = self._new_replicas()
            for new in self.replicas:
                new.weights.copy_(old.weights)
                new.written = {name: value.clone() for name, value in old.written.items()}
                new.states = {optimizer: copy_state(state) for optimizer, state in old.states.items()}
                new.settings = {k: v.clone() if isinstance(v, Tensor) else v for k, v in old.settings.items()}
                new.scaler = copy.deepcopy(old.scaler)
            for worker in self.workers:
                worker.replica, worker.gradients = self._replica_of(worker.index), {}
                worker.replica.members.append(worker)
            self.declared.regroup()
        self.point(self.workers[0])
