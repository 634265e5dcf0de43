"""Train each family of strategies on this machine's devices, compare with a plain loop, and measure the link.

Run it alone, or under torchrun or srun with the arguments of your job. It exits with 1 if a result is wrong.
"""

import argparse
import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_dopt as dopt
from lightning_dopt.check import plain
from lightning_dopt.check.plain import BATCH, PERIOD, RATE, STEPS, WIDTH, Problem

TOLERANCE = 1e-9
_LINK_SECONDS = 1.0
_LARGEST_MESSAGE = 2**26


class _LeastSquares(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(WIDTH, dtype=torch.float64))

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        return (batch[0] @ self.weight - batch[1]).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=RATE)


class _Probe(pl.Callback):
    """Notes the random directions of a run, and its workers' own weights at the end."""

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step == trainer.max_steps:
            strategy = trainer.strategy
            assert isinstance(strategy, dopt.WorkerStrategy)
            world = strategy.world
            like = strategy.world.workers[0].weights
            self.workers = {worker.index: worker.weights.flatten().cpu() for worker in world.workers}
            self.directions = {}
            if isinstance(strategy, dopt.RandomSearch):
                for step, k in product(range(STEPS), range(world.members)):
                    generator = world.generator("direction", step, k, 0)
                    self.directions[step, k] = like.clone().normal_(generator).flatten().cpu()


def _cases(problem: Problem) -> Iterator[tuple[str, Callable[..., dopt.WorkerStrategy], Callable[[_Probe], Tensor]]]:
    """A name, the strategy, and its plain loop. That gives the consensus, or a row for each worker."""
    memory = dopt.EpisodicMemory(per_task=BATCH)
    past = (problem.inputs[:BATCH], -problem.targets[:BATCH])
    memory.tasks = [list(zip(*past, strict=True))]
    rounds: dict[str, Any] = {"period": PERIOD}
    diloco = partial(dopt.DiLoCo, delay=1, compression="int8", **rounds)
    yield "AllReduceSGD", dopt.AllReduceSGD, lambda _: plain.allreduce(problem)
    yield "DecentralizedSGD", dopt.DecentralizedSGD, lambda _: plain.gossip(problem)
    yield "ChocoSGD, int8", partial(dopt.ChocoSGD, compression="int8", gamma=0.5), lambda _: plain.choco(problem)
    yield "DiLoCo, int8, delayed", diloco, lambda _: plain.diloco(problem)
    yield "DiLoCo, the same offloaded", partial(diloco, offload=True), lambda _: plain.diloco(problem)
    yield "ElasticAveraging", partial(dopt.ElasticAveraging, **rounds), lambda _: plain.elastic(problem)
    yield "FedAvg", partial(dopt.FedAvg, local_steps=PERIOD), lambda _: plain.fedavg(problem)
    search = partial(dopt.RandomSearch, sigma=0.1)
    yield "RandomSearch", search, lambda probe: plain.random_search(problem, lambda *key: probe.directions[key])
    yield "AGEM", partial(dopt.AGEM, memory=memory), lambda _: plain.agem(problem, *past)


def _layout(accelerator: str, devices: int | None) -> dict[str, Any]:
    """Under a launcher, its processes. Alone, all the GPUs that there are."""
    accelerator = ("cuda" if torch.cuda.is_available() else "cpu") if accelerator == "auto" else accelerator
    if "LOCAL_WORLD_SIZE" in os.environ:
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        nodes = int(os.environ["WORLD_SIZE"]) // devices
    elif "SLURM_STEP_NUM_TASKS" in os.environ:
        nodes = int(os.environ["SLURM_STEP_NUM_NODES"])
        devices = int(os.environ["SLURM_STEP_NUM_TASKS"]) // nodes
    else:
        nodes = 1
        devices = devices or (torch.cuda.device_count() if accelerator == "cuda" else 1)
    return {"accelerator": accelerator, "devices": devices, "num_nodes": nodes}


