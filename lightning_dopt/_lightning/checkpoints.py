"""Lightning's checkpoints, with the consensus as their model and the workers under one more key."""

from contextlib import nullcontext
from typing import Any

from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from typing_extensions import override

from lightning_dopt._engine import format as _format
from lightning_dopt._lightning import saving


class CheckpointConnector(_CheckpointConnector):
    @override
    def dump_checkpoint(self, weights_only: bool | None = None) -> dict[str, Any]:
        strategy: Any = self.trainer.strategy
        setting, run = strategy._setting, strategy._current_run
        if setting is not None and (absent := setting.meeting.absent("`save_checkpoint`")):
            raise RuntimeError(
                f"All processes must call `save_checkpoint`, since each holds some of the workers, and process"
                f" {', '.join(map(str, absent))} did not (step {setting.transport.step}). Don't guard it with"
                " `is_global_zero`: only process 0 writes the file."
            )
        with nullcontext() if run is None else run.view.glance():
            checkpoint = super().dump_checkpoint(bool(weights_only))
            if not weights_only and (run is not None or strategy._saved is not None):
                saved = saving.capture(run) if run else strategy._saved.following(self.trainer.lightning_module)
                checkpoint |= strategy._parcel
                checkpoint[_format.KEY] = saved.gather(strategy._transport)
        return checkpoint
