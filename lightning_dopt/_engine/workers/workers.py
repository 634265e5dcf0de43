"""The workers of one process: their rows and the module that serves them, which are kept in step here."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager

from torch import Tensor

from lightning_dopt._engine.comm.layout import Layout
from lightning_dopt._engine.module.binding import Binding
from lightning_dopt._engine.module.optimizers import copy_state
from lightning_dopt._engine.module.overlay import Key
from lightning_dopt._engine.module.worker_module import WorkerModule
from lightning_dopt._engine.workers.rows import Rows
from lightning_dopt._engine.workers.state import WorkerState
from lightning_dopt._engine.workers.storage import Storage
from lightning_dopt._engine.workers.stores import Kind
from lightning_dopt.vector import Vector

OwnBuffers = Mapping[WorkerState, Mapping[str, Tensor]]


class Workers:
    """Within a step, what the module does is its active worker's. Between steps it is everyone's.

    Attributes:
        around_changes: Entered around an edit to the model, a change of its structure and a change of the groups.
        on_edit: Called with the entries that have been set for every worker.
        keeps_structure: While it is set, a weight that is unfrozen stays out of the rows. It is for times when only
            some processes would notice one.
    """

    def __init__(self, module: WorkerModule, layout: Layout, storage: Storage) -> None:
        self.module = module
        values = module.weights.named | module.buffers.named
        self.rows = Rows(layout, storage, module.weights.schema, module.buffers.schema, values)
        self.around_changes: list[Callable[[], AbstractContextManager[None]]] = []
        self.on_edit: list[Callable[[Mapping[str, Tensor]], None]] = []
        self.keeps_structure = False
        for replica in self.rows.replicas:
            replica.scaler = module.optimizers.fresh_scaler()
        module.optimizers.note(module.reachable().values())
        module.optimizers.share(self.rows.replicas)
        self.show_first()
        module.survey([])

    def show_first(self) -> None:
        self.module.show(self.rows.members[0])

    def share(self, assigned: Collection[Key] = (), watch: bool = False) -> None:
        """Give every worker the attributes and optimizer settings that were changed outside a step."""
        self.module.share(self.rows.members, self.rows.replicas, assigned, watch)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Around a step. Before and after it, the first worker is active."""
        module = self.module
        module.reclaim()
        self.share()
        self.follow_unfreezing()
        module.begin_step()
        try:
            yield
        finally:
            module.end_step()
            if module.active is not self.rows.members[0]:
                self.show_first()

    def follow_unfreezing(self) -> None:
        if not self.keeps_structure and self.module.unfrozen_names():
            self.restructure_in_step({})

    def restructure_in_step(self, own_buffers: OwnBuffers) -> None:
        active = self.module.active
        with self.module.pausing_step():
            self.restructure({}, own_buffers)
        self.module.show(active)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with ExitStack() as stack:
            for around in self.around_changes:
                stack.enter_context(around())
            yield

    def restructure(self, edits: Mapping[str, Tensor], own_buffers: OwnBuffers) -> None:
        """Follow the module's structure as it is now, set ``edits`` for every worker, and show the first.

        A new buffer starts as the module has it, but in the workers that have their ``own_buffers``.
        """
        module = self.module
        rows = self.rows
        weights, buffers = module.scan()
        moved = (rows.weights.entries, rows.buffers.entries) != (weights.schema.entries, buffers.schema.entries)
        with ExitStack() as stack:
            if moved or edits:
                stack.enter_context(self._changing())
            if moved:
                self._migrate(weights, buffers, own_buffers)
                module.search_again()
            else:
                weights.schema = rows.weights
                buffers.schema = rows.buffers
            module.bind(weights, buffers, rows.members)
            originals = module.frozen.originals
            for replica in rows.replicas:
                replica.written = {name: value for name, value in replica.written.items() if name in originals}
            if edits:
                self._apply(edits)
        self.show_first()

    def _migrate(self, weights: Binding, buffers: Binding, own_buffers: OwnBuffers) -> None:
        module = self.module
        rows = self.rows
        sources = {weights: module.weights.sources_of(weights), buffers: module.buffers.sources_of(buffers)}
        # A weight that was unfrozen in mid-step has been stepped already.
        fresh: dict[Vector, Mapping[str, Tensor]] = {replica.weights: replica.written for replica in rows.replicas}
        fresh |= {member.buffers: values for member, values in own_buffers.items()}
        for store in rows.stores.values():
            if store.kind == "buffers" and not store.shared:
                for row, replica in zip(store.rows, rows.replicas, strict=True):
                    fresh[row] = own_buffers.get(replica.members[0], {})

        def values_of(vector: Vector, kind: Kind) -> dict[str, Tensor]:
            new = buffers if kind == "buffers" else weights
            values = dict(new.named) if kind in ("weights", "buffers") else {}
            changed = module.frozen.originals | dict(fresh.get(vector, {}))
            values |= {name: value for name, value in changed.items() if name in values}
            return values | {name: vector.named[old] for name, old in sources[new].items() if old in vector.named}

        # An exchange that has only some entries asks the module for their names.
        module.weights = weights
        module.buffers = buffers
        rows.migrate(weights.schema, buffers.schema, values_of)

    def _apply(self, edits: Mapping[str, Tensor]) -> None:
        self.rows.edit(edits)
        originals = self.module.frozen.originals
        for name in edits.keys() & originals.keys():
            originals[name] = edits[name].clone()
            for replica in self.rows.replicas:
                replica.written.pop(name, None)
        for listener in self.on_edit:
            listener(edits)

    def regroup(self, group_size: int) -> None:
        """Split the one group into smaller ones, which go on from all of its state."""
        [old] = self.rows.replicas
        with self._changing():
            self.rows.regroup(group_size)
            for new in self.rows.replicas:
                new.written = {name: value.clone() for name, value in old.written.items()}
                new.states = {optimizer: copy_state(state) for optimizer, state in old.states.items()}
                new.settings = {k: v.clone() if isinstance(v, Tensor) else v for k, v in old.settings.items()}
                new.scaler = copy.deepcopy(old.scaler)
            for member in self.rows.members:
                member.gradients = {}
        self.show_first()

    def close(self) -> None:
        self.around_changes = []
        self.on_edit = []
        self.module.close()
        self.rows.close()
