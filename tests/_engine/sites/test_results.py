"""With no fault, sites of any size reach the model of a plain loop."""

from functools import partial
from pathlib import Path

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

import lightning_dopt as dopt
from lightning_dopt import status
from lightning_dopt._engine.sites.courier import Courier
from lightning_dopt._engine.sites.store import Store
from tests._engine.sites.support import SIZES, At, Learner, members, plain_run, site
from tests.strategies.own_rules import Signs
from tests.support.toys import Net, assert_same, loader

HALVES = [["body.0.weight"], ["head.weight", "head.bias"]]
PLAIN_SGD = partial(torch.optim.SGD, lr=1)
CASES = {
    "local SGD": ({"kind": dopt.LocalSGD}, {"outer": PLAIN_SGD}),
    "a delay, and steps left over": ({"delay": 2, "period": 5}, {"delay": 2, "period": 5}),
    "fragments in int4": (
        {"fragments": HALVES, "delay": 1, "compression": "int4", "offload": True},
        {"fragments": HALVES, "delay": 1, "codec": "int4"},
    ),
    "bf16": ({"compression": "bf16"}, {"codec": "bf16"}),
    "top-k": ({"compression": dopt.TopK(0.3)}, {"codec": "top", "outer": PLAIN_SGD}),
    "SparseLoCo": (
        {"kind": dopt.SparseLoCo, "compression": dopt.TopK(0.4, bits=2), "decay": 0.5},
        {"codec": "two bits", "outer": PLAIN_SGD, "decay": 0.5},
    ),
    "a codec of the user's": ({"compression": Signs()}, {"codec": "signs"}),
}


@pytest.mark.parametrize(("rule", "plain"), CASES.values(), ids=CASES)
def test_three_sites_of_unequal_size_follow_the_equations(start, rule, plain):
    running = [start(partial(site, name, rule=rule, sites={"quorum": 3})) for name in SIZES]
    for each in running:
        assert_same(each.result().state, plain_run(SIZES, 12, **plain), 1e-9)


@pytest.mark.slow
def test_a_site_may_have_several_workers_processes_or_shards(start):
    rule = {"fragments": HALVES, "delay": 1, "compression": "int8"}
    layouts = {
        "lima": (2, {"shard": True}),
        "oslo": (2, {"workers": 4}),
        "paris": (1, {"workers": 2, "vectorize": True}),
    }
    running = [
        start(partial(site, name, steps=70, rule=rule | own, devices=devices, sites={"quorum": 3}))
        for name, (devices, own) in layouts.items()
    ]
    expected = plain_run(SIZES, 70, fragments=HALVES, delay=1, codec="int8")
    for each in running:
        assert_same(each.result().state, expected, 1e-9)
    assert_same(site("newcomer", steps=70, rule=rule).state, expected, 1e-9)  # from the snapshot of round 32


@pytest.mark.slow
def test_two_sites_meet_in_a_bucket_and_its_secret_is_written_nowhere(start, bucket, capfd):
    url, options = bucket

    def job(name):
        saving = ModelCheckpoint(name, every_n_train_steps=4)
        sites = {"quorum": 2, "storage_options": options}
        return site(name, url, sites=sites, callbacks=[saving], logger=CSVLogger(name), log_every_n_steps=1)

    def stored():
        system, root = fsspec.url_to_fs(url, **options)
        return members(url, options), b"".join(system.cat(root, recursive=True, on_error="omit").values())

    for each in [start(partial(job, name)) for name in ("lima", "oslo")]:
        assert_same(each.result().state, plain_run(["lima", "oslo"], 12), 1e-9)
    rounds, content = start(stored).result()
    assert rounds == [["lima", "oslo"]] * 3
    files = [path.read_bytes() for name in ("lima", "oslo") for path in Path(name).rglob("*") if path.is_file()]
    texts = [*capfd.readouterr(), repr(dopt.DiLoCo(sites=dopt.Sites(url, name="a", storage_options=options)))]
    assert b"dopt/sites" in b"".join(files)
    assert options["secret"].encode() not in b"".join([content, *files, *map(str.encode, texts)])


