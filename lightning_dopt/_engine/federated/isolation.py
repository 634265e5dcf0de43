"""Checks that nothing of one client's reaches the server or another client."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import ConcatDataset, Subset

from lightning_dopt import _plain


def _origins(dataset: Any, starts: dict[int, int]) -> np.ndarray:
    """A number for each sample, which is the same wherever subsets and concatenations have put it."""
    if isinstance(dataset, Subset):
        return _origins(dataset.dataset, starts)[np.asarray(dataset.indices, dtype=np.int64)]
    if isinstance(dataset, ConcatDataset):
        return np.concatenate([_origins(each, starts) for each in dataset.datasets])
    return starts.setdefault(id(dataset), len(starts) * 2**40) + np.arange(len(dataset))


def refuse_overlap(dataset: Any, shards: Sequence[np.ndarray]) -> None:
    origins = _origins(dataset, {})
    samples, counts = np.unique(np.concatenate([np.unique(origins[shard]) for shard in shards]), return_counts=True)
    if counts.max() > 1:
        raise ValueError(
            f"The clients' shards overlap: `partition` gives sample {samples[counts.argmax()] % 2**40} to"
            f" {counts.max()} of them, so it would not be hidden as one client's data is. Give each to one client."
        )


def _extra_states(module: nn.Module) -> dict[str, int]:
    checksums = {}
    for name, layer in module.named_modules():
        if type(layer).get_extra_state is not nn.Module.get_extra_state:
            state = layer.get_extra_state()
            try:
                checksums[name] = _plain.checksum(_plain.encode(state, copy=False))
            except _plain.NotPlainError:
                checksums[name] = _plain.checksum([each for _, each in _plain.leaves(state) if hasattr(each, "shape")])
    return checksums


@contextmanager
def refusing_extra_state(module: nn.Module) -> Iterator[None]:
    """Around a round. What clients have left in a data set, a queue or a global variable can't be dropped."""
    before = _extra_states(module)
    yield
    for name, checksum in _extra_states(module).items():
        if checksum != before.get(name):
            raise RuntimeError(
                f"The clients' steps have changed the extra state of `{name or type(module).__name__}`, which would"
                " tell of their data. Leave what they write out of `get_extra_state`, and don't share this module."
            )
