"""Writes the kernel for a score function and a mask function, and runs it."""

import functools
from typing import Any, NamedTuple

import torch

from .._core.kernel import Kernel
from .._core.program import LIKE, MAX_PLANS, get_program
from .._core.source import Source
from .._functions import shipped
from .flex_blocks import Tiling, choose_tiling
from .flex_fingerprint import take_fingerprint
from .flex_symbols import COLS, ROWS, Symbol, as_argument
from .flex_trace import Trace

_KERNEL = """\
kernel flex[T = f16, D = 128, E = D](
    q: T[B, H, M, D], k: T[B, G, N, D], v: T[B, G, N, E], scale: f32 = D ** -0.5,{inputs}
) -> (o: T[B, H, M, E], lse: f32[B, H, M]{outputs}):
    assert H % G == 0 and G > 0, "query heads must be a multiple of key heads"
    for b, h, rows in parallel(B, H, tiles(M{rows})):
        g = h // (H // G)
        query = q[b, h, rows, :]{outer}
        acc, softmax = zeros(rows, E), online_softmax(rows)
        for cols in reversed(tiles(N{cols})):{inner}
        o[b, h, rows, :] = T(softmax.normalize(acc))
        lse[b, h, rows] = softmax.lse(){stores}
"""
_ALIASES = {"q": "query", "k": "key", "v": "value"}


class Blocks(NamedTuple):
    table: torch.Tensor
    tiling: Tiling


class Written(NamedTuple):
    kernel: Kernel
    # The inputs t0, t1 and so on.
    captured: list[Any]


# By fingerprint: the kernel, and the positions of its inputs among the fingerprint's tensors.
_known: dict[object, tuple[Kernel, list[int]]] = {}


@functools.cache
def _compile(text: str) -> Kernel:
    return Kernel(get_program(Source("<string>", text)))


def _indent(depth: int, lines: list[str]) -> str:
    return "".join(["\n" + "    " * depth + line for line in lines])