def _error_of(strategy: dopt.WorkerStrategy, loop: Callable[[_Probe], Tensor], problem: Problem, layout: Any) -> float:
    """The largest difference from the plain loop, in any process."""
    module = _LeastSquares()
    probe = _Probe()
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    steps = STEPS // PERIOD if strategy.is_federated else STEPS
    trainer = pl.Trainer(strategy=strategy, max_steps=steps, callbacks=[probe], **layout | quiet)
    trainer.fit(module, DataLoader(TensorDataset(problem.inputs, problem.targets), BATCH))
    expected = loop(probe)
    weight = module.weight.detach().cpu()
    pairs = [(weight, expected)]
    if expected.dim() == 2:
        pairs = [(weight, expected.mean(0)), *((own, expected[k]) for k, own in probe.workers.items())]
    errors = torch.stack([(ours - theirs).abs().max() for ours, theirs in pairs]).nan_to_num(torch.inf)
    return float(strategy.all_gather(errors.max().to(strategy.root_device)).max())


def _link_rate(device: torch.device, stride: int) -> float:
    """Bits per second, while each process sends to the one ``stride`` further on. It is the slowest's."""
    rank = dist.get_rank()
    size = dist.get_world_size()
    count = 2**16
    where = torch.device("cpu") if dist.get_backend() == "gloo" else device
    while True:
        sent, received = torch.zeros(2, count, dtype=torch.uint8, device=where)
        ends = (dist.irecv, received, (rank - stride) % size), (dist.isend, sent, (rank + stride) % size)
        dist.all_reduce(seconds := torch.zeros(1, device=where))
        began = time.perf_counter() + seconds.item()  # reading it waits for the device
        for request in dist.batch_isend_irecv([dist.P2POp(*end) for end in ends]):
            request.wait()
        received[:1].item()
        dist.all_reduce(seconds.fill_(time.perf_counter() - began), op=dist.ReduceOp.MAX)
        # The first message also pays for the connection.
        if count >= _LARGEST_MESSAGE or (count > 2**16 and seconds.item() > _LINK_SECONDS / 2):
            return 8 * count * stride / seconds.item()
        count *= 4


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m lightning_dopt.check", description=__doc__)
    parser.add_argument("--accelerator", default="auto", help="as for the Trainer; by default cuda if there is any")
    parser.add_argument("--devices", type=partial(dopt.arguments.count, "devices"), help="without a launcher")
    parser.add_argument("--backend", help="gloo or nccl; by default the device's own")
    options = parser.parse_args(argv)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    layout = _layout(options.accelerator, options.devices)
    processes = layout["devices"] * layout["num_nodes"]
    problem = Problem(max(4, 2 * processes))
    wrong = 0
    common = {"workers": problem.workers, "partition": problem.shards, "seed": 0, "timeout": 120}
    for number, (name, kind, loop) in enumerate(_cases(problem)):
        strategy = kind(process_group_backend=options.backend, **common)
        error = _error_of(strategy, loop, problem, layout)
        say = partial(print, flush=True) if strategy.is_global_zero else lambda _: None
        device = strategy.root_device
        if number == 0:
            card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
            over = f" over {dist.get_backend()}" if processes > 1 else ""
            say(f"{problem.workers} workers on {processes} x {card}{over}, torch {torch.__version__}\n")
            say(f"{'Strategy':<28}{'Difference':>10}")
        wrong += error > TOLERANCE
        say(f"{name:<28}{error:>10.0e}  {'WRONG' if error > TOLERANCE else 'ok'}")
    if processes > 1:
        hosts = layout["num_nodes"] > 1
        rate = _link_rate(device, layout["devices"] if hosts else 1)
        say(f"\nLink between {'hosts' if hosts else 'the processes of this host'}: {rate / 1e6:,.0f} Mbit/s")
    say(f"\n{wrong} of the results differ from their plain loops." if wrong else "\nAll results are right.")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
