"""Loops that carry a maximum of their own, and rescale their sums by it."""

import math

import attn
import pytest
import torch
from support import ROOT, assert_gradients, normal, tool

N, D = 150, 32
SOURCE = """
kernel f[T = f16, D = 32](
    q: T[H, N, D], k: T[H, N, D], v: T[H, N, D], t: f32[H], scale: f32 = 0.3,
) -> (o: T[H, N, D], y: f32[H, N]):
    for h, rows in parallel(H, tiles(N)):
        acc, total, peak = zeros(rows, D), zeros(rows, 1), full(rows, 1, -inf)
        {start}
        for cols in {blocks}:
            seen = cols.T <= rows
            s = where(seen, dot(q[h, rows, :], k[h, cols, :].T) * {factor}, -inf)
            top = {top}
            w, shrink = {weights}
            {update}
            peak = top
        o[h, rows, :] = T({o})
        y[h, rows] = {y}
"""
PLAIN = {
    "start": "pass",
    "blocks": "tiles(N)",
    "factor": "scale",
    "top": "maximum(peak, max(s, axis=1))",
    "weights": "exp(s - top), exp(peak - top)",
    "update": "total, acc = total * shrink + sum(w, axis=1), acc * shrink + dot(T(w), v[h, cols, :])",
    "o": "acc / total",
    "y": "peak + log(total)",
}


def softmax(s, v, t):
    return s.softmax(-1).to(v.dtype) @ v, s.logsumexp(-1)


def softpick(s, v, t):
    top = s.amax(-1, keepdim=True).clamp_min(0)
    w = ((s - top).exp() - (-top).exp()).masked_fill(s == -math.inf, 0)
    return (w.relu().to(v.dtype) @ v) / (w.abs().sum(-1, True) + 0.5), top[..., 0]


def unnormalised(s, v, t):
    w = (s - s.amax(-1, keepdim=True)).exp()
    return w.to(v.dtype) @ v, w.sum(-1)


def with_sink(s, v, t):
    s = torch.cat([s, t[:, None, None].expand(-1, N, 1).to(s.dtype)], -1)
    return s.softmax(-1)[..., :N].to(v.dtype) @ v, s.logsumexp(-1)


# What differs from PLAIN, the formula, and whether the maximum needs a gradient.
TELESCOPES = {
    "plain": ({}, softmax, False),
    "normalised in each block": (
        {
            "update": "old, total = total * shrink, total * shrink + sum(w, axis=1); "
            "acc = acc * (old / total) + dot(T(w / total), v[h, cols, :])",
            "o": "acc",
        },
        softmax,
        False,
    ),
    "divided after each block": (
        {
            "update": "old, total = total * shrink, total * shrink + sum(w, axis=1); "
            "acc = (acc * old + dot(T(w), v[h, cols, :])) / total",
            "o": "acc",
        },
        softmax,
        False,
    ),
    "scaled inside the exp": (
        {
            "factor": "1",
            "weights": "exp2((s - top) * (scale * log2e)), exp(scale * peak - top * scale)",
            "y": "peak * scale + log(total)",
        },
        softmax,
        False,
    ),
    "a guard for hidden blocks": (
        {
            "blocks": "reversed(tiles(N))",
            "weights": "exp(s - where(top == -inf, 0, top)), exp(peak - where(top == -inf, 0, top))",
        },
        softmax,
        False,
    ),
    "a maximum without a gradient": (
        {"top": "stop_gradient(maximum(peak, max(s, axis=1)))"},
        softmax,
        False,
    ),
    "a sink to start from": (
        {"start": "total, peak = full(rows, 1, 1), zeros(rows, 1) + t[h]"},
        with_sink,
        False,
    ),
    "not normalised": ({"o": "acc", "y": "total"}, unnormalised, True),
    "softpick": (
        {
            "start": "peak = zeros(rows, 1)",
            "weights": "where(seen, exp(s - top) - exp(-top), 0), exp(peak - top)",
            "update": "total = total * shrink + sum(abs(w), axis=1); "
            "acc = acc * shrink + dot(T(maximum(w, 0)), v[h, cols, :])",
            "o": "acc / (total + 0.5)",
            "y": "peak",
        },
        softpick,
        True,
    ),
}


