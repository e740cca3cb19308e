"""Programs that are right only on small inputs get a warning, and sound ones get none."""

import warnings

import attn
import pytest
from support import normal, tool

TEMPLATE = """
kernel k(q: f16[H, N, 64]) -> (o: f32[H, N, 64]):
    for h, rows in parallel(H, tiles(N)):
        acc, softmax, other = zeros(rows, 64), online_softmax(rows), online_softmax(rows)
        for cols in tiles(N):
            s = dot(q[h, rows, :], q[h, cols, :].T)
            w, acc = softmax.step(s, acc)
            acc += dot(f16(w), q[h, cols, :])
        o[h, rows, :] = softmax.normalize(acc)
"""
MISTAKES = [
    ("w, acc = softmax.step(s, acc)", "w = softmax.step(s)", 8, "a later step did not rescale"),
    ("w, acc = softmax", "w, _ = softmax", 8, "a later step did not rescale"),
    ("softmax.normalize(acc)", "other.normalize(acc)", 9, "mixes one softmax's weights"),
    ("softmax.normalize(acc)", "acc", 9, "whose scale the compiler picks"),
    ("acc += dot", "acc = dot", 8, "each block overwrites this"),
    ("o[h, rows", "o[0, rows", 9, "several parallel iterations store different values"),
    ("o[h, rows", "o[h // 2, rows", 9, "several parallel iterations store different values"),
    ("softmax.normalize(acc)", "cumsum(softmax.normalize(acc), axis=0)", 9, "scan starts anew"),
]


@pytest.mark.parametrize(("right", "wrong", "line", "message"), MISTAKES)
def test_a_mistake_is_pointed_out(right, wrong, line, message):
    with pytest.warns(attn.CompileWarning, match=rf"<string>:{line}:\d+: warning: .*{message}"):
        attn.compile(TEMPLATE.replace(right, wrong))(normal(1, 3, 64))


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("f16(w)", "f16(w * w)", "not linear"),
        ("f16(w)", "f16(sqrt(w))", "not linear"),
        ("f16(w)", "f16(w + 0.1)", "not linear"),
        ("f16(w)", "f16(minimum(w, 0.5))", "not linear"),
        ("f16(w)", "f16(where(w > 0.01, w, 0))", "not linear"),
        ("f16(w)", "f16(where(s > 0, w, s))", "not linear"),
        ("f16(w)", "f16(w * sum(w, axis=0))", "not linear"),
        ("f16(w)", "f16(s)", "not linear"),
        ("normalize(acc)", "normalize(tanh(acc))", "not linear"),
        ("= zeros(rows, 64)", "= full(rows, 64, 1)", "must start at zero"),
        ("= zeros(rows, 64)", "= f32(q[h, rows, :])", "must start at zero"),
        ("normalize(acc)", "normalize(f32(q[h, rows, :]))", "must start at zero"),
    ],
)
def test_a_result_that_depends_on_the_reference_is_refused(right, wrong, message):
    with pytest.raises(attn.Error, match=rf"<string>:\d+:\d+: error: .*{message}"):
        attn.compile(TEMPLATE.replace(right, wrong))(normal(1, 3, 64))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("f16(w)", "f16(where(w > 0, w * s, 0) / 2 - abs(w))"),
        ("= zeros(rows, 64)", "= zeros(rows, 64) * 2"),
        ("softmax.normalize(acc)", "acc / max(abs(acc), axis=1)"),
        ("o[h, rows, :] =", "o[0, rows, :] +="),
        ("o[h, rows", "o[H - 1 - h, rows"),
        ("        o[h, rows", "        if h == 0:\n            o[0, rows"),
    ],
)
def test_a_sound_program_is_left_alone(old, new):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert attn.compile(TEMPLATE.replace(old, new))(normal(1, 3, 64)).isfinite().all()


@pytest.mark.parametrize("index", ["0", "h * h % 2"])
def test_check_reports_a_race(index, tmp_path):
    (tmp_path / "race.attn").write_text(TEMPLATE.replace("o[h, rows", f"o[{index}, rows"))
    run = [tmp_path / "race.attn", "--shape=H=3,N=5", "--device=interpreter", "--check"]
    assert "race" in tool("run", *run, fails=True).rpartition("error")[2]
