"""8-bit floats as elements, and dots on the 8-bit tensor cores."""

import math
import re
import sys

import attn
import pytest
import torch
from attn._functions import shipped
from harness import has_fp8, is_emulating, runs_hopper
from support import AWKWARD_LENGTHS, assert_accurate, dense, dense_fp8, distances, normal

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def check(result, q, k, v, visible=None):
    exact, exact_lse = dense(q.double(), k.double(), v.double(), visible)
    assert result[0].dtype == torch.bfloat16
    assert_accurate(result[0], exact, dense_fp8(q, k, v, visible))
    # The 8-bit tensor cores keep 13 bits of a score.
    torch.testing.assert_close(result[1].double(), exact_lse, atol=4e-3, rtol=1e-3)


def inputs(device, m, n, d=64, dtype=E4M3, heads=2):
    return [normal(1, heads, length, d, dtype=dtype, device=device) for length in (m, n, n)]


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_casts_round_as_pytorch_does_but_saturate(device, dtype):
    kernel = attn.compile("""
kernel casts[T, C](x: f32[N, C], codes: T[N, C]) -> (narrow: T[N, C], wide: f32[N, C], flipped: T[C, N]):
    for rows in parallel(tiles(N)):
        narrow[rows, :], wide[rows, :], flipped[:, rows] = T(x[rows, :]), codes[rows, :], T(x[rows, :]).T
""")
    largest = torch.finfo(dtype).max
    codes = (
        torch.arange(256, dtype=torch.uint8)
        .view(dtype)
        .float()
        .nan_to_num(math.nan, largest, -largest)
    )
    for cols in (32, 21):
        values = torch.cat([codes, (codes + codes.roll(1)) / 2, codes * 1.03, codes * 1e6])[
            : 1024 // cols * cols
        ].view(-1, cols)
        expected = values.clamp(-largest, largest).to(dtype)
        results = kernel(values.to(device), expected.to(device))
        for result in (results[0], results[1], results[2].T):
            torch.testing.assert_close(
                result.cpu().float(), expected.float(), atol=0, rtol=0, equal_nan=True
            )


@pytest.mark.parametrize(("m", "k", "n"), [(192, 64, 48), (128, 160, 272), (5, 48, 7)])
@pytest.mark.parametrize(
    "product",
    [
        "dot(x[:, :], y[:, :])",
        "dot(x[:, :], t[:, :].T)",
        "dot(e4m3(x[:, :] * 1), t[:, :].T)",
        "dot(f16(x[:, :]), f16(t[:, :].T))",
    ],
)
def test_dot_operands(device, product, m, k, n):
    kernel = attn.compile(f"""
kernel product[M, K, N](x: e4m3[M, K], y: e5m2[K, N], t: e5m2[N, K]) -> (z: f32[M, N]):
    for _ in parallel(1):
        z[:, :] = {product}
""")
    x, y = normal(m, k, dtype=E4M3, device=device), normal(k, n, dtype=E5M2, device=device)
    torch.testing.assert_close(
        kernel(x, y, y.T.contiguous()), x.float() @ y.float(), atol=0.15, rtol=2e-3
    )


@pytest.mark.parametrize(("dtype", "d"), [(E4M3, 128), (E5M2, 16), (E4M3, 256)])
def test_awkward_lengths(device, dtype, d):
    for m, n in AWKWARD_LENGTHS if device == "cuda" else AWKWARD_LENGTHS[:-3]:
        q, k, v = inputs(device, m, n, d, dtype)
        check(attn.attention(q, k, v, causal=True, return_lse=True), q, k, v, distances(q, k) >= 0)


@pytest.mark.parametrize("d", [32, 48, 64, 80, 96, 112, 144, 176, 192, 240])
def test_head_dimensions(device, d):
    q, k, v = inputs(device, 150, 333, d)
    check(attn.attention(q, k, v, return_lse=True), q, k, v)


# The weights of narrow values are f16, and those of wide ones e4m3.
both_kinds_of_weights = pytest.mark.parametrize("d", [64, 144])


@both_kinds_of_weights
def test_a_long_sum_is_kept_in_f32(device, d):
    q, k, v = inputs(device, 1, 131072 if device == "cuda" else 40000, d, heads=1)
    o = attn.attention(torch.zeros_like(q), k, torch.ones_like(v))
    assert (o == 1).all()


@both_kinds_of_weights
def test_values_with_an_offset(device, d):
    q, k, v = inputs(device, 64, 4000, d, heads=1)
    v = (v.float() + 3).to(E4M3)
    check(attn.attention(q, k, v, return_lse=True), q, k, v)


