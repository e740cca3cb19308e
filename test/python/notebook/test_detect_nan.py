"""The mode that names the line at which a NaN arose."""

import math

import attn
import pytest
import torch
from support import normal

SOFTMAX = """
kernel own[START = -inf](q: f16[N, 64], k: f16[N, 64], v: f16[N, 64]) -> (o: f16[N, 64]):
    for rows in parallel(tiles(N, size=64)):
        acc, top, total = zeros(rows, 64), full(rows, 1, START), zeros(rows, 1)
        for cols in tiles(N, size=64):
            scores = dot(q[rows, :], k[cols, :].T) / 8
            harmless = log(rows - cols.T + 1)
            scores = where((cols.T <= rows) & (rows - cols.T < 10), scores + harmless, -inf)
            new = maximum(top, max(scores, axis=1))
            weights, factor = exp(scores - new), exp(top - new)
            acc, top = acc * factor + dot(f16(weights), v[cols, :]), new
            total = total * factor + sum(weights, axis=1)
        o[rows, :] = f16(acc / total)
"""
NORM = """
kernel norm(x: f32[N, 8]) -> (y: f32[N]):
    for rows in parallel(tiles(N)):
        squares = x[rows, :] * x[rows, :]
        y[rows] = sqrt(sum(squares, axis=1))
"""


def test_it_names_the_nan_that_reaches_an_output(place):
    kernel, x = attn.compile(SOFTMAX), normal(100, 64, device=place)
    assert kernel(x, x, x).isnan().any()
    with attn.detect_nan():
        assert kernel(x, x, x, START=-1e30).isfinite().all()
        with pytest.raises(attn.Error) as caught:
            kernel(x, x, x)
    head, line, caret = str(caught.value).splitlines()
    assert (
        head.startswith("<string>:10:") and "-inf - -inf gives a NaN that reaches o[73, 0]" in head
    )
    assert line.strip().startswith("weights, factor") and line[caret.index("^")] == "-"


def test_a_nan_in_a_gradient(place):
    kernel, x = attn.compile(NORM), torch.ones(5, 8, device=place)
    x[3] = 0
    y = kernel(x.requires_grad_())
    expected = r"<string>:4:\d+: -?(inf \* 0|0 \* inf) gives a NaN that reaches d_x\[3, 0\], in the backward pass"
    with attn.detect_nan(), pytest.raises(attn.Error, match=expected):
        y.sum().backward()


def test_a_nan_that_came_in_with_a_repeated_call(place):
    q, k, v = (normal(2, 2, 70, 64, device=place).requires_grad_() for _ in range(3))
    gradient = normal(2, 2, 70, 64, device=place)
    for _ in range(3):
        attn.attention(q, k, v, causal=True).backward(gradient)
    gradient[1, 0, 5, 7] = math.nan
    o = attn.attention(q, k, v, causal=True)
    with attn.detect_nan(), pytest.raises(attn.Error, match=r"this loads d_o\[1, 0, 5, 7\]"):
        o.backward(gradient)
    k.data[1, 1, 66, 3] = math.nan
    expected = r"attention.attn:\d+:\d+: this loads k\[1, 1, 66, 3\], which is a NaN that reaches o\[1, 1, 66, 0\]"
    with attn.detect_nan(), pytest.raises(attn.Error, match=expected):
        attn.attention(q, k, v, causal=True)


def test_an_update_in_place_runs_again_on_what_it_had(place):
    kernel = attn.compile("""
        kernel shrink(by: f32[N]) -> (x: f32[N, 8]):
            for rows in parallel(tiles(N)):
                x[rows, :] = sqrt(x[rows, :] - by[rows])
    """)
    with attn.detect_nan(), pytest.raises(attn.Error, match=r":4:30: sqrt\(-1\) gives"):
        kernel(torch.full((3,), 2.0, device=place), x=torch.ones(3, 8, device=place))


def test_a_nan_that_no_store_made_is_only_a_warning():
    kernel = attn.compile(NORM.replace("tiles(N)", "tiles(N - 1)"))
    with attn.detect_nan(), pytest.warns(UserWarning, match="nothing stores to that place"):
        kernel(torch.ones(5, 8), y=torch.full((5,), math.nan))


@pytest.mark.filterwarnings("error:.*holds a NaN")
def test_the_kernels_of_a_mixed_step_count_as_one(place):
    q, k = normal(24, 2, 64, device=place), normal(3, 1, 40, 64, device=place)
    offsets, lengths = (torch.tensor(x, device=place) for x in ([0, 1, 4, 24], [40, 30, 20]))

    def step():
        out = torch.full_like(q, math.nan)
        return attn.attention_varlen(q, k, k, offsets, lengths=lengths, causal=True, out=out)

    with attn.detect_nan():
        assert step().isfinite().all()
        q[2, 1, 5] = math.nan
        with pytest.raises(attn.Error, match="this loads q"):
            step()
