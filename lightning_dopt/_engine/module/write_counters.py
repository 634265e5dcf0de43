"""Seeing writes to a parameter from the host alone, by version counters."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from lightning_dopt._patching import patched

_DATA: Any = Tensor.data


class WriteCounters:
    """``p.data`` is a new tensor with a new counter each time, so a write through it leaves no trace.

    While any parameter is watched, its ``data`` is therefore an alias whose counter is known. The parameter's own
    counter still does not move, which is what autograd and the module expect.
    """

    def __init__(self) -> None:
        self._watched: dict[Tensor, tuple[Tensor, int, int]] = {}
        self._patch = ExitStack()

    def __contains__(self, parameter: Tensor) -> bool:
        return parameter in self._watched

    def add(self, parameter: Tensor) -> None:
        """Writes count from here."""
        if not self._watched:
            self._patch.enter_context(patched((nn.Parameter, "data", property(self._data_of, _DATA.__set__))))
        alias = _DATA.__get__(parameter)
        self._watched[parameter] = alias, alias._version, parameter._version

    def _data_of(self, parameter: Tensor) -> Tensor:
        data = _DATA.__get__(parameter)
        alias = self._watched[parameter][0] if parameter in self._watched else None
        return alias.detach() if alias is not None and _is_set_to(alias, data) else data

    def saw_write(self, parameter: Tensor) -> bool:
        alias, *versions = self._watched[parameter]
        return [alias._version, parameter._version] != versions or not _is_set_to(alias, parameter)

    def close(self) -> None:
        self._watched = {}
        self._patch.close()


def _is_set_to(alias: Tensor, tensor: Tensor) -> bool:
    return (alias.device, alias.dtype) == (tensor.device, tensor.dtype) and alias.is_set_to(tensor)
