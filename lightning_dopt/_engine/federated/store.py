"""Clients that take turns in a few rows, and sit out as records on the host."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_dopt._engine.federated.server import Server
from lightning_dopt._engine.module.optimizers import copy_state
from lightning_dopt._engine.module.overlay import Key
from lightning_dopt._engine.workers.records import Record, Records
from lightning_dopt._engine.workers.state import Worker, WorkerState
from lightning_dopt._engine.workers.workers import Workers
from lightning_dopt._plain import on_host
from lightning_dopt._stacks import are_finite, together
from lightning_dopt.vector import Vector

Start = Callable[[int], tuple[Vector, Vector]]
"""Gives the weights and buffers that a client begins with."""


def entries_in(record: Record) -> list[dict[str, Tensor]]:
    """The dicts with a client's own entries of the model."""
    return [record["buffers"], record["replica"]["weights"], record["replica"]["written"]]


class Report(NamedTuple):
    """What all processes learn of a client that has trained."""

    loss: float
    finite: bool
    scale: float | None
    remembers: bool


class Outcome:
    """Of clients that have trained side by side. It stays on the device until the round is over, or somebody asks."""

    def __init__(self, slots: list[WorkerState], losses: Mapping[int, list[Tensor]], device: torch.device) -> None:
        self.steps = {slot.index: len(losses[slot.index]) for slot in slots}
        self.scales = [slot.replica.scaler and slot.replica.scaler.get_scale() for slot in slots]
        self.remembering: set[int] = set()
        self.finite = are_finite([slot.replica.weights for slot in slots], device)
        own = [loss.reshape(()) if loss.dim() else loss for slot in slots for loss in losses[slot.index]]
        self.losses = torch.stack(own) if own else self.finite[:0]

    @cached_property
    def _flags(self) -> dict[int, bool]:
        return dict(zip(self.steps, self.finite.tolist(), strict=True))

    def is_finite(self, client: int) -> bool:
        return self._flags[client]


def reports_of(outcomes: list[Outcome]) -> dict[int, Report]:
    """With one wait for the device."""
    tensors = [tensor for each in outcomes for tensor in (each.finite, each.losses)]
    numbers = iter(torch.cat(tensors).tolist() if tensors else ())
    reports = {}
    for outcome in outcomes:
        flags = list(islice(numbers, len(outcome.steps)))
        for (client, steps), flag, scale in zip(outcome.steps.items(), flags, outcome.scales, strict=True):
            loss = sum(islice(numbers, steps)) / steps if steps else math.nan
            reports[client] = Report(loss, bool(flag), scale, client in outcome.remembering)
    return reports


def _copy_to_all(vectors: list[Vector], source: Vector | None) -> None:
    """None is zero."""
    for [each] in together(vectors):
        if source is None:
            each.zero_()
        else:
            each.copy_(source)


