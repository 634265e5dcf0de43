"""The one place that chooses a run's modes. Everything else is handed the objects, and does not ask which they are."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from lightning_dopt._engine.comm.agreement import Rendezvous
from lightning_dopt._engine.comm.layout import Layout
from lightning_dopt._engine.comm.link import Link
from lightning_dopt._engine.comm.process_link import ProcessLink
from lightning_dopt._engine.comm.transport import Transport
from lightning_dopt._engine.federated.rule import FederatedRule
from lightning_dopt._engine.federated.schedule import Rounds
from lightning_dopt._engine.forward import Forward
from lightning_dopt._engine.gradients import Adjustment
from lightning_dopt._engine.groups import Groups
from lightning_dopt._engine.loop import TrainingLoop
from lightning_dopt._engine.module.worker_module import WorkerModule
from lightning_dopt._engine.one_group import OneGroup
from lightning_dopt._engine.rule import Rule
from lightning_dopt._engine.schedule import Schedule
from lightning_dopt._engine.sharded.groups import ShardedGroups
from lightning_dopt._engine.sharded.link import ShardLink
from lightning_dopt._engine.sharded.module import Peers, ShardedModule
from lightning_dopt._engine.sites.link import SiteLink
from lightning_dopt._engine.step import Step
from lightning_dopt._engine.turns import Turns
from lightning_dopt._engine.vectorized.directions import BatchedForward
from lightning_dopt._engine.vectorized.step import BatchedStep
from lightning_dopt._engine.workers.storage import FlatRows, SharedModel, Storage
from lightning_dopt._engine.workers.workers import Workers
from lightning_dopt.codecs import Codec

_UNLIMITED = 2**31


@dataclass(frozen=True)
class Modes:
    schedule: Schedule
    storage: Storage
    link: Callable[[Transport, int], Link]
    step: Callable[[Workers, Turns, Groups, Adjustment, TrainingLoop], Step]
    forward: Callable[[Workers, Turns, Groups, TrainingLoop], Forward]
    at_once: int
    """The most workers whose passes are in memory at a time."""
    groups: Callable[..., Groups]
    module: Callable[..., WorkerModule]
    gradient_compression: torch.dtype | Codec | None


def modes_of(rule: Rule) -> Modes:
    at_once = _UNLIMITED if rule.vectorize is True else max(1, rule.vectorize)
    has_one_model = math.isinf(rule.synchronous_steps)
    return Modes(
        schedule=Rounds(rule, at_once) if isinstance(rule, FederatedRule) and rule.is_federated else Schedule(rule),
        storage=SharedModel() if has_one_model else FlatRows(),
        link=ProcessLink if rule.sites is None else SiteLink,
        step=partial(BatchedStep, limit=at_once) if rule.vectorize else Step,
        forward=partial(BatchedForward, limit=at_once) if rule.vectorize else Forward,
        at_once=at_once,
        groups=OneGroup if has_one_model else Groups,
        module=WorkerModule,
        gradient_compression=rule.compression if has_one_model else None,
    )


def with_shards(modes: Modes, rendezvous: Rendezvous, layout: Layout) -> Modes:
    peers = Peers(rendezvous.transport, has_several_groups=modes.schedule.held(layout).groups > 1)
    return replace(
        modes,
        link=ShardLink if modes.link is ProcessLink else modes.link,
        groups=partial(ShardedGroups, rendezvous=rendezvous),
        module=partial(ShardedModule, peers=peers),
    )
