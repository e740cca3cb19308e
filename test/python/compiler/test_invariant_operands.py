"""A dot's left operand that is set before a loop, whose registers ptxas 13.0 can overwrite."""

import re

import attn
import pytest
import torch
from support import normal, tool

SOURCE = """
kernel k[K, INSIDE = False](
    a: bf16[B, 16, 64], c: bf16[B, 16, K], w: bf16[B, 64, 16], x: bf16[B, N, K],
    visible: bool[B, N, 64], step: i32,
) -> (z: f32[B, 16, N]):
    for b in parallel(B):
        product = dot(a[b, :, :].T, c[b, :, :])
        left = bf16(product)
        for r in tiles(N, size=64):
            if step > 0:
                if INSIDE:
                    s = dot(bf16(product * 0.5), x[b, r, :].T) * 2
                else:
                    s = dot(left, x[b, r, :].T)
                z[b, :, r] = dot(w[b, :, :].T, bf16(where(visible[b, r, :].T, s, 0)))
"""
CASES = pytest.mark.parametrize(
    ("depth", "inside"), [(16, False), (16, True), (64, False), (64, True)]
)


@CASES
def test_every_block_sees_the_operand(device, depth, inside):
    shapes = (2, 16, 64), (2, 16, depth), (2, 64, 16), (2, 200, depth)
    a, c, w, x = (normal(*shape, dtype=torch.bfloat16, device=device) for shape in shapes)
    visible = (torch.rand(2, 200, 64) < 0.7).to(device)
    z = attn.compile(SOURCE, INSIDE=inside)(a, c, w, x, visible, 1)
    scores = (a.double().mT @ c.double()) @ x.double().mT
    exact = w.double().mT @ (scores * visible.mT)
    assert (z - exact).norm() < 0.01 * exact.norm()


@CASES
def test_no_later_operand_takes_its_registers(depth, inside, tmp_path):
    """In the machine code, so that this needs no GPU. ldmatrix loads the second dot's operand."""
    (path := tmp_path / "k.attn").write_text(SOURCE)
    code = tool("translate", path, f"-DK={depth}", f"-DINSIDE={inside}", "--emit=sass")
    first = re.search(r"HGMMA\S+ R\d+, (R\d+),", code)
    is_overwritten = re.search(rf"LDSM\S+ {first[1]},", code[first.end() :])
    # A newer ptxas copies the operand in each iteration.
    is_copied = re.search(rf"MOV\S* {first[1]},", code[: first.start()].rpartition("HGMMA")[2])
    assert is_copied or not is_overwritten
