"""Bytes, steps, searches, gathers, branches on tiles and optional outputs, against PyTorch."""

import math

import attn
import pytest
import torch
from support import assert_attention, assert_gradients, dense, normal

ROWS = """
kernel each[C](a: f32[N, C]) -> (y: f32[N, C]):
    for rows in parallel(tiles(N)):
        x, c = a[rows, :], arange(C).T
        {}
"""


def taken(x, index):
    index = index.expand(len(x), -1)
    return x.gather(1, index.clamp(0, x.shape[1] - 1)) * ((index >= 0) & (index < x.shape[1]))


def interleave(even, odd):
    return torch.stack([even, odd], -1).flatten(1)


def columns(x):
    return torch.arange(x.shape[1], device=x.device)


def rows(x):
    return torch.arange(len(x), device=x.device)[:, None]


STATEMENTS = {
    "y[rows, :] = sin(x * 9) * cos(x) + erf(x) * log1p(x * x) + round(x * 4) * x": lambda x: (
        (x * 9).sin() * x.cos() + x.erf() * (x * x).log1p() + (x * 4).round() * x
    ),
    "y[rows, :] = x * any(x > 2, axis=1) + all(x > -2, axis=1)": lambda x: (
        x * (x > 2).any(1, True) + (x > -2).all(1, True)
    ),
    "y[rows, :] = x * argmax(floor(x), axis=1) - argmin(x, axis=1)": lambda x: (
        x * x.floor().argmax(1, True) - x.argmin(1, True)
    ),
    "y[rows, :] = x * gather(x, argmax(-x, axis=1) - 1, axis=1)": lambda x: (
        x * taken(x, x.argmin(1, True) - 1)
    ),
    "y[rows, :] = gather(x * x, (rows + c * c) % (C + 4) - 2, axis=1)": lambda x: (
        taken(x * x, (rows(x) + columns(x) ** 2) % (x.shape[1] + 4) - 2)
    ),
    "y[rows, :] = gather(x, c // 2, axis=1) * gather(c * 3, rows % 5 + c, axis=1)": lambda x: (
        taken(x, columns(x) // 2) * taken(columns(x).expand_as(x) * 3, rows(x) % 5 + columns(x))
    ),
    "y[rows, :] = concat(x[:, 1::2], a[rows, ::2], axis=1) * x[:, ::-1]": lambda x: (
        torch.cat([x[:, 1::2], x[:, ::2]], 1) * x.flip(1)
    ),
    "y[rows, 0::2], y[rows, 1::2] = -a[rows, 1::2], x[:, :C // 2]": lambda x: (
        interleave(-x[:, 1::2], x[:, : x.shape[1] // 2])
    ),
    "y[rows, :] = x; y[rows, 10:0:-3] = x[:, 2:18:5] * a[rows % 3, 1:9:2]": lambda x: (
        x.index_copy(1, columns(x)[1:11:3].flip(0), x[:, 2:18:5] * x[rows(x)[:, 0] % 3][:, 1:9:2])
    ),
}


@pytest.mark.parametrize("cols", [22, 64])
@pytest.mark.parametrize("statement", STATEMENTS)
def test_statement(device, statement, cols):
    kernel = attn.compile(ROWS.format(statement.replace("; ", "\n        ")))
    x = normal(211, cols, dtype=torch.float, device=device)
    torch.testing.assert_close(kernel(x), STATEMENTS[statement](x), atol=1e-4, rtol=1e-4)
    if cols == 22:
        assert_gradients(kernel, STATEMENTS[statement], x)


def test_searches_along_a_range(device):
    kernel = attn.compile("""
kernel f(a: f32[N, 8]) -> (place: i64[8], value: f32[8], flags: bool[2, 8]):
    for _ in parallel(1):
        some = tile(40, N, size=96)
        x = a[some, :]
        best = argmax(x, axis=0)
        place[:], value[:] = best, gather(x, best - 1, axis=0)
        flags[0, :], flags[1, :] = any(x > 2, axis=0), all(x > -2, axis=0)
""")
    a = torch.randn(117, 8)
    a[40], a[50, 0], a[60, 0] = -1, math.nan, math.nan
    place, value, flags = (x.cpu() for x in kernel(a.to(device)))
    assert place.tolist() == (a[40:].argmax(0) + 40).tolist()
    assert value.tolist() == a[place - 1, torch.arange(8)].tolist()
    assert flags.tolist() == [(a[40:] > 2).any(0).tolist(), (a[40:] > -2).all(0).tolist()]


def test_range_with_a_step(device):
    kernel = attn.compile("""
kernel f(start: i32, stop: i32, step: i32, like: i32[N]) -> (digits: i64[N]):
    for n in parallel(range(N - 1, -1, -2)):
        number = 0
        for i in range(start, stop, step):
            number = number * 100 + i
        digits[n] = number
""")
    like = torch.zeros(3, dtype=torch.int32, device=device)
    for bounds in [(1, 10, 3), (1, 11, 3), (9, 2, -2), (9, 2, 2), (2, 9, -1), (4, 4, 1)]:
        expected = int("0" + "".join(f"{i:02}" for i in range(*bounds)))
        assert kernel(*bounds, like, digits=like.long() - 1).tolist() == [expected, -1, expected]
    assert kernel(1, 9, 0, like)[0] == 0


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32])
@pytest.mark.parametrize("cols", [21, 64])
def test_integers(device, dtype, cols):
    kernel = attn.compile("""
kernel f[U, C](a: U[N, C], x: f32[N, C]) -> (y: f32[N, C], z: U[N, C], w: U[N, C]):
    for rows in parallel(tiles(N)):
        y[rows, :] = a[rows, :] * 3 + a[rows, 1] + a[0, 2] + a[rows // 2, :]
        z[rows, :], w[rows, :] = U(round(x[rows, :])), U(a[rows, :] * 2 - 9)
""")
    low, high = (-128, 127) if dtype == torch.int8 else (0, 255)
    a, x = torch.randint(low, high + 1, (150, cols)), torch.randn(150, cols) * 150
    y, z, w = kernel(a.to(dtype).to(device), x.to(device))
    assert y.tolist() == (a * 3 + a[:, 1:2] + a[0, 2] + a[torch.arange(150) // 2]).tolist()
    for ours, exact in ((z, x.round()), (w, a * 2 - 9)):
        assert ours.tolist() == (exact if dtype == torch.int32 else exact.clamp(low, high)).tolist()


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
@pytest.mark.parametrize("wide", [torch.half, torch.bfloat16])
@pytest.mark.parametrize("cols", [24, 64])
def test_bytes_as_operands(device, dtype, wide, cols):
    kernel = attn.compile("""
kernel f[T, U, C](x: T[M, C], a: U[N, C]) -> (y: f32[M, N]):
    for rows in parallel(tiles(M)):
        for cols in tiles(N):
            y[rows, cols] = dot(x[rows, :], T(a[cols, :].T))
""")
    a = torch.arange(300 * cols).view(300, cols).mul(7).to(dtype)
    x = torch.eye(cols, dtype=wide)
    assert kernel(x.to(device), a.to(device)).tolist() == a.T.tolist()
    assert_gradients(
        lambda x: kernel(x, a.to(device) // 32), lambda x: x @ (a // 32).T.to(x), x.to(device)
    )


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("cols", [24, 136])
def test_a_choice_of_narrow_floats(device, dtype, cols):
    """Several share a register. Masks and values vary along either axis, both or neither."""
    kernel = attn.compile(
        """
kernel f[T, C](a: f32[N, C], b: f32[N, C], t: T[N, C]) -> (y: f32[6, N, C]):
    for rows in parallel(tiles(N)):
        x, z, c = T(a[rows, :]), T(b[rows, :]), arange(C).T
        y[0, rows, :] = where(c * 3 % 7 > rows % 5, x, z)
        y[1, rows, :] = where(a[rows, :] > b[rows, :], T(b[rows, 3]), x)
        y[2, rows, :] = where(rows % 3 == 0, T(a[1, 2]), z)
        y[3, rows, :] = where(c < rows, T(a[rows, 0]), T(b[0, 0]))
        y[4, rows, :] = where(c % 3 == 0, x, 0)
        y[5, rows, :] = where(c % 4 == 1, t[rows, 5], where(c % 4 == 3, t[2, 2], t[rows, :]))
"""
    )
    a, b = (normal(150, cols, dtype=torch.float, device=device) for _ in range(2))
    x, z, c, r = a.to(dtype).float(), b.to(dtype).float(), columns(a), rows(a)
    expected = [
        torch.where(c * 3 % 7 > r % 5, x, z),
        torch.where(a > b, z[:, 3:4], x),
        torch.where(r % 3 == 0, x[1, 2], z),
        torch.where(c < r, x[:, :1], z[0, 0]),
        torch.where(c % 3 == 0, x, 0),
        torch.where(c % 4 == 1, z[:, 5:6], torch.where(c % 4 == 3, z[2, 2], z)),
    ]
    assert torch.equal(kernel(a, b, b.to(dtype)), torch.stack(expected))


def test_relative_positions_by_a_gather(device):
    """Shaw et al.: each query meets a few embeddings, and each key picks one of the products."""
    kernel = attn.compile("""
kernel f[T](q: T[H, N, 64], k: T[H, N, 64], v: T[H, N, 64], r: T[9, 64]) -> (o: T[H, N, 64]):
    for h, rows in parallel(H, tiles(N)):
        query = q[h, rows, :]
        relative = dot(query, r[:, :].T)
        acc, softmax = zeros(rows, 64), online_softmax(rows)
        for cols in tiles(N):
            place = minimum(maximum(cols.T - rows, -4), 4) + 4
            s = dot(query, k[h, cols, :].T) + gather(relative, place, axis=1)
            weights, acc = softmax.step(s * 0.125, acc)
            acc += dot(T(weights), v[h, cols, :])
        o[h, rows, :] = T(softmax.normalize(acc))
""")
    i = torch.arange(300, device=device)
    place = ((i - i[:, None]).clamp(-4, 4) + 4).expand(2, -1, -1)

    def formula(q, k, v, r):
        return dense(q, k, v, edit=lambda s: s + (q @ r.T).gather(2, place) * 0.125)[0]

    tensors = [*(normal(2, 300, 64, device=device) for _ in range(3)), normal(9, 64, device=device)]
    torch.testing.assert_close(kernel(*tensors), formula(*tensors), atol=5e-3, rtol=0)
    assert_gradients(kernel, formula, *tensors)


SKIPPING = """
kernel f[T](q: T[H, N, 64], k: T[H, N, 64], v: T[H, N, 64], least: f32) -> (o: T[H, N, 64]):
    for h, rows in parallel(H, tiles(N, size=128)):
        acc, softmax = zeros(rows, 64), online_softmax(rows)
        for cols in tiles(N, size=64):
            s = where(cols.T <= rows, dot(q[h, rows, :], k[h, cols, :].T) * 0.125, -inf)
            if CONDITION:
                weights, acc = softmax.step(s, acc)
                acc += dot(T(weights), v[h, cols, :])
        o[h, rows, :] = T(softmax.normalize(acc))
"""


@pytest.mark.parametrize(
    "condition",
    ["any(s > least)", "max(max(s, axis=1), axis=0) > least", "not all(max(s, axis=1) <= least)"],
)
def test_a_branch_on_scores(device, condition):
    q, k, v = (normal(2, 300, 64, device=device) for _ in range(3))
    gains = torch.tensor([[1, 0.1, 1, 0.1, 0.1], [0.1, 1, 0.1, 1, 1]], device=device)
    i = torch.arange(300, device=device)
    k = (k * gains[:, i // 64, None]).half()
    visible = (gains[:, None, i // 64] == 1) & (i <= i[:, None])
    kernel = attn.compile(SKIPPING.replace("CONDITION", condition))
    assert_attention(kernel(q, k, v, 1.5), q, k, v, visible=visible)
    assert_gradients(lambda *x: kernel(*x, 1.5), lambda *x: dense(*x, visible)[0], q, k, v)


def test_a_tile_steers_loads_and_loops(device):
    kernel = attn.compile("""
kernel f(x: f16[B, N, 32], w: f16[2, K, 32]) -> (y: f32[B, N]):
    for b, rows in parallel(B, tiles(N, size=24)):
        own = x[b, rows, :]
        total, expert = zeros(rows, 1), i32(any(own > 3))
        if all(own > -3):
            for cols in tiles(K - 70 * expert):
                total += sum(dot(own, w[expert, cols, :].T), axis=1)
        y[b, rows] = total
""")
    x, w = normal(20, 24, 32), normal(2, 200, 32)
    sums = [(x.float() @ each.float().T).sum(2) for each in (w[0], w[1, :130])]
    expected = sums[1].where((x > 3).any((1, 2))[:, None], sums[0]) * (x > -3).all((1, 2))[:, None]
    torch.testing.assert_close(
        kernel(x.to(device), w.to(device)).cpu(), expected, atol=1e-3, rtol=0
    )


def test_an_output_that_a_parameter_leaves_out(place):
    kernel = attn.compile("""
kernel f[FIRST = True, LAST = True](x: f32[N]) -> (a: f32[N + 1] = None, b: f32[N], c: f32[N] = None):
    for rows in parallel(tiles(N)):
        b[rows] = x[rows] * 2
        if FIRST:
            a[rows], a[rows + 1] = 0, 0
        if LAST:
            c[rows] = x[rows] * 3
""")
    x = torch.ones(5, device=place, requires_grad=True)
    assert [len(y) for y in kernel(x)] == [6, 5, 5]
    b, c = kernel(x, FIRST=False)
    assert torch.autograd.grad((b + c).sum(), x)[0].tolist() == [5] * 5
    assert kernel(x, FIRST=False, LAST=False).tolist() == [2] * 5
    compiled = torch.compile(lambda x: kernel(x, FIRST=False), fullgraph=True, backend="aot_eager")
    assert [y[0].item() for y in compiled(x)] == [2, 3]
    with pytest.raises(attn.Error, match="has no argument 'c'"):
        kernel(x.detach(), LAST=False, c=torch.empty(5, device=place))


def test_a_program_may_use_the_name_of_a_builtin(place):
    kernel = attn.compile("""
def sin(x):
    return x + 1

kernel f(any: f32[N], round: f32) -> (all: f32[N]):
    for rows in parallel(tiles(N)):
        gather, i8 = sin(any[rows]), 2
        all[rows] = gather * round * i8
""")
    assert kernel(torch.ones(3, device=place), 3.0).tolist() == [12] * 3


def test_an_open_size_that_divides_a_number():
    source = """
kernel f(x: f32[M, N]) -> (y: i32[M, N]):
    for rows in parallel(tiles(M, divides=128)):
        for cols in tiles(N, divides=64):
            y[rows, cols] = i32(rows * 0 + cols.T * 0 + (rows.stop - rows.start) * 1000 + cols.stop - cols.start)
"""
    x = torch.zeros(384, 384)
    rows, cols = divmod(attn.compile(source)(x).unique().item(), 1000)
    assert 128 % rows == 0 and 64 % cols == 0
    with pytest.raises(attn.Error, match="does not divide"):
        attn.compile(source, schedule={"block": 48})(x)
    with pytest.raises(attn.Error, match="multiple of 64"):
        attn.compile(source.replace("=64", "=48"))(x)
