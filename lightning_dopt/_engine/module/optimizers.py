"""One set of optimizer, scheduler and scaler objects, standing for each replica's in turn."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_dopt._engine.module.overlay import Overlay
from lightning_dopt._engine.workers.state import ReplicaState

ELEMENTWISE = (
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Adagrad,
    optim.Adadelta,
    optim.Rprop,
)
"""Those that treat each number on its own."""


def copy_state(state: dict[Any, Any]) -> defaultdict[Any, Any]:
    """A deep copy of an optimizer's state, under the same parameters."""
    return defaultdict(dict, {key: copy.deepcopy(value) for key, value in state.items()})


def with_inner(objects: Iterable[Any], kind: type) -> list[Any]:
    """``objects`` and all of ``kind`` that they wrap: Lookahead's base optimizer, SequentialLR's schedulers."""
    found = list(objects)
    for outer in found:
        for value in vars(outer).values():
            for inner in value if isinstance(value, list) else [value]:
                if isinstance(inner, kind) and not any(inner is known for known in found):
                    found.append(inner)
    return found


def settings_of(optimizers: Sequence[Optimizer], schedulers: Sequence[Any]) -> dict[str, dict[str, Any]]:
    """The dicts, other than per-parameter state, that stepping may change."""
    spaces = {f"scheduler/{i}": vars(each) for i, each in enumerate(with_inner(schedulers, LRScheduler))}
    for i, optimizer in enumerate(with_inner(optimizers, Optimizer)):
        spaces[f"optimizer/{i}"] = vars(optimizer)
        for j, group in enumerate(optimizer.param_groups):
            if not any(group is known for known in spaces.values()):
                spaces[f"group/{i}/{j}"] = group
    return spaces


def loss_scale(scaler_holder: Any, device: torch.device, optimizer: Optimizer | None = None) -> Tensor | None:
    """The factor in the gradients under a gradient scaler: before unscaling, or after it for ``optimizer``.

    A fused optimizer unscales by itself, so its gradients still hold the factor.
    """
    scaler = getattr(scaler_holder, "scaler", None)
    if scaler is None or not (optimizer is None or getattr(optimizer, "_step_supports_amp_scaling", False)):
        return None
    return scaler.scale(torch.ones((), device=device))


class Optimizers:
    def __init__(self, current: Callable[[], tuple[list[Optimizer], list[Any]]], scaler_holder: Any) -> None:
        self._current = current
        self._holder = scaler_holder
        self._scaler = getattr(scaler_holder, "scaler", None)
        self._signature: list[Any] = []
        self._held: list[Any] = []
        self._filled: set[Optimizer] = set()
        self.all: list[Optimizer] = []
        self.settings = Overlay(ignored=["state", "param_groups", "params", "_opt_called"])

    def note(self, reachable: Iterable[Any]) -> None:
        """Beside the loop's own, a module may keep optimizers and schedulers anywhere."""
        self._held = [each for each in reachable if isinstance(each, Optimizer | LRScheduler)]

    def fresh_scaler(self) -> Any:
        return copy.deepcopy(self._scaler)

    def share(self, replicas: list[ReplicaState]) -> None:
        """Give every replica what was done to the optimizers outside a step. The first replica is showing."""
        owners = [replica.settings for replica in replicas]
        self.settings.share(owners)
        optimizers, schedulers = self._current()
        if self._held:
            # A wrapper that only passes calls on, as Lightning's does, has no state of its own.
            held = [each for each in self._held if isinstance(each, Optimizer) and "state" in vars(each)]
            optimizers = list(dict.fromkeys([*optimizers, *held]))
            schedulers = list(dict.fromkeys([*schedulers, *(s for s in self._held if isinstance(s, LRScheduler))]))
        signature = [*optimizers, *schedulers, *(group for each in optimizers for group in each.param_groups)]
        if list(map(id, signature)) != list(map(id, self._signature)):
            self._signature = signature
            self.all = with_inner(optimizers, Optimizer)
            self.settings.watch(settings_of(optimizers, schedulers), owners)
            self._separate_group_tensors(replicas)
            for replica in replicas:
                replica.states = {each: state for each, state in replica.states.items() if each in self.all}
        for optimizer in self.all:
            cleared = optimizer in self._filled and not optimizer.state
            if cleared or replicas[0].states.get(optimizer) is not optimizer.state:
                self._filled.discard(optimizer)
                for replica in replicas:
                    replica.states[optimizer] = (
                        optimizer.state if replica is replicas[0] else copy_state(optimizer.state)
                    )

    def _separate_group_tensors(self, replicas: list[ReplicaState]) -> None:
        """Some optimizers count steps in a tensor in ``param_groups``, in place. Schedulers own the rates."""
        for name, space in self.settings.spaces.items():
            if not name.startswith("group"):
                continue
            for entry, value in space.items():
                if isinstance(value, Tensor) and "lr" not in entry and (name, entry) not in self.settings.defaults:
                    self.settings.defaults[name, entry] = value
                    for replica in replicas:
                        replica.settings[name, entry] = value.clone()
        self.settings.show(replicas[0].settings)

    def show(self, replica: ReplicaState) -> None:
        self.settings.show(replica.settings)
        for i, optimizer in enumerate(self.all):
            if optimizer.state is not replica.states[optimizer] and "state" in vars(optimizer):
                self.settings.put((f"optimizer/{i}", "state"), replica.states[optimizer])
        self._filled = {optimizer for optimizer in self.all if optimizer.state}
        if self._scaler is not None:
            self._holder.scaler = replica.scaler

    def capture(self, replica: ReplicaState) -> None:
        self.settings.capture(replica.settings)
        replica.states.update((optimizer, optimizer.state) for optimizer in self.all)
        self._filled = {optimizer for optimizer in self.all if optimizer.state}
