"""Callbacks' batch hooks, which run once for all workers.

A hook that reads the weights is shown the consensus. One that writes to them is stopped before its first write, and
runs in each worker's turn instead, as the module's own hook does, until a batch in which it writes nothing.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any
from weakref import WeakValueDictionary

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_dopt._changes import InPlaceWrites
from lightning_dopt._engine.comm.readers import Readers
from lightning_dopt._engine.run import Run
from lightning_dopt._engine.turns import Turn
from lightning_dopt._lightning import hooks
from lightning_dopt._lightning.calls import LightningCalls
from lightning_dopt._lightning.collectives import noting_collectives, users_collectives
from lightning_dopt._lightning.logs import Logs
from lightning_dopt._patching import nothing
from lightning_dopt._plain import leaves

START = "on_train_batch_start"
END = "on_train_batch_end"
_WITHOUT_VALUES = {
    *("shape", "size", "dim", "ndim", "numel", "nelement", "element_size", "itemsize", "nbytes", "stride", "__len__"),
    *("dtype", "device", "layout", "names", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_leaf", "get_device"),
    *("is_floating_point", "is_complex", "is_contiguous", "__hash__", "_version"),
    *("grad", "_grad", "grad_fn", "requires_grad", "requires_grad_", "retain_grad", "register_hook"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
}
_WRITING = {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or")}
_WRITING |= {"__ixor__", "__setitem__", "__set__"}


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


class _Touches(TorchFunctionMode):
    """It calls ``on_read`` before the first operation that uses the values of ``tensors``, or makes an alias of one.

    ``on_write`` is called before an operation in place on them or on an alias. While ``is_paused``, nothing counts.
    Every tensor whose values are used goes through ``check``.
    """

    def __init__(
        self,
        tensors: Iterable[Tensor],
        on_read: Callable[[], None],
        on_write: Callable[[], None],
        is_paused: Callable[[], bool],
        check: Callable[[Tensor], None] = nothing,
    ) -> None:
        super().__init__()
        self._check = check
        self._tensors = {id(tensor): tensor for tensor in tensors}
        self._on_read = on_read
        self._on_write = on_write
        self._is_paused = is_paused
        self._spans: list[range] | None = None
        """Where they lie in memory, once they have been read."""

    def _is_ours(self, tensor: Tensor) -> bool:
        if id(tensor) in self._tensors:
            return True
        if not self._spans or tensor.is_sparse or type(tensor) is not Tensor:
            return False
        start = tensor.data_ptr()
        return any(start in span for span in self._spans)

    def _look(self, name: str, writes: bool, args: Any, kwargs: dict[str, Any]) -> None:
        used = list(_tensors_in([*args, *kwargs.values()]))
        for tensor in used:
            self._check(tensor)
        targets = [kwargs.get("out")]
        if writes or kwargs.get("inplace") or (name.endswith("_") and not name.endswith("__")):
            targets += [*args[:1], kwargs.get("tensor")]
        if any(map(self._is_ours, _tensors_in(targets))):
            self._on_write()
        if self._spans is None and any(map(self._is_ours, used)):
            self._on_read()
            dense = [each for each in self._tensors.values() if type(each.data) is Tensor and not each.is_sparse]
            self._spans = [range(each.data_ptr(), each.data_ptr() + each.nbytes) for each in dense]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        subject = getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else name
        if subject not in _WITHOUT_VALUES and not self._is_paused():
            self._look(name, name in _WRITING, args, kwargs)
        return func(*args, **kwargs)


class _AboutToWrite(BaseException):
    """No ``except Exception`` of the callback's may catch it."""


def _attributes_of(callback: pl.Callback) -> list[tuple[dict[Any, Any], dict[Any, Any]]]:
    """Its dict, and those of its small dicts and plain helpers, each with a copy."""
    own = vars(callback)
    holders = [own, *(vars(each) if isinstance(each, SimpleNamespace) else each for each in own.values())]
    return [(each, dict(each)) for each in holders if each is own or (isinstance(each, dict) and len(each) < 1000)]


def _tensors_of(callback: pl.Callback) -> dict[str, Tensor]:
    tensors = ((path, each) for path, each in leaves(vars(callback)) if isinstance(each, Tensor))
    return {path: each for path, each in tensors if not (each.is_inference() or each.is_sparse)}


