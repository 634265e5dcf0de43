"""Which layers become units, modules that shard themselves, and what is refused."""

from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

import lightning_dopt as dopt
from lightning_dopt._engine.sharded.units import units_of
from tests._engine.sharded.support import Awkward, Block, Blocks, is_sharded, results_of_calls, whole_state
from tests.support.processes import on_processes
from tests.support.toys import ADAM, assert_same, fit, loader, state_of
from tests.support.training import quiet_trainer

diloco = partial(dopt.DiLoCo, period=2, group_size=2, workers=4, seed=0)


class Llama(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        sizes = {"vocab_size": 61, "hidden_size": 24, "intermediate_size": 45, "num_hidden_layers": 2}
        self.model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)).double()

    def training_step(self, batch, batch_idx):
        logits = self.model(batch[:, :-1], use_cache=False).logits
        return nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def names_of_units(module, kinds=()):
    units = units_of(module, kinds)
    return [name for name, layer in module.named_modules() if layer in units]


def test_units_are_the_repeated_blocks_what_a_model_declares_or_what_is_named():
    assert names_of_units(Blocks()) == ["blocks.0", "blocks.1"]
    assert names_of_units(Awkward()) == ["blocks.0"]  # the other two share a weight
    assert names_of_units(Llama()) == ["model.model.layers.0", "model.model.layers.1"]
    assert names_of_units(Llama(), ["LlamaMLP"]) == ["model.model.layers.0.mlp", "model.model.layers.1.mlp"]
    assert len(names_of_units(Blocks(), [Block, "torch.nn.Linear"])) == 8
    with pytest.raises(ValueError, match="`shard` names Blok.*Did you mean 'Block'"):
        units_of(Blocks(), ["Blok"])


@pytest.mark.parametrize(("given", "taken"), [("true", True), (None, False), (" Block", ["Block"]), ({Block}, [Block])])
def test_shard_is_taken_as_people_write_it(given, taken):
    assert dopt.DiLoCo(shard=given).shard == taken


def test_a_small_llama_trains_as_two_groups_of_two_in_int4_and_resumes_on_one_process():
    text = DataLoader(torch.arange(200 * 9).view(200, 9) % 61, batch_size=2)
    strategy = partial(diloco, delay=1, compression="int4")

    def first_half():
        fit(module := Llama(), strategy(shard=True), text, devices=4, max_steps=6, save="half.ckpt")
        return is_sharded(module)

    assert all(on_processes(4, first_half))
    fit(resumed := Llama(), strategy(), text, max_steps=12, resume="half.ckpt")
    fit(unbroken := Llama(), strategy(), text, max_steps=12)
    assert_same(state_of(resumed), state_of(unbroken), 1e-6)  # its norms are computed in float32
    batch = next(iter(text))
    assert resumed.training_step(batch, 0) < 0.8 * Llama().training_step(batch, 0)


class ForModelParallel(Blocks):
    """As Lightning's manual writes it. The first layer and the head stay outside FSDP2."""

    def configure_model(self):
        assert self.device_mesh["tensor_parallel"].size() == 1
        for block in self.blocks:
            fully_shard(block, mesh=self.device_mesh["data_parallel"])


class OnMeta(pl.LightningModule):
    def configure_model(self):
        with torch.device("meta"):
            self.net = nn.Sequential(nn.Linear(4, 5), Block(5, 7), Block(5, 7), nn.Linear(5, 1)).double()
        if self.device_mesh is not None and not self.trainer.strategy.shard:
            for layer in (*self.net[1:3], self.net):
                fully_shard(layer, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, batch_idx):
        return (self.net(batch[0]).squeeze(1) - batch[1]).square().mean()

    def validation_step(self, batch, batch_idx):
        self.net(batch[0])

    def configure_optimizers(self):
        return ADAM(self.parameters())


def trained(kind, devices, shard=False, **options):
    module = kind()
    fit(module, diloco(shard=shard), None, loader(8), devices=devices, val_check_interval=3, **options)
    assert is_sharded(module) == (devices > 1)
    return whole_state(module)


