"""A real S3 server on this machine, and a line to it that can be made to fail."""

import contextlib
import ctypes
import multiprocessing
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import fsspec

BUCKET = "runs"
_KEY, _SECRET = "local-key", "local-secret-value"


def _program() -> str | None:
    return shutil.which("weed") or shutil.which("weed", path=os.path.join(sys.prefix, "seaweedfs", "bin"))


def missing_requirement() -> str | None:
    """Why there can be no server here, or None if there can."""
    return None if _program() else "the S3 server needs SeaweedFS, which `make test` installs if it finds micromamba"


def _free_ports(count: int) -> list[int]:
    """Below those that the kernel hands out to connections."""
    ports: list[int] = []
    port = 10_000 + os.getpid() * 16 % 20_000
    while len(ports) < count:
        port += 1
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            ports.append(port)
    return ports


def end_with_parent() -> None:
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG


def options_for(address: str, port: int) -> dict[str, Any]:
    return {
        "key": _KEY,
        "secret": _SECRET,
        "endpoint_url": f"http://{address}:{port}",
        "client_kwargs": {"region_name": "us-east-1"},
    }


def _make_bucket(address: str, port: int, enter: Callable[[], None] | None) -> None:
    if enter is not None:
        enter()
    deadline = time.monotonic() + 90
    while True:
        try:
            socket.create_connection((address, port), 1).close()
            system = fsspec.filesystem("s3", skip_instance_cache=True, **options_for(address, port))
            system.makedirs(BUCKET, exist_ok=True)
            system.pipe_file(f"{BUCKET}/ready", b"yes" * 10_000)
            return
        except Exception:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


@contextlib.contextmanager
def server(
    address: str = "127.0.0.1", prefix: Sequence[str] = (), enter: Callable[[], None] | None = None
) -> Iterator[int]:
    """Gives its port. To run it on one of ``hosts``, pass that host's address, command and ``enter``."""
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = _free_ports(len(names))
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"-dir={folder}", f"-ip={address}", f"-ip.bind={address}", "-s3", "-s3.port.iceberg=0"]
        flags += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
        flags += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=40"]
        flags += ["-master.electionTimeout=1s"]  # which a lone master sits out before it serves
        flags += [f"-{part}.localSocket={folder}/{part}.sock" for part in ("s3", "filer")]
        process = subprocess.Popen(
            [*prefix, _program() or "weed", "server", *flags],
            env=os.environ | {"AWS_ACCESS_KEY_ID": _KEY, "AWS_SECRET_ACCESS_KEY": _SECRET},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            preexec_fn=end_with_parent,
        )
        try:
            # In a process of its own, since s3fs starts a thread, and this one is going to fork.
            maker = multiprocessing.get_context("fork").Process(target=_make_bucket, args=(address, ports[0], enter))
            maker.start()
            maker.join()
            if maker.exitcode:
                raise RuntimeError("SeaweedFS did not start.")
            yield ports[0]
        finally:
            process.kill()
            process.wait()


class Line:
    """Passes connections on to a server on loopback, as a context. Its ``state`` says how.

    When it is "cut" nothing gets through, when the server is "away" connections are closed, and with "errors" every
    request is answered with 503. When it is "torn", the server gets the headers of an upload and then the line's end.
    """

    STATES = ("up", "cut", "away", "errors", "torn")

    def __init__(self, target: int) -> None:
        self._target = target
        self._state = multiprocessing.get_context("fork").RawValue("i", 0)

    def set(self, state: str) -> None:
        self._state.value = self.STATES.index(state)

    def __enter__(self) -> "Line":
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.options = options_for(*listener.getsockname())
            self._process = multiprocessing.get_context("fork").Process(target=self._serve, args=[listener])
            self._process.start()
        return self

    def __exit__(self, *_: Any) -> None:
        self._process.kill()
        self._process.join()

    def _serve(self, listener: socket.socket) -> None:
        end_with_parent()
        while True:
            threading.Thread(target=self._pass_on, args=[listener.accept()[0]], daemon=True).start()

    def _pass_on(self, client: socket.socket) -> None:
        with contextlib.suppress(OSError), client, socket.create_connection(("127.0.0.1", self._target)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                [source, *_], _, _ = select.select([client, server], [], [])
                data = source.recv(2**16)
                while (state := self.STATES[self._state.value]) == "cut":
                    time.sleep(0.02)
                if state == "errors":
                    client.sendall(
                        b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
                    )
                if state == "torn" and data.startswith(b"PUT"):
                    server.sendall(b"".join(data.partition(b"\r\n\r\n")[:2]))
                    server.shutdown(socket.SHUT_WR)
                    while server.recv(2**16):
                        pass
                if not data or state != "up":
                    return
                (server if source is client else client).sendall(data)
