"""Keeping a loader's processes alive through a SIGTERM that is meant for the job.

torchrun and SLURM signal every process at once. The training process then goes on to the end of a step and saves, and
torch would fail it as soon as one of its loader's processes died.
"""

import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader


@dataclass(frozen=True)
class Shielded:
    """A ``worker_init_fn``. SIGTERM still ends the process if it comes from its parent, as at a loader's shutdown."""

    inner: Callable[[int], None] | None
    parent: int

    def __call__(self, number: int) -> None:
        if hasattr(signal, "sigwaitinfo"):  # only Linux tells the sender
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            threading.Thread(target=self._listen, daemon=True).start()
        if self.inner is not None:
            self.inner(number)

    def _listen(self) -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != self.parent:
            pass
        os._exit(0)


@contextmanager
def shielded(loader: DataLoader[Any]) -> Iterator[None]:
    """It does not keep the loader alive, since a fit may make a new one for every epoch."""
    loader.worker_init_fn = Shielded(loader.worker_init_fn, os.getpid())
    reference = weakref.ref(loader)
    del loader
    try:
        yield
    finally:
        if (alive := reference()) is not None and isinstance(alive.worker_init_fn, Shielded):
            alive.worker_init_fn = alive.worker_init_fn.inner
