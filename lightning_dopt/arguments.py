"""Arguments that are declared once, with their range, and checked as users type them.

A check takes an argument's name and its value. It returns the value in its canonical form, or raises an error that
names the argument. An argument's type is ``Annotated[type, check]``. ``partitions``, ``codecs``, ``fragments`` and
``sites`` have further types, and ``topologies.TopologyLike`` is for ``Topology.of``.
"""

import difflib
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import partial
from typing import Annotated, Any, TypeVar, get_args, get_origin

import torch

Check = Callable[[str, Any], Any]
_Class = TypeVar("_Class", bound=type)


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


def size(name: str, value: Any) -> int:
    """A count of things that each take memory. No machine holds more than ten million of them."""
    if (number := count(name, value)) > 10**7:
        raise ValueError(f"`{name}={number:,}` is more than any machine holds. The limit is {10**7:,}.")
    return number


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
    """True or False, also as a word."""
    if isinstance(value, str):
        value = {"true": True, "false": False}.get(value.strip().lower(), value)
    if value not in (True, False):
        raise TypeError(f"`{name}` must be True or False, not {value!r}.")
    return bool(value)


def patterns(name: str, value: Any) -> list[str]:
    """Glob patterns. One may stand alone."""
    items = list(value) if isinstance(value, Sequence | set) and not isinstance(value, str) else [value]
    if not all(isinstance(item, str) for item in items):
        raise TypeError(f"`{name}` must be a list of glob patterns on state_dict names, not {value!r}.")
    return items


def function(name: str, value: Any) -> Callable[..., Any]:
    """Anything that can be called."""
    if not callable(value):
        raise TypeError(f"`{name}` must be a function, not {value!r}.")
    return value


def distinct_below(what: str, value: Any, limit: int) -> list[int]:
    """Distinct whole numbers from 0 to below ``limit``, in any collection."""
    given: Iterable[Any] = value if isinstance(value, Iterable) else [None]
    items = [item.tolist() if hasattr(item, "tolist") else item for item in given]
    if not all(type(item) is int and 0 <= item < limit for item in items) or len(set(items)) < len(items):
        raise ValueError(f"{what} must be distinct whole numbers from 0 to {limit - 1}, not {str(value)[:80]}.")
    return items


def reals(name: str, value: Any, interval: str = "(0, inf)") -> list[float]:
    """One number in ``interval`` for each worker, in a sequence or an array."""
    items = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(items, Sequence) or isinstance(items, str) or not items:
        raise TypeError(f"`{name}` must be a list with a number for each worker, not {str(value)[:60]}.")
    return [real(f"{name}[{index}]", item, interval) for index, item in enumerate(items)]


def duration(name: str, value: Any) -> timedelta:
    """A positive ``timedelta``, or a number of seconds. Clocks overflow not far above the limit of thirty years."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    return timedelta(seconds=real(name, seconds, "(0, 1e9]"))


def matches(entry: str, globs: Iterable[str]) -> bool:
    """Whether a name matches any of the patterns."""
    return any(fnmatchcase(entry, pattern) for pattern in globs)


def matching(name: str, globs: Iterable[str], module: torch.nn.Module) -> set[str]:
    """The module's parameters and buffers that match under any of their names. Each pattern must match one."""
    entries = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    matched = set()
    for pattern in globs:
        found = {id(tensor) for entry, tensor in entries if fnmatchcase(entry, pattern)}
        if not found:
            names = [entry for entry, _ in entries]
            hint = suggestion(pattern, names) or f" Its names begin {', '.join(names[:6])}."
            raise ValueError(f"The pattern {pattern!r} in `{name}` matches nothing in the module's state_dict.{hint}")
        matched |= found
    return {entry for entry, tensor in entries if id(tensor) in matched}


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
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise TypeError(
            f"`{name}` has no loss to evaluate, and {type(optimizer).__name__} needs a closure. Use SGD or Adam."
        )
    return value


def within(interval: str) -> Check:
    """The check for a number in ``interval``, such as ``"(0, 1]"``."""
    return partial(real, interval=interval)


