"""PyTorch Lightning strategies for distributed optimisation, with any number of workers on any number of devices."""

import sys

from lightning_dopt import arguments, memory, partitions, topologies
from lightning_dopt._engine.checkpoint.format import load_workers
from lightning_dopt._engine.sites.record import read_rounds
from lightning_dopt.aggregators import Aggregator, Krum, Median, TrimmedMean
from lightning_dopt.callbacks import (
    BatchNormRecalibration,
    ClientMonitor,
    ConsensusMonitor,
    ContinualMonitor,
    ExchangeCallback,
    GradientProjection,
    RuleMonitor,
    SearchMonitor,
    TrafficMonitor,
    WorkerValidation,
)
from lightning_dopt.codecs import Codec, TopK
from lightning_dopt.memory import EpisodicMemory
from lightning_dopt.partitions import ByKey, Dirichlet, LabelShards, Partition
from lightning_dopt.sites import Sites
from lightning_dopt.strategies import (
    AGEM,
    GEM,
    AllReduceSGD,
    ChocoSGD,
    DecentralizedSGD,
    DiLoCo,
    ElasticAveraging,
    ExperienceReplay,
    FedAvg,
    FedBuff,
    GradientTracking,
    LocalSGD,
    Parle,
    PrivateFedAvg,
    PushSumSGD,
    QuasiGlobalSGD,
    RandomSearch,
    Scaffold,
    SparseLoCo,
    WorkerStrategy,
)
from lightning_dopt.topologies import Topology
from lightning_dopt.vector import Vector

__all__ = [
    "AGEM",
    "GEM",
    "AllReduceSGD",
    "BatchNormRecalibration",
    "ByKey",
    "ChocoSGD",
    "ClientMonitor",
    "Codec",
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
    "ExperienceReplay",
    "GradientTracking",
    "PrivateFedAvg",
    "QuasiGlobalSGD",
    "Scaffold",
    "FedBuff",
    "PushSumSGD",
    "SparseLoCo",
    "Aggregator",
    "Krum",
    "Median",
    "TrimmedMean",
    "RuleMonitor",
    "SearchMonitor",
    "Sites",
    "TopK",
    "Topology",
    "TrafficMonitor",
    "Vector",
    "WorkerStrategy",
    "WorkerValidation",
    "arguments",
    "load_workers",
    "read_rounds",
    "topologies",
]

# Checkpoints of release 0.1 may hold hyperparameters that were pickled under these names.
sys.modules[f"{__name__}._data"] = sys.modules[__name__]
sys.modules[f"{__name__}._data.memory"] = memory
sys.modules[f"{__name__}._data.partitions"] = partitions
