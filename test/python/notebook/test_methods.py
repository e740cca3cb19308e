"""What a kernel can say about itself: check, benchmark, tune and explain."""

import json
import pickle
import re

import attn
import numpy
import pytest
import torch
from attn._core import runner
from attn._core.gradient import Gradient, Part
from support import ATTENTION, EXAMPLES, assert_attention, distances, normal


def make_qkv(length, device="cpu", dtype=torch.half, width=64):
    return [normal(1, 2, length, width, dtype=dtype, device=device) for _ in range(3)]


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_check_covers_gradients(place, dtype):
    kernel, (q, k, v) = attn.load(ATTENTION), make_qkv(70, place, dtype)
    report = kernel.check(q.mT.contiguous().mT, k, v, scale=0.2)
    assert ("the interpreter" if place == "cuda" else "races and NaN") in report["forward"]
    assert "finite differences in q, k, v" in report["backward"]
    assert "finite differences in k" in repr(kernel.check(q, k.requires_grad_(), v))
    assert [*kernel.check(q, k, v, backward=False)] == ["forward"]


def test_check_takes_a_cubin(place, tmp_path):
    qkv = make_qkv(20, place)
    (tmp_path / "kernel.cubin").write_bytes(attn.load(ATTENTION).compile(*qkv))
    assert [*attn.load(tmp_path / "kernel.cubin").check(*qkv)] == ["forward", "backward"]


def test_check_takes_the_leading_part_of_long_tensors():
    x, w, bias = normal(1300, 1300) / 8, normal(1300, 1300) / 8, normal(1300).float()
    report = attn.load(EXAMPLES / "matmul.attn").check(x, w, bias)
    assert "at M=650,K=650,N=650" in report["backward"]


RACE = """
kernel race(x: f32[N], n: i32, flag: bool = False) -> (y: f32[K]):
    for i in parallel(N):
        y[i % n] = log(x[i]) if flag else x[i]
"""


def test_check_fails_with_the_cause():
    kernel, x, y = attn.compile(RACE), numpy.arange(4, dtype="f") - 1, numpy.zeros(4, "f")
    assert "passed" in kernel.check(x, 4, y=y, backward=False)["forward"]
    with pytest.raises(attn.Error, match="<string>:4:9: a race"):
        kernel.check(x, 2, y=y)
    with pytest.raises(attn.Error, match=r"y\[0\] is NaN.*\n<string>:4:20: log\(-1\) gives a NaN"):
        kernel.check(x, 4, True, y=y)
    with pytest.raises(attn.Error, match="'x' must hold f32, not f16"):
        kernel.check(x.astype("e"), 4, y=y)
    with pytest.raises(attn.Error, match="needs the argument 'n'"):
        kernel.check(x, y=y)


def test_timing_needs_a_gpu():
    kernel = attn.load(ATTENTION)
    for method in (kernel.benchmark, kernel.tune):
        with pytest.raises(attn.Error, match="times the kernel on a GPU"):
            method(*make_qkv(9))


@pytest.mark.gpu
def test_benchmark():
    q, k, v = make_qkv(2048, "cuda")
    report = attn.load(ATTENTION).benchmark(q.requires_grad_(), k, v)
    forward, backward = report["forward"], report["backward"]
    assert 0 < forward.milliseconds < backward.milliseconds
    assert forward.tflops * forward.milliseconds == pytest.approx(4 * 64 * 2048 * 2049 / 1e9, 0.01)


@pytest.mark.gpu
def test_tune(capsys, monkeypatch):
    kernel = attn.load(ATTENTION, schedule="consumers=2,block=64,rotate=0")
    q, k, v = make_qkv(600, "cuda")
    report = kernel.tune(q, k, v)
    assert re.search(r"\rtiming +\[#+\]", capsys.readouterr().err)
    assert report["forward"].split()[-1] in kernel.explain(q, k, v)
    assert_attention(kernel(q, k, v), q, k, v, visible=distances(q, k) >= 0)
    monkeypatch.delattr(runner.Runner, "tune")
    assert attn.load(ATTENTION, schedule="consumers=2,block=64,rotate=0").tune(q, k, v) == report


