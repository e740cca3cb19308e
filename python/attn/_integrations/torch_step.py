"""A step of generation in FlashAttention's layout: rotate, append and attend, or write nothing."""

from typing import Any, NamedTuple

import torch

from .._core.errors import Error
from .._core.program import MAX_PLANS
from .._core.tensors import FRAMEWORK_NAMES, Tensor
from .._functions import shipped
from .._functions.append import append, run_rotation
from .._functions.attention import decode
from .._functions.checks import FLOATS, FLOATS_8, check_integer, check_tensor, describe
from .._functions.options import FARTHEST, Scale, Window
from .torch_shortcut import Test, make_test
from .torch_watching import is_transformed, is_watched

_TYPES = {getattr(torch, theirs): ours for ours, theirs in FRAMEWORK_NAMES.items()}
# By their options and queries' shape, tests for the layouts that have passed a trial.
_passed: dict[object, list[Test]] = {}
_MOST_LAYOUTS = 16


class Tensors(NamedTuple):
    """All from `k` on may be None, and `lengths` and `scale` may be numbers."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    k: Tensor
    v: Tensor
    cos: Tensor
    sin: Tensor
    lengths: Tensor
    batch_indices: Tensor
    starts: Tensor
    page_table: Tensor
    alibi: Tensor
    scale: Scale


class Choices(NamedTuple):
    causal: bool
    window: Window | None
    softcap: float | None
    interleaved: bool
    splits: int
    needs_lse: bool


def _check_type(name: str, tensor: Any, rank: int, types: tuple[str, ...]) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise Error(f"'{name}' must be a PyTorch tensor, not {describe(tensor)}")
    if tensor.ndim != rank or _TYPES.get(tensor.dtype) not in types:
        check_tensor(name, tensor, rank, types)


def _check_types(given: Tensors) -> None:
    for name, tensor in zip(Tensors._fields, given[: 3 if given.k is None else 5], strict=False):
        _check_type(name, tensor, 4, FLOATS + FLOATS_8)
    if hasattr(given.lengths, "__dlpack__"):
        _check_type("lengths", given.lengths, 1, ("i32",))
    if given.page_table is not None:
        _check_type("page_table", given.page_table, 2, ("i32",))


def _check_shapes(given: Tensors) -> None:
    """The kernels check this too, but in a compiled graph only after the earlier ones have run."""
    (batch, _, heads, d), (_, _, groups, _) = given.q.shape, given.k_cache.shape
    tokens, e = given.k.shape[1], given.v_cache.shape[3]
    wanted = {
        "k_cache": (*given.k_cache.shape[:3], d),
        "v_cache": (*given.k_cache.shape[:3], e),
        "k": (batch, tokens, groups, d),
        "v": (batch, tokens, groups, e),
        **dict.fromkeys(("lengths", "batch_indices", "starts"), (batch,)),
    }
    for name, shape in wanted.items():
        if hasattr(tensor := getattr(given, name), "__dlpack__") and tensor.shape != shape:
            raise Error(f"'{name}' has the shape {list(tensor.shape)}, but must be {list(shape)}")
    if groups == 0 or heads % groups:
        raise Error(f"query heads must be a multiple of key heads, not {heads} of {groups}")


def _append(name: str, cache: Tensor, new: Tensor, lengths: Tensor, named: dict[str, Any]) -> None:
    try:
        append(cache, new.swapaxes(1, 2), lengths, **named)
    except Error as error:
        raise shipped.rename(error, {"cache": f"{name}_cache", "new": name}) from None


def _add_scores(named: dict[str, Any], given: Tensors, options: Choices) -> None:
    named["causal"], named["return_lse"] = options.causal, options.needs_lse
    for name, value in (
        ("starts", given.starts),
        ("scale", given.scale),
        ("alibi", given.alibi),
        ("window", options.window),
        ("softcap", options.softcap),
    ):
        if value is not None:
            named[name] = value
    if options.splits > 0:
        pages = 1 if given.page_table is None else given.page_table.shape[1]
        named["split_size"] = max(-(-given.k_cache.shape[1] * pages // options.splits), 1)


def _launch(given: Tensors, options: Choices, is_trial: bool) -> Any:
    """A trial has no keys, so it checks all that follows the first write and changes nothing."""
    q, k_cache, v_cache, k, v, cos, sin, lengths, indices, _, table, _, _ = given
    q, k_cache, v_cache = q.swapaxes(1, 2), k_cache.swapaxes(1, 2), v_cache.swapaxes(1, 2)
    batch, _, queries, _ = q.shape
    # Each keyword costs a repeated call time, so only those that say something are passed.
    named: dict[str, Any] = {} if table is None else {"page_table": table}
    if indices is not None:
        named["batch_indices"] = indices
    elif table is None and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    if lengths is not None and not isinstance(lengths, torch.Tensor):
        used = min(check_integer("lengths", lengths, 0), FARTHEST // 2)
        lengths = q.new_full((batch,), used, dtype=torch.int32)
    if is_trial:
        lengths = lengths * 0
    elif k is not None:
        before, lengths, for_keys = lengths, lengths + k.shape[1], named
        if cos is not None:
            # Only queries that can tell the new keys apart get positions of their own.
            step = int(options.causal or options.window is not None)
            ends = lengths if queries == k.shape[1] else before + queries
            q = run_rotation(q, ends, (cos, sin), None, options.interleaved, None, step)
            for_keys = {**named, "rotary": (cos, sin), "interleaved": options.interleaved}
        _append("k", k_cache, k, lengths, for_keys)
    if v is not None:
        _append("v", v_cache, v, lengths, named)
    _add_scores(named, given, options)
    return decode(q, k_cache, v_cache, lengths=lengths, **named)


def _try_once(given: Tensors, options: Choices) -> None:
    """Raises whatever the step would. Layouts and options that have passed are not tried again."""
    tensors = [each for each in given if each is not None and isinstance(each, torch.Tensor)]
    key = (
        options,
        getattr(given.q, "shape", None),
        torch._C._is_any_autocast_enabled(),
        *map(type, given),
    )
    # A test takes no tensor twice.
    if len({*map(id, tensors)}) < len(tensors):
        tensors = [x.detach() for x in tensors]
    for fits in _passed.get(key, ()):
        if fits(*tensors):
            return
    _check_types(given)
    _check_shapes(given)
    _launch(given, options, True)
    if len(_passed) >= MAX_PLANS:
        _passed.clear()
    _passed[key] = [
        make_test(tensors, [None] * len(tensors)),
        *_passed.get(key, ())[:_MOST_LAYOUTS],
    ]


def run(given: Tensors, options: Choices) -> Any:
    """Gives what `decode` does."""
    if given.k is None:
        _check_types(given)
        return _launch(given, options, False)
    # No gradient passes through a cache, and one for the queries alone would mislead.
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in given[1:7]):
        with torch.no_grad():
            return run(given, options)
    if is_watched() or is_transformed():
        _check_types(given)
        _check_shapes(given)
    else:
        _try_once(given, options)
    return _launch(given, options, False)
