"""A site's post: its encoded change for one round, and the checks that one must pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_dopt._engine.sites.packing import Damaged, checksum_of, unpack
from lightning_dopt._engine.sites.record import Member

Format = tuple[torch.Size, torch.dtype]
_FOR_JSON = 4096
_FOR_EACH_TENSOR = 256


@dataclass(frozen=True)
class Shape:
    """What a post holds of one fragment: the parts of each encoded weight, and the buffers."""

    weights: list[list[Format]]
    buffers: list[Format]
    allows_nan: bool
    """Whether the buffers had any to begin with."""

    @property
    def most_bytes(self) -> int:
        formats = [*(each for parts in self.weights for each in parts), *self.buffers]
        return _FOR_JSON + sum(shape.numel() * dtype.itemsize + _FOR_EACH_TENSOR for shape, dtype in formats)

    def check(self, content: dict[str, Any]) -> None:
        weights = [formats_of(parts) for parts in content["weights"]]
        if (weights, formats_of(content["buffers"])) != (self.weights, self.buffers):
            raise Damaged("is not of this model")
        floats = (part for parts in content["weights"] for part in parts if part.is_floating_point())
        is_finite = all(bool((part if part.itemsize > 1 else part.float()).isfinite().all()) for part in floats)
        if not is_finite or not (self.allows_nan or not any(bool(each.isnan().any()) for each in content["buffers"])):
            raise Damaged("is not finite")


def formats_of(tensors: Sequence[Tensor]) -> list[Format]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


@dataclass(frozen=True)
class Post:
    member: Member
    fragments: list[dict[str, Any]]

    @classmethod
    def of(cls, content: bytes | None, life: int, number: int, shapes: Sequence[Shape]) -> "Post":
        """It raises ``Damaged`` for what must not count."""
        if content is None:
            raise Damaged("is gone")
        refuse_size(len(content), shapes)
        value = unpack(content)
        try:
            if value["round"] != number:
                raise Damaged("is of another round")
            for shape, fragment in zip(shapes, value["fragments"], strict=True):
                shape.check(fragment)
            loss = value["loss"] if value["loss"] is not None and math.isfinite(value["loss"]) else None
            member = Member(life, checksum_of(content), value["steps"], value["samples"], len(content), loss)
        except Damaged:
            raise
        except (TypeError, KeyError, ValueError, AttributeError):
            raise Damaged("is not of this model") from None
        return cls(member, value["fragments"])


def most_bytes(shapes: Sequence[Shape]) -> int:
    return sum(shape.most_bytes for shape in shapes)


def refuse_size(size: int, shapes: Sequence[Shape]) -> None:
    if size > most_bytes(shapes):
        raise Damaged("is too large for this model")
