"""Gradients where iterations meet, loops are empty, values tie, or tiles can be seen."""

import math
import subprocess
import warnings

import attn
import pytest
import torch
from attn._core import native
from support import assert_gradients, dense, differentiate, distances, normal


def ints(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def ones_for(x):
    return [torch.ones_like(x, dtype=torch.float)]


@pytest.mark.parametrize("d", [1, 20, 59, 100, 250])
def test_any_head_size(device, d):
    q, k, v = normal(3, 1, 2, 150, d, device=device)
    assert_gradients(
        lambda *x: attn.attention(*x, causal=True),
        lambda *x: dense(*x, distances(q, k) >= 0)[0],
        *(q, k, v),
    )


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ("both in parallel(B * H)", "tiles(N)"),
        ("both in parallel(B * H)", "tiles(lengths[both])"),
        ("both, part in parallel(B * H, 2)", "tiles(part * 30, minimum(part * 30 + 50, N))"),
    ],
)
def test_a_computed_outer_index(device, outer, inner):
    kernel = attn.compile(f"""
kernel f(q: f16[B, H, N, 32], k: f16[B, H, N, 32], v: f16[B, H, N, 32], lengths: i32[L]) -> (o: f16[B, H, N, 32]):
    for {outer}:
        for rows in parallel({inner}):
            acc, softmax = zeros(rows, 32), online_softmax(rows)
            for cols in tiles(N):
                scores = dot(q[both // H, both % H, rows, :], k[both // H, both % H, cols, :].T)
                weights, acc = softmax.step(scores * 32 ** -0.5, acc)
                acc += dot(f16(weights), v[both // H, both % H, cols, :])
            o[both // H, both % H, rows, :] = f16(softmax.normalize(acc))
""")
    lengths, qkv = ints(device, *[70] * 4), normal(3, 2, 2, 70, 32, device=device)
    assert_gradients(lambda *x: kernel(*x, lengths), lambda *x: dense(*x)[0], *qkv)


# The lines of a parallel loop that sets all of y to twice x, and whether iterations may meet.
COVERS = {
    "a last tile that is moved back": (
        "i in parallel((N + 63) // 64):\n        rows = tile(minimum(i * 64, N - 64), N, size=64)",
        True,
    ),
    "an index that is halved": (
        "i in parallel(2 * N):\n        rows = tile(i // 2, N, size=1)",
        True,
    ),
    "listed tiles": ("i in parallel(4):\n        rows = tile(listed[i], N, size=50)", True),
    "pairs of bounds": (
        "i in parallel(2):\n      for rows in parallel(tiles(listed[i], listed[i + 2] + 50)):",
        True,
    ),
    "offsets with a halo": (
        "i in parallel(2):\n      for rows in parallel(tiles(offsets[i] - 5, offsets[i + 1])):",
        True,
    ),
    "offsets": (
        "i in parallel(2):\n      for rows in parallel(tiles(offsets[i], minimum(offsets[i + 1], N))):",
        False,
    ),
    "chunks": (
        "i in parallel(4):\n      for rows in parallel(tiles(i * S, minimum((i + 1) * S, N))):",
        False,
    ),
    "two digits": ("i, j in parallel(S, 4):\n        rows = tile(j * S + i, N, size=1)", False),
}


@pytest.mark.parametrize("name", COVERS)
def test_a_value_counts_once(device, name):
    loop, may_meet = COVERS[name]
    kernel = attn.compile(f"""
kernel f(x: f32[N, 8], listed: i32[4], offsets: i32[3], step: bool[S]) -> (y: f32[N, 8]):
    for {loop}
        y[rows, :] = x[rows, :] * 2
""")
    x, step = torch.ones(100, 8, device=device), torch.ones(25, dtype=torch.bool, device=device)
    others = ints(device, 0, 30, 30, 50), ints(device, 0, 40, 100), step
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert (differentiate(lambda x: kernel(x, *others), [x], ones_for(x))[0] == 2).all()
    assert may_meet or not any("might store to one place" in str(each.message) for each in said)


def test_two_stores_that_meet(device):
    kernel = attn.compile("""
kernel f(x: f32[N]) -> (y: f32[N, N]):
    for i, j in parallel(N, N):
        y[i, j] = x[i] * x[j]
        y[j, i] = x[i] * x[j]
""")
    assert_gradients(kernel, lambda x: x.outer(x), torch.randn(9, device=device))


