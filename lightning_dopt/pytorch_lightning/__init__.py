"""The whole library for a ``pytorch_lightning`` Trainer, which refuses classes made from ``lightning.pytorch``.

The packages that depend on Lightning are loaded a second time under this one, from the same files, with their imports
renamed. Everything else is shared by the two.
"""

import ast
import importlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING, Any

from packaging.version import Version

import lightning_dopt

_OLDEST = "2.5.3"
_INSTALLED = importlib.import_module("pytorch_lightning").__version__
if Version(_INSTALLED) < Version(_OLDEST):  # `lightning` accepts any, so pip leaves an old one
    raise ImportError(
        f"lightning_dopt needs pytorch_lightning {_OLDEST} or later, and {_INSTALLED} is installed."
        " Run `pip install --upgrade pytorch-lightning`."
    )

_LOADED_AGAIN = ("_lightning", "base", "strategies", "callbacks")
_RENAMED = {"lightning.pytorch": "pytorch_lightning", "lightning.fabric": "lightning_fabric"}
_RENAMED |= {f"lightning_dopt.{name}": f"{__name__}.{name}" for name in _LOADED_AGAIN}


def _renamed(name: str) -> str:
    old = ".".join(name.split(".")[:2])
    return _RENAMED.get(old, old) + name.removeprefix(old)


class _Loader(importlib.machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        tree = ast.parse(self.get_data(self.path), self.path)
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module:
                node.module = _renamed(node.module)
            elif isinstance(node, ast.Import):
                for alias in node.names:
                    alias.name = _renamed(alias.name)
        return compile(tree, self.path, "exec")


class _Finder:
    @staticmethod
    def find_spec(name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        parts = name.removeprefix(f"{__name__}.").split(".")
        if not name.startswith(f"{__name__}.") or parts[0] not in _LOADED_AGAIN:
            return None
        path = Path(lightning_dopt.__file__).parent.joinpath(*parts)
        file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        return (
            importlib.util.spec_from_file_location(name, file, loader=_Loader(name, str(file)))
            if file.exists()
            else None
        )


sys.meta_path.insert(0, _Finder())
__all__ = list(lightning_dopt.__all__)

if TYPE_CHECKING:
    from lightning_dopt import *  # noqa: F403
else:
    globals().update({name: getattr(lightning_dopt, name) for name in __all__})
    for _package in (importlib.import_module(f"{__name__}.{name}") for name in ("strategies", "callbacks")):
        globals().update({name: getattr(_package, name) for name in _package.__all__})
    sys.modules[f"{__name__}.topologies"] = lightning_dopt.topologies
    sys.modules[f"{__name__}.arguments"] = lightning_dopt.arguments
