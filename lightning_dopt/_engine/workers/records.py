"""Workers' state as plain records, for checkpoints and for workers that sit out. checkpoint/format.py has the keys."""

import io
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_dopt import _plain
from lightning_dopt._engine.module.nested import SPACE, Place
from lightning_dopt._engine.module.overlay import ABSENT, Overlay, Values
from lightning_dopt._engine.module.worker_module import WorkerModule
from lightning_dopt._engine.workers.rows import Rows
from lightning_dopt._engine.workers.state import ReplicaState, WorkerState
from lightning_dopt._plain import on_host
from lightning_dopt._shards import spread_state
from lightning_dopt._stacks import on_host_in_pieces
from lightning_dopt.vector import Vector

Record = dict[str, Any]


def _place_step_counts(optimizer: Optimizer, states: Mapping[Any, Any], saved: Sequence[Any]) -> None:
    """As torch loads them, whichever device saved them. A count on a device would be read at every step."""
    groups = [group for group in optimizer.param_groups if group.get("fused") or group.get("capturable")]
    on_device = {parameter for group in groups for parameter in group["params"]}
    for (key, state), encoded in zip(states.items(), saved, strict=True):
        if isinstance(key, Tensor) and isinstance(state, dict) and isinstance(state.get("step"), Tensor):
            if key in on_device:
                state["step"] = state["step"].to(key.device)
            elif not state["step"].is_cpu:
                state["step"] = _plain.decode(encoded["step"])


