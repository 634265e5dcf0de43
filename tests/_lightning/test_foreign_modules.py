"""Modules written for stock Lightning train unchanged, with the same result on any layout."""

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.demos.boring_classes import BoringModel, ManualOptimBoringModel, RandomDataset
from lightning.pytorch.demos.lstm import LightningLSTM, SequenceSampler
from lightning.pytorch.demos.transformer import LightningTransformer, WikiText2
from torch.utils.data import DataLoader

from lightning_dopt import AllReduceSGD, DecentralizedSGD, LocalSGD
from tests.support.toys import SaveAfterBatches, assert_same, distance, state_of, trained

pytestmark = pytest.mark.shares_processes


@pytest.fixture(autouse=True)
def generated_corpus(isolated, tmp_path, monkeypatch):
    """In place of the text that the language demos download."""
    monkeypatch.setattr(WikiText2, "download", staticmethod(lambda _: None))
    words = np.random.default_rng(0).integers(40, size=(4, 20))
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "wikitext-2.txt").write_text("\n".join(" ".join(map(str, line)) for line in words))


def boring(kind):
    return kind(), DataLoader(RandomDataset(32, 24), 2), DataLoader(RandomDataset(32, 4), 2)


def language_model(module):
    text = WikiText2(block_size=2, download=False)
    return module, DataLoader(text, batch_sampler=SequenceSampler(text, batch_size=2))


def temporal_fusion_transformer():
    from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet

    rows = [{"series": str(s), "time": t, "value": np.sin(t / 2 + s)} for s in range(3) for t in range(15)]
    series = TimeSeriesDataSet(
        pd.DataFrame(rows),
        time_idx="time",
        target="value",
        group_ids=["series"],
        static_categoricals=["series"],
        time_varying_known_reals=["time"],
        time_varying_unknown_reals=["value"],
        max_encoder_length=6,
        max_prediction_length=2,
    )
    module = TemporalFusionTransformer.from_dataset(series, hidden_size=4, hidden_continuous_size=2, optimizer="adam")
    return module, series.to_dataloader(batch_size=4), series.to_dataloader(train=False, batch_size=24)


MODULES = {
    "boring": lambda: boring(BoringModel),
    "manual_boring": lambda: boring(ManualOptimBoringModel),
    "lstm": lambda: language_model(LightningLSTM(vocab_size=41)),
    "transformer": lambda: language_model(LightningTransformer(vocab_size=41)),
    "temporal_fusion_transformer": temporal_fusion_transformer,
}


def run(name, strategy, **options):
    torch.manual_seed(0)
    module, *loaders = MODULES[name]()
    initial = state_of(module)
    result = trained(module, strategy, *loaders, max_steps=3, **options)
    assert all(value.isfinite().all() for value in result.values())
    assert distance({key: value for key, value in result.items() if value.numel()}, initial) > 0
    return result


@pytest.mark.parametrize("name", MODULES)
def test_gossip_gives_the_same_weights_on_one_process_and_on_two(name):
    assert_same(run(name, DecentralizedSGD(workers=3), devices=2), run(name, DecentralizedSGD(workers=3)))


@pytest.mark.parametrize("name", MODULES)
def test_local_sgd_resumes_exactly(name, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # the forecaster's hyperparameters hold objects
    unbroken = run(name, LocalSGD(period=2, workers=2), callbacks=[SaveAfterBatches(1)])
    assert_same(run(name, LocalSGD(period=2, workers=2), resume="1.ckpt"), unbroken)


@pytest.mark.parametrize("name", ["boring", "manual_boring"])
def test_allreduce_gives_the_weights_of_ddp(name):
    assert_same(run(name, AllReduceSGD(), devices=2), run(name, "ddp", devices=2), 1e-6)
