"""The gallery, against FlexAttention where it can state a variant, and torch.compile where not."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attn
import torch
from torch.nn.attention import SDPBackend

from .plain import flex, flex_on_both, pytorch, random_inputs
from .race import Entries, Problem, Runner

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
B, H, N, D = 2, 16, 8192, 128
Mod = Callable[..., Any]


def _ours(
    name: str, *arguments: Any, schedule: str | None = None, **named: Any
) -> Callable[[], Runner]:
    return lambda: functools.partial(
        attn.load(EXAMPLES / f"{name}.attn", schedule=schedule), *arguments, **named
    )


def _causal(b: Any, h: Any, i: Any, j: Any) -> Any:
    return j <= i


def count_flops(mask: Mod, width: int = 2 * D) -> float:
    i = torch.arange(N, device="cuda")
    return 2.0 * B * H * width * int(mask(0, 0, i[:, None], i[None, :]).sum())


def _integers(values: Any) -> Any:
    return torch.as_tensor(values, device="cuda").int()


def list_flexible() -> dict[str, tuple[dict[str, Any], Mod, Mod | None]]:
    """For each example: its further arguments, and FlexAttention's mask and score function."""
    ends = _integers([700, 2900, 3300, 4811, 7000, N])
    document = torch.bucketize(torch.arange(N, device="cuda"), ends, right=True).int()
    order = torch.rand(N // 128, N // 128, device="cuda").argsort(-1).int()
    listed = order.argsort(-1) < 16
    table = torch.rand(N, N, device="cuda") < 0.5
    slopes = 2 ** -torch.linspace(0.5, 8, H, device="cuda")
    bias = torch.randn(N, N, dtype=torch.half, device="cuda")
    return {
        "attention": ({}, _causal, None),
        "window": ({"window": 1024}, lambda b, h, i, j: (j <= i) & (i - j < 1024), None),
        "window_sinks": (
            {"window": 1024, "leading": 4},
            lambda b, h, i, j: (j <= i) & ((i - j < 1024) | (j < 4)),
            None,
        ),
        "chunked": ({"chunk": 2048}, lambda b, h, i, j: (j <= i) & (i // 2048 == j // 2048), None),
        "prefix_lm": (
            {"prefix": _integers([2000] * B)},
            lambda b, h, i, j: (j <= i) | (j < 2000),
            None,
        ),
        "documents": (
            {"document": document.expand(B, N)},
            lambda b, h, i, j: (j <= i) & (document[i] == document[j]),
            None,
        ),
        "block_sparse": (
            {"counts": _integers([[16] * len(order)] * H), "blocks": order.expand(H, -1, -1)},
            lambda b, h, i, j: listed[i // 128, j // 128],
            None,
        ),
        "boolean_mask": ({"mask": table.expand(B, H, N, N)}, lambda b, h, i, j: table[i, j], None),
        "softcap": ({"cap": 30.0}, _causal, lambda s, b, h, i, j: (s / 30).tanh() * 30),
        "alibi": ({"slopes": slopes}, _causal, lambda s, b, h, i, j: s - slopes[h] * (i - j)),
        "bias": ({"bias": bias.expand(B, H, N, N)}, _causal, lambda s, b, h, i, j: s + bias[i, j]),
    }


def flexible() -> Iterator[Problem]:
    q, k, v = qkv = random_inputs((B, H, N, D))
    for name, (arguments, mask, edit) in list_flexible().items():
        entries: Entries = {
            "attn": _ours(name, *qkv, **arguments),
            **flex_on_both(flex, q, k, v, mask, edit),
        }
        yield Problem(name, count_flops(mask), entries, inputs=qkv)


def beyond() -> Iterator[Problem]:
    q, k, v = qkv = random_inputs((B, H, N, D))
    i = torch.arange(N, device="cuda")[:, None]
    j = i.T
    sinks = torch.randn(H, device="cuda")
    angles = i * 0.9 ** torch.arange(D // 2, device="cuda")
    cos, sin = angles.cos().half(), angles.sin().half()

    def scores(q: Any, k: Any) -> Any:
        return (q @ k.mT).float() * q.shape[-1] ** -0.5

    def attend(q: Any, k: Any) -> Any:
        return scores(q, k).masked_fill(j > i, -torch.inf).softmax(-1).half() @ v

    def with_sinks() -> Any:
        masked = scores(q, k).masked_fill(j > i, -torch.inf)
        return (
            masked - torch.logaddexp(masked.logsumexp(-1, True), sinks[:, None, None])
        ).exp().half() @ v

    def rotary() -> Any:
        x, y = q.chunk(2, -1)
        return attend(torch.cat([x * cos - y * sin, y * cos + x * sin], -1), k)

    def stick_breaking() -> Any:
        log_kept = torch.nn.functional.logsigmoid(-scores(q, k)) * (j < i)
        return (scores(q, k) + log_kept.flip(-1).cumsum(-1).flip(-1)).exp().masked_fill(
            j >= i, 0
        ).half() @ v

    variants: dict[str, tuple[dict[str, Any], Runner]] = {
        "sinks": ({"sinks": sinks}, with_sinks),
        "sigmoid_window": (
            {"scale": D**-0.5, "bias": -9.0, "window": N},
            lambda: ((scores(q, k) - 9).sigmoid() * (j <= i)).half() @ v,
        ),
        "differential": (
            {"weight": 0.3},
            lambda: attend(q[..., :64], k[..., :64]) - 0.3 * attend(q[..., 64:], k[..., 64:]),
        ),
        "rotary": ({"cos": cos, "sin": sin}, rotary),
        "stick_breaking": ({}, stick_breaking),
        "max_logit": (
            {},
            lambda: (attend(q, k), scores(q, k).masked_fill(j > i, -torch.inf).amax(-1)),
        ),
    }
    for name, (arguments, formula) in variants.items():
        entries: Entries = {
            "attn": _ours(name, *qkv, **arguments),
            "torch.compile": functools.partial(torch.compile, formula),
        }
        flops = count_flops(_causal, 3 * D if name == "differential" else 2 * D)
        yield Problem(name, flops, entries, inputs=qkv)


def fused() -> Iterator[Problem]:
    """Variants that PyTorch has a fused kernel for."""
    backends = {
        "cuDNN": SDPBackend.CUDNN_ATTENTION,
        "flash": SDPBackend.FLASH_ATTENTION,
        "efficient": SDPBackend.EFFICIENT_ATTENTION,
    }

    def peers(q: Any, k: Any, v: Any, **options: Any) -> Entries:
        return {
            name: functools.partial(pytorch, backend, q, k, v, True, **options)
            for name, backend in backends.items()
        }

    qkv = random_inputs((B, H, N, D))
    entries = {"attn": _ours("dropout", *qkv, 0.1, 7), **peers(*qkv, dropout_p=0.1)}
    yield Problem("dropout", count_flops(_causal), entries, tuple(backends), inputs=qkv)
    for d, e in [(16, 16), (80, 80), (96, 96), (192, 128), (512, 512)]:
        qkv = [*random_inputs((B, H, N, d))[:2], random_inputs((B, H, N, e))[0]]
        name = "attention" if d < 128 else "wide_heads"
        yield Problem(
            f"{name} {d}/{e}",
            count_flops(_causal, d + e),
            {"attn": _ours(name, *qkv), **peers(*qkv)},
            inputs=qkv,
        )

    lengths = [700, 2200, 400, 1511, 8192, 2189, 1192]
    offsets = _integers([0, *lengths]).cumsum(0).int()
    packed = random_inputs((B * N, H, D))
    flash = functools.partial(
        torch.ops.aten._flash_attention_forward, *packed, offsets, offsets, N, N, 0.0, True, False
    )
    yield Problem(
        "varlen",
        2.0 * H * D * sum(n * (n + 1) for n in lengths),
        {"attn": _ours("varlen", *packed, offsets), "flash": lambda: flash},
        inputs=packed,
    )

    x, w, _ = random_inputs((N, N))
    entries = {
        "attn": _ours("matmul", x, w, torch.zeros(N, device="cuda")),
        "cuBLAS": lambda: lambda: x @ w,
    }
    yield Problem("matmul", 2.0 * N**3, entries, unchecked=("cuBLAS",))


def steps() -> Iterator[Problem]:
    qkv = random_inputs((B, H, N, D))
    plain = "skip=0,rotate=0,ping_pong=0,consumers=2,block=128"
    entries = {"attn": _ours("attention", *qkv, CAUSAL=False)}
    entries |= {
        name: _ours(name, *qkv, schedule=plain)
        for name in ("steps/normalize_inside", "steps/normalize_once", "spelled_out")
    }
    for option in ("skip=0", "skip=1", "rotate=1", "ping_pong=1"):
        plain += "," + option
        entries[f"built-in, {option}"] = _ours("attention", *qkv, schedule=plain, CAUSAL=False)
    yield Problem("not causal", 4.0 * B * H * N * N * D, entries)


def long_windows() -> Iterator[Problem]:
    for n in (8192, 32768, 131072):
        entries = {"attn": _ours("window", *random_inputs((B, H, n, D)), 1024)}
        yield Problem(f"window 1024, N={n}", 4.0 * B * H * D * (n * 1024 - 1023 * 512), entries)