@pytest.mark.parametrize(
    ("before", "loop", "term"),
    [
        ("", "cols in tiles(n)", "dot(query, keys.T) / f32(n)"),
        ("", "cols in tiles(n)", "dot(f16(query / f32(n)), keys.T)"),
        ("query = f16(query / f32(n))", "cols in tiles(n)", "dot(query, keys.T)"),
        ("", "cols in tiles(minimum(n, rows.stop + 99))", "dot(query, keys.T) / f32(n)"),
        ("", "_ in range(1):\n          for cols in tiles(n)", "dot(f16(query / f32(n)), keys.T)"),
        (
            "query = f16(query / f32(n))",
            "cols in tiles(N):\n          if n > 0",
            "dot(query, keys.T)",
        ),
    ],
)
def test_an_empty_loop_with_an_infinite_factor(device, before, loop, term):
    kernel = attn.compile(f"""
kernel f(q: f16[B, M, 32], k: f16[B, N, 32], lengths: i32[B]) -> (o: f32[B, M, 32]):
    for b, rows in parallel(B, tiles(M)):
        acc, n, query = zeros(rows, 32), lengths[b], q[b, rows, :]
        {before}
        for {loop}:
            keys = k[b, cols, :]
            acc += dot(f16({term}), keys)
        o[b, rows, :] = acc
""")

    def formula(q, k):
        return torch.cat([torch.zeros_like(q[:1]), q[1:] @ k[1:].mT / 16 @ k[1:]])

    tensors = normal(2, 2, 16, 32, device=device)
    assert_gradients(lambda q, k: kernel(q, k, ints(device, 0, 16)), formula, *tensors)


@pytest.mark.parametrize(
    "lines",
    [
        "for j in range(N):; if j < n[b]:;  total += x[b, j] * f",
        "for j in range(n[b]):; total += x[b, j] * f; f *= 0.5",
        "total = sum(x[b, tile(0, n[b], size=64)] * f, axis=0)",
    ],
)
def test_an_infinite_factor_that_nothing_uses(device, lines):
    lines = lines.replace("; ", "\n            ")
    kernel = attn.compile(f"""
kernel f(x: f32[B, N], w: f32[B], n: i32[B]) -> (y: f32[B]):
    for b in parallel(B):
        f, total = w[b] / f32(n[b]), zeros(1, 1)
        {lines}
        y[b] = total
""")
    x, w = torch.ones(2, 4, device=device), torch.ones(2, device=device)
    d_x, d_w = differentiate(lambda *xw: kernel(*xw, ints(device, 0, 1)), [x, w], ones_for(w))
    assert d_w.tolist() == [0, 1] and d_x.tolist() == [[0, 0, 0, 0], [1, 0, 0, 0]]


def test_infinite_ties(device):
    kernel = attn.compile("""
kernel f(x: f32[M, N]) -> (y: f32[M]):
    for rows in parallel(tiles(M)):
        top = full(rows, 1, -inf)
        for cols in tiles(N):
            top = maximum(top, max(x[rows, cols], axis=1))
        y[rows] = top
""")
    x = torch.tensor([[1, math.inf, math.inf, 3], [-2, -1, -1, -1]], device=device)
    (gradient,) = differentiate(kernel, [x], ones_for(x[:, 0]))
    torch.testing.assert_close(gradient.cpu(), torch.tensor([[0, 3, 3, 0], [0, 2, 2, 2]]) / 6)


@pytest.mark.parametrize("has_ties", [False, True])
def test_a_running_maximum(device, has_ties):
    """The kernels of its gradient round the scores differently."""
    kernel = attn.compile("""
kernel f(q: f16[H, M, 128], k: f16[H, N, 128], p: f16[H, M, 32], r: f16[H, N, 32]) -> (z: f32[H, M]):
    for h, rows in parallel(H, tiles(M)):
        top = full(rows, 1, -inf)
        for cols in tiles(N):
            key = k[h, cols, :]
            s = dot(q[h, rows, :], key.T) + dot(p[h, rows, :], r[h, cols, :].T)
            top = maximum(top, max(tanh(s * rsqrt(sum(key * key, axis=1)).T / 9) * 3 + 0.1, axis=1))
        z[h, rows] = top
""")
    copies = 3 if has_ties else 1
    q, k, p, r = (normal(2, 100, d, device=device) for d in (128, 128, 32, 32))

    def formula(q, k, p, r):
        scores = ((q @ k.mT + p @ r.mT) / k.norm(dim=-1)[:, None] / 9).tanh() * 3
        return scores.amax(-1)

    weights = []
    ours = differentiate(kernel, [q, k.repeat(1, copies, 1), p, r.repeat(1, copies, 1)], weights)
    exact = differentiate(formula, [x.double() for x in (q, k, p, r)], weights)
    for i, (got, truth) in enumerate(zip(ours, exact, strict=True)):
        truth = truth.repeat(1, copies, 1) / copies if i % 2 else truth
        assert (got - truth).norm() <= 0.002 * truth.norm()


