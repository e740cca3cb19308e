"""What attn.flex_attention makes of a BlockMask."""

import math
import re

import attn
import pytest
import torch
from attn._integrations import flex_blocks, flex_source
from harness import emulating
from support import assert_attention, differentiate, normal
from torch.nn.attention import flex_attention as flex

pytestmark = pytest.mark.filterwarnings("ignore")


def causal(b, h, i, j):
    return j <= i


def one_block_each(blocks, size, device):
    """The queries of block r see the keys of `blocks[r]`."""
    indices = torch.tensor(blocks, dtype=torch.int32, device=device).view(1, 1, -1, 1)
    counts = torch.ones_like(indices[..., 0])
    return flex.BlockMask.from_kv_blocks(
        counts, indices.repeat(1, 1, 1, len(blocks)), BLOCK_SIZE=size
    )


def spread(blocks, size, device):
    positions = torch.arange(len(blocks) * size, device=device) // size
    return torch.tensor(blocks, device=device)[positions, None] == positions


def test_the_table_holds_the_lists(device):
    order = torch.rand(2, 3, 2, 150).argsort(-1)
    counts, full_counts = torch.randint(70, (2, 2, 3, 2))
    counts[0, 0], full_counts[0, 0] = torch.tensor([0, 80]), torch.tensor([70, 0])
    places = order.argsort(-1)
    expected = (places < counts[..., None]) + 2 * (149 - places < full_counts[..., None])
    lists = [x.int().to(device) for x in (counts, order, full_counts, order.flip(-1))]
    table = flex_blocks.build_table(flex.BlockMask.from_kv_blocks(*lists))
    assert torch.equal(table.cpu().long(), expected)


def test_lists_that_change_unseen(place):
    qkv, mask = normal(3, 1, 1, 256, 64, device=place), one_block_each([0, 0], 128, place)
    attn.flex_attention(*qkv, block_mask=mask)
    mask.kv_indices.data.fill_(1)
    o = attn.flex_attention(*qkv, block_mask=mask)
    assert_attention(o, *qkv, visible=spread([1, 1], 128, place))


@pytest.mark.gpu
def test_lists_that_a_graph_rewrites():
    qkv, mask = normal(3, 1, 1, 256, 64, device="cuda"), one_block_each([0, 0], 128, "cuda")
    attn.flex_attention(*qkv, block_mask=mask)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        mask.kv_indices.copy_(1 - mask.kv_indices)
        captured = attn.flex_attention(*qkv, block_mask=mask)
    for block in (1, 0, 1):
        graph.replay()
        for o in (captured, attn.flex_attention(*qkv, block_mask=mask)):
            assert_attention(o, *qkv, visible=spread([block] * 2, 128, "cuda"))


@pytest.mark.gpu
def test_a_mask_on_two_streams():
    qkv = normal(3, 1, 1, 256, 64, device="cuda")
    attn.flex_attention(*qkv, block_mask=one_block_each([0, 0], 128, "cuda"))
    mask, streams = one_block_each([1, 0], 128, "cuda"), [torch.cuda.Stream() for _ in range(2)]
    torch.cuda.synchronize()
    with torch.cuda.stream(streams[0]):
        torch.cuda._sleep(200_000_000)
        late = attn.flex_attention(*qkv, block_mask=mask)
    with torch.cuda.stream(streams[1]):
        early = attn.flex_attention(*qkv, block_mask=mask)
    torch.cuda.synchronize()
    for o in (early, late):
        assert_attention(o, *qkv, visible=spread([1, 0], 128, "cuda"))


@pytest.mark.parametrize(
    ("size", "width"), [(128, 64), (128, 128), (128, 256), (64, 64), (32, 128), (48, 64)]
)
def test_nan_in_blocks_that_are_not_listed(device, size, width):
    blocks = [0, 2, 2]
    mask, clean = (
        one_block_each(blocks, size, device),
        normal(3, 1, 1, 3 * size, width, device=device),
    )
    spoiled, weights = clean.clone(), []
    spoiled[1:, :, :, size : 2 * size] = math.nan

    def attend(q, k, v):
        return attn.flex_attention(q, k, v, block_mask=mask)

    assert_attention(attend(*spoiled), *clean, visible=spread(blocks, size, device))
    gradients = [differentiate(attend, x, weights) for x in (spoiled, clean)]
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=2e-3)
    # A block that others list does not reach the queries that do not.
    spoiled[1:, :, :, 2 * size :] = math.nan
    assert torch.equal(attend(*spoiled)[:, :, :size], attend(*clean)[:, :, :size])


@pytest.mark.parametrize(
    ("dtype", "keys", "values"),
    [(torch.half, 80, 80), (torch.half, 128, 64), (torch.half, 192, 128), (torch.float, 8, 8)],
)
def test_the_compilers_own_tiles_divide_the_blocks(dtype, keys, values):
    q, v = [torch.empty(1, 1, 256, size, dtype=dtype, device="meta") for size in (keys, values)]
    table = flex_blocks.build_table(one_block_each([0, 1], 128, "cpu"))
    blocks = flex_source.find_blocks(table, (128, 128), q, v)
    text = flex_source.find_kernel(None, causal, blocks, False, None, False).kernel.explain(q, q, v)
    assert re.search("consumers=[12],block=(16|32|64|128),", text) and "(skipped)" in text


@pytest.mark.emulator
def test_tiny_blocks_are_said_to_be_slow():
    qkv, blocks = normal(3, 1, 1, 24, 16), [2, 0, 1]
    with emulating(), pytest.warns(UserWarning, match="blocks of 8 x 8"):
        o = attn.flex_attention(*qkv, block_mask=one_block_each(blocks, 8, "cpu"))
    assert_attention(o, *qkv, visible=spread(blocks, 8, "cpu"))


def test_a_mask_for_a_larger_batch(place):
    def shifted(b, h, i, j):
        return j <= i + 100 * b - 50 * h

    qkv, mask = (
        normal(3, 2, 2, 200, 64, device=place),
        flex.create_block_mask(shifted, 5, 3, 200, 200, place),
    )
    visible = flex.create_mask(shifted, 2, 2, 200, 200, place)
    assert_attention(attn.flex_attention(*qkv, block_mask=mask), *qkv, visible=visible)
    with pytest.raises(attn.Error, match="'block_mask' was made for"):
        attn.flex_attention(*qkv.repeat(1, 3, 1, 1, 1), block_mask=mask)


@pytest.mark.parametrize("length", [256, 200])
def test_an_adjusted_mask(place, length):
    mask = flex.create_block_mask(causal, None, None, 640, 640, place)._adjust(length, length)
    qkv, visible = normal(3, 1, 2, length, 64, device=place), torch.ones(length, length).tril() > 0
    assert_attention(attn.flex_attention(*qkv, block_mask=mask), *qkv, visible=visible.to(place))


def test_a_sliced_mask_needs_its_function_back():
    qkv, mask = normal(3, 1, 1, 128, 16), flex.create_block_mask(causal, 2, 1, 128, 128, "cpu")[0]
    with pytest.raises(attn.Error, match="'block_mask' has no mask_mod"):
        attn.flex_attention(*qkv, block_mask=mask)
    mask.mask_mod = causal
    visible = torch.ones(128, 128).tril() > 0
    assert_attention(attn.flex_attention(*qkv, block_mask=mask), *qkv, visible=visible)
