"""Run any algorithm from a config: python examples/cli.py fit --config examples/configs/gossip.yaml"""

import locale
import os
import sys
import warnings
from itertools import chain
from pathlib import Path
from typing import Any

from datamodules import ImageData
from lightning.pytorch import Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI
from models import Classifier

import lightning_dopt  # makes short class names, and names such as dopt_ring, known


def keeping_arguments(words: list[str]) -> list[str]:
    """A bare class name would replace a config's whole strategy. As a ``class_path`` it keeps ``workers``."""
    flag, result = "--trainer.strategy", []
    parts = (word.split("=", 1) if word.startswith(f"{flag}=") else [word] for word in words)
    for word in chain.from_iterable(parts):
        names_strategy = result[-1:] == [flag]
        if names_strategy and word.removeprefix("lightning_dopt.") in lightning_dopt.__all__:
            result[-1] = f"{flag}.class_path"
        elif names_strategy and word.isidentifier() and any(each.startswith(("--config", "-c")) for each in result):
            warnings.warn(f"{word} has its default arguments, and does not keep the config's `workers`.", stacklevel=1)
        result.append(word)
    return result


class Study(LightningCLI):
    """Sizes the model for the data, and after `fit` saves and tests the final consensus."""

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.set_defaults({"data": {"class_path": "datamodules.ImageData"}})
        parser.link_arguments("data.shape", "model.shape", apply_on="instantiate")
        parser.link_arguments("data.outputs", "model.outputs", apply_on="instantiate")

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        if args is None:
            sys.argv[1:] = keeping_arguments(sys.argv[1:])
        else:
            args = keeping_arguments(args)
        try:
            super().parse_arguments(parser, args)
        except UnicodeDecodeError as error:  # Windows PowerShell writes `--print_config > file` in UTF-16
            parser.error(f"A config is not in UTF-8 ({error}). Save it again as UTF-8.")

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        """Lightning 2.5 may read an interval of 50 steps as 50.0, and then refuse it."""
        config = self.config[self.subcommand].trainer
        steps = config.val_check_interval
        if config.check_val_every_n_epoch is None and isinstance(steps, float) and steps.is_integer():
            kwargs["val_check_interval"] = int(steps)
        return super().instantiate_trainer(**kwargs)

    def after_fit(self) -> None:
        self.trainer.save_checkpoint(Path(self.trainer.log_dir, "final.ckpt"), weights_only=True)
        self.trainer.test(self.model, self.datamodule)


def main(argv: list[str] | None = None) -> Study:
    return Study(
        Classifier,
        ImageData,
        subclass_mode_data=True,
        seed_everything_default=0,
        trainer_defaults={"devices": 1},
        auto_configure_optimizers=False,
        args=argv,
    )


if __name__ == "__main__":
    if locale.getpreferredencoding(False).lower() != "utf-8":  # LightningCLI reads configs in the locale's encoding
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | {"PYTHONUTF8": "1"})
    main()
