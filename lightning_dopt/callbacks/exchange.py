"""The hooks around an exchange."""

import lightning.pytorch as pl
from typing_extensions import override

from lightning_dopt.base import Exchange, Fit, ignores_weights


class ExchangeCallback(pl.Callback):
    """Subclass it to read or edit what workers exchange, for example to clip it or add noise.

    ``exchange`` is a dict from each local worker to its tensors by name. It also has ``step``, ``kind`` (``"weights"``,
    ``"gradients"`` or ``"losses"``) and ``generator(worker)``, a random stream that is the same on every layout.
    """

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        Fit(trainer).require_workers(self)

    @ignores_weights
    def on_before_exchange(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exchange: Exchange) -> None:
        """Called with what is about to be sent."""

    @ignores_weights
    def on_after_exchange(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exchange: Exchange) -> None:
        """Called with the result."""
