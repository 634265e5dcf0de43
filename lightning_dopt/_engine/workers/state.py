"""What a worker owns, and what a group of workers shares."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_dopt._engine.workers.overlay import Values
from lightning_dopt._flat import Vector


@dataclass(eq=False)
class Replica:
    """One set of weights with its optimizer state: a worker's, or with ``group_size`` a group's.

    Algorithms read ``index`` and change ``weights`` in place.
    """

    index: int
    weights: Vector
    leads: bool = True
    members: list["Worker"] = field(default_factory=list)
    written: dict[str, Tensor] = field(default_factory=dict)
    states: dict[Optimizer, defaultdict[Any, Any]] = field(default_factory=dict)
    settings: Values = field(default_factory=dict)
    scaler: Any = None

    @property
    def buffers(self) -> Vector:
        """A group's buffers are its first worker's, as under DDP."""
        return self.members[0].buffers


@dataclass(eq=False)
class Worker:
    index: int
    replica: Replica = field(repr=False)
    buffers: Vector
    attributes: Values = field(default_factory=dict)
    gradients: dict[Tensor, Tensor] = field(default_factory=dict)