class Records:
    """Writes and reads the records of one process's workers. Without ``copy``, tensors on the host are shared.

    Attributes that have no plain form are left out, and named in ``unsaved`` unless they may be ``skipped``.
    """

    def __init__(self, rows: Rows, module: WorkerModule, copy: bool = True, skipped: Collection[str] = ()) -> None:
        self._skipped = skipped
        self._rows = rows
        self._module = module
        self._device = rows.device
        self._copy = copy
        self._names = {parameter: name for name, parameter in module.parameters.items()}
        self.unsaved: set[str] = set()

    def _encode(self, value: Any) -> Any:
        return _plain.encode(value, self._device, self._copy)

    def _decode(self, value: Any) -> Any:
        """A checkpoint's classes are checked as it is read."""
        return _plain.decode(value, self._device, trusted=True)

    def of_values(self, values: Values) -> Record:
        """Each value in a list of one, or of none where the entry was deleted."""
        record: dict[Any, Any] = {}
        homes = {id(tensor) for tensor in self._module.buffers.tensors} | set(map(id, self._names))
        for key, value in values.items():
            held = [item for _, item in _plain.leaves(value)]
            if any(id(item) in homes or callable(item) for item in held):
                continue  # the module's own parts, which it builds again
            try:
                record[key] = [] if value is ABSENT else [self._encode(value)]
            except _plain.NotPlainError:
                name = key[1] if key[0] == SPACE else ".".join(filter(None, key))
                if name not in self._skipped and not isinstance(value, Iterator | io.IOBase):  # those are no state
                    self.unsaved.add(name)
        return record

    def _read_values(self, record: Mapping[Any, Any], overlay: Overlay) -> Values:
        values = {key: self._decode(saved[0]) if saved else ABSENT for key, saved in record.items()}
        return {key: value for key, value in values.items() if key[0] in overlay.spaces}

    def of_worker(self, worker: WorkerState, gradients: bool) -> Record:
        pending = {self._names[p]: gradient for p, gradient in worker.gradients.items()} if gradients else {}
        return {
            "buffers": on_host(worker.buffers.named, self._copy),
            **self.of_attributes(worker),
            "gradients": on_host(pending, self._copy),
            "state": {name: on_host_in_pieces(row, self._copy) for name, row in self._member_rows(worker).items()},
        }

    def _member_rows(self, worker: WorkerState) -> dict[str, Vector]:
        stores = self._rows.stores
        row = worker.index - self._rows.layout.local.start
        return {name: store.rows[row] for name, store in stores.items() if store.per_member}

    def into_worker(self, worker: WorkerState, record: Record) -> None:
        module = self._module
        worker.buffers.load(record.get("buffers", {}))
        worker.attributes = self.attributes_in(record)
        for name, vector in self._member_rows(worker).items():
            vector.load(record.get("state", {}).get(name, {}))
        gradients = self._decode(record.get("gradients", {}))
        worker.gradients = {module.parameters[name]: gradient for name, gradient in gradients.items()}

    def _stepped_by(self, optimizer: Optimizer) -> dict[Any, Tensor]:
        """The weights by their names, and any other tensor by its place in the optimizer."""
        tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
        others = {place: tensor for place, tensor in enumerate(tensors) if tensor not in self._names}
        return {**self._module.parameters, **others}

    def of_optimizers(self, replica: ReplicaState) -> Record:
        states = []
        for optimizer in self._module.optimizers.all:
            names = {tensor: name for name, tensor in self._stepped_by(optimizer).items()}
            own = replica.states[optimizer].items()
            states.append({names.get(key, (key,)): self._encode(state) for key, state in own})
        return {"optimizers": states, "settings": self.of_values(replica.settings)}

    def of_scaler(self, replica: ReplicaState) -> Record:
        return {"scaler": replica.scaler.state_dict() if replica.scaler is not None else {}}

    def of_attributes(self, worker: WorkerState) -> Record:
        return {"attributes": self.of_values(worker.attributes), "nested": self._module.nested.places()}

    def attributes_in(self, record: Record) -> Values:
        module = self._module
        module.nested.find_places(record.get("nested", {}))
        return module.attributes.adopt(self._read_values(record["attributes"], module.attributes))

    def of_replica(self, replica: ReplicaState, weights: bool) -> Record:
        is_swapped = bool(self._rows.weights.cuts)  # with the consensus, before the record is written
        tied = on_host(self._module.weights.tied_entries(replica.weights) if weights else {}, self._copy)
        own = on_host_in_pieces(replica.weights, self._copy or is_swapped) if weights else {}
        tensors = {"weights": own | tied, "written": on_host(replica.written, self._copy)}
        return tensors | self.of_optimizers(replica) | self.of_scaler(replica) | self.of_stores(replica)

    def into_replica(self, replica: ReplicaState, record: Record) -> None:
        module = self._module
        optimizers = self._module.optimizers
        replica.weights.load(record.get("weights", {}))
        written = self._decode(record["written"])
        replica.weights.load(written)  # its weights may have been unfrozen since it last trained
        replica.written = {name: value for name, value in written.items() if name in module.frozen.parameters}
        for name in replica.written:
            module.frozen.originals.setdefault(name, module.frozen.parameters[name].data)
        for optimizer, states in zip(optimizers.all, record.get("optimizers", ()), strict=False):
            stepped = self._stepped_by(optimizer)
            keys = [key[0] if isinstance(key, tuple) else stepped[key] for key in states]
            values = [spread_state(key, self._decode(state)) for key, state in zip(keys, states.values(), strict=True)]
            replica.states[optimizer] = defaultdict(dict, zip(keys, values, strict=True))
            _place_step_counts(optimizer, replica.states[optimizer], list(states.values()))
        if "settings" in record:
            replica.settings = optimizers.settings.adopt(self._read_values(record["settings"], optimizers.settings))
        if replica.scaler is not None and record["scaler"]:
            replica.scaler.load_state_dict(record["scaler"])
        self.into_stores(replica, record)

    def _owned(self, stores: Mapping[str, Any], owner: ReplicaState | None) -> dict[str, Any]:
        """The declared state of a replica, or that of all under None."""
        row = 0 if owner is None else owner.row
        return {n: s.rows[row] for n, s in stores.items() if s.shared == (owner is None) and not s.per_member}

    def of_stores(self, owner: ReplicaState | None) -> Record:
        saved = {name: store for name, store in self._rows.stores.items() if store.kind != "scratch"}
        state = {name: on_host_in_pieces(vector, self._copy) for name, vector in self._owned(saved, owner).items()}
        values = {}
        for name, namespace in self._owned(self._rows.values, owner).items():
            try:
                values[name] = self._encode(vars(namespace))
            except _plain.NotPlainError as error:
                raise TypeError(f"The rule's state {name!r} can't be saved: {error}.") from None
        return {"state": state, "values": values}

    def into_stores(self, owner: ReplicaState | None, record: Record) -> None:
        for name, vector in self._owned(self._rows.stores, owner).items():
            vector.load(record.get("state", {}).get(name, {}))
        for name, namespace in self._owned(self._rows.values, owner).items():
            vars(namespace).update(self._decode(record.get("values", {}).get(name, {})))

    def of_common(self) -> Record:
        """Numbers and tensors that hooks have set for all workers. Objects, such as data sets, are left alone."""
        simple = Tensor | bool | int | float | str | None
        common = self._module.attributes.common
        return self.of_values(
            {k: v for k, v in common.items() if all(isinstance(x, simple) for _, x in _plain.leaves(v))}
        )

    def into_common(self, record: Record, places: Mapping[str, Place]) -> None:
        attributes = self._module.attributes
        self._module.nested.find_places(places)
        for key, value in self._read_values(record, attributes).items():
            attributes.put(key, value)
            attributes.common[key] = value
        self._module.nested.show(None)
        self._module.nested.is_stale = True
