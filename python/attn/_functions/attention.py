"""Attention on batches, on packed sequences and on caches."""

from typing import Any

from .._core.errors import Error
from .._core.tensors import Tensor, get_framework
from . import shipped
from .checks import check_flag, check_integer, check_tensor
from .options import FARTHEST, Options, Scale, Window

MOST_DECODE_QUERIES = 16


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    lengths: Tensor | None = None,
    page_table: Tensor | None = None,
    deterministic: bool = False,
) -> Any:
    """Attention on (batch, heads, length, D) tensors, where query i of M sits at key i + N - M.

    `window` is the inclusive (left, right) distance. `alibi` and `sinks` hold one f32 for each
    head. The order is scale, soft cap, ALiBi, mask. The log-sum-exp is (batch, heads, length).
    An FP8 tensor stands for its values times its scale, and FP8 queries give bf16.
    `lengths` and `page_table` are as for `decode`. With `deterministic`, gradients repeat bit
    for bit.
    """
    options = Options(q, k, v, 4, {}, deterministic)
    options.set_scores(check_flag("causal", causal), scale, window, softcap)
    options.set_heads(alibi, sinks)
    options.set_scales(q_scale, k_scale, v_scale)
    options.set_cache(lengths, page_table)
    o, lse = options.run(shipped.ATTENTION)
    return (o, lse) if check_flag("return_lse", return_lse) else o


def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    deterministic: bool = False,
) -> Any:
    """`attention` on packed (tokens, heads, D) tensors, with int32 offsets on their device.

    The log-sum-exp is (heads, tokens). Tokens of no sequence are not written.
    """
    options = Options(q, k, v, 3, {}, deterministic)
    options.set_scores(check_flag("causal", causal), scale, window, softcap)
    options.set_heads(alibi, sinks)
    options.set_scales(q_scale, k_scale, v_scale)
    for name, offsets in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        options.arguments[name] = check_tensor(name, offsets, 1, ("i32",))
    o, lse = options.run(shipped.VARLEN)
    return (o, lse) if check_flag("return_lse", return_lse) else o


def decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    *,
    lengths: Tensor | None = None,
    page_table: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    split_size: int | None = None,
    deterministic: bool = False,
) -> Any:
    """`attention` for a few new queries on a long cache, whose keys are split over the GPU.

    `lengths` (int32) counts each sequence's keys, the new ones too. With `page_table` (int32,
    batch x pages), a cache is (pages, heads, page size, D). `split_size` fixes how many keys a
    part has, so that a sequence's bits do not depend on its batch. If `v_cache` is a view of the
    first columns of `k_cache`, they are read once. FP8 queries, or more than 16, run unsplit.
    """
    options = Options(q, k_cache, v_cache, 4, {"k": "k_cache", "v": "v_cache"}, deterministic)
    queries = options.q.shape[2]
    # A lone query sits at the last key, so nothing lies to its right.
    is_masked = check_flag("causal", causal) and bool(queries > 1)
    options.set_scores(is_masked, scale, window, softcap)
    options.set_heads(alibi, sinks)
    options.set_scales(q_scale, k_scale, v_scale)
    options.set_cache(lengths, page_table)
    size = 0 if split_size is None else min(check_integer("split_size", split_size, 1), FARTHEST)
    if 0 < queries <= MOST_DECODE_QUERIES and options.q.itemsize > 1:
        o, lse = _run_split(options, size)
    else:
        o, lse = options.run(shipped.ATTENTION)
    return (o, lse) if check_flag("return_lse", return_lse) else o


def _run_split(options: Options, split_size: int) -> tuple[Tensor, Tensor]:
    q, k, v = options.q, options.k, options.v
    (batch, heads, queries, d), groups, e = q.shape, k.shape[1], v.shape[3]
    if groups == 0 or heads % groups:
        raise Error(f"query heads must be a multiple of key heads, not {heads} of {groups}")
    rows = heads // groups * queries
    options.arguments.update(q=q.reshape(batch, groups, rows, d), queries=int(queries))
    # A tile takes all rows of a key head if its accumulators fit the registers.
    most_rows = 64 if e > 256 or q.itemsize > 2 else 128 if e > 128 else 192
    options.settings["ROWS"] = 64 if rows <= 64 else min(128 if rows <= 128 else 192, most_rows)
    options.settings["SPLIT"] = split_size
    options.settings["LATENT"] = bool(e <= d) and get_framework("k_cache", k).start_alike(k, v)
    o, lse = options.run(shipped.DECODE)
    return o.reshape(batch, heads, queries, e), lse.reshape(batch, heads, queries)


def custom_attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = True,
    sm_scale: float | None = None,
    *,
    deterministic: bool = False,
) -> Tensor:
    """Attention whose causal mask starts at the first key, as PyTorch's `is_causal` does."""
    options = Options(q, k, v, 4, {"scale": "sm_scale"}, deterministic)
    options.set_scores(False, sm_scale)
    options.set_diagonal(0 if check_flag("causal", causal) else None)
    return options.run(shipped.ATTENTION)[0]
