"""Values that stay with a module from one ``fit`` to the next, without being put into it."""

from types import SimpleNamespace
from weakref import WeakKeyDictionary

from torch import nn

Carried = dict[str, SimpleNamespace]

_BY_MODULE: WeakKeyDictionary[nn.Module, Carried] = WeakKeyDictionary()


def carried_by(module: nn.Module) -> Carried:
    return _BY_MODULE.setdefault(module, {})
