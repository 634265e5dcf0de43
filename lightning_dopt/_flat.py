"""The layout of flat storage, in which many named tensors are views of one tensor per dtype."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_dopt._shards import Cut, is_sharded, local_of

# Vectorised kernels round differently at different alignments, and results must not depend on the layout.
ALIGNMENT = 64
FREE_SCRATCH = 64 * 10**6
"""The bytes of a device that working copies may take whatever the model's size, since fewer chunks save launches."""


def rounded_up(size: int, unit: int = ALIGNMENT) -> int:
    return -(-size // unit) * unit


@cache
def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype to add up in."""
    return torch.promote_types(dtype, torch.float32)


class Entry(NamedTuple):
    """Where one tensor lies: in the flat tensor of dtype ``part``, complex numbers as pairs."""

    name: str
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    part: torch.dtype
    start: int
    stop: int

    @property
    def is_row_major(self) -> bool:
        return torch.empty_strided(self.shape, self.stride, device="meta").is_contiguous()

    def shaped(self, flat: Tensor) -> Tensor:
        """``flat`` may have a row for each of several workers."""
        flat = flat.view(self.dtype) if self.dtype.is_complex else flat
        return flat.as_strided((*flat.shape[:-1], *self.shape), (*flat.stride()[:-1], *self.stride))


class Schema:
    """The places of named tensors in flat storage. Strides (channels_last) are kept.

    Of a sharded tensor it places this process's rows, and ``cuts`` says how that is spread.
    """

    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device, cuts: Mapping[str, Cut] = {}) -> None:
        self.cuts = {name: Cut.of(tensor) for name, tensor in tensors.items() if is_sharded(tensor)}
        self.cuts |= {name: cut for name, cut in cuts.items() if name in tensors}
        self.device = device
        self.entries: list[Entry] = []
        self.sizes: dict[torch.dtype, int] = {}
        for name, tensor in zip(tensors, map(local_of, tensors.values()), strict=True):
            part = tensor.dtype.to_real() if tensor.is_complex() else tensor.dtype
            start = self.sizes.get(part, 0)
            nbytes = tensor.numel() * tensor.element_size()
            stride = torch.empty_like(tensor, device="meta").stride()
            stop = start + nbytes // part.itemsize
            self.entries.append(Entry(name, tensor.shape, stride, tensor.dtype, part, start, stop))
            self.sizes[part] = start + rounded_up(nbytes) // part.itemsize
        self.names = [entry.name for entry in self.entries]
        self.float_sizes = {part: size for part, size in self.sizes.items() if part.is_floating_point}
        self.nbytes = sum(size * part.itemsize for part, size in self.sizes.items())

    def zeros(self, *rows: int) -> dict[torch.dtype, Tensor]:
        return {part: torch.zeros(*rows, size, dtype=part, device=self.device) for part, size in self.sizes.items()}

    def on(self, device: torch.device) -> "Schema":
        """The same places on another device."""
        if device == self.device:
            return self
        twin = copy.copy(self)
        twin.device = device
        vars(twin).pop("whole", None)
        return twin

    @cached_property
    def whole(self) -> "Schema":
        """What it would be without shards."""
        if not self.cuts:
            return self
        shapes = {e.name: (self.cuts[e.name].shape if e.name in self.cuts else e.shape, e.dtype) for e in self.entries}
        return Schema({n: torch.empty(s, dtype=dtype, device="meta") for n, (s, dtype) in shapes.items()}, self.device)

    def starts_of(self, some: "Schema") -> dict[torch.dtype, int] | None:
        """Where the entries of ``some`` begin here, if for each dtype they lie side by side as they do there."""
        own = {entry.name: entry for entry in self.entries}
        starts = dict[torch.dtype, int]()
        for entry in some.entries:
            if entry.name not in own:
                return None
            start = starts.setdefault(entry.part, own[entry.name].start)
            if own[entry.name] != entry._replace(start=start + entry.start, stop=start + entry.stop):
                return None
        return starts

    def only(self, names: Collection[str]) -> "Schema":
        """The schema of those entries that are in ``names``."""
        chosen = [entry for entry in self.entries if entry.name in names]
        if len(chosen) == len(self.entries):
            return self
        shapes = {e.name: torch.empty_strided(e.shape, e.stride, dtype=e.dtype, device="meta") for e in chosen}
        return Schema(shapes, self.device, self.cuts)


def with_own_storage(view: Tensor) -> Tensor:
    """The memory of a dense ``view``, behind a storage of just its size.

    On other devices than these two an address may be a handle, which can't be sliced, so there it stays a view.
    """
    if view.device.type not in ("cpu", "cuda"):
        return view
    start = int(view.storage_offset()) * view.element_size()
    storage = view.untyped_storage()[start : start + view.nbytes]
    return view.new_empty(0).set_(storage, 0, view.shape, view.stride()) if view.numel() else torch.empty_like(view)


def standalone(value: Any, copies: dict[tuple[int, torch.Size], Tensor] | None = None) -> Any:
    """``value`` with its views of flat storage copied to the host: ``torch.save`` writes a view's whole storage."""
    copies = {} if copies is None else copies
    if type(value) is Tensor and not value.is_sparse and value.untyped_storage().nbytes() > value.nbytes:
        key = value.data_ptr(), value.shape
        if key not in copies:
            copies[key] = value.to("cpu", copy=True)
        return copies[key]
    if type(value) is dict:
        return {key: standalone(item, copies) for key, item in value.items()}
    return tuple(standalone(item, copies) for item in value) if type(value) is tuple else value


def on_device(numbers: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """With no wait for the device."""
    return torch.tensor(numbers, dtype=dtype).to(device, non_blocking=True)


def chunks(size: int, width: int) -> Iterator[slice]:
    return (slice(start, min(start + width, size)) for start in range(0, size, width))


def is_free_scratch(nbytes: int) -> bool:
    return nbytes <= FREE_SCRATCH


@cache
def chunk_width(device: torch.device, size: int, copies: int = 1, rows: int = 1) -> int:
    """Elements to work on at a time, out of ``size``. In a stack of several ``rows``, it is those of each row.

    On a CPU it is what stays in the cache. On a device, that many working ``copies`` in float32 take a sixteenth of
    ``size``, or half of the free scratch if that is more.
    """
    elements = 2**17 if device.type == "cpu" else min(max(size // 16, FREE_SCRATCH // 8, 2**13) // copies, 2**24)
    return max(1024, rounded_up(elements // rows))


def coded_width(device: torch.device, size: int) -> int:
    """The elements that a codec works on at a time, out of ``size``. It needs a little over three copies of them."""
    return min(
        max(size // 16, 2**16, 0 if device.type == "cpu" else FREE_SCRATCH // 14), max(2**22, FREE_SCRATCH // 14)
    )


def regapped(flat: Tensor, lengths: Sequence[int], before: int, after: int) -> Tensor:
    """The last dimension of ``flat`` holds runs of these ``lengths``, each filled up to a multiple of ``before``.

    Returns them filled up with zeros to multiples of ``after``. That takes one kernel, or none if there are no gaps.
    """
    runs: list[int] = []
    for length in lengths:
        if runs and runs[-1] % before == 0 and runs[-1] % after == 0:
            runs[-1] += length
        else:
            runs.append(length)
    if len(runs) == 1 and runs[0] % before == 0 and runs[0] % after == 0:
        return flat
    values = flat.split([size for length in runs for size in (length, -length % before)], -1)[::2]
    sizes = [-length % after for length in runs]
    if not any(sizes):
        return torch.cat(values, -1)
    gaps = flat.new_zeros(*flat.shape[:-1], sum(sizes)).split(sizes, -1)
    return torch.cat([each for pair in zip(values, gaps, strict=True) for each in pair], -1)