class ClientStore:
    """The members of the rows are slots, into which clients are loaded.

    Attributes:
        records: Of the clients that have trained in this process and have something to remember.
        loaded: The slots that hold a client now.
        homes: The process of each client that remembers something. It stays there, so that nothing personal travels.
        batches_taken: By each client of any process.
        first_scale: The loss scale of a new client, which has too few batches to find its own.
    """

    def __init__(self, workers: Workers, server: Server, fresh_states: Mapping[Optimizer, dict]) -> None:
        self._module = workers.module
        self._rows = workers.rows
        self._server = server
        self._fresh_states = fresh_states
        self._idle_index = workers.rows.members[0].index
        self._rebound: dict[str, set[Key]] = {"attributes": set(), "settings": set()}
        self.records: dict[int, Record] = {}
        self.loaded: list[WorkerState] = []
        self.homes: dict[int, int] = {}
        self.batches_taken: dict[int, int] = {}
        self.first_scale: float | None = None
        workers.on_edit.append(self._edit)

    def _edit(self, edits: Mapping[str, Tensor]) -> None:
        values = on_host(edits)
        following = [name for name, store in self._rows.stores.items() if store.follows_model]
        for record in self.records.values():
            state = record["replica"].get("state", {})
            for entries in (*entries_in(record), *(state[name] for name in following if name in state)):
                entries.update({name: values[name] for name in entries.keys() & values.keys()})

    def catch_up(self) -> None:
        """Forget the clients' own values of what has been set for everyone since the last round."""
        module = self._module
        for field, overlay in (("attributes", module.attributes), ("settings", module.optimizers.settings)):
            for key in self._rebound[field] - overlay.defaults.keys():
                self._rebound[field].remove(key)
                for record in self.records.values():
                    values = record.get(field) or record["replica"].get(field, {})
                    values.pop(key, None)

    def load(self, clients: list[int], start: Start | None) -> None:
        """Give each a slot. A client begins as the server or at its ``start``, but for what it remembers."""
        self.loaded = self._rows.members[: len(clients)]
        self._reset(self.loaded)
        for slot, client in zip(self.loaded, clients, strict=True):
            replica = slot.replica
            slot.index = client
            replica.worker = Worker(client, replica.weights, slot.buffers, row=replica.row)
            if start is not None:
                weights, buffers = start(client)
                replica.weights.copy_(weights)
                slot.buffers.copy_(buffers)
            if client in self.records:
                codec = Records(self._rows, self._module)
                codec.into_worker(slot, self.records[client])
                codec.into_replica(replica, self.records[client]["replica"])
        self._module.show(self.loaded[0])

    def load_server(self) -> None:
        """Between clients the module holds the server's model, and may show hooks the last client's attributes."""
        first, *others = self._rows.members
        attributes = {} if self._server.isolates_clients else self._module.active.attributes
        self.loaded = []
        for slot in others:
            slot.attributes = {}
            slot.gradients = {}
            slot.replica.written = {}
        self._reset([first])
        first.index = self._idle_index
        first.replica.worker = self._server.worker
        first.attributes = attributes
        self._module.show(first)

    def _reset(self, slots: list[WorkerState]) -> None:
        """The first few."""
        _copy_to_all([slot.replica.weights for slot in slots], self._server.weights)
        _copy_to_all([slot.buffers for slot in slots], self._server.buffers)
        for store in self._rows.stores.values():
            if not store.shared and store.kind != "scratch":
                model = self._server.buffers if store.kind == "buffers" else self._server.weights
                _copy_to_all(store.rows[: len(slots)], model if store.follows_model else None)
        for slot in slots:
            self._reset_objects(slot)

    def _reset_objects(self, slot: WorkerState) -> None:
        replica = slot.replica
        for values in self._rows.values.values():
            if not values.shared:
                values.reset(replica.row)
        slot.attributes = {}
        slot.gradients = {}
        replica.written = {}
        optimizers = self._module.optimizers
        replica.scaler = optimizers.fresh_scaler()
        if replica.scaler is not None and self.first_scale is not None:
            replica.scaler.load_state_dict(replica.scaler.state_dict() | {"scale": self.first_scale})
        replica.states = {each: copy_state(self._fresh_states.get(each, defaultdict())) for each in optimizers.all}
        replica.settings = {k: v.clone() for k, v in optimizers.settings.defaults.items() if isinstance(v, Tensor)}

    def _has_declared_state(self) -> bool:
        vectors = any(not store.shared and store.kind != "scratch" for store in self._rows.stores.values())
        return vectors or any(not values.shared for values in self._rows.values.values())

    def save(self, slot: WorkerState, personal: set[str], keeps_optimizer: bool, is_sound: Callable[[], bool]) -> bool:
        """Save what a client remembers, if it ``is_sound``. Says whether there is any."""
        replica = slot.replica
        if self._server.isolates_clients:
            slot.attributes = {}
            replica.scaler = None
        if not (personal or keeps_optimizer or slot.attributes or replica.scaler or self._has_declared_state()):
            return False
        if not is_sound():
            return slot.index in self.records

        def own(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return on_host({name: tensor for name, tensor in tensors.items() if name in personal})

        codec = Records(self._rows, self._module)
        state = {"weights": own(replica.weights.named), "written": own(replica.written)}
        state |= codec.of_scaler(replica) | codec.of_stores(replica)
        if keeps_optimizer:
            state |= codec.of_optimizers(replica)
        self.adopt(slot.index, {"buffers": own(slot.buffers.named), **codec.of_attributes(slot), "replica": state})
        return True

    def total(self, state: str, share: Callable[[int], float]) -> Vector:
        """This process's part of the weighted sum of a declared state."""
        total = Vector.flat(self._rows.stores[state].rows[0].schema)
        term = total.clone()
        for client, record in sorted(self.records.items()):
            if client < self._server.clients:
                own = record["replica"].get("state", {}).get(state, {})
                total.add_(term.zero_().load(own), alpha=share(client))
        return total

    def adopt(self, client: int, record: Record) -> None:
        module = self._module
        self.records[client] = record
        module.nested.find_places(record.get("nested", {}))
        self._rebound["attributes"] |= module.attributes.adopt(record["attributes"]).keys()
        self._rebound["settings"] |= module.optimizers.settings.adopt(record["replica"].get("settings", {})).keys()
