"""Noticing the collectives that a user's code calls."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch.distributed as dist

from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._patching import patched

_ALL = (
    *("barrier", "all_reduce", "reduce", "broadcast", "broadcast_object_list"),
    *("all_gather", "all_gather_into_tensor", "all_gather_object", "gather", "gather_object"),
)


def noting_collectives(
    note: Callable[[], None], transport: Transport | None = None, names: Sequence[str] = _ALL
) -> AbstractContextManager[None]:
    """``note`` is called before each in this thread, but for those of ``transport``."""
    thread = threading.get_ident()

    def noting(collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread and not (transport is not None and transport.is_calling):
            note()
        return collective(*args, **kwargs)

    return patched(*((dist, name, partial(noting, getattr(dist, name))) for name in names))
