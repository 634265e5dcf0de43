"""State with a row for each local worker, or one for all: the weights and buffers, and what a rule declares."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_dopt._engine.workers.state import PerWorker
from lightning_dopt._flat import Schema, widened
from lightning_dopt.vector import Vector

Kind = Literal["weights", "buffers", "zeros", "change", "scratch", "unknown"]
"""What a vector is like. "weights" and "buffers" start as the model's and follow edits to it. The others start at zero.
An edit to an entry cancels a "change" of it. "scratch" is not saved."""


def stacked(schema: Schema, count: int) -> list[Vector]:
    """Vectors of zeros that are the rows of one ``[count, size]`` tensor for each dtype."""
    stack = Vector.flat(schema, schema.zeros(count))
    vectors = [Vector.flat(schema, {part: rows[row] for part, rows in stack.parts.items()}) for row in range(count)]
    stack._rows = True
    for row, vector in enumerate(vectors):
        vector._stack, vector._row = stack, row
    return vectors


def stack_behind(vectors: Sequence[Vector]) -> Vector | None:
    """The vector whose rows these are, if they are all of them and in order."""
    stack = vars(vectors[0]).get("_stack")
    if stack is None or not all(len(rows) == len(vectors) for rows in stack.parts.values()):
        return None
    return (
        stack
        if all(vars(each).get("_stack") is stack and each._row == row for row, each in enumerate(vectors))
        else None
    )


def are_finite(vectors: Sequence[Vector], device: torch.device) -> Tensor:
    """A flag for each, on the device. A sum is the quickest pass that a NaN or an infinity survives."""
    flags = torch.zeros(len(vectors), dtype=torch.float64, device=device)
    if len(vectors) > 1 and (stack := stack_behind(vectors)):
        return sum((rows.sum(1, dtype=widened(rows.dtype)).abs() for rows in stack.parts.values()), flags).isfinite()
    for tensors in zip(*(vector.tensors for vector in vectors), strict=True):
        flags += torch.stack([tensor.sum(dtype=widened(tensor.dtype)) for tensor in tensors]).abs()
    return flags.isfinite()


def move(vector: Vector, home: Vector) -> None:
    """Make ``vector`` stand for ``home``'s storage, since rules and workers go on holding the same object."""
    vars(vector).clear()
    vars(vector).update(vars(home))


def migrate(rows: Sequence[Vector], schema: Schema, values: Sequence[Mapping[str, Tensor]]) -> None:
    """Give ``rows`` another schema, and each its ``values``."""
    for row, home, own in zip(rows, stacked(schema, len(rows)), values, strict=True):
        move(row, home.load(own))


@dataclass(eq=False)
class Store:
    """Vectors under one name."""

    kind: Kind
    shared: bool
    rows: PerWorker[Vector]
    device: torch.device
    names: Callable[[], Collection[str]] | None = None
    """Gives its entries, if it has only some."""
    per_member: bool = False
    """Whether every member of a group has a row."""

    def schema_within(self, whole: Schema) -> Schema:
        return (whole if self.names is None else whole.only(self.names())).on(self.device)


@dataclass(eq=False)
class ValueStore:
    """Plain values under one name."""

    defaults: dict[str, Any]
    shared: bool
    rows: PerWorker[SimpleNamespace]
    per_member = False

    def reset(self, row: int) -> None:
        vars(self.rows[row]).clear()
        vars(self.rows[row]).update(copy.deepcopy(self.defaults))
