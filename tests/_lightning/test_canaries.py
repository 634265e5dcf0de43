"""Every private name of Lightning's, torchmetrics' and torch's that the library relies on, and what it relies on.

Each canary runs the stock packages alone. When an upgrade fails one, `grep` for its names in `lightning_dopt/`.
"""

import ast
import inspect
import os
import re
import signal
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import lightning
import lightning.pytorch as pl
import pytest
import torch
from lightning.fabric.utilities.data import _auto_add_worker_init_fn
from lightning.fabric.utilities.optimizer import _optimizers_to_device
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint, RichProgressBar, Timer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from lightning.pytorch.loops.fit_loop import RestartStage
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.data_connector import _DataConnector
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, MeanMetric
from torchmetrics.utilities.data import dim_zero_cat

import lightning_dopt
from tests.support.processes import on_processes
from tests.support.toys import SGD, Net, Scored, fit, float16_with_scaler, loader, samples
from tests.support.training import quiet_trainer

PACKAGE = Path(lightning_dopt.__file__).parent
WATCHED = set()


def canary(names):
    WATCHED.update(names.split())
    return lambda test: test


def spy(owner, name):
    return mock.patch.object(owner, name, wraps=getattr(owner, name))


def in_first_batch(function, module=None, **options):
    """What `function(trainer, module)` returns at the end of a stock fit's first batch."""
    results = []
    callback = LambdaCallback(on_train_batch_end=lambda trainer, module, *_: results.append(function(trainer, module)))
    fit(module or Net(), "auto", max_steps=1, callbacks=[callback, *options.pop("callbacks", ())], **options)
    return results[0]


# The parts of a Trainer that are given subclasses


@canary("_FitLoop _DataConnector _CheckpointConnector _SignalConnector")
@canary("_data_connector _checkpoint_connector _signal_connector")
def test_a_trainer_keeps_and_uses_the_parts_that_it_was_made_with():
    trainer = quiet_trainer(max_steps=1)
    parts = trainer.fit_loop, trainer._data_connector, trainer._checkpoint_connector, trainer._signal_connector
    assert list(map(type, parts)) == [_FitLoop, _DataConnector, _CheckpointConnector, _SignalConnector]
    methods = "advance", "_prepare_dataloader", "dump_checkpoint", "register_signal_handlers"
    spies = [spy(part, method).start() for part, method in zip(parts, methods, strict=True)]
    trainer.fit(Net(), loader())
    trainer.save_checkpoint("end.ckpt")
    mock.patch.stopall()
    assert [each.call_count for each in spies] == [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("method", "hooks"),
    [
        (_TrainingEpochLoop.advance, ["on_train_batch_start"] * 3 + ["on_train_batch_end"] * 2),
        (_FitLoop.on_advance_start, ["on_train_epoch_start"] * 2),
        (_FitLoop.on_advance_end, ["on_train_epoch_end"] * 3),
    ],
)
def test_the_loops_call_the_hooks_that_the_librarys_own_do(method, hooks):
    assert re.findall(r'"(on_\w+)"', inspect.getsource(method)) == hooks, lightning.__version__


@canary("_restart_stage")
def test_a_restart_in_mid_epoch_skips_the_epochs_first_hooks():
    def start_again(trainer, module):
        trainer.fit_loop._restart_stage = RestartStage.RESTARTED_MID_EPOCH
        with spy(module, "on_train_epoch_start") as hook:
            trainer.fit_loop.on_advance_start()
        return hook.call_count

    assert in_first_batch(start_again) == 0


@canary("_should_check_val_fx")
@pytest.mark.parametrize("answer", [True, False])
def test_one_method_decides_on_validation_and_needs_no_fetcher(answer):
    trainer, module = quiet_trainer(max_steps=2, val_check_interval=2), Scored()
    stock, asked = trainer.fit_loop.epoch_loop._should_check_val_fx, []
    trainer.fit_loop.epoch_loop._should_check_val_fx = lambda _: asked.append(stock(None)) or answer
    with spy(module, "on_validation_start") as hook:
        trainer.fit(module, loader(), loader(4))
    assert asked == [False, True]
    assert hook.call_count == (2 if answer else 0)


