"""The memory that the workers need, which is refused before it is allocated."""

import os
from contextlib import suppress
from pathlib import Path

import torch

from lightning_dopt._describing import size_text


def free_memory(device: torch.device) -> float:
    module = torch.get_device_module(device)
    if hasattr(module, "mem_get_info"):
        return module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)
    limits = [float("inf")]
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError, IndexError):
        limits.append(int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) * 1024)
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


class Budget:
    """An estimate for this process, which holds ``workers`` workers on ``replicas`` sets of weights."""

    def __init__(self, workers: int, replicas: int, available: float, device: torch.device) -> None:
        self._workers = workers
        self._replicas = replicas
        self._available = available
        self._device = device
        self.needed = 0.0

    def claim(self, each: float = 0, shared: float = 0) -> None:
        """Count ``each`` bytes for every set of weights, and ``shared`` bytes once."""
        self.needed += self._replicas * each + shared
        if self.needed > self._available and self._workers > 1:
            raise MemoryError(
                f"{self._workers:,} workers in this process need about {size_text(self.needed)} of memory for their"
                f" weights and optimizer state, and {size_text(self._available)} is free on {self._device}. Use fewer"
                " workers or more devices, or freeze part of the model."
            )
