"""Masks beside other options, caches that grow, and mixed steps."""

import math

import attn
import pytest
import torch
from support import assert_attention, assert_gradients, dense, distances, normal, rotated
from test_decode import BF16, check_each, integers, make_cache, paginate


@pytest.mark.parametrize("function", [attn.attention, attn.decode])
@pytest.mark.parametrize("outer", [(), (5,), (2, 1, 1), (4, 5), (2, 4, 1), (2, 4, 5)])
def test_a_mask_and_a_bias_go_with_other_options(device, function, outer):
    q, k, v = normal(2, 4, 5, 64, device=device), *normal(2, 2, 2, 300, 64, device=device)
    mask, bias = (torch.rand(*outer, 300) < 0.7).to(device), normal(*outer, 300, device=device)
    slopes, scales = torch.rand(2, 2, 4, device=device) / 8
    options = {"causal": True, "window": (200, None), "softcap": 2.0, "return_lse": True}
    result = function(q, k, v, mask=mask, bias=bias, alibi=slopes, scale=scales, **options)
    far = distances(q, k)

    def edit(s):
        capped = 2 * (s * scales[..., None, None] / 2).tanh()
        return (capped - slopes[..., None, None] * far + bias).to(s.dtype)

    assert_attention(result, q, k, v, scale=1, edit=edit, visible=mask & (far >= 0) & (far <= 200))


def test_a_bias_learns_beside_a_padding_mask(device):
    keep = (torch.arange(200) >= torch.tensor([[0], [140]]))[:, None, None].to(device)
    q, k, v = normal(3, 2, 2, 200, 64, device=device)
    assert_gradients(
        lambda q, k, v, bias: attn.attention(q, k, v, mask=keep, bias=bias),
        lambda q, k, v, bias: dense(q, k, v, visible=keep, edit=lambda s: s + bias)[0],
        *(q, k, v, normal(2, 200, 200, device=device)),
    )


@pytest.mark.parametrize("function", [attn.attention, attn.decode])
def test_left_padding_and_batch_indices(device, function):
    starts, lengths, order = [0, 133, 7], [400, 390, 7], [2, 0, 1]
    k, v, given = make_cache(device, lengths, 400)
    k[1, :, :133] = v[1, :, :133] = k[2] = v[2] = math.nan
    q, indices = normal(3, 4, 2, 64, dtype=BF16, device=device), integers(order, device)
    options = {"lengths": given, "starts": integers(starts, device), "batch_indices": indices}
    caches = [x[indices.argsort()] for x in (k, v)]
    result = function(q, *caches, causal=True, return_lse=True, **options)
    k, v = [torch.stack([x[b].roll(-starts[b], 1) for b in range(3)]) for x in (k, v)]
    check_each(result, q, k, v, [400, 257, 0])


