"""Replacing attributes for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

Patch = tuple[Any, str, Any]
"""An object, the name of an attribute, and its value."""

_MISSING = object()


def nothing(*_: Any, **__: Any) -> None:
    """Stands in for a call that must have no effect."""


@contextmanager
def patched(*changes: Patch) -> Iterator[None]:
    """Set each attribute, and afterwards leave no trace, so that the objects still pickle."""
    before = [(owner, name, vars(owner).get(name, _MISSING)) for owner, name, _ in changes]
    for owner, name, value in changes:
        setattr(owner, name, value)
    try:
        yield
    finally:
        for owner, name, value in reversed(before):
            if value is _MISSING:
                delattr(owner, name)
            else:
                setattr(owner, name, value)
