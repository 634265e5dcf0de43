"""What must happen when sites are slow, die or come late, and when the store fails or is spoilt."""

import os
import shutil
import signal
import threading
import time
from functools import partial
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader

import lightning_dopt as dopt
from benchmarks import buckets, site_chaos
from lightning_dopt import status
from lightning_dopt._engine.sites.record import read_record
from lightning_dopt._engine.sites.store import Store, StoreError
from tests._engine.sites.support import SIZES, At, Learner, members, plain_run, site, wait_until
from tests.support.toys import Stream, UnfreezeBody, assert_same, distance, fit, loader, warnings_about

quick = partial(site, sites={"grace": 0.25}, module=partial(Learner, 0.02))


def has_arrived(*names):
    return all(list(Path("run/rounds").glob(f"*/{name}.*")) for name in names)


def together(*names):
    """No site trains before all have arrived."""
    return LambdaCallback(on_train_start=lambda *_: wait_until(lambda: has_arrived(*names)))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def dying_after(kind):
    """In this process, once it has written such a file for round 2."""
    write = Store.write

    def write_and_die(store, name, *content):
        write(store, name, *content)
        if name.startswith("rounds/00000002") and kind in name:
            die()

    Store.write = write_and_die


def test_a_fresh_site_that_is_alone_goes_on_from_the_runs_model(start):
    first = start(partial(site, "lima", callbacks=[At(9, die)]))
    wait_until(lambda: not first.is_running)
    seen = []
    watching = LambdaCallback(on_train_start=lambda _, module: seen.append(module.head.weight.detach().clone()))
    fresh = site("oslo", sites={"grace": 0.1}, module=partial(Learner, off=100), callbacks=[watching])
    assert_same(seen[0], plain_run(["lima"], 8)["head.weight"], 1e-9)
    assert fresh.steps == [9, 10, 11, 12]
    assert fresh.rates == pytest.approx([0.02 * 0.99**step for step in fresh.steps])
    assert members() == [["lima"], ["lima"], ["oslo"]]


def test_a_site_that_comes_after_the_end_takes_the_model_and_says_so():
    site("lima")
    with pytest.warns(UserWarning, match="has ended, so this site takes its model"):
        late = site("oslo")
    assert late.steps == []
    assert_same(late.state, plain_run(["lima"], 12), 1e-9)


def test_the_status_counts_the_steps_of_the_fragment_that_has_got_furthest(start):
    lima = start(partial(site, "lima", rule={"fragments": 2}, callbacks=[At(7, die)]))
    wait_until(lambda: not lima.is_running)
    row = status.describe(read_record("run", None)[1]).splitlines()[-1]
    assert row.split()[:6] == ["lima", "3", "of", "3", "3", "6"]


def test_a_slow_site_stays_in_the_one_run_and_its_counters_saves_and_validations_follow(start):
    def slow():
        saving = ModelCheckpoint("saved", "{step}", every_n_train_steps=15, save_top_k=-1)
        noting = LambdaCallback(on_validation_start=lambda trainer, _: validated.append(trainer.global_step))
        validated = []
        callbacks = [together("lima", "oslo"), saving, noting]
        when = {"validation": loader(4), "val_check_interval": 15, "check_val_every_n_epoch": None}
        return job("oslo", module=partial(Learner, 0.2), callbacks=callbacks, **when), validated

    job = partial(site, steps=48, rule={"period": 16}, sites={"grace": 0.8})
    running = start(partial(job, "lima", callbacks=[together("lima", "oslo")])), start(slow)
    fast, (slow, validated) = (each.result() for each in running)
    assert_same(fast.state, slow.state)
    assert members() == [["lima", "oslo"]] * 3
    assert fast.steps == list(range(1, 49))
    assert slow.steps == sorted(set(slow.steps)) and len(slow.steps) < 36 and {16, 32, 48} < set(slow.steps)
    assert slow.rates == pytest.approx([0.02 * 0.99**step for step in slow.steps])
    assert validated == [16, 32, 48]
    assert sorted(os.listdir("saved")) == ["step=16.ckpt", "step=32.ckpt", "step=48.ckpt"]
    assert sum(each["sites"]["oslo"]["steps"] for each in dopt.read_rounds("run")) == len(slow.steps)