def one_of(*options: str) -> Check:
    """The check for one of these words."""
    return partial(choice, options=options)


Count = Annotated[int, count]
"""A whole number from 1. Like the other types, it may be written ``Count | None``."""
Size = Annotated[int, size]
"""A ``Count`` of up to ten million."""
CountOrZero = Annotated[int, partial(count, minimum=0)]
"""A whole number from 0."""
Positive = Annotated[float, real]
"""A finite number above 0."""
NotNegative = Annotated[float, within("[0, inf)")]
"""A finite number from 0."""
Speeds = Annotated[list[float], reals]
"""A positive number for each worker."""
Flag = Annotated[bool, flag]
"""True or False."""
Patterns = Annotated[list[str], patterns]
"""Glob patterns."""
OptimizerFactory = Annotated[Callable[[Iterable], torch.optim.Optimizer], optimizer_factory]
"""A callable from parameters to an optimizer."""


def parameters_of(kind: type) -> dict[str, inspect.Parameter]:
    """A class's arguments by name, with those that its constructor passes on through ``**keywords``."""
    found: dict[str, inspect.Parameter] = {}
    for constructor in (vars(each)["__init__"] for each in kind.__mro__[:-1] if "__init__" in vars(each)):
        _, *parameters = inspect.signature(constructor).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        found |= {each.name: each for each in named if each.name not in found}
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            break
    return found


def _type_and_check(annotation: Any) -> tuple[Any, Check] | None:
    """Takes ``Annotated[type, check]`` apart, also if it may be None."""
    if get_origin(annotation) is Annotated:
        return get_args(annotation)[:2]
    options = get_args(annotation)
    if len(options) == 2 and options[1] is type(None) and (inner := _type_and_check(options[0])):
        return inner[0] | None, lambda name, value: None if value is None else inner[1](name, value)
    return None


def declared(kind: _Class) -> _Class:
    """Make each class attribute that is annotated with a check a keyword argument of the class.

    The value is checked and stored under the same name before the class's own ``__init__`` runs, which gets the other
    arguments. To change the default of an inherited argument, declare it again. LightningCLI sees all of them.

    Example::

        @declared
        class Lookahead(WorkerStrategy):
            period: Count = 5
            rate: Annotated[float, within("(0, 1]")] = 0.5
    """
    fields = {name: found for name, hint in inspect.get_annotations(kind).items() if (found := _type_and_check(hint))}
    defaults = {name: vars(kind).get(name, inspect.Parameter.empty) for name in fields}
    inherited = parameters_of(kind)
    constructor = kind.__init__  # type: ignore[misc]

    def __init__(self: Any, *positional: Any, **given: Any) -> None:
        for name, (_, check) in fields.items():
            if given.setdefault(name, defaults[name]) is inspect.Parameter.empty:
                raise TypeError(f"{type(self).__name__} needs the argument `{name}`.")
            if name not in inherited:
                setattr(self, name, check(name, given.pop(name)))
        for name in given.keys() - parameters.keys():
            hint = suggestion(name, parameters_of(type(self)))
            raise TypeError(f"{type(self).__name__} has no argument `{name}`.{hint}")
        constructor(self, *positional, **given)

    keyword = partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
    parameters = {name: keyword(name, default=defaults[name], annotation=hint) for name, (hint, _) in fields.items()}
    parameters |= {name: each for name, each in inherited.items() if name not in fields}
    receiver = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    __init__.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [receiver, *sorted(parameters.values(), key=lambda each: each.kind)]
    )
    # LightningCLI's help finds the inherited arguments' descriptions here.
    documented = (inspect.cleandoc(each.__doc__ or "").partition("\nArgs:\n")[2] for each in reversed(kind.__mro__))
    __init__.__doc__ = "Args:\n" + "\n".join(text.partition("\n\n")[0] for text in documented if text)
    __init__.__module__ = kind.__module__
    __init__.__qualname__ = f"{kind.__qualname__}.__init__"
    kind.__init__ = __init__  # type: ignore[misc]
    return kind
