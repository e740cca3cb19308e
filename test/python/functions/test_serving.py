"""Masks beside other options, caches that grow, and mixed steps."""

import math

import attn
import pytest
import torch
from attn._core import native
from support import (
    assert_attention,
    assert_gradients,
    dense,
    distances,
    normal,
    rotated,
    scores_of,
    tool,
    weigh,
)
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


@pytest.mark.parametrize("count", [1, 40])
def test_append_and_rotate_rows_of_any_width(device, count):
    cache, new = normal(1, 2, 64, 20, device=device), normal(1, 2, count, 20, device=device)
    lengths, rotary = integers([45], device), make_angles(device, 64, 10)
    expected, out = cache.clone(), torch.empty_like(new)
    expected[0, :, 45 - count : 45] = rotated(new[0], *[x[45 - count : 45] for x in rotary], False)
    attn.append(cache, new, lengths, rotary=rotary)
    attn.rotate(new, lengths, rotary, out=out)
    torch.testing.assert_close(cache, expected)
    torch.testing.assert_close(out, expected[:, :, 45 - count : 45])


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


def make_step(device, counts, lengths, heads, groups=2, widths=(64, 64), dtype=BF16):
    """Packed queries, a paged cache with its options, and each sequence's own operands."""
    k, v = [normal(len(counts), groups, 320, width, dtype=dtype, device=device) for width in widths]
    q = normal(sum(counts), heads, widths[0], dtype=dtype, device=device)
    order = torch.randperm(len(counts) * 20, device=device)
    pages = [paginate(x.view(torch.uint8), 16, order).view(dtype) for x in (k, v)]
    cache = {"lengths": integers(lengths, device), "page_table": order.view(-1, 20).int()}
    own = [
        (x.transpose(0, 1), k[b, :, : lengths[b]], v[b, :, : lengths[b]])
        for b, x in enumerate(q.split(counts))
    ]
    return (q, *pages, integers([0, *counts], device).cumsum(0).int()), cache, own


def split_results(result, counts):
    o, lse = result
    return zip([x.transpose(0, 1) for x in o.split(counts)], lse.split(counts, 1), strict=True)


@pytest.mark.parametrize(
    ("heads", "counts", "window", "size"),
    [
        (2, [2, 1, 0, 16, 17, 5], (None, None), None),
        (6, [2, 2, 2], (40, 1), None),
        # Their tokens divide evenly, as if each had three.
        (8, [1, 9, 0, 2], (None, None), None),
        (24, [3, 16, 1, 11], (40, 0), 128),
    ],
)
def test_sequences_of_few_queries(device, heads, counts, window, size):
    lengths = [320, 77, 5, 200, 17, 3][: len(counts)]
    operands, cache, own = make_step(device, counts, lengths, heads)
    slopes = torch.rand(heads, device=device) / 8
    options = {"causal": window[1] is None, "window": window, "alibi": slopes, "split_size": size}
    result = attn.attention_varlen(*operands, **cache, **options, return_lse=True)
    for ours, (q, k, v) in zip(split_results(result, counts), own, strict=True):
        far = distances(q, k)
        visible = (far >= -(window[1] or 0)) & (far <= (window[0] or 320))

        def edit(s, far=far):
            return (s - slopes[:, None, None] * far.abs()).to(s.dtype)

        assert_attention(ours, q, k, v, visible=visible, edit=edit)


def test_few_latent_queries(device):
    (q, k, _, offsets), cache, own = make_step(device, [2, 1, 5], [300, 64, 130], 16, 1, (576, 16))
    options = {"causal": True, "return_lse": True}
    result = attn.attention_varlen(q, k, k[..., :512], offsets, **cache, **options)
    for ours, (q, k, _) in zip(split_results(result, [2, 1, 5]), own, strict=True):
        assert_attention(ours, q, k, k[..., :512], visible=distances(q, k) >= 0)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_few_fp8_queries_are_as_exact_as_wider_ones(device, dtype):
    operands, cache, own = make_step(device, [1, 4], [300, 200], 8, dtype=dtype)
    result = attn.attention_varlen(*operands, **cache, causal=True, return_lse=True)
    for ours, narrow in zip(split_results(result, [1, 4]), own, strict=True):
        wide = [x.bfloat16() for x in narrow]
        assert_attention(ours, *wide, visible=distances(*wide[:2]) >= 0)
        alone = attn.decode(*[x[None] for x in narrow], fast_accumulation=True)[0]
        assert_attention(alone, *wide, visible=distances(*wide[:2]) >= 0)


