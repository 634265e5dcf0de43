"""Hosts on one Linux machine: a network namespace each, joined by a switch, with links of a chosen speed.

    with hosts(2, mbit=100) as (first, second):
        subprocess.run(first.command(["ip", "route"]))

It needs root and iproute2. The hosts reach each other and nothing else.
"""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

_CLONE_NEWNET = 0x40000000

# Waits for the end of its input, which comes however the owner ends, so that not even SIGKILL leaves anything behind.
_JANITOR = """
trap '' HUP INT TERM
read -r line
for name; do
    for pid in $(ip netns pids "$name"); do kill -KILL "$pid"; done
    ip netns delete "$name"
done
"""
_lifelines: list[IO[bytes]] = []


def _drop_lifelines() -> None:
    """A forked child must not keep a janitor waiting."""
    while _lifelines:
        _lifelines.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_lifelines)


def _run(command: str) -> str:
    done = subprocess.run(command.split(), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"`{command}` failed: {done.stderr.strip()}")
    return done.stdout


@dataclass(frozen=True)
class Host:
    """One namespace, with one link to the switch."""

    namespace: str
    address: str
    interface: str
    owner: int

    def command(self, argv: Sequence[str]) -> list[str]:
        """The command line that runs ``argv`` on this host."""
        return ["ip", "netns", "exec", self.namespace, *argv]

    def enter(self) -> None:
        """Move a forked process here, before it starts threads or opens sockets, and point gloo at the link."""
        if os.getpid() == self.owner:
            raise RuntimeError("Call `enter` in a forked process: whatever is on a host ends with it.")
        with open(f"/var/run/netns/{self.namespace}") as handle:
            if ctypes.CDLL(None, use_errno=True).setns(handle.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), f"Could not enter {self.namespace}")
        os.environ["GLOO_SOCKET_IFNAME"] = self.interface

    def bytes_sent(self) -> int:
        """The link's own count so far, with headers and acknowledgements."""
        [link] = json.loads(_run(f"ip -n {self.namespace} -json -statistics link show {self.interface}"))
        return link["stats64"]["tx"]["bytes"]

    def processes(self) -> list[int]:
        return [int(pid) for pid in _run(f"ip netns pids {self.namespace}").split()]

    def kill(self) -> None:
        """Kill every process on this host. Its peers see their connections close."""
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def unplug(self) -> None:
        """Cut the link. The peers see nothing, as after a loss of power."""
        _run(f"ip -n {self.namespace} link set {self.interface} down")


def missing_requirement(delays: bool = False) -> str | None:
    """Why hosts can't be made here, or None if they can."""
    if sys.platform != "linux":
        return "network namespaces need Linux"
    if not (shutil.which("ip") and shutil.which("tc")):
        return "network namespaces need iproute2 (`ip` and `tc`)"
    if delays and not (shutil.which("vde_switch") and shutil.which("wirefilter")):
        return "links with a delay need Debian's vde-switch and vde-wirefilter"
    if os.geteuid() != 0:
        return "network namespaces need root"
    probe = subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True)
    return "this container may not make network namespaces" if probe.returncode else None


def _plug_in(host: Host, switch: str, port: str, mbit: float | None, burst: int | None, queue_ms: int) -> None:
    _run(f"ip -n {switch} link add name {port} type veth peer name {host.interface} netns {host.namespace}")
    _run(f"ip -n {switch} link set dev {port} master switch up")
    _run(f"ip -n {host.namespace} address add {host.address}/24 dev {host.interface}")
    _run(f"ip -n {host.namespace} link set dev {host.interface} up")
    _run(f"ip -n {host.namespace} link set dev lo up")
    if mbit is not None:
        # The bucket holds a millisecond of traffic, or it misses the rate. It also holds one offloaded 64 kB segment:
        # else the kernel cuts each into packets, and the links alone keep two cores busy.
        burst = burst or max(70_000, round(mbit * 125))
        for namespace, device in ((host.namespace, host.interface), (switch, port)):
            shape = f"rate {mbit}mbit burst {burst} latency {queue_ms}ms"
            _run(f"tc -n {namespace} qdisc add dev {device} root tbf {shape}")


def _delay(switch: str, port: str, milliseconds: float, folder: str) -> "subprocess.Popen[bytes]":
    """The port's packets go through two taps and wirefilter, which unlike netem needs nothing of the kernel."""
    near, far, bridge, socket = f"{port}a", f"{port}b", f"{port}br", f"{folder}/{port}"
    _run(f"ip -n {switch} link add name {bridge} up type bridge")
    for tap, master in ((near, bridge), (far, "switch")):
        _run(f"ip -n {switch} tuntap add dev {tap} mode tap")
        _run(f"ip -n {switch} link set dev {tap} master {master} txqueuelen 5000 up")
    _run(f"ip -n {switch} link set dev {port} master {bridge}")
    script = f"vde_switch --daemon --hub --tap {near} --sock {socket}"
    script += f" && sleep infinity | wirefilter -v {socket}:tap://{far} -d {milliseconds}"
    quiet = subprocess.DEVNULL
    return subprocess.Popen(
        ["ip", "netns", "exec", switch, "sh", "-c", script], stdin=quiet, stdout=quiet, stderr=quiet
    )


@contextlib.contextmanager
def hosts(
    count: int,
    mbit: float | Sequence[float | None] | None = None,
    burst: int | None = None,
    queue_ms: int = 400,
    delay_ms: float | Sequence[float] = 0,
) -> Iterator[list[Host]]:
    """``count`` hosts whose links carry ``mbit`` Mbit/s each way (None: no limit).

    ``burst`` is the bytes in a link's token bucket, and ``queue_ms`` the longest that a packet waits for it.
    ``delay_ms`` is added in each direction of each link. It and ``mbit`` may have a value for each host.

    The hosts and all processes on them are removed when the block ends, or when this process does.
    """
    rates = mbit if isinstance(mbit, Sequence) else [mbit] * count
    delays = delay_ms if isinstance(delay_ms, Sequence) else [delay_ms] * count
    if not 1 <= count <= 254 or not all(rate is None or rate > 0 for rate in rates):
        raise ValueError(f"`hosts` needs 1 to 254 hosts and a positive speed, got count={count}, mbit={mbit}.")
    if reason := missing_requirement(any(delays)):
        raise RuntimeError(f"Can't make hosts: {reason}.")
    owner = os.getpid()
    prefix = f"dopt-{owner}-{uuid.uuid4().hex[:6]}"
    switch = f"{prefix}-switch"
    made = [Host(f"{prefix}-{index}", f"10.77.0.{index + 1}", "eth0", owner) for index in range(count)]
    names = [*(host.namespace for host in made), switch]
    janitor = subprocess.Popen(
        ["sh", "-c", _JANITOR, "janitor", *names],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert janitor.stdin is not None
    _lifelines.append(janitor.stdin)
    folder = tempfile.TemporaryDirectory()
    filters = []
    try:
        for name in names:
            _run(f"ip netns add {name}")
        _run(f"ip -n {switch} link add name switch up type bridge")
        for index, host in enumerate(made):
            _plug_in(host, switch, f"port{index}", rates[index], burst, queue_ms)
            if delays[index]:
                filters.append(_delay(switch, f"port{index}", delays[index], folder.name))
        time.sleep(0.5 * bool(filters))
        yield made
    finally:
        if os.getpid() == owner:
            _lifelines.remove(janitor.stdin)
            janitor.communicate(b"\n")
            for process in filters:
                process.wait()
            folder.cleanup()
