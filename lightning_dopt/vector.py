"""A model's tensors as one vector."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from lightning_dopt import arguments
from lightning_dopt._flat import Entry, Schema, chunk_width, widened, with_own_storage
from lightning_dopt._shards import Cut, local_of

Scalar = float | Tensor


class Vector:
    """Named tensors, such as a model's trainable weights, with the arithmetic of one tensor.

    Methods that end in an underscore work in place and return the vector. The operators ``+``, ``-``, ``*`` and ``/``
    work entry by entry with a vector or a number, and return a new vector. The second vector of an operation must have
    every name of the first, and may be on another device.

    Args:
        tensors: The entries. They are not copied, so a change to the vector is a change to them.

    Attributes:
        named: The entries by name. In a sharded group they are this process's rows. The methods then still give what
            they would on whole tensors, but all processes of the group must call ``dot``, ``norm`` and ``map``.
    """

    _stack: "Vector | None" = None
    """For a worker's vector: that of all of the process's workers, of which this is the ``_row``."""
    _row = 0
    _has_rows = False
    _cuts: Mapping[str, Cut] = {}

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.parts: dict[torch.dtype, Tensor] = {}
        """In flat storage, the one tensor of each dtype that the entries are views of. Otherwise it is empty."""
        self.named = {name: tensor.data for name, tensor in tensors.items()}

    @classmethod
    def flat(cls, schema: Schema, parts: dict[torch.dtype, Tensor] | None = None) -> "Vector":
        """A vector in flat storage, where an operation is one kernel for each dtype. By default it is zero."""
        vector = cls.__new__(cls)
        vector.schema = schema
        if schema.cuts:
            vector._cuts = schema.cuts
        vector.parts = schema.zeros() if parts is None else parts
        return vector

    @cached_property
    def schema(self) -> Schema:
        return Schema(self.named, self.views[0].device if self.views else torch.device("cpu"), self._cuts)

    @cached_property
    def named(self) -> dict[str, Tensor]:
        return {entry.name: entry.shaped(self._run_of(entry)) for entry in self.schema.entries}

    @cached_property
    def views(self) -> list[Tensor]:
        return list(self.named.values())

    @cached_property
    def separate(self) -> list[Tensor]:
        """The entries for a module to hold. They are views, but savers and copiers see a storage for each."""
        return list(map(with_own_storage, self.views)) if self.parts else self.views

    @cached_property
    def pointers(self) -> list[int]:
        return [view.data_ptr() for view in self.separate]

    @property
    def sizes(self) -> dict[str, int]:
        """The numbers in each entry, also those that other processes of a sharded group hold."""
        return {entry.name: entry.shape.numel() for entry in self.schema.whole.entries}

    @property
    def tensors(self) -> list[Tensor]:
        """As few tensors as cover all entries."""
        return list(self.parts.values()) or self.views

    def _run_of(self, entry: Entry) -> Tensor:
        return self.parts[entry.part][..., entry.start : entry.stop]

    def _operands(self, other: "Vector") -> Iterator[tuple[Tensor, Tensor]]:
        """As :meth:`_pairs`, with what lies on another device brought here a chunk at a time."""
        for mine, theirs in self._pairs(other):
            if mine.device == theirs.device:
                yield mine, theirs
                continue
            mine, theirs = torch.atleast_1d(mine, theirs.expand_as(mine))
            rows = max(1, chunk_width(mine.device, sum(self.schema.sizes.values())) // max(1, mine[:1].numel()))
            yield from ((a, b.to(a.device)) for a, b in zip(mine.split(rows), theirs.split(rows), strict=True))

    def _pairs(self, other: "Vector") -> Iterable[tuple[Tensor, Tensor]]:
        if not isinstance(other, Vector):
            raise TypeError(f"Expected a Vector, not {type(other).__name__}.")
        if self.parts and other.parts and (self.schema is other.schema or self.schema.entries == other.schema.entries):
            return zip(self.parts.values(), other.parts.values(), strict=True)
        return zip(self.views, self._entries_of(other), strict=True)

    def _entries_of(self, other: "Vector") -> list[Tensor]:
        for name, tensor in self.named.items():
            if name not in other.named or other.named[name].shape not in (tensor.shape, tensor.shape[self._has_rows :]):
                raise ValueError(
                    f"The second vector has no entry {name!r} of shape {tuple(tensor.shape)}. Take a `part` of the"
                    " first. If the model has changed since the second was made, declare it as state, which follows."
                )
        return [other.named[name] for name in self.named]

    def clone(self) -> "Vector":
        """A copy."""
        if self.parts:
            copy = Vector.flat(self.schema, {dtype: part.clone() for dtype, part in self.parts.items()})
            copy._has_rows = self._has_rows
            return copy
        return Vector.flat(self.schema).copy_(self)

    def part(self, patterns: str | Iterable[str]) -> "Vector":
        """The entries whose names match any of the glob patterns. They are not copied."""
        patterns = arguments.patterns("patterns", patterns)
        return self.only(name for name in self.named if arguments.matches(name, patterns))

    def only(self, names: Iterable[str]) -> "Vector":
        """The entries with exactly these names. They are not copied."""
        vector = Vector({name: self.named[name] for name in names})
        vector._has_rows = self._has_rows
        vector._cuts = {name: cut for name, cut in self._cuts.items() if name in vector.named}
        return vector

    def map(self, function: Callable[[Tensor], Tensor]) -> "Vector":
        """A new vector with ``function`` of each entry, which must keep its shape."""
        results = {}
        for name, tensor in self.named.items():
            if cut := self._cuts.get(name):
                results[name] = cut.own_rows(function(cut.spread(tensor).full_tensor())).clone()
            else:
                results[name] = function(tensor)
        return Vector.flat(self.schema).copy_(Vector(results))

    def _refuse_shards(self, method: str) -> None:
        if self._cuts:
            raise RuntimeError(f"`{method}` needs the whole model, which no process of a sharded group has.")

    def flatten(self) -> Tensor:
        """A copy of all entries as one row of real numbers, in their widest dtype."""
        self._refuse_shards("flatten")
        rows = [_real(view).reshape(-1) for view in self.views]
        return torch.cat(rows) if rows else torch.zeros(0, device=self.schema.device)

    def unflatten(self, row: Tensor) -> "Vector":
        """A new vector like this one with the numbers of ``row``: the inverse of :meth:`flatten`."""
        self._refuse_shards("unflatten")
        result = Vector.flat(self.schema)
        targets = [_real(view) for view in result.views]
        for target, piece in zip(targets, row.split([target.numel() for target in targets]), strict=False):
            target.copy_(piece.view(target.shape))
        return result

    def copy_(self, other: "Vector") -> "Vector":
        """Take the values of ``other``."""
        for mine, theirs in self._pairs(other):
            mine.copy_(theirs)
        return self

    def load(self, values: Mapping[str, Tensor]) -> "Vector":
        """Copy in those of ``values`` that are entries of this vector, by name and shape."""
        for name, value in values.items():
            if name in self._cuts:
                value = local_of(value)
                value = self._cuts[name].own_rows(value) if value.shape == self._cuts[name].shape else value
            if name in self.named and value.shape == self.named[name].shape:
                self.named[name].copy_(value.detach())
        return self

    def add_(self, other: "Vector", alpha: Scalar = 1.0) -> "Vector":
        """Add ``alpha`` times ``other``. A tensor as ``alpha`` stays on its device."""
        for mine, theirs in self._operands(other):
            if isinstance(alpha, Tensor):
                mine.addcmul_(theirs, alpha)
            else:
                mine.add_(theirs, alpha=alpha)
        return self

    def add_all_(self, others: Sequence["Vector"], factors: Tensor) -> "Vector":
        """Add Σ ``factors[k]`` · ``others[k]``. For the vectors of ``world.scratch`` that takes three kernels."""
        stack = others[0]._stack
        is_whole = all(each._stack is stack and each._row == row for row, each in enumerate(others))
        if stack is None or not is_whole or stack.schema is not self.schema or not self.parts:
            for other, factor in zip(others, factors, strict=True):
                self.add_(other, factor)
            return self
        for part, rows in stack.parts.items():
            self.parts[part].add_((rows[: len(others)] * factors.to(widened(part))[:, None]).sum(0))
        return self

    def sub_(self, other: "Vector", alpha: Scalar = 1.0) -> "Vector":
        """Subtract ``alpha`` times ``other``."""
        return self.add_(other, -alpha)

    def lerp_(self, other: "Vector", weight: float) -> "Vector":
        """Go the fraction ``weight`` of the way to ``other``."""
        for mine, theirs in self._operands(other):
            mine.lerp_(theirs, weight)
        return self

    def mul_(self, factor: Scalar) -> "Vector":
        """Multiply by a number."""
        for tensor in self.tensors:
            tensor.mul_(factor)
        return self

    def zero_(self) -> "Vector":
        """Set every entry to zero."""
        for tensor in self.tensors:
            tensor.zero_()
        return self

    def zero_unless_(self, condition: Tensor) -> "Vector":
        """Set every entry to zero if a boolean tensor is false, without waiting for the device."""
        for tensor in self.tensors:
            tensor.masked_fill_(~condition.view(*condition.shape, *[1] * (tensor.ndim - condition.ndim)), 0)
        return self

    def normal_(self, generator: torch.Generator) -> "Vector":
        """Draw every entry from the standard Gaussian."""
        if self.parts and not self._cuts:
            for entry in self.schema.entries:
                self._run_of(entry).normal_(generator=generator)
        else:
            for name, noise in self.noise(generator):
                self.named[name].copy_(noise)
        return self

    def noise(self, generator: torch.Generator) -> Iterator[tuple[str, Tensor]]:
        """What :meth:`normal_` would draw, entry by entry with its name. Each tensor overwrites the one before it."""
        for entry in self.schema.whole.entries:
            room = self._room_for_noise[entry.part][: entry.stop - entry.start]
            noise = entry.shaped(room.normal_(generator=generator))
            yield entry.name, self._cuts[entry.name].own_rows(noise) if entry.name in self._cuts else noise

    @cached_property
    def _room_for_noise(self) -> dict[torch.dtype, Tensor]:
        entries = self.schema.whole.entries
        device = self.schema.device
        largest = {part: max(e.stop - e.start for e in entries if e.part == part) for part in self.schema.sizes}
        return {part: torch.empty(size, dtype=part, device=device) for part, size in largest.items()}

    def dot(self, other: "Vector") -> Tensor:
        """The inner product, as a float64 tensor on the vector's device."""
        if self._has_rows:
            products = (_real(mine).double() * _real(theirs) for mine, theirs in self._operands(other))
            return torch.stack([each.reshape(len(each), -1).sum(1) for each in products]).sum(0)
        if not self._cuts:
            return self._own_dot(other)
        total = self.only(self._cuts)._own_dot(other)
        next(iter(self._cuts.values())).sum_(total)
        return total + self.only(name for name in self.named if name not in self._cuts)._own_dot(other)

    def _own_dot(self, other: "Vector") -> Tensor:
        total = torch.zeros((), dtype=torch.float64, device=self.schema.device)
        width = chunk_width(self.schema.device, sum(self.schema.sizes.values()), copies=4)
        for pair in self._operands(other):
            for mine, theirs in zip(*(_real(tensor).reshape(-1).split(width) for tensor in pair), strict=True):
                total += mine.double() @ theirs.double()
        return total

    def norm(self) -> Tensor:
        """The Euclidean length, as a float64 tensor on the vector's device."""
        return self.dot(self).sqrt()

    def _with(self, change: Callable[[Tensor, Scalar], Tensor], other: "Vector | Scalar") -> "Vector":
        """Entry by entry, which leaves the padding between them at zero."""
        result = self.clone()
        others = result._entries_of(other) if isinstance(other, Vector) else [other] * len(result.views)
        for mine, theirs in zip(result.views, others, strict=True):
            change(mine, theirs.to(mine.device) if isinstance(theirs, Tensor) else theirs)
        return result

    def __add__(self, other: "Vector | Scalar") -> "Vector":
        return self.clone().add_(other) if isinstance(other, Vector) else self._with(operator.iadd, other)

    def __sub__(self, other: "Vector | Scalar") -> "Vector":
        return self.clone().sub_(other) if isinstance(other, Vector) else self._with(operator.isub, other)

    def __mul__(self, other: "Vector | Scalar") -> "Vector":
        return self._with(operator.imul, other) if isinstance(other, Vector) else self.clone().mul_(other)

    def __truediv__(self, other: "Vector | Scalar") -> "Vector":
        return self._with(operator.itruediv, other)

    def __neg__(self) -> "Vector":
        return self * -1

    def __rsub__(self, other: Scalar) -> "Vector":
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__

    # As on a tensor, `x += y` changes x itself, and does not bind the name to a new vector.

    def __iadd__(self, other: "Vector | Scalar") -> "Vector":
        return self.add_(other) if isinstance(other, Vector) else self.copy_(self + other)

    def __isub__(self, other: "Vector | Scalar") -> "Vector":
        return self.sub_(other) if isinstance(other, Vector) else self.copy_(self - other)

    def __imul__(self, other: "Vector | Scalar") -> "Vector":
        return self.copy_(self * other) if isinstance(other, Vector) else self.mul_(other)

    def __itruediv__(self, other: "Vector | Scalar") -> "Vector":
        return self.copy_(self / other)

    def __repr__(self) -> str:
        return f"Vector({len(self.views)} tensors, {sum(view.numel() for view in self.views):,} numbers)"


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
