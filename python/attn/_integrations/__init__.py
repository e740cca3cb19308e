"""What ties the core to other libraries. None of them is imported until the user does so."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

_INTEGRATIONS = {"numpy": ".numpy", "torch": ".torch"}


class _Watcher(importlib.abc.MetaPathFinder):
    """Imports an integration right after its library, so that a saved graph finds its operator."""

    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in _INTEGRATIONS or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: importlib.abc.Loader) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        importlib.import_module(_INTEGRATIONS[module.__name__], __name__)


def attach() -> None:
    for library, integration in _INTEGRATIONS.items():
        if sys.modules.get(library):
            importlib.import_module(integration, __name__)
    if not all(map(sys.modules.get, _INTEGRATIONS)):
        sys.meta_path.insert(0, _Watcher())
