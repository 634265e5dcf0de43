"""Objects as the calls that would make them."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch

from lightning_dopt.arguments import parameters_of

_CASTS = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_MOST_ITEMS = 8


def text_of(value: Any) -> str:
    """It is short, and has no address in it."""
    if isinstance(value, functools.partial):
        given = [*map(text_of, value.args), *(f"{name}={text_of(each)}" for name, each in value.keywords.items())]
        return f"partial({', '.join([text_of(value.func), *given])})"
    if isinstance(value, torch.dtype):
        return repr(_CASTS.get(value, value))
    if (isinstance(value, Sequence) and not isinstance(value, str)) or getattr(value, "shape", None):
        text = f"[{', '.join(map(text_of, value))}]" if len(value) <= _MOST_ITEMS else ""
        return text if 0 < len(text) <= 120 else f"<{len(value):,} items>"
    if hasattr(value, "__name__"):
        return str(value.__name__)
    return type(value).__name__ if type(value).__repr__ is object.__repr__ else repr(value)


def size_text(nbytes: float) -> str:
    """A number of bytes as people write it, such as ``4.7 MB``."""
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 1000:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} TB"


def plain_of(value: Any) -> Any:
    """What any logger takes."""
    return value if value is None or isinstance(value, int | float | str) else text_of(value).strip("'")


def arguments_of(instance: Any) -> dict[str, Any]:
    """Those that it keeps in attributes of the same names. A Trainer sets a strategy's environment itself."""
    names = (name for name in parameters_of(type(instance)) if name != "cluster_environment")
    return {name: vars(instance)[name] for name in names if name in vars(instance)}


def call_of(instance: Any, routine: Collection[str] = ()) -> str:
    """Arguments that are None by default are left out while they are, and ``routine`` ones while at any default."""
    parameters = parameters_of(type(instance))
    shown = []
    for name, value in arguments_of(instance).items():
        default = parameters[name].default
        text = text_of(value)
        if text != text_of(default) or not (default is None or name in routine):
            shown.append(f"{name}={text}")
    return f"{type(instance).__name__}({', '.join(shown)})"


class Described:
    """Its ``repr`` shows its arguments."""

    def __repr__(self) -> str:
        return call_of(self)
