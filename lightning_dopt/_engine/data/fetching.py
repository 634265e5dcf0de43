"""Loading chosen batches through the user's own loader, each under a seed of its own."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from lightning_dopt._engine.data.inspecting import without_iterator
from lightning_dopt._seeds import seed_globals


class Ticket(NamedTuple):
    """A batch to load. Its seed makes random augmentation the same in whichever process loads it."""

    seed: int
    indices: list[Any]


class _SeededDataset:
    """Passes everything on, so that a ``worker_init_fn`` still reaches the data set."""

    def __init__(self, dataset: Any) -> None:
        vars(self)["_dataset"] = dataset

    def __getitems__(self, ticket: Ticket) -> list[Any]:
        seed_globals(ticket.seed)
        if getattr(self._dataset, "__getitems__", None):
            return self._dataset.__getitems__(ticket.indices)
        return [self._dataset[index] for index in ticket.indices]

    def __getitem__(self, ticket: Any) -> Any:
        if not isinstance(ticket, Ticket):
            return self._dataset[ticket]
        seed_globals(ticket.seed)
        return self._dataset[ticket.indices[0]]

    def __len__(self) -> int:
        return len(self._dataset)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


class _Tickets:
    def __init__(self, length: int) -> None:
        self.queue: Iterator[Ticket] = iter(())
        self._length = length

    def __iter__(self) -> Iterator[Ticket]:
        return self.queue

    def __len__(self) -> int:
        return self._length


class Fetcher:
    """A twin of the loader, with its class, collation, pinning and pool of processes, that loads what it is told."""

    def __init__(self, loader: DataLoader[Any], length: int = 0, in_process: bool = False) -> None:
        self._tickets = _Tickets(length)
        self._original = loader
        self._loader = copy.copy(loader)
        # A DataLoader forbids assigning these, and a subclass may have any constructor.
        fields: dict[str, Any] = {"sampler" if loader.batch_sampler is None else "batch_sampler": self._tickets}
        fields.update(dataset=_SeededDataset(loader.dataset), generator=torch.Generator(), in_order=True)
        fields.update(without_iterator(loader))
        if in_process:
            fields.update(num_workers=0, persistent_workers=False, prefetch_factor=None, timeout=0)
        vars(self._loader).update(fields)
        self._own = set(fields)

    def fetch(self, tickets: Iterable[Ticket]) -> Iterator[Any]:
        """With what has been assigned to the user's loader since, such as another ``collate_fn``."""
        vars(self._loader).update(
            {name: value for name, value in vars(self._original).items() if name not in self._own}
        )
        self._tickets.queue = iter(tickets)
        return iter(self._loader)

    def close(self) -> None:
        """Let persistent loader processes go."""
        vars(self._loader)["_iterator"] = None
