"""Signal one process of a run at a random moment, and check that it costs only a restart.

    python benchmarks/chaos.py --rounds 30

A round passes if the other processes end in time and for the right reason, no process is left, every checkpoint
loads, and a resume on a random number of processes ends at the unbroken run's weights. It needs Linux.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # before torch loads: a process that has used OpenMP's threads can't fork

import argparse
import contextlib
import logging
import multiprocessing
import random
import shutil
import signal
import socket
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_dopt as dopt

WORKERS, PROCESSES, STEPS = 6, 3, 24
STALL_TIMEOUT, GRACE = 6, 10
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGSTOP)
STRATEGIES: dict[str, Callable[..., Any]] = {
    "allreduce": dopt.AllReduceSGD,
    "gossip": partial(dopt.DecentralizedSGD, "one_peer"),
    "gossip_groups": partial(dopt.DecentralizedSGD, "ring", group_size=3),
    "local_sgd": partial(dopt.LocalSGD, period=4, delay=2),
    "diloco": partial(dopt.DiLoCo, period=4),
    "elastic": partial(dopt.ElasticAveraging, period=4),
    "parle": partial(dopt.Parle, period=4),
    "fedavg": partial(dopt.FedAvg, workers_per_round=4, local_steps=2),
    "random_search": dopt.RandomSearch,
    "gem": lambda **options: dopt.GEM(memory=dopt.EpisodicMemory(per_task=12), epochs_per_task=1, **options),
    "agem": lambda **options: dopt.AGEM(memory=dopt.EpisodicMemory(per_task=12), epochs_per_task=1, **options),
}
_FORK = multiprocessing.get_context("fork")


class Classifier(pl.LightningModule):
    """Small, but with all that a resume must get right: shuffling, dropout, buffers, momentum and a schedule."""

    def __init__(self, width: int = 16, loader_processes: int = 0) -> None:
        super().__init__()
        self.loader_processes = loader_processes
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            hidden = nn.Linear(8, width, bias=False), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(0.2)
            self.net = nn.Sequential(*hidden, nn.Linear(width, 3))

    def train_dataloader(self) -> DataLoader:
        task = self.current_epoch if self.trainer.reload_dataloaders_every_n_epochs else 0
        inputs = torch.randn(120, 8, generator=torch.Generator().manual_seed(task), dtype=torch.float32)
        data = TensorDataset(inputs, inputs.roll(task, 1)[:, :3].argmax(1))
        return DataLoader(data, batch_size=4, shuffle=True, num_workers=self.loader_processes)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98), "interval": "step"}]


def trainer_for(strategy: Any, **options: Any) -> pl.Trainer:
    """A quiet float64 Trainer on the processes of this node. ``strategy`` may be a name from ``STRATEGIES``."""
    if isinstance(strategy, str):
        strategy = STRATEGIES[strategy](workers=WORKERS, seed=0, timeout=options.pop("timeout", 60))
    defaults = {
        "accelerator": "cpu",
        "devices": int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        "precision": "64-true",
        "max_steps": STEPS,
        "reload_dataloaders_every_n_epochs": int(isinstance(strategy, dopt.GEM | dopt.AGEM)),
        "logger": False,
        "enable_checkpointing": any(isinstance(callback, ModelCheckpoint) for callback in options.get("callbacks", ())),
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return pl.Trainer(strategy=strategy, **defaults | options)


def train(strategy: Any, model: pl.LightningModule | None = None, resume: Any = None, **options: Any) -> Tensor:
    """Fit, and return the consensus as one vector."""
    model = model or Classifier()
    trainer_for(strategy, **options).fit(model, ckpt_path=resume)
    return torch.cat([tensor.double().flatten().cpu() for tensor in model.state_dict().values()])


def _unused_port() -> int:
    """From below the range that the kernel hands out, so that no other connection takes it before it is used."""
    while True:
        port = random.SystemRandom().randrange(10_000, 32_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


@dataclass
class Outcome:
    """How a process ended: with a value, with an exception, or killed (neither). ``at`` is on the monotonic clock."""

    value: Any = None
    error: type[BaseException] | None = None
    message: str = ""
    trace: str = ""
    at: float = 0.0

    def raised(self, kind: type[BaseException]) -> bool:
        return self.error is not None and issubclass(self.error, kind)


class Job(contextlib.AbstractContextManager):
    """``function(rank)`` in ``count`` forked processes, which a Trainer joins up. They can be signalled one by one."""

    def __init__(self, count: int, function: Callable[[int], Any]) -> None:
        self._folder = Path(tempfile.mkdtemp())
        environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": _unused_port(), "LOCAL_WORLD_SIZE": count}
        self.processes = [_FORK.Process(target=self._run, args=(function, r, environment)) for r in range(count)]
        for process in self.processes:
            process.start()

    def _run(self, function: Callable[[int], Any], rank: int, environment: dict[str, Any]) -> None:
        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it for background jobs
        os.environ.update({name: str(value) for name, value in environment.items()}, LOCAL_RANK=str(rank))
        try:
            outcome = Outcome(function(rank))
        except BaseException as error:
            outcome = Outcome(None, type(error), str(error), traceback.format_exc())
        outcome.at = time.monotonic()
        torch.save(outcome, self._folder / str(rank))

    def wait(self, ranks: Iterable[int] | None = None, seconds: float = 90) -> list[Outcome]:
        ranks = list(range(len(self.processes)) if ranks is None else ranks)
        if not wait_until(lambda: not any(self.processes[rank].is_alive() for rank in ranks), seconds):
            hung = [rank for rank in ranks if self.processes[rank].is_alive()]
            raise AssertionError(f"processes {hung} still run after {seconds} s")
        files = [self._folder / str(rank) for rank in ranks]
        return [torch.load(file, weights_only=False) if file.exists() else Outcome() for file in files]

    def values(self) -> list[Any]:
        """What every process returned. It is an error if one did not."""
        outcomes = self.wait()
        assert not any(outcome.error for outcome in outcomes), "\n".join(outcome.trace for outcome in outcomes)
        assert not any(codes := [process.exitcode for process in self.processes]), f"exit codes {codes}"
        return [outcome.value for outcome in outcomes]

    def left(self) -> list[int]:
        """The live processes of this job, and those that they started."""
        groups, found = {str(process.pid) for process in self.processes}, []
        for file in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                state, _, group, *_ = file.read_text().rpartition(")")[2].split()
                if group in groups and state != "Z":
                    found.append(int(file.parent.name))
        return found

    def __exit__(self, *_: object) -> None:
        for pid in self.left():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for process in self.processes:
            process.kill()
            process.join()
        shutil.rmtree(self._folder)


def run(count: int, function: Callable[[int], Any]) -> list[Any]:
    with Job(count, function) as job:
        return job.values()


def wait_until(condition: Callable[[], Any], seconds: float, every: float = 0.005) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(every)
    return True


def checkpoints(folder: Path, **options: Any) -> ModelCheckpoint:
    return ModelCheckpoint(
        folder, every_n_train_steps=3, save_top_k=-1, save_last=True, save_on_exception=True, **options
    )


def interrupt(name: str, sent: signal.Signals, chance: random.Random, folder: Path) -> float:
    """Start a run and signal one of its processes. Returns the seconds until the others had ended."""
    victim, step = chance.randrange(PROCESSES), chance.randrange(4, STEPS - 8)
    model = Classifier(loader_processes=chance.choice([0, 0, 1]))
    timeout = STALL_TIMEOUT if sent == signal.SIGSTOP else 60
    reached, signalled = _FORK.RawValue("i", 0), _FORK.RawValue("b", False)

    def report(trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_rank == victim:
            reached.value = trainer.global_step
            if trainer.global_step >= STEPS - 6:  # on a busy machine the run could end before the signal
                wait_until(lambda: signalled.value, 60)

    callbacks = [checkpoints(folder), LambdaCallback(on_train_batch_start=report)]
    with Job(PROCESSES, lambda _: train(name, model, timeout=timeout, callbacks=callbacks)) as job:
        wait_until(lambda: reached.value >= step or not job.processes[victim].is_alive(), 60)
        assert reached.value >= step, job.wait([victim])[0].trace
        time.sleep(chance.uniform(0, 0.03))
        os.kill(job.processes[victim].pid, sent)
        began, signalled.value = time.monotonic(), True
        others = job.wait(set(range(PROCESSES)) - {victim}, GRACE + (timeout if sent == signal.SIGSTOP else 0))
        seconds = time.monotonic() - began
        for outcome in others:
            expected = SIGTERMException if sent == signal.SIGTERM else RuntimeError
            assert outcome.raised(expected), f"expected {expected.__name__}, got {outcome.trace or 'no error'}"
        if sent == signal.SIGSTOP:
            job.processes[victim].kill()
        assert wait_until(lambda: not job.left(), GRACE, every=0.05), f"processes {job.left()} were left"
    return seconds


def play(name: str, sent: signal.Signals, seed: int) -> tuple[float, float]:
    """One round. Returns the seconds until the others had ended, and how far the resume is from the unbroken run."""
    chance = random.Random(seed)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        seconds = interrupt(name, sent, chance, folder)
        for file in folder.glob("*.ckpt"):
            Classifier().load_state_dict(torch.load(file, weights_only=True)["state_dict"])
        resumed = run(chance.randint(1, PROCESSES), lambda _: train(name, resume=folder / "last.ckpt"))[0]
    distance = (resumed - run(1, lambda _: train(name))[0]).abs().max().item()
    assert distance < 1e-9, f"the resumed run is {distance:.1e} from the unbroken one"
    return seconds, distance


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0, help="of the first round; 44 in a row cover every pairing")
    arguments = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")

    results: dict[str, list[tuple[float, float]]] = {}
    for seed in range(arguments.seed, arguments.seed + arguments.rounds):
        name, sent = list(STRATEGIES)[seed % len(STRATEGIES)], SIGNALS[seed % len(SIGNALS)]
        try:
            seconds, distance = play(name, sent, seed)
            results.setdefault(sent.name, []).append((seconds, distance))
            verdict = f"the others ended in {seconds:4.1f} s, the resume is off by {distance:.0e}"
        except AssertionError as error:
            verdict = f"FAILED: {error}"
        print(f"{seed:3} {name:14} {sent.name:8} {verdict}", flush=True)
    for sent_name, rounds in results.items():
        seconds, distance = map(max, zip(*rounds, strict=True))
        print(f"{sent_name}: {len(rounds)} rounds, at worst {seconds:.1f} s and {distance:.0e}")
    passed = sum(map(len, results.values()))
    print(f"{passed} of {arguments.rounds} rounds passed")
    raise SystemExit(passed < arguments.rounds)


if __name__ == "__main__":
    main()
