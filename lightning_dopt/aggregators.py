"""Ways to combine clients' updates that a few faulty clients can't steer."""

import math
import warnings
from abc import ABC, abstractmethod
from typing import Annotated, Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dopt import arguments
from lightning_dopt._describing import Described


class Aggregator(Described, ABC):
    """What a federated rule uses in place of the mean. Subclass it, and pass an instance as ``aggregator``.

    Every process calls it with the same tensors, and must get the same result.

    Attributes:
        fewest_clients: A smaller ``workers_per_round`` is refused.
    """

    fewest_clients = 1

    @abstractmethod
    def __call__(self, updates: Tensor, weights: Tensor) -> Tensor:
        """One update of shape ``[size]``, from ``updates`` of shape ``[clients, size]``.

        The clients are in ascending order. ``weights`` are their shares in a mean, which sum to one.
        """


class _Robust(Aggregator):
    """It ignores the weights, which a faulty client could inflate, and leaves out updates that are not finite."""

    @override
    def __call__(self, updates: Tensor, weights: Tensor) -> Tensor:
        finite = updates.isfinite().all(1)
        if not finite.all():
            warnings.warn(f"{self!r} has left out a client's update that is not finite (NaN or inf).", stacklevel=2)
            updates = updates[finite]
        return self._combine(updates) if len(updates) else updates.new_zeros(updates.shape[1])

    @abstractmethod
    def _combine(self, updates: Tensor) -> Tensor: ...


def _mean_without_ends(updates: Tensor, cut: int) -> Tensor:
    return updates.sort(0).values[cut : len(updates) - cut].mean(0)


class Median(_Robust):
    """The median of each coordinate, which for an even number of clients is the mean of the middle two."""

    @override
    def _combine(self, updates: Tensor) -> Tensor:
        return _mean_without_ends(updates, (len(updates) - 1) // 2)


class TrimmedMean(_Robust):
    """The mean of each coordinate without its lowest and its highest values (Yin et al. 2018).

    Args:
        fraction: The share of the clients to leave out at each end, rounded down. It must be below a half.
    """

    def __init__(self, fraction: float) -> None:
        self.fraction = arguments.real("fraction", fraction, "[0, 0.5)")

    @override
    def _combine(self, updates: Tensor) -> Tensor:
        cut = math.floor(self.fraction * len(updates) + 1e-9)  # 0.29 * 100 is just below 29
        return _mean_without_ends(updates, min(cut, (len(updates) - 1) // 2))


class Krum(_Robust):
    """The one update with the least sum of squared distances to its n − f − 2 nearest (Blanchard et al. 2017).

    Args:
        faulty: f, the number of faulty clients to expect in a round. The paper's guarantee needs n > 2f + 2. If
            clients drop out, at least the nearest one counts.
    """

    def __init__(self, faulty: int) -> None:
        self.faulty = arguments.count("faulty", faulty, 0)
        self.fewest_clients = self.faulty + 3

    @override
    def _combine(self, updates: Tensor) -> Tensor:
        squares = updates.new_zeros((len(updates), len(updates)), dtype=torch.float64)
        for columns in (each.double() for each in updates.split(2**16, dim=1)):
            # Inner products would lose small distances beside one huge update.
            squares += torch.cdist(columns, columns, compute_mode="donot_use_mm_for_euclid_dist").square()
        nearest = max(1, len(updates) - self.faulty - 2)
        return updates[squares.sort(1).values[:, 1 : nearest + 1].sum(1).argmin()].clone()


def _checked(name: str, value: Any) -> Aggregator:
    if not isinstance(value, Aggregator):
        raise TypeError(
            f"`{name}` must be an instance of an Aggregator, such as `Median()` or `TrimmedMean(0.2)`, not {value!r}."
        )
    return value


AggregatorLike = Annotated[Aggregator, _checked]
"""The type of an ``aggregator`` argument."""
