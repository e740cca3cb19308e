"""Transformers' continuous batching, which `generate_batch` uses."""

import functools
from typing import Any

from .._core.errors import Error
from .._core.tensors import Tensor
from .._functions.append import append
from .._functions.attention import attention_varlen, decode

# The argument that carries a survey to each layer, and the one that says what the layer has cached.
SURVEY, STORED = "attn_survey", "attn_stored"
# The attribute in which a survey leaves a layer's window.
WINDOW = "_attn_window"
FOR_BATCHING = frozenset(
    [
        SURVEY,
        STORED,
        "block_table",
        "cache",
        "k_cache",
        "logits_indices",
        "logits_processor_args",
        "max_seqlen_k",
        "max_seqlen_q",
        "read_index",
        "v_cache",
        "write_index",
    ]
)


def _update(cache: Any, layer: int, k: Tensor, v: Tensor, batch: dict[str, Any]) -> Any:
    """Since Transformers 5.24, a model does this itself. It leaves the layer's part of `batch`."""
    if "max_seqlen_k" not in batch:
        return cache.update(k, v, layer, batch)
    # Before 5.19, the cache picks nothing.
    has_allocators = hasattr(cache, "layer_to_allocator")
    if isinstance(offsets := batch["cu_seq_lens_k"], dict):
        from .transformers_survey import list_layer_types

        batch["cu_seq_lens_k"] = offsets[list_layer_types(cache.config)[layer]]
    if batch.get("block_table") is None:
        rows = cache.update(k, v, layer, batch["read_index"], batch["write_index"])
        return [x.transpose(0, 1)[None] for x in rows]
    if has_allocators:
        group, *pages = cache.get_cache_for_block_table(layer)
    else:
        group, index = cache.layer_index_to_group_indices[layer]
        pages = [
            x[index].unflatten(0, (-1, cache.block_size))
            for x in (cache.key_cache, cache.value_cache)
        ]
    batch.update(block_table=batch["block_table"][group], k_cache=pages[0], v_cache=pages[1])
    return k, v


def attend_batch(
    module: Any, q: Tensor, k: Tensor, v: Tensor, batch: dict[str, Any], **options: Any
) -> Tensor:
    """All sequences are packed into (1, heads, tokens, D), and the result is too."""
    if not hasattr(module, WINDOW):
        raise Error(f"this {type(module).__name__} did not run when continuous batching began")
    if batch.get("cache") is not None:
        k, v = _update(batch["cache"], module.layer_idx, k, v, batch)
    options.update(causal=True, window=getattr(module, WINDOW))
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


def _then_wait(method: Any) -> Any:
    """The same method of the buffers or of their runner, which also waits for their GPU."""
    import torch

    @functools.wraps(method)
    def run_and_wait(self: Any, *inputs: Any, **named: Any) -> Any:
        result = method(self, *inputs, **named)
        if (stream := getattr(self, "inputs_and_outputs", self).compute_stream) is not None:
            torch.accelerator.synchronize(stream.device)
        return result

    return run_and_wait


def admit(name: str) -> None:
    """Batching knows only the implementations on a list of its own, and treats ours as flash."""
    from transformers.generation.continuous_batching import continuous_api, initialization

    from .transformers_survey import survey

    manager = continuous_api.ContinuousBatchingManager
    start, switch = manager.__init__, manager.switch_to_cb_friendly_attn
    if hasattr(switch, "__wrapped__"):
        return
    # As flash, we get asynchronous batching by default. Transformers 5.17 then fills a step's
    # buffers while a busy GPU has yet to clear them, or to read them for a warm-up.
    buffers, runner = continuous_api.ContinuousBatchingAsyncIOs, continuous_api.ModelRunner
    for owner, method in ((buffers, "__init__"), (buffers, "reset"), (runner, "run_one_warmup")):
        setattr(owner, method, _then_wait(getattr(owner, method)))
    checker = "ensure_block_table_is_available"
    if not hasattr(initialization, checker):
        checker = "ensure_decode_fast_path_is_available"
    check_table = getattr(initialization, checker)
    is_flash = initialization.is_flash_attention_requested

    def is_ours(config: Any) -> bool:
        return config is not None and config.get_text_config()._attn_implementation == name

    @functools.wraps(switch)
    def keep_ours(self: Any, model: Any, *rest: Any, **named: Any) -> None:
        if is_ours(model.config):
            self._attn_reads_pages = survey(model, name)
        else:
            switch(self, model, *rest, **named)

    @functools.wraps(start)
    def start_and_choose(self: Any, *inputs: Any, **named: Any) -> None:
        start(self, *inputs, **named)
        if not is_ours(self.model.config):
            return
        batching = self.continuous_batching_config
        if not self._attn_reads_pages:
            batching.max_blocks_per_request = 0
        # Transformers takes a GPU to be in use if there is one, but no graph holds the interpreter.
        if self.model.device.type != "cuda":
            batching.use_cuda_graph, batching.use_async_batching = (False, False), False

    def allow_table(config: Any, *rest: Any, **named: Any) -> None:
        if not is_ours(config):
            check_table(config, *rest, **named)

    def needs_no_mask(config: Any = None, *rest: Any, **named: Any) -> bool:
        return is_ours(config) or bool(is_flash(config, *rest, **named))

    manager.__init__, manager.switch_to_cb_friendly_attn = start_and_choose, keep_ours
    setattr(initialization, checker, allow_table)
    initialization.is_flash_attention_requested = needs_no_mask
