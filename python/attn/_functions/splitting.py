"""Few queries on many keys: a key head's query heads become the rows of a tile."""

from .._core import native
from .._core.errors import Error
from .._core.tensors import Tensor, get_framework
from . import shipped
from .checks import copy_into
from .options import Options

MOST_DECODE_QUERIES = 16


def fit_rows(rows: int, d: int, e: int, q: Tensor) -> int:
    """The least height of a tile that takes all rows, or else the most that the chip allows."""
    target = get_framework("q", q).get_target(q)
    heights = [
        height
        for height, most_d, most_e, most_bytes in native.list_tile_heights(target)
        if d <= most_d and e <= most_e and q.itemsize <= most_bytes
    ]
    return next((height for height in heights if rows <= height), heights[-1])


def _group_heads(options: Options, queries: int) -> tuple[int, int, int]:
    """Shapes the queries and the tile for a split loop, and gives the queries' first axes."""
    q, k, v = options.q, options.k, options.v
    heads, d, groups, e = q.shape[1], q.shape[-1], k.shape[1], v.shape[3]
    if groups == 0 or heads % groups:
        raise Error(f"query heads must be a multiple of key heads, not {heads} of {groups}")
    rows = heads // groups * queries
    options.arguments["q"] = q.reshape(q.shape[0], groups, rows, d)
    options.settings["ROWS"] = fit_rows(rows, d, e, q)
    options.settings["LATENT"] = bool(e <= d) and get_framework("k_cache", k).start_alike(k, v)
    return q.shape[0], groups, rows


def _group_matrix(options: Options, name: str, outer: tuple[int, int, int]) -> None:
    matrix, (_, heads, queries, _) = options.arguments[name], options.q.shape
    if matrix.shape[1] != 1 or matrix.shape[2] != 1:
        batch, groups = matrix.shape[0], 1 if matrix.shape[1] == 1 else outer[1]
        full = (batch, heads // outer[1] * groups, queries, matrix.shape[3])
        matrix = get_framework(name, matrix).module.broadcast_to(matrix, full)
        matrix = matrix.reshape(batch, groups, outer[2], full[3])
    options.set_matrix(name, matrix, outer)


def run_decode(options: Options, split_size: int, out: Tensor | None) -> tuple[Tensor, Tensor]:
    batch, heads, queries, _ = options.q.shape
    if not 0 < queries <= MOST_DECODE_QUERIES or options.q.itemsize == 1:
        o, lse = options.run(shipped.ATTENTION, out)
        return o, lse
    outer, e = _group_heads(options, queries), options.v.shape[3]
    options.arguments["queries"] = int(queries)
    options.settings["SPLIT"] = split_size
    for name in ("mask", "bias"):
        if name in options.arguments:
            _group_matrix(options, name, outer)
    # Otherwise the heads and queries of `out` may lie so that no view joins them.
    if out is not None and (queries == 1 or heads == outer[1]):
        lse = options.run(shipped.DECODE, out.reshape(*outer, e))[1]
        return out, lse.reshape(batch, heads, queries)
    o, lse = options.run(shipped.DECODE)
    o = o.reshape(batch, heads, queries, e)
    return o if out is None else copy_into(out, o), lse.reshape(batch, heads, queries)


def run_mixed(options: Options, out: Tensor | None) -> tuple[Tensor, Tensor]:
    """Packed queries on a cache. Sequences with one query get a second, split kernel."""
    q = options.q
    is_whole = q.itemsize == 1 or "seed" in options.arguments or q.shape[0] == 0
    is_whole = is_whole or not get_framework("q", q).can_write([*options.arguments.values()])
    options.settings["SINGLES"] = bool(is_whole)
    o, lse = options.run(shipped.CACHED, out)
    if not is_whole:
        # A lone query sits at the last key, so nothing lies to its right.
        options.arguments.pop("right", None)
        for name in ("SINGLES", "CAUSAL", "CLEARS", "KEEPS"):
            options.settings.pop(name, None)
        tokens, groups, rows = _group_heads(options, 1)
        grouped = o.reshape(tokens, groups, rows, o.shape[2]), lse.reshape(groups, rows, tokens)
        options.run(shipped.SINGLES, *grouped)
    return o, lse
