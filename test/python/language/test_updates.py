"""Kernels that read an output, and so update it in place."""

import attn
import pytest
import torch
from support import EXAMPLES, assert_close, normal, tool

STEP = EXAMPLES / "delta_step.attn"


def make_step(device):
    q, k, v = (normal(3, 2, 128, dtype=torch.bfloat16, device=device) for _ in range(3))
    a, beta = torch.rand(2, 3, 2, device=device)
    slots = torch.tensor([4, 0, 2], dtype=torch.int32, device=device)
    return (q, k / 11, v, -a, beta, slots), torch.randn(5, 2, 128, 128, device=device)


def step(q, k, v, a, beta, slots, pool):
    state, key = pool[slots] * a.exp()[..., None, None], k.float()[:, :, None]
    pool[slots] = state = state + key.mT @ (beta[..., None, None] * (v[:, :, None] - key @ state))
    return (q.float()[:, :, None] @ state)[:, :, 0]


def test_a_pool_of_states(device):
    inputs, pool = make_step(device)
    expected = pool.clone()
    for _ in range(2):
        o, same = attn.load(STEP)(*inputs, pool=pool)
        assert same is pool
        assert_close([o], [step(*inputs, expected)])
        torch.testing.assert_close(pool, expected, atol=1e-4, rtol=1e-4)


def test_under_compile(place):
    (inputs, pool), kernel = make_step(place), attn.load(STEP)
    expected = pool.clone()
    call = torch.compile(lambda *x: kernel(*x, pool=pool)[0], backend="aot_eager", fullgraph=True)
    assert torch.equal(call(*inputs), kernel(*inputs, pool=expected)[0])
    assert torch.equal(pool, expected)


TURN = """
kernel turn(w: f16[64, 64]) -> (x: f32[B, 64, 64], y: f32[B, 64], old: f32[B, 64, 64]):
    for b in parallel(B):
        tile, column = x[b, :, :], y[b, :]
        x[b, :, :] = dot(f16(tile.T), w[:, :]) + column.T
        y[b, :] = sum(tile, axis=0)
        old[b, :, :] = tile * column.T
"""


@pytest.mark.parametrize("schedule", ["", "consumers=2", "stages=0,tile_stages=0"])
def test_other_threads_read_what_one_replaces(device, schedule):
    x, y = (torch.randint(-4, 5, shape, device=device).float() for shape in ((9, 64, 64), (9, 64)))
    expected = x.mT + y[:, None], x.sum(1), x * y[:, None]
    results = attn.compile(TURN, schedule=schedule)(torch.eye(64).to(x).half(), x=x, y=y)
    torch.testing.assert_close(results, expected, atol=0, rtol=0)


def test_the_caller_must_pass_it_and_gets_no_gradient():
    with pytest.raises(attn.Error, match="updates 'y' in place, so pass it"):
        attn.compile(TURN)(torch.eye(64).half(), x=torch.zeros(1, 64, 64))
    assert "in place, so it has no gradient" in tool("translate", STEP, "--grad", fails=True)


@pytest.mark.emulator
def test_the_tools_give_it_values():
    flags = [
        "--shape=B=1,H=2,P=3",
        "--arg=slots=1",
        "--arg=pool=uniform(-1,1)",
        "--device=emulator",
    ]
    assert "check passed" in tool("run", STEP, *flags, "--check")


SORT = """
kernel sort(x: f32[N, W]) -> (y: f32[N, W], places: i32[N, W]):
    for rows in parallel(tiles(N)):
        for some in tiles(W, size=32):
            ranks = zeros(rows, some)
            for j in range(W):
                ranks += f32(x[rows, j] < x[rows, some])
            y[rows, i32(ranks)], places[rows, i32(ranks)] = x[rows, some], i32(some.T)
        for j in range(1, W):
            y[rows, j] = y[rows, j] + y[rows, j - 1]
"""


