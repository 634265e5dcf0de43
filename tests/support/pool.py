"""Processes that serve one test after another, since forking and warming up new ones costs more than most runs."""

import gc
import io
import marshal
import multiprocessing
import os
import signal
import time
import warnings
from types import CodeType

import cloudpickle
import torch
import torch.distributed as dist


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value):
        """cloudpickle drops the name of a function's file, which errors of the library quote from."""
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _serve(connection):
    gc.freeze()
    while True:
        function = cloudpickle.loads(connection.recv_bytes())
        with warnings.catch_warnings():
            outcome = function()
        if dist.is_initialized():
            dist.destroy_process_group()
        children = multiprocessing.active_children()
        for child in children:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or a loader would raise
            child.kill()
        if not children:
            gc.collect()  # a loader's process that inherits a dead group would hang as it frees that
        torch.save((outcome, not children), file := io.BytesIO())
        connection.send_bytes(file.getvalue())


class Pool:
    """It is no child of `multiprocessing`, whose children some tests count.

    It is not `clean` once a call has left processes behind, as a loader with persistent workers does.
    """

    def __init__(self, count):
        self.clean = True
        self._pids, self._connections = [], []
        for _ in range(count):
            ours, theirs = multiprocessing.Pipe()
            self._connections.append(ours)
            if not (pid := os.fork()):
                try:
                    ours.close()
                    _serve(theirs)
                finally:
                    os._exit(1)
            theirs.close()
            self._pids.append(pid)

    def call(self, functions, timeout):
        """Each process calls its own function. Returns the results of those that end in time, by rank."""
        for connection, function in zip(self._connections, functions, strict=True):
            _Pickler(file := io.BytesIO()).dump(function)
            connection.send_bytes(file.getvalue())
        deadline = time.monotonic() + timeout
        results = {}
        for rank, connection in enumerate(self._connections):
            if connection.poll(max(0, deadline - time.monotonic())):
                results[rank], clean = torch.load(io.BytesIO(connection.recv_bytes()), weights_only=False)
                self.clean &= clean
        return results

    def close(self):
        for pid, connection in zip(self._pids, self._connections, strict=True):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            connection.close()
