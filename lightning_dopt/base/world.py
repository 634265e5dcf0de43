"""The tools that a rule is written with."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_dopt import arguments, codecs
from lightning_dopt._carried import carried_by
from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.continual import replay
from lightning_dopt._engine.continual.replay import Replay
from lightning_dopt._engine.exchanges.clocks import Hosts
from lightning_dopt._engine.exchanges.complete import AllToAll
from lightning_dopt._engine.exchanges.gather import BufferMean, Gather
from lightning_dopt._engine.exchanges.handle import Declaration
from lightning_dopt._engine.exchanges.ledger import Traffic
from lightning_dopt._engine.exchanges.mean import Mean
from lightning_dopt._engine.exchanges.neighbours import Neighbours
from lightning_dopt._engine.exchanges.participants import Participants
from lightning_dopt._engine.exchanges.point_to_point import PointToPoint
from lightning_dopt._engine.exchanges.routes import Router
from lightning_dopt._engine.exchanges.scope import KINDS, Tensors
from lightning_dopt._engine.federated.aggregated import Aggregated
from lightning_dopt._engine.federated.federation import Federation
from lightning_dopt._engine.module.gradient_hooks import gradient_hooks
from lightning_dopt._engine.module.worker_module import WorkerModule
from lightning_dopt._engine.probe import Probe
from lightning_dopt._engine.run import Run
from lightning_dopt._engine.workers.outer import OuterOptimizer
from lightning_dopt._engine.workers.state import PerWorker, Worker
from lightning_dopt._engine.workers.stores import Kind
from lightning_dopt._plain import CPU, decode
from lightning_dopt._shards import local_of
from lightning_dopt._stacks import in_layout, stack_behind, stacked, together
from lightning_dopt.aggregators import Aggregator
from lightning_dopt.base.clients import Clients
from lightning_dopt.memory import EpisodicMemory
from lightning_dopt.topologies import Complete, Topology, TopologyLike
from lightning_dopt.vector import Vector

Only = Sequence[str] | Callable[[], Collection[str]] | None

_LIKE: tuple[Kind, ...] = ("weights", "zeros", "change", "buffers", "scratch")


def _entries_of(module: WorkerModule, only: Only) -> set[str]:
    if only is None:
        return {*module.parameters, *module.buffers.named}
    return set(only()) if callable(only) else arguments.matching("only", only, module.root)


class World:
    """A run's workers, state and exchanges, as ``strategy.world``. A rule declares the last two in its ``start``."""

    def __init__(self, run: Run) -> None:
        self._rule = run.rule
        self._layout = run.layout
        self._position = run.position
        self._loop = run.loop
        self._seeds = run.seeds
        self._budget = run.budget
        self._feed = run.feed
        self._workers = run.workers
        self._rows = run.rows
        self._module = run.module
        self._roster = run.roster
        self._training = run.training
        self._turns = run.turns
        self._step = run.step
        self._probe = Probe(run)
        self._health = run.health
        self._adjustment = run.adjustment
        self._transport = run.transport
        self._link = run.link
        self._sites = run.sites
        self._ledger = run.ledger
        self._exchanges = run.exchanges
        self._scopes = run.scopes
        self._optimizers = run.optimizers
        self._companions = run.companions
        self._saved_values = run.saved_values
        self._fresh_workers = run.fresh_workers
        self._clients = Clients(run.training) if isinstance(run.training, Federation) else None

    # Workers

    @property
    def workers(self) -> list[Worker]:
        """This process's workers, a group counting as one. In a federated rule it is the server alone."""
        return list(self._roster.workers)

    def each(self, *lists: Sequence[Vector]) -> Iterator[tuple[Vector, ...]]:
        """As ``zip`` over lists with a vector for each worker, for the methods that work in place.

        Under ``vectorize`` it may give only one tuple, whose vectors stand for all workers at once.
        """
        return together(*lists) if self._rule.vectorize else zip(*lists, strict=True)

    @property
    def size(self) -> int:
        """The workers of all processes, a group counting as one: the n of the equations."""
        return self._training.size

    @property
    def members(self) -> int:
        """The workers of all processes with every member of a group: the strategy's ``workers``."""
        return self._layout.workers

    def weigh_workers(self, weights: Sequence[float]) -> None:
        """From now on, means and the consensus weigh the ``size`` workers in these proportions. They are not saved."""
        if self._clients is not None:
            raise ValueError("Clients are weighed by the `share` with which they are added to a mean.")
        if len(weights) != self._layout.groups:
            raise ValueError(f"{self._rule!r} has {len(weights)} values for {self._layout.groups} workers, or groups.")
        total = sum(weights)
        self._rows.weighing = [weight / total for weight in weights]

    @property
    def fresh_workers(self) -> list[int]:
        """The workers of all processes that have joined a resumed run without state of their own."""
        return list(self._fresh_workers)

    @property
    def clients(self) -> Clients:
        """The tools of a federated rule."""
        if self._clients is None:
            raise RuntimeError(f"{type(self._rule).__name__} has no clients, since it has no `choose_cohort`.")
        return self._clients

    @property
    def step(self) -> int:
        """The step that is running, counted from 1. Between batches it is the last that was completed."""
        return self._position.step + self._turns.in_step

    @property
    def steps_per_epoch(self) -> int | None:
        """None if the loader has no length."""
        batches = self._feed.loaders().steps
        return None if batches is None else -(-batches // self._loop.accumulation())

    @property
    def losses(self) -> dict[int, Tensor]:
        """The loss of each of this process's workers on the latest batch, unless it skipped that."""
        return dict(self._turns.losses)

    def param_groups(self, frozen: bool = True) -> dict[str, dict[str, Any]]:
        """For each weight in the module's optimizers, its group of settings, such as ``"lr"``.

        A weight that was trained and then ``frozen`` stays in the vectors, and here unless that is False.
        """
        weights = self._module.weights.named
        groups = self._module.param_groups()
        return {name: group for name, group in groups.items() if frozen or weights[name].requires_grad}

    def optimizer_state(self, worker: Worker) -> dict[str, dict[str, Any]]:
        """For each weight in the module's optimizers, a worker's own state, such as ``"momentum_buffer"``.

        The dicts may be changed, before or after ``batch.train()``.
        """
        module = self._module
        states = self._rows.replicas[worker._row].states
        owners = {p: each for each in module.optimizers.all for group in each.param_groups for p in group["params"]}
        return {name: states[owners[p]][p] for name, p in module.weights.named.items() if p in owners}

    def set_optimizer_state(self, key: str, vectors: Sequence[Vector]) -> None:
        """Copy a vector for each worker into its :meth:`optimizer_state` of that name."""
        states = [self.optimizer_state(worker) for worker in self.workers]
        stack = stack_behind(vectors)
        for name in states[0]:
            own = [each[name] for each in states]
            rows = self._step.stack_of_state(self._module.weights.named[name], key, own)
            if stack is not None and rows is not None:
                rows.copy_(stack.named[name])
                continue
            for state, vector in zip(own, vectors, strict=True):
                if state.get(key) is None:
                    state[key] = torch.empty_like(self._module.weights.named[name].detach())
                local_of(state[key]).copy_(vector.named[name])

    @property
    def gradient_hooks(self) -> list[str]:
        """The names of the user's hooks that may change a gradient, such as by a mask."""
        return gradient_hooks(self._loop, before_step=True)

    # State

    def shared(self, name: str, like: str = "weights", *, on_host: bool = False) -> Vector:
        """A vector that the rule keeps equal on all processes. It is saved, and grows when weights are unfrozen.

        ``like="weights"`` and ``"buffers"`` start as the model's, and follow hooks' edits to it. ``"zeros"``
        starts at zero. So do ``"change"``, a difference between models, which an edit to an entry sets to zero again,
        and ``"scratch"``, which is not saved. With ``on_host`` it takes no device memory.
        """
        return self._declare(name, like, True, on_host)[0]

    def per_worker(self, name: str, like: str = "weights", *, on_host: bool = False) -> PerWorker[Vector]:
        """As :meth:`shared`, with a vector for each worker."""
        return self._declare(name, like, False, on_host)

    def scratch(self, count: int) -> list[Vector]:
        """New vectors of zeros like the weights as they are now. They lie side by side, and are not saved."""
        return stacked(self._rows.weights, count)

    def _declare(self, name: str, like: str, shared: bool, on_host: bool) -> PerWorker[Vector]:
        kind = cast(Kind, arguments.choice("like", like, _LIKE))
        size = (self._rows.buffers if kind == "buffers" else self._rows.weights).nbytes
        device = CPU if on_host else self._rows.device
        if device == self._rows.device:
            self._budget.claim(each=0 if shared else size, shared=size if shared else 0)
        return self._rows.add_vectors(name, kind, shared, device)

    def shared_values(self, name: str, /, **defaults: Any) -> SimpleNamespace:
        """Numbers, tensors and other plain values that the rule keeps equal on all processes.

        They are saved. After a resume they have their saved values at once, so later declarations may depend on them.
        """
        [values] = self._rows.add_values(name, defaults, shared=True)
        vars(values).update(decode(self._saved_values.get(name, {}), self._rows.device, trusted=True))
        return values

    def per_worker_values(self, name: str, /, **defaults: Any) -> PerWorker[SimpleNamespace]:
        """As :meth:`shared_values`, for each worker."""
        return self._rows.add_values(name, defaults, shared=False)

    def module_values(self, name: str, /, **defaults: Any) -> SimpleNamespace:
        """Values that stay with the module from one ``fit`` to the next, also through forked processes.

        Only its first ``fit`` gives them the ``defaults``. They are not saved, and not put into the module.
        """
        return carried_by(self._module.root).setdefault(name, SimpleNamespace(**defaults))

    def optimizer(self, name: str, factory: Callable[..., Optimizer] | None, vector: Vector) -> OuterOptimizer:
        """An optimizer for a shared ``vector``, made by ``factory`` from parameters. None is SGD at rate 1."""
        if name in self._optimizers:
            raise ValueError(f"The rule has an optimizer named {name!r} already.")
        # Optimizers that share a vector each step a part of it.
        known = any(optimizer._model is vector for optimizer in self._optimizers.values())
        if factory is not None and not known and vector.schema.device == self._rows.device:
            self._budget.claim(shared=2 * vector.schema.nbytes)
        self._optimizers[name] = OuterOptimizer(factory, vector, self._module.param_groups)
        return self._optimizers[name]

    def replay(
        self, memory: EpisodicMemory, *, each_task: bool, epochs_per_task: int | None = None, advice: str = ""
    ) -> Replay:
        """Gradients on past tasks: one for ``each_task``, or one for a draw from all. The memory is saved.

        A task is a ``fit``, or ``epochs_per_task`` epochs. All workers must share their weights. ``advice`` ends the
        error that is raised if the gradients would not fit in memory.
        """
        if not math.isinf(self._rule.synchronous_steps) or replay.KEY in self._companions:
            raise ValueError("A rule can have one replay, and only if its `synchronous_steps` is `math.inf`.")
        feed = self._feed
        self._companions[replay.KEY] = declared = Replay(
            calls=self._loop,
            transport=self._transport,
            seed=self._seeds.root,
            sources=lambda: feed.sources,
            memory=memory,
            each_task=each_task,
            epochs_per_task=epochs_per_task,
            advice=advice,
            workers=self._workers,
        )
        declared.total = partial(self._sum, replay.KEY) if self.members > 1 else None
        return declared

    # Exchanges

    def _declaration(
        self, name: str, compression: Any, buffers: bool, period: int, on_host: bool = False
    ) -> Declaration:
        wire = codecs.checked("compression", self._rule.compression if compression is ... else compression)
        return Declaration(
            rows=self._rows,
            link=self._link,
            channel=self._link.channel(name, wire, on_host),
            ledger=self._ledger,
            before_sending=self._training.before_sending,
            carries_buffers=buffers,
            period=period,
        )

    def _participants(self, only: Only, buffers: bool, shown: bool = True) -> Participants:
        patterns = only if only is None or callable(only) else arguments.patterns("only", only)
        return self._training.participants(partial(_entries_of, self._module, patterns), buffers, shown)

    def mean(
        self,
        name: str,
        *,
        buffers: bool = True,
        only: Only = None,
        compression: Any = ...,
        period: int = 1,
        on_host: bool = False,
        delayed: bool = True,
        aggregator: Aggregator | None = None,
        decay: float = 1.0,
    ) -> Mean:
        """An exchange that gives every process the weighted mean of the workers' vectors.

        Args:
            name: It appears in errors, checkpoints and the profiler.
            buffers: Whether the workers' floating-point buffers go along and are averaged. Of a step's exchanges,
                the one that moves the weights should take them.
            only: Glob patterns of the only entries that travel, or a function that returns their names. That is called
                again whenever the model changes.
            compression: By default the strategy's.
            period: The steps between its uses, for the summary at the start.
            on_host: Whether its messages, errors and result are kept in host memory, and travel over gloo.
            delayed: False if the rule always finishes it within a step. A resume then drops one that was in flight.
            aggregator: In a federated rule, what combines the vectors in place of the mean, and the buffers apart.
                Every process then gets every client's vector, and the exchange must be finished within its round.
            decay: What a codec's error feedback keeps of the error from one exchange to the next.
        """
        if aggregator is not None and self._clients is None:
            raise ValueError("An `aggregator` combines clients. Other rules can apply one to a `gather`.")
        declaration = self._declaration(name, compression, buffers, period, on_host)
        declaration.channel.decay = decay
        participants = self._participants(only, buffers)
        if aggregator is not None:
            return cast(Mean, self._exchanges.add(Aggregated(declaration, participants, aggregator)))
        return self._exchanges.add(Mean(replace(declaration, may_stay_in_flight=delayed), participants))

    def rounds(self, means: Sequence[Mean], settle: Callable[[], None], take: Callable[[int], None]) -> None:
        """Say that these means, one for each fragment, take turns evenly over their period. ``sites`` needs that.

        A site that is behind calls ``settle()`` to finish the round that is in flight, if there is one, and
        ``take(fragment)`` for a whole round at once.
        """
        if self._sites is not None:
            self._sites.declare(means, settle, take)

    def gather(
        self,
        name: str,
        *,
        buffers: bool = True,
        only: Only = None,
        compression: Any = ...,
        period: int = 1,
    ) -> Gather:
        """An exchange that gives every process every worker's vector. The arguments are those of :meth:`mean`."""
        along = None
        if buffers:
            declaration = self._declaration(f"{name} buffers", None, buffers=True, period=period)
            along = self._exchanges.add(BufferMean(declaration, self._participants(only, buffers=True, shown=False)))
        declaration = self._declaration(name, compression, buffers=False, period=period)
        return self._exchanges.add(Gather(declaration, self._participants(only, buffers=False), along))

    def neighbours(
        self,
        name: str,
        topology: TopologyLike,
        *,
        permute: bool = False,
        copies: PerWorker[Vector] | None = None,
        buffers: bool = True,
        compression: Any = ...,
        period: int = 1,
    ) -> Neighbours:
        """An exchange along the edges of a graph, which advances once in each ``period``.

        ``permute`` relabels the workers at random each time. ``copies`` is a :meth:`per_worker` state that tracks what
        the neighbours know: a worker sends only its difference from its copy, and the copy moves by what arrives. The
        other arguments are those of :meth:`mean`.
        """
        graph = topology if isinstance(topology, Topology) else Topology.of(topology)
        if self._clients is not None:
            raise ValueError("Clients have no neighbours, since they train one after another.")
        graph._check(self._layout.groups)
        declaration = self._declaration(name, compression, buffers, period)
        router = Router(graph, permute, self._seeds)
        before_update = self._adjustment.before_update
        if type(graph) is Complete and declaration.channel.codec is None and copies is None:
            return self._exchanges.add(AllToAll(declaration, router, self._position, before_update))
        return self._exchanges.add(PointToPoint(declaration, router, self._position, before_update, copies))

    def sum(self, name: str, tensor: Tensor) -> Tensor:
        """Sum a small tensor over the processes, in place and at once."""
        self._training.require_all(name)
        self._sum(name, tensor)
        return tensor

    def _sum(self, name: str, tensor: Tensor) -> None:
        """Within a step it is part of the training's traffic."""
        if self._turns.in_step:
            self._training.charge_sum(tensor.nbytes)
        Channel(name, self._transport).sum(tensor)

    def exact_mean(self, vectors: Sequence[Vector], origins: Sequence[Vector] = ()) -> Vector:
        """The mean of ``vector − origin`` over all workers, to the same bits on any layout. It is for looking.

        It needs no declaring, and is not compressed. It costs an all-reduce, or nothing if all workers are equal.
        """
        self._training.require_all("exact mean")
        schema = self._rows.weights
        for vector in vectors:
            self._rows.require_weights(vector, "`exact_mean`")
        flat = [in_layout(vector, schema) for vector in vectors]
        return self._roster.mean(flat, [in_layout(origin, schema) for origin in origins])

    @contextmanager
    def exchange(
        self, kind: str = "weights", before: Tensors | None = None, after: Tensors | None = None
    ) -> Iterator[None]:
        """Around the code that communicates and applies the result. Callbacks see it, and count it, as one exchange.

        They are shown the workers' weights, or else ``before`` and ``after``: each worker's tensors by name.
        """
        self.begin_exchange(kind, before)
        yield
        self.end_exchange(kind, after)

    def begin_exchange(self, kind: str = "weights", tensors: Tensors | None = None, *, only: Only = None) -> None:
        """The start of :meth:`exchange`, for one that ends in another hook or at a later step.

        ``only`` limits the weights that callbacks are shown, as for :meth:`mean`.
        """
        self._call_scope(self._scopes.open, kind, tensors, self._training.weights_before_exchange, only)

    def end_exchange(self, kind: str = "weights", tensors: Tensors | None = None, *, only: Only = None) -> None:
        """The end of :meth:`exchange`."""
        self._call_scope(self._scopes.close, kind, tensors, self._training.weights_after_exchange, only)

    def _call_scope(
        self, call: Callable[..., None], kind: str, tensors: Tensors | None, weights: Callable[[], Tensors], only: Only
    ) -> None:
        kind = kind if kind in KINDS else arguments.choice("kind", kind, KINDS)

        def shown() -> Tensors:
            if only is None:
                return weights()
            names = self._participants(only, buffers=False, shown=False).names()
            return {worker: {n: t for n, t in named.items() if n in names} for worker, named in weights().items()}

        call(kind, shown if tensors is None else lambda: tensors)
        if tensors is None:
            self._scopes.relay_edits()

    @property
    def traffic(self) -> Traffic:
        """What this process has sent and waited for, and what a cluster would have."""
        return self._ledger.traffic(self._scopes.count, self.members)

    def simulate(
        self, mbit: float | list[float], latency: float, step_seconds: float | list[float] | None, seconds: float = 0.0
    ) -> Callable[[], float]:
        """Follow the run on hosts that may differ, and return a function that gives the time there so far.

        A list has an entry for each worker. Call it before the first step. The time goes on from a checkpoint that was
        simulated for the same hosts, and otherwise from ``seconds``.
        """
        for name, value in (("mbit", mbit), ("step_seconds", step_seconds)):
            if isinstance(value, list) and len(value) != self.members:
                raise ValueError(f"`{name}` has {len(value)} entries for {self.members} workers.")
        clock = self._training.clock(Hosts(mbit, latency, step_seconds), seconds)
        if clock is None:
            return lambda: self.traffic.simulated_seconds(mbit, latency, step_seconds)  # type: ignore[arg-type]
        self._ledger.add_clock(clock)
        return lambda: clock.seconds

    # Randomness

    def generator(self, purpose: str, *keys: int) -> torch.Generator:
        """A random stream on the workers' device that depends only on the seed, ``purpose`` and ``keys``.

        With keys such as the step and the worker, it is the same on any layout and after a resume.
        """
        return torch.Generator(self._seeds.device).manual_seed(self._seeds.of(purpose, *keys))

    def numpy_generator(self, purpose: str, *keys: int) -> np.random.Generator:
        """As :meth:`generator`, on the host."""
        return np.random.default_rng(self._seeds.of(purpose, *keys))

    # Extra passes

    def training_batches(self, count: int) -> Iterator[tuple[int, Any]]:
        """This process's share of ``count`` random training batches, numbered. They are the same at every call."""
        return self._probe.batches(count)

    def loss(self, batch: Any, worker: Worker | None = None, key: int = 0) -> Tensor | None:
        """The module's loss on a batch as the loader gives it, with no trace in logs, buffers or random streams.

        It takes ``worker``'s weights, or else those that the module holds. ``key`` picks the random numbers.
        """
        return self._probe.loss(batch, worker, key)

    def gradient(self, batch: Any, worker: Worker | None = None, key: int = 0) -> Vector:
        """The gradient of :meth:`loss`, which is zero for a weight that it does not depend on."""
        return self._probe.gradient(batch, worker, key)

    def warn_if(self, condition: Tensor, message: str) -> None:
        """Warn once if a boolean tensor is ever true. It is read only when the run waits for the device anyway."""
        self._health.warn_if(condition, message)
