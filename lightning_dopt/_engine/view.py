"""When the module shows the consensus: only while somebody looks, since it costs a collective."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_dopt import _seeds
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.digest import digests
from lightning_dopt._engine.exchanges.handle import Handles
from lightning_dopt._engine.health import Health
from lightning_dopt._engine.steps.turns import Turns
from lightning_dopt._engine.workers.consensus import Display
from lightning_dopt._engine.workers.population import Population
from lightning_dopt._engine.workers.records import on_host
from lightning_dopt._engine.workers.sandbox import with_first_attributes
from lightning_dopt.vector import Vector


class Shown(NamedTuple):
    weights: Vector
    buffers: Vector
    is_preview: bool


class View:
    """``consensus`` gives what to show, given whether that is final. With ``finish`` callbacks add the last touches."""

    def __init__(
        self,
        population: Population,
        transport: Transport,
        turns: Turns,
        handles: Handles,
        health: Health,
        consensus: Callable[[bool], Shown],
        finish: Callable[[], None] | None,
    ) -> None:
        self._population, self._transport, self._turns, self._handles = population, transport, turns, handles
        self._health, self._consensus, self._finish = health, consensus, finish
        self.display: Display | None = None
        self._is_preview = self._is_finished = False
        self._latest: Shown | None = None
        self._seen_at: object = None
        """The workers as they were after a glance at ``_latest``. While they stay so, a further look sends nothing."""
        self._last_edits: dict[str, Tensor] | None = None

    def show(self, finished: bool = True, trusting: bool = False, final: bool = False) -> Display:
        """``finished`` asks for the last touches. ``trusting`` allows weights that are not finite."""
        if self.display is not None:
            return self.display
        population, transport = self._population, self._transport
        if self._turns.in_step:
            population.collect()
        else:
            population.reclaim()
            population.share()
        with torch.no_grad():
            population.frozen.audit(population.active.replica.written)
            self._handles.receive()
            fits = not (final and self._is_preview) and (finished or not self._is_finished)
            is_current = fits and self._seen_at is not None and self._seen_at == self._state()
            reports = transport.from_all((self._health.suspects(), set(population.frozen.originals), is_current))
            if not trusting:
                self._health.refuse([suspects for suspects, _, _ in reports])
            written = {name for _, names, _ in reports for name in names}
            if self._latest is None or not all(current for _, _, current in reports):
                self.forget()
                self._latest, self._is_finished = self._consensus(final), False
            (weights, buffers, self._is_preview), self._seen_at = self._latest, None
            self.display = Display(population, transport, weights, buffers, written)
        if finished and self._finish and not (self._is_finished or transport.isolated or self._turns.in_step):
            self._is_finished = True
            with with_first_attributes(population, transport):
                self._finish()
        self.display.mark()
        return self.display

    def _state(self) -> object:
        vectors = [vector for each in self._population.replicas for vector in (each.weights, each.buffers)]
        return digests(dict(enumerate(tensor for vector in vectors for tensor in vector.tensors)))

    def forget(self) -> None:
        self._latest = self._seen_at = None

    def show_result(self) -> None:
        """When training ends. What hooks have changed in a preview goes on to the consensus itself."""
        if self.display is None or not self._is_preview:
            self.show(final=True)
            return
        self.display.share()
        edits = on_host(self.display.edits())
        self.display.withdraw()
        self.display = self._latest = None
        self.show(final=True)
        self.edit(edits)

    def edit(self, values: Mapping[str, Tensor]) -> None:
        """Change entries of what is showing, as a hook would."""
        for name, tensor in (self._population.parameters | self._population.buffers.named).items():
            if name in values:
                tensor.data.copy_(values[name])

    def hide(self) -> None:
        if self.display is not None:
            display, self.display = self.display, None
            with torch.no_grad():
                display.close()

    @contextmanager
    def glance(self, finished: bool = True) -> Iterator[None]:
        """The consensus, and afterwards whatever was showing before."""
        if self.display is not None:
            yield
            return
        with _seeds.preserved(self._population.device):
            self.show(finished)
        try:
            yield
        finally:
            display, self.display = self.show(finished), None
            with torch.no_grad():
                if self._turns.in_step:
                    display.withdraw()
                elif not display.close() and not self._transport.alone() and not display.shows_own_weights:
                    self._seen_at = self._state()
            if self._seen_at is None:
                self.forget()

    def for_every_replica(self, call: Callable[[], Any]) -> None:
        """A call on an optimizer that changes the weights by its state, made outside the workers' turns."""
        population, showing = self._population, self.display is not None
        if self._turns.current is not None or population.loose:
            call()
            return
        self.hide()
        with nullcontext() if self._turns.in_step else population.stepping():
            for replica in population.replicas:
                population.switch(replica.members[0])
                call()
        if showing:
            with _seeds.preserved(population.device):
                self.show()

    def edits(self) -> dict[str, Tensor]:
        """Changes to the consensus that the workers have yet to get. Other changes are passed on now."""
        if self._last_edits is not None:
            return self._last_edits
        if not self._turns.in_step:
            self.display.share() if self.display else self._population.share()
        return on_host(self.display.edits()) if self.display else {}

    def ignore_further_edits(self) -> None:
        """The hooks to come run only because training stops here. A resumed run must not feel them."""
        self._last_edits = self.edits()