def test_all_sites_end_with_the_same_buffers_and_show_the_shared_model(start):
    def job(name):
        saving = ModelCheckpoint(name, "{step}", every_n_train_steps=5, save_top_k=-1)
        return site(name, rule={"delay": 2}, sites={"quorum": 2}, module=partial(Net, noisy=True), callbacks=[saving])

    first, second = (each.result().state for each in [start(partial(job, name)) for name in ("lima", "oslo")])
    assert_same(first, second)
    assert first["body.1.running_mean"].abs().min() > 0
    assert_same(*(torch.load(f"{name}/step=5.ckpt")["state_dict"] for name in ("lima", "oslo")), 1e-12)


def test_a_run_that_all_sites_stop_and_resume_is_the_unbroken_one(start):
    class Stopping(At):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == self.step

    job = partial(site, rule={"delay": 2, "compression": "int4"}, sites={"quorum": 2})
    names = ["lima", "oslo"]
    for each in [start(partial(job, name, callbacks=[Stopping(5, None)], save=f"{name}.ckpt")) for name in names]:
        assert each.result().steps[-1] == 5
    for each in [start(partial(job, name, resume=f"{name}.ckpt")) for name in names]:
        assert_same(each.result().state, plain_run(names, 12, delay=2, codec="int4"), 1e-9)


def test_sites_shuffle_the_same_data_by_their_names_and_after_each_start():
    class Noting(Learner):
        def training_step(self, batch, batch_idx):
            batches.append(tuple(batch[1].tolist()))
            raise KeyError

    batches = []
    for name in ("lima", "oslo", "lima"):
        with pytest.raises(KeyError):
            site(name, module=Noting, data=loader())
    assert len(set(batches)) == 3


def test_an_operator_sees_the_rounds(start, capsys):
    lima, _ = (each.result() for each in [start(partial(site, n, sites={"quorum": 2})) for n in ("lima", "oslo")])
    assert (lima.metrics["dopt/round"], lima.metrics["dopt/members"]) == (3, 2)
    rounds = dopt.read_rounds("run")
    assert [(each["round"], each["fragment"], each["step"]) for each in rounds] == [(1, 0, 4), (2, 0, 8), (3, 0, 12)]
    oslo = [each["sites"]["oslo"] for each in rounds]
    assert {(each["steps"], each["samples"]) for each in oslo} == {(4, 48)}
    assert oslo[0]["loss"] > oslo[2]["loss"] > 0 and 31 * 8 < oslo[0]["bytes"] < 1000
    status.main(["run"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "The run has ended with round 3, at step 12."
    assert lines[-1].split()[:7] == ["oslo", "3", "of", "3", "3", "12", "144"]
    with pytest.raises(SystemExit, match="elsewhere holds no run"):
        status.main(["elsewhere"])


@pytest.mark.slow
def test_the_store_and_the_work_of_a_round_stay_bounded_over_1000_rounds(monkeypatch):
    def keep_at_once(courier, *arguments, **options):
        """Or a busy machine decides how many rounds go by while a snapshot is written."""
        keep(courier, *arguments, **options)
        courier._threads[-1].join()

    listed, sizes, listing, keep = [], [], Store.list, Courier.keep
    monkeypatch.setattr(Courier, "keep", keep_at_once)
    monkeypatch.setattr(Store, "list", lambda *arguments: listed.append(len(found := listing(*arguments))) or found)
    monkeypatch.setattr("os.fsync", lambda _: None)
    count = lambda: sizes.append(sum(1 for each in Path("run").rglob("*") if each.parent.name != "commits"))  # noqa: E731
    site("lima", steps=1000, rule={"period": 1}, callbacks=[At(step, count) for step in (110, 990)], data=loader(4000))
    assert max(sizes) < 4 * 33 + 20  # a folder, a post and two notices for each round since the older snapshot
    assert max(listed) < 40
    assert len(members()) == 1000
