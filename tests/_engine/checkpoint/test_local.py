"""`checkpoints="local"`, hosts that come and go, and what looking and saving put on the link."""

import itertools
import os
import pickle
import shutil
import signal
import time
from functools import partial
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO

import lightning_dopt as dopt
from lightning_dopt._engine.comm import states
from tests.cluster.calls import recording
from tests.conformance.cases import CASES
from tests.support.processes import on_processes
from tests.support.toys import (
    ADAM,
    MOMENTUM,
    Net,
    SaveAfterBatches,
    Scored,
    assert_same,
    fit,
    loader,
    samples,
    shards,
    state_of,
    trained,
    warnings_about,
)

pytestmark = pytest.mark.shares_processes


def rank():
    return int(os.environ.get("LOCAL_RANK", 0))


def listing(folder):
    return sorted(path.name if path.suffix != ".pt" else "file" for path in Path(folder).rglob("*"))


def train(case, folders, steps, resume=None, saving=None, plugins=list, **options):
    """Process r keeps its checkpoints in `folders[r]`. Returns each process's state, and process 0's warnings."""

    def run():
        defaults = {"every_n_train_steps": 1 if case.in_rounds else 2, "save_last": True}
        callbacks = [
            ModelCheckpoint(folders[rank()], "{step}", **defaults | (saving or {})),
            *options.get("callbacks", ()),
        ]
        module, data = Scored(ADAM, noisy=True), (loader(112, shuffle=True), loader(8))
        strategy = case(checkpoints="local", timeout=20)
        with warnings_about("does not go on") as found:
            fit(
                module,
                strategy,
                *data,
                devices=len(folders),
                max_steps=steps,
                resume=resume,
                plugins=plugins(),
                **options | {"callbacks": callbacks},
            )
        return state_of(module), found

    case()  # GEM's memory is made once, in this process
    results = on_processes(len(folders), run, check="kill" not in options.get("default_root_dir", ""))
    return [each and each[0] for each in results] if all(isinstance(r, tuple) for r in results) else results, results[0]


def unbroken(case, steps):
    return trained(Scored(ADAM, noisy=True), case(), loader(112, shuffle=True), max_steps=steps)


RULES = ["allreduce_top", "gossip", "streaming_diloco", "local_sgd_own_codec", "fedavg", "gem"]


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [*((name, "ab", "cba") for name in RULES), ("gossip", "aa", "aaa"), ("gem", "aa", "aaa")],
)
def test_a_run_resumes_exactly_though_process_0_may_have_no_files(name, before, after):
    case = CASES[name]
    steps = (2, 4) if case.in_rounds else (6, 10)
    train(case, before, steps[0])
    results, (_, found) = train(case, after, steps[1], "last")
    assert_same(results, [unbroken(case, steps[1])] * 3, 1e-9)
    assert not found
    assert listing(after[-1]).count("last.ckpt") == 1 and "last-v1.ckpt" not in listing(".")


def test_each_folder_has_the_consensus_and_its_own_workers_and_old_files_go():
    case = CASES["diloco"]
    [state, _], _ = train(case, "ab", 6)
    for folder, workers in (("a", [2, 3]), ("b", [0, 1])):
        assert listing(folder) == [
            "file",
            "file",
            "last.ckpt",
            "last.ckpt.workers",
            "step=6.ckpt",
            "step=6.ckpt.workers",
        ]
        assert_same(torch.load(f"{folder}/last.ckpt", weights_only=True)["state_dict"], state)
        with pytest.warns(UserWarning, match=f"Left out: \\{workers}"):
            assert len(dopt.load_workers(f"{folder}/last.ckpt")) == 2
    shutil.copytree("b/last.ckpt.workers", "a/last.ckpt.workers", dirs_exist_ok=True)
    fit(Scored(ADAM, noisy=True), case(), loader(112, shuffle=True), max_steps=6, save="gathered.ckpt")
    assert_same(dopt.load_workers("a/last.ckpt"), dopt.load_workers("gathered.ckpt"), 1e-9)