def aliases_in_callbacks(trainer: pl.Trainer) -> dict[int, Tensor]:
    """By their ids: the callbacks' tensors that lie where a weight lies now. They don't follow it to the workers."""
    weights = [each for each in trainer.lightning_module.parameters() if each.requires_grad and not each.is_sparse]
    storages = {id(storage): storage for storage in map(Tensor.untyped_storage, weights)}
    callbacks = (each for each in hooks.callbacks_of(trainer) if hooks.defines(each, START, END))
    kept = (value for each in callbacks for _, value in leaves(vars(each)) if type(value) is Tensor)
    return {id(each): each for each in kept if not each.is_sparse and id(each.untyped_storage()) in storages}


def _refusal(callback: pl.Callback, hook: str, why: str) -> RuntimeError:
    return RuntimeError(
        f"{type(callback).__name__} writes to the module's tensors in `{hook}`, {why}. Make that write in the module's"
        f" own `{hook}`, which runs for every worker, or in an epoch hook, where it sets all workers alike."
    )


class BatchCallbacks:
    def __init__(self, trainer: pl.Trainer, run: Run, calls: LightningCalls, logs: Logs) -> None:
        self._trainer = trainer
        self._run = run
        self._calls = calls
        self._logs = logs
        self._writers: set[tuple[int, str]] = set()
        """The hooks that run in the workers' turns. Each does so until a batch in which it does not write."""
        self._have_written: set[tuple[int, str]] = set()
        self._starting: set[tuple[int, str]] = set()
        self._attributes: dict[tuple[int, str], list[tuple[dict[Any, Any], dict[Any, Any]]]] = {}
        """A callback's as they were before its hook, so that several runs of it count as one."""
        self._warned: set[int] = set()
        self.aliases = WeakValueDictionary[int, Tensor]()
        self._from_consensus = WeakValueDictionary[int, Tensor]()
        """The tensors that callbacks have made or changed while they saw the consensus."""
        self._readers: Readers | None = None
        self._thread = threading.get_ident()
        counts = Counter[str]()
        self._names: dict[tuple[int, str], str] = {}
        """The hooks that could touch the weights, each with a name that other processes know it by."""
        for callback in hooks.callbacks_of(trainer):
            for hook in (each for each in (START, END) if hooks.defines(callback, each)):
                counts[name := f"{type(callback).__name__}.{hook}"] += 1
                self._names[id(callback), hook] = f"{name} {counts[name]}"
        everyones = run.transport.from_all(list(self._names.values()))
        common = set(everyones[0]).intersection(*everyones)
        in_order = [[name for name in theirs if name in common] for theirs in everyones]
        self._everywhere = common if all(theirs == in_order[0] for theirs in in_order) else set()

    def open(self) -> None:
        if self._everywhere and self._run.transport.size > 1 and self._run.layout.groups > 1:
            self._readers = Readers(self._run.setting.rendezvous)

    def note_collective(self) -> None:
        """A hook that waits for the other processes must not be waited for."""
        if self._readers is not None and threading.get_ident() == self._thread:
            self._readers.leave()

    def _noting_collectives(self) -> AbstractContextManager[None]:
        if self._readers is None:
            return nullcontext()
        return noting_collectives(self.note_collective, users_collectives(self._run.groups))

    def call(self, hook: str, turns: list[Turn]) -> None:
        trainer = self._trainer
        module = trainer.lightning_module
        if not self._names or self._run.training.size == 1:
            hooks.call_callbacks(trainer, hook, *_arguments(hook, turns[0]))
            return
        previous = module._current_fx_name
        module._current_fx_name = hook
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            with trainer.profiler.profile(f"[Callback]{callback.state_key}.{hook}"):  # type: ignore[attr-defined]
                if (id(callback), hook) in self._names:
                    self._call_one(callback, hook, turns)
                elif callable(method := getattr(callback, hook)):
                    method(trainer, module, *_arguments(hook, turns[0]))
        module._current_fx_name = previous

    def _call_one(self, callback: pl.Callback, hook: str, turns: list[Turn]) -> None:
        key = id(callback), hook
        readers = self._readers if self._names[key] in self._everywhere else None
        if readers is not None:
            readers.open()
        self._attributes[key] = _attributes_of(callback)
        if key not in self._have_written:
            self._writers.discard(key)
        self._have_written.discard(key)
        undo: list[Callable[[], None]] = []
        try:
            if key not in self._writers:
                self._call_watching(callback, hook, turns[0], undo)
        except _AboutToWrite:
            self._writers.add(key)
            for call in reversed(undo):
                call()
            if hook == START and key not in self._starting:
                self._starting.add(key)
                self._calls.before_start.append(partial(self._call_in_turn, callback, hook))
                self._calls.has_start_hook = True
        if readers is not None:
            readers.leave()
        if key in self._writers and hook == END:
            self._call_after_step(callback, turns)

    def _call_watching(self, callback: pl.Callback, hook: str, turn: Turn, undo: list[Callable[[], None]]) -> None:
        """It fills ``undo`` with calls that take back what a hook that is stopped has done to the module."""
        run = self._run
        view = run.view
        module = run.module
        is_shown = False
        versions: dict[int, tuple[Tensor, int]] = {}

        def on_read() -> None:
            nonlocal is_shown
            if run.training.holds_consensus or not self._all_read(callback, hook):
                return
            undo.extend(module.undoing_unshared())
            versions.update({id(each): (each, each._version) for each in _tensors_of(callback).values()})
            module.capture_gradients()
            stack.enter_context(view.glance(run_callbacks=False))
            module.set_gradients(module.active.gradients)
            is_shown = True

        def on_write() -> None:
            undo.extend(module.undoing_unshared())
            raise _AboutToWrite

        def check(tensor: Tensor) -> None:
            if id(tensor) in self.aliases:
                raise RuntimeError(
                    f"{type(callback).__name__} uses, in `{hook}`, a weight's `data` or a `state_dict` that it has kept"
                    " from an earlier hook. That does not follow the workers. Keep the parameters, or clones."
                )

        run.workers.share()  # so that what this hook does can be told from what came before
        tensors = [*module.parameters.values(), *module.buffers.tensors]
        with ExitStack() as stack, self._noting_collectives():
            with _Touches(tensors, on_read, on_write, is_paused=lambda: view.users > is_shown, check=check):
                getattr(callback, hook)(self._trainer, self._trainer.lightning_module, *_arguments(hook, turn))
            if is_shown and view.display is not None and view.display.edits():
                raise _refusal(callback, hook, "in a way that can't be repeated for each worker")
        if is_shown:
            kept = {id(each): each for each in _tensors_of(callback).values()}
            self._from_consensus.update(
                {key: each for key, each in kept.items() if key not in versions or versions[key][1] != each._version}
            )
        if is_shown and run.transport.size > 1 and id(callback) not in self._warned:
            self._warned.add(id(callback))
            rank_zero_warn(
                f"{type(callback).__name__} reads the weights in `{hook}`, so it is shown the consensus. Each time that"
                " costs a collective over the whole model, and ties all processes together. Read them less often."
            )

    def _all_read(self, callback: pl.Callback, hook: str) -> bool:
        if self._run.transport.size == 1:
            return True
        is_everywhere = self._names[id(callback), hook] in self._everywhere
        return self._readers is not None and is_everywhere and self._readers.all_ask()

    def _call_in_turn(self, callback: pl.Callback, hook: str, *arguments: Any) -> None:
        module = self._run.module
        key = id(callback), hook
        if key not in self._writers:
            return
        for holder, entries in self._attributes[key]:
            holder.clear()
            holder.update(entries)
        tensors = [*module.parameters.values(), *module.buffers.tensors]
        shared = set(map(id, tensors))
        writes = InPlaceWrites({path: each for path, each in _tensors_of(callback).items() if id(each) not in shared})
        used: set[int] = set()
        root = self._trainer.lightning_module
        previous = root._current_fx_name
        root._current_fx_name = hook
        with _Touches(tensors, nothing, partial(self._have_written.add, key), lambda: False, lambda t: used.add(id(t))):
            getattr(callback, hook)(self._trainer, root, *arguments)
        root._current_fx_name = previous
        if writes.written():
            raise _refusal(callback, hook, "and also to tensors of its own, of which each worker would need a copy")
        if key in self._have_written and not used.isdisjoint(self._from_consensus):
            raise _refusal(callback, hook, "from what it has read of the consensus, which would make all workers equal")

    def _call_after_step(self, callback: pl.Callback, turns: list[Turn]) -> None:
        run = self._run
        if run.training.holds_consensus:
            raise _refusal(callback, END, "when the workers that have trained are gone")
        call: Callable[..., None] = partial(self._call_in_turn, callback, END)
        with self._logs.recording(agrees=False), run.workers.stepping():
            run.step.after_batch(turns, call)

    def close(self) -> None:
        self._calls.before_start = []
        if self._readers is not None:
            self._readers.close()


def _arguments(hook: str, turn: Turn) -> tuple[Any, ...]:
    shown = turn.shown
    return (shown.batch, turn.index) if hook == START else (shown.output, shown.batch, turn.index)
