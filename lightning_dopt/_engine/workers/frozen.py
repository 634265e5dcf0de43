"""Frozen weights: stored once per process, until a worker writes to one (a BYOL target, an EMA teacher)."""

import torch
from torch import Tensor

_is_untouched = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def same(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


class Frozen:
    """Notices writes without a copy or a wait for the device.

    Version counters miss ``p.data.mul_()`` and can't give the old value back. So during a step each weight has a
    copy-on-write twin, which costs nothing until some kernel asks for write access. Where a kernel asks and does not
    write (compiled code does), the weight keeps a real twin and is compared with it.
    """

    def __init__(self) -> None:
        self.parameters: dict[str, Tensor] = {}
        self.originals: dict[str, Tensor] = {}
        """For each weight that some replica has written, the value that the others have."""
        self._twins: dict[str, Tensor] = {}
        self._real_twins: dict[str, Tensor] = {}

    def watch(self, parameters: dict[str, Tensor]) -> None:
        self.parameters = parameters
        self.originals = {name: value for name, value in self.originals.items() if name in parameters}
        self._real_twins = {}

    def arm(self) -> None:
        for name, parameter in self.parameters.items():
            data = parameter.data
            if name in self.originals or type(data) is not Tensor or data.is_sparse or not data.numel():
                continue
            if name in self._real_twins:
                self._twins[name] = self._real_twins[name].copy_(data)
                continue
            try:
                self._twins[name] = torch._lazy_clone(data)
            except RuntimeError:  # memory that torch doesn't own: a mapped file, a NumPy array
                parameter.data = data.clone()
                self._twins[name] = torch._lazy_clone(parameter.data)

    def disarm(self) -> None:
        self._twins = {}

    def assign(self, name: str, value: Tensor) -> None:
        """``value`` is what every replica starts from."""
        self._twins.pop(name, None)
        self._real_twins.pop(name, None)
        self.originals[name] = value

    def show(self, written: dict[str, Tensor]) -> None:
        for name, original in self.originals.items():
            if name not in written:
                written[name] = original.clone()
            self.parameters[name].data = written[name]

    def capture(self, written: dict[str, Tensor]) -> None:
        for name in [name for name in self._twins if not _is_untouched(self.parameters[name])]:
            if same(self.parameters[name].data, self._twins[name]):
                self._real_twins[name] = self._twins[name]
            else:
                self.originals[name] = self._twins.pop(name)
                self._real_twins.pop(name, None)
        for name in self.originals:
            written[name] = self.parameters[name].data
