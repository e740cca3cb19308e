"""Where stores land, in which order, and what add-stores sum to."""

import itertools
import math

import attn
import pytest
import torch
from support import EXAMPLES, assert_accurate, dense, distances, normal, tool


@pytest.mark.parametrize("width", [1, 7, 63, 100, 127, 129, 250])
def test_a_store_stays_inside_its_view(device, width):
    x, w = normal(70, 64, device=device), normal(64, width, device=device)
    bias, wide = torch.randn(width, device=device), torch.full((70, 256), 7, device=device).half()
    attn.load(EXAMPLES / "matmul.attn")(x, w, bias, y=wide[:, :width])
    expected = (x.float() @ w.float() + bias).relu().half()
    torch.testing.assert_close(wide[:, :width], expected, atol=2e-2, rtol=2e-3)
    assert (wide[:, width:] == 7).all()


@pytest.mark.parametrize("dtype", [torch.half, torch.float32])
@pytest.mark.parametrize("width", [4, 20, 60])
def test_a_store_of_fixed_width_stays_inside_too(device, width, dtype):
    kernel = attn.compile(f"""
kernel copy[T, W](x: T[N, W]) -> (y: T[N, W]):
    for rows in parallel(tiles(N)):
        y[rows, :] {"+=" if dtype == torch.float32 else "="} x[rows, :]
""")
    x = normal(200, width - 1, dtype=dtype, device=device)
    wide = torch.full((200, 64), 7, dtype=dtype, device=device)
    kernel(x, y=wide[:, : width - 1])
    assert torch.equal(wide[:, : width - 1], x) and (wide[:, width - 1 :] == 7).all()


OVERWRITES = {
    "o[rows, :] = t\no[rows, 0:8] = 0": lambda x: torch.cat([0 * x[:, :8], x[:, 8:]], 1),
    "o[rows, 0:8] = 0\no[rows, :] = t": lambda x: x,
    "o[rows, :] = t\no[rows, :] = f16(-t)": lambda x: -x,
    "o[rows, :] = t\no[rows, 3] = f16(9)": lambda x: x.index_fill(1, torch.tensor(3), 9),
    "o[rows, :] = t\no[rows.start, :] = f16(zeros(1, 64))": lambda x: x.index_fill(
        0, torch.arange(0, len(x), 128), 0
    ),
    "for i in range(3):\n    o[rows, :] = f16(t * i)": lambda x: x * 2,
    "o[rows, :] = t\nif N > 1:\n    o[rows, 32:64] = t[:, 0:32]": lambda x: x[:, :32].repeat(1, 2),
}


@pytest.mark.parametrize("schedule", ["", "store_cols=0"])
@pytest.mark.parametrize("stores", OVERWRITES)
def test_the_last_store_of_an_iteration_wins(device, stores, schedule):
    body = stores.replace("\n", "\n        ")
    kernel = attn.compile(
        f"""
kernel overwrite(x: f16[N, 64]) -> (o: f16[N, 64]):
    for rows in parallel(tiles(N, size=128)):
        t = x[rows, :]
        {body}
""",
        schedule=schedule,
    )
    x = normal(3000 if device == "cuda" else 300, 64)
    assert torch.equal(kernel(x.to(device)).cpu(), OVERWRITES[stores](x))


def test_add_stores_start_at_zero_and_sum_over_iterations(device):
    kernel = attn.compile("""
kernel sums(x: f32[B, N, 64]) -> (by_place: f32[N, 64], by_row: f32[N], by_col: f32[64], all: f32[1]):
    for b, rows in parallel(B, tiles(N, size=64)):
        t = x[b, rows, :]
        by_place[rows, :] += t
        by_row[rows] -= sum(t, axis=1)
        by_col[:] += sum(t, axis=0)
        all[0] += 1
""")
    x = torch.randn(5, 150, 64, device=device)
    given = torch.full((150, 64), math.nan, device=device)
    results = kernel(x, by_place=given)
    expected = x.sum(0), -x.sum((0, 2)), x.sum((0, 1)), torch.tensor([15.0], device=device)
    torch.testing.assert_close(results, expected, atol=2e-4, rtol=1e-4)
    assert not kernel(x[:0])[0].any()


