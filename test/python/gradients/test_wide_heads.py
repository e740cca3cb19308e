"""Gradients whose sums do not fit one warpgroup: pairs, kept tiles, pieces and spread groups."""

import functools
import re

import attn
import pytest
import torch
from gallery import make_cases
from harness import emulating, on_blocks
from support import (
    ATTENTION,
    EXAMPLES,
    assert_gradients,
    dense,
    differentiate,
    distances,
    normal,
    tool,
)

causal_attention = functools.partial(attn.attention, causal=True)


def causal_formula(q, k, v):
    return dense(q, k, v, distances(q, k) >= 0)[0]


def draw(device, batch, heads, groups, m, n, d=256, e=256, dtype=torch.half):
    shapes = [(batch, heads, m, d), (batch, groups, n, d), (batch, groups, n, e)]
    return [normal(*shape, device=device, dtype=dtype) for shape in shapes]


def explain(*flags, source=ATTENTION):
    return tool("translate", source, "--grad=q,k,v", "--explain", *flags)


def test_the_explanation_names_each_choice():
    said = explain("-DD=256")
    assert "keeps a tile of each block" in said and "fit 512 MiB" in said and "paired=1" in said
    said = explain("-DD=256", "--workspace-mib=0")
    assert "computes the dots again" in said and "limit is 0" in said


def test_sums_share_no_loop_of_narrow_blocks():
    said = explain(source=EXAMPLES / "differential.attn")
    assert "each sum has a loop of its own" in said and not re.search("spills: [1-9]", said)


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
@pytest.mark.parametrize(("d", "e"), [(256, 256), (192, 128), (128, 256), (80, 80)])
def test_widths(device, d, e, dtype):
    inputs = draw(device, 1, 2, 1, 150, 200, d, e, dtype)
    assert_gradients(causal_attention, causal_formula, *inputs)


# A head of 600 queries and 700 keys keeps 0.85 MiB, so these are: no workspace, no room for a
# group, a group at a time, a sequence at a time, and all at once.
@pytest.mark.parametrize("mib", [0, 1, 2, 4, 512])
def test_any_workspace(place, monkeypatch, mib):
    monkeypatch.setenv("ATTN_WORKSPACE_MIB", str(mib))
    assert_gradients(causal_attention, causal_formula, *draw(place, 2, 4, 2, 600, 700))


def test_bits_do_not_depend_on_the_piece(place, monkeypatch):
    inputs, weights, results = draw(place, 3, 3, 3, 600, 700), [], []
    for mib in (1, 2, 3, 6, 512):
        monkeypatch.setenv("ATTN_WORKSPACE_MIB", str(mib))
        results.append(differentiate(causal_attention, inputs, weights))
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])
    alone = differentiate(causal_attention, [x[2:] for x in inputs], [weights[0][2:]])
    assert all(torch.equal(x[2:], y) for x, y in zip(results[0], alone, strict=True))


@pytest.mark.emulator
def test_pieces_in_any_order_of_events(monkeypatch):
    monkeypatch.setenv("ATTN_WORKSPACE_MIB", "1")
    inputs, weights, results = draw("cpu", 1, 3, 3, 390, 390), [], []
    for seed in range(2):
        with emulating(seed), on_blocks(1 + 2 * seed):
            results.append(differentiate(causal_attention, inputs, weights))
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("name", ["window", "documents", "alibi", "softcap"])
def test_variants_keep_tiles_too(device, name):
    """The loop that computes the tiles again is the reference."""
    source = EXAMPLES / f"{name}.attn"
    flags = ["-DD=256", "--grad=q,k,v"]
    assert "_kept" in tool("translate", source, *flags)
    case = make_cases(300, 300, device, heads=2)[name]
    floats = {key: normal(*case.arguments[key].shape[:3], 256, device=device) for key in "qkv"}
    kernel, weights = attn.load(source), []

    def run(*tensors):
        return kernel(**case.arguments | dict(zip(floats, tensors, strict=True)))

    kept = differentiate(run, floats.values(), weights)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ATTN_WORKSPACE_MIB", "0")
        again = differentiate(run, floats.values(), weights)
    torch.testing.assert_close(kept, again, atol=4e-3, rtol=2e-3)


