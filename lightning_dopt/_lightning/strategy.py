"""The engine as a Lightning strategy. It answers Lightning's calls, and leaves the work to its parts."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.optimizer import _optimizers_to_device
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.distributed import ReduceOp
from typing_extensions import override

from lightning_dopt._engine import preflight
from lightning_dopt._engine.comm.transport import PeerError, Transport
from lightning_dopt._engine.module.optimizers import with_inner
from lightning_dopt._engine.rule import Rule
from lightning_dopt._engine.run import Run
from lightning_dopt._engine.sharded.meta import has_meta
from lightning_dopt._engine.sharded.optimizers import sharded_state
from lightning_dopt._flat import standalone
from lightning_dopt._lightning import early
from lightning_dopt._lightning.checkpoint_io import made_atomic
from lightning_dopt._lightning.checkpointer import Checkpointer
from lightning_dopt._lightning.connectors import CheckpointConnector, DataConnector
from lightning_dopt._lightning.driver import Driver
from lightning_dopt._lightning.launcher import Launcher
from lightning_dopt._lightning.loops import FitLoop
from lightning_dopt._lightning.ranks import Ranks
from lightning_dopt._lightning.session import Session
from lightning_dopt._lightning.sharding import Sharding
from lightning_dopt._lightning.stopping import Signals
from lightning_dopt._patching import nothing, patched


class Adapter(Rule, DDPStrategy):
    """It is a DDPStrategy for its launchers and collectives, and because other code checks. It wraps no model.

    Attributes:
        fit_session: That of the latest ``fit`` in this process.
        checkpointer: What writes, reads and removes checkpoints.
        sharding: What hands the module to FSDP2, and takes its shards into and out of checkpoints.
    """

    fit_session: Session | None = None
    checkpointer: Checkpointer
    sharding: Sharding
    _offered = False
    _own_plugin: CheckpointIO | None = None
    _trainers_plugin: CheckpointIO | None = None
    """The checkpoint plugin that was set on the strategy, and the one that the latest Trainer left it with."""

    def __init__(
        self, start_method: Any, timeout: timedelta, process_group_backend: str | None, cluster_environment: Any
    ) -> None:
        interactive = hasattr(sys, "ps1") or sys.flags.interactive
        given = set(vars(self))
        self._patience = timeout
        super().__init__(
            start_method=start_method or ("fork" if interactive else "popen"),
            timeout=timeout,
            process_group_backend=process_group_backend,
            cluster_environment=cluster_environment,
        )
        self._given = process_group_backend, cluster_environment
        self._make_parts()
        self._own_attributes = frozenset((vars(self).keys() - given) | vars(Adapter).keys())

    def _make_parts(self) -> None:
        self.sharding = Sharding(self, self, self._transport)
        self.checkpointer = Checkpointer(self, self, self._transport, self.sharding)

    def check_setup(self, trainer: pl.Trainer, workers: int) -> None:
        """Called once the optimizers exist, to refuse what can't work. ``workers`` counts those of all processes."""

    def _equip(self, run: Run) -> None:
        """Called just before ``start``. Like those made there, the attributes made here last as long as the run."""

    @property
    def _driver(self) -> Driver | None:
        return None if self.fit_session is None else self.fit_session.driver

    # Meeting a Trainer

    @property  # type: ignore[override]
    def accelerator(self) -> Any:
        return self._own_accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        self._own_accelerator = accelerator

    @property  # type: ignore[override]
    def _accelerator(self) -> None:
        """Only a new Trainer reads this, first of all, to learn whether the user chose an accelerator here.

        It would take the devices and precision that an earlier Trainer left for such a choice, and there is no hook.
        """
        if self._own_accelerator is not None:
            self.accelerator = self.precision_plugin = self.parallel_devices = None  # type: ignore[assignment]
            if self._checkpoint_io is self._trainers_plugin:
                self._checkpoint_io = self._own_plugin
            self._process_group_backend, self.cluster_environment = self._given
            self.optimizers = []
            self.lr_scheduler_configs = []
            self.fit_session = None
            self.checkpointer.forget_fit()
            self.connect(None)  # type: ignore[arg-type]
        self._own_plugin = self._checkpoint_io

    @_accelerator.setter
    def _accelerator(self, accelerator: Any) -> None:
        self._own_accelerator = accelerator

    @override
    def __eq__(self, other: object) -> bool:
        """A Trainer first compares its strategy with "auto". If it then refuses it, it prints its ``repr``."""
        self._offered = self._offered or (isinstance(other, str) and other == "auto")
        return self is other

    __hash__ = object.__hash__

    def _import_hint(self) -> str | None:
        if not self._offered or self._own_accelerator is not None:
            return None
        paths = "`lightning_dopt` for a `lightning.pytorch` Trainer, and from `lightning_dopt.pytorch_lightning`"
        return f"{type(self).__name__}(...). Import it from {paths} for a `pytorch_lightning` one"

    @override
    def __dir__(self) -> list[str]:
        """A debugger reads all that is listed."""
        return [name for name in super().__dir__() if name != "_accelerator"]

    @override
    def __getstate__(self) -> dict[str, Any]:
        transient = {"fit_session", "checkpointer", "sharding"}
        transient.update(self.fit_session.made_in_start if self.fit_session else ())
        return {name: value for name, value in super().__getstate__().items() if name not in transient}

    @override
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._make_parts()

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        """DDP's names stay DDP's."""

    # Setting up

    @override
    def _configure_launcher(self) -> None:
        """The last thing that a new Trainer does to its strategy."""
        self._trainers_plugin = self._checkpoint_io
        self._launcher = None
        if self._processes > 1 and self._start_method == "popen":
            super()._configure_launcher()
        elif self._processes > 1:
            self._launcher = Launcher(self, self._start_method, self._prepare)

    def _prepare(self, trainer: pl.Trainer) -> None:
        """In the process that starts the others, and in each of those."""
        trainer.fit_loop.__class__ = FitLoop
        trainer._data_connector.__class__ = DataConnector
        trainer._checkpoint_connector.__class__ = CheckpointConnector
        trainer._signal_connector.__class__ = Signals
        self.checkpointer.begin_call()
        self.sharding.begin_call()
        if self._processes > 1 and torch.distributed.is_initialized() and torch.distributed.get_world_size() == 1:
            torch.distributed.destroy_process_group()  # an earlier run's mesh needed it
        if trainer.state.fn == "fit":
            self._check_processes()
            self.checkpointer.forget_fit()

    def _check_processes(self) -> None:
        if (tasks := super().world_size) != self._processes:
            raise ValueError(
                f"{type(self.cluster_environment).__name__} has {tasks} processes (tasks), but the Trainer"
                f" has devices={self.num_processes} x num_nodes={self.num_nodes} = {self._processes}. Make them equal."
            )
        if self.workers is not None and self.workers < self._processes:
            raise ValueError(
                f"`workers={self.workers}` is fewer than the {self._processes} processes, and each needs at least one."
                " Use more workers or fewer devices."
            )

    @override
    def setup_environment(self) -> None:
        trainer = self._trainer
        self._prepare(trainer)
        if trainer.state.fn == "fit":
            self.fit_session = Session(self, trainer, self.checkpointer, self._equip, self._own_attributes)
        super().setup_environment()
        self.checkpointer.note_folders()
        self.sharding.offer_mesh()

    @override
    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """A model that is to be sharded must not be made whole on the device."""
        if self.shard:
            with torch.device("meta") if empty_init else nullcontext(), self.precision_plugin.tensor_init_context():
                yield
            return
        self.sharding.was_built_empty |= bool(empty_init)
        with super().tensor_init_context(empty_init):
            yield

    @override
    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        with self.sharding.configuring():
            yield

    @override
    def setup_distributed(self) -> None:
        if self._processes > 1:
            if self.group_size != 1 or self.shard:  # a group's own messages and the others' use two communicators
                os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
            super().setup_distributed()
            if self.group_size != 1 and self._transport().nccl:
                _warn_if_communicators_take_turns()
        elif (self.workers or 1) > 1:
            reset_seed()  # as DDP does, so that `setup` draws the same on any number of processes

    @override
    def setup(self, trainer: pl.Trainer) -> None:
        module = trainer.lightning_module
        session = self.fit_session
        transport = self._transport()
        self.accelerator.setup(trainer)
        self.sharding.check(trainer)
        self.precision_plugin.convert_module(module)
        if trainer.state.fn != "fit" or session is None:
            self._place_module(module, transport)
            self.setup_precision_plugin()
            return
        shards = self.sharding.size if self.sharding.is_wanted else None
        layout = session.agree(transport, bool(self._layer_sync), shards).layout
        if self.checkpointer.resume is not None:
            self.checkpointer.resume.undo_rounding(module)
        if self._layer_sync:
            self.model = self._layer_sync.apply(module)
        self._place_module(module, transport)
        self.optimizers = []
        self.lr_scheduler_configs = []
        session.claim_memory()  # configure_optimizers may deal out the data
        self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        _optimizers_to_device(self.optimizers, self.root_device)
        session.take_optimizers()
        self.sharding.check_optimizers(with_inner(self.optimizers, torch.optim.Optimizer))
        self.check_setup(trainer, layout.workers)
        session.join_hyperparameters()

    def _place_module(self, module: pl.LightningModule, transport: Transport) -> None:
        if not self.sharding.is_wanted and not has_meta(module):
            self.model_to_device()
        preflight.copy_from_first(module, transport)
        self.sharding.apply()
        self.model_to_device()

    @override
    def on_train_start(self) -> None:
        self.sharding.require_values()

    @override
    def on_validation_start(self) -> None:
        trainer = self._trainer
        self.sharding.require_equal_batches(
            trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        )

    @override
    def on_test_start(self) -> None:
        self.sharding.require_equal_batches(self._trainer.num_test_batches)

    @override
    def on_predict_start(self) -> None:
        self.sharding.require_equal_batches(self._trainer.num_predict_batches)

    @property
    def _trainer(self) -> pl.Trainer:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    @override
    def on_exception(self, exception: BaseException) -> None:
        self.checkpointer.broken_off = False
        if isinstance(exception, PeerError):
            self._transport().isolate()
        if self.fit_session is not None:
            self.fit_session.requeue_if_due()
        super().on_exception(exception)

    @override
    def teardown(self) -> None:
        if self.fit_session is not None:
            self.fit_session.close()
        on_device = [(self.lightning_module, "cpu", nothing), (self, "_optimizers", [])]
        with patched(*on_device) if self.sharding.is_sharded else nullcontext():
            super().teardown()

    # The processes, and the collectives that Lightning and users call on them

    @property
    def _processes(self) -> int:
        return self.num_nodes * self.num_processes

    def _transport(self) -> Transport:
        if self.fit_session is not None and self.fit_session.setting is not None:
            return self.fit_session.setting.transport
        joined = self._processes > 1 and torch.distributed.is_initialized()
        rank, size = (super().global_rank, self._processes) if joined else (0, 1)
        return Transport(rank, size, self.root_device, self._patience)

    @property
    def _ranks(self) -> Ranks | None:
        return None if self.fit_session is None else self.fit_session.ranks

    @property
    @override
    def world_size(self) -> int:
        size = super().world_size
        return size if self._ranks is None or size != self._processes else self._ranks.world_size()

    @property
    @override
    def global_rank(self) -> int:
        return super().global_rank if self._ranks is None else self._ranks.global_rank(super().global_rank)

    @property
    @override
    def local_rank(self) -> int:
        if self._ranks is not None:
            self._ranks.note_local_rank()
        return super().local_rank

    @property
    @override
    def root_device(self) -> torch.device:
        assert self.parallel_devices is not None
        return self.parallel_devices[super().local_rank]

    @property
    @override
    def is_global_zero(self) -> bool:
        return super().global_rank == 0

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        count = self.reduce(torch.tensor(int(decision), device=self.root_device), reduce_op=ReduceOp.SUM)
        return bool(count == self._processes if all else count)

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if not (transport := self._transport()).alone():
            with transport.guard():
                super().barrier()

    @override
    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if (transport := self._transport()).alone():
            return obj
        with transport.guard():
            return super().broadcast(obj, src)

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        driver = self._driver
        if driver is not None and driver.logs.is_handing_over:
            return tensor
        if self._ranks is not None and reduce_op == "sum":
            self._ranks.note_gathering("reduce")
        if (transport := self._transport()).alone():
            return tensor
        if driver is not None:
            driver.refuse_in_turn("reduce")
        with transport.guard():
            return super().reduce(tensor, group, reduce_op)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self._driver is not None:
            self._driver.refuse_in_turn("all_gather")
        if self._ranks is not None:
            self._ranks.note_gathering("all_gather")
        return tensor if self._transport().alone() else super().all_gather(tensor, group, sync_grads)

    @override
    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with nullcontext() if self._driver is None else patched((self._driver.run.groups, "blocked", True)):
            yield

    # Checkpoints

    @property
    @override
    def checkpoint_io(self) -> CheckpointIO:
        return made_atomic(self._checkpoint_io)

    @checkpoint_io.setter
    def checkpoint_io(self, plugin: CheckpointIO) -> None:
        self._checkpoint_io = plugin

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        state = self.sharding.whole_model(super().lightning_module_state_dict(), self.checkpointer.is_local)
        state.update(standalone(dict(state)))
        return state

    @override
    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        state = super().optimizer_state(optimizer)
        if self.checkpointer.is_spread and self.sharding.is_sharded:  # each process's own file has its shard of it
            return state | {"state": {}}
        return self.sharding.whole(state, everywhere=False)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self.sharding.load_model(checkpoint["state_dict"], strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        states = checkpoint["optimizer_states"]
        if self.sharding.is_sharded:
            states = list(map(sharded_state, self.optimizers, states))
        super().load_optimizer_state_dict({**checkpoint, "optimizer_states": states})

    @override
    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self.checkpointer.load(checkpoint_path, *args, **kwargs)

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        self.checkpointer.save(checkpoint, filepath, storage_options)

    @override
    def remove_checkpoint(self, filepath: Any) -> None:
        self.checkpointer.remove(filepath)


def _warn_if_communicators_take_turns() -> None:
    version = torch.version.cuda
    is_old = tuple(map(int, version.split(".")[:2])) < (12, 3) if version else torch.version.hip is not None
    if is_old and os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] != "0":
        rank_zero_warn(
            "Groups need `NCCL_LAUNCH_ORDER_IMPLICIT=1`. Below CUDA 12.3, and under ROCm, that makes a group's"
            " gradients wait for the exchange between groups, so it does not overlap with the steps. The result is the"
            " same. For the overlap, use a driver and a build of torch for CUDA 12.3 or later."
        )


early.answer_for(Adapter)