@pytest.mark.parametrize(("n", "d"), [(1, 64), (113, 128), (250, 64), (640, 128), (1023, 128)])
def test_a_backward_pass_by_hand(device, n, d):
    q, k, v, do = (normal(1, 2, n, d, device=device) for _ in range(4))

    def differentiate(dtype):
        inputs = [x.detach().to(dtype).requires_grad_() for x in (q, k, v)]
        o, lse = dense(*inputs, visible=distances(q, k) >= 0)
        return o, lse, torch.autograd.grad(o, inputs, do.to(dtype))

    o, lse, exact = differentiate(torch.double)
    delta = (o * do).sum(-1).detach().float()
    results = attn.load(EXAMPLES / "backward.attn")(q, k, v, do, lse.detach().float(), delta)
    for result, truth, baseline in zip(results, exact, differentiate(torch.half)[2], strict=True):
        assert (result - truth).abs().max() <= 2 * (baseline - truth).abs().max() + 1e-3
    assert_accurate(results[2], exact[2], differentiate(torch.half)[2][2])


@pytest.mark.parametrize("d", [64, 128])
def test_five_dots_compile_well(d):
    explanation = tool("translate", EXAMPLES / "backward.attn", f"-DD={d}", "--explain")
    assert explanation.count(": a dot of") == 5 and "padding" not in explanation
    assert "empty (skipped)" in explanation and "consumers=2" in explanation


@pytest.mark.parametrize("dtype", [torch.half, torch.float])
@pytest.mark.parametrize("offset", [0, 1])
def test_threads_store_pairs_only_where_those_are_aligned(device, dtype, offset):
    source = """
kernel double[T](x: T[N, 24]) -> (y: T[N, 24]):
    for rows in parallel(tiles(N)):
        y[rows, :] = T(x[rows, :] * 2)
"""
    x = torch.randn(70, 24, device=device).to(dtype)
    room = x.new_zeros(70, 26)
    attn.compile(source, schedule="store_cols=0")(x, y=room[:, offset : offset + 24])
    assert torch.equal(room, torch.nn.functional.pad(2 * x, (offset, 2 - offset)))


@pytest.mark.parametrize(
    "offsets", [[0, 100, 300], [70, 71, 71, 200], [250, 260, 10, 40], [-5, 400], [90], []]
)
@pytest.mark.parametrize(("width", "dtype"), [(4, torch.half), (72, torch.half), (64, torch.float)])
def test_an_output_that_starts_as_zeros(device, offsets, width, dtype):
    kernel = attn.compile("""
kernel copy[T, W](x: T[G, N, H, W], offsets: i32[Z]) -> (y: T[G, N, H, W] = 0):
    for s, g, h in parallel(Z - 1, G, H):
        for rows in tiles(maximum(offsets[s], 0), minimum(offsets[s + 1], N), size=64):
            y[g, rows, h, :] = x[g, rows, h, :]
""")
    x = normal(2, 300, 3, width, dtype=dtype, device=device)
    y, expected = torch.full_like(x, 7), torch.zeros_like(x)
    kernel(x, torch.tensor(offsets, dtype=torch.int, device=device), y=y)
    for start, stop in itertools.pairwise(offsets):
        expected[:, max(start, 0) : stop] = x[:, max(start, 0) : stop]
    assert torch.equal(y, expected)


@pytest.mark.parametrize(("rows", "width", "first"), [(64, 64, 0), (128, 24, 0), (40, 64, 1)])
def test_threads_add_whole_rows(device, rows, width, first):
    source = f"""
kernel total[W](x: f32[H, N, W]) -> (y: f32[N, W]):
    for h, r in parallel(H, tiles(N, size={rows})):
        y[r, :] += x[h, r, :]
"""
    x = torch.randint(-9, 9, (3, 151, width), device=device).float()
    wide = torch.full((152, 72), 7.0, device=device)
    expected = wide.clone()
    attn.compile(source, schedule="store_cols=0")(x, y=wide[:151, first : first + width])
    expected[:151, first : first + width] = x.sum(0)
    assert torch.equal(wide, expected)
