"""Runs can be told apart later."""

from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

import lightning_dopt as dopt
from tests.conformance.cases import every_case
from tests.support.toys import Net, fit


@pytest.mark.parametrize(
    "text",
    [
        "AllReduceSGD(workers=4, compression='bf16')",
        "ElasticAveraging(period=10, moving_rate=0.9, same_start=True, partition=Dirichlet(alpha=0.3, min_size=1))",
        "GEM(margin=0.5, memory=EpisodicMemory(per_task=8, total=64), vectorize=True)",
        "TrafficMonitor(mbit=10.0, latency=0.0)",
        "TrimmedMean(fraction=0.2)",
        "ByKey(keys=['a', 'b'])",
    ],
)
def test_a_repr_is_the_call(text):
    assert repr(eval(text, vars(dopt))) == text


def test_functions_and_long_lists_are_short():
    outer = partial(torch.optim.SGD, lr=0.7)
    text = repr(dopt.DiLoCo(outer_optimizer=outer, partition=[list(range(1000))] * 100, compression=dopt.TopK(0.5)))
    assert all(part in text for part in ("partial(SGD, lr=0.7)", "partition=<100 items>", "TopK(0.5)", "workers=100"))


@every_case
def test_no_repr_has_an_address(case):
    assert repr(case()).startswith(f"{case.strategy.__name__}(") and " at 0x" not in repr(case())


class Tuned(Net):
    def __init__(self, width=6):
        super().__init__()
        self.save_hyperparameters()


@pytest.mark.parametrize("kind", [CSVLogger, TensorBoardLogger])
@pytest.mark.parametrize(("module", "own"), [(Net, {}), (Tuned, {"width": 6})])
def test_the_arguments_join_the_modules_hyperparameters_in_the_logger_alone(kind, module, own):
    logger, module = kind("."), module()
    fit(module, dopt.DecentralizedSGD("torus", workers=4, compression="bf16"), logger=logger, save="end.ckpt")
    logged = yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text())
    ours = {"strategy": "DecentralizedSGD", "topology": "torus", "workers": 4, "compression": "bf16", "period": 1}
    assert logged.items() >= (own | {f"dopt/{name}": value for name, value in ours.items()}).items()
    assert dict(module.hparams_initial) == dict(torch.load("end.ckpt").get("hyper_parameters", {})) == own