@canary("_batches_that_stepped _can_stop_early")
def test_the_loops_count_steps_and_know_the_least_that_is_due():
    trainer = fit(Net(), "auto", loader(24), accumulate_grad_batches=2)
    assert trainer.fit_loop.epoch_loop._batches_that_stepped == 3
    trainer.fit_loop.epoch_loop.min_steps = 4
    assert not trainer.fit_loop._can_stop_early
    trainer.fit_loop.epoch_loop.min_steps = 3
    assert trainer.fit_loop._can_stop_early


# Data


@canary("_prepare_dataloader _accelerator_connector _combined_loader _mode")
def test_each_training_loader_is_replaced_by_what_the_connector_returns():
    trainer, modes = quiet_trainer(max_steps=1, use_distributed_sampler=False), []
    other = loader(8)
    trainer._data_connector._prepare_dataloader = lambda loader, shuffle, mode: modes.append(mode) or other
    module = Net()
    module.training_step = lambda batch, batch_idx: module.loss(batch["a"])
    trainer.fit(module, CombinedLoader({"a": loader(), "b": loader()}, "min_size"))
    assert modes == [RunningStage.TRAINING] * 2
    assert trainer.fit_loop._combined_loader.iterables == {"a": other, "b": other}
    assert trainer.fit_loop._combined_loader._mode == "min_size"
    assert trainer._accelerator_connector.use_distributed_sampler is False


@canary("_should_reload_train_dl")
def test_the_loop_asks_for_the_data_again_only_when_it_says_that_it_should():
    trainer = fit(Net(), "auto", max_epochs=2, reload_dataloaders_every_n_epochs=3)
    loop, loaded = trainer.fit_loop, trainer.fit_loop._combined_loader
    for every, is_due in ((3, False), (2, True)):
        trainer.reload_dataloaders_every_n_epochs = every
        assert bool(loop._should_reload_train_dl) == is_due
        loop.setup_data()
        assert (loop._combined_loader is not loaded) == is_due


@canary("_last_train_dl_reload_epoch")
def test_the_loop_notes_when_it_loaded_the_data():
    trainer = fit(Net(), "auto", max_epochs=4, reload_dataloaders_every_n_epochs=2)
    assert trainer.fit_loop._last_train_dl_reload_epoch == 2


@canary("_every_n_train_steps")
def test_a_checkpoint_callback_reads_its_interval_at_every_step():
    saving = ModelCheckpoint(".", "{step}", every_n_train_steps=100, save_top_k=-1)
    saving._every_n_train_steps = 2
    fit(Net(), "auto", max_steps=3, callbacks=[saving], enable_checkpointing=True)
    assert [path.name for path in Path().glob("*.ckpt")] == ["step=2.ckpt"]


@canary("_on_before_batch_transfer")
def test_the_hook_before_the_transfer_is_the_data_modules_if_it_has_one():
    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return loader()

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return "marked" if batch is None else batch

    assert in_first_batch(lambda _, m: m._on_before_batch_transfer(None, dataloader_idx=0), data=Data()) == "marked"


def test_a_loader_keeps_its_persistent_processes_in_one_attribute():
    data = DataLoader(samples(4), num_workers=1, persistent_workers=True)
    assert vars(data)["_iterator"] is None
    assert iter(data) is vars(data)["_iterator"]


# The step


@canary("_call_callback_hooks _call_lightning_module_hook _call_strategy_hook _current_fx_name")
def test_a_hook_is_called_under_its_name_which_decides_what_may_be_logged():
    def call_all(trainer, module):
        names = []
        module.on_after_backward = trainer.strategy.on_test_end = lambda *_: names.append(module._current_fx_name) or 7
        trainer.callbacks.append(LambdaCallback(on_before_backward=module.on_after_backward))
        call._call_callback_hooks(trainer, "on_before_backward", None)
        results = (
            call._call_lightning_module_hook(trainer, "on_after_backward"),
            call._call_strategy_hook(trainer, "on_test_end"),
        )
        module._current_fx_name = "training_step"
        module.log("value", 1.0)
        return names, results, list(trainer._results)

    names, results, logged = in_first_batch(call_all)
    assert names == ["on_before_backward", "on_after_backward", "on_test_end"]
    assert results == (7, 7)
    assert logged == ["training_step.value"]


