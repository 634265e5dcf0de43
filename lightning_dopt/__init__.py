"""PyTorch Lightning strategies for distributed optimisation, with any number of workers on any number of devices."""

from lightning_dopt import topologies
from lightning_dopt._engine.format import load_workers
from lightning_dopt.callbacks import (
    BatchNormRecalibration,
    ClientMonitor,
    ConsensusMonitor,
    ContinualMonitor,
    ExchangeCallback,
    GradientProjection,
    SearchMonitor,
    TrafficMonitor,
)
from lightning_dopt.memory import EpisodicMemory
from lightning_dopt.partitions import Dirichlet, LabelShards, Partition
from lightning_dopt.strategies import (
    AGEM,
    GEM,
    AllReduceSGD,
    DecentralizedSGD,
    DiLoCo,
    ElasticAveraging,
    FedAvg,
    LocalSGD,
    Parle,
    RandomSearch,
    WorkerStrategy,
)
from lightning_dopt.topologies import Topology

__all__ = [
    "AGEM",
    "GEM",
    "AllReduceSGD",
    "BatchNormRecalibration",
    "ClientMonitor",
    "ConsensusMonitor",
    "ContinualMonitor",
    "DecentralizedSGD",
    "DiLoCo",
    "Dirichlet",
    "ElasticAveraging",
    "EpisodicMemory",
    "ExchangeCallback",
    "FedAvg",
    "GradientProjection",
    "LabelShards",
    "LocalSGD",
    "Parle",
    "Partition",
    "RandomSearch",
    "SearchMonitor",
    "Topology",
    "TrafficMonitor",
    "WorkerStrategy",
    "load_workers",
    "topologies",
]
