"""Compiling for a model before its first request."""

import attn
import pytest
import torch
from attn import flash3
from attn._core import native, program
from harness import _forget_plans
from support import normal, run_python
from test_decode import BF16, integers
from test_serving import make_angles, make_step

E4M3 = torch.float8_e4m3fn


@pytest.fixture
def variants(monkeypatch):
    """The variants that are asked for, by stage. No cubin is really made."""
    asked, get_binary = {stage: set() for stage in native.Stage}, program.Program.get_binary

    def note(self, defines, stage, target="", gradient=None):
        asked[stage].add((self.source.kernel, *sorted(defines.items())))
        is_cubin = stage == native.Stage.CUBIN
        return type("Binary", (), {"text": b""}) if is_cubin else get_binary(self, defines, stage)

    monkeypatch.setattr(program.Program, "get_binary", note)
    _forget_plans()
    return asked


@pytest.mark.parametrize(
    ("counts", "size", "rows"), [([4] * 8, None, 16), ([4] * 7 + [5], None, 64), ([4] * 8, 64, 64)]
)
def test_the_tile_of_a_mixed_step_fits_even_drafts(variants, counts, size, rows):
    operands, cache, _ = make_step("cpu", counts, [20] * 8, 8)
    attn.attention_varlen(*operands, **cache, split_size=size)
    (defines,) = [dict(x[1:]) for x in set().union(*variants.values()) if x[0] == "few"]
    assert int(defines["ROWS"]) == rows


@pytest.mark.parametrize(
    ("counts", "rows"), [([1, 1, 50], {16, 64}), ([1, 2, 8], {16, 64}), ([3, 9, 16], {64})]
)
def test_short_sequences_on_an_fp8_cache_get_a_short_tile(variants, counts, rows):
    (q, k, v, offsets), cache, _ = make_step("cpu", counts, [60] * 3, 8)
    attn.attention_varlen(q, k.to(E4M3), v.to(E4M3), offsets, **cache)
    defines = [dict(x[1:]) for x in set().union(*variants.values()) if x[0] == "few"]
    assert {int(each["ROWS"]) for each in defines} == rows


def test_it_covers_the_calls_of_a_server(variants):
    sinks, scale, rotary = normal(4, dtype=BF16), torch.ones(2), make_angles("cpu", 320, 16)
    scores = {"window": (50, 0), "sinks": sinks, "k_scale": scale, "v_scale": 0.5}
    attn.warm_up(4, 2, 64, cache_dtype=E4M3, page_size=16, rotary=rotary, **scores)
    for counts in ([1, 1], [2, 2], [1, 5], [16, 16], [30, 1], [30, 30]):
        (q, k, v, offsets), cache, _ = make_step("cpu", counts, [60, 40], 4)
        k, v, packed = k.to(E4M3), v.to(E4M3), {"cu_seqlens": offsets}
        attn.attention_varlen(q, k, v, offsets, causal=True, **cache, **scores)
        attn.attention_varlen(q, k, v, offsets, causal=True, **cache, **scores, out=q.clone())
        if counts[0] == counts[1]:
            dense = q.unflatten(0, (2, -1)).transpose(1, 2)
            attn.decode(dense, k, v, **cache, **scores)
            q, packed = (dense, {}) if counts[0] <= 16 else (q, packed)
        attn.rotate(q, cache["lengths"], rotary, **packed)
        attn.append(k, q[:, :2], **cache, **packed, rotary=rotary, scale=scale)
        attn.append(v, q[:, :2], **cache, **packed, scale=0.5)
    assert variants[native.Stage.DESCRIPTION] - variants[native.Stage.CUBIN] == set()


def test_it_covers_latent_attention(variants):
    attn.warm_up(4, 1, 96, value_size=64, latent=True, page_size=16)
    attn.warm_up(4, 1, 32, value_size=64, qv=True, page_size=16)
    for count in (1, 2, 9, 20):
        (q, k, _, offsets), cache, _ = make_step("cpu", [count, 1], [60, 40], 4, 1, (96, 16))
        attn.attention_varlen(q, k, k[..., :64], offsets, causal=True, **cache)
        (qv, q), (v, k) = [x.split([64, 32], -1) for x in (q, k.transpose(1, 2))]
        named = {"seqused_k": cache["lengths"], "page_table": cache["page_table"], "qv": qv}
        flash3.flash_attn_varlen_func(q, k, v, offsets, None, count, causal=True, **named)
    assert variants[native.Stage.DESCRIPTION] - variants[native.Stage.CUBIN] == set()


def test_it_needs_neither_a_gpu_nor_pytorch(tmp_path):
    script = f"""if True:
        import attn, sys
        print(*attn.warm_up(1, 1, 32, page_size=16, arch="sm_86", folder={str(tmp_path)!r}))
        assert "torch" not in sys.modules"""
    process = run_python("-c", script, ATTN_ARCH="")
    names = process.communicate()[0].split()
    assert process.returncode == 0 and sorted(names) == sorted(x.name for x in tmp_path.iterdir())
    step = attn.load(tmp_path / "decode_1.cubin")
    assert "sm_86" in step._program.get_binary({}, native.Stage.CUBIN).description["architecture"]
    q, k = normal(1, 1, 1, 32, dtype=BF16), normal(1, 1, 16, 32, dtype=BF16)
    cache = {"lengths": integers([9], "cpu"), "page_table": integers([[0]], "cpu")}
    assert torch.equal(step(q, k, k, **cache)[0], attn.decode(q, k, k, **cache))


@pytest.mark.gpu
def test_no_request_then_waits_for_the_compiler(monkeypatch):
    attn.warm_up(8, 2, 128, page_size=16)
    monkeypatch.delattr(native, "run_compiler")
    for each in program.programs.values():
        each.binaries = {}
    operands, cache, _ = make_step("cuda", [1, 3, 40], [300, 90, 140], 8, 2, (128, 128))
    assert attn.attention_varlen(*operands, causal=True, **cache).isfinite().all()


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({"dtype": "int8"}, "'dtype' must be one of"),
        ({"page_size": 0}, "'page_size' takes whole numbers of 1 or more"),
        ({"windows": 3}, "no option 'windows'"),
        ({"window": 3}, "'window' takes a pair"),
        ({"k_scale": 2.0}, "'k_scale' is for an FP8 tensor"),
        ({"arch": "a100"}, "there is no chip 'a100'"),
    ],
)
def test_refusals(named, message):
    with pytest.raises(attn.Error, match=message):
        attn.warm_up(4, 2, 64, **named)