BOUNDED = """
kernel k(
    q: f16[B, H, N, 192], k: f16[B, G, N, 192], v: f16[B, G, N, 128], lengths: i32[B], most: i32,
) -> (o: f16[B, H, N, 128]):
    for b, h, rows in parallel(B, H, tiles(N)):
        g = h // (H // G)
        acc, softmax = zeros(rows, 128), online_softmax(rows)
        for cols in tiles(minimum(STOP, N)):
            scores = dot(q[b, h, rows, :], k[b, g, cols, :].T) * 192 ** -0.5
            weights, acc = softmax.step(where(cols.T <= rows, scores, -inf), acc)
            acc += dot(f16(weights), v[b, g, cols, :])
        o[b, h, rows, :] = f16(softmax.normalize(acc))
"""


@pytest.mark.parametrize(
    ("stop", "lengths"),
    [
        ("lengths[b]", [70, 300]),
        ("lengths[0]", [70, 70]),
        ("most", [100, 100]),
        ("b * 60 + 90", [90, 150]),
        ("minimum(lengths[b], rows.stop)", [70, 300]),
    ],
)
def test_bounds_that_the_call_gives(device, stop, lengths):
    kernel = attn.compile(BOUNDED.replace("STOP", stop))
    given, ends = (torch.tensor(x, device=device).int() for x in ([70, 300], lengths))

    def formula(q, k, v):
        is_inside = torch.arange(200, device=device) < ends[:, None, None, None]
        return dense(q, k, v, is_inside & (distances(q, k) >= 0))[0]

    inputs = draw(device, 2, 2, 1, 200, 200, 192, 128)
    assert_gradients(lambda *qkv: kernel(*qkv, given, 100), formula, *inputs)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("d", [64, 256])
@pytest.mark.parametrize(("heads", "groups"), [(7, 1), (8, 2)])
def test_a_spread_group(place, heads, groups, d, deterministic):
    ours = functools.partial(causal_attention, deterministic=deterministic)
    assert_gradients(ours, causal_formula, *draw(place, 1, heads, groups, 130, 260, d, d))


@pytest.mark.parametrize(("m", "n"), [(0, 70), (70, 0), (1, 1)])
def test_nothing_to_keep(device, m, n):
    assert_gradients(causal_attention, causal_formula, *draw(device, 1, 2, 1, m, n))


@pytest.mark.parametrize("text", ["-1", "lots", "1.5", str(2**32)])
def test_a_bad_workspace_is_named(monkeypatch, text):
    monkeypatch.setenv("ATTN_WORKSPACE_MIB", text)
    with pytest.raises(attn.Error, match="ATTN_WORKSPACE_MIB must be a whole number"):
        differentiate(causal_attention, draw("cpu", 1, 1, 1, 8, 8), [])


def test_no_kernel_touches_memory_before_the_last_one_has_finished():
    code = tool("translate", ATTENTION, "-DD=256", "--grad=q,k,v", "--emit=ptx")
    entries = code.split(".entry ")[1:]
    assert len(entries) >= 4
    for entry in entries:
        before, wait, _ = entry.partition("griddepcontrol.wait")
        code = before.partition("{")[2]
        assert wait and "mbarrier.init" in code and not re.search(r"\.global|cp\.async", code)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "n", "mib"), [(8, 8192, 512), (2, 32768, 512), (8, 4096, 64)])
def test_the_workspace_bounds_memory(monkeypatch, heads, n, mib):
    monkeypatch.setenv("ATTN_WORKSPACE_MIB", str(mib))
    inputs = [x.requires_grad_() for x in draw("cuda", 1, heads, heads, n, n)]
    o = causal_attention(*inputs)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(o, inputs, o.detach())
    assert torch.cuda.max_memory_allocated() - before <= (mib << 20) + 3.1 * o.nbytes


@pytest.mark.gpu
def test_pieces_repeat_their_bits(monkeypatch):
    monkeypatch.setenv("ATTN_WORKSPACE_MIB", "40")
    inputs, weights = draw("cuda", 2, 5, 5, 3000, 3000, dtype=torch.bfloat16), []
    assert_gradients(causal_attention, causal_formula, *inputs)
    first = differentiate(causal_attention, inputs, weights)
    for _ in range(200):
        assert all(map(torch.equal, differentiate(causal_attention, inputs, weights), first))


@pytest.mark.parametrize("name", ["sinks", "rotary"])
def test_ordered_sums_beside_kept_tiles(device, name):
    case = make_cases(150, 150, device)[name]
    wide = {key: torch.cat([x, x.flip(-1)], -1) for key, x in case.arguments.items() if x.ndim > 1}
    case.arguments |= wide
    case.check_gradients(attn.load(EXAMPLES / f"{name}.attn", deterministic=True))
