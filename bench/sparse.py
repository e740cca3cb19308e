"""Attention to the rows or blocks that lists pick."""

import functools
import importlib
from collections.abc import Iterator
from typing import Any

import attn
import torch

from .linear import EXAMPLES
from .race import Entries, Problem, Runner


def _real(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Any:
    return torch.randn(shape, device="cuda", dtype=dtype)


def _ours(name: str, *arguments: Any) -> Runner:
    return functools.partial(attn.load(EXAMPLES / f"{name}.attn"), *arguments)


def _sparse_rows() -> Problem:
    tokens, heads, chosen, rows = 2048, 128, 2048, 32768
    ids = torch.rand(tokens, rows, device="cuda").topk(chosen).indices.int()
    arguments = _real(tokens, heads, 576), _real(rows, 576), ids
    entries: Entries = {"attn": functools.partial(_ours, "sparse_rows", *arguments)}
    return Problem("sparse_rows", 2.0 * tokens * heads * chosen * (576 + 512), entries)


def _share_blocks(q: Any, k: Any, v: Any, blocks: Any, count: int) -> Runner:
    """Its time includes making the table, and copying q and the output between the layouts."""
    kernel = attn.load(EXAMPLES / "shared_blocks.attn")

    def run() -> Any:
        # The first column takes the entries that stand for no block.
        table = blocks.new_zeros(*blocks.shape[:3], 1 + count, dtype=torch.bool)
        chosen = table.scatter_(3, blocks.long() + 1, True)[..., 1:]
        rows, *others = (x.transpose(1, 2) for x in (q, k, v, chosen))
        o = kernel(rows.flatten(2, 3), *others)
        return o.view(rows.shape).transpose(1, 2).contiguous()

    return run


def _selected_blocks(tokens: int) -> Problem:
    """Each token picks its own block, and 15 earlier ones if there are so many."""
    groups, heads, size = 4, 16, 64
    q, (k, v) = _real(1, tokens, groups, heads, 128), _real(2, 1, tokens, groups, 128)
    token = torch.arange(tokens, device="cuda")[:, None, None]
    block = torch.arange(tokens // size, device="cuda")
    rank = torch.rand(1, tokens, groups, len(block), device="cuda") + (block == token // size)
    best = rank.masked_fill(block > token // size, -1).topk(16)
    blocks = best.indices.masked_fill(best.values < 0, -1).int()
    seen = (token + 1 - blocks * size).clamp(max=size)[blocks >= 0].sum().item()

    def peer() -> Runner:
        run = importlib.import_module("fla.ops.nsa").parallel_nsa
        return lambda: run(q.flatten(2, 3), k, v, block_indices=blocks, block_size=size).view_as(q)

    entries: Entries = {
        "attn": functools.partial(_ours, "selected_blocks", q, k, v, blocks),
        "shared_blocks": functools.partial(_share_blocks, q, k, v, blocks, len(block)),
        "fla": peer,
    }
    return Problem(f"selected_blocks, {tokens} tokens", 4.0 * seen * heads * 128, entries)


def _indexer() -> Problem:
    tokens, heads, keys = 4096, 64, 8192
    q, k = (_real(*shape, 128).to(torch.float8_e4m3fn) for shape in ([tokens, heads], [keys]))
    weights = _real(tokens, heads, dtype=torch.float)
    entries: Entries = {"attn": functools.partial(_ours, "indexer", q, k, weights)}
    return Problem("indexer", 2.0 * tokens * (keys - tokens / 2) * heads * 128, entries)


def _top_keys(tokens: int) -> Problem:
    """The peer is the indexer's kernel, which writes all scores, and then PyTorch's selection."""
    heads, count = 64, 2048
    q, k, weights = _real(1, heads, tokens, 128), _real(1, 1, tokens, 128), _real(1, heads, tokens)
    inputs = q[0].transpose(0, 1), k[0, 0], weights[0].T.float().contiguous()

    def peer() -> Runner:
        kernel = attn.load(EXAMPLES / "indexer.attn")
        return lambda: kernel(*inputs).topk(count, sorted=False).values

    def ours() -> Any:
        return attn.top_keys(q, k, count, weights=weights, causal=True)[0, 0].float()

    entries: Entries = {"attn": lambda: ours, "torch.topk": peer}
    work = 1.0 * tokens**2 * heads * 128
    return Problem(f"top_keys, {tokens} tokens", work, entries, unchecked=("torch.topk",))


def sparse() -> Iterator[Problem]:
    yield _sparse_rows()
    yield from map(_selected_blocks, (8192, 32768))
    yield _indexer()
    yield _top_keys(16384)


def _shuffle(size: int, *caches: Any) -> tuple[list[Any], Any]:
    """Caches [batch, heads, keys, width] as pages in a random order, and their table."""
    pages = [x.unflatten(2, (-1, size)).transpose(1, 2).flatten(0, 1) for x in caches]
    table = torch.randperm(len(pages[0]), device="cuda")
    return [x[table.argsort()] for x in pages], table.view(len(caches[0]), -1).int()


def small_pages() -> Iterator[Problem]:
    """Decode of 64 sequences of 4096 keys. attn itself has pages of one row."""
    lengths = torch.full((64,), 4096, dtype=torch.int32, device="cuda")
    q, (k, v) = _real(64, 32, 1, 128), _real(2, 64, 8, 4096, 128)
    heads, rows = _real(64, 16, 576), _real(64, 1, 4096, 576)

    def grouped(size: int) -> Runner:
        pages, table = _shuffle(size, k, v)
        return functools.partial(attn.decode, q, *pages, lengths=lengths, page_table=table)

    def latent(size: int) -> Runner:
        (pages,), table = _shuffle(size, rows)
        return _ours("latent", heads, pages[:, 0], table, lengths)

    for prepare, work in ((grouped, 2 * k.nbytes), (latent, rows.nbytes)):
        entries: Entries = {
            "attn" if size == 1 else f"pages of {size}": functools.partial(prepare, size)
            for size in (1, 4, 16)
        }
        yield Problem(prepare.__name__, work, entries, unit="GB/s")
