"""Random streams named by (seed, purpose, position), so that there is no random state to save."""

import random
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch

_MASK = 2**64 - 1
_DEVICE_KEY = 0x5EED


class Stream(IntEnum):
    """What a stream is for. The values are part of every saved run: never renumber them."""

    STEP = 1
    FETCH = 2
    TRANSFER = 3
    BATCH_END = 4
    HOOKS = 5
    SAMPLER = 6
    SHARD = 7
    PARTITION = 8
    PERMUTATION = 9
    EXCHANGE = 10
    COHORT = 11
    DIRECTION = 12
    MEMORY = 13
    REPLAY = 14
    PROBE = 15
    CODEC = 16
    START = 17


_NUMBERED = {"cohort": Stream.COHORT, "direction": Stream.DIRECTION, "priority": Stream.SHARD}
"""Purposes that saved runs know by these numbers."""


def derive(seed: int, *keys: int) -> int:
    """A 63-bit seed that depends on every bit of its arguments (SplitMix64's finaliser, chained)."""
    state = 0
    for key in (seed, *keys):
        state = (state + int(key) + 0x9E3779B97F4A7C15) & _MASK
        state = ((state ^ state >> 30) * 0xBF58476D1CE4E5B9) & _MASK
        state = ((state ^ state >> 27) * 0x94D049BB133111EB) & _MASK
        state ^= state >> 31
    return state >> 1


def numpy_generator(seed: int, *keys: int) -> np.random.Generator:
    return np.random.default_rng(derive(seed, *keys))


def seed_globals(seed: int, device: torch.device | None = None) -> None:
    """Seed torch, NumPy and Python. ``torch.manual_seed`` visits every backend, and is 40 times slower."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed & 0xFFFFFFFF)  # noqa: NPY002 - users' code draws from the legacy stream
    if (generator := _global_generator(device)) is not None:
        _move_to(generator, seed)


def _move_to(generator: torch.Generator, seed: int) -> None:
    """A device's generator is a counter under a key. A new key makes cuDNN rebuild an RNN's dropout state, and wait."""
    if generator.initial_seed() != _DEVICE_KEY:
        generator.manual_seed(_DEVICE_KEY)
    generator.set_offset(seed >> 3 << 2)  # a multiple of four, far from the counter's end


def _global_generator(device: torch.device | None) -> torch.Generator | None:
    """An accelerator's own stream, where it has one."""
    if device is None or device.type == "cpu":
        return None
    generators = getattr(torch.get_device_module(device), "default_generators", None)
    return generators[device.index] if generators else None


def rewinder(device: torch.device | None = None) -> Callable[[], None]:
    """A call that puts the global random streams back to where they are now."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()  # noqa: NPY002
    generators = [each for each in (torch.default_generator, _global_generator(device)) if each is not None]
    states = [generator.get_state() for generator in generators]

    def rewind() -> None:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002

    return rewind


@contextmanager
def preserved(device: torch.device | None = None) -> Iterator[None]:
    """Put the global random streams back afterwards."""
    rewind = rewinder(device)
    try:
        yield
    finally:
        rewind()


@dataclass(frozen=True)
class Seeds:
    """The random streams of one run."""

    root: int
    device: torch.device

    def of(self, purpose: Stream | str, *keys: int) -> int:
        """A rule names its purposes in words."""
        if isinstance(purpose, str):
            return derive(self.root, _NUMBERED.get(purpose) or zlib.crc32(purpose.encode()), *keys)
        return derive(self.root, purpose, *keys)

    def seed_globals(self, purpose: Stream, *keys: int) -> None:
        seed_globals(derive(self.root, purpose, *keys), self.device)
