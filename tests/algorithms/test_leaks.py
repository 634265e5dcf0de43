"""What a checkpoint, a log and the module hold of the data: under PrivateFedAvg, and with an episodic memory."""

import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchmetrics import CatMetric

import lightning_dopt as dopt
from lightning_dopt import privacy
from lightning_dopt._plain import leaves
from tests.engine.toys import Net, Scored, assert_same, distance, fit, loader, samples, trained, warnings_about
from tests.support.processes import first_of, on_processes

private = partial(dopt.PrivateFedAvg, workers=6, clip=0.4, noise_multiplier=1.0, sampling_rate=0.5)


def holds_samples(value):
    tensors = [leaf.flatten().double() for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor)]
    return bool(torch.isin(samples(96).tensors[0], torch.cat([torch.zeros(0), *tensors])).any())


class Hoarding(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", None)
        self.last, self.kept, self.by_key, self.inner = None, [], {}, {"first": torch.zeros(4).double()}
        self.metric = CatMetric().set_dtype(torch.float64)

    def training_step(self, batch, batch_idx):
        inputs = batch[0]
        assert len(self.kept) == batch_idx, "a client has met another's list"
        self.rows, self.last = inputs.view(torch.int64).clone(), inputs
        self.kept.append(inputs)
        self.by_key[len(self.by_key)] = inputs
        self.by_key.setdefault("list", []).append(inputs)
        self.inner["first"].copy_(inputs[0])
        self.metric.update(inputs)
        self.log("first", inputs[0, 0])
        return self.loss(batch)

    def get_extra_state(self):
        return self.last, self.kept, self.by_key, self.inner

    def set_extra_state(self, state):
        pass


@pytest.mark.parametrize("devices", [1, 2])
def test_nothing_that_a_clients_step_leaves_reaches_the_module_a_log_or_a_checkpoint(devices):
    def train():
        with warnings_about("dropped") as notices:
            trainer = fit(module := Hoarding(), private(sampling_rate=1), devices=devices, max_epochs=3, save="a.ckpt")
        assert module.rows is None and module.metric.update_count == 0
        assert not holds_samples([module.get_extra_state(), module.metric.value, torch.load("a.ckpt")])
        return notices, list(trainer.callback_metrics)

    [notice], logged = first_of(devices, train)
    assert "CatMetric, by_key.list, first, kept" in notice and logged == ["dopt/epsilon"]


def test_a_checkpoint_is_the_same_whoever_took_part():
    class Still(Net):
        def training_step(self, batch, batch_idx):
            self.steps = getattr(self, "steps", 0) + 1
            return 0 * self.loss(batch)

    saved = []
    for seed in (0, 1):
        fit(Still(), private(noise_multiplier=0, noise_seed=seed), max_epochs=2, save="a.ckpt")
        checkpoint = torch.load("a.ckpt")
        del checkpoint["lightning_dopt"]["run"]  # a random name
        saved.append(repr(checkpoint))
    assert saved[0] == saved[1]


def test_one_client_moves_the_sum_by_twice_the_clip_at_most():
    class Centred(Net):
        def __init__(self):
            super().__init__()
            self.top = np.zeros(1)

        def training_step(self, batch, batch_idx):
            self.top[0] = max(self.top[0], float(batch[0].max()))
            return self.head.bias.sum() * (self.top[0] - 10)

    def bias(outlier):
        strategy = private(sampling_rate=1, noise_multiplier=0, partition=[[k] for k in range(6)])
        data = DataLoader(TensorDataset(torch.tensor([outlier, 0, 0, 0, 0, 0])))
        return trained(Centred(), strategy, data)["head.bias"].item()

    assert 6 * abs(bias(0.0) - bias(20.0)) == pytest.approx(2 * 0.4)


@pytest.mark.parametrize("watcher", [EarlyStopping("loss"), ModelCheckpoint(".", monitor="loss_epoch")])
def test_monitoring_what_clients_log_is_refused_with_the_reason(watcher):
    class Logging(Scored):
        def training_step(self, batch, batch_idx):
            self.log("loss", loss := self.loss(batch), on_epoch=True)
            return loss

    with pytest.raises(ValueError, match=f"{type(watcher).__name__} monitors 'loss.*private"):
        fit(Logging(), private(sampling_rate=1), callbacks=[watcher])


@pytest.mark.parametrize("partition", ["replicate", [[0, 1], [2, 3], [3, 4]]], ids=str)
def test_shards_that_overlap_are_refused(partition):
    with pytest.raises(ValueError, match="overlap"):
        fit(Net(), private(workers=3, partition=partition))


def test_only_the_noise_seed_repeats_the_noise_and_all_processes_take_that_of_the_first():
    assert distance(trained(Net(), private(seed=0)), trained(Net(), private(seed=0))) > 0.01

    def train():
        fit(module := Net(), private(noise_seed=5 + int(os.environ["LOCAL_RANK"])), devices=2)
        return module.state_dict()

    for state in on_processes(2, train):
        assert_same(dict(state), trained(Net(), private(noise_seed=5)), 1e-12)


@pytest.mark.parametrize("devices", [1, 2])
def test_epsilon_goes_on_under_a_new_trainer_and_comes_back_from_forked_processes(devices):
    module = Net()
    for model, rounds, in_all in ((module, 3, 3), (module, 2, 5), (Net(), 1, 1)):
        fit(model, strategy := private(start_method="fork"), devices=devices, max_epochs=rounds)
        assert strategy.epsilon == pytest.approx(privacy.epsilon([[1.0, 0.5, in_all]], 1e-5))


def test_a_new_trainer_draws_new_noise_from_the_same_noise_seed():
    def train(*stages):
        module = Net()
        return [trained(module, private(noise_seed=0), max_epochs=rounds) for rounds in stages][-1]

    assert_same(train(2, 2), train(4), 1e-12)


def test_subsets_that_overlap_are_refused():
    data = samples(12)
    with pytest.raises(ValueError, match="sample 5 to 2"):
        fit(
            Net(),
            private(workers=2, partition="datasets"),
            DataLoader(Subset(data, range(6)) + Subset(data, range(5, 12))),
        )


def test_extra_state_that_shows_what_could_not_be_dropped_is_refused():
    class Banking(Net):
        bank = TensorDataset(torch.zeros(4, 4).double())

        def training_step(self, batch, batch_idx):
            self.bank.tensors[0].copy_(batch[0])
            return self.loss(batch)

        def get_extra_state(self):
            return self.bank.tensors

    with pytest.raises(RuntimeError, match="changed the extra state of `Banking`"):
        fit(Banking(), private(sampling_rate=1))


def test_a_step_reaches_no_logger():
    class Direct(Net):
        def training_step(self, batch, batch_idx):
            self.logger.log_metrics({"raw": batch[0][0, 0]})
            return self.loss(batch)

    fit(Direct(), private(sampling_rate=1), logger=CSVLogger("logs", "", ""))
    assert Path("logs/metrics.csv").read_text().splitlines()[0] == "dopt/epsilon,epoch,step"


def test_an_epoch_hook_that_needs_what_was_dropped_is_told_why():
    class Summing(Hoarding):
        def on_train_epoch_end(self):
            self.log("kept", float(len(self.kept)))
            self.log("mean", torch.stack(self.kept).mean())

    with pytest.raises(RuntimeError, match="has found .*kept empty"):
        fit(Summing(), private(sampling_rate=1))
    with pytest.raises(ValueError, match="EarlyStopping monitors 'kept'"):
        fit(Summing(), private(sampling_rate=1), callbacks=[EarlyStopping("kept")])


# The episodic memory


def two_tasks(module, checkpoints="gathered", **options):
    memory = dopt.EpisodicMemory(per_task=8)
    fit(module, dopt.GEM(memory=memory, workers=2), loader())
    opposed = DataLoader(samples(96, seed=1, sign=-1), 4)
    return trained(module, dopt.GEM(memory=memory, workers=2, checkpoints=checkpoints), opposed, **options)


@pytest.mark.parametrize("checkpoints", ["gathered", "local"])
def test_the_memory_lies_beside_each_checkpoint_and_goes_with_it(checkpoints):
    saver = ModelCheckpoint("c", "{step}", every_n_train_steps=5, save_last=True)
    unbroken = two_tasks(Net(), checkpoints, callbacks=[saver])
    beside = sorted(Path("c").glob("*.samples"))
    assert [path.name.partition(".ckpt")[0] for path in beside] == ["last", "step=10"]
    assert holds_samples(torch.load(beside[1])) and not holds_samples(torch.load("c/step=10.ckpt"))

    for path in list(Path("c").glob("step=10*")):
        shutil.move(path, path.name.replace("step=10", "renamed"))
    opposed, strategy = DataLoader(samples(96, seed=1, sign=-1), 4), partial(dopt.GEM, checkpoints=checkpoints)
    assert_same(trained(Net(), strategy(), opposed, resume="renamed.ckpt"), unbroken)
    next(Path().glob("*.samples")).unlink()
    with pytest.raises(FileNotFoundError, match=beside[1].name):
        fit(Net(), strategy(), opposed, resume="renamed.ckpt")


@pytest.mark.parametrize("ending", [".samples", ".ckpt"])
def test_a_kill_in_a_save_leaves_a_checkpoint_with_its_memory(ending):
    def killed():
        replace, calls = os.replace, []

        def dying(source, target):
            calls.extend([target] * target.endswith(ending))
            return os._exit(9) if len(calls) == 2 else replace(source, target)

        os.replace = dying
        two_tasks(Net(), callbacks=[ModelCheckpoint("c", "run", every_n_train_steps=5, enable_version_counter=False)])

    on_processes(1, killed, check=False)
    assert torch.load("c/run.ckpt")["global_step"] == 5
    saver = ModelCheckpoint("c", "run", every_n_train_steps=5, enable_version_counter=False)
    opposed = DataLoader(samples(96, seed=1, sign=-1), 4)
    assert_same(trained(Net(), dopt.GEM(), opposed, resume="c/run.ckpt", callbacks=[saver]), two_tasks(Net()))
    assert len(os.listdir("c")) == 2


def test_the_callback_keeps_its_memory_in_the_log_folder():
    memory = dopt.EpisodicMemory(per_task=8)
    fit(Net(), "auto", callbacks=[dopt.GradientProjection(memory)], default_root_dir="logs", save="a.ckpt")
    [path] = Path("logs").glob("*.samples")
    assert holds_samples(torch.load(path)) and not holds_samples(torch.load("a.ckpt"))
    resumed, path = dopt.EpisodicMemory(per_task=8), path.rename(path.name)
    fit(Net(), "auto", callbacks=[dopt.GradientProjection(resumed)], resume="a.ckpt")
    assert_same(resumed.tasks, memory.tasks)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=path.name):
        fit(Net(), "auto", callbacks=[dopt.GradientProjection(dopt.EpisodicMemory())], resume="a.ckpt")


