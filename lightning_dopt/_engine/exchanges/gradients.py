"""The mean gradient of a group, reduced bucket by bucket while the last backward pass runs."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.exchanges.buckets import Bucket, CodedBucket, Members, PlainBucket
from lightning_dopt._flat import Schema
from lightning_dopt._stacks import are_finite
from lightning_dopt.vector import Vector

_SMALLEST_BUCKET = 2**19
_LARGEST_BUCKET = 25 * 2**20


def _runs_of(schema: Schema) -> list[list[int]]:
    """The entries of each bucket, in the order of a backward pass."""
    size = min(max(schema.nbytes // 8, _SMALLEST_BUCKET), _LARGEST_BUCKET)
    runs: list[list[int]] = []
    for index in reversed(range(len(schema.entries))):
        entry = schema.entries[index]
        head = schema.entries[runs[-1][0]] if runs else None
        if head is None or head.part != entry.part or (head.stop - entry.stop) * head.part.itemsize >= size:
            runs.append([])
        runs[-1].append(index)
    return runs


class _OpaqueHook:
    """A hook of ours on a weight. It has no ``__dict__``, so the search for the module's state does not look inside."""

    __slots__ = ("_call",)

    def __init__(self, call: Callable[[Tensor], None]) -> None:
        self._call = call

    def __call__(self, weight: Tensor) -> None:
        self._call(weight)


class GradientMean:
    """``begin``, then ``add`` each local member's gradients, then ``finish``.

    Buckets leave in a fixed order whatever the order of the backward pass, so unused parameters and skipped steps
    need no agreement. The last bucket also says which parameters any member used, and carries the loss.
    """

    def __init__(self, channel: Channel, schema: Schema, parameters: Sequence[Tensor]) -> None:
        self.schema = schema
        self._channel = channel
        self._transport = channel.transport
        self._parameters = parameters
        runs = _runs_of(schema)
        if channel.codec is None:
            self._buckets: list[Bucket] = [PlainBucket(channel, schema, run) for run in runs[:-1]]
        else:
            self._buckets = [CodedBucket(channel, schema, run) for run in runs]
        self._last = PlainBucket(channel, schema, [] if channel.codec else runs[-1], tail=len(parameters) + 2)
        self._buckets.append(self._last)
        self._expected: Counter[int] = Counter()
        self._counting = True

    def begin(self, members: Members) -> None:
        self._members = members
        self._used: set[int] = set()
        self._losses: list[Tensor] = []
        self._sent = 0
        self._errors_before = [error.clone() for error in members.errors.values()] if members.scale is not None else []
        for bucket in self._buckets:
            bucket.begin(members)

    def add(self, worker: int, gradients: Sequence[Tensor | None], loss: Tensor | None) -> None:
        """Add one member's gradients, but for those already sent during its backward pass."""
        for bucket in self._buckets[self._sent :]:
            self._add(bucket, worker, {index: gradients[index] for index in bucket.entries})
        if loss is not None:
            self._losses.append(loss.detach().reshape(1).clone())

    @torch.no_grad()
    def add_rows(self, workers: Sequence[int], gradients: Sequence[Tensor | None], losses: Tensor | None) -> None:
        """As :meth:`add`, with a row for each of several members."""
        for bucket in self._buckets:
            own = {index: rows for index in bucket.entries if (rows := gradients[index]) is not None}
            self._used.update(own)
            bucket.add_rows(workers, own)
        if losses is not None:
            self._losses.append(losses.detach().reshape(-1))

    @torch.no_grad()
    def _add(self, bucket: Bucket, worker: int, gradients: Mapping[int, Tensor | None]) -> None:
        dense = {index: each.detach().to_dense() for index, each in gradients.items() if each is not None}
        self._used.update(dense)
        bucket.add(worker, dense)

    @contextmanager
    def overlapping(self, worker: int) -> Iterator[None]:
        """Around the last local backward pass: send each bucket as soon as its gradients are final.

        Reentrant checkpointing may accumulate into a parameter several times, so the first pass only counts.
        """
        if self._transport.alone(self._members.ranks) or len(self._buckets) == 1:
            yield
            return
        seen: Counter[int] = Counter()
        taken: set[int] = set()

        def arrived(index: int, _: Tensor) -> None:
            if index in taken:
                raise RuntimeError(
                    f"The gradient of {self.schema.names[index]} grew after it was sent. With activation"
                    " checkpointing, pass `use_reentrant=False`."
                )
            seen[index] += 1
            while not self._counting and self._sent < len(self._buckets) - 1:
                bucket = self._buckets[self._sent]
                if any(seen[entry] < max(1, self._expected[entry]) for entry in bucket.entries):
                    return
                self._add(bucket, worker, {entry: self._parameters[entry].grad for entry in bucket.entries})
                taken.update(bucket.entries)
                self._send_next()

        handles = [
            parameter.register_post_accumulate_grad_hook(_OpaqueHook(partial(arrived, index)))
            for index, parameter in enumerate(self._parameters)
            if parameter.requires_grad
        ]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()
        self._expected = self._expected | seen
        self._counting = False

    def _send_next(self) -> None:
        with self._channel.starting():
            self._buckets[self._sent].start()
        self._sent += 1

    @torch.no_grad()
    def finish(self) -> tuple[list[Tensor | None], Tensor | None]:
        """The mean gradients and loss. A gradient that no member had is None, and so is the loss."""
        count = len(self._parameters)
        tail = self._last.tail
        alone = self._transport.alone(self._members.ranks)
        loss = torch.cat(self._losses).sum() * self._members.share if self._losses else None
        flags = [*(index in self._used for index in range(count)), loss is not None]
        if not alone:
            if all(flags):
                tail[:-1].fill_(1)
            else:
                tail[:-1].copy_(torch.tensor(flags))
            tail[-1].fill_(0 if loss is None else loss)
        while self._sent < len(self._buckets):
            self._send_next()
        with self._channel.waiting():
            self._last.finish(self._used)
            if not alone:
                # Only a process that lacks a gradient has to ask the device whether another process had it.
                flags = flags if all(flags) else tail[:-1].tolist()
                self._used = {index for index in range(count) if flags[index]}
                loss = tail[-1].clone() if flags[-1] else None
            for bucket in self._buckets[:-1]:
                bucket.finish(self._used)
        means = {index: view for bucket in self._buckets for index, view in bucket.views.items()}
        gradients = [means[i].to(p.dtype) if i in self._used else None for i, p in enumerate(self._parameters)]
        if self._errors_before:
            self._undo_feedback_on_overflow(Vector({str(i): g for i, g in enumerate(gradients) if g is not None}))
        return gradients, loss

    def _undo_feedback_on_overflow(self, gradients: Vector) -> None:
        """The scaler skips such a step, so nothing of it may linger."""
        finite = are_finite([gradients], self._channel.device)[0]
        for error in self._members.errors.values():
            for now, before in zip(error.tensors, self._errors_before.pop(0).tensors, strict=True):
                torch.where(finite, now, before, out=now)
