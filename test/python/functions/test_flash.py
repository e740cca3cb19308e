"""attn.flash has FlashAttention 2's arguments, layouts and return values."""

import math

import attn
import pytest
import torch
from attn import flash
from support import assert_attention, assert_gradients, dense, distances, normal, rotated
from test_decode import integers, paginate


def heads_first(*tensors):
    return [x.transpose(-3, -2) for x in tensors]


def test_all_options_by_position(device):
    q, (k, v) = normal(2, 150, 4, 64, device=device), normal(2, 2, 140, 2, 64, device=device)
    slopes = torch.rand(2, 4, device=device)
    options = 0.0, 0.2, False, (30, 4), 3.0, slopes, False, True
    o, lse, weights = flash.flash_attn_func(q, k, v, *options)
    assert o.is_contiguous() and weights.numel() == 0 and (lse[:, :, :6] == math.inf).all()
    far = distances(*heads_first(q, k))
    assert_attention(
        (o.transpose(1, 2), lse.where(lse < math.inf, -math.inf)),
        *heads_first(q, k, v),
        scale=0.2,
        visible=(far <= 30) & (far >= -4),
        edit=lambda s: (3 * (s / 3).tanh() - slopes[..., None, None] * far.abs()).to(s.dtype),
    )
    assert torch.equal(flash.flash_attn_kvpacked_func(q, torch.stack([k, v], 2), *options)[0], o)


def test_packed_forms_and_their_gradients(place):
    qkv, offsets = normal(2, 90, 3, 2, 64, device=place), integers([0, 90, 180], place)
    tokens, visible = qkv.flatten(0, 1), torch.ones(90, 90, dtype=torch.bool, device=place).tril()

    def formula(qkv):
        return dense(*heads_first(*qkv.view(2, 90, 3, 2, 64).unbind(2)), visible)[0].transpose(1, 2)

    assert_gradients(lambda x: flash.flash_attn_qkvpacked_func(x, causal=True), formula, qkv)
    assert_gradients(
        lambda x: flash.flash_attn_varlen_qkvpacked_func(x, offsets, 90, causal=True),
        lambda x: formula(x).flatten(0, 1),
        tokens,
    )
    sizes = offsets, offsets, 90, 90
    o, lse, _ = flash.flash_attn_varlen_kvpacked_func(
        tokens[:, 0], tokens[:, 1:], *sizes, return_attn_probs=True
    )
    assert lse.shape == (2, 180)
    torch.testing.assert_close(o, flash.flash_attn_qkvpacked_func(qkv).flatten(0, 1))
    order = torch.randperm(12, device=place)
    padded = torch.nn.functional.pad(qkv, (0, 0, 0, 0, 0, 0, 0, 6), value=math.nan)
    pages = heads_first(*[paginate(x, 16, order) for x in heads_first(*padded.unbind(2)[1:])])
    table = order.view(2, 6).int()
    paged = flash.flash_attn_varlen_func(tokens[:, 0], *pages, *sizes, block_table=table)
    torch.testing.assert_close(paged, o, atol=1e-3, rtol=0)


def test_dropout_differs_from_call_to_call(place):
    q, offsets = torch.zeros(1, 64, 2, 64, dtype=torch.half, device=place), integers([0, 64], place)
    v = torch.eye(64, dtype=torch.half, device=place)[None, :, None].expand_as(q)
    for call in (
        lambda: flash.flash_attn_func(q, q, v, 0.5, softcap=5.0),
        lambda: flash.flash_attn_varlen_func(q[0], q[0], v[0], offsets, offsets, 64, 64, 0.5),
    ):
        first, second = call() * 64, call() * 64
        assert set(first.unique().tolist()) == {0, 2} and abs(first.float().mean() - 1) < 0.05
        assert not torch.equal(first, second)


