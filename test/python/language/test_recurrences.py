"""Kernels that carry a state from chunk to chunk, against the recurrence token by token."""

import math

import attn
import pytest
import torch
from support import EXAMPLES, ROOT, assert_close, differentiate, normal, tool

SOURCES = {
    "scalar_decay": EXAMPLES / "scalar_decay.attn",
    "delta_rule": EXAMPLES / "delta_rule.attn",
    "channel_decay": ROOT / "bench/programs/channel_decay.attn",
    "delta_powers": ROOT / "bench/programs/delta_powers.attn",
}
SHIPPED = ["scalar_decay", "delta_rule"]


def recur(q, k, v, a, beta=None, initial=None):
    state = q.new_zeros(*q.shape[:2], q.shape[3], v.shape[3]) if initial is None else initial
    outputs = []
    for t in range(q.shape[2]):
        state = state * a[:, :, t].exp().view(*q.shape[:2], -1, 1)
        key, written = k[:, :, t, None], v[:, :, t, None]
        if beta is not None:
            written = beta[:, :, t, None, None] * (written - key @ state)
        state = state + key.mT @ written
        outputs.append(q[:, :, t, None] @ state)
    return torch.cat(outputs, 2), state


def make_arguments(name, device, n, d=128, e=128, heads=2):
    def real(*shape):
        return torch.randn(1, heads, *shape, device=device)

    gates = real(n, d) if name == "channel_decay" else real(n)
    arguments = {
        "q": (real(n, d) / d**0.5).bfloat16(),
        "k": torch.nn.functional.normalize(real(n, d), dim=-1).bfloat16(),
        "v": real(n, e).bfloat16(),
        "a": torch.nn.functional.logsigmoid(gates + 4),
    }
    if name.startswith("delta"):
        arguments["beta"] = real(n).sigmoid()
    return arguments | ({"initial": real(d, e)} if name in SHIPPED else {})


def check(name, arguments):
    exact = recur(**{key: x.double() for key, x in arguments.items()})
    assert_close(attn.load(SOURCES[name])(**arguments), exact)


def check_gradients(name, arguments):
    def by_name(function):
        return lambda *tensors: function(**dict(zip(arguments, tensors, strict=True)))

    weights = []
    actual = differentiate(by_name(attn.load(SOURCES[name])), arguments.values(), weights)
    exact = differentiate(by_name(recur), [x.double() for x in arguments.values()], weights)
    assert_close(actual, exact, steps=4)


@pytest.mark.parametrize("name", SOURCES)
def test_forward(device, name):
    for n in (1, 64, 200, 1000 if device == "cuda" else 65):
        check(name, make_arguments(name, device, n))


@pytest.mark.parametrize("name", SOURCES)
def test_gradients(device, name):
    check_gradients(name, make_arguments(name, device, 150))


@pytest.mark.parametrize("name", SHIPPED)
@pytest.mark.parametrize(("d", "e"), [(64, 64), (64, 256), (96, 40)])
def test_other_widths(device, name, d, e):
    check(name, make_arguments(name, device, 150, d, e))


@pytest.mark.parametrize("name", [*SHIPPED, "channel_decay"])
def test_strong_decay_and_resets(device, name):
    arguments = make_arguments(name, device, 150)
    arguments["a"][:, :, 20:100] = -200 * torch.rand_like(arguments["a"][:, :, 20:100])
    arguments["a"][:, :, 120] = -math.inf
    check(name, arguments)
    check_gradients(name, arguments)


def test_a_key_that_repeats(device):
    """The powers of the triangular matrix then reach 1e17."""
    arguments = make_arguments("delta_rule", device, 150)
    arguments["k"] = torch.zeros_like(arguments["k"]).index_fill(
        -1, torch.arange(16).to(device), 0.25
    )
    arguments["a"].zero_()
    arguments["beta"].fill_(1)
    check("delta_rule", arguments)


@pytest.mark.parametrize("name", SHIPPED)
def test_a_state_continues_a_sequence(place, name):
    arguments, kernel = make_arguments(name, place, 192), attn.load(SOURCES[name])
    whole, final = kernel(**arguments)
    state = arguments.pop("initial")
    for part in (slice(128), slice(128, None)):
        o, state = kernel(**{key: x[:, :, part] for key, x in arguments.items()}, initial=state)
        assert torch.equal(o, whole[:, :, part])
    assert torch.equal(state, final)


@pytest.mark.parametrize("name", [*SHIPPED, "channel_decay"])
def test_nothing_spills(name):
    code = tool("translate", SOURCES[name], "--emit=sass")
    assert "HGMMA" in code
    assert "STL" not in code


SOLVE = """
kernel solve[T, N, E](a: T[B, N, N], b: T[B, N, E]) -> (x: f32[B, N, E]):
    for i in parallel(B):
        x[i, :, :] = solve_unit_lower(a[i, :, :], b[i, :, :])
"""


@pytest.mark.parametrize(
    ("dtype", "n", "e"), [(torch.half, 64, 128), (torch.bfloat16, 100, 24), (torch.float, 13, 8)]
)
def test_solve(device, dtype, n, e):
    def exact(a, b):
        return torch.linalg.solve_triangular(a.nan_to_num(), b, upper=False, unitriangular=True)

    a, b = (normal(2, n, size, dtype=dtype, device=device) for size in (n, e))
    a = a / 8 + torch.full_like(a, math.nan).triu()
    kernel, weights, steps = attn.compile(SOLVE), [], max(2**8 * torch.finfo(dtype).eps, 1e-3)
    assert_close([kernel(a, b)], [exact(a.double(), b.double())], steps)
    actual = differentiate(kernel, [a, b], weights)
    assert_close(actual, differentiate(exact, [a.double(), b.double()], weights), steps)


DOWN = """
kernel down[R, C](x: f32[N, C], w: f16[C, C]) -> (
    sums: f32[N, C], peaks: f32[N, C], wide: f32[N, C], tall: f32[N], parts: f32[N, C],
):
    for rows in parallel(tiles(N, size=R)):
        t = x[rows, :] + dot(f16(x[rows, :]), w[:, :])
        sums[rows, :] = cumsum(t, axis=0)
        peaks[rows, :] = cummax(t, axis=0, reverse=True)
        wide[rows, :] = t - min(t, axis=0)
        norms = sum(t * t, axis=1)
        tall[rows] = cumsum(norms, axis=0) + max(norms, axis=0) + sum(norms.T * f32(rows.T < rows), axis=1)
        parts[rows.start, :] = sum(t, axis=0).T
"""


@pytest.mark.parametrize(
    ("rows", "cols", "consumers"),
    [(64, 128, 2), (128, 40, 2), (50, 8, 1), (150, 24, 3), (100, 16, 1)],
)
def test_work_down_the_columns(device, rows, cols, consumers):
    x = torch.randint(-3, 4, (2 * rows + 7, cols), device=device).float()
    w = torch.eye(cols, device=device).roll(1, 1).half()
    kernel = attn.compile(DOWN, R=rows, schedule={"consumers": consumers})
    results = [y.split(rows) for y in kernel(x, w)]
    for t, *ours in zip((x + x.roll(1, 1)).split(rows), *results, strict=True):
        norms = t.square().sum(1)
        tall = 2 * norms.cumsum(0) - norms + norms.max()
        exact = [t.cumsum(0), t.flip(0).cummax(0).values.flip(0), t - t.amin(0), tall, t.sum(0)]
        torch.testing.assert_close([*ours[:4], ours[4][0]], exact, atol=0, rtol=0)
