"""`python -m lightning_dopt.check`."""

import contextlib
import io
import os
import re
import subprocess
import sys

import pytest
import torch

import lightning_dopt as dopt
from benchmarks.chaos import run
from benchmarks.hosts import hosts
from lightning_dopt.check.__main__ import main
from tests.cluster.runs import needs_hosts
from tests.support.processes import on_processes


def check():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return main(["--accelerator", "cpu"]), output.getvalue()


def test_alone_it_finds_every_family_right():
    done = subprocess.run([sys.executable, "-m", "lightning_dopt.check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r" ok$", done.stdout, re.MULTILINE)) == 9


@pytest.mark.parametrize("value", [1e-6, torch.nan])
def test_a_wrong_result_in_any_process_is_shown_and_fails_all(value):
    def faulty():
        os.environ["LOCAL_WORLD_SIZE"] = "2"
        if os.environ["LOCAL_RANK"] == "1":
            dopt.ElasticAveraging.consensus = lambda self: self._centre + value
        return check()

    (first, table), (second, nothing) = on_processes(2, faulty)
    assert (first, second, nothing) == (1, 1, "")
    assert re.findall(r"^(\w+) .* WRONG$", table, re.MULTILINE) == ["ElasticAveraging"]


@needs_hosts
def test_on_two_hosts_it_measures_their_link():
    def as_under_torchrun(rank):
        network[rank].enter()
        os.environ.update(MASTER_ADDR=network[0].address, LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", WORLD_SIZE="2")
        os.environ.update(RANK=str(rank), GROUP_RANK=str(rank), TORCHELASTIC_RUN_ID="check")
        return check()

    with hosts(2, mbit=20) as network:
        (status, table), _ = run(2, as_under_torchrun)
    assert status == 0
    assert 2 < float(re.search(r"Link between hosts: (\d+) Mbit/s", table)[1]) <= 21
