"""Buffers that get their shape in the first steps: those that start as None, and those of quantization."""

from collections.abc import Mapping

from torch import Tensor, nn

from lightning_dopt._engine.comm.sums import weighted_change
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.module.overlay import Key
from lightning_dopt._engine.module.worker_module import WorkerModule
from lightning_dopt._engine.workers.roster import Roster
from lightning_dopt._engine.workers.workers import Workers

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_BATCHES = 3


def _name_of(key: Key) -> str:
    return f"{key[0].removesuffix(':buffers')}.{key[1]}".lstrip(".")


class LateBuffers:
    """At first such a buffer is an attribute of its worker. Once all workers have it, it joins the other buffers.

    That needs agreement, so it is tried only in the first batches, and only if the module has any that may be late.
    """

    def __init__(self, workers: Workers, transport: Transport, roster: Roster) -> None:
        self._workers = workers
        self._module = workers.module
        self._transport = transport
        self._roster = roster
        self._left = _BATCHES
        self.keys = [
            (f"{prefix}:buffers", key)
            for prefix, owner in self._module.root.named_modules()
            if isinstance(owner._buffers, dict) and not isinstance(owner, (*_NORMS, nn.SyncBatchNorm))
            for key, buffer in owner._buffers.items()
            if key not in owner._non_persistent_buffers_set and (buffer is None or buffer.numel() <= 1)
        ]
        """Those that may yet be late. Without any, there is nothing to settle."""

    def settle(self) -> None:
        """After the workers' update, so that an exchange of the same step has them."""
        if self._left:
            self._left -= 1
            self._join(self._transport.from_all({key: self._roster.own_values(key) for key in self.keys}))
        for key in [key for key in self.keys if not self._left and key in self._module.attributes.defaults]:
            self.keys.remove(key)
            self._module.warn(
                f"The buffer `{_name_of(key)}` got its shape late or in only some workers, so each keeps its own and it"
                " is never averaged. Register it with its full shape."
            )

    def _join(self, everyones: list[dict[Key, dict[int, Tensor]]]) -> None:
        module = self._module
        joined = {}
        for key in self.keys:
            values = dict(sorted(pair for theirs in everyones for pair in theirs[key].items()))
            weights = self._roster.contributors()
            if values and values.keys() >= weights.keys() and len({(v.shape, v.dtype) for v in values.values()}) == 1:
                joined[key] = values
                self._roster.forget(key)
                module.attributes.defaults.pop(key, None)
                module.attributes.put(key, _mean(values, weights).to(module.device))
        if joined:
            self.keys = [key for key in self.keys if key not in joined]
            own = {
                member: {
                    _name_of(key): values[member.index] for key, values in joined.items() if member.index in values
                }
                for member in self._workers.rows.members
            }
            self._workers.restructure_in_step(own)


def _mean(values: Mapping[int, Tensor], weights: Mapping[int, float]) -> Tensor:
    first = values[min(weights)]
    if not first.is_floating_point():
        return first.clone()
    total = sum(weights.values())
    return first + weighted_change(first, ((values[worker], weight / total) for worker, weight in weights.items()))


def warn_of_frozen_statistics(module: WorkerModule) -> None:
    """A frozen weight that steps write is taken for a statistic, unless it looks like a teacher's copy."""
    trained = {(name.rpartition(".")[2], weight.shape) for name, weight in module.weights.named.items()}
    for name, original in module.frozen.originals.items():
        if (name.rpartition(".")[2], original.shape) not in trained:
            module.warn(
                f"The step changes the frozen parameter `{name}`. Each worker keeps its own, and exchanges leave it"
                " out. If it is a running statistic, register it as a buffer, which is averaged."
            )
