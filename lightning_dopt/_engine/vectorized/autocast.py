"""Autocast under ``vmap``, whose rules take some operations apart before autocast sees them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lightning_dopt._engine.structures import map_tensors, tensors_of

_WITH_BIAS = {functional.linear, functional.conv1d, functional.conv2d, functional.conv3d}
_WITH_BIAS |= {functional.conv_transpose1d, functional.conv_transpose2d, functional.conv_transpose3d}
_WITH_STATISTICS = {functional.batch_norm, functional.instance_norm}


class Autocasting(TorchFunctionMode):
    """Without it, a bias would widen a layer's output again, and BatchNorm would refuse a narrow input."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _WITH_BIAS and func not in _WITH_STATISTICS:
            return func(*args, **kwargs)
        first = tensors_of([args, kwargs])[0]
        if not torch.is_autocast_enabled(first.device.type):
            return func(*args, **kwargs)
        narrow = torch.get_autocast_dtype(first.device.type)
        old, new = (torch.float32, narrow) if func in _WITH_BIAS else (narrow, torch.float32)

        def cast(tensor: Tensor) -> Tensor:
            return tensor.to(new) if tensor.dtype == old and (func in _WITH_BIAS or tensor is first) else tensor

        args, kwargs = map_tensors((args, kwargs), cast)
        result = func(*args, **kwargs)
        return result if func in _WITH_BIAS else result.to(first.dtype)
