"""The tools that a rule is written with."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_dopt import _seeds, arguments, codecs
from lightning_dopt._engine.comm.channel import Channel
from lightning_dopt._engine.exchanges.aggregated import Aggregated
from lightning_dopt._engine.exchanges.collective import Selection, held_by
from lightning_dopt._engine.exchanges.complete import AllToAll
from lightning_dopt._engine.exchanges.exact_mean import mean_over_groups
from lightning_dopt._engine.exchanges.gather import BufferMean, Gather
from lightning_dopt._engine.exchanges.handle import in_layout
from lightning_dopt._engine.exchanges.ledger import Traffic
from lightning_dopt._engine.exchanges.mean import Mean
from lightning_dopt._engine.exchanges.neighbours import Neighbours
from lightning_dopt._engine.exchanges.point_to_point import PointToPoint
from lightning_dopt._engine.exchanges.routes import Router
from lightning_dopt._engine.exchanges.scope import KINDS, Tensors
from lightning_dopt._engine.replay import Replay
from lightning_dopt._engine.run import Run
from lightning_dopt._engine.steps.masks import gradient_hooks
from lightning_dopt._engine.workers.outer import OuterOptimizer
from lightning_dopt._engine.workers.sandbox import rehearsal
from lightning_dopt._engine.workers.state import PerWorker, Worker
from lightning_dopt._engine.workers.stores import Kind, stack_behind
from lightning_dopt._plain import CPU, decode
from lightning_dopt._seeds import Stream
from lightning_dopt.aggregators import Aggregator
from lightning_dopt.base.clients import Clients
from lightning_dopt.memory import EpisodicMemory
from lightning_dopt.topologies import Complete, Topology, TopologyLike
from lightning_dopt.vector import Vector

Only = Sequence[str] | Callable[[], Collection[str]] | None

_LIKE: dict[str, Kind] = {
    "weights": "weights",
    "zeros": "zeros",
    "momentum": "zeros",
    "change": "change",
    "buffers": "buffers",
    "scratch": "scratch",
}


class World:
    """A run's workers, state and exchanges, as ``strategy.world``. A rule declares the last two in its ``start``."""

    def __init__(self, run: Run) -> None:
        self._run = run

    # Workers

    @property
    def workers(self) -> list[Worker]:
        """This process's workers, a group counting as one. In a federated rule it is the server alone."""
        return self._run.roster.workers()

    def each(self, *lists: Sequence[Vector]) -> Iterator[tuple[Vector, ...]]:
        """As ``zip`` over lists with a vector for each worker, for the methods that work in place.

        Under ``vectorize`` it may give only one tuple, whose vectors stand for all workers at once.
        """
        stacks = [stack_behind(vectors) for vectors in lists] if self._run.population.vectorized else [None]
        fits = all(stack and stack.schema.device == self._run.population.device for stack in stacks)
        return iter([tuple(stacks)]) if fits else zip(*lists, strict=True)  # type: ignore[arg-type]

    @property
    def size(self) -> int:
        """The workers of all processes, a group counting as one: the n of the equations."""
        run = self._run
        return run.layout.workers if run.federation else run.population.layout.groups

    @property
    def members(self) -> int:
        """The workers of all processes with every member of a group: the strategy's ``workers``."""
        return self._run.layout.workers

    @property
    def fresh_workers(self) -> list[int]:
        """The workers of all processes that have joined a resumed run without state of their own."""
        return list(self._run.fresh_workers)

    @property
    def clients(self) -> Clients:
        """The tools of a federated rule."""
        if self._run.federation is None:
            raise RuntimeError(f"{type(self._run.rule).__name__} has no clients, since it has no `choose_cohort`.")
        return Clients(self._run.federation)

    @property
    def step(self) -> int:
        """The step that is running, counted from 1. Between batches it is the last that was completed."""
        return self._run.position.step + self._run.turns.in_step

    @property
    def steps_per_epoch(self) -> int | None:
        """None if the loader has no length."""
        batches = self._run.feed.loaders().steps
        return None if batches is None else -(-batches // self._run.calls.accumulation())

    @property
    def losses(self) -> dict[int, Tensor]:
        """The loss of each of this process's workers on the latest batch, unless it skipped that."""
        return dict(self._run.turns.losses)

    def param_groups(self, frozen: bool = True) -> dict[str, dict[str, Any]]:
        """For each weight in the module's optimizers, its group of settings, such as ``"lr"``.

        A weight that was trained and then ``frozen`` stays in the vectors, and here unless that is False.
        """
        population = self._run.population
        groups = population.param_groups().items()
        return {name: group for name, group in groups if frozen or population.weights.named[name].requires_grad}

    def optimizer_state(self, worker: Worker) -> dict[str, dict[str, Any]]:
        """For each weight in the module's optimizers, a worker's own state, such as ``"momentum_buffer"``.

        The dicts may be changed, before or after ``batch.train()``.
        """
        population = self._run.population
        states = population.replicas[worker._row].states
        owners = {p: each for each in population.optimizers.all for group in each.param_groups for p in group["params"]}
        return {name: states[owners[p]][p] for name, p in population.weights.named.items() if p in owners}

    @property
    def gradient_hooks(self) -> list[str]:
        """The names of the user's hooks that may change a gradient, such as by a mask."""
        return gradient_hooks(self._run.calls, before_step=True)

    # State

    def shared(self, name: str, like: str = "weights", *, on_host: bool = False) -> Vector:
        """A vector that the rule keeps equal on all processes. It is saved, and grows when weights are unfrozen.

        ``like="weights"`` and ``"buffers"`` start as the model's, and follow hooks' edits to it. ``"zeros"``, or
        ``"momentum"``, starts at zero. So do ``"change"``, a difference between models, which an edit to an entry
        sets to zero again, and ``"scratch"``, which is not saved. With ``on_host`` it takes no device memory.
        """
        return self._declare(name, like, True, on_host)[0]

    def per_worker(self, name: str, like: str = "weights", *, on_host: bool = False) -> PerWorker[Vector]:
        """As :meth:`shared`, with a vector for each worker."""
        return self._declare(name, like, False, on_host)

    def _declare(self, name: str, like: str, shared: bool, on_host: bool) -> PerWorker[Vector]:
        kind, population = _LIKE[arguments.choice("like", like, _LIKE)], self._run.population
        size = (population.buffers if kind == "buffers" else population.weights).schema.nbytes
        device = CPU if on_host else population.device
        if device == population.device:
            self._run.budget.claim(each=0 if shared else size, shared=size if shared else 0)
        return population.declared.add_vectors(name, kind, shared, device)

    def shared_values(self, name: str, /, **defaults: Any) -> SimpleNamespace:
        """Numbers, tensors and other plain values that the rule keeps equal on all processes.

        They are saved. After a resume they have their saved values at once, so later declarations may depend on them.
        """
        [values] = self._run.population.declared.add_values(name, defaults, shared=True)
        vars(values).update(decode(self._run.saved_values.get(name, {}), self._run.population.device, trusted=True))
        return values

    def per_worker_values(self, name: str, /, **defaults: Any) -> PerWorker[SimpleNamespace]:
        """As :meth:`shared_values`, for each worker."""
        return self._run.population.declared.add_values(name, defaults, shared=False)

    def optimizer(self, name: str, factory: Callable[..., Optimizer] | None, vector: Vector) -> OuterOptimizer:
        """An optimizer for a shared ``vector``, made by ``factory`` from parameters. None is SGD at rate 1."""
        if name in self._run.optimizers:
            raise ValueError(f"The rule has an optimizer named {name!r} already.")
        run = self._run
        # Optimizers that share a vector each step a part of it.
        known = any(optimizer._model is vector for optimizer in run.optimizers.values())
        if factory is not None and not known and vector.schema.device == run.population.device:
            run.budget.claim(shared=2 * vector.schema.nbytes)
        return run.optimizers.setdefault(name, OuterOptimizer(factory, vector, run.population.param_groups))

    def replay(self, memory: EpisodicMemory, *, each_task: bool, epochs_per_task: int | None = None) -> Replay:
        """Gradients on past tasks: one for ``each_task``, or one for a draw from all. The memory is saved.

        A task is a ``fit``, or ``epochs_per_task`` epochs. All workers must share their weights.
        """
        run = self._run
        if not run.population.loose or run.replay is not None:
            raise ValueError("A rule can have one replay, and only if its `synchronous_steps` is `math.inf`.")
        parts = run.calls, run.transport, run.setting.seed, lambda: run.feed.sources
        run.replay = Replay(*parts, memory, each_task, epochs_per_task, run.population)
        run.replay.total = partial(run.sum, "replay") if self.members > 1 else None
        return run.replay

    # Exchanges

    def _channel(self, name: str, compression: Any, on_host: bool = False) -> Channel:
        if on_host:
            self._run.transport.connect_hosts()
        wire = self._run.rule.compression if compression is ... else compression
        wire, device = codecs.checked("compression", wire), CPU if on_host else None
        return Channel(name, self._run.transport, wire, self._run.setting.seed, device)

    def _selection(self, only: Only) -> Selection:
        patterns = only if only is None or callable(only) else arguments.patterns("only", only)
        return Selection(patterns, self._run.federation.server if self._run.federation else None)

    def _holds_clients(self) -> bool:
        return self._run.federation is not None and self._run.scopes.are_read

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
        """
        run, channel = self._run, self._channel(name, compression, on_host)
        if aggregator is not None:
            if run.federation is None:
                raise ValueError("An `aggregator` combines clients. Other rules can apply one to a `gather`.")
            parts = channel, run.population, buffers, self._selection(only), self._holds_clients(), aggregator
            return cast(Mean, run.handles.add(Aggregated(*parts)))
        mean = Mean(channel, run.population, buffers, period, self._selection(only), self._holds_clients())
        mean._may_last = delayed
        return run.handles.add(mean)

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
        run, selection, along = self._run, self._selection(only), None
        if buffers:
            channel = self._channel(f"{name} buffers", None)
            along = run.handles.add(BufferMean(channel, run.population, True, period, selection, hold=False))
        channel = self._channel(name, compression)
        return run.handles.add(Gather(channel, run.population, along, period, selection, self._holds_clients()))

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
        run, graph = self._run, Topology.of(topology)
        if run.federation is not None:
            raise ValueError("Clients have no neighbours, since they train one after another.")
        graph._check(run.layout.groups)
        channel = self._channel(name, compression)
        parts = channel, run.population, buffers, period, Router(graph, permute, run.seeds), run.position
        if type(graph) is Complete and channel.codec is None and copies is None:
            return run.handles.add(AllToAll(*parts))
        handle = PointToPoint(*parts)
        handle._copies = copies
        return run.handles.add(handle)

    def sum(self, name: str, tensor: Tensor) -> Tensor:
        """Sum a small tensor over the processes, in place and at once."""
        self._run.turns.require_all(name)
        self._run.sum(name, tensor)
        return tensor

    def exact_mean(self, vectors: Sequence[Vector], origins: Sequence[Vector] = ()) -> Vector:
        """The mean of ``vector − origin`` over all workers, to the same bits on any layout. It is for looking.

        It needs no declaring, and is not compressed. It costs an all-reduce, or nothing if all workers are equal.
        """
        run, schema = self._run, self._run.population.weights.schema
        run.turns.require_all("exact mean")
        terms = ([in_layout(vector, schema) for vector in each] for each in (vectors, origins))
        if run.federation is not None:
            return vectors[0] - origins[0] if origins else vectors[0].clone()
        return mean_over_groups(run.population, run.transport, *terms)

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
        run = self._run

        def clients() -> Tensors:
            return {client: vector.named for client, vector in held_by(list(run.handles.named.values())).items()}

        self._call_scope(run.scopes.open, kind, tensors, clients, only)

    def end_exchange(self, kind: str = "weights", tensors: Tensors | None = None, *, only: Only = None) -> None:
        """The end of :meth:`exchange`."""
        self._call_scope(
            self._run.scopes.close, kind, tensors, lambda: {self.size: self.clients.server.weights.named}, only
        )

    def _call_scope(
        self,
        call: Callable[..., None],
        kind: str,
        tensors: Tensors | None,
        federated: Callable[[], Tensors],
        only: Only,
    ) -> None:
        run, kind = self._run, kind if kind in KINDS else arguments.choice("kind", kind, KINDS)

        def weights() -> Tensors:
            shown = run.scopes.weights() if run.federation is None else federated()
            if only is None:
                return shown
            names = self._selection(only).names(run.population)
            return {worker: {n: t for n, t in named.items() if n in names} for worker, named in shown.items()}

        call(kind, weights if tensors is None else lambda: tensors)
        if tensors is None and run.federation is None:
            run.scopes.relay_edits()

    @property
    def traffic(self) -> Traffic:
        """What this process has sent and waited for, and what a cluster would have."""
        return self._run.ledger.traffic(self._run.scopes.count, self.members)

    # Randomness

    def generator(self, purpose: str, *keys: int) -> torch.Generator:
        """A random stream on the workers' device that depends only on the seed, ``purpose`` and ``keys``.

        With keys such as the step and the worker, it is the same on any layout and after a resume.
        """
        return torch.Generator(self._run.seeds.device).manual_seed(self._run.seeds.of(purpose, *keys))

    def numpy_generator(self, purpose: str, *keys: int) -> np.random.Generator:
        """As :meth:`generator`, on the host."""
        return np.random.default_rng(self._run.seeds.of(purpose, *keys))

    # Extra passes

    def training_batches(self, count: int) -> Iterator[tuple[int, Any]]:
        """This process's share of ``count`` random training batches, numbered. They are the same at every call."""
        run = self._run
        with _seeds.preserved(run.seeds.device):
            batches = run.feed.probe(count, run.seeds.of(Stream.PROBE))
        for number in range(run.layout.rank, count, run.layout.processes):
            with _seeds.preserved(run.seeds.device):
                fetched = [batch for _, batch in zip([number], batches, strict=False)]
            yield from ((number, batch) for batch in fetched)

    @contextmanager
    def _rehearsing(self, worker: Worker | None, key: int) -> Iterator[None]:
        run = self._run
        if worker is not None and not run.turns.in_step:
            raise RuntimeError("A worker's own loss can be had only in the hooks of a step.")
        keys = (key,) if worker is None else (key, run.position.batches, worker.index)
        activating = nullcontext() if worker is None else run.roster.activating(worker)
        with activating, _seeds.preserved(run.seeds.device), rehearsal(run.calls, run.population):
            _seeds.seed_globals(_seeds.derive(run.seeds.of(Stream.PROBE), *keys), run.seeds.device)
            yield
            if run.view.display is None:
                run.population.weights.reclaim(run.population.active.replica.weights)  # an RNN may have moved them

    def loss(self, batch: Any, worker: Worker | None = None, key: int = 0) -> Tensor | None:
        """The module's loss on a batch as the loader gives it, with no trace in logs, buffers or random streams.

        It takes ``worker``'s weights, or else those that the module holds. ``key`` picks the random numbers.
        """
        with self._rehearsing(worker, key):
            loss = self._run.calls.loss(batch)
        return None if loss is None else loss.detach()

    def gradient(self, batch: Any, worker: Worker | None = None, key: int = 0) -> Vector:
        """The gradient of :meth:`loss`, which is zero for a weight that it does not depend on."""
        weights = self._run.population.weights
        trainable = {name: weight for name, weight in weights.named.items() if weight.requires_grad}
        result = Vector.flat(weights.schema)
        with self._rehearsing(worker, key), torch.enable_grad():
            loss = self._run.calls.loss(batch)
            if loss is None or not loss.requires_grad:
                return result
            gradients = torch.autograd.grad(loss, list(trainable.values()), allow_unused=True)
        found: Mapping[str, Tensor | None] = dict(zip(trainable, gradients, strict=True))
        return result.load({name: each.to_dense() for name, each in found.items() if each is not None})

    def warn_if(self, condition: Tensor, message: str) -> None:
        """Warn once if a boolean tensor is ever true. It is read only when the run waits for the device anyway."""
        self._run.health.warn_if(condition, message)