def test_a_save_of_the_weights_alone_takes_the_older_samples_away():
    trainer = fit(Net(), dopt.GEM(), save="a.ckpt")
    assert len(os.listdir()) == 2
    trainer.save_checkpoint("a.ckpt", weights_only=True)
    assert os.listdir() == ["a.ckpt"]


def test_a_fresh_strategy_for_the_second_task_is_refused_unless_it_is_given_a_memory():
    fit(module := Net(), dopt.GEM(), fast_dev_run=True)
    fit(module, dopt.GEM(), max_steps=2)
    with pytest.raises(ValueError, match="learnt a task already.*`memory=`"):
        fit(module, dopt.GEM(), max_steps=2)
    with pytest.warns(UserWarning, match="forgets that task"):
        fit(module, dopt.GEM(memory=dopt.EpisodicMemory()), max_steps=2)


def test_slurm_resumes_from_the_last_checkpoint_if_a_kill_has_left_only_the_next_ones_samples():
    trainer = fit(Net(), dopt.GEM(), default_root_dir=".", save="hpc_ckpt_1.ckpt")
    [beside] = Path().glob("*.samples")
    shutil.copy(beside, beside.name.replace("_1.", "_2."))
    resumed = fit(Net(), dopt.GEM(), default_root_dir=".", resume="hpc", max_epochs=2)
    assert Path(resumed.ckpt_path).name == "hpc_ckpt_1.ckpt" and resumed.global_step == 2 * trainer.global_step
