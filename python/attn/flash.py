"""FlashAttention 2's functions: `from attn.flash import flash_attn_func`.

Tensors are (batch, length, heads, D), or packed (tokens, heads, D). A window of -1 has no bound,
a soft cap of 0 is none, and a row that sees no key has a log-sum-exp of +inf.
"""

import math
from typing import Any

from ._core.errors import Error
from ._core.program import LIKE
from ._core.shortcut import with_shortcut
from ._core.tensors import Tensor, get_framework, type_name
from ._functions import shipped
from ._functions.checks import (
    FLOATS,
    FLOATS_8,
    check_flag,
    check_integer,
    check_real,
    check_tensor,
    describe,
    read_number,
)
from ._functions.options import FARTHEST, Options, Scale, Window
from ._functions.splitting import run_mixed

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_ALIASES = {"scale": "softmax_scale", "alibi": "alibi_slopes", "page_table": "block_table"}
_CACHE_ALIASES = {
    **_ALIASES,
    "lengths": "cache_seqlens",
    "starts": "cache_leftpad",
    "batch_indices": "cache_batch_idx",
    "rotary": "rotary_cos",
    "cos": "rotary_cos",
    "sin": "rotary_sin",
}


def _heads_first(name: str, tensor: Tensor) -> Tensor:
    return check_tensor(name, tensor, 4, FLOATS + FLOATS_8).swapaxes(1, 2)


def _unpack(name: str, tensor: Tensor, rank: int, count: int) -> Any:
    if check_tensor(name, tensor, rank, FLOATS).shape[-3] != count:
        raise Error(f"'{name}' has the shape {list(tensor.shape)}, but needs {count} on axis -3")
    return tensor.unbind(-3)


def _get_window(size: Any) -> Window | None:
    is_sequence = isinstance(size, tuple | list) or getattr(size, "ndim", 0) == 1
    if not is_sequence or len(size) != 2:
        raise Error(f"'window_size' takes a pair (left, right), not {describe(size)}")
    left, right = size[0], size[1]
    if type(left) is not int or type(right) is not int:
        bounds = [read_number("window_size", bound) for bound in (left, right)]
        left, right = [check_integer("window_size", bound, -FARTHEST) for bound in bounds]
    if left < 0 and right < 0:
        return None
    return None if left < 0 else left, None if right < 0 else right


def _get_cap(softcap: float | None) -> float | None:
    cap = 0 if softcap is None else check_real("softcap", read_number("softcap", softcap))
    return cap if cap > 0 else None


def _get_scale(scale: Any, q: Tensor) -> Scale:
    """A tensor that the kernel can read stays one, so that it can be learned."""
    if hasattr(scale, "__dlpack__"):
        is_near = getattr(scale, "device", None) == getattr(q, "device", None)
        if not is_near or type_name(scale.dtype) != "f32":
            scale = read_number("softmax_scale", scale)
    is_number = scale is not None and not hasattr(scale, "__dlpack__")
    return check_real("softmax_scale", scale) if is_number else scale


def _mark_empty_rows(lse: Tensor) -> Tensor:
    return get_framework("lse", lse).module.where(lse == -math.inf, math.inf, lse)


def _set_options(
    options: Options,
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window_size: Any,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_attn_probs: bool,
) -> None:
    dropout_p = check_real("dropout_p", read_number("dropout_p", dropout_p))
    if check_flag("return_attn_probs", return_attn_probs) and dropout_p > 0:
        raise Error("'return_attn_probs' cannot be honoured with dropout: no weights are stored")
    causal, factor = check_flag("causal", causal), _get_scale(scale, options.q)
    options.set_scores(causal, factor, _get_window(window_size), _get_cap(softcap))
    options.set_heads(alibi_slopes, None)
    options.set_dropout(dropout_p)


def _finish(o: Tensor, lse: Tensor, return_attn_probs: bool) -> Any:
    return (o, _mark_empty_rows(lse), o.new_empty(0)) if return_attn_probs else o


