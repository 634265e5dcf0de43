"""Every private name of Lightning's, torchmetrics' and torch's that the library relies on.

When an upgrade fails one of these, `grep` for the name in `lightning_dopt/` finds what to repair.
"""

import ast
import inspect
import re
from functools import cache
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import lightning
import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.trainer import call
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

import lightning_dopt
from tests.engine.toys import Net, fit, loader

PACKAGE = Path(lightning_dopt.__file__).parent
IS_2_6 = hasattr(pl.callbacks, "WeightAveraging")

# Where each name lives, from the objects of `stock()`. A method's parameters follow it.
ATTRIBUTES = {
    "trainer": "_accelerator_connector _checkpoint_connector _data_connector _logger_connector _loggers"
    " _signal_connector _teardown()" + " _val_check_time_interval" * IS_2_6,
    "trainer._accelerator_connector": "_check_config_and_set_final_flags",
    "trainer._data_connector": "_prepare_dataloader(dataloader,shuffle,mode) _requires_distributed_sampler(dataloader)",
    "trainer._logger_connector": "_callback_metrics _first_loop_iter _logged_metrics _progress_bar_metrics",
    "trainer._signal_connector": "_sigterm_notifier_fn(signum,_) _slurm_sigusr_handler_fn(signum,_)",
    "trainer.fit_loop": "_can_stop_early _combined_loader _last_train_dl_reload_epoch _loaded_from_state_dict"
    " _restart_stage _restarting _resuming_from_checkpoint",
    "trainer.fit_loop._combined_loader": "_mode _spec",
    "trainer.fit_loop.epoch_loop": "_batches_that_stepped _get_monitor_value(key) _num_ready_batches_reached() _results"
    " _should_accumulate() _should_check_val_fx(data_fetcher)",
    "trainer.fit_loop.epoch_loop.automatic_optimization": "_make_backward_fn(optimizer) _skip_backward"
    " _make_zero_grad_fn(batch_idx,optimizer) _optimizer_step(batch_idx,train_step_and_backward_closure)",
    "trainer.fit_loop.epoch_loop.val_loop": "_has_run _module_mode",
    "trainer.precision_plugin": "_after_closure(model,optimizer)",
    "module": "_current_fx_name _metric_attributes _on_before_batch_transfer(batch,dataloader_idx)"
    " _param_requires_grad_state _trainer",
    "ddp": "_accelerator _checkpoint_io _configure_launcher() _launcher _layer_sync _lightning_module _model"
    " _parallel_devices _precision_plugin _process_group_backend _reset_optimizers_and_schedulers() _start_method"
    " _timeout",
    "launcher": "_already_fit _start_method _strategy",
    "call": "_call_callback_hooks _call_callbacks_state_dict(trainer) _call_lightning_module_hook _call_strategy_hook"
    " _interrupt(trainer,exception)",
    "checkpoint": "_monitor_candidates(trainer) _train_time_interval",
    "early_stopping": "_run_early_stopping_check(trainer)",
    "timer": "_duration _interval",
    "rich_bar": "_get_train_description",
    "metric": "_forward_cache _reductions",
    "fused": "_step_supports_amp_scaling",
    **({"averaging": "_latest_update_step"} if IS_2_6 else {}),
}
SINCE_2_6 = {"_latest_update_step", "_val_check_time_interval"}
# Names that both the library and Lightning happen to use, each for something of its own.
COINCIDENCES = {"_batches", "_callbacks", "_device", "_margin", "_module", "_next", "_run", "_start", "_warn"}


@cache
def stock():
    module, ddp = Net(), DDPStrategy()
    return SimpleNamespace(
        trainer=fit(module, "auto", max_steps=1),
        module=module,
        ddp=ddp,
        launcher=_MultiProcessingLauncher(ddp),
        call=call,
        checkpoint=pl.callbacks.ModelCheckpoint(),
        early_stopping=pl.callbacks.EarlyStopping("loss"),
        timer=pl.callbacks.Timer(),
        rich_bar=pl.callbacks.RichProgressBar,
        metric=MeanMetric(),
        fused=torch.optim.Adam(module.parameters(), fused=True),
        averaging=IS_2_6 and pl.callbacks.WeightAveraging(),
    )


@pytest.mark.parametrize(("owner", "entry"), [(o, entry) for o, text in ATTRIBUTES.items() for entry in text.split()])
def test_a_private_name_is_where_it_was(owner, entry):
    name, _, parameters = entry.partition("(")
    value = attrgetter(f"{owner}.{name}")(stock())
    if parameters:
        assert ",".join(inspect.signature(value).parameters) == parameters.rstrip(")")


def names_in(path):
    """Private attributes, overridden methods and names given as strings. A private import fails by itself."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        field = {ast.Attribute: "attr", ast.FunctionDef: "name", ast.Constant: "value"}.get(type(node), "")
        if isinstance(name := getattr(node, field, None), str) and re.fullmatch(r"_[a-z]\w*", name):
            yield name


def test_every_private_name_of_lightnings_has_a_canary():
    sources = (path.read_text(encoding="utf-8") for path in Path(pl.__file__).parent.rglob("*.py"))
    theirs = {name for text in sources for name in re.findall(r"(?:\.|def )(_[a-z]\w*)", text)}
    used = {name for path in (PACKAGE / "_lightning").glob("*.py") for name in names_in(path)}
    watched = {entry.partition("(")[0] for text in ATTRIBUTES.values() for entry in text.split()}
    assert used & theirs - watched - COINCIDENCES - {"_version"} == set()
    assert watched - used == set()


def test_private_names_of_lightnings_stay_in_one_place():
    # These are also names of the library's own.
    watched = {entry.partition("(")[0] for text in ATTRIBUTES.values() for entry in text.split()} | SINCE_2_6
    watched -= {"_model", "_strategy", "_trainer"}
    for path in set(PACKAGE.rglob("*.py")) - set((PACKAGE / "_lightning").glob("*.py")):
        assert watched.isdisjoint(names_in(path)), path
        assert not re.search(r"^from lightning\.\S+ import .*\b_", path.read_text(encoding="utf-8"), re.MULTILINE), path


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


def test_the_hook_after_the_closure_comes_after_unscaling_and_before_clipping():
    source = inspect.getsource(pl.plugins.MixedPrecision.optimizer_step)
    assert source.index("unscale_") < source.index("_after_closure")
    source = inspect.getsource(pl.plugins.Precision._after_closure)
    assert source.index("on_before_optimizer_step") < source.index("_clip_gradients")


def test_a_lazy_clone_notices_a_write_that_the_version_counter_misses():
    weight = torch.nn.Parameter(torch.ones(3))
    twin, version = torch._lazy_clone(weight.data), weight._version
    assert torch._C._is_cow_tensor(weight)
    weight.data.mul_(2)
    assert weight._version == version and not torch._C._is_cow_tensor(weight)
    assert twin.tolist() == [1, 1, 1]


def test_a_loader_keeps_its_persistent_processes_in_one_attribute():
    assert isinstance(loader(), DataLoader) and vars(loader())["_iterator"] is None


def test_the_store_that_started_the_processes_can_be_had_and_cloned():
    assert callable(torch.distributed.distributed_c10d._get_default_store)
    assert callable(torch.distributed.Store.clone)
