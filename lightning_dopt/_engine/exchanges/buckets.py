"""Some of a model's gradients, which travel together."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.comm.coded import CodedSum, Senders
from lightning_dopt._engine.comm.sums import Field, Sum
from lightning_dopt._engine.comm.transport import Ranks
from lightning_dopt._flat import Schema, widened
from lightning_dopt._stacks import in_layout, stack_of_row, stacked
from lightning_dopt.vector import Vector


@dataclass(frozen=True)
class Members:
    """The workers whose gradients are averaged."""

    senders: Senders
    errors: Mapping[int, Vector]
    """Under a codec, what each local member has yet to send."""
    scale: Tensor | None
    """Under a codec, the loss scale, which the errors are free of."""

    @property
    def ranks(self) -> Ranks:
        return tuple(self.senders)

    @property
    def share(self) -> float:
        return 1 / sum(map(len, self.senders.values()))


class Bucket(Protocol):
    entries: Sequence[int]
    views: dict[int, Tensor]
    """After :meth:`finish`, the mean gradient of each entry."""

    def begin(self, members: Members) -> None: ...

    def add(self, worker: int, gradients: Mapping[int, Tensor]) -> None: ...

    def add_rows(self, workers: Sequence[int], gradients: Mapping[int, Tensor]) -> None:
        """The gradients have a row for each of ``workers``."""

    def start(self) -> None: ...

    def finish(self, used: Collection[int]) -> None:
        """``used`` are the entries for which any member, in any process, had a gradient."""


class PlainBucket:
    """An all-reduce. ``tail`` is room for some more numbers behind the gradients."""

    def __init__(self, channel: Channel, schema: Schema, entries: Sequence[int], tail: int = 0) -> None:
        self.entries = entries
        self._cast = channel.cast
        first, last = (schema.entries[entries[-1]], schema.entries[entries[0]]) if entries else (None, None)
        start, size = (first.start, last.stop - first.start) if first and last else (0, 0)
        part = first.part if first else widened(schema.entries[0].part)
        self._sum = Sum(channel, [Field.of_weights(channel, part, size + tail)])
        [total] = self._sum.totals
        places = {index: schema.entries[index] for index in entries}
        self.views = {index: e.shaped(total[e.start - start : e.stop - start]) for index, e in places.items()}
        self.tail = total[size:]

    def begin(self, members: Members) -> None:
        self._ranks = members.ranks
        self._share = members.share
        self._filled = set[int]()

    def add(self, worker: int, gradients: Mapping[int, Tensor]) -> None:
        for index, gradient in gradients.items():
            self._add(index, self._rounded(gradient))

    def add_rows(self, workers: Sequence[int], gradients: Mapping[int, Tensor]) -> None:
        for index, rows in gradients.items():
            self._add(index, self._rounded(rows).sum(0, dtype=self.views[index].dtype))

    def _rounded(self, gradient: Tensor) -> Tensor:
        return gradient if self._cast is None or gradient.is_complex() else gradient.to(self._cast)

    def _add(self, index: int, gradient: Tensor) -> None:
        view = self.views[index]
        if index in self._filled:
            view.add_(gradient, alpha=self._share)
        elif gradient.dtype == view.dtype:
            torch.mul(gradient, self._share, out=view)
        else:
            view.copy_(gradient).mul_(self._share)
        self._filled.add(index)

    def start(self) -> None:
        for index in self.views.keys() - self._filled:
            self.views[index].zero_()
        self._sum.start(self._ranks)

    def finish(self, used: Collection[int]) -> None:
        self._sum.finish()


class CodedBucket:
    """Each member's gradients through a codec, with error feedback. A gradient that it lacks counts as zero."""

    def __init__(self, channel: Channel, schema: Schema, entries: Sequence[int]) -> None:
        self.entries = entries
        self._channel = channel
        self._names = {index: schema.names[index] for index in entries}
        self._schema = schema.only(set(self._names.values()))
        self._sum = CodedSum(channel, self._schema, channel.transport.world, key=entries[0])
        self._room = Vector.flat(self._schema)
        self.views = {index: self._room.named[name] for index, name in self._names.items()}

    def begin(self, members: Members) -> None:
        self._members = members
        self._sum.begin(members.senders)

    def add(self, worker: int, gradients: Mapping[int, Tensor]) -> None:
        self._add([worker], [self._room.zero_()], self._room, gradients)

    def add_rows(self, workers: Sequence[int], gradients: Mapping[int, Tensor]) -> None:
        rooms = stacked(self._schema, len(workers))
        self._add(workers, rooms, stack_of_row(rooms[0]), gradients)

    def _add(self, workers: Sequence[int], rooms: list[Vector], whole: Vector, gradients: Mapping[int, Tensor]) -> None:
        members = self._members
        for index, gradient in gradients.items():
            whole.named[self._names[index]].copy_(gradient)
        [flat] = whole.tensors
        shares: list[float] | Tensor = [members.share] * len(workers)
        if members.scale is not None:
            # The scaler must see an overflow, even if a user's codec would clip it away.
            shares = flat.div_(members.scale).sum(-1, dtype=widened(flat.dtype)).double() * 0 + members.share
        self._sum.add(workers, rooms, None, shares, [in_layout(members.errors[k], self._schema) for k in workers])

    def start(self) -> None:
        self._sum.start()

    def finish(self, used: Collection[int]) -> None:
        """A weight for which nobody had a gradient gets none, so the errors that were sent for it are still owed."""
        unused = [name for index, name in self._names.items() if index not in used]
        if unused:
            for worker, error in self._members.errors.items():
                error.only(unused).add_(self._sum.sent_by(worker))
        self._sum.finish(self._room)
        if self._members.scale is not None:
            self._room.mul_(self._members.scale)
