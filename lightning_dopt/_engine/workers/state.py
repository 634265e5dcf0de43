"""What a worker owns, and what a group of workers shares."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from lightning_dopt._engine.module.overlay import Values
from lightning_dopt._stacks import stack_behind
from lightning_dopt.vector import Vector

T = TypeVar("T")


class Worker:
    """A worker as a rule sees it. With ``group_size`` it stands for a whole group, which has one set of weights.

    Attributes:
        index: Its number, from 0 to ``world.size - 1``. One that holds the model of all has the number ``world.size``.
        weights: Its trainable weights. Assigning to them copies the values in.
        buffers: Its buffers, such as BatchNorm's statistics.
        leads: False in the further processes of a group that spans several. Count it only where this is True.
    """

    index: int
    weights: Vector
    buffers: Vector
    leads: bool
    _row: int
    _count = 1
    """The workers that it stands for, whose rows follow each other."""

    def __init__(self, index: int, weights: Vector, buffers: Vector, leads: bool = True, row: int = 0) -> None:
        vars(self).update(index=index, weights=weights, buffers=buffers, leads=leads, _row=row)

    def __setattr__(self, name: str, values: Vector) -> None:
        if name != "weights":
            raise AttributeError(f"A worker's `{name}` can't be assigned to. Use a vector's `copy_`.")
        self.weights.copy_(values)

    def __repr__(self) -> str:
        return f"Worker({self.index})"


def as_one(workers: Sequence[Worker]) -> Worker | None:
    """One that stands for several, with the first one's number. None unless their rows follow each other."""
    weights = stack_behind([each.weights for each in workers])
    buffers = stack_behind([each.buffers for each in workers])
    if weights is None or buffers is None or len(workers) == 1:
        return None
    worker = Worker(workers[0].index, weights, buffers, row=workers[0]._row)
    vars(worker)["_count"] = len(workers)
    return worker


class PerWorker(list[T]):
    """A list with an item for each of ``world.workers``, in their order. ``items[worker]`` is that worker's."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, Worker) and key._count > 1:
            return stack_behind(super().__getitem__(slice(key._row, key._row + key._count)))  # type: ignore[arg-type]
        return super().__getitem__(key._row if isinstance(key, Worker) else key)

    def __setitem__(self, key: Any, item: Any) -> None:
        """A vector is copied, so that the state is never also some other vector."""
        if item is not self[key]:
            row = key._row if isinstance(key, Worker) else key
            own: Any = item.clone() if isinstance(item, Vector) else item
            super().__setitem__(row, own)


@dataclass(eq=False)
class ReplicaState:
    """One set of weights with its optimizer state: a worker's, or with ``group_size`` a group's."""

    index: int
    row: int
    """Its place among this process's."""
    weights: Vector
    leads: bool = True
    members: list["WorkerState"] = field(default_factory=list)
    written: dict[str, Tensor] = field(default_factory=dict)
    states: dict[Optimizer, defaultdict[Any, Any]] = field(default_factory=dict)
    settings: Values = field(default_factory=dict)
    scaler: Any = None
    buffers: Vector = field(init=False)
    """A group's buffers are its first worker's, as under DDP."""
    worker: Worker = field(init=False)
    """What a rule sees of it."""

    def release(self) -> None:
        """Let go of its tensors and its members'."""
        nothing = Vector({})
        for member in self.members:
            member.buffers = nothing
            member.attributes = {}
            member.gradients = {}
        self.members = []
        self.weights = self.buffers = nothing
        self.worker = Worker(self.index, nothing, nothing)
        self.written = {}
        self.states = {}


@dataclass(eq=False)
class WorkerState:
    index: int
    replica: ReplicaState = field(repr=False)
    buffers: Vector
    attributes: Values = field(default_factory=dict)
    gradients: dict[Tensor, Tensor] = field(default_factory=dict)
