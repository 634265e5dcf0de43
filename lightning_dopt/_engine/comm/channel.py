"""The one way in which tensors are sent. Gradients, means, gathers and neighbours all go through a ``Channel``.

A channel knows an exchange's name and wire format. What it sends is packed in one of two ways: a ``Sum``, which the
processes add up, or ``Packets``, which they hand to each other.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_dopt._engine.comm.transport import Pending, Ranks, Transport
from lightning_dopt._engine.profiling import label
from lightning_dopt._flat import Schema, aligned, chunk_width, chunks, widened


class Field(NamedTuple):
    """A flat tensor in a message: its length, the dtype that it is added up in, and the one that it travels in."""

    size: int
    summed_as: torch.dtype
    sent_as: torch.dtype


class Channel:
    """``wire`` is the dtype that weights travel in, or None for their own. Buffers are never compressed."""

    def __init__(self, name: str, transport: Transport, wire: torch.dtype | None = None) -> None:
        self.name, self.transport, self.wire = name, transport, wire
        self._pending: list[Pending] = []

    def weight_fields(self, schema: Schema) -> list[Field]:
        return [self.weight_field(part, size) for part, size in schema.sizes.items()]

    def weight_field(self, dtype: torch.dtype, size: int) -> Field:
        return Field(size, widened(dtype), self.wire or dtype)

    def compressed(self, tensor: Tensor) -> Tensor:
        """What the wire keeps of ``tensor``. It applies between the workers of one process too."""
        if self.wire is None:
            return tensor
        if tensor.is_complex():
            return torch.view_as_complex(torch.view_as_real(tensor).to(self.wire).to(tensor.real.dtype))
        return tensor.to(self.wire)

    def starting(self) -> AbstractContextManager[None]:
        """Around the packing and posting of an exchange."""
        return label(f"start {self.name}")

    def waiting(self) -> AbstractContextManager[None]:
        """Around the wait for an exchange and its unpacking."""
        return label(f"wait {self.name}")

    def start_sum(self, messages: Sequence[Tensor], ranks: Ranks | None = None) -> None:
        self._pending.append(self.transport.start_sum(messages, ranks))

    def start_swap(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> None:
        self._pending.append(self.transport.start_swap(sends, receives))

    def wait(self) -> None:
        """For all that was started. A second call does nothing."""
        while self._pending:
            self.transport.finish(self._pending.pop(0))

    def sum(self, tensor: Tensor) -> None:
        """Sum a tensor over all processes, in place and at once."""
        with self.starting():
            self.start_sum([tensor])
        with self.waiting():
            self.wait()


def nbytes(fields: Sequence[Field]) -> int:
    """On the wire."""
    return sum(field.size * field.sent_as.itemsize for field in fields)


class Sum:
    """Running ``totals`` of this process's terms, which travel as one all-reduce for each dtype on the wire.

    It allocates at its first use, and never again.
    """

    def __init__(self, channel: Channel, fields: Sequence[Field]) -> None:
        self._channel, self._fields, self._device = channel, fields, channel.transport.device
        self.totals = [torch.zeros(field.size, dtype=field.summed_as, device=self._device) for field in fields]
        self._width = min(chunk_width(self._device), max([1, *(field.size for field in fields)]))
        self._scratch: dict[torch.dtype, Tensor] = {}
        self._messages: list[Tensor] = []
        self._places: list[tuple[Tensor, Tensor]] = []
        """Each total that does not travel as it is, with its place in a message."""
        self._sent = False

    def clear(self) -> None:
        for total in self.totals:
            total.zero_()

    def add(self, index: int, term: Tensor, origin: Tensor | None, share: float, compress: bool) -> None:
        """Add ``share`` of ``term − origin`` to a total, a chunk at a time."""
        total, wire = self.totals[index], self._channel.wire if compress else None
        if origin is None and wire is None and term.dtype == total.dtype:
            total.add_(term, alpha=share)
            return
        for chunk in chunks(len(total), self._width):
            piece = self._through(total.dtype, term[chunk])
            if origin is not None:
                piece.sub_(origin[chunk])
            if wire is not None:
                piece.copy_(self._through(wire, piece))
            total[chunk].add_(piece, alpha=share)

    def _through(self, dtype: torch.dtype, chunk: Tensor) -> Tensor:
        if dtype not in self._scratch:
            self._scratch[dtype] = torch.empty(self._width, dtype=dtype, device=self._device)
        return self._scratch[dtype][: len(chunk)].copy_(chunk)

    def _lay_out_messages(self) -> None:
        for dtype in dict.fromkeys(field.sent_as for field in self._fields):
            totals = [total for total, field in zip(self.totals, self._fields, strict=True) if field.sent_as == dtype]
            if len(totals) == 1 and totals[0].dtype == dtype:
                self._messages += totals
                continue
            sizes = [len(total) for total in totals]
            self._messages.append(torch.empty(sum(sizes), dtype=dtype, device=self._device))
            self._places += zip(totals, self._messages[-1].split(sizes), strict=True)

    def start(self, ranks: Ranks) -> None:
        self._sent = not self._channel.transport.alone(ranks)
        if self._sent:
            if not self._messages:
                self._lay_out_messages()
            for total, place in self._places:
                place.copy_(total)
            self._channel.start_sum(self._messages, ranks)

    def finish(self) -> None:
        """Wait, and leave the sums over the processes in ``totals``."""
        self._channel.wait()
        for total, place in self._places if self._sent else ():
            total.copy_(place)
        self._sent = False


class Packets:
    """``count`` rows of ``bytes``, each one worker's message. ``fields[row]`` are its tensors in their wire format."""

    def __init__(self, channel: Channel, fields: Sequence[Field], count: int) -> None:
        sizes = [aligned(field.size * field.sent_as.itemsize) for field in fields]
        self.bytes = torch.zeros(count, sum(sizes), dtype=torch.uint8, device=channel.transport.device)
        self.fields = [
            [raw.view(field.sent_as)[: field.size] for raw, field in zip(row.split(sizes), fields, strict=True)]
            if fields
            else []
            for row in self.bytes
        ]

    def pack(self, row: int, tensors: Sequence[Tensor]) -> None:
        for field, tensor in zip(self.fields[row], tensors, strict=True):
            field.copy_(tensor)

    def message(self, first: int, count: int) -> Tensor:
        return self.bytes[first : first + count].view(-1)
