"""The CUDA paths. Every run is in a fresh interpreter: a process that has used CUDA can't fork for other tests."""

import os
import signal
import tempfile
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

import lightning_dopt as dopt
from benchmarks.chaos import STRATEGIES, Classifier, train, trainer_for
from tests.support.processes import free_port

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
