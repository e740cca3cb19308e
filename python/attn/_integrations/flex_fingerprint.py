"""Tells when functions would trace as they did before, which is far quicker than tracing them."""

import dis
import functools
import types
from typing import Any

import torch

# The chains of attributes that code reads from each variable. An empty one is any other use.
Paths = dict[str, set[tuple[str, ...]]]

_ATOMS = frozenset([bool, int, str, type(None), torch.dtype, torch.device])
_TENSORS = (torch.Tensor, torch.nn.Parameter)
_SEQUENCES = (tuple, list, torch.Size)
# A key holds all that there is to these.
_OPEN = _ATOMS | {*_TENSORS, *_SEQUENCES, float, dict, functools.partial, types.FunctionType}
_PURE_MODULES = ("builtins", "_functools", "functools", "math", "_operator", "typing")
# Through these, code reaches what it does not name.
_LOOPHOLES = {"__import__", "eval", "exec", "globals", "id", "input", "locals", "open", "print"}
_LOOPHOLES |= {"super", "vars"}
_EFFECTS = ("IMPORT_NAME", "STORE_ATTR", "STORE_GLOBAL")
_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_CLASSDEREF")
# Starts the name of a global, which a local may share.
_GLOBAL = "."
_MOST_PARTS = 2000


@functools.lru_cache(1024)
def _find_paths(code: types.CodeType) -> Paths | None:
    """None if the code imports or stores."""
    chains: list[list[str]] = []
    is_chain = False
    for each in dis.get_instructions(code):
        if each.opname in _EFFECTS or (
            each.opname == "STORE_DEREF" and each.argval in code.co_freevars
        ):
            return None
        if is_chain and each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chains[-1].append(each.argval)
        elif each.opname == "EXTENDED_ARG":
            continue
        elif is_chain := any(load in each.opname for load in _LOADS):
            names = each.argval if isinstance(each.argval, tuple) else [each.argval]
            mark = _GLOBAL if each.opname in ("LOAD_GLOBAL", "LOAD_NAME") else ""
            chains += [[mark + name] for name in names]
    paths: Paths = {}
    for name, *path in chains:
        paths.setdefault(name, set()).add(tuple(path))
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            if (more := _find_paths(inner)) is None:
                return None
            for name, own in more.items():
                paths.setdefault(name, set()).update(own)
    return paths


@functools.lru_cache(1024)
def _is_pure(value: Any) -> bool:
    """Whether a library's function or class depends on its arguments alone, or a trace sees it."""
    name = value.__name__
    if getattr(value, "__globals__", {}).get("__name__", value.__module__) in _PURE_MODULES:
        return name not in _LOOPHOLES and not getattr(value, "__closure__", None)
    return (
        value in (torch.Tensor, torch.device, torch.dtype, torch.finfo, torch.iinfo)
        or value is getattr(torch._C._VariableFunctions, name, None)
        or value in torch.overrides.get_testing_overrides()
    )


def _is_library_code(value: object) -> bool:
    if isinstance(value, types.FunctionType):
        home = value.__globals__.get("__name__", "")
        return bool(home in _PURE_MODULES or home.partition(".")[0] == "torch")
    return isinstance(value, type | types.BuiltinFunctionType)


def _follow(value: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        if type(value) in _OPEN:
            break
        value = getattr(value, name)
    return value


def _list_reads(function: Any, owner: Any = None) -> list[Any]:
    """What a function, or a method of `owner`, would read if it ran now."""
    code = function.__code__
    if (paths := _find_paths(code)) is None:
        raise LookupError
    variables = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    found = [function.__defaults__, function.__kwdefaults__, vars(function) or None]
    for name, own in paths.items():
        if name.startswith(_GLOBAL):
            value = function.__globals__.get(name[1:], function.__builtins__.get(name[1:]))
        elif name in variables:
            value = variables[name].cell_contents
        elif owner is not None and name == code.co_varnames[0]:
            value = owner
        else:
            continue
        found += [_follow(value, path) for path in own]
    return found


def take_fingerprint(*roots: Any) -> tuple[object, list[torch.Tensor]]:
    """A key to all that they can reach, but for the sizes and values of tensors, and those tensors.

    The key is None if they do more with an object than read its attributes.
    """
    key: list[object] = []
    tensors, pending, seen = [], [*roots], dict[int, int]()
    for value in pending:
        kind = type(value)
        if kind in _ATOMS:
            key += kind, value
        elif kind is float:
            # Unlike the numbers, these tell 0.0 from -0.0, and NaN equals itself.
            key += kind, value.hex()
        elif (first := seen.setdefault(id(value), len(key))) < len(key):
            key.append((first,))
        elif kind in _TENSORS:
            key.append((value.dtype, value.ndim, value.device, value.requires_grad))
            tensors.append(value)
            pending.append(vars(value) or None)
        elif len(pending) > _MOST_PARTS:
            return None, []
        elif kind in _SEQUENCES or kind is dict:
            key.append((kind, len(value)))
            pending += [*value, *value.values()] if kind is dict else value
        elif kind is functools.partial:
            key.append(kind)
            pending += value.func, value.args, value.keywords, vars(value)
        elif _is_library_code(value) and _is_pure(value):
            key.append(value)
        else:
            is_method = kind is types.MethodType
            function, owner = (value.__func__, value.__self__) if is_method else (value, None)
            if type(function) is not types.FunctionType:
                return None, []
            try:
                reads = _list_reads(function, owner)
            except Exception:
                # If the function gets that far, the trace will show it.
                return None, []
            key.append((kind, function.__code__, len(reads)))
            pending += reads
    return tuple(key), tensors
