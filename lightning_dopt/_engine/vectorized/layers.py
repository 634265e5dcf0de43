"""The few operations whose own rules under ``vmap`` are slow, give another result, or escape autocast."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lightning_dopt._engine.vectorized.refusals import refusal
from lightning_dopt._structures import map_tensors, tensors_of

_WITH_BIAS = {functional.linear, functional.conv1d, functional.conv2d, functional.conv3d}
_WITH_BIAS |= {functional.conv_transpose1d, functional.conv_transpose2d, functional.conv_transpose3d}
_WITH_STATISTICS = {functional.batch_norm, functional.instance_norm}
_PLAIN_LOSS = {"size_average": None, "reduce": None, "reduction": "mean", "label_smoothing": 0.0}
_GRAPH_PROPERTIES = {getattr(Tensor, name).__get__ for name in ("requires_grad", "grad_fn", "is_leaf")}
_GRADIENT = Tensor.grad.__get__  # type: ignore[union-attr]


def _transposed_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The weight's gradient then lies in memory as the weight does, so the optimizer need not transpose it."""
    outputs = torch.mm(weight, inputs.t()).t().contiguous()
    return outputs if bias is None else outputs + bias


def _cross_entropy(logits: Tensor, targets: Tensor, ignore_index: int) -> Tensor:
    """torch's rule goes through a decomposition in Python, which takes longer than a small network."""
    targets = targets.unsqueeze(1)
    counted = targets != ignore_index
    picked = logits.log_softmax(1).gather(1, targets * counted)
    return torch.where(counted, picked, 0).sum() / -counted.sum()


def _padded_embedding(indices: Tensor, weight: Tensor, padding_idx: int, **options: Any) -> Tensor:
    """torch's rule joins the workers' tables into one, in which only the first has a padding row."""
    outputs = functional.embedding(indices, weight, **options)
    return torch.where((indices == padding_idx % len(weight)).unsqueeze(-1), outputs.detach(), outputs)


def _is_plain_loss(args: Any, kwargs: dict[str, Any]) -> bool:
    if len(args) != 2 or kwargs.get("weight") is not None or not _PLAIN_LOSS.items() <= kwargs.items():
        return False
    return args[0].ndim == 2 and args[1].dtype == torch.long and args[1].shape == args[0].shape[:1]


class Layers(TorchFunctionMode):
    """``mapped`` are the tensors that have a row for each worker, and ``own`` has those that they stand in for."""

    def __init__(self, mapped: Mapping[str, Tensor], own: Mapping[str, Tensor], device: torch.device) -> None:
        super().__init__()
        self._mapped = {id(tensor): own[name] for name, tensor in mapped.items()}
        self._device = device.type

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        call = func
        if func is functional.linear and len(args) > 1 and not kwargs and id(args[1]) in self._mapped:
            has_few_rows = args[0].ndim == args[1].ndim == 2 and args[0].shape[0] < args[0].shape[1]
            call = _transposed_linear if has_few_rows else func
        if func in _WITH_BIAS or func in _WITH_STATISTICS:
            is_narrow = torch.is_autocast_enabled(self._device)
            return self._autocast(call, func in _WITH_BIAS, args, kwargs) if is_narrow else call(*args, **kwargs)
        if func is functional.cross_entropy and _is_plain_loss(args, kwargs) and args[0].element_size() >= 4:
            return _cross_entropy(args[0], args[1], kwargs["ignore_index"])
        if func is functional.embedding and kwargs.get("padding_idx") is not None:
            return _padded_embedding(*args, **kwargs)
        if func in _GRAPH_PROPERTIES:  # a mapped tensor says that it is in no graph
            return func(self._mapped[id(args[0])] if id(args[0]) in self._mapped else torch.func.debug_unwrap(args[0]))
        if func == _GRADIENT and id(args[0]) in self._mapped:
            raise refusal("the step reads a weight's `grad`", "Read it in `on_after_backward`")
        return func(*args, **kwargs)

    def _autocast(self, call: Callable[..., Tensor], has_bias: bool, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Otherwise a bias would widen a layer's output again, and BatchNorm would refuse a narrow input."""
        first = tensors_of([args, kwargs])[0]
        narrow = torch.get_autocast_dtype(self._device)

        def cast(tensor: Tensor) -> Tensor:
            if has_bias:
                return tensor.to(narrow) if tensor.dtype == torch.float32 else tensor
            return tensor.float() if tensor is first and tensor.dtype == narrow else tensor

        args, kwargs = map_tensors((args, kwargs), cast)
        return call(*args, **kwargs) if has_bias else call(*args, **kwargs).to(first.dtype)
