"""Kernels that are written as Python functions."""

import copy
import inspect
import math
import pickle
import re
import subprocess
import sys
import types

import attn
import numpy
import pytest
import torch
from attn import language as al
from attn._core.symbols import Symbol
from attn.language import dot, f16, f32, inf, online_softmax, parallel, tiles, where, zeros
from support import ATTENTION, EXAMPLES, assert_attention, distances, normal, run_python, tool

B, H, G, M, N = al.sizes("B H G M N")
T, D, CAUSAL = al.parameters(T=f16, D=128, CAUSAL=True)


def attend(softmax: al.Softmax, acc: al.Tile, scores, values) -> al.Tile:
    r"""A docstring may hold what the language does not: \""" and é."""
    weights, acc = softmax.step(scores, acc)
    return acc + dot(values.dtype(weights), values)


@attn.kernel
def attention(
    q: T[B, H, M, D],
    k: T[B, G, N, D],
    v: T[B, G, N, D],
    scale: f32 = D**-0.5,
    *,
    o: T[B, H, M, D],
    lse: f32[B, H, M],
) -> None:
    """Grouped heads."""
    assert H % G == 0, "query heads must be a multiple of key heads"
    for b, h, rows in parallel(B, H, tiles(M)):
        g = h // (H // G)
        query: al.Tile = q[b, h, rows, :]
        acc = zeros(rows, D)
        softmax = online_softmax(rows)
        for cols in reversed(tiles(N)):
            scores = dot(query, k[b, g, cols, :].T) * scale
            if CAUSAL:
                scores = where(rows + (N - M) >= cols.T, scores, -inf)
            acc = attend(softmax, acc, scores, v[b, g, cols, :])
        o[b, h, rows, :] = T(softmax.normalize(acc))
        lse[b, h, rows] = softmax.lse()


def make(function):
    @attn.kernel
    def apply(x: f32[N], *, y: f32[N]):
        for rows in parallel(tiles(N)):
            y[rows] = function(x[rows])

    return apply


def line_of(text):
    lines = inspect.getsource(sys.modules[__name__]).splitlines()
    return next(f"{__file__}:{i + 1}" for i, line in enumerate(lines) if line.strip() == text)


def test_attention_and_its_gradient(device):
    q, k, v = (normal(1, heads, 70, 64, device=device).requires_grad_() for heads in (2, 1, 1))
    o = attention(q, k, v)[0]
    assert_attention(o.detach(), q.detach(), k.detach(), v.detach(), visible=distances(q, k) >= 0)
    theirs = attn.load(ATTENTION)(q, k, v)[0]
    gradients = [torch.autograd.grad(each, (q, k, v), o.detach()) for each in (o, theirs)]
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=2e-3)


def test_it_is_an_ordinary_kernel(tmp_path):
    q = normal(1, 1, 9, 16)
    assert attention.__doc__ == "Grouped heads."
    assert attention.signature == (
        "attention[T = f16, D = 128, CAUSAL = True](q: T[B, H, M, D], k: T[B, G, N, D], "
        "v: T[B, G, N, D], scale: f32 = D**-0.5) -> (o: T[B, H, M, D], lse: f32[B, H, M])"
    )
    expected = attn.attention(q, q, q)
    assert torch.equal(pickle.loads(pickle.dumps(attention))(q, q, q, CAUSAL=False)[0], expected)
    (tmp_path / "saved.attn").write_text(attention.source)
    assert "attn.kernel @attention" in tool("translate", tmp_path / "saved.attn")


def test_explanations_and_profiles_name_the_python_lines():
    assert line_of("weights, acc = softmax.step(scores, acc)") + ": " in attention.explain()
    assert __file__.rpartition("/")[2].encode() in attention.compile()


def test_an_error_shows_its_line_and_column():
    def wrong(x):
        return al.exp(x) + al.dot(x, x)

    with pytest.raises(attn.CompileError) as caught:
        make(wrong)(torch.ones(3))
    line = "return al.exp(x) + al.dot(x, x)"
    head, shown, caret = str(caught.value).splitlines()[:3]
    assert head.startswith(f"{line_of(line)}:28: error: dot() needs")
    assert shown.strip() == line and shown[caret.index("^") :].startswith("al.dot")


