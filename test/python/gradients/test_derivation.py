"""Gradients of programs that are not in the gallery, each against autograd of a dense formula."""

import math
import warnings

import attn
import pytest
import torch
from support import EXAMPLES, assert_gradients, normal, tool
from torch.nn.functional import logsigmoid, pad

N, D = 150, 32
ATTEND = """
kernel f[T, D](q: T[H, N, D], k: T[H, N, D], v: T[H, N, D]{inputs}) -> (o: T[H, N, D]):
    for h, rows in parallel(H, tiles(N)):
        query = q[h, rows, :]
        {before}
        acc, softmax = zeros(rows, D), online_softmax(rows)
        for cols in tiles(N):
            s = dot(query, k[h, cols, :].T) * 0.2
            {edit}
            weights, acc = softmax.step(where(cols.T <= rows, s, -inf), acc)
            acc += dot(T(weights), v[h, cols, :])
        o[h, rows, :] = T({after})
"""


def attend(q, k, v, edit=lambda s: s):
    i = torch.arange(q.shape[1], device=q.device)
    scores = edit(q @ k.mT * 0.2).to(q.dtype)
    return scores.masked_fill(i > i[:, None], -math.inf).softmax(-1) @ v


def far(x):
    i = torch.arange(N, device=x.device)
    return i[:, None] - i


def check(device, source, formula, *shapes, deterministic=False, **others):
    """A shape stands for a tensor of f16, and a list for one of f32."""
    tensors = [
        normal(*shape, device=device, dtype=torch.float if isinstance(shape, list) else torch.half)
        for shape in shapes
    ]
    others = {name: x.to(device) if torch.is_tensor(x) else x for name, x in others.items()}
    kernel = attn.compile(source, deterministic=deterministic)
    assert_gradients(lambda *x: kernel(*x, **others), lambda *x: formula(*x, **others), *tensors)


