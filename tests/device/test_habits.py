"""What GPU code does that a CPU's doesn't: it takes pointers, moves weights, reuses outputs and queues its work."""

import contextlib
import os
import time
from functools import partial
from types import SimpleNamespace
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch import nn

import lightning_dopt as dopt
from lightning_dopt._engine.comm.transport import backend_for
from tests.conformance.cases import CASES
from tests.device.support import costs_of, fit_there, on_standin
from tests.support import standin
from tests.support.toys import Net, Scored, assert_same, distance, fit, loader, trained, warnings_about
from tests.support.wide import Wide, rows

# Frozen weights


class ReadByPointer(Wide):
    """As Triton, bitsandbytes and compiled code read a frozen backbone."""

    def __init__(self):
        super().__init__()
        self.net[:-1].requires_grad_(False)

    def training_step(self, batch, batch_idx):
        assert all(weight.data.data_ptr() for weight in self.parameters())
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("workers", [1, 4])
def test_frozen_weights_whose_pointers_are_taken_cost_one_copy_and_no_sync(workers):
    costs = costs_of(partial(dopt.DecentralizedSGD, workers=workers), module=ReadByPointer)
    assert costs.training < 1.15
    assert costs.syncs == {}


WRITES = {
    "in place": lambda teacher, student: teacher.lerp_(student, 0.5),
    "through data": lambda teacher, student: teacher.data.lerp_(student, 0.5),
    "by assignment": lambda teacher, student: setattr(teacher, "data", (teacher + student) / 2),
}


class Taught(Scored):
    """The teacher follows the student only from the sixth step on."""

    def __init__(self, write, by_pointer=True):
        super().__init__()
        self.teacher = nn.Linear(4, 6, bias=False, dtype=torch.float64).requires_grad_(False)
        self.write, self.by_pointer = write, by_pointer

    def training_step(self, batch, batch_idx):
        assert not self.by_pointer or self.teacher.weight.data_ptr()
        loss = self.loss(batch) + (self.teacher(batch[0]) - self.body[0](batch[0])).square().mean()
        if self.write and self.global_step >= 5:
            with torch.no_grad():
                self.write(self.teacher.weight, self.body[0].weight)
        return loss


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize(("devices", "by_pointer"), [(1, False), (1, True), (2, True)])
def test_a_late_write_to_a_frozen_weight_is_its_workers_own(write, devices, by_pointer):
    def train(run, **options):
        return run(Taught(write, by_pointer), dopt.LocalSGD(workers=2, period=4), max_steps=10, **options)

    expected = train(trained)
    assert distance(expected, trained(Taught(None), dopt.LocalSGD(workers=2, period=4), max_steps=10)) > 0.01
    for result in on_standin(devices, lambda: train(fit_there, devices=devices)):
        assert_same(result, expected, 1e-12)


def test_a_callback_that_moves_a_frozen_teacher_at_every_step_costs_no_sync():
    class Follow(pl.Callback):
        def on_train_batch_end(self, trainer, pl_module, *_):
            pl_module.teacher.weight.data.mul_(0.9)
            self.syncs = standin.meter.syncs.total() if trainer.global_step > 4 else standin.meter.reset()

    def train(run):
        follow = Follow()
        return run(Taught(None, False), dopt.AllReduceSGD(workers=2), max_steps=10, callbacks=[follow]), follow.syncs

    [(state, syncs)] = on_standin(1, lambda: train(fit_there))
    assert_same(state, train(trained)[0], 1e-12)
    assert syncs == 0


@pytest.mark.parametrize("is_in_closure", [False, True])
def test_a_late_write_through_an_old_alias_is_refused(is_in_closure):
    class Hidden(Taught):
        def on_fit_start(self):
            alias = self.teacher.weight.data
            self.write = lambda *_: alias.mul_(0.9)
            self.alias = None if is_in_closure else alias

    def run():
        with pytest.raises(RuntimeError, match="frozen weight `teacher.weight`"):
            fit_there(Hidden(None), dopt.AllReduceSGD(workers=2), max_steps=8)
        return "data" in vars(nn.Parameter)

    [still_patched] = on_standin(1, run)
    assert not still_patched


# cuDNN and CUDA graphs, whose ways are copied here on the CPU


