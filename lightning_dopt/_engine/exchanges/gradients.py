"""The mean gradient of a group, reduced bucket by bucket while the last backward pass runs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lightning_dopt._engine.comm.channel import Channel, Sum
from lightning_dopt._engine.comm.transport import Ranks
from lightning_dopt._flat import Schema

_SMALLEST_BUCKET, _LARGEST_BUCKET = 2**19, 25 * 2**20


@dataclass
class _Bucket:
    members: list[int]
    sum: Sum


class GradientMean:
    """``begin``, then ``add`` each local member's gradients, then ``finish``.

    Buckets leave in a fixed order whatever the order of the backward pass, so unused parameters and skipped steps
    need no agreement. The last bucket also says which parameters any member used, and carries the loss.
    """

    def __init__(self, channel: Channel, schema: Schema, parameters: Sequence[Tensor]) -> None:
        self.schema, self._channel, self._transport, self._parameters = schema, channel, channel.transport, parameters
        size = min(max(schema.nbytes // 8, _SMALLEST_BUCKET), _LARGEST_BUCKET)
        runs: list[list[int]] = []
        for index in reversed(range(len(parameters))):
            entry, head = schema.entries[index], schema.entries[runs[-1][0]] if runs else None
            if head is None or head.part != entry.part or (head.stop - entry.stop) * head.part.itemsize >= size:
                runs.append([])
            runs[-1].append(index)

        self._buckets: list[_Bucket] = []
        self._views: dict[int, Tensor] = {}
        for members in runs:
            first, last = schema.entries[members[-1]], schema.entries[members[0]]
            tail = len(parameters) + 2 if members is runs[-1] else 0
            bucket = Sum(channel, [channel.weight_field(first.part, last.stop - first.start + tail)])
            self._buckets.append(_Bucket(members, bucket))
            [total] = bucket.totals
            for index in members:
                entry = schema.entries[index]
                self._views[index] = entry.shaped(total[entry.start - first.start : entry.stop - first.start])
        self._tail = self._buckets[-1].sum.totals[0][-len(parameters) - 2 :]
        self._expected: Counter[int] = Counter()
        self._counting = True
        self.begin((self._transport.rank,), 1)

    def begin(self, ranks: Ranks, members: int) -> None:
        self._ranks, self._share = ranks, 1 / members
        self._used: set[int] = set()
        self._taken: set[int] = set()
        self._losses: list[Tensor] = []
        self._sent = 0

    def add(self, gradients: Sequence[Tensor | None], loss: Tensor | None) -> None:
        """Add one member's gradients, but for those already sent during its backward pass."""
        for index, gradient in enumerate(gradients):
            if gradient is not None and index not in self._taken:
                self._add(index, gradient)
        if loss is not None:
            self._losses.append(loss.detach().reshape(()))

    def _add(self, index: int, gradient: Tensor) -> None:
        view = self._views[index]
        gradient = gradient.detach().to_dense()
        gradient = gradient if gradient.is_complex() else self._channel.compressed(gradient)
        if index in self._used:
            view.add_(gradient, alpha=self._share)
        elif gradient.dtype == view.dtype:
            torch.mul(gradient, self._share, out=view)
        else:
            view.copy_(gradient).mul_(self._share)
        self._used.add(index)

    @contextmanager
    def overlapping(self) -> Iterator[None]:
        """Around the last local backward pass: send each bucket as soon as its gradients are final.

        Reentrant checkpointing may accumulate into a parameter several times, so the first pass only counts.
        """
        if self._transport.alone(self._ranks) or len(self._buckets) == 1:
            yield
            return
        seen: Counter[int] = Counter()

        def arrived(index: int, _: Tensor) -> None:
            if index in self._taken:
                raise RuntimeError(
                    f"The gradient of {self.schema.names[index]} grew after it was sent. With activation"
                    " checkpointing, pass `use_reentrant=False`."
                )
            seen[index] += 1
            while not self._counting and self._sent < len(self._buckets) - 1:
                members = self._buckets[self._sent].members
                if any(seen[member] < max(1, self._expected[member]) for member in members):
                    return
                for member in members:
                    self._add(member, self._parameters[member].grad)  # type: ignore[arg-type]
                self._taken.update(members)
                self._send_next()

        handles = [
            parameter.register_post_accumulate_grad_hook(partial(arrived, index))
            for index, parameter in enumerate(self._parameters)
            if parameter.requires_grad
        ]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()
        self._expected, self._counting = self._expected | seen, False

    def _send_next(self) -> None:
        bucket = self._buckets[self._sent]
        with self._channel.starting():
            for index in bucket.members:
                if index not in self._used:
                    self._views[index].zero_()
            bucket.sum.start(self._ranks)
        self._sent += 1

    def finish(self) -> tuple[list[Tensor | None], Tensor | None]:
        """The mean gradients and loss. A gradient that no member had is None, and so is the loss."""
        count = len(self._parameters)
        loss = torch.stack(self._losses).sum() * self._share if self._losses else None
        if not self._transport.alone(self._ranks):
            flags = [*(index in self._used for index in range(count)), loss is not None]
            self._tail[:-1].fill_(1) if all(flags) else self._tail[:-1].copy_(torch.tensor(flags))
            self._tail[-1] = 0 if loss is None else loss
            while self._sent < len(self._buckets):
                self._send_next()
            with self._channel.waiting():
                for bucket in self._buckets:
                    bucket.sum.finish()
            # Only a process that lacks a gradient has to ask the device whether another process had it.
            if not all(flags):
                flags = self._tail[:-1].tolist()
                self._used = {index for index in range(count) if flags[index]}
            loss = self._tail[-1].clone() if flags[-1] else None
        gradients = [
            self._views[index].to(parameter.dtype) if index in self._used else None
            for index, parameter in enumerate(self._parameters)
        ]
        return gradients, loss
