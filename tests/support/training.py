"""A quiet Trainer."""

import lightning.pytorch as pl


def quiet_trainer(strategy="auto", devices=1, **options):
    defaults = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": any(isinstance(each, pl.callbacks.Checkpoint) for each in options.get("callbacks", ())),
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return pl.Trainer(strategy=strategy, devices=devices, **defaults | options)