@pytest.mark.parametrize("heads", [6, 8, 24])
def test_an_fp8_step_is_shared_out_among_tiles(device, heads):
    """The counts lie on both sides of the short tile's limit, beside a prefill."""
    counts, lengths = [1, 2, 4, 5, 0, 6, 16, 100], [300, 2, 90, 140, 9, 320, 77, 200]
    (q, k, v, offsets), cache, own = make_step(device, counts, lengths, heads)
    k, v = [x.to(torch.float8_e4m3fn) for x in (k, v)]
    options = {"causal": True, "return_lse": True, "out": torch.full_like(q, math.nan)}
    result = attn.attention_varlen(q, k, v, offsets, **cache, **options)
    for ours, (q, *narrow) in zip(split_results(result, counts), own, strict=True):
        k, v = [x.to(torch.float8_e4m3fn).to(BF16) for x in narrow]
        assert_attention(ours, q, k, v, visible=distances(q, k) >= 0)


@pytest.mark.parametrize("is_cached", [True, False])
def test_a_tree_of_drafts(device, is_cached):
    counts, lengths = [7, 1, 40, 3], [300, 90, 140, 3]
    (q, *caches, offsets), cache, own = make_step(device, counts, lengths, 4)
    tree = torch.rand(sum(counts), 20, device=device) < 0.5
    if not is_cached:
        caches = [torch.cat([x[i].transpose(0, 1) for x in own]) for i in (1, 2)]
        cache = {"cu_seqlens_k": integers([0, *lengths], device).cumsum(0)}
    options = {"causal": True, "mask": tree, "return_lse": True}
    result = attn.attention_varlen(q, *caches, offsets, **cache, **options)
    for ours, rows, x in zip(split_results(result, counts), tree.split(counts), own, strict=True):
        visible = distances(*x[:2]) >= 0
        new = visible[:, -len(rows) :][:, :20]
        new &= rows[:, : new.shape[1]]
        assert_attention(ours, *x, visible=visible)


def test_a_fixed_split_keeps_bits_apart_from_the_batch(device):
    (q, k, v, offsets), cache, _ = make_step(device, [3, 1, 30, 2], [320, 300, 100, 200], 8)
    options = {"causal": True, "split_size": 64}
    whole = attn.attention_varlen(q, k, v, offsets, **cache, **options)
    for b in (0, 1):
        rows, own = slice(*offsets[b : b + 2].tolist()), {x: cache[x][b : b + 1] for x in cache}
        alone = attn.attention_varlen(
            q[rows], k, v, offsets[b : b + 2] - rows.start, **own, **options
        )
        assert torch.equal(alone, whole[rows])


@pytest.mark.parametrize("most", ["False", "True"])
def test_the_kernel_for_few_queries_is_split_with_any_options(most):
    names = [
        "left",
        "right",
        "softcap",
        "chunk",
        "alibi",
        "sinks",
        "starts",
        "page_table",
        "k_scale",
        "tree",
    ]
    given = [f"-D{name}=True" for name in names]
    for size in (0, 512):
        flags = "--kernel=few", f"-Dmost={most}", "-DPAGE=16", f"-DSPLIT={size}", *given
        source = native.PACKAGE / "kernels" / "decode.attn"
        assert "unsplit" not in tool("translate", source, "--emit=nvvm", *flags, with_messages=True)


def test_long_offsets_and_narrow_sinks(device):
    operands, cache, _ = make_step(device, [1, 3, 40], [300, 90, 140], 4)
    sinks = normal(4, dtype=BF16, device=device)
    expected = attn.attention_varlen(*operands, **cache, sinks=sinks.float())
    longer = {name: x.long() for name, x in cache.items()}
    o = attn.attention_varlen(*operands[:3], operands[3].long(), **longer, sinks=sinks)
    assert torch.equal(o, expected)


def test_narrow_sinks_learn(place):
    def formula(q, k, v, sinks):
        scores = torch.cat([scores_of(q, k), sinks[:, None, None].expand(1, -1, 50, 1)], -1)
        return weigh(scores.softmax(-1)[..., :-1], v)

    tensors = *normal(3, 1, 4, 50, 64, device=place), normal(4, device=place)
    assert_gradients(lambda *x: attn.attention(*x[:3], sinks=x[3]), formula, *tensors)
