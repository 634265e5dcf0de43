"""Clients that take turns in a few workers' storage, and sit out as records on the host."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.workers.optimizers import copy_state
from lightning_dopt._engine.workers.overlay import Key, Values
from lightning_dopt._engine.workers.population import Population
from lightning_dopt._engine.workers.records import Record, Records, on_host
from lightning_dopt._engine.workers.server import Server
from lightning_dopt._engine.workers.state import WorkerState


def trimmed(record: Record, personal: set[str], keeps_optimizer: bool) -> Record:
    """A saved client with only what it is to remember now."""

    def own(entries: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: value for name, value in entries.items() if name in personal}

    replica = {k: v for k, v in record["replica"].items() if keeps_optimizer or k not in ("optimizers", "settings")}
    replica |= {"weights": own(replica["weights"]), "written": own(replica["written"])}
    return record | {"buffers": own(record["buffers"]), "replica": replica}


class ClientStore:
    """``records`` has only the clients that have trained in this process and have something to remember."""

    def __init__(self, population: Population, server: Server, fresh_states: Mapping[Optimizer, dict]) -> None:
        self._population, self._server, self._fresh_states = population, server, fresh_states
        self._idle_index = population.workers[0].index
        self._codec = Records(population)
        self._rebound: dict[str, set[Key]] = {"attributes": set(), "settings": set()}
        self.records: dict[int, Record] = {}
        self.first_scale: float | None = None
        """The loss scale of a new client, which has too few batches to find its own."""
        population.on_edit.append(self._edit)

    @staticmethod
    def _entries(record: Record) -> list[dict[str, Tensor]]:
        return [record["buffers"], record["replica"]["weights"], record["replica"]["written"]]

    def _edit(self, edits: Mapping[str, Tensor]) -> None:
        values = on_host(edits)
        following = [
            name for name, store in self._population.declared.stores.items() if store.kind in ("weights", "buffers")
        ]
        for record in self.records.values():
            state = record["replica"].get("state", {})
            for entries in (*self._entries(record), *(state[name] for name in following if name in state)):
                entries.update({name: values[name] for name in entries.keys() & values.keys()})

    def catch_up(self) -> None:
        """Forget the clients' own values of what has been set for everyone since the last round."""
        population = self._population
        self._codec = Records(population)
        for field, overlay in (("attributes", population.attributes), ("settings", population.optimizers.settings)):
            stale = self._rebound[field] - overlay.defaults.keys()
            self._rebound[field] -= stale
            for record in self.records.values() if stale else ():
                values = record.get(field) or record["replica"].get(field, {})
                for key in stale:
                    values.pop(key, None)

    def load(self, client: int | None, worker: WorkerState) -> None:
        """Make ``worker`` active as ``client``, or as nobody. It starts as the server, but for what it remembers."""
        population, replica = self._population, worker.replica
        worker.index = self._idle_index if client is None else client
        replica.weights.copy_(self._server.weights)
        worker.buffers.copy_(self._server.buffers)
        self._reset_declared_state(replica.row)
        worker.attributes, worker.gradients, replica.written = {}, {}, {}
        optimizers = population.optimizers
        replica.scaler = optimizers.fresh_scaler()
        if replica.scaler is not None and self.first_scale is not None:
            replica.scaler.load_state_dict(replica.scaler.state_dict() | {"scale": self.first_scale})
        replica.states = {each: copy_state(self._fresh_states.get(each, defaultdict())) for each in optimizers.all}
        replica.settings = {k: v.clone() for k, v in optimizers.settings.defaults.items() if isinstance(v, Tensor)}
        if client in self.records:
            self._codec.into_worker(worker, self.records[client])
            self._codec.into_replica(replica, self.records[client]["replica"])
        population.point(worker)

    def own_model(self, client: int) -> tuple[dict[str, Tensor], Values]:
        """The entries and attributes that the client remembers."""
        if (record := self.records.get(client)) is None:
            return {}, {}
        entries = {name: value for each in self._entries(record) for name, value in each.items()}
        return entries, self._codec.attributes_in(record)

    def _reset_declared_state(self, row: int) -> None:
        for store in self._population.declared.stores.values():
            if not store.shared and store.kind != "scratch":
                origin = {"weights": self._server.weights, "buffers": self._server.buffers}.get(store.kind)
                store.rows[row].zero_() if origin is None else store.rows[row].copy_(origin)
        for values in self._population.declared.values.values():
            if not values.shared:
                values.reset(row)

    def load_server(self) -> None:
        """Between clients the module holds the server's model, and shows hooks the last client's attributes."""
        (first, *others), attributes = self._population.workers, self._population.active.attributes
        for worker in others:
            worker.attributes, worker.gradients, worker.replica.written = {}, {}, {}
        self.load(None, first)
        first.attributes = attributes
        self._population.point(first)

    def save(self, personal: set[str], keeps_optimizer: bool, sound: Tensor | bool = True) -> bool:
        """Put away what the active client remembers, unless it is not ``sound``. Says whether there is any."""
        worker, replica, codec = self._population.active, self._population.active.replica, self._codec
        declared = codec.of_stores(replica)
        if not (personal or keeps_optimizer or worker.attributes or replica.scaler or any(declared.values())):
            return False
        if not sound:
            return worker.index in self.records

        def own(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return on_host({name: tensor for name, tensor in tensors.items() if name in personal})

        state = {"weights": own(replica.weights.named), "written": own(replica.written), **codec.of_scaler(replica)}
        state |= declared | (codec.of_optimizers(replica) if keeps_optimizer else {})
        self.adopt(
            worker.index, {"buffers": own(worker.buffers.named), **codec.of_attributes(worker), "replica": state}
        )
        return True

    def adopt(self, client: int, record: Record) -> None:
        population, self.records[client] = self._population, record
        population.nested.take_up(record.get("nested", {}), population.parameters)
        for field, overlay, values in (
            ("attributes", population.attributes, record["attributes"]),
            ("settings", population.optimizers.settings, record["replica"].get("settings", {})),
        ):
            self._rebound[field] |= overlay.adopt(values).keys()

    def mean_into(
        self, model: Mapping[str, Tensor], transport: Transport, clients: int, share_of: Callable[[int], float]
    ) -> None:
        """Set ``model``'s entries to their weighted mean over the clients that have trained, on all processes."""
        own = {
            client: {name: value for entries in self._entries(record) for name, value in entries.items()}
            for client, record in sorted(self.records.items())
            if client < clients
        }
        exact = [name for name, tensor in model.items() if not (tensor.is_floating_point() or tensor.is_complex())]
        first = [(client, {n: entries[n] for n in exact if n in entries}) for client, entries in list(own.items())[:1]]
        reports = transport.from_all((sum(map(share_of, own)), first))
        total = sum(share for share, _ in reports)
        if not total:
            return
        lowest = min((each for _, firsts in reports for each in firsts), key=lambda each: each[0])[1]
        for name, tensor in model.items():
            if name in exact:
                tensor.copy_(lowest.get(name, tensor))
                continue
            base = tensor.to("cpu", torch.promote_types(tensor.dtype, torch.float64))
            change = torch.zeros_like(base, memory_format=torch.contiguous_format)
            for client, entries in own.items():
                value = entries.get(name, base)
                change.add_(torch.where(value == base, 0, value - base), alpha=share_of(client) / total)
            change = change.to(tensor.device)
            Channel("consensus", transport).sum(change)
            tensor.copy_(base.to(tensor.device) + change)
