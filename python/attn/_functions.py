"""Attention as plain functions, each a thin wrapper over a shipped kernel."""

import importlib
import math
from collections.abc import Sequence
from typing import Any

from . import _kernel, _tensors
from ._native import Error
from ._options import Options, Scale, Window
from ._tensors import Tensor, adopt

MOST_DECODE_QUERIES = 16


def _framework(tensor: Tensor) -> Any:
    return importlib.import_module("torch" if _tensors.is_torch(tensor) else "numpy")


def _is_plain(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return bool(k.shape == v.shape and k.itemsize > 1)


def _attend_plainly(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None
) -> list[Tensor]:
    if scale is None:
        return _kernel.call("attention:attention", ("q", "k", "v"), (q, k, v), {"CAUSAL": causal})
    return _kernel.call(
        "attention:attention", ("q", "k", "v", "scale"), (q, k, v, scale), {"CAUSAL": causal}
    )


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
) -> Any:
    """Attention on (batch, heads, length, D) tensors, where query i of M sits at key i + N - M.

    `window` is the inclusive (left, right) distance. `alibi` and `sinks` hold one f32 for each
    head. The order is scale, soft cap, ALiBi, mask. The log-sum-exp is (batch, heads, length).
    An FP8 tensor stands for its values times its scale, and FP8 queries give bf16.
    `lengths` and `page_table` are as for `decode`.
    """
    q, k, v = adopt(q), adopt(k), adopt(v)
    extras = (window, softcap, alibi, sinks, q_scale, k_scale, v_scale, lengths, page_table)
    if _is_plain(q, k, v) and all(extra is None for extra in extras):
        o, lse = _attend_plainly(q, k, v, bool(causal), scale)
    else:
        options = Options(q, k, v, causal, scale, window, softcap, alibi, sinks)
        options.add_scales(q_scale, k_scale, v_scale)
        options.add_cache(lengths, page_table)
        o, lse = options.run("batched")
    return (o, lse) if return_lse else o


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
) -> Any:
    """`attention` on packed (tokens, heads, D) tensors, with int32 offsets on their device.

    The log-sum-exp is (heads, tokens). Tokens of no sequence are not written.
    """
    options = Options(adopt(q), adopt(k), adopt(v), causal, scale, window, softcap, alibi, sinks)
    options.add_scales(q_scale, k_scale, v_scale)
    options.arguments.update(q_offsets=adopt(cu_seqlens_q), k_offsets=adopt(cu_seqlens_k))
    o, lse = options.run("packed")
    return (o, lse) if return_lse else o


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
) -> Any:
    """`attention` for a few new queries on a long cache, whose keys are split over the GPU.

    `lengths` (int32) counts each sequence's keys, the new ones too. With `page_table` (int32,
    batch x pages), a cache is (pages, heads, page size, D). `split_size` fixes how many keys a
    part has, so that a sequence's bits do not depend on its batch. If `v_cache` is a view of the
    first columns of `k_cache`, they are read once. FP8 queries, or more than 16, run unsplit.
    """
    q, k, v = adopt(q), adopt(k_cache), adopt(v_cache)
    if q.ndim != 4 or k.ndim != 4 or v.ndim != 4:
        raise Error("'q', 'k_cache' and 'v_cache' must each have four axes")
    (batch, heads, queries, d), groups, e = q.shape, k.shape[1], v.shape[3]
    if groups == 0 or heads % groups:
        raise Error(f"query heads must be a multiple of key heads, not {heads} of {groups}")
    if split_size is not None and not (isinstance(split_size, int) and 0 < split_size < 2**31):
        raise Error(f"'split_size' must be a positive number of keys, not {split_size}")
    is_split = 0 < queries <= MOST_DECODE_QUERIES and q.itemsize > 1
    # A lone query sits at the last key, so nothing lies to its right.
    options = Options(q, k, v, causal and queries > 1, scale, window, softcap, alibi, sinks)
    options.add_scales(q_scale, k_scale, v_scale)
    options.add_cache(lengths, page_table)
    if not is_split:
        o, lse = options.run("batched")
        return (o, lse) if return_lse else o

    rows = heads // groups * queries
    options.arguments.update(q=q.reshape(batch, groups, rows, d), queries=queries)
    # A tile takes all rows of a key head if its accumulators fit the registers.
    most_rows = 64 if e > 256 or q.itemsize > 2 else 128 if e > 128 else 192
    options.defines["ROWS"] = 64 if rows <= 64 else min(128 if rows <= 128 else 192, most_rows)
    options.defines["SPLIT"] = split_size or 0
    options.defines["LATENT"] = e <= d and _tensors.start_alike(k, v)
    o, lse = options.run("decode")
    o = o.reshape(batch, heads, queries, e)
    return (o, lse.reshape(batch, heads, queries)) if return_lse else o


