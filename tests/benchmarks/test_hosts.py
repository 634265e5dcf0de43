"""The hosts that the other tests and the benchmarks stand on."""

import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

from benchmarks.chaos import Job, run, wait_until
from benchmarks.hosts import hosts
from tests.cluster.runs import needs_hosts

pytestmark = needs_hosts


def namespaces_of(pid):
    return list(Path("/var/run/netns").glob(f"dopt-{pid}-*"))


def test_a_link_counts_its_bytes_and_is_no_faster_than_asked():
    def transfer(rank):
        network[rank].enter()
        if rank == 0:
            with socket.create_server((network[0].address, 5000)) as server:
                Path("listening").touch()
                return len(server.accept()[0].makefile("rb").read())
        assert wait_until(Path("listening").exists, 30)
        with socket.create_connection((network[0].address, 5000)) as connection:
            connection.sendall(bytes(1_000_000))

    with hosts(2, mbit=16) as network:
        began = time.monotonic()
        assert run(2, transfer)[0] == 1_000_000
        assert time.monotonic() - began > 0.48
        assert 1_000_000 < network[1].bytes_sent() < 1_200_000
        assert network[0].bytes_sent() < 100_000


def test_an_error_removes_the_hosts_and_their_processes():
    with pytest.raises(KeyError), hosts(2) as network:
        sleeper = subprocess.Popen(network[1].command(["sleep", "60"]))
        assert wait_until(lambda: network[1].processes() == [sleeper.pid], 30)
        assert len(namespaces_of(os.getpid())) == 3
        raise KeyError
    assert sleeper.wait(10) == -signal.SIGKILL
    assert namespaces_of(os.getpid()) == []


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_owner_removes_the_hosts(sent):
    def own(_):
        with hosts(2) as network:
            if os.fork() == 0:
                network[0].enter()
                Path("entered").touch()
            time.sleep(60)

    with Job(1, own) as job:
        owner = job.processes[0].pid
        assert wait_until(Path("entered").exists, 30) and namespaces_of(owner)
        os.kill(owner, sent)
        assert wait_until(lambda: not namespaces_of(owner) and not job.left(), 20, every=0.05)
