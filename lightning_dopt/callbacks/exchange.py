"""The hooks around an exchange."""

import lightning.pytorch as pl
from typing_extensions import override

from lightning_dopt._exchange import Exchange
from lightning_dopt._lightning import published


def require_workers(callback: pl.Callback, trainer: pl.Trainer, stage: str) -> None:
    if stage == "fit" and not published.is_ours(trainer):
        raise TypeError(
            f"{type(callback).__name__} needs one of lightning_dopt's strategies, and the Trainer has"
            f" {type(trainer.strategy).__name__}. `AllReduceSGD` trains as DDP does."
        )


class ExchangeCallback(pl.Callback):
    """Subclass it to read or edit what workers exchange, for example to clip it or add noise.

    ``exchange`` is a dict from each local worker to its tensors by name. It also has ``step``, ``kind`` (``"weights"``,
    ``"gradients"`` or ``"losses"``) and ``generator(worker)``, a random stream that is the same on every layout.
    """

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        require_workers(self, trainer, stage)

    def on_before_exchange(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exchange: Exchange) -> None:
        """Called with what is about to be sent."""

    def on_after_exchange(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exchange: Exchange) -> None:
        """Called with the result."""
