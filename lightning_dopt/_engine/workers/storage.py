"""Where the workers' weights lie."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from torch import Tensor

from lightning_dopt._engine.module.ties import Tie, find_ties
from lightning_dopt._flat import Schema
from lightning_dopt._stacks import as_views, stacked
from lightning_dopt.vector import Vector


class Storage(Protocol):
    stays_in_module: bool
    """Whether the module holds the workers' own weights even while users look at it."""

    def new_rows(self, schema: Schema, values: Sequence[Mapping[str, Tensor]]) -> list[Vector]:
        """A vector for each set of weights in this process, with these values."""

    def ties(self, parameters: Mapping[str, Tensor], weights: Collection[str]) -> dict[str, Tie]:
        """The ``parameters`` that have to be pointed into the rows of other ``weights``, and have none of their own."""

    def to_show(self, weights: Vector) -> Vector:
        """The only set of weights that there is, as the consensus, to which hooks may write."""

    def bytes_to_show(self, weights: int) -> int:
        """The memory that a consensus of ``weights`` bytes takes beside the rows."""


class FlatRows:
    """Each set of weights is a row of one tensor for each dtype, and the module is pointed at one after another."""

    stays_in_module = False

    def new_rows(self, schema: Schema, values: Sequence[Mapping[str, Tensor]]) -> list[Vector]:
        return filled_rows(schema, values)

    def ties(self, parameters: Mapping[str, Tensor], weights: Collection[str]) -> dict[str, Tie]:
        return find_ties(parameters, weights)

    def to_show(self, weights: Vector) -> Vector:
        return weights.clone()

    def bytes_to_show(self, weights: int) -> int:
        return weights


class SharedModel:
    """All workers share one set of weights for good, which stays in the module's own tensors."""

    stays_in_module = True

    def new_rows(self, schema: Schema, values: Sequence[Mapping[str, Tensor]]) -> list[Vector]:
        [shared] = values
        return [as_views(schema, shared)]

    def ties(self, parameters: Mapping[str, Tensor], weights: Collection[str]) -> dict[str, Tie]:
        return {}

    def to_show(self, weights: Vector) -> Vector:
        return weights

    def bytes_to_show(self, weights: int) -> int:
        return 0


def filled_rows(schema: Schema, values: Sequence[Mapping[str, Tensor]]) -> list[Vector]:
    """A stack with a row for each of ``values``. Entries that those lack are zero."""
    return [row.load(own) for row, own in zip(stacked(schema, len(values)), values, strict=True)]
