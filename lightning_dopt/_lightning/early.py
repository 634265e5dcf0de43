"""Two things that Lightning does before a strategy has met its Trainer, and so can only be changed in its classes."""

import warnings
from typing import Any

from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

from lightning_dopt._lightning.parts import parts_of


def answer_for(ours: type[DDPStrategy]) -> None:
    """Nothing changes under any other kind of strategy."""
    by_class = vars(_AcceleratorConnector)["is_distributed"].fget
    parse = _CheckpointConnector._parse_ckpt_path

    def has_several_processes(strategy: DDPStrategy) -> bool:
        return strategy.num_nodes * strategy.num_processes > 1

    def is_distributed(connector: _AcceleratorConnector) -> bool:
        """Lightning calls every DDPStrategy distributed, so its Tuner and Optuna's pruning would refuse one device."""
        strategy = connector.strategy
        return has_several_processes(strategy) if isinstance(strategy, ours) else by_class(connector)

    def parse_path(connector: _CheckpointConnector, state_fn: Any, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Lightning would say that no checkpoint will be loaded, when it has looked on only this host."""
        strategy = connector.trainer.strategy
        if isinstance(strategy, ours) and has_several_processes(strategy):
            checkpointer = parts_of(connector.trainer).checkpointer
            checkpointer.wants_last = ckpt_path == "last"
            if checkpointer.is_local:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", ".*No checkpoint will be loaded")
                    return parse(connector, state_fn, ckpt_path, *args, **kwargs)
        return parse(connector, state_fn, ckpt_path, *args, **kwargs)

    _AcceleratorConnector.is_distributed = property(is_distributed)  # type: ignore[method-assign, assignment]
    _CheckpointConnector._parse_ckpt_path = parse_path  # type: ignore[method-assign, assignment]
