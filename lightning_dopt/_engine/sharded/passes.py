"""What a member's passes do with FSDP2's units. It goes wrong in silence if the members of a group differ in that."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_dopt._changes import Watch
from lightning_dopt._shards import is_sharded


class Passes:
    """It listens to the ``units``. ``may_wait`` says whether a check may wait for the device.

    Attributes:
        gathered: For each sharded weight that a pass has met, the parameter that stands in for it there.
        used: Those that have got a gradient since :meth:`restart`.
    """

    def __init__(self, units: list[Any], may_wait: Callable[[], bool]) -> None:
        self.gathered: dict[Tensor, Tensor] = {}
        self.used: set[Tensor] = set()
        self._may_wait = may_wait
        self._order: list[int] = []
        self._unit_of: dict[Tensor, int] = {}
        self._watches: dict[int, Watch[str]] = {}
        self._handles: list[RemovableHandle] = []
        self._slots: dict[int, list[tuple[nn.Module, str, Tensor]]] = {}
        taken: set[nn.Module] = set()
        for number, unit in reversed(list(enumerate(units))):
            layers = [layer for layer in unit.modules() if layer not in taken]
            taken.update(layers)
            slots = [(layer, key, p) for layer in layers for key, p in layer._parameters.items() if is_sharded(p)]
            self._slots[number] = slots  # type: ignore[assignment]
            before, after = (torch.compiler.disable(partial(hook, number)) for hook in (self._before, self._after))
            self._handles += [unit.register_forward_pre_hook(before), unit.register_forward_hook(after, prepend=True)]

    def _before(self, number: int, *_: Any) -> None:
        self._watches.pop(number, None)  # a recomputation stops before its end
        if not torch.is_grad_enabled():
            return
        self._order.append(number)
        named: dict[str, Tensor] = {}
        for layer, key, shard in self._slots[number]:
            named[f"{type(layer).__name__}.{key} ({len(named)})"] = whole = getattr(layer, key)
            if whole.requires_grad and self.gathered.get(shard) is not whole:
                self.gathered[shard] = whole
                self._unit_of[shard] = number
                self._handles.append(whole.register_post_accumulate_grad_hook(partial(self._note_use, shard)))
        self._watches[number] = Watch(named, by_value=self._may_wait())

    def _note_use(self, shard: Tensor, _: Tensor) -> None:
        self.used.add(shard)

    def _after(self, number: int, *_: Any) -> None:
        watch = self._watches.pop(number, None)
        if watch is not None and (written := watch.written()):
            raise RuntimeError(
                f"A forward pass writes to {written[0].partition(' ')[0]}, of which it has only a gathered copy, so"
                " the write would be lost. Make it in `on_train_batch_start` or `on_train_batch_end`."
            )

    def restart(self) -> None:
        self.used = set()
        self._order = []

    def signature(self, by_weight: bool) -> int:
        """Of the units that ran, and of the units or weights that got gradients. Its square is exact in float64."""
        if by_weight:
            reached = [place for place, shard in enumerate(self._unit_of) if shard in self.used]
        else:
            reached = sorted({self._unit_of[shard] for shard in self.used})
        return zlib.crc32(repr((self._order, reached)).encode()) % 2**20

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self.gathered = {}
        self._watches = {}
