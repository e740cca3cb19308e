"""Gradients of loops that visit a list of blocks, or branch on a table of them."""

import functools
import math

import attn
import pytest
import torch
from support import EXAMPLES, assert_gradients, differentiate, normal, tool

N, BLOCK = 300, 64
BLOCKS = -(-N // BLOCK)
SOURCE = """
kernel f[T = f16, D = 32, S = 64](
    q: T[H, N, D], k: T[G, N, D], v: T[G, N, D], blocks: i32[H, R, L], chosen: bool[H, R, R],
) -> (o: T[H, N, D]):
    for h, rows in parallel(H, tiles(N, size=S)):
        r, g = rows.start // S, h // (H // G)
        acc, softmax = zeros(rows, D), online_softmax(rows)
{loop}
        o[h, rows, :] = T({result})
"""
SCORES = "s = where(cols.T <= rows + 70, dot(q[h, rows, :], k[g, cols, :].T) * 0.2, -inf)"
WEIGHTS = {"softmax": "w, acc = softmax.step(s, acc)", "sigmoid": "w = sigmoid(s)"}
# The lines around a block's work. One that ends in a colon holds the rest.
LISTED = ["for i in range(L):", "j = blocks[h, r, i]"]
LOOPS = {
    "span": [*LISTED, "if j >= 0:", "cols = tile(j * S, N, size=S)"],
    "padding that counts": [*LISTED, "cols = tile(j * S, N, size=S)"],
    "whole blocks": [*LISTED, "cols = tile(j * S, (j + 1) * S, size=S)"],
    "up to the row": [*LISTED, "if j >= 0:", "cols = tile(j * S, rows.stop, size=S)"],
    "inner loop": [*LISTED, "if j >= 0:", "for cols in tiles(j * S, minimum(j * S + S, N)):"],
    "branch": ["for cols in tiles(N, size=S):", "if chosen[h, r, cols.start // S]:"],
}


def write(loop, weights="softmax"):
    text, depth = "", 2
    for line in [*LOOPS[loop], SCORES, WEIGHTS[weights], "acc += dot(T(w), v[g, cols, :])"]:
        text += "    " * depth + line + "\n"
        depth += line.endswith(":")
    result = "softmax.normalize(acc)" if weights == "softmax" else "acc"
    return SOURCE.format(loop=text.rstrip(), result=result)


def draw_lists(device):
    """With repeats, padding and blocks beyond the end. Nobody lists block 3."""
    choices = torch.tensor([-1, 0, 1, 1, 2, 4, BLOCKS + 3])
    blocks = choices[torch.randint(len(choices), (4, BLOCKS, 4))].to(device)
    blocks[:, :, 0] = 0
    return blocks.int(), (blocks[..., None] == torch.arange(BLOCKS, device=device)).any(2)


def formula(loop, weights, blocks, q, k, v):
    """Each row of blocks attends to the keys that it lists, as often as it lists them."""
    k, v = (x.repeat_interleave(len(q) // len(k), 0) for x in (k, v))
    i = torch.arange(N, device=q.device)[:, None]
    j = torch.arange(-BLOCK, (BLOCKS + 4) * BLOCK, device=q.device)
    k, v = (torch.nn.functional.pad(x, (0, 0, BLOCK, len(j) - BLOCK - N)) for x in (k, v))
    times = (blocks[:, i[:, 0] // BLOCK, :, None] == j // BLOCK).sum(2)
    exists = {
        "padding that counts": j < N,
        "whole blocks": j == j,
        "up to the row": (j >= 0) & (j < (i // BLOCK * BLOCK + BLOCK).clamp(max=N)),
    }.get(loop, (j >= 0) & (j < N))
    times = (times.clamp(max=1) if loop == "branch" else times) * exists * (j <= i + 70)
    s = q @ k.mT * 0.2
    if weights == "sigmoid":
        return (s.sigmoid() * times).to(v.dtype) @ v
    return (s.double() + times.double().log()).softmax(-1).to(v.dtype) @ v


def check(device, loop, weights="softmax", width=32, groups=4, **options):
    blocks, chosen = draw_lists(device)
    kernel = attn.compile(write(loop, weights), **options)
    assert_gradients(
        lambda *qkv: kernel(*qkv, blocks, chosen),
        functools.partial(formula, loop, weights, blocks),
        *[normal(heads, N, width, device=device) for heads in (4, groups, groups)],
    )


@pytest.mark.parametrize("loop", LOOPS)
def test_each_way_to_write_it(device, loop):
    check(device, loop)


def test_terms_without_a_softmax(device):
    check(device, "span", "sigmoid")


def test_grouped_wide_heads(device):
    check(device, "span", width=256, groups=2)


def test_bits_that_repeat(device):
    check(device, "inner loop", groups=2, deterministic=True)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_block_that_nobody_lists_is_not_read(device, deterministic):
    q, k, v = (normal(1, 2, 600, 64, device=device) for _ in range(3))
    blocks = torch.tensor([[0, 4, 4], [1, 0, 2], [4, 1, 2], [2, 2, 2], [1, 4, 2]], device=device)
    counts = torch.tensor([3, 2, 2, 0, 2], device=device)
    kernel = attn.load(EXAMPLES / "block_sparse.attn", deterministic=deterministic)
    lists = counts.int().repeat(2, 1), blocks.int().repeat(2, 1, 1)
    weights = []
    expected = differentiate(lambda *x: kernel(*x, *lists), (q, k, v), weights)
    k[:, :, 256:512] = v[:, :, 256:512] = q[:, :, 384:512] = math.nan
    actual = differentiate(lambda *x: kernel(*x, *lists), (q, k, v), weights)
    torch.testing.assert_close(actual, expected)
    assert expected[1][:, :, 512:].any()
    assert not expected[1][:, :, 256:512].any()


@pytest.mark.parametrize("loop", LOOPS)
def test_one_iteration_owns_each_block_of_keys(tmp_path, loop):
    (tmp_path / "f.attn").write_text(write(loop))
    arguments = [tmp_path / "f.attn", "--grad", "-DD=128", "-DS=128"]
    assert "attn.kernel @f_d_k_d_v" in tool("translate", *arguments)


def test_a_list_for_each_token_gets_no_table():
    assert "attn_listed" not in tool("translate", EXAMPLES / "selected_blocks.attn", "--grad")