class Flattening(Scored):
    """Moves its weights into a new buffer in every pass, as `flatten_parameters()` does under cuDNN."""

    def forward(self, inputs):
        with torch.inference_mode(False), torch.no_grad():
            weights = list(self.head.parameters())
            parts = torch.cat([weight.reshape(-1) for weight in weights]).split([each.numel() for each in weights])
            for weight, part in zip(weights, parts, strict=True):
                weight.set_(part.view(weight.shape))
        return super().forward(inputs)


@pytest.mark.parametrize("name", ["allreduce", "gossip", "diloco", "parle", "fedavg", "random_search", "gem"])
def test_weights_that_the_forward_pass_moves_train_alike(name):
    class Shrink(pl.Callback):
        def on_validation_end(self, trainer, pl_module):
            pl_module.head.weight.data.mul_(0.9)

    def train(kind):
        callbacks = [Shrink(), dopt.BatchNormRecalibration(2)]
        return trained(kind(noisy=True), CASES[name](), loader(64), loader(8), max_epochs=2, callbacks=callbacks)

    assert_same(train(Flattening), train(Scored), 1e-12)


class _IntoStaticMemory(torch.autograd.Function):
    @staticmethod
    def forward(ctx, loss, memory):
        return memory[0].copy_(loss).detach()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


@pytest.mark.parametrize("name", ["allreduce", "gossip", "fedavg"])
def test_outputs_in_memory_that_the_next_step_overwrites_are_kept(name):
    memory = [torch.zeros((), dtype=torch.float64)]

    def seen(reuses):
        outputs = []

        class Graphed(Net):
            def training_step(self, batch, batch_idx):
                loss = _IntoStaticMemory.apply(self.loss(batch), memory) if reuses else self.loss(batch)
                return {"loss": loss, "more": [loss.detach()]}

            def on_train_batch_end(self, output, batch, batch_idx):
                outputs.append((output["loss"].item(), output["more"][0].item()))

        monitor = dopt.ClientMonitor() if name == "fedavg" else dopt.ConsensusMonitor(1)
        fit(Graphed(), CASES[name](), loader(32), callbacks=[monitor])
        return outputs, [row | {"seconds": 0} for row in monitor.history]

    assert seen(reuses=True) == seen(reuses=False)


# Unlike cards


def test_random_search_refuses_devices_that_draw_other_numbers_from_one_seed():
    def run():
        normal, steps = torch.Tensor.normal_, []
        if os.environ["LOCAL_RANK"] == "1":  # a card with fewer cores deals out the numbers of a large tensor otherwise
            torch.Tensor.normal_ = lambda t, **o: t.copy_(normal(t, **o).roll(1)) if len(t) > 20 else normal(t, **o)
        counting = pl.callbacks.LambdaCallback(on_train_batch_start=lambda *_: steps.append(1))
        with pytest.raises(RuntimeError, match="process 1 draws other numbers"):
            fit_there(Net(), dopt.RandomSearch(), devices=2, callbacks=[counting])
        return steps

    assert on_standin(2, run) == [[], []]


# NCCL


@pytest.mark.parametrize(
    ("backend", "device", "expected"),
    [
        ("nccl", "cuda", "nccl"),
        ("gloo", "cuda", "gloo"),
        ("xccl", "xpu", "xccl"),
        ("cpu:gloo,cuda:nccl", "cpu", "gloo"),
    ],
)
def test_the_back_end_alone_chooses_the_code_path(backend, device, expected):
    with mock.patch.object(torch.distributed, "get_backend", lambda: backend):
        assert backend_for(torch.device(device)) == expected


