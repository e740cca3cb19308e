"""Attention on batches, on packed sequences and on caches."""

from typing import Any

from .._core.errors import Error
from .._core.program import Program
from .._core.shortcut import with_shortcut
from .._core.tensors import Tensor
from . import shipped
from .checks import check_flag
from .options import Options, Scale, Window
from .splitting import check_split_size, run_decode, run_mixed

# Converting a value beforehand costs what it saves on so many queries, and a launch what it saves
# on so many scores: in heads of up to 128 channels, and in wider ones.
_NARROW_BREAK_EVEN, _WIDE_BREAK_EVEN = (3000, 2 * 10**8), (1000, 5 * 10**7)
_LEAVE_KEYS_UNREAD = ("left", "mask", "lengths", "page_table", "starts", "batch_indices")


def choose_prefill(options: Options) -> Program:
    return shipped.PREPARED if _reuses_fp8_values(options) else shipped.ATTENTION


def _reuses_fp8_values(options: Options) -> bool:
    """Whether a first kernel should convert them, in place of each tile of queries.

    The two ways may round differently, so neither the batch nor a growing cache has a say.
    """
    if options.q.itemsize > 1 or any(name in options.arguments for name in _LEAVE_KEYS_UNREAD):
        return False
    (_, heads, queries, _), (_, groups, _, e) = options.q.shape, options.v.shape
    readers = heads * queries // (2 if options.settings["CAUSAL"] else 1)
    fewest_readers, fewest_scores = _WIDE_BREAK_EVEN if e > 128 else _NARROW_BREAK_EVEN
    return bool(readers >= fewest_readers * groups and readers * queries >= fewest_scores)


@with_shortcut(grows=True)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: Scale = None,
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
    starts: Tensor | None = None,
    batch_indices: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    deterministic: bool = False,
    fast_accumulation: bool = False,
) -> Any:
    """Attention on (batch, heads, length, D) tensors, where query i of M sits at key i + N - M.

    `window` is the inclusive (left, right) distance. `alibi` and `sinks` hold one value for each
    head. `mask` (bool) and `bias` broadcast to the scores. The order is scale, soft cap, ALiBi,
    bias, mask. The log-sum-exp is (batch, heads, length). An FP8 tensor stands for its values
    times its scale, and FP8 queries give bf16. The options of a cache are as for `decode`. With
    `deterministic`, gradients repeat bit for bit. With `fast_accumulation`, FP8 queries may sum
    the values in about 13 bits, which loses accuracy on long rows.
    """
    options = Options(q, k, v, (4, 4), {}, deterministic)
    options.set_scores(check_flag("causal", causal), scale, window, softcap)
    options.set_heads(alibi, sinks)
    options.set_scales(q_scale, k_scale, v_scale)
    options.set_accumulation(fast_accumulation)
    options.set_cache(lengths, page_table, starts, batch_indices)
    options.set_matrices(mask, bias)
    needs_lse = check_flag("return_lse", return_lse)
    o, lse = options.run(choose_prefill(options), out if out is None else options.check_out(out))
    return (o, lse) if needs_lse else o


@with_shortcut()
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    causal: bool = False,
    scale: Scale = None,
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
    starts: Tensor | None = None,
    batch_indices: Tensor | None = None,
    mask: Tensor | None = None,
    split_size: int | None = None,
    out: Tensor | None = None,
    deterministic: bool = False,
    fast_accumulation: bool = False,
) -> Any:
    """`attention` on packed (tokens, heads, D) tensors, with offsets on their device.

    The log-sum-exp is (heads, tokens). Tokens of no sequence give 0 and -inf, but a given `out`
    is not written there. With `lengths` in place of `cu_seqlens_k`, `k` and `v` are caches, as for
    `decode`. `mask` is (tokens, W): row t says which of the first W new tokens of its own sequence
    token t sees, as in a tree of drafts.
    """
    if (cu_seqlens_k is None) == (lengths is None):
        raise Error("give 'cu_seqlens_k' for packed keys, or 'lengths' for a cache")
    of_cache = page_table, starts, batch_indices, split_size
    if lengths is None and any(each is not None for each in of_cache):
        raise Error(
            "'page_table', 'starts', 'batch_indices' and 'split_size' are for a cache, "
            "with 'lengths'"
        )
    options = Options(q, k, v, (3, 3 if lengths is None else 4), {}, deterministic)
    options.set_offsets(cu_seqlens_q, cu_seqlens_k)
    options.set_scores(check_flag("causal", causal), scale, window, softcap)
    options.set_heads(alibi, sinks)
    options.set_scales(q_scale, k_scale, v_scale)
    options.set_accumulation(fast_accumulation)
    options.set_cache(lengths, page_table, starts, batch_indices)
    options.set_tree(mask)
    size, out = check_split_size(split_size), out if out is None else options.check_out(out)
    options.set_clearing(out, needs_lse := check_flag("return_lse", return_lse))
    o, lse = options.run(shipped.VARLEN, out) if lengths is None else run_mixed(options, out, size)
    return (o, lse) if needs_lse else o


@with_shortcut(grows=True)
def decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    *,
    lengths: Tensor | None = None,
    page_table: Tensor | None = None,
    causal: bool = True,
    scale: Scale = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    split_size: int | None = None,
    starts: Tensor | None = None,
    batch_indices: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    deterministic: bool = False,
    fast_accumulation: bool = False,
) -> Any:
    """`attention` for a few new queries on a long cache, whose keys are split over the GPU.

    `lengths` (int32) counts each sequence's keys, the new ones too, and those before `starts`
    are padding. `batch_indices` picks each sequence's entry of the cache. With `page_table` (int32,
    batch x pages), a cache is (pages, heads, page size, D). `split_size` fixes how many keys a
    part has, so that a sequence's bits do not depend on its batch. If `v_cache` is a view of the
    first columns of `k_cache`, they are read once. More than 16 queries run unsplit.
    """
    options = Options(q, k_cache, v_cache, (4, 4), {"k": "k_cache", "v": "v_cache"}, deterministic)
    # A lone query sits at the last key, so nothing lies to its right.
    is_masked = check_flag("causal", causal) and bool(options.q.shape[2] > 1)
    options.set_scores(is_masked, scale, window, softcap)
    options.set_heads(alibi, sinks)
    options.set_scales(q_scale, k_scale, v_scale)
    options.set_accumulation(fast_accumulation)
    options.set_cache(lengths, page_table, starts, batch_indices)
    options.set_matrices(mask, bias)
    size = check_split_size(split_size)
    needs_lse = check_flag("return_lse", return_lse)
    o, lse = run_decode(options, size, out if out is None else options.check_out(out))
    return (o, lse) if needs_lse else o


@with_shortcut()
def custom_attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = True,
    sm_scale: float | None = None,
    *,
    out: Tensor | None = None,
    deterministic: bool = False,
) -> Tensor:
    """Attention whose causal mask starts at the first key, as PyTorch's `is_causal` does."""
    options = Options(q, k, v, (4, 4), {"scale": "sm_scale"}, deterministic)
    options.set_scores(False, sm_scale)
    options.set_diagonal(0 if check_flag("causal", causal) else None)
    return options.run(shipped.ATTENTION, out if out is None else options.check_out(out))[0]