QKV = [(2, N, D)] * 3
# The parts of ATTEND, the formula, and the shapes of further inputs.
VARIANTS = {
    "learned temperature": (
        {"inputs": ", t: f32[H]", "edit": "s *= exp(t[h])"},
        lambda q, k, v, t: attend(q, k, v, lambda s: s * t.exp()[:, None, None]),
        [2],
    ),
    "gathered relative bias": (
        {
            "inputs": ", table: f32[H, 9]",
            "edit": "s += table[h, minimum(abs(rows - cols.T) // 4, 8)]",
        },
        lambda q, k, v, t: attend(q, k, v, lambda s: s + t[:, (far(s).abs() // 4).clamp(max=8)]),
        [2, 9],
    ),
    "forget gates": (
        {"inputs": ", c: f32[H, N]", "edit": "s += c[h, rows] - c[h, cols].T"},
        lambda q, k, v, c: attend(q, k, v, lambda s: s + c[..., None] - c[:, None]),
        [2, N],
    ),
    "normalised query with learned weights": (
        {
            "inputs": ", w: f32[D]",
            "before": "query = T(query * rsqrt(sum(query * query, axis=1) / D) * w[:].T)",
        },
        lambda q, k, v, w: attend((q * q.square().mean(-1, True).rsqrt() * w).to(q.dtype), k, v),
        [D],
    ),
    "projected query and gated output": (
        {
            "inputs": ", w: T[D, D], g: T[H, N, D]",
            "before": "query = T(dot(query, w[:, :]) * 0.2)",
            "after": "softmax.normalize(acc) * sigmoid(g[h, rows, :])",
        },
        lambda q, k, v, w, g: attend(q @ w * 0.2, k, v) * g.sigmoid(),
        (D, D),
        (2, N, D),
    ),
    "bias that the heads share": (
        {"inputs": ", bias: T[N, N]", "edit": "s += bias[rows, cols]"},
        lambda q, k, v, bias: attend(q, k, v, lambda s: s + bias),
        (N, N),
    ),
    "second dot against learned positions": (
        {"inputs": ", p: T[N, D]", "edit": "s += dot(query, p[cols, :].T) * 0.1"},
        lambda q, k, v, p: attend(q, k, v, lambda s: s + q @ p.T * 0.1),
        (N, D),
    ),
    "branch on the head": (
        {"edit": "if h == 1:\n                s = tanh(s)"},
        lambda q, k, v: attend(q, k, v, lambda s: torch.stack([s[0], s[1].tanh()])),
    ),
}


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", VARIANTS)
def test_variant(device, name, deterministic):
    parts, formula, *shapes = VARIANTS[name]
    blank = {"inputs": "", "before": "", "edit": "", "after": "softmax.normalize(acc)"}
    source = ATTEND.format(**blank | parts)
    check(device, source, formula, *QKV, *shapes, deterministic=deterministic)


def test_several_accumulators(device):
    source = """
kernel f[T, D](q: T[H, N, D], k: T[H, N, D], v: T[H, N, D]) -> (o: T[H, N, D], entropy: f32[H, N]):
    for h, rows in parallel(H, tiles(N)):
        mean, square, inner = zeros(rows, D), zeros(rows, D), zeros(rows, 1)
        softmax = online_softmax(rows)
        for cols in tiles(N):
            s, values = dot(q[h, rows, :], k[h, cols, :].T) * 0.2, v[h, cols, :]
            w, mean, square, inner = softmax.step(s, mean, square, inner)
            mean += dot(T(w), values)
            square += dot(T(w), T(values * values))
            inner += sum(w * s, axis=1)
        o[h, rows, :] = T(softmax.normalize(square) - softmax.normalize(mean) ** 2)
        entropy[h, rows] = softmax.lse() - softmax.normalize(inner)
"""

    def formula(q, k, v):
        s = q @ k.mT * 0.2
        w = s.softmax(-1)
        return w @ (v * v) - (w @ v) ** 2, s.logsumexp(-1) - (w * s).sum(-1)

    check(device, source, formula, *QKV)


def test_two_loops_share_a_softmax(device):
    source = """
kernel f[T, D](q: T[H, N, D], k: T[H, N, D], v: T[H, N, D], memory: T[M, D]) -> (o: T[H, N, D]):
    for h, rows in parallel(H, tiles(N)):
        acc, softmax = zeros(rows, D), online_softmax(rows)
        for slots in tiles(M):
            w, acc = softmax.step(dot(q[h, rows, :], memory[slots, :].T) * 0.2, acc)
            acc += dot(T(w), memory[slots, :])
        for cols in tiles(maximum(rows.start - 20, 0), rows.stop):
            s = dot(q[h, rows, :], k[h, cols, :].T) * 0.2
            w, acc = softmax.step(where((cols.T <= rows) & (cols.T >= rows - 20), s, -inf), acc)
            acc += dot(T(w), v[h, cols, :])
        o[h, rows, :] = T(softmax.normalize(acc))
"""

    def formula(q, k, v, memory):
        k, v = (torch.cat([memory.expand(2, -1, -1), x], 1) for x in (k, v))
        hidden = pad((far(q) < 0) | (far(q) > 20), (7, 0))
        return (q @ k.mT * 0.2).masked_fill(hidden, -math.inf).softmax(-1) @ v

    check(device, source, formula, *QKV, (7, D))


def test_scan_with_a_carry(device):
    source = """
kernel f[T, D](q: T[H, N, D], k: T[H, N, D], v: T[H, N, D]) -> (o: T[H, N, D]):
    for h, rows in parallel(H, tiles(N)):
        acc, softmax, before = zeros(rows, D), online_softmax(rows), zeros(rows, 1)
        for cols in reversed(tiles(N)):
            s = dot(q[h, rows, :], k[h, cols, :].T) * 0.2
            gates = where(cols.T <= rows, log(sigmoid(s + 3)), 0)
            s += before + cumsum(gates, axis=1, reverse=True)
            before += sum(gates, axis=1)
            w, acc = softmax.step(where(cols.T <= rows, s, -inf), acc)
            acc += dot(T(w), v[h, cols, :])
        o[h, rows, :] = T(softmax.normalize(acc))
"""

    def edit(s):
        return s + logsigmoid(s + 3).tril().flip(-1).cumsum(-1).flip(-1)

    check(device, source, lambda *qkv: attend(*qkv, edit), *QKV)


def test_carried_state(device):
    source = """
kernel f[T, D](q: T[H, N, D], k: T[H, N, D], v: T[H, N, D], g: f32[H]) -> (o: T[H, N, D]):
    for h in parallel(H):
        state, rate = zeros(D, D), log(sigmoid(g[h] + 3))
        for rows in tiles(N, size=64):
            query, keys, values = q[h, rows, :], k[h, rows, :], v[h, rows, :]
            cols = tile(rows.start, N, size=64)
            s = dot(query, k[h, cols, :].T) * exp(rate * f32(rows - cols.T))
            inside = dot(T(where(cols.T <= rows, s, 0)), v[h, cols, :])
            outside = dot(query, T(state)) * exp(rate * f32(rows - rows.start + 1))
            o[h, rows, :] = T((inside + outside) * 0.05)
            faded = T(keys * exp(rate * f32(rows.start + 63 - rows)))
            state = state * exp(rate * 64) + dot(faded.T, values)
"""

    def formula(q, k, v, g):
        decay = (logsigmoid(g + 3)[:, None, None] * far(q).abs()).exp().tril()
        return (q @ k.mT * decay).to(q.dtype) @ v * 0.05

    check(device, source, formula, *QKV, [2])


def test_gathered_rows(device):
    source = """
kernel f[T, D](q: T[B, H, D], cache: T[N, D], ids: i32[B, L]) -> (o: T[B, H, D]):
    for b, heads in parallel(B, tiles(H)):
        acc, softmax = zeros(heads, D), online_softmax(heads)
        for chosen in tiles(L):
            keys = cache[ids[b, chosen], arange(D).T]
            w, acc = softmax.step(dot(q[b, heads, :], keys.T) * 0.2, acc)
            acc += dot(T(w), keys)
        o[b, heads, :] = T(softmax.normalize(acc))
"""

    def formula(q, cache, ids):
        return (q @ cache[ids].mT * 0.2).softmax(-1) @ cache[ids]

    ids = torch.randint(0, 50, (3, 70), dtype=torch.int32)
    for deterministic in (False, True):
        check(device, source, formula, (3, 8, D), (50, D), ids=ids, deterministic=deterministic)


def test_softmax_that_is_read_on_the_way(device):
    source = """
kernel f(x: f32[M, N]) -> (y: f32[M, 3]):
    for rows in parallel(tiles(M)):
        softmax = online_softmax(rows)
        for cols in tiles(N, size=16):
            weights = softmax.step(x[rows, cols])
            y[rows, cols.start // 16] = softmax.lse()
"""
    check(device, source, lambda x: x.logcumsumexp(1)[:, [15, 31, 39]], [70, 40])


def test_loop_with_loaded_bounds_whose_order_matters(device):
    source = """
kernel f(x: f32[B, M, 8], steps: i32[B]) -> (y: f32[B, M, 8]):
    for b, rows in parallel(B, tiles(M)):
        value = x[b, rows, :]
        for _ in range(steps[b]):
            value = tanh(value) + 0.5 * x[b, rows, :]
        y[b, rows, :] = value
"""

    def formula(x, steps):
        values = [x]
        for _ in range(5):
            values.append(values[-1].tanh() + 0.5 * x)
        return torch.stack(values)[steps, [0, 1, 2]]

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        check(device, source, formula, [3, 20, 8], steps=torch.tensor([0, 5, 2], dtype=torch.int32))
    assert any("quadratic time" in str(each.message) for each in said)


def test_only_the_last_store_counts(device):
    source = """
kernel f(x: f32[M, 16]) -> (y: f32[M, 16], total: f32[16]):
    for rows in parallel(tiles(M)):
        y[rows, :] = x[rows, :] * 2
        y[rows, 0:8] = x[rows, 8:16] ** 2
        y[rows, 4:12] += x[rows, 0:8]
        total[:] += sum(x[rows, :], axis=0).T
"""

    def formula(x):
        return torch.cat([x[:, 8:] ** 2, 2 * x[:, 8:]], 1) + pad(x[:, :8], (4, 4)), x.sum(0)

    check(device, source, formula, [N, 16])


def test_names_that_the_derivation_would_take(place):
    source = """
kernel f(x: f32[M], d_x: f32[M], d_y: f32[M], deterministic: f32) -> (y: f32[M]):
    for rows in parallel(tiles(M)):
        y[rows] = x[rows] * d_x[rows] * d_y[rows] * deterministic
"""
    kernel = attn.compile(source)
    assert_gradients(
        lambda *x: kernel(*x, deterministic=2.0),
        lambda x, y, z: x * y * z * 2,
        *torch.randn(3, 9, device=place),
    )


RULES = {
    "x / y - y": lambda x, y: x / y - y,
    "-x * abs(y - 1)": lambda x, y: -x * (y - 1).abs(),
    "exp(x) + exp2(y)": lambda x, y: x.exp() + y.exp2(),
    "log(y) * log2(y + x * x)": lambda x, y: y.log() * (y + x * x).log2(),
    "tanh(x) * sigmoid(y)": lambda x, y: x.tanh() * y.sigmoid(),
    "sqrt(y) * x + rsqrt(y)": lambda x, y: y.sqrt() * x + y.rsqrt(),
    "y ** x + x ** 3": lambda x, y: y**x + x**3,
    "floor(y) * x + x % y": lambda x, y: y.floor() * x + x % y,
    "silu(x) * softplus(y * x * 99) + ceil(x) * y": lambda x, y: (
        x * x.sigmoid() * (y * x * 99).logaddexp(x * 0) + x.ceil() * y
    ),
    "clamp(x, -0.5, 1) + clamp(x, min=y) * 2": lambda x, y: (
        x.maximum(torch.tensor(-0.5)).minimum(torch.tensor(1)) + x.maximum(y) * 2
    ),
    "x * stop_gradient(x * y) + y": lambda x, y: x * (x * y).detach() + y,
    "x * stop_gradient(ys[b, 0, 0]) * y": lambda x, y: x * y[0, 0].detach() * y,
    "maximum(x, y) + 2 * minimum(x, y)": lambda x, y: x.maximum(y) + 2 * x.minimum(y),
    "where(x > 0, log(x), y)": lambda x, y: torch.where(x > 0, x.clamp(min=0.1).log(), y),
    "f32(e4m3(x)) * y": lambda x, y: x * y,
    "y * max(x, axis=1) + min(y, axis=0)": lambda x, y: y * x.amax(1, True) + y.amin(0, True),
    "x * sum(y, axis=0) + prod(x, axis=1)": lambda x, y: x * y.sum(0, True) + x.prod(1, True),
    "cumsum(x, axis=0) * cumprod(y, axis=1)": lambda x, y: x.cumsum(0) * y.cumprod(1),
    "cumprod(x, axis=1, reverse=True)": lambda x, y: x.flip(1).cumprod(1).flip(1),
    "cummax(x, axis=1) + cummin(y, axis=0)": lambda x, y: x.cummax(1)[0] + y.cummin(0)[0],
    "dot(x.T, y) + dot(y, x.T).T": lambda x, y: x.T @ y + x @ y.T,
    "concat((x * y)[:, 3:8], (x + y)[:, 1:4], axis=1)": lambda x, y: torch.cat(
        [(x * y)[:, 3:], (x + y)[:, 1:4]], 1
    ),
}


@pytest.mark.parametrize("expression", RULES)
def test_rule(device, expression):
    """The inputs are multiples of a half, so they have zeros and ties."""
    kernel = attn.compile(f"""
kernel f(xs: f32[B, 8, 8], ys: f32[B, 8, 8]) -> (z: f32[B, 8, 8]):
    for b in parallel(B):
        x, y = xs[b, :, :], ys[b, :, :]
        z[b, :, :] = {expression}
""")
    x, y = torch.randint(-3, 4, (3, 8, 8)) / 2, torch.randint(1, 5, (3, 8, 8)) / 2

    def formula(*pair):
        return torch.stack([RULES[expression](*each) for each in zip(*pair, strict=True)])

    assert_gradients(kernel, formula, x.to(device), y.to(device))


@pytest.mark.parametrize("result", ["softmax.normalize(acc)", "softmax.normalize(acc * 2) / 2"])
def test_a_softmax_that_is_read_in_a_branch(device, result):
    source = ATTEND.format(inputs="", before="", edit="", after="y").replace(
        "        o[h,",
        f"        y = zeros(rows, D)\n        if h > 0:\n            y = {result}\n        o[h,",
    )
    check(device, source, lambda *x: pad(attend(*x)[1:], (0, 0, 0, 0, 1, 0)), *QKV)


def test_a_stopped_gradient_outside_the_loop_and_beside_a_softmax(device):
    source = ATTEND.format(
        inputs="",
        before="",
        edit="",
        after="softmax.normalize(acc) * gain * stop_gradient(softmax.lse())",
    ).replace("    for h", "    gain = stop_gradient(v[0, 0, 0])\n    for h", 1)

    def formula(q, k, v):
        lse = (q @ k.mT * 0.2).masked_fill(far(q) < 0, -math.inf).logsumexp(-1, keepdim=True)
        return attend(q, k, v) * (v[0, 0, 0] * lse).detach()

    check(device, source, formula, *QKV)


def test_a_training_step_says_each_remark_once():
    source = ATTEND.format(
        inputs=", gain: f32[H]",
        before="faded = zeros(rows, 1)",
        edit="faded = tanh(faded + sum(s, axis=1) * gain[h])",
        after="softmax.normalize(acc) + faded",
    )
    inputs = [x.requires_grad_() for x in (*(normal(*shape) for shape in QKV), torch.ones(2))]
    with pytest.warns(attn.CompileWarning) as said:
        attn.compile(source + "# once")(*inputs).sum().backward()
    assert "".join(str(each.message) for each in said).count("keeps a tape") == 1


@pytest.mark.parametrize("half", ["f16", "bf16"])
def test_only_bf16_runs_its_loop_again_for_a_learned_factor(half):
    said = tool("translate", EXAMPLES / "alibi.attn", f"-DT={half}", "--grad", with_messages=True)
    assert ("runs its loop once more" in said) == (half == "bf16")