@pytest.mark.parametrize("d", [64, 128])
def test_narrow_values_get_fine_weights(device, d):
    q, k, v = inputs(device, 100, 500, d)
    exact = dense(q.double(), k.double(), v.double())[0]
    assert (attn.attention(q, k, v) - exact).norm() < 0.003 * exact.norm()


@pytest.mark.parametrize("d", [80, 128, 256])
def test_fast_accumulation(device, d):
    for m, n in [(1, 1), (300, 333), (640, 128)]:
        q, k, v = inputs(device, m, n, d)
        result = attn.attention(q, k, v, causal=True, return_lse=True, fast_accumulation=True)
        check(result, q, k, v, distances(q, k) >= 0)


def test_fast_accumulation_in_the_other_functions(device):
    q, k, v = inputs(device, 200, 200, 128)
    options = {"causal": True, "fast_accumulation": True}
    expected, offsets = attn.attention(q, k, v, **options), torch.tensor([0, 200], device=device)
    assert torch.equal(expected, attn.attention(q, k, v, causal=True)) != has_fp8(device)
    torch.testing.assert_close(attn.decode(q, k, v, **options), expected)
    packed = [x[0].transpose(0, 1) for x in (q, k, v)]
    o = attn.attention_varlen(*packed, offsets.int(), offsets.int(), **options)
    torch.testing.assert_close(o.transpose(0, 1), expected[0], atol=0.05, rtol=0.05)
    with pytest.raises(attn.Error, match="'fast_accumulation'"):
        attn.attention(q, k, v, fast_accumulation="yes")


@pytest.mark.parametrize("is_fast", [False, True])
def test_only_fast_accumulation_loses_the_terms_of_a_long_sum(device, is_fast):
    if is_fast and device == "cuda" and has_fp8(device) and not runs_hopper(on_gpu=True):
        pytest.skip("how mma.sync rounds its 8-bit sums depends on the card")
    source = """
kernel total[FAST](x: e4m3[64, N], y: e4m3[64, N]) -> (z: f32[64, 64]):
    for _ in parallel(1):
        acc = zeros(64, 64)
        for some in tiles(N):
            acc += dot(x[:, some], y[:, some].T, fast_accumulation=FAST)
        z[:, :] = acc
"""
    ones = torch.ones(64, 32768, device=device).to(E4M3)
    is_exact = bool((attn.compile(source, FAST=is_fast)(ones, ones) == 32768).all())
    is_coarse = has_fp8(device) and (device == "cuda" or is_emulating())
    assert is_exact == (not is_fast or not is_coarse)


@both_kinds_of_weights
@pytest.mark.parametrize("position", [0, 1023])
def test_weights_neither_vanish_nor_saturate(device, position, d):
    q, k, v = torch.zeros(1, 1, 1, d), torch.zeros(1, 1, 1024, d), torch.ones(1, 1, 1024, d)
    q[..., 0], k[..., 0] = 1, -1
    k[..., position, :] = v[..., position, :] = 0
    o = attn.attention(*[x.to(E4M3).to(device) for x in (q, k, v)], scale=9.9)
    assert o.float().mean().item() == pytest.approx(0.049, rel=0.1)


@both_kinds_of_weights
@pytest.mark.parametrize("scale", [0.0, -1.0, 1e4])
def test_any_scale(device, scale, d):
    q, k, v = inputs(device, 20, 300, d, heads=1)
    q = q.float().sign().to(E4M3)
    k = k.float().round().to(E4M3)
    exact = dense(q.double(), k.double(), v.double(), scale=scale)[0]
    torch.testing.assert_close(
        attn.attention(q, k, v, scale=scale).double(), exact, atol=0.08, rtol=0.05
    )


@pytest.mark.parametrize("per_head", [False, True])
def test_quantized_tensors_with_scales(device, per_head):
    sizes = torch.tensor([1, 0.3, 2, 1], device=device)[:, None, None]
    wide = [normal(2, heads, 200, 64, device=device) * sizes[:heads].half() for heads in (4, 2, 2)]
    (q, q_scale), (k, k_scale), (v, v_scale) = pairs = [
        attn.quantize(x, per_head=per_head) for x in wide
    ]
    restored = [x.double() * scale[:, None, None] for x, scale in pairs]
    torch.testing.assert_close(restored, [x.double() for x in wide], atol=1e-3, rtol=2**-4)
    assert q.float().abs().max() == 448
    check(
        attn.attention(q, k, v, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, return_lse=True),
        *restored,
    )
    if not per_head:
        numbers = {"q_scale": q_scale.item(), "k_scale": k_scale.item(), "v_scale": v_scale.item()}
        check(attn.attention(q, k, v, return_lse=True, **numbers), *restored)