@pytest.mark.parametrize(("causal", "interleaved", "splits"), [(True, True, 0), (False, False, 3)])
def test_a_cache_grows(device, causal, interleaved, splits):
    q, (k, v) = normal(2, 3, 4, 64, device=device), normal(2, 2, 3, 2, 64, device=device)
    caches = normal(2, 3, 300, 2, 64, device=device)
    angles, expected = torch.rand(300, 16, device=device), caches.clone()
    cos, sin = angles.cos().half(), angles.sin().half()
    used, entries, pads = [200, 17], [2, 0], [5, 0]
    o, lse = flash.flash_attn_with_kvcache(
        *(q, *caches, k, v, cos, sin, *[integers(x, device) for x in (used, entries, pads)]),
        causal=causal,
        rotary_interleaved=interleaved,
        num_splits=splits,
        return_softmax_lse=True,
    )
    assert o.is_contiguous()
    for b, (n, entry, pad) in enumerate(zip(used, entries, pads, strict=True)):
        query, key = heads_first(q[b], k[b])
        key = rotated(key, cos[n : n + 3], sin[n : n + 3], interleaved)
        expected[:, entry, n : n + 3] = torch.stack([key.transpose(0, 1), v[b]])
        stop = n + 3 if causal else n + 1
        query = rotated(query, cos[n:stop], sin[n:stop], interleaved)
        own = query, *heads_first(*caches[:, entry, pad : n + 3])
        visible = distances(*own[:2]) >= 0 if causal else None
        assert_attention((o[b].transpose(0, 1), lse[b]), *own, visible=visible)
    torch.testing.assert_close(caches, expected)


def test_a_length_may_be_a_number():
    q, cache = normal(2, 1, 2, 16), normal(2, 40, 2, 16)
    o = flash.flash_attn_with_kvcache(q, cache, cache, cache_seqlens=9)
    torch.testing.assert_close(o, flash.flash_attn_func(q, cache[:, :9], cache[:, :9]))


X, TWO = normal(2, 4, 2, 16), torch.ones(2, dtype=torch.int32)


@pytest.mark.parametrize(
    ("function", "options", "name"),
    [
        (flash.flash_attn_func, {"dropout_p": 0.1, "return_attn_probs": True}, "return_attn_probs"),
        (flash.flash_attn_func, {"window_size": 5}, "window_size"),
        (flash.flash_attn_func, {"alibi_slopes": torch.ones(3)}, "alibi_slopes"),
        (flash.flash_attn_with_kvcache, {"k": X, "v": X}, "cache_seqlens"),
        (flash.flash_attn_with_kvcache, {"cache_leftpad": TWO.float()}, "cache_leftpad"),
        (flash.flash_attn_with_kvcache, {"rotary_cos": X}, "rotary_sin"),
        (
            flash.flash_attn_with_kvcache,
            {"cache_batch_idx": TWO, "block_table": TWO[:, None]},
            "block_table",
        ),
    ],
)
def test_a_refusal_names_the_argument(function, options, name):
    with pytest.raises(attn.Error, match=f"'{name}'"):
        function(X, X, X, **options)


def test_numbers_may_be_tensors(place):
    """Each call reads them anew, though the layouts repeat."""
    q, k, v = normal(3, 1, 20, 2, 16, device=place)
    offsets = integers([0, 20], place)
    for call in (
        lambda **options: flash.flash_attn_func(q, k, v, **options),
        lambda **options: flash.flash_attn_with_kvcache(q, k, v, **options),
        lambda **options: flash.flash_attn_varlen_func(
            q[0], k[0], v[0], offsets, offsets, 20, 20, **options
        ),
    ):
        for window, number in [((3, 0), 0.5), ((7, -1), 2.0), ((-1, -1), 0.0)]:
            expected = call(window_size=window)
            for given in (torch.tensor(window), integers(window, place), (*torch.tensor(window),)):
                assert torch.equal(call(window_size=given), expected)
            for name, value in [
                ("softcap", number),
                ("softmax_scale", number),
                ("causal", not number),
            ]:
                given = torch.tensor(value, dtype=torch.half)
                assert torch.equal(call(**{name: given}), call(**{name: value}))


@pytest.mark.parametrize("queries", [2, 20])
def test_a_cache_may_have_more_entries(place, queries):
    q, k, v = normal(3, 2, queries, 2, 16, device=place)
    caches = normal(2, 5, 40, 2, 16, device=place)
    expected = caches.clone()
    expected[:, :2, 9 : 9 + queries] = torch.stack([k, v])
    o = flash.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=9)
    assert torch.equal(caches, expected)
    assert_attention(*heads_first(o, q, *caches[:, :2, : 9 + queries]))
    assert_attention(*heads_first(flash.flash_attn_with_kvcache(q, *caches), q, *caches[:, :2]))


