"""The Trainer's other entry points."""

import pytest
import torch
from lightning.pytorch.tuner import Tuner

from lightning_dopt import AllReduceSGD, DecentralizedSGD, DiLoCo
from tests.support.processes import on_processes
from tests.support.toys import ADAM, Net, Scored, assert_same, fit, loader, samples, score, state_of, trained
from tests.support.training import quiet_trainer


class Evaluated(Scored):
    def __init__(self):
        super().__init__(noisy=True)
        self.tested = []

    def test_step(self, batch, batch_idx):
        self.tested += batch[1].tolist()
        self.log("test_loss", self.loss(batch), batch_size=len(batch[1]), sync_dist=True)

    def predict_step(self, batch, batch_idx):
        return self(batch[0])


@pytest.mark.parametrize("fitted", [False, True])
def test_validate_test_and_predict_score_each_of_7_samples_once_with_16_workers(fitted):
    module, strategy, data = Evaluated(), DecentralizedSGD(workers=16), samples(7)
    trainer = fit(module, strategy, loader(128), loader(7)) if fitted else quiet_trainer(strategy)
    reference = Net(noisy=True)
    reference.load_state_dict(state_of(module))
    expected = pytest.approx(score(reference, data), rel=1e-6)

    assert trainer.validate(module, loader(7), verbose=False) == [{"val_loss": expected}]
    assert trainer.test(module, loader(7), verbose=False) == [{"test_loss": expected}]
    assert module.tested == data.tensors[1].tolist()
    assert_same(torch.cat(trainer.predict(module, loader(7))), reference(data.tensors[0]).detach(), 1e-12)


def test_processes_share_the_test_samples_and_score_the_checkpoint_that_they_are_given():
    def run():
        module = Evaluated()
        trainer = fit(module, DecentralizedSGD(workers=5), validation=loader(8), devices=2, save="end.ckpt")
        expected = score(module, samples(8))
        module.head.reset_parameters()
        return trainer.test(module, loader(8), ckpt_path="end.ckpt", verbose=False), expected, module.tested

    (logged, expected, first), (_, _, second) = on_processes(2, run)
    assert logged == [{"test_loss": pytest.approx(expected, rel=1e-6)}]
    assert sorted(first + second) == sorted(samples(8).tensors[1].tolist())


@pytest.mark.parametrize("strategy", [AllReduceSGD, DecentralizedSGD, lambda **more: DiLoCo(period=2, **more)])
def test_the_learning_rate_finder_leaves_no_trace_in_the_run(strategy):
    module, trainer = Net(ADAM), quiet_trainer(strategy(workers=4, seed=0), max_epochs=1)
    finder = Tuner(trainer).lr_find(module, loader(), num_training=5, max_lr=0.1, update_attr=False)
    assert len(finder.results["loss"]) == 5
    assert_same(state_of(module), state_of(Net()))

    trainer.fit(module, loader())
    assert_same(state_of(module), trained(Net(ADAM), strategy(workers=4, seed=0)))


def test_a_second_fit_with_more_epochs_goes_on_as_under_stock_lightning():
    def twice(strategy, batch_size):
        module, data = Net(ADAM), loader(8, batch_size)  # every step sees the whole set
        trainer = fit(module, strategy, data, max_epochs=2)
        trainer.fit_loop.max_epochs = 4
        trainer.fit(module, data)
        assert trainer.global_step == 4
        return state_of(module)

    assert_same(twice(AllReduceSGD(workers=2), 4), twice("auto", 8), 1e-9)
    assert_same(twice(DecentralizedSGD(workers=2, partition="replicate"), 8), twice("auto", 8), 1e-9)


def test_after_fit_the_module_is_an_ordinary_one():
    module = Net(noisy=True)
    attributes = set(vars(module))
    fit(module, DecentralizedSGD(workers=8))

    assert set(vars(module)) - {"_hparams"} == attributes  # any Trainer adds that one
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in module.state_dict().values())
    reference = Net(noisy=True)
    reference.load_state_dict(state_of(module))
    assert_same(trained(module, "auto"), trained(reference, "auto"))
