"""When the module shows the consensus: only while somebody looks, since it costs a collective."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_dopt import _seeds
from lightning_dopt._engine.comm.transport import Transport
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
        self._is_preview = False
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
            reports = transport.from_all((self._health.suspects(), set(population.frozen.originals)))
            if not trusting:
                self._health.refuse([suspects for suspects, _ in reports])
            written = {name for _, names in reports for name in names}
            weights, buffers, self._is_preview = self._consensus(final)
            self.display = Display(population, transport, weights, buffers, written)
        if finished and self._finish and not transport.isolated and not self._turns.in_step:
            with with_first_attributes(population, transport):
                self._finish()
        self.display.mark()
        return self.display

    def show_result(self) -> None:
        """When training ends. What hooks have changed in a preview goes on to the consensus itself."""
        if self.display is None or not self._is_preview:
            self.show(final=True)
            return
        self.display.share()
        edits = on_host(self.display.edits())
        self.display.withdraw()
        self.display = None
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
                display.withdraw() if self._turns.in_step else display.close()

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
