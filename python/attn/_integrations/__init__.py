"""What ties the core to other libraries. None of them is imported until the user does so."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import re
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from .._core import tensors
from .._core.errors import Error

_INTEGRATIONS = {"numpy": ".numpy", "torch": ".torch"}
_TITLES = {"numpy": "NumPy", "torch": "PyTorch", "transformers": "Transformers"}
_LOWEST = {"torch": (2, 11), "transformers": (5, 17)}


def _check_version(library: str, module: ModuleType) -> None:
    if library not in _LOWEST:
        return
    version = str(module.__version__)
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _LOWEST[library]:
        lowest = ".".join(map(str, _LOWEST[library]))
        raise Error(f"attn needs {_TITLES[library]} {lowest} or newer, but found {version}")


def _integrate(library: str, module: ModuleType) -> None:
    """This runs within someone else's import, so a failure waits for the call that it affects."""
    try:
        _check_version(library, module)
        importlib.import_module(_INTEGRATIONS[library], __name__)
    except Error as error:
        tensors.failures[library] = error
    except Exception as error:
        failure = tensors.failures[library] = make_failure(library, module, error)
        failure.__cause__ = error


def make_failure(library: str, module: ModuleType, cause: Exception) -> Error:
    version = getattr(module, "__version__", "of no known version")
    return Error(
        f"attn cannot work with {_TITLES[library]} {version}: {type(cause).__name__}: {cause}"
    )


def require(library: str) -> ModuleType:
    """Imports a library for a function that needs it, or says why attn cannot use it."""
    try:
        module = importlib.import_module(library)
    except ImportError as error:
        raise Error(f"this needs {_TITLES[library]}, which cannot be imported: {error}") from error
    tensors.check_library(library)
    _check_version(library, module)
    return module


class _Watcher(importlib.abc.MetaPathFinder):
    """Imports an integration right after its library, so that a saved graph finds its operator."""

    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        # A library that is being reloaded has had its turn.
        if name not in _INTEGRATIONS or name in self._searching or name in sys.modules:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec and spec.loader:
            spec.loader = _Loader(name, spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, library: str, loader: importlib.abc.Loader) -> None:
        self._library, self._loader = library, loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _integrate(self._library, module)


def attach() -> None:
    for library in _INTEGRATIONS:
        if module := sys.modules.get(library):
            _integrate(library, module)
    if not all(map(sys.modules.get, _INTEGRATIONS)):
        sys.meta_path.insert(0, _Watcher())
