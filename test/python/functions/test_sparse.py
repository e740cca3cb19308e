"""attn.sparse_attention, against dense attention under the mask of the lists."""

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
        ({"v": 65}, "'k' has 64"),
        ({"k": torch.zeros(1, 3, 9, 64).half()}, "multiple of key heads"),
    ],
)
def test_bad_arguments(change, message):
    given = {"q": normal(1, 4, 3, 64), "k": normal(1, 2, 9, 64), "v": normal(1, 2, 9, 64)}
    with pytest.raises(attn.Error, match=message):
        attn.sparse_attention(**given | {"indices": torch.zeros(1, 3, 8).int()} | change)
