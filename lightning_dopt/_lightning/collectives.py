"""Noticing the collectives that a user's code calls."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from types import FunctionType
from typing import Any

import torch.distributed as dist

from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.groups import Groups
from lightning_dopt._patching import patched

_KINDS = ("barrier", "monitored_barrier", "broadcast", "reduce", "gather", "scatter", "all_")
_ALL = [name for name, each in vars(dist).items() if name.startswith(_KINDS) and type(each) is FunctionType]
"""By their kind, since torch adds and renames them."""


def users_collectives(groups: Groups) -> list[str]:
    return [name for name in _ALL if name not in groups.own_collectives]


def noting_collectives(
    note: Callable[[], None], names: Sequence[str], transport: Transport | None = None
) -> AbstractContextManager[None]:
    """``note`` is called before each in this thread, but for those of ``transport``."""
    thread = threading.get_ident()

    def noting(collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread and not (transport is not None and transport.is_calling):
            note()
        return collective(*args, **kwargs)

    return patched(*((dist, name, partial(noting, getattr(dist, name))) for name in names))
