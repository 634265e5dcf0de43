"""Frozen weights: stored once per process, until a worker writes to one (a BYOL target, an EMA teacher)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_dopt._changes import Digest, digests, same
from lightning_dopt._engine.module.write_counters import WriteCounters
from lightning_dopt._shards import is_sharded


def _twin_of(parameter: Tensor) -> Tensor:
    """A copy-on-write twin. It costs nothing until some kernel asks for write access, and only while it is held."""
    try:
        return torch._lazy_clone(parameter.data)
    except RuntimeError:  # memory that torch doesn't own: a mapped file, a NumPy array
        parameter.data = parameter.data.clone()
        return torch._lazy_clone(parameter.data)


def _was_asked_for(parameter: Tensor) -> bool:
    """Whether write access has been asked for since it last got a twin."""
    return not torch._C._is_cow_tensor(parameter)  # type: ignore[attr-defined]


@dataclass
class _Backup:
    digest: Digest
    on_host: Tensor | None
    """None where no other worker could need the old value."""


class Frozen:
    """Notices writes with no second copy on the device and no wait for it.

    Version counters miss ``p.data.mul_()`` and can't give the old value back, so the sign of a write is the end of
    copy-on-write. On a CPU the twin is kept through the step, as the old value. But compiled code asks for write
    access only to read, and would part every twin. So on a device the twin is dropped at once and the old value waits
    on the host, and a weight that turns out to be only read in that way is left to the ``WriteCounters``.
    """

    def __init__(self, device: torch.device, takes_turns: bool) -> None:
        self._device = device
        self._takes_turns = takes_turns
        self.parameters: dict[str, Tensor] = {}
        self.originals: dict[str, Tensor] = {}
        """For each weight that some replica has written, the value that the others have."""
        self._twins: dict[str, Tensor] = {}
        self._real_twins: dict[str, Tensor] = {}
        self._backups: dict[str, _Backup] = {}
        self._counters = WriteCounters()
        self.is_armed = False

    def _unwritten(self) -> dict[str, Tensor]:
        plain = ((name, p) for name, p in self.parameters.items() if not is_sharded(p) and type(p.data) is Tensor)
        return {name: p for name, p in plain if name not in self.originals and not p.is_sparse and p.numel()}

    def watch(self, parameters: dict[str, Tensor]) -> None:
        """At the start and after each look at the model. It may wait for the device."""
        self.parameters = parameters
        self.originals = {name: value for name, value in self.originals.items() if name in parameters}
        self._real_twins = {}
        known = self._backups
        self._backups = {}
        unwritten = {} if self._device.type == "cpu" else self._unwritten()
        for name, digest in digests(unwritten).items():
            if name not in known or known[name].digest != digest:
                known[name] = _Backup(digest, unwritten[name].detach().cpu() if self._takes_turns else None)
            self._backups[name] = known[name]
            if unwritten[name] in self._counters:
                self._counters.add(unwritten[name])
            else:
                _twin_of(unwritten[name])

    def _may_have_changed(self, name: str) -> bool:
        parameter = self.parameters[name]
        return self._counters.saw_write(parameter) if parameter in self._counters else _was_asked_for(parameter)

    def arm(self) -> None:
        # What a callback changes between steps would have to be copied to the host at each, so it gets a twin.
        for name in [name for name in self._backups if self._may_have_changed(name)]:
            del self._backups[name]
        self.is_armed = True
        if len(self._backups) == len(self.parameters):
            return
        for name, parameter in self._unwritten().items():
            if name in self._real_twins:
                self._twins[name] = self._real_twins[name].copy_(parameter.data)
            elif name not in self._backups:
                self._twins[name] = _twin_of(parameter)

    def disarm(self) -> None:
        self._twins = {}
        self.is_armed = False

    def assign(self, name: str, value: Tensor) -> None:
        """``value`` is what every replica starts from."""
        for kept in (self._twins, self._real_twins, self._backups):
            kept.pop(name, None)
        self.originals[name] = value

    def show(self, written: dict[str, Tensor]) -> None:
        for name, original in self.originals.items():
            if name not in written:
                written[name] = original.clone()
            self.parameters[name].data = written[name]

    def capture(self, written: dict[str, Tensor]) -> None:
        for name in [name for name in self._twins if _was_asked_for(self.parameters[name])]:
            if same(self.parameters[name].data, self._twins[name]):
                self._real_twins[name] = self._twins[name]
            else:
                self.assign(name, self._twins[name])
        if self.is_armed and self._backups:
            self._check([name for name in self._backups if name not in self.originals and self._may_have_changed(name)])
        for name in self.originals:
            written[name] = self.parameters[name].data

    def _check(self, names: list[str]) -> list[str]:
        """Ask the device which of these have changed, and keep their old values."""
        now = digests({name: self.parameters[name] for name in names})
        changed = [name for name in names if now[name] != self._backups[name].digest]
        for name in names:
            parameter = self.parameters[name]
            old = self._backups[name].on_host
            if name in changed:
                self.assign(name, parameter.detach().clone() if old is None else old.to(self._device))
            else:
                self._counters.add(parameter)
        return changed

    def audit(self, written: dict[str, Tensor]) -> None:
        """Where the run waits for the device anyway: find the writes that the counters can't see."""
        seen = [name for name in self._backups if name not in self.originals]
        unseen = [n for n in seen if self.parameters[n] in self._counters and not self._may_have_changed(n)]
        for name in self._check(unseen):
            written[name] = self.parameters[name].data
            if self._takes_turns:
                raise RuntimeError(
                    f"The frozen weight `{name}` was changed by a kernel of its own or through an old alias, which is"
                    " noticed only now. Until now the workers of a process have shared it, which they must not."
                    " Register it as a buffer, or write to it from the first step on."
                )

    def close(self) -> None:
        self.originals = {}
        self._real_twins = {}
        self._backups = {}
        self._counters.close()
