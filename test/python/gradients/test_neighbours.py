"""Gradients of scores that mix neighbouring rows or columns, by a scan or a loop over shifts."""

import math

import attn
import pytest
import torch
from support import assert_gradients, normal, tool

N, D, TILE = 200, 32, 64
SOURCE = """
kernel f[T = f16, D = 32](q: T[H, N, D], k: T[H, N, D], v: T[H, N, D], w: f32[3]) -> (o: T[H, N, D]):
    for h, rows in parallel(H, tiles(N, size=64)):
        acc, softmax = zeros(rows, D), online_softmax(rows)
        for cols in tiles(N, size=64):
            s = dot(q[h, rows, :], k[h, cols, :].T) * 0.2
            {edit}
            weights, acc = softmax.step(where(cols.T <= rows, s, -inf), acc)
            acc += dot(T(weights), v[h, cols, :])
        o[h, rows, :] = T(softmax.normalize(acc))
"""
SHIFTS = "for r in range(3):\n                s += w[r] * 0.1 * "


def scan(s, w, axis):
    terms = (s.sigmoid() * w[0] * 0.1).tril(-1)
    return s - torch.cat([x.cumsum(axis) for x in terms.split(TILE, axis)], axis)


def shift(s, w, axis):
    before = [
        torch.cat([s.narrow(axis, 0, r) * 0, s.narrow(axis, 0, N - r)], axis) for r in range(3)
    ]
    return s + sum(w[r] * 0.5 * x for r, x in enumerate(before))


# The line that edits the scores, and the same in PyTorch.
EDITS = {
    "a scan down the columns": (
        "s -= cumsum(where(cols.T < rows, sigmoid(s) * w[0] * 0.1, 0), axis=0)",
        lambda s, w: scan(s, w, 1),
    ),
    "a scan along the rows": (
        "s -= cumsum(where(cols.T < rows, sigmoid(s) * w[0] * 0.1, 0), axis=1)",
        lambda s, w: scan(s, w, 2),
    ),
    "shifted queries": (
        SHIFTS + "dot(q[h, rows - r, :], k[h, cols, :].T)",
        lambda s, w: shift(s, w, 1),
    ),
    "shifted keys": (
        SHIFTS + "dot(q[h, rows, :], k[h, cols - r, :].T)",
        lambda s, w: shift(s, w, 2),
    ),
    "a loop without dots": (
        "x = s\n            " + SHIFTS + "cos(x * f32(r))",
        lambda s, w: s + sum(w[r] * 0.1 * (s * r).cos() for r in range(3)),
    ),
}


@pytest.mark.filterwarnings("ignore:.*-1, 0. is outside")
@pytest.mark.parametrize("name", EDITS)
def test_gradients(device, name):
    line, edit = EDITS[name]
    hidden = torch.ones(N, N, dtype=torch.bool, device=device).triu(1)

    def formula(q, k, v, w):
        s = edit(q @ k.mT * 0.2, w).to(q.dtype)
        return s.masked_fill(hidden, -math.inf).softmax(-1) @ v

    qkv = [normal(2, N, D, device=device) for _ in range(3)]
    w = normal(3, dtype=torch.float, device=device)
    assert_gradients(attn.compile(SOURCE.format(edit=line)), formula, *qkv, w)


@pytest.mark.parametrize("name", EDITS)
def test_hidden_blocks_are_skipped_and_the_cost_is_told(tmp_path, name):
    (path := tmp_path / "f.attn").write_text(SOURCE.format(edit=EDITS[name][0]))
    said = tool("translate", path, "--grad", "--emit=nvvm", "-o", "/dev/null", with_messages=True)
    assert "still computed" not in said
    assert ("the loop has a scan" if "scan" in name else "the loop holds another") in said