@canary("_make_zero_grad_fn _make_backward_fn _optimizer_step _skip_backward")
def test_the_automatic_loop_hands_out_the_parts_of_a_step():
    def step_by_hand(trainer, module):
        loop, optimizer, bias = (
            trainer.fit_loop.epoch_loop.automatic_optimization,
            trainer.optimizers[0],
            module.head.bias,
        )
        loop._make_zero_grad_fn(0, optimizer)()
        assert bias.grad is None
        before = bias.item()
        loop._optimizer_step(0, lambda: loop._make_backward_fn(optimizer)(2 * bias.sum()))
        assert bias.item() == pytest.approx(before - 2 * 0.05)
        trainer.accumulate_grad_batches = 2
        assert loop._make_zero_grad_fn(1, optimizer) is None
        loop._skip_backward = True
        assert loop._make_zero_grad_fn(0, optimizer) is loop._make_backward_fn(optimizer) is None
        return trainer.global_step

    assert in_first_batch(step_by_hand) == 2


@canary("_after_closure _step_supports_amp_scaling")
@pytest.mark.parametrize("fused", [False, True])
def test_after_the_closure_gradients_are_unscaled_and_not_yet_clipped_unless_the_optimizer_is_fused(fused):
    module, plugin, seen = Net(lambda weights: SGD(weights, fused=fused)).float(), float16_with_scaler(64.0), []
    module.training_step = lambda batch, batch_idx: 3 * module.head.bias.sum()
    stock = plugin._after_closure
    plugin._after_closure = lambda *arguments: (seen.append(module.head.bias.grad.item()), stock(*arguments))
    trainer = fit(module, "auto", max_steps=1, plugins=[plugin], gradient_clip_val=None if fused else 0.5)
    assert getattr(trainer.optimizers[0], "_step_supports_amp_scaling", False) == fused
    assert seen == [3 * 64 if fused else 3]
    assert fused or module.head.bias.grad.item() == pytest.approx(0.5, rel=1e-4)


@canary("_optimizers_to_device")
def test_an_optimizers_state_can_be_moved():
    optimizer = torch.optim.Adagrad([weight := torch.nn.Parameter(torch.ones(2))])
    _optimizers_to_device([optimizer], torch.device("meta"))
    assert optimizer.state[weight]["sum"].is_meta


# Logging


@canary("_results _forward_cache _logger_connector _callback_metrics _logged_metrics _progress_bar_metrics")
def test_logs_pass_through_the_results_into_the_connectors_three_dicts():
    class Logging(Net):
        def training_step(self, batch, batch_idx):
            results = self.trainer.fit_loop.epoch_loop._results
            assert results is self.trainer._results
            with spy(results, "log") as log:
                self.log("value", 1.0, prog_bar=True)
            assert log.call_args.args[:2] == ("training_step", "value")
            results["training_step.value"]._forward_cache = torch.tensor(5.0)
            return self.loss(batch)

    trainer = fit(Logging(), "auto", max_steps=1, logger=DummyLogger(), log_every_n_steps=1)
    connector = trainer._logger_connector
    assert connector._callback_metrics == connector._logged_metrics == connector._progress_bar_metrics == {"value": 5}
    assert trainer.callback_metrics is connector._callback_metrics


@canary("_forward_cache _reductions")
def test_a_metric_keeps_its_last_value_and_says_how_each_state_is_reduced():
    mean = MeanMetric()
    mean(1.0), mean(3.0)
    assert mean._forward_cache == 3
    assert CatMetric()._reductions == {"value": dim_zero_cat}