@pytest.mark.parametrize("plugins", [list, lambda: [AsyncCheckpointIO()]], ids=["plain", "asynchronous"])
def test_the_best_are_kept_on_every_host_and_the_last_may_be_a_link(plugins):
    saving = {"monitor": "val_loss", "save_top_k": 2, "save_last": "link", "every_n_train_steps": None}
    train(CASES["local_sgd"], "ab", 28, saving=saving, plugins=plugins)
    assert listing("a") == listing("b")
    assert [listing("b").count("file"), len(list(Path("b").glob("step*.ckpt")))] == [2, 2]
    results, _ = train(CASES["local_sgd"], "cba", 30, "last")
    assert_same(results[0], unbroken(CASES["local_sgd"], 30), 1e-9)


class KillAt(pl.Callback):
    """Kills a process before its n-th change to the file system in the save of step 4."""

    def __init__(self, victim, changes):
        self.victim, self.left = victim, changes

    def on_train_batch_start(self, trainer, *_):
        def fatal(original, *arguments):
            self.left -= 1
            return original(*arguments) if self.left else os.kill(os.getpid(), signal.SIGKILL)

        if (trainer.global_step, trainer.global_rank) == (3, self.victim):
            os.replace, os.remove = partial(fatal, os.replace), partial(fatal, os.remove)


@pytest.mark.parametrize(("victim", "changes"), [(0, 1), (1, 1), (0, 3), (1, 3), (1, 5)])
def test_a_kill_at_any_moment_of_a_save_leaves_a_step_for_all(victim, changes):
    case, saving = CASES["diloco"], {"save_top_k": 0, "save_on_exception": True}
    results, _ = train(case, "ab", 8, saving=saving, callbacks=[KillAt(victim, changes)], default_root_dir="kill")
    assert results[victim] is None
    results, (_, found) = train(case, "ab", 8, "last", saving=saving)
    assert_same(results[0], unbroken(case, 8), 1e-9)
    assert not found
    assert listing("a") == listing("b") == ["file", "last.ckpt", "last.ckpt.workers"]


@pytest.mark.parametrize("name", ["gossip", "choco", "allreduce", "fedavg"])
def test_a_worker_whose_file_is_lost_starts_from_the_consensus(name):
    case, starts = CASES[name], {}

    class Noting(pl.Callback):
        def on_train_batch_start(self, trainer, pl_module, *_):
            starts.setdefault("weight", trainer.strategy.world.workers[0].weights.named["head.weight"].clone())
            torch.save(starts, f"start{rank()}")

    steps = 2 if case.in_rounds else 4
    train(case, "ab", steps)
    consensus = torch.load("b/last.ckpt")["state_dict"]
    _, (_, [warning]) = train(case, "cb", steps + 2, "last", callbacks=[Noting()])
    assert "No process has the file of worker" in warning
    assert_same(torch.load("start0")["weight"], consensus["head.weight"])


def test_a_damaged_file_of_workers_is_named_on_every_process():
    train(CASES["gossip"], "ab", 2)
    [file] = Path("b/last.ckpt.workers").iterdir()
    file.write_bytes(file.read_bytes()[:-100])
    failures, _ = train(CASES["gossip"], "ab", 4, "last", default_root_dir="kill")
    assert all(file.name in failure.message for failure in failures)


def test_a_users_plugin_keeps_the_workers_too():
    class Flat(CheckpointIO):
        def place(self, path):
            return Path("store", str(path).replace("/", "|")[-60:])

        def save_checkpoint(self, checkpoint, path, storage_options=None):
            os.makedirs("store", exist_ok=True)
            torch.save(checkpoint, self.place(path))

        def load_checkpoint(self, path, map_location=None, weights_only=None):
            return torch.load(self.place(path))

        def remove_checkpoint(self, path):
            self.place(path).unlink()

    def run(**options):
        strategy = CASES["gossip"](checkpoints="local")
        fit(module := Net(), strategy, devices=2, plugins=[Flat()], **options).save_checkpoint(f"{rank()}.ckpt")
        return state_of(module)

    on_processes(2, lambda: run(max_steps=3))
    assert_same(
        on_processes(2, lambda: run(max_steps=6, resume=f"{rank()}.ckpt"))[0],
        trained(Net(), CASES["gossip"](), max_steps=6),
    )
    assert os.listdir() == ["store"]


