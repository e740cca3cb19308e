"""FlashAttention 3's functions, called as its users and the serving engines call them."""

import math

import attn
import pytest
import torch
from attn import flash3
from support import (
    assert_accurate,
    assert_attention,
    assert_gradients,
    dense,
    distances,
    normal,
    rotated,
    scores_of,
    softmax,
    weigh,
)
from test_decode import BF16, integers
from test_serving import make_angles, make_step, split_results

E4M3 = torch.float8_e4m3fn
COUNTS, LENGTHS = [1, 40, 3, 1], [300, 90, 140, 17]


def make_engine_step(device, *shape, **named):
    """With the caches as engines lay them out: (pages, page size, heads, D)."""
    (q, k, v, offsets), cache, own = make_step(device, COUNTS, LENGTHS, *shape, **named)
    return q, *[x.transpose(1, 2).contiguous() for x in (k, v)], offsets, *cache.values(), own


def with_sinks(q, k, v, visible, sinks):
    scores = scores_of(q, k, 0.1).masked_fill(~visible, -math.inf)
    scores = torch.cat([scores, sinks.to(q.dtype)[:, None, None].expand(-1, q.shape[1], 1)], -1)
    return weigh(softmax(scores)[0][..., :-1], v)


def test_the_step_of_vllm(device):
    q, k, v, offsets, lengths, table, own = make_engine_step(device, 4)
    output, sinks = q.new_full((50, 4, 64), 7), normal(4, dtype=BF16, device=device)
    unused = torch.tensor(3.0, device=device).expand(4, 2)
    metadata = flash3.get_scheduler_metadata(batch_size=4, max_seqlen_q=40, cache_seqlens=lengths)
    flash3.flash_attn_varlen_func(
        q=q, k=k, v=v, out=output[:45], cu_seqlens_q=offsets, max_seqlen_q=40, seqused_k=lengths,
        max_seqlen_k=300, softmax_scale=0.1, causal=True, alibi_slopes=None, window_size=[127, 0],
        block_table=table, softcap=0, scheduler_metadata=metadata, fa_version=3, q_descale=unused,
        k_descale=unused, v_descale=unused, num_splits=32, s_aux=sinks,
    )  # fmt: skip
    assert (output[45:] == 7).all()
    for o, x in zip(output[:45].split(COUNTS), own, strict=True):
        visible = (distances(*x[:2]) >= 0) & (distances(*x[:2]) <= 127)
        exact = with_sinks(*[each.double() for each in x], visible, sinks)
        assert_accurate(o.transpose(0, 1), exact, with_sinks(*x, visible, sinks))


def test_the_cascade_of_vllm(device):
    """All queries see the first two pages, as one sequence, and then their own."""
    q, k, v, offsets, _, table, _ = make_engine_step(device, 4)
    table[:, :2], lengths = table[0, :2].clone(), integers([300, 90, 140, 33], device)
    common = {"q": q, "k": k, "v": v, "window_size": (-1, -1), "return_softmax_lse": True}
    prefix = flash3.flash_attn_varlen_func(
        cu_seqlens_q=offsets[::4], seqused_k=integers([32], device), max_seqlen_q=45,
        max_seqlen_k=32, causal=False, block_table=table[:1], **common,
    )  # fmt: skip
    suffix = flash3.flash_attn_varlen_func(
        cu_seqlens_q=offsets, seqused_k=lengths - 32, max_seqlen_q=40, max_seqlen_k=268,
        causal=True, block_table=table[:, 2:], **common,
    )  # fmt: skip
    whole = flash3.flash_attn_varlen_func(
        cu_seqlens_q=offsets, seqused_k=lengths, causal=True, block_table=table, **common
    )
    merged = attn.merge(*zip(prefix, suffix, strict=True))
    torch.testing.assert_close(merged, whole, atol=2e-2, rtol=1e-3)


