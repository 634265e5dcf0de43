"""Hooks that change gradients, for rules whose gradients do not come from the module's backward pass."""

import torch
from torch import Tensor

from lightning_dopt._engine.loop import ModuleCalls
from lightning_dopt._engine.module.reach import hooks_on


def gradient_hooks(calls: ModuleCalls, before_step: bool = False) -> list[str]:
    """Those that run in or after a backward pass, and with ``before_step`` those before the optimizer's step."""
    names = [f"`register_hook` on {name}" for name, weight in calls.module.named_parameters() if hooks_on(weight)]
    hooks = ["on_after_backward", "on_before_optimizer_step"] if before_step else ["on_after_backward"]
    return names + [f"`{hook}`" for hook in hooks if calls.has_hook(hook)]


def pass_through_hooks(calls: ModuleCalls, gradients: dict[Tensor, Tensor]) -> None:
    """Give the weights these gradients as a backward pass would. They must have none."""
    if gradients:
        torch.autograd.backward(list(gradients), list(gradients.values()))
    calls.call_after_backward()


def masks_of(calls: ModuleCalls, weights: list[Tensor]) -> list[Tensor]:
    """For each weight, the entries that the hooks set to zero. Call it ``without_side_effects``."""
    kept = [weight.grad for weight in weights]
    try:
        for weight in weights:
            weight.grad = None
        # Not a constant, which a hook that centres gradients would turn into zeros.
        generator = torch.Generator(weights[0].device).manual_seed(0)
        pass_through_hooks(calls, {w: torch.empty_like(w).uniform_(1, 2, generator=generator) for w in weights})
        return [torch.ones_like(w, dtype=torch.bool) if w.grad is None else w.grad == 0 for w in weights]
    finally:
        for weight, gradient in zip(weights, kept, strict=True):
            weight.grad = gradient
