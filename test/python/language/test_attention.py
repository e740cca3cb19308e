"""The promises of docs/language.md, on examples/attention.attn."""

import math

import attn
import pytest
import torch
from harness import on_blocks
from support import ATTENTION, AWKWARD_LENGTHS, assert_attention, dense, distances, normal

BF16 = torch.bfloat16


def run(q, k, v, causal=True, schedule=None, **scale):
    """Runs on outputs full of NaN, and checks that nothing around them changes."""
    b, h, m, d = q.shape
    padded_o = torch.full((b, h, m + 2, d + 16), math.nan, dtype=q.dtype, device=q.device)
    padded_lse = torch.full((b, h, m + 2), math.nan, device=q.device)
    o, lse = padded_o[:, :, 1:-1, 8:-8], padded_lse[:, :, 1:-1]
    attn.load(ATTENTION, schedule=schedule)(q, k, v, o=o, lse=lse, CAUSAL=causal, **scale)
    result = o.clone(), lse.clone()
    o.fill_(math.nan)
    lse.fill_(math.nan)
    assert padded_o.isnan().all() and padded_lse.isnan().all()
    return result


def check(q, k, v, causal=True, schedule=None, **scale):
    visible = distances(q, k) >= 0 if causal else None
    assert_attention(run(q, k, v, causal, schedule, **scale), q, k, v, visible=visible, **scale)


def inputs(device, m, n, d=64, dtype=BF16, batch=1, heads=1, groups=None):
    groups = groups or heads
    return [
        normal(batch, count, length, d, dtype=dtype, device=device)
        for count, length in ((heads, m), (groups, n), (groups, n))
    ]


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    ("dtype", "d"),
    [(torch.half, 64), (torch.half, 128), (torch.half, 256), (BF16, 64), (BF16, 128), (BF16, 256)],
)
def test_awkward_lengths(device, dtype, d, causal):
    is_quick = device == "cuda" or (causal and dtype == torch.half and d == 64)
    for m, n in AWKWARD_LENGTHS if is_quick else AWKWARD_LENGTHS[:-1]:
        check(*inputs(device, m, n, d, dtype), causal)


@pytest.mark.parametrize("d", [8, 16, 24, 40, 80, 96, 136, 200])
def test_head_dimensions(device, d):
    check(*inputs(device, 150, 333, d, torch.half, heads=2))


def test_f32(device):
    check(*inputs(device, 150, 333, 64, torch.float32))


@pytest.mark.parametrize("causal", [True, False])
def test_absolute_error(device, causal):
    for n in (64, 256, 1024, 4096) if device == "cuda" else (64, 256):
        q, k, v = inputs(device, n, n, 64, torch.half, batch=2, heads=4)
        exact, _ = dense(
            q.double(), k.double(), v.double(), distances(q, k) >= 0 if causal else None
        )
        torch.testing.assert_close(run(q, k, v, causal)[0].double(), exact, atol=1e-3, rtol=2**-10)


def test_grouped_heads_in_any_stride_order(device):
    q, k, v = inputs(device, 70, 200, batch=2, heads=6, groups=2)
    plain = run(q, k, v)
    assert_attention(plain, q, k, v, visible=distances(q, k) >= 0)
    for order in [(0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0), (0, 1, 2)]:
        back = [order.index(axis) for axis in range(3)]
        stored = [x.permute(*order, 3).contiguous().permute(*back, 3) for x in (q, k, v)]
        assert all(map(torch.equal, run(*stored), plain))


@pytest.mark.parametrize(
    "schedule",
    [
        "stages=2",
        "stages=3",
        "stages=1,tile_stages=1",
        "rotate=0",
        "consumers=1,store_cols=0",
        "consumers=2,overlap=1,ping_pong=0,block=48",
        "skip=0,guard=0",
    ],
)
def test_many_tiles_on_one_block(device, schedule):
    kernel = attn.load(ATTENTION, schedule=schedule)
    # Under the causal mask, tiles have from no blocks up to more than any ring has stages.
    q, k, v = inputs(device, 1000, 640, heads=2)
    with on_blocks(1):
        assert_attention(kernel(q, k, v), q, k, v, visible=distances(q, k) >= 0)


@pytest.mark.parametrize("dtype", [torch.half, BF16])
@pytest.mark.parametrize("sharpness", [3, 8, 40])
def test_sharp_scores(device, dtype, sharpness):
    q, k, v = inputs(device, 200, 900, dtype=dtype)
    check(q * sharpness, k, v)


@pytest.mark.parametrize("rise", [10.3, 10.5, 20.7, 20.9, 100, 3000])
@pytest.mark.parametrize("dtype", [torch.half, BF16])
def test_scores_that_rise_by_about_the_headroom(device, dtype, rise):
    q, k, v = inputs(device, 40, 640, dtype=dtype)
    q.zero_()[..., ::2, 0] = 1
    k.zero_()[..., 0] = torch.arange(639, -1, -1, device=device) // 128 * rise
    check(q, k, v, causal=False, scale=1.0)


@pytest.mark.parametrize("highest", [-40, -5, 3])
def test_negative_scores_that_rise(device, highest):
    q, k, v = (normal(1, 1, n, 64, device=device) for n in (70, 768, 768))
    q[..., 0], k[..., 0] = 8, highest - 200
    # One key in each block stands out, and the last block to be visited has the highest.
    k[0, 0, 5::128, 0] = highest - 30 * torch.arange(6, device=device)
    check(q, k, v, causal=False, schedule="guard=0")
    check(q, k, v, causal=False)


