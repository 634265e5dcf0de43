"""A sum over all workers, as an all-reduce."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.comm.transport import Ranks
from lightning_dopt._flat import chunk_width, chunks, widened


class Field(NamedTuple):
    """A flat tensor in a message: its length, the dtype that it is added up in, and the one that it travels in."""

    size: int
    summed_as: torch.dtype
    sent_as: torch.dtype

    @classmethod
    def of_weights(cls, channel: Channel, part: torch.dtype, size: int, one_term: bool = False) -> "Field":
        """A process that has only one term has nothing to add up, and so needs no wider total."""
        return cls(size, part if one_term else widened(part), channel.cast or part)


def nbytes(fields: Sequence[Field]) -> int:
    """On the wire."""
    return sum(field.size * field.sent_as.itemsize for field in fields)


class Sum:
    """Running ``totals`` of this process's terms, which travel as one all-reduce for each dtype on the wire.

    The messages share the totals' memory wherever they can.
    """

    def __init__(self, channel: Channel, fields: Sequence[Field]) -> None:
        self._channel, self._device = channel, channel.device
        self._width = chunk_width(self._device, sum(field.size for field in fields), copies=2)
        self._scratch: dict[torch.dtype, Tensor] = {}
        self._messages: list[Tensor] = []
        places: dict[int, tuple[Tensor, Tensor]] = {}
        for dtype in dict.fromkeys(field.sent_as for field in fields):
            together = {index: field for index, field in enumerate(fields) if field.sent_as == dtype}
            places |= zip(together, self._lay_out_message(list(together.values())), strict=True)
        self.totals = [places[index][0] for index in range(len(fields))]
        self._converted = [(total, place) for total, place in places.values() if total is not place]
        self._sent = False

    def _lay_out_message(self, fields: list[Field]) -> list[tuple[Tensor, Tensor]]:
        """Each field's total, and its place in the message."""
        size, summed_as, sent_as = fields[0]
        if len(fields) == 1 and summed_as.itemsize >= sent_as.itemsize:
            total = torch.zeros(size, dtype=summed_as, device=self._device)
            self._messages.append(total if summed_as == sent_as else total.view(sent_as)[:size])
            return [(total, self._messages[-1])]
        sizes = [field.size for field in fields]
        self._messages.append(torch.zeros(sum(sizes), dtype=sent_as, device=self._device))
        return [
            (place if field.summed_as == sent_as else torch.zeros_like(place, dtype=field.summed_as), place)
            for field, place in zip(fields, self._messages[-1].split(sizes), strict=True)
        ]

    def clear(self) -> None:
        for total in self.totals:
            total.zero_()

    def add(self, index: int, term: Tensor, origin: Tensor | None, share: float, compress: bool) -> None:
        """Add ``share`` of ``term − origin`` to a total, a chunk at a time. ``term`` may have several rows."""
        total, cast = self.totals[index], self._channel.cast if compress else None
        wide = widened(total.dtype)
        if term.dim() > 1:
            for chunk in chunks(len(total), max(1024, self._width // len(term))):
                rows = term[:, chunk] if origin is None else term[:, chunk].to(wide) - origin[chunk]
                total[chunk].add_(rows.sum(0, dtype=wide), alpha=share)
            return
        if origin is None and cast is None and term.dtype == total.dtype == wide and term.device == total.device:
            total.add_(term, alpha=share)
            return
        for chunk in chunks(len(total), self._width):
            piece = self._through(wide, term[chunk])
            if origin is not None:
                piece.sub_(origin[chunk].to(self._device))
            if cast is not None:
                piece.copy_(self._through(cast, piece))
            total[chunk].add_(piece, alpha=share)

    def round_(self, tensor: Tensor) -> None:
        """Keep of a flat tensor what the channel's cast keeps."""
        for chunk in chunks(len(tensor), self._width):
            tensor[chunk] = self._through(self._channel.cast or tensor.dtype, tensor[chunk])

    def _through(self, dtype: torch.dtype, chunk: Tensor) -> Tensor:
        if dtype not in self._scratch or len(self._scratch[dtype]) < len(chunk):
            self._scratch[dtype] = torch.empty(len(chunk), dtype=dtype, device=self._device)
        return self._scratch[dtype][: len(chunk)].copy_(chunk)

    def start(self, ranks: Ranks) -> None:
        self._sent = not self._channel.transport.alone(ranks)
        if self._sent:
            # A message in its total's memory fills up from the front, behind the reading.
            for total, place in self._converted:
                for chunk in chunks(len(total), self._width):
                    place[chunk] = self._through(place.dtype, total[chunk])
            self._channel.start_sum(self._messages, ranks)

    def finish(self) -> None:
        """Wait, and leave the sums over the processes in ``totals``."""
        self._channel.wait()
        for total, place in self._converted if self._sent else ():
            for chunk in reversed(list(chunks(len(total), self._width))):
                total[chunk] = self._through(place.dtype, place[chunk])
        self._sent = False
