"""Every strategy and callback gives the CPU's result on a device, under the rules of CUDA and NCCL."""

from itertools import product

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_dopt as dopt
from tests.conformance.cases import CASES, WORKERS
from tests.device.support import fit_there, on_standin, stock
from tests.support import standin
from tests.support.toys import ADAM, Net, SaveAfterBatches, Scored, assert_same, fit, loader, state_of, trained

pytestmark = pytest.mark.shares_processes


def module():
    """The stand-in's dropout draws as the CPU's fused kernel does not."""
    made = Scored(ADAM, noisy=True, decay=0.9)
    made.body[2].p = 0.0
    return made


def train(case, run, backend=None, **options):
    """Six steps, or two rounds. After the third, or the first, a delayed exchange is in flight."""
    data, steps = loader(WORKERS * 4 * (2 if case.in_rounds else 4), shuffle=True), 2 if case.in_rounds else 6
    return run(module(), case(process_group_backend=backend), data, loader(8), max_steps=steps, **options)


def save_and_resume(case, devices, backend=None):
    at = 1 if case.in_rounds else 4 if "fragments" in case.arguments else 3
    options = {"devices": devices, "backend": backend}
    unbroken = train(case, fit_there, callbacks=[SaveAfterBatches(at)], **options)
    return unbroken, train(case, fit_there, resume=f"{at}.ckpt", **options)


# On two processes, each has two workers that meet as they would on one. So one process adds only each way of sending.
ALONE = ["allreduce", "gossip", "streaming_diloco", "fedavg", "random_search", "gem"]


@pytest.mark.parametrize(("name", "devices"), [*product(ALONE, [1]), *product(CASES, [2])])
def test_a_strategy_with_a_save_and_a_resume(name, devices):
    case = CASES[name]
    expected = train(case, trained)
    for unbroken, resumed in on_standin(devices, lambda: save_and_resume(case, devices)):
        assert_same(unbroken, expected, max(case.tolerance, 1e-12))
        assert_same(resumed, expected, max(case.tolerance, 1e-12))


@pytest.mark.parametrize("name", ["gossip_int8", "local_sgd", "fedavg_int8", "own_rounds"])
def test_device_tensors_also_travel_over_gloo(name):
    expected = train(CASES[name], trained)
    for results in on_standin(2, lambda: save_and_resume(CASES[name], 2, "gloo")):
        assert_same(results, (expected, expected), 1e-9)


def test_a_checkpoint_passes_from_the_device_to_a_cpu_and_back():
    case = CASES["diloco"]
    expected = train(case, trained, callbacks=[SaveAfterBatches(2)])
    [there] = on_standin(1, lambda: train(case, fit_there, resume="2.ckpt", callbacks=[SaveAfterBatches(2)]))
    assert_same(there, expected, 1e-12)
    assert torch.load("2.ckpt", "cpu")["global_step"] == 4
    assert_same(train(case, trained, resume="2.ckpt"), expected, 1e-12)


class Noise(dopt.ExchangeCallback):
    def on_before_exchange(self, trainer, pl_module, exchange):
        for worker, tensors in exchange.items():
            generator = exchange.generator(worker)
            for tensor in tensors.values():
                tensor.add_(torch.empty_like(tensor).normal_(generator=generator), alpha=0.01)


CALLBACKS = {
    dopt.BatchNormRecalibration: ("parle", lambda: dopt.BatchNormRecalibration(batches=2)),
    dopt.ClientMonitor: ("fedavg", dopt.ClientMonitor),
    dopt.ConsensusMonitor: ("gossip", lambda: dopt.ConsensusMonitor(every_n_steps=2)),
    dopt.ContinualMonitor: ("gem", lambda: dopt.ContinualMonitor("val_loss", "min")),
    dopt.ExchangeCallback: ("local_sgd", Noise),
    dopt.RuleMonitor: ("parle", dopt.RuleMonitor),
    dopt.SearchMonitor: ("random_search", dopt.SearchMonitor),
    dopt.WorkerValidation: ("fedavg", dopt.WorkerValidation),
    dopt.TrafficMonitor: ("gossip", dopt.TrafficMonitor),
}
BY_LAYOUT = ("seconds", "dopt/wait_fraction", "dopt/bytes_sent")


def test_every_callback_is_tried():
    assert {kind.__name__ for kind in (*CALLBACKS, dopt.GradientProjection)} == set(dopt.callbacks.__all__)


@pytest.mark.parametrize(("name", "make"), CALLBACKS.values(), ids=[kind.__name__ for kind in CALLBACKS])
def test_a_callback_with_a_save_and_a_resume(name, make):
    def twice(run, devices):
        case, callback = CASES[name], make()
        train(case, run, devices=devices, callbacks=[make(), SaveAfterBatches(1)], log_every_n_steps=1)
        state = train(case, run, devices=devices, callbacks=[callback], log_every_n_steps=1, resume="1.ckpt")
        rows = getattr(callback, "history", [])
        return state, [{key: value for key, value in row.items() if key not in BY_LAYOUT} for row in rows]

    expected = twice(trained, 1)
    for result in on_standin(2, lambda: twice(fit_there, 2)):
        assert_same(result, expected, 1e-6)


def test_gradient_projection_under_a_stock_strategy():
    def tasks(run, strategy):
        memory = CASES["gem"]().memory
        saving = ModelCheckpoint(".", save_last=True, enable_version_counter=False)
        run(Net(), strategy(), loader(16), callbacks=[dopt.GradientProjection(memory), saving])
        projection = dopt.GradientProjection(dopt.EpisodicMemory(per_task=8))
        return run(Net(), strategy(), loader(16), callbacks=[projection], max_epochs=2, resume="last.ckpt")

    assert_same(on_standin(1, lambda: tasks(fit_there, stock))[0], tasks(trained, lambda: "auto"), 1e-9)


def test_the_stand_in_refuses_what_cuda_and_nccl_refuse_and_counts_what_they_would_cost():
    def run():
        fit(module := Net(), dopt.AllReduceSGD(), accelerator=standin.Accelerator(), devices=2, max_steps=1)
        standin.meter.reset()
        before, tensor = standin.meter.live, torch.ones(1000, device=standin.DEVICE)
        with pytest.raises(RuntimeError, match="two devices"):
            tensor + torch.ones(1000)
        with pytest.raises(RuntimeError, match="NCCL"):
            torch.distributed.all_reduce(torch.ones(1))
        grown = standin.meter.live - before
        assert tensor.sum().item() == 1000 and state_of(module)
        return grown, standin.meter.syncs.total()

    assert on_standin(2, run) == [(4000, 1)] * 2