def quantize(tensor: Tensor, dtype: Any = None, *, per_head: bool = False) -> tuple[Tensor, Tensor]:
    """A PyTorch tensor in FP8 (e4m3 by default), and the f32 scale that restores it.

    Heads are the second axis. The largest finite size becomes the type's largest.
    """
    import torch

    dtype = dtype or torch.float8_e4m3fn
    if _tensors.type_name(dtype) not in ("e4m3", "e5m2") or (per_head and tensor.ndim < 2):
        raise Error(
            "quantize gives float8_e4m3fn or float8_e5m2, and 'per_head' needs two axes or more"
        )
    rows = tensor.transpose(0, 1).flatten(1) if per_head else tensor.reshape(1, tensor.numel())
    # The zero gives an empty row a maximum.
    peak = torch.nn.functional.pad(rows.abs().nan_to_num(0, 0), (0, 1)).amax(1).float()
    largest = torch.finfo(dtype).max
    scale = torch.where(peak > 0, peak / largest, 1).clamp_min(torch.finfo(torch.float32).tiny)
    divisor = scale.view(-1, *[1] * (tensor.ndim - 2))
    return (tensor.float() / divisor).clamp(-largest, largest).to(dtype), scale


def custom_attention_forward(
    q: Tensor, k: Tensor, v: Tensor, causal: bool = True, sm_scale: float | None = None
) -> Tensor:
    """Attention whose causal mask starts at the first key, as PyTorch's `is_causal` does."""
    q, k, v = adopt(q), adopt(k), adopt(v)
    if _is_plain(q, k, v) and (not causal or q.shape[-2:] == k.shape[-2:]):
        return _attend_plainly(q, k, v, bool(causal), sm_scale)[0]
    options = Options(q, k, v, causal, sm_scale)
    options.defines["FROM_FIRST_KEY"] = True
    return options.run("batched")[0]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's function of this name. Dropout draws its seed from PyTorch's generator."""
    import torch

    if min(query.ndim, key.ndim, value.ndim) < 2 or not 0 <= dropout_p <= 1:
        raise Error(
            "'query', 'key' and 'value' need two axes or more, and 'dropout_p' lies from 0 to 1"
        )
    rank = max(query.ndim, key.ndim, value.ndim)
    q, k, v = [each[(None,) * (max(rank, 4) - each.ndim)] for each in (query, key, value)]
    groups = math.lcm(int(k.shape[-3]), int(v.shape[-3]))
    heads = (
        q.shape[-3]
        if enable_gqa
        else torch.broadcast_shapes(q.shape[-3:-2], k.shape[-3:-2], v.shape[-3:-2])[0]
    )
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])

    def flatten(tensor: Tensor, count: int, sides: Sequence[int]) -> Tensor:
        return tensor.expand(*batch, count, *sides).flatten(0, -4)

    q = flatten(q, heads, q.shape[-2:])
    k, v = [
        x if x.shape[-3] in (1, groups) else x.repeat_interleave(groups // x.shape[-3], -3)
        for x in (k, v)
    ]
    k, v = [flatten(x, groups, x.shape[-2:]) for x in (k, v)]
    if attn_mask is None and dropout_p == 0:
        o = custom_attention_forward(q, k, v, is_causal, scale)
    else:
        sides = (q.shape[-2], k.shape[-2])
        mask = q.new_ones(sides[1], dtype=torch.bool) if attn_mask is None else attn_mask
        seed = (
            torch.randint(2**32, (1,), device=q.device)
            if dropout_p
            else q.new_empty(1, dtype=torch.int64)
        )
        arguments = {
            "q": q,
            "k": k,
            "v": v,
            "mask": flatten(mask, heads, sides),
            "seed": seed,
            "p": dropout_p,
        }
        if scale is not None:
            arguments["scale"] = scale
        flags: dict[str, object] = {
            "MASKED": attn_mask is not None,
            "CAUSAL": bool(is_causal),
            "DROPOUT": dropout_p > 0,
        }
        o = _kernel.call("sdpa:sdpa", tuple(arguments), tuple(arguments.values()), flags)[0]
    return o.reshape((*batch, heads, *o.shape[-2:])[-rank:])


def merge(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Combines results over disjoint keys into the output and log-sum-exp over all of them.

    Each log-sum-exp has its output's shape without the last axis.
    """
    if len(outputs) == 0 or len(outputs) != len(lses):
        raise Error(
            f"merge needs one log-sum-exp for each output, and got {len(lses)} for {len(outputs)}"
        )
    parts, sums = [
        _framework(adopt(group[0])).stack([adopt(each) for each in group])
        for group in (outputs, lses)
    ]
    if parts.shape[:-1] != sums.shape:
        raise Error(
            f"'lses' have the shape {tuple(sums.shape[1:])} but must be {tuple(parts.shape[1:-1])}"
        )
    flat = (len(outputs), math.prod(sums.shape[1:]))
    o, lse = _kernel.call(
        "merge:merge",
        ("parts", "lses"),
        (parts.reshape(*flat, parts.shape[-1]), sums.reshape(flat)),
        {},
    )
    return o.reshape(parts.shape[1:]), lse.reshape(sums.shape[1:])
