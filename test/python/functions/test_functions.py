"""The functions that wrap shipped kernels."""

import itertools
import math

import attn
import pytest
import torch
from support import assert_accurate, assert_attention, dense, distances, normal, scores_of, weigh
from torch.nn.functional import scaled_dot_product_attention as torch_attention


def test_window_on_unequal_lengths(device):
    q, k, v = (
        normal(1, 8, 300, 64, device=device),
        *[normal(1, 2, 4096, 64, device=device) for _ in range(2)],
    )
    assert_attention(
        attn.attention(q, k, v, window=(333, None), return_lse=True),
        q,
        k,
        v,
        visible=distances(q, k) <= 333,
    )


def test_window_is_inclusive_and_cannot_overflow(device):
    q, k, v = (normal(1, 1, 200, 64, device=device) for _ in range(3))
    assert torch.equal(attn.attention(q, k, v, window=(0, 0)), v)
    assert_attention(attn.attention(q, k, v, window=(2**31 - 1, 2**40)), q, k, v)


def test_all_options_in_order(device):
    q, k, v = (
        normal(2, 4, 150, 64, device=device) * 3,
        normal(2, 2, 333, 64, device=device),
        normal(2, 2, 333, 32, device=device),
    )
    slopes, sinks = (
        torch.rand(4, device=device) / 9,
        torch.tensor([-math.inf, 0, 2, 30], device=device),
    )
    distance = distances(q, k)

    def formula(q, k, v):
        scores = (scores_of(q, k, 0.2) / 5).tanh() * 5 - (
            slopes[:, None, None] * distance.abs()
        ).to(q.dtype)
        scores = scores.masked_fill((distance > 100) | (distance < -20), -math.inf)
        scores = torch.cat([scores, sinks[:, None, None].expand(2, 4, 150, 1).to(q.dtype)], -1)
        return weigh(scores.softmax(-1)[..., :-1], v), scores.logsumexp(-1)

    o, lse = attn.attention(
        q, k, v, scale=0.2, window=(100, 20), softcap=5, alibi=slopes, sinks=sinks, return_lse=True
    )
    exact, exact_lse = formula(q.double(), k.double(), v.double())
    assert_accurate(o, exact, formula(q, k, v)[0])
    torch.testing.assert_close(lse.double(), exact_lse, atol=1e-3, rtol=1e-5)


def test_soft_cap_saturates(device):
    ones = torch.ones(1, 1, 1, 64, dtype=torch.half, device=device)
    assert attn.attention(ones, ones, ones, scale=3000 / 64, softcap=30, return_lse=True)[
        1
    ].item() == pytest.approx(30, abs=1e-4)


def test_where_the_diagonal_lies(device):
    q, k = (
        torch.zeros(1, 1, 2, 8, dtype=torch.half, device=device),
        normal(1, 1, 5, 8, device=device),
    )
    v = torch.eye(5, 8, dtype=torch.half, device=device)[None, None]
    assert (attn.attention(q, k, v, causal=True) > 0).sum(-1).flatten().tolist() == [4, 5]
    assert (attn.custom_attention_forward(q, k, v) > 0).sum(-1).flatten().tolist() == [1, 2]


