"""The privacy that rounds of the sampled Gaussian mechanism spend, by Opacus's Rényi accountant."""

import importlib.util
import math
import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

Rounds = Sequence[Sequence[float]]
"""Runs of like rounds, each as its noise multiplier, its sampling rate and its number of rounds."""


def has_accountant() -> bool:
    """Whether Opacus is installed."""
    return importlib.util.find_spec("opacus") is not None


def count(rounds: Rounds) -> int:
    """The number of rounds in all."""
    return int(sum(number for *_, number in rounds))


def with_rounds(rounds: Rounds, noise_multiplier: float, sampling_rate: float, total: int) -> Rounds:
    """``rounds``, and as many with these settings as make ``total``. So no round goes uncounted if a record is lost."""
    further = max(1, total - count(rounds))
    if rounds and list(rounds[-1][:2]) == [noise_multiplier, sampling_rate]:
        further += int(rounds[-1][2])
        rounds = rounds[:-1]
    return [*rounds, [noise_multiplier, sampling_rate, further]]


@lru_cache
def _of_one_round(noise_multiplier: float, sampling_rate: float, orders: tuple[float, ...]) -> Any:
    from opacus.accountants.analysis.rdp import compute_rdp

    return compute_rdp(q=sampling_rate, noise_multiplier=noise_multiplier, steps=1, orders=list(orders))


def epsilon(rounds: Rounds, delta: float) -> float:
    """The ε of (ε, δ)-differential privacy after ``rounds``."""
    from opacus.accountants import RDPAccountant
    from opacus.accountants.analysis.rdp import get_privacy_spent

    if any(noise == 0 for noise, _, _ in rounds):
        return math.inf
    orders = tuple(RDPAccountant.DEFAULT_ALPHAS)
    spent = sum(number * _of_one_round(noise, rate, orders) for noise, rate, number in rounds)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimal order")  # further orders could only make the bound tighter
        return float(get_privacy_spent(orders=list(orders), rdp=spent, delta=delta)[0])