def test_an_error_in_the_header():
    with pytest.raises(attn.CompileError) as caught:

        @attn.kernel
        def scalar(x: T[N], *, y: f32):
            y[0] = x[0]

        scalar(torch.ones(3))
    assert str(caught.value).startswith(line_of("def scalar(x: T[N], *, y: f32):") + ":32: error")


def test_closures_of_one_function_keep_their_own_constants():
    def adder(by):
        def add(x, times=by):
            return x + by * times

        return add

    first, second = adder(2), adder(-0.5)

    def both(x):
        return first(x) * second(x, times=4)

    x = torch.arange(5.0)
    assert torch.equal(make(both)(x), (x + 4) * (x - 2))


def test_constants_of_every_kind():
    config = types.SimpleNamespace(bound=numpy.float32(2.5), dtype=torch.float16, off=None)
    is_on, low = numpy.bool_(True), -math.inf

    def function(x):
        sum = al.sum(x * math.pi, axis=1)
        sum = al.sum(sum, axis=1) / math.sqrt(4)
        return al.clamp(config.dtype(sum), low, config.bound) if is_on and config.off is None else x

    x = torch.linspace(-3, 3, 7)
    assert torch.equal(make(function)(x), (x * math.pi / 2).half().clamp(max=2.5).float())


def test_a_constant_that_only_the_header_uses():
    def build(width):
        @attn.kernel(schedule="consumers=1")
        def copy(x: f32[N, width], by: f32 = width / 2, *, y: f32[N, width] = 0):
            for rows in parallel(tiles(N)):
                y[rows, :] = x[rows, :] * by

        return copy

    assert torch.equal(build(4)(torch.ones(3, 4)), torch.full((3, 4), 2.0))
    with pytest.raises(attn.Error, match=r"must be \[N, 8\]"):
        build(8)(torch.ones(3, 4))


def test_a_call_sees_the_values_that_names_have_now():
    def scale(x):
        return x * factor

    kernel, x = make(scale), torch.ones(3)
    compiled = torch.compile(lambda x: kernel(x) + 1, fullgraph=True, backend="aot_eager")
    for factor in (2, 2.5, 3):
        assert compiled(x)[0] == factor + 1 and copy.deepcopy(kernel)(x)[0] == factor


def test_a_kernel_in_a_class_with_an_optional_input():
    class Layer:
        @staticmethod
        def double(x):
            return 2 * x

        @attn.kernel
        def run(x: f32[N], by: f32 | None = None, *, y: f32[N]):
            for rows in parallel(tiles(N)):
                y[rows] = Layer.double(x[rows]) if by is None else x[rows] * by

    assert Layer.run(torch.ones(1)) == 2 and Layer.run(torch.ones(1), 3.0) == 3


def test_a_whole_graph():
    q = normal(1, 1, 9, 16)
    compiled = torch.compile(lambda q: attention(q, q, q)[0], fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(q), attention(q, q, q)[0])


TABLE = torch.ones(3)


def reads_a_tensor(x):
    return x * TABLE


def reads_a_size(x):
    return x * N


def calls_pytorch(x):
    return torch.exp(x)


def misspells(x):
    return al.expp(x)


def compares(x):
    return max(x, 0)


def has_a_star(*x):
    return x


def loops(x):
    while x:
        pass


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (reads_a_tensor, "'TABLE' is a Tensor; make it an input"),
        (reads_a_size, "'N' is a kernel's own; pass it"),
        (calls_pytorch, "'torch.exp' is a builtin_function_or_method; a kernel can use"),
        (misspells, "'al.expp' is not defined"),
        (compares, "to compare two values, use maximum"),
        (has_a_star, "each argument needs a name"),
        (loops, "there is no 'while'"),
        (lambda x: x, "helpers written with 'def'"),
    ],
)
def test_what_a_kernel_cannot_use(function, message):
    with pytest.raises(attn.CompileError, match=rf"{re.escape(__file__)}:\d+:\d+: .*{message}"):
        make(function)(torch.ones(3))


