"""The programs of bench/programs, against their formulas."""

import math
import sys

import attn
import pytest
import torch
from harness import runs_hopper
from support import (
    ATTENTION,
    ROOT,
    assert_accurate,
    assert_attention,
    assert_gradients,
    dense,
    normal,
)

sys.path.insert(0, str(ROOT))
from bench.programs import FOLDER, list_variants


@pytest.mark.parametrize("name", list_variants(1, 1, 64, "cpu"))
def test_variant(device, name):
    heads, n = (8, 1300) if device == "cuda" else (2, 300)
    variant = list_variants(1, heads, n, device)[name]
    kernel = attn.load(FOLDER / f"{name}.attn")
    h, i = (torch.arange(count, device=device) for count in (heads, n))
    places = 0, h[:, None, None], i[:, None], i

    def run(*qkv):
        if name == "dilated":
            return kernel(*[x[0] for x in qkv])[None]
        return kernel(*qkv, **variant.arguments)

    def formula(q, k, v):
        def edit(scores):
            return variant.edit(scores, *places).to(q.dtype) if variant.edit else scores

        visible = variant.mask and variant.mask(*places)
        return dense(q, k, v, visible, None if variant.is_scaled else 1, edit)[0]

    q, k, v = (normal(1, heads, n, variant.width, device=device) for _ in range(3))
    q = q if variant.is_scaled else q / 8
    assert_accurate(run(q, k, v), formula(q.double(), k.double(), v.double()), formula(q, k, v))
    if device == "cuda":
        assert_gradients(run, formula, q, k, v)


def test_block_scaled(device):
    q, k, v = (normal(1, 2, 300, 128, dtype=torch.float8_e4m3fn, device=device) for _ in range(3))
    scales = [torch.rand(1, 2, 3, device=device) + 0.5 for _ in range(3)]
    i = torch.arange(300, device=device)
    plain = [x.double() * s[..., i // 128, None] for x, s in zip((q, k, v), scales, strict=True)]
    o = attn.load(FOLDER / "block_scaled.attn")(q, k, v, *scales)
    torch.testing.assert_close(o.double(), dense(*plain, i <= i[:, None])[0], atol=0.1, rtol=0.05)


def test_int8_cache(device):
    q = normal(2, 2, 4, 128, device=device)
    k, v = (torch.randint(-128, 128, (2, 2, 700, 128), device=device).char() for _ in range(2))
    ks, vs = (2.0 ** torch.randint(-8, -5, (2, 2, 700), device=device) for _ in range(2))
    o = attn.load(FOLDER / "int8_cache.attn")(q, k, v, ks, vs)
    assert_attention(o, q, (k * ks[..., None]).half(), (v * vs[..., None]).half())


@pytest.mark.parametrize("is_sized", [False, True])
@pytest.mark.parametrize("prefix", [0, 100, 1500])
def test_cascade(device, is_sized, prefix, recwarn):
    source = (FOLDER / "cascade.attn").read_text().replace("lengths[b]", "minimum(lengths[b], N)")
    if is_sized:
        source = source.replace("split(tiles(P)", "split(tiles(P), size=256")
        source = source.replace(", N)))", ", N)), size=256)")
    q, k, v = (normal(3, 2, n, 128, device=device) for n in (4, 900, 900))
    shared = [normal(2, prefix, 128, device=device) for _ in range(2)]
    lengths = torch.tensor([900, 0, 130], device=device).int()
    o = attn.compile(source)(q, *shared, k, v, lengths)
    keys = [torch.cat([x.expand(3, -1, -1, -1), y], 2) for x, y in zip(shared, (k, v), strict=True)]
    visible = torch.arange(prefix + 900, device=device) < prefix + lengths[:, None, None, None]
    assert_attention(o, q, *keys, visible=visible)
    assert not [each for each in recwarn if "unsplit" in str(each.message)]


@pytest.mark.parametrize("d", [64, 128])
@pytest.mark.parametrize(("prefix", "own"), [(0, 300), (100, 0), (128, 129), (500, 700)])
def test_two_loops_in_a_row_both_rotate(device, d, prefix, own):
    source = (FOLDER / "cascade.attn").read_text()
    kernel = attn.compile(source.replace("split(tiles", "(tiles").replace(", size=64", ""))
    q, k, v = (normal(2, 2, n, d, device=device) for n in (200, 700, 700))
    shared = [normal(2, prefix, d, device=device) for _ in range(2)]
    lengths = torch.tensor([own, 700], device=device).int()
    said = kernel.explain(q, *shared, k, v, lengths)
    assert said.count("this loop has up to 2 dot(s) in flight") == 2 * runs_hopper(device == "cuda")
    keys = [torch.cat([x.expand(2, -1, -1, -1), y], 2) for x, y in zip(shared, (k, v), strict=True)]
    visible = torch.arange(prefix + 700, device=device) < prefix + lengths[:, None, None, None]
    assert_attention(kernel(q, *shared, k, v, lengths), q, *keys, visible=visible)


def test_rms_norm(device):
    x = normal(70, 1024, dtype=torch.float, device=device)
    expected = x / x.norm(dim=1, keepdim=True) * math.sqrt(1024)
    torch.testing.assert_close(attn.load(FOLDER / "rms_norm.attn")(x), expected)


@pytest.mark.parametrize(
    ("dtype", "d"), [(torch.float, 256), (torch.half, 640), (torch.half, 1024)]
)
def test_the_widest_heads_compile(device, dtype, d):
    q, k, v = (normal(1, 1, 70, d, dtype=dtype, device=device) for _ in range(3))
    o, _ = attn.load(ATTENTION, CAUSAL=False)(q, k, v)
    assert_attention(o, q, k, v)
