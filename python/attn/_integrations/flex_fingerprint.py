"""Tells when functions would trace as they did before, which is far quicker than tracing them."""

import dis
import functools
import types
from typing import Any

import torch

from .flex_symbols import Traced

_ATOMS = frozenset([bool, int, float, str, type(None), torch.dtype, torch.device])
_PURE_PACKAGES = ("builtins", "functools", "math", "operator", "_operator", "torch", "typing")
_LAYOUT_QUESTIONS = (
    "__get__",
    "__len__",
    "dim",
    "is_complex",
    "is_floating_point",
    "numel",
    "size",
)
_MOST_PARTS = 2000


@functools.lru_cache(1024)
def _list_names(code: types.CodeType) -> tuple[str, ...]:
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return (*code.co_names, *[name for each in inner for name in _list_names(each)])


@functools.lru_cache(1024)
def _imports_state(code: types.CodeType) -> bool:
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    modules = [each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME"]
    is_foreign = any(name.partition(".")[0] not in _PURE_PACKAGES for name in modules)
    return is_foreign or any(map(_imports_state, inner))


def _is_pure(value: object) -> bool:
    """Whether a module, class or function of a library that keeps no state of the user's."""
    if isinstance(value, types.ModuleType):
        home = value.__name__
    elif isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        home = value.__module__ or ""
    else:
        return False
    return home.partition(".")[0] in _PURE_PACKAGES


def take_fingerprint(*roots: Any) -> tuple[object, list[torch.Tensor]]:
    """A key to all that they can reach, and the tensors among that.

    The key is None if they reach an object, whose state could be anything.
    """
    key: list[object] = []
    tensors, pending, seen = [], [*roots], dict[int, int]()
    for value in pending:
        kind = type(value)
        if kind in _ATOMS:
            key += kind, value
        elif (first := seen.setdefault(id(value), len(key))) < len(key):
            key.append((first,))
        elif isinstance(value, torch.Tensor):
            key.append((value.dtype, value.shape))
            tensors.append(value)
        elif kind in (tuple, list) and len(pending) < _MOST_PARTS:
            key.append((kind, len(value)))
            pending += value
        elif kind is functools.partial:
            key.append((kind, *value.keywords))
            pending += value.func, value.args, *value.keywords.values()
        elif kind is types.FunctionType and (value.__closure__ or not _is_pure(value)):
            if _imports_state(value.__code__):
                return None, []
            names = [name for name in _list_names(value.__code__) if name in value.__globals__]
            key.append((value.__code__, *names, *vars(value)))
            try:
                pending += [cell.cell_contents for cell in value.__closure__ or ()]
            except ValueError:
                return None, []
            pending += value.__defaults__, *(value.__kwdefaults__ or {}).values()
            pending += [value.__globals__[name] for name in names] + [*vars(value).values()]
        elif _is_pure(value):
            key.append(value)
        else:
            return None, []
    return tuple(key), tensors


class Watch(torch.overrides.TorchFunctionMode):
    """Notices work on real tensors, whose values a trace would then hold."""

    has_seen_work = False

    def __torch_function__(
        self, function: Any, kinds: Any, inputs: Any = (), named: Any = None
    ) -> Any:
        result = function(*inputs, **(named or {}))
        if not isinstance(result, Traced) and function.__name__ not in _LAYOUT_QUESTIONS:
            self.has_seen_work = True
        return result