def test_a_tuning_is_remembered_and_serves_its_own_variant(monkeypatch):
    searched = []

    def pretend(self, request):
        searched.append(request)
        options = "attention_d_k_d_v.stages=1" if "gradient" in request else "block=32"
        times = {"milliseconds": 1, "default_milliseconds": 2}
        found = {"version": 1, "kernel": "attention", "schedule": f"block=32,{options}", **times}
        return json.dumps(found).encode()

    monkeypatch.setattr(runner.Runner, "tune", pretend)
    monkeypatch.setattr(runner.Runner, "require_gpu", lambda *_: None)
    kernel, (q, k, v) = attn.load(ATTENTION), [x.requires_grad_() for x in make_qkv(33)]
    report = kernel.tune(q, k, v)
    assert [bool(request["tuning"]) for request in searched] == [False, True]
    assert attn.compile(kernel.source).tune(q, k, v) == report and len(searched) == 2
    assert "block=32" in pickle.loads(pickle.dumps(kernel)).explain(D=64, T="f16")
    assert "block=32" not in kernel.explain(D=128, T="f16")
    defines, backward = {"T": "f16", "D": "64"}, Gradient(Part.BACKWARD, ("q", "k", "v"), ("o",))
    assert "stages=1" in kernel._program.make_request(defines, "", backward)["files"]["<tuned>"]
    kernel(q, k, v)[0].sum().backward()
    kernel.tune(*make_qkv(34))
    assert len(searched) == 3


def test_explain_for_the_backward_pass():
    kernel, (q, k, v) = attn.load(ATTENTION), make_qkv(9)
    assert "attention_d_k_d_v" not in kernel.explain(q, k, v)
    assert "kernel attention_d_k_d_v" in kernel.explain(D=64, backward=True)
    assert "kernel attention_d_k_d_v" not in kernel.explain(q.requires_grad_(), k, v)
    with pytest.raises(attn.Error, match="no backward pass"):
        attn.load(EXAMPLES / "delta_step.attn").explain(backward=True)


def read_picture(explanation):
    """For each position, 0 if it is skipped, 1 if masked and 2 if whole."""
    page = explanation._repr_html_()
    width, height = map(int, re.search(r'viewBox="0 0 (\d+) (\d+)"', page).groups())
    picture = torch.zeros(height, width, dtype=torch.int8)
    for shade, kind in ((1, "masked"), (2, "whole")):
        outline = re.search(f'class="{kind}" d="([^"]*)"', page)[1]
        for corners in re.findall(r"M(\d+) (\d+)H(\d+)V(\d+)", outline):
            left, top, right, bottom = map(int, corners)
            picture[top:bottom, left:right] = shade
    return picture


def shade_blocks(visible, side=128):
    blocks = visible.unflatten(0, (-1, side)).unflatten(2, (-1, side))
    shades = blocks.any(3).any(1).char() + blocks.all(3).all(1).char()
    return shades.repeat_interleave(side, 0).repeat_interleave(side, 1)


def test_a_notebook_draws_the_blocks_of_a_window(place):
    q, k, v = make_qkv(1024, place)
    kernel = attn.load(EXAMPLES / "window.attn", schedule="consumers=2,block=128")
    explanation, apart = kernel.explain(q, k, v, 384), distances(q, k).cpu()
    assert torch.equal(read_picture(explanation), shade_blocks((apart >= 0) & (apart < 384)))
    assert "window.attn:" in explanation._repr_html_().partition("<svg")[0]
    assert pickle.loads(pickle.dumps(explanation)) == explanation


def test_a_mask_in_memory_is_drawn_as_its_summary_has_it():
    kernel = attn.load(EXAMPLES / "boolean_mask.attn", schedule="consumers=2,block=128")
    for length in (1024, 512):
        q, k, v = make_qkv(length)
        mask = distances(q, k) % 512 < 300
        picture = read_picture(kernel.explain(q, k, v, mask.expand(1, 2, -1, -1)))
        # A small call has no summary.
        assert torch.equal(picture, shade_blocks(mask)) if length == 1024 else (picture == 1).all()


def test_what_cannot_be_drawn():
    kernel, x = attn.load(ATTENTION), torch.empty(1, 1, 9, 64, dtype=torch.half, device="meta")
    assert kernel.explain()._repr_html_().startswith("<pre>")
    assert "a meta tensor holds no values" in kernel.explain(x, x, x)._repr_html_()
