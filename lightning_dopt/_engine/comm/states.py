"""Sending a large state, such as a worker's, with no second copy of it at either end."""

import io
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_dopt._engine.comm.swaps import Swap
from lightning_dopt._engine.comm.transport import Transport


class _Outline(pickle.Pickler):
    """Leaves out the tensors' numbers."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not Tensor or value.layout != torch.strided or value.is_quantized:
            return None
        stride = torch.empty_like(value, device="meta").stride()
        dense = value.detach().resolve_conj()
        self.tensors.append(dense if value.stride() == stride else torch.empty_like(value).copy_(dense))
        return value.shape, stride, value.dtype


class _Room(pickle.Unpickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_load(self, outline: Any) -> Tensor:
        shape, stride, dtype = outline
        self.tensors.append(torch.empty_strided(shape, stride, dtype=dtype))
        return self.tensors[-1]


def _parcels(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """The tensors' bytes, in runs of a small part of them all. Under NCCL each passes through the device."""
    width = min(max(sum(tensor.nbytes for tensor in tensors) // 256, 2**16), 2**24)
    parcel = list[Tensor]()
    room = width
    for tensor in (each for each in tensors if each.numel()):
        rest = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
        while len(rest):
            parcel.append(rest[:room])
            rest = rest[room:]
            room = room - len(parcel[-1])
            if not room:
                yield parcel
                parcel = []
                room = width
    if parcel:
        yield parcel


def _pass(transport: Transport, tensors: Sequence[Tensor], peer: int, sending: bool) -> None:
    counted = transport.bytes_sent  # which is the training's traffic
    for parcel in _parcels(tensors):
        sizes = [len(each) for each in parcel]
        message = torch.empty(sum(sizes), dtype=torch.uint8, device=transport.device if transport.nccl else "cpu")
        pairs = list(zip(message.split(sizes), parcel, strict=True))
        if sending:
            for place, piece in pairs:
                place.copy_(piece)
            transport.finish(transport.start_swap(Swap({peer: message}, {})))
        else:
            transport.finish(transport.start_swap(Swap({}, {peer: message})))
            for place, piece in pairs:
                piece.copy_(place)
    transport.bytes_sent = counted


def send(transport: Transport, value: Any, peer: int) -> None:
    outline = _Outline(file := io.BytesIO())
    outline.dump(value)
    text = torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8)
    for tensors in ([torch.tensor([len(text)])], [text], outline.tensors):
        _pass(transport, tensors, peer, sending=True)


def receive(transport: Transport, peer: int) -> Any:
    _pass(transport, [size := torch.zeros(1, dtype=torch.int64)], peer, sending=False)
    _pass(transport, [text := torch.empty(int(size), dtype=torch.uint8)], peer, sending=False)
    room = _Room(io.BytesIO(text.numpy().tobytes()))
    value = room.load()
    _pass(transport, room.tensors, peer, sending=False)
    return value


def to_first(transport: Transport, values: Iterator[Any]) -> Iterator[Any]:
    """Everyone's ``values`` on process 0. They are made and sent one at a time."""
    if transport.rank > 0 and not transport.alone():
        for value in values:
            send(transport, value, 0)
            del value
        send(transport, None, 0)
        return
    yield from values
    if transport.alone():
        return
    for peer in transport.world[1:]:
        while (value := receive(transport, peer)) is not None:
            yield value
