"""The one model that users see."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.workers.binding import Binding
from lightning_dopt._engine.workers.overlay import Key
from lightning_dopt._engine.workers.population import Population
from lightning_dopt._engine.workers.state_edits import StateEdits
from lightning_dopt._flat import chunks
from lightning_dopt._patching import patched
from lightning_dopt.vector import Vector


def _exact_mean(channel: Channel, terms: Sequence[tuple[Tensor, float]], count: float, out: Tensor) -> None:
    """Σ weight·term / ``count`` over all processes' flat ``terms``, the same to the last bit on every layout.

    With whole weights, sums of narrower numbers in float64 are exact for all practical purposes, so that their order
    does not matter. Float64 numbers are summed as two such halves.
    """
    halves = 2 if out.dtype == torch.float64 else 1
    largest = torch.finfo(torch.float32).max
    for chunk in chunks(len(out), min(max(len(out) // 8, 2**14), 2**22)):
        total = out.new_zeros((halves, chunk.stop - chunk.start), dtype=torch.float64)
        for term, weight in terms:
            if halves == 1:
                total[0].add_(term[chunk], alpha=weight)
            else:
                high = term[chunk].clamp(-largest, largest).float().double()
                total[0].add_(high, alpha=weight)
                total[1].add_(term[chunk] - high, alpha=weight)
        channel.sum(total)
        out[chunk] = total.div_(count).sum(0)


def mean_over_groups(
    population: Population, transport: Transport, vectors: Sequence[Vector], origins: Sequence[Vector] = ()
) -> Vector:
    """The mean over all groups of ``vector − origin``, given flat ones for every local replica.

    What can't be averaged is the first vector's, of process 0.
    """
    # Cut off from the others, a process makes do with what it holds.
    counted = [replica.row for replica in population.replicas if replica.leads or transport.isolated]
    count = len(counted) if transport.isolated else population.layout.groups
    terms = [(each[row], sign) for row in counted for each, sign in ((vectors, 1), (origins, -1)) if each]
    mean, channel = Vector.flat(vectors[0].schema), Channel("consensus", transport)
    for part, out in mean.parts.items():
        if part.is_floating_point:
            _exact_mean(channel, [(vector.parts[part], sign) for vector, sign in terms], count, out)
        else:
            transport.broadcast([out.copy_(terms[0][0].parts[part]) if terms else out])
    return mean


class Display:
    """The module pointed at the consensus, until :meth:`close` gives every worker what was changed."""

    def __init__(
        self, population: Population, transport: Transport, weights: Vector, buffers: Vector, written: Collection[str]
    ) -> None:
        self._population, self._behind = population, population.active
        self.shows_own_weights = weights is population.replicas[0].weights
        """Whether these are the very weights that all workers share, so that they need no watching and no copy."""
        frozen = population.frozen
        for name in written:
            frozen.originals.setdefault(name, frozen.parameters[name].data)
        self._shown = [(population.weights, weights), (population.buffers, buffers)]
        if written:
            binding = Binding({name: frozen.parameters[name] for name in sorted(written)}, population.device)
            values = [Vector.flat(binding.schema).load(frozen.originals | r.written) for r in population.replicas]
            self._shown.append((binding, mean_over_groups(population, transport, values)))
        for binding, vector in self._shown:
            binding.point(vector)
        population.set_gradients({})
        self._state_edits = StateEdits(population)
        self._reference: dict[str, Tensor] = {}
        self._assigned: dict[Key, bool] = {}

    def mark(self) -> None:
        """Changes count from here."""
        for _, vector in self._copies():
            self._reference |= vector.clone().named

    def _copies(self) -> list[tuple[Binding, Vector]]:
        return self._shown[1:] if self.shows_own_weights else self._shown

    def edits(self) -> dict[str, Tensor]:
        return self._population.edits(self._reference)

    @contextmanager
    def noting_assignments(self) -> Iterator[None]:
        """Notice ``self.hidden = None`` even where the first worker's is None already."""
        attributes = self._population.attributes
        names = {id(attributes.spaces[space]): space for space, _ in attributes.defaults}
        kinds = {type(module) for module in self._population.module.modules() if id(vars(module)) in names}

        def noting(assign: Any) -> Any:
            def __setattr__(module: Any, entry: str, value: Any) -> None:
                key = (names.get(id(vars(module)), "?"), entry)
                if key in attributes.defaults and entry != "training":
                    self._assigned[key] = self._assigned.get(key, True) and value is attributes.get(key)
                assign(module, entry, value)

            return __setattr__

        with patched(*((kind, "__setattr__", noting(kind.__setattr__)) for kind in kinds)):
            yield

    def share(self) -> None:
        self._state_edits.share()
        self._population.share([key for key, unchanged in self._assigned.items() if unchanged], watch=True)
        self._assigned = {}

    def close(self) -> None:
        population = self._population
        self.share()
        edits = self.edits()
        self._reference = {}
        population.restructure(edits)

    def withdraw(self) -> None:
        """Go back to the worker that was active, and keep nothing."""
        self._population.point(self._behind)

    def hand_over(self) -> None:
        """Leave the module with ordinary tensors of its own, which hold the consensus."""
        self._reference = {}
        for binding, _ in self._copies():
            for tensor in binding.tensors:
                tensor.data = tensor.data.clone()
            binding.tie()
