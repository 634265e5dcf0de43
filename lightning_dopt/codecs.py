"""Ways to make a tensor small for the wire."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from fractions import Fraction
from typing import Annotated, Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dopt import _two_bits, arguments
from lightning_dopt._flat import regapped, widened

__all__ = ["Codec", "Compression", "TopK"]

_CASTS = {
    "bf16": torch.bfloat16,
    "bfloat16": torch.bfloat16,
    "fp16": torch.float16,
    "float16": torch.float16,
    "half": torch.float16,
}


class Codec(ABC):
    """A lossy form of a tensor. Subclass it, and pass an instance as a strategy's ``compression``.

    It is applied to each tensor on its own, and must keep no state. Error feedback is the library's business.

    Example::

        class Signs(Codec):
            def encode(self, tensor):
                return [tensor.sign().to(torch.int8), tensor.abs().mean()]

            def decode(self, parts, like):
                signs, size = parts
                return signs * size
    """

    @abstractmethod
    def encode(self, tensor: Tensor) -> Sequence[Tensor]:
        """The tensors that travel. Their shapes and dtypes may depend only on the shape and dtype of ``tensor``."""

    @abstractmethod
    def decode(self, parts: Sequence[Tensor], like: Tensor) -> Tensor:
        """What the receiver makes of ``parts``. ``like`` has the shape, dtype and device of the encoded tensor."""

    def __repr__(self) -> str:
        values = (f"{name}={value!r}" for name, value in vars(self).items() if isinstance(value, int | float | str))
        return f"{type(self).__name__}({', '.join(values)})"


class BlockCodec(Codec):
    """A codec that treats each run of ``block`` numbers alone, so that many tensors take one set of kernels.

    ``lengths`` are those of the tensors. In ``blocks`` each begins a new row, and its last is filled up with zeros.
    The blocks and their parts may have one more dimension in front, for several workers.
    """

    block: int

    @abstractmethod
    def formats(self, rows: int, lengths: Sequence[int]) -> list[tuple[torch.Size, torch.dtype]]:
        """The shapes and dtypes of what :meth:`encode_blocks` returns."""

    @abstractmethod
    def encode_blocks(self, blocks: Tensor, lengths: Sequence[int]) -> list[Tensor]: ...

    @abstractmethod
    def decode_blocks(self, parts: Sequence[Tensor], lengths: Sequence[int], dtype: torch.dtype) -> Tensor: ...

    @override
    def encode(self, tensor: Tensor) -> Sequence[Tensor]:
        lengths = [tensor.numel()]
        return self.encode_blocks(regapped(tensor.reshape(-1), lengths, 1, self.block).view(-1, self.block), lengths)

    @override
    def decode(self, parts: Sequence[Tensor], like: Tensor) -> Tensor:
        return self.decode_blocks(parts, [like.numel()], like.dtype).view(-1)[: like.numel()].view(like.shape)


class Integers(BlockCodec):
    """``"int8"`` and ``"int4"``: each block is rounded to whole multiples of a float32 scale of its own."""

    block = 256

    def __init__(self, bits: int) -> None:
        self.bits = bits
        self._largest = 2 ** (bits - 1) - 1

    @override
    def formats(self, rows: int, lengths: Sequence[int]) -> list[tuple[torch.Size, torch.dtype]]:
        return [(torch.Size([rows, self.block * self.bits // 8]), torch.int8), (torch.Size([rows, 1]), torch.float32)]

    @override
    def encode_blocks(self, blocks: Tensor, lengths: Sequence[int]) -> list[Tensor]:
        blocks = blocks.to(widened(blocks.dtype))
        scales = (blocks.abs().amax(-1, keepdim=True) / self._largest).float()
        # A block of zeros gives 0/0. One that is not finite stays so by its scale.
        levels = (blocks / scales).round_().nan_to_num_(0).clamp_(-self._largest, self._largest)
        if self.bits == 4:
            low, high = levels.chunk(2, dim=-1)
            levels = torch.add(low, high, alpha=16)
        return [levels.to(torch.int8), scales]

    @override
    def decode_blocks(self, parts: Sequence[Tensor], lengths: Sequence[int], dtype: torch.dtype) -> Tensor:
        levels, scales = parts
        if self.bits == 4:
            high = (levels + 8) >> 4
            levels = torch.cat([torch.sub(levels, high, alpha=16), high], dim=-1)
        return levels.to(widened(dtype)).mul_(scales).to(dtype)

    @override
    def __repr__(self) -> str:
        return f"int{self.bits}"


def _largest(rows: Tensor, count: int) -> Tensor:
    """The places of each row's ``count`` largest numbers, in descending order.

    They lie in the ``count`` columns with the largest maxima, and two small selections are quicker than a large one.
    """
    height = 2 ** int(math.log2(rows.shape[1] / count) / 2)
    if height < 4:
        return rows.topk(count, dim=1).indices
    table = rows.view(len(rows), height, -1)
    columns = table.amax(1).topk(count, dim=1, sorted=False).indices
    chosen = table.gather(2, columns[:, None].expand(-1, height, -1)).view(len(rows), -1).topk(count, dim=1).indices
    return columns.gather(1, chosen % count).add_(chosen // count, alpha=table.shape[2])


class TopK(BlockCodec):
    """Keeps the largest magnitudes in each run of 4,096 numbers, as bf16 with 16-bit positions.

    Args:
        fraction: The share of the numbers to keep, in (0, 1]. Each costs four bytes.
        bits: With 2, each costs 14 bits with its position. The larger half of a run's kept numbers become their sign
            times their mean magnitude, and so do the others.

    Example::

        Trainer(strategy=LocalSGD(period=8, delay=4, compression=TopK(1 / 32)))
    """

    block = 4096
    bits = 16

    def __init__(self, fraction: float, bits: int = 16) -> None:
        self.fraction = arguments.real("fraction", fraction, "(0, 1]")
        self.bits = arguments.count("bits", bits)
        if self.bits not in (2, 16):
            raise ValueError(f"`bits` must be 16 or 2, not {bits!r}.")

    def _kept(self, length: int) -> int:
        whole, rest = divmod(length, self.block)
        return whole * math.ceil(self.fraction * self.block) + math.ceil(self.fraction * rest)

    @override
    def formats(self, rows: int, lengths: Sequence[int]) -> list[tuple[torch.Size, torch.dtype]]:
        shape = torch.Size([sum(map(self._kept, lengths))])
        if self.bits == 2:
            return _two_bits.formats(rows, shape.numel())
        return [(shape, torch.bfloat16), (shape, torch.int16)]

    @override
    def encode_blocks(self, blocks: Tensor, lengths: Sequence[int]) -> list[Tensor]:
        counts = list(map(self._kept, lengths))
        each = self._kept(self.block)
        places = _largest(blocks.abs().reshape(-1, self.block), each).view(*blocks.shape[:-1], each)
        if self.bits == 2:
            return _two_bits.encode(blocks.gather(-1, places), places, counts)
        parts = blocks.gather(-1, places).bfloat16(), places.to(torch.int16)
        return [regapped(part.flatten(-2), counts, each, 1) for part in parts]

    @override
    def decode_blocks(self, parts: Sequence[Tensor], lengths: Sequence[int], dtype: torch.dtype) -> Tensor:
        counts = list(map(self._kept, lengths))
        each = self._kept(self.block)
        if self.bits == 2:
            values, places = _two_bits.decode(parts, counts, each)
            blocks = values.new_zeros((*values.shape[:-1], self.block), dtype=dtype)
            return blocks.scatter_add_(-1, places, values.to(dtype))
        given = (*parts, parts[0].abs() < torch.inf)
        values, places, finite = (regapped(part, counts, 1, each).unflatten(-1, (-1, each)) for part in given)
        # If nothing that was kept is finite, something that was left out may not be either.
        rest = torch.where(finite.any(-1, keepdim=True), 0.0, torch.nan).to(dtype)
        blocks = rest.expand(*rest.shape[:-1], self.block).clone(memory_format=torch.contiguous_format)
        return blocks.scatter_add_(-1, places.long(), values.to(dtype))

    @override
    def __repr__(self) -> str:
        return f"TopK({self.fraction:g}{', bits=2' if self.bits == 2 else ''})"


def checked(name: str, value: Any) -> torch.dtype | Codec | None:
    """The check for an argument that names a wire format."""
    if isinstance(value, Codec):
        return value
    if isinstance(value, type) and issubclass(value, Codec):
        raise TypeError(f"`{name}` needs an instance of {value.__name__}, such as `TopK(1 / 32)`, and not the class.")
    if hasattr(value, "encode") and hasattr(value, "decode") and not isinstance(value, str):
        raise TypeError(f"`{name}` got a {type(value).__name__}. Make that class a subclass of `lightning_dopt.Codec`.")
    text = str(value).removeprefix("torch.")
    if top := re.fullmatch(r"top[-_]?k\((\d*\.?\d+|\d+/[1-9]\d*)(?:,(?:bits=)?(\d+))?\)", text.replace(" ", ""), re.I):
        return TopK(arguments.real(name, float(Fraction(top[1])), "(0, 1]"), int(top[2] or 16))
    word = arguments.choice(name, text, ["none", *_CASTS, "int8", "int4", "TopK(1/32)"])
    return Integers(int(word[-1])) if word.startswith("int") else _CASTS.get(word)


Compression = Annotated[str | torch.dtype | Codec | None, checked]
"""The type of a ``compression`` argument."""
