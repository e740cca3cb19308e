"""A step of generation in FlashAttention's layout: rotate, append and attend, or write nothing."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._core.errors import Error
from .._core.program import MAX_PLANS
from .._core.tensors import FRAMEWORK_NAMES, Tensor
from .._functions import shipped
from .._functions.append import append, run_rotation
from .._functions.checks import FLOATS, FLOATS_8, check_integer, check_tensor, describe
from .._functions.options import FARTHEST
from .torch_shortcut import Test, make_test
from .torch_watching import is_transformed, is_watched

_TYPES = {getattr(torch, theirs): ours for ours, theirs in FRAMEWORK_NAMES.items()}
# By their options and queries' shape, tests for the layouts that have passed a trial.
_passed: dict[object, list[Test]] = {}
_MOST_LAYOUTS = 16
_RANKS = {"lengths": 1, "page_table": 2, "cu_seqlens_q": 1, "cu_seqlens_k_new": 1, "positions": 1}


class Tensors(NamedTuple):
    """All from `k` on may be None, and `lengths` may be a number."""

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
    cu_seqlens_q: Tensor = None
    cu_seqlens_k_new: Tensor = None
    # Where the rotation of the new tokens starts, if not at `lengths`.
    positions: Tensor = None


class Choices(NamedTuple):
    interleaved: bool
    # Takes the queries and the caches with their heads first, the cache's options, and `named`.
    attend: Callable[..., Any]
    # Each keyword costs a repeated call time, so it has only those that say something.
    named: dict[str, Any]


def _check_type(name: str, tensor: Any, rank: int, types: tuple[str, ...]) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise Error(f"'{name}' must be a PyTorch tensor, not {describe(tensor)}")
    if tensor.ndim != rank or _TYPES.get(tensor.dtype) not in types:
        check_tensor(name, tensor, rank, types)


def _check_types(given: Tensors) -> None:
    offsets = given.cu_seqlens_q, None, None, *[given.cu_seqlens_k_new] * 2 * (given.k is not None)
    for name, tensor, own in zip(Tensors._fields, given, offsets, strict=False):
        _check_type(name, tensor, 4 if own is None else 3, FLOATS + FLOATS_8)
    for name, rank in _RANKS.items():
        tensor = getattr(given, name)
        if tensor is not None and (name != "lengths" or hasattr(tensor, "__dlpack__")):
            _check_type(name, tensor, rank, ("i32", "i64"))


def _count_sequences(given: Tensors) -> Any:
    return given.q.shape[0] if given.cu_seqlens_q is None else given.cu_seqlens_q.shape[0] - 1


def _check_shapes(given: Tensors) -> None:
    """The kernels check this too, but in a compiled graph only after the earlier ones have run."""
    (heads, d), groups, e = given.q.shape[-2:], given.k_cache.shape[2], given.v_cache.shape[3]
    batch = _count_sequences(given)
    tokens = (batch, given.k.shape[1]) if given.k.ndim == 4 else given.k.shape[:1]
    wanted = {
        "k_cache": (*given.k_cache.shape[:3], d),
        "v_cache": (*given.k_cache.shape[:3], e),
        "k": (*tokens, groups, d),
        "v": (*tokens, groups, e),
        "cu_seqlens_k_new": (batch + 1,),
        **dict.fromkeys(("lengths", "batch_indices", "starts", "positions"), (batch,)),
    }
    for name, shape in wanted.items():
        if hasattr(tensor := getattr(given, name), "__dlpack__") and tensor.shape != shape:
            raise Error(f"'{name}' has the shape {list(tensor.shape)}, but must be {list(shape)}")
    if groups == 0 or heads % groups:
        raise Error(f"query heads must be a multiple of key heads, not {heads} of {groups}")


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.swapaxes(1, 2) if tensor.ndim == 4 else tensor


def _count_tokens(tensor: Tensor, offsets: Tensor | None) -> Any:
    return tensor.shape[1] if offsets is None else offsets.diff()


def _append(
    name: str, given: Tensors, cache: Tensor, new: Tensor, *rest: Any, **named: Any
) -> None:
    if given.cu_seqlens_k_new is not None:
        named["cu_seqlens"] = given.cu_seqlens_k_new
    try:
        append(cache, new, *rest, **named)
    except Error as error:
        raise shipped.rename(error, {"cache": f"{name}_cache", "new": name}) from None


def _add_keys(
    given: Tensors, options: Choices, cache: Tensor, before: Tensor, named: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Gives the rotated queries and the new lengths."""
    q, k, rotary = _heads_first(given.q), _heads_first(given.k), (given.cos, given.sin)
    added = _count_tokens(given.k, given.cu_seqlens_k_new)
    lengths = ends = before + added
    if given.cos is not None:
        if given.positions is None:
            named = {**named, "rotary": rotary, "interleaved": options.interleaved}
        else:
            before, ends = given.positions, given.positions + added
            k = run_rotation(k, ends, rotary, given.cu_seqlens_k_new, options.interleaved, None, 1)
        queries = _count_tokens(given.q, given.cu_seqlens_q)
        is_even = q.ndim == k.ndim == 4 and queries == added
        # Only queries that can tell the new keys apart get positions of their own.
        step = int(options.named["causal"] or "window" in options.named or "chunk" in options.named)
        ends = ends if is_even else before + queries
        q = run_rotation(q, ends, rotary, given.cu_seqlens_q, options.interleaved, None, step)
    _append("k", given, cache, k, lengths, **named)
    return q, lengths


