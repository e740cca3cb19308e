"""Each construct of the language, alone, against PyTorch."""

import math

import attn
import pytest
import torch
from support import normal

ELEMENTWISE = {
    "abs(x) + floor(x)": lambda x: x.abs() + x.floor(),
    "exp(x) - exp2(x)": lambda x: x.exp() - x.exp2(),
    "log(x * x + 1) * log2(x ** 2 + 2)": lambda x: (x * x + 1).log() * (x * x + 2).log2(),
    "tanh(x) + sigmoid(x) + tanh(x * 3000)": lambda x: x.tanh() + x.sigmoid() + (x * 3000).tanh(),
    "sqrt(abs(x)) / rsqrt(x * x + 1)": lambda x: x.abs().sqrt() * (x * x + 1).sqrt(),
    "where(x > 0, 1, -x) + where(~(x < 1) | (x == 0), x, 2)": lambda x: torch.where(x > 0, 1, -x)
    + torch.where(x >= 1, x, 2),
    "f32(f16(x)) + f32(bf16(x)) + i32(x * 9)": lambda x: x.half().float()
    + x.bfloat16().float()
    + (x * 9).trunc(),
    "x - max(x, axis=1) * sum(x, axis=1) + min(x, axis=1)": lambda x: x
    - x.amax(1, True) * x.sum(1, True)
    + x.amin(1, True),
    "cumsum(x, axis=1) + cummax(x, axis=1, reverse=True)": lambda x: x.cumsum(1)
    + x.flip(1).cummax(1).values.flip(1),
    "concat(x[:, 3:], x[:, 1:2], x[:, :2], axis=1)": lambda x: torch.cat(
        [x[:, 3:], x[:, 1:2], x[:, :2]], 1
    ),
    "concat(x[:, 16:], x[:, :16], axis=1)": lambda x: x.roll(-16, 1),
    "x + rows * 2 - arange(C).T // 3": lambda x: x
    + torch.arange(len(x))[:, None] * 2
    - torch.arange(x.shape[1]) // 3,
    "x * a[(rows * 7) % N, 1] + a[rows + 5, :]": lambda x: x
    * x[torch.arange(len(x)) * 7 % len(x), 1:2]
    + torch.cat([x[5:], 0 * x[:5]]),
}


@pytest.mark.filterwarnings("ignore:.*is outside")
@pytest.mark.parametrize("cols", [21, 64])
@pytest.mark.parametrize("expression", ELEMENTWISE)
def test_expression(device, expression, cols):
    kernel = attn.compile(f"""
kernel each[C](a: f32[N, C]) -> (y: f32[N, C]):
    for rows in parallel(tiles(N)):
        x = a[rows, :]
        y[rows, :] = {expression}
""")
    x = torch.randn(211, cols)
    torch.testing.assert_close(
        kernel(x.to(device)).cpu(), ELEMENTWISE[expression](x), atol=1e-4, rtol=1e-4
    )


def test_columns_and_transposes(device):
    kernel = attn.compile("""
kernel columns(a: f32[M, 40]) -> (sums: f32[40], peaks: f32[40], flipped: f32[40, M], scanned: f32[M, 40]):
    for _ in parallel(1):
        total, peak = zeros(1, 40), full(1, 40, -inf)
        for rows in tiles(M, size=48):
            x = a[rows, :] - 9
            scanned[rows, :] = total + cumsum(x, axis=0)
            total += sum(x, axis=0)
            peak = maximum(peak, max(x, axis=0))
            flipped[:, rows] = x.T
        sums[:] = total
        peaks[:] = peak.T
""")
    a = torch.randn(130, 40)
    x = a - 9
    torch.testing.assert_close(
        kernel(a.to(device)), (x.sum(0), x.amax(0), x.T, x.cumsum(0)), check_device=False
    )


