"""A whole model of Transformers, with attn and with PyTorch's attention."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import attn
import torch

from .race import Problem, Runner

BATCH, LENGTH, PADDING, NEW_TOKENS = 2, 8192, 3, 8


def _make_model(implementation: str, window: int | None) -> Any:
    import transformers

    config = transformers.MistralConfig(
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=4,
        num_attention_heads=16,
        num_key_value_heads=4,
        sliding_window=window,
    )
    return _build(config, implementation)


def _make_hybrid(implementation: str) -> Any:
    """Three layers of Gated DeltaNet and one of attention. Under sdpa, Transformers runs the
    former on flash-linear-attention, where that is installed."""
    import transformers

    config = transformers.Qwen3_5TextConfig(
        vocab_size=32000, hidden_size=2048, intermediate_size=5632, num_hidden_layers=4
    )
    return _build(config, implementation)


def _build(config: Any, implementation: str) -> Any:
    import transformers

    attn.register_transformers()
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=implementation, dtype=torch.bfloat16
        )
    return model.eval().requires_grad_(False)


def _prefill(model: Any, tokens: Any, mask: Any) -> Runner:
    return lambda: model(tokens, mask, use_cache=False, logits_to_keep=1).logits


def _generate(model: Any, tokens: Any, mask: Any) -> Runner:
    """The prompt is in the cache already, so only the steps are timed."""
    cache = model(tokens[:, :-1], mask[:, :-1], logits_to_keep=1).past_key_values
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "pad_token_id": 0}
    options |= {"return_dict_in_generate": True, "output_logits": True, "do_sample": False}

    def run() -> Any:
        result = model.generate(tokens, attention_mask=mask, past_key_values=cache, **options)
        cache.crop(-NEW_TOKENS)
        return result.logits[0].bfloat16()

    return run


def _train(model: Any, tokens: Any, mask: Any) -> Runner:
    model.train().requires_grad_()

    def run() -> Any:
        model.zero_grad()
        result = model(tokens, mask, labels=tokens, use_cache=False)
        result.loss.backward()
        return result.logits[:, -1].detach()

    return run


def _prepare_hybrid(make: Callable[..., Runner], name: str, tokens: Any) -> Runner:
    return make(_make_hybrid(name), tokens, None)


def _prepare(make: Callable[..., Runner], name: str, window: int | None, *inputs: Any) -> Runner:
    return make(_make_model(name, window), *inputs)


def models() -> Iterator[Problem]:
    tokens = torch.randint(3, 32000, (BATCH, LENGTH), device="cuda")
    whole, padded = torch.ones_like(tokens), torch.ones_like(tokens)
    padded[0, :PADDING] = 0
    for name, make, window, mask in [
        ("prefill", _prefill, None, whole),
        ("padded prefill", _prefill, None, padded),
        ("window of 1024", _prefill, 1024, whole),
        ("generation", _generate, None, whole),
        ("padded generation", _generate, None, padded),
    ]:
        entries: dict[str, Callable[[], Runner]] = {
            each: functools.partial(_prepare, make, each, window, tokens, mask)
            for each in ("attn", "sdpa")
        }
        work = BATCH * (NEW_TOKENS if make is _generate else LENGTH)
        yield Problem(name, work, entries, unit="tokens/s", host_rounds=75 * (make is _generate))
    row = tokens.view(1, -1)
    for name, make in [("hybrid prefill", _prefill), ("hybrid training step", _train)]:
        entries = {
            each: functools.partial(_prepare_hybrid, make, each, row) for each in ("attn", "sdpa")
        }
        yield Problem(name, row.numel(), entries, unit="tokens/s")