@pytest.mark.parametrize("delay", [0, 2])
def test_the_work_and_the_error_of_a_late_site_go_into_its_next_post(start, delay):
    def lateness():
        return At(7, lambda: wait_until(lambda: len(members()) == 2))

    def patience():
        return At(9, lambda: wait_until(lambda: list(Path("run/rounds").glob("*3/oslo.*"))))

    job = partial(site, rule={"compression": "int4", "delay": delay}, sites={"grace": 1})
    callbacks = {"lima": patience(), "oslo": lateness()}
    running = [start(partial(job, name, callbacks=[together(*callbacks), own])) for name, own in callbacks.items()]
    states = [each.result().state for each in running]
    assert members() == [["lima", "oslo"], ["lima"], ["lima", "oslo"]]
    assert_same(*states)
    assert dopt.read_rounds("run")[2]["sites"]["oslo"]["steps"] == 8
    if not delay:  # with one, a site that finds the round closed takes it at once
        assert_same(states[0], plain_run(["lima", "oslo"], 12, codec="int4", late=[("oslo", 2)]), 1e-9)


def test_a_slow_upload_shuts_nobody_out(start):
    def on_a_slow_link():
        write, read = Store.write, Store.read
        Store.write = lambda store, name, *content: (
            time.sleep(1.5 * name.endswith("post")),
            write(store, name, *content),
        )
        Store.read = lambda store, name, most: (time.sleep(6 * name.startswith("snap")), read(store, name, most))[1]
        return job("oslo")

    job = partial(site, steps=8, sites={"grace": 0.4}, callbacks=[together("lima", "oslo")])
    first = start(partial(job, "lima"))
    wait_until(Path("run/run.json").exists)
    assert_same(start(on_a_slow_link).result().state, first.result().state)
    assert members() == [["lima", "oslo"]] * 2


def test_six_sites_take_part_in_every_round(start):
    names = [f"site {number}" for number in range(6)]
    running = [start(partial(site, name, steps=50, rule={"period": 2}, callbacks=[together(*names)])) for name in names]
    first, *others = (each.result().state for each in running)
    assert_same(others, [first] * 5)
    assert members() == [names] * 25


@pytest.mark.parametrize("moment", ["in a step", "notice", "post"])
def test_the_others_lose_no_step_when_the_first_site_is_killed(start, moment):
    def doomed():
        dying_after(moment)
        return job("lima", callbacks=[together(*SIZES), *([At(6, die)] if moment == "in a step" else [])])

    job = partial(site, steps=20, sites={"grace": 0.7}, callbacks=[together(*SIZES)])
    start(doomed)
    wait_until(Path("run/run.json").exists)
    oslo, paris = (each.result() for each in [start(partial(job, name)) for name in ("oslo", "paris")])
    assert oslo.steps == paris.steps == list(range(1, 21))
    assert_same(oslo.state, paris.state)
    assert ["lima" in each for each in members()] == [True, moment == "post", False, False, False]
    assert sum("lima" in each["absent"] for each in dopt.read_rounds("run")) == 1  # one wait


def test_a_site_that_was_frozen_past_two_snapshots_comes_back(start):
    job = partial(quick, steps=200, rule={"period": 2, "delay": 1})
    waiting = At(150, lambda: wait_until(lambda: list(Path("run/rounds").glob("*7[5-7]/oslo.*"))))
    lima = start(partial(job, "lima", callbacks=[together("lima", "oslo"), waiting]))
    oslo = start(
        partial(job, "oslo", callbacks=[together("lima", "oslo"), At(4, lambda: signal.raise_signal(signal.SIGSTOP))])
    )
    wait_until(lambda: len(members()) >= 74)
    assert not Path("run/rounds/00000003").exists()
    oslo.signal(signal.SIGCONT)
    assert_same(oslo.result().state, lima.result().state)
    assert members()[40] == ["lima"] and members()[-1] == ["lima", "oslo"]


def test_fewer_sites_than_the_quorum_say_for_whom_they_wait_and_then_raise(start):
    job = partial(site, rule={"timeout": 4}, sites={"quorum": 2, "grace": 0.2})
    start(partial(job, "oslo", callbacks=[At(6, die)]))
    with warnings_about("waits for oslo in round 2") as said, pytest.raises(RuntimeError, match="oslo.*`quorum` is 2"):
        job("lima")
    assert said


