"""Running the module's code so that it leaves no trace."""

import copy
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from lightning_dopt._engine.loop import ModuleCalls
from lightning_dopt._engine.module.optimizers import copy_state, settings_of
from lightning_dopt._engine.module.overlay import Values
from lightning_dopt._engine.module.snapshot import Snapshot
from lightning_dopt._engine.module.worker_module import WorkerModule
from lightning_dopt._patching import patched
from lightning_dopt._plain import on_host
from lightning_dopt._shards import local_of


@contextmanager
def without_side_effects(calls: ModuleCalls, module: WorkerModule | None) -> Iterator[Snapshot]:
    """Nothing is logged in here, and the module's buffers, attributes and metrics are put back afterwards."""
    settings = {} if calls.automatic else settings_of(*calls.optimizers_and_schedulers())
    with calls.muted():
        snapshot = Snapshot(calls.module, settings.values()) if module is None else module.snapshot(settings.values())
        try:
            yield snapshot
        finally:
            snapshot.restore()


def _containers_in(values: Iterable[Any], depth: int = 3) -> Iterator[Any]:
    """Where a module collects, such as the outputs of its validation steps."""
    if not depth:
        return
    for value in values:
        if type(value) in (list, deque, set, dict, defaultdict, Counter):
            yield value
            yield from _containers_in(value.values() if isinstance(value, dict) else value, depth - 1)


@contextmanager
def keeping_containers(spaces: Iterable[Mapping[str, Any]]) -> Iterator[None]:
    values = (value for space in spaces for value in space.values())
    contents = [(container, copy.copy(container)) for container in _containers_in(values)]
    try:
        yield
    finally:
        for container, items in contents:
            container.clear()
            if isinstance(container, dict | set):
                container.update(items)
            else:
                container.extend(items)


@contextmanager
def keeping_attributes(owners: Sequence[Any]) -> Iterator[None]:
    """Undo what is done in here to the attributes of plain objects, and to the containers and tensors among them."""
    spaces = [owner.__dict__ for owner in owners]
    snapshot = Snapshot(nn.Module(), spaces, spaces)
    with keeping_containers(spaces):
        try:
            yield
        finally:
            snapshot.restore()


@contextmanager
def without_any_effect(calls: ModuleCalls, module: WorkerModule) -> Iterator[None]:
    """As :func:`without_side_effects`, and the weights, the lists and the optimizers' state are put back too."""
    weights = on_host(module.parameters)
    places = {name: (each.data, each.requires_grad) for name, each in module.parameters.items()}
    states = [(each, "state", copy_state(each.state)) for each in module.optimizers.all if "state" in vars(each)]
    containers = keeping_containers(map(vars, module.root.modules()))
    with patched(*states), keeping_settings(module), without_side_effects(calls, module), containers:
        yield
    for name, parameter in module.parameters.items():
        data, requires_grad = places[name]
        parameter.data = data.copy_(weights[name])
        parameter.requires_grad_(requires_grad)


@contextmanager
def with_worker_weights(module: WorkerModule, entries: Mapping[str, Tensor], attributes: Values) -> Iterator[None]:
    """The consensus that is showing takes one worker's values for a while. What is done in here leaves no trace."""
    shown = {name: local_of(tensor) for name, tensor in (module.parameters | module.buffers.named).items()}
    names = [name for name in entries.keys() & shown.keys() if entries[name].data_ptr() != shown[name].data_ptr()]
    before = on_host({name: shown[name] for name in names})
    module.show_attributes(attributes)
    snapshot = module.snapshot()
    try:
        for name in names:
            shown[name].data.copy_(entries[name])
        with keeping_containers(map(vars, module.root.modules())):
            yield
    finally:
        snapshot.restore()
        for name in names:
            shown[name].data.copy_(before[name])
        module.show_attributes(module.active.attributes)


@contextmanager
def keeping_metrics(module: WorkerModule) -> Iterator[list[str]]:
    """Undo what is added to the module's metrics in here. The list that it gives then names the classes of those."""
    metrics = module.nested.metrics
    counts = [metric.update_count for metric in metrics]
    snapshots = [Snapshot(metric, own=[list(vars(metric).values())]) for metric in metrics]
    updated: list[str] = []
    try:
        with ExitStack() as stack:
            for metric in metrics:
                stack.enter_context(keeping_containers(map(vars, metric.modules())))
            yield updated
    finally:
        updated += [type(m).__name__ for m, count in zip(metrics, counts, strict=True) if m.update_count != count]
        for snapshot in snapshots:
            snapshot.restore()


@contextmanager
def keeping_settings(module: WorkerModule) -> Iterator[None]:
    """Undo what is done in here to the settings of optimizers and schedulers."""
    spaces = module.optimizers.settings.spaces.values()
    snapshot = Snapshot(nn.Module(), spaces, [value for space in spaces for key, value in space.items() if key == "lr"])
    try:
        yield
    finally:
        snapshot.restore()
