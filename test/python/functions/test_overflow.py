"""What does not fit a cache, a tensor or a table never spoils what does."""

import attn
import pytest
import torch
from attn import flash
from support import assert_attention, distances, normal, rotated
from test_decode import integers, paginate
from test_serving import make_angles

ROOM = 48


def check_fitting(o, q, k, v, length, left=None, slopes=None):
    """The queries are the last of `length` tokens, of which the keys are the first."""
    far = distances(q, k) + (length - k.shape[-2])
    visible = (far >= 0) & (far <= (length if left is None else left))
    edit = (
        (lambda s: s) if slopes is None else lambda s: (s - slopes[:, None, None] * far).to(s.dtype)
    )
    assert_attention(o, q, k, v, visible=visible, edit=edit)


@pytest.mark.parametrize(("queries", "is_paged"), [(1, False), (5, True), (20, False)])
def test_queries_keep_their_positions(device, queries, is_paged):
    q, (k, v) = normal(3, 2, queries, 64, device=device), normal(2, 3, 2, ROOM, 64, device=device)
    lengths, slopes = [ROOM + 3, 30, ROOM + 200], torch.tensor([0.1, 0.3], device=device)
    order = torch.randperm(9, device=device)
    o = attn.decode(
        *(q, *[paginate(x, 16, order) if is_paged else x for x in (k, v)]),
        lengths=integers(lengths, device),
        page_table=order.view(3, 3).int() if is_paged else None,
        window=(9, None),
        alibi=slopes,
    )
    for b, length in enumerate(lengths):
        check_fitting(o[b], q[b], k[b, :, :length], v[b, :, :length], length, 9, slopes)


def test_a_mixed_step(device):
    q, (k, v) = normal(21, 2, 64, device=device), normal(2, 2, 2, ROOM, 64, device=device)
    lengths, offsets = integers([ROOM + 2, ROOM + 7], device), integers([0, 1, 21], device)
    o = attn.attention_varlen(q, k, v, offsets, lengths=lengths, causal=True, window=(9, None))
    for b, rows in enumerate([slice(1), slice(1, 21)]):
        own = [x[rows].transpose(0, 1) for x in (o, q)]
        check_fitting(*own, k[b], v[b], int(lengths[b]), 9)


def test_flash(place):
    (q, k, v), caches = (
        normal(3, 1, 4, 2, 16, device=place),
        normal(2, 1, ROOM, 2, 16, device=place),
    )
    o = flash.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=ROOM - 2, causal=True)
    assert torch.equal(caches[:, :, -2:], torch.stack([k, v])[:, :, :2])
    check_fitting(*[x.transpose(1, 2) for x in (o, q, *caches)], ROOM + 2)


@pytest.mark.parametrize("queries", [1, 6])
def test_offsets_beyond_the_tokens(device, queries):
    """The sequence has 9 queries on 30 keys, and the tensors hold only the first of each."""
    q, (k, v) = normal(queries, 2, 64, device=device), normal(2, 28, 2, 64, device=device)
    offsets, lengths = integers([0, 9], device), integers([30], device)
    own = [x.transpose(0, 1) for x in (q, k, v)]
    for o in (
        attn.attention_varlen(q, k, v, offsets, integers([0, 30], device), causal=True),
        attn.attention_varlen(q, own[1][None], own[2][None], offsets, lengths=lengths, causal=True),
    ):
        check_fitting(o.transpose(0, 1), *own, 21 + queries)
    angles, cache = make_angles(device, 30, 8), torch.zeros(1, 2, 30, 64, device=device).half()
    expected, rows = cache.clone(), slice(21, 21 + queries)
    expected[0, :, rows] = rotated(own[0], *[x[rows] for x in angles], False)
    attn.append(cache, q, lengths, cu_seqlens=offsets, rotary=angles)
    torch.testing.assert_close(cache, expected)
    turned = attn.rotate(q, lengths, angles, cu_seqlens=offsets)
    torch.testing.assert_close(turned.transpose(0, 1), expected[0, :, rows])


@pytest.mark.parametrize("is_paged", [False, True])
def test_a_short_rotary_table_is_refused(place, is_paged):
    new, lengths = normal(1, 2, 1, 16, device=place), integers([13], place)
    cache = normal(*((5, 2, 4, 16) if is_paged else (1, 2, 20, 16)), device=place)
    table, before = integers([[4, 3, 2, 1, 0]], place) if is_paged else None, cache.clone()
    cos, sin = make_angles(place, 19, 8)
    with pytest.raises(attn.Error, match="'rotary' has 19 positions, but needs the 20"):
        attn.append(cache, new, lengths, page_table=table, rotary=(cos, sin))
    x, keys = new.transpose(1, 2), cache.transpose(1, 2)
    values = keys.clone()
    with pytest.raises(attn.Error, match="'rotary_cos' has 19 positions"):
        flash.flash_attn_with_kvcache(x, keys, values, x, x, cos, sin, lengths, block_table=table)
    assert torch.equal(cache, before) and torch.equal(values, keys)


@pytest.mark.parametrize("tokens", [3, 20])
def test_a_token_beyond_the_angles_is_not_a_number(device, tokens):
    x, angles = normal(1, 2, tokens, 64, device=device), make_angles(device, 30, 8)
    o = attn.rotate(x, integers([32], device), angles)
    fitting = [table[32 - tokens :] for table in angles]
    torch.testing.assert_close(o[:, :, :-2], rotated(x[:, :, :-2], *fitting, False))
    assert o[:, :, -2:].isnan().all()
    with pytest.raises(attn.Error, match="'rotary' has 2 positions"):
        attn.rotate(x, integers([32], device), [table[:2] for table in angles])


@pytest.mark.parametrize("function", [attn.attention, attn.decode])
def test_narrow_matrices_on_pages(device, function):
    """One column stands for all keys. Otherwise a bias ends them, as a mask does."""
    q, (k, v) = normal(1, 2, 2, 64, device=device), normal(2, 1, 2, ROOM, 64, device=device)
    order = torch.arange(3, device=device)
    pages = [paginate(x, 16, order) for x in (k, v)]
    for width in (20, 1):
        seen = [x[:, :, : ROOM if width == 1 else width] for x in (k, v)]
        mask = torch.ones(1, 1, 1, width, dtype=torch.bool, device=device)
        for matrix in ({"mask": mask}, {"bias": mask.float()}):
            o = function(q, *pages, page_table=order.int()[None], causal=False, **matrix)
            assert_attention(o, q, *seen)
