"""How flat storage becomes the bytes of a message, and back."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dopt._flat import ALIGNMENT, Entry, Schema, coded_width, regapped, rounded_up
from lightning_dopt._stacks import in_layout
from lightning_dopt.codecs import BlockCodec, Codec
from lightning_dopt.vector import Vector

Format = tuple[torch.Size, torch.dtype]


class Arrangement:
    """The flat storage, of this ``schema``, in which a vector meets the wire."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema

    def of(self, vector: Vector) -> Vector:
        """It may be ``vector`` itself."""
        return in_layout(vector, self.schema)

    def into(self, flat: Vector, vector: Vector) -> Vector:
        """Give ``vector`` the values of ``flat``, and return it."""
        return vector if flat is vector else vector.copy_(flat)


class Piece(ABC):
    """A run of flat storage that is encoded at once, into tensors of the given ``formats``.

    If it ``takes_rows``, the values and the fields may have a row for each of several workers.
    """

    formats: list[Format]
    takes_rows = True

    def __init__(self, part: torch.dtype, start: int, stop: int) -> None:
        self.part = part
        self.start = start
        self.stop = stop

    def of(self, vector: Vector) -> Tensor:
        whole = vector.parts[self.part]
        return whole if whole.shape[-1] == self.stop - self.start else whole[..., self.start : self.stop]

    @cached_property
    def sizes(self) -> list[int]:
        """The bytes that each of its tensors takes in a message."""
        return [rounded_up(shape.numel() * dtype.itemsize, 16) for shape, dtype in self.formats]

    @abstractmethod
    def encode(self, values: Tensor, fields: Sequence[Tensor]) -> None: ...

    @abstractmethod
    def decode(self, fields: Sequence[Tensor]) -> Tensor:
        """It may be a view of ``fields``, so the caller must not write to it."""


class Plain(Piece):
    """Numbers that travel as they are, or rounded to a narrower dtype."""

    def __init__(self, part: torch.dtype, size: int, sent_as: torch.dtype) -> None:
        super().__init__(part, 0, size)
        self.formats = [(torch.Size([size]), sent_as)]

    @override
    def encode(self, values: Tensor, fields: Sequence[Tensor]) -> None:
        fields[0].copy_(values)

    @override
    def decode(self, fields: Sequence[Tensor]) -> Tensor:
        return fields[0]


