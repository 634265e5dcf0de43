"""Optimizers and clipping on sharded weights."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from lightning_dopt._engine.module.optimizers import ELEMENTWISE, with_inner
from lightning_dopt._shards import Cut, is_sharded, local_of, spread_state


def _after_two_steps(optimizer: Optimizer, start: Tensor, cut: Cut | None) -> Tensor:
    """What a twin of ``optimizer`` makes of a matrix of its own."""

    def placed(values: Tensor) -> Tensor:
        return values.clone() if cut is None else cut.spread(cut.own_rows(values).clone())

    weight = nn.Parameter(placed(start))
    twin: Any = object.__new__(type(optimizer))
    vars(twin).update({name: value for name, value in vars(optimizer).items() if name != "step"})
    settings = {name: copy.copy(value) for name, value in optimizer.param_groups[0].items() if name != "params"}
    twin.param_groups = [settings | {"params": [weight], "lr": 0.01}]
    twin.state = defaultdict(dict)
    twin._optimizer_step_pre_hooks, twin._optimizer_step_post_hooks = {}, {}
    for step in (1, 2):
        weight.grad = placed((start * step).cos())
        twin.step()
    return (weight.full_tensor() if is_sharded(weight) else weight).detach()


def refuse_whole_matrices(optimizer: Optimizer, mesh: DeviceMesh, device: torch.device) -> None:
    """It is tried on a small matrix, whole and in shards. All processes must call it."""
    if type(optimizer) in ELEMENTWISE or len(with_inner([optimizer], Optimizer)) > 1:
        return
    problem = "it takes all weights as one vector" if isinstance(optimizer, torch.optim.LBFGS) else None
    start = torch.arange(3.0 * (2 * mesh.size() + 1), device=device).sin().view(-1, 3)
    if problem is None:
        try:
            expected = _after_two_steps(optimizer, start, None)
        except Exception:  # so nothing can be learnt in this way
            return
        try:
            found = _after_two_steps(optimizer, start, Cut(start.shape, mesh))
            if (found - expected).norm() > 0.1 * (expected - start).norm():
                problem = "it gives another result on them"
        except Exception as error:
            problem = str(error).partition("\n")[0]
    if problem is not None:
        raise ValueError(
            f"{type(optimizer).__name__} needs whole matrices, and can't take the DTensors of a sharded model"
            f" ({problem}). Use an optimizer that can, such as AdamW, or don't shard."
        )


@torch.no_grad()
def clip_by_norm(weights: Iterable[Tensor], limit: float) -> None:
    """As torch's own, which can't take sharded and whole gradients together."""
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    if not gradients:
        return
    own = list(map(local_of, gradients))
    squares = [norm.double().square() for norm in torch._foreach_norm(own)]
    sharded = [square for square, each in zip(squares, gradients, strict=True) if is_sharded(each)]
    whole = [square for square, each in zip(squares, gradients, strict=True) if not is_sharded(each)]
    if sharded:
        whole.append(torch.stack(sharded).sum())
        Cut.of(next(filter(is_sharded, gradients))).sum_(whole[-1])
    factor = (limit / (torch.stack(whole).sum().sqrt() + 1e-6)).clamp(max=1)
    torch._foreach_mul_(own, factor.to(own[0].dtype))


def sharded_state(optimizer: Optimizer, saved: Mapping[str, Any]) -> dict[str, Any]:
    """The ``saved`` state of an optimizer, from whole tensors, as it is on the weights that it has now."""
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    weights = dict(zip(numbers, (each for group in optimizer.param_groups for each in group["params"]), strict=False))
    states = {number: spread_state(weights.get(number), state) for number, state in saved["state"].items()}
    return {**saved, "state": states}
