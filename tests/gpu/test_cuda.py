"""The CUDA paths. Every run is in a fresh interpreter: a process that has used CUDA can't fork for other tests."""

import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

import lightning_dopt as dopt
from benchmarks.chaos import STRATEGIES, Classifier, train, trainer_for
from tests.conformance.cases import CASES
from tests.support.processes import free_port
from tests.support.toys import ADAM, Net, fit, loader, state_of

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]
GPUS = min(torch.cuda.device_count(), 4)
needs_two = pytest.mark.skipif(GPUS < 2, reason="needs two CUDA devices")
GRAPHS = ["ring", "meshgrid", "torus", "exponential", "star", "complete", "one_peer", "base2"]


def _enter(rank, function, count, share, port, folder):
    """Lightning refuses one device twice on a node, so processes that share a GPU pose as nodes."""
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(NODE_RANK=str(rank if share else 0), LOCAL_RANK=str(0 if share else rank))
    layout = {"accelerator": "cuda", "devices": 1 if share else count, "num_nodes": count if share else 1}
    torch.save(function(layout, "gloo" if share else "nccl"), Path(folder, str(rank)))


def on_gpus(count, function, share=False):
    """Process 0's result of `function(layout, backend)`, where `layout` is for the Trainer."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_enter, (function, count, share, free_port(), folder), count)
        return torch.load(Path(folder, "0"))


def mixed_precision(layout, backend):
    losses = {}
    for name in ("allreduce", "gossip", "local_sgd", "diloco", "elastic", "parle", "fedavg"):
        model, strategy = Classifier(), STRATEGIES[name](workers=16, seed=0, partition="replicate")
        trainer_for(strategy, precision="16-mixed", max_steps=120, **layout).fit(model)
        inputs, labels = model.train_dataloader().dataset.tensors
        losses[name] = [
            torch.nn.functional.cross_entropy(m.cpu().eval().net(inputs), labels).item() for m in (Classifier(), model)
        ]
    return losses


def test_16_workers_on_one_gpu_learn_under_16_mixed():
    for name, (before, after) in on_gpus(1, mixed_precision).items():
        assert after < 0.8 * before, name


def draws(layout, backend):
    seen = []

    class Drawing(Classifier):
        def on_before_backward(self, loss):
            seen.append(torch.rand((), device=self.device, dtype=torch.float64).item())

    train(dopt.LocalSGD(period=2, workers=16, seed=0), Drawing(), max_steps=2, **layout)
    return seen


def test_the_devices_random_stream_differs_between_workers_and_steps_and_repeats_between_runs():
    first, second = on_gpus(1, draws), on_gpus(1, draws)
    assert len(set(first)) == 32
    assert first == second


def every_strategy(layout, backend):
    """Each run is saved with an exchange in flight, and resumed."""
    makers = STRATEGIES | {graph: lambda graph=graph, **o: dopt.DecentralizedSGD(graph, **o) for graph in GRAPHS}
    weights = {}
    for name, make in makers.items():
        folder, options = f"{name}-{layout['devices']}-{layout['num_nodes']}", layout | {"max_steps": 12}
        first, second = (make(workers=6, seed=0, process_group_backend=backend, timeout=120) for _ in range(2))
        weights[name] = train(first, callbacks=[ModelCheckpoint(folder, "{step}", every_n_train_steps=9)], **options)
        weights[f"{name}, resumed"] = train(second, resume=f"{folder}/step=9.ckpt", **options)
    return weights


def test_two_processes_that_share_a_gpu_over_gloo_give_the_weights_of_one():
    torch.testing.assert_close(on_gpus(2, every_strategy, share=True), on_gpus(1, every_strategy), rtol=0, atol=1e-8)


@needs_two
def test_several_gpus_over_nccl_give_the_weights_of_one():
    torch.testing.assert_close(on_gpus(GPUS, every_strategy), on_gpus(1, every_strategy), rtol=0, atol=1e-8)


def memory_of_a_save(layout, backend):
    model, extra = Classifier(width=200_000), []

    def save(trainer, *_):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        trainer.save_checkpoint("all.ckpt")
        extra.append(torch.cuda.max_memory_allocated() - before)

    strategy = dopt.LocalSGD(period=2, workers=24, process_group_backend=backend)
    train(strategy, model, max_steps=1, callbacks=[LambdaCallback(on_train_batch_end=save)], **layout)
    return extra[0] / sum(tensor.nbytes for tensor in model.state_dict().values())


@pytest.mark.parametrize("share", [True, pytest.param(False, marks=needs_two)], ids=["gloo", "nccl"])
def test_a_save_does_not_bring_all_workers_to_one_gpu(share):
    """The other process's 12 workers, with their momentum, would be 24 models."""
    assert on_gpus(2, memory_of_a_save, share) < 8
    assert len(dopt.load_workers("all.ckpt")) == 24


def lose_a_peer(layout, backend):
    def stall(trainer, *_):
        if (trainer.global_step, trainer.global_rank) == (5, 1):
            Path("stalled").write_text(str(time.time()))
            signal.raise_signal(signal.SIGSTOP)

    train("gossip", timeout=20, callbacks=[LambdaCallback(on_train_batch_start=stall)], **layout)