@pytest.mark.parametrize("engine", ["vLLM", "SGLang"])
def test_a_latent_step(device, engine):
    q, cache, _, offsets, lengths, table, own = make_engine_step(device, 16, 1, (576, 16))
    (q_nope, q_rope), (latent, k_rope) = [x.split([512, 64], -1) for x in (q, cache)]
    shared = {
        "cu_seqlens_q": offsets,
        "max_seqlen_q": 40,
        "causal": True,
        "return_softmax_lse": True,
    }
    if engine == "vLLM":
        result = flash3.flash_attn_varlen_func(
            q=q_rope, k=k_rope, v=latent, q_v=q_nope, max_seqlen_k=300, seqused_k=lengths,
            block_table=table, fa_version=3, scheduler_metadata=None, num_splits=1,
            cp_world_size=1, cp_rank=0, cp_tot_seqused_k=None, **shared,
        )  # fmt: skip
    else:
        result = flash3.flash_attn_with_kvcache(
            q=q_rope, k_cache=k_rope, v_cache=latent, qv=q_nope, page_table=table,
            cache_seqlens=lengths, cu_seqlens_k_new=lengths.cumsum(0), softcap=0.0, k_descale=None,
            v_descale=None, **shared,
        )  # fmt: skip
    for ours, (q, k, _) in zip(split_results(result, COUNTS), own, strict=True):
        assert_attention(ours, q, k, k[..., :512], visible=distances(q, k) >= 0)


def test_the_fp8_step_of_sglang(device):
    q, k, v, offsets, lengths, table, own = make_engine_step(device, 4, dtype=E4M3)
    q_descale = torch.tensor([[1.0, 0.5]] * 4, device=device)
    k_descale, v_descale = [torch.tensor(x, device=device).expand(4, 2) for x in (2.0, 0.25)]
    o, lse, *rest = flash3.flash_attn_with_kvcache(
        q=q, k_cache=k, v_cache=v, page_table=table, cache_seqlens=lengths, cu_seqlens_q=offsets,
        cu_seqlens_k_new=offsets, max_seqlen_q=40, softmax_scale=0.05, causal=True,
        window_size=(-1, -1), softcap=0.0, q_descale=q_descale, k_descale=k_descale,
        v_descale=v_descale, return_softmax_lse=True, ver=3,
    )  # fmt: skip
    for ours, narrow in zip(split_results((o, lse), COUNTS), own, strict=True):
        q, k, v = [x.bfloat16() for x in narrow]
        q = q * torch.tensor([1, 1, 0.5, 0.5]).to(q)[:, None, None]
        assert_attention(ours[0], q, 2 * k, v / 4, scale=0.05, visible=distances(q, k) >= 0)


def test_a_hint_that_is_too_small_costs_only_time(place):
    q, k, v, offsets, lengths, table, _ = make_engine_step(place, 4)
    named = {"seqused_k": lengths, "page_table": table, "causal": True}
    results = [
        flash3.flash_attn_varlen_func(q, k, v, offsets, None, x, **named) for x in (0, 2, 40)
    ]
    for result in results[:2]:
        torch.testing.assert_close(result, results[2], atol=1e-2, rtol=1e-2)


def test_a_batch_with_chunks_and_a_second_query(device):
    def formula(q, k, v, qv):
        q, k, v, qv = [x.transpose(1, 2) for x in (q, k, v, qv)]
        chunks = torch.arange(200, device=device) // 70
        visible = (chunks[50:, None] == chunks) & (distances(q, k) >= 0)
        return dense(torch.cat([q, qv], -1), torch.cat([k, v], -1), v, visible)[0].transpose(1, 2)

    def function(q, k, v, qv):
        return flash3.flash_attn_func(q, k, v, None, True, qv, attention_chunk=70)

    shapes = (150, 2, 32), (200, 1, 32), (200, 1, 64), (150, 2, 64)
    tensors = [normal(2, *shape, device=device) for shape in shapes]
    assert_accurate(function(*tensors), formula(*[x.double() for x in tensors]), formula(*tensors))
    assert_gradients(function, formula, *tensors)


def test_packed_sequences_with_unused_tokens(device):
    offsets, used_q, used_k = [integers(x, device) for x in ([0, 90, 200], [70, 30], [80, 110])]

    def formula(q, k, v):
        o = torch.zeros_like(q)
        for start, queries, keys in ((0, 70, 80), (90, 30, 110)):
            own = [x[start:][:n].transpose(0, 1) for x, n in ((q, queries), (k, keys), (v, keys))]
            o[start:][:queries] = dense(*own, distances(*own[:2]) >= 0)[0].transpose(0, 1)
        return o

    def function(*x):
        return flash3.flash_attn_varlen_func(
            *x, offsets, offsets, 110, 110, used_q, used_k, None, True
        )

    tensors = normal(3, 200, 2, 64, device=device)
    assert_accurate(function(*tensors), formula(*tensors.double()), formula(*tensors))
    assert_gradients(function, formula, *tensors)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("positions", [None, [5, 60]])