def test_shortcuts_and_neighbours_never_change_bits(device):
    q, k, v = inputs(device, 64, 900, dtype=torch.half)
    q *= 6
    plain = run(q, k, v, False)
    assert all(map(torch.equal, run(q, k, v, False, "guard=0"), plain))
    q[..., 1::4, :] *= 1000
    q[..., 3::4, :] = math.nan
    assert torch.equal(run(q, k, v, False)[0][..., ::2, :], plain[0][..., ::2, :])


def test_a_sequence_does_not_depend_on_its_batch(device):
    q, k, v = inputs(device, 300, 300, batch=3)
    assert torch.equal(run(q, k, v)[0][1:2], run(q[1:2], k[1:2], v[1:2])[0])


def test_a_row_with_no_key(device):
    q, k, v = inputs(device, 2, 1)
    o, lse = run(q, k, v)
    assert (
        not o[0, 0, 0].any() and lse[0, 0, 0] == -math.inf and torch.equal(o[0, 0, 1], v[0, 0, 0])
    )


@pytest.mark.parametrize("keys", [1, 1000])
@pytest.mark.parametrize("size", [133120, 12000, 1e18])
def test_huge_scores(device, size, keys):
    q, k, v = inputs(device, 1, keys)
    o, lse = run(q.fill_(size), k.fill_(size), v, causal=False)
    torch.testing.assert_close(
        o.double(), v.double().mean(2, keepdim=True), atol=1e-3 * (keys > 1), rtol=0
    )
    assert lse.isfinite().all()


def test_hugely_negative_scores(device):
    q, k, v = inputs(device, 1, 1)
    o, lse = run(q.fill_(32), k.fill_(-32), v)
    assert torch.equal(o, v) and lse.item() == -8192


@pytest.mark.parametrize("scale", [0.0, -1.0, -1e-3, 1e-30, 50.0])
def test_any_scale(device, scale):
    check(*inputs(device, 200, 500), scale=scale)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("key", [0, 200, 499])
def test_a_bad_score_reaches_its_rows(device, poison, key):
    q, k, v = inputs(device, 500, 500)
    k[..., key, 0] = poison
    o, lse = run(q.abs() + 0.1, k, v)
    assert (
        o[..., key:, :].isnan().all()
        and lse[..., key:].isnan().all()
        and o[..., :key, :].isfinite().all()
    )


def test_memory_outside_the_inputs_is_ignored(device):
    q, k, v = inputs(device, 300, 300)
    compact = run(*[x[:, :, 10:147].contiguous() for x in (q, k, v)])
    for x in (q, k, v):
        x[:, :, :10] = x[:, :, 147:] = math.nan
    assert all(map(torch.equal, run(*[x[:, :, 10:147] for x in (q, k, v)]), compact))


def test_zero_sizes(device):
    o, lse = run(*inputs(device, 5, 0))
    assert not o.any() and (lse == -math.inf).all()
    assert run(*inputs(device, 0, 5))[0].shape == (1, 1, 0, 64)
    assert run(*inputs(device, 5, 5, batch=0))[0].shape == (0, 1, 5, 64)


def test_odd_strides(device):
    q, k, v = inputs(device, 33, 50, heads=2)
    plain = run(q, k, v)[0]
    assert torch.equal(run(q.as_strided(q.shape, (1, *q.stride()[1:])), k, v)[0], plain)
    wide = torch.cat([q, q[..., :1]], -1)[..., :64]
    shifted = torch.cat([k.flatten()[:1], k.flatten()])[1:].view(k.shape)
    assert torch.equal(run(wide, shifted, v.mT.contiguous().mT)[0], plain)
    for shared in (k[:, :1].expand_as(k), k[:, :, :1].expand_as(k)):
        assert torch.equal(run(q, shared, v)[0], run(q, shared.contiguous(), v)[0])


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    q, k, v = inputs("cuda", 130, 130, batch=5)
    storage = torch.empty(5 << 30, dtype=BF16, device="cuda")
    far = [storage[i << 20 :].as_strided(q.shape, (1 << 30, *q.stride()[1:])) for i in range(4)]
    for to, tensor in zip(far, (q, k, v), strict=False):
        to.copy_(tensor)
    assert torch.equal(attn.load(ATTENTION)(*far[:3], o=far[3])[0], run(q, k, v)[0])


@pytest.mark.gpu
def test_65536_heads():
    check(*inputs("cuda", 3, 5, heads=65536))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4, 32, 4096, 64), (2, 16, 8192, 128), (1, 8, 16384, 256)])
def test_headline_shapes(shape):
    q, k, v = (torch.randn(shape, dtype=torch.half, device="cuda") for _ in range(3))
    o = attn.custom_attention_forward(q, k, v)
    torch.testing.assert_close(
        o,
        torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True),
        atol=1e-2,
        rtol=0,
    )
    assert_attention(
        o[-1:, -1:], q[-1:, -1:], k[-1:, -1:], v[-1:, -1:], visible=distances(q, k) >= 0
    )
    assert all(torch.equal(attn.custom_attention_forward(q, k, v), o) for _ in range(20))
