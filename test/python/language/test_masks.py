"""Masks and biases of every make, element by element, and the first kernel that sums masks up."""

import attn
import pytest
import torch
from attn._core import native
from harness import describe, emulating
from support import assert_attention, assert_gradients, dense, normal

# The dot is of ones, so the result shows each element of the expression.
SHOWN = """
kernel shown(ones: f16[L, 16], ids: i32[L], a: i32, d: i32, size: i32[M, N]) -> (o: f32[M, N]):
    for rows in parallel(tiles(M)):
        for cols in tiles(N):
            i, j = rows, cols.T
            o[rows, cols] = EXPRESSION * dot(ones[rows, :], ones[cols, :].T) / 16
"""


def div(x, d):
    return x // d if d else x * 0


def mod(x, d):
    return x % d if d else x * 0


EXPRESSIONS = {
    "(i // d == j // d)": lambda i, j, a, d, ids: div(i, d) == div(j, d),
    "(abs(i // d - j // d) <= a)": lambda i, j, a, d, ids: (div(i, d) - div(j, d)).abs() <= a,
    "((j // d > i - 90) ^ (j // 7 != i // 9) ^ (a - j // d >= i // 50))": lambda i, j, a, d, ids: (
        (div(j, d) > i - 90) ^ (j // 7 != i // 9) ^ (a - div(j, d) >= i // 50)
    ),
    "((j // d + a) // 3 < i // 40)": lambda i, j, a, d, ids: (div(j, d) + a) // 3 < i // 40,
    "((i % d == j % d) | (j % d >= d - a))": lambda i, j, a, d, ids: (
        (mod(i, d) == mod(j, d)) | (mod(j, d) >= d - a)
    ),
    "((minimum(i % d, 20) - 2 * (j % d) > a) & (j != i + a))": lambda i, j, a, d, ids: (
        (mod(i, d).clamp(max=20) - 2 * mod(j, d) > a) & (j != i + a)
    ),
    "((i + j + a) % d < 2)": lambda i, j, a, d, ids: mod(i + j + a, d) < 2,
    "((ids[cols].T <= ids[rows] + a) & ((i ^ j) % 5 > 0))": lambda i, j, a, d, ids: (
        (ids[j] <= ids[i] + a) & ((i ^ j) % 5 > 0)
    ),
    "((i - j + a) // d)": lambda i, j, a, d, ids: div(i - j + a, d),
    "(ids[abs(2 * i - 2 * j)] % d + log1p(f32(i + j)))": lambda i, j, a, d, ids: (
        mod(ids[(2 * i - 2 * j).abs()], d) + (i + j).log1p()
    ),
    "((ids[cols].T * 99991 - i) // d % 1000)": lambda i, j, a, d, ids: (
        div(ids[j] * 99991 - i, d) % 1000
    ),
}


@pytest.mark.parametrize("expression", EXPRESSIONS)
@pytest.mark.parametrize("schedule", ["consumers=2,block=128", "consumers=3,block=48"])
def test_each_element(device, expression, schedule):
    source = SHOWN.replace("EXPRESSION", expression)
    kernel = attn.compile(source, schedule=schedule)
    ids = torch.randint(-9, 9, (700,))
    ids[[5, 200]] = torch.tensor([-(2**31), 2**31 - 1])
    i, j = torch.arange(203)[:, None], torch.arange(261)
    for a, d in [(2, 37), (3, -37), (0, 0), (1, 1), (-5, -1), (2**31 - 1, 3), (1, -(2**31))]:
        expected = EXPRESSIONS[expression](i, j, a, d, ids).float().expand(203, 261)
        inputs = torch.ones(700, 16).half(), ids.int(), torch.zeros(203, 261).int()
        ones, own_ids, size = (x.to(device) for x in inputs)
        torch.testing.assert_close(kernel(ones, own_ids, a, d, size).cpu(), expected)


ATTEND = """
kernel attend[T = f16](
    q: T[B, H, M, 16], k: T[B, H, N, 16], v: T[B, H, N, 16], scale: f32, mask: bool[B, H, M, N] = None,
    ids: i32[B, N] = None,
) -> (o: T[B, H, M, 16]):
    for b, h, rows in parallel(B, H, tiles(M)):
        acc, softmax = zeros(rows, 16), online_softmax(rows)
        for cols in tiles(N):
            s, j = dot(q[b, h, rows, :], k[b, h, cols, :].T), cols.T
            weights, acc = softmax.step(SCORES, acc)
            acc += dot(T(weights), v[b, h, cols, :])
        o[b, h, rows, :] = T(softmax.normalize(acc))
"""


def count_visits(kernel, heads, m, n, **arguments):
    """A NaN in a block's values gets through its dot whatever the mask, unless it is skipped."""
    q, k, v = normal(1, heads, m, 16), normal(1, heads, n, 16), torch.zeros(1, heads, n, 16).half()
    v[..., torch.arange(0, n, 128), torch.arange(-(-n // 128))] = torch.nan
    with emulating():
        return int(kernel(q, k, v, **arguments)[0, -1, ::128].isnan().sum())


@pytest.mark.emulator
@pytest.mark.parametrize(
    "scores",
    [
        "where(j <= rows, s, -inf) * scale",
        "s * scale + where(j <= rows, 0, -inf)",
        "s * scale + where(j > rows, -inf, 0) + f32(j)",
        "where(j > rows, -inf, s) / scale - tanh(s)",
    ],
)
def test_skipping_survives_the_spelling(scores):
    kernel = attn.compile(ATTEND.replace("SCORES", scores), schedule="consumers=2,block=128")
    assert count_visits(kernel, 1, 384, 384, scale=0.25) == 6


@pytest.mark.emulator
def test_weights_that_a_factor_hides_are_skipped():
    source = ATTEND.replace("weights, acc = softmax.step(SCORES, acc)", "weights = s * (j <= rows)")
    source = source.replace(
        "T(weights), v[b, h, cols, :])", "T(weights * s), v[b, h, cols, :]) / s_"
    )
    source = source.replace("s_", "f32(q[b, h, rows, 0])").replace("softmax.normalize(acc)", "acc")
    kernel = attn.compile(source, schedule="consumers=2,block=128")
    assert count_visits(kernel, 1, 384, 384, scale=0.25) == 6


def test_a_negative_scale_turns_a_mask_round(device):
    kernel = attn.compile(ATTEND.replace("SCORES", "where(j <= rows, s, -inf) * scale"))
    q, k, v = (normal(1, 1, 500, 16, device=device) for _ in range(3))
    assert kernel(q, k, v, -1.0)[0, 0, :-1].isnan().all()


def window(m, n):
    distance = torch.arange(m)[:, None] - torch.arange(n)
    return (distance >= 0) & (distance < 200)


@pytest.mark.emulator
def test_a_matrix_skips_blocks():
    source = ATTEND.replace("SCORES", "where(mask[b, h, rows, cols], s * scale, -inf)")
    kernel = attn.compile(source, schedule="consumers=2,block=128")
    assert (
        count_visits(kernel, 1, 1024, 1024, scale=0.25, mask=window(1024, 1024)[None, None]) == 21
    )


@pytest.mark.emulator
def test_a_mask_without_bounds_skips_blocks():
    source = ATTEND.replace("SCORES", "where(sqrt(f32(rows - j)) < 14, s * scale, -inf)")
    kernel = attn.compile(source, schedule="consumers=2,block=128")
    assert count_visits(kernel, 8, 1024, 1024, scale=0.25) == 21


@pytest.mark.parametrize("schedule", ["consumers=2,block=128", "consumers=3,block=48"])
@pytest.mark.parametrize("is_shared", [True, False])
def test_a_matrix_that_is_summed_up(device, schedule, is_shared):
    m, n = 530, 1700
    mask = torch.stack([window(m, n), ~window(m, n)])[None]
    mask[..., 300, 1000] ^= True
    mask = (mask[:, :1].to(device).expand(1, 2, m, n) if is_shared else mask).to(device)
    source = ATTEND.replace("SCORES", "where(~mask[b, h, rows, cols], -inf, s * scale)")
    kernel = attn.compile(source, schedule=schedule)
    q, k, v = (normal(1, 2, length, 16, device=device) for length in (m, n, n))
    assert_attention(kernel(q, k, v, 0.25, mask), q, k, v, visible=mask)


def test_ids_that_are_summed_up(device):
    """Both passes have a first kernel."""
    source = ATTEND.replace("SCORES", "where(ids[b, cols].T == ids[b, rows], s * scale, -inf)")
    kernel, ids = attn.compile(source), (torch.arange(1000, device=device)[None] // 270).int()
    visible = ids == ids.T
    assert_gradients(
        lambda *qkv: kernel(*qkv, 0.25, ids=ids),
        lambda *qkv: dense(*qkv, visible)[0],
        *[normal(1, 8, 1000, 16, device=device) for _ in range(3)],
    )


def test_the_table_is_optional():
    """Callers that pass no workspace, and small calls, do without it."""
    kernel = attn.compile(ATTEND.replace("SCORES", "where(mask[b, h, rows, cols], s, -inf)"))
    q, mask = normal(1, 1, 8, 16), torch.ones(1, 1, 8, 8, dtype=torch.bool)
    description = describe(kernel, {"q": q, "mask": mask}, native.Stage.CUBIN)
    assert [each["optional"] for each in description["temporaries"]] == [True]
    assert "attn.program" not in description["program"] and "block=" in description["schedule"]
