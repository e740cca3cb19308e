"""Generated programs, on the emulator against the interpreter. `--programs N` runs more."""

import random

import attn
import pytest
import torch
from harness import emulating, on_blocks
from support import normal

MASKS = [
    "cols.T <= rows + a",
    "rows - cols.T < b",
    "cols.T < a",
    "cols.T >= b",
    "rows // b == cols.T // b",
    "cols.T % 300 < b",
    "abs(rows - cols.T) > b",
    "(rows + cols.T) % 3 != 0",
    "ids[cols].T == ids[rows]",
    "ids[cols].T > 1",
    "rows > a",
    "2 * cols.T < rows",
]
EDITS = [
    "scores",
    "tanh(scores / 4) * 4",
    "scores + f32(cols.T - rows) * 0.01",
    "scores * scores * 0.1",
    "scores + ids[cols].T",
    "-scores",
]
WEIGHTS = [
    "weights, acc = softmax.step(where(visible, scores, -inf), acc)",
    "weights, acc = softmax.step(where(~visible, -inf, scores), acc)",
    "weights = where(visible, sigmoid(scores), 0) * 0.01",
]


def make_mask(draw, depth=2):
    if depth == 0 or draw.random() < 0.3:
        return draw.choice(["({})", "({})", "~({})"]).format(draw.choice(MASKS))
    return f"({make_mask(draw, depth - 1)} {draw.choice('&&|^')} {make_mask(draw, depth - 1)})"


@pytest.mark.emulator
def test_generated_program(program_seed):
    draw = random.Random(program_seed)
    d = draw.choice([16, 40, 64, 128])
    weights = draw.choice(WEIGHTS)
    source = f"""
kernel generated[T, D](q: T[H, M, D], k: T[H, N, D], v: T[H, N, D], ids: i32[L], a: i32, b: i32) -> (o: T[H, M, D]):
    for h, rows in parallel(H, tiles(M)):
        acc, softmax = zeros(rows, D), online_softmax(rows)
        for cols in {draw.choice(["tiles(N)", "reversed(tiles(N))", "tiles(b, N - 7)", "reversed(tiles(minimum(rows.stop, N)))"])}:
            scores = dot(q[h, rows, :], k[h, cols, :].T) * {draw.choice([1, 5]) * d**-0.5}
            scores, visible = {draw.choice(EDITS)}, {make_mask(draw)}
            {weights}
            acc += dot(T(weights), v[h, cols, :])
        o[h, rows, :] = T({"softmax.normalize(acc)" if "step" in weights else "acc"})
"""
    schedule = {
        # Three consumers may lack the registers for the widest heads.
        "consumers": min(draw.randint(1, 3), 2 if d == 128 else 3),
        "block": draw.choice([16, 32, 48, 64]),
        "stages": draw.randint(1, 4),
    }
    schedule |= {
        name: int(draw.random() < 0.7) for name in ("skip", "rotate", "ping_pong", "guard")
    }
    schedule["overlap"] = int(d < 128 and draw.random() < 0.5)
    m, n = draw.randint(1, 500), draw.choice([draw.randint(1, 400), draw.randint(1100, 2500)])
    dtype = draw.choice([torch.half, torch.bfloat16])
    ids = torch.randint(0, 4, (max(m, n),), dtype=torch.int32).sort().values
    arguments = [normal(2, length, d, dtype=dtype) for length in (m, n, n)] + [
        ids,
        draw.randint(-200, 900),
        draw.randint(1, 300),
    ]

    kernel = attn.compile(source, schedule=schedule)
    expected = kernel(*arguments)
    with emulating(program_seed), on_blocks(draw.randint(1, 3)):
        emulated = kernel(*arguments)
    tolerance = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(
        emulated,
        expected,
        atol=tolerance,
        rtol=tolerance,
        msg=lambda text: f"{text}\n{source}{schedule}",
    )
