"""Real processes for tests, forked from the test's own so that they start in milliseconds."""

import multiprocessing
import os
import socket
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass
class Failure:
    """What a process raised. `kind` holds the names of the exception's classes."""

    kind: list[str]
    message: str
    trace: str = ""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _child(function, rank, count, port, result):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    try:
        outcome = function()
    except BaseException as error:
        outcome = Failure([kind.__name__ for kind in type(error).__mro__], str(error), traceback.format_exc())
    torch.save(outcome, result)


def on_processes(count, function, *, timeout=60, check=True):
    """Call `function()` in `count` processes that a `Trainer(devices=count)` joins up. Returns the results by rank.

    With `check=False` a process that raised gives a `Failure`, and one that was killed gives None.
    """
    context, port = multiprocessing.get_context("fork"), free_port()
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(rank)) for rank in range(count)]
        children = [context.Process(target=_child, args=(function, r, count, port, files[r])) for r in range(count)]
        deadline = time.monotonic() + timeout
        try:
            for child in children:
                child.start()
            for child in children:
                child.join(max(0, deadline - time.monotonic()))
            hung = [rank for rank, child in enumerate(children) if child.is_alive()]
        finally:
            for child in children:
                child.kill()
                child.join()
        results = [torch.load(file, weights_only=False) if file.exists() else None for file in files]
    traces = "\n".join(
        f"process {r}: {result.trace}" for r, result in enumerate(results) if isinstance(result, Failure)
    )
    assert not hung, f"processes {hung} still ran after {timeout} s\n{traces}"
    if check:
        assert not traces, traces
        assert all(child.exitcode == 0 for child in children), [child.exitcode for child in children]
    return results


def first_of(count, function, **options):
    """Process 0's result. One process means this one."""
    return function() if count == 1 else on_processes(count, function, **options)[0]
