"""The calls into torch.distributed, with byte counts and errors that name the step and the peer."""

import math
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_dopt._engine.comm.pacing import InBackground
from lightning_dopt._engine.comm.streams import Streams
from lightning_dopt._engine.comm.swaps import Request, Swap, TaggedSwaps, post_batch, sum_as_swaps

Ranks = tuple[int, ...]

_FAR_SECONDS = 0.08
"""Where a tiny all-reduce takes longer, round trips cost more than anything else that gloo does."""


class PeerError(RuntimeError):
    """Another process failed, or did not answer in time."""


def is_network_error(error: BaseException) -> bool:
    """Collectives of Lightning's, torchmetrics' or the user's own fail with plain RuntimeErrors."""
    if isinstance(error, PeerError) or not isinstance(error, RuntimeError):
        return False
    return isinstance(error, dist.DistError) or "gloo/" in str(error)


def is_device_error(error: RuntimeError) -> bool:
    """A full or failing device, which a call into the network may be the first to meet."""
    by_class = isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError)
    return by_class or "out of memory" in str(error) or "can't allocate memory" in str(error)


def backend_for(device: torch.device) -> str:
    """The back end that carries this device's tensors. A group may have several, as in ``cpu:gloo,cuda:nccl``."""
    backend = str(dist.get_backend())
    if backend == "undefined":
        backend = dist.get_backend_config()
    return dict(pair.split(":") for pair in backend.split(",") if ":" in pair).get(device.type, backend)


