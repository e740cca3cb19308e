"""A dot's left operand that is also masked for another use, which ptxas would do in place."""

import attn
import pytest
import torch
from attn._core import native
from sass import find_overwrites, find_undefined
from support import EXAMPLES, normal, tool

SOURCE = """
kernel k[T = f16](
    q: T[B, N, 64], k: T[B, N, 64], v: T[B, N, 256],
) -> (o: f32[B, N, 256], seen: T[B, N, N]):
    for b, rows in parallel(B, tiles(N)):
        acc = zeros(rows, 256)
        for cols in tiles(N, size=64):
            weights = where(cols.T >= rows - 100, T(dot(q[b, rows, :], k[b, cols, :].T)), 0)
            acc += dot(weights, v[b, cols, :])
            seen[b, rows, cols] = where(cols.T <= rows, weights, T(1000))
        o[b, rows, :] = acc
"""


def test_the_dot_sees_no_masked_element(device):
    q, k, v = (normal(3, 512, width, device=device) for width in (64, 64, 256))
    weights = (q.double() @ k.double().mT).half().triu(-100)
    kernel = attn.compile(SOURCE, schedule="rotate=0")
    for _ in range(50 if device == "cuda" else 1):
        o, seen = kernel(q, k, v)
        torch.testing.assert_close(o.double(), weights.double() @ v.double(), atol=0.5, rtol=0)
    hidden = torch.ones(512, 512, dtype=torch.bool, device=device).triu(1)
    torch.testing.assert_close(seen, weights.masked_fill(hidden, 1000), atol=0.02, rtol=2e-3)


def test_the_mask_writes_other_registers(tmp_path):
    (path := tmp_path / "k.attn").write_text(SOURCE)
    code = tool("translate", path, "--schedule=rotate=0", "--emit=sass")
    assert "PRMT" in code and find_overwrites(code) == []


@pytest.mark.parametrize("flags", ["-DD=64", "-DD=256 -DT=bf16"])
def test_a_gradient_has_none_of_the_faults(flags):
    code = tool("translate", EXAMPLES / "attention.attn", *flags.split(), "--grad", "--emit=sass")
    assert find_overwrites(code) == [] and find_undefined(code) == []


def test_two_branches_that_mask_by_one_condition_each_have_the_mask():
    """d_q is stored in pairs or singly. `test_decode_and_its_pages` checks its values."""
    source = native.PACKAGE / "kernels" / "decode.attn"
    flags = "--kernel=decode -DD=16 -DCAUSAL=True -DROWS=8 --grad=q,k,v --grad-of=o --emit=sass"
    code = tool("translate", source, *flags.split())
    assert "STG.E.U16" in code and find_undefined(code) == []


def test_the_search_finds_a_register_that_another_branch_writes():
    code = """
.text.kernel:
    LDC.64 R0, c[0x0][0x210] ;
    @P0 BRA `(.L_x_0) ;
    SEL R2, RZ, 0xffffffff, P1 ;
    LOP3.LUT R3, R2, R0, R1, 0x80, !PT ;
    EXIT ;
.L_x_0:
    LOP3.LUT R3, R2, R1, R0, 0x80, !PT ;
    EXIT ;
"""
    assert find_undefined(code) == ["LOP3.LUT R3, R2, R1, R0, 0x80, !PT ;"]


def test_the_search_follows_branches_and_groups():
    code = """
.L_x_0:
    MOV R4, R0 ;
    MOV R8, R0 ;
    WARPGROUP.DEPBAR.LE gsb0, 0x0 ;
    HGMMA.64x8x16.F32 R24, R4, gdesc[UR4], R24, gsb0 ;
    HGMMA.64x8x16.F32 R28, R8, gdesc[UR4], R28, gsb0 ;
    STS [R0], R4 ;
    LDS.128 R24, [R0] ;
    WARPGROUP.DEPBAR.LE gsb0, 0x1 ;
    @P0 BRA `(.L_x_0) ;
    EXIT ;
"""
    assert find_overwrites(code) == ["MOV R8, R0 ;", "LDS.128 R24, [R0] ;"]