def _launch(given: Tensors, options: Choices, is_trial: bool) -> Any:
    """A trial has no keys, so it checks all that follows the first write and changes no cache."""
    k_cache, v_cache = given.k_cache.swapaxes(1, 2), given.v_cache.swapaxes(1, 2)
    batch, lengths, table = _count_sequences(given), given.lengths, given.page_table
    named: dict[str, Any] = {} if table is None else {"page_table": table}
    if given.batch_indices is not None:
        named["batch_indices"] = given.batch_indices
    elif table is None and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    if lengths is None and given.cu_seqlens_q is not None:
        lengths = k_cache.shape[2] * (1 if table is None else table.shape[1])
    if lengths is not None and not isinstance(lengths, torch.Tensor):
        used = min(check_integer("lengths", lengths, 0), FARTHEST // 2)
        lengths = given.q.new_full((batch,), used, dtype=torch.int32)
    if is_trial or given.k is None:
        q, lengths = _heads_first(given.q), lengths * 0 if is_trial else lengths
    else:
        q, lengths = _add_keys(given, options, k_cache, lengths, named)
    if given.v is not None:
        _append("v", given, v_cache, _heads_first(given.v), lengths, **named)
    for name, tensor in (("starts", given.starts), ("cu_seqlens_q", given.cu_seqlens_q)):
        if tensor is not None:
            named[name] = tensor
    return options.attend(q, k_cache, v_cache, lengths=lengths, **named, **options.named)


def _try_once(given: Tensors, options: Choices) -> None:
    """Raises whatever the step would. Layouts and options that have passed are not tried again."""
    values = (*given, *options.named.values())
    tensors = [each for each in values if each is not None and isinstance(each, torch.Tensor)]
    key = (
        options.attend,
        *options.named,
        getattr(given.q, "shape", None),
        torch._C._is_any_autocast_enabled(),
        *map(type, values),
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
    """Gives what `options.attend` does. The numbers among its keywords must be valid."""
    if (given.k is None) != (given.v is None) or (given.k is not None and given.lengths is None):
        raise Error("'k' and 'v' come together, and with 'lengths'")
    if (given.cos is None) != (given.sin is None) or (given.cos is not None and given.k is None):
        raise Error("'cos' and 'sin' come together, and with 'k' and 'v'")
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
