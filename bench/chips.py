"""The code for each chip, on any GPU that can run it, beside FlashAttention-2."""

import functools
from collections.abc import Iterator
from typing import Any

import attn

from .plain import HEADLINE_SHAPES, PEERS, random_inputs
from .race import Entries, Problem, Runner
from .variants import EXAMPLES, B, D, H, N, count_flops, list_flexible

CHIPS = ("sm_80", "sm_86", "sm_120")


def _load(name: str, arch: str | None, *arguments: Any, **named: Any) -> Runner:
    return functools.partial(attn.load(EXAMPLES / f"{name}.attn", arch=arch), *arguments, **named)


def _list_entries(name: str, *arguments: Any, **named: Any) -> Entries:
    """The first has the GPU's own code."""
    return {
        arch or "attn": functools.partial(_load, name, arch, *arguments, **named)
        for arch in (None, *CHIPS)
    }


def chips() -> Iterator[Problem]:
    for batch, heads, length, width in HEADLINE_SHAPES:
        qkv = random_inputs(shape := (batch, heads, length, width))
        entries = _list_entries("attention", *qkv)
        entries["PyTorch flash"] = functools.partial(PEERS["PyTorch flash"], *qkv, True)
        yield Problem(str(shape), 2.0 * batch * heads * length**2 * width, entries, inputs=qkv)
    qkv = random_inputs((B, H, N, D))
    for name, (arguments, mask, _) in list_flexible().items():
        yield Problem(name, count_flops(mask), _list_entries(name, *qkv, **arguments), inputs=qkv)
