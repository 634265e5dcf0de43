"""Contenders in forked processes, timed lap by lap.

A contender is a function that trains without end and calls ``clock.tick()`` after every step.
"""

import contextlib
import ctypes
import logging
import multiprocessing
import os
import socket
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.hosts import Host

PATIENCE = 600  # seconds for one lap


@dataclass
class Lap:
    """Some steps of one process, or of the slowest process of a job. Memory is in bytes, since the job's start."""

    began: float
    ended: float
    cpu_seconds: float
    bytes_sent: float
    peak: int
    growth: int
    weights: np.ndarray | None

    @property
    def seconds(self) -> float:
        return self.ended - self.began


def _memory() -> dict[str, int]:
    lines = Path("/proc/self/status").read_text().splitlines()
    return {line.split(":")[0]: int(line.split()[1]) * 1024 for line in lines if line.endswith("kB")}


def _level_the_heap() -> None:
    """Start every contender without its parent's free memory or peak, and let it keep what it frees.

    Otherwise glibc makes one process fault its activations in at every step and spares another, by chance.
    """
    libc, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    libc.mallopt(trim_threshold, 2**30)
    libc.mallopt(mmap_threshold, 2**25)


class Clock:
    """A process's place in its job, and its line to the parent."""

    def __init__(self, job: "Job", rank: int, line: Connection) -> None:
        self.rank, self.size, self.accelerator = rank, job.size, job.accelerator
        self.device, self.backend = torch.device("cpu"), "gloo"
        if job.accelerator == "gpu":
            self.device = torch.device("cuda", rank % torch.cuda.device_count())
            self.backend = "nccl" if job.size <= torch.cuda.device_count() else "gloo"
            torch.cuda.set_device(self.device)
        self._job, self._line, self._steps = job, line, 0
        self._own_at_start = _memory()["RssAnon"]
        self._start_lap()

    def _bytes_sent(self) -> int:
        """As ``Host.bytes_sent``, but from the inside, where it takes microseconds."""
        if not self._job.hosts:
            return 0
        table = Path("/proc/self/net/dev").read_text()
        return int(table.split(f"{self._job.hosts[self.rank].interface}:")[1].split()[8])

    def _start_lap(self) -> None:
        self._bytes, self._cpu, self._began = self._bytes_sent(), time.process_time(), time.monotonic()

    def tick(self, model: nn.Module | None = None) -> None:
        self._steps += 1
        if self._steps < self._job.warmup or (self._steps - self._job.warmup) % self._job.steps:
            return
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        ended, cpu_seconds, sent = time.monotonic(), time.process_time() - self._cpu, self._bytes_sent()
        if self.device.type == "cuda":
            peak = growth = torch.cuda.max_memory_allocated()
        else:
            memory = _memory()
            peak = memory["VmHWM"]
            growth = peak - memory["RssFile"] - self._own_at_start  # libraries' code is no part of it
        weights = None
        if self._job.weights and model is not None:
            weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu().numpy()
        self._line.send(Lap(self._began, ended, cpu_seconds, sent - self._bytes, peak, growth, weights))
        if self._job.pause:
            self._line.recv()
            self._start_lap()
        else:
            self._bytes, self._cpu, self._began = sent, self._cpu + cpu_seconds, ended


Contender = Callable[[Clock], None]


@dataclass
class Job:
    """One contender on ``size`` processes: on ``hosts`` if there are any, else on loopback.

    Entering it runs ``warmup`` steps, and each ``lap`` is ``steps`` more. With ``pause``, the processes stand still
    between laps. With ``weights``, a lap carries the mean of their weights.
    """

    contender: Contender
    accelerator: str
    steps: int
    warmup: int = 3
    size: int = 1
    hosts: Sequence[Host] = ()
    pause: bool = True
    weights: bool = False

    def __enter__(self) -> "Job":
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        context = multiprocessing.get_context("fork")
        self._lines: list[Connection] = []
        self._processes = []
        try:
            for rank in range(self.size):
                ours, theirs = context.Pipe()
                self._lines.append(ours)
                process = context.Process(target=self._run, args=(rank, port, theirs), daemon=True)
                process.start()
                self._processes.append(process)
                theirs.close()
            self._collect()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: Any) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        for line in self._lines:
            line.close()

    def _run(self, rank: int, port: int, line: Connection) -> None:
        for parents in self._lines:
            parents.close()
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK="0", GLOO_SOCKET_IFNAME="lo")
        os.environ.update(NODE_RANK=str(rank), WORLD_SIZE=str(self.size))
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115 - for the life of the process
        try:
            if self.hosts:
                self.hosts[rank].enter()
                os.environ.update(MASTER_ADDR=self.hosts[0].address, NCCL_SOCKET_IFNAME=self.hosts[rank].interface)
                os.environ.update(NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1", NCCL_IB_DISABLE="1")  # use the link
            _level_the_heap()
            torch.manual_seed(0)
            self.contender(Clock(self, rank, line))
            line.send("The contender stopped training.")
        except Exception:
            with contextlib.suppress(OSError):
                line.send(traceback.format_exc())

    def _collect(self) -> Lap:
        laps: list[Lap] = []
        waiting = list(self._lines)
        while waiting:
            if not (ready := wait(waiting, PATIENCE)):
                raise RuntimeError(f"A lap took more than {PATIENCE} s.")
            for line in [line for line in waiting if line in ready]:
                waiting.remove(line)
                try:
                    message = line.recv()
                except EOFError:
                    message = "It was killed, perhaps for lack of memory."
                if isinstance(message, str):
                    raise RuntimeError(f"Process {self._lines.index(line)} failed. {message}")
                laps.append(message)
        return Lap(
            began=max(lap.began for lap in laps),
            ended=max(lap.ended for lap in laps),
            cpu_seconds=max(lap.cpu_seconds for lap in laps),
            bytes_sent=sum(lap.bytes_sent for lap in laps) / len(laps),
            peak=max(lap.peak for lap in laps),
            growth=max(lap.growth for lap in laps),
            weights=np.mean([lap.weights for lap in laps], axis=0) if self.weights else None,
        )

    def lap(self) -> Lap:
        for line in self._lines if self.pause else ():
            line.send(None)
        return self._collect()


def row_of(case: str, method: str, steps: int, laps: Sequence[Lap], cpu_time: bool = False) -> dict[str, Any]:
    return {
        "case": case,
        "method": method,
        "ms": [1e3 * (lap.cpu_seconds if cpu_time else lap.seconds) / steps for lap in laps],
        "bytes": [lap.bytes_sent / steps for lap in laps],
        "peak_mb": laps[-1].peak / 1e6,
        "growth_mb": laps[-1].growth / 1e6,
    }


def take_turns(case: str, jobs: Mapping[str, Job], repeats: int, cpu_time: bool = False) -> list[dict[str, Any]]:
    """A row for each job. They run one lap each in turn, so that a drift of the machine meets all alike."""
    laps: dict[str, list[Lap]] = {name: [] for name in jobs}
    with contextlib.ExitStack() as stack:
        for job in jobs.values():
            stack.enter_context(job)
        for _ in range(repeats):
            for name, job in jobs.items():
                laps[name].append(job.lap())
    return [row_of(case, name, job.steps, laps[name], cpu_time) for name, job in jobs.items()]
