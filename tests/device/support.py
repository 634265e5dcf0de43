"""Runs on the stand-in device, which are never in the test's own process."""

from dataclasses import dataclass, field, replace

import lightning.pytorch as pl

from lightning_dopt import _flat
from tests.support import standin
from tests.support.processes import on_processes
from tests.support.toys import fit, state_of
from tests.support.wide import MODEL_BYTES, Wide, rows


def on_standin(count, function, **options):
    def run():
        standin.install()
        return function()

    return on_processes(count, run, **{"timeout": 110, "kind": "stand-in"} | options)


def fit_there(module, strategy, *arguments, **options):
    """As `fit`, in a process that has the stand-in. Returns the module's state."""
    fit(module, strategy, *arguments, accelerator=standin.Accelerator(), **options)
    return state_of(module)


def stock():
    return pl.strategies.SingleDeviceStrategy(standin.DEVICE)


@dataclass
class Costs(pl.Callback):
    """Memory in models. The first three steps look for the module's state, so syncs count in the next four."""

    first: int = 0
    training: float = 0
    save: float = 0
    validation: float = 0
    syncs: dict = field(default_factory=dict)

    __hash__ = object.__hash__

    def _restart(self):
        standin.meter.reset()
        self._before = standin.meter.live

    def on_train_batch_end(self, trainer, *_):
        meter = standin.meter
        if trainer.global_step == self.first + 3:
            meter.syncs.clear()
        if trainer.global_step == self.first + 7:
            self.training, self.syncs = meter.peak / MODEL_BYTES, dict(meter.syncs)
            self._restart()
            trainer.save_checkpoint("costs.ckpt")
            self.save = (meter.peak - self._before) / MODEL_BYTES
            self._restart()

    def on_validation_end(self, trainer, pl_module):
        self.validation = (standin.meter.peak - self._before) / MODEL_BYTES


def costs_of(strategy, devices=1, module=Wide, first=0, **options):
    """The dearest process's figures, for `strategy()` from step `first` on.

    They are those of a large model, beside which the free scratch is nothing.
    """

    def run():
        _flat.FREE_SCRATCH = 0
        standin.meter.reset()
        assert not standin.meter.live, "an earlier run has left memory on the device"
        costs, made, last = Costs(first), strategy(), first + 7
        rounds = getattr(made, "is_federated", False)
        when = {"check_val_every_n_epoch": last} if rounds else {"val_check_interval": last}
        data = rows(4 * devices if rounds else 200)
        fit_there(module(), made, data, rows(4), devices=devices, max_steps=last, callbacks=[costs], **when, **options)
        return replace(costs)

    results = on_standin(devices, run, kind="stand-in without free scratch")
    worst = Costs(syncs=max((each.syncs for each in results), key=lambda syncs: sum(syncs.values())))
    for name in ("training", "save", "validation"):
        setattr(worst, name, max(getattr(each, name) for each in results))
    print(worst)
    return worst
