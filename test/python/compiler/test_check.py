"""`attn-run --check` must be able to fail, and its inputs need ranges."""

import numpy as np
import pytest
from support import EXAMPLES, tool

RUN = "--device=interpreter", "--check"


@pytest.fixture
def write(tmp_path):
    def write(value, dtype="f32"):
        (tmp_path / "f.attn").write_text(f"""
kernel f(x: {dtype}[N]) -> (y: f32[N]):
    for rows in parallel(tiles(N)):
        y[rows] = {value.replace("x", "x[rows]")}
""")
        return tmp_path / "f.attn", "--shape=N=4000"

    return write


def test_a_nan_is_no_result():
    run = EXAMPLES / "delta_rule.attn", "--shape=B=1,H=1,N=200", *RUN
    assert "is NaN on the interpreter" in tool("run", *run, fails=True)
    ranges = "a=uniform(-1,0)", "beta=uniform(0,1)", "k=normal(0,0.09)"
    assert "check passed" in tool("run", *run, *(f"--arg={each}" for each in ranges))


@pytest.mark.parametrize(
    ("value", "flags", "message"),
    [
        ("log(x)", [], "is NaN"),
        ("x", ["--arg=x=nan"], "is NaN"),
        ("x / 0", ["--arg=x=1"], "is infinite"),
    ],
)
def test_results_that_would_match_anything(write, value, flags, message):
    assert message in tool("run", *write(value), *RUN, *flags, fails=True)


def test_a_nan_that_is_given_may_pass_through(write, tmp_path):
    np.save(tmp_path / "x.npy", np.array([np.nan, *range(3999)], "float32"))
    assert "check passed" in tool("run", *write("x"), *RUN, f"--arg=x={tmp_path}/x.npy")


@pytest.mark.parametrize(
    ("dtype", "given", "mean", "deviation"),
    [
        ("f32", "uniform(-1,0)", -0.5, 12**-0.5),
        ("f16", "normal(3, 0.5)", 3, 0.5),
        ("i32", "uniform(4,6)", 4.5, 0.5),
    ],
)
def test_an_input_is_drawn_from_a_range(write, tmp_path, dtype, given, mean, deviation):
    tool("run", *write("f32(x)", dtype), *RUN, f"--arg=x={given}", f"--save=y={tmp_path}/y.npy")
    y = np.load(tmp_path / "y.npy")
    assert (y.mean(), y.std()) == pytest.approx((mean, deviation), abs=0.03)


@pytest.mark.parametrize(
    ("dtype", "given"),
    [
        ("f32", "uniform(1,0)"),
        ("f32", "uniform(0,inf)"),
        ("f32", "normal(0,-1)"),
        ("f32", "normal(0"),
        ("f32", "uniform(,)"),
        ("i32", "uniform(3,3)"),
        ("i32", "normal(0,1)"),
    ],
)
def test_a_bad_range(write, dtype, given):
    said = tool("run", *write("f32(x)", dtype), *RUN, f"--arg=x={given}", fails=True)
    assert "'x' takes uniform(LOW,HIGH)" in said


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_gradients_meet_finite_differences(dtype):
    run = EXAMPLES / "alibi.attn", "--grad", "--shape=B=1,H=2,N=100", f"-DT={dtype}", *RUN
    assert "finite differences in q, k, v, slopes" in tool("run", *run)


def test_finite_differences_notice_a_wrong_gradient(write):
    """The cast saturates, and its gradient passes through, so the slope of sin is taken there."""
    run = *write("sin(f32(e4m3(x)))"), "--grad", "--arg=x=uniform(450,456)", *RUN
    assert "but finite differences give" in tool("run", *run, fails=True)


@pytest.mark.parametrize("dtype", ["i32", "bool"])
def test_finite_differences_read_padded_rows(tmp_path, dtype):
    """TMA needs the rows of `keep` padded, and the interpreter's kernel does not."""
    (tmp_path / "f.attn").write_text(f"""
kernel f(x: f32[N, 64], keep: {dtype}[N, N]) -> (y: f32[N, 64]):
    for rows in parallel(tiles(N)):
        y[rows, :] = x[rows, :] * f32(keep[rows, 0:64])
""")
    run = tmp_path / "f.attn", "--grad", "--shape=N=101", "--arg=keep=uniform(0,2)"
    assert "finite differences in x" in tool("run", *run, "--device=emulator", "--check")


def test_a_finite_gradient_of_a_nan(write):
    assert "is NaN" in tool("run", *write("log(x)"), "--grad", *RUN, fails=True)


def test_a_tie_is_no_fault():
    run = EXAMPLES / "max_logit.attn", "--grad", "-DD=16", "--shape=B=1,H=1,N=70", "--arg=q=0"
    said = tool("run", *run, *RUN)
    assert "check passed against races and NaN" in said and "largest difference" not in said


@pytest.mark.parametrize(
    ("value", "is_checked"), [("silu(x)", True), ("x * stop_gradient(x)", False)]
)
def test_a_stopped_gradient_is_no_fault(write, value, is_checked):
    said = tool("run", *write(value), "--grad", *RUN)
    assert "check passed" in said and ("finite differences in x" in said) == is_checked
