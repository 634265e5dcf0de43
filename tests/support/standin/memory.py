"""The stand-in's storage, which is a hidden copy on the host, and the meter of its bytes and syncs."""

import os
import sys
import weakref
from collections import Counter

import torch
from torch import Tensor

NAME = "standin"
DEVICE = f"{NAME}:0"
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

_THEIRS = ("torch.autograd", "torch.optim", "torch.nn", "torch._functorch", "tests.device", "tests.support.wide")
_aten, _is_cow = torch.ops.aten, torch._C._is_cow_tensor


class Meter:
    """This process's host syncs by ``file:line``, its bytes on the device, and the library's kernels by file."""

    def __init__(self):
        self.syncs = Counter()
        self.live = self.peak = 0
        self.kernels = None  # set it to a Counter to count

    def reset(self):
        """Forget the syncs, and measure the peak from here."""
        self.syncs, self.peak = Counter(), self.live

    def note_sync(self):
        frame = sys._getframe()
        while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(("torch.", f"{__package__}.")):
            frame = frame.f_back
        self.syncs[f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"] += 1

    def note_kernel(self):
        """A kernel is the library's own unless a module, autograd, an optimizer or a test launched it."""
        frame = sys._getframe()
        while frame and not (module := frame.f_globals.get("__name__", "")).startswith(_THEIRS):
            if module.startswith("lightning_dopt") and frame.f_code.co_name != "__torch_function__":
                self.kernels[module] += 1
                return
            frame = frame.f_back

    def grow(self, nbytes):
        self.live += nbytes
        self.peak = max(self.peak, self.live)


meter = Meter()


class _Block:
    """Bytes that count while a storage refers to them. Copy-on-write twins refer to the same block."""

    next_address = 1 << 60

    def __init__(self, nbytes):
        meter.grow(nbytes)
        weakref.finalize(self, meter.grow, -nbytes)


def device_storage(host, block=None):
    address = _Block.next_address
    _Block.next_address += (host.nbytes() // 512 + 1) * 512
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device(DEVICE), host.nbytes())
    storage.host, storage.block, storage.shared = host, block or _Block(host.nbytes()), block is not None
    return storage


def _lay(tensor, storage, like):
    """Point ``tensor`` at ``storage``, with the geometry of ``like``. It reads no data."""
    geometry = like.storage_offset(), like.shape, like.stride()
    _aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, tensor, storage, *geometry)
    torch._C._set_conj(tensor, like.is_conj())
    torch._C._set_neg(tensor, like.is_neg())
    return tensor


def on_device(value):
    return isinstance(value, Tensor) and value.device.type == NAME


def host_view(tensor):
    if not on_device(tensor):
        return tensor
    return _lay(torch.empty(0, dtype=tensor.dtype), tensor.untyped_storage().host, tensor)


def device_view(host, storage=None):
    storage = device_storage(host.untyped_storage()) if storage is None else storage
    return _lay(torch._C._acc.create_empty_tensor((0,), host.dtype), storage, host)


def follow(tensor, host):
    """Repeat on ``tensor`` what a kernel did to its host view: a new shape, or parting from a twin."""
    storage = tensor.untyped_storage()
    if storage.shared and not _is_cow(host):
        storage.shared = False
        storage.block = None  # the last holder of a block takes it over, and so adds nothing
        storage.block = _Block(storage.nbytes())
    if host.untyped_storage().nbytes() != storage.nbytes():
        _lay(tensor, device_storage(host.untyped_storage()), host)
    elif (host.shape, host.stride()) != (tensor.shape, tensor.stride()):
        _lay(tensor, storage, host)