@pytest.mark.parametrize("devices", [1, 2])
def test_sigterm_to_any_process_ends_a_wait_for_the_quorum(start, devices):
    def signal_soon(trainer, _):
        if trainer.global_rank == devices - 1:
            threading.Timer(1, os.kill, (os.getpid(), signal.SIGTERM)).start()

    options = {"rule": {"timeout": 600}, "sites": {"quorum": 2, "grace": 0.1}, "devices": devices}
    _, error = start(partial(site, "lima", callbacks=[LambdaCallback(on_train_start=signal_soon)], **options)).outcome()
    assert "`quorum` is 2" in error and "A signal has ended the wait" in error


def test_a_store_that_fails_for_a_while_costs_nothing_and_for_long_is_named(start, bucket, s3_port):
    def outage(state, seconds):
        line.set(state)
        if os.fork() == 0:
            time.sleep(seconds)
            line.set("up")
            os._exit(0)

    url, _ = bucket
    with buckets.Line(s3_port) as line:
        outages = [
            At(3, partial(outage, "errors", 0.7)),
            At(7, partial(outage, "away", 0.7)),
            At(11, partial(outage, "cut", 0.7)),
        ]
        job = partial(site, sites={"quorum": 2, "storage_options": line.options})
        for each in [start(partial(job, "lima", url, callbacks=outages)), start(partial(job, "oslo", url))]:
            assert_same(each.result().state, plain_run(["lima", "oslo"], 12), 1e-9)
        for_good = [At(3, partial(line.set, "cut"))]
        job = partial(site, "lima", f"{url}-2", rule={"timeout": 3}, sites={"storage_options": line.options})
        assert f"the store {url}-2" in start(partial(job, callbacks=for_good)).outcome()[1]


def test_an_upload_that_is_cut_off_after_its_headers_leaves_no_file(start, bucket, s3_port):
    def upload():
        once = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
        with pytest.raises(StoreError):
            Store(url, line.options | once, patience=0).create("commit.json", b"{}")
        return Store(url, options, patience=5).read("commit.json", 100)

    url, options = bucket
    with buckets.Line(s3_port) as line:
        line.set("torn")
        assert start(upload).result() is None


SPOILERS = {
    "is cut short or damaged": lambda content: content[:-40],
    "is too large": lambda content: content * 1000,
}


@pytest.mark.parametrize("reason", [*SPOILERS, "is not finite"])
def test_a_bad_post_is_left_out_for_all_alike_and_named(start, reason):
    class Diverging(Learner):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (torch.nan if self.global_step == 7 else 1)

    def spoiling():
        write = Store.write
        spoilt = lambda name, content: SPOILERS[reason](content) if "2/paris.1.post" in name else content  # noqa: E731
        if reason in SPOILERS:
            Store.write = lambda store, name, content=b"": write(store, name, spoilt(name, content))
        return job("paris", module=Learner if reason in SPOILERS else Diverging)

    job = partial(site, steps=8, callbacks=[together(*SIZES)])
    paris, oslo = start(spoiling), start(partial(job, "oslo"))
    with warnings_about(f"'paris', which sent a post that {reason}") as said:
        lima = job("lima")
    assert said
    assert_same([lima.state, oslo.result().state], [plain_run(SIZES, 8, late=[("paris", 2)])] * 2, 1e-9)
    outcome, error = paris.outcome()
    assert "is not finite" in error if reason not in SPOILERS else distance(outcome.state, lima.state) == 0


def test_a_spoilt_store_is_refused_by_name():
    site("lima", "sound")
    [post] = Path("sound/rounds").glob("*2/*.post")
    cases = {
        "commits/00000002.json": (b"<html>", "00000002.json is damaged"),
        str(post.relative_to("sound")): (bytes(10**6), "lima.1.post is too large"),
        "run.json": (b"[]", "run.json is damaged"),
    }
    for number, (file, (content, complaint)) in enumerate(cases.items()):
        shutil.copytree("sound", f"run{number}")
        Path(f"run{number}", file).write_bytes(content)
        with pytest.raises(RuntimeError, match=complaint):
            site("oslo", f"run{number}")


