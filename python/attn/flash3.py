"""FlashAttention 3's functions: `from attn.flash3 import flash_attn_varlen_func`.

They also take the keywords that vLLM and SGLang have added to theirs. Tensors are (batch, length,
heads, D), or packed (tokens, heads, D). `pack_gqa`, `sm_margin`, `scheduler_metadata`, `fa_version`
and `ver` only steer FlashAttention's own kernels, and have no effect.
"""

from typing import Any

from ._core.errors import Error
from ._core.tensors import Tensor
from ._functions import engine, shipped
from ._functions.checks import (
    FLOATS,
    FLOATS_8,
    check_flag,
    check_indices,
    check_integer,
    check_tensor,
    read_number,
)
from ._functions.conventions import CACHE_ALIASES, get_cap, get_scale, get_window, heads_first
from ._functions.options import FARTHEST
from ._functions.splitting import MOST_DECODE_QUERIES

__all__ = [
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def _either(name: str, value: Any, other_name: str, other: Any) -> Any:
    if value is not None and other is not None:
        raise Error(f"'{name}' and '{other_name}' mean the same, so give only one")
    return other if value is None else value


def _read_descale(name: str, descale: Tensor | None, owner: Tensor) -> Tensor | None:
    """Engines pass these for tensors of 16 bits too, where they mean nothing."""
    if descale is None or getattr(owner, "itemsize", 2) != 1:
        return None
    descale = check_tensor(name, descale, 2, ("f32",))
    # An axis that is only expanded would be copied.
    descale = descale[tuple([slice(None if step else 1) for step in descale.stride()])]
    # Those of the queries are given for each key head too.
    heads, groups = owner.shape[-2], descale.shape[1]
    return descale.repeat_interleave(heads // groups, 1) if 1 < groups < heads else descale


def _name_options(
    operands: tuple[Tensor, Tensor, Tensor],
    descales: tuple[Tensor, Tensor, Tensor],
    softmax_scale: Any,
    causal: bool,
    window_size: Any,
    attention_chunk: int,
    softcap: float,
    **named: Any,
) -> dict[str, Any]:
    """The keywords of `engine.attend` that say something."""
    for owner, tensor, descale in zip("qkv", operands, descales, strict=True):
        named[f"{owner}_scale"] = _read_descale(f"{owner}_descale", descale, tensor)
    for name in ("qv", "out"):
        if named.get(name) is not None and getattr(operands[0], "ndim", 0) == 4:
            named[name] = heads_first(name, named[name])
    chunk = check_integer("attention_chunk", attention_chunk, 0)
    named["chunk"] = min(chunk, FARTHEST) or None
    named["scale"], named["softcap"] = get_scale(softmax_scale, operands[0]), get_cap(softcap)
    named["window"] = None if window_size is None else get_window(window_size)
    named["causal"] = check_flag("causal", causal)
    return {name: value for name, value in named.items() if value is not None}


def _name_splitting(num_splits: int, max_seqlen_q: object) -> dict[str, Any]:
    """With one split, a sequence's bits do not depend on its batch. Others are only a hint."""
    if check_integer("num_splits", read_number("num_splits", num_splits), -FARTHEST) == 1:
        return {"split_size": FARTHEST}
    # All prefills share one value, and so one shortcut.
    beyond = MOST_DECODE_QUERIES + 1
    return {"longest": min(max_seqlen_q, beyond)} if type(max_seqlen_q) is int else {}


def _pick_rows(table: Tensor, indices: Tensor) -> Tensor:
    """An index outside the table gets no pages."""
    table, indices = (
        check_indices("page_table", table, 2),
        check_indices("cache_batch_idx", indices, 1),
    )
    inside = indices.clamp(0, table.shape[0] - 1)
    return table[inside].masked_fill((inside != indices)[:, None], -1)


def _finish(result: Any, named: dict[str, Any], out: Tensor | None) -> Any:
    o, lse = result if named["return_lse"] else (result, None)
    if out is None:
        out = o.swapaxes(1, 2).contiguous() if o.ndim == 4 else o
    return (out, lse) if named["return_lse"] else out


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] | None = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """`qv` adds its product with the values to the scores. Descales are (batch, key heads).

    With `return_attn_probs`, it gives the log-sum-exp too, as (batch, heads, length).
    """
    named = _name_options(
        (q, k, v),
        (q_descale, k_descale, v_descale),
        *(softmax_scale, causal, window_size, attention_chunk, softcap),
        qv=qv,
        sinks=sinks,
        out=out,
        deterministic=deterministic,
        return_lse=check_flag("return_attn_probs", return_attn_probs),
    )
    operands = heads_first("q", q), heads_first("k", k), heads_first("v", v)
    return _finish(engine.attend(*operands, **named), named, out)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] | None = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    page_table: Tensor | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    return_softmax_lse: bool = False,
    block_table: Tensor | None = None,
    s_aux: Tensor | None = None,
    q_v: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0.0,
    scheduler_metadata: object = None,
    fa_version: int = 3,
    ver: int = 3,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
) -> Any:
    """Packed queries, on packed keys with `cu_seqlens_k`, or on a cache with `seqused_k` alone.

    `block_table`, `s_aux` and `q_v` are vLLM's names for `page_table`, `sinks` and `qv`. The
    log-sum-exp is (heads, tokens).
    """
    if dropout_p:
        raise Error("FlashAttention 3 has no dropout; attn.flash takes 'dropout_p'")
    if cp_world_size != 1:
        raise Error("attn does not take a cache that is interleaved over ranks ('cp_world_size')")
    table = _either("page_table", page_table, "block_table", block_table)
    if cu_seqlens_k is not None and table is None:
        keys = {"cu_seqlens_k": cu_seqlens_k, "used_q": seqused_q, "used_k": seqused_k}
    elif seqused_k is not None and cu_seqlens_k is None and seqused_q is None:
        keys = {
            "lengths": seqused_k,
            "page_table": table,
            **_name_splitting(num_splits, max_seqlen_q),
        }
    else:
        raise Error(
            "give 'cu_seqlens_k' for packed keys, or 'seqused_k' for a cache, which may have a "
            "'page_table' and takes no 'seqused_q'"
        )
    needs_lse = check_flag("return_softmax_lse", return_softmax_lse)
    named = _name_options(
        (check_tensor("q", q, 3, FLOATS + FLOATS_8), k, v),
        (q_descale, k_descale, v_descale),
        *(softmax_scale, causal, window_size, attention_chunk, softcap),
        qv=_either("qv", qv, "q_v", q_v),
        sinks=_either("sinks", sinks, "s_aux", s_aux),
        alibi=alibi_slopes,
        out=out,
        deterministic=deterministic,
        return_lse=check_flag("return_attn_probs", return_attn_probs) or needs_lse,
        **keys,
    )
    if cu_seqlens_k is None:
        k, v = heads_first("k", k), heads_first("v", v)
    try:
        return _finish(engine.attend(q, k, v, cu_seqlens_q=cu_seqlens_q, **named), named, out)
    except Error as error:
        raise shipped.rename(error, {"lengths": "seqused_k"}) from None


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] | None = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: object = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    ver: int = 3,
) -> Any:
    """Appends `k` and `v`, if given, at `cache_seqlens`, and attends to the cache.

    With `cu_seqlens_q` the queries are packed, and with `cu_seqlens_k_new` the new tokens are. A
    refused call writes nothing.
    """
    from ._integrations import torch_step

    if page_table is not None and cache_batch_idx is not None:
        page_table, cache_batch_idx = _pick_rows(page_table, cache_batch_idx), None
    tensors = torch_step.Tensors(
        *(q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens),
        *(cache_batch_idx, cache_leftpad, page_table, cu_seqlens_q),
        None if k is None else cu_seqlens_k_new,
        rotary_seqlens,
    )
    named = _name_options(
        (q, k_cache, v_cache),
        (q_descale, k_descale, v_descale),
        *(softmax_scale, causal, window_size, attention_chunk, softcap),
        qv=qv,
        sinks=sinks,
        out=out,
        is_step=True,
        return_lse=check_flag("return_softmax_lse", return_softmax_lse),
        **_name_splitting(num_splits, max_seqlen_q),
    )
    is_interleaved = check_flag("rotary_interleaved", rotary_interleaved)
    try:
        result = torch_step.run(tensors, torch_step.Choices(is_interleaved, engine.attend, named))
    except Error as error:
        raise shipped.rename(error, {**CACHE_ALIASES, "positions": "rotary_seqlens"}) from None
    return _finish(result, named, out)


def get_scheduler_metadata(*arguments: object, **named: object) -> None:
    """attn's kernels plan their own work, so there is nothing to compute beforehand."""