@pytest.mark.parametrize("learned", [(0, 3, 4), (3,), (4,), (1, 2), (5, 6)], ids=str)
def test_new_keys_may_require_a_gradient(place, learned):
    (q, k, v), caches = normal(3, 2, 2, 2, 16, device=place), normal(2, 2, 40, 2, 16, device=place)
    plain = [x.clone() for x in (q, *caches, k, v, *normal(2, 40, 8, device=place))]
    given = [x.clone().requires_grad_(i in learned) for i, x in enumerate(plain)]
    o = flash.flash_attn_with_kvcache(*given, 9)
    assert torch.equal(o, flash.flash_attn_with_kvcache(*plain, 9)) and not o.requires_grad
    assert all(map(torch.equal, given, plain))


def make_step(place):
    names = "q", "k", "v", "k_cache", "v_cache"
    step = {name: normal(2, 40 if "_" in name else 3, 2, 16, device=place) for name in names}
    return step | {"cache_seqlens": integers([5, 9], place)}


SPOILERS = {
    "q": [lambda q: q[..., :8], lambda q: q[:1]],
    "k": [lambda k: k[:, :, :1], lambda k: k.double()],
    "v": [lambda v: v[:, :2], lambda v: v.int(), lambda v: v.to("meta"), lambda v: v.to_sparse()],
    "k_cache": [lambda x: x.bfloat16(), lambda x: x[:1]],
    "v_cache": [lambda x: x[:, :30], lambda x: x.bfloat16(), lambda x: x.mT.contiguous().mT],
    "cache_seqlens": [lambda x: x[:1], lambda _: -1, lambda _: 1.5],
    "cache_leftpad": [lambda _: TWO.float(), lambda _: TWO[:1], lambda _: 3],
    "cache_batch_idx": [lambda _: TWO[:1]],
    "block_table": [lambda _: [[0], [1]]],
    "alibi_slopes": [lambda _: torch.ones(3), lambda _: torch.ones(2, device="meta")],
    "softmax_scale": [lambda _: math.nan, lambda _: torch.ones(3)],
    "softcap": [lambda _: "1", lambda _: 1e-60],
    "causal": [lambda _: "False"],
    "return_softmax_lse": [lambda _: "False"],
}


@pytest.mark.parametrize("name", SPOILERS)
def test_a_refused_step_writes_nothing(place, name):
    flash.flash_attn_with_kvcache(**make_step(place))
    for spoil in SPOILERS[name]:
        step = make_step(place)
        step[name] = spoil(step.get(name))
        caches = step["k_cache"], step["v_cache"]
        before = [x.clone() for x in caches]
        for _ in range(2):
            with pytest.raises(attn.Error):
                flash.flash_attn_with_kvcache(**step)
        assert all(map(torch.equal, caches, before))


def test_a_compiled_step(place):
    step = make_step(place)
    twin = {name: x.clone() for name, x in step.items()}
    step["k"].requires_grad_()
    torch._dynamo.reset()
    backend = "inductor" if place == "cuda" else "aot_eager"
    compiled = torch.compile(flash.flash_attn_with_kvcache, fullgraph=True, backend=backend)
    assert torch.equal(compiled(**step), flash.flash_attn_with_kvcache(**twin))
    assert all(map(torch.equal, step.values(), twin.values()))


@pytest.mark.gpu
def test_a_captured_step():
    step, twin = make_step("cuda"), make_step("cuda")
    angles = dict(zip(("rotary_cos", "rotary_sin"), normal(2, 40, 8, device="cuda"), strict=True))
    flash.flash_attn_with_kvcache(**step, **angles)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        o = flash.flash_attn_with_kvcache(**step, **angles)
    twin["cache_seqlens"] += 7
    for name, x in twin.items():
        step[name].copy_(x)
    graph.replay()
    assert torch.equal(o, flash.flash_attn_with_kvcache(**twin, **angles))
    assert all(map(torch.equal, step.values(), twin.values()))