class Blocks(Piece):
    """Consecutive tensors, or parts of them, under one of our own codecs."""

    def __init__(self, codec: BlockCodec, part: torch.dtype, start: int, lengths: list[int]) -> None:
        self._codec = codec
        self._lengths = lengths
        self._unit = ALIGNMENT // part.itemsize
        super().__init__(part, start, start + sum(rounded_up(length, self._unit) for length in lengths))
        rows = sum(-(-length // codec.block) for length in lengths)
        self.formats = codec.formats(rows, lengths)

    @override
    def encode(self, values: Tensor, fields: Sequence[Tensor]) -> None:
        blocks = regapped(values, self._lengths, self._unit, self._codec.block).unflatten(-1, (-1, self._codec.block))
        for field, part in zip(fields, self._codec.encode_blocks(blocks, self._lengths), strict=True):
            field.copy_(part)

    @override
    def decode(self, fields: Sequence[Tensor]) -> Tensor:
        blocks = self._codec.decode_blocks(fields, self._lengths, self.part)
        return regapped(blocks.flatten(-2), self._lengths, self._codec.block, self._unit)


class OneTensor(Piece):
    """A tensor under any codec, which gets copies and so may change them. Complex numbers are given as pairs."""

    takes_rows = False

    def __init__(self, codec: Codec, entry: Entry, device: torch.device) -> None:
        super().__init__(entry.part, entry.start, entry.stop)
        self._codec = codec
        self._entry = entry
        self._device = device
        sample = torch.linspace(-1, 2, entry.stop - entry.start, dtype=entry.part, device=device)
        self.formats = [(part.shape, part.dtype) for part in self._encoded(sample)]

    def _shaped(self, values: Tensor) -> Tensor:
        tensor = self._entry.shaped(values)
        return torch.view_as_real(tensor) if tensor.is_complex() else tensor

    def _encoded(self, values: Tensor) -> Sequence[Tensor]:
        parts = self._codec.encode(self._shaped(values).clone(memory_format=torch.contiguous_format))
        if not isinstance(parts, Sequence) or not all(isinstance(part, Tensor) for part in parts):
            kinds = [type(part).__name__ for part in parts] if isinstance(parts, Sequence) else type(parts).__name__
            raise TypeError(f"{type(self._codec).__name__}.encode must return a list of tensors, not {kinds}.")
        return parts

    @override
    def encode(self, values: Tensor, fields: Sequence[Tensor]) -> None:
        parts = self._encoded(values)
        if (formats := [(part.shape, part.dtype) for part in parts]) != self.formats:
            raise ValueError(
                f"For {self._entry.name}, {type(self._codec).__name__}.encode gave {_text(self.formats)} at first and"
                f" {_text(formats)} now. Their shapes and dtypes must not depend on the values, since the receiver"
                " makes room for them beforehand."
            )
        for field, part in zip(fields, parts, strict=True):
            field.copy_(part)

    @override
    def decode(self, fields: Sequence[Tensor]) -> Tensor:
        values = torch.zeros(self.stop - self.start, dtype=self.part, device=self._device)
        target = self._shaped(values)
        result = self._codec.decode([field.clone() for field in fields], target.contiguous())
        if not isinstance(result, Tensor) or result.shape != target.shape:
            found = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(
                f"For {self._entry.name}, {type(self._codec).__name__}.decode must return a tensor of shape"
                f" {tuple(target.shape)}, as `like` has. It returned {found}."
            )
        target.copy_(result)
        return values


def _text(formats: Sequence[Format]) -> str:
    return ", ".join(f"{tuple(shape)} {dtype}" for shape, dtype in formats) or "nothing"


def is_ours(codec: Codec | None) -> bool:
    """Whether its blocks can be encoded without its ``encode`` and ``decode``, which a subclass may have changed."""
    return isinstance(codec, BlockCodec) and (type(codec).encode, type(codec).decode) == (
        BlockCodec.encode,
        BlockCodec.decode,
    )


def pieces_of(schema: Schema, compression: torch.dtype | Codec | None, shares: int = 1) -> list[Piece]:
    """They depend on nothing that differs between processes, and can be dealt evenly into ``shares``."""
    if not isinstance(compression, Codec):
        return [Plain(part, size, compression or part) for part, size in schema.sizes.items()]
    entries = [entry for entry in schema.entries if entry.stop > entry.start]
    if not (isinstance(compression, BlockCodec) and is_ours(compression)):
        return [OneTensor(compression, entry, schema.device) for entry in entries]
    size = max(1, sum(schema.sizes.values()))
    count = rounded_up(math.ceil(size / coded_width(schema.device, size)), shares)
    width = rounded_up(math.ceil(size / count), compression.block)
    by_part = ([entry for entry in entries if entry.part == part] for part in schema.sizes)
    return [piece for run in by_part for piece in _joined(compression, run, width, schema.device)]


def _joined(codec: BlockCodec, entries: Sequence[Entry], width: int, device: torch.device) -> Iterator[Piece]:
    """Pieces of about ``width`` numbers. A tensor whose memory is not in row-major order goes alone."""
    start = 0
    lengths = list[int]()
    filled = 0
    for entry in entries:
        position = entry.start
        while position < entry.stop:
            if lengths and (filled >= width or not entry.is_row_major):
                yield Blocks(codec, entry.part, start, lengths)
                lengths = []
                filled = 0
            if not entry.is_row_major:
                yield OneTensor(codec, entry, device)
                break
            start = start if lengths else position
            lengths.append(min(entry.stop - position, rounded_up(width - filled, codec.block)))
            position = position + lengths[-1]
            filled = filled + lengths[-1]
    if lengths:
        yield Blocks(codec, entries[0].part, start, lengths)


def bytes_of(pieces: Sequence[Piece]) -> int:
    return sum(sum(piece.sizes) for piece in pieces)


def rows_at_once(pieces: Sequence[Piece], device: torch.device) -> int:
    """The workers to encode or decode together. It does not depend on how their vectors are cut into pieces."""
    if not all(piece.takes_rows for piece in pieces):
        return 1
    size = sum(piece.stop - piece.start for piece in pieces)
    return max(1, coded_width(device, size) // max(1, size))


class Packets:
    """``count`` rows of ``bytes``, each one worker's message. ``fields[row][i]`` are the tensors of ``pieces[i]``."""

    def __init__(self, pieces: Sequence[Piece], count: int, device: torch.device) -> None:
        formats = [each for piece in pieces for each in piece.formats]
        sizes = [size for piece in pieces for size in piece.sizes]
        self.bytes = torch.zeros(count, sum(sizes), dtype=torch.uint8, device=device)
        self.columns: list[list[Tensor]] = []
        """``columns[i]`` are the tensors of ``pieces[i]`` with all rows."""
        if count:
            columns = iter(
                raw.view(dtype)[:, : shape.numel()].view(count, *shape)
                for raw, (shape, dtype) in zip(self.bytes.split(sizes, dim=1), formats, strict=False)
            )
            self.columns = [[next(columns) for _ in piece.formats] for piece in pieces]

    @cached_property
    def fields(self) -> list[list[list[Tensor]]]:
        rows = [[column.unbind() for column in piece] for piece in self.columns]
        return [[[column[row] for column in piece] for piece in rows] for row in range(len(self.bytes))]

    def at(self, rows: int | slice) -> list[list[Tensor]]:
        """For each piece, the tensors of one row or of several."""
        if isinstance(rows, int):
            return self.fields[rows]
        return [[column[rows] for column in piece] for piece in self.columns]

    def message(self, first: int = 0, count: int | None = None) -> Tensor:
        return self.bytes[first : None if count is None else first + count].view(-1)


def decoded(pieces: Sequence[Piece], fields: Sequence[Sequence[Tensor]], schema: Schema) -> Vector:
    """One packet as a vector, which may be a view of it."""
    if all(isinstance(piece, Plain) for piece in pieces):
        parts = {piece.part: own[0].to(schema.device, piece.part) for piece, own in zip(pieces, fields, strict=True)}
        return Vector.flat(schema, parts if parts.keys() == schema.sizes.keys() else None)
    vector = Vector.flat(schema)
    for piece, own in zip(pieces, fields, strict=True):
        piece.of(vector).copy_(piece.decode(own))
    return vector
