"""Sharding a module, or taking one that has sharded itself, and what Lightning then needs done in another way."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from lightning_dopt import _seeds
from lightning_dopt._engine.checkpoint.pieces import gathered
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.rule import Rule
from lightning_dopt._engine.sharded import meta, units
from lightning_dopt._engine.sharded.mesh import check_shards, group_mesh, has_shards
from lightning_dopt._engine.sharded.optimizers import refuse_whole_matrices
from lightning_dopt._lightning import hooks
from lightning_dopt._patching import patched
from lightning_dopt._shards import Cut, is_sharded, spread_like

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


def obstacle_in(rule: Rule) -> str | None:
    """Why it can't have a sharded model, on any machines."""
    if not rule.can_shard:
        return (
            f"{type(rule).__name__} needs whole weights. AllReduceSGD, DecentralizedSGD, LocalSGD and DiLoCo can shard"
        )
    if rule.vectorize:
        return "`vectorize` is for several workers in a process, and a shard belongs to one. Leave one of them out"
    if rule.compression is not None and math.isinf(rule.synchronous_steps):
        return "FSDP2 averages the gradients itself, so `compression` has nothing to apply to. Leave it out"
    return None


class Sharding:
    """It lasts as long as its strategy.

    Attributes:
        was_built_empty: Whether ``init_module(empty_init=True)`` has left a module's weights without values.
    """

    def __init__(self, rule: Rule, strategy: DDPStrategy, transport: Callable[[], Transport]) -> None:
        self._rule = rule
        self._strategy = strategy
        self._transport = transport
        self.was_built_empty = False
        self.begin_call()

    def begin_call(self) -> None:
        """Before any of the Trainer's entry points."""
        self._mesh: DeviceMesh | None = None
        self._to_load: tuple[Mapping[str, Any], bool] | None = None
        self._is_set_up = False
        self._unset: dict[str, nn.Module] = {}

    @property
    def _module(self) -> pl.LightningModule:
        assert self._strategy.lightning_module is not None
        return self._strategy.lightning_module

    @property
    def _processes(self) -> int:
        return self._strategy.num_nodes * self._strategy.num_processes

    @property
    def size(self) -> int:
        """The processes of a group."""
        if math.isinf(self._rule.synchronous_steps) or self._rule.sites is not None:
            return self._processes
        return self._strategy.num_processes if isinstance(self._rule.group_size, str) else self._rule.group_size

    @property
    def is_sharded(self) -> bool:
        return self._strategy.lightning_module is not None and has_shards(self._module)

    @property
    def is_wanted(self) -> bool:
        """Whether the module is sharded, or is going to be."""
        return self.is_sharded or (bool(self._rule.shard) and self.size > 1)

    # The mesh

    def _obstacle(self) -> str | None:
        workers = self._rule.workers or self._processes
        if workers != self._processes or self._processes % self.size:
            layout = (
                f"There are {workers} workers in groups of {self.size} on {self._processes} processes, and each shard"
                " needs a process of its own. Run one worker in each process"
            )
            return obstacle_in(self._rule) or layout
        return obstacle_in(self._rule)

    def _refuse_obstacle(self, cause: BaseException | None = None) -> None:
        if obstacle := self._obstacle():
            raise ValueError(f"The model can't be sharded. {obstacle}.") from cause

    def _own_mesh(self) -> DeviceMesh:
        if self._mesh is None:
            with self._transport().guard():
                self._mesh = group_mesh(self.size, self._strategy.root_device, self._transport().timeout)
            self._module._device_mesh = self._mesh
        return self._mesh

    def offer_mesh(self) -> None:
        """Once the processes have met."""
        if self.is_sharded:
            self._mesh = self._module.device_mesh
        if self._rule.shard:
            self._refuse_obstacle()
        if self._rule.shard and self.size > 1:
            self._own_mesh()

    @contextmanager
    def configuring(self) -> Iterator[None]:
        """Around ``configure_model``. A mesh takes process groups, so it is made only for a module that asks."""
        was_refused = False

        def mesh_of(_: pl.LightningModule) -> DeviceMesh | None:
            nonlocal was_refused
            was_refused = self._obstacle() is not None
            return None if was_refused else self._own_mesh()

        try:
            with patched((type(self._module), "device_mesh", property(mesh_of))):
                yield
        except (TypeError, AttributeError, AssertionError) as error:
            if was_refused:
                self._refuse_obstacle(error)
            raise

    # Setting up

    def check(self, trainer: pl.Trainer) -> None:
        """Before anything else is done to the module."""
        module = self._module
        transport = self._transport()
        if self._rule.shard and self.size == 1 < self._processes:
            transport.warn('`shard` has nothing to do in groups of one. Pass `group_size=`, such as `"node"`.')
        if not self.is_wanted:
            return
        self._refuse_obstacle()
        first = transport.rank - transport.rank % self.size
        check_shards(module, range(first, first + self.size), self._strategy.root_device)
        if self.was_built_empty and self._to_load is None and not meta.has_meta(module):
            raise ValueError(
                "`init_module(empty_init=True)` has left the weights without values. Pass `shard=True`, which builds"
                " the module on the meta device and then initialises it."
            )
        if any(isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.sparse for each in module.modules()):
            raise ValueError("FSDP2 needs dense gradients. Give the embedding `sparse=False`.")
        for callback in hooks.callbacks_of(trainer):
            if hooks.defines(callback, "on_before_exchange", "on_after_exchange"):
                raise ValueError(
                    f"{type(callback).__name__} looks at each worker's tensors in an exchange, which no process of a"
                    " sharded group has whole. Leave it out, or don't shard."
                )

    def apply(self) -> None:
        """Shard the module if that is left to us, and give values to what is on the meta device."""
        module = self._module
        rule = self._rule
        device = self._strategy.root_device
        if self.is_wanted and not self.is_sharded:
            by_hand = not module.automatic_optimization
            steps = [name for name in _STEPS[by_hand:] if is_overridden(name, module, pl.LightningModule)]
            kinds = [] if isinstance(rule.shard, bool) else rule.shard
            units.shard(module, self._own_mesh()["data_parallel"], kinds, steps, by_hand)
        if meta.has_meta(module):
            seed = self._transport().from_first(int(torch.randint(2**62, ())))
            with _seeds.preserved(device):
                _seeds.seed_globals(seed, device)
                self._unset = meta.materialize(module, device)
        self._is_set_up = True
        self.was_built_empty = False
        if self._to_load is not None:
            self.load_model(*self._to_load)
            self._to_load = None

    def check_optimizers(self, optimizers: list[Optimizer]) -> None:
        if self.is_sharded:
            for optimizer in optimizers:
                refuse_whole_matrices(optimizer, self._line(), self._strategy.root_device)

    def require_values(self) -> None:
        """After the hooks that could have set them."""
        if not self._unset:
            return
        everyones = self._transport().from_all([name for name, layer in self._unset.items() if meta.is_set(layer)])
        if missed := [name or "the module itself" for name in self._unset if not any(name in s for s in everyones)]:
            raise ValueError(
                f"Nothing has given values to {', '.join(missed[:8])}, built on the meta device. Give such a layer a"
                " `reset_parameters` method, or set its weights in `on_fit_start`."
            )

    def require_equal_batches(self, counts: Any) -> None:
        """Of an evaluation, in which each forward pass is a collective of the group."""
        if self.is_sharded and not (transport := self._transport()).alone():
            everyones = transport.from_all(counts)
            if any(theirs != everyones[rank - rank % self.size] for rank, theirs in enumerate(everyones)):
                raise ValueError(
                    f"The processes have {everyones} batches to evaluate, and those of a sharded group must have"
                    " equally many. Pad the data set, or limit the batches."
                )

    # Checkpoints

    def whole(self, state: Any, everywhere: bool) -> Any:
        """``state`` with whole tensors in process 0, or ``everywhere``. All processes must call it."""
        transport = self._transport()
        if not self.is_sharded or transport.isolated or not (everywhere or transport.rank < self.size):
            return state
        with transport.guard():
            return gathered(state, self._line(), keeps=everywhere or transport.rank == 0)

    def whole_model(self, state: dict[str, Any], everywhere: bool) -> dict[str, Any]:
        """As :meth:`whole` for the module's state, which is going to be overwritten with its worker's own."""
        if self.is_sharded:
            weights = self._module.named_parameters(remove_duplicate=False)
            state.update(
                {name: state[name].clone() for name, each in weights if name in state and not is_sharded(each)}
            )
        return self.whole(state, everywhere)

    def _line(self) -> DeviceMesh:
        """The mesh that the module is sharded over."""
        for unit in units.fsdp_units(self._module):
            unit.reshard()
        return Cut.of(next(filter(is_sharded, self._module.parameters()))).line

    def load_model(self, state: Mapping[str, Any], strict: bool) -> None:
        """Lightning loads before the module has its dtype and its memory."""
        module = self._module
        if not self._is_set_up and (self.is_sharded or meta.has_meta(module)):
            self._to_load = state, strict
            return
        if self.is_sharded:
            shards = {name: each for name, each in module.state_dict().items() if is_sharded(each) and name in state}
            state = {**state, **{name: spread_like(each, state[name]) for name, each in shards.items()}}
        module.load_state_dict(state, strict=strict)
