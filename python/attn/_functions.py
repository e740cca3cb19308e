"""Attention as plain functions, each a thin wrapper over a shipped kernel."""

import importlib
import math
from collections.abc import Sequence
from typing import Any

from . import _kernel, _tensors
from ._native import Error
from ._tensors import Tensor, adopt

Window = tuple[int | None, int | None]
_FARTHEST = 2**31 - 1


def _run(key: str, arguments: dict[str, Any], defines: dict[str, object]) -> list[Tensor]:
    return _kernel.call(key, tuple(arguments), tuple(arguments.values()), defines)


def _framework(tensor: Tensor) -> Any:
    return importlib.import_module("torch" if _tensors.is_torch(tensor) else "numpy")


def _nothing(like: Tensor) -> Tensor:
    """Stands in for an input that the kernel does not read."""
    framework = _framework(like)
    return framework.empty(0, dtype=framework.float32, device=like.device)


def _run_with_options(
    key: str,
    arguments: dict[str, Any],
    causal: bool,
    scale: float | None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi: Tensor | None = None,
    sinks: Tensor | None = None,
) -> list[Tensor]:
    left, right = window or (None, None)
    if (left is not None and left < 0) or (right is not None and right < 0):
        raise Error(f"'window' takes distances of 0 or more, or None for no bound, not {window}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise Error(f"'softcap' must be positive and finite, or None for no cap, not {softcap}")
    right = 0 if causal else right
    unused = _nothing(arguments["q"])
    arguments["slopes"] = unused if alibi is None else adopt(alibi)
    arguments["sinks"] = unused if sinks is None else adopt(sinks)
    for name, distance in (("left", left), ("right", right)):
        if distance is not None:
            arguments[name] = min(distance, _FARTHEST)
    for name, number in (("scale", scale), ("cap", softcap)):
        if number is not None:
            arguments[name] = number
    options = {"CAP": softcap, "ALIBI": alibi, "LEFT": left, "RIGHT": right, "SINKS": sinks}
    return _run(key, arguments, {name: value is not None for name, value in options.items()})


def _attend_plainly(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None) -> list[Tensor]:
    if scale is None:
        return _kernel.call("attention:attention", ("q", "k", "v"), (q, k, v), {"CAUSAL": causal})
    return _kernel.call("attention:attention", ("q", "k", "v", "scale"), (q, k, v, scale), {"CAUSAL": causal})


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
) -> Any:
    """Attention on (batch, heads, length, D) tensors, where query i of M sits at key i + N - M.

    `window` is the inclusive (left, right) distance. `alibi` and `sinks` hold one f32 for each
    head. The order is scale, soft cap, ALiBi, mask. The log-sum-exp is (batch, heads, length).
    """
    q, k, v = adopt(q), adopt(k), adopt(v)
    if window is None and softcap is None and alibi is None and sinks is None and k.shape == v.shape:
        o, lse = _attend_plainly(q, k, v, bool(causal), scale)
    else:
        arguments = {"q": q, "k": k, "v": v}
        o, lse = _run_with_options("options:batched", arguments, causal, scale, window, softcap, alibi, sinks)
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
) -> Any:
    """`attention` on packed (tokens, heads, D) tensors, with int32 offsets on their device.

    The log-sum-exp is (heads, tokens). Tokens of no sequence are not written.
    """
    tensors = map(adopt, (q, k, v, cu_seqlens_q, cu_seqlens_k))
    arguments = dict(zip(("q", "k", "v", "q_offsets", "k_offsets"), tensors, strict=True))
    o, lse = _run_with_options("options:packed", arguments, causal, scale, window, softcap, alibi, sinks)
    return (o, lse) if return_lse else o


def custom_attention_forward(q: Tensor, k: Tensor, v: Tensor, causal: bool = True, sm_scale: float | None = None) -> Tensor:
    """Attention whose causal mask starts at the first key, as PyTorch's `is_causal` does."""
    q, k, v = adopt(q), adopt(k), adopt(v)
    if k.shape == v.shape and (not causal or q.shape[-2:] == k.shape[-2:]):
        return _attend_plainly(q, k, v, bool(causal), sm_scale)[0]
    return _run_with_options("options:batched", {"q": q, "k": k, "v": v, "shift": 0}, causal, sm_scale)[0]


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
        raise Error("'query', 'key' and 'value' need two axes or more, and 'dropout_p' lies from 0 to 1")
    rank = max(query.ndim, key.ndim, value.ndim)
    q, k, v = [each[(None,) * (max(rank, 4) - each.ndim)] for each in (query, key, value)]
    groups = math.lcm(int(k.shape[-3]), int(v.shape[-3]))
    heads = q.shape[-3] if enable_gqa else torch.broadcast_shapes(q.shape[-3:-2], k.shape[-3:-2], v.shape[-3:-2])[0]
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])

    def flatten(tensor: Tensor, count: int, sides: Sequence[int]) -> Tensor:
        return tensor.expand(*batch, count, *sides).flatten(0, -4)

    q = flatten(q, heads, q.shape[-2:])
    k, v = [x if x.shape[-3] in (1, groups) else x.repeat_interleave(groups // x.shape[-3], -3) for x in (k, v)]
    k, v = [flatten(x, groups, x.shape[-2:]) for x in (k, v)]
    if attn_mask is None and dropout_p == 0:
        o = custom_attention_forward(q, k, v, is_causal, scale)
    else:
        sides = (q.shape[-2], k.shape[-2])
        mask = q.new_ones(sides[1], dtype=torch.bool) if attn_mask is None else attn_mask
        seed = torch.randint(2**32, (1,), device=q.device) if dropout_p else q.new_empty(1, dtype=torch.int64)
        arguments = {"q": q, "k": k, "v": v, "mask": flatten(mask, heads, sides), "seed": seed, "p": dropout_p}
        if scale is not None:
            arguments["scale"] = scale
        flags: dict[str, object] = {"MASKED": attn_mask is not None, "CAUSAL": bool(is_causal), "DROPOUT": dropout_p > 0}
        o = _run("sdpa:sdpa", arguments, flags)[0]
    return o.reshape((*batch, heads, *o.shape[-2:])[-rank:])


def merge(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Combines results over disjoint keys into the output and log-sum-exp over all of them.

    Each log-sum-exp has its output's shape without the last axis.
    """
    if len(outputs) == 0 or len(outputs) != len(lses):
        raise Error(f"merge needs one log-sum-exp for each output, and got {len(lses)} for {len(outputs)}")
    parts, sums = [_framework(adopt(group[0])).stack([adopt(each) for each in group]) for group in (outputs, lses)]
    if parts.shape[:-1] != sums.shape:
        raise Error(f"'lses' have the shape {tuple(sums.shape[1:])} but must be {tuple(parts.shape[1:-1])}")
    flat = (len(outputs), math.prod(sums.shape[1:]))
    o, lse = _run("merge:merge", {"parts": parts.reshape(*flat, parts.shape[-1]), "lses": sums.reshape(flat)}, {})
    return o.reshape(parts.shape[1:]), lse.reshape(sums.shape[1:])
