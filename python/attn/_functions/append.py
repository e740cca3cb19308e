"""New tokens on their way into a cache."""

import math
from typing import Any

from .._core.errors import Error
from .._core.program import LIKE
from .._core.shortcut import with_shortcut
from .._core.tensors import Tensor, type_name
from . import shipped
from .checks import FLOATS, FLOATS_8, check_flag, check_indices, check_real, check_tensor, describe
from .options import Scale, check_pages, check_scales
from .packing import choose_clearing
from .splitting import MOST_DECODE_QUERIES

Rotary = tuple[Tensor, Tensor]
_MOST_ROWS = 64


def _prepare(
    name: str,
    x: Tensor,
    lengths: Tensor,
    cu_seqlens: Tensor | None,
    rotary: Rotary | None,
    interleaved: bool,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments and settings that both kernels take."""
    if cu_seqlens is not None:
        cu_seqlens = check_indices("cu_seqlens", cu_seqlens, 1)
    x = check_tensor(name, x, 4 if cu_seqlens is None else 3, FLOATS + FLOATS_8)
    lengths = check_indices("lengths", lengths, 1)
    arguments = {name: x, "lengths": lengths}
    sequences = x.shape[0]
    if cu_seqlens is not None:
        arguments["cu_seqlens"] = cu_seqlens
        arguments[name], sequences = x.swapaxes(0, 1)[None], cu_seqlens.shape[0] - 1
    if lengths.shape[0] != sequences:
        raise Error(f"'lengths' needs a value for each of {sequences} sequences")
    if rotary is not None:
        if not isinstance(rotary, tuple | list) or len(rotary) != 2:
            raise Error(f"'rotary' takes a pair (cos, sin), not {describe(rotary)}")
        tables = [check_tensor("rotary", table, 2, FLOATS + FLOATS_8) for table in rotary]
        arguments["cos"], arguments["sin"] = tables
        if not 0 < 2 * arguments["cos"].shape[1] <= x.shape[-1]:
            raise Error(f"'rotary' needs 1 to {x.shape[-1] // 2} angles for each position")
    is_few = cu_seqlens is None and x.shape[2] <= MOST_DECODE_QUERIES
    rows = 1 if is_few else _MOST_ROWS
    return arguments, {"INTERLEAVED": check_flag("interleaved", interleaved), "ROWS": rows}


@with_shortcut()
def append(
    cache: Tensor,
    new: Tensor,
    lengths: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    page_table: Tensor | None = None,
    batch_indices: Tensor | None = None,
    rotary: Rotary | None = None,
    interleaved: bool = False,
    scale: Scale = None,
) -> None:
    """Writes each sequence's new keys, or values, as the last of its `lengths` in the cache.

    `new` is (batch, heads, tokens, D), or with `cu_seqlens` (tokens, heads, D). The cache is as
    for `decode`; tokens beyond its room are dropped. `rotary` is as for `rotate`, and must
    cover that room. An FP8 cache gets the values divided by `scale`.
    """
    cache = check_tensor("cache", cache, 4, FLOATS + FLOATS_8)
    arguments, settings = _prepare("new", new, lengths, cu_seqlens, rotary, interleaved)
    sequences, settings["C"] = arguments["lengths"].shape[0], type_name(cache.dtype)
    if batch_indices is not None:
        arguments["batch_indices"] = check_indices("batch_indices", batch_indices, 1)
    if page_table is not None:
        arguments["page_table"] = check_indices("page_table", page_table, 2)
        settings["PAGE"] = check_pages(cache, batch_indices)
        # No tile may cross from one page into the next.
        settings["ROWS"] = math.gcd(settings["ROWS"], settings["PAGE"])
    elif batch_indices is None and cache.shape[0] != sequences:
        raise Error(f"'cache' needs an entry for each of {sequences} sequences")
    room = cache.shape[2] * (1 if page_table is None else arguments["page_table"].shape[1])
    # The positions stay on the device, so only this proves that no key misses its angles.
    if rotary is not None and (rows := arguments["cos"].shape[0]) < room:
        raise Error(f"'rotary' has {rows} positions, but needs the {room} that the cache holds")
    if scale is not None and cache.itemsize != 1:
        raise Error(f"'scale' is for an FP8 cache, but this one holds {cache.dtype}")
    if hasattr(scale, "__dlpack__"):
        is_packed = cu_seqlens is not None
        arguments["scale"] = check_scales("scale", scale, sequences, cache.shape[1], is_packed)
    elif scale is not None:
        if (number := check_real("scale", scale)) == 0:
            raise Error("'scale' must not be 0")
        arguments["gain"] = 1 / number
    shipped.run(shipped.APPEND, {**arguments, "cache": cache}, settings, {}, ("cache",))


@with_shortcut()
def rotate(
    x: Tensor,
    lengths: Tensor,
    rotary: Rotary,
    *,
    cu_seqlens: Tensor | None = None,
    interleaved: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Rotary embedding of each sequence's last tokens, which are laid out as for `append`.

    `rotary` is (cos, sin), each (positions, R). Channel i turns with channel i + R, or, if
    `interleaved`, channel 2i with 2i + 1. The channels from 2R on stay. A token beyond the
    positions becomes NaN, and one of no sequence 0, unless `out` is given.
    """
    return run_rotation(x, lengths, rotary, cu_seqlens, interleaved, out, 1)


@with_shortcut()
def run_rotation(
    x: Tensor,
    lengths: Tensor,
    rotary: Rotary,
    cu_seqlens: Tensor | None,
    interleaved: bool,
    out: Tensor | None,
    step: int,
) -> Tensor:
    """`step` is how far the position moves from token to token."""
    rotary = () if rotary is None else rotary
    arguments, settings = _prepare("x", x, lengths, cu_seqlens, rotary, interleaved)
    arguments["step"], is_packed = step, cu_seqlens is not None
    rows, count = arguments["cos"].shape[0], arguments["x"].shape[2]
    if step and not is_packed and rows < count:
        raise Error(f"'rotary' has {rows} positions, which is too few for {count} tokens")
    if out is None:
        if is_packed:
            settings.update(choose_clearing(arguments, arguments["x"], None, False))
        (o,) = shipped.run(shipped.ROTATE, arguments, {**settings, f"o{LIKE}": "x"}, {})
        return o[0].swapaxes(0, 1) if is_packed else o
    out = check_tensor("out", out, 3 if is_packed else 4, FLOATS + FLOATS_8)
    arguments["o"] = out.swapaxes(0, 1)[None] if is_packed else out
    shipped.run(shipped.ROTATE, arguments, settings, {"o": "out"}, ("o",))
    return out
