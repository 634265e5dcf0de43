"""The one way in which tensors are sent. Gradients, means, gathers and neighbours all go through a ``Channel``.

A channel knows an exchange's name and wire format. What it sends is packed in one of two ways: a ``Sum``, which the
processes add up, or ``Packets``, which they hand to each other.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lightning_dopt import _seeds
from lightning_dopt._engine.comm.swaps import Request, Swap
from lightning_dopt._engine.comm.transport import Ranks, Transport
from lightning_dopt._engine.comm.wire import Piece, bytes_of, is_ours, pieces_of
from lightning_dopt._flat import Schema
from lightning_dopt._profiling import label
from lightning_dopt.codecs import Codec


class Channel:
    """Weights travel in their own dtype, ``cast`` to another, or through a ``codec``. Buffers are never compressed."""

    def __init__(
        self,
        name: str,
        transport: Transport,
        compression: torch.dtype | Codec | None = None,
        seed: int = 0,
        device: torch.device | None = None,
    ) -> None:
        self.name = name
        self.transport = transport
        self.compression = compression
        self.device = device or transport.device
        """Where its messages are made."""
        self.decay = 1.0
        """What error feedback keeps of its error from one exchange to the next."""
        self.codec = compression if isinstance(compression, Codec) else None
        self.cast = None if isinstance(compression, Codec) else compression
        self._seed = _seeds.derive(seed, _seeds.Stream.CODEC, zlib.crc32(name.encode()))
        self._requests: list[Request] = []
        self._pieces: WeakKeyDictionary[Schema, dict[int, list[Piece]]] = WeakKeyDictionary()
        is_users = self.codec is not None and not is_ours(self.codec)
        self.encoding: Callable[[Sequence[int]], AbstractContextManager[object]] = (
            self.seeded if is_users else nullcontext
        )
        """A user's codec may draw random numbers. In here they depend on the step and some keys, and on no layout."""
        self.starting = partial(label, f"dopt::start {name}")
        """Around the packing and posting of an exchange."""
        self.waiting = partial(label, f"dopt::wait {name}")
        """Around the wait for an exchange and its unpacking."""

    def pieces(self, schema: Schema, shares: int = 1) -> list[Piece]:
        known = self._pieces.setdefault(schema, {})
        if shares not in known:
            with self.encoding([0]):
                known[shares] = pieces_of(schema.on(self.device), self.compression, shares)
        return known[shares]

    def message_bytes(self, schema: Schema) -> int:
        """Of one worker's vector."""
        return bytes_of(self.pieces(schema))

    @contextmanager
    def seeded(self, keys: Sequence[int] = ()) -> Iterator[None]:
        """Around a user's code, whose random numbers must be the same on every process."""
        with _seeds.preserved(self.device):
            _seeds.seed_globals(_seeds.derive(self._seed, self.transport.step, *keys), self.device)
            yield

    def start_sum(self, messages: Sequence[Tensor], ranks: Ranks | None = None) -> None:
        self._requests += self.transport.start_sum(messages, ranks)

    def start_swap(self, swap: Swap) -> None:
        self._requests += self.transport.start_swap(swap)

    def start_swaps(self, first: Swap, between: Callable[[], None], second: Swap) -> None:
        self._requests += self.transport.start_swaps(first, between, second)

    def wait(self) -> None:
        """For all that was started. A second call does nothing."""
        self.transport.finish(self._requests)

    def sum(self, tensor: Tensor) -> None:
        """Sum a tensor over all processes, in place and at once."""
        with self.starting():
            self.start_sum([tensor])
        with self.waiting():
            self.wait()

    def swap(self, swap: Swap) -> None:
        """At once."""
        with self.starting():
            self.start_swap(swap)
        with self.waiting():
            self.wait()
