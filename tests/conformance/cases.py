"""The strategies under test. A new algorithm joins the whole suite with one line in `CASES`."""

import copy
import os
from functools import cache, partial
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

import lightning_dopt as dopt
from tests.strategies.own_rules import Choco, Dithered, Restless, Scaffold
from tests.support.toys import MOMENTUM, Net, fit, samples

WORKERS = 4


@cache
def _opposed_task():
    """A memory whose targets have the other sign, so that its gradient conflicts with training's."""
    memory = dopt.EpisodicMemory(per_task=8)
    with mock.patch.dict(os.environ, LOCAL_RANK="0", WORLD_SIZE="1"):  # it may first be needed in a forked process
        fit(Net(), dopt.GEM(memory=memory, workers=1), DataLoader(samples(8, seed=5, sign=-0.1), batch_size=8))
    return memory


class Case:
    """Calling it builds the strategy. `tolerance` is what a sum across processes may round differently."""

    def __init__(self, strategy, *, tolerance=1e-9, **arguments):
        self.strategy, self.arguments = strategy, arguments
        self.tolerance = tolerance
        self.in_rounds = issubclass(strategy, dopt.FedAvg)
        self.remembers = strategy in (dopt.GEM, dopt.AGEM, dopt.ExperienceReplay)
        self.is_private = issubclass(strategy, dopt.PrivateFedAvg)
        self.takes_batch_norm = not self.is_private

    def __call__(self, **overrides):
        memory = {"memory": copy.deepcopy(_opposed_task())} if self.remembers else {}
        return self.strategy(**{"workers": WORKERS} | memory | self.arguments | overrides)


class QuasiGlobalSGD(dopt.QuasiGlobalSGD):
    """It first gives the module SGD with momentum, as its user must."""

    def setup_optimizers(self, trainer):
        trial = self.lightning_module.make_optimizer([torch.zeros(1, requires_grad=True)])
        if isinstance(trial, torch.optim.Adam):
            self.lightning_module.make_optimizer = partial(MOMENTUM, fused=trial.defaults["fused"])
        super().setup_optimizers(trainer)
        self.optimizers[0].defaults["momentum"] = 0.5
        for group in self.optimizers[0].param_groups:
            group["momentum"] = 0.5


class PrivateFedAvg(dopt.PrivateFedAvg):
    """It first puts BatchNorm in eval mode, as its user must."""

    def check_setup(self, trainer, workers):
        for layer in trainer.lightning_module.modules():
            layer.training &= not isinstance(layer, torch.nn.BatchNorm1d)
        super().check_setup(trainer, workers)


_SERVER = partial(torch.optim.SGD, lr=1.0, momentum=0.5)
_UNBALANCED = dopt.topologies.Graph([(0, 1), (1, 2), (2, 3), (3, 0), (0, 2)], directed=True)

CASES = {
    "allreduce": Case(dopt.AllReduceSGD),
    "gossip": Case(dopt.DecentralizedSGD, topology="one_peer", permute=True, tolerance=0.0),
    "gossip_groups": Case(dopt.DecentralizedSGD, topology=[[0.75, 0.25], [0.25, 0.75]], period=3, group_size=2),
    "local_sgd": Case(dopt.LocalSGD, period=3, delay=2),
    "diloco": Case(dopt.DiLoCo, period=2, warmup_steps=2, delay=1),
    "elastic": Case(dopt.ElasticAveraging, period=3),
    "parle": Case(dopt.Parle, period=3, gamma=0.1, outer_lr=0.5),
    "fedavg": Case(dopt.FedAvg, workers_per_round=3, personal=["head.b*"], server_optimizer=_SERVER),
    "random_search": Case(dopt.RandomSearch, directions=2, sigma=0.05),
    "gem": Case(dopt.GEM, margin=0.1),
    "agem": Case(dopt.AGEM),
    "gossip_bf16": Case(dopt.DecentralizedSGD, compression="bf16", tolerance=0.0),
    # An all-reduce adds up in the wire's own format.
    "allreduce_fp16": Case(dopt.AllReduceSGD, compression="fp16", tolerance=2e-3),
    "local_sgd_fp16": Case(dopt.LocalSGD, period=3, delay=2, compression="fp16", tolerance=2e-3),
    "gossip_int8": Case(dopt.DecentralizedSGD, topology="one_peer", compression="int8", tolerance=0.0),
    "choco": Case(dopt.ChocoSGD, compression=dopt.TopK(1 / 4), tolerance=0.0),
    "allreduce_top": Case(dopt.AllReduceSGD, compression=dopt.TopK(1 / 4)),
    "streaming_diloco": Case(dopt.DiLoCo, period=4, fragments=2, delay=1, compression="int4", offload=True),
    "local_sgd_own_codec": Case(dopt.LocalSGD, period=3, delay=2, compression=Dithered(), group_size=2),
    "fedavg_int8": Case(dopt.FedAvg, workers_per_round=3, compression="int8"),
    "gossip_mixing_first": Case(dopt.DecentralizedSGD, mix_before_update=True, tolerance=0.0),
    "quasi_global": Case(QuasiGlobalSGD, tolerance=0.0),
    "tracking": Case(dopt.GradientTracking, topology="one_peer", tolerance=0.0),
    "scaffold": Case(dopt.Scaffold, workers_per_round=3),
    "fedavg_median": Case(dopt.FedAvg, aggregator=dopt.Median()),
    "private": Case(PrivateFedAvg, clip=2.0, noise_multiplier=0.001, sampling_rate=0.99, seed=0, noise_seed=0),
    "replay": Case(dopt.ExperienceReplay, weight=0.1),
    "speeds": Case(dopt.LocalSGD, period=3, delay=1, speeds=[1, 2, 3, 3]),
    "sparse_loco": Case(dopt.SparseLoCo, period=2, compression=dopt.TopK(1 / 2, bits=2)),
    "push_sum": Case(dopt.PushSumSGD, topology=_UNBALANCED, tolerance=0.0),
    "fedbuff": Case(dopt.FedBuff, concurrency=3, buffer=3, speeds=[1, 1, 2, 5]),
    "own_gossip": Case(Choco, compression="bf16", tolerance=0.0),
    "own_rounds": Case(Restless, group_size=2),
    "own_federated": Case(Scaffold, workers_per_round=3),
}

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)

_FIRST_OF_EACH = {
    (case.strategy, "group_size" in case.arguments, "speeds" in case.arguments): name
    for name, case in reversed(CASES.items())
}
RULES = {name: case for name, case in CASES.items() if name in _FIRST_OF_EACH.values()}
# For what no codec or other option has a part in: one case of each class, with and without groups or speeds.
every_rule = pytest.mark.parametrize("case", RULES.values(), ids=RULES)
