"""One small run for each row of the table in docs/compatibility.md."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader

from tests.support.toys import ADAM, Manual, Net, Sparse, Stream, UnfreezeBody, float16_with_scaler, loader, samples


@dataclass
class Feature:
    """`refusal` is a pattern for the message of a strategy that can't honour it: the cause, then the way out.

    Codecs and other options can have a part only where a feature `changes_tensors` that travel.
    """

    module: Callable = Net
    options: Callable = dict
    data: Callable = loader
    refusal: str | None = None
    dtypes: set = field(default_factory=lambda: {torch.float64})
    changes_tensors: bool = False


class Computing(Net):
    """Checks the dtype in which the step computes."""

    def __init__(self, dtype):
        super().__init__()
        self.computes_in = dtype
        self.float()

    def training_step(self, batch, batch_idx):
        outputs = self(batch[0])
        searching = not torch.is_grad_enabled()  # RandomSearch turns autocast off
        assert outputs.dtype == (self.head.weight.dtype if searching else self.computes_in)
        return (outputs.float() - batch[1].float()).square().mean()


class ChannelsLast(Net):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(2, 6, (2, 1), dtype=torch.float64), nn.Flatten(), nn.Tanh())
        self.to(memory_format=torch.channels_last)

    def forward(self, inputs):
        weight = self.body[0].weight
        assert weight.is_contiguous(memory_format=torch.channels_last) and not weight.is_contiguous()
        return super().forward(inputs.view(-1, 2, 2, 1))


class Skipping(Net):
    def training_step(self, batch, batch_idx):
        return None if (batch_idx + self.worker) % 3 == 2 else self.loss(batch)


class Iterating(Net):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


class Combining(Net):
    def training_step(self, batch, batch_idx):
        return sum(map(self.loss, batch.values())) / 2 if isinstance(batch, dict) else self.loss(batch)


def mixed_dtypes():
    module = Net()
    module.body.float()
    return module


def lazy():
    module = Net()
    module.head = nn.LazyLinear(1, dtype=torch.float64)
    return module


def precision(dtype, stored, options):
    refusal = "16 bits.*mixed precision"
    return Feature(partial(Computing, dtype), options, refusal=refusal, dtypes={stored}, changes_tensors=True)


FEATURES = {
    "`bf16-mixed`": precision(torch.bfloat16, torch.float32, lambda: {"precision": "bf16-mixed"}),
    "`16-mixed`": precision(torch.float16, torch.float32, lambda: {"plugins": [float16_with_scaler()]}),
    "`bf16-true`": precision(torch.bfloat16, torch.bfloat16, lambda: {"precision": "bf16-true"}),
    "`64-true`": precision(torch.float64, torch.float64, lambda: {"precision": "64-true"}),
    "Weights of several dtypes": Feature(mixed_dtypes, dtypes={torch.float32, torch.float64}, changes_tensors=True),
    "`channels_last`": Feature(ChannelsLast, changes_tensors=True),
    "`torch.compile`": Feature(lambda: torch.compile(Net(), backend="eager")),
    "Fused optimizers": Feature(lambda: Net(partial(ADAM, fused=True))),
    "Sparse gradients": Feature(Sparse, refusal="dense.*sparse=False", changes_tensors=True),
    "Closure optimizers (LBFGS)": Feature(
        lambda: Net(partial(torch.optim.LBFGS, lr=0.1, max_iter=2, line_search_fn="strong_wolfe")),
        refusal="(?i)closure|LBFGS",
    ),
    "Manual optimization": Feature(
        Manual, refusal="(?i)manual optimization.*(process|automatic)", changes_tensors=True
    ),
    "A step that returns `None`": Feature(Skipping, changes_tensors=True),
    "Unfreezing during `fit`": Feature(options=lambda: {"callbacks": [UnfreezeBody()]}, changes_tensors=True),
    "Lazy modules": Feature(lazy, refusal="(?i)lazy.*before"),
    "`sync_batchnorm`": Feature(options=lambda: {"sync_batchnorm": True}, refusal="sync_batchnorm.*AllReduceSGD"),
    "`training_step(dataloader_iter)`": Feature(Iterating, refusal="dataloader_iter.*batch"),
    "`CombinedLoader`": Feature(
        Combining,
        data=lambda: CombinedLoader({"a": loader(), "b": loader(shuffle=True)}),
        refusal="CombinedLoader.*ConcatDataset",
    ),
    "Custom batch samplers": Feature(
        data=lambda: DataLoader(samples(96), batch_sampler=torch.arange(96).view(-1, 4).tolist()),
        refusal="sampler.*partition",
    ),
    "`IterableDataset`": Feature(
        data=lambda: DataLoader(Stream(96), batch_size=4), refusal="Iterable.*(partition|speeds)"
    ),
}