@pytest.mark.parametrize(
    "update",
    [
        "top = minimum(top, min(x[i, rows, :], axis=1))",
        "top = minimum(top, min(x[i, rows, :], axis=1) * 1.0)",
    ],
)
def test_a_running_minimum_over_numbers(device, update):
    kernel = attn.compile(f"""
kernel f(x: f32[L, M, 8], start: f32[M]) -> (y: f32[M]):
    for rows in parallel(tiles(M)):
        top = start[rows]
        for i in range(L):
            {update}
        y[rows] = top
""")
    x, start = torch.randn(5, 70, 8, device=device), torch.randn(70, device=device) - 2
    assert_gradients(kernel, lambda x, start: x.amin((0, 2)).minimum(start), x, start)


@pytest.mark.parametrize(
    "update",
    [
        "total = total * 0.5 + part",
        "total += part * part",
        "total += part + x[rows, 0]",
        "total += max(x[rows, cols], axis=1)",
        "total += part * f32(cols.start)",
        "total += part * f32(rows.start)",
        "total += part * count; count += 1",
        "total += sum(cumsum(x[rows, cols], axis=1), axis=1)",
        "total += part * sum(x[rows, 0], axis=0)",
        "total += sum(sin((cumsum(t, axis=1) + count) / 20), axis=1); count += part",
        "total += sum(sin((cumsum(t, axis=1) - count) / 20), axis=1); count += part",
        "total += sum(sin((cumsum(t, axis=1, reverse=True) + count) / 20), axis=1); count += part",
    ],
)
@pytest.mark.parametrize("schedule", [{}, {"block": 48, "consumers": 1}], ids=["default", "own"])
def test_a_program_that_sees_its_tiles(place, update, schedule):
    """Its gradient is that of the function that it computes when none is asked for."""
    update = update.replace("; ", "\n            ")
    source = f"""
kernel f(x: f32[M, N]) -> (y: f32[M]):
    for rows in parallel(tiles(M)):
        total, count = zeros(rows, 1), zeros(rows, 1)
        for cols in tiles(N):
            t = x[rows, cols]
            part = sum(t, axis=1)
            {update}
        y[rows] = total
"""
    kernel = attn.compile(source, schedule=schedule)
    # No step reaches a kink, since the elements of a row lie well apart.
    x = (torch.rand(250, 300).argsort(1) / 50 - 3).to(place)
    direction = torch.randn(250, 300).to(place)
    assert torch.equal(kernel(x), kernel(x.clone().requires_grad_()))
    weights = []
    (gradient,) = differentiate(kernel, [x], weights)
    change = (kernel(x + 1e-3 * direction) - kernel(x - 1e-3 * direction)) / 2e-3
    assert abs(change @ weights[0] - (gradient * direction).sum()) <= 0.02 * gradient.norm()


@pytest.mark.parametrize("d", [64, 128, 256])
@pytest.mark.parametrize("is_packed", [False, True])
def test_asking_for_a_gradient_changes_no_bit(device, d, is_packed):
    q, k, v = normal(3, 300, 2, d, device=device) * 2
    offsets = ints(device, 0, 10, 300)

    def call(q):
        if is_packed:
            return attn.attention_varlen(q, k, v, offsets, offsets, causal=True)
        return attn.attention(*(x.transpose(0, 1)[None] for x in (q, k, v)), causal=True)

    assert torch.equal(call(q), call(q.clone().requires_grad_()))


@pytest.mark.parametrize("extra", ["", "sinks", "softcap"])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_a_learned_scale_on_sharp_scores(device, extra, half):
    q, k, v = normal(3, 1, 8, 128, 64, dtype=half, device=device)
    sinks = torch.full((8,), 20.0, device=device)
    options = {"": {}, "sinks": {"sinks": sinks}, "softcap": {"softcap": 80.0}}[extra]

    def formula(scale, dtype):
        scores = (q.to(dtype) @ k.to(dtype).mT * scale[:, None, None]).to(dtype)
        scores = (scores / 80).tanh() * 80 if extra == "softcap" else scores
        sink = torch.full_like(scores[..., :1], 20 if extra == "sinks" else -math.inf)
        return torch.cat([scores, sink], -1).softmax(-1)[..., :-1] @ v.to(dtype)

    weights, scale = [], [torch.ones(8, device=device)]
    (ours,) = differentiate(lambda s: attn.attention(q, k, v, scale=s, **options), scale, weights)
    (truth,) = differentiate(lambda s: formula(s, torch.double), scale, weights)
    assert (ours - truth).norm() <= 0.01 * truth.norm()


