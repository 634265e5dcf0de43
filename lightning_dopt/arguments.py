"""Checks on what users type. Each returns the value in its canonical form, or raises."""

import difflib
import math
import numbers
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch

_WIRE_FORMATS = {
    "none": None,
    "bf16": torch.bfloat16,
    "bfloat16": torch.bfloat16,
    "fp16": torch.float16,
    "float16": torch.float16,
    "half": torch.float16,
}


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that proposes the known words nearest to ``word``, or nothing."""
    near = difflib.get_close_matches(word, list(known), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def choice(name: str, value: Any, options: Iterable[str]) -> str:
    """One of ``options``, whatever its case, hyphens and spaces."""

    def key(word: str) -> str:
        return "".join(letter for letter in word.lower() if letter not in "-_ \t\r\n")

    known = {key(option): option for option in options}
    if isinstance(value, str) and key(value) in known:
        return known[key(value)]
    hint = suggestion(str(value).lower(), known.values())
    raise ValueError(f"`{name}={value!r}` is not one of {', '.join(known.values())}.{hint}")


def _number(name: str, value: Any) -> float:
    # YAML 1.1 reads 1e-3 as a string.
    if isinstance(value, bool) or not isinstance(value, numbers.Real | str):
        raise TypeError(f"`{name}` must be a number, not {value!r}.")
    try:
        number = float(value)
    except ValueError:
        raise ValueError(f"`{name}` must be a number, not {value!r}.") from None
    if not math.isfinite(number):
        raise ValueError(f"`{name}` must be finite, not {value!r}.")
    return number


def count(name: str, value: Any, minimum: int = 1) -> int:
    """A whole number of at least ``minimum``."""
    number = _number(name, value)
    if not number.is_integer() or number < minimum:
        raise ValueError(f"`{name}` must be a whole number of at least {minimum}, not {value!r}.")
    return int(value) if isinstance(value, numbers.Integral) else int(number)


def optional_count(name: str, value: Any, minimum: int = 1) -> int | None:
    return None if value is None else count(name, value, minimum)


def real(name: str, value: Any, interval: str = "(0, inf)") -> float:
    """A finite number in ``interval``, which is written as in mathematics."""
    number = _number(name, value)
    low, high = map(float, interval[1:-1].split(","))
    above = number >= low if interval[0] == "[" else number > low
    below = number <= high if interval[-1] == "]" else number < high
    if not (above and below):
        raise ValueError(f"`{name}` must be in {interval}, not {value!r}.")
    return number


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"`{name}` must be True or False, not {value!r}.")
    return bool(value)


def patterns(name: str, value: Any) -> list[str]:
    """Glob patterns. One may stand alone."""
    items = list(value) if isinstance(value, list | tuple | set) else [value]
    if not all(isinstance(item, str) for item in items):
        raise TypeError(f"`{name}` must be a list of glob patterns on state_dict names, not {value!r}.")
    return items


def duration(name: str, value: Any) -> timedelta:
    """A positive ``timedelta``, or a number of seconds."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    return timedelta(seconds=real(name, seconds))


def wire_format(value: Any) -> torch.dtype | None:
    """The dtype that a ``compression`` argument names."""
    return _WIRE_FORMATS[choice("compression", str(value).removeprefix("torch."), _WIRE_FORMATS)]


def group_size(value: Any) -> int | str:
    if isinstance(value, str) and any(letter.isalpha() for letter in value):
        return choice("group_size", value, ["node"])
    return count("group_size", value)


def optimizer_factory(name: str, value: Any) -> Callable[..., torch.optim.Optimizer]:
    """A callable from parameters to an optimizer, tried out on a matrix of its own."""
    problem = f"`{name}` must be a callable from parameters to a torch optimizer, such as"
    problem += " `functools.partial(torch.optim.SGD, lr=0.7)`"
    if not callable(value):
        raise TypeError(f"{problem}, not {type(value).__name__}.")
    try:
        optimizer = value([torch.nn.Parameter(torch.zeros(2, 2))])
    except Exception as error:
        raise TypeError(f"{problem}. Calling it raised {error!r}.") from error
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"{problem}. It returned {type(optimizer).__name__}.")
    return value
