"""What surrounds every exchange: the callbacks and the count."""

from collections import Counter
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from lightning_dopt._engine.comm.group import relay
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.position import Position
from lightning_dopt._engine.workers.rows import Rows
from lightning_dopt._seeds import Seeds, Stream, derive, seed_globals

Tensors = Mapping[int, Mapping[str, Tensor]]

# These are part of every run's random streams: never renumber them.
_HOOK_KEYS = {"on_before_exchange": 18, "on_after_exchange": 17}
_KIND_KEYS = {"weights": 7, "gradients": 9, "losses": 6}
KINDS = tuple(_KIND_KEYS)


class Exchange(dict[int, dict[str, Tensor]]):
    """Each local worker's tensors by name. Change them in place or assign to them. A group is its first worker.

    Attributes:
        step: The step that the exchange belongs to, counted from 1.
        kind: ``"weights"``, ``"gradients"`` or ``"losses"``.
    """

    def __init__(self, tensors: Tensors, step: int, kind: str, seed: int, device: torch.device) -> None:
        super().__init__((worker, dict(named)) for worker, named in tensors.items())
        self.step = step
        self.kind = kind
        self._seed = seed
        self._device = device

    def generator(self, worker: int) -> torch.Generator:
        """A random stream for this worker and this call, the same on every layout."""
        return torch.Generator(self._device).manual_seed(derive(self._seed, worker))


Listener = Callable[[str, Exchange], None]
"""Calls the callbacks' hook of the given name."""


class Scopes:
    """Opens and closes exchanges. Without a ``listener`` nobody looks, so the tensors need not exist side by side."""

    def __init__(
        self, rows: Rows, transport: Transport, position: Position, seeds: Seeds, listener: Listener | None
    ) -> None:
        self._rows = rows
        self._transport = transport
        self._position = position
        self._seeds = seeds
        self._listener = listener
        self.are_read = listener is not None
        self.count = 0
        self._calls: Counter[tuple[str, str, int | None]] = Counter()
        self._calls_batch = position.batches

    def open(self, kind: str, tensors: Callable[[], Tensors], group: int | None = None) -> None:
        """``group`` is given where each local group has an exchange of its own, as for gradients."""
        self._call("on_before_exchange", kind, tensors, group)

    def close(self, kind: str, tensors: Callable[[], Tensors], group: int | None = None) -> None:
        if group is None or self._rows.layout.groups == 1:
            self.count += 1
        self._call("on_after_exchange", kind, tensors, group)

    def relay_edits(self) -> None:
        """Callbacks see a group's weights only in the process of its first worker."""
        if self.are_read:
            for replica in self._rows.replicas:
                relay(self._transport, self._rows.layout, replica.index, replica.weights.tensors)

    def _seed(self, hook: str, kind: str, group: int | None) -> int:
        if self._calls_batch != self._position.batches:
            self._calls = Counter()
            self._calls_batch = self._position.batches
        earlier = self._calls[hook, kind, group]
        self._calls[hook, kind, group] += 1
        keys = (self._position.batches, _HOOK_KEYS[hook], _KIND_KEYS[kind])
        return self._seeds.of(Stream.EXCHANGE, *keys, earlier) if earlier else self._seeds.of(Stream.EXCHANGE, *keys)

    def _call(self, hook: str, kind: str, tensors: Callable[[], Tensors], group: int | None) -> None:
        if self._listener is None:
            return
        originals = tensors()
        seed = self._seed(hook, kind, group)
        device = self._seeds.device
        exchange = Exchange(originals, self._position.step + 1, kind, seed, device)
        seed_globals(derive(seed, next(iter(originals), 0), 0), device)
        with torch.no_grad():
            self._listener(hook, exchange)
            _take_edits(hook, exchange, originals)


def _take_edits(hook: str, exchange: Exchange, originals: Tensors) -> None:
    for worker in originals.keys() | exchange.keys():
        before = originals.get(worker)
        after = exchange.get(worker)
        if before is None or after is None or before.keys() != after.keys():
            what = f"worker {worker}"
            if before is not None and after is not None:
                what = f"{min(before.keys() ^ after.keys())!r} of {what}"
            raise ValueError(
                f"A callback's `{hook}` added or removed {what}. It may change the tensors of an exchange, but not"
                " which ones there are: to leave a tensor out, set it to the value that it should count as."
            )
        for name, tensor in before.items():
            if after[name] is not tensor:
                tensor.copy_(after[name])
