"""Every elementwise op over the whole range of its type, and attention at the ends of its own."""

import math

import attn
import pytest
import torch
from support import assert_attention, normal

TINY, HUGE = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max
SIZES = [0, TINY, 3e-38, 1e-30, 1e-12, 1e-6, 1e-3, 0.03, 0.11, 0.3, 0.5, 0.9, 0.999, 1 - 2**-24, 1]
SIZES += [
    1 + 2**-23,
    1.001,
    1.2,
    2,
    3,
    9,
    41,
    82,
    87,
    88.5,
    127.5,
    1e4,
    2**24,
    1e12,
    1e30,
    1e38,
    HUGE,
]
REALS = torch.tensor([*SIZES, *[-each for each in SIZES], math.inf, -math.inf, math.nan])
WHOLE = [0, 1, 2, 3, 63, 64, 65, 2**31 - 1, 2**31, 2**32, 2**32 + 1, 2**62, 2**63 - 1]
INTEGERS = torch.tensor([*WHOLE, *[-each for each in WHOLE], -(2**63)])


def run_on_pairs(expression, values, device, form, result="T"):
    """The expression of x and y, for every pair of the values."""
    tile = "tiles(N)" if form == "tile" else "N"
    kernel = attn.compile(f"""
kernel pairs[T](a: T[N], b: T[N]) -> (z: {result}[N]):
    for i in parallel({tile}):
        x, y = a[i], b[i]
        z[i] = {expression}
""")
    x, y = torch.cartesian_prod(values, values).T.contiguous()
    return x, y, kernel(x.to(device), y.to(device)).cpu()


# The largest relative error of each, as docs/language.md gives it.
APPROXIMATE = {
    "x / y": (torch.div, 3e-7),
    "1 / x": (lambda x, _: 1 / x, 3e-7),
    "sqrt(x)": (lambda x, _: x.sqrt(), 3e-7),
    "rsqrt(x)": (lambda x, _: x.rsqrt(), 3e-7),
    "exp2(x)": (lambda x, _: x.exp2(), 3e-7),
    "exp(x)": (lambda x, _: x.exp(), 1e-5),
    "log(x)": (lambda x, _: x.log(), 1e-5),
    "log2(x)": (lambda x, _: x.log2(), 1e-5),
    "log1p(x)": (lambda x, _: x.log1p(), 1e-5),
    "erf(x)": (lambda x, _: x.erf(), 1e-5),
    "tanh(x)": (lambda x, _: x.tanh(), 1e-5),
    "sigmoid(x)": (lambda x, _: x.sigmoid(), 1e-5),
    "silu(x)": (lambda x, _: x * x.sigmoid(), 1e-5),
    "softplus(x)": (lambda x, _: x.logaddexp(torch.zeros(())), 1e-5),
    "x ** y": (torch.pow, 1e-4),
    "x ** 3": (lambda x, _: x**3, 3e-7),
    "x ** -2": (lambda x, _: x**-2, 5e-7),
}


@pytest.mark.parametrize("form", ["tile", "scalar"])
@pytest.mark.parametrize("expression", APPROXIMATE)
def test_approximate(device, expression, form):
    x, y, z = run_on_pairs(expression, REALS, device, form)
    function, error = APPROXIMATE[expression]
    exact = function(x.double(), y.double())
    # Within its error of the largest number, a result may round either way.
    sure = ~((exact.abs() / HUGE - 1).abs() < error)
    torch.testing.assert_close(z[sure], exact.float()[sure], rtol=error, atol=TINY, equal_nan=True)


@pytest.mark.parametrize("function", ["sin", "cos"])
def test_angles(device, function):
    angles = torch.cat([normal(300, dtype=torch.float) * size for size in (1, 1e3)])
    angles = torch.cat([angles, REALS[~(REALS.abs() > 2**24) | REALS.isinf()]])[::3]
    x, _, z = run_on_pairs(f"{function}(x)", angles, device, "tile")
    exact = getattr(x.double(), function)().float()
    torch.testing.assert_close(z, exact, rtol=0, atol=2e-6, equal_nan=True)


EXACT = {
    "x + y": torch.add,
    "x * y": torch.mul,
    "-abs(x)": lambda x, _: -x.abs(),
    "floor(x)": lambda x, _: x.floor(),
    "ceil(x)": lambda x, _: x.ceil(),
    "clamp(x, y, 2.5)": lambda x, y: x.clamp(y, torch.tensor(2.5)),
    "clamp(x, None, max=y) + stop_gradient(x)": lambda x, y: x.clamp(max=y) + x,
    "round(x)": lambda x, _: x.round(),
    "f32(i8(x)) + f32(u8(y))": lambda x, y: (
        x.nan_to_num(0).clamp(-128, 127).trunc() + y.nan_to_num(0).clamp(0, 255).trunc()
    ),
    "floor(x / y)": lambda x, y: (x / y).floor(),
    "maximum(x, y)": torch.maximum,
    "minimum(x, y)": torch.minimum,
    "where(x < y, 1.0, 0) + where(x != y, 2.0, 0) + where(x >= y, 4.0, 0)": lambda x, y: (
        1.0 * (x < y) + 2 * (x != y) + 4 * (x >= y)
    ),
    "f32(f16(x))": lambda x, _: x.half().float(),
    "f32(bf16(x))": lambda x, _: x.bfloat16().float(),
    "f32(e4m3(x))": lambda x, _: x.clamp(-448, 448).to(torch.float8_e4m3fn).float(),
    "f32(e5m2(x))": lambda x, _: x.clamp(-57344, 57344).to(torch.float8_e5m2).float(),
    "f32(i64(x))": lambda x, _: x.nan_to_num(0).clamp(-(2.0**63), 2.0**63).trunc(),
}


