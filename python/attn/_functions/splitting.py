"""Few queries on many keys: a key head's query heads become the rows of a tile."""

from .._core import native
from .._core.errors import Error
from .._core.program import UNFINISHED
from .._core.tensors import Tensor, get_framework
from . import shipped
from .checks import check_integer, copy_into
from .options import FARTHEST, Options

MOST_DECODE_QUERIES = 16
# The rows of one consumer. A taller tile takes longer for a sequence that fills less of it.
_CHEAP_ROWS = 64
# The rows of one warp.
_SHORT_ROWS = 16


def fit_rows(rows: int, d: int, e: int, q: Tensor) -> int:
    """The least height of a tile that takes all rows, or else the most that the chip allows."""
    target = get_framework("q", q).get_target(q)
    heights = [
        height
        for height, most_d, most_e, most_bytes in native.list_tile_heights(target)
        if d <= most_d and e <= most_e and q.itemsize <= most_bytes
    ]
    return next((height for height in heights if rows <= height), heights[-1])


def _count_heads(options: Options) -> tuple[int, int]:
    heads, groups = options.q.shape[1], options.k.shape[1]
    if groups == 0 or heads % groups:
        raise Error(f"query heads must be a multiple of key heads, not {heads} of {groups}")
    return heads, groups


def _group_heads(options: Options, queries: int) -> tuple[int, int, int]:
    """Shapes the queries for a split loop, and gives their first axes."""
    q, k, v = options.q, options.k, options.v
    heads, groups = _count_heads(options)
    outer = q.shape[0], groups, heads // groups * queries
    for name in ("q", "qv"):
        if (own := options.arguments.get(name)) is not None:
            options.arguments[name] = own.reshape(*outer, own.shape[-1])
    is_narrower = bool(v.shape[3] <= q.shape[-1]) and "qv" not in options.arguments
    options.settings["LATENT"] = is_narrower and get_framework("k_cache", k).start_alike(k, v)
    options.settings.pop("FAST", None)
    return outer


def _fit_tile(options: Options, rows: int) -> int:
    e = options.v.shape[3]
    d = options.q.shape[-1] + (e if "qv" in options.arguments else 0)
    return fit_rows(rows, d, e, options.q)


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
    if not 0 < queries <= MOST_DECODE_QUERIES:
        o, lse = options.run(shipped.ATTENTION, out)
        return o, lse
    outer, e = _group_heads(options, queries), options.v.shape[3]
    options.settings["ROWS"] = _fit_tile(options, outer[2])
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


def _bound_queries(options: Options, longest: int) -> int:
    """The most queries of a sequence that goes to a split kernel. Any number would be right."""
    beyond_one = options.q.shape[0] - options.batch
    if get_framework("q", options.q).is_surely(beyond_one < longest):
        longest = beyond_one + 1
    return int(max(min(longest, MOST_DECODE_QUERIES), 1))


def _guess_rows(options: Options, rows: int, most: int) -> int:
    """How many rows to give a tile, if each query has `rows`. Any number would be right."""
    is_surely, tokens = get_framework("q", options.q).is_surely, options.q.shape[0]
    # Drafts are of one length, and so divide their tokens evenly.
    even = (n for n in range(2, most) if is_surely(tokens == n * options.batch))
    queries = most if options.settings["SPLIT"] else next(even, most)
    # Only a draft's length says that most sequences have so many queries.
    return max(rows, min(rows * queries, _CHEAP_ROWS * (2 if queries < MOST_DECODE_QUERIES else 1)))


def _share_out(options: Options, rows: int, most: int, longest: int) -> list[tuple[int, int, int]]:
    """The height of each launch's tile, and the least and most queries that it takes."""
    tall = _fit_tile(options, _guess_rows(options, rows, most))
    fitting = int(_SHORT_ROWS // max(rows, 1))
    is_surely, tokens = get_framework("q", options.q).is_surely, options.q.shape[0]
    # A second launch costs more than it saves if most sequences are too long for it.
    has_long_drafts = (
        not options.settings["SPLIT"]
        and longest <= MOST_DECODE_QUERIES
        and is_surely(fitting * options.batch < tokens)
        and is_surely(tokens <= most * options.batch)
    )
    has_short_tile = _fit_tile(options, max(rows, _SHORT_ROWS)) == _SHORT_ROWS < tall
    # With half the bytes for each key, the memory no longer hides the softmax of a tile's padding.
    if options.k.itemsize == 1 and has_short_tile and not has_long_drafts:
        return [(tall, fitting + 1, most), (_SHORT_ROWS, 1, fitting)]
    return [(tall, 1, most)]


def run_mixed(
    options: Options, out: Tensor | None, split_size: int = 0, longest: int = MOST_DECODE_QUERIES
) -> tuple[Tensor, Tensor]:
    """Packed queries on a cache. Sequences with few queries get a split kernel."""
    q, arguments, settings = options.q, options.arguments, options.settings
    if arguments["lengths"].shape[0] != options.batch:
        raise Error("'cu_seqlens_q' needs one more entry than 'lengths'")
    _count_heads(options)
    is_whole = "seed" in arguments or q.shape[0] == 0
    if is_whole or not get_framework("q", q).can_write([*arguments.values()]):
        o, lse = options.run(shipped.CACHED, out)
        return o, lse
    # With a fixed size, the rest of the batch must have no say in the choice of a kernel.
    arguments["most"] = most = (
        MOST_DECODE_QUERIES if split_size else _bound_queries(options, longest)
    )
    settings[UNFINISHED] = True
    o, lse = options.run(shipped.CACHED, out)
    tokens, groups, rows = _group_heads(options, 1)
    grouped = o.reshape(tokens, groups, rows, o.shape[2]), lse.reshape(groups, rows, tokens)
    settings["SPLIT"] = split_size
    for name in ("CLEARS", "KEEPS"):
        settings.pop(name, None)
    launches = _share_out(options, rows, most, longest)
    for height, least, most in launches:
        settings["ROWS"] = height
        arguments.update(least=least, most=most)
        if most == 1:
            # A lone query sits at the last key, so nothing lies to its right.
            for name in ("most", "right"):
                arguments.pop(name, None)
            del settings["CAUSAL"]
        if least == 1:
            del settings[UNFINISHED]
        options.run(shipped.FEW, *grouped)
    return o, lse


def check_split_size(split_size: int | None) -> int:
    return 0 if split_size is None else min(check_integer("split_size", split_size, 1), FARTHEST)
