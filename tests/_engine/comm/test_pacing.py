"""Large messages travel in pieces, at a pace that follows the link."""

import os
import threading
from collections import deque
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import lightning_dopt as dopt
from lightning_dopt import DecentralizedSGD
from lightning_dopt._engine.comm.pacing import LARGEST_WHOLE, Pace
from tests.strategies.own_rules import Choco
from tests.support import toys
from tests.support.processes import on_processes
from tests.support.toys import SGD, Net, assert_same, fit, trained


def large(kind=Net):
    module = kind(partial(SGD, lr=1e-3))
    module.body = nn.Sequential(nn.Linear(4, 300), nn.Linear(300, 300), nn.Linear(300, 6)).double()
    assert sum(weight.nbytes for weight in module.parameters()) > LARGEST_WHOLE
    return module


class Twice(Choco):
    """A second exchange with the same peers is in flight all the time."""

    def start(self):
        super().start()
        self.late = self.world.neighbours("late", "exponential", buffers=False)

    def after_step(self, step):
        super().after_step(step)
        weights = [worker.weights for worker in self.world.workers]
        if self.late.in_flight:
            self.late.add_to(weights, alpha=0.1)
        self.late.start(weights)


@pytest.mark.parametrize("strategy", [DecentralizedSGD, Twice])
def test_pieces_arrive_whole_and_leave_no_thread(strategy):
    def run():
        threads = set(threading.enumerate())
        fit(module := large(), strategy(workers=5), devices=3)
        assert set(threading.enumerate()) <= threads
        return dict(module.state_dict())

    assert_same(on_processes(3, run), [trained(large(), strategy(workers=5))] * 3)


def test_a_peer_that_dies_between_two_large_messages_is_named():
    class Dying(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if (self.global_rank, batch_idx) == (1, 2):
                os._exit(1)

    failure, _ = on_processes(2, lambda: fit(large(Dying), DecentralizedSGD(timeout=20), devices=2), check=False)
    assert "PeerError" in failure.kind and "process 1" in failure.message


def receive(pace, size, rate, round_trip):
    """One message over a model of a link. Returns the share of its rate that was used, and the longest queue."""
    now = free = longest = 0.0
    left, asked = -(-size // pace.piece), deque()
    sent = left * pace.piece
    while left or asked:
        while left and len(asked) < pace.window:
            longest = max(longest, free - (now + round_trip / 2))
            free = max(free, now + round_trip / 2) + pace.piece / rate
            asked.append((now, free + round_trip / 2, len(asked)))
            left -= 1
        asked_at, now, ahead = asked.popleft()
        pace.note_piece(now - asked_at, ahead)
    pace.note_message(sent / now)
    return sent / rate / (now - round_trip), longest


@pytest.mark.parametrize("mbit", [10, 200, 10_000])
@pytest.mark.parametrize("round_trip", [0.0002, 0.005, 0.03, 0.15])
def test_the_pace_fills_a_link_of_any_length_and_keeps_its_queue_short(mbit, round_trip):
    pace, rate = Pace(round_trip), mbit * 1e6 / 8
    for _ in range(4):
        used, longest = receive(pace, round(3 * rate), rate, round_trip)
    assert used > 0.9
    assert longest < 1.5 * round_trip + 3 * pace.piece / rate


@pytest.mark.parametrize("strategy", [dopt.AllReduceSGD, partial(dopt.LocalSGD, period=2, delay=1)])
def test_far_processes_sum_without_a_ring_and_get_the_same(strategy, monkeypatch):
    def run():
        module = toys.Net(noisy=True)
        with mock.patch.object(torch.distributed, "all_reduce", wraps=torch.distributed.all_reduce) as ring:
            toys.fit(module, strategy(workers=3), devices=3, max_steps=5)
        return toys.state_of(module), ring.call_count

    (near, rings), *_ = on_processes(3, run)
    monkeypatch.setattr("lightning_dopt._engine.comm.transport._FAR_SECONDS", 0)
    for far, fewer in on_processes(3, run):
        toys.assert_same(far, near, 1e-12)
        assert fewer < rings
