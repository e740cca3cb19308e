"""Attention with all the options that a serving engine passes, on any layout."""

import math
from typing import Any

from .._core.errors import Error
from .._core.program import FILL, LIKE
from .._core.shortcut import with_shortcut
from .._core.tensors import Tensor
from . import shipped
from .attention import choose_prefill
from .options import Options, Scale, Window
from .splitting import MOST_DECODE_QUERIES, run_decode, run_mixed

ALIASES = {
    "scale": "softmax_scale",
    "alibi": "alibi_slopes",
    "used_q": "seqused_q",
    "used_k": "seqused_k",
    **{f"{owner}_scale": f"{owner}_descale" for owner in "qkv"},
}


def _set_used(options: Options, used_q: Tensor, used_k: Tensor, offsets_k: Tensor) -> None:
    # Keys that end elsewhere than their queries need offsets of their own.
    options.set_integers("cu_seqlens_k", offsets_k, 1)
    for name, used in (("used_q", used_q), ("used_k", used_k)):
        if used is not None:
            options.set_integers(name, used, 1)
            if options.arguments[name].shape[0] != options.batch:
                raise Error(
                    f"'{ALIASES[name]}' needs a value for each of {options.batch} sequences"
                )
    if used_q is not None:
        options.settings.pop("KEEPS", None)
        options.settings.update({"CLEARS": False, f"o{FILL}": 0.0, f"lse{FILL}": -math.inf})


@with_shortcut()
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool,
    return_lse: bool = False,
    is_step: bool = False,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    used_q: Tensor | None = None,
    used_k: Tensor | None = None,
    longest: int = MOST_DECODE_QUERIES,
    lengths: Tensor | None = None,
    page_table: Tensor | None = None,
    starts: Tensor | None = None,
    batch_indices: Tensor | None = None,
    split_size: int = 0,
    scale: Scale = None,
    window: Window | None = None,
    softcap: float | None = None,
    chunk: int | None = None,
    alibi: Tensor | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    qv: Tensor | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    out: Tensor | None = None,
    deterministic: bool = False,
) -> Any:
    """Like `attention_varlen` for packed queries, or else `attention`, or with `is_step` `decode`.

    `longest` is the most queries that a sequence is likely to have.
    """
    ranks = 4 if cu_seqlens_q is None else 3, 4 if cu_seqlens_k is None else 3
    options = Options(q, k, v, ranks, ALIASES, deterministic)
    if cu_seqlens_q is not None:
        options.set_offsets(cu_seqlens_q, cu_seqlens_k)
    is_lone = is_step and cu_seqlens_q is None and bool(options.q.shape[2] <= 1)
    options.set_scores(causal and not is_lone, scale, window, softcap)
    if qv is not None:
        options.set_second_query(qv)
    if chunk is not None:
        options.arguments["chunk"] = chunk
    options.set_heads(alibi, sinks)
    options.set_scales(q_scale, k_scale, v_scale)
    options.set_cache(lengths, page_table, starts, batch_indices)
    out = out if out is None else options.check_out(out)
    if cu_seqlens_q is None and is_step:
        o, lse = run_decode(options, split_size, out)
    elif cu_seqlens_q is None:
        options.settings[f"o{LIKE}"] = "q"
        o, lse = options.run(choose_prefill(options), out)
    else:
        options.set_tree(mask)
        options.set_clearing(out, return_lse)
        if used_q is not None or used_k is not None:
            _set_used(options, used_q, used_k, cu_seqlens_k)
        if cu_seqlens_k is None:
            o, lse = run_mixed(options, out, split_size, longest)
        else:
            o, lse = options.run(shipped.VARLEN, out)
    return (o, lse) if return_lse else o
