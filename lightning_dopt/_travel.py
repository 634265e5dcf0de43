"""Objects whose state comes back from a forked or spawned process."""

from typing import Any
from weakref import WeakValueDictionary

from typing_extensions import Self

TRAVELLERS: WeakValueDictionary[int, "Traveller"] = WeakValueDictionary()


class Traveller:
    """Known by its ``id`` in the parent, which a fork keeps and a pickle takes along."""

    _origin = 0

    def __new__(cls, *_: Any, **__: Any) -> Self:
        traveller = super().__new__(cls)
        TRAVELLERS[id(traveller)] = traveller
        return traveller

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_origin": id(self)}

    def _pack(self) -> Any:
        raise NotImplementedError

    def _unpack(self, state: Any) -> None:
        raise NotImplementedError
