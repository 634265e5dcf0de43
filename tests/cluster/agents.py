"""torchrun's agents and their processes, forked from the test's own, since a new interpreter takes long to start."""

import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler
from torch.distributed.elastic.rendezvous import dynamic_rendezvous

from tests.cluster.runs import run_script


class Forked:
    """As much of `subprocess.Popen` as torchrun and the tests use."""

    def __init__(self, function, environment):
        def run():
            os.setsid()
            for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
                signal.signal(number, signal.SIG_DFL)
            os.environ.clear()
            os.environ.update(environment)
            function()

        self._process = multiprocessing.get_context("fork").Process(target=run)
        self._process.start()
        self.pid = self._process.pid
        self.terminate = self._process.terminate

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("a forked process", timeout)
        return self.returncode


def _start_script(handler, args, env):
    python, unbuffered, *script = args
    assert (python, unbuffered) == (sys.executable, "-u")
    return Forked(lambda: run_script(script), env)


def forked_agent(host, command, environment, log):
    """The shell's `command` runs on the host, with a torchrun that only prints its arguments and its environment."""
    printer = Path("printer/torchrun").absolute()
    printer.parent.mkdir(exist_ok=True)
    printer.write_text('#!/bin/sh\nprintf "%s\\0" "$@"; echo; env -0\n')
    printer.chmod(0o755)
    printing = environment | {"PATH": f"{printer.parent}:{environment['PATH']}"}
    printed = subprocess.check_output(host.command(["bash", "-c", command]), env=printing, text=True, timeout=20)
    arguments, _, variables = printed.partition("\0\n")

    def run():
        host.enter()
        for number in (1, 2):
            os.dup2(log.fileno(), number)
        sys.stdout = sys.stderr = open(1, "w", buffering=1)  # noqa: SIM115 - for the life of the process
        logging.root.handlers = [logging.StreamHandler()]
        warnings.showwarning = lambda message, *_: print(message)
        SubprocessHandler._popen = _start_script
        # It names events from `inspect.stack()`, which with all of the tests' modules takes longer than a heartbeat.
        dynamic_rendezvous.get_method_name = lambda: "unnamed"
        torchrun.main(arguments.split("\0"))

    return Forked(run, dict(each.split("=", 1) for each in variables.split("\0") if each))
