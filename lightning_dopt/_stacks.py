"""Vectors in flat storage, and those of several workers as the rows of one tensor."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from lightning_dopt._flat import Schema, widened
from lightning_dopt._plain import on_host
from lightning_dopt._shards import as_piece, local_of
from lightning_dopt.vector import Vector


def zero_stack(schema: Schema, count: int) -> Vector:
    stack = Vector.flat(schema, schema.zeros(count))
    stack._has_rows = True
    return stack


def stacked(schema: Schema, count: int) -> list[Vector]:
    """Vectors of zeros that are the rows of one ``[count, size]`` tensor for each dtype."""
    stack = zero_stack(schema, count)
    vectors = []
    for row in range(count):
        vector = Vector.flat(schema, {part: rows[row] for part, rows in stack.parts.items()})
        vector._stack = stack
        vector._row = row
        vectors.append(vector)
    return vectors


def as_views(schema: Schema, tensors: Mapping[str, Tensor]) -> Vector:
    """The entries of ``schema`` in the memory of ``tensors``, which may be sharded."""
    vector = Vector({name: local_of(tensors[name]) for name in schema.names})
    vector._cuts = schema.cuts
    return vector


def on_host_in_pieces(vector: Vector, copy: bool) -> dict[str, Any]:
    """Its entries for a checkpoint."""
    cuts = vector._cuts
    named = on_host(vector.named, copy)
    return named | {name: as_piece(named[name], cut.shape[0]) for name, cut in cuts.items()}


def stack_of_row(vector: Vector) -> Vector:
    """The stack that :func:`stacked` has made ``vector`` a row of."""
    assert vector._stack is not None
    return vector._stack


def is_row(vector: Vector) -> bool:
    return vector._stack is not None


def some_rows(stack: Vector, first: int, count: int) -> Vector:
    """A stack of some consecutive rows of another."""
    known = vars(stack).setdefault("_some_rows", {})
    if (first, count) not in known:
        parts = {part: rows[first : first + count] for part, rows in stack.parts.items()}
        known[first, count] = Vector.flat(stack.schema, parts)
        known[first, count]._has_rows = True
    return known[first, count]


def stack_behind(vectors: Sequence[Vector]) -> Vector | None:
    """The vector whose rows these are, if they follow each other in one stack."""
    stack = vectors[0]._stack if vectors else None
    if stack is None:
        return None
    first = vectors[0]._row
    for row, vector in enumerate(vectors, first):
        if vector._stack is not stack or vector._row != row:
            return None
    if all(len(rows) == len(vectors) for rows in stack.parts.values()):
        return stack
    return some_rows(stack, first, len(vectors)) if len(vectors) > 1 else None


def in_runs(length: int, *lists: Sequence[Vector]) -> Iterator[tuple[int | slice, Sequence[Vector]]]:
    """As :func:`together`, with at most ``length`` rows in a stack. Each tuple comes with its place in the lists."""
    for start in range(0, len(lists[0]), length):
        parts = [each[start : start + length] for each in lists]
        stacks = [stack for stack in map(stack_behind, parts) if stack is not None] if length > 1 else []
        if len(stacks) == len(lists):
            yield slice(start, start + len(parts[0])), stacks
        else:
            yield from enumerate(zip(*parts, strict=True), start)


def together(*lists: Sequence[Vector]) -> Iterator[tuple[Vector, ...]]:
    """As ``zip``, for work in place. If every list is a stack on one device, it gives only the stacks."""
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
            return _as_row_of_view(Vector.flat(schema.on(vector.schema.device), parts), vector, starts)
    return Vector.flat(schema).copy_(vector)


def _as_row_of_view(view: Vector, vector: Vector, starts: dict[torch.dtype, int]) -> Vector:
    """The same columns of several workers' rows are a stack too."""
    if (stack := vector._stack) is not None:
        known = vars(stack).setdefault("_some_columns", {})
        key = tuple(view.schema.entries)
        if key not in known:
            sizes = view.schema.sizes
            parts = {part: stack.parts[part][:, start : start + sizes[part]] for part, start in starts.items()}
            known[key] = Vector.flat(view.schema, parts)
            known[key]._has_rows = True
        view._stack = known[key]
        view._row = vector._row
    return view


def floats_of(buffers: Vector) -> list[Tensor]:
    """The buffers that travel. Integer and bool buffers do not."""
    return [buffers.parts[part] for part in buffers.schema.float_sizes]


def are_finite(vectors: Sequence[Vector], device: torch.device) -> Tensor:
    """A flag for each, on the device. A sum is the quickest pass that a NaN or an infinity survives."""
    if (stack := stack_behind(vectors)) is not None:
        sums = [rows.sum(1, dtype=widened(rows.dtype)) for rows in stack.parts.values()]
    else:
        columns = zip(*(vector.tensors for vector in vectors), strict=True)
        sums = [torch.stack([tensor.sum(dtype=widened(tensor.dtype)) for tensor in column]) for column in columns]
    if not sums:
        return torch.ones(len(vectors), dtype=torch.bool, device=device)
    return reduce(torch.logical_and, (total.abs() < torch.inf for total in sums))
