"""Hydra builds every strategy, and hands it OmegaConf's own lists and dicts."""

import pytest
import with_hydra
from hydra.utils import instantiate
from omegaconf import OmegaConf

import lightning_dopt as dopt
from tests.examples.conftest import EXAMPLES
from tests.support.toys import MOMENTUM, Net, assert_same, trained


def spec(name, **arguments):
    return {"_target_": f"lightning_dopt.{name}", **arguments}


HALVES, SHARDS = [[0.5, 0.5], [0.5, 0.5]], [[*range(8)], [*range(8, 20)]]
# Unlike Adam, it keeps the list that it is given.
ADAMAX = {"_target_": "torch.optim.Adamax", "_partial_": True, "betas": [0.9, 0.99]}
CONFIGS = [
    spec("AllReduceSGD", partition=SHARDS),
    spec("DecentralizedSGD", workers=2, topology=[HALVES, [[1, 0], [0, 1]]]),
    spec("QuasiGlobalSGD", workers=2, topology=HALVES),
    spec("GradientTracking", workers=3, topology=spec("topologies.Graph", graph=[[0, 1], [1, 2]])),
    spec("ChocoSGD", workers=2, topology=spec("topologies.Matrices", matrices=[HALVES])),
    spec("LocalSGD", period=2, partition={"a": SHARDS[0], "b": SHARDS[1]}, compression=spec("TopK", fraction=0.5)),
    spec("DiLoCo", workers=2, period=2, fragments=[["body.*"], ["head.*"]], outer_optimizer=ADAMAX),
    spec("SparseLoCo", period=2, speeds=[1, 2], compression=spec("TopK", fraction=0.5, bits=2)),
    spec("PushSumSGD", topology=spec("topologies.Graph", graph=[[0, 1], [1, 2], [2, 0]], directed=True)),
    spec("FedBuff", concurrency=2, buffer=2, speeds=[1, 2, 3]),
    spec("ElasticAveraging", workers=2, period=1, partition=spec("Dirichlet", alpha=1, labels=[0, 1] * 48)),
    spec("Parle", workers=2, period=1),
    spec("FedAvg", workers=2, server_data=[7, 8], personal=["head.b*"], aggregate=["body*"], server_optimizer=ADAMAX),
    spec("Scaffold", partition=spec("ByKey", keys=[0, 1] * 48)),
    spec("PrivateFedAvg", workers=2, clip=1, noise_multiplier=1, sampling_rate=1, noise_seed=0),
    spec("RandomSearch", directions=2),
    *(spec(name, memory=spec("EpisodicMemory", total=8)) for name in ("GEM", "AGEM", "ExperienceReplay")),
]


def test_the_configs_cover_every_strategy():
    assert {config["_target_"].split(".")[1] for config in CONFIGS} == {*dopt.strategies.__all__} - {"WorkerStrategy"}


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config["_target_"])
def test_omegaconfs_containers_give_the_run_that_plain_ones_give(config):
    strategies = [instantiate(OmegaConf.create(config), _convert_=how) for how in ("none", "all")]
    assert repr(strategies[0]) == repr(strategies[1])
    assert_same(*(trained(Net(MOMENTUM), strategy, max_steps=2, save="end.ckpt") for strategy in strategies))
    assert dopt.load_workers("end.ckpt")


def test_the_example_learns_the_digits():
    overrides = OmegaConf.from_dotlist(["trainer.max_epochs=5", "strategy.workers=4", "strategy.compression=int4"])
    assert with_hydra.main(OmegaConf.merge(OmegaConf.load(EXAMPLES / "with_hydra.yaml"), overrides)) > 0.8