@pytest.mark.parametrize(("page", "left"), [(16, None), (None, 100)])
def test_a_mixed_step(device, page, left):
    counts, lengths = [1, 200, 0, 1, 3, 1], [700, 330, 50, 1, 140, 257]
    k, v, given = make_cache(device, lengths, 704)
    offsets = integers([0, *counts], device).cumsum(0).int()
    q, caches, table = normal(208, 8, 64, dtype=BF16, device=device), (k, v), None
    if page:
        order = torch.randperm(6 * 704 // page, device=device)
        caches, table = [paginate(x, page, order) for x in caches], order.view(6, -1).int()
    out = torch.full_like(q, 7)
    options = {"causal": True, "window": (left, None), "return_lse": True, "out": out}
    o, lse = attn.attention_varlen(q, *caches, offsets, lengths=given, page_table=table, **options)
    assert o is out and (out[206:] == 7).all()
    for b, length in enumerate(lengths):
        rows = slice(*offsets[b : b + 2].tolist())
        own = q[rows].transpose(0, 1), k[b, :, :length], v[b, :, :length]
        far = distances(*own[:2])
        visible = (far >= 0) & (far <= (left or length))
        assert_attention((o[rows].transpose(0, 1), lse[:, rows]), *own, visible=visible)


def test_a_mixed_step_has_gradients(place):
    offsets, lengths = integers([0, 1, 40], place), integers([60, 60], place)

    def formula(q, k, v):
        parts = [(x.transpose(0, 1), k[b], v[b]) for b, x in enumerate(q.split([1, 39]))]
        return torch.cat([dense(*x)[0].transpose(0, 1) for x in parts])

    assert_gradients(
        lambda q, k, v: attn.attention_varlen(q, k, v, offsets, lengths=lengths),
        formula,
        *(normal(40, 2, 64, device=place), *normal(2, 2, 2, 60, 64, device=place)),
    )


def make_angles(device, positions, pairs):
    angles = torch.rand(positions, pairs, device=device) * 6
    return angles.cos(), angles.sin()


@pytest.mark.parametrize("counts", [[1, 1, 1], [70, 70, 70], [0, 100, 1]], ids=str)
@pytest.mark.parametrize(
    ("page", "pairs", "interleaved"), [(0, 40, False), (16, 24, True), (3, 0, 0)]
)
def test_append_and_rotate(device, counts, page, pairs, interleaved):
    """The second sequence outgrows its room."""
    lengths, room, is_packed = [80, 150, 71], 144, len(set(counts)) > 1
    expected = normal(3, 2, room, 80, device=device)
    parts = [normal(2, count, 80, device=device) for count in counts]
    new = torch.cat(parts, 1).transpose(0, 1) if is_packed else torch.stack(parts)
    options = (
        {"rotary": make_angles(device, 150, pairs), "interleaved": interleaved} if pairs else {}
    )
    if is_packed:
        options["cu_seqlens"] = integers([0, *counts], device).cumsum(0).int()
    order = torch.randperm(3 * room // page if page else 3, device=device)

    def store(cache):
        return paginate(cache, page, order) if page else cache[order.argsort()]

    cache, given = store(expected), integers(lengths, device)
    place = {"page_table": order.view(3, -1).int()} if page else {"batch_indices": order.int()}
    attn.append(cache, new, given, **options, **place)
    for b, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        if pairs:
            angles = [x[length - count : length] for x in options["rotary"]]
            parts[b] = rotated(parts[b], *angles, interleaved)
        expected[b, :, length - count : length] = parts[b][:, : max(room - length + count, 0)]
    torch.testing.assert_close(cache, store(expected))
    if pairs:
        turned = torch.cat(parts, 1).transpose(0, 1) if is_packed else torch.stack(parts)
        torch.testing.assert_close(attn.rotate(new, given, **options), turned)


def test_append_to_an_fp8_cache(device):
    cache = torch.zeros(2, 2, 9, 64, device=device).to(torch.float8_e4m3fn)
    new, scales = (
        normal(2, 2, 1, 64, device=device),
        2 ** -torch.arange(4.0, device=device).view(2, 2),
    )
    attn.append(cache, new, integers([3, 3], device), scale=scales)
    expected = (new / scales[..., None, None]).to(cache.dtype)
    assert torch.equal(cache[:, :, 2:3].float(), expected.float())
    o = attn.decode(
        new,
        cache,
        cache,
        starts=integers([2, 2], device),
        lengths=integers([3, 3], device),
        v_scale=scales,
    )
    torch.testing.assert_close(o, (expected.float() * scales[..., None, None]).half())


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("function", [attn.attention, attn.decode, attn.custom_attention_forward])
def test_out(place, function, queries):
    q, k = normal(2, 4, queries, 64, device=place), normal(2, 2, 99, 64, device=place)
    out = torch.zeros(2, queries, 4, 64, dtype=q.dtype, device=place).transpose(1, 2)
    for _ in range(2):
        version = out.zero_()._version
        assert function(q, k, k, out=out) is out and out._version > version
        assert torch.equal(out, function(q, k, k))
    for wrong in (out[:1], out.float()):
        with pytest.raises(attn.Error, match="'out'"):
            function(q, k, k, out=wrong)


@pytest.mark.parametrize("width", [8, 512, 1500])
def test_merge_takes_each_kind_of_lse(device, width):
    parts, lses = normal(2, 9, 3, width, device=device), torch.randn(2, 9, 3, device=device)
    weights = lses.softmax(0)
    weights[:, 0], lses[0, 0] = torch.tensor([[0.0], [1.0]]), math.inf
    expected = (weights[..., None] * parts).sum(0).half()
    torch.testing.assert_close(attn.merge(parts, lses)[0], expected)
    o, lse = attn.merge(parts, lses.mT, out=(out := torch.empty_like(expected)))
    torch.testing.assert_close((out, lse[:, 1:]), (expected, lses[:, 1:].logsumexp(0).T))
    with pytest.raises(attn.Error, match="as many tokens as heads"):
        attn.merge(parts[:, :3], lses[:, :3])
    assert torch.equal(attn.merge(parts[:, :3], lses[:, :3], transposed=False)[0], o[:3])
    square = attn.merge(parts[:, :3], lses[:, :3].mT, transposed=True)[0]
    assert o is out and torch.equal(square, o[:3])
