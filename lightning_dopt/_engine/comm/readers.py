"""Learning whether all processes want a collective, where those that don't will never know that they were asked."""

import threading
import time
from typing import Any

from lightning_dopt._engine.comm.agreement import Listener, Rendezvous


class Readers:
    """All processes go through the same sequence of gates. At each, a process may ask whether all others ask too.

    Nothing is sent until the first asks. That wakes a thread in each process, and from then on every process says in
    the store which gate it has passed.
    """

    def __init__(self, rendezvous: Rendezvous) -> None:
        self._store = rendezvous.store
        self._transport = rendezvous.transport
        self._lock = threading.Lock()
        self._gate = 0
        self._passed = 0
        self._asked_at: int | None = None
        self._reports = False
        self._is_closed = False
        self._listener = Listener(rendezvous, "readers", self._on_wake)

    def _on_wake(self, store: Any) -> None:
        with self._lock:
            self._reports = not self._is_closed
            self._report(store)

    def _report(self, store: Any) -> None:
        if self._reports:
            store.set(f"passed/{self._transport.rank}", str(self._passed))

    def open(self) -> None:
        """Come to the next gate."""
        self._gate += 1

    def leave(self) -> None:
        """This process will not ask at this gate any more."""
        with self._lock:
            if self._passed < self._gate:
                self._passed = self._gate
                with self._transport.guard():
                    self._report(self._store)

    def _has_passed(self, rank: int) -> bool:
        if self._store.check([f"gone/{rank}"]):
            return True
        return self._store.check([f"passed/{rank}"]) and int(self._store.get(f"passed/{rank}")) >= self._gate

    def all_ask(self) -> bool:
        """It waits until all have asked, or one has left the gate without."""
        transport = self._transport
        key = f"asking/{self._gate}"
        if self._passed == self._gate or transport.isolated:
            return False
        with transport.guard():
            if self._asked_at is None:
                self._listener.wake_all()
            else:
                self._store.delete_key(f"asking/{self._asked_at}")
            self._asked_at = self._gate
            self._store.add(key, 1)
            began = time.monotonic()
            while (waited := time.monotonic() - began) < transport.timeout.total_seconds():
                # In this order, since a process that has asked too may have passed by now.
                has_passed = any(self._has_passed(rank) for rank in transport.world if rank != transport.rank)
                if self._store.add(key, 0) == transport.size:
                    return True
                if has_passed:
                    return False
                time.sleep(min(0.0005 + waited / 10, 0.2))
            raise RuntimeError("another process did not come to the same callback")

    def close(self) -> None:
        self._is_closed = True
        self._listener.close()
