"""Plain attention in Triton, on contiguous tensors whose length is a multiple of 128."""

from typing import Any

import torch
import triton
import triton.language as tl

ROWS, KEYS = 128, 64


@triton.jit  # type: ignore[untyped-decorator]
def _kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    o: tl.tensor,
    length: int,
    scale: float,
    D: tl.constexpr,
    CAUSAL: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS
    line = tl.program_id(1).to(tl.int64) * length * D + tl.arange(0, D)[None, :]
    rows = first + tl.arange(0, ROWS)[:, None]
    query = tl.load(q + line + rows * D)
    peak = tl.full((ROWS, 1), -float("inf"), tl.float32)
    total = tl.zeros((ROWS, 1), tl.float32)
    acc = tl.zeros((ROWS, D), tl.float32)
    for start in range(0, first + ROWS if CAUSAL else length, KEYS):
        keys = start + tl.arange(0, KEYS)
        scores = tl.dot(query, tl.trans(tl.load(k + line + keys[:, None] * D))) * scale
        if CAUSAL:
            scores = tl.where(keys[None, :] <= rows, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, shrink = tl.exp2(scores - new_peak), tl.exp2(peak - new_peak)
        total = total * shrink + tl.sum(weights, 1, keep_dims=True)
        acc = tl.dot(weights.to(query.dtype), tl.load(v + line + keys[:, None] * D), acc * shrink)
        peak = new_peak
    tl.store(o + line + rows * D, (acc / total).to(query.dtype))


def attention(q: Any, k: Any, v: Any, causal: bool) -> Any:
    batch, heads, length, d = q.shape
    o = torch.empty_like(q)
    launch = _kernel[length // ROWS, batch * heads]
    launch(
        q,
        k,
        v,
        o,
        length,
        1.44269504 / d**0.5,
        d,
        causal,
        ROWS,
        KEYS,
        num_warps=8,
        num_stages=2 if d > 128 else 3,
    )
    return o
