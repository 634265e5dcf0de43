"""A device's streams and events. Under NCCL it is the device that waits for the network, and the host runs on."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch


class Streams:
    """On a device that has none, everything simply runs in turn."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module = torch.get_device_module(device)
        self.exist = device.type != "cpu" and hasattr(self._module, "Stream")
        self._stalls: deque[tuple[Any, Any]] = deque()
        self._seconds = 0.0

    @cached_property
    def _side(self) -> Any:
        return self._module.Stream(self._device)

    def aside(self, work: Callable[[], None]) -> list[Any]:
        """Queue ``work`` behind what is queued now, but not in the way of what follows. Returns what to wait for."""
        if not self.exist:
            work()
            return []
        self._side.wait_stream(self._module.current_stream(self._device))
        with self._module.stream(self._side):
            work()
        return [self._side.record_event()]

    @contextmanager
    def stalling(self) -> Iterator[None]:
        """Around calls that make the current stream wait."""
        began = self._module.Event(enable_timing=True)
        ended = self._module.Event(enable_timing=True)
        began.record()
        yield
        ended.record()
        self._stalls.append((began, ended))
        if len(self._stalls) > 1000:
            self.seconds_stalled()

    def seconds_stalled(self) -> float:
        """The stalls that the device has got through. It does not wait for the others."""
        while self._stalls and self._stalls[0][1].query():
            began, ended = self._stalls.popleft()
            self._seconds += began.elapsed_time(ended) / 1000
        return self._seconds