def test_packed_sequences(device):
    q, k, v = (x[0].transpose(0, 1) for x in inputs(device, 500, 500))
    offsets = torch.tensor([0, 133, 500], dtype=torch.int32, device=device)
    o, lse = attn.attention_varlen(q, k, v, offsets, offsets, return_lse=True)
    for rows in (slice(0, 133), slice(133, 500)):
        check(
            (o[rows].transpose(0, 1), lse[:, rows]), *[x[rows].transpose(0, 1) for x in (q, k, v)]
        )


@pytest.fixture
def always_preparing(monkeypatch):
    for name in ("_NARROW_BREAK_EVEN", "_WIDE_BREAK_EVEN"):
        monkeypatch.setattr(sys.modules["attn._functions.attention"], name, (0, 0))


@pytest.mark.parametrize(
    ("heads", "length", "d", "prepares"),
    [(16, 8192, 128, True), (16, 4096, 128, False), (8, 4096, 256, True), (1, 4096, 256, False)],
)
def test_the_batch_has_no_say_in_preparing(monkeypatch, heads, length, d, prepares):
    """Or a sequence's bits would depend on it."""
    chosen = []

    def record(program, arguments, *_):
        chosen.append(program)
        return arguments["q"], None

    monkeypatch.setattr(shipped, "run", record)
    x = torch.empty(1, heads, length, d, dtype=E4M3)
    for batch in (1, 64):
        attn.attention(*[x.expand(batch, -1, -1, -1)] * 3, causal=True)
    assert chosen == [shipped.PREPARED if prepares else shipped.ATTENTION] * 2


@pytest.mark.parametrize(("d", "fast"), [(64, False), (80, True), (128, True), (256, False)])
def test_prepared_values(device, always_preparing, d, fast):
    for m, n in [(1, 1), (113, 203), (250, 651)]:
        q, k, v = inputs(device, m, n, d)
        # What follows the last key must not be read.
        v = torch.cat([v.float(), v.float() * math.nan], 2).to(E4M3)[:, :, :n]
        result = attn.attention(q, k, v, causal=True, return_lse=True, fast_accumulation=fast)
        check(result, q, k, v, distances(q, k) >= 0)


PRODUCT = """
kernel product[E](x: e4m3[M, N], y: e5m2[N, 2, E], stop: i32) -> (z: f32[2, M, E]):
    for h, rows, part in parallel(2, tiles(M), tiles(E)):
        acc = zeros(rows, part)
        for cols in {loop}:
            acc += {product}
        z[h, rows, part] = acc
"""
NARROW, WIDE = (
    "dot(x[rows, cols], y[cols, h, part])",
    "dot(bf16(x[rows, cols]), bf16(y[cols, h, part]))",
)


@pytest.mark.parametrize(
    ("loop", "product", "schedule", "prepared"),
    [
        ("tiles(N)", NARROW, "", ["y"]),
        ("reversed(tiles(N, size=96))", NARROW, "consumers=1", ["y"]),
        ("split(tiles(N))", NARROW, "", ["y"]),
        ("tiles(stop)", WIDE, "", ["x", "y"]),
        # These could end within 16 interleaved rows, or have no buffer for them.
        ("tiles(stop)", NARROW, "", []),
        ("tiles(N, size=48)", NARROW, "", []),
        ("tiles(N)", NARROW, "consumers=1,block=32,width=32,stages=0,rotate=0", []),
    ],
)
def test_prepared_operands(device, loop, product, schedule, prepared):
    source = PRODUCT.format(loop=loop, product=product)
    kernel = attn.compile(source, schedule="prepare=1," + schedule)
    x, y = [
        torch.randint(-2, 3, shape, device=device).to(dtype)
        for shape, dtype in [((70, 656), E4M3), ((656, 2, 176), E5M2)]
    ]
    stop = 651 if "stop" in loop else 656
    expected = x[:, :stop].float() @ y[:stop].float().transpose(0, 1)
    assert torch.equal(kernel(x, y, stop), expected)
    prepared = prepared if has_fp8(device) else ["x", "y"]
    assert re.findall(r"kernel product_prepares_(\w+)", kernel.explain(x, y, stop)) == prepared