def write(parts):
    return SOURCE.format(**PLAIN | parts).replace("; ", "\n" + " " * 12)


def scores(q, k, factor=0.3):
    i = torch.arange(q.shape[1], device=q.device)
    wide = torch.promote_types(q.dtype, torch.float)
    return ((q @ k.mT).to(wide) * factor).masked_fill(i > i[:, None], -math.inf)


def inputs(device):
    qkv = [normal(2, N, D, device=device) for _ in range(3)]
    return *qkv, normal(2, dtype=torch.float, device=device)


def explain(tmp_path, parts, *flags):
    (path := tmp_path / "f.attn").write_text(write(parts))
    return tool("translate", path, *flags)


@pytest.mark.parametrize("name", TELESCOPES)
def test_gradients(device, name):
    parts, formula, _ = TELESCOPES[name]
    kernel = attn.compile(write(parts))
    assert_gradients(kernel, lambda q, k, v, t: formula(scores(q, k), v, t), *inputs(device))


@pytest.mark.parametrize("name", TELESCOPES)
def test_there_is_no_tape_and_no_needless_search(tmp_path, name):
    parts, _, needs_search = TELESCOPES[name]
    program = explain(tmp_path, parts, "--grad=q,k,v")
    assert "tape" not in program and "observed" not in program
    searches = [line for line in program.splitlines() if "reduce max" in line and "cols>" in line]
    assert len(searches) == 1 + needs_search


def test_a_learned_factor_of_scores_with_a_large_mean(device):
    def formula(q, k, v, t):
        return softmax(scores(q, k, 0.1 * t.exp()[:, None, None]), v, t)

    q, k, v, t = inputs(device)
    assert_gradients(
        attn.compile(write({"factor": "(0.1 * exp(t[h]))"})), formula, q + 2, k + 2, v, t
    )


def test_huge_scores(device):
    q, k, v, t = inputs(device)
    kernel = attn.compile(write({"factor": "1e9"}))
    d_v = torch.autograd.grad(kernel(q, k, v.requires_grad_(), t)[0].sum(), v)[0]
    chosen = (scores(q.double(), k.double(), 1e9).softmax(-1)).sum(1)
    torch.testing.assert_close(d_v.double(), chosen[..., None].expand_as(d_v), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    "parts",
    [
        {"weights": "exp(s - top), exp2(peak - top)"},
        {"weights": "exp(s - top), 0.5 * exp(peak - top)"},
        {"weights": "exp(s - top) + 0.1, exp(peak - top)"},
        {"weights": "where(peak == -inf, exp(s - top), 0), exp(peak - top)"},
        {"weights": "exp(s - peak), exp(peak - top)", "start": "peak = zeros(rows, 1)"},
        {"weights": "tanh(exp(s - top)), exp(peak - top)"},
        {"weights": "exp(-where(top == -inf, 0, top)) + zeros(rows, cols), exp(peak - top)"},
    ],
    ids=lambda parts: parts["weights"],
)
def test_factors_that_do_not_cancel_keep_their_tape(tmp_path, parts):
    assert "tape" in explain(tmp_path, parts, "--grad=q,k,v")


def test_hidden_blocks_are_skipped(tmp_path):
    for name in ("plain", "normalised in each block", "a guard for hidden blocks", "softpick"):
        for flags in ([], ["--grad=q,k,v"]):
            (path := tmp_path / "f.attn").write_text(write(TELESCOPES[name][0]))
            assert "still computed" not in tool(
                "translate", path, *flags, "--emit=ptx", with_messages=True
            )