def test_a_site_that_differs_from_the_run_is_refused_before_its_first_step():
    def wider():
        module = Learner()
        module.head = torch.nn.Linear(6, 2, dtype=torch.float64)
        return module

    def frozen(off):
        module = Learner(off=off)
        module.head.weight.requires_grad_(False)
        return module

    site("lima")
    site("lima", "other", module=partial(frozen, 0))
    cases = {
        "head.weight": {"module": wider},
        "`compression`": {"rule": {"compression": "int8"}},
        "`period`": {"rule": {"period": 2}},
        "`lr` of the optimizer": {
            "rule": {"outer_optimizer": lambda weights: torch.optim.SGD(weights, 0.1, 0.9, nesterov=True)}
        },
        "`max_steps`": {"steps": 20},
        "frozen weight head.weight": {"url": "other", "module": partial(frozen, 1)},
    }
    for complaint, options in cases.items():
        with pytest.raises(ValueError, match=f"differs from the run .*{complaint}"):
            site("oslo", **options)
    assert os.listdir("run/sites") == ["lima"]


@pytest.mark.parametrize("name", ["../x", "a/b", "", ".", "a..b", "x" * 65, None, "a\nb"])
def test_a_name_that_is_no_file_name_is_refused(name):
    with pytest.raises(ValueError, match="`name="):
        dopt.Sites("run", name=name)


def test_what_cannot_go_with_sites_is_refused():
    class Overwriting(MemoryFileSystem):
        protocol = "overwriting"

        def pipe_file(self, path, value, **_):
            super().pipe_file(path, value)

    class Gathering(dopt.LocalSGD):
        def after_step(self, step):
            self.world.gather("all").start([self.world.workers[0].weights])

    fsspec.register_implementation("overwriting", Overwriting, clobber=True)
    halving = LambdaCallback(on_train_epoch_end=lambda _, module: module.head.bias.data.mul_(0.5))
    cases = [
        ("only once", {"url": "memory://run"}),
        ("only once", {"url": "overwriting://run"}),
        ("`warmup_steps`", {"rule": {"warmup_steps": 2}}),
        ("one group", {"rule": {"workers": 4, "group_size": 2}}),
        ("`max_steps`", {"steps": -1}),
        ("would not reach the other sites", {"rule": {"kind": Gathering}}),
        ("A hook has changed head.bias", {"callbacks": [halving]}),
        ("must stay those that the run began with", {"callbacks": [UnfreezeBody()]}),
    ]
    for number, (complaint, options) in enumerate(cases):
        with pytest.raises((ValueError, RuntimeError), match=complaint):
            site("lima", **{"url": f"run{number}"} | options)
    with pytest.raises(TypeError, match="no argument `sites`"):
        fit(Learner(), dopt.DecentralizedSGD(sites=dopt.Sites("run", name="lima")))


def test_two_sites_with_one_stream_are_refused(start):
    first = start(partial(site, "lima", data=DataLoader(Stream(96), 4), callbacks=[At(2, die)]))
    wait_until(lambda: not first.is_running)
    with pytest.raises(ValueError, match="same batch as that of 'lima'.*shuffling seed"):
        site("oslo", data=DataLoader(Stream(96), 4))
    site("oslo", sites={"grace": 0.1}, data=DataLoader(Stream(96, seed=1), 4))


def test_the_newest_process_with_a_name_takes_it(start):
    older = start(partial(site, "lima", callbacks=[At(5, lambda: wait_until(Path("run/sites/lima/2").exists))]))
    wait_until(members)
    newer = start(partial(site, "lima", callbacks=[At(5, lambda: wait_until(Path("ended").exists))]))
    assert "A newer process has taken the name 'lima'" in older.outcome()[1]
    Path("ended").touch()
    assert newer.result().steps == list(range(5, 13))


def test_a_site_whose_rounding_differs_is_brought_back_by_the_snapshots(start):
    class Rounding(dopt.LocalSGD):
        def after_step(self, step):
            super().after_step(step)
            self.shared_model().named["head.bias"].add_(1e-3 * (step <= 10 and self.sites.name == "oslo"))

    job = partial(
        site, steps=60, rule={"period": 1, "kind": Rounding}, sites={"quorum": 2}, module=partial(Learner, 0.01)
    )
    lima, oslo = (each.result().state for each in [start(partial(job, name)) for name in ("lima", "oslo")])
    assert distance(lima, oslo) < 1e-12


def test_faults_at_random_moments_neither_hang_nor_split_the_run(s3_port, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    counts = site_chaos.one_run(s3_port, 6, 0)
    assert sum(counts[fault] for fault in site_chaos.FAULTS) >= 4 and counts["rounds compared"] >= 5
