"""FlashAttention 2's functions: `from attn.flash import flash_attn_func`.

Tensors are (batch, length, heads, D), or packed (tokens, heads, D). A window of -1 has no bound,
a soft cap of 0 is none, and a row that sees no key has a log-sum-exp of +inf.
"""

import math
from typing import Any

from ._core.errors import Error
from ._core.program import LIKE
from ._core.shortcut import with_shortcut
from ._core.tensors import Tensor, get_framework
from ._functions import shipped
from ._functions.attention import decode
from ._functions.checks import (
    FLOATS,
    check_flag,
    check_indices,
    check_integer,
    check_real,
    check_tensor,
    read_number,
)
from ._functions.conventions import CACHE_ALIASES, get_cap, get_scale, get_window, heads_first
from ._functions.options import FARTHEST, Options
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
_CACHE_ALIASES = {**_ALIASES, **CACHE_ALIASES}


def _unpack(name: str, tensor: Tensor, rank: int, count: int) -> Any:
    if check_tensor(name, tensor, rank, FLOATS).shape[-3] != count:
        raise Error(f"'{name}' has the shape {list(tensor.shape)}, but needs {count} on axis -3")
    return tensor.unbind(-3)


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
    causal, factor = check_flag("causal", causal), get_scale(scale, options.q)
    options.set_scores(causal, factor, get_window(window_size), get_cap(softcap))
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
    q, k, v = heads_first("q", q), heads_first("k", k), heads_first("v", v)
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
        check_tensor("cu_seqlens_k", cu_seqlens_k, 1, ("i32", "i64"))
        options.set_offsets(cu_seqlens_q, cu_seqlens_k)
    else:
        k, v = heads_first("k", k), heads_first("v", v)
        options = Options(q, k, v, (3, 4), _ALIASES, deterministic)
        options.set_offsets(cu_seqlens_q, None)
        offsets = check_indices("cu_seqlens_k", cu_seqlens_k, 1)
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
    )
    named = {
        "causal": check_flag("causal", causal),
        "return_lse": check_flag("return_softmax_lse", return_softmax_lse),
        "scale": get_scale(softmax_scale, q),
        "alibi": alibi_slopes,
        "window": get_window(window_size),
        "softcap": get_cap(softcap),
    }
    splits = check_integer("num_splits", read_number("num_splits", num_splits), -FARTHEST)
    if splits > 0:
        pages = 1 if block_table is None else check_indices("block_table", block_table, 2).shape[1]
        named["split_size"] = max(-(-heads_first("k_cache", k_cache).shape[2] * pages // splits), 1)
    named = {name: value for name, value in named.items() if value is not None}
    options = torch_step.Choices(
        check_flag("rotary_interleaved", rotary_interleaved), decode, named
    )
    try:
        result = torch_step.run(tensors, options)
    except Error as error:
        raise shipped.rename(error, _CACHE_ALIASES) from None
    if named["return_lse"]:
        return result[0].swapaxes(1, 2).contiguous(), _mark_empty_rows(result[1])
    return result.swapaxes(1, 2).contiguous()
