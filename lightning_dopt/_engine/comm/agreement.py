"""Agreement outside the collectives, through the key-value store that started the processes.

A collective needs every process to know beforehand that it is coming. These are the cases where one does not:
a request to stop, and a call that only some processes make. Until then, nothing is sent.
"""

import pickle
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from lightning_dopt._engine.comm.transport import Transport

_FOREVER = timedelta(days=20)  # the store counts milliseconds in 32 bits
_SECONDS_BEFORE_NOTICE = 20


class Rendezvous:
    """One run's keys in the store."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.store: Any = None
        self._calls = 0
        if transport.size > 1:
            prefix = transport.from_first(f"lightning_dopt/{uuid.uuid4().hex}")
            self.store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())

    def absent(self, purpose: str) -> list[int]:
        """Wait for every process to call this too. Returns those that failed, or did not within the timeout."""
        transport = self.transport
        missing = list(self.transport.world)
        if transport.alone():
            return []
        self._calls += 1
        began = time.monotonic()
        noticed = False
        with suppress(RuntimeError):  # the store went with its process
            self.store.set(f"call/{self._calls}/{transport.rank}", "")
            while missing := [rank for rank in missing if not self.store.check([f"call/{self._calls}/{rank}"])]:
                waited = time.monotonic() - began
                if waited > transport.timeout.total_seconds() or self.store.check([f"gone/{missing[0]}"]):
                    break
                if waited > _SECONDS_BEFORE_NOTICE and not noticed:
                    noticed = True
                    warnings.warn(f"Still waiting for processes {missing} to call {purpose}.", stacklevel=2)
                time.sleep(min(0.001 + waited / 10, 0.2))
            if not missing:  # so all are done with the call before
                self.store.delete_key(f"call/{self._calls - 1}/{transport.rank}")
        return [rank for rank in missing if rank != transport.rank]

    def post(self, topic: str, value: Any) -> None:
        """Leave a value for any process that asks. It does not wait for them."""
        if self.store is not None and not self.transport.isolated:
            with self.transport.guard():
                self.store.set(f"{topic}/{self.transport.rank}", pickle.dumps(value))

    def read(self, topic: str, seconds: float | None = None, ranks: Sequence[int] | None = None) -> list[Any]:
        """The other processes' values, or those of ``ranks``. With ``seconds``, only those posted by then."""
        transport = self.transport
        values = []
        deadline = time.monotonic() + (seconds or 0)
        if transport.alone():
            return []
        for rank in (rank for rank in (transport.world if ranks is None else ranks) if rank != transport.rank):
            with suppress(RuntimeError) if seconds else nullcontext(), transport.guard(rank):
                while not self.store.check([f"{topic}/{rank}"]):
                    late = time.monotonic() - deadline > (0 if seconds else transport.timeout.total_seconds())
                    if late or (self.store.check([f"gone/{rank}"]) and not self.store.check([f"{topic}/{rank}"])):
                        raise RuntimeError(f"it did not post {topic}")
                    time.sleep(0.0005)
                values.append(pickle.loads(self.store.get(f"{topic}/{rank}")))
        return values

    def withdraw(self, topic: str) -> None:
        with self.transport.guard():
            self.store.delete_key(f"{topic}/{self.transport.rank}")

    def leave(self) -> None:
        """Tell the others not to wait for this process."""
        if self.store is not None:
            with suppress(RuntimeError):
                self.store.set(f"gone/{self.transport.rank}", "")


class Listener:
    """A thread in each process that sleeps until any process wakes all, or until it is closed.

    It then calls ``on_wake`` once, with its own connection to the store. A waiting connection serves nobody else.
    """

    def __init__(self, rendezvous: Rendezvous, topic: str, on_wake: Callable[[Any], None]) -> None:
        self._store = rendezvous.store
        self._transport = rendezvous.transport
        self._topic = topic
        self._thread = threading.Thread(target=self._listen, args=[self._store.clone(), on_wake], daemon=True)
        self._thread.name = f"lightning_dopt-{topic}"
        self._thread.start()

    def _listen(self, store: Any, on_wake: Callable[[Any], None]) -> None:
        with suppress(RuntimeError):  # a lost peer is reported by the next exchange
            while not self._is_woken(store):
                pass
            on_wake(store)

    def _is_woken(self, store: Any) -> bool:
        began = time.monotonic()
        try:
            store.wait([f"{self._topic}/{self._transport.rank}"], _FOREVER)
        except RuntimeError:
            if time.monotonic() - began < _FOREVER.total_seconds() / 2:
                raise
            return False
        return True

    def wake_all(self) -> None:
        for rank in self._transport.world:
            self._store.set(f"{self._topic}/{rank}", "")

    def close(self) -> None:
        with suppress(RuntimeError):
            self._store.set(f"{self._topic}/{self._transport.rank}", "")
        self._thread.join(timeout=2)


class StopVote:
    """Lets any process stop all of them at one point, though they are not in step.

    All processes pass the same sequence of gates. One that wishes to stop wakes a thread in each process, which
    bids the next gate that its process has not passed. A process waits at its bid until all bids are in, and
    everyone stops at the highest. So a wish that all have at the same gate is granted at that gate.
    """

    def __init__(self, rendezvous: Rendezvous) -> None:
        self._store = rendezvous.store
        self._transport = rendezvous.transport
        self._lock = threading.Lock()
        self._next_gate = 0
        self._bid: int | None = None
        self._decision: tuple[int, int] | None = None
        self._listener = Listener(rendezvous, "stop", self._on_wake)

    def _on_wake(self, store: Any) -> None:
        with self._lock:
            self._place_bid(store, 0)

    def _place_bid(self, store: Any, reason: int) -> None:
        if self._bid is None:
            self._bid = self._next_gate
            store.set(f"bid/{self._transport.rank}", f"{self._bid} {reason}")

    def gate(self, reason: int) -> int:
        """Pass a gate, wishing to stop if ``reason`` is positive. Returns the reason to stop here, or 0."""
        transport = self._transport
        with self._lock:
            if reason and self._bid is None:
                with transport.guard():
                    self._place_bid(self._store, reason)
                    self._listener.wake_all()
            gate = self._next_gate
            self._next_gate += 1
            if self._bid is None:
                return 0
        if self._decision is None:
            bids = []
            for rank in transport.world:
                with transport.guard(rank):
                    self._store.wait([f"bid/{rank}"], transport.timeout)
                    bids.append([int(word) for word in self._store.get(f"bid/{rank}").split()])
            self._decision = max(bid[0] for bid in bids), max(bid[1] for bid in bids)
        if gate == self._decision[0]:
            transport.from_all(None)  # the store ends with process 0, which must stay until all have read the bids
        return self._decision[1] if gate >= self._decision[0] else 0

    def close(self) -> None:
        self._listener.close()
