"""Decode, which is bound by memory, and FP8."""

import functools
import importlib
import itertools
from collections.abc import Iterator
from typing import Any

import attn
import torch
from torch.nn.attention import SDPBackend

from .plain import FLASH, HEADLINE_SHAPES, pytorch, random_inputs
from .race import Entries, Problem, Runner

# Batch, query heads, key heads, keys, D.
DECODE_SHAPES = [
    (1, 16, 16, 8192, 64),
    (1, 16, 16, 65536, 64),
    (1, 32, 8, 131072, 128),
    (64, 32, 8, 4096, 128),
]
PAGE = 16


def _decode(*arguments: Any, **options: Any) -> Any:
    return lambda: functools.partial(attn.decode, *arguments, **options)


def _causal(*arguments: Any, **options: Any) -> Any:
    return lambda: functools.partial(attn.attention, *arguments, causal=True, **options)


def _scatter_into_pages(q: Any, k: Any, v: Any) -> Runner:
    order = torch.randperm(k.shape[0] * k.shape[2] // PAGE, device="cuda")
    pages = [
        x.unflatten(2, (-1, PAGE)).transpose(1, 2).flatten(0, 1)[order.argsort()] for x in (k, v)
    ]
    return functools.partial(attn.decode, q, *pages, page_table=order.view(len(k), -1).int())


def decode() -> Iterator[Problem]:
    for shape in DECODE_SHAPES:
        batch, heads, groups, keys, d = shape
        q = random_inputs((batch, heads, 1, d))[0]
        k, v, spare = random_inputs((batch, groups, keys, d))
        entries = {
            "attn": _decode(q, k, v),
            "pages of 16": functools.partial(_scatter_into_pages, q, k, v),
            "cuDNN": functools.partial(pytorch, SDPBackend.CUDNN_ATTENTION, q, k, v, False),
            "PyTorch flash": functools.partial(pytorch, SDPBackend.FLASH_ATTENTION, q, k, v, False),
            # It reads and writes as many bytes as the others read.
            "copy": functools.partial(functools.partial, spare.copy_, k),
        }
        yield Problem(str(shape), 2.0 * k.nbytes, entries, unchecked=("copy",), unit="GB/s")


def caches() -> Iterator[Problem]:
    """Other kinds of cache, by the bytes that they hold."""
    q = random_inputs((64, 32, 1, 128))[0]
    k, v, _ = random_inputs((64, 8, 32768, 128))
    lengths = torch.tensor([32768] * 2 + [300] * 62, dtype=torch.int32, device="cuda")
    entries = {
        "attn": _decode(q, k, v, lengths=lengths),
        "split_size=2048": _decode(q, k, v, lengths=lengths, split_size=2048),
        # As many keys in all.
        "even": _decode(q, k, v, lengths=torch.full_like(lengths, int(lengths.sum()) // 64)),
    }
    work = 4.0 * 8 * 128 * int(lengths.sum())
    yield Problem("2 of 32768 keys, 62 of 300", work, entries, ("even",), unit="GB/s")
    k, v = (x[:, :, :4096].contiguous() for x in (k, v))
    yield Problem(
        "16 queries",
        2.0 * k.nbytes,
        {"attn": _decode(random_inputs((64, 32, 16, 128))[0], k, v)},
        unit="GB/s",
    )
    k, v = (x.to(torch.float8_e4m3fn) for x in (k, v))
    yield Problem("e4m3", 2.0 * k.nbytes, {"attn": _decode(q, k, v)}, unit="GB/s")
    q, latent = random_inputs((64, 16, 1, 576))[0], random_inputs((64, 1, 8192, 576))[0]
    yield Problem(
        "latent, 16 heads",
        latent.nbytes,
        {"attn": _decode(q, latent, latent[..., :512])},
        unit="GB/s",
    )


def _capture(run: Runner) -> Runner:
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = run()
    return lambda: (graph.replay(), result)[1]


def _mix(chunks: list[int], past: int, singles: list[int], dtype: Any = torch.half) -> Problem:
    """Chunks of a prefill, all of one length, and then single tokens."""
    counts, lengths = chunks + [1] * len(singles), [past + n for n in chunks] + singles
    offsets = torch.tensor([0, *counts], device="cuda").cumsum(0).int()
    given = torch.tensor(lengths, dtype=torch.int32, device="cuda")
    pages, n, tokens = max(lengths) // PAGE, len(chunks), sum(chunks)
    table = torch.randperm(len(counts) * pages, device="cuda").view(-1, pages).int()
    q = random_inputs((1, sum(counts), 32, 128))[0][0]
    k, v = [x.to(dtype) for x in random_inputs((table.numel(), 8, PAGE, 128))[:2]]
    out = torch.empty_like(q)

    def together() -> Any:
        return attn.attention_varlen(q, k, v, offsets, lengths=given, page_table=table, causal=True)

    def apart() -> Any:
        x, o = [t[:tokens].unflatten(0, (n, -1)).transpose(1, 2) for t in (q, out)]
        attn.attention(x, k, v, lengths=given[:n], page_table=table[:n], causal=True, out=o)
        x, o = [t[tokens:, :, None] for t in (q, out)]
        attn.decode(x, k, v, lengths=given[n:], page_table=table[n:], out=o)
        return out

    entries: Entries = {"attn": lambda: _capture(together), "two calls": lambda: _capture(apart)}
    name = f"{n} x {chunks[0]} tokens after {past}, {len(singles)} x 1 on up to {max(singles)}"
    return Problem(name + ", FP8" * (dtype.itemsize == 1), sum(counts), entries, unit="tokens/s")


def mixed() -> Iterator[Problem]:
    """A step of a server, on pages of 16, in a CUDA graph."""
    yield _mix([2048] * 2, 2048, [4096] * 62)
    yield _mix([512], 0, [1024] * 120)
    yield _mix([1024] * 4, 8192, [32768, 512, 2048, 300])
    # So short a chunk leaves nearly all the time to the single tokens.
    for dtype in (torch.half, torch.float8_e4m3fn):
        yield _mix([32], 0, [4096] * 64, dtype)


def fp8() -> Iterator[Problem]:
    e4m3, e5m2 = torch.float8_e4m3fn, torch.float8_e5m2
    for shape, dtype in [
        *((shape, e4m3) for shape in HEADLINE_SHAPES),
        ((1, 16, 8192, 16), e5m2),
        ((1, 8, 1024, 16), e5m2),
    ]:
        wide = random_inputs(shape)
        narrow = [x.to(dtype) for x in wide]
        # Few mantissa bits draw less power, so f16 is faster on the rounded values.
        entries: Entries = {
            "attn": _causal(*narrow),
            "fast_accumulation": _causal(*narrow, fast_accumulation=True),
            "f16": _causal(*wide),
            "f16, rounded": _causal(*[x.half() for x in narrow]),
        }
        name = f"{shape} {'e4m3' if dtype == e4m3 else 'e5m2'}"
        yield Problem(name, 2.0 * wide[0].numel() * shape[2], entries, ("f16",), tolerance=2**-4)


def _make_pages(batch: int, keys: int, page: int, groups: int, width: int) -> tuple[Any, Any]:
    """In FlashAttention's layout, with their table."""
    table = torch.randperm(batch * keys // page, device="cuda").view(batch, -1).int()
    return torch.randn(table.numel(), page, groups, width, device="cuda").bfloat16(), table


def _pose_step(
    batch: int,
    keys: int,
    queries: int,
    heads: int,
    groups: int,
    page: int,
    dtype: Any,
    is_even: bool = True,
) -> tuple[str, int, dict[str, Any]]:
    """The name, bytes of cache and arguments of an engine's step. A lone key head is latent."""
    cache, table = _make_pages(batch, keys, page, groups, 576 if groups == 1 else 128)
    q = torch.randn(batch * queries, heads, cache.shape[3], device="cuda").to(dtype)
    if groups == 1:
        named = {"q": q[..., 512:], "qv": q[..., :512]}
        named |= {"k_cache": cache[..., 512:], "v_cache": cache[..., :512]}
    else:
        named = {"q": q, "k_cache": cache.to(dtype), "v_cache": cache.flip(0).to(dtype)}
    draws = torch.randint(queries, keys, (batch,), generator=torch.Generator().manual_seed(0))
    lengths = table.new_full((batch,), keys) if is_even else draws.to(table)
    named |= {"page_table": table, "cache_seqlens": lengths, "causal": True}
    named |= {"cu_seqlens_q": torch.arange(batch + 1).to(table) * queries, "max_seqlen_q": queries}
    kind = "latent" if groups == 1 else "FP8" if dtype.itemsize == 1 else f"on {groups}"
    name = f"{batch} x {queries} on {'' if is_even else 'up to '}{keys}, {heads} heads {kind}"
    size = int(lengths.sum()) * groups * dtype.itemsize * (576 if groups == 1 else 2 * 128)
    return f"{name}, pages of {page}", size, named


def _call_engine(module: str, named: dict[str, Any]) -> Runner:
    function = importlib.import_module(module).flash_attn_with_kvcache
    return _capture(lambda: function(**named))


def engines() -> Iterator[Problem]:
    """SGLang's call, in a CUDA graph."""
    shapes = [
        (1, 32768, 1, 32, 8, 16),
        (16, 8192, 1, 32, 8, 16),
        (128, 2048, 1, 32, 8, 16),
        (64, 4096, 1, 64, 8, 256),
        (64, 4096, 1, 32, 32, 256),
        (64, 4096, 4, 32, 8, 16),
        (64, 8192, 1, 16, 1, 64),
        (64, 8192, 2, 16, 1, 64),
        (64, 4096, 1, 128, 1, 64),
        (64, 4096, 2, 128, 1, 64),
    ]
    for shape, is_even in itertools.product(shapes, (True, False)):
        if shape[0] == 1 and not is_even:
            continue
        name, size, named = _pose_step(*shape, torch.bfloat16, is_even)
        modules = {"attn": "attn.flash3", "FlashAttention-3": FLASH["FlashAttention-3"]}
        entries: Entries = {x: functools.partial(_call_engine, modules[x], named) for x in modules}
        yield Problem(name, size, entries, unit="GB/s")


def _draft(shape: tuple[int, int, int, int, int, int], dtype: Any, is_even: bool = True) -> Problem:
    name, size, named = _pose_step(*shape, dtype)
    q, k, v = named["q"], named["k_cache"].swapaxes(1, 2), named["v_cache"].swapaxes(1, 2)
    if "qv" in named:
        q, k = torch.cat([named["qv"], q], -1), torch.cat([v, k], -1)
        v = k[..., :512]
    cache = {"lengths": named["cache_seqlens"], "page_table": named["page_table"], "causal": True}
    # As `decode` takes them without a copy.
    dense = q.unflatten(0, (shape[0], -1)).swapaxes(1, 2).contiguous()
    offsets = named["cu_seqlens_q"]
    if not is_even:
        # `decode` needs them padded, so its result has other rows.
        counts = torch.arange(shape[0]).to(offsets) % shape[2] + 1
        offsets = torch.cat([offsets[:1], counts.cumsum(0).int()])
        q, name = q[: int(offsets[-1])], name.replace(" x ", " x 1 to ")

    def packed() -> Any:
        o = attn.attention_varlen(q, k, v, offsets, **cache)
        return o.unflatten(0, (shape[0], -1)).swapaxes(1, 2) if is_even else o

    entries: Entries = {
        "attn": lambda: _capture(packed),
        "decode": lambda: _capture(lambda: attn.decode(dense, k, v, **cache)),
    }
    return Problem(name, size, entries, () if is_even else ("decode",), unit="GB/s")


def drafts() -> Iterator[Problem]:
    """Packed sequences of few queries beside `decode`, in a CUDA graph."""
    for queries in (2, 4, 16):
        yield _draft((64, 4096, queries, 32, 8, 16), torch.bfloat16)
    for queries in (1, 4):
        yield _draft((64, 4096, queries, 32, 8, 16), torch.float8_e4m3fn)
    yield _draft((8, 8192, 4, 64, 8, 16), torch.bfloat16)
    for heads in (16, 128):
        yield _draft((64, 8192, 2, heads, 1, 64), torch.bfloat16)
    for queries, dtype in itertools.product((4, 16), (torch.bfloat16, torch.float8_e4m3fn)):
        yield _draft((64, 4096, queries, 32, 8, 16), dtype, is_even=False)
