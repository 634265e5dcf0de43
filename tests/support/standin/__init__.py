"""A stand-in for a GPU, in pure Python: device rules, host syncs and device memory, checked on a CPU.

Its tensors lie at made-up addresses, and every operator runs the CPU's kernel on a hidden host copy. So a run gives
the CPU's result, while code that forgets about devices fails as it would under CUDA and NCCL::

    from tests.support import standin

    standin.install()  # in a process of its own

    trainer = Trainer(accelerator=standin.Accelerator(), devices=1, strategy=LocalSGD(workers=4))
    standin.meter.reset()
    trainer.fit(model, loader)
    print(standin.meter.syncs, standin.meter.live, standin.meter.peak)

For a stock run to compare with, pass ``strategy=SingleDeviceStrategy(standin.DEVICE)``.

What it shows:

- An operator raises if it mixes host and device tensors. As under CUDA, a host tensor of no dimensions may be read,
  and indices may be on the host. A random operator needs a generator of the device's. ``.numpy()`` raises.
- ``meter.syncs`` counts, by line of the calling code, each time that the host would wait: ``.item()``, a copy to the
  host, an operator whose result has a shape that depends on the data, a collective of Python objects under NCCL.
- ``meter.live`` and ``meter.peak`` are the bytes of device storage. A copy-on-write twin is free until it is parted.
- ``meter.kernels``, once it is set to a ``Counter``, counts the kernels that the library launches itself.
- With ``devices=2`` the backend calls itself ``"nccl"`` and refuses host tensors. ``process_group_backend="gloo"``
  takes them, and refuses device tensors in sends and receives. Both are gloo underneath. Each process has its own
  meter, and its device is number 0.

Limits:

- ``install`` can't be undone, so tests call it in a forked process, through ``on_processes``.
- The device's type is ``"standin"``, so a branch on ``device.type == "cuda"`` is not taken. Code that asks
  ``torch.distributed.get_backend()`` does take its NCCL branch.
- It can't show streams, overlap, autocast, real NCCL, an allocator's cache or a kernel's workspace. It has no sparse
  tensors, ``torch.compile`` or stock DDP. The global random stream is the CPU's, and pinning does nothing.
- It rests on experimental and private parts of torch, and was written against 2.14.
"""

import functools

import lightning.pytorch as pl
import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.support.standin.distributed import patch_distributed
from tests.support.standin.memory import DEVICE, NAME, meter
from tests.support.standin.operators import patch_torch, register_operators

__all__ = ["DEVICE", "Accelerator", "install", "meter"]


@functools.cache
def install():
    """Add the device to this interpreter, for good."""
    _setup_privateuseone_for_python_backend(NAME)
    torch.autograd.set_multithreading_enabled(False)  # the backward pass stays in the calling thread
    register_operators()
    patch_torch()
    patch_distributed()


class Accelerator(pl.accelerators.Accelerator):
    """For ``Trainer(accelerator=Accelerator(), devices=n)``."""

    def setup_device(self, device):
        pass

    def teardown(self):
        pass

    @staticmethod
    def parse_devices(devices):
        return int(devices)

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device(DEVICE)] * devices

    @staticmethod
    def auto_device_count():
        return 1

    @staticmethod
    def is_available():
        return True

    @staticmethod
    def name():
        return NAME
