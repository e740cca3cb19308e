"""Writes the kernel for a score function and a mask function."""

import weakref
from typing import Any

import torch

from .._core.program import MAX_PLANS
from .flex_fingerprint import Watch, take_fingerprint
from .flex_symbols import COLS, ROWS, Symbol, Trace, as_argument

_KERNEL = """\
kernel flex[T = f16, D = 128, E = D](
    q: T[B, H, M, D], k: T[B, G, N, D], v: T[B, G, N, E], scale: f32 = D ** -0.5,{inputs}
) -> (o: T[B, H, M, E], lse: f32[B, H, M]):
    assert H % G == 0 and G > 0, "query heads must be a multiple of key heads"
    for b, h, rows in parallel(B, H, tiles(M)):
        g = h // (H // G)
        query = q[b, h, rows, :]{outer}
        acc, softmax = zeros(rows, E), online_softmax(rows)
        for cols in reversed(tiles(N)):
            score = dot(query, k[b, g, cols, :].T) * scale{inner}
            weights, acc = softmax.step({scores}, acc)
            acc += dot(T(weights), v[b, g, cols, :])
        o[b, h, rows, :] = T(softmax.normalize(acc))
        lse[b, h, rows] = softmax.lse()
"""
# A table of blocks, and their height and width.
Blocks = tuple[torch.Tensor, int, int]
# By fingerprint: the source, and the positions of its inputs among the fingerprint's tensors.
_written: dict[object, tuple[str, list[int]]] = {}
_tables: "weakref.WeakKeyDictionary[Any, tuple[object, torch.Tensor]]" = weakref.WeakKeyDictionary()


def _list_blocks(mask: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    lists = [(mask.kv_num_blocks, mask.kv_indices), (mask.full_kv_num_blocks, mask.full_kv_indices)]
    return [each for each in lists if each[0] is not None]


def _build_table(mask: Any) -> torch.Tensor:
    """For each block: 0 if it is hidden, 1 if the mask function decides, and 2 if it is whole."""
    count = -(-mask.shape[-1] // mask.BLOCK_SIZE[1])
    table = mask.kv_indices.new_zeros(*mask.kv_indices.shape[:-1], count + 1, dtype=torch.int32)
    for kind, (counts, indices) in enumerate(_list_blocks(mask)):
        is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
        table = table.scatter(-1, indices.where(is_listed, count).clamp(0, count).long(), kind + 1)
    return table[(None,) * (4 - table.ndim)]


def _get_table(mask: Any) -> torch.Tensor:
    lists = [tensor for pair in _list_blocks(mask) for tensor in pair]
    if torch.compiler.is_compiling() or any(x.is_inference() for x in lists):
        return _build_table(mask)
    state = [(x.data_ptr(), x._version) for x in lists], torch.is_inference_mode_enabled()
    if mask.kv_indices.is_cuda and torch.cuda.is_current_stream_capturing():
        return _build_table(mask)
    if mask not in _tables or _tables[mask][0] != state:
        _tables[mask] = state, _build_table(mask)
    return _tables[mask][1]


def _apply_blocks(blocks: Blocks, visible: Symbol, b: Any, h: Any, i: Any, j: Any) -> Any:
    """Lists that were made by hand may hide more than the function does, so both count."""
    table, height, width = blocks
    outer = [0 if table.shape[axis] == 1 else index for axis, index in enumerate((b, h))]
    kind = visible.trace.load(table, [*outer, i // height, j // width])
    return (kind > 0) & ((kind > 1) | visible)


def _trace(score_mod: Any, mask_mod: Any, blocks: Blocks | None) -> tuple[str, list[torch.Tensor]]:
    trace = Trace()
    axes = [("b", 0), ("h", 0), ("rows", ROWS), ("cols.T", COLS)]
    indices = [Symbol(trace, text, "int", uses, is_natural=True) for text, uses in axes]
    score = Symbol(trace, "score", "float", ROWS | COLS)
    if score_mod is not None:
        score = trace.take("score_mod", score_mod(score, *indices), "float")
    scores = score.text if score.uses == ROWS | COLS else f"zeros(rows, cols) + {score.text}"
    if mask_mod is not None:
        visible = trace.take("mask_mod", mask_mod(*indices), "bool")
        visible = _apply_blocks(blocks, visible, *indices) if blocks else visible
        scores = f"where({visible.text}, {scores}, -inf)"
    outer = ["\n        " + line for line, uses in trace.lines if not uses & COLS]
    inner = ["\n            " + line for line, uses in trace.lines if uses & COLS]
    text = _KERNEL.format(
        inputs="".join([f"\n    {each}," for each in trace.inputs]),
        outer="".join(outer),
        inner="".join(inner),
        scores=scores,
    )
    return text, trace.captured


def _trace_once(*parts: Any) -> tuple[str, list[torch.Tensor]]:
    key, tensors = take_fingerprint(*parts)
    if known := _written.get(key):
        return known[0], [tensors[i] for i in known[1]]
    with Watch() as watch:
        text, captured = _trace(*parts)
    positions = {id(tensor): i for i, tensor in enumerate(tensors)}
    if key and not watch.has_seen_work and all(id(each) in positions for each in captured):
        if len(_written) >= MAX_PLANS:
            _written.clear()
        _written[key] = text, [positions[id(each)] for each in captured]
    return text, captured


def write_kernel(score_mod: Any, block_mask: Any, mask_mod: Any) -> tuple[str, dict[str, Any]]:
    blocks = None
    if block_mask is not None:
        mask_mod, blocks = block_mask.mask_mod, (_get_table(block_mask), *block_mask.BLOCK_SIZE)
    trace = _trace if torch.compiler.is_compiling() else _trace_once
    text, captured = trace(score_mod, mask_mod, blocks)
    return text, {f"t{i}": as_argument(tensor) for i, tensor in enumerate(captured)}
