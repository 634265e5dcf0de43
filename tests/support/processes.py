"""Real processes for tests, forked from the test's own so that they start in milliseconds.

Tests with the marker `shares_processes` take turns on processes that were forked once. Those get the function, the
folder, the environment, and torch's random state and dtype, and nothing else that the test has changed. So such a test
must not patch anything but through `monkeypatch`, which gives it processes of its own, nor share a variable by
`nonlocal`.
"""

import multiprocessing
import os
import socket
import tempfile
import time
import traceback
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from tests.support.pool import Pool

_pools = {}
_sharer = None
"""The id of the process whose test may share, which a process that it forks may not."""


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


@contextmanager
def sharing():
    global _sharer
    _sharer = os.getpid()
    try:
        yield
    finally:
        _sharer = None


def close_pools():
    while _pools:
        _pools.popitem()[1].close()


def _outcome_of(function, folder, random_state, dtype, environment):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    torch.set_rng_state(random_state)
    torch.set_default_dtype(dtype)
    try:
        return function()
    except BaseException as error:
        return Failure([kind.__name__ for kind in type(error).__mro__], str(error), traceback.format_exc())


def _on_own_processes(calls, timeout):
    """The results of those that end in time, by rank, and the exit codes."""

    def save_outcome(call, file):
        torch.save(call(), file)

    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(rank)) for rank in range(len(calls))]
        children = [context.Process(target=save_outcome, args=pair) for pair in zip(calls, files, strict=True)]
        deadline = time.monotonic() + timeout
        try:
            for child in children:
                child.start()
            for child in children:
                child.join(max(0, deadline - time.monotonic()))
            ended = {rank: files[rank] for rank, child in enumerate(children) if not child.is_alive()}
        finally:
            for child in children:
                child.kill()
                child.join()
        results = {
            rank: torch.load(file, weights_only=False) if file.exists() else None for rank, file in ended.items()
        }
    return results, [child.exitcode for child in children]


def _on_shared_processes(calls, timeout, kind):
    """After any failure the processes are ended, so that it can't spread to another test."""
    key = len(calls), kind
    pool = _pools.pop(key, None) or Pool(len(calls))
    results = {}
    try:
        results = pool.call(calls, timeout)
    finally:
        if pool.clean and len(results) == len(calls) and not _traces(results):
            _pools[key] = pool
        else:
            pool.close()
    return results


def _traces(results):
    failures = {rank: result for rank, result in results.items() if isinstance(result, Failure)}
    return "\n".join(f"process {rank}: {failure.trace}" for rank, failure in failures.items())


def on_processes(count, function, *, timeout=60, check=True, kind="plain"):
    """Call `function()` in `count` processes that a `Trainer(devices=count)` joins up. Returns the results by rank.

    With `check=False` a process that raised gives a `Failure`, and one that was killed gives None. Only functions of
    one `kind` share processes.
    """
    job = dict(os.environ, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), WORLD_SIZE=str(count))
    call = partial(_outcome_of, function, os.getcwd(), torch.get_rng_state(), torch.get_default_dtype())
    calls = [partial(call, job | {"LOCAL_RANK": str(rank)}) for rank in range(count)]
    if check and _sharer == os.getpid():
        results, exit_codes = _on_shared_processes(calls, timeout, kind), []
    else:
        results, exit_codes = _on_own_processes(calls, timeout)
    hung = [rank for rank in range(count) if rank not in results]
    assert not hung, f"processes {hung} still ran after {timeout} s\n{_traces(results)}"
    if check:
        assert not _traces(results), _traces(results)
        assert not any(exit_codes), exit_codes
    return list(results.values())


def first_of(count, function, **options):
    """Process 0's result. One process means this one."""
    return function() if count == 1 else on_processes(count, function, **options)[0]