@canary("_has_run _first_loop_iter _module_mode")
def test_a_validation_run_leaves_three_marks_and_keeps_the_modules_modes_meanwhile():
    def validate(trainer, module):
        loop, connector, modes = trainer.fit_loop.epoch_loop.val_loop, trainer._logger_connector, []
        before = loop._has_run, connector._first_loop_iter
        module.on_validation_end = lambda: modes.append((module.head.training, loop._module_mode.mode["head"]))
        trainer.validating = True
        loop.run()
        trainer.training = True
        after, connector._first_loop_iter = (loop._has_run, connector._first_loop_iter), before[1]
        return before, after, modes

    before, after, modes = in_first_batch(validate, Scored(), validation=loader(4))
    assert (before, after) == ((False, True), (True, None))
    assert modes == [(False, True)]


@canary("_data_source")
def test_a_second_validation_loop_reads_the_loader_that_it_is_given():
    def validate(trainer, module):
        own = trainer.fit_loop.epoch_loop.val_loop
        loop = trainer.fit_loop.epoch_loop.val_loop = type(own)(trainer, "fit", RunningStage.VALIDATING, False, False)
        loop._data_source.instance, trainer.validating = loader(4), True
        [logged] = loop.run()
        trainer.fit_loop.epoch_loop.val_loop, trainer.training = own, True
        trainer._logger_connector._first_loop_iter = False
        return float(logged["val_loss"]), module.loss(samples(4).tensors).item(), len(own._data_source.dataloader())

    logged, expected, batches = in_first_batch(validate, Scored(), validation=loader(12))
    assert (logged, batches) == (pytest.approx(expected), 3)


@canary("_hparams_initial _log_hyperparams")
def test_loggers_get_the_modules_first_hyperparameters():
    module, logger = Net(), DummyLogger()
    module._hparams_initial, module._log_hyperparams = {"a": 1}, True
    with spy(logger, "log_hyperparams") as log:
        fit(module, "auto", max_steps=1, logger=logger)
    log.assert_called_once_with({"a": 1})


# Stock callbacks


@canary("_monitor_candidates _run_early_stopping_check _get_monitor_value")
def test_three_methods_read_the_metrics_that_decisions_are_made_on():
    class Plateau(Scored):
        def configure_optimizers(self):
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer := SGD(self.parameters()))
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}

    saver, stopper = ModelCheckpoint(".", monitor="val_loss"), EarlyStopping("val_loss")
    trainer = quiet_trainer(max_epochs=1, callbacks=[saver, stopper])
    candidates = saver._monitor_candidates
    saver._monitor_candidates = lambda trainer: candidates(trainer) | {"val_loss": torch.tensor(7.0)}
    stopper._run_early_stopping_check = lambda trainer: None
    trainer.fit_loop.epoch_loop._get_monitor_value = lambda key: torch.tensor(8.0)
    trainer.fit(Plateau(), loader(), loader(4))
    assert saver.best_model_score == 7
    assert stopper.best_score == torch.inf
    assert trainer.lr_scheduler_configs[0].scheduler.best == 8


@canary("_save_topk_checkpoint")
def test_one_method_saves_by_the_monitored_value():
    saver = ModelCheckpoint(".", monitor="missing", save_last=False)
    saver._save_topk_checkpoint = lambda trainer, candidates: None
    fit(Scored(), "auto", validation=loader(4), callbacks=[saver])
    assert not list(Path().glob("*.ckpt"))


@canary("_hpc_resume_path")
def test_slurms_checkpoint_is_taken_to_be_the_highest_number_in_any_name():
    for name in ("hpc_ckpt_1.ckpt", "hpc_ckpt_2.ckpt.left"):
        Path(name).touch()
    assert quiet_trainer(default_root_dir=".")._checkpoint_connector._hpc_resume_path.endswith("hpc_ckpt_2.ckpt")