@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(64, 64, 64), (5, 3, 7), (1, 24, 40), (40, 1, 1), (300, 40, 24), (64, 16, 264)],
)
@pytest.mark.parametrize(
    "product",
    [
        "dot(x[:, :], y[:, :])",
        "dot(f16(x[:, :] * 1), f16(y[:, :] * 1))",
        "dot(y[:, :].T, x[:, :].T).T",
    ],
)
def test_dot_operands(device, product, m, k, n):
    kernel = attn.compile(f"""
kernel product[M, K, N](x: f16[M, K], y: f16[K, N]) -> (z: f32[M, N]):
    for _ in parallel(1):
        z[:, :] = {product}
""")
    x, y = normal(m, k, device=device), normal(k, n, device=device)
    torch.testing.assert_close(kernel(x, y), x.float() @ y.float(), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*is outside")
def test_positions_outside_a_range_do_not_exist(device):
    kernel = attn.compile(
        """
kernel gram(x: f16[N, 64], start: i32, stop: i32) -> (g: f32[64, 64], copy: f16[N, 64]):
    for _ in parallel(1):
        acc = zeros(64, 64)
        for rows in tiles(start, stop):
            acc += dot(x[rows, :].T, x[rows, :])
            copy[rows, :] = x[rows, :]
        g[:, :] = acc
""",
        schedule="consumers=2,block=128",
    )
    for start, stop in [
        (5, 8),
        (0, 300),
        (37, 290),
        (-20, 50),
        (250, 999),
        (9, 2),
        (-(2**31), -(2**31) + 9),
    ]:
        x = normal(300, 64, device=device)
        inside = (torch.arange(300, device=device) >= start) & (
            torch.arange(300, device=device) < stop
        )
        x[~inside] = math.nan
        gram, copy = kernel(x, start, stop, copy=torch.zeros_like(x))
        torch.testing.assert_close(
            gram, x[inside].float().T @ x[inside].float(), atol=1e-3, rtol=1e-4
        )
        assert torch.equal(copy, x.nan_to_num())


@pytest.mark.parametrize(
    ("a", "b"), [(-1, 128), (7, -2), (-(2**31), -1), (2**31 - 1, 2**31 - 1), (5, 0)]
)
def test_integers(device, a, b):
    kernel = attn.compile("""
kernel integers(like: f32[1], a: i32, b: i32) -> (y: i64[9]):
    for _ in parallel(1):
        y[0], y[1], y[2], y[3] = a // b, a % b, -1 // 128, -1 % 128
        y[4], y[5], y[6] = a * b + a, a // 128, a >> 70
        y[7], y[8] = u32(a) * 3 >> 1, u32(a) << 32
""")
    expected = [
        a // b if b else 0,
        a % b if b else 0,
        -1,
        127,
        a * b + a,
        a // 128,
        a >> 70,
        a * 3 % 2**32 >> 1,
        0,
    ]
    assert kernel(torch.zeros(1, device=device), a, b).tolist() == expected


def test_branches_and_loops_on_loaded_scalars(device):
    kernel = attn.compile("""
def twice(x, by=2):
    return x * by

kernel steer(x: f32[B, N], counts: i32[B], flag: bool = True) -> (y: f32[B, N], odd: bool[B, (N + 1) // 2]):
    for b, rows in parallel(B, tiles(N)):
        value = x[b, rows]
        for i in reversed(range(counts[b])):
            if i % 2 == 0 and flag:
                value = twice(value)
                step = 1
            else:
                step = i
            value += step
        y[b, rows] = value
        for half in tiles((N + 1) // 2):
            odd[b, half] = half % 2 == 1
""")
    x = torch.randn(3, 201, device=device)
    y, odd = kernel(x, torch.tensor([0, 2, 3], dtype=torch.int32, device=device))
    torch.testing.assert_close(y, torch.stack([x[0], (x[1] + 1) * 2 + 1, (x[2] * 2 + 2) * 2 + 1]))
    assert torch.equal(odd.cpu(), (torch.arange(101) % 2 == 1).expand(3, -1))


def test_maximum_propagates_nan(device):
    kernel = attn.compile("""
kernel peaks(x: f32[N, 8]) -> (y: f32[N]):
    for rows in parallel(tiles(N)):
        y[rows] = max(maximum(x[rows, :], 0), axis=1)
""")
    x = torch.ones(2, 8, device=device)
    x[1, 5] = math.nan
    assert kernel(x).isnan().tolist() == [False, True]


def test_one_tile_as_keys_and_values(device):
    kernel = attn.compile("""
kernel latent(q: f16[H, N, 64], kv: f16[N, 64]) -> (o: f32[H, N, 64]):
    for h, rows in parallel(H, tiles(N)):
        acc, softmax = zeros(rows, 64), online_softmax(rows)
        for cols in tiles(N):
            both = kv[cols, :]
            weights, acc = softmax.step(dot(q[h, rows, :], both.T) / 8, acc)
            acc += dot(f16(weights), both)
        o[h, rows, :] = softmax.normalize(acc)
""")
    q, kv = normal(2, 400, 64, device=device), normal(400, 64, device=device)
    torch.testing.assert_close(
        kernel(q, kv), (q.float() @ kv.float().T / 8).softmax(-1) @ kv.float(), atol=2e-3, rtol=0
    )


@pytest.mark.filterwarnings("error:.*is outside")
def test_a_gradient_longer_than_its_loop_draws_no_warning():
    kernel = attn.compile("""
kernel weigh(q: f32[H, M, 16], k: f32[H, N, 16], w: f32[H, L]) -> (y: f32[H, M, 16]):
    for h, rows in parallel(H, tiles(M)):
        acc = zeros(rows, 16)
        for cols in tiles(minimum(rows.stop + 2, N)):
            acc += dot(dot(q[h, rows, :], k[h, cols, :].T) * w[0, cols].T, k[h, cols, :])
        y[h, rows, :] = acc
""")
    q, k, w = (torch.randn(shape).requires_grad_() for shape in [(2, 5, 16), (2, 7, 16), (2, 300)])
    actual = torch.autograd.grad(kernel(q, k, w).sum(), (k, w))
    expected = torch.autograd.grad((q @ k.mT * w[0, :7] @ k).sum(), (k, w))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_print_and_the_warning_for_an_index_outside(capsys):
    kernel = attn.compile("""
kernel show(x: f32[N]) -> (y: f32[1]):
    for _ in parallel(1):
        print("tile", x[:2].T, "size", N)
        y[0] = x[N] + x[N]
""")
    with pytest.warns(UserWarning, match=r":5:\d+: warning: the index \[2\] is outside 'x'"):
        assert kernel(torch.tensor([1.5, -2])).item() == 0
    assert capsys.readouterr().out == "tile [1 x 2]\n 1.5 -2\nsize 2\n"


def test_pinned_tiles_are_cut_from_the_start(device):
    kernel = attn.compile("""
kernel starts(x: f32[N]) -> (y: f32[N]):
    for rows in parallel(tiles(N, size=192)):
        y[rows] = x[rows] + rows.start
""")
    expected = torch.arange(400, device=device) // 192 * 192.0
    assert torch.equal(kernel(torch.zeros(400, device=device)), expected)


@pytest.mark.parametrize(
    ("name", "dtype", "middle"),
    [("i32", torch.int32, 2**30), ("i64", torch.int64, -(2**62)), ("i64", torch.int64, 2**44)],
)
def test_the_extremes_of_large_integers(device, name, dtype, middle):
    kernel = attn.compile(f"""
kernel f(x: {name}[N, 9]) -> (high: i32[N], low: i32[N]):
    for rows in parallel(tiles(N)):
        high[rows], low[rows] = argmax(x[rows, :], axis=1), argmin(x[rows, :] - 1, axis=1)
""")
    x = (torch.randint(-4, 5, (70, 9)) + middle).to(dtype)
    high, low = kernel(x.to(device))
    assert high.tolist() == x.argmax(1).tolist() and low.tolist() == x.argmin(1).tolist()
