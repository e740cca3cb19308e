"""A scale's rank says what its axes mean, also where the batch and the heads are as many."""

import attn
import pytest
import torch
from support import assert_attention, assert_gradients, dense, normal
from test_decode import integers

E4M3 = torch.float8_e4m3fn
# For each shape, how its two values broadcast to the scores.
BY_BATCH, BY_HEAD = (2, 1, 1, 1), (2, 1, 1)
MEANINGS = {
    (2,): BY_HEAD,
    (1, 2): BY_HEAD,
    (2, 1): BY_BATCH,
    (2, 1, 1): BY_HEAD,
    (1, 2, 1, 1): BY_HEAD,
    (2, 1, 1, 1): BY_BATCH,
}


@pytest.mark.parametrize("shape", MEANINGS, ids=str)
@pytest.mark.parametrize("function", [attn.attention, attn.decode])
def test_scores(place, function, shape):
    (q, k, v), two = normal(3, 2, 2, 9, 16, device=place), torch.tensor([0.125, 0.5], device=place)
    o = function(q, k, v, scale=two.view(shape), causal=False)
    assert_attention(o, q, k, v, scale=two.view(MEANINGS[shape]).half())


@pytest.mark.parametrize("shape", MEANINGS, ids=str)
def test_an_fp8_cache(place, shape):
    (q, k), two = normal(2, 2, 2, 9, 16, device=place), torch.tensor([0.125, 0.5], device=place)
    cache, scale = torch.zeros_like(k).to(E4M3), two.view(MEANINGS[shape])
    attn.append(cache, k, integers([9, 9], place), scale=two.view(shape))
    assert torch.equal(cache.float(), (k / scale).to(E4M3).float())
    o = attn.decode(q, cache, cache, k_scale=two.view(shape), v_scale=two.view(shape), causal=False)
    assert_attention(o, q, *[(cache.float() * scale).half()] * 2)


@pytest.mark.parametrize(("shape", "meaning"), [((2, 1), BY_BATCH), ((1, 2, 1), BY_HEAD)])
def test_packed_tokens(place, shape, meaning):
    qkv, two = normal(3, 2, 9, 2, 16, device=place), torch.tensor([0.125, 0.5], device=place)
    offsets = integers([0, 9, 18], place)
    o = attn.attention_varlen(*qkv.flatten(1, 2), offsets, offsets, scale=two.view(shape))
    o = o.view(2, 9, 2, 16).transpose(1, 2)
    assert_attention(o, *qkv.transpose(2, 3), scale=two.view(meaning).half())


def test_a_scale_for_each_batch_entry_learns(place):
    q, k, v = normal(3, 2, 2, 9, 16, dtype=torch.float32, device=place)
    assert_gradients(
        lambda q, scale: attn.attention(q, k, v, scale=scale),
        lambda q, scale: dense(q, k.to(q.dtype), v.to(q.dtype), scale=scale[..., None, None])[0],
        *(q, torch.tensor([[0.125], [0.5]], device=place)),
    )


@pytest.mark.parametrize("shape", [(4, 1), (2, 2), (1, 4, 1), (1, 1, 4, 1), (1, 1, 1, 4), (3,)])
def test_as_many_values_as_heads_are_not_enough(shape):
    q = normal(3, 4, 4, 16)
    with pytest.raises(attn.Error, match="'scale' has the shape"):
        attn.attention(q, q, q, scale=torch.ones(shape))