def test_a_guard_that_clears_its_sums_skips_nothing(device):
    """Only a hidden block multiplies the first sums by exp(-inf - 0) here."""
    parts = TELESCOPES["a guard for hidden blocks"][0] | {"o": "acc", "y": "total"}
    source = write(parts | {"start": "total = full(rows, 1, 5)"}).replace("<= rows", "> rows + N")
    assert not attn.compile(source)(*inputs(device))[1].any()


def test_a_later_loop_may_read_the_lse(device, tmp_path):
    source = """
kernel f[T = f16, D = 32](q: T[H, N, D], k: T[H, N, D], v: T[H, N, D]) -> (o: T[H, N, D], mass: f32[H, N]):
    for h, rows in parallel(H, tiles(N)):
        acc, softmax = zeros(rows, D), online_softmax(rows)
        for cols in tiles(N):
            weights, acc = softmax.step(dot(q[h, rows, :], k[h, cols, :].T) * 0.3, acc)
            acc += dot(T(weights), v[h, cols, :])
        o[h, rows, :] = T(softmax.normalize(acc))
        for cols in tiles(N):
            weights = exp(dot(q[h, rows, :], k[h, cols, :].T) * 0.3 - softmax.lse())
            mass[h, cols] += sum(weights, axis=0).T
"""

    def formula(q, k, v):
        weights = (q @ k.mT * 0.3).softmax(-1)
        return weights @ v, weights.sum(1, dtype=torch.promote_types(q.dtype, torch.float))

    assert_gradients(attn.compile(source), formula, *inputs(device)[:3])
    (path := tmp_path / "f.attn").write_text(source)
    assert "tape" not in tool("translate", path, "--grad")


FLOORED = """
kernel floored[D = 32](q: f16[N, D], k: f16[N, D], v: f16[N, D]) -> (o: f16[N, D]):
    for rows in parallel(tiles(N)):
        acc, total, peak = zeros(rows, D), zeros(rows, 1), full(rows, 1, -1e30)
        for cols in tiles(N):
            s = where(cols.T < rows, dot(q[rows, :], k[cols, :].T) * 0.2, -inf)
            top = {top}
            w, shrink = exp(s - top), exp(peak - top)
            total, acc = total * shrink + sum(w, axis=1), acc * shrink + dot(f16(w), v[cols, :])
            peak = top
        o[rows, :] = f16({o})
"""


@pytest.mark.parametrize(
    ("top", "o"),
    [
        ("maximum(peak, max(s, axis=1))", "acc / (total + 1e-9)"),
        ("maximum(peak, max(s, axis=1))", "acc * (1 / maximum(total, 1e-30))"),
        ("maximum(peak, max(s, axis=1))", "acc / clamp(total, min=1e-9, max=1e9)"),
        ("maximum(peak, max(s, axis=1))", "acc / where(total > 0, total, 1e-9)"),
        ("maximum(peak, max(s, axis=1))", "acc * exp(-log(total + 1e-9))"),
        ("maximum(peak, max(s, axis=1))", "acc * (total * total + 1e-12) ** -0.500001"),
        ("zeros(rows, 1)", "acc * rsqrt(total * total + 1e-12)"),
    ],
)
def test_an_empty_row_that_is_divided_by_a_floor(device, top, o):
    def formula(q, k, v):
        hidden = torch.ones(N, N, dtype=torch.bool, device=q.device).triu()
        weights = (q @ k.T * 0.2).masked_fill(hidden, -math.inf)[1:].softmax(-1)
        return torch.cat([v.new_zeros(1, D), weights @ v])

    tensors = [normal(N, D, device=device) for _ in range(3)]
    assert_gradients(attn.compile(FLOORED.format(top=top, o=o)), formula, *tensors)


def test_the_search_for_a_maximum_skips_hidden_blocks():
    said = tool("translate", ROOT / "bench/programs/mlstm.attn", "--grad", "--explain")
    search = said.split("kernel mlstm_prepare\n")[1].split("\nkernel ")[0]
    assert "empty (skipped)" in search and "a dot of" not in search
