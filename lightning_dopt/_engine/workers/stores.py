"""Declared state, with a row for each local worker or one for all."""

import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal

import torch

from lightning_dopt._engine.workers.state import PerWorker
from lightning_dopt._flat import Schema
from lightning_dopt.vector import Vector

Kind = Literal["weights", "buffers", "zeros", "change", "scratch", "unknown"]
"""What a vector is like. "weights" and "buffers" start as the model's and follow edits to it. The others start at zero.
An edit to an entry cancels a "change" of it. "scratch" is not saved."""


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

    @property
    def follows_model(self) -> bool:
        return self.kind in ("weights", "buffers")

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