def test_a_slow_host_does_not_fail_a_save_before_the_timeout():
    class Late(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            time.sleep(4 * rank())
            trainer.save_checkpoint("late.ckpt")

    on_processes(2, lambda: fit(Net(), dopt.LocalSGD(timeout=6), devices=2, max_steps=1, callbacks=[Late()]) and None)
    assert len(dopt.load_workers("late.ckpt")) == 2


# Another number of workers

DATA = samples(16)


def plain_diloco(rounds):
    """Each round gives, for each worker, who it is and which batch it has. Workers keep their momentum."""
    centre, models = Net(), {}
    outer = torch.optim.SGD(centre.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    for workers in rounds:
        for batch, name in enumerate(workers):
            model, optimizer = models.setdefault(name, (made := Net(), MOMENTUM(made.parameters())))
            model.load_state_dict(centre.state_dict())
            for _ in range(2):
                optimizer.zero_grad()
                model.loss(DATA[4 * batch : 4 * batch + 4]).backward()
                optimizer.step()
        for shared, *own in zip(centre.parameters(), *(models[name][0].parameters() for name in workers), strict=True):
            shared.grad = (shared - sum(own) / len(own)).detach()
        outer.step()
    return state_of(centre)


def elastic(folders, steps, checkpoints="local"):
    def run():
        strategy = dopt.DiLoCo(period=2, partition=shards(len(folders), 4), checkpoints=checkpoints)
        saving = ModelCheckpoint(folders[rank()], save_top_k=0, save_last=True, every_n_train_steps=2)
        module, data = Net(MOMENTUM), torch.utils.data.DataLoader(DATA, 4)
        with warnings_about("does not go on") as found:
            fit(module, strategy, data, devices=len(folders), max_steps=steps, callbacks=[saving], resume="last")
        return state_of(module), found

    return on_processes(len(folders), run)[0]


def test_the_middle_host_goes_and_a_new_one_comes():
    elastic("abc", 4)
    _, [shrunk] = elastic("ac", 8)
    state, [grown] = elastic("acd", 12)
    assert_same(state, plain_diloco(["abc"] * 2 + ["ac"] * 2 + ["acd"] * 2), 1e-9)
    assert all(words in shrunk for words in ("split anew", "worker 1 is lost", "Worker 2 is now worker 1"))
    assert "The shared model is the start for worker 2" in grown


def test_from_a_gathered_checkpoint_the_lowest_numbers_stay():
    elastic("aaa", 4, "gathered")
    elastic("aa", 8, "gathered")
    state, _ = elastic("aaaa", 10, "gathered")
    assert_same(state, plain_diloco(["abc"] * 2 + ["ab"] * 2 + ["abde"]), 1e-9)


@pytest.mark.parametrize("name", ["local_sgd", "streaming_diloco", "local_sgd_own_codec", "elastic", "fedavg"])
def test_a_rule_with_a_shared_model_keeps_it_with_more_workers_on_any_layout(name):
    case = CASES[name]
    fit(Net(ADAM, noisy=True), case(), max_steps=4, save="four.ckpt")
    with pytest.warns(UserWarning, match="4 workers, not 6"):
        fit(Net(ADAM, noisy=True), case(workers=6), max_steps=4, resume="four.ckpt", save="six.ckpt")
    before, after = (torch.load(path)["lightning_dopt"] for path in ("four.ckpt", "six.ckpt"))
    assert_same(after["state"], before["state"])
    assert_same(
        [each["optimizer"]["state"] for each in after["optimizers"].values() if each],
        [each["optimizer"]["state"] for each in before["optimizers"].values() if each],
    )
    results = [
        trained(Net(ADAM, noisy=True), case(workers=6), max_steps=9, resume="four.ckpt", devices=n) for n in (1, 2)
    ]
    assert_same(*results, 1e-9)


# Traffic


def traffic(strategy, step, validates=True, saves=0, processes=2):
    """What process 1 sends to look at the model after `step`, in models."""

    class Metering(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == step:
                self.first = len(self.record.calls)
                for number in range(saves):
                    trainer.save_checkpoint(f"{number}.ckpt")

        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == step:
                self.sent = sum(call.nbytes for call in self.record.calls[self.first :] if call.kind != "recv")

    def run():
        module = Scored(partial(ADAM, lr=1e-4))
        module.body = torch.nn.Sequential(*(torch.nn.Linear(*size) for size in [(4, 300), (300, 300), (300, 6)]))
        options = {"val_check_interval": step, "limit_val_batches": int(validates), "callbacks": [meter := Metering()]}
        with recording() as meter.record:
            fit(module.float(), strategy(), loader(), loader(4), devices=processes, max_steps=step + 1, **options)
        return meter.sent / sum(weight.nbytes for weight in module.parameters())

    return on_processes(processes, run)[1]


diloco = partial(dopt.DiLoCo, period=4)
local = partial(diloco, checkpoints="local")


@pytest.mark.parametrize(
    ("strategy", "arguments", "models"),
    [
        (diloco, {"step": 4}, 0),
        (diloco, {"step": 5}, 1),
        (diloco, {"step": 5, "processes": 3}, 4 / 3),
        (partial(diloco, workers=4), {"step": 5}, 1.5),
        (partial(diloco, delay=2), {"step": 5}, 1),
        (partial(diloco, delay=2, evaluate="global"), {"step": 5}, 0),
        (partial(local, evaluate="global"), {"step": 5, "saves": 2}, 0),
        (local, {"step": 5, "saves": 2}, 1),
        (local, {"step": 5, "saves": 1, "validates": False}, 1),
        (diloco, {"step": 4, "saves": 1}, 3),
    ],
)
def test_what_a_look_and_a_save_send(strategy, arguments, models):
    assert traffic(strategy, **arguments) == pytest.approx(models, abs=0.06)


def test_the_global_model_is_shown_during_fit_and_the_mean_after_it():
    def run(evaluate, steps, **options):
        strategy = dopt.LocalSGD(workers=2, period=3, evaluate=evaluate, delay=options.pop("delay", 0))
        return trained(Net(noisy=True), strategy, max_steps=steps, **options)

    assert_same(run("global", 5, delay=2, callbacks=[SaveAfterBatches(2, 4)]), run("mean", 5, delay=2))
    shown = {step: torch.load(f"{step}.ckpt")["state_dict"] for step in (2, 4)}
    for step, expected in {2: state_of(Net(noisy=True)), 4: run("mean", 3)}.items():
        assert_same(shown[step], expected | {"body.1.num_batches_tracked": torch.tensor(step)}, 1e-12)
    assert_same(run("global", 7, delay=2, resume="4.ckpt"), run("mean", 7, delay=2))


def test_an_edit_to_the_global_model_in_the_last_hook_reaches_the_result():
    zero = pl.callbacks.LambdaCallback(on_train_epoch_end=lambda _, module: module.head.bias.data.zero_())
    state = trained(Net(), dopt.LocalSGD(workers=2, period=3, evaluate="global"), max_steps=5, callbacks=[zero])
    expected = trained(Net(), dopt.LocalSGD(workers=2, period=3), max_steps=5, callbacks=[zero])
    assert_same(state, expected)
    assert state["head.bias"] == 0


def run_on(hosts, steps, seed=0, resume=None, **saving):
    """Process r keeps its files in the folder `hosts[r]`. Returns the weights, and the warnings."""

    def run():
        saver = ModelCheckpoint(hosts[rank()], "{step}", every_n_train_steps=2, **{"save_last": True} | saving)
        strategy = dopt.LocalSGD(workers=4, period=2, seed=seed, checkpoints="local", timeout=20)
        path = f"{hosts[rank()]}/last.ckpt" if resume == "named" else resume
        with warnings_about("") as found:
            module = Net(MOMENTUM)
            data = torch.utils.data.DataLoader(samples(96, seed), 4)
            fit(module, strategy, data, devices=len(hosts), max_steps=steps, resume=path, callbacks=[saver])
        return state_of(module), " ".join(found)

    return on_processes(len(hosts), run)[0]


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("resume", ["last", "named"])
@pytest.mark.parametrize("save_last", [True, "link"])
@pytest.mark.parametrize("hosts", ["ax", "xa"])
def test_another_runs_files_neither_replace_the_run_nor_are_written_over(hosts, save_last, resume):
    run_on("x", 8, seed=1, save_last=save_last)
    run_on("a", 4, save_last=save_last)
    others = files_in("x")
    _, said = run_on(hosts, 8, resume=resume, save_last=save_last)
    assert "another run" in said and "x/last.ckpt" in said
    state, _ = run_on(hosts, 12, resume=resume, save_last=save_last)
    assert_same(state, run_on("c", 12)[0], 1e-9)
    assert others.items() <= files_in("x").items()
    assert "x/last-" in run_on("x", 14, resume="last")[1]  # which lacks the other host's workers


def test_the_run_is_the_one_that_most_hosts_hold_though_another_was_saved_later():
    run_on("ab", 4)
    run_on("x", 8, seed=1)
    assert_same(run_on("xab", 10, resume="last")[0], run_on("c", 10)[0], 1e-9)


def test_a_fresh_run_keeps_what_one_host_has_and_replaces_what_the_user_names_on_all():
    run_on("x", 8, seed=1)
    others = files_in("x")
    run_on("ax", 8)
    assert others.items() <= files_in("x").items()
    run_on("bc", 4, seed=1)
    run_on("bc", 2, enable_version_counter=False)
    assert [torch.load(f"{host}/last.ckpt")["global_step"] for host in "bc"] == [2, 2]


def test_it_is_said_that_nothing_is_loaded_only_if_no_host_has_a_checkpoint():
    assert "starts afresh" in run_on("ab", 4, resume="last")[1]
    said = run_on("cb", 6, resume="last")[1]
    assert "afresh" not in said and "will be loaded" not in said


@pytest.mark.parametrize("call", ["replace", "remove", "rmdir", "fsync"])
@pytest.mark.parametrize("nth", [1, 2, 3])
def test_a_kill_at_any_call_of_a_save_leaves_a_run_that_goes_on_and_no_stray_folder(call, nth):
    def run(is_killed):
        original, calls = getattr(os, call), itertools.count(1)

        def dying(*args, **kwargs):
            return os._exit(9) if module.global_step >= 4 and next(calls) == nth else original(*args, **kwargs)

        if is_killed:
            setattr(os, call, dying)
        saver = ModelCheckpoint("a", "{step}", every_n_train_steps=2 if is_killed else 5, save_last=True)
        strategy = dopt.LocalSGD(workers=2, period=2, checkpoints="local")
        return trained(module := Net(MOMENTUM), strategy, max_steps=10, resume="last", callbacks=[saver])

    assert on_processes(1, partial(run, True), check=False) == [None]
    expected = trained(Net(MOMENTUM), dopt.LocalSGD(workers=2, period=2), max_steps=10)
    assert_same(on_processes(1, partial(run, False))[0], expected)
    assert [each for each in Path("a").glob("*.workers") if not each.with_suffix("").exists()] == []


def test_a_newcomer_is_not_sent_the_frozen_weights_that_it_has():
    class Pretrained(Net):
        def __init__(self, differs):
            super().__init__()
            self.table = torch.nn.Parameter(torch.rand(2**18) + differs, requires_grad=False)

    def run(differs, hosts, resume):
        sent, send = [], states.send

        def counted(transport, value, peer):
            sent.append(len(pickle.dumps(value)))
            send(transport, value, peer)

        strategy = dopt.LocalSGD(workers=2, period=2, checkpoints="local")
        module, saver = Pretrained(differs), ModelCheckpoint(hosts[rank()], save_last=True)
        with mock.patch.object(states, "send", counted):
            fit(module, strategy, devices=len(hosts), max_steps=4, resume=resume, callbacks=[saver])
        return sum(sent), module.table.sum().item()

    [(_, table)] = on_processes(1, partial(run, 0, "a", None))
    (same, first), (_, second) = on_processes(2, partial(run, 0, "ab", "last"))
    (other, third), (_, fourth) = on_processes(2, partial(run, 1, "ac", "last"))
    assert same < 2**17 < 2**20 < other and first == second == third == fourth == table


def test_a_folder_is_synced_between_the_rename_and_the_removal_of_the_older_file(monkeypatch):
    events = []

    def noting(name, describe):
        original = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *args: (events.append((name, describe(*args))), original(*args))[1])

    noting("replace", lambda _, target: os.path.basename(target))
    noting("remove", os.path.basename)
    noting("fsync", lambda descriptor: os.path.basename(os.readlink(f"/proc/self/fd/{descriptor}")))
    saver = ModelCheckpoint("saves", "{step}", every_n_train_steps=2)
    fit(Net(), dopt.LocalSGD(workers=2, period=2), max_steps=4, callbacks=[saver])
    between = events[events.index(("replace", "step=4.ckpt")) : events.index(("remove", "step=2.ckpt"))]
    assert ("fsync", "saves") in between
