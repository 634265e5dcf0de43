"""Only a site's first process talks to the store. The others learn from it what it has found."""

import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.sites.courier import Courier, News
from lightning_dopt.sites import Sites

T = TypeVar("T")


def from_first(transport: Transport, call: Callable[[], T]) -> T:
    """The result of a call that only process 0 makes, or its error."""
    try:
        result = call() if transport.rank == 0 else None
    except Exception as error:
        transport.from_first((None, error))
        raise
    result, failure = transport.from_first((result, None))
    if failure is not None:
        raise failure
    return result  # type: ignore[return-value]


class FirstProcess:
    """All processes of the site must call ``ask`` and ``wait`` together. Only the first has a ``courier``."""

    def __init__(self, transport: Transport, is_signalled: Callable[[], bool]) -> None:
        self._transport = transport
        self._is_signalled = is_signalled
        self.courier: Courier | None = None

    def connect(self, sites: Sites) -> Courier:
        """Only the first process calls this one."""
        self.courier = Courier(sites, self._transport.timeout.total_seconds())
        return self.courier

    def ask(self, question: Callable[[Courier], News]) -> News:
        """In a few bytes between hosts, since it is asked at every step."""
        failure = None
        news = News.FAILED
        try:
            news = question(self.courier) if self.courier else news
        except Exception as error:
            failure = error
        if self._transport.size > 1:
            self._transport.broadcast([code := torch.tensor([news.value])])
            news = News(int(code))
        if news == News.FAILED:
            everyones = self._transport.from_first(failure)
            raise failure or everyones
        return news

    def wait(self, number: int, *until: News) -> News:
        since = time.monotonic()
        signals = torch.zeros(1)
        while True:
            news = self.ask(partial(Courier.wait, number=number, until=until, since=since, is_signalled=bool(signals)))
            if news in until:
                break
            self._transport.sum(signals.fill_(self._is_signalled()))
        self._transport.note_wait(time.monotonic() - since)
        return news