def test_after_a_failure_the_group_is_aborted_and_nothing_is_left_to_destroy_at_exit():
    class Dying(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if (self.global_rank, batch_idx) == (1, 2):
                os._exit(1)

    def run():
        with pytest.raises(RuntimeError, match="lost contact"):
            fit_there(Dying(), dopt.DecentralizedSGD(timeout=20), devices=2)
        return torch.distributed.is_initialized()

    assert on_standin(2, run, check=False) == [False, None]


@pytest.mark.parametrize(("cuda", "group_size", "warns"), [("12.1", 2, True), ("12.6", 2, False), ("12.1", 1, False)])
def test_communicators_that_would_take_turns_are_announced(cuda, group_size, warns):
    def run():
        torch.version.cuda = cuda
        with warnings_about("NCCL_LAUNCH_ORDER_IMPLICIT") as found:
            fit_there(Net(), dopt.DecentralizedSGD(workers=4, group_size=group_size), devices=2, max_steps=1)
        return len(found)

    assert on_standin(2, run)[0] == warns


def give_the_device_streams():
    """Its work is done at once, so an event is the time at which it was recorded. Returns the list of all calls."""
    calls = []

    class Event:
        def __init__(self, enable_timing=False):
            self.query, self.wait = lambda: True, lambda: calls.append("join")

        def record(self):
            self.at = time.perf_counter()

        def elapsed_time(self, later):
            calls.append("read")
            return 1000 * (later.at - self.at)

    @contextlib.contextmanager
    def stream(_):
        calls.append("aside")
        yield

    def new_stream(device):
        return SimpleNamespace(wait_stream=lambda _: calls.append("fork"), record_event=Event)

    vars(torch.standin).update(Event=Event, Stream=new_stream, stream=stream, current_stream=new_stream)
    return calls


def test_the_wait_is_timed_by_the_devices_events():
    class Slow(Net):
        def on_train_batch_start(self, batch, batch_idx):
            time.sleep(0.01 * self.global_rank)

    def run():
        calls = give_the_device_streams()
        fit_there(Slow(), dopt.DecentralizedSGD(), loader(32), devices=2, callbacks=[monitor := dopt.TrafficMonitor()])
        return calls, monitor.history[-1]["dopt/wait_fraction"]

    calls, fraction = on_standin(2, run)[0]
    assert calls.count("read") >= 4
    assert fraction > 0


def test_both_halves_of_a_quantised_mean_are_queued_beside_the_training():
    def train(run, **options):
        return run(Net(), dopt.LocalSGD(workers=2, period=3, delay=2, compression="int8"), max_steps=5, **options)

    def run():
        calls = give_the_device_streams()
        return train(fit_there, devices=2), [call for call in calls if call != "read"]

    assert on_standin(2, run)[0][1] == ["fork", "aside", "join"]
    assert_same(on_standin(2, run)[0][0], train(trained))


class Baseline(Net):
    def __init__(self, through_data, first_step=5):
        super().__init__()
        self.through_data, self.first_step = through_data, first_step

    def on_fit_start(self):
        self.baseline = torch.zeros((), dtype=torch.float64, device=self.device)

    def training_step(self, batch, batch_idx):
        if self.global_step >= self.first_step:
            (self.baseline.data if self.through_data else self.baseline).lerp_(batch[1].mean(), 0.5)
        return self.loss(batch) * (1 + self.baseline.clone())


def test_a_tensor_that_first_changes_late_is_its_workers_own_or_refused_if_the_host_cannot_see_it():
    def run(through_data):
        return fit_there(Baseline(through_data), dopt.AllReduceSGD(workers=2), max_steps=8)

    expected = trained(Baseline(False), dopt.AllReduceSGD(workers=2), max_steps=8, devices=2)
    assert_same(on_standin(1, partial(run, False))[0], expected, 1e-12)

    def refused():
        with pytest.raises(RuntimeError, match="`baseline` was changed through `.data`"):
            run(True)

    on_standin(1, refused)


def test_a_tensor_that_is_written_through_its_data_from_the_start_is_its_workers_own():
    expected = trained(Baseline(True, 0), dopt.AllReduceSGD(workers=2), max_steps=8, devices=2)
    [actual] = on_standin(1, lambda: fit_there(Baseline(True, 0), dopt.AllReduceSGD(workers=2), max_steps=8))
    assert_same(actual, expected, 1e-12)


def test_the_hosts_groups_for_offloading_are_made_by_their_members_alone():
    """Under NCCL, torch has the others enter a split of the communicator that a gloo group's members never join."""

    def run():
        calls, new_group = [], dist.new_group

        def recorded(ranks, **options):
            if options.get("backend") == "gloo" and len(ranks) < 4:
                calls.append((dist.get_rank() in ranks, options.get("use_local_synchronization")))
            return new_group(ranks, **options)

        dist.new_group = recorded
        strategy = dopt.DiLoCo(period=2, offload=True, group_size=2)
        fit_there(Wide(), strategy, rows(64), devices=4, max_steps=4)
        return calls

    for calls in on_standin(4, run):
        assert set(calls) == {(True, True)}