@canary("_interval _train_time_interval _get_train_description")
def test_callbacks_keep_their_settings():
    assert [Timer(interval=each)._interval == "step" for each in ("step", "epoch")] == [True, False]
    assert ModelCheckpoint()._train_time_interval is None
    assert ModelCheckpoint(train_time_interval=timedelta(hours=1))._train_time_interval == timedelta(hours=1)
    bar = RichProgressBar()
    bar._get_train_description = lambda epoch: "Round"
    fit(Net(), "auto", max_steps=1, callbacks=[bar], enable_progress_bar=True)
    assert "Round" in bar.progress.tasks[0].description


@pytest.mark.lightning_2_6
@canary("_latest_update_step _val_check_time_interval")
def test_weight_averaging_notes_its_last_step_and_the_trainer_an_interval_in_time():
    fit(Net(), "auto", max_steps=3, callbacks=[averaging := pl.callbacks.WeightAveraging()])
    assert averaging._latest_update_step == 3
    assert quiet_trainer()._val_check_time_interval is None
    assert quiet_trainer(val_check_interval=timedelta(minutes=1))._val_check_time_interval == 60


# Strategies and launchers


@canary("_accelerator")
def test_only_a_new_trainer_reads_a_strategys_own_accelerator_and_before_its_other_choices():
    reads = []

    class Watching(pl.strategies.SingleDeviceStrategy):
        accelerator = None

        def __getattribute__(self, name):
            if name in ("_accelerator", "_precision_plugin", "_checkpoint_io"):
                reads.append(name)
            return super().__getattribute__(name)

    strategy = Watching()
    reads.clear()
    fit(Net(), strategy, max_steps=1, save="end.ckpt")
    assert reads[0] == "_accelerator" and reads.count("_accelerator") == 1


@canary("_configure_launcher _launcher _start_method _MultiProcessingLauncher _layer_sync _process_group_backend")
def test_the_trainer_equips_ddp():
    strategy = DDPStrategy(start_method="fork", process_group_backend="gloo")
    with spy(strategy, "_configure_launcher") as configure:
        quiet_trainer(strategy, 2, sync_batchnorm=True)
    assert configure.call_count == 1
    assert strategy.launcher is strategy._launcher and isinstance(strategy.launcher, _MultiProcessingLauncher)
    assert strategy._start_method == strategy.launcher._start_method == "fork"
    assert isinstance(strategy._layer_sync.apply(torch.nn.BatchNorm1d(2)), torch.nn.SyncBatchNorm)
    strategy._process_group_backend = "other"
    assert strategy.process_group_backend == "other"


@canary("_already_fit")
def test_the_launcher_refuses_a_second_fit_by_one_flag():
    trainer = quiet_trainer(DDPStrategy(start_method="fork", cluster_environment=LightningEnvironment()), 2)
    trainer.strategy.launcher._already_fit = True
    with pytest.raises(NotImplementedError, match="twice"):
        trainer.fit(Net(), loader())


@canary("_interrupt _teardown")
def test_an_interruption_tells_the_callbacks_and_a_teardown_the_strategy():
    errors, error = [], ValueError()
    trainer = fit(Net(), "auto", max_steps=1, callbacks=[LambdaCallback(on_exception=lambda *a: errors.append(a[2]))])
    call._interrupt(trainer, error)
    assert trainer.interrupted and errors == [error]
    with spy(trainer.strategy, "teardown") as teardown:
        trainer._teardown()
    assert teardown.call_count == 1


@canary("_sigterm_notifier_fn _slurm_sigusr_handler_fn")
def test_signals_reach_two_methods_of_which_one_saves_and_requeues():
    def run():
        os.environ.update(SLURM_JOB_ID="7", SLURM_PROCID="0", SLURM_LOCALID="0", SLURM_NTASKS="1")
        trainer = fit(Net(), "auto", max_steps=1, plugins=[SLURMEnvironment()])
        connector = trainer._signal_connector
        connector._sigterm_notifier_fn = notified = mock.Mock()
        with mock.patch(f"{_SignalConnector.__module__}.call", return_value=0) as command:
            connector.register_signal_handlers()
            for number in (signal.SIGTERM, signal.SIGUSR1):
                signal.raise_signal(number)
                time.sleep(0.01)
        return notified.call_count, command.call_args.args[0], [path.name for path in Path().glob("*.ckpt")]

    assert on_processes(1, run) == [(1, ["scontrol", "requeue", "7"], ["hpc_ckpt_1.ckpt"])]