def _read_table(trace: Trace, blocks: Blocks) -> tuple[Symbol, str]:
    """The kind of each score's block, and the condition that a tile's block is listed."""
    (table, tiling), (b, h, i, j) = blocks, trace.indices
    outer = [b.alike(0) if table.shape[axis] == 1 else x for axis, x in enumerate((b, h))]
    kind = trace.lines.load(table, [*outer, i // tiling.height, j // tiling.width])
    place = f"rows.start // {tiling.height}, cols.start // {tiling.width}"
    return kind, f"{trace.lines.capture(table)}[{outer[0].text}, {outer[1].text}, {place}] > 0"


def write(
    trace: Trace, score: Symbol, visible: Symbol | None, blocks: Blocks | None, has_peak: bool
) -> Written:
    tiling, condition = blocks.tiling if blocks else Tiling(0, 0), ""
    if blocks and visible:
        # Lists that were made by hand may hide more than the function does, so both count.
        kind, condition = _read_table(trace, blocks)
        visible = (kind > 0) & ((kind > 1) | visible)
    is_tile = score.uses & (ROWS | COLS) == ROWS | COLS
    scores = score.text if is_tile else f"zeros(rows, cols) + {score.text}"
    scores = f"where({visible.text}, {scores}, -inf)" if visible else scores
    needed = trace.lines.list_needed(score, visible or score)
    outer = [line for line, uses in needed if not uses & COLS]
    inner = ["score = dot(query, k[b, g, cols, :].T) * scale"]
    inner += [line for line, uses in needed if uses & COLS]
    if has_peak:
        outer.append("peak = full(rows, 1, -inf)")
        inner += [f"scores = {scores}", "peak = maximum(peak, max(scores, axis=1))"]
    inner.append(f"weights, acc = softmax.step({'scores' if has_peak else scores}, acc)")
    inner.append("acc += dot(T(weights), v[b, g, cols, :])")
    if tiling.branches:
        inner = [f"if {condition}:", *["    " + line for line in inner]]
    text = _KERNEL.format(
        inputs=_indent(1, [each + "," for each in trace.lines.inputs]),
        outputs=", max_scores: f32[B, H, M]" * has_peak,
        rows=tiling.rows,
        cols=tiling.cols,
        outer=_indent(2, outer),
        inner=_indent(3, inner),
        stores=_indent(2, ["max_scores[b, h, rows] = peak"] * has_peak),
    )
    return Written(_compile(text), trace.lines.captured)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _trace(
    score_mod: Any, mask_mod: Any, blocks: Blocks | None, has_peak: bool, *setting: Any
) -> tuple[Written, Trace]:
    trace = Trace(*setting)
    score, visible = trace.score, None
    if score_mod is not None:
        arguments = trace.make_arguments()
        with trace:
            result = score_mod(*arguments)
        score = trace.take("score_mod", result, float)
    if mask_mod is not None:
        arguments = trace.make_arguments()[1:]
        with trace:
            result = mask_mod(*arguments)
        visible = trace.take("mask_mod", result, bool)
    return write(trace, score, visible, blocks, has_peak), trace


def find_kernel(
    score_mod: Any, mask_mod: Any, blocks: Blocks | None, has_peak: bool, *setting: Any
) -> Written:
    """Traces the functions, unless nothing that they read has changed. `setting` is the trace's."""
    key, tensors = take_fingerprint(score_mod, mask_mod)
    shared, sizes = None, tuple([x.shape for x in tensors])
    if blocks:
        tensors.append(blocks.table)
        shared = blocks.tiling, *[bool(size == 1) for size in blocks.table.shape[:2]]
    modes = torch.is_grad_enabled(), torch.get_default_dtype()
    key = key and (key, shared, has_peak, setting, modes)
    if key and (known := _known.get(key) or _known.get((key, sizes))):
        return Written(known[0], [tensors[i] for i in known[1]])
    written: Written
    written, trace = _trace(score_mod, mask_mod, blocks, has_peak, *setting)
    positions = {id(tensor): i for i, tensor in enumerate(tensors)}
    if key and not trace.has_seen_work and all(id(each) in positions for each in written.captured):
        if len(_known) >= MAX_PLANS:
            _known.clear()
        key = (key, sizes) if trace.has_seen_sizes else key
        _known[key] = written.kernel, [positions[id(each)] for each in written.captured]
    return written


def name_inputs(written: Written, device: Any) -> dict[str, Any]:
    return {f"t{i}": as_argument(value, device) for i, value in enumerate(written.captured)}


def launch(written: Written, q: Any, k: Any, v: Any, scale: float | None) -> list[Any]:
    arguments = {"q": q, "k": k, "v": v} | name_inputs(written, get_device(q))
    if scale is not None:
        arguments["scale"] = scale
    return shipped.run(written.kernel._program, arguments, {f"o{LIKE}": "q"}, _ALIASES)


def get_device(query: Any) -> Any:
    return query.device if isinstance(query, torch.Tensor) else None


def is_learning(q: Any, k: Any) -> bool:
    """Whether the scores need a gradient."""
    if not isinstance(q, torch.Tensor) or not isinstance(k, torch.Tensor):
        return False
    return bool(torch.is_grad_enabled() and (q.requires_grad or k.requires_grad))


def find_blocks(table: Any, sizes: Any, query: Any, value: Any) -> Blocks | None:
    return None if table is None else Blocks(table, choose_tiling(sizes, query, value))


def attend(
    q: Any, k: Any, v: Any, scale: Any, table: Any, sizes: Any, has_peak: bool, *functions: Any
) -> list[Any]:
    """The output, the log-sum-exp, and with `has_peak` each row's largest score."""
    blocks, (score_mod, mask_mod) = find_blocks(table, sizes, q, v), functions
    written = find_kernel(score_mod, mask_mod, blocks, has_peak, get_device(q), is_learning(q, k))
    return launch(written, q, k, v, scale)
