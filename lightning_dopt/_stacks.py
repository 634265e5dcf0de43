"""Vectors in flat storage, and those of several workers as the rows of one tensor."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lightning_dopt._flat import Schema, widened
from lightning_dopt.vector import Vector


def stacked(schema: Schema, count: int) -> list[Vector]:
    """Vectors of zeros that are the rows of one ``[count, size]`` tensor for each dtype."""
    stack = Vector.flat(schema, schema.zeros(count))
    stack._has_rows = True
    vectors = []
    for row in range(count):
        vector = Vector.flat(schema, {part: rows[row] for part, rows in stack.parts.items()})
        vector._stack = stack
        vector._row = row
        vectors.append(vector)
    return vectors


def stack_of_row(vector: Vector) -> Vector:
    """The stack that :func:`stacked` has made ``vector`` a row of."""
    assert vector._stack is not None
    return vector._stack


def stack_behind(vectors: Sequence[Vector]) -> Vector | None:
    """The vector whose rows these are, if they are all of them and in order."""
    stack = vectors[0]._stack if vectors else None
    if stack is None or any(len(rows) != len(vectors) for rows in stack.parts.values()):
        return None
    for row, vector in enumerate(vectors):
        if vector._stack is not stack or vector._row != row:
            return None
    return stack


def together(*lists: Sequence[Vector]) -> Iterator[tuple[Vector, ...]]:
    """As ``zip``, for work in place. If every list is a whole stack on one device, it gives only the stacks."""
    stacks = [stack for stack in map(stack_behind, lists) if stack is not None]
    if len(stacks) == len(lists) and len({stack.schema.device for stack in stacks}) == 1:
        return iter([tuple(stacks)])
    return zip(*lists, strict=True)


def move(vector: Vector, home: Vector) -> None:
    """Make ``vector`` stand for ``home``'s storage, since rules and workers go on holding the same object."""
    vector.__dict__ = dict(vars(home))


def in_layout(vector: Vector, schema: Schema) -> Vector:
    """The entries of ``schema`` as flat storage: ``vector`` itself, a view of it, or else a copy."""
    if isinstance(vector, Vector) and (vector.parts or not vector.named):
        if vector.schema is schema or vector.schema.entries == schema.entries:
            return vector
        if (starts := vector.schema.starts_of(schema)) is not None:
            parts = {part: vector.parts[part][start : start + schema.sizes[part]] for part, start in starts.items()}
            return Vector.flat(schema.on(vector.schema.device), parts)
    return Vector.flat(schema).copy_(vector)


def floats_of(buffers: Vector) -> list[Tensor]:
    """The buffers that travel. Integer and bool buffers do not."""
    return [buffers.parts[part] for part in buffers.schema.float_sizes]


def are_finite(vectors: Sequence[Vector], device: torch.device) -> Tensor:
    """A flag for each, on the device. A sum is the quickest pass that a NaN or an infinity survives."""
    totals = torch.zeros(len(vectors), dtype=torch.float64, device=device)
    if (stack := stack_behind(vectors)) is not None:
        for rows in stack.parts.values():
            totals += rows.sum(1, dtype=widened(rows.dtype)).abs()
    else:
        for tensors in zip(*(vector.tensors for vector in vectors), strict=True):
            totals += torch.stack([tensor.sum(dtype=widened(tensor.dtype)) for tensor in tensors]).abs()
    return totals.isfinite()