@with_shortcut()
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """With `return_attn_probs`, gives the log-sum-exp too, and an empty tensor for the weights."""
    q, k, v = _heads_first("q", q), _heads_first("k", k), _heads_first("v", v)
    options = Options(q, k, v, (4, 4), _ALIASES, deterministic)
    options.settings[f"o{LIKE}"] = "q"
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    _set_options(options, dropout_p, *scores, return_attn_probs)
    o, lse = options.run(shipped.ATTENTION)
    return _finish(o.swapaxes(1, 2), lse, return_attn_probs)


def flash_attn_qkvpacked_func(qkv: Tensor, *options: Any, **named: Any) -> Any:
    """`flash_attn_func` on (batch, length, 3, heads, D)."""
    q, k, v = _unpack("qkv", qkv, 5, 3)
    return flash_attn_func(q, k, v, *options, **named)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *options: Any, **named: Any) -> Any:
    """`flash_attn_func` on keys and values of (batch, length, 2, heads, D)."""
    k, v = _unpack("kv", kv, 5, 2)
    return flash_attn_func(q, k, v, *options, **named)


@with_shortcut()
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """The longest lengths are not needed. With `block_table`, keys and values are pages."""
    if block_table is None:
        options = Options(q, k, v, (3, 3), _ALIASES, deterministic)
        options.set_offsets(cu_seqlens_q, check_tensor("cu_seqlens_k", cu_seqlens_k, 1, ("i32",)))
    else:
        k, v = _heads_first("k", k), _heads_first("v", v)
        options = Options(q, k, v, (3, 4), _ALIASES, deterministic)
        options.set_offsets(cu_seqlens_q, None)
        offsets = check_tensor("cu_seqlens_k", cu_seqlens_k, 1, ("i32",))
        options.set_cache(offsets[1:] - offsets[:-1], block_table)
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    _set_options(options, dropout_p, *scores, return_attn_probs)
    options.set_clearing(None, return_attn_probs)
    o, lse = options.run(shipped.VARLEN) if block_table is None else run_mixed(options, None)
    return _finish(o, lse, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *options: Any, **named: Any
) -> Any:
    """`flash_attn_varlen_func` on (tokens, 3, heads, D)."""
    q, k, v = _unpack("qkv", qkv, 4, 3)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options, **named
    )


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *options: Any, **named: Any) -> Any:
    """`flash_attn_varlen_func` on keys and values of (tokens, 2, heads, D)."""
    k, v = _unpack("kv", kv, 4, 2)
    return flash_attn_varlen_func(q, k, v, *options, **named)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends `k` and `v`, if given, at `cache_seqlens`, and attends to the cache.

    A refused call writes nothing. If new tokens or their cache require a gradient, the result has
    none.
    """
    from ._integrations import torch_step

    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise Error("'k' and 'v' come together, and with 'cache_seqlens'")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise Error("'rotary_cos' and 'rotary_sin' come together, and with 'k' and 'v'")
    tensors = torch_step.Tensors(
        q,
        k_cache,
        v_cache,
        k,
        v,
        rotary_cos,
        rotary_sin,
        cache_seqlens,
        cache_batch_idx,
        cache_leftpad,
        block_table,
        alibi_slopes,
        _get_scale(softmax_scale, q),
    )
    options = torch_step.Choices(
        check_flag("causal", causal),
        _get_window(window_size),
        _get_cap(softcap),
        check_flag("rotary_interleaved", rotary_interleaved),
        check_integer("num_splits", read_number("num_splits", num_splits), -FARTHEST),
        check_flag("return_softmax_lse", return_softmax_lse),
    )
    try:
        result = torch_step.run(tensors, options)
    except Error as error:
        raise shipped.rename(error, _CACHE_ALIASES) from None
    if options.needs_lse:
        return result[0].swapaxes(1, 2).contiguous(), _mark_empty_rows(result[1])
    return result.swapaxes(1, 2).contiguous()
