"""The calls into torch.distributed, with byte counts and errors that name the step and the peer."""

import io
import time
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_dopt._engine.comm.pacing import LARGEST_WHOLE, InBackground, Pace, receive_pieces, send_pieces
from lightning_dopt._flat import standalone

Ranks = tuple[int, ...]


class PeerError(RuntimeError):
    """Another process failed, or did not answer in time."""


def is_network_error(error: BaseException) -> bool:
    """Collectives of Lightning's, torchmetrics' or the user's own fail with plain RuntimeErrors."""
    if isinstance(error, PeerError) or not isinstance(error, RuntimeError):
        return False
    return isinstance(error, dist.DistError) or "gloo/" in str(error)


@dataclass
class Pending:
    """Requests in flight, each with its peer where there is one, and the copies to make when they land."""

    requests: list[tuple[Any, int | None]] = field(default_factory=list)
    landings: list[tuple[Tensor, Tensor]] = field(default_factory=list)


class Transport:
    """This process's end of the network. With one process, every call is free."""

    def __init__(self, rank: int, size: int, device: torch.device, timeout: timedelta) -> None:
        self.rank, self.size, self.device, self.timeout = rank, size, device, timeout
        self.world: Ranks = tuple(range(size))
        self.step = 0
        self.bytes_sent = 0.0
        self.seconds_waited = 0.0
        self.isolated = False
        self._nccl = size > 1 and device.type == "cuda" and "nccl" in dist.get_backend()
        self._groups: dict[Ranks, Any] = {self.world: None}
        self._messages: Counter[tuple[str, int]] = Counter()
        self._paces: dict[int, Pace] = {}
        self._round_trip = 0.0
        self._staging: dict[tuple[str, int], Tensor] = {}

    def connect(self, ranks: Ranks) -> None:
        """Prepare collectives among ``ranks``. Every process must make the same calls in the same order."""
        if len(ranks) > 1 and ranks not in self._groups:
            with self.guard():
                self._groups[ranks] = dist.new_group(list(ranks), timeout=self.timeout)
            if self._nccl:  # it builds a communicator at first use, which must not be in the middle of an exchange
                self.sum(torch.zeros(1, device=self.device), ranks)

    def measure_round_trip(self) -> None:
        """While the links are idle. A tiny all-reduce takes at least as long as a round trip on the longest."""
        if not self._nccl and not self.alone():
            times = []
            for _ in range(4):
                began = time.perf_counter()
                self.sum(torch.zeros(1))
                times.append(time.perf_counter() - began)
            self._round_trip = min(times)

    def disconnect(self) -> None:
        for ranks in [ranks for ranks in self._groups if ranks != self.world]:
            group = self._groups.pop(ranks)
            if self.rank in ranks and not self.isolated:
                dist.destroy_process_group(group)

    def isolate(self) -> None:
        """After a failure the processes are out of step, and one more collective could hang or mismatch."""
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
    def guard(self, peer: int | None = None) -> Iterator[None]:
        """Time a blocking call, and explain its failure."""
        began = time.perf_counter()
        try:
            yield
        except PeerError:
            raise
        except RuntimeError as error:
            raise self.failure(error, () if peer is None else [peer]) from error
        finally:
            self.seconds_waited += time.perf_counter() - began

    def start_sum(self, tensors: Sequence[Tensor], ranks: Ranks | None = None) -> Pending:
        """Start to sum each tensor in place over ``ranks``."""
        pending, ranks = Pending(), ranks or self.world
        if not self.alone(ranks):
            with self.guard():
                for tensor in tensors:
                    pending.requests.append((dist.all_reduce(tensor, group=self._groups[ranks], async_op=True), None))
                    self.bytes_sent += tensor.nbytes * 2 * (len(ranks) - 1) / len(ranks)  # a ring all-reduce
        return pending

    def sum(self, tensor: Tensor, ranks: Ranks | None = None) -> None:
        self.finish(self.start_sum([tensor], ranks))

    def start_swap(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Pending:
        """Start one message of bytes to and from each given process. Leave the tensors alone until it finishes."""
        pending = Pending()
        self.bytes_sent += sum(tensor.nbytes for tensor in sends.values())
        if self._nccl:
            # One batch, so that no send waits for a receive queued behind it. The group has been used by then.
            batch = [dist.P2POp(dist.irecv, tensor, peer) for peer, tensor in sorted(receives.items())]
            batch += [dist.P2POp(dist.isend, tensor, peer) for peer, tensor in sorted(sends.items())]
            with self.guard():
                pending.requests = [(request, None) for request in dist.batch_isend_irecv(batch)] if batch else []
            return pending
        for peer, tensor in sorted(receives.items()):
            host = self._on_host("receive", peer, tensor)
            if host is not tensor:
                pending.landings.append((tensor, host))
            with self.guard(peer):
                pending.requests.append((self._start_receive(host, peer), peer))
        for peer, tensor in sorted(sends.items()):
            host = self._on_host("send", peer, tensor)
            with self.guard(peer):
                pending.requests.append((self._start_send(host if host is tensor else host.copy_(tensor), peer), peer))
        return pending

    def _start_receive(self, message: Tensor, peer: int) -> Any:
        if len(message) <= LARGEST_WHOLE:
            return dist.irecv(message, peer)
        tag, pace = self._next_tag("receive", peer), self._paces.setdefault(peer, Pace(self._round_trip))
        return InBackground(partial(receive_pieces, message, peer, tag, pace))

    def _start_send(self, message: Tensor, peer: int) -> Any:
        if len(message) <= LARGEST_WHOLE:
            return dist.isend(message, peer)
        return InBackground(partial(send_pieces, message, peer, self._next_tag("send", peer)))

    def _next_tag(self, direction: str, peer: int) -> int:
        """Threads post their pieces in no fixed order, so both ends number the messages between them."""
        self._messages[direction, peer] += 1
        return 2 + 2 * (self._messages[direction, peer] % 2**29)

    def _on_host(self, direction: str, peer: int, tensor: Tensor) -> Tensor:
        """gloo has no point-to-point calls for device memory."""
        if tensor.device.type == "cpu":
            return tensor
        if len(self._staging.get((direction, peer), ())) < len(tensor):
            self._staging[direction, peer] = torch.empty(len(tensor), dtype=tensor.dtype, pin_memory=True)
        return self._staging[direction, peer][: len(tensor)]

    def finish(self, pending: Pending) -> None:
        """Wait for ``pending``. Under NCCL only the stream waits. A second call does nothing."""
        while pending.requests and not self.isolated:
            request, peer = pending.requests.pop(0)
            with self.guard(peer):
                request.wait()
        while pending.landings:
            target, host = pending.landings.pop()
            target.copy_(host)

    def broadcast(self, tensors: Sequence[Tensor], source: int = 0, ranks: Ranks | None = None) -> None:
        ranks = ranks or self.world
        if self.alone(ranks):
            return
        with self.guard():
            for tensor in tensors:
                dense = tensor.contiguous()
                # As bytes, since the back ends know only some dtypes.
                dist.broadcast(dense.view(-1).view(torch.uint8), source, group=self._groups[ranks])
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

    def to_first(self, values: Iterator[Any]) -> Iterator[Any]:
        """Everyone's ``values`` on process 0. They travel one at a time, so a device never holds them all."""
        if self.rank > 0 and not self.alone():
            for value in values:
                with self.guard(0):
                    dist.send_object_list([_packed(value)], 0, use_batch=self._nccl)
            with self.guard(0):
                dist.send_object_list([None], 0, use_batch=self._nccl)
            return
        yield from values
        for peer in () if self.alone() else self.world[1:]:
            while True:
                box: list[Any] = [None]
                with self.guard(peer):
                    dist.recv_object_list(box, peer, use_batch=self._nccl)
                if box[0] is None:
                    break
                yield torch.load(io.BytesIO(box[0]), weights_only=False)


def _packed(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(standalone(value), buffer)
    return buffer.getvalue()
