"""Cutting a model into fragments that are exchanged in turn."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Annotated, Any

from torch import nn

from lightning_dopt import arguments


def _checked(name: str, value: Any) -> int | list[list[str]]:
    if isinstance(value, str) or not isinstance(value, Sequence):
        return arguments.count(name, value)
    lists = [arguments.patterns(name, patterns) for patterns in value]
    if not lists or not all(lists):
        raise ValueError(f"`{name}` must be a count, or a list of glob patterns for each fragment, not {value!r}.")
    return lists


Fragments = Annotated[int | list[list[str]], _checked]
"""The type of a ``fragments`` argument."""


def count_of(fragments: int | list[list[str]]) -> int:
    """How many there are."""
    return fragments if isinstance(fragments, int) else len(fragments)


def require_enough(count: int, sizes: Mapping[str, int]) -> None:
    """Refuse more fragments than there are tensors."""
    if count > len(sizes):
        raise ValueError(f"`fragments={count}` is more than the module's {len(sizes)} trainable tensors.")


def _runs(sizes: Mapping[str, int], count: int) -> list[list[str]]:
    """Each cut falls on the boundary between tensors that is nearest to its even share."""
    require_enough(count, sizes)
    names = list(sizes)
    ends = [0, *accumulate(sizes.values())]
    cuts = [0]
    for number in range(1, count):
        places = range(cuts[-1] + 1, len(names) - (count - number) + 1)
        cuts.append(min((abs(ends[place] * count - number * ends[-1]), place) for place in places)[1])
    return [names[start:stop] for start, stop in zip(cuts, [*cuts[1:], len(names)], strict=True)]


def _named(patterns: list[list[str]], weights: Sequence[str], module: nn.Module) -> list[list[str]]:
    matches = [arguments.matching("fragments", each, module) for each in patterns]
    for name in weights:
        found = [str(number) for number, names in enumerate(matches, 1) if name in names]
        if len(found) != 1:
            where = f"matches fragments {' and '.join(found)}" if found else "is in no fragment"
            raise ValueError(f"The weight {name} {where}. `fragments` must name each trainable weight exactly once.")
    return [[name for name in weights if name in names] for names in matches]


def split(
    fragments: int | list[list[str]], sizes: Mapping[str, int], module: nn.Module, before: Sequence[Sequence[str]] = ()
) -> list[list[str]]:
    """The names in each fragment, given the trainable weights' ``sizes`` in the module's order.

    A weight stays in the fragment that it was in ``before``. One that has been unfrozen since joins the first fragment
    whose patterns match it, or else the smallest.
    """
    if not before:
        return _runs(sizes, fragments) if isinstance(fragments, int) else _named(fragments, list(sizes), module)
    result = [[name for name in names if name in sizes] for names in before]
    known = {name for names in result for name in names}
    for name in (name for name in sizes if name not in known):
        patterns = () if isinstance(fragments, int) else fragments
        matching = [names for names, each in zip(result, patterns, strict=False) if arguments.matches(name, each)]
        min(matching[:1] or result, key=lambda names: sum(sizes[each] for each in names)).append(name)
    return result
