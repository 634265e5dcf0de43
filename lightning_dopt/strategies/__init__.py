"""One file per algorithm. Importing this registers their lower-case names with Lightning."""

from lightning.pytorch.strategies import StrategyRegistry

from lightning_dopt.base import WorkerStrategy
from lightning_dopt.strategies.allreduce import AllReduceSGD
from lightning_dopt.strategies.choco import ChocoSGD
from lightning_dopt.strategies.elastic import ElasticAveraging
from lightning_dopt.strategies.experience_replay import ExperienceReplay
from lightning_dopt.strategies.fedavg import FedAvg
from lightning_dopt.strategies.fedbuff import FedBuff
from lightning_dopt.strategies.gem import AGEM, GEM
from lightning_dopt.strategies.gossip import DecentralizedSGD
from lightning_dopt.strategies.local_sgd import DiLoCo, LocalSGD
from lightning_dopt.strategies.parle import Parle
from lightning_dopt.strategies.private import PrivateFedAvg
from lightning_dopt.strategies.push_sum import PushSumSGD
from lightning_dopt.strategies.quasi_global import QuasiGlobalSGD
from lightning_dopt.strategies.random_search import RandomSearch
from lightning_dopt.strategies.scaffold import Scaffold
from lightning_dopt.strategies.sparse_loco import SparseLoCo
from lightning_dopt.strategies.tracking import GradientTracking
from lightning_dopt.topologies import NAMES

__all__ = [
    "AGEM",
    "GEM",
    "AllReduceSGD",
    "ChocoSGD",
    "DecentralizedSGD",
    "DiLoCo",
    "ElasticAveraging",
    "ExperienceReplay",
    "FedAvg",
    "FedBuff",
    "GradientTracking",
    "LocalSGD",
    "Parle",
    "PrivateFedAvg",
    "PushSumSGD",
    "QuasiGlobalSGD",
    "RandomSearch",
    "Scaffold",
    "SparseLoCo",
    "WorkerStrategy",
]


def _register() -> None:
    kinds = {
        "allreduce": AllReduceSGD,
        "choco": ChocoSGD,
        "ring": DecentralizedSGD,
        "local_sgd": LocalSGD,
        "diloco": DiLoCo,
        "sparse_loco": SparseLoCo,
        "elastic": ElasticAveraging,
        "parle": Parle,
        "fedavg": FedAvg,
        "random_search": RandomSearch,
        "gem": GEM,
        "agem": AGEM,
        "experience_replay": ExperienceReplay,
        "quasi_global": QuasiGlobalSGD,
        "gradient_tracking": GradientTracking,
        "scaffold": Scaffold,
    }
    for name, kind in kinds.items():
        StrategyRegistry.register(f"dopt_{name}", kind, kind.__name__, override=True)
        # LightningCLI passes a class's name on as a string if no argument follows it, and the Trainer lowers that.
        for alias in {kind.__name__.lower(), f"lightning_dopt.{kind.__name__.lower()}"} - set(StrategyRegistry):
            StrategyRegistry.register(alias, kind, kind.__name__)
    for name in NAMES:
        StrategyRegistry.register(f"dopt_{name}", DecentralizedSGD, f"Gossip: {name}", override=True, topology=name)


_register()
