"""What one fit leaves in a module's attributes for the next.

Each process is left with its first worker's. The next fit starts every worker from process 0's, as with the weights.
"""

from weakref import WeakKeyDictionary

from torch import nn

from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.workers.overlay import Key
from lightning_dopt._engine.workers.population import Population
from lightning_dopt._engine.workers.records import Records

_LEFT: WeakKeyDictionary[nn.Module, tuple[list[Key], dict[str, bool]]] = WeakKeyDictionary()


def note_own_attributes(population: Population) -> None:
    _LEFT[population.module] = list(population.attributes.defaults), population.nested.places()


def start_from_first(population: Population, transport: Transport) -> None:
    keys, places = _LEFT.pop(population.module, ([], {}))
    if transport.alone():
        return
    codec, attributes = Records(population), population.attributes
    population.nested.take_up(places, population.parameters)
    own = codec.of_values({key: attributes.get(key) for key in keys if key[0] in attributes.spaces})
    codec.into_common(*transport.from_first((own, places)))
    population.point(population.active)
