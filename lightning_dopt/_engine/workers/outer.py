"""An optimizer that steps a shared model from the mean of the workers' changes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_dopt import _plain
from lightning_dopt._engine.module.optimizers import ELEMENTWISE
from lightning_dopt._engine.sharded.optimizers import refuse_whole_matrices
from lightning_dopt._shards import as_piece, local_of, spread_state
from lightning_dopt.vector import Vector


class OuterOptimizer:
    """Steps a shared vector. ``world.optimizer`` declares one, and its state is saved.

    It sees the model tensor by tensor, as layer-wise optimizers need.
    """

    def __init__(
        self, factory: Callable[..., Optimizer] | None, model: Vector, trained: Callable[[], Collection[str]]
    ) -> None:
        self._factory = factory
        self._model = model
        self._trained = trained
        self._parameters: dict[str, nn.Parameter] = {}
        self._optimizer: Optimizer | None = None
        self._is_elementwise = True
        if factory is not None and model.schema.cuts:
            trial = factory([nn.Parameter(torch.zeros(2, 2))])
            self._is_elementwise = type(trial) in ELEMENTWISE
            mesh = next(iter(model.schema.cuts.values())).line
            if not self._is_elementwise and model.schema.device.type != mesh.device_type:
                raise ValueError(
                    f"{type(trial).__name__} may need whole matrices, so its shards must be on the device."
                )
            refuse_whole_matrices(trial, mesh, model.schema.device)

    def _bind(self, names: Collection[str]) -> Optimizer:
        """Follow the model, which gains entries when weights are unfrozen."""
        assert self._factory is not None
        views = self._model.named
        known = self._parameters
        changed = [n for n in names if n not in known or local_of(known[n]).shape != views[n].shape]
        new = {name: nn.Parameter(self._as_stepped(name, views[name])) for name in changed}
        known |= new
        if self._optimizer is None:
            self._optimizer = _with_plain_settings(self._factory(list(new.values())))
        elif new:
            self._optimizer.add_param_group({"params": list(new.values())})
        for name in names:
            local_of(known[name]).data = views[name]
        return self._optimizer

    def _as_stepped(self, name: str, tensor: Tensor) -> Tensor:
        """An optimizer that may look at a whole tensor must know that it has a shard."""
        cut = self._model.schema.cuts.get(name)
        return tensor if cut is None or self._is_elementwise else cut.spread(tensor)

    def step(self, change: Vector) -> None:
        """Step with the gradient ``−change``, where ``change`` is the mean of x − c. It is overwritten.

        Weights that none of the module's optimizers has, such as an averaged copy, simply move by their change.
        """
        trained = () if self._factory is None else self._trained() or change.named
        if not trained and change.named.keys() == self._model.named.keys():
            self._model.add_(change)
            return
        for name in change.named.keys() - set(trained):
            self._model.named[name].add_(change.named[name])
        if stepped := [name for name in change.named if name in trained]:
            optimizer = self._bind(stepped)
            change.mul_(-1)
            for name in stepped:
                self._parameters[name].grad = self._as_stepped(name, change.named[name])
            optimizer.step()
            optimizer.zero_grad()

    def _settings(self) -> dict[str, str]:
        """Those that can be told from the optimizer, as text. The kernels that it chooses are left out."""
        settings = {} if self._factory is None else _settings_of(self._factory([nn.Parameter(torch.zeros(2, 2))]))
        return {name: text for name, text in settings.items() if name not in ("foreach", "fused", "capturable")}

    def _forget(self) -> None:
        self._optimizer = None
        self._parameters = {}

    def _state(self, copy: bool = False) -> dict[str, Any]:
        if self._optimizer is None:
            return {}
        names = {parameter: name for name, parameter in self._parameters.items()}
        groups = [[names.get(p) for p in group["params"]] for group in self._optimizer.param_groups]
        state = _plain.encode(self._optimizer.state_dict(), copy=copy)
        for name, own in self._sharded_states(groups, state):
            shape = self._model.named[name].shape
            rows = self._model.schema.cuts[name].shape[0]
            own |= {key: as_piece(each, rows) for key, each in own.items() if getattr(each, "shape", None) == shape}
        return {"groups": groups, "optimizer": state, "settings": _settings_of(self._optimizer)}

    def _sharded_states(self, groups: list[list[Any]], state: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
        names = [name for group in groups for name in group]
        return [
            (names[number], own) for number, own in state["state"].items() if names[number] in self._model.schema.cuts
        ]

    def _load(self, state: dict[str, Any]) -> bool:
        """Says whether the state fits. A setting that the user has changed, such as the rate, takes its new value."""
        if self._factory is None or not all(name in self._model.named for group in state["groups"] for name in group):
            return False
        saved = _plain.decode(state["optimizer"], trusted=True)
        trial = self._factory([nn.Parameter(torch.zeros(2, 2))])
        now = _settings_of(trial)
        before = state.get("settings", now)
        if before["class"] != now["class"] or ("betas" in trial.defaults) != ("betas" in saved["param_groups"][0]):
            return False
        for group in state["groups"]:
            optimizer = self._bind(group)
        for name, own in self._sharded_states(state["groups"], saved):
            cut = self._model.schema.cuts[name]
            if self._is_elementwise:
                own |= {
                    key: cut.own_rows(each) for key, each in own.items() if getattr(each, "shape", None) == cut.shape
                }
            else:
                own |= spread_state(self._parameters[name], own)
        changed = {name: trial.defaults[name] for name in trial.defaults if before.get(name, now[name]) != now[name]}
        optimizer.load_state_dict(saved | {"param_groups": [group | changed for group in saved["param_groups"]]})
        return True


def _plain_setting(value: Any) -> Any:
    """A config may hand over containers of its own, as Hydra does, which a checkpoint can't hold."""
    if isinstance(value, Mapping):
        return {key: _plain_setting(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | tuple):
        return [_plain_setting(item) for item in value]
    return value


def _with_plain_settings(optimizer: Optimizer) -> Optimizer:
    for settings in (optimizer.defaults, *optimizer.param_groups):
        settings.update(_plain_setting(settings))
    return optimizer


def _settings_of(optimizer: Optimizer) -> dict[str, str]:
    plain = int | float | tuple | None
    settings = {name: repr(value) if isinstance(value, plain) else "" for name, value in optimizer.defaults.items()}
    return settings | {"class": type(optimizer).__name__}