def test_other_mistakes():
    with pytest.raises(attn.CompileError, match="outputs follow a '\\*'"):
        attn.kernel(reads_a_size)
    with pytest.raises(attn.Error, match="only in a function that @attn.kernel compiles"):
        dot(TABLE, TABLE)
    with pytest.raises(attn.Error, match="cannot read the source of 'f'"):
        exec("@attn.kernel\ndef f(): pass", {"attn": attn})
    with pytest.raises(attn.Error, match="takes a function"):
        attn.kernel("kernel")


SCRIPT = """from __future__ import annotations
import attn, numpy
from attn.language import f32, parallel, tiles
@attn.kernel
def twice(x: f32[N], *, y: f32[N]):
    for rows in parallel(tiles(N)):  # größer
        y[rows] = later(
            x[rows]
        )
def later(x): return x * 2
print(twice(numpy.ones(2, "float32")))
"""


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("    ", "\t").encode(),
        lambda text: ("# coding: latin-1\n" + text).encode("latin-1"),
    ],
)
def test_a_script_as_people_save_it(resave, tmp_path):
    (path := tmp_path / 'my "ké\nrnel".py').write_bytes(resave(SCRIPT))
    assert run_python(path).communicate()[0] == "[2. 2.]\n"


def test_a_notebook_names_the_cell():
    pytest.importorskip("IPython")
    cells = [
        "import attn, numpy\nfrom attn.language import *\nN = sizes('N')",
        "%precision 3\ndef helper(x):\n    return x * FACTOR + oops",
        "FACTOR = 2\n@attn.kernel\ndef k(x: f32[N], *, y: f32[N]):\n"
        "    for rows in parallel(tiles(N)):\n        y[rows] = helper(x[rows])",
        "try: k(numpy.ones(1, 'f'))\nexcept attn.Error as error: print(error)",
        "oops = 1\nprint(k(numpy.ones(1, 'f')))",
    ]
    script = f"""if True:
        from IPython.core.interactiveshell import InteractiveShell
        for cell in {cells!r}:
            InteractiveShell.instance().run_cell(cell, store_history=True).raise_error()"""
    said = run_python("-c", script).communicate()[0].splitlines()
    assert said[0].startswith("Cell In[2]:3:25: error: 'oops' is not defined")
    assert said[1] == "    return x * FACTOR + oops" and said[-1] == "[3.]"


def test_the_stubs_are_the_frontends_builtins():
    source = (
        "kernel k(x: f32[N]) -> (y: f32[N]):\n    for i in parallel(N):\n        y[i] = qqqqqqqq(1)"
    )
    with pytest.raises(attn.CompileError) as caught:
        attn.compile(source)(torch.ones(1))
    known = set(re.search(r"they are (.*)", str(caught.value))[1].split(", "))
    stubs = {name: x for name, x in vars(al).items() if hasattr(x, "attn_builtin")}
    kinds = {name for name, x in vars(al).items() if isinstance(x, Symbol)}
    assert {*stubs, *kinds, "range", "reversed", "print"} == known
    assert all(stub.__doc__ for stub in stubs.values())


def test_ruff_accepts_the_example_and_it_runs():
    example = EXAMPLES / "python" / "window.py"
    subprocess.run([sys.executable, "-m", "ruff", "check", "--isolated", example], check=True)
    assert "passed against" in run_python(example).communicate()[0]


def test_indented_text_that_imports_common(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (attn.gallery / "window.attn").read_text()
    assert "from common import" in text
    kernel, q = (
        attn.compile("\n" + text.replace("\n", "\n        ").join(["        ", ""])),
        normal(1, 1, 9, 16),
    )
    assert torch.equal(kernel(q, q, q, 3), attn.load(attn.gallery / "window.attn")(q, q, q, 3))
