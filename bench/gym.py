"""attn.flex_attention against compiled FlexAttention, on the functions of attn-gym."""

import functools
from collections.abc import Iterator
from typing import Any

import attn
import torch
from torch.nn.attention import flex_attention as flex

from .plain import flex_on_both, random_inputs
from .race import Entries, Problem, Runner

B, H, N, D = 2, 16, 4096, 128


def _compiled(*inputs: Any, **options: Any) -> Runner:
    torch._dynamo.reset()
    return functools.partial(torch.compile(flex.flex_attention, dynamic=False), *inputs, **options)


def _make_problem(name: str, scores: int, qkv: Any, **options: Any) -> Problem:
    entries: Entries = {
        "attn": lambda: functools.partial(attn.flex_attention, *qkv, **options),
        **flex_on_both(_compiled, *qkv, **options),
    }
    return Problem(name, 4.0 * D * scores, entries, inputs=qkv)


def gym() -> Iterator[Problem]:
    """Both get the same BlockMask, which is built beforehand."""
    from .gym_cases import list_masks, list_scores

    qkv = random_inputs((B, H, N, D))
    for name, make in list_masks(B, H, N, "cuda").items():
        mask_mod, outer = make(), (B, H) if name == "VSA" else (1, 1)
        seen = flex.create_mask(mask_mod, *outer, N, N).sum(-1, dtype=torch.int16)
        scores = int(seen.expand(B, H, N).sum())
        block_mask = flex.create_block_mask(mask_mod, *outer, N, N)
        yield _make_problem(name, scores, qkv, block_mask=block_mask)
    for name, make in list_scores(B, H, N, "cuda").items():
        # That one calls an operator of its own, which cannot be translated.
        if name != "soft cap, approximate":
            yield _make_problem(name, B * H * N * N, qkv, score_mod=make())
