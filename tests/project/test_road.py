"""The road through the package stays short: the frames above a training step, and the files that a step enters."""

import sys
import traceback
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import pytest
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

import lightning_dopt as dopt
from tests.support.toys import MOMENTUM, Net, fit, samples

PACKAGE = Path(dopt.__file__).parent
gossip = partial(dopt.DecentralizedSGD, "ring", workers=4)
fedavg = partial(dopt.FedAvg, workers=4)


def ours(filenames):
    return [str(Path(name).relative_to(PACKAGE)) for name in filenames if Path(name).is_relative_to(PACKAGE)]


class Deep(Net):
    def training_step(self, batch, batch_idx):
        Deep.frames = ours(frame.filename for frame in traceback.extract_stack())
        self.log("loss", loss := self.loss(batch))
        return loss


class Hooked(Deep):
    """Its hook sends every call through Lightning."""

    def on_after_backward(self):
        pass


@pytest.mark.parametrize("kind", [Deep, Hooked])
@pytest.mark.parametrize(
    ("strategy", "most"),
    [
        (gossip, 10),
        (partial(gossip, group_size=2), 10),
        (partial(gossip, mix_before_update=True), 10),
        (fedavg, 12),
        (partial(fedavg, proximal_mu=0.1), 12),
    ],
    ids=["gossip", "groups", "mixing first", "FedAvg", "FedProx"],
)
def test_few_of_our_frames_stand_above_the_training_step(kind, strategy, most):
    fit(module := kind(), strategy(), max_steps=1)
    assert 5 < len(module.frames) <= most, module.frames


class Entered(pl.Callback):
    """The files from the end of one step to the end of the next, once the search for the module's state is over."""

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 5:
            self.files = set()
            sys.setprofile(lambda frame, event, _: event == "call" and self.files.add(frame.f_code.co_filename))
        elif trainer.global_step == 6:
            sys.setprofile(None)


@pytest.mark.parametrize("is_plain", [True, False], ids=["tensors", "BatchNorm, a list and a logger"])
@pytest.mark.parametrize(("strategy", "most"), [(gossip, 35), (fedavg, 40)], ids=["gossip", "FedAvg"])
def test_a_step_enters_few_of_our_files(strategy, most, is_plain):
    data, entered = samples(128) if is_plain else list(samples(128)), Entered()
    module, logger = Deep(MOMENTUM, noisy=not is_plain), not is_plain and CSVLogger(".")
    try:
        fit(module, strategy(), DataLoader(data, 4), max_steps=7, callbacks=[entered], logger=logger)
    finally:
        sys.setprofile(None)
    files = sorted(ours(entered.files))
    assert 20 < len(files) <= most, " ".join(files)
