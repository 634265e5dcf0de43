"""The one model that users see."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from lightning_dopt._engine.comm.average import exact_mean
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.workers.binding import Binding
from lightning_dopt._engine.workers.overlay import Key
from lightning_dopt._engine.workers.population import Population
from lightning_dopt._flat import LooseVector, Schema, Vector
from lightning_dopt._patching import patched


def mean_of(transport: Transport, schema: Schema, terms: Sequence[tuple[Vector, float]], count: float) -> Vector:
    """Σ weight·vector / ``count`` over all processes. What can't be averaged is the first term's, of process 0."""
    mean = Vector(schema)
    for part, out in mean.parts.items():
        if part.is_floating_point:
            exact_mean(transport, [(vector.parts[part], weight) for vector, weight in terms], count, out)
        else:
            transport.broadcast([out.copy_(terms[0][0].parts[part]) if terms else out])
    return mean


def mean_over_groups(population: Population, transport: Transport, *terms: Sequence[Vector]) -> Vector:
    """The mean over all groups of the sum of ``terms``, each of which has a vector for every local replica."""
    replicas = population.replicas
    # Cut off from the others, a process makes do with what it holds.
    counted = [i for i, replica in enumerate(replicas) if replica.leads or transport.isolated]
    count = len(counted) if transport.isolated else population.layout.groups
    return mean_of(transport, terms[0][0].schema, [(term[i], 1) for i in counted for term in terms], count)


class Display:
    """The module pointed at the consensus, until :meth:`close` gives every worker what was changed."""

    def __init__(
        self, population: Population, transport: Transport, weights: Vector, buffers: Vector, written: Collection[str]
    ) -> None:
        self._population, self._behind = population, population.active
        frozen = population.frozen
        for name in written:
            frozen.originals.setdefault(name, frozen.parameters[name].data)
        self._shown = [(population.weights, weights), (population.buffers, buffers)]
        if written:
            binding = Binding({name: frozen.parameters[name] for name in sorted(written)}, population.device)
            values = [Vector(binding.schema).load(frozen.originals | r.written) for r in population.replicas]
            self._shown.append((binding, mean_over_groups(population, transport, values)))
        for binding, vector in self._shown:
            binding.point(vector)
        population.set_gradients({})
        self._reference: dict[str, Tensor] = {}
        self._assigned: dict[Key, bool] = {}

    def mark(self) -> None:
        """Changes count from here. Those to loose weights need no watching: they are every worker's already."""
        for _, vector in self._shown:
            if not isinstance(vector, LooseVector):
                self._reference |= vector.clone().named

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
        self._population.share([key for key, unchanged in self._assigned.items() if unchanged])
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
        for binding, vector in self._shown:
            for tensor in () if isinstance(vector, LooseVector) else binding.tensors:
                tensor.data = tensor.data.clone()
