"""Buffers that get their shape in the first steps: those that start as None, and those of quantization."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.workers.overlay import Key
from lightning_dopt._engine.workers.population import Population
from lightning_dopt._engine.workers.roster import Roster

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_BATCHES = 3


def _name_of(key: Key) -> str:
    return f"{key[0].removesuffix(':buffers')}.{key[1]}".lstrip(".")


class LateBuffers:
    """At first such a buffer is an attribute of its worker. Once all workers have it, it joins the other buffers.

    That needs agreement, so it is tried only in the first batches, and only if the module has any that may be late.
    """

    def __init__(self, population: Population, transport: Transport, roster: Roster) -> None:
        self._population, self._transport, self._roster, self._left = population, transport, roster, _BATCHES
        self._keys = [
            (f"{prefix}:buffers", key)
            for prefix, owner in population.module.named_modules()
            if isinstance(owner._buffers, dict) and not isinstance(owner, (*_NORMS, nn.SyncBatchNorm))
            for key, buffer in owner._buffers.items()
            if key not in owner._non_persistent_buffers_set and (buffer is None or buffer.numel() <= 1)
        ]

    def settle(self) -> None:
        """After the workers' update, so that an exchange of the same step has them."""
        if not self._keys:
            return
        if self._left:
            self._left -= 1
            self._join(self._transport.from_all({key: self._roster.own_values(key) for key in self._keys}))
        for key in [key for key in self._keys if not self._left and key in self._population.attributes.defaults]:
            self._keys.remove(key)
            self._population.warn(
                f"The buffer `{_name_of(key)}` got its shape late or in only some workers, so each keeps its own and it"
                " is never averaged. Register it with its full shape."
            )

    def _join(self, everyones: list[dict[Key, dict[int, Tensor]]]) -> None:
        population, joined = self._population, {}
        for key in self._keys:
            values = dict(sorted(pair for theirs in everyones for pair in theirs[key].items()))
            weights = self._roster.contributors()
            if values and values.keys() >= weights.keys() and len({(v.shape, v.dtype) for v in values.values()}) == 1:
                joined[key] = values
                self._roster.forget(key)
                population.attributes.defaults.pop(key, None)
                population.attributes.put(key, _mean(values, weights).to(population.device))
        if joined:
            self._keys = [key for key in self._keys if key not in joined]
            own = {w: {_name_of(k): v[w.index] for k, v in joined.items() if w.index in v} for w in population.workers}
            population.restructure_in_step(own)


def _mean(values: Mapping[int, Tensor], weights: Mapping[int, float]) -> Tensor:
    first = values[min(weights)]
    if not first.is_floating_point():
        return first.clone()
    changes = (torch.where(values[k] == first, 0, values[k] - first) * weight for k, weight in weights.items())
    return first + sum(changes) / sum(weights.values())


def warn_of_frozen_statistics(population: Population) -> None:
    """A frozen weight that steps write is taken for a statistic, unless it looks like a teacher's copy."""
    trained = {(name.rpartition(".")[2], weight.shape) for name, weight in population.weights.named.items()}
    for name, original in population.frozen.originals.items():
        if (name.rpartition(".")[2], original.shape) not in trained:
            population.warn(
                f"The step changes the frozen parameter `{name}`. Each worker keeps its own, and exchanges leave it"
                " out. If it is a running statistic, register it as a buffer, which is averaged."
            )
