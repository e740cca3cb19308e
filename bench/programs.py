"""Programs unlike the gallery, as their authors wrote them, with their formulas in PyTorch."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import attn
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from .plain import flex_on_both, random_inputs
from .race import Entries, Problem, Runner

FOLDER = Path(__file__).resolve().parent / "programs"
B, H, N = 2, 16, 8192


@dataclass
class Variant:
    """The arguments after q, k and v, and FlexAttention's two functions."""

    arguments: dict[str, Any] = field(default_factory=dict)
    mask: Callable[..., Any] | None = None
    edit: Callable[..., Any] | None = None
    width: int = 128
    # Whether the scores are divided by the root of the width.
    is_scaled: bool = True
    mask_has_heads: bool = False


def _causal(b: Any, h: Any, i: Any, j: Any) -> Any:
    return j <= i


def list_variants(batch: int, heads: int, n: int, device: str) -> dict[str, Variant]:
    def real(*shape: int) -> Any:
        return torch.randn(shape, device=device)

    def whole(stop: int, *shape: int) -> Any:
        return torch.randint(stop, shape, device=device, dtype=torch.int32)

    area, segment, chunk, width = n // 21, n // 8, n // 32, 128 if n > 4096 else 24
    buckets, table, drawn = real(heads, 32), real(heads, 31, 31), whole(n // 64, -(-n // 64), 3)
    r1, r2 = real(heads).abs(), real(heads).abs()
    gates = torch.nn.functional.logsigmoid(real(batch, heads, n) + 4).cumsum(-1)
    bucket, place = whole(32, n).sort().values, torch.randperm(n, device=device).int()
    first = (torch.arange(n, device=device, dtype=torch.int32) // (n // 6) + 1) * (n // 6)
    stop = first + n // 2

    def t5(s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        far = 8 + sum((j - i).abs() >= edge for edge in (12, 16, 23, 32, 46, 64, 91))
        return s + buckets[h, (j > i) * 16 + torch.where((j - i).abs() < 8, (j - i).abs(), far)]

    def big_bird(b: Any, h: Any, i: Any, j: Any) -> Any:
        i, j = i // 64, j // 64
        is_drawn = (j == drawn[i, 0]) | (j == drawn[i, 1]) | (j == drawn[i, 2])
        return ((i - j).abs() <= 1) | (i < 2) | (j < 2) | is_drawn

    def swin_windows(b: Any, h: Any, i: Any, j: Any) -> Any:
        same_band = (i // width + 8) // 16 == (j // width + 8) // 16
        return same_band & ((i % width + 8) // 16 == (j % width + 8) // 16)

    def swin_bias(s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        down = (i // width + 8) % 16 - (j // width + 8) % 16
        return s + table[h, down + 15, (i % width + 8) % 16 - (j % width + 8) % 16 + 15]

    def neighbourhood(b: Any, h: Any, i: Any, j: Any) -> Any:
        down = i // width - j // width
        across = i - j - down * width
        return (down >= -6) & (down <= 6) & (across >= -6) & (across <= 6)

    def long_net(b: Any, h: Any, i: Any, j: Any) -> Any:
        seen = i // segment == j // segment
        for rate in (2, 4, 6):
            is_near = i // (rate * segment) == j // (rate * segment)
            seen = seen | (is_near & (i % rate == h % rate) & (j % rate == h % rate))
        return (j <= i) & seen

    def radial(b: Any, h: Any, i: Any, j: Any) -> Any:
        gap = (i // area - j // area).abs().clamp(min=1)
        return ((i % area - j % area).abs() < area >> (gap + 0.5).log2().int()) | (j < area)

    def reformer(b: Any, h: Any, i: Any, j: Any) -> Any:
        back = i // chunk - j // chunk
        return (back >= 0) & (back <= 1) & (bucket[i] == bucket[j]) & (place[j] <= place[i])

    return {
        "video": Variant(
            {"area": area, "reach": 2},
            lambda b, h, i, j: ((i // area - j // area).abs() <= 2) | (i % area == j % area),
        ),
        "dilated": Variant({}, lambda b, h, i, j: (i - j) % 3 == 0, width=64, is_scaled=False),
        "buckets": Variant({"table": buckets}, edit=t5, width=64, is_scaled=False),
        "fixed_pattern": Variant(
            {"stride": 512, "summary": 32},
            lambda b, h, i, j: (j <= i) & ((i // 512 == j // 512) | (j % 512 >= 480)),
        ),
        "big_bird": Variant({"drawn": drawn}, big_bird),
        "swin": Variant({"table": table, "width": width}, swin_windows, swin_bias),
        "long_net": Variant({"segment": segment}, long_net, mask_has_heads=True),
        "log_sparse": Variant(
            {"near": 100},
            lambda b, h, i, j: (j <= i) & ((i - j < 100) | ((i - j) & (i - j - 1) == 0)),
        ),
        "kerple": Variant(
            {"r1": r1, "r2": r2},
            _causal,
            lambda s, b, h, i, j: s - r1[h] * (1 + r2[h] * (i - j).abs()).log(),
        ),
        "forgetting": Variant(
            {"gates": gates}, _causal, lambda s, b, h, i, j: s + (gates[b, h, i] - gates[b, h, j])
        ),
        "radial": Variant({"area": area}, radial),
        "reformer": Variant({"bucket": bucket, "place": place, "chunk": chunk}, reformer),
        "flash_mask": Variant(
            {"first": first, "stop": stop},
            lambda b, h, i, j: (j <= i) & ((i < first[j]) | (i >= stop[j])),
        ),
        "neighbourhood": Variant({"width": width, "reach": 6}, neighbourhood),
    }


def _ours(name: str, *inputs: Any, **named: Any) -> Runner:
    return functools.partial(attn.load(FOLDER / f"{name}.attn"), *inputs, **named)


def _without_batch(name: str, *qkv: Any) -> Runner:
    kernel = attn.load(FOLDER / f"{name}.attn")
    return lambda: kernel(*[x.flatten(0, 1) for x in qkv]).unflatten(0, (B, H))


def _flex(variant: Variant, *qkv: Any) -> Runner:
    torch._dynamo.reset()
    heads = H if variant.mask_has_heads else None
    # Uncompiled, a mask for each head would take tens of gigabytes.
    build = torch.compile(create_block_mask) if heads else create_block_mask
    return functools.partial(
        torch.compile(flex_attention, dynamic=False),
        *qkv,
        score_mod=variant.edit,
        block_mask=variant.mask and build(variant.mask, None, heads, N, N),
        scale=None if variant.is_scaled else 1.0,
    )


def programs() -> Iterator[Problem]:
    i = torch.arange(N, device="cuda")
    for name, variant in list_variants(B, H, N, "cuda").items():
        q, k, v = random_inputs((B, H, N, variant.width))
        qkv = [q if variant.is_scaled else q * variant.width**-0.5, k, v]
        mask, heads = variant.mask, H if variant.mask_has_heads else 1
        seen = sum(int(mask(0, h, i[:, None], i).sum()) for h in range(heads)) if mask else N * N
        entries: Entries = {
            "attn": functools.partial(
                _without_batch if name == "dilated" else _ours, name, *qkv, **variant.arguments
            ),
            **flex_on_both(_flex, variant, *qkv),
        }
        yield Problem(name, 4.0 * B * H * variant.width * seen / heads, entries, inputs=qkv)


def _block_scaled() -> Problem:
    qkv = [x.to(torch.float8_e4m3fn) for x in random_inputs((B, H, N, 128))]
    ones = torch.ones(B, H, N // 128, device="cuda")
    scaled = Variant(
        mask=_causal, edit=lambda s, b, h, i, j: s * ones[b, h, i // 128] * ones[b, h, j // 128]
    )
    entries: Entries = {
        "attn": functools.partial(_ours, "block_scaled", *qkv, ones, ones, ones),
        "one scale": lambda: functools.partial(attn.attention, *qkv, causal=True),
        "FlexAttention": functools.partial(_flex, scaled, *qkv),
    }
    return Problem("block_scaled", 2.0 * B * H * N * N * 128, entries, ("FlexAttention",))


def _int8_cache() -> Problem:
    q = random_inputs((64, 8, 4, 128))[0]
    k, v = ((x * 4).round().clamp(-15, 15) for x in random_inputs((64, 8, 4096, 128))[:2])
    scales = torch.full(k.shape[:3], 0.25, device="cuda")
    floats = [(x / 4).to(torch.float8_e4m3fn) for x in (k, v)]
    entries: Entries = {
        "attn": functools.partial(_ours, "int8_cache", q, k.char(), v.char(), scales, scales),
        "e4m3": lambda: lambda: attn.decode(q.view(64, 32, 1, 128), *floats).view(q.shape),
    }
    return Problem("int8_cache", 2.0 * k.numel(), entries, unit="GB/s")


def _cascade() -> Problem:
    q, prefix = random_inputs((2, 8, 4, 128))[0], random_inputs((8, 32768, 128))[:2]
    own = random_inputs((2, 8, 8192, 128))[:2]
    lengths = torch.full((2,), 8192, dtype=torch.int32, device="cuda")
    joined = [torch.cat([x.expand(2, -1, -1, -1), y], 2) for x, y in zip(prefix, own, strict=True)]
    entries: Entries = {
        "attn": functools.partial(_ours, "cascade", q, *prefix, *own, lengths),
        "joined": lambda: lambda: attn.decode(q.view(2, 32, 1, 128), *joined).view(q.shape),
    }
    return Problem("cascade", 2.0 * joined[0].nbytes, entries, unit="GB/s")


def quantized() -> Iterator[Problem]:
    """The programs that are no edit of scores, each beside its nearest relative."""
    return (make() for make in (_block_scaled, _int8_cache, _cascade))


def matrices() -> Iterator[Problem]:
    """A mask as a matrix, beside the call that states its structure."""
    q, k, v = qkv = random_inputs((B, H, N, 128))
    i = torch.arange(N, device="cuda")
    lengths = torch.tensor([N, N // 3], dtype=torch.int32, device="cuda")
    padded = (i < lengths[:, None, None, None]).expand(B, 1, N, N).contiguous()
    cases: dict[str, tuple[Any, dict[str, Any]]] = {
        "causal": (i <= i[:, None], {"causal": True}),
        "window": ((i <= i[:, None]) & (i[:, None] - i < 1024), {"window": (1023, 0)}),
        "padded": (padded, {"lengths": lengths}),
    }
    for name, (mask, options) in cases.items():
        added = torch.zeros_like(mask, dtype=torch.half).masked_fill(~mask, -torch.inf)
        entries: Entries = {
            title: functools.partial(
                functools.partial, attn.scaled_dot_product_attention, q, k, v, x
            )
            for title, x in (("attn", mask), ("as a bias", added))
        }
        entries["structured"] = functools.partial(
            functools.partial, attn.attention, *qkv, **options
        )
        yield Problem(
            name, 4.0 * 128 * B * H * N * N * float(mask.float().mean()), entries, inputs=qkv
        )
