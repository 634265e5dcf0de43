"""Taking the attributes of process 0's first worker, where all processes must start from one state."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from torch import nn

from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.module.nested import Place
from lightning_dopt._engine.module.overlay import Key
from lightning_dopt._engine.module.worker_module import WorkerModule
from lightning_dopt._engine.workers.records import Records
from lightning_dopt._engine.workers.workers import Workers

_LEFT: WeakKeyDictionary[nn.Module, tuple[list[Key], dict[str, Place]]] = WeakKeyDictionary()


def note_own_attributes(module: WorkerModule) -> None:
    """A fit leaves each process with those of its own first worker."""
    _LEFT[module.root] = list(module.attributes.defaults), module.nested.places()


def start_from_first(workers: Workers, transport: Transport) -> None:
    """What an earlier fit has left is taken from process 0, as the weights are."""
    module = workers.module
    keys, places = _LEFT.pop(module.root, ([], {}))
    if transport.alone():
        return
    codec = Records(workers.rows, module)
    module.nested.find_places(places)
    own = codec.of_values({key: module.attributes.get(key) for key in keys if key[0] in module.attributes.spaces})
    codec.into_common(*transport.from_first((own, places)))
    module.show(module.active)


@contextmanager
def with_first_attributes(workers: Workers, transport: Transport) -> Iterator[None]:
    """Around passes that are shared out over the processes."""
    if transport.alone():
        yield
        return
    module = workers.module
    codec = Records(workers.rows, module)
    own = module.active.attributes
    own_record = codec.of_attributes(module.active)
    record = transport.from_first(own_record)
    if transport.rank > 0:
        without_form = {key: own[key] for key in own.keys() - own_record["attributes"].keys()}
        module.show_attributes(without_form | codec.attributes_in(record))
    try:
        yield
    finally:
        module.show_attributes(own)
