"""Transformers' continuous batching, which `generate_batch` uses."""

import functools
from typing import Any

from .._core.errors import Error
from .._core.tensors import Tensor
from .._functions.append import append
from .._functions.attention import attention_varlen, decode


def attend_batch(q: Tensor, k: Tensor, v: Tensor, batch: dict[str, Any], **options: Any) -> Tensor:
    """All sequences are packed into (1, heads, tokens, D), and the result is too."""
    if isinstance(batch["cu_seq_lens_k"], dict):
        raise Error("this model does not update the paged cache before it attends")
    window = batch.get("sliding_window")
    options.update(causal=True, window=(window - 1, 0) if window else None)
    q, k, v = [x[0].transpose(0, 1) for x in (q, k, v)]
    offsets, table = batch["cu_seq_lens_k"], batch.get("block_table")
    if table is None:
        # Tokens that only pad the batch go through the model too.
        out = q.new_zeros(*q.shape[:2], v.shape[2])
        return attention_varlen(q, k, v, batch["cu_seq_lens_q"], offsets, out=out, **options)[None]
    lengths = offsets[: q.shape[0] + 1].diff()
    caches = [batch[name].transpose(1, 2) for name in ("k_cache", "v_cache")]
    for cache, new in zip(caches, (k, v), strict=True):
        append(cache, new[:, :, None], lengths, page_table=table)
    o = decode(q[:, :, None], *caches, lengths=lengths, page_table=table, **options)
    return o[None, :, :, 0]


def admit(name: str) -> None:
    """Batching knows only the implementations on a list of its own, and treats ours as flash."""
    from transformers.generation.continuous_batching import continuous_api, initialization

    manager = continuous_api.ContinuousBatchingManager
    switch = getattr(manager, "switch_to_cb_friendly_attn", None)
    check_table = getattr(initialization, "ensure_block_table_is_available", None)
    if not switch or not check_table or hasattr(switch, "__wrapped__"):
        return
    is_flash = initialization.is_flash_attention_requested

    @functools.wraps(switch)
    def keep_ours(self: Any, model: Any, *rest: Any, **named: Any) -> None:
        if model.config._attn_implementation != name:
            switch(self, model, *rest, **named)

    def allow_table(config: Any, batching: Any, *rest: Any) -> None:
        if config._attn_implementation != name:
            check_table(config, batching, *rest)
            return
        for kind in initialization.group_layers_by_attn_type(config):
            if not initialization.ATTN_TYPE_TO_ALLOCATOR[kind].supports_block_table:
                batching.max_blocks_per_request = 0

    def needs_no_mask(config: Any = None, *rest: Any, **named: Any) -> bool:
        is_ours = getattr(config, "_attn_implementation", None) == name
        return is_ours or bool(is_flash(config, *rest, **named))

    manager.switch_to_cb_friendly_attn = keep_ours
    initialization.ensure_block_table_is_available = allow_table
    initialization.is_flash_attention_requested = needs_no_mask
