"""The one model that users see."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.digest import Digest, digests
from lightning_dopt._engine.exchanges.exact_mean import mean_over_groups
from lightning_dopt._engine.workers.binding import Binding
from lightning_dopt._engine.workers.overlay import Key
from lightning_dopt._engine.workers.population import Population
from lightning_dopt._engine.workers.state_edits import StateEdits
from lightning_dopt._patching import patched
from lightning_dopt.vector import Vector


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
        self._reference: dict[str, Digest] = {}
        self._assigned: dict[Key, bool] = {}

    def mark(self) -> None:
        """Changes count from here."""
        entries = {name: tensor for _, vector in self._copies() for name, tensor in vector.named.items()}
        self._reference = digests(entries)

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

    def _bring_weights_home(self) -> None:
        """The workers' own weights are not watched, so a hook or an RNN that has moved one would lose its value."""
        [(_, weights), *_] = self._shown
        for name, parameter in self._population.module.named_parameters():
            home = weights.named.get(name)
            fits = home is not None and (home.shape, home.dtype) == (parameter.shape, parameter.dtype)
            if home is not None and fits and parameter.data_ptr() != home.data_ptr():
                parameter.data = home.copy_(parameter.data)

    def share(self) -> None:
        if self.shows_own_weights:
            self._bring_weights_home()
        self._state_edits.share()
        self._population.share([key for key, unchanged in self._assigned.items() if unchanged], watch=True)
        self._assigned = {}

    def close(self) -> bool:
        """Says whether the model was changed."""
        population, schema = self._population, self._population.weights.schema
        self.share()
        edits = self.edits()
        self._reference = {}
        population.restructure(edits)
        return bool(edits) or population.weights.schema is not schema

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
