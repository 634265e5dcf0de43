"""Federated averaging with differential privacy for each client."""

import math
import secrets
from typing import Annotated, Any

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from typing_extensions import override

from lightning_dopt import privacy
from lightning_dopt.arguments import CountOrZero, NotNegative, Positive, declared, one_of, within
from lightning_dopt.base import Fit, Mean, Worker
from lightning_dopt.strategies.fedavg import FedAvg

_CHOSEN = "the bound needs each client to join by chance, which `sampling_rate` sets"
_REFUSED = {
    "aggregator": "the noise is made for a sum",
    "cohort": _CHOSEN,
    "workers_per_round": _CHOSEN,
    "personal": "the consensus would show the mean of the personal entries without noise",
    "compression": "rounding could make an update longer than `clip`",
}
_COHORT = 0
_NOISE = 1


@declared
class PrivateFedAvg(FedAvg):
    """FedAvg whose server's model hides whether any one client took part (McMahan et al. 2018).

    Each client joins a round with the chance q. Each update is scaled down to the norm C at most, and
    c ← c + (Σ updates + noise) / (q · ``workers``). It logs ``dopt/epsilon`` if Opacus is installed.

    Nothing else leaves a client: what its steps log, collect or leave in the module is dropped. The bound is void if
    the noise or the cohorts are known, so they come from the system's entropy.

    Args:
        clip: C, the greatest norm of a client's update.
        noise_multiplier: The deviation of the Gaussian noise, as a multiple of C.
        sampling_rate: q, the chance that a client joins a round.
        delta: The δ for which ε is given.
        noise_seed: Makes the noise and the cohorts repeat, and so only as secret as this number.

    Attributes:
        epsilon: The ε that the module's rounds have spent, under any Trainer. It is None before the first round, and
            without Opacus.

    Example::

        PrivateFedAvg(workers=1000, clip=0.3, noise_multiplier=1.0, sampling_rate=0.05)
    """

    clip: Positive
    noise_multiplier: NotNegative
    sampling_rate: Annotated[float, within("(0, 1]")]
    delta: Annotated[float, within("(0, 1)")] = 1e-5
    noise_seed: CountOrZero | None = None
    weighting: Annotated[str, one_of("samples", "uniform")] = "uniform"

    epsilon: float | None = None
    seed_arguments = (*FedAvg.seed_arguments, "noise_seed")

    def __init__(self, **common: Any) -> None:
        super().__init__(**common)
        for name, reason in _REFUSED.items():
            if getattr(self, name):
                raise ValueError(f"PrivateFedAvg takes no `{name}`, because {reason}.")
        if self.weighting == "samples":
            raise ValueError(
                'PrivateFedAvg takes no `weighting="samples"`, because the noise is made for equal weights.'
            )

    @override
    def check_setup(self, trainer: pl.Trainer, workers: int) -> None:
        super().check_setup(trainer, workers)
        for name, layer in trainer.lightning_module.named_modules():
            if getattr(layer, "track_running_stats", False) and layer.training:
                raise _changing_buffer(f"{name}.running_mean")
        for name, weight in trainer.lightning_module.named_parameters():
            if weight.requires_grad and weight.dtype in (torch.float16, torch.bfloat16):
                raise ValueError(f"`{name}` has 16 bits, too few to keep an update within `clip`. Use mixed precision.")
        if not privacy.has_accountant():
            rank_zero_warn("PrivateFedAvg logs no ε, since Opacus is missing: pip install 'lightning-dopt[privacy]'.")

    @override
    def start(self) -> None:
        super().start()
        world = self.world
        assert self.lightning_module is not None
        world.clients.isolate()
        self._secret = self.broadcast(secrets.randbits(128) if self.noise_seed is None else self.noise_seed)
        self._of_module = world.module_values("privacy", rounds=[])
        # A checkpoint brings its own model, and with it that model's rounds.
        rounds = self._of_module.rounds if self.lightning_module.trainer.ckpt_path is None else []
        earlier = max(0, privacy.count(rounds) - world.step)
        self._spent = world.shared_values("privacy", rounds=rounds, in_earlier_fits=earlier)

    @override
    def after_resume(self) -> None:
        self._account()

    def _account(self) -> None:
        self._of_module.rounds = self._spent.rounds
        if privacy.has_accountant() and self._spent.rounds:
            self.epsilon = privacy.epsilon(self._spent.rounds, self.delta)

    def _random(self, purpose: int, round: int) -> np.random.Generator:
        """torch's generator on the CPU keeps only 32 bits of its seed, which could all be tried."""
        return np.random.default_rng([purpose, self._spent.in_earlier_fits + round, self._secret])

    @override
    def usual_cohort(self, workers: int) -> int:
        mean = self.sampling_rate * workers
        return min(workers, math.ceil(mean + 2 * math.sqrt(mean)))

    @override
    def declare_change(self) -> Mean:
        return self.world.mean("change", only=self.aggregate, buffers=False)

    @override
    def draw_cohort(self, round: int) -> list[int]:
        chances = self._random(_COHORT, round).random(self.world.size)
        return np.flatnonzero(chances < self.sampling_rate).tolist()

    @override
    def collect(self, client: Worker, share: float) -> None:
        server = self.world.clients.server
        module = self.lightning_module
        assert module is not None
        for name, buffer in module.named_buffers():
            before = server.buffers.named.get(name)
            if buffer.is_floating_point() and (before is None or not _same(buffer, before)):
                raise _changing_buffer(name)
        update = client.weights.only(self.change.names).sub_(server.weights)
        length = update.norm()
        update.mul_((self.clip / length).clamp(max=1)).zero_unless_(length.isfinite()).add_(server.weights)
        super().collect(client, 1 / (self.sampling_rate * self.world.size))

    @override
    def update_server(self) -> None:
        world = self.world
        with world.exchange():
            change = self.change.start().wait()
            random = self._random(_NOISE, world.step)
            row = change.flatten()
            noise = change.unflatten(torch.from_numpy(random.standard_normal(len(row))).to(row))
            self.outer.step(change.add_(noise, self.noise_multiplier * self.clip / (self.sampling_rate * world.size)))
        total = self._spent.in_earlier_fits + world.step
        self._spent.rounds = privacy.with_rounds(self._spent.rounds, self.noise_multiplier, self.sampling_rate, total)
        self._account()
        if self.epsilon is not None and self.lightning_module is not None:
            Fit(self.lightning_module.trainer).log({"dopt/epsilon": self.epsilon})

    @override
    def report_metrics(self) -> dict[str, float]:
        return {} if self.epsilon is None else {"epsilon": self.epsilon}

    @override
    def describe(self) -> list[str]:
        source = (
            "the system's entropy" if self.noise_seed is None else "`noise_seed`, so they are only as secret as that"
        )
        return [
            f"a round: {self.sampling_rate * self.world.size:,.1f} clients on average",
            f"noise and cohorts: from {source}",
        ]


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)


def _changing_buffer(name: str) -> ValueError:
    return ValueError(
        f"Training changes the buffer `{name}`, which would tell of the clients' data without clipping or noise. Use"
        " GroupNorm or LayerNorm in place of BatchNorm, or keep the layer in eval mode."
    )
