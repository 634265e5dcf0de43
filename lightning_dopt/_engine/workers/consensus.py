"""The one model that users see."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from lightning_dopt._changes import Digest, digests
from lightning_dopt._engine.comm.exact_mean import mean_over_groups
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.module.binding import Binding
from lightning_dopt._engine.module.contents import contents_of
from lightning_dopt._engine.module.nested import SPACE
from lightning_dopt._engine.module.overlay import Key
from lightning_dopt._engine.workers.state_edits import StateEdits
from lightning_dopt._engine.workers.workers import Workers
from lightning_dopt._patching import patched
from lightning_dopt.vector import Vector

_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE, as of SimpleNamespace


class Display:
    """The module pointed at the consensus, until :meth:`close` gives every worker what was changed."""

    def __init__(
        self, workers: Workers, transport: Transport, weights: Vector, buffers: Vector, written: Collection[str]
    ) -> None:
        module = workers.module
        rows = workers.rows
        self._workers = workers
        self._module = module
        self._behind = module.active
        self.copies_weights = weights is not rows.replicas[0].weights
        """Otherwise these are the very weights that all workers share, which need no watching and no saving."""
        frozen = module.frozen
        for name in written:
            frozen.originals.setdefault(name, frozen.parameters[name].data)
        self._shown = [(module.weights, weights), (module.buffers, buffers)]
        if written:
            binding = Binding({name: frozen.parameters[name] for name in sorted(written)}, module.device)
            values = [Vector.flat(binding.schema).load(frozen.originals | r.written) for r in rows.replicas]
            self._shown.append((binding, mean_over_groups(transport, rows.layout.unsharded, values)))
        for binding, vector in self._shown:
            binding.point(vector)
        module.set_gradients({})
        self._state_edits = StateEdits(rows.replicas)
        self._reference: dict[str, Digest] = {}
        self._assigned: dict[Key, bool] = {}
        self._watch_own_values()

    def _watch_own_values(self) -> None:
        """Hooks see the first worker's, and may change one in place."""
        own = {key: contents_of(value) for key, value in self._behind.attributes.items()}
        self._own_values = {key: contents for key, contents in own.items() if contents is not None}

    def mark(self) -> None:
        """Changes count from here."""
        entries = {name: tensor for _, vector in self._copies() for name, tensor in vector.named.items()}
        self._reference = digests(entries)

    def _copies(self) -> list[tuple[Binding, Vector]]:
        return self._shown if self.copies_weights else self._shown[1:]

    def edits(self) -> dict[str, Tensor]:
        return self._module.edits(self._reference)

    @contextmanager
    def noting_assignments(self) -> Iterator[None]:
        """Notice ``self.hidden = None`` even where the first worker's is None already."""
        attributes = self._module.attributes
        spaces = {id(attributes.spaces[space]) for space, _ in attributes.defaults}
        kinds = {type(layer) for layer in self._module.root.modules() if id(vars(layer)) in spaces}
        keys = {(id(attributes.spaces[space]), entry): (space, entry) for space, entry in attributes.defaults}
        for path, entry, helper in self._module.nested.own_entries():
            if helper is not None and helper.__flags__ & _IMMUTABLE == 0 and (SPACE, path) in attributes.defaults:
                kinds.add(helper)
                keys[id(entry.target), entry.key] = SPACE, path

        def noting(assign: Any) -> Any:
            def __setattr__(owner: Any, entry: str, value: Any) -> None:
                key = keys.get((id(vars(owner)), entry))
                if key is not None and key in attributes.defaults and entry != "training":
                    self._assigned[key] = self._assigned.get(key, True) and value is attributes.get(key)
                assign(owner, entry, value)

            return __setattr__

        with patched(*((kind, "__setattr__", noting(kind.__setattr__)) for kind in kinds)):
            yield

    def share(self) -> None:
        if not self.copies_weights:
            self._module.bring_weights_home(self._shown[0][1])
        self._state_edits.share()
        assigned = [key for key, unchanged in self._assigned.items() if unchanged]
        written = [key for key, contents in self._own_values.items() if contents.has_changed(may_wait=True)]
        for key in written:
            if self._own_values[key].target is self._module.attributes.get(key):
                self._module.check_shared_change(key, self._own_values[key].value, self._own_values[key].take())
        self._workers.share([*assigned, *written], watch=True)
        self._watch_own_values()
        self._assigned = {}

    def close(self) -> bool:
        """Says whether the model was changed."""
        schema = self._module.weights.schema
        self.share()
        edits = self.edits()
        self._reference = {}
        self._workers.restructure(edits, {})
        return bool(edits) or self._module.weights.schema is not schema

    def withdraw(self) -> None:
        """Go back to the worker that was active, and keep nothing."""
        self._module.show(self._behind)

    def hand_over(self) -> None:
        """Leave the module with ordinary tensors of its own, which hold the consensus."""
        self._reference = {}
        for binding, _ in self._copies():
            binding.release()