class Transport:
    """This process's end of the network. With one process, every call is free."""

    def __init__(self, rank: int, size: int, device: torch.device, timeout: timedelta) -> None:
        self.rank = rank
        self.size = size
        self.device = device
        self.timeout = timeout
        self.world: Ranks = tuple(range(size))
        self.step = 0
        self.bytes_sent = 0.0
        self.isolated = False
        self.nccl = size > 1 and backend_for(device) != "gloo"
        """Whether the back end is one like NCCL, whose calls are queued on the device and have no tags."""
        self._groups: dict[Ranks, Any] = {self.world: None}
        self._host_groups: dict[Ranks, Any] = {}
        """Under NCCL, the gloo groups for tensors on the host."""
        self._spare_groups: list[Any] = []
        self._streams = Streams(device)
        self._tagged = TaggedSwaps(None, self.explaining)
        self._seconds_blocked = 0.0
        self._calling = threading.local()

    @property
    def seconds_waited(self) -> float:
        stalled = self._streams.seconds_stalled() if self._streams.exist else 0.0
        return self._seconds_blocked + stalled

    def note_wait(self, seconds: float) -> None:
        self._seconds_blocked += seconds

    def connect(self, ranks: Ranks) -> None:
        """Prepare collectives among ``ranks``. Every process must make the same calls in the same order."""
        if len(ranks) > 1 and ranks not in self._groups:
            with self.guard():
                self._groups[ranks] = dist.new_group(list(ranks), timeout=self.timeout)
            if self.nccl:  # it builds a communicator at first use, which must not be in the middle of an exchange
                self.sum(torch.zeros(1, device=self.device), ranks)
            if self._host_groups:
                self.connect_hosts()

    def connect_hosts(self) -> None:
        """Let all groups, also those to come, carry tensors that are on the host."""
        if not self.nccl or self.device.type == "cpu":
            return
        new = [ranks for ranks in self._groups if ranks not in self._host_groups]
        with self.guard():
            # torch names such a group by how many there are, which must therefore be equal in all processes.
            for ranks in (ranks for ranks in new if ranks != self.world):
                self._spare_groups.append(self._new_host_group((self.rank,)))
                if self.rank in ranks:  # it has one more than the others
                    dist.destroy_process_group(self._spare_groups.pop())
            for ranks in new:
                self._host_groups[ranks] = self._new_host_group(ranks if self.rank in ranks else (self.rank,))
        if self.world in new:
            self._tagged = TaggedSwaps(self._host_groups[self.world], self.explaining)
            self.measure_round_trip()

    def _new_host_group(self, ranks: Ranks) -> Any:
        """Made by its members alone, since torch would have the others wait in a split of NCCL's communicator."""
        is_part = ranks != self.world
        return dist.new_group(list(ranks), timeout=self.timeout, backend="gloo", use_local_synchronization=is_part)

    def _is_queued(self, tensors: Iterable[Tensor]) -> bool:
        """Whether these go through NCCL."""
        return self.nccl and not (self._host_groups and all(tensor.is_cpu for tensor in tensors))

    def _group(self, ranks: Ranks, tensor: Tensor) -> Any:
        return (self._host_groups if self._host_groups and tensor.is_cpu else self._groups)[ranks]

    def measure_round_trip(self) -> None:
        """While the links are idle. A tiny all-reduce takes at least as long as a round trip on the longest."""
        if not self._is_queued([]) and not self.alone():
            times = [math.inf]
            for _ in range(4):
                began = time.perf_counter()
                self.sum(votes := torch.tensor([float(min(times) > _FAR_SECONDS)]))
                times.append(time.perf_counter() - began)
            self._tagged.round_trip = min(times)
            self._tagged.is_far = votes.item() == self.size

    def disconnect(self) -> None:
        made = [(ranks, self._groups.pop(ranks)) for ranks in list(self._groups) if ranks != self.world]
        own = [group for ranks, group in made if self.rank in ranks]
        if not self.isolated:
            for group in (*own, *self._host_groups.values(), *self._spare_groups):
                dist.destroy_process_group(group)
        self._spare_groups = []
        self._host_groups = {}

    def isolate(self) -> None:
        """After a failure the processes are out of step, and one more collective could hang or mismatch."""
        if self.nccl and not self.isolated and dist.is_initialized():
            # A kernel may be waiting for a peer that is gone. It would hold up the device, and the exit after it.
            with suppress(RuntimeError):
                dist.distributed_c10d._abort_process_group()
        self.isolated = self.size > 1

    def alone(self, ranks: Ranks | None = None) -> bool:
        ranks = ranks or self.world
        return self.isolated or len(ranks) == 1 or self.rank not in ranks

    def warn(self, message: str) -> None:
        """Of something that all processes know, so that only process 0 needs to say it."""
        if self.rank == 0:
            warnings.warn(message, stacklevel=3)

    def failure(self, cause: object, peers: Sequence[int] = ()) -> PeerError:
        peers = peers or ([1 - self.rank] if self.size == 2 else [])
        who = f"process {', '.join(map(str, peers))}" if peers else "another process"
        return PeerError(
            f"Process {self.rank} lost contact with {who} at step {self.step}: it raised an error, was killed, or did"
            f" not answer within the timeout of {self.timeout.total_seconds():g} s. Restart from the last checkpoint."
            f" ({cause})"
        )

    @contextmanager
    def explaining(self, peer: int | None = None) -> Iterator[None]:
        self._calling.depth = getattr(self._calling, "depth", 0) + 1
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, PeerError) or is_device_error(error):
                raise
            raise self.failure(error, () if peer is None else [peer]) from error
        finally:
            self._calling.depth -= 1

    @property
    def is_calling(self) -> bool:
        """Whether this thread's call of ``torch.distributed`` is the library's own."""
        return getattr(self._calling, "depth", 0) > 0

    @contextmanager
    def guard(self, peer: int | None = None) -> Iterator[None]:
        """Time a blocking call, and explain its failure."""
        began = time.perf_counter()
        try:
            with self.explaining(peer):
                yield
        finally:
            self._seconds_blocked += time.perf_counter() - began

    def start_sum(self, tensors: Sequence[Tensor], ranks: Ranks | None = None) -> list[Request]:
        """Start to sum each tensor in place over ``ranks``."""
        requests: list[Request] = []
        ranks = ranks or self.world
        if self.alone(ranks):
            return requests
        for tensor in tensors:
            if self._tagged.is_far and len(ranks) > 2 and tensor.is_cpu and tensor.is_contiguous():
                requests += self.start_swaps(*sum_as_swaps(tensor, self.rank, ranks))
                continue
            with self.explaining():
                requests.append((dist.all_reduce(tensor, group=self._group(ranks, tensor), async_op=True), None))
            self.bytes_sent += tensor.nbytes * 2 * (len(ranks) - 1) / len(ranks)  # a ring all-reduce
        return requests

    def sum(self, tensor: Tensor, ranks: Ranks | None = None) -> None:
        self.finish(self.start_sum([tensor], ranks))

    def _prepare(self, swap: Swap, queued: bool) -> Callable[[], list[Request]]:
        self.bytes_sent += sum(tensor.nbytes for tensor in swap.sends.values())
        return (lambda: post_batch(swap)) if queued else self._tagged.numbered(swap)

    def start_swap(self, swap: Swap) -> list[Request]:
        with self.explaining():
            return [] if self.alone() else self._prepare(swap, self._is_queued(swap.tensors))()

    def start_swaps(self, first: Swap, between: Callable[[], None], second: Swap) -> list[Request]:
        """``between`` makes the second swap's messages from the first's. All of it runs behind the training."""
        if self.alone():
            between()
            return []
        queued = self._is_queued([*first.tensors, *second.tensors])
        post_first = self._prepare(first, queued)
        post_second = self._prepare(second, queued)
        with self.explaining():
            requests = post_first()

        def go_on() -> None:
            self._wait(requests)
            between()
            with self.explaining():
                self._wait(post_second())

        if queued:
            return [(event, None) for event in self._streams.aside(go_on)]
        return [(InBackground(go_on), None)]

    def _wait(self, requests: list[Request]) -> None:
        while requests and not self.isolated:
            request, peer = requests.pop(0)
            with self.explaining(peer):
                request.wait()

    def finish(self, requests: list[Request]) -> None:
        """Wait for ``requests``, and empty the list. Under NCCL only the device waits."""
        if requests and not self.isolated:
            with self._streams.stalling() if self.nccl and self._streams.exist else self.guard():
                self._wait(requests)

    def broadcast(self, tensors: Sequence[Tensor], source: int = 0, ranks: Ranks | None = None) -> None:
        ranks = ranks or self.world
        if self.alone(ranks):
            return
        with self.guard():
            for tensor in tensors:
                dense = tensor.contiguous()
                # As bytes, since the back ends know only some dtypes.
                dist.broadcast(dense.view(-1).view(torch.uint8), source, group=self._group(ranks, tensor))
                if dense is not tensor:
                    tensor.copy_(dense)
                self.bytes_sent += tensor.nbytes * (len(ranks) - 1) * (self.rank == source)

    def from_first(self, value: Any) -> Any:
        """Process 0's ``value``."""
        box = [value]
        if not self.alone():
            with self.guard():
                dist.broadcast_object_list(box, 0)
        return box[0]

    def from_all(self, value: Any) -> list[Any]:
        """Every process's ``value``, by rank."""
        if self.alone():
            return [value]
        values: list[Any] = [None] * self.size
        with self.guard():
            dist.all_gather_object(values, value)
        return values
