"""Parameters that share memory, as after ``decoder.weight.data = encoder.weight.data.T``."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Tie:
    """``tensor`` is a view of the weight named ``to``."""

    tensor: Tensor
    to: str
    offset: int
    shape: torch.Size
    stride: tuple[int, ...]

    def view_of(self, weight: Tensor) -> Tensor:
        return weight.as_strided(self.shape, self.stride, weight.storage_offset() + self.offset)


def _end_of(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


def find_ties(parameters: Mapping[str, Tensor], weights: Collection[str]) -> dict[str, Tie]:
    """The ``parameters`` that lie within one of the ``weights``."""
    # Asking a frozen tensor for its address would end its copy-on-write, so this runs only outside steps.
    plain = {name: p for name, p in parameters.items() if type(p.data) is Tensor and not p.is_sparse and p.numel()}
    ties = {}
    outer = None
    for name in sorted(plain, key=lambda n: (plain[n].data_ptr(), -_end_of(plain[n]), n not in weights)):
        tensor = plain[name]
        if outer is None or tensor.data_ptr() >= _end_of(plain[outer]):
            outer = name
            continue
        whole = plain[outer]
        dense = _end_of(whole) - whole.data_ptr() == whole.nbytes
        if outer in weights and dense and _end_of(tensor) <= _end_of(whole) and tensor.dtype == whole.dtype:
            offset = (tensor.data_ptr() - whole.data_ptr()) // tensor.element_size()
            ties[name] = Tie(tensor, outer, offset, tensor.shape, tensor.stride())
        elif dense and (outer in weights or name in weights):
            raise ValueError(
                f"{name} and {outer} share memory, but neither lies within a trainable other, so the tie can't be kept."
                " Keep one parameter, and take the two as slices of it in `forward`."
            )
    return ties
