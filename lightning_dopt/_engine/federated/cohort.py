"""A round's clients as the participants of a mean or a gather."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from operator import attrgetter

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.comm.link import Term
from lightning_dopt._engine.comm.sums import weighted_change
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.exchanges.participants import Participants
from lightning_dopt._engine.federated.server import Server
from lightning_dopt._engine.module.worker_module import WorkerModule
from lightning_dopt._engine.workers.state import Worker
from lightning_dopt._engine.workers.stores import Kind
from lightning_dopt._engine.workers.workers import Workers
from lightning_dopt._flat import Schema
from lightning_dopt._plain import on_host
from lightning_dopt._stacks import are_finite, floats_of, in_layout
from lightning_dopt.vector import Vector


def term_of(server: Server, client: int, turn: int) -> int:
    """Its number in an exchange. That is the client's own in the first cohort of a round, and never the server's."""
    return client + turn * (server.clients + 1)


def bytes_in(schema: Schema, cast: torch.dtype | None = None, without: Collection[str] = ()) -> int:
    entries = (entry for entry in schema.entries if entry.name not in without)
    return sum((entry.stop - entry.start) * (cast or entry.part).itemsize for entry in entries)


def model_bytes(server: Server) -> int:
    """What a client downloads."""
    personal = server.personal_names() if server.personal else set()
    return sum(bytes_in(vector.schema, without=personal) for vector in (server.weights, server.buffers))


class Unaveraged:
    """What comes back to the server beside the means: the entries of ``names`` that no vector holds or no sum can take.

    Integer and bool buffers become the lowest client's. Frozen weights that clients write to, such as a BYOL target,
    move by the mean of those writes. Which weights those are is known only afterwards.
    """

    def __init__(self, module: WorkerModule, names: Collection[str]) -> None:
        self._module = module
        self._names = names
        self._first: dict[int, dict[str, Tensor]] = {}
        self._changes: dict[str, Tensor] = {}
        self._clients = 0

    def add(self, client: int, buffers: Vector, written: Mapping[str, Tensor], share: float) -> None:
        """Of a client that has just trained."""
        self._clients += 1
        if not self._first or client < min(self._first):
            whole = [entry.name for entry in buffers.schema.entries if not entry.part.is_floating_point]
            self._first = {client: {name: buffers.named[name].clone() for name in whole}}
        for name in written.keys() & self._names:
            change = weighted_change(self._module.frozen.originals[name], [(written[name], share)])
            self._changes[name] = change.add_(self._changes.get(name, 0))

    def apply(self, transport: Transport, buffers: Vector) -> int:
        """Bring the server's ``buffers`` and the frozen weights up to date. Returns the clients of all processes."""
        frozen = self._module.frozen
        own = self._first if transport.alone() else {k: on_host(entries) for k, entries in self._first.items()}
        reports = transport.from_all((own, set(self._changes), self._clients))
        firsts, written, counts = zip(*reports, strict=True)
        if lowest := {client: whole for first in firsts for client, whole in first.items()}:
            buffers.load(lowest[min(lowest)])
        for name in sorted(set().union(*written)):
            original = frozen.originals.get(name, frozen.parameters[name].data)
            change = self._changes.get(name, torch.zeros_like(original)).contiguous()
            Channel("frozen weights", transport).sum(change)
            frozen.assign(name, original + change)
        return sum(counts)


class Cohort(Participants):
    """Each client is added in its turn, and the result is the server's. Personal entries are left out.

    With ``holds``, the terms wait in ``held`` until callbacks have seen them.
    """

    keep_rows = False

    def __init__(
        self,
        workers: Workers,
        server: Server,
        transport: Transport,
        names: Callable[[], set[str]],
        buffers: bool,
        holds: bool,
    ) -> None:
        super().__init__(workers.rows, lambda: names() - server.personal_names() if server.personal else names())
        self._module = workers.module
        self._server = server
        self._transport = transport
        self._carries_buffers = buffers
        self._holds = holds
        self._unaveraged: Unaveraged | None = None
        self.held: list[Term] = []

    @property
    @override
    def most(self) -> int:
        return self._server.clients

    @property
    @override
    def places(self) -> Mapping[int, int]:
        return self._server.terms

    @override
    def numbers(self, workers: Sequence[Worker]) -> list[int]:
        return [term_of(self._server, worker.index, self._server.turn) for worker in workers]

    @override
    def pay_for(self, channel: Channel, weights: Schema, buffers: Schema) -> bool:
        """A client downloads the model, and in full the server's state for each further exchange of the round."""
        bill = self._server.bill
        bill.up += channel.message_bytes(weights) if channel.codec else bytes_in(weights, channel.cast)
        bill.up += bytes_in(buffers)
        if weights.entries:
            bill.down += bytes_in(weights) if bill.has_model else model_bytes(self._server)
            bill.has_model = True
        return True

    @override
    def sends(self, worker: Worker) -> bool:
        return True

    @override
    def all_local(self) -> list[Worker]:
        raise RuntimeError("Clients train one after another, so `add` each to the exchange in its turn.")

    @override
    def receivers(self) -> list[Worker]:
        return [self._server.worker]

    @override
    def begin(self) -> None:
        if self._carries_buffers:
            self._unaveraged = Unaveraged(self._module, self.names())

    @override
    def admit(self, terms: list[Term]) -> list[Term]:
        if self._unaveraged is not None:
            for term in sorted(terms, key=attrgetter("worker")):
                self._unaveraged.add(term.worker, term.buffers, self._rows.replicas[term.row].written, term.share)
        if not self._holds:
            return terms
        self.held += [term._replace(vector=term.vector.clone(), buffers=self._buffers_to_hold(term)) for term in terms]
        return []

    def _buffers_to_hold(self, term: Term) -> Vector:
        """A callback may repair a client whose weights are not finite, but is not shown its buffers."""
        buffers = term.buffers.clone()
        [is_sound] = are_finite([term.vector], self._rows.device)
        servers = in_layout(self._server.buffers, buffers.schema)
        for own, fallback in zip(floats_of(buffers), floats_of(servers), strict=True):
            torch.where(is_sound, own, fallback, out=own)
        return buffers

    @override
    def release(self) -> Iterator[Term]:
        while self.held:
            yield self.held.pop(0)

    @override
    def end(self) -> int:
        if self._unaveraged is None:
            return len(self._server.terms)
        return self._unaveraged.apply(self._transport, self._server.buffers)

    @override
    def agree_on_kind(self, kind: Kind | None) -> Kind | None:
        """A process that had no client did not see what was sent."""
        return next(filter(None, self._transport.from_all(kind)), None)

    @override
    def describe_period(self, period: int) -> str:
        return "every round"
