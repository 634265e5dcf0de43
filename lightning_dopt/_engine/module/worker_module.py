"""One module that stands for each of a process's workers in turn."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_dopt._changes import Digest, digests
from lightning_dopt._engine.module.binding import Binding, scan_buffers
from lightning_dopt._engine.module.contents import refuse_partial_change
from lightning_dopt._engine.module.frozen import Frozen
from lightning_dopt._engine.module.nested import SPACE, Nested
from lightning_dopt._engine.module.optimizers import Optimizers
from lightning_dopt._engine.module.overlay import Key, Overlay, Values, rebound
from lightning_dopt._engine.module.reach import ATOMS, is_iterator, reach
from lightning_dopt._engine.module.snapshot import Snapshot
from lightning_dopt._engine.module.ties import Tie
from lightning_dopt._engine.workers.state import ReplicaState, WorkerState
from lightning_dopt.vector import Vector

_FIRST_BATCHES = 3


class WorkerModule:
    """The user's module ``root``, with its optimizers and its scaler, as those of the ``active`` worker.

    :meth:`activate` changes the worker, :meth:`capture` gives it what the module has done, and :meth:`snapshot` lets
    that be undone.

    Args:
        find_ties: Gives the parameters that lie within other weights.
        trained: Weights that have rows even if they are frozen now.
        unwatched: The training loop's own attributes on the module, which are no worker's.
        outsiders: Its own objects, which hold no worker's state even if the module refers to them.
        takes_turns: Whether the module stands for more than one worker.
    """

    active: WorkerState

    def __init__(
        self,
        root: nn.Module,
        optimizers: Optimizers,
        device: torch.device,
        *,
        find_ties: Callable[[Mapping[str, Tensor], Collection[str]], dict[str, Tie]],
        trained: Collection[str],
        unwatched: Collection[str],
        outsiders: Collection[Any],
        takes_turns: bool,
        warn: Callable[[str], None],
    ) -> None:
        self.root = root
        self.optimizers = optimizers
        self.device = device
        self.takes_turns = takes_turns
        self.warn = warn
        self.attributes = Overlay(unwatched)
        self.frozen = Frozen(device, takes_turns)
        self.nested = Nested(root, self.attributes, self._shared_objects, self._check_nested_change, warn)
        self.searching = _FIRST_BATCHES
        """The batches left in which checks may wait for the device. It starts again when the model changes."""
        self.written_in_steps: set[str] = set()
        """The weights that steps write to, where workers share them."""
        self._find_ties = find_ties
        self._unwatched = unwatched
        self._outsiders = outsiders
        self._in_step = False
        self._workers: Sequence[WorkerState] = ()
        self.unseen_writes: Tensor | None = None
        """On the device: for each weight, whether a step has written to it and gone round its version counter."""
        self.weights = self.buffers = Binding({}, device)
        self.bind(*self.scan(trained), workers=[])

    # The model's structure

    def scan(self, trained: Collection[str] = ()) -> tuple[Binding, Binding]:
        """The weights and the buffers that the module has now."""
        # A weight that has been trained differs between workers, so it stays theirs if it is frozen again.
        known = {id(tensor) for tensor in self.weights.tensors}
        parameters = dict(self.root.named_parameters())
        weights = {name: p for name, p in parameters.items() if p.requires_grad or id(p) in known or name in trained}

        def instead(prefix: str, key: str, value: Tensor | None) -> Tensor | None:
            own = (f"{prefix}:buffers", key) in self.attributes.defaults
            return self.buffers.named.get(f"{prefix}.{key}".lstrip(".")) if own else value

        ties = self._find_ties(parameters, weights)
        weights = {name: weight for name, weight in weights.items() if name not in ties}
        return Binding(weights, self.device, ties=ties), scan_buffers(self.root, instead, self.device)

    def bind(self, weights: Binding, buffers: Binding, workers: Sequence[WorkerState]) -> None:
        """Go on with what :meth:`scan` has found."""
        self.weights = weights
        self.buffers = buffers
        self.unseen_writes = None
        self.parameters: dict[str, Tensor] = dict(self.root.named_parameters())
        tied = {name: tie.tensor for name, tie in weights.ties.items()}
        self.differentiated = Binding(weights.named | tied, self.device) if tied else weights
        """All parameters that may have a gradient."""
        self.frozen.watch({name: p for name, p in self.parameters.items() if name not in self.differentiated.named})
        holders = [each._parameters for each in self.root.modules() if isinstance(each._parameters, dict)]
        self._slots = [(holder, key, p) for holder in holders for key, p in holder.items() if p is not None]
        self._slot_columns = [list(column) for column in zip(*self._slots, strict=True)] or [[], [], []]
        spaces = {SPACE: self.nested.space}
        for name, layer in self.root.named_modules():
            if not isinstance(layer, Metric):  # metrics add up over the process's workers
                spaces[name] = vars(layer)
                if isinstance(layer._buffers, dict):  # a TorchScript module's is a wrapper
                    spaces[f"{name}:buffers"] = layer._buffers
        self.attributes.watch(spaces, [worker.attributes for worker in workers])
        self.nested.is_stale = True

    def edits(self, reference: Mapping[str, Digest]) -> dict[str, Tensor]:
        """The module's entries that differ from ``reference``, or are new. A renamed one is the same entry."""
        edits = {}
        known = {}
        for old, new in zip((self.weights, self.buffers), self.scan(), strict=True):
            sources = old.sources_of(new)
            for name, tensor in new.named.items():
                if sources.get(name, name) in reference:
                    known[name] = tensor.data, reference[sources.get(name, name)]
                elif name not in sources:
                    edits[name] = tensor.data
        for name in self.frozen.originals.keys() & reference.keys() - known.keys():
            known[name] = self.frozen.parameters[name].data, reference[name]
        now = digests({name: tensor for name, (tensor, _) in known.items()})
        return edits | {name: tensor for name, (tensor, before) in known.items() if now[name] != before}

    def unfrozen_names(self) -> list[str]:
        """Of the weights that are trained now, and have no rows yet."""
        return [name for name, parameter in self.frozen.parameters.items() if parameter.requires_grad]

    def own_buffers(self) -> list[Key]:
        """Those that some worker has replaced, or registered, so that they are attributes of its own."""
        return [key for key in self.attributes.defaults if key[0].endswith(":buffers")]

    def param_groups(self) -> dict[str, dict[str, Any]]:
        """For each weight that an optimizer steps, its group of settings."""
        groups = {p: group for each in self.optimizers.all for group in each.param_groups for p in group["params"]}
        return {name: groups[p] for name, p in self.weights.named.items() if p in groups}

    # From a worker to the module

    def activate(self, worker: WorkerState) -> None:
        if worker is not self.active:
            self.capture()
            self.show(worker)

    def show(self, worker: WorkerState) -> None:
        """Make ``worker`` active, without asking what the module did before."""
        self.active = worker
        self.weights.point(worker.replica.weights)
        self.buffers.point(worker.buffers)
        if self.frozen.originals:
            self.frozen.show(worker.replica.written)
        self.show_attributes(worker.attributes)
        self.optimizers.show(worker.replica)
        self.set_gradients(worker.gradients)

    def show_attributes(self, own: Values) -> None:
        self.attributes.show(own)
        if self.nested.needs_showing:
            self.nested.show(self.active.index if self._in_step else None)

    def set_gradients(self, gradients: Mapping[Tensor, Tensor | None]) -> None:
        for parameter in self.parameters.values():
            parameter.grad = gradients.get(parameter) if gradients else None

    def let_buffers_grow(self) -> None:
        """Until the next capture, the module may resize them in place, as quantization does in its first pass."""
        if self.searching:
            self.buffers.reclaim(self.active.buffers)
            self.buffers.point(self.active.buffers, copies=True)

    # From the module to a worker

    def capture(self) -> None:
        """What the module did since the last capture is the active worker's."""
        worker = self.active
        self.reclaim()
        self.read_nested(worker.index)
        self.attributes.capture(worker.attributes)
        if replaced := self.buffers.replaced:
            for key, value in worker.attributes.items():
                if id(value) in replaced:  # as after `self.previous = self.buffer; self.buffer = ...`
                    worker.attributes[key] = replaced[id(value)]
                    self.attributes.put(key, worker.attributes[key])
            replaced.clear()
        self.optimizers.capture(worker.replica)
        self.capture_gradients()

    def capture_gradients(self) -> None:
        self.active.gradients = {p: gradient for p in self.parameters.values() if (gradient := p.grad) is not None}

    def reclaim(self) -> None:
        """The part of :meth:`capture` that brings weights and buffers home."""
        if self._in_step:
            self._reclaim_parameters()
        self.weights.reclaim(self.active.replica.weights)
        self.buffers.reclaim(self.active.buffers)
        if self.frozen.parameters:
            self.frozen.capture(self.active.replica.written)

    def bring_weights_home(self, weights: Vector) -> None:
        """Where the workers' own ``weights`` are showing, unwatched. One that a hook has moved would lose its value."""
        # By the names that they have rows under, since pruning renames them.
        for name, parameter in (dict(self.root.named_parameters()) | self.weights.named).items():
            home = weights.named.get(name)
            fits = home is not None and (home.shape, home.dtype) == (parameter.shape, parameter.dtype)
            if home is not None and fits and parameter.data_ptr() != home.data_ptr():
                parameter.data = home.copy_(parameter.data)

    def _reclaim_parameters(self) -> None:
        """A parameter that the step makes anew gives its value to the old one, which the optimizer still has."""
        holders, keys, parameters = self._slot_columns
        if all(map(is_, map(dict.get, holders, keys), parameters)):
            return
        stepped = {id(p) for each in self.optimizers.all for group in each.param_groups for p in group["params"]}
        for holder, key, old in self._slots:
            if (new := holder.get(key)) is old or new is None:
                continue
            if id(new) in stepped or (new.shape, new.dtype) != (old.shape, old.dtype):
                raise RuntimeError(
                    f"A step replaced the parameter `{key}` with one of another shape, or one that it gave to an"
                    " optimizer. Make such a change in an epoch hook, where it reaches every worker."
                )
            old.data.copy_(new.detach())
            holder[key] = old

    def share(
        self, workers: Sequence[WorkerState], replicas: list[ReplicaState], assigned: Collection[Key], watch: bool
    ) -> None:
        """What was changed outside a step, or ``assigned`` the value that it had, is everyone's.

        With ``watch``, a new object among the attributes counts as a change of the model.
        """
        owners = [worker.attributes for worker in workers]
        self._workers = workers
        self.read_nested(None, may_wait=watch)
        changed = self.attributes.share(owners, assigned)
        values = [self.attributes.get(key) for key in changed if key[0] != SPACE]
        has_objects = not all(isinstance(value, ATOMS) for value in values)
        if watch and has_objects:
            self.search_again()
        if has_objects or self.nested.is_stale:
            self.survey(owners)
        if self.searching:
            self.optimizers.note(self.reachable().values())
        self.optimizers.share(replicas)

    def undoing_unshared(self) -> list[Callable[[], None]]:
        """Calls that undo what has been done to attributes and to the optimizers' settings since :meth:`share`."""
        return [
            self.attributes.undoing(),
            self.optimizers.settings.undoing(),
            partial(self.nested.undo, None, may_wait=False),
        ]

    # Steps

    def begin_step(self) -> None:
        if self.frozen.parameters:
            self.frozen.arm()
        self._in_step = True
        if self.nested.needs_showing:
            self.nested.show(self.active.index)

    def end_step(self) -> None:
        try:
            self.capture()
        finally:
            self._in_step = False
            if self.nested.needs_showing:
                self.nested.show(None)
            if self.frozen.is_armed:
                self.frozen.disarm()

    @contextmanager
    def pausing_step(self) -> Iterator[None]:
        """Around a change of the structure, in which writes to frozen weights are not the step's."""
        if self._in_step:
            self.capture()
        self.frozen.disarm()
        yield
        if self._in_step:
            self.frozen.arm()

    @contextmanager
    def undoing_writes(self, weights: Collection[str]) -> Iterator[None]:
        """Undo what is done in here to the active replica and to those ``weights``, so that its members start alike."""
        self.capture()
        replica = self.active.replica
        written = {name: value.clone() for name, value in replica.written.items()}
        kept = {name: replica.weights.named[name].clone() for name in weights}
        settings = dict(replica.settings)
        yield
        self.capture()
        replica.written = written
        replica.settings = settings
        replica.weights.load(kept)
        self.frozen.show(replica.written)
        self.optimizers.settings.show(replica.settings)

    def snapshot(self, spaces: Iterable[dict[str, Any]] = ()) -> Snapshot:
        """Of all that a forward pass may change, and of some further dicts."""
        own = [self.attributes.get(key) for key in self.attributes.defaults]
        worker = self.active.index if self._in_step else None
        self.read_nested(worker)
        return Snapshot(self.root, spaces, own, partial(self.nested.undo, worker, may_wait=self.searching > 0))

    # State below the attributes

    def reachable(self) -> dict[str, Any]:
        return dict(reach(self.root, self._unwatched, self._outsiders))

    def _shared_objects(self) -> dict[str, Any]:
        return dict(reach(self.root, self._unwatched, self._outsiders, closures=False))

    def _check_nested_change(self, path: str, before: Any, now: Any) -> None:
        self.check_shared_change((SPACE, path), before, now)

    def check_shared_change(self, key: Key, before: Any, now: Any) -> None:
        """A hook has changed the active worker's own value in place, and all are to get the result."""
        if self.takes_turns:
            default = self.attributes.defaults.get(key)
            others = [each.attributes.get(key, default) for each in self._workers if each is not self.active]
            name = key[1] if key[0] == SPACE else f"{key[0]}.{key[1]}".lstrip(".")
            refuse_partial_change(name, before, now, default, others)

    def iterator_places(self) -> Iterator[tuple[str, Any, Any]]:
        """Each iterator that the attributes lead to, by its path, the dict or list that holds it, and its key there."""
        for path, holder, key in self.nested.iterators:
            with suppress(LookupError):
                if is_iterator(holder[key]):
                    yield path, holder, key
        for space, key in self.attributes.defaults:
            if space != SPACE and is_iterator(self.attributes.get((space, key))):
                yield f"{space}.{key}".lstrip("."), self.attributes.spaces[space], key

    def survey(self, owners: list[Values]) -> None:
        """List what steps could change. What a worker has rebound is its own already, whatever is done to it."""
        self.show_attributes({})
        frozen = self.frozen.parameters if self.takes_turns else {}
        self.nested.survey([*self.parameters.values(), *self.buffers.tensors], frozen, owners)
        self.show_attributes(self.active.attributes)

    def read_nested(self, worker: int | None, may_wait: bool = False) -> None:
        nested = self.nested
        if nested.has_more or rebound(nested.dicts, nested.copies):
            nested.read(worker, may_wait or self.searching > 0)

    def refuse_hidden_writes(self) -> None:
        """Where the run waits for the device anyway."""
        paths = self.nested.hidden_writes() if self.takes_turns and self.nested.has_more else []
        if self.unseen_writes is not None:
            flags = zip(self.weights.named, self.unseen_writes.tolist(), strict=True)
            paths += [name for name, is_written in flags if is_written and name not in self.written_in_steps]
        if paths:
            raise RuntimeError(
                f"`{paths[0]}` was changed through `.data` or by a kernel of its own, which on a GPU can't be seen"
                " without a wait. So the workers of a process have shared it. Write to the tensor itself, under"
                " `torch.no_grad()`, or register it as a buffer."
            )

    def search_again(self) -> None:
        self.searching = _FIRST_BATCHES

    def close(self) -> None:
        self._workers = ()
        self.frozen.close()