@pytest.mark.parametrize("form", ["tile", "scalar"])
@pytest.mark.parametrize("expression", EXACT)
def test_exact(device, expression, form):
    x, y, z = run_on_pairs(expression, REALS, device, form)
    torch.testing.assert_close(z, EXACT[expression](x, y), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("operator", ["//", "%"])
def test_whole_quotients_of_floats(device, operator):
    x, y, z = run_on_pairs(f"x {operator} y", REALS, device, "tile")
    x, y = x.double(), y.double()
    exact = x.div(y, rounding_mode="floor") if operator == "//" else x.remainder(y)
    sure = ((x / y).abs() < 2**40) & y.isfinite()
    torch.testing.assert_close(z[sure], exact.float()[sure], rtol=2**-23, atol=0)


def wrap(value):
    return (value + 2**63) % 2**64 - 2**63


ON_INTEGERS = {
    "x + y": lambda x, y: x + y,
    "x * y": lambda x, y: x * y,
    "clamp(x, -3, y)": lambda x, y: min(max(x, -3), y),
    "abs(x) - y": lambda x, y: abs(x) - y,
    "x // y": lambda x, y: x // y if y else 0,
    "x % y": lambda x, y: x % y if y else 0,
    "x // 7 + x % -3": lambda x, _: x // 7 + x % -3,
    "x >> abs(y % 100)": lambda x, y: x >> y % 100,
    "x << abs(y % 100)": lambda x, y: x << y % 100,
    "maximum(x, y) ^ minimum(x, 5)": lambda x, y: max(x, y) ^ min(x, 5),
    "i64(u32(x) // u32(y))": lambda x, y: x % 2**32 // (y % 2**32) if y % 2**32 else 0,
    "i64(x + 1 > x)": lambda x, _: int(wrap(x + 1) > x),
}


@pytest.mark.parametrize("form", ["tile", "scalar"])
@pytest.mark.parametrize("expression", ON_INTEGERS)
def test_integers_wrap(device, expression, form):
    x, y, z = run_on_pairs(expression, INTEGERS, device, form)
    function = ON_INTEGERS[expression]
    assert z.tolist() == [
        wrap(function(*pair)) for pair in zip(x.tolist(), y.tolist(), strict=True)
    ]


@pytest.mark.parametrize("cap", [1e3, 1e6, 1e9, 1e30, 3e38])
def test_a_high_soft_cap_changes_nothing(device, cap):
    q, k, v = (normal(1, 1, 200, 64, device=device) for _ in range(3))
    assert_attention(attn.attention(q, k, v, softcap=cap, return_lse=True), q, k, v)


@pytest.mark.parametrize("size", [1e-30, 1e30])
@pytest.mark.parametrize("keys", [2, 700])
def test_bf16_values_of_any_size(device, size, keys):
    q, k = (torch.zeros(1, 1, n, 64, dtype=torch.bfloat16, device=device) for n in (1, keys))
    q[..., 0], k[:, :, : keys // 3 + 1, 0] = 1, 20
    v = torch.full_like(k, size)
    for function in (attn.attention, attn.decode):
        for order in (k, k.flip(2)):
            o = function(q, order, v, scale=1)
            torch.testing.assert_close(o, v[:, :, :1], rtol=2**-7, atol=0)


def test_f32_keeps_small_differences_of_large_scores(device):
    q = torch.full((1, 1, 1, 8), 8.03, device=device)
    k = torch.tensor([[8.03] * 8, [8] * 7 + [8.25]], device=device)[None, None]
    v = torch.tensor([[9.0], [-9.0]], device=device).expand(1, 1, 2, 8)
    assert attn.attention(q, k, v)[0, 0, 0, 0].item() == pytest.approx(-0.12778, abs=1e-3)


def test_a_row_masked_by_the_lowest_float_gives_the_mean(device):
    for dtype in (torch.bfloat16, torch.float32):
        q, k, v = (normal(1, 1, 300, 64, dtype=dtype, device=device) for _ in range(3))
        mask = torch.full((300, 300), torch.finfo(dtype).min, dtype=dtype, device=device)
        o = attn.scaled_dot_product_attention(q, k, v, mask)
        torch.testing.assert_close(o, v.mean(2, keepdim=True).expand_as(o), atol=2e-3, rtol=0)
