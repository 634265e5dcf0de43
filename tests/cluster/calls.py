"""Record every call that a process makes on a process group, and replay the records under NCCL's rules."""

import contextlib
from dataclasses import dataclass, field
from unittest import mock

import torch
import torch.distributed as dist

COLLECTIVES = ("allreduce", "allgather", "all_gather", "alltoall", "all_to_all", "barrier", "broadcast", "gather")
COLLECTIVES += ("monitored_barrier", "reduce", "scatter")


@dataclass
class Call:
    """`peer` is the other end of a send or a receive, and the root of a broadcast."""

    kind: str
    ranks: tuple[int, ...]
    peer: int | None = None
    payload: tuple = ()
    tag: int = 0
    batched: bool = False
    nbytes: int = 0
    waits: int = 0
    overwritten: bool = False


@dataclass
class Record:
    """One process's launches in order: each is a collective, a lone send or receive, or one batch of them."""

    launches: list[list[Call]] = field(default_factory=list)
    batch: list[Call] | None = None

    @property
    def calls(self):
        return [call for launch in self.launches for call in launch]


class _Request:
    def __init__(self, work, call, tensors, in_flight):
        self.work, self.call, self.tensors, self.in_flight = work, call, tensors, in_flight
        self.sent = [tensor.clone() for tensor in tensors] if call.kind == "send" else []
        for other in in_flight:
            if call.kind != "send" or other.call.kind != "send":
                call.overwritten |= any(_overlap(mine, theirs) for mine in tensors for theirs in other.tensors)
        in_flight.append(self)

    def wait(self, *args):
        self.call.waits += 1
        self.call.overwritten |= not all(map(torch.equal, self.sent, self.tensors))
        if self in self.in_flight:
            self.in_flight.remove(self)
        return self.work.wait(*args)

    def __getattr__(self, name):
        return getattr(self.work, name)


def _overlap(a, b):
    return a.data_ptr() < b.data_ptr() + b.nbytes and b.data_ptr() < a.data_ptr() + a.nbytes


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


@contextlib.contextmanager
def recording():
    """It listens on ProcessGroup itself, so Lightning's calls and the object collectives are in the record too."""
    record, in_flight = Record(), []

    def listener(kind, original):
        def method(group, *args, **options):
            ranks, tensors = tuple(dist.get_process_group_ranks(group)), _tensors(args)
            call = Call(kind, ranks, payload=tuple((tensor.numel(), str(tensor.dtype)) for tensor in tensors))
            call.nbytes, call.batched = sum(tensor.nbytes for tensor in tensors), record.batch is not None
            if kind in ("send", "recv"):
                call.peer, call.tag = ranks[args[1]], args[2]
            elif kind == "broadcast":
                call.peer = ranks[args[1].rootRank]
            record.batch.append(call) if call.batched else record.launches.append([call])
            return _Request(original(group, *args, **options), call, tensors, in_flight)

        return method

    def batch(operations, original=dist.batch_isend_irecv):
        record.batch = []
        requests = original(operations)
        record.launches.append(record.batch)
        record.batch = None
        return requests

    with contextlib.ExitStack() as patches:
        for name in dir(dist.ProcessGroup):
            if name in ("send", "recv") or name.lstrip("_").startswith(COLLECTIVES):
                method = listener(name, getattr(dist.ProcessGroup, name))
                patches.enter_context(mock.patch.object(dist.ProcessGroup, name, method))
        for module in (dist, dist.distributed_c10d):
            patches.enter_context(mock.patch.object(module, "batch_isend_irecv", batch))
        yield record


def as_under_nccl():
    """Make the transport take its NCCL branches. gloo carries the calls."""
    return mock.patch("lightning_dopt._engine.comm.transport.backend_for", lambda device: "nccl")


def check_nccl_rules(records):
    """Raise unless the processes' records, by rank, would pair up under NCCL.

    The replay takes the strictest view, that a launch holds up all later ones of its process on every communicator.
    """
    for rank, record in enumerate(records):
        used = set()
        for call in record.calls:
            assert call.waits == 1, f"process {rank} waited {call.waits} times for {call}"
            assert not call.overwritten, f"process {rank} wrote to a tensor in flight in {call}"
            if call.kind in ("send", "recv"):
                assert call.tag == 0, f"NCCL has no tags: {call}"
                assert call.batched, f"outside a batch, {call} makes a communicator of its own"
                assert call.ranks in used, f"the first use of a group must involve all its members: {call}"
            used.add(call.ranks)

    queues = [[list(launch) for launch in record.launches] for record in records]
    while any(queues):
        heads = [queue[0] if queue else [] for queue in queues]
        matched = next(filter(None, (_match(heads, r, call) for r, head in enumerate(heads) for call in head)), None)
        assert matched, "deadlock at\n" + "\n".join(f"process {rank}: {head}" for rank, head in enumerate(heads))
        assert len({call.payload for call in matched.values()}) == 1, f"sizes or dtypes differ: {matched}"
        for rank, call in matched.items():
            heads[rank].remove(call)
            if not heads[rank]:
                queues[rank].pop(0)


def _match(heads, rank, call):
    """The calls that complete together with `call`, by rank, if all have been reached."""
    if call.kind in ("send", "recv"):
        wanted = {rank: (call.kind, call.peer), call.peer: ("recv" if call.kind == "send" else "send", rank)}
    else:
        wanted = dict.fromkeys(call.ranks, (call.kind, call.peer))
    found = {
        member: next(
            (other for other in heads[member] if (other.kind, other.peer, other.ranks) == (*key, call.ranks)), None
        )
        for member, key in wanted.items()
    }
    return found if all(found.values()) else None
