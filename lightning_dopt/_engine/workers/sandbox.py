"""Undoing a forward pass."""

import copy
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric

from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.host import Host
from lightning_dopt._engine.workers.optimizers import settings_of
from lightning_dopt._engine.workers.overlay import Values, rebound
from lightning_dopt._engine.workers.population import Population
from lightning_dopt._engine.workers.records import Records, on_host
from lightning_dopt._patching import nothing
from lightning_dopt._plain import leaves


class Snapshot:
    """A module's buffers, attributes and metrics as they are now."""

    def __init__(self, module: nn.Module, spaces: Iterable[dict[str, Any]], population: Population | None) -> None:
        self._undo_more = population.nested.snapshot() if population else nothing
        own = [population.attributes.get(key) for key in population.attributes.defaults] if population else []
        modules = list(module.modules())
        self._spaces: list[Any] = [
            *spaces,
            *(space for each in modules for space in (vars(each), each._buffers, each._parameters)),
        ]
        self._spaces = [space for space in self._spaces if isinstance(space, dict)]  # TorchScript has wrappers
        self._entries = [dict(space) for space in self._spaces]
        states = [getattr(each, name) for each in modules if isinstance(each, Metric) for name in each.metric_state]
        tensors = [
            tensor
            for tensor in (*module.buffers(), *states, *(leaf for _, leaf in leaves(own)))
            if isinstance(tensor, Tensor)
        ]
        # An expanded tensor can't be written to, by the pass or by us.
        self._data = [(tensor, tensor.data) for tensor in tensors if not tensor.is_sparse and all(tensor.stride())]
        self._tensors = [data for _, data in self._data]
        self._values = [tensor.clone() for tensor in self._tensors]
        self._lists = [(state, list(state)) for state in states if isinstance(state, list)]

    def restore(self) -> None:
        if rebound(self._spaces, self._entries):
            for space, entries in zip(self._spaces, self._entries, strict=True):
                space.update(entries)
                for key in space.keys() - entries.keys():
                    del space[key]
        for tensor, data in self._data:  # the pass may have resized one
            tensor.data = data
        for tensor, value in zip(self._tensors, self._values, strict=True):
            tensor.copy_(value)
        for state, items in self._lists:
            state[:] = items
        self._undo_more()


@contextmanager
def rehearsal(host: Host, population: Population | None) -> Iterator[Snapshot]:
    """Nothing is logged in here, and the module's buffers, attributes and metrics are put back afterwards."""
    settings = {} if host.automatic else settings_of(*host.optimizers_and_schedulers())
    with host.muted():
        snapshot = Snapshot(host.module, settings.values(), population)
        try:
            yield snapshot
        finally:
            snapshot.restore()


@contextmanager
def with_first_attributes(population: Population, transport: Transport) -> Iterator[None]:
    """Passes that are shared out over the processes must all start from one state: that of process 0's worker."""
    if transport.alone():
        yield
        return
    codec, own = Records(population), population.active.attributes
    record = transport.from_first(codec.of_attributes(population.active) if transport.rank == 0 else None)
    if transport.rank > 0:
        plain = codec.of_attributes(population.active)["attributes"]
        population.show_attributes({key: own[key] for key in own.keys() - plain.keys()} | codec.attributes_in(record))
    try:
        yield
    finally:
        population.show_attributes(own)


def _containers_in(values: Iterable[Any], depth: int = 3) -> Iterator[Any]:
    """Where a module collects, such as the outputs of its validation steps."""
    for value in values if depth else ():
        if type(value) in (list, deque, set, dict, defaultdict, Counter):
            yield value
            yield from _containers_in(value.values() if isinstance(value, dict) else value, depth - 1)


@contextmanager
def standing_in(population: Population, entries: Mapping[str, Tensor], attributes: Values) -> Iterator[None]:
    """The consensus that is showing takes one worker's values for a while. What is done in here leaves no trace."""
    shown = population.parameters | population.buffers.named
    names = [name for name in entries.keys() & shown.keys() if entries[name].data_ptr() != shown[name].data_ptr()]
    before = on_host({name: shown[name] for name in names})
    population.show_attributes(attributes)
    snapshot = Snapshot(population.module, (), population)
    values = (value for module in population.module.modules() for value in vars(module).values())
    contents = [(container, copy.copy(container)) for container in _containers_in(values)]
    try:
        for name in names:
            shown[name].data.copy_(entries[name])
        yield
    finally:
        for container, items in contents:
            container.clear()
            container.update(items) if isinstance(container, dict | set) else container.extend(items)
        snapshot.restore()
        for name in names:
            shown[name].data.copy_(before[name])
        population.show_attributes(population.active.attributes)