@needs_two
def test_a_stalled_peer_ends_the_other_under_nccl():
    """NCCL's watchdog may abort the process instead of raising."""
    with pytest.raises(
        (torch.multiprocessing.ProcessExitedException, torch.multiprocessing.ProcessRaisedException)
    ) as failure:
        on_gpus(2, lose_a_peer)
    assert failure.value.error_index == 0
    assert time.time() - float(Path("stalled").read_text()) < 180


def test_the_check_command_passes():
    assert subprocess.run([sys.executable, "-m", "lightning_dopt.check"]).returncode == 0


def conformance(layout, backend, **arguments):
    weights = {}
    for name, case in CASES.items():
        if case.strategy is not dopt.RandomSearch and "own_codec" not in name:  # those draw on the device
            module = Net(ADAM)
            fit(module, case(process_group_backend=backend, **arguments), loader(64), max_epochs=2, **layout)
            weights[name] = state_of(module)
    return weights


@pytest.mark.parametrize(("count", "share"), [(1, False), (2, True), pytest.param(2, False, marks=needs_two)])
def test_codecs_on_their_side_stream_and_all_other_cases_give_the_cpus_weights(count, share):
    expected = conformance({"accelerator": "cpu"}, None)
    for name, weights in on_gpus(count, conformance, share).items():
        torch.testing.assert_close(weights, expected[name], rtol=0, atol=max(1e-7, CASES[name].tolerance), msg=name)


def test_batched_workers_give_the_weights_of_taking_turns_on_a_cpu():
    expected = conformance({"accelerator": "cpu"}, None)
    for name, weights in on_gpus(1, partial(conformance, vectorize=True)).items():
        torch.testing.assert_close(weights, expected[name], rtol=0, atol=max(1e-7, CASES[name].tolerance), msg=name)


def syncs_in_steps(layout, backend):
    def start(trainer, *_):
        torch.cuda.set_sync_debug_mode("warn" if 4 <= trainer.global_step < 12 else "default")

    found = {}
    for name in ("allreduce", "gossip", "gossip_int8", "choco", "allreduce_top", "local_sgd", "diloco"):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            data, callbacks = loader(256, pin_memory=True), [LambdaCallback(on_train_batch_end=start)]
            fit(Net(), CASES[name](process_group_backend=backend), data, max_steps=13, callbacks=callbacks, **layout)
        found[name] = [f"{each.filename}:{each.lineno}" for each in caught if "synchroniz" in str(each.message)]
    return found


@pytest.mark.parametrize("count", [1, pytest.param(2, marks=needs_two)])
def test_cuda_itself_reports_no_sync_in_a_step(count):
    assert not any(on_gpus(count, syncs_in_steps).values())


def compiled(layout, backend):
    results = []
    for mode in (None, "default", "reduce-overhead"):
        module, monitor = Net().float(), dopt.ConsensusMonitor(1)
        module.body.requires_grad_(False)
        if mode:
            module.loss = torch.compile(module.loss, mode=mode)
        fit(module, dopt.DecentralizedSGD(workers=4), max_steps=6, callbacks=[monitor], **layout)
        results.append((state_of(module), [row["dopt/loss_spread"] for row in monitor.history]))
    return results


def test_compiled_code_and_cuda_graphs_give_the_eager_weights_and_losses():
    eager, *others = on_gpus(1, compiled)
    torch.testing.assert_close(others, [eager] * 2, rtol=1e-4, atol=1e-5)


class Recurrent(Net):
    def __init__(self, flattens):
        super().__init__()
        self.body, self.flattens = torch.nn.LSTM(1, 6, dtype=torch.float64), flattens

    def forward(self, inputs):
        if self.flattens:
            self.body.flatten_parameters()
        return self.head(self.body(inputs.T[..., None])[0][-1]).squeeze(1)


def recurrent(layout, backend):
    results = []
    for flattens, cudnn in [(False, False), (False, True), (True, True)]:
        results.append([])
        for name in ("allreduce", "gossip", "fedavg", "random_search"):
            with torch.backends.cudnn.flags(enabled=cudnn):
                fit(module := Recurrent(flattens), CASES[name](), max_epochs=2, **layout)
            results[-1].append(state_of(module))
    return results


def test_cudnns_rnns_train_as_the_plain_kernels_do():
    plain, *others = on_gpus(1, recurrent)
    torch.testing.assert_close(others, [plain] * 2, rtol=0, atol=1e-8)


def waiting(layout, backend):
    def dawdle(trainer, *_):
        time.sleep(0.05 * trainer.global_rank)

    monitor = dopt.TrafficMonitor()
    train(
        "gossip",
        max_steps=40,
        log_every_n_steps=5,
        callbacks=[LambdaCallback(on_train_batch_start=dawdle), monitor],
        **layout,
    )
    return monitor.history[-1]["dopt/wait_fraction"]


@needs_two
def test_the_wait_for_a_slow_peer_is_seen_under_nccl():
    assert on_gpus(2, waiting) > 0.1