def test_a_module_may_shard_itself_and_may_be_built_on_the_meta_device():
    on_meta = trained(OnMeta, 1, max_steps=5)
    trained(OnMeta, 1, max_steps=3, save="meta.ckpt")
    calls = {
        "itself": partial(trained, ForModelParallel, 4, max_steps=5),
        "itself, with shard": partial(trained, ForModelParallel, 4, True, max_steps=5),
        "meta": partial(trained, OnMeta, 4, max_steps=5),
        "meta, by the strategy": partial(trained, OnMeta, 4, True, max_steps=5),
        "meta, resumed": partial(trained, OnMeta, 4, max_steps=5, resume="meta.ckpt"),
    }
    expected = [trained(Blocks, 1, max_steps=5)] * 2 + [on_meta] * 3
    assert_same(list(results_of_calls(4, calls)[0].values()), expected, 1e-9)


class Whole(Blocks):
    def configure_model(self):
        for layer in (*self.blocks, self):
            fully_shard(layer, mesh=self.device_mesh["data_parallel"])


@pytest.mark.parametrize("devices", [1, 2])
def test_all_reduce_gives_the_weights_of_lightnings_own_strategy(devices):
    def run(strategy):
        fit(module := Whole(), strategy, loader(48, shuffle=True), devices=devices, max_steps=4)
        return whole_state(module)

    theirs = on_processes(devices, lambda: run(ModelParallelStrategy(devices, 1)))[0]
    assert_same(on_processes(devices, lambda: run(dopt.AllReduceSGD()))[0], theirs, 1e-9)


@pytest.mark.parametrize(
    ("strategy", "complaint"),
    [
        (dopt.FedAvg, "FedAvg needs whole weights"),
        (dopt.GEM, "GEM needs whole weights"),
        (dopt.ChocoSGD, "ChocoSGD needs whole weights"),
        (partial(dopt.AllReduceSGD, compression="int8"), "`compression` has nothing to apply to"),
        (partial(dopt.DiLoCo, vectorize=True), "`vectorize`"),
        (partial(dopt.DiLoCo, workers=4, group_size=2), "one worker in each process"),
    ],
)
def test_what_cannot_be_sharded_is_refused_with_the_reason(strategy, complaint):
    with pytest.raises(ValueError, match=complaint):
        fit(Blocks(), strategy(shard=True))
    with pytest.raises(ValueError, match=complaint):
        fit(ForModelParallel(), strategy())


class OverAll(Blocks):
    def configure_model(self):
        fully_shard(self.blocks[0])


class TensorParallel(Blocks):
    def configure_model(self):
        parallelize_module(self.blocks[0].up, self.device_mesh["data_parallel"], ColwiseParallel())


class Normalising(torch.optim.SGD):
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            weight.data -= self.param_groups[0]["lr"] * torch.from_numpy(weight.grad.numpy()).sign()


class Unset(OnMeta):
    def configure_model(self):
        super().configure_model()
        self.gain = nn.Parameter(torch.empty(2, dtype=torch.float64, device="meta"))


class EitherBlock(Blocks):
    def hidden(self, inputs):
        return self.blocks[self.global_rank](self.first(inputs))


class Clamping(Blocks):
    def training_step(self, batch, batch_idx):
        self.head.weight.data.clamp_(-0.01, 0.01)
        return self.loss(batch)


class Watching(dopt.ExchangeCallback):
    def on_before_exchange(self, trainer, module, exchange):
        raise AssertionError


def test_what_would_go_wrong_in_a_sharded_group_is_refused():
    sharding = partial(dopt.AllReduceSGD, shard=True)
    cases = {
        r"processes \[0, 1\], and this group has .*self.device_mesh": (OverAll, dopt.DiLoCo, {}),
        "tensor parallelism": (TensorParallel, dopt.AllReduceSGD, {}),
        "Normalising needs whole matrices": (partial(Blocks, Normalising), sharding, {}),
        "Adafactor needs whole matrices": (partial(Blocks, torch.optim.Adafactor), sharding, {}),
        "Nothing has given values to the module itself": (Unset, sharding, {}),
        "Watching looks at each worker's tensors": (Blocks, sharding, {"callbacks": [Watching()]}),
        "writes to Linear.weight": (Clamping, sharding, {}),
        "ran different layers": (EitherBlock, sharding, {}),
    }

    def run():
        for complaint, (module, strategy, options) in cases.items():
            with pytest.raises((ValueError, RuntimeError), match=complaint):
                fit(module(), strategy(), devices=2, **options)
        with pytest.raises(ValueError, match="equally many"):
            quiet_trainer(sharding(), 2).predict(Blocks(), DataLoader(torch.zeros(3, 4, dtype=torch.float64)))

    on_processes(2, run)
