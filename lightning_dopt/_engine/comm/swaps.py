"""Messages between pairs of processes, as NCCL needs them and as gloo does."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_dopt._engine.comm.pacing import LARGEST_WHOLE, InBackground, Pace, receive_pieces, send_pieces

Request = tuple[Any, int | None]
"""Something to wait for, with its peer where there is one."""


@dataclass(frozen=True)
class Swap:
    """One message of bytes to and from each given process. The tensors must be left alone until it has finished."""

    sends: Mapping[int, Tensor]
    receives: Mapping[int, Tensor]

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.sends.values(), *self.receives.values()]


def sum_as_swaps(tensor: Tensor, rank: int, ranks: Sequence[int]) -> tuple[Swap, Callable[[], None], Swap]:
    """Each process sums a share and hands it round. That takes two round trips, where gloo's ring takes 2(n − 1)."""
    shares = dict(zip(ranks, tensor.view(-1).tensor_split(len(ranks)), strict=True))
    own = shares.pop(rank)
    terms = {peer: torch.empty_like(own) for peer in shares}

    def add() -> None:
        for term in terms.values():
            own.add_(term)

    first = Swap(as_bytes(shares), as_bytes(terms))
    return first, add, Swap(as_bytes(dict.fromkeys(shares, own)), as_bytes(shares))


def as_bytes(tensors: Mapping[int, Tensor]) -> dict[int, Tensor]:
    """Those that are not empty, as messages."""
    return {rank: tensor.view(-1).view(torch.uint8) for rank, tensor in tensors.items() if tensor.numel()}


def post_batch(swap: Swap) -> list[Request]:
    """For NCCL: one batch, so that no send waits for a receive queued behind it. The group has been used by then."""
    batch = [dist.P2POp(dist.irecv, tensor, peer) for peer, tensor in sorted(swap.receives.items())]
    batch += [dist.P2POp(dist.isend, tensor, peer) for peer, tensor in sorted(swap.sends.items())]
    return [(request, None) for request in dist.batch_isend_irecv(batch)] if batch else []


@dataclass
class _Landing:
    """A message for a device, which arrives on the host."""

    request: Any
    host: Tensor
    target: Tensor

    def wait(self) -> None:
        self.request.wait()
        self.target.copy_(self.host)


class TaggedSwaps:
    """For gloo, which has no point-to-point calls for device memory. Large messages are paced, but not to far
    peers, where asking for each piece would cost more round trips than it saves.

    Threads post their messages in no fixed order, so both ends number the messages between them.
    """

    def __init__(self, group: Any, explaining: Callable[[int], AbstractContextManager[None]]) -> None:
        self._group = group
        self._explaining = explaining
        self._counts: Counter[tuple[str, int]] = Counter()
        self._paces: dict[int, Pace] = {}
        self.round_trip = 0.0
        self.is_far = False

    def numbered(self, swap: Swap) -> Callable[[], list[Request]]:
        """Returns the call that posts ``swap``, which any thread may make later."""
        posts = [
            (peer, partial(start, tensor, peer, self._next_tag(direction, peer)))
            for direction, start, tensors in (("in", self._receive, swap.receives), ("out", self._send, swap.sends))
            for peer, tensor in sorted(tensors.items())
        ]

        def post() -> list[Request]:
            requests: list[Request] = []
            for peer, start in posts:
                with self._explaining(peer):
                    requests.append((start(), peer))
            return requests

        return post

    def _next_tag(self, direction: str, peer: int) -> int:
        self._counts[direction, peer] += 1
        return 2 + 2 * (self._counts[direction, peer] % 2**29)

    def _receive(self, message: Tensor, peer: int, tag: int) -> Any:
        host = _room_on_host(message)
        if self.is_far or len(host) <= LARGEST_WHOLE:
            request: Any = dist.irecv(host, peer, group=self._group, tag=tag)
        else:
            pace = self._paces.setdefault(peer, Pace(self.round_trip))
            request = InBackground(partial(receive_pieces, host, peer, self._group, tag, pace))
        return request if host is message else _Landing(request, host, message)

    def _send(self, message: Tensor, peer: int, tag: int) -> Any:
        host = _room_on_host(message)
        if host is not message:
            host.copy_(message)
        if self.is_far or len(host) <= LARGEST_WHOLE:
            return dist.isend(host, peer, group=self._group, tag=tag)
        return InBackground(partial(send_pieces, host, peer, self._group, tag))


def _room_on_host(message: Tensor) -> Tensor:
    """torch keeps pinned memory that is freed, so asking for it again is cheap."""
    return message if message.is_cpu else torch.empty(len(message), dtype=message.dtype, pin_memory=True)