# torch


@canary("_version")
def test_a_lazy_clone_notices_a_write_that_the_version_counter_misses():
    weight = torch.nn.Parameter(torch.ones(3))
    twin, version = torch._lazy_clone(weight.data), weight._version
    assert torch._C._is_cow_tensor(weight)
    weight.data.mul_(2)
    assert weight._version == version and not torch._C._is_cow_tensor(weight)
    assert twin.tolist() == [1, 1, 1]
    weight.detach().mul_(2)
    assert weight._version == version + 1


def test_a_tensor_keeps_its_gradient_hooks_in_two_attributes():
    weight = torch.nn.Parameter(torch.ones(3))
    weight.register_hook(abs), weight.register_post_accumulate_grad_hook(print)
    assert [*weight._backward_hooks.values(), *weight._post_accumulate_grad_hooks.values()] == [abs, print]


def test_an_optimizer_keeps_its_step_hooks_in_two_attributes():
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(3))])
    optimizer.register_step_pre_hook(abs), optimizer.register_step_post_hook(print)
    hooks = optimizer._optimizer_step_pre_hooks | optimizer._optimizer_step_post_hooks
    assert list(hooks.values()) == [abs, print]


def test_the_profiler_is_told_whose_hook_is_running():
    trainer = quiet_trainer(max_steps=1, callbacks=[LambdaCallback()])
    with spy(trainer.profiler, "profile") as profile:
        trainer.fit(Net(), loader())
    actions = {each.args[0] for each in profile.call_args_list}
    assert {"[Callback]LambdaCallback.on_train_start", "[LightningModule]Net.on_train_start"} <= actions


def test_torch_says_whether_a_profiler_is_running():
    with torch.profiler.profile():
        assert torch.autograd._profiler_enabled()
    assert not torch.autograd._profiler_enabled()


def test_the_store_that_started_the_processes_can_be_had_and_cloned():
    def run():
        torch.distributed.init_process_group("gloo", rank=int(os.environ["LOCAL_RANK"]))
        store = torch.distributed.distributed_c10d._get_default_store().clone()
        store.set(f"from {torch.distributed.get_rank()}", "hello")
        greeting = store.get(f"from {1 - torch.distributed.get_rank()}")
        torch.distributed.barrier()
        return greeting

    assert on_processes(2, run) == [b"hello"] * 2


@canary("_auto_add_worker_init_fn")
def test_lightning_seeds_the_processes_of_a_loader_that_has_no_function_of_its_own():
    os.environ["PL_SEED_WORKERS"] = "1"
    plain, own = loader(), loader(worker_init_fn=print)
    for each in (plain, own):
        _auto_add_worker_init_fn(each, 0)
    assert plain.worker_init_fn is not None and own.worker_init_fn is print


@canary("_checkpoint_io")
def test_a_strategy_and_the_asynchronous_plugin_keep_the_plugin_that_they_were_given():
    inner = pl.plugins.TorchCheckpointIO()
    outer = pl.plugins.AsyncCheckpointIO()
    assert DDPStrategy()._checkpoint_io is None and outer._checkpoint_io is None
    outer._checkpoint_io = inner
    assert outer.checkpoint_io is inner
    assert quiet_trainer(DDPStrategy(), plugins=[outer]).strategy._checkpoint_io is outer


@canary("_AcceleratorConnector")
def test_the_tuner_asks_the_accelerator_connector_whether_a_run_is_distributed():
    trainer = quiet_trainer()
    assert type(trainer._accelerator_connector) is _AcceleratorConnector
    with mock.patch.object(_AcceleratorConnector, "is_distributed", True), pytest.raises(ValueError, match="distrib"):
        pl.tuner.Tuner(trainer).scale_batch_size(Net())


