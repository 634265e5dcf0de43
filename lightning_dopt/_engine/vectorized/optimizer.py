"""One step of an elementwise optimizer for many workers, whose state is then the rows of one tensor."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor, optim

from lightning_dopt._engine.module.optimizers import ELEMENTWISE
from lightning_dopt._engine.workers.rows import Rows
from lightning_dopt._engine.workers.state import ReplicaState
from lightning_dopt._flat import with_own_storage

_COUNTS = ("step", "mu_product")
"""State that is one number for a whole tensor."""

Stacks = dict[Tensor, tuple[Tensor, Tensor]]
"""For each weight that has a gradient, all rows of it and of that gradient."""
State = dict[Tensor, tuple[list[dict[str, Any]], dict[str, Tensor]]]
"""For each weight, every worker's own state, and all of that as one."""


def is_elementwise(optimizer: optim.Optimizer) -> bool:
    """Only torch's own classes are known to be, and only without hooks and special kernels."""
    hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    special = any(
        group.get(key) for group in optimizer.param_groups for key in ("fused", "capturable", "differentiable")
    )
    return type(optimizer) in ELEMENTWISE and not hooked and not special


class _Stack:
    """One entry of one weight's state, for all of the process's workers."""

    def __init__(self, first: Tensor, count: int) -> None:
        strides = (max(1, first.numel()), *torch.empty_like(first, device="meta").stride())
        self.whole = torch.empty_strided((count, *first.shape), strides, dtype=first.dtype, device=first.device)
        self.rows = list(map(with_own_storage, self.whole.unbind()))


class StackOptimizer:
    """Every worker's own state stays where it was, as views. So any step, checkpoint or hook may still use it alone."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._stacks: dict[tuple[Tensor, str], _Stack] = {}

    def _stack(self, weight: Tensor, key: str, like: Tensor) -> _Stack:
        known = self._stacks.get((weight, key))
        if known is None or (known.rows[0].shape, known.whole.dtype) != (like.shape, like.dtype):
            known = self._stacks[weight, key] = _Stack(like, len(self._rows.replicas))
        return known

    def stack_of(self, weight: Tensor, key: str, states: Sequence[dict[str, Any]]) -> Tensor | None:
        stack = self._stacks.get((weight, key))
        is_in_use = stack is not None and all(map(is_, (state.get(key) for state in states), stack.rows))
        return stack.whole if stack is not None and is_in_use else None

    def _gathered(self, weight: Tensor, states: Sequence[dict[str, Any]], rows: slice) -> dict[str, Tensor] | None:
        """The workers' state as one, or None if they are not at the same stage."""
        together = {}
        if len(set(map(len, states))) > 1:
            return None
        for key, first in states[0].items():
            values: list[Any] = [state.get(key) for state in states]
            if not isinstance(first, Tensor):
                return None
            stack = self._stack(weight, key, first)
            if not all(map(is_, values, stack.rows[rows])):
                if not all(isinstance(value, Tensor) and value.shape == first.shape for value in values):
                    return None
                for state, row in zip(states, stack.rows[rows], strict=True):
                    state[key] = row.copy_(state[key])
            if key in _COUNTS and len(set(stack.whole[rows].tolist())) > 1:
                return None
            together[key] = stack.rows[rows.start].clone() if key in _COUNTS else stack.whole[rows]
        return together

    def gather(self, optimizer: optim.Optimizer, replicas: Sequence[ReplicaState], stacks: Stacks) -> State | None:
        """The state of consecutive workers for a step of the weights in ``stacks``. None if they can't step as one."""
        rows = slice(replicas[0].row, replicas[-1].row + 1)
        own = [replica.states[optimizer] for replica in replicas]
        state = {}
        for weight in (weight for group in optimizer.param_groups for weight in group["params"] if weight in stacks):
            each = [states[weight] for states in own]
            if (together := self._gathered(weight, each, rows)) is None:
                return None
            state[weight] = each, together
        return state

    def step(self, optimizer: optim.Optimizer, replicas: Sequence[ReplicaState], stacks: Stacks, state: State) -> None:
        twin = object.__new__(type(optimizer))
        vars(twin).update({name: value for name, value in vars(optimizer).items() if name != "step"})
        twin.state = defaultdict(dict, {stacks[weight][0]: dict(together) for weight, (_, together) in state.items()})
        twin.param_groups = [
            group | {"params": [stacks[weight][0] for weight in group["params"] if weight in state]}
            for group in optimizer.param_groups
        ]
        for weight in state:
            stacks[weight][0].grad = stacks[weight][1]
        twin.step()
        vars(optimizer)["_opt_called"] = True  # or a scheduler would warn that it has stepped first
        rows = slice(replicas[0].row, replicas[-1].row + 1)
        for weight, (each, together) in state.items():
            self._scatter(weight, each, rows, together, twin.state[stacks[weight][0]])

    def _scatter(
        self, weight: Tensor, states: Sequence[dict[str, Any]], rows: slice, before: Mapping[str, Tensor], now: Any
    ) -> None:
        for key, value in now.items():
            if key in _COUNTS or value is not before.get(key):
                stack = self._stack(weight, key, value if key in _COUNTS else weight.detach())
                stack.whole[rows] = value
                if key not in before:
                    for state, row in zip(states, stack.rows[rows], strict=True):
                        state[key] = row

    def close(self) -> None:
        self._stacks = {}
