"""Shows the manual the arguments that ``@declared`` gives a class, which its source does not spell out."""

import inspect
import re
from importlib import import_module
from typing import Any

import griffe

from lightning_dopt import arguments


def _text(annotation: Any) -> str | None:
    if annotation is inspect.Parameter.empty:
        return None
    return re.sub(r"\b(\w+\.)+", "", inspect.formatannotation(annotation))


class Declared(griffe.Extension):
    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        if not any(decorator.callable_path.endswith(".declared") for decorator in cls.decorators):
            return
        parameters = [
            griffe.Parameter(
                name,
                annotation=_text(each.annotation),
                kind=griffe.ParameterKind[each.kind.name.lower()],
                default=None if each.default is each.empty else repr(each.default),
            )
            for name, each in arguments.parameters_of(getattr(import_module(cls.module.path), cls.name)).items()
        ]
        cls.set_member("__init__", griffe.Function("__init__", parameters=griffe.Parameters(*parameters)))