@canary("_link_checkpoint")
def test_the_last_checkpoint_is_linked_by_one_method():
    saving = ModelCheckpoint(".", "best", save_last="link")
    with spy(saving, "_link_checkpoint") as link:
        fit(Net(), "auto", callbacks=[saving])
    assert [Path(name).name for name in link.call_args.args[1:]] == ["best.ckpt", "last.ckpt"]


@canary("_throughputs")
def test_the_throughput_monitor_keeps_a_counter_for_each_stage_and_gives_it_the_flops():
    module, monitor = Net(), pl.callbacks.ThroughputMonitor(len)
    module.flops_per_batch = 7
    with mock.patch("lightning.fabric.utilities.throughput.Throughput.update", autospec=True) as update:
        fit(module, "auto", max_steps=1, callbacks=[monitor])
    assert update.call_args.args[0] is monitor._throughputs[RunningStage.TRAINING]
    assert update.call_args.kwargs["flops"] == 7


def test_aborting_ends_all_process_groups():
    def run():
        torch.distributed.init_process_group("gloo", rank=int(os.environ["LOCAL_RANK"]))
        torch.distributed.barrier()
        torch.distributed.distributed_c10d._abort_process_group()
        return torch.distributed.is_initialized()

    assert on_processes(2, run) == [False] * 2


def test_torchs_quick_label_is_shown_by_the_profiler():
    with torch.profiler.profile() as finished, torch._C._profiler._RecordFunctionFast("ours"):
        pass
    assert "ours" in [event.name for event in finished.events()]


@canary("_limits _parse_ckpt_path")
def test_a_fit_resolves_its_checkpoint_path_and_limits_its_combined_loader():
    assert in_first_batch(lambda trainer, _: trainer.fit_loop._combined_loader._limits, limit_train_batches=3) == [3]
    trainer = quiet_trainer(max_steps=1)
    with spy(trainer._checkpoint_connector, "_parse_ckpt_path") as parse:
        trainer.fit(Net(), loader())
    assert parse.call_args.args[:2] == ("fit", None)


@canary("_device_mesh _collect_rank_zero_results")
def test_a_module_keeps_its_mesh_a_strategy_its_optimizers_and_a_launcher_takes_the_state_dict():
    module = Net()
    module._device_mesh = mesh = object()
    assert module.device_mesh is mesh
    assert in_first_batch(lambda trainer, _: trainer.strategy._optimizers is trainer.optimizers)
    assert "lightning_module.state_dict()" in inspect.getsource(_MultiProcessingLauncher._collect_rank_zero_results)


# The list itself

# Names that both the library and Lightning happen to use, each for something of its own.
COINCIDENCES = {
    "_callbacks",
    "_device",
    "_module",
    "_optimizers",
    "_run",
    "_samples",
    "_start",
    "_strategy",
    "_trainer",
}
OUTSIDE_THE_ADAPTER = {"_reductions", "_step_supports_amp_scaling", "_version"}


def private_names_in(paths):
    """Attributes, imports, overridden methods and names given as strings."""
    fields = {ast.Attribute: "attr", ast.alias: "name", ast.FunctionDef: "name", ast.Constant: "value"}
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    names = (getattr(node, fields.get(type(node), ""), None) for node in nodes)
    return {name for name in names if isinstance(name, str) and re.fullmatch(r"_[A-Za-z]\w*", name)}


def test_every_private_name_of_lightnings_has_a_canary():
    sources = (path.read_text(encoding="utf-8") for path in Path(lightning.__file__).parent.rglob("*.py"))
    theirs = {name for text in sources for name in re.findall(r"(?:\.|def |class )(_[A-Za-z]\w*)", text)}
    used = private_names_in((PACKAGE / "_lightning").glob("*.py"))
    assert used & theirs - WATCHED - COINCIDENCES == set()
    assert WATCHED - used <= OUTSIDE_THE_ADAPTER


def test_private_names_of_lightnings_stay_in_the_adapter():
    others = set(PACKAGE.rglob("*.py")) - set((PACKAGE / "_lightning").glob("*.py"))
    assert private_names_in(others) & WATCHED == OUTSIDE_THE_ADAPTER