@pytest.mark.parametrize("schedule", ["", "consumers=1", "consumers=3"])
def test_stores_at_computed_places_are_read_back(device, schedule):
    x = torch.rand(150, 45, device=device).argsort().float()
    y, places = attn.compile(SORT, schedule=schedule)(x, y=torch.empty_like(x))
    assert torch.equal(places, x.argsort().int())
    assert torch.equal(y, x.sort().values.cumsum(1))


MOVE = """
kernel move[T = f16, D = 64, F = 0](x: T[N, D], places: i32[N]) -> (y: T[M, F + D]):
    for rows in parallel(tiles(N)):
        y[places[rows], F:] = x[rows, :]
"""


@pytest.mark.parametrize(
    ("dtype", "width", "first"),
    [("f16", 64, 0), ("bf16", 24, 4), ("f32", 40, 8), ("f16", 64, 2), ("f16", 20, 0)],
)
def test_whole_rows_go_to_computed_places(device, dtype, width, first):
    """Wide stores need rows that start at multiples of 8 bytes."""
    kernel = attn.compile(MOVE, T=dtype, D=width, F=first)
    kind = {"f16": torch.half, "bf16": torch.bfloat16, "f32": torch.float}[dtype]
    x = torch.randn(150, width, device=device).to(kind)
    places = torch.randperm(170, device=device)[:150].int() - 5
    is_inside = (places >= 0) & (places < 160)
    for gap in (0, 1, 8):
        room = x.new_full((160, first + width + gap), 7)
        expected = room.clone()
        expected[places[is_inside], first : first + width] = x[is_inside]
        kernel(x, places, y=room[:, : first + width])
        assert torch.equal(room, expected)


def test_rows_at_computed_places_end_with_their_range(device):
    kernel = attn.compile("""
kernel move(x: f16[N, 64], places: i32[N], width: i32) -> (y: f16[N, 64]):
    for rows in parallel(tiles(N)):
        cols = tile(0, width, size=64)
        y[places[rows], cols.T] = x[rows, cols]
""")
    x, places = torch.randn(150, 64, device=device).half(), torch.randperm(150, device=device)
    expected = torch.full_like(x, 7)
    expected[places, :37] = x[:, :37]
    assert torch.equal(kernel(x, places.int(), 37, y=torch.full_like(x, 7)), expected)


def run_body(body, x):
    head = "kernel f(w: f32[B]) -> (x: f32[B, 8], y: f32[B, 8] = None):\n    for b in parallel(B):"
    return attn.compile(f"{head}\n        {body}\n")(x[:, 0].clone(), x=x)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("x[b, :] = x[b, :] + 1\n        x[b, 0] = 9", [9, 2, 3, 4, 5, 6, 7, 8]),
        ("for i in range(2):\n            x[b, :] = x[b, :] * 2", range(0, 32, 4)),
        ("x[b, :] = x[b, 7 - arange(8)]", range(7, -1, -1)),
        ("x[b, 7 - arange(8)] = x[b, :]", range(7, -1, -1)),
        ("x[b, 0:8:2] = x[b, 1:8:2]", [1, 1, 3, 3, 5, 5, 7, 7]),
        (
            "old = x[b, :]\n        x[b, :] = old * 3\n        x[b, :] = x[b, :] - old",
            range(0, 16, 2),
        ),
    ],
)
def test_accesses_keep_their_order(device, body, expected):
    x = torch.arange(8.0, device=device).repeat(3, 1)
    run_body(body, x)
    assert x.tolist() == [list(expected)] * 3


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("x[b, :] = x[b + 1, :]", "where another iteration may write"),
        ("y[b, :] = x[b, :]", "unless the kernel stores to it"),
        ("x[b, :] += x[b, :]", "and never adds"),
        ("x[b, 0] = x[b, 0] + 1", "except as a tile"),
    ],
)
def test_what_is_refused(body, reason):
    with pytest.raises(attn.CompileError, match=f"which cannot be read .*{reason}"):
        run_body(body, torch.zeros(1, 8))


def test_a_store_at_computed_places_has_no_gradient():
    source = SORT[: SORT.index("        for j in range(1")]
    with pytest.raises(attn.CompileError, match="stores at computed indices has no gradient"):
        attn.compile(source)(torch.rand(2, 3, requires_grad=True))
