import functools
import gc
import importlib.metadata
import logging
import os
from contextlib import nullcontext

os.environ["OMP_NUM_THREADS"] = "1"  # a process that has used OpenMP's threads can't fork
os.environ.setdefault("MPLBACKEND", "Agg")

import lightning.pytorch  # loaded once, so that forked processes start at once
import pytest
import torch
from lightning.fabric.utilities import registry

from tests.support import processes

torch.set_num_threads(1)  # pytest's warning filters have loaded torch before the variable was set
if hasattr(os, "SCHED_BATCH"):
    # Or gloo's thread takes the core from one that holds its lock, and spins until it has to give the core back.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
gc.set_threshold(20_000)
# Or every Trainer, and every process that joins a group, reads all installed packages.
registry.entry_points = importlib.metadata.entry_points = functools.cache(importlib.metadata.entry_points)
importlib.metadata.entry_points(group="torch.distributed.backends")
if not torch.cuda.device_count():
    # Or every Trainer looks for a driver, and every seed is kept with a formatted stack for devices that never come.
    torch.cuda.device_count = functools.cache(torch.cuda.device_count)
    torch.manual_seed = lambda seed: torch.default_generator.manual_seed(int(seed))

if torch.__version__ < "2.14":
    collect_ignore = ["device"]  # the stand-in rests on experimental parts of that release

PATCHING = {"monkeypatch", "caplog", "capsys", "capfd"}


@pytest.fixture(autouse=True)
def isolated(request, tmp_path):
    """Each test has its own folder and seed, and leaves the environment as it was."""
    marker = request.node.get_closest_marker("shares_processes")
    shares = marker and not PATCHING & set(request.fixturenames)
    environment = dict(os.environ)
    torch.manual_seed(0)
    logging.getLogger("lightning.pytorch").propagate = True
    with pytest.MonkeyPatch.context() as patch, processes.sharing() if shares else nullcontext():
        patch.chdir(tmp_path)
        yield
    os.environ.clear()
    os.environ.update(environment)


def pytest_sessionfinish():
    processes.close_pools()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    gc.freeze()  # or every collection walks all that was imported, and in a forked process copies it
    for item in items:
        if item.get_closest_marker("gpu") and torch.cuda.device_count() == 0:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.get_closest_marker("lightning_2_6") and lightning.__version__.startswith("2.5."):
            item.add_marker(pytest.mark.skip(reason="needs Lightning 2.6"))
        arguments = item.callspec.params if hasattr(item, "callspec") else {}
        if arguments.get("processes", 1) != 1 or arguments.get("devices", 1) != 1:
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    may_skip = item.get_closest_marker("gpu") or item.get_closest_marker("lightning_2_6")
    if report.skipped and os.environ.get("CI") and not may_skip:
        report.outcome, report.longrepr = "failed", f"In CI this test must not skip: {report.longrepr}"
    return report