ROW_FACTOR = """
kernel f(q: f16[N, 64], k: f16[N, 64], v: f16[N, 64], t: f32[N]) -> (o: f16[N, 64]):
    for rows in parallel(tiles(N)):
        acc, softmax = zeros(rows, 64), online_softmax(rows)
        for cols in tiles(N):
            weights, acc = softmax.step(dot(q[rows, :], k[cols, :].T) * t[rows], acc)
            acc += dot(f16(weights), v[cols, :])
        o[rows, :] = f16(softmax.normalize(acc))
"""


@pytest.mark.parametrize(("factor", "size"), [(500, 200), (1e-3, 1e-4)])
def test_a_learned_factor_times_the_queries_need_not_fit_f16(device, factor, size):
    q, k, v = normal(3, 150, 64, device=device)
    k = k * min(0.1 / factor / size, 1)
    tensors, weights = [q * size, k, v / size, torch.full((150,), float(factor), device=device)], []
    ours = differentiate(attn.compile(ROW_FACTOR), tensors, weights)[1]
    wide = [x.double() for x in tensors]
    truth = differentiate(lambda q, k, v, t: (q @ k.T * t[:, None]).softmax(1) @ v, wide, weights)[
        1
    ]
    assert (ours - truth).norm() <= 0.005 * truth.norm()


DOUBLING = {
    "branches": "if i > {n} - N:\n                t = t + x[rows + {n}, :]",
    "masks": "m = (m & (cols.T != {n})) & (m & (rows != {n}))",
    "bounds": "n = minimum(n + {n}, n * 2)",
    "clamps": "n = minimum(minimum(n, {n} + N), minimum(n, ids[{n}]))",
    "multiples": "n = where(i > {n}, n + 8, n + 16)",
    "weights": "w = where(cols.T != {n}, w * 0.5, w * 0.25)",
    "states": "t = t * 0.5 + t * 0.25",
}


@pytest.mark.parametrize("name", DOUBLING)
def test_shared_values_are_visited_once(name, tmp_path):
    """Each line doubles the ways to a value."""
    lines = "\n            ".join(DOUBLING[name].format(n=n) for n in range(40))
    is_bound = "n = " in lines
    (tmp_path / "f.attn").write_text(f"""
kernel f(x: f16[N, 64], ids: i32[N], i: i32) -> (y: f32[N, 64], z: f32[N, 64]):
    for rows in parallel(tiles(N)):
        t, acc, n, softmax = zeros(rows, 64), zeros(rows, 64), ids[0] * 8, online_softmax(rows)
        if True:
            {lines if is_bound else "pass"}
        for cols in tiles(n, n + minimum(n, N)):
            m = ids[cols].T <= rows
            {lines if name == "masks" else "pass"}
            w, acc = softmax.step(where(m, dot(x[rows, :], x[cols, :].T), -inf), acc)
            {"pass" if is_bound or name == "masks" else lines}
            acc += dot(f16(w), x[cols, :])
        y[rows, :], z[rows, :] = softmax.normalize(acc), t
""")
    command = [native.NATIVE / "bin" / "attn-translate", tmp_path / "f.attn", "--grad"]
    subprocess.run([*command, "--emit=mlir"], capture_output=True, check=True, timeout=120)


@pytest.mark.parametrize("middle", ["for j in range(2):", "if step > 0:"])
def test_the_result_of_a_loop_three_deep(device, middle):
    kernel = attn.compile(f"""
kernel f(x: f32[N, 3], step: i32) -> (y: f32[N]):
    for rows in parallel(tiles(N)):
        total = zeros(rows, 1)
        for i in range(2):
            {middle}
                inner = zeros(rows, 1)
                for k in range(3):
                    inner += x[rows, k] * f32(i + 1)
                total += inner * inner
        y[rows] = total
""")
    times = 2 if "range" in middle else 1
    x = normal(70, 3, dtype=torch.float, device=device)
    assert_gradients(lambda x: kernel(x, 1), lambda x: 5 * times * x.sum(1) ** 2, x)


def test_a_sum_that_a_branch_adds_to_itself(device):
    kernel = attn.compile("""
kernel f(x: f32[N, 4]) -> (y: f32[N]):
    for rows in parallel(tiles(N)):
        total = zeros(rows, 1)
        for i in range(4):
            term = x[rows, i]
            if i == 2:
                term = total
            total = term + total
        y[rows] = total
""")
    x = normal(70, 4, dtype=torch.float, device=device)
    assert_gradients(kernel, lambda x: 2 * (x[:, 0] + x[:, 1]) + x[:, 3], x)
