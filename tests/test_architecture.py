"""Imports run one way, and the public surface is what was promised."""

import ast
from pathlib import Path

import pytest
from lightning.pytorch.strategies import StrategyRegistry

import lightning_dopt

PACKAGE = Path(lightning_dopt.__file__).parent
# A layer may import itself and those after it. Any other module is plain maths or a tool, and comes last.
LAYERS = ["__init__", "plotting", "callbacks", "strategies", "_lightning", "_engine"]
MODULES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))


def depth(name):
    return LAYERS.index(name) if name in LAYERS else len(LAYERS)


def imports_of(module):
    for node in ast.walk(ast.parse((PACKAGE / module).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("module", MODULES, ids=str)
def test_imports_run_down_the_layers_and_the_lower_ones_do_without_lightning(module):
    own = depth(module.parts[0].removesuffix(".py"))
    for package, *rest in imports_of(module):
        assert package != "lightning_dopt" or depth(rest[0]) >= own, rest
        assert package != "lightning" or own <= depth("_lightning"), rest


def test_the_public_names_are_all_there():
    strategies = "AllReduceSGD DecentralizedSGD LocalSGD DiLoCo ElasticAveraging Parle FedAvg RandomSearch GEM AGEM"
    monitors = "ConsensusMonitor TrafficMonitor ClientMonitor SearchMonitor ContinualMonitor"
    callbacks = "ExchangeCallback GradientProjection BatchNormRecalibration"
    others = "WorkerStrategy EpisodicMemory Partition Dirichlet LabelShards Topology topologies load_workers"
    assert sorted(lightning_dopt.__all__) == sorted(f"{strategies} {monitors} {callbacks} {others}".split())


def test_the_registry_names_are_all_there():
    graphs = "ring meshgrid torus exponential star complete one_peer base2"
    others = "allreduce local_sgd diloco elastic parle fedavg random_search gem agem"
    ours = {name for name in StrategyRegistry.available_strategies() if name.startswith("dopt_")}
    assert ours == {f"dopt_{name}" for name in f"{graphs} {others}".split()}
    assert all(isinstance(StrategyRegistry.get(name), lightning_dopt.WorkerStrategy) for name in ours)
    assert type(StrategyRegistry.get("ddp")).__name__ == "DDPStrategy"
