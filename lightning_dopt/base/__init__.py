"""The base class of all strategies, and the tools that rules and callbacks are written with."""

from lightning_dopt._engine.batch import Batch
from lightning_dopt._engine.continual.replay import Replay
from lightning_dopt._engine.exchanges.gather import Gather
from lightning_dopt._engine.exchanges.ledger import Traffic
from lightning_dopt._engine.exchanges.mean import Mean
from lightning_dopt._engine.exchanges.neighbours import Neighbours
from lightning_dopt._engine.exchanges.scope import Exchange
from lightning_dopt._engine.gradients import Gradients, for_all_workers
from lightning_dopt._engine.workers.outer import OuterOptimizer
from lightning_dopt._engine.workers.state import PerWorker, Worker
from lightning_dopt._lightning.hooks import ignores_weights
from lightning_dopt.base.clients import Clients
from lightning_dopt.base.fit import Fit
from lightning_dopt.base.monitor import Monitor
from lightning_dopt.base.strategy import WorkerStrategy
from lightning_dopt.base.world import World

__all__ = [
    "Batch",
    "Clients",
    "Exchange",
    "Fit",
    "Gather",
    "Gradients",
    "Mean",
    "Monitor",
    "Neighbours",
    "OuterOptimizer",
    "PerWorker",
    "Replay",
    "Traffic",
    "Worker",
    "WorkerStrategy",
    "World",
    "for_all_workers",
    "ignores_weights",
]