def test_new_tokens_are_rotated_and_appended(device, is_packed, positions):
    counts, before = [3, 1] if is_packed else [2, 2], [100, 30]
    caches = normal(2, 2, 128, 1, 64, device=device)
    expected, angles = caches.clone(), make_angles(device, 128, 16)
    q, k, v = [normal(sum(counts), heads, 64, device=device) for heads in (2, 1, 1)]
    offsets = integers([0, counts[0], sum(counts)], device) if is_packed else None
    given = [x if is_packed else x.view(2, 2, -1, 64) for x in (q, k, v)]
    out = torch.empty_like(given[0])
    o = flash3.flash_attn_with_kvcache(
        given[0], *caches, *given[1:], None, *angles, integers(before, device), causal=True,
        cu_seqlens_q=offsets, cu_seqlens_k_new=offsets, out=out,
        rotary_seqlens=positions and integers(positions, device),
    )  # fmt: skip
    assert o is out
    for b, own in enumerate(
        zip(*[x.view(4, -1, 64).split(counts) for x in (q, k, v, o)], strict=True)
    ):
        q, k, v, o = [x.transpose(0, 1) for x in own]
        turns = [x[(positions or before)[b] :][: counts[b]] for x in angles]
        q, k = [rotated(x, *turns, True) for x in (q, k)]
        seen = expected[:, b, : before[b] + counts[b]].transpose(1, 2)
        seen[:, :, before[b] :] = torch.stack([k, v])
        torch.testing.assert_close(
            o, dense(q, *seen, distances(q, seen) >= 0)[0], atol=3e-3, rtol=0
        )
    torch.testing.assert_close(caches, expected, atol=4e-3, rtol=0)


def test_a_step_under_compile(place):
    q, k, v, offsets, lengths, table, _ = make_engine_step(place, 4)

    def step(q, out):
        named = {"seqused_k": lengths, "block_table": table, "max_seqlen_q": 40, "out": out}
        return flash3.flash_attn_varlen_func(q, k, v, offsets, causal=True, **named)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(q, torch.empty_like(q)), step(q, None))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dropout_p": 0.1}, "no dropout"),
        ({"cp_world_size": 2}, "'cp_world_size'"),
        ({"seqused_k": None}, "give 'cu_seqlens_k' for packed keys, or 'seqused_k'"),
        ({"seqused_k": torch.ones(3, dtype=torch.int32)}, "'seqused_k'"),
        ({"block_table": torch.ones(4, 1)}, "mean the same"),
        ({"qv": normal(45, 4, 32, dtype=BF16)}, "'qv' needs"),
        ({"attention_chunk": -1}, "'attention_chunk'"),
        ({"out": normal(45, 4, 64)}, "'out' must hold bf16"),
    ],
)
def test_refusals(change, message):
    q, k, v, offsets, lengths, table, _ = make_engine_step("cpu", 4)
    named = {"seqused_k": lengths, "page_table": table, **change}
    with pytest.raises(attn.Error, match=message):
        flash3.flash_attn_varlen_func(q, k, v, offsets, **named)


def test_batch_indices_pick_rows_of_the_page_table(place):
    _, k, v, _, lengths, table, _ = make_engine_step(place, 4)
    q, order = normal(3, 1, 4, 64, dtype=BF16, device=place), integers([2, 0, 9], place)
    named = {"cache_seqlens": lengths[:3], "page_table": table}
    o = flash3.flash_attn_with_kvcache(q, k, v, cache_batch_idx=order, **named)
    named = {"cache_seqlens": lengths[:2], "page_table": table[order[:2]]}
    torch.testing.assert_close(o[:2], flash3.flash_attn_with_kvcache(q[:2], k, v, **named))
    assert (o[2] == 0).all()


@pytest.mark.parametrize(("queries", "is_packed"), [(1, False), (20, False), (3, True), (20, True)])
def test_chunks_count_from_the_left_padding(device, queries, is_packed):
    q, (k, v) = normal(1, queries, 2, 64, device=device), normal(2, 1, 200, 1, 64, device=device)
    named = {"cache_leftpad": integers([33], device), "attention_chunk": 80, "cache_seqlens": 200}
    if is_packed:
        named["cu_seqlens_q"] = integers([0, queries], device)
    o = flash3.flash_attn_with_kvcache(q[0] if is_packed else q, k, v, **named).view(q.shape)
    chunks = torch.arange(167, device=device) // 80
    o, q, k, v = [x.transpose(1, 2) for x in (o, q, k[:, 33:], v[:, 33:])]
    assert_attention(o, q, k, v, visible=chunks[-queries:, None] == chunks)
