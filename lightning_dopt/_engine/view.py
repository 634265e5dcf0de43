"""When the module shows the consensus: only while somebody looks, since it costs a collective."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_dopt import _seeds
from lightning_dopt._changes import Digest, digests, is_within_rounding
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.exchanges.registry import Exchanges
from lightning_dopt._engine.groups import unequal_write
from lightning_dopt._engine.rule import Rule
from lightning_dopt._engine.turns import Turns
from lightning_dopt._engine.workers.consensus import Display
from lightning_dopt._engine.workers.first import with_first_attributes
from lightning_dopt._engine.workers.health import Health
from lightning_dopt._engine.workers.roster import Roster
from lightning_dopt._engine.workers.workers import Workers
from lightning_dopt._plain import on_host
from lightning_dopt._shards import assign, local_of
from lightning_dopt.vector import Vector


class Consensus(NamedTuple):
    weights: Vector
    buffers: Vector
    is_preview: bool


class View:
    """With ``on_consensus``, callbacks may change the consensus before anything else sees it.

    Attributes:
        display: None while the module holds a worker's own weights.
        latest: What is showing, or what was showing in a glance since which nothing has changed.
        users: The glances and extra passes that are under way, in which the engine itself handles the module.
    """

    def __init__(
        self,
        rule: Rule,
        workers: Workers,
        roster: Roster,
        turns: Turns,
        exchanges: Exchanges,
        health: Health,
        transport: Transport,
        on_consensus: Callable[[], None] | None,
    ) -> None:
        self._rule = rule
        self._workers = workers
        self._module = workers.module
        self._rows = workers.rows
        self._roster = roster
        self._turns = turns
        self._exchanges = exchanges
        self._health = health
        self._transport = transport
        self._on_consensus = on_consensus
        self.display: Display | None = None
        self.latest: Consensus | None = None
        self.users = 0
        self._callbacks_have_run = False
        self._seen_at: object = None
        """The workers as they were after a glance at ``latest``. While they stay so, a further look sends nothing."""
        self._last_edits: dict[str, Tensor] | None = None

    def _consensus(self, end_of_fit: bool) -> Consensus:
        preview = None if end_of_fit else self._rule.preview()
        weights, buffers = preview or (self._rule.consensus(), None)
        # Hooks may write to it, so it must be nobody's state.
        schema = self._rows.weights
        if weights and not (weights.parts and weights.schema is schema and not self._rows.holds(weights)):
            weights = Vector.flat(schema).copy_(weights)
        weights, mean_buffers = self._roster.consensus(weights)
        if buffers is not None:
            mean_buffers.load({name: own for name, own in buffers.named.items() if own.is_floating_point()})
        return Consensus(weights, mean_buffers, preview is not None)

    def _is_current(self, run_callbacks: bool, end_of_fit: bool) -> bool:
        """Whether ``latest`` can be shown again."""
        if self.latest is None or (end_of_fit and self.latest.is_preview):
            return False
        if self._callbacks_have_run and not run_callbacks:
            return False
        return self._seen_at is not None and self._seen_at == self._state()

    def show_consensus(self, run_callbacks: bool = True, allow_nan: bool = False, end_of_fit: bool = False) -> Display:
        if self.display is not None:
            return self.display
        module = self._module
        transport = self._transport
        if self._turns.in_step:
            module.capture()
        else:
            module.reclaim()
            self._workers.share()
        if not allow_nan:
            module.refuse_hidden_writes()
        with torch.no_grad():
            if not allow_nan:
                module.frozen.audit(module.active.replica.written)
            self._exchanges.receive()
            is_current = self._is_current(run_callbacks, end_of_fit)
            own = (
                self._health.suspects(),
                set(module.frozen.originals),
                module.written_in_steps,
                is_current,
                self._norms(),
            )
            suspects, written, written_in_steps, are_current, norms = zip(*transport.from_all(own), strict=True)
            if not allow_nan:
                self._health.refuse(list(suspects))
                self._require_alike(set().union(*written_in_steps))
                self._require_near(norms)
            if self.latest is None or not all(are_current):
                self.forget()
                self.latest = self._consensus(end_of_fit)
                self._callbacks_have_run = False
            self._seen_at = None
            weights, buffers, _ = self.latest
            self.display = Display(self._workers, transport, weights, buffers, set().union(*written))
        is_due = run_callbacks and not (self._callbacks_have_run or transport.isolated or self._turns.in_step)
        if is_due and self._on_consensus is not None:
            self._callbacks_have_run = True
            with with_first_attributes(self._workers, transport):
                self._on_consensus()
        self.display.mark()
        return self.display

    def _require_alike(self, names: set[str]) -> None:
        """Steps write to these weights, and a group that spans processes must still have one value of each."""
        if not names or self._turns.in_step or self._transport.alone():
            return
        named = {(each.index, name): each.weights.named.get(name) for each in self._rows.replicas for name in names}
        first: dict[tuple[int, str], Digest] = {}
        for theirs in self._transport.from_all(digests({key: each for key, each in named.items() if each is not None})):
            for (group, name), digest in sorted(theirs.items()):
                if first.setdefault((group, name), digest) != digest:
                    raise unequal_write(name)

    def _norms(self) -> dict[tuple[int, str], float]:
        """Of the weights of each group that spans processes."""
        layout = self._rows.layout
        spanning = [each for each in self._rows.replicas if len(layout.holders_of(each.index)) > 1]
        named = {(layout.leader_of(r.index), name): each for r in spanning for name, each in r.weights.named.items()}
        if not named or self._turns.in_step:
            return {}
        return dict(zip(named, torch.stack(torch._foreach_norm(list(named.values()))).tolist(), strict=True))

    def _require_near(self, everyones: Sequence[Mapping[tuple[int, str], float]]) -> None:
        """For a write that nothing else has noticed. Unlike processors may round the same step differently."""
        first: dict[tuple[int, str], float] = {}
        for theirs in everyones:
            for (group, name), norm in theirs.items():
                tolerance = torch.finfo(self._module.weights.named[name].dtype).eps ** 0.5
                if abs(first.setdefault((group, name), norm) - norm) > tolerance * max(norm, 1):
                    raise unequal_write(name)

    def _state(self) -> object:
        vectors = [vector for each in self._rows.replicas for vector in (each.weights, each.buffers)]
        return digests(dict(enumerate(tensor for vector in vectors for tensor in vector.tensors)))

    def forget(self) -> None:
        self.latest = None
        self._seen_at = None

    def show_result(self) -> None:
        """When training ends. What hooks have changed in a preview goes on to the consensus itself."""
        if self.display is None or self.latest is None or not self.latest.is_preview:
            self.show_consensus(end_of_fit=True)
            return
        self.display.share()
        edits = on_host(self.display.edits())
        self.display.withdraw()
        self.display = None
        self.forget()
        self.show_consensus(end_of_fit=True)
        self.edit(edits)

    def edit(self, values: Mapping[str, Tensor]) -> None:
        """Change entries of what is showing, as a hook would."""
        for name, tensor in (self._module.parameters | self._module.buffers.named).items():
            if name in values:
                assign(tensor, values[name])

    def hide(self) -> None:
        if (display := self.display) is not None:
            self.display = None
            with torch.no_grad():
                display.close()

    def undo_rounding(self) -> bool:
        """A weight that hooks have merged with something and taken apart again has not been set for all workers.

        Says whether any process had edits, which a later hook may still take back.
        """
        is_only_model = self._rows.layout.groups == 1 and self._rule.sites is None
        if self.display is None or self.latest is None or is_only_model:
            return False
        edited = {name: each for name, each in self.display.edits().items() if name in self._rows.weights.names}
        edited = {name: local_of(each) for name, each in edited.items()}
        if not any(self._transport.from_all(bool(edited))):
            return False
        with torch.no_grad():
            exact = self._consensus(end_of_fit=False).weights.named
            for name, tensor in edited.items():
                if tensor.numel() and tensor.shape == exact[name].shape and is_within_rounding(tensor, exact[name]):
                    tensor.copy_(exact[name])
        return True

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.users += 1
        try:
            yield
        finally:
            self.users -= 1

    @contextmanager
    def glance(self, run_callbacks: bool = True) -> Iterator[None]:
        """The consensus, and afterwards whatever was showing before."""
        with self.in_use(), self._glance(run_callbacks):
            yield

    @contextmanager
    def _glance(self, run_callbacks: bool) -> Iterator[None]:
        if self.display is not None:
            yield
            return
        with _seeds.preserved(self._rows.device):
            self.show_consensus(run_callbacks)
        try:
            yield
        finally:
            display = self.show_consensus(run_callbacks)
            self.display = None
            with torch.no_grad():
                if self._turns.in_step:
                    display.withdraw()
                elif not display.close() and not self._transport.alone() and display.copies_weights:
                    self._seen_at = self._state()
            if self._seen_at is None:
                self.forget()

    def for_every_replica(self, call: Callable[[], Any]) -> None:
        """A call on an optimizer that changes the weights by its state, made outside the workers' turns."""
        if self._turns.current is not None or self._rows.storage.stays_in_module:
            call()
            return
        was_showing = self.display is not None
        self.hide()
        with nullcontext() if self._turns.in_step else self._workers.stepping():
            for replica in self._rows.replicas:
                self._module.activate(replica.members[0])
                call()
        if was_showing:
            with _seeds.preserved(self._rows.device):
                self.show_consensus()

    def edits(self) -> dict[str, Tensor]:
        """Changes to the consensus that the workers have yet to get. Other changes are passed on now."""
        if self._last_edits is not None:
            return self._last_edits
        if self.display is None:
            if not self._turns.in_step:
                self._workers.share()
            return {}
        if not self._turns.in_step:
            self.display.share()
        return on_host(self.display.edits())

    def ignore_further_edits(self) -> None:
        """The hooks to come run only because training stops here. A resumed run must not feel them."""
        self._last_edits = self.edits()

    def close(self) -> None:
        """Leave the module with ordinary tensors of its own, which hold what is showing."""
        if self.display is not None:
            self.display.hand_over()
        self.display = None
        self.forget()
