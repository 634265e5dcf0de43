"""Large messages over TCP, a few pieces at a time.

A message that is sent at once fills the queue of a slow link, and the acknowledgements of the traffic in the other
direction wait behind it. gloo sends nothing until the receiver asks for it, so the receiver can keep the queue short.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

LARGEST_WHOLE = 2**19
_SMALLEST_PIECE = 60 * 1024  # with its headers, one offloaded TCP segment
_LEAST_WINDOW = 3  # with two, the link idles whenever a request waits behind the traffic in the other direction
_PIECE_SECONDS = 0.003  # shorter pieces would cost more in Python than they save


@dataclass
class Pace:
    """What a receiver knows of the link from one peer. Too long a ``round_trip`` only lengthens the queue."""

    round_trip: float
    piece: int = _SMALLEST_PIECE
    window: int = _LEAST_WINDOW
    """The pieces to ask for at a time."""
    under_way: float = 0
    """The most pieces that this message has shown to fit into a round trip."""

    def note_piece(self, seconds: float, ahead: int) -> None:
        """A piece took this long, behind ``ahead`` others."""
        self.under_way = max(self.under_way, (ahead + 1) * min(1, self.round_trip / seconds))
        self.window = max(self.window, _window_for(self.under_way))

    def note_message(self, bytes_per_second: float) -> None:
        """The window may shrink now, and a faster link gets larger pieces."""
        piece = _SMALLEST_PIECE
        while 2 * piece <= bytes_per_second * _PIECE_SECONDS:
            piece *= 2
        self.window = _window_for(self.under_way * self.piece / piece)
        self.piece = piece
        self.under_way = 0


def _window_for(pieces_in_a_round_trip: float) -> int:
    return max(_LEAST_WINDOW, 1 + round(1.5 * pieces_in_a_round_trip))


def send_pieces(message: Tensor, peer: int, group: Any, tag: int) -> None:
    dist.recv(size := torch.zeros(1, dtype=torch.int64), peer, group=group, tag=tag + 1)
    for request in [dist.isend(piece, peer, group=group, tag=tag) for piece in message.split(int(size))]:
        request.wait()  # type: ignore[union-attr]


def receive_pieces(message: Tensor, peer: int, group: Any, tag: int, pace: Pace) -> None:
    """It uses ``tag`` for the pieces, and the next one to tell the sender their size."""
    size = min(pace.piece, len(message) // 2 + 1)
    pieces = deque(message.split(size))
    arrivals = []
    asked: deque[tuple[Any, float, int]] = deque()
    dist.send(torch.tensor([size]), peer, group=group, tag=tag + 1)
    while pieces or asked:
        while pieces and len(asked) < pace.window:
            asked.append((dist.irecv(pieces.popleft(), peer, group=group, tag=tag), time.perf_counter(), len(asked)))
        request, asked_at, ahead = asked.popleft()
        request.wait()
        arrivals.append(time.perf_counter())
        if size == pace.piece and (pieces or asked):  # the last piece is shorter
            pace.note_piece(arrivals[-1] - asked_at, ahead)
    pace.note_message((len(message) - size) / max(arrivals[-1] - arrivals[0], 1e-6))


class InBackground(threading.Thread):
    """A call that is waited for like a request of torch's."""

    def __init__(self, call: Callable[[], None]) -> None:
        super().__init__(name="lightning_dopt-pieces", daemon=True)
        self._call = call
        self._error: Exception | None = None
        self.start()

    def run(self) -> None:
        try:
            self._call()
        except Exception as error:
            self._error = error

    def wait(self) -> None:
        self.join()
        if self._error is not None:
            raise self._error
