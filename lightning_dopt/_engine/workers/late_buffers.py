"""Buffers that get their shape in a step: those that it registers, those that start as None, and quantization's."""

from collections.abc import Mapping

from torch import Tensor, nn

from lightning_dopt._engine.comm.agreement import Rendezvous
from lightning_dopt._engine.comm.sums import weighted_change
from lightning_dopt._engine.module.overlay import Key
from lightning_dopt._engine.module.worker_module import WorkerModule
from lightning_dopt._engine.workers.roster import Roster
from lightning_dopt._engine.workers.workers import Workers

_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
)
_BATCHES = 3


def _name_of(key: Key) -> str:
    return f"{key[0].removesuffix(':buffers')}.{key[1]}".lstrip(".")


class LateBuffers:
    """At first such a buffer is an attribute of its worker. Once all workers have it, it joins the other buffers.

    That needs agreement, which is sought for a few batches: at the start if the module has a placeholder, and whenever
    a step has made such a buffer.
    """

    def __init__(self, workers: Workers, rendezvous: Rendezvous, roster: Roster, are_averaged: bool) -> None:
        self._workers = workers
        self._module = workers.module
        self._rendezvous = rendezvous
        self._roster = roster
        self._are_averaged = are_averaged
        self._left_apart: set[Key] = set()
        self.joined: set[str] = set()
        """The names of those that have joined, which a resume has to register."""
        has_placeholder = any(
            self._may_be_late(owner, key, buffer)
            for owner in self._module.root.modules()
            if isinstance(owner._buffers, dict)
            for key, buffer in owner._buffers.items()
        )
        self.batches_left = _BATCHES if has_placeholder else 0
        """Those in which the processes will still agree."""

    @staticmethod
    def _may_be_late(owner: nn.Module, key: str, first: object) -> bool:
        is_placeholder = not isinstance(first, Tensor) or first.numel() <= 1
        return is_placeholder and key not in owner._non_persistent_buffers_set and not isinstance(owner, _NORMS)

    def _pending(self) -> list[Key]:
        module = self._module
        owners = {key: module.root.get_submodule(key[0].removesuffix(":buffers")) for key in module.own_buffers()}
        late = (key for key, each in owners.items() if self._may_be_late(each, key[1], module.attributes.defaults[key]))
        return [key for key in late if key not in self._left_apart]

    def settle(self) -> None:
        """After the workers' update, so that an exchange of the same step has them."""
        pending = self._pending()
        if not self.batches_left:
            if not pending:
                return
            if self._rendezvous.absent(f"the code that makes the buffer `{_name_of(pending[0])}`"):
                raise _not_in_all(pending[0])
            self.batches_left = _BATCHES
        self.batches_left -= 1
        values: dict[Key, dict[int, Tensor]] = {}
        for theirs in self._rendezvous.transport.from_all({key: self._roster.own_values(key) for key in pending}):
            for key, own in theirs.items():
                values.setdefault(key, {}).update(own)
        apart = values.keys() - self._join(dict(sorted(values.items())))
        if not self.batches_left:
            self._left_apart |= apart
            for key in sorted(apart):
                if self._are_averaged and any(value.is_floating_point() for value in values[key].values()):
                    raise _not_in_all(key)

    def _join(self, everyones: Mapping[Key, dict[int, Tensor]]) -> set[Key]:
        module = self._module
        weights = self._roster.contributors()
        joined = {}
        for key, values in everyones.items():
            is_in_all = bool(weights) and values.keys() >= weights.keys()
            if is_in_all and len({(value.shape, value.dtype) for value in values.values()}) == 1:
                joined[key] = values
                self.joined.add(_name_of(key))
                self._roster.forget(key)
                module.attributes.defaults.pop(key, None)
                module.attributes.put(key, _mean(values, weights).to(module.device))
        if joined:
            own = {
                member: {
                    _name_of(key): values[member.index] for key, values in joined.items() if member.index in values
                }
                for member in self._workers.rows.members
            }
            self._workers.restructure_in_step(own)
        return set(joined)


def _not_in_all(key: Key) -> RuntimeError:
    return RuntimeError(
        f"Steps have made the buffer `{_name_of(key)}` in only some workers, or with different shapes, so it can't be"
        " averaged. Register it with its full shape, or with `persistent=False` if each worker is to keep its own."
    )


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
