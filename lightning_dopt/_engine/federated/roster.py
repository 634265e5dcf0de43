"""The clients and their server, as checkpoints and the consensus see them.

A checkpoint's ``clients`` has the batches that each client has taken, and what clients keep. Only those that remember
something have a record, with their personal entries.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.comm.sums import weighted_change
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.exchanges.ledger import Ledger
from lightning_dopt._engine.federated.server import Server
from lightning_dopt._engine.federated.store import ClientStore, entries_in
from lightning_dopt._engine.module.overlay import Key, Values
from lightning_dopt._engine.workers.records import Record, Records
from lightning_dopt._engine.workers.state import Worker
from lightning_dopt._engine.workers.workers import Workers
from lightning_dopt.vector import Vector


def _own_entries(record: Record) -> dict[str, Tensor]:
    return {name: value for entries in entries_in(record) for name, value in entries.items()}


def _trimmed(record: Record, personal: set[str], keeps_optimizer: bool) -> Record:
    """A saved client with only what it is to remember now."""

    def own(entries: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: value for name, value in entries.items() if name in personal}

    replica = {k: v for k, v in record["replica"].items() if keeps_optimizer or k not in ("optimizers", "settings")}
    replica |= {"weights": own(replica["weights"]), "written": own(replica["written"])}
    return record | {"buffers": own(record["buffers"]), "replica": replica}


class ClientRoster:
    def __init__(
        self, workers: Workers, server: Server, store: ClientStore, transport: Transport, ledger: Ledger
    ) -> None:
        self._ledger = ledger
        self._module = workers.module
        self._rows = workers.rows
        self._server = server
        self._store = store
        self._transport = transport
        self.workers = [server.worker]

    @contextmanager
    def activating(self, worker: Worker) -> Iterator[None]:
        before = self._module.active
        slots = {slot.replica.worker: slot for slot in self._store.loaded}
        if worker in slots:
            self._module.activate(slots[worker])
        elif worker is self._server.worker and not slots:
            self._store.load_server()
        else:
            present = before.replica.worker if slots else self._server.worker
            raise ValueError(f"Only {present!r} is in memory now: a client in its turn, or else the server.")
        try:
            yield
        finally:
            self._module.activate(before)

    def mean(self, vectors: list[Vector], origins: list[Vector]) -> Vector:
        return vectors[0] - origins[0] if origins else vectors[0].clone()

    def consensus(self, weights: Vector | None) -> tuple[Vector, Vector]:
        weights = weights or self._server.weights.clone()
        buffers = self._server.buffers.clone()
        if personal := self._server.personal_names():
            self._mean_into({name: each for name, each in (weights.named | buffers.named).items() if name in personal})
        return weights, buffers

    def _mean_into(self, model: Mapping[str, Tensor]) -> None:
        """Set ``model``'s entries to their weighted mean over the clients that have trained, on all processes."""
        weight_of = self._server.weight_of
        records = sorted(self._store.records.items())
        own = {client: _own_entries(record) for client, record in records if client < self._server.clients}
        exact = [name for name, tensor in model.items() if not (tensor.is_floating_point() or tensor.is_complex())]
        first = {}
        if own:
            lowest = min(own)
            first[lowest] = {name: own[lowest][name] for name in exact if name in own[lowest]}
        weights, firsts = zip(*self._transport.from_all((sum(map(weight_of, own)), first)), strict=True)
        if not (total := sum(weights)):
            return
        candidates = {client: entries for theirs in firsts for client, entries in theirs.items()}
        for name, tensor in model.items():
            if name in exact:
                tensor.copy_(candidates[min(candidates)].get(name, tensor))
                continue
            base = tensor.to("cpu", torch.promote_types(tensor.dtype, torch.float64))
            shares = ((entries.get(name, base), weight_of(client) / total) for client, entries in own.items())
            change = weighted_change(base, shares).to(tensor.device)
            Channel("consensus", self._transport).sum(change)
            tensor.copy_(base.to(tensor.device) + change)

    def contributors(self) -> dict[int, float]:
        return {client: self._server.weight_of(client) for client in self._server.places}

    def own_values(self, key: Key) -> dict[int, Tensor]:
        saved = {client: record["attributes"].get(key, []) for client, record in self._store.records.items()}
        return {client: value for client, values in saved.items() for value in values if isinstance(value, Tensor)}

    def forget(self, key: Key) -> None:
        for slot in self._rows.members:
            slot.attributes.pop(key, None)
        for record in self._store.records.values():
            record["attributes"].pop(key, None)

    def records(self, codec: Records, weights: bool, gradients: bool) -> Iterator[tuple[int, Record]]:
        self._store.catch_up()
        return iter(self._store.records.items())

    def models(self) -> Iterator[tuple[int, dict[str, Tensor], Values]]:
        store = self._store
        store.catch_up()
        codec = Records(self._rows, self._module)
        for client in range(self._server.clients):
            if store.homes.get(client, client % self._transport.size) != self._transport.rank:
                continue
            if (record := store.records.get(client)) is None:
                yield client, {}, {}
            else:
                yield client, _own_entries(record), codec.attributes_in(record)

    def header(self) -> Record:
        clients = {
            "batches_taken": dict(self._store.batches_taken),
            "scale": self._store.first_scale,
            "personal": sorted(self._server.personal_names()),
            "optimizers": self._server.keeps_optimizers,
        }
        if self._server.isolates_clients and not self._ledger.was_read:
            return {"clients": clients, "traffic": None}  # which tells the sizes of the cohorts
        return {"clients": clients}

    def restore(self, codec: Records, saved: Record, start: Vector | None) -> list[str]:
        server = self._server
        store = self._store
        clients = saved["clients"]
        personal = server.personal_names()
        store.batches_taken = {k: taken for k, taken in clients["batches_taken"].items() if k < server.clients}
        store.first_scale = clients["scale"]
        store.homes = dict(saved["homes"])
        records = saved["worker_states"]
        if server.isolates_clients:  # a checkpoint of format 2 has what it must not
            store.batches_taken = {}
            store.first_scale = None
            records = {client: record | {"attributes": {}} for client, record in records.items()}
        for client, record in sorted(records.items()):
            is_server = client == server.clients
            store.adopt(client, record if is_server else _trimmed(record, personal, server.keeps_optimizers))
        store.load_server()
        dropped = [f"the clients' own {name}" for name in clients.get("personal", ()) if name not in personal]
        if clients.get("optimizers") and not server.keeps_optimizers:
            dropped.append("the clients' optimizer state")
        return dropped

    def defaults(self) -> dict[str, Tensor]:
        personal = self._server.personal_names()
        entries = self._server.weights.named | self._server.buffers.named
        return {name: value for name, value in entries.items() if name in personal}