@pytest.mark.parametrize("causal", [False, True])
def test_packed_sequences(device, causal):
    for q_offsets, k_offsets in [
        ([0, 5, 8], [0, 5, 8]),
        ([0, 0, 1, 1], [0, 3, 5, 9]),
        ([0, 200, 230, 700], [0, 300, 300, 555]),
    ]:
        q, k, v = (
            normal(q_offsets[-1], 4, 64, device=device),
            *[normal(k_offsets[-1], 2, 64, device=device) for _ in range(2)],
        )
        offsets = [
            torch.tensor(each, dtype=torch.int32, device=device) for each in (q_offsets, k_offsets)
        ]
        o, lse = attn.attention_varlen(q, k, v, *offsets, causal=causal, return_lse=True)
        for rows, keys in zip(
            itertools.pairwise(q_offsets), itertools.pairwise(k_offsets), strict=True
        ):
            rows, keys = slice(*rows), slice(*keys)
            own = [x.transpose(0, 1) for x in (q[rows], k[keys], v[keys])]
            assert_attention(
                (o[rows].transpose(0, 1), lse[:, rows]),
                *own,
                visible=distances(*own[:2]) >= 0 if causal else None,
            )
        # What follows a sequence never reaches it.
        q[q_offsets[1] :] = k[k_offsets[1] :] = v[k_offsets[1] :] = math.nan
        assert torch.equal(
            attn.attention_varlen(q, k, v, *offsets, causal=causal)[: q_offsets[1]],
            o[: q_offsets[1]],
        )


def test_merge(device):
    q, k, v = (normal(2, 2, 90, 64, device=device) for _ in range(3))
    parts = [
        attn.attention(q, k[:, :, keys], v[:, :, keys], return_lse=True)
        for keys in (slice(0), slice(31), slice(31, 90))
    ]
    o, lse = attn.merge(*zip(*parts, strict=True))
    torch.testing.assert_close(
        (o.double(), lse.double()), dense(q.double(), k.double(), v.double()), atol=1e-3, rtol=1e-3
    )
    o, lse = attn.merge(*zip(parts[0], parts[0], strict=True))
    assert not o.any() and (lse == -math.inf).all()


@pytest.mark.parametrize(
    ("query", "key", "mask", "options"),
    [
        ((30, 16), (50, 16), None, {"is_causal": True}),
        ((3, 30, 16), (1, 50, 16), (torch.bool, (30, 50)), {"scale": 0.3}),
        ((2, 4, 30, 16), (2, 2, 203, 16), (torch.bool, (2, 1, 1, 203)), {"enable_gqa": True}),
        ((2, 4, 30, 16), (1, 4, 50, 16), (torch.half, (4, 30, 1)), {}),
        ((2, 3, 2, 30, 16), (2, 1, 2, 50, 16), (torch.float32, (3, 1, 30, 50)), {}),
    ],
)
def test_pytorch_signature(device, query, key, mask, options):
    q, k, v = (
        normal(*query, device=device),
        normal(*key, device=device),
        normal(*key[:-1], 24, device=device),
    )
    if mask:
        values = normal(*mask[1], device=device)
        mask = values > -0.5 if mask[0] == torch.bool else values.to(mask[0])
    wide_mask = mask if mask is None or mask.dtype == torch.bool else mask.double()
    expected = torch_attention(q.double(), k.double(), v.double(), wide_mask, **options)
    torch.testing.assert_close(
        attn.scaled_dot_product_attention(q, k, v, mask, **options).double(),
        expected,
        atol=2e-3,
        rtol=2e-3,
    )


def test_dropout_follows_the_seed_and_keeps_the_mean(device):
    q = torch.zeros(2, 2, 128, 128, dtype=torch.half, device=device)
    v = torch.eye(128, dtype=torch.half, device=device).expand_as(q)
    first, second = (
        attn.scaled_dot_product_attention(q, q, v, dropout_p=0.25) * 128 for _ in range(2)
    )
    kept = first > 0
    assert kept.float().mean().item() == pytest.approx(
        0.75, abs=0.01
    ) and first.float().mean().item() == pytest.approx(1, abs=0.015)
    for other in (second > 0, kept.roll(1, -1), kept.roll(1, -2), kept.roll(1, -3)):
        assert (kept & other).float().mean().item() == pytest.approx(0.75**2, abs=0.012)
    torch.manual_seed(0)
    assert torch.equal(attn.scaled_dot_product_attention(q, q, v, dropout_p=0.25) * 128, first)
    assert not attn.scaled_dot_product_attention(q, q, v, dropout_p=1.0).any()
