"""The link between sites: a mean's term goes into a post, and its result comes from the posts of a round."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.comm.layout import Layout
from lightning_dopt._engine.comm.link import ModelSum, Term, Total
from lightning_dopt._engine.comm.process_link import ProcessLink
from lightning_dopt._engine.comm.wire import Arrangement
from lightning_dopt._engine.sites.posts import Shape, formats_of
from lightning_dopt._flat import Schema, widened
from lightning_dopt._plain import CPU
from lightning_dopt.vector import Vector


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _only_rounds(name: str) -> RuntimeError:
    return RuntimeError(f"The exchange {name!r} would not reach the other sites. With `sites`, only rounds do.")


class Fragment:
    """One mean's part in posts. Tensors are encoded whole and one at a time, so that sites of any layout agree.

    Until a post is known to have counted, the change and the new error wait on the host.
    """

    def __init__(self, channel: Channel, weights: Schema, buffers: Schema, errors: Sequence[Vector] | None) -> None:
        self._channel = channel
        self._transport = channel.transport
        self._weights = weights
        self._buffers = buffers
        self._error = None if errors is None else errors[0]
        self._change: Vector | None = None
        self._new_error: Vector | None = None
        self.content: dict[str, Any] | None = None
        """What is to be posted, in the site's first process."""

    def _wholes(self) -> list[tuple[str, Tensor]]:
        """For each weight, a tensor of its whole shape that takes no memory."""
        zeros = {part: torch.zeros((), dtype=part, device=self._transport.device) for part in self._weights.sizes}
        shapes = ((e, (*e.shape, 2) if e.dtype.is_complex else e.shape) for e in self._weights.whole.entries)
        return [(entry.name, zeros[entry.part].expand(shape)) for entry, shape in shapes]

    def _encoded(self, values: Tensor) -> Sequence[Tensor]:
        codec = self._channel.codec
        if codec is None or not values.numel():
            return [values.to(self._channel.cast or values.dtype)]
        return codec.encode(values.clone(memory_format=torch.contiguous_format))

    def _decoded(self, parts: Sequence[Tensor], like: Tensor) -> Tensor:
        codec = self._channel.codec
        parts = [part.to(like.device, copy=codec is not None) for part in parts]
        return parts[0] if codec is None or not like.numel() else codec.decode(parts, like.contiguous())

    def shape(self, buffers: Vector) -> Shape:
        with self._channel.encoding([0]):
            weights = [formats_of(self._encoded(like)) for _, like in self._wholes()]
        own = [buffers.named[name] for name in self._buffers.names]
        return Shape(weights, formats_of(own), allows_nan=any(bool(each.isnan().any()) for each in own))

    @property
    def is_prepared(self) -> bool:
        return self._change is not None

    def prepare(self, vector: Vector, origin: Vector | None, buffers: Vector, posts: bool) -> None:
        """All processes that hold a shard must call it. Only if it ``posts`` is the change encoded."""
        self._change = Vector.flat(self._weights.on(CPU))
        self._new_error = Vector.flat(self._weights.on(CPU)) if posts and self._error is not None else None
        encoded = []
        with self._channel.encoding([0]):
            for name in self._weights.names:
                values = vector.named[name].to(self._transport.device)
                values = values if origin is None else values - origin.named[name].to(values.device)
                self._change.named[name].copy_(values)
                if posts:
                    encoded.append(self._encode(name, values))
        if posts and self._transport.rank == 0:
            own = [buffers.named[name].to(CPU, copy=True) for name in self._buffers.names]
            self.content = {"weights": encoded, "buffers": own}

    def _encode(self, name: str, values: Tensor) -> list[Tensor]:
        if self._error is not None:
            values = torch.add(values, self._error.named[name].to(values.device), alpha=self._channel.decay)
        cut = self._weights.cuts.get(name)
        whole = _real(values if cut is None else cut.spread(values).full_tensor())
        parts = self._encoded(whole)
        if self._new_error is not None:
            error = (whole - self._decoded(parts, whole)).nan_to_num_(0, 0, 0)
            _real(self._new_error.named[name]).copy_(error if cut is None else cut.own_rows(error))
        return [part.to(CPU, copy=True) for part in parts] if self._transport.rank == 0 else []

    def combine(self, contents: Sequence[dict[str, Any]], shares: Sequence[float]) -> tuple[Vector, Vector]:
        """The mean of the members' changes, and of their buffers. Only the first process has the ``contents``."""
        mean = Vector.flat(self._weights)
        with self._channel.encoding([0]):
            for index, (name, like) in enumerate(self._wholes()):
                total = torch.zeros(like.shape, dtype=widened(like.dtype), device=like.device)
                for content, share in zip(contents, shares, strict=True):
                    total.add_(self._decoded(content["weights"][index], like), alpha=share)
                if self._weights.cuts:
                    self._transport.broadcast([total])
                cut = self._weights.cuts.get(name)
                _real(mean.named[name]).copy_(total if cut is None else cut.own_rows(total))
        buffers = Vector.flat(self._buffers.on(self._channel.device))
        for index, name in enumerate(self._buffers.names if contents else []):
            first, *others = (content["buffers"][index] for content in contents)
            are_equal = not first.is_floating_point() or all(torch.equal(first, other) for other in others)
            terms = (each.double() * share for each, share in zip([first, *others], shares, strict=True))
            buffers.named[name].copy_(first if are_equal else sum(terms, torch.zeros(())))
        return mean, buffers

    def part_of(self, buffers: Vector) -> Vector:
        return Vector.flat(self._buffers.on(self._channel.device)).copy_(buffers)

    def settle(self, has_counted: bool, keeps_work: bool) -> Vector | None:
        """Returns the change that the site is to keep, because it has not counted."""
        change, new_error = self._change, self._new_error
        self._change = self._new_error = self.content = None
        if has_counted and self._error is not None and new_error is not None:
            self._error.copy_(new_error)
        if has_counted or not keeps_work:
            return None
        kept = Vector.flat(self._weights)
        return kept if change is None else kept.copy_(change)


@dataclass(frozen=True)
class RoundSum:
    """A ``ModelSum`` whose work is done by the site's rounds."""

    prepare: Callable[[Term], None]
    start: Callable[[], None]
    finish: Callable[[], Total]

    def begin(self, places: Mapping[int, int]) -> None:
        pass

    def add(
        self,
        terms: Sequence[Term],
        errors: Sequence[Vector] | None = None,
        compressed: bool = False,
        decay: float = 1.0,
    ) -> None:
        for term in terms:
            self.prepare(term)


@dataclass(frozen=True)
class SiteLink(ProcessLink):
    """``sums`` has those of the rule's rounds, by their names."""

    sums: dict[str, Any] = field(default_factory=dict)

    @override
    def arrangement(self, channel: Channel, layout: Layout, schema: Schema) -> Arrangement:
        raise _only_rounds(channel.name)

    @override
    def model_sum(self, channel: Channel, layout: Layout, weights: Schema, buffers: Schema, one_term: bool) -> ModelSum:
        if channel.name not in self.sums:
            raise _only_rounds(channel.name)
        return self.sums[channel.name]
