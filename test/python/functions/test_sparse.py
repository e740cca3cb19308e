"""attn.sparse_attention and attn.top_keys, against dense matrices of scores."""

import attn
import pytest
import torch
from support import assert_attention, assert_gradients, dense, normal


def make_lists(*shape, keys, count):
    """Different keys, with padding of both kinds, and none for the first query."""
    indices = torch.rand(*shape, keys + 20).argsort()[..., :count] - 10
    indices[..., 0, :] = -1
    return indices, (indices[..., None] == torch.arange(keys)).any(-2)


@pytest.mark.parametrize("is_shared", [False, True])
def test_listed_keys(device, is_shared):
    q, k, v = (
        normal(2, *shape, device=device) for shape in ((8, 5, 64), (2, 300, 64), (2, 300, 32))
    )
    indices, visible = make_lists(2, 1 if is_shared else 2, 5, keys=300, count=150)
    indices = (indices[:, 0].int() if is_shared else indices).to(device)
    visible = visible.repeat_interleave(8 // visible.shape[1], 1).to(device)
    result = attn.sparse_attention(q, k, v, indices, return_lse=True)
    assert_attention(result, q, k, v, visible=visible)
    assert_gradients(
        lambda *x: attn.sparse_attention(*x, indices, deterministic=is_shared),
        lambda *x: dense(*x, visible)[0],
        q,
        k,
        v,
    )


def test_a_bias_for_each_listed_key(device):
    q, k, v = (normal(1, *x, 64, device=device) for x in ((4, 3), (2, 90), (2, 90)))
    indices, bias = torch.rand(1, 3, 90).argsort()[..., :70].to(device), normal(1, 3, 70)

    def expected(q, k, v, bias):
        bias = bias.new_full((1, 3, 90), -torch.inf).scatter(2, indices, bias)
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        return (q @ k.mT / 8 + bias).softmax(3) @ v

    def ours(q, k, v, bias):
        return attn.sparse_attention(q, k, v, indices, bias=bias)

    assert_gradients(ours, expected, q, k, v, bias.to(device))


def test_a_latent_cache(device):
    q, k = normal(1, 64, 3, 192, device=device), normal(1, 1, 200, 192, device=device)
    indices, visible = (x.to(device) for x in make_lists(1, 1, 3, keys=200, count=70))
    assert_gradients(
        lambda q, k: attn.sparse_attention(q, k, 128, indices, scale=0.1),
        lambda q, k: dense(q, k, k[..., :128], visible, 0.1)[0],
        q,
        k,
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": torch.zeros(1, 4, 8).int()}, "'indices' has the shape"),
        ({"indices": torch.zeros(1, 3, 8)}, "'indices' holds"),
        ({"bias": torch.zeros(1, 3, 7)}, "'bias' has the shape"),
        ({"v": 65}, "'k' has 64"),
        ({"k": torch.zeros(1, 3, 9, 64).half()}, "multiple of key heads"),
    ],
)
def test_bad_arguments(change, message):
    given = {"q": normal(1, 4, 3, 64), "k": normal(1, 2, 9, 64), "v": normal(1, 2, 9, 64)}
    with pytest.raises(attn.Error, match=message):
        attn.sparse_attention(**given | {"indices": torch.zeros(1, 3, 8).int()} | change)


def select_densely(q, k, count, weights, causal):
    scores = q.double() @ k.double().repeat_interleave(q.shape[1] // k.shape[1], 1).mT
    if weights is not None:
        scores = weights[..., None] * scores.relu()
    scores = scores.unflatten(1, (k.shape[1], -1)).sum(2)
    if causal:
        is_seen = torch.ones_like(scores).tril(k.shape[2] - q.shape[2]).bool()
        scores = scores.where(is_seen, -torch.inf)
    scores = torch.nn.functional.pad(
        scores.nan_to_num(-torch.inf, torch.inf, -torch.inf), (0, count), value=-torch.inf
    )
    best, keys = (x[..., :count] for x in scores.sort(descending=True, stable=True))
    keys = keys.where(best > -torch.inf, 1 << 30).sort().values
    return keys.where(keys < 1 << 30, -1).int()


def whole(*shape, most, device):
    """Their products are exact, so the selection is too."""
    return torch.randint(-most, most + 1, shape).half().to(device)


@pytest.mark.parametrize(
    ("keys", "count", "most", "is_indexer"),
    [
        (1500, 40, 60, False),
        (1100, 70, 1, True),
        (900, 1, 9, True),
        (50, 64, 9, True),
        (0, 3, 1, False),
    ],
)
def test_the_top_keys(device, keys, count, most, is_indexer):
    q, k = (whole(1, *x, 32, most=most, device=device) for x in ((4, 70), (2, keys)))
    weights = whole(1, 4, 70, most=2, device=device).requires_grad_() if is_indexer else None
    ours = attn.top_keys(q, k, count, weights=weights, causal=is_indexer)
    assert torch.equal(ours, select_densely(q, k, count, weights, is_indexer))


def test_scores_that_keep_rising_and_span_all_magnitudes(device):
    k = torch.zeros(1, 1, 800, 16)
    k[..., 0] = 2.0 ** torch.linspace(-120, 120, 800)
    k[..., 5, 0], k[..., 9, 0] = torch.inf, torch.nan
    q = torch.zeros(1, 1, 3, 16)
    q[..., 0] = torch.tensor([1, -1, 0])
    q, k = q.bfloat16().to(device), k.bfloat16().to(device)
    assert torch.equal(attn.top_keys(q, k, 20), select_densely(q, k, 20, None, False))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"count": -1}, "'count'"),
        ({"count": 1 << 30}, "'count' must be at most"),
        ({"q": torch.zeros(1, 4, 3, 0).half()}, "'q' needs at least one channel"),
        ({"weights": torch.zeros(1, 3, 4)}, "'weights' has the shape"),
        ({"k": torch.zeros(1, 3, 9, 64).half()}, "multiple of key heads"),
    ],
)
def test_bad_arguments_to_top_keys(change, message):
    with pytest.raises(attn.Error, match=message):
        attn.top_keys(**{"q": normal(1, 4, 3, 64), "k": normal(1, 2, 9, 64), "count": 2} | change)
