"""Optional callbacks. No algorithm needs one to be correct."""

from lightning_dopt.callbacks.batch_norm import BatchNormRecalibration
from lightning_dopt.callbacks.continual import ContinualMonitor
from lightning_dopt.callbacks.exchange import ExchangeCallback
from lightning_dopt.callbacks.monitors import (
    ClientMonitor,
    ConsensusMonitor,
    RuleMonitor,
    SearchMonitor,
    TrafficMonitor,
)
from lightning_dopt.callbacks.projection import GradientProjection
from lightning_dopt.callbacks.worker_validation import WorkerValidation

__all__ = [
    "BatchNormRecalibration",
    "ClientMonitor",
    "ConsensusMonitor",
    "ContinualMonitor",
    "ExchangeCallback",
    "GradientProjection",
    "RuleMonitor",
    "SearchMonitor",
    "TrafficMonitor",
    "WorkerValidation",
]
