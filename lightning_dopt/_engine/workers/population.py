"""The workers of one process, behind one module."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_dopt._engine.layout import Layout
from lightning_dopt._engine.workers.binding import Binding, scan_buffers
from lightning_dopt._engine.workers.frozen import Frozen, same
from lightning_dopt._engine.workers.optimizers import Optimizers, copy_state
from lightning_dopt._engine.workers.overlay import Key, Overlay
from lightning_dopt._engine.workers.state import Replica, Worker
from lightning_dopt._flat import LooseVector, Vector

T = TypeVar("T")
Kind = Literal["weights", "buffers", "momentum", "correction"]
"""What an algorithm's vector is like. "weights" and "buffers" start as the model's and follow edits to it.
"momentum" starts at zero. So does "correction", which an edit to its entry cancels."""


@dataclass
class Store:
    """An algorithm's vectors under one name: one for each replica, or one for all under None."""

    kind: Kind
    vectors: dict[Replica | None, Vector]


class Population:
    """One worker is ``active``: the module, its optimizers and its scaler are that worker's."""

    def __init__(
        self,
        module: nn.Module,
        optimizers: Optimizers,
        layout: Layout,
        device: torch.device,
        *,
        trained: Collection[str],
        unwatched: Collection[str],
        loose: bool,
    ) -> None:
        self.module, self.optimizers, self.layout, self.device = module, optimizers, layout, device
        self.attributes, self.frozen = Overlay(unwatched), Frozen()
        self.stores: dict[str, Store] = {}
        self._cache: dict[str, Any] = {}
        self.before_restructuring: list[Callable[[], None]] = []
        self.on_edit: list[Callable[[Mapping[str, Tensor]], None]] = []
        self.weights = self.buffers = Binding({}, device)
        self.workers: list[Worker] = []
        self.replicas: list[Replica] = []

        self.weights, self.buffers = self._scan(trained)
        self._watch_module()
        for index in layout.local:
            if not self.replicas or index % layout.group_size == 0:
                schema, values = self.weights.schema, self.weights.named
                weights = LooseVector(schema, values) if loose else Vector(schema).load(values)
                self.replicas.append(self._replica(index, weights))
                self.replicas[-1].scaler = optimizers.fresh_scaler()
            self.workers.append(Worker(index, self.replicas[-1], Vector(self.buffers.schema).load(self.buffers.named)))
            self.replicas[-1].members.append(self.workers[-1])
        optimizers.share(self.replicas)
        self.point(self.workers[0])

    def _replica(self, worker: int, weights: Vector) -> Replica:
        return Replica(worker // self.layout.group_size, weights, leads=worker % self.layout.group_size == 0)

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

        return Binding(weights, self.device), scan_buffers(self.module, instead, self.device)

    def _watch_module(self) -> None:
        self.parameters: dict[str, Tensor] = dict(self.module.named_parameters())
        self.frozen.watch({name: p for name, p in self.parameters.items() if name not in self.weights.named})
        spaces = {}
        for name, module in self.module.named_modules():
            if not isinstance(module, Metric):  # metrics add up over the process's workers
                spaces[name] = vars(module)
                if isinstance(module._buffers, dict):  # a TorchScript module's is a wrapper
                    spaces[f"{name}:buffers"] = module._buffers
        self.attributes.watch(spaces, [worker.attributes for worker in self.workers])

    def point(self, worker: Worker) -> None:
        """Make ``worker`` active, without asking what the module did before."""
        self.active = worker
        self.weights.point(worker.replica.weights)
        self.buffers.point(worker.buffers)
        self.frozen.show(worker.replica.written)
        self.attributes.show(worker.attributes)
        self.optimizers.show(worker.replica)
        self.set_gradients(worker.gradients)

    def set_gradients(self, gradients: Mapping[Tensor, Tensor | None]) -> None:
        for parameter in self.parameters.values():
            parameter.grad = gradients.get(parameter) if gradients else None

    def collect(self) -> None:
        """What the module did since the last look is the active worker's."""
        worker = self.active
        self.reclaim()
        self.attributes.capture(worker.attributes)
        self.optimizers.capture(worker.replica)
        worker.gradients = {p: gradient for p in self.parameters.values() if (gradient := p.grad) is not None}

    def reclaim(self) -> None:
        self.weights.reclaim(self.active.replica.weights)
        self.buffers.reclaim(self.active.buffers)
        self.frozen.capture(self.active.replica.written)

    def switch(self, worker: Worker) -> None:
        if worker is not self.active:
            self.collect()
            self.point(worker)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Within this, what the module does is the active worker's. Outside it, the first worker is active."""
        self.reclaim()
        self.share()
        if any(parameter.requires_grad for parameter in self.frozen.parameters.values()):
            self.restructure({})
        self.frozen.arm()
        try:
            yield
        finally:
            self.collect()
            self.frozen.disarm()
            if self.active is not self.workers[0]:
                self.point(self.workers[0])

    def share(self, assigned: Collection[Key] = ()) -> None:
        """Give every worker the attributes and optimizer settings that were changed outside a step."""
        self.attributes.share([worker.attributes for worker in self.workers], assigned)
        self.optimizers.share(self.replicas)

    @contextmanager
    def sparing_replica(self, weights: bool) -> Iterator[None]:
        """Undo what this does to the active replica, so that a write that every member makes counts once."""
        self.collect()
        replica = self.active.replica
        written = {name: value.clone() for name, value in replica.written.items()}
        kept = [view.clone() for view in replica.weights.views] if weights else None
        settings = dict(replica.settings)
        yield
        self.collect()
        replica.written, replica.settings = written, settings
        for view, value in zip(replica.weights.views, kept or (), strict=False):
            view.copy_(value)
        self.frozen.show(replica.written)
        self.optimizers.settings.show(replica.settings)

    def store(self, name: str, kind: Kind, shared: bool) -> Store:
        """Vectors that are saved with the workers and follow the model's changes."""
        if name in self.stores:
            raise ValueError(f"The algorithm has a state named {name!r} already.")
        vectors: dict[Replica | None, Vector] = {}
        for replica in self.replicas[:1] if shared else self.replicas:
            like = replica.buffers if kind == "buffers" else replica.weights
            vectors[None if shared else replica] = (
                like.clone() if kind in ("weights", "buffers") else Vector(like.schema)
            )
        self.stores[name] = Store(kind, vectors)
        return self.stores[name]

    def cached(self, name: str, build: Callable[[], T]) -> T:
        """Working storage, built again when the model's structure or the groups change."""
        if name not in self._cache:
            self._cache[name] = build()
        return self._cache[name]

    def param_groups(self) -> dict[str, dict[str, Any]]:
        """For each weight that an optimizer steps, its group of settings."""
        groups = {p: group for each in self.optimizers.all for group in each.param_groups for p in group["params"]}
        return {name: groups[p] for name, p in self.weights.named.items() if p in groups}

    def _vectors(self) -> Iterator[tuple[Kind, Vector]]:
        yield from (("weights", replica.weights) for replica in self.replicas)
        yield from (("buffers", worker.buffers) for worker in self.workers)
        for store in self.stores.values():
            yield from ((store.kind, vector) for vector in store.vectors.values())

    def edits(self, reference: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The module's entries that differ from ``reference``, or are new. A renamed one is the same entry."""
        edits = {}
        for old, new in zip((self.weights, self.buffers), self._scan(), strict=True):
            sources = old.sources_of(new)
            for name, tensor in new.named.items():
                source = sources.get(name, name)
                if not same(tensor.data, reference[source]) if source in reference else name not in sources:
                    edits[name] = tensor.data
        for name in self.frozen.originals.keys() & reference.keys():
            if not same(self.frozen.parameters[name].data, reference[name]):
                edits[name] = self.frozen.parameters[name].data
        return edits

    def restructure(self, edits: Mapping[str, Tensor]) -> None:
        """Follow the module's structure as it is now, set ``edits`` for every worker, and point at the first."""
        weights, buffers = self._scan()
        pairs = ((self.weights, weights), (self.buffers, buffers))
        moved = any(old.schema.entries != new.schema.entries for old, new in pairs)
        if moved or edits:
            for settle in self.before_restructuring:
                settle()
        if moved:
            self._cache.clear()
            sources = {id(new): old.sources_of(new) for old, new in pairs}
            owners = {id(replica.weights): replica for replica in self.replicas}
            for kind, vector in self._vectors():
                new = buffers if kind == "buffers" else weights
                values = dict(new.named) if kind in ("weights", "buffers") else {}
                if id(vector) in owners:  # a weight unfrozen in mid-step has been stepped already
                    written = self.frozen.originals | owners[id(vector)].written
                    values |= {name: value for name, value in written.items() if name in values}
                vector.migrate(new.schema, values | {name: vector.named[old] for name, old in sources[id(new)].items()})
        else:
            weights.schema, buffers.schema = self.weights.schema, self.buffers.schema
        self.weights, self.buffers = weights, buffers
        self._watch_module()
        for replica in self.replicas:
            replica.written = {name: value for name, value in replica.written.items() if name in self.frozen.originals}
        if edits:
            self._apply(edits)
        self.point(self.workers[0])

    def _apply(self, edits: Mapping[str, Tensor]) -> None:
        for kind, vector in self._vectors():
            if kind == "correction":
                for name in edits.keys() & vector.named.keys():
                    vector.named[name].zero_()
            elif kind != "momentum":
                vector.load(edits)
        for name in edits.keys() & self.frozen.originals.keys():
            self.frozen.originals[name] = edits[name].clone()
            for replica in self.replicas:
                replica.written.pop(name, None)
        for listener in self.on_edit:
            listener(edits)

    def regroup(self, group_size: int) -> None:
        """Split the groups into smaller ones, which go on from their weights and optimizer state."""
        self.layout, self.replicas = replace(self.layout, group_size=group_size), []
        self.stores.clear()
        self._cache.clear()
        for worker in self.workers:
            if not self.replicas or worker.index % group_size == 0:
                old, new = worker.replica, self._replica(worker.index, worker.replica.weights.clone())
                new.written = {name: value.clone() for name, value in old.written.items()}
                new.states = {optimizer: copy_state(state) for optimizer, state in old.states.items()}
                new.settings = {k: v.clone() if isinstance(v, Tensor) else v for k, v in old.settings.items()}
                new.scaler = copy.deepcopy(old.scaler)
                self.replicas.append(new)
            worker.replica, worker.gradients = self.replicas[-1], {}
            self.replicas[-1].members.append(worker)
        self.point(self.workers[0])

    def not_finite(self) -> list[int]:
        """The local workers whose weights are not finite. It waits for the device."""
        if not self.weights.tensors:
            return []
        flags = torch.stack([all_finite(replica.weights) for replica in self.replicas]).tolist()
        return [
            w.index for replica, fine in zip(self.replicas, flags, strict=True) if not fine for w in replica.members
        ]


def all_finite(vector: Vector) -> Tensor:
    reals = [torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in vector.tensors]
    extremes = [extreme.double() for tensor in reals if tensor.numel() for extreme in torch.aminmax(tensor)]
    return torch.stack(extremes).isfinite().all() if extremes else torch.ones((), dtype=torch.bool)
