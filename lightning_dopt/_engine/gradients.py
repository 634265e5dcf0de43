"""A rule's ``adjust_gradients``: what it is given, and when it is called."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import compress
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer, SparseAdam

from lightning_dopt._engine.loop import ModuleCalls
from lightning_dopt._engine.module.binding import Binding
from lightning_dopt._engine.module.optimizers import loss_scale
from lightning_dopt._engine.module.worker_module import WorkerModule
from lightning_dopt._engine.workers.state import ReplicaState, Worker
from lightning_dopt._shards import local_of
from lightning_dopt._stacks import zero_stack
from lightning_dopt.vector import Vector

Named = dict[str, Tensor]
Hook = TypeVar("Hook", bound=Callable[..., Any])


class Gradients:
    """The gradients that one of a worker's optimizers is about to use, after averaging and before clipping.

    They are read and written in their true size, whatever the loss scale. A weight that has no gradient gets none,
    except from :meth:`extend_to`. A sparse gradient keeps its rows.

    Attributes:
        optimizer: The optimizer. Under manual optimization a module may have several.
    """

    def __init__(
        self,
        weights: Binding,
        optimizer: Optimizer,
        scale: Tensor | None,
        named: Callable[[], Named] | None = None,
        rows: int = 1,
    ) -> None:
        self.optimizer = optimizer
        self._weights = weights.named
        self._schema = weights.schema
        self._scale = scale
        self._rows = rows
        self._deferred: list[Callable[[], None]] = []
        self._all = named or partial(
            dict, {name: local_of(p.grad) for name, p in weights.named.items() if p.grad is not None}
        )

    @cached_property
    def _stepped(self) -> Named:
        known = {id(parameter) for group in self.optimizer.param_groups for parameter in group["params"]}
        return {name: weight for name, weight in self._weights.items() if id(weight) in known}

    @cached_property
    def _named(self) -> Named:
        return {name: gradient for name, gradient in self._all().items() if name in self._stepped}

    def extend_to(self, vector: Vector, origin: Vector | None = None) -> "Gradients":
        """Give a gradient of zeros to each trainable weight that has none, unless ``vector − origin`` is zero there.

        A step that was skipped stays so. If a gradient is missing, this waits for the device.
        """
        missing = [name for name, weight in self._stepped.items() if weight.requires_grad and name not in self._named]
        if missing and self._named and not isinstance(self.optimizer, SparseAdam):
            differs = [(vector.named[name] != (0 if origin is None else origin.named[name])).any() for name in missing]
            counts = torch.stack(differs).int()
            if self._schema.cuts:
                next(iter(self._schema.cuts.values())).sum_(counts)
            for name in compress(missing, counts.tolist()):
                self._weights[name].grad = zeros = torch.zeros_like(self._weights[name])
                self._named[name] = local_of(zeros)
        return self

    def after_hooks(self, call: Callable[[], None]) -> None:
        """Have ``call`` run just before the optimizer steps, once the user's hooks and clipping are done."""
        self._deferred.append(call)

    def clone(self) -> Vector:
        """A copy, with zeros for the weights that have no gradient."""
        copy = Vector.flat(self._schema) if self._rows == 1 else zero_stack(self._schema, self._rows)
        copy.load({name: gradient.to_dense() for name, gradient in self._named.items()})
        return copy if self._scale is None else copy.mul_(self._scale.reciprocal())

    def add_(self, vector: Vector, alpha: float = 1.0, origin: Vector | None = None) -> "Gradients":
        """Add ``alpha`` times ``vector − origin``."""
        for name, gradient in self._named.items():
            term = vector.named[name] if origin is None else vector.named[name] - origin.named[name]
            if gradient.is_sparse:
                term = term.sparse_mask(gradient.coalesce())
            gradient.add_(term if self._scale is None else term * self._scale, alpha=alpha)
        return self

    def copy_(self, vector: Vector) -> "Gradients":
        """Replace them. A gradient that has overflowed stays so, and the step is skipped as it would have been."""
        for gradient in self._named.values():
            gradient.mul_(0)
        return self.add_(vector)


def for_all_workers(hook: Hook) -> Hook:
    """Marks an ``adjust_gradients`` that does the same for every worker, by the methods of vectors alone.

    Where the workers run as one step it is then called once, with a worker whose vectors and state stand for all.
    A ``norm`` then has a number for each, which ``zero_unless_`` takes.
    """
    hook.for_all_workers = True  # type: ignore[attr-defined]
    return hook


class Adjusting(Protocol):
    """The part of a rule that this needs."""

    adjusts_gradients: bool

    def adjust_gradients(self, worker: Worker, gradients: Gradients) -> None: ...


class Adjustment:
    """What happens between a replica's backward pass and its optimizer's step.

    Attributes:
        before_update: What exchanges have asked to do first.
    """

    def __init__(self, module: WorkerModule, calls: ModuleCalls, rule: Adjusting | None) -> None:
        """``rule`` is None if it has not written the hook."""
        self._module = module
        self._calls = calls
        self.rule = rule
        self.before_update: list[Callable[[Sequence[ReplicaState]], None]] = []

    def of_active(self, optimizer: Optimizer, hooks: Callable[[], None] | None = None) -> None:
        """For the active worker, whose gradients are in the module. The user's ``hooks`` follow the rule's."""
        if self.rule is not None or self.before_update:
            self._module.reclaim()
        replica = self._module.active.replica
        self.of([replica], replica.worker, optimizer, hooks=hooks)

    @property
    def takes_stacks(self) -> bool:
        rule = self.rule
        return rule is None or not rule.adjusts_gradients or hasattr(rule.adjust_gradients, "for_all_workers")

    def of(
        self,
        replicas: Sequence[ReplicaState],
        worker: Worker,
        optimizer: Optimizer,
        named: Callable[[], Named] | None = None,
        hooks: Callable[[], None] | None = None,
    ) -> None:
        """``worker`` stands for the ``replicas``. ``named`` gives the gradients, if they are not in the module."""
        deferred = []
        with torch.no_grad():
            for call in self.before_update:
                call(replicas)
            if self.rule is not None and self.rule.adjusts_gradients:
                scale = loss_scale(self._calls.scaler_holder, self._module.device, optimizer)
                gradients = Gradients(self._module.weights, optimizer, scale, named, len(replicas))
                self.rule.adjust_gradients(worker, gradients)
                deferred = gradients._deferred
        if hooks is not None:
            hooks()
        for last in deferred:
            last()
